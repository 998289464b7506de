"""Reads what transformers keeps private about loading and initialising, and never imports it unasked."""

import sys
from collections.abc import Callable
from typing import Any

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


def conversions_of(pretrained: Any) -> tuple[list[Any], list[Any]]:
    """Returns the renamings, and then the converters, that `from_pretrained` applies to a checkpoint."""
    try:
        from transformers.conversion_mapping import get_model_conversion_mapping
    except ImportError:
        return [], []
    transforms: list[Any] = get_model_conversion_mapping(pretrained)
    converters = [transform for transform in transforms if hasattr(transform, "operations")]
    return [transform for transform in transforms if not hasattr(transform, "operations")], converters
