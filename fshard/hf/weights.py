"""Where a Hugging Face model's weights come from: its files, their keys, and its own initialisation."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fshard.hf.adapters import adapter_initialisers, adapter_prefixes, unwrapped_name
from fshard.hf.private import Init, float32_patterns, ignored_keys, initialiser_of, is_pretrained

MODEL_FILE = "model.safetensors"
ENTRY_FILES = (
    *(MODEL_FILE, f"{MODEL_FILE}.index.json", "*.safetensors.index.json", "*.safetensors"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
"""The patterns of the file from which a folder's weights are found, in order of preference."""

_STALE_BUFFERS = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")  # which older releases saved


def saved_config(folder: Path) -> dict[str, Any]:
    """Returns what a folder's `config.json` holds, if it has one."""
    try:
        return dict(json.loads((folder / "config.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def is_model_folder(path: Path) -> bool:
    """Returns whether `from_pretrained` could be meant to read it. A lone file has a model's own names."""
    return path.is_dir() or path.with_name("config.json").is_file()


def tolerated(model: nn.Module, keys: Collection[str], folder: Path) -> tuple[list[str], list[str]]:
    """Returns patterns of the keys that may be missing, and extra. Another architecture's head may be."""
    missing, extra = ignored_keys(model, "missing"), [*ignored_keys(model, "unexpected"), *_STALE_BUFFERS]
    prefix, saved_by = (
        f"{getattr(model, 'base_model_prefix', '')}.",
        saved_config(folder).get("architectures"),
    )
    has_head = any(f"{name}." == prefix for name, _ in model.named_children())
    had_head = any(key.startswith(prefix) for key in keys)
    if has_head != had_head or (saved_by and type(model).__name__ not in saved_by):
        head = [f"^(?!{re.escape(prefix)})"]
        return missing + head * has_head, extra + head * had_head
    return missing, extra


def matches(patterns: Sequence[str], key: str) -> bool:
    """Returns whether any of the regular expressions is found in the key."""
    return any(re.search(pattern, key) for pattern in patterns)


def kept_dtypes(model: nn.Module, names: Mapping[int, str]) -> dict[int, torch.dtype]:
    """Returns float32 for those of these loaded leaves that `from_pretrained` would not narrow."""
    leaves = dict(model.named_parameters()) | dict(model.named_buffers())
    return {
        index: torch.float32
        for prefix, pretrained in _outermost_pretrained(model, "")
        for index, name in names.items()
        if name.startswith(prefix)
        and matches(float32_patterns(pretrained, leaves[name].dtype), unwrapped_name(name, prefix))
    }


def _outermost_pretrained(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    if is_pretrained(module):
        yield prefix, module
        return
    for name, child in module.named_children():
        yield from _outermost_pretrained(child, f"{prefix}{name}.")


def vocabulary_sizes(model: nn.Module) -> dict[str, int]:
    """Returns the number of rows of each table of tokens, by name. In a plain model, any embedding is one."""
    tables: list[object] = []
    owners: list[Any] = [module for module in model.modules() if is_pretrained(module)]
    for owner in owners:
        with suppress(NotImplementedError, AttributeError):
            tables += owner.get_input_embeddings().modules()
    return {
        f"{path}.weight".lstrip("."): len(module.weight)
        for path, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, nn.Embedding) and (not owners or module in tables)
    }


def default_init(model: nn.Module, fallback: Init) -> Init:
    """Returns what initialises each module: `_init_weights` inside a Hugging Face model, else `fallback`.

    A PEFT layer resets its adapters itself.
    """
    adapters, lora = adapter_prefixes(model), adapter_initialisers(model, fallback)
    by_path: dict[str, Init] = {}
    chosen: dict[nn.Module, Init] = {}
    for path, module in model.named_modules():
        inherited = by_path.get(path.rpartition(".")[0], fallback)
        by_path[path] = initialiser_of(module) if is_pretrained(module) else inherited
        if not f"{path}.".startswith(adapters):
            chosen[module] = by_path[path]
    chosen |= lora
    return lambda module: chosen[module](module) if module in chosen else None
