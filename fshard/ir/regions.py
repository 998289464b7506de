"""Finds the regions of a listing that run once for each of a stack's layers, and changes how often they run.

A layer is not one stretch of a step. It has a region in the forward pass, one in the backward pass and
several in the optimizer, and scheduling mixes neighbours: a region may gather for the next layer and reduce
for the last. So a region is found where the listing repeats itself, with each layer's index one period on.

That works on any stage's form. A graph is cut down to a few layers, the passes run on those as on any graph,
and the regions of their result are unrolled to the full depth.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Generic, NamedTuple

from fshard.ir.listing import Layer, Listing, N, Renaming, T, V

LONGEST_PERIOD = 8
_REACH = 2 * LONGEST_PERIOD  # how many layers away a node may name another

_INPUT, _NODE, _OUTPUT = range(3)


class Port(NamedTuple):
    """What is known of an input or an output, besides its value."""

    layer: str | None = None
    facts: Hashable = None  # which must be equal for its layer to be like another
    position: int = -1  # where it, or the one that it is a copy of, was at first


@dataclass(frozen=True)
class Layered(Generic[N, V]):
    """A listing in which each port, and each node's origin, names its layer."""

    listing: Listing[N, V]
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    _repetitions: dict[Hashable, "Repetition[N, V]"] = field(default_factory=dict)

    def repetition(self, layers: Sequence[Layer]) -> "Repetition[N, V]":
        """Returns how these layers recur, which is worked out once."""
        paths = tuple(layer.path for layer in layers)
        if paths not in self._repetitions:  # it gets a copy, so that no cycle keeps the two alive
            self._repetitions[paths] = Repetition(Layered(self.listing, self.inputs, self.outputs), layers)
        return self._repetitions[paths]


@dataclass(frozen=True)
class Fold:
    """A stack of layers, of which `count` are left out from index `start` on.

    They are copies of the `period` layers before them.
    """

    layers: tuple[Layer, ...]
    start: int
    count: int
    period: int

    @cached_property
    def kept(self) -> tuple[Layer, ...]:
        return (*self.layers[: self.start], *self.layers[self.start + self.count :])

    @property
    def omitted(self) -> tuple[Layer, ...]:
        return self.layers[self.start : self.start + self.count]

    def source(self, index: int) -> int:
        """Returns the kept layer that layer `index` is, or is a copy of."""
        if index < self.start:
            return index
        if index < self.start + self.count:
            return self.start - self.period + (index - self.start) % self.period
        return index - self.count


class Region(NamedTuple):
    """The nodes from `start` to `stop`, which run `trips` times, for the next period of layers each time."""

    start: int
    stop: int
    trips: int
    omitted: tuple[str, str]  # the first and the last of the layers that the further trips stand for
    descending: bool  # from the last layers to the first, as in a backward pass


class NotPeriodicError(Exception):
    """The listing treats layers differently that a fold takes to be alike."""


