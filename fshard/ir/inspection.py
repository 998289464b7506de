"""The printer and the verifier, and the switches that run them after each pass.

`FSHARD_DUMP=folder` writes each pass's result to a file, and `FSHARD_VERIFY=1` verifies it.
"""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from fshard.ir.graph import Origin
from fshard.ir.listing import Listing, N, V
from fshard.ir.regions import Region

_INDENT = "    "
_dumps = itertools.count()


def lines_of(
    listing: Listing[N, V], regions: Sequence[Region] = (), *, origins: bool = True
) -> Iterator[str]:
    """Yields the listing as text. Values are numbered in order, so equal listings print alike.

    >>> import torch
    >>> from fshard.ir.graph import Graph, Op, Value
    >>> from fshard.ir.listing import GraphListing
    >>> x, y = (Value((2, 3), torch.float32, torch.device("cpu")) for _ in range(2))
    >>> relu = Op(torch.ops.aten.relu.default, (x,), {}, (y,), Origin("model.py:7", "mlp"))
    >>> print(*lines_of(GraphListing.of(Graph((x,), (relu,), (y,)))), sep="\\n")
    input v0: f32[2, 3]
    v1: f32[2, 3] = aten.relu.default(v0)  # forward, mlp, model.py:7
    return v1
    """
    numbers: dict[V, int] = {}

    def name(value: V) -> str:
        return f"v{numbers.setdefault(value, len(numbers))}"

    def declared(values: Sequence[V]) -> str:
        return ", ".join(
            f"{name(x)}: {listing.spell_value(x)}" + (f" <{path}>" if (path := listing.path(x)) else "")
            for x in values
        )

    yield from (f"input {declared([value])}" for value in listing.inputs)
    starts, stop = {region.start: region for region in regions}, 0
    for position, node in enumerate(listing.nodes):
        if (region := starts.get(position)) is not None:
            first, last = region.omitted[:: -1 if region.descending else 1]
            yield f"repeat {region.trips} times:  # standing also for {first} to {last}"
            stop = region.stop
        call, made = listing.spell(node, name), declared(listing.makes(node))
        comment = f"  # {_spell_origin(node.origin)}" if origins else ""
        yield _INDENT * (position < stop) + (f"{made} = {call}" if made else call) + comment
    yield f"return {', '.join(map(name, listing.outputs))}"


def _spell_origin(origin: Origin) -> str:
    phase = origin.phase.value + (f" {origin.sweep}" if origin.sweep else "")
    stage = "" if origin.stage is None else f"stage {origin.stage}"
    return ", ".join(filter(None, (phase, stage, origin.module, origin.source)))


def verify(listing: Listing[N, V]) -> None:
    """Asserts that each value is made once and before it is read, and whatever else holds of this form."""
    made = set(listing.inputs)
    assert len(made) == len(listing.inputs), "an input is listed twice"
    for position, node in enumerate(listing.nodes):
        results = listing.makes(node)
        assert made.issuperset(listing.reads(node)), f"node {position} reads a value before it is made"
        assert made.isdisjoint(results), f"node {position} makes a value a second time"
        made.update(results)
    assert made.issuperset(listing.outputs), "an output is never made"
    listing.check()


def after_pass(
    name: str, listing: Callable[[], Listing[N, V]], regions: Callable[[], Sequence[Region]] = tuple
) -> None:
    """Dumps and verifies the result of a pass, as the switches say. The dump comes first, to show a fault."""
    if path := _next_dump(name):
        path.write_text("".join(f"{line}\n" for line in lines_of(listing(), regions())), encoding="utf-8")
    if os.environ.get("FSHARD_VERIFY", "0") not in ("", "0"):
        try:
            verify(listing())
        except AssertionError as error:
            error.add_note(f"The pass {name} broke this. Set FSHARD_DUMP to a folder to see its result.")
            raise


def dump_note(name: str, text: str) -> None:
    """Dumps a remark among the passes' results, if those are being dumped."""
    if path := _next_dump(name):
        path.write_text(f"{text}\n", encoding="utf-8")


def _next_dump(name: str) -> Path | None:
    if not (folder := os.environ.get("FSHARD_DUMP")):
        return None
    path = Path(folder, str(os.getpid()), f"{next(_dumps):03}-{name}.txt")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
