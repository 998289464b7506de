"""Reads what transformers keeps private, and never imports it unasked."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import nn

Init = Callable[[nn.Module], object]
"""Fills one module's own leaves in place."""


def is_pretrained(module: nn.Module) -> bool:
    """Returns whether the module is a `PreTrainedModel`."""
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def initialiser_of(pretrained: Any) -> Init:
    """Returns what initialises one submodule of this model."""
    initialise: Init = pretrained._init_weights
    return initialise


def ignored_keys(pretrained: nn.Module, kind: str) -> list[str]:
    """Returns patterns of the keys that may be "missing" from its checkpoints, or "unexpected" in them."""
    return list(getattr(pretrained, f"_keys_to_ignore_on_load_{kind}", None) or ())


def conversions_of(pretrained: Any) -> list[Any]:
    """Returns new copies of the renamings and converters that `from_pretrained` applies to a checkpoint."""
    try:
        from transformers.conversion_mapping import get_model_conversion_mapping
    except ImportError:
        return []
    return list(get_model_conversion_mapping(pretrained))


def reversed_conversions_of(pretrained: Any) -> list[Any]:
    """Returns those that `save_pretrained` applies. It restores a prefix only if the loaded file had it."""
    transforms = getattr(pretrained, "_weight_conversions", None)
    if transforms is None:
        transforms = [each for each in _current_conversions(pretrained) if not _changes_prefix(each)]
    return [transform.reverse_transform() for transform in reversed(transforms)]


def note_loaded(pretrained: Any, transforms: list[Any]) -> None:
    """Records the changes of prefix that a load made, as `from_pretrained` does, for a save to undo."""
    if any(_changes_prefix(each) and each.was_used() for each in transforms):
        current = transforms[: len(_current_conversions(pretrained))]
        pretrained._weight_conversions = [x for x in current if not _changes_prefix(x) or x.was_used()]


def _current_conversions(pretrained: Any) -> list[Any]:
    """Returns the conversions without the last few, which are for the names of every old model."""
    try:
        from transformers.conversion_mapping import get_model_conversion_mapping
    except ImportError:
        return []
    return list(get_model_conversion_mapping(pretrained, add_legacy=False))


def _changes_prefix(transform: object) -> bool:
    return type(transform).__name__ == "PrefixChange"


def float32_patterns(pretrained: nn.Module, dtype: torch.dtype) -> list[str]:
    """Returns patterns of the names that `from_pretrained` keeps in float32 when it is asked for `dtype`."""
    always = getattr(pretrained, "_keep_in_fp32_modules_strict", None) or ()
    for_range = getattr(pretrained, "_keep_in_fp32_modules", None) or ()
    globs = {torch.float16: [*always, *for_range], torch.bfloat16: [*always]}.get(dtype, [])
    return [glob.replace("*", ".*") for glob in globs]


def unsaved_keys(pretrained: nn.Module) -> set[str]:
    """Returns the names that `save_pretrained` leaves out."""
    return set(getattr(pretrained, "_keys_to_ignore_on_save", None) or ())


def forced_ties(pretrained: Any) -> dict[str, str]:
    """Returns the source of each tied weight, by name, if no configuration could untie them, as in T5.

    It is the model's own record, from which `from_pretrained` drops those that it unties.
    """
    ties: dict[str, str] = getattr(pretrained, "all_tied_weights_keys", None) or {}
    with suppress(Exception):  # not every configuration can be built from this alone
        if ties and type(pretrained.config)(tie_word_embeddings=False).tie_word_embeddings:
            return ties
    return {}


def gate_of(experts: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    """Returns the activation that stacked experts apply to their fused gate and up projection."""
    gate: Callable[[torch.Tensor], torch.Tensor] = experts._apply_gate
    return gate


def normed_by_expert(experts: Any, rows: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """Returns the experts' results after the norm that some models apply to them."""
    has_norm = getattr(experts, "has_post_expert_norm", False)
    return experts._apply_post_expert_norm(rows, index) if has_norm else rows


def build_on_meta(cls: Any, config: object) -> nn.Module:
    """Returns a model of this class with no memory."""
    with torch.device("meta"):
        model: nn.Module = cls._from_config(config)
    return model
