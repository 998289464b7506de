"""Finds the model that some named tensors belong to, which alone knows the keys of its files."""

import copy
import inspect
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor, nn

from fshard.hf.adapters import unwrapped_model
from fshard.hf.private import build_on_meta
from fshard.hf.weights import saved_config
from fshard.ir import Shape

_DISTRIBUTED: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()


def remember(model: nn.Module) -> None:
    """Notes a model whose parameters have been handed out, for as long as it lives."""
    _DISTRIBUTED.pop(id(model), None)
    _DISTRIBUTED[id(model)] = model


def leaves_of(model: nn.Module) -> dict[str, Tensor]:
    """Returns the parameters and the buffers, under all their names."""
    parameters = model.named_parameters(remove_duplicate=False)
    return dict((*parameters, *model.named_buffers(remove_duplicate=False)))


def find_models(shapes: Mapping[str, Shape], folder: Path) -> list[nn.Module]:
    """Returns the distributed models that have these leaves, latest first, or else the folder's own model."""
    kind = saved_config(folder).get("model_type")
    models = [model for model in reversed(list(_DISTRIBUTED.values())) if _fits(model, shapes)]
    models = [model for model in models if kind in (None, _kind_of(model))]
    if models or kind is None:
        return models
    return next(([model] for model in described_by(folder) if _fits(model, shapes)), [])


def _fits(model: nn.Module, shapes: Mapping[str, Shape]) -> bool:
    """Returns whether they are some of the model's leaves, or all its parameters and more."""
    leaves = leaves_of(model)
    shared = [name for name in shapes if name in leaves]
    covered = len(shared) == len(shapes) or all(name in shapes for name, _ in model.named_parameters())
    return bool(shared) and covered and all(leaves[name].shape == shapes[name] for name in shared)


def _kind_of(model: nn.Module) -> object:
    return getattr(getattr(unwrapped_model(model)[1], "config", None), "model_type", None)


def described_by(folder: Path) -> Iterator[nn.Module]:
    """Yields, on the meta device, each model that the folder's config may be of: first those it names."""
    transformers: Any = sys.modules.get("transformers")
    if transformers is None:
        return
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception:  # it describes no model that transformers has
        return
    yield from _family_of(config)


def parts_of_other_architectures(model: Any, keys: Collection[str]) -> set[str]:
    """Returns the keys of layers that the model lacks, but another class has under the same configuration.

    BERT's files have a pooler, for one, which its masked language model leaves out.
    """
    prefix, family = f"{model.base_model_prefix}.", _family_of(model.config)
    layers = {path.removeprefix(prefix) for path, _ in model.named_modules(remove_duplicate=False)}
    absent = {key for key in keys if key.removeprefix(prefix).rpartition(".")[0] not in layers}
    unknown = set(absent)
    while unknown and (other := next(family, None)) is not None:
        names = {name.removeprefix(prefix) for name in leaves_of(other)}
        unknown = {key for key in unknown if key.removeprefix(prefix) not in names}
    return absent - unknown


def _family_of(config: Any) -> Iterator[nn.Module]:
    package = sys.modules.get(type(config).__module__.rpartition(".")[0])
    for name in dict.fromkeys((*(config.architectures or ()), *getattr(package, "__all__", ()))):
        if name.endswith(("PreTrainedModel", "Processor", "Tokenizer", "Extractor", "Fast", "Pil")):
            continue
        model = None
        with suppress(Exception):  # a class of the family may need another configuration, or library
            cls = getattr(package, name)
            if inspect.isclass(cls) and getattr(cls, "config_class", None) is type(config):
                model = build_on_meta(cls, copy.deepcopy(config))
        if model is not None:
            yield model
