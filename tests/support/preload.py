"""What the fork server imports, so that no rank has to. It runs no op: threads don't survive a fork."""

import contextlib
import gc
import importlib

from support.libraries import import_bitsandbytes

_MODULES = (
    "fshard",
    "pytest",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "transformers.models.auto.modeling_auto",
    "transformers.models.llama.modeling_llama",
    "peft",
)

gc.disable()
for name in _MODULES:
    with contextlib.suppress(ImportError):
        importlib.import_module(name)
import_bitsandbytes()
gc.freeze()  # a collection that visits these objects makes each rank copy their pages
gc.set_threshold(20_000)
gc.enable()