class Repetition(Generic[N, V]):
    """How the layers of one stack recur in a listing.

    Inputs, nodes and outputs are all *entries*, numbered in that order. Two layers are *similar* if their
    entries have the same keys, so that an entry is known by its layer and its ordinal there. They are *alike*
    if each entry also reads what its twin does: the same shared value, or one made the same distance away.
    """

    def __init__(self, layered: Layered[N, V], layers: Sequence[Layer]) -> None:
        self._layered, self._layers, listing = layered, layers, layered.listing
        self._first_node, self._first_output = len(listing.inputs), len(listing.inputs) + len(listing.nodes)
        indices: Mapping[str | None, int] = {layer.path: index for index, layer in enumerate(layers)}
        paths = itertools.chain(
            (port.layer for port in layered.inputs),
            (node.origin.layer for node in listing.nodes),
            (port.layer for port in layered.outputs),
        )
        self._entries: list[list[int]] = [[] for _ in layers]
        self._places: list[tuple[int | None, int]] = []  # each entry's layer and ordinal, or its own number
        for entry, path in enumerate(paths):
            if (index := indices.get(path)) is None:
                self._places.append((None, entry))
            else:
                self._places.append((index, len(self._entries[index])))
                self._entries[index].append(entry)
        self._reads: list[Sequence[V]] = [
            *(() for _ in listing.inputs),
            *map(listing.reads, listing.nodes),
            *((value,) for value in listing.outputs),
        ]
        made = itertools.chain(((value,) for value in listing.inputs), map(listing.makes, listing.nodes))
        self._makers = {
            value: (*self._places[entry], k)
            for entry, values in enumerate(made)
            for k, value in enumerate(values)
        }
        self._comparisons: dict[tuple[range, int], tuple[list[range], set[V]]] = {}
        self._kinds: list[int] = []  # equal for similar layers, if they are near enough to be compared
        recent: deque[tuple[int, list[Hashable]]] = deque(maxlen=LONGEST_PERIOD)
        for index in range(len(layers)):
            keys = self._keys(index)
            recent.appendleft(next((known for known in recent if known[1] == keys), (index, keys)))
            self._kinds.append(recent[0][0])

    def _keys(self, index: int) -> list[Hashable]:
        """Returns the keys of a layer's entries, with each layer's names replaced by its distance."""
        layered, listing = self._layered, self._layered.listing
        rename = Renaming(
            [
                (layer, _at_distance(other - index, len(layer.owns)))
                for other, layer in _near(self._layers, index)
            ]
        )
        keys: list[Hashable] = []
        for entry in self._entries[index]:
            kind, at = self._locate(entry)
            if kind == _NODE:
                node = listing.nodes[at]
                keys.append((listing.key(node, rename), rename.origin(node.origin)))
            elif kind == _INPUT:
                keys.append((kind, listing.value_key(listing.inputs[at], rename), layered.inputs[at].facts))
            else:
                keys.append((kind, layered.outputs[at].facts))
        return keys

    def _locate(self, entry: int) -> tuple[int, int]:
        if entry < self._first_node:
            return _INPUT, entry
        if entry < self._first_output:
            return _NODE, entry - self._first_node
        return _OUTPUT, entry - self._first_output

    def similar(self, period: int) -> Iterator[range]:
        """Yields the longest ranges of layers in which each is similar to the one a period later."""
        return _periodic(self._kinds, range(len(self._layers)), period)

    def alike(self, similar: range, period: int) -> Iterator[range]:
        """Yields the longest ranges, within `similar`, in which each layer is like the one a period later."""
        return iter(self._compared(similar, period)[0])

    def _compared(self, similar: range, period: int) -> tuple[list[range], set[V]]:
        """Returns the ranges of alike layers, and the values that two twins both read, such as a mask."""
        if (similar, period) not in self._comparisons:
            read = [[x for entry in self._entries[index] for x in self._reads[entry]] for index in similar]
            twins = zip(read, read[period:], strict=False)
            shared = {x for first, second in twins for x, y in zip(first, second, strict=True) if x is y}
            operands = {i: self._operands(i, values, shared) for i, values in zip(similar, read, strict=True)}
            self._comparisons[similar, period] = list(_periodic(operands, similar, period)), shared
        return self._comparisons[similar, period]

    def _operands(self, index: int, values: Sequence[V], shared: set[V]) -> list[object]:
        operands: list[object] = []
        for value in values:
            layer, ordinal, k = self._makers[value]
            operands.append(value if layer is None or value in shared else (layer - index, ordinal, k))
        return operands

    def regions(self, fold: Fold) -> list[Region]:
        """Returns the regions of a listing from which `fold` has left layers out."""
        trips = 1 + fold.count // fold.period
        windows = self._steady(fold.start - fold.period, fold.start + fold.period, fold.period).windows
        first, omitted = self._first_node, (fold.omitted[0].path, fold.omitted[-1].path)
        return [Region(w.start - first, w.stop - first, trips, omitted, w.descending) for w in windows]

    def collectives(self, fold: Fold) -> Iterator[Hashable]:
        """Yields the layer and the origin of each node that would communicate, once `fold` is undone."""
        listing, sources = self._layered.listing, [*map(fold.source, range(len(fold.layers)))]
        steady = self._steady(fold.start - fold.period, fold.start + fold.period, fold.period)
        nodes = enumerate(listing.nodes, self._first_node)
        origins = {entry: node.origin for entry, node in nodes if listing.communicates(node)}
        for index, ordinal in self._order(steady, fold.count, sources, fold.period):
            if origin := origins.get(ordinal if index is None else self._entries[sources[index]][ordinal]):
                yield index, origin.source, origin.phase, origin.sweep

    def _steady(self, start: int, stop: int, period: int) -> "_Steady[V]":
        """Checks that periods can be added or taken away anywhere between these two layers."""
        similar = _covering(self.similar(period), start, stop)
        alike, shared = (
            _covering(self.alike(similar, period), start, stop),
            self._compared(similar, period)[1],
        )
        middle = range(start + period, stop - period)  # they may be taken away
        reach = 0
        for (reader, _), values in zip(self._places, self._reads, strict=True):
            for value in values:
                if (layer := self._makers[value][0]) is None:
                    continue
                if reader is not None and reader in alike and value not in shared:
                    reach = max(reach, abs(layer - reader))
                    continue
                if reader is None:
                    astray = start <= layer < stop
                else:
                    astray = (
                        value in shared
                        or layer in middle
                        or (reader < middle.start) != (layer < middle.start)
                    )
                if astray and layer in alike:
                    raise NotPeriodicError(f"something else reads from {self._layers[layer].path}")
        if start + period - reach < similar.start or stop - period + reach > similar.stop:
            raise NotPeriodicError("a layer reads from too far away")
        pairs = (zip(self._entries[i], self._entries[i + period], strict=True) for i in alike[:-period])
        nodes = range(self._first_node, self._first_output)
        twins = [twin for entry, twin in sorted(itertools.chain(*pairs)) if entry in nodes]
        if twins != sorted(twins):
            raise NotPeriodicError("the layers' nodes run in different orders")
        self._check_effects(similar, period)
        return _Steady(similar, alike, shared, self._windows(similar, start, period))

    def _check_effects(self, similar: range, period: int) -> None:
        """Checks that no other op of unknown effect runs between such ops of these layers."""
        listing = self._layered.listing
        ordered = (
            entry for entry, node in enumerate(listing.nodes, self._first_node) if listing.keeps_order(node)
        )
        turns = {entry: turn for turn, entry in enumerate(ordered)}
        gaps: dict[tuple[int, int], int] = {}
        for entry, turn in turns.items():
            layer, ordinal = self._places[entry]
            if layer is not None and (twin := self._twin(entry, period, similar)) >= 0:
                gap = turns[twin] - turn
                if gaps.setdefault((layer % period, ordinal), gap) != gap:
                    raise NotPeriodicError("a custom op runs between those of two layers")

    def _twin(self, entry: int, distance: int, similar: range) -> int:
        """Returns the same entry of the layer at that distance, or -1 if there is none."""
        layer, ordinal = self._places[entry]
        if layer is None or layer not in similar or layer + distance not in similar:
            return -1
        return self._entries[layer + distance][ordinal]

    def _windows(self, similar: range, start: int, period: int) -> list["_Trip"]:
        """Returns one trip of each region: the one for the lowest layers, of those that the next repeats."""
        windows, covered = [], set[tuple[int, int]]()
        for index in range(start, start + period):
            for ordinal, entry in enumerate(self._entries[index]):
                if self._locate(entry)[0] != _NODE or (index % period, ordinal) in covered:
                    continue
                lowest = similar.start + (index - similar.start) % period
                twins = (self._entries[layer][ordinal] for layer in range(lowest, similar.stop, period))
                found = (self._window(*pair, period, similar) for pair in itertools.pairwise(twins))
                if (window := next(filter(None, found), None)) is None:
                    raise NotPeriodicError("the layers' nodes are too far apart to repeat")
                places = self._places[window.start : window.stop]
                covered.update((layer % period, ordinal) for layer, ordinal in places if layer is not None)
                windows.append(window)
        if len(covered) != sum(window.stop - window.start for window in windows):
            raise NotPeriodicError("a node is in two regions")
        return windows

    def _window(self, entry: int, twin: int, period: int, similar: range) -> "_Trip | None":
        """Returns the entries from `entry` up to its twin, if their own twins follow in the same order."""
        stride = twin - entry
        start, stop = (entry, twin) if stride > 0 else (twin + 1, entry + 1)
        if all(self._twin(other, period, similar) == other + stride >= 0 for other in range(start, stop)):
            return _Trip(start, stop, stride < 0)
        return None

    def shortened(self, fold: Fold) -> Layered[N, V]:
        """Returns the listing without the layers that `fold` leaves out."""
        steady = self._steady(fold.start - fold.period, fold.start + fold.count + fold.period, fold.period)
        sources = [*range(fold.start), *range(fold.start + fold.count, len(fold.layers))]
        return self._resized(steady, fold.kept, sources, fold.period)

    def unrolled(self, fold: Fold) -> Layered[N, V]:
        """Returns the listing with copies for the layers that `fold` has left out."""
        steady = self._steady(fold.start - fold.period, fold.start + fold.period, fold.period)
        return self._resized(steady, fold.layers, [*map(fold.source, range(len(fold.layers)))], fold.period)

    def _resized(
        self, steady: "_Steady[V]", layers: Sequence[Layer], sources: Sequence[int], period: int
    ) -> Layered[N, V]:
        """Returns the listing for other `layers`, each a copy of the layer of ours that `sources` names."""
        layered, listing = self._layered, self._layered.listing
        indices = {layer.path: index for index, layer in enumerate(layers)}
        moved = [indices.get(layer.path) for layer in self._layers]  # where each of ours now is
        unchanged = Renaming()
        renamings = [
            _shifted(self._layers, source, layers, index) if source in steady.alike else unchanged
            for index, source in enumerate(sources)
        ]
        made: dict[tuple[int | None, int], Sequence[V]] = {}
        nodes: list[N] = []
        values: dict[int, list[V]] = {_INPUT: [], _OUTPUT: []}
        ports: dict[int, list[Port]] = {_INPUT: [], _OUTPUT: []}
        for index, ordinal in self._order(steady, len(layers) - len(self._layers), sources, period):
            if index is None:
                entry, rename, shift = ordinal, unchanged, None
            else:
                entry, rename = self._entries[sources[index]][ordinal], renamings[index]
                shift = index - sources[index] if sources[index] in steady.alike else None
            reads = []
            for value in self._reads[entry]:
                layer, at, k = self._makers[value]
                if layer is not None:
                    layer = moved[layer] if shift is None or value in steady.shared else layer + shift
                if (layer, at) not in made:
                    raise NotPeriodicError("a value would be read before it is made")
                reads.append(made[layer, at][k])
            kind, at = self._locate(entry)
            if kind == _NODE:
                nodes.append(listing.copy(listing.nodes[at], reads, rename))
                made[index, ordinal] = listing.makes(nodes[-1])
                continue
            made[index, ordinal] = reads or [listing.copy_value(listing.inputs[at], rename)]
            values[kind].extend(made[index, ordinal])
            port = (layered.inputs if kind == _INPUT else layered.outputs)[at]
            ports[kind].append(port if index is None else port._replace(layer=layers[index].path))
        resized = replace(listing, inputs=values[_INPUT], nodes=nodes, outputs=values[_OUTPUT])
        return Layered(resized, ports[_INPUT], ports[_OUTPUT])

    def _order(
        self, steady: "_Steady[V]", added: int, sources: Sequence[int], period: int
    ) -> Iterator[tuple[int | None, int]]:
        """Yields the layer and the ordinal of each entry, once each region has `added` more layers."""
        pivots: dict[tuple[int, int], int] = {}  # for each node of a region, its layer in the window
        inserted: dict[int, list[tuple[int, int]]] = {}
        for window in steady.windows:
            trip = [(at, k) for at, k in self._places[window.start : window.stop] if at is not None]
            if max(layer for layer, _ in trip) - added >= steady.similar.stop:
                raise NotPeriodicError("a region has too few trips to take away")
            pivots.update(((layer % period, ordinal), layer) for layer, ordinal in trip)
            shifts = range(period, added + 1, period)[:: -1 if window.descending else 1]
            inserted.setdefault(window.start if window.descending else window.stop, []).extend(
                (layer + shift, ordinal) for shift in shifts for layer, ordinal in trip
            )
        copies: dict[int, list[int]] = {}
        for index, source in enumerate(sources):
            copies.setdefault(source, []).append(index)
        for entry, (layer, ordinal) in enumerate(self._places):
            yield from inserted.pop(entry, ())
            if layer is None:
                yield None, ordinal
            elif layer not in steady.similar or self._locate(entry)[0] != _NODE:
                yield from ((index, ordinal) for index in copies.get(layer, ()))
            elif layer <= (pivot := pivots[layer % period, ordinal]):
                yield layer, ordinal
            elif layer + added > pivot:
                yield layer + added, ordinal


