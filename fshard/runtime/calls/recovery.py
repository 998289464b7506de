"""Makes a step that fails on one rank raise on all of them, instead of leaving the others waiting.

A rank can fail alone anywhere in a call: on its own data, such as a label out of range, or for lack of
memory. It then frees the call's tensors and issues its remaining collectives on zeros. Every call ends
by asking whether any rank failed. So all raise, no result is built on the zeros, and the mesh stays usable.

A rank that can't issue them is *stranded*. It leaves its error in the store and closes its connections,
unless all the ranks turn out to be stranded at one place. Each rank that loses a connection finds the
error there, and closes its own.
"""

import gc
import math
import traceback
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch

from fshard.compat.tensors import no_autocast
from fshard.errors import FshardError, MeshError
from fshard.ir import Layout
from fshard.ir.graph import leaves_of, map_call
from fshard.ir.groups import bind_axes
from fshard.passes.lower.dispatch import start_counts
from fshard.passes.lower.linking import communicating_calls
from fshard.passes.lower.program import Call, GroupOf, Program, Var
from fshard.passes.lower.trips import as_executed
from fshard.runtime.ranks.comm import Communicator
from fshard.runtime.ranks.control import ControlPlane, Fault, digest
from fshard.runtime.ranks.progress import DryRun, Event, Progress
from fshard.runtime.ranks.signals import counted_on
from fshard.runtime.tensors.flat_shard import TensorSpec
from fshard.runtime.tensors.relayout import relayout
from fshard.runtime.tensors.values import lies_in

T = TypeVar("T")

Reshards = Sequence[tuple[TensorSpec | None, TensorSpec]]
"""For each call of `local_in`: how the tensor is held, and the spec that it must have."""

_WHAT = "the end of a step"
_CODE = digest(_WHAT)
_STRANDED_KEY = "fshard/stranded"
_GRACE = timedelta(seconds=2)  # for the other ranks to be stranded too
_META = torch.device("meta")


