"""Policies for a Hugging Face model: its declared tensor-parallel plan, and its stacked experts."""

from collections.abc import Iterator, Mapping

from torch import nn
from torch.distributed.tensor import Shard

from fshard.errors import PolicyError
from fshard.errors.arguments import checks_arguments
from fshard.hf.experts import is_experts
from fshard.ir import Place
from fshard.policy.decisions import Policy
from fshard.policy.paths import matches, split
from fshard.policy.presets import path_policy


@checks_arguments()
def hf_tp_policy(model: nn.Module, axis: str = "tp") -> Policy:
    """Place on `axis` the weights that the model's `tp_plan` calls column-wise or row-wise.

    It wraps nothing, so combine it: `or_policy(hf_tp_policy(model), ModuleWrapPolicy({Block}))`.
    The model may sit inside another module. A LoRA adapter is split to match the layer it adapts.

    >>> model = nn.ModuleDict({"down": nn.Linear(8, 4)})
    >>> model.tp_plan = {"down": "rowwise"}
    >>> hf_tp_policy(model)
    path_policy({'down.weight': Place(tp=Shard(1))})
    """
    if not isinstance(model, nn.Module):
        raise PolicyError(f"hf_tp_policy takes the model itself, but got a {type(model).__name__}.")
    plan = dict(_declared(model, ""))
    dims: dict[str, int] = {}
    seen: set[int] = set()
    for path, parameter in model.named_parameters(remove_duplicate=False):
        dim = _split_dim(model, plan, path, parameter.ndim)
        if dim is not None and id(parameter) not in seen:
            seen.add(id(parameter))
            dims[path] = dim
    if not dims:
        raise PolicyError(
            f"{type(model).__name__} declares no tensor-parallel plan. Write one, as in "
            f"path_policy({{'**.up.weight': Place({axis}=Shard(0)), "
            f"'**.down.weight': Place({axis}=Shard(1))}})."
        )
    return path_policy({path: Place(**{axis: Shard(dim)}) for path, dim in dims.items()})


@checks_arguments()
def hf_ep_policy(model: nn.Module, axis: str = "ep") -> Policy:
    """Place the model's stacked expert weights on `axis`, so that each rank holds some of the experts.

    Name `axis` in `shard`'s `data_axes` too, so that it also splits the batch. It wraps nothing, so combine
    it: `or_policy(hf_ep_policy(model), ModuleWrapPolicy({Block}))`. The model may sit inside another module.

    >>> import torch
    >>> experts = nn.ParameterDict({"down_proj": torch.ones(8, 4, 4)})
    >>> experts.is_transposed = experts.has_bias = False  # as transformers marks its own
    >>> hf_ep_policy(nn.ModuleDict({"experts": experts}))
    path_policy({'experts.down_proj': Place(ep=Shard(0))})
    """
    if not isinstance(model, nn.Module):
        raise PolicyError(f"hf_ep_policy takes the model itself, but got a {type(model).__name__}.")
    paths = [
        path
        for prefix, module in model.named_modules()
        if is_experts(module)
        for path, parameter in module.named_parameters(prefix, recurse=False)
        if parameter.ndim > 1 and len(parameter) == len(module.get_parameter("down_proj"))
    ]
    if not paths:
        raise PolicyError(
            f"{type(model).__name__} has none of transformers' stacked experts. For a model that calls "
            f"fshard.routed_linear, write path_policy({{'**.experts.*': Place({axis}=Shard(0))}})."
        )
    return path_policy(dict.fromkeys(paths, Place(**{axis: Shard(0)})))


def _declared(module: nn.Module, prefix: str) -> Iterator[tuple[str, str]]:
    """Yields patterns and styles. A wrapper may forward `tp_plan`: patterns that fit nothing do no harm."""
    plan = getattr(module, "tp_plan", None) or getattr(module, "_tp_plan", None)
    if isinstance(plan, Mapping):
        yield from ((prefix + pattern, style) for pattern, style in plan.items() if isinstance(style, str))
    for name, child in module.named_children():
        yield from _declared(child, f"{prefix}{name}.")


def _split_dim(model: nn.Module, plan: Mapping[str, str], path: str, ndim: int) -> int | None:
    parts = split(path)
    inner = next((i for i, part in enumerate(parts) if part == "base_layer" or part.startswith("lora_")), -1)
    owner, adapter = ".".join(parts[:inner]), parts[inner]
    style = next((s for name in (path, owner) for pattern, s in plan.items() if matches(pattern, name)), "")
    columns = "colwise" in style
    if ndim == 0 or not (columns or "rowwise" in style):
        return None
    if adapter.startswith("lora_") and adapter != ("lora_B" if columns else "lora_A"):
        return None
    if ndim == 1 or parts[-1].endswith("bias"):
        return ndim - 1 if columns else None
    holder = model.get_submodule(".".join(parts[:-1]))
    inputs_first = isinstance(holder, nn.Embedding) or type(holder).__name__ == "Conv1D"
    return ndim - 1 if columns == inputs_first else ndim - 2
