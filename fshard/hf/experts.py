"""Has a traced step compute transformers' stacked experts with `routed_linear`.

Every mixture of experts in transformers asks one registry for its forward function. Its own functions all
compute the same thing, by ways that either depend on data or hide that each token is independent.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fshard.capture import is_tracing
from fshard.hf.private import gate_of, normed_by_expert
from fshard.kernels.routed import routed_linear

_MODULE = "transformers.integrations.moe"
_ARGUMENTS = ("hidden_states", "top_k_index", "top_k_weights")


def is_experts(module: nn.Module) -> bool:
    """Returns whether the module holds stacked experts, in the form that the registry's functions take."""
    return all(hasattr(module, name) for name in ("is_transposed", "has_bias", "down_proj"))


def reroute_experts() -> None:
    """Makes the registry answer with `experts_forward` in a traced step, and as before outside one."""
    registry: Any = getattr(sys.modules.get(_MODULE), "ExpertsInterface", None)
    if hasattr(registry, "get_interface"):
        _reroute(registry)


@functools.cache
def _reroute(registry: Any) -> None:
    find = registry.get_interface

    @functools.wraps(find)
    def get_interface(self: object, *args: Any, **kwargs: Any) -> Callable[..., Tensor]:
        found: Callable[..., Tensor] = find(self, *args, **kwargs)
        is_stock = type(self) is registry and getattr(found, "__module__", "").startswith("transformers.")
        return experts_forward if is_stock and is_tracing() else found

    registry.get_interface = get_interface


def experts_forward(experts: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
    """Takes the tokens [tokens, width], and their experts and those experts' weights, both [tokens, k]."""
    hidden, chosen, weights = *args, *(kwargs[name] for name in _ARGUMENTS[len(args) :])
    (tokens, width), k = hidden.shape, chosen.shape[-1]
    index = chosen.reshape(-1)

    def project(x: Tensor, name: str) -> Tensor:
        weight = getattr(experts, name)
        y = routed_linear(x, weight.transpose(1, 2) if experts.is_transposed else weight, index)
        if not experts.has_bias:
            return y
        # As a product, a bias too stays on its expert's rank.
        bias = getattr(experts, f"{name}_bias").to(y.dtype).unsqueeze(2)
        return y + routed_linear(torch.ones(tokens * k, 1, dtype=y.dtype, device=y.device), bias, index)

    autocast = torch.is_autocast_enabled(hidden.device.type)
    x = hidden.to(torch.get_autocast_dtype(hidden.device.type) if autocast else experts.down_proj.dtype)
    x = x.unsqueeze(1).expand(tokens, k, width).reshape(tokens * k, width)
    gated = getattr(experts, "has_gate", True)
    y = gate_of(experts)(project(x, "gate_up_proj")) if gated else experts.act_fn(project(x, "up_proj"))
    y = normed_by_expert(experts, project(y, "down_proj"), index)
    return (y.view(tokens, k, y.shape[1]) * weights.reshape(tokens, k, 1)).sum(1).to(hidden.dtype)
