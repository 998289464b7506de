"""Runs `init` over a model whose leaves are never all in memory.

Each leaf is replaced by a stand-in, which is whole in a `Workspace` only while something is using it.
"""

import hashlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from fshard.compat.tensors import make_wrapper, no_torch_function, storage_users
from fshard.errors import CheckpointError
from fshard.hf.private import Init
from fshard.hf.weights import default_init
from fshard.io.init import deferral
from fshard.io.init.expressions import InitExpr, Search
from fshard.io.matching import ModelLeaf
from fshard.ir.graph import find_in_call, map_call

aten = torch.ops.aten

_UNSET_BYTE = 0xA5
_CHUNK = 1 << 18


def initialise(
    model: nn.Module, leaves: Sequence[ModelLeaf], workspace: "Workspace", init: Init | None, seed: int
) -> None:
    """Calls `init` on each module that has a leaf to write, children first, as `model.apply` would.

    Each call draws from the CPU generator, seeded by `seed` and the module's path alone. With no `init`
    it is the model's own, and a tied leaf keeps its first owner's values, as if it were tied afterwards.
    """
    function = init or default_init(model, _reset)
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
            with workspace.deferral.active(LazyLeaf) if defers else nullcontext():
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


class Workspace:
    """The leaves that are whole just now. Leaves are known by their positions.

    A large leaf starts as a deferred tensor. If it is still one when released, it goes to `exprs`.

    Args:
        writable: The leaves that have no value yet. Writes to the others are dropped.
        store: Keeps this rank's piece of a whole leaf.
        fetch: A new, whole copy of a leaf, from its pieces. It is given the leaf's expression if this rank
            has one, and returns that if all the ranks have it.
        shared: Whether there are other ranks. If not, deferring would save nothing.
    """

    def __init__(
        self,
        writable: Collection[int],
        store: Callable[[int, Tensor], None],
        fetch: Callable[[int, InitExpr | None], Tensor | InitExpr],
        search: Search,
        *,
        shared: bool,
    ) -> None:
        self.writable, self._store, self._fetch = frozenset(writable), store, fetch
        self.deferral, self._shared = deferral.Deferral(search), shared
        self.exprs: dict[int, InitExpr] = {}
        self.unwritten = set(writable)  # an expression may have gaps too, which show when it is computed
        self._valueless = set(writable)
        self._open: dict[int, tuple[Tensor, int]] = {}

    def defers(self, leaf: Tensor) -> bool:
        return self._shared and leaf.numel() >= deferral.LARGE and _is_inexact(leaf)

    def touched(self, index: int) -> bool:
        return index in self._open or index not in self._valueless

    def whole(self, leaf: "LazyLeaf", *, overwritten: bool) -> Tensor:
        if leaf.position not in self._open:
            expr = self.exprs.pop(leaf.position, None)
            if overwritten or leaf.position in self._valueless:
                x = self._unset(leaf)
            else:
                found = self._fetch(leaf.position, expr)
                x = self.deferral.make(leaf.shape, found) if isinstance(found, InitExpr) else found
            self._open[leaf.position] = x, storage_users(x)
        return self._open[leaf.position][0]

    def release(self, keep: Collection[int] = (), *, force: bool = False) -> None:
        """Stores and frees the whole leaves, but for those to `keep` and those that still have views."""
        for index, (x, users) in list(self._open.items()):
            if index in keep or (storage_users(x) > users and not force):
                continue
            del self._open[index]
            if index not in self.writable:
                continue
            self._valueless.discard(index)
            self.unwritten.discard(index)
            if expr := self.deferral.expr_of(x):
                self.exprs[index] = expr
            else:
                self._store(index, x)
                if has_unset(x):
                    self.unwritten.add(index)

    def _unset(self, like: Tensor) -> Tensor:
        """Returns a tensor in which `has_unset` can tell that nothing was written."""
        if self.defers(like):
            return self.deferral.make(like.shape, InitExpr.full(like.numel(), like.dtype, torch.nan))
        x = torch.empty(like.shape, dtype=like.dtype, device="cpu")
        if _is_inexact(x):
            return x.fill_(torch.nan)
        x.view(-1).view(torch.uint8).fill_(_UNSET_BYTE)
        return x


class LazyLeaf(Tensor):
    """A CPU tensor whose data is in a `Workspace`. Its views are plain tensors."""

    workspace: Workspace
    position: int
    defers: bool  # it is a tied name, which doesn't overwrite what another name wrote

    __torch_function__ = no_torch_function

    @staticmethod
    def of(workspace: Workspace, index: int, like: Tensor, defers: bool) -> "LazyLeaf":
        lazy: LazyLeaf = make_wrapper(
            LazyLeaf, tuple(like.shape), dtype=like.dtype, device=torch.device("cpu"), requires_grad=False
        )
        lazy.workspace, lazy.position, lazy.defers = workspace, index, defers
        return lazy

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        self.detach().copy_(value)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"Lazy({tuple(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        used = list(find_in_call(args, kwargs, LazyLeaf))
        first, workspace = used[0], used[0].workspace
        if op.overloadpacket in (aten.detach, aten.alias):
            return LazyLeaf.of(workspace, first.position, first, first.defers)
        overwritten = op.overloadpacket in deferral.OVERWRITES and len(used) == 1 and args[0] is first
        settled = first.position not in workspace.writable or (
            first.defers and workspace.touched(first.position)
        )
        if overwritten and settled:
            return first
        workspace.release(keep=[leaf.position for leaf in used])
        plain, named = map_call(args, kwargs, LazyLeaf, lambda x: workspace.whole(x, overwritten=overwritten))
        result = workspace.deferral.call(op, plain, named)
        return kwargs.get("out", args[0] if plain and result is plain[0] else result)


def _is_inexact(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def has_unset(x: Tensor) -> bool:
    """Returns whether any of a `Workspace`'s tensor was left unwritten."""
    if not _is_inexact(x):
        return bool((x.view(-1).view(torch.uint8) == _UNSET_BYTE).all())
    # A sum is many times quicker than `isnan`, but inf - inf is NaN too, and float8 has no sum.
    suspects = (chunk for chunk in x.view(-1).split(_CHUNK) if x.itemsize == 1 or chunk.sum().isnan())
    return any(chunk.isnan().any() for chunk in suspects)


def _reset(module: nn.Module) -> None:
    reset = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
    if reset is not None:
        reset()


def assign(model: nn.Module, names: Sequence[str], x: Tensor) -> None:
    """Makes `x` the parameter or buffer of each name."""
    for name in names:
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, x)


def _held(model: nn.Module, name: str) -> Any:
    owner, _, attribute = name.rpartition(".")
    return getattr(model.get_submodule(owner), attribute)


def _stand_in(workspace: Workspace, index: int, x: Tensor, *, defers: bool) -> Tensor:
    lazy = LazyLeaf.of(workspace, index, x, defers)
    return nn.Parameter(lazy, x.requires_grad) if isinstance(x, nn.Parameter) else lazy


def _adopt(model: nn.Module, name: str, lazy: Tensor) -> None:
    """Takes the new leaf's values, if `init` replaced a leaf instead of filling it."""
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