@dataclass(frozen=True)
class Recovery:
    """Runs the calls of one program, so that they fail on all ranks or on none."""

    comm: Communicator
    program: Callable[[], Program]
    release: Callable[[], None]  # frees the memory that is kept between calls
    confirms: bool  # without the closing check, zeros would reach the other ranks' results

    def run(self, call: Callable[[], T], reshards: Callable[[], tuple[Reshards, Reshards]]) -> T:
        """Returns what `call` does. Its collectives are the program's, between those of `reshards`."""
        progress = Progress()
        try:
            try:
                with progress:
                    result = call()
            except BaseException as error:
                if is_recoverable(error):
                    self._recover(error, progress, reshards)
                    counted_on(None)
                raise
            if self.confirms and self.comm.control.agree(_WHAT, (), _CODE)[0]:
                raise self._failure_elsewhere()
        except MeshError as lost:
            if (fault := self._stranded_fault()) is None:
                raise
            self.comm.disconnect()
            raise _broken(fault) from lost
        return result

    def _failure_elsewhere(self) -> FshardError:
        fault, aligned = _outcome(self.comm.control, None, math.inf, None)
        if not aligned:
            self.comm.disconnect()
            return _broken(fault)
        return FshardError(
            f"Rank {fault.rank} failed while running the step, so it has no result. {fault.text}"
        )

    def _recover(
        self, error: BaseException, progress: Progress, reshards: Callable[[], tuple[Reshards, Reshards]]
    ) -> None:
        """Leaves no rank waiting for this one, which then raises `error`."""
        control, failed_at = self.comm.control, progress.position
        for each in _causes(error):  # their frames hold all the tensors that were live
            traceback.clear_frames(each.__traceback__)
        fault = Fault.of(control, error)
        try:
            finished = self._finish(progress, *reshards())
            if not finished and self.confirms:
                self._free_the_rest(error)
                finished = self._finish(progress, *reshards())
            if finished and not self.confirms:
                return
            if not finished:
                self.comm.store.compare_set(_STRANDED_KEY, "", f"{fault.rank} {fault.text}")
                control = control.within(_GRACE)
            control.agree(_WHAT, (), _CODE, flag=1)
            first, aligned = _outcome(control, fault, failed_at, None if finished else progress.position)
            if aligned and not finished:
                progress.settle()
                self.comm.store.delete_key(_STRANDED_KEY)
        except (FshardError, RuntimeError):
            first, aligned = self._stranded_fault() or fault, False
        if first.text != fault.text:
            error.add_note(f"Rank {first.rank} failed too, which may be the cause. {first.text}")
        if not aligned:
            self.comm.disconnect()
            error.add_note("The ranks could not finish the step's collectives, so restart the job.")

    def _finish(self, progress: Progress, before: Reshards, after: Reshards) -> bool:
        events = self._events(before, after)
        return events is not None and progress.issue_the_rest(events, self.comm.device, self.confirms)

    def _free_the_rest(self, error: BaseException) -> None:
        """Gives up the traceback too: even a cleared frame holds its closure, and a program's the arena."""
        for each in _causes(error):
            each.__traceback__ = None
        self.release()
        gc.collect()

    def _stranded_fault(self) -> Fault | None:
        with suppress(RuntimeError):  # the store has gone with the rank that served it
            if self.comm.store.check([_STRANDED_KEY]):
                rank, text = self.comm.store.get(_STRANDED_KEY).decode().split(" ", 1)
                return Fault(int(rank), None, text)
        return None

    def _events(self, before: Reshards, after: Reshards) -> list[Event] | None:
        """Returns the starts and waits of a whole call, or None if a handler needs its real inputs."""
        dry_run, (calls, runs) = DryRun(), as_executed(self.program().calls)
        communicating = set(communicating_calls(calls))
        executed = [
            (calls[k], trip) for positions, trip in runs for k in positions if calls[k] in communicating
        ]
        shared = ChainMap[Var, Any]()
        handles = defaultdict[int | None, ChainMap[Var, Any]](shared.new_child, {None: shared})  # by trip
        with suppress(Exception), dry_run, torch.no_grad(), no_autocast(), bind_axes(self.comm.axes):
            for held, spec in before:
                _dry_run_reshard(held, spec)
            for call, trip in executed:
                known = len(dry_run.events)
                try:
                    self._dry_run(call, handles[trip], _META)
                except RuntimeError:  # it reads values
                    del dry_run.events[known:]
                    self._dry_run(call, handles[trip], self.comm.device)
            for held, spec in after:
                _dry_run_reshard(held, spec)
            return dry_run.events
        return None

    def _dry_run(self, call: Call, handles: MutableMapping[Var, Any], device: torch.device) -> None:
        def value(var: Var) -> Any:
            if var in handles:
                return handles[var]
            zeros = torch.zeros(var.shape, dtype=var.dtype, device=device)
            return handles.setdefault(var, zeros) if call.fn is start_counts else zeros  # rows refer to these

        args, kwargs = map_call(call.args, call.kwargs, Var, value)
        args, kwargs = map_call(args, kwargs, GroupOf, lambda group: self.comm.group(group.axes))
        result = call.fn(*args, **kwargs)
        results = zip(call.outs, [result] if call.single else leaves_of(result), strict=False)
        handles.update((var, handle) for var, handle in results if var is not None and var.dtype is None)


def is_recoverable(error: BaseException) -> bool:
    """Returns whether a rank that raised it in a step knows which of its messages have been sent."""
    if isinstance(error, Exception):
        return not isinstance(error, MeshError)
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return not any(name.startswith("fshard.runtime.ranks.") for name in modules)


def _dry_run_reshard(held: TensorSpec | None, spec: TensorSpec) -> None:
    if held is None or (spec.layout.slot and lies_in(held, spec)):
        return
    same_mesh = held.comm.mesh == spec.comm.mesh
    comm, target = (spec.comm, spec.layout) if same_mesh else (held.comm, Layout.whole(held.comm.shape))
    local = torch.empty(held.layout.local_shape(held.shape, comm.coords), dtype=held.dtype, device=_META)
    relayout(local, held.shape, held.layout, target, comm)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _outcome(
    control: ControlPlane, fault: Fault | None, failed_at: float, stranded_at: int | None
) -> tuple[Fault, bool]:
    """Returns the earliest fault, whose zeros may cause others, and whether all stopped at one place."""
    *_, first = control.reduce((failed_at, control.index, fault), min, _WHAT)
    assert first is not None
    return first, control.compare(stranded_at, _WHAT) is None


def _broken(fault: Fault) -> MeshError:
    return MeshError(
        f"Rank {fault.rank} failed while running the step, and could not finish its collectives, so restart "
        f"the job. {fault.text}"
    )
