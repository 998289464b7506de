"""Recognises what PEFT does to a model's names, and initialises its adapters, without importing it."""

import re
from typing import Any

from torch import nn

from fshard.errors import CheckpointError
from fshard.hf.private import Init

ADAPTER_FILE = "adapter_model.safetensors"

# A PEFT model's parameters carry the adapter's name, which its files leave out.
_ADAPTER_NAME = re.compile(
    r"(\.(?:lora|ia3|loha|lokr|hada|oft|boft|vera)_\w+)\.[^.]+(?=\.|$)|\.modules_to_save\.[^.]+(?=\.)"
)
_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")


def unwrapped_model(model: Any) -> tuple[str, nn.Module]:
    """Returns the prefix that a `PeftModel` puts before its base model's names, and that model."""
    inner = model.get_base_model() if hasattr(type(model), "get_base_model") else model
    path = next((path for path, module in model.named_modules() if module is inner), "")
    return path and f"{path}.", inner


def unwrapped_name(name: str, prefix: str) -> str:
    """Returns the name that a parameter had before PEFT wrapped its model and its layer.

    >>> unwrapped_name("base_model.model.q.base_layer.weight", "base_model.model.")
    'q.weight'
    """
    return _WRAPPERS.sub("", name.removeprefix(prefix))


def adapter_prefixes(model: nn.Module) -> tuple[str, ...]:
    """Returns what the names of the adapters' own parameters start with."""
    return tuple(
        f"{path}.{name}.".lstrip(".")
        for path, module in model.named_modules()
        for name in getattr(module, "adapter_layer_names", ())
        if name != "modules_to_save"
    )


def is_adapter_name(name: str) -> bool:
    """Returns whether PEFT would save this parameter in `ADAPTER_FILE`."""
    return _ADAPTER_NAME.search(name) is not None


def saved_adapter_name(name: str) -> str:
    """Returns a parameter's key in `ADAPTER_FILE`.

    >>> saved_adapter_name("q.lora_A.default.weight")
    'q.lora_A.weight'
    """
    return _ADAPTER_NAME.sub(r"\1", name)


def lora_initialisers(model: nn.Module, reset: Init) -> dict[nn.Module, Init]:
    """Returns what initialises each LoRA layer's adapters. `reset` gives a plain layer torch's own values."""
    configs: dict[str, Any] = {}
    for module in model.modules():
        configs.update(getattr(module, "peft_config", {}))

    def initialise(layer: Any) -> None:
        for adapter in layer.r:
            method = getattr(configs.get(adapter), "init_lora_weights", True)
            if method is False:
                for factor in (layer.lora_A, layer.lora_B):
                    if adapter in factor:
                        reset(factor[adapter])
            elif method in (True, "gaussian"):
                layer.reset_lora_parameters(adapter, method)
            else:
                raise CheckpointError(
                    f"LoRA's init_lora_weights={method!r} can't be applied to a model on the meta device. "
                    "Build the model in memory, or pass init=."
                )

    return {layer: initialise for layer in model.modules() if hasattr(type(layer), "reset_lora_parameters")}
