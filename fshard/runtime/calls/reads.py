"""Asks a call's batch what its traces have read of earlier ones, and gathers the leaves that this takes.

Every rank evaluates the same whole values on the CPU, so all pick the same trace. A rank may find that it
needs a sharded leaf at any time, even in the middle of a trace, while the others have finished or failed.
So each exchange between the ranks says which leaf a rank wants, if any. All gather the last of those, and
exchange again until none is wanted. A call that reads nothing makes only the exchange that it always does.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor

from fshard.capture.constants import run_ops
from fshard.capture.reads import answer_of
from fshard.compat.tracing import plain_dispatch
from fshard.ir.graph import Value, find, leaves_of, map_arguments
from fshard.ir.resizing import Binding
from fshard.ir.sizes import is_symbolic
from fshard.ir.trace import Leaf, Read, Trace
from fshard.passes.options import Options
from fshard.runtime.ranks.control import ControlPlane
from fshard.runtime.tensors.values import local_held, spec_held, whole_of

_WANTED = 2  # the flag for leaf 0. The lower ones are the caller's


class Exchange(NamedTuple):
    """The ranks of a call, and the arguments of `ControlPlane.agree` that identify it."""

    control: ControlPlane
    what: str
    lines: Sequence[str]
    code: int | None


class _Outcome(NamedTuple):
    answer: Hashable
    tensors: Sequence[Tensor]


_FAILED = _Outcome(object(), ())


class Batch:
    """The tensors of one call. Without an `exchange`, every rank must make the same reads."""

    def __init__(self, options: Options, tensors: Sequence[Tensor], exchange: Exchange | None) -> None:
        self._options, self._tensors, self._exchange = options, tensors, exchange
        self._whole: dict[int, Tensor] = {}
        self._outcomes: dict[Hashable, _Outcome] = {}  # traces share the reads before the one that parts them
        self._fed: dict[Value, Tensor] = {}
        self._matched = -1
        self.missed: Read | None = None  # the read with another answer, in the trace that came closest

    def name(self, leaf: Leaf) -> str:
        return self._options.name(leaf.arg, leaf.keys)

    def is_parameter(self, leaf: Leaf) -> bool:
        return leaf.arg in self._options.params

    def has_values(self, index: int) -> bool:
        return not local_held(self._tensors[index]).is_meta

    def whole(self, index: int) -> Tensor:
        """Returns all of a leaf, on the CPU."""
        while index not in self._whole:
            if self._exchange is None or spec_held(self._tensors[index]) is None:
                self._gather(index)
            else:
                self._gather(self._swap(_WANTED + index)[0] - _WANTED)
        return self._whole[index]

    def agree(self, flag: bool = False, key: int = 0, detail: int = 0) -> tuple[int, int]:
        """Returns what `ControlPlane.agree` does, once no rank wants a leaf."""
        while (heard := self._swap(flag, key, detail))[0] >= _WANTED:
            self._gather(heard[0] - _WANTED)
        return heard

    @contextmanager
    def together(self) -> Iterator[None]:
        """Guards work that may read. However it ends, this rank then serves those that are still at it."""
        try:
            yield
        finally:
            self.agree()

    def fits(self, trace: Trace, binding: Binding | None = None) -> bool:
        """Returns whether each of the trace's reads has the answer that it had. Its guards must hold.

        A symbolic trace needs a `binding` of the leaves' sizes, to which this adds the counts that it reads.
        """
        known: dict[Value, Tensor] = {}
        closed: dict[Value, Any] = {}
        for position, read in enumerate(trace.reads):
            closed |= {value: get() for value, get in read.closed.items()}
            key = read.code, binding and tuple(binding.sizes), *map(id, closed.values())
            if key not in self._outcomes:
                self._outcomes[key] = self._evaluate(read, closed, known, binding)
            answer, tensors = self._outcomes[key]
            if answer != (
                _bound(read.answer, answer, binding) if binding else read.answer
            ):  # later reads may not even run on this batch
                if position > self._matched:
                    self._matched, self.missed = position, read
                return False
            known.update(zip(read.fed, tensors, strict=False))
        self._fed |= {value: known[value] for value in trace.fed}
        return True

    def fed(self, trace: Trace) -> list[Tensor]:
        """Returns the tensors for the inputs `trace.fed`. The trace must fit."""
        if trace.fed and trace.fed[0] not in self._fed and not self.fits(trace):
            raise AssertionError("A trace does not fit the batch that it was made for.")
        return [self._fed[value].contiguous() for value in trace.fed]

    def _evaluate(
        self, read: Read, closed: Mapping[Value, Tensor], known: dict[Value, Tensor], binding: Binding | None
    ) -> _Outcome:
        if not all(map(self.has_values, read.leaves.values())):
            return _FAILED
        with plain_dispatch():
            known |= {value: self.whole(index) for value, index in read.leaves.items()}
            try:
                known |= {value: closed[value].detach().cpu() for value in read.closed if value not in known}
                known |= read.literals
                result = run_ops(read.ops, known, (binding or Binding(())).value_of)
            except Exception:  # a new trace raises it, from the user's line
                return _FAILED
            return _Outcome(answer_of(result, bool(read.fed)), find([result], Tensor))

    def _swap(self, flag: int, key: int = 0, detail: int = 0) -> tuple[int, int]:
        if self._exchange is None:
            return flag, key
        control, what, lines, code = self._exchange
        return control.agree(what, lines, code, flag, key, detail)

    def _gather(self, index: int) -> None:
        self._whole[index] = whole_of(self._tensors[index]).resolve_conj().resolve_neg().cpu()


def _bound(expected: Hashable, answer: Hashable, binding: Binding) -> object:
    """Returns the expected answer, once its symbols have taken their values from the one that was given."""
    for symbol, size in zip(leaves_of(expected), leaves_of(answer), strict=False):
        if is_symbolic(symbol) and type(size) is int:
            binding.bind(symbol, size)
    return map_arguments(expected, int, binding.value_of)


class PlannedBatch(Batch):
    """The tensors of a plan, which one rank may make alone unless it reads a sharded leaf."""

    def __init__(self, options: Options, tensors: Sequence[Tensor]) -> None:
        super().__init__(options, tensors, None)

    def _gather(self, index: int) -> None:
        if spec := spec_held(self._tensors[index]):
            what = "plan() of a step that reads a sharded batch, which every rank must call"
            spec.comm.control.agree(what, [f"tensor {index} as {spec}"])
        super()._gather(index)
