"""Running `init` over a model whose leaves are never all in memory."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from fshard.errors import CheckpointError
from fshard.weights.defaults import Init, default_init
from fshard.weights.lazy import Lazy, Workspace
from fshard.weights.matching import Wanted


def initialise(
    model: nn.Module, leaves: Sequence[Wanted], workspace: Workspace, init: Init | None, seed: int
) -> None:
    """Call `init` on each module that has a leaf to write, children first, as `model.apply` would.

    Each call draws from the CPU generator, seeded by `seed` and the module's path alone. With no `init`
    it is the model's own, and a tied leaf keeps its first owner's values, as if it were tied afterwards.
    """
    function = init or default_init(model)
    under: dict[str, list[tuple[int, str]]] = {}
    lazies: dict[str, Tensor] = {}
    try:
        for index, leaf in enumerate(leaves):
            first = _stand_in(workspace, index, leaf.tensor, defers=False)
            tied = first if init else _stand_in(workspace, index, leaf.tensor, defers=True)
            assign(model, leaf.names[1:], tied)
            assign(model, leaf.names[:1], first)
            for name in leaf.names:
                lazies[name], parts = _held(model, name), name.split(".")
                for depth in range(len(parts)):
                    under.setdefault(".".join(parts[:depth]), []).append((index, name))
        defers = any(workspace.defers(leaves[index].tensor) for index in workspace.writable)
        with torch.no_grad(), torch.device("cpu"), torch.random.fork_rng(devices=[]):
            with workspace.deferral.active(Lazy) if defers else nullcontext():
                for path, module in _children_first(model, "", set()):
                    if any(index in workspace.writable for index, _ in under.get(path, ())):
                        digest = hashlib.blake2b(f"{seed} {path}".encode(), digest_size=8).digest()
                        torch.default_generator.manual_seed(int.from_bytes(digest))
                        function(module)
                        for _, name in under[path]:
                            _adopt(model, name, lazies[name])
            workspace.release(force=True)
    finally:
        for leaf in leaves:
            assign(model, leaf.names, leaf.tensor)
        workspace.deferral.compute_all()  # what `init` has kept for itself


def assign(model: nn.Module, names: Sequence[str], x: Tensor) -> None:
    """Make `x` the parameter or buffer of each name."""
    for name in names:
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, x)


def _held(model: nn.Module, name: str) -> Any:
    owner, _, attribute = name.rpartition(".")
    return getattr(model.get_submodule(owner), attribute)


def _stand_in(workspace: Workspace, index: int, x: Tensor, *, defers: bool) -> Tensor:
    lazy = Lazy.of(workspace, index, x, defers)
    return nn.Parameter(lazy, x.requires_grad) if isinstance(x, nn.Parameter) else lazy


def _adopt(model: nn.Module, name: str, lazy: Tensor) -> None:
    """If `init` replaced a leaf instead of filling it, take the new one's values."""
    now = _held(model, name)
    if now is lazy:
        return
    if not isinstance(now, Tensor) or now.shape != lazy.shape or now.is_meta:
        raise CheckpointError(f"init replaced {name}, but not by values of its shape, {tuple(lazy.shape)}.")
    lazy.copy_(now)
    assign(model, [name], lazy)


def _children_first(module: nn.Module, path: str, seen: set[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    seen.add(module)
    for name, child in module.named_children():
        if child not in seen:
            yield from _children_first(child, f"{path}.{name}" if path else name, seen)
    yield path, module
