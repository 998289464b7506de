"""Moves values between sharded tensors and the world outside a step.

Trees go out to checkpoints and safetensors files. Sharded trees come in from those, from rank 0's memory, or
from a model's `init`. It may import every other folder, and none imports it.
"""

from fshard.io.checkpoint.folder import has_checkpoint
from fshard.io.checkpoint.loading import load
from fshard.io.checkpoint.saving import save
from fshard.io.export import save_safetensors

__all__ = ["has_checkpoint", "load", "save", "save_safetensors"]
