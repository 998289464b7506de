"""Applies transformers' conversion tables, between the keys of a model's files and its names in memory."""

import copy
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from fshard.hf.private import conversions_of, note_loaded, reversed_conversions_of


@dataclass(frozen=True)
class Conversion:
    """Makes some tensors from others, as by cutting a fused projection or stacking experts.

    `run` takes the sources, in order, and returns the results by name. It takes meta tensors too.
    """

    sources: tuple[str, ...]
    run: Callable[[Sequence[Tensor]], Mapping[str, Tensor]]


@dataclass(frozen=True)
class Translation:
    """What becomes of each of some keys: it is renamed, perhaps to itself, or is a source of a conversion."""

    renamed: Mapping[str, str]
    conversions: Sequence[Conversion] = ()

    def steps(self) -> list[Conversion]:
        """Returns the conversions, with one for each renaming."""
        renamings = [Conversion((old,), partial(_named, new)) for old, new in self.renamed.items()]
        return [*renamings, *self.conversions]

    def apply(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        results = (step.run([tensors[key] for key in step.sources]) for step in self.steps())
        return {key: x for result in results for key, x in result.items()}


def _named(name: str, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    return {name: tensors[0]}


_Groups = dict[str, tuple[Any, list[tuple[str, str]]]]
"""By the name of its first result: a converter, and each source's key with the pattern that it matched."""


def from_file(pretrained: Any, keys: Iterable[str], names: Collection[str], *, note: bool) -> Translation:
    """Returns what `from_pretrained` does with a file's keys. With `note`, `to_file` keeps their prefix."""
    transforms, prefix = conversions_of(pretrained), f"{pretrained.base_model_prefix}."
    renamings, converters = _by_kind(transforms)

    def known(key: str) -> str | None:
        stripped = [key.removeprefix(prefix)] * key.startswith(prefix)
        return next((name for name in (*stripped, prefix + key, key) if name in names), None)

    renamed: dict[str, str] = {}
    groups: _Groups = {}
    for key in sorted(keys, key=_natural):
        new, converter, pattern = _converted(converters, _renamed(renamings, key))
        if (name := known(new)) is None:
            renamed[key] = known(key) or key
        elif converter is None:
            renamed[key] = name
        else:
            groups.setdefault(name, (converter, []))[1].append((key, pattern))
    if note:
        note_loaded(pretrained, transforms)
    return Translation(renamed, _conversions(pretrained, groups, []))


def to_file(pretrained: Any, names: Iterable[str]) -> Translation:
    """Returns what `save_pretrained` does with these of a model's names."""
    renamings, converters = _by_kind(reversed_conversions_of(pretrained))
    renamed: dict[str, str] = {}
    groups: _Groups = {}
    for name in sorted(names, key=_natural):
        key, converter, pattern = _converted(converters, name)
        if converter is None:
            renamed[name] = _renamed(renamings, name)
        else:
            groups.setdefault(key, (converter, []))[1].append((name, pattern))
    return Translation(renamed, _conversions(pretrained, groups, renamings))


def _by_kind(transforms: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    converters = [transform for transform in transforms if hasattr(transform, "operations")]
    return [transform for transform in transforms if not hasattr(transform, "operations")], converters


def _natural(key: str) -> list[str | int]:
    """Orders expert 2 before expert 10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", key))]


def _renamed(renamings: Sequence[Any], key: str) -> str:
    for renaming in renamings:
        key = renaming.rename_source_key(key)[0]
    return key


def _converted(converters: Sequence[Any], key: str) -> tuple[str, Any | None, str]:
    """Returns the new key, the first converter that takes this one, and the pattern by which it does."""
    for converter in converters:
        new, pattern = converter.rename_source_key(key)
        if pattern is not None:
            return new, converter, pattern
    return key, None, ""


def _conversions(pretrained: Any, groups: _Groups, renamings: Sequence[Any]) -> list[Conversion]:
    def run(first: str, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(groups[first][0])
        for (key, pattern), x in zip(groups[first][1], tensors, strict=True):
            converter.add_tensor(first, key, pattern, x)
        results = converter.convert(first, model=pretrained, config=pretrained.config)
        results = results[0] if isinstance(results, tuple) else results  # transformers 5.0 adds its errors
        return {_renamed(renamings, key): x[0] if isinstance(x, list) else x for key, x in results.items()}

    return [
        Conversion(tuple(key for key, _ in sources), partial(run, first))
        for first, (_, sources) in groups.items()
    ]
