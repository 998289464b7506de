"""What PEFT does to a model's names, recognised without importing it."""

import re
from typing import Any

from torch import nn

_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")


def unwrapped_model(model: Any) -> tuple[str, nn.Module]:
    """The prefix that a `PeftModel` puts before its base model's names, and that model."""
    inner = model.get_base_model() if hasattr(type(model), "get_base_model") else model
    path = next((path for path, module in model.named_modules() if module is inner), "")
    return path and f"{path}.", inner


def unwrapped_name(name: str, prefix: str) -> str:
    """
    >>> unwrapped_name("base_model.model.q.base_layer.weight", "base_model.model.")
    'q.weight'
    """
    return _WRAPPERS.sub("", name.removeprefix(prefix))


def adapter_prefixes(model: nn.Module) -> tuple[str, ...]:
    """What the names of the adapters' own parameters start with."""
    return tuple(
        f"{path}.{name}.".lstrip(".")
        for path, module in model.named_modules()
        for name in getattr(module, "adapter_layer_names", ())
        if name != "modules_to_save"
    )
