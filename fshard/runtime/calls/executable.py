"""A program bound to real groups and memory."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import torch

from fshard.compat.tensors import below_autograd, no_autocast, profiling
from fshard.errors import MeshError
from fshard.ir.graph import find
from fshard.ir.groups import bind_axes
from fshard.passes.lower.codegen import failed_call, labelled, to_python
from fshard.passes.lower.inductor import Cache, compiled
from fshard.passes.lower.memory import arena_spans, pack_arena
from fshard.passes.lower.program import Call, GroupOf, Program, Var
from fshard.runtime.calls.recovery import Recovery, Reshards
from fshard.runtime.ranks.comm import Communicator


@contextmanager
def outside_inference_mode() -> Iterator[None]:
    """`no_grad` in place of inference mode, if that is on."""
    if not torch.is_inference_mode_enabled():
        yield
        return
    with torch.inference_mode(False), torch.no_grad():
        yield


T = TypeVar("T")

_LARGEST_CONSTANT = 1 << 18  # bytes


class Arena:
    """The communication buffers of one step's programs, which never run at once.

    The CPU's allocator returns large blocks to the system, and faulting them in again on every call
    costs more than the copies into them. Accelerators have a caching allocator, and need no arena.
    """

    def __init__(self) -> None:
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._users: weakref.WeakSet[Executable] = weakref.WeakSet()

    def reserve(self, nbytes: int, user: "Executable") -> torch.Tensor:
        if nbytes > len(self._memory):
            self.release()
            self._memory = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
        self._users.add(user)
        return self._memory

    def release(self) -> None:
        for user in self._users:
            user.unbind()
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")


class Executable:
    def __init__(
        self, program: Program, comm: Communicator, arena: Arena, compiled: Cache | None, check_ranks: bool
    ) -> None:
        self.program, self._comm, self._arena, self._compiled = program, comm, arena, compiled
        # Without the checks, ranks on GPUs never wait for each other on the host, so none could be told.
        recovers = (check_ranks or comm.device.type == "cpu") and comm.control.size > 1
        self._recovery = Recovery(comm, program, arena.release, check_ranks) if recovers else None
        self._runs: dict[bool, Callable[[list[Any]], list[Any]]] = {}  # by whether a profiler is on

    def unbind(self) -> None:
        self._runs.clear()

    def together(self, call: Callable[[], T], reshards: Callable[[], tuple[Reshards, Reshards]]) -> T:
        """The result of `call`, which runs this program. If it raises on one rank, it raises on all."""
        return call() if self._recovery is None else self._recovery.run(call, reshards)

    def __call__(self, inputs: list[Any]) -> list[Any]:
        """Empties `inputs`, so that each can be freed after its last use."""
        with torch.no_grad(), no_autocast(), bind_axes(self._comm.axes):
            try:
                return self.run(inputs)
            except MeshError:
                raise
            except Exception as error:
                if (call := failed_call(error)) is not None:
                    error.add_note(f"It comes from the step's op at {call.origin.source}.")
                raise

    def run(self, inputs: list[Any]) -> list[Any]:
        if self._compiled is not None:
            inputs[1:] = [x.contiguous() for x in inputs[1:]]
        profiled = profiling()
        if profiled in self._runs:
            with below_autograd():
                return self._runs[profiled](inputs)
        with outside_inference_mode():
            run = self._bind(profiled)
        outputs = run(inputs)  # it may compile, which needs the whole dispatcher
        self._runs[profiled] = run
        return outputs

    def _bind(self, profiled: bool) -> Callable[[list[Any]], list[Any]]:
        program, comm = self.program, self._comm
        known: dict[Var | GroupOf, object] = {
            group: comm.group(group.axes) for call in program.calls for group in find(call.args, GroupOf)
        }
        if comm.device.type == "cpu":
            offsets, size = pack_arena(arena_spans(program))
            memory = self._arena.reserve(size, self)
            for var, offset in offsets.items():
                assert var.dtype is not None
                known[var] = memory[offset : offset + var.nbytes].view(var.dtype)
        once, always = _hoisted(program, {var for var in known if isinstance(var, Var)})
        made = {var for call in once for var in call.outs}
        needed = tuple(dict.fromkeys(var for call in always for var in call.reads if var in made))
        known.update(zip(needed, to_python(Program((), tuple(once), needed), known)([]), strict=True))
        program = replace(program, calls=tuple(always))
        if self._compiled is not None:
            program = compiled(program, self._compiled)
        return to_python(labelled(program) if profiled else program, known)


def _hoisted(program: Program, buffers: set[Var]) -> tuple[list[Call], list[Call]]:
    """The calls that can run once (views of the arena, and small constants), and the others."""
    returned = {root for var in program.outputs for root in (var, *var.roots())}
    constants: set[Var | None] = set()
    once, always = [], []
    for call in program.calls:
        outs, reads = [var for var in call.outs if var is not None], call.reads
        small = all(
            var not in returned and (var.nbytes <= _LARGEST_CONSTANT or call.effect == "view") for var in outs
        )
        if call.effect == "scratch" and outs[0] in buffers:
            continue
        if call.effect == "view" and buffers.issuperset(reads):
            buffers.update(outs)
        elif call.effect in ("pure", "view") and small and constants.issuperset(reads):
            constants.update(outs)
        else:
            always.append(call)
            continue
        once.append(call)
    return once, always
