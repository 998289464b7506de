"""What a gradient transformation is, the ways to compose and apply them, and their per-leaf arithmetic."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeGuard, TypeVar

import torch
from torch import Tensor

from fshard.capture.replay import replayed
from fshard.errors import ArgumentError
from fshard.errors.arguments import checks_arguments
from fshard.trees import Path, combine, flatten, leaves_like, partition, tree_leaves, tree_map
from fshard.trees.packed import FROZEN, is_packed

T = TypeVar("T")
S = TypeVar("S")
S2 = TypeVar("S2")

Predicate = Callable[[str, Tensor], bool]
"""Chooses leaves by their dotted path and their value."""


class Update(Protocol[S]):
    def __call__(self, updates: T, state: S, params: Any = None) -> tuple[T, S]: ...


@checks_arguments("init?", "update")
@dataclass(frozen=True)
class Transform(Generic[S]):
    """Two pure functions: `init(params)` makes a state, and `update(grads, state, params)` advances it.

    Leaves that aren't floating point, and gradients that are `None`, pass through untouched.
    """

    init: Callable[[Any], S]
    update: Update[S]


@checks_arguments("fn")
def stateless(fn: Callable[[Any, Any], Any]) -> Transform[tuple[()]]:
    """Makes a transformation from `fn(updates, params) -> updates`.

    >>> import torch
    >>> signs = stateless(lambda updates, params: [u.sign() for u in updates])
    >>> signs.update([torch.tensor(-3.0)], ())
    ([tensor(-1.)], ())
    """

    @checks_arguments()
    def update(updates: T, state: tuple[()], params: Any = None) -> tuple[T, tuple[()]]:
        return fn(updates, params), state

    return Transform(lambda params: (), update)


@checks_arguments("transforms")
def chain(*transforms: Transform[Any]) -> Transform[tuple[Any, ...]]:
    """Applies each transformation in turn. The state is a tuple of theirs.

    >>> import torch
    >>> from fshard.optim import clip_by_global_norm, sgd
    >>> optimizer = chain(clip_by_global_norm(1.0), sgd(0.1))
    >>> grads = {"w": torch.tensor([3.0, 4.0])}
    >>> optimizer.update(grads, optimizer.init(grads))[0]
    {'w': tensor([-0.0600, -0.0800])}
    """

    @checks_arguments()
    def update(updates: T, state: tuple[Any, ...], params: Any = None) -> tuple[T, tuple[Any, ...]]:
        if len(state) != len(transforms):
            raise ArgumentError(f"update's state must be this chain's own, a tuple of {len(transforms)}.")
        states = []
        for transform, old in zip(transforms, state, strict=True):
            updates, new = transform.update(updates, old, params)
            states.append(new)
        return updates, tuple(states)

    return Transform(lambda params: tuple(transform.init(params) for transform in transforms), update)


@checks_arguments("predicate", "matching", "other")
def partitioned(
    predicate: Predicate, matching: Transform[S], other: Transform[S2]
) -> Transform[tuple[S, S2]]:
    """Applies one transformation to the leaves that `predicate(path, leaf)` picks, and one to the rest.

    >>> import torch
    >>> from fshard.optim import adamw, muon
    >>> optimizer = partitioned(lambda path, p: p.ndim == 2, muon(), adamw())
    >>> list(optimizer.init({"weight": torch.ones(2, 2), "bias": torch.ones(2)})[1].mu)
    ['bias']
    """

    def init(params: Any) -> tuple[S, S2]:
        first, second = partition(params, predicate)
        return matching.init(first), other.init(second)

    @checks_arguments()
    def update(updates: T, state: tuple[S, S2], params: Any = None) -> tuple[T, tuple[S, S2]]:
        if params is None:
            raise ArgumentError("partitioned needs the parameters: call update(grads, state, params).")
        leaves, structure = flatten(updates)
        grads = dict(zip(structure.paths(), leaves, strict=True))
        own, rest = partition(params, predicate)
        first, first_state = matching.update(_pick(grads, own), state[0], own)
        second, second_state = other.update(_pick(grads, rest), state[1], rest)
        joined = structure.unflatten(leaves_like(structure, combine(first, second)))
        return joined, (first_state, second_state)

    return Transform(init, update)


@checks_arguments()
def apply_updates(params: T, updates: Any) -> T:
    """Returns `params + updates`, leaf by leaf, in each parameter's own dtype.

    >>> import torch
    >>> apply_updates({"w": torch.ones(2), "b": torch.ones(1)}, {"w": torch.ones(2), "b": None})
    {'w': tensor([2., 2.]), 'b': tensor([1.])}
    """
    with requiring("apply_updates's updates must be a tree of tensors like its params"):
        return map_floats(lambda p, u: p if u is None else (p + u).to(p.dtype), params, updates)


def _pick(by_path: dict[Path, Any], like: object) -> Any:
    leaves, structure = flatten(like)
    pairs = zip(structure.paths(), leaves, strict=True)
    return structure.unflatten([None if leaf is None else by_path.get(path) for path, leaf in pairs])


# For writing transformations


def is_float(leaf: object) -> TypeGuard[Tensor]:
    if is_packed(leaf):
        raise ArgumentError(f"An optimizer was given a quantized weight. {FROZEN}")
    return isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex())


def map_floats(fn: Callable[..., Tensor], tree: T, *rest: object) -> T:
    """Does `tree_map` over the floating-point leaves. The others are kept as they are.

    `fn` must be as pure as `replayed` asks.
    """
    each = replayed(fn)
    return tree_map(lambda leaf, *others: each(leaf, *others) if is_float(leaf) else leaf, tree, *rest)


def advance(fn: Callable[[Tensor, Tensor], Tensor], moments: T, grads: object) -> T:
    """Returns `fn(moment, grad)` in each moment's dtype. A moment without a gradient stays as it is."""
    with requiring("update's updates must be a tree of gradients, like the params that init made state for"):
        return map_floats(lambda m, g: m if g is None else fn(m, g.to(m.dtype)), moments, grads)


