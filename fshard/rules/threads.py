"""Runs the ranks of one mesh axis as threads of this process, so that handlers can call collectives."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from fshard.ir import Coords, spell
from fshard.ir.groups import bind_axes, reduce_stacked

T = TypeVar("T")
AXIS = "axis"


def reduce(parts: Sequence[Tensor], kind: str) -> Tensor:
    return reduce_stacked(torch.stack(list(parts)), kind)


class _AbandonedError(RuntimeError):
    """A peer ended without joining a collective."""


class _Mailbox:
    """The collectives that each rank along one axis has joined so far."""

    def __init__(self, size: int) -> None:
        self.posts: list[list[tuple[str, Tensor]]] = [[] for _ in range(size)]
        self.ended = [False] * size
        self.changed = threading.Condition()

    def exchange(self, index: int, name: str, x: Tensor) -> list[Tensor]:
        with self.changed:
            turn = len(self.posts[index])
            self.posts[index].append((f"{name} of {spell(tuple(x.shape), x.dtype)}", x.clone()))
            self.changed.notify_all()
            self.changed.wait_for(
                lambda: all(len(posts) > turn or self.ended[k] for k, posts in enumerate(self.posts))
            )
            if any(len(posts) <= turn for posts in self.posts):
                raise _AbandonedError(f"only some ranks called {name}, so the others would hang")
            calls = {posts[turn][0] for posts in self.posts}
            if len(calls) > 1:
                raise RuntimeError(f"the ranks called different collectives: {', '.join(sorted(calls))}")
            return [posts[turn][1] for posts in self.posts]

    def end(self, index: int) -> None:
        with self.changed:
            self.ended[index] = True
            self.changed.notify_all()


@dataclass(frozen=True)
class _ThreadAxis:
    group: _Mailbox
    size: int
    index: int

    def all_reduce(self, x: Tensor, kind: str) -> Tensor:
        return reduce(self.group.exchange(self.index, f"all_reduce ({kind})", x), kind)

    def all_gather(self, x: Tensor) -> Tensor:
        return torch.stack(self.group.exchange(self.index, "all_gather", x))

    def reduce_scatter(self, x: Tensor) -> Tensor:
        return reduce(self.group.exchange(self.index, "reduce_scatter", x), "sum")[self.index]

    def all_to_all(self, x: Tensor) -> Tensor:
        return torch.stack([part[self.index] for part in self.group.exchange(self.index, "all_to_all", x)])

    def permute(self, x: Tensor, pairs: Sequence[tuple[int, int]]) -> Tensor:
        parts = self.group.exchange(self.index, "permute", x)
        return next((parts[source].clone() for source, to in pairs if to == self.index), torch.zeros_like(x))


def run_ranks(body: Callable[[Coords], T], ranks: Sequence[Coords], axis: int) -> dict[Coords, T]:
    """Runs `body` for all ranks at once, with mesh axis `axis` bound to the name `AXIS`."""
    size = 1 + max(coords[axis] for coords in ranks)
    groups = {coords: _Mailbox(size) for coords in ranks if coords[axis] == 0}
    done: dict[Coords, T] = {}
    errors: list[BaseException] = []

    def main(coords: Coords) -> None:
        group = groups[(*coords[:axis], 0, *coords[axis + 1 :])]
        try:
            with bind_axes({AXIS: _ThreadAxis(group, size, coords[axis])}), torch.no_grad():
                done[coords] = body(coords)
        except BaseException as error:
            errors.append(error)
        finally:
            group.end(coords[axis])

    threads = [threading.Thread(target=main, args=(coords,), daemon=True) for coords in ranks]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise min(errors, key=lambda error: isinstance(error, _AbandonedError))
    return done


def on_threads(fn: Callable[[Tensor], Tensor], values: Sequence[object]) -> list[object]:
    """Returns what `fn` gives on each rank of `AXIS`, for its own one of `values`. For examples."""
    ranks = [(rank,) for rank in range(len(values))]
    results = run_ranks(lambda coords: fn(torch.tensor(values[coords[0]])), ranks, 0)
    return [results[coords].tolist() for coords in ranks]
