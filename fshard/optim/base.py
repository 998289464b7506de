"""What a gradient transformation is, and the ways to compose and apply them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from torch import Tensor

from fshard.errors import ArgumentError
from fshard.optim.leaves import map_floats
from fshard.trees import Path, combine, flatten, leaves_like, partition

T = TypeVar("T")
S = TypeVar("S")
S2 = TypeVar("S2")

Predicate = Callable[[str, Tensor], bool]
"""Chooses leaves by their dotted path and their value."""


class Update(Protocol[S]):
    def __call__(self, updates: T, state: S, params: Any = None) -> tuple[T, S]: ...


@dataclass(frozen=True)
class Transform(Generic[S]):
    """Two pure functions: `init(params)` makes a state, and `update(grads, state, params)` advances it.

    Leaves that aren't floating point, and gradients that are `None`, pass through untouched.
    """

    init: Callable[[Any], S]
    update: Update[S]


def stateless(fn: Callable[[Any, Any], Any]) -> Transform[tuple[()]]:
    """A transformation from `fn(updates, params) -> updates`.

    >>> import torch
    >>> signs = stateless(lambda updates, params: [u.sign() for u in updates])
    >>> signs.update([torch.tensor(-3.0)], ())
    ([tensor(-1.)], ())
    """

    def update(updates: T, state: tuple[()], params: Any = None) -> tuple[T, tuple[()]]:
        return fn(updates, params), state

    return Transform(lambda params: (), update)


def chain(*transforms: Transform[Any]) -> Transform[tuple[Any, ...]]:
    """Each transformation in turn. The state is a tuple of theirs.

    >>> import torch
    >>> from fshard.optim import clip_by_global_norm, sgd
    >>> optimizer = chain(clip_by_global_norm(1.0), sgd(0.1))
    >>> grads = {"w": torch.tensor([3.0, 4.0])}
    >>> optimizer.update(grads, optimizer.init(grads))[0]
    {'w': tensor([-0.0600, -0.0800])}
    """

    def update(updates: T, state: tuple[Any, ...], params: Any = None) -> tuple[T, tuple[Any, ...]]:
        states = []
        for transform, old in zip(transforms, state, strict=True):
            updates, new = transform.update(updates, old, params)
            states.append(new)
        return updates, tuple(states)

    return Transform(lambda params: tuple(transform.init(params) for transform in transforms), update)


def partitioned(
    predicate: Predicate, matching: Transform[S], other: Transform[S2]
) -> Transform[tuple[S, S2]]:
    """One transformation for the leaves that `predicate(path, leaf)` picks, and another for the rest.

    >>> import torch
    >>> from fshard.optim import adamw, muon
    >>> optimizer = partitioned(lambda path, p: p.ndim == 2, muon(), adamw())
    >>> list(optimizer.init({"weight": torch.ones(2, 2), "bias": torch.ones(2)})[1].mu)
    ['bias']
    """

    def init(params: Any) -> tuple[S, S2]:
        first, second = partition(params, predicate)
        return matching.init(first), other.init(second)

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


def apply_updates(params: T, updates: Any) -> T:
    """`params + updates`, leaf by leaf, in each parameter's own dtype.

    >>> import torch
    >>> apply_updates({"w": torch.ones(2), "b": torch.ones(1)}, {"w": torch.ones(2), "b": None})
    {'w': tensor([2., 2.]), 'b': tensor([1.])}
    """
    return map_floats(lambda p, u: p if u is None else (p + u).to(p.dtype), params, updates)


def _pick(by_path: dict[Path, Any], like: object) -> Any:
    leaves, structure = flatten(like)
    pairs = zip(structure.paths(), leaves, strict=True)
    return structure.unflatten([None if leaf is None else by_path.get(path) for path, leaf in pairs])
