"""Checkpoints: atomic, verified, and readable by `torch.distributed.checkpoint`."""

from fshard.io.checkpoint.folder import has_checkpoint
from fshard.io.checkpoint.loading import load
from fshard.io.checkpoint.saving import save
from fshard.io.export import save_safetensors

__all__ = ["has_checkpoint", "load", "save", "save_safetensors"]