@contextmanager
def requiring(rule: str) -> Iterator[None]:
    """States the rule that was broken if the block finds that two trees, or their leaves, are not alike."""
    try:
        yield
    except (TypeError, AttributeError) as error:
        raise ArgumentError(f"{rule}. {error}") from error


def zeros_like(params: object) -> Any:
    """Returns a zero for each floating-point parameter, laid out as it is."""
    return tree_map(lambda p: torch.zeros_like(p) if is_float(p) else None, params)


def zero_count(params: object) -> Tensor:
    """Returns a step count, on the parameters' device so that no step waits for a copy from the host."""
    leaves = tree_leaves(params)
    if any(isinstance(leaf, torch.nn.Module | Iterator) for leaf in leaves):
        raise ArgumentError(
            "An optimizer's init takes a tree of tensors as params, not a module or an iterator. "
            "Pass what fshard.distribute returned, or dict(model.named_parameters())."
        )
    device = next((leaf.device for leaf in leaves if isinstance(leaf, Tensor)), None)
    return torch.zeros((), dtype=torch.int64, device=device)


def as_real(leaf: Tensor) -> Tensor:
    return torch.view_as_real(leaf.resolve_conj()) if leaf.is_complex() else leaf


class Scalar:
    """A number computed once a step in float64, and cast once for each dtype of leaf that meets it."""

    def __init__(self, value: float | Tensor) -> None:
        self._value = value
        self._casts: dict[torch.dtype, Tensor] = {}

    def like(self, leaf: Tensor) -> float | Tensor:
        """Returns the number, in a form that leaves the dtype of `leaf` as it is."""
        if not isinstance(self._value, Tensor):
            return self._value
        dtype = leaf.dtype.to_real()
        if leaf.ndim > 0:
            dtype = torch.promote_types(dtype, torch.float32)
        if dtype not in self._casts:
            self._casts[dtype] = self._value.to(dtype)
        return self._casts[dtype]


def require_range(name: str, value: float, below: float = float("inf")) -> None:
    if not 0 <= value < below:
        raise ArgumentError(f"{name} must be in [0, {below}), but is {value}.")
