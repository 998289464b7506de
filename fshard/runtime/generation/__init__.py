"""`hf_generate`. Start at `loop.py`, which hands each call of a module to `steps.py`."""

from fshard.runtime.generation.loop import hf_generate

__all__ = ["hf_generate"]
