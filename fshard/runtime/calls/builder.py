"""Takes a schedule to an entry that is ready to call: lowers it for this rank, links it, and binds it."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from fshard.errors import warn
from fshard.ir.resizing import Binding, Resizer
from fshard.ir.sizes import current_symbols
from fshard.passes.diagnostics import batch_on_stages, diagnose
from fshard.passes.lower import lower
from fshard.passes.lower.inductor import Cache
from fshard.passes.lower.linking import Linked, link
from fshard.passes.options import Options
from fshard.passes.pipeline import Scheduled
from fshard.passes.taps import purposes_in
from fshard.runtime.calls.agreement import plan_code
from fshard.runtime.calls.cache import TraceCache
from fshard.runtime.calls.entry import Entry
from fshard.runtime.calls.executable import Arena, Executable, SymbolicExecutable
from fshard.runtime.calls.operands import Resize
from fshard.runtime.calls.watch import Watched
from fshard.runtime.ranks.comm import Communicator
from fshard.runtime.ranks.control import digest
from fshard.runtime.tensors.values import spec_held


class Ready(NamedTuple):
    """An entry, and what the ranks compare each time before they call it."""

    entry: Entry
    plan: int  # a digest of its schedule
    answers: int  # a digest of what it read of the batch
    watched: Watched


class EntryBuilder:
    """Builds one step's entries. Those of one schedule share their executable, and all share an arena."""

    def __init__(self, options: Options, compile: bool, check_ranks: bool) -> None:
        self._options, self._check_ranks, self._arena = options, check_ranks, Arena()
        self._built: dict[Scheduled, tuple[Executable, int]] = {}
        self.inductor: Cache | None = {} if compile else None

    def fixed(self, comm: Communicator, scheduled: Scheduled, tensors: Sequence[Tensor]) -> Ready:
        """Returns the entry for a schedule of fixed sizes."""
        if scheduled not in self._built:
            executable = Executable(
                self._linked(comm, scheduled), comm, self._arena, self._confirms(scheduled)
            )
            self._built[scheduled] = executable, plan_code(scheduled)
        return self._ready(comm, scheduled, tensors, *self._built[scheduled], lambda item: item)

    def symbolic(self, comm: Communicator, scheduled: Scheduled, tensors: Sequence[Tensor]) -> Ready:
        """Returns the entry for a schedule of the current symbols, of which each call needs a resized one."""
        executable = SymbolicExecutable(
            self._linked(comm, scheduled), comm, self._arena, self._confirms(scheduled)
        )
        symbols = current_symbols()
        assert symbols is not None
        resize = partial(Resizer().resized, binding=Binding(symbols.hints))
        return self._ready(comm, scheduled, tensors, executable, plan_code(scheduled), resize)

    def forget_all_but(self, traces: TraceCache) -> None:
        self._built = {old: built for old, built in self._built.items() if traces.holds(old)}

    def _confirms(self, scheduled: Scheduled) -> bool:
        """Ranks that exchange their journals must first know that none has failed."""
        return self._check_ranks or bool(purposes_in(scheduled.traced.trace))

    def _linked(self, comm: Communicator, scheduled: Scheduled) -> Linked:
        for warning in diagnose(scheduled):
            warn(warning)
        program = lower(scheduled.schedule, comm.coords, comm.device, functional=self.inductor is not None)
        return link(program, comm.device, self.inductor)

    def _ready(
        self,
        comm: Communicator,
        scheduled: Scheduled,
        tensors: Sequence[Tensor],
        executable: Executable,
        plan: int,
        resize: Resize,
    ) -> Ready:
        incoming = [*map(spec_held, tensors)]
        for warning in batch_on_stages(scheduled, [x.layout if x else None for x in incoming]):
            warn(warning)
        entry = Entry(scheduled, executable, incoming, self._options, comm, resize)
        answers = digest(repr([read.answer for read in scheduled.traced.trace.reads]))
        return Ready(entry, plan, answers, Watched(scheduled, tensors))