class _Trip(NamedTuple):
    start: int
    stop: int
    descending: bool


@dataclass(frozen=True)
class _Steady(Generic[V]):
    similar: range
    alike: range
    shared: set[V]
    windows: list[_Trip]


def _periodic(items: Sequence[object] | Mapping[int, object], within: range, period: int) -> Iterator[range]:
    for equal, run in itertools.groupby(within[:-period], lambda i: items[i] == items[i + period]):
        if equal:
            indices = list(run)
            yield range(indices[0], indices[-1] + period + 1)


def _covering(ranges: Iterator[range], start: int, stop: int) -> range:
    for found in ranges:
        if found.start <= start and stop <= found.stop:
            return found
    raise NotPeriodicError("the layers differ")


def _near(layers: Sequence[Layer], index: int) -> Iterator[tuple[int, Layer]]:
    first = max(index - _REACH, 0)
    return enumerate(layers[first : index + _REACH + 1], first)


def _at_distance(distance: int, owned: int) -> Layer:
    return Layer(f"<{distance}>", tuple([(distance, k) for k in range(owned)]))


def _shifted(old: Sequence[Layer], source: int, new: Sequence[Layer], index: int) -> Renaming:
    """Returns the renaming of layer `source` to layer `index`, and of its neighbours to that one's."""
    shift = index - source
    return Renaming([(layer, new[i + shift]) for i, layer in _near(old, source) if 0 <= i + shift < len(new)])


