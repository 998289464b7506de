"""Makes the tensors that a call takes over, or leaves half updated, refuse to be used."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from torch import Tensor

from fshard.runtime.tensors.donated import mark_donated
from fshard.runtime.tensors.flat_shard import FlatShard, TensorSpec


class Donation:
    """The donated `inputs` of one entry. Those that the step changes in place are `written`."""

    def __init__(
        self, inputs: set[int], written: Sequence[int], incoming: Sequence[TensorSpec | None]
    ) -> None:
        self.inputs, self.unwritten = inputs, inputs.difference(written)
        shards = [i for i in inputs if (spec := incoming[i]) and spec.layout.slot]
        self._unwritten_shards = [i for i in shards if i in self.unwritten]
        self._written_shards = [i for i in shards if i not in self.unwritten]
        self._kept = [i for i in range(len(incoming)) if i not in inputs]
        self._arguments = len(incoming)

    def take_copied(self, tensors: Sequence[Tensor], copied: Sequence[int], uses: Counter[int]) -> None:
        """Frees the shards that have just been packed, or a first call would hold the state twice.

        `uses` counts the inputs by `id`: one that is passed twice is still needed.
        """
        for i in copied:
            x = tensors[i]
            if isinstance(x, FlatShard) and i in self.unwritten and uses[id(x)] == 1:
                x.give_up()

    def take(self, tensors: Sequence[Any], overwritten: Collection[int]) -> None:
        """Takes the donated shards, and the views among the inputs whose memory the program overwrites.

        A tensor is spared if it is also an input that is not donated: the step then works on a copy.
        """
        if not self.unwritten:
            return
        kept = self._kept_ids(tensors)
        _give_up((tensors[i] for i in self._unwritten_shards), kept)
        views = [tensors[i] for i in overwritten if i in self.unwritten and id(tensors[i]) not in kept]
        mark_donated([x for x in views if type(x) is not FlatShard])

    def take_written(self, tensors: Sequence[Any]) -> None:
        """Takes the donated shards that the step has changed in place."""
        if self._written_shards:
            _give_up((tensors[i] for i in self._written_shards), self._kept_ids(tensors))

    def _kept_ids(self, tensors: Sequence[Tensor]) -> set[int]:
        return {*[id(tensors[i]) for i in self._kept], *map(id, tensors[self._arguments :])}


def _give_up(shards: Iterable[FlatShard], kept: Collection[int]) -> None:
    for x in shards:
        if id(x) not in kept:
            x.give_up(kept)


def spoil(tensors: Iterable[Tensor]) -> None:
    """Gives up tensors that a failed step has partly written over."""
    for x in tensors:
        if isinstance(x, FlatShard):
            x.give_up(())
        else:
            mark_donated([x])
