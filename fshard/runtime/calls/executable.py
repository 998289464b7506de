"""Binds a linked program to real groups and memory, and runs it."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from types import CodeType, FunctionType
from typing import Any, TypeVar

import torch

from fshard.compat.tensors import below_autograd, no_autocast, profiling
from fshard.errors import FshardError, MeshError
from fshard.ir.groups import bind_axes
from fshard.ir.resizing import Binding, Resizer
from fshard.passes.lower.codegen import failed_call, labelled, to_python
from fshard.passes.lower.inductor import Cache
from fshard.passes.lower.linking import Linked, before_any_overwrite, link
from fshard.passes.lower.program import GroupOf, Program, Var
from fshard.passes.pipeline import paused_collector
from fshard.runtime.calls.journal import Journal
from fshard.runtime.calls.recovery import Recovery, Reshards, is_recoverable
from fshard.runtime.ranks.comm import Communicator

T = TypeVar("T")
_Shared = tuple[Linked, Communicator, "Arena", bool]


class Executable:
    """Runs one program on this rank. It is bound on its first call, and again if the arena moves."""

    def __init__(
        self, linked: Linked, comm: Communicator, arena: "Arena", check_ranks: bool, sizes: Sequence[int] = ()
    ) -> None:
        self._linked, self._comm, self._arena, self._check_ranks = linked, comm, arena, check_ranks
        self.overwrites = linked.source.overwrites
        # Without the checks, ranks on GPUs never wait for each other on the host, so none could be told.
        recovers = (check_ranks or comm.device.type == "cpu") and comm.control.size > 1
        self.program = partial(_program_at, linked.source, sizes)  # a method would tie the arena in a cycle
        self._recovery = Recovery(comm, self.program, arena.release, check_ranks) if recovers else None
        self._bound: dict[bool, Callable[[list[Any]], list[Any]]] = {}  # by whether a profiler is on
        self.has_written = False  # whether the last run may have got as far as writing to its inputs
        self.sizes = sizes  # of its symbols
        self.journal: Journal | None = None  # of the running call, if the program has taps

    def all_or_none(self, call: Callable[[], T], reshards: Callable[[], tuple[Reshards, Reshards]]) -> T:
        """Returns the result of `call`, which runs this program. If it raises on one rank, all raise."""
        if self.journal is not None:
            call = partial(self.journal.kept_by, call)
        result = call() if self._recovery is None else self._recovery.run(call, reshards)
        if self.journal is not None:
            self.journal.close()
        return result

    def worst(self, damage: int, error: BaseException) -> int:
        """Returns the largest of the ranks' numbers after `all_or_none` has raised, if they can be asked."""
        if is_recoverable(error) and self._recovery is not None and self._recovery.confirms:
            with suppress(FshardError, RuntimeError):  # the connections are closed
                return self._comm.control.agree("the state after a failed step", (), flag=damage)[0]
        return damage

    def __call__(self, inputs: list[Any]) -> list[Any]:
        """Returns the outputs. It empties `inputs`, so that each can be freed after its last use."""
        with torch.no_grad(), no_autocast(), bind_axes(self._comm.axes):
            try:
                return self.run(inputs)
            except BaseException as error:
                if (call := failed_call(error)) is not None:
                    self.has_written &= call not in before_any_overwrite(self._linked.body)
                    if isinstance(error, Exception) and not isinstance(error, MeshError):
                        error.add_note(f"It comes from the step's op at {call.origin.source}.")
                raise

    def run(self, inputs: list[Any]) -> list[Any]:
        """Runs the program in the modes that `__call__` has set."""
        if self._linked.contiguous_inputs:
            inputs[1:] = [x.contiguous() for x in inputs[1:]]
        profiled = profiling()
        if profiled in self._bound:
            self.has_written = True
            with below_autograd():
                return self._bound[profiled](inputs)
        with outside_inference_mode():
            run = self._bind(profiled)
        self.has_written = True
        outputs = run(inputs)  # it may compile, which needs the whole dispatcher
        self._bound[profiled] = run
        return outputs

    @paused_collector()
    def _bind(self, profiled: bool) -> Callable[[list[Any]], list[Any]]:
        linked = self._linked
        known: dict[Var | GroupOf, object] = {group: self._comm.group(group.axes) for group in linked.groups}
        for group in linked.groups:
            if group.swaps:
                self._comm.prepare_swaps(group.axes)
        memory = self._arena.reserve(linked.arena_nbytes, self)
        for var, offset in linked.arena.items():
            assert var.dtype is not None
            known[var] = memory[offset : offset + var.nbytes].view(var.dtype)
        known.update(zip(linked.setup.outputs, to_python(linked.setup, known)([]), strict=True))
        return to_python(labelled(linked.body) if profiled else linked.body, known)

    def unbind(self) -> None:
        """Drops its views of the arena, and its constants."""
        self._bound.clear()


