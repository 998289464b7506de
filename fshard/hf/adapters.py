"""Recognises what PEFT does to a model's names, and initialises its adapters, without importing it."""

import inspect
import re
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from fshard.errors import CheckpointError, listed
from fshard.hf.private import Init

ADAPTER_FILE = "adapter_model.safetensors"
ADAPTER_FILES = (ADAPTER_FILE, "adapter_model.bin")

# A PEFT model's parameters carry the adapter's name, which its files leave out.
_ADAPTER_NAME = re.compile(
    r"(\.(?:(?:lora|ia3|loha|lokr|hada|oft|boft|vera)_\w+|trainable_tokens_delta))\.[^.]+(?=\.|$)"
    r"|\.modules_to_save\.[^.]+(?=\.)"
)
_COPIES = ("modules_to_save", "ln_tuning_layers")  # adapters that start as a copy of the layer
_WRAPPED = ("base_layer", "original_module", "token_adapter", "model", "base_model", "word_embeddings")
_WRAPPERS = re.compile(rf"\.(base_layer|original_module|token_adapter|({'|'.join(_COPIES)})\.[^.]+)(?=\.)")


def peft_model_in(model: nn.Module) -> Any | None:
    """Returns the outermost module that has adapters."""
    return next((module for module in model.modules() if getattr(module, "peft_config", None)), None)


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
    """Returns what the names of the adapters' own leaves start with, once a dot is added to them."""
    return tuple(
        f"{path}.{name}.".lstrip(".")
        for path, module in model.named_modules(remove_duplicate=False)
        if _is_pefts(module)
        for name in _members(module)
        if name not in (*_COPIES, *_WRAPPED)
    )


def _is_pefts(module: nn.Module) -> bool:
    return any(cls.__module__.startswith("peft.") for cls in type(module).__mro__)


def _members(module: nn.Module) -> list[str]:
    leaves = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    return [name for name, _ in (*module.named_children(), *leaves)]


def adapter_of(name: str, adapters: Collection[str], prefixes: tuple[str, ...]) -> str | None:
    """Returns the adapter that a leaf belongs to. `prefixes` are the model's `adapter_prefixes`."""
    if not (f"{name}.".startswith(prefixes) or any(f".{copy}." in name for copy in _COPIES)):
        return None
    found = next((part for part in reversed(name.split(".")) if part in adapters), None)
    return found or next(iter(adapters), None)


def is_adapter_name(name: str) -> bool:
    """Returns whether PEFT would save this parameter in `ADAPTER_FILE`."""
    return _ADAPTER_NAME.search(name) is not None


def saved_adapter_name(name: str) -> str:
    """Returns a parameter's key in `ADAPTER_FILE`.

    >>> saved_adapter_name("q.lora_A.default.weight")
    'q.lora_A.weight'
    """
    return _ADAPTER_NAME.sub(r"\1", name)


def restore_constants(model: nn.Module) -> None:
    """Fills or refuses the meta tensors that PEFT keeps in plain attributes, which no load reaches."""
    positions = getattr(peft_model_in(model), "prompt_tokens", {})
    positions.update({name: torch.arange(len(x), device="cpu") for name, x in positions.items() if x.is_meta})
    lost = [
        f"{path}.{name}"
        for path, module in model.named_modules()
        if _is_pefts(module)
        for name, table in vars(module).items()
        if isinstance(table, dict) and not name.startswith("_")
        if any(isinstance(x, torch.Tensor) and x.is_meta for x in table.values())
    ]
    if lost:
        raise CheckpointError(
            f"{listed(lost, 3)} are on the meta device, and are neither parameters nor buffers. "
            "Build a model with this kind of adapter in memory."
        )


def adapter_initialisers(model: nn.Module, reset: Init) -> dict[nn.Module, Init]:
    """Returns what initialises each PEFT layer's adapters. `reset` gives a plain layer torch's own values."""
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

    def copy_tokens(layer: Any) -> None:
        for adapter, indices in layer.token_indices.items():
            rows = layer.get_base_layer().weight[indices]
            layer.trainable_tokens_original[adapter].copy_(rows)
            copies = getattr(configs.get(adapter), "init_weights", True)
            layer.trainable_tokens_delta[adapter].copy_(rows if copies else torch.randn_like(rows))

    chosen: dict[nn.Module, Init] = {}
    for path, module in model.named_modules():
        config = configs.get(path.partition("prompt_encoder.")[2].partition(".")[0])
        reset_lora = getattr(type(module), "reset_lora_parameters", None)
        if reset_lora is not None and "init_lora_weights" in inspect.signature(reset_lora).parameters:
            chosen[module] = initialise
        elif "token_indices" in vars(module) and hasattr(module, "trainable_tokens_delta"):
            chosen[module] = copy_tokens
        elif config is not None and getattr(config, "prompt_tuning_init", "RANDOM") == "RANDOM":
            chosen[module] = reset
    return chosen