def unroll(layered: Layered[N, V], folds: Sequence[Fold]) -> Layered[N, V]:
    """Undoes the folds, which were made in this order. Raises `NotPeriodicError` if it can't."""
    for fold in reversed(folds):
        layered = layered.repetition(fold.kept).unrolled(fold)
    return layered


def find_regions(layered: Layered[N, V], folds: Sequence[Fold]) -> list[Region]:
    """Returns the regions of a folded listing. Raises `NotPeriodicError` unless it can be unrolled."""
    return sorted(x for fold in _each_alone(folds) for x in layered.repetition(fold.kept).regions(fold))


def collective_order(layered: Layered[N, V], folds: Sequence[Fold]) -> list[Hashable]:
    """Returns a key that is equal for two forms of one step only if their collectives unroll in one order.

    Ranks unroll their own programs, and a collective that lies between two trips of a region could end up
    before the copies on one rank and after them on another.
    """
    return [x for fold in _each_alone(folds) for x in layered.repetition(fold.kept).collectives(fold)]


def _each_alone(folds: Sequence[Fold]) -> Iterator[Fold]:
    """Yields each fold as it would be if it had been made last."""
    omitted = {layer.path for fold in folds for layer in fold.omitted}
    for fold in folds:
        before, after = fold.kept[: fold.start], fold.kept[fold.start :]
        before, after = (tuple(x for x in side if x.path not in omitted) for side in (before, after))
        yield Fold((*before, *fold.omitted, *after), len(before), fold.count, fold.period)


def unrolled_ports(
    values: Sequence[V], ports: Sequence[Port], listing: Listing[N, V], folds: Sequence[Fold]
) -> list[tuple[V, Port]]:
    """Returns the inputs, or the outputs, with copies for the layers that the folds have left out."""
    pairs = list(zip(values, ports, strict=True))
    for fold in reversed(folds):
        by_layer = defaultdict(list)
        for value, port in pairs:
            by_layer[port.layer].append((value, port))
        for index, layer in enumerate(fold.omitted, fold.start):
            rename = _shifted(fold.kept, fold.source(index), fold.layers, index)
            pairs += [
                (listing.copy_value(value, rename), port._replace(layer=layer.path))
                for value, port in by_layer[fold.kept[fold.source(index)].path]
            ]
    return pairs


def arranged(pairs: Iterable[tuple[T, Port]], layers: Iterable[str | None]) -> list[T]:
    """Returns the items in the order that `layers` gives: for each entry, that layer's next."""
    by_layer: defaultdict[str | None, deque[T]] = defaultdict(deque)
    for item, port in pairs:
        by_layer[port.layer].append(item)
    items = [by_layer[layer].popleft() for layer in layers]
    assert not any(by_layer.values()), "a layer has more ports than its twin"
    return items