def _program_at(program: Program, sizes: Sequence[int]) -> Program:
    return Resizer().resized(program, Binding(sizes)) if sizes else program


class SymbolicExecutable(Executable):
    """A program with symbolic sizes, which are among its function's globals. It runs only through `at`."""

    _sized: tuple[Any, Resizer, list[str]] | None = None  # a function, and its globals that hold sizes

    def at(self, sizes: Sequence[int]) -> Executable:
        """Returns the executable for these sizes, which shares this one's code, constants and arena."""
        return _SizedExecutable(self, sizes, (self._linked, self._comm, self._arena, self._check_ranks))

    @paused_collector()
    def fixed_at(self, sizes: Sequence[int], inductor: Cache) -> Executable:
        """Returns one with code of its own, which takes far longer to make."""
        linked = link(self.at(sizes).program(), self._comm.device, inductor)
        executable = Executable(linked, self._comm, self._arena, self._check_ranks)
        executable.sizes = sizes
        return executable

    def function_at(self, binding: Binding, profiled: bool) -> Callable[[list[Any]], list[Any]]:
        if profiled not in self._bound:
            self._bound[profiled] = self._bind(profiled)
        function: Any = self._bound[profiled]
        scope = function.__globals__
        if self._sized is None or self._sized[0] is not function:
            resizer = Resizer()
            codes = (function.__code__, *(x for x in function.__code__.co_consts if isinstance(x, CodeType)))
            used = dict.fromkeys(name for code in codes for name in code.co_names if name in scope)
            self._sized = function, resizer, [name for name in used if resizer.recipe(scope[name])]
        _, resizer, names = self._sized
        return FunctionType(function.__code__, scope | {k: resizer.resized(scope[k], binding) for k in names})

    def unbind(self) -> None:
        super().unbind()
        self._sized = None


class _SizedExecutable(Executable):
    """A symbolic executable at one call's sizes. `shared` are the arguments that it was made with."""

    def __init__(self, symbolic: SymbolicExecutable, sizes: Sequence[int], shared: _Shared) -> None:
        self._symbolic = symbolic
        super().__init__(*shared, sizes=sizes)

    @paused_collector()
    def _bind(self, profiled: bool) -> Callable[[list[Any]], list[Any]]:
        function = self._symbolic.function_at(Binding(self.sizes), profiled)
        self._arena.reserve(self._linked.arena_nbytes, self)
        return function


class Arena:
    """The CPU memory for the communication buffers of one step's programs, which never run at once."""

    def __init__(self) -> None:
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._users: weakref.WeakSet[Executable] = weakref.WeakSet()

    def reserve(self, nbytes: int, user: Executable) -> torch.Tensor:
        """Returns at least `nbytes`, which `user` may keep until it is unbound."""
        if nbytes > len(self._memory):
            self.release()
            self._memory = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
        self._users.add(user)
        return self._memory

    def release(self) -> None:
        for user in self._users:
            user.unbind()
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")


@contextmanager
def outside_inference_mode() -> Iterator[None]:
    """Replaces inference mode, if it is on, by `no_grad`: traces and buffers outlive the call."""
    if not torch.is_inference_mode_enabled():
        yield
        return
    with torch.inference_mode(False), torch.no_grad():
        yield
