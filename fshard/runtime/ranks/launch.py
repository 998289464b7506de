"""Runs a function on several local ranks, and collects what each reports."""

import multiprocessing
import os
import pickle
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any, NoReturn, TypeVar, TypeVarTuple

import torch
import torch.distributed as dist

from fshard.errors import ArgumentError, FshardError, MeshError
from fshard.errors.arguments import checks_arguments
from fshard.runtime.ranks.interactive import (
    call_by_name,
    call_by_value,
    dumps,
    load_call,
    print_into,
    relayed_output,
    without_missing_script,
)
from fshard.runtime.ranks.world import (
    DEFAULT_TIMEOUT,
    UNFINISHED,
    bind_to_loopback,
    start_world,
    under_torchrun,
    warn_of_separate_tasks,
)

R = TypeVar("R")
Args = TypeVarTuple("Args")

_POLL_SECONDS = 0.1
_LINGER_SECONDS = 2.0
_STOP_SECONDS = 30  # for the ranks to act on a signal, as under torchrun


@checks_arguments()
def launch(fn: Callable[[*Args], R], nprocs: int, *args: *Args) -> list[R]:
    """Runs `fn(*args)` on `nprocs` new local ranks, and returns their results in rank order.

    Each rank starts with a process group that listens on loopback only, and with one thread unless
    `OMP_NUM_THREADS` is set. If a rank fails, the rest are ended and its error is raised here.
    Ctrl-C and SIGTERM are passed on to the ranks, and take effect here once those have ended.
    `fn` may be a lambda, a closure or a notebook's function: each rank then gets a copy of the variables
    that it uses. A script must call `launch` under `if __name__ == "__main__":`, since each rank imports it.
    Under torchrun, `fn` runs in place and the list holds its one result.

    >>> launch(torch.distributed.get_rank, 2)  # doctest: +SKIP
    [0, 1]
    """
    if type(nprocs) is not int or nprocs < 1:
        raise MeshError(f"launch needs a positive number of ranks, not {nprocs!r}.")
    if not callable(fn):
        raise ArgumentError(f"launch's fn is the function that each rank calls, but it is {fn!r}.")
    if not dist.is_initialized():
        warn_of_separate_tasks()
    if under_torchrun():
        if not dist.is_initialized():
            start_world(None, DEFAULT_TIMEOUT)
        return [fn(*args)]
    call = call_by_name(fn, args) or call_by_value(fn, args)
    context = multiprocessing.get_context("spawn")
    children: list[Child] = []
    receipts: list[socket.socket] = []  # each rank writes the number of every signal that it handles
    outcomes: Outcomes = {}
    ctrl_c = _is_default(signal.SIGINT, signal.default_int_handler)
    with ExitStack() as stack:
        stack.enter_context(_sigterm_as_exception())
        folder = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="fshard-", ignore_cleanup_errors=True)
        )
        output = stack.enter_context(relayed_output())
        stack.callback(kill, children)
        for rank in range(nprocs):
            (ours, theirs), (receipt, wakeup) = context.Pipe(), socket.socketpair()
            receipts.append(stack.enter_context(receipt))
            with theirs, wakeup, without_missing_script():
                process = context.Process(
                    target=_run_rank, args=(rank, nprocs, folder, theirs, wakeup, ctrl_c, output)
                )
                process.start()
            children.append(Child(process, ours))
        broadcast(children, call)
        # Only a rank can tell that it lacks a name, such as one defined under `if __name__ == "__main__":`.
        replacement = b"" if all(collect(children)) else call_by_value(fn, args)
        try:
            broadcast(children, replacement)
            results = collect(children, outcomes=outcomes)
        except (KeyboardInterrupt, _Terminated) as stop:
            number = signal.SIGTERM if isinstance(stop, _Terminated) else signal.SIGINT
            _stop(children, receipts, outcomes, number)
            raise
        _await_exit(children)
        return results


class RankTracebackError(Exception):
    """The traceback of an error in another process, shown as that error's cause."""


@dataclass(frozen=True)
class Success:
    """A rank's report of its result."""

    result: bytes
    """Pickled by value. `multiprocessing` would share tensors' memory, which dies with the rank."""


@dataclass(frozen=True)
class Failure:
    """A rank's report of its error."""

    rank: int
    when: float
    summary: str
    trace: str
    pickles: tuple[bytes, ...]
    """The error itself, then its class and message, as far as they can be pickled."""

    @staticmethod
    def capture(rank: int, error: BaseException) -> "Failure":
        when, pickles = time.monotonic(), []
        for version in (error, (type(error), str(error))):
            with suppress(Exception):
                pickles.append(dumps(version))
        trace = "".join(traceback.format_exception(error))
        return Failure(rank, when, f"{type(error).__name__}: {error}", trace, tuple(pickles))

    def error(self) -> BaseException:
        """Returns the error again, of its own class where that can be unpickled here."""
        error = self._revive()
        error.__cause__ = RankTracebackError(f"on rank {self.rank}:\n{self.trace}")
        return error

    def _revive(self) -> BaseException:
        for data in self.pickles:
            with suppress(Exception):
                loaded = pickle.loads(data)
                error: BaseException = loaded[0].__new__(*loaded) if isinstance(loaded, tuple) else loaded
                return error
        return RuntimeError(self.summary)


@dataclass(frozen=True)
class Child:
    """The process of one rank, and the parent's pipe to it."""

    process: BaseProcess
    pipe: Connection


Outcomes = dict[int, Success | Failure | None]
"""By rank. None for one that died without a report."""


def broadcast(children: Sequence[Child], message: bytes) -> None:
    """Sends every rank a message."""
    for child in children:
        with suppress(ConnectionError):  # `collect` says why the rank is gone.
            child.pipe.send_bytes(message)


def collect(
    children: Sequence[Child], timeout: float = float("inf"), outcomes: Outcomes | None = None
) -> list[Any]:
    """Returns each rank's next result. Raises the error that came first, as soon as there is one."""
    deadline = time.monotonic() + timeout
    outcomes = {} if outcomes is None else outcomes
    while not all(isinstance(outcomes.get(rank), Success) for rank in range(len(children))):
        waiting = [rank for rank in range(len(children)) if rank not in outcomes]
        if time.monotonic() > deadline:
            raise TimeoutError(f"Ranks {waiting} did not finish within {timeout} s.")
        wait([children[rank].pipe for rank in waiting], _POLL_SECONDS)
        _receive(children, outcomes)
        if not all(isinstance(outcome, Success) for outcome in outcomes.values()):
            # A killed rank's peers may report their broken sockets before its death can be seen.
            time.sleep(_POLL_SECONDS)
            _receive(children, outcomes)
            raise _first_error(children, outcomes)
    return [pickle.loads(done.result) for _, done in sorted(outcomes.items()) if isinstance(done, Success)]


def kill(children: Sequence[Child]) -> None:
    """Ends the ranks, and waits until they have gone."""
    for child in children:
        child.process.kill()
    for child in children:
        child.process.join()
        child.pipe.close()


def _receive(children: Sequence[Child], outcomes: Outcomes) -> None:
    """Adds the reports that have arrived, and `None` for each rank that died without one."""
    for rank, child in enumerate(children):
        if rank in outcomes:
            continue
        alive = child.process.is_alive()
        try:
            if child.pipe.poll():
                outcomes[rank] = child.pipe.recv()
            elif not alive:
                outcomes[rank] = None
        except (EOFError, OSError):
            outcomes[rank] = None


def _first_error(children: Sequence[Child], outcomes: Outcomes) -> BaseException:
    for rank, outcome in outcomes.items():
        if outcome is None:
            return _death(rank, children[rank].process)
    failures = [outcome for outcome in outcomes.values() if isinstance(outcome, Failure)]
    return min(failures, key=lambda failure: failure.when).error()


def _death(rank: int, process: BaseProcess) -> MeshError:
    process.join(5)
    code = process.exitcode or 0
    if code < 0:
        hint = " The system may have run out of memory." if code == -signal.SIGKILL else ""
        name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        return MeshError(f"Rank {rank} was killed by {name}.{hint}")
    return MeshError(
        f"Rank {rank} exited with code {code}; its output may say why. "
        'A script must call launch under `if __name__ == "__main__":`, since each rank imports it.'
    )


def _await_exit(children: Sequence[Child]) -> None:
    """Lets the ranks finish their threads and exit handlers, such as a save in the background."""
    broadcast(children, b"")
    while running := [child.process.sentinel for child in children if child.process.is_alive()]:
        wait(running, _POLL_SECONDS)
        if any(child.process.exitcode for child in children):
            break
    for rank, child in enumerate(children):
        if child.process.exitcode:
            raise _death(rank, child.process)


class _Terminated(BaseException):
    """SIGTERM has reached the parent."""


def _is_default(number: int, default: object) -> bool:
    return threading.current_thread() is threading.main_thread() and signal.getsignal(number) == default


@contextmanager
def _sigterm_as_exception() -> Iterator[None]:
    """Makes SIGTERM unwind the block before it ends this process, unless the script handles it."""

    def terminate(number: int, frame: FrameType | None) -> NoReturn:
        raise _Terminated

    if not _is_default(signal.SIGTERM, signal.SIG_DFL):
        yield
        return
    signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    except _Terminated:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
        raise SystemExit(128 + signal.SIGTERM) from None  # a container's first process is immune
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _stop(
    children: Sequence[Child], receipts: Sequence[socket.socket], outcomes: Outcomes, number: int
) -> None:
    """Sends a signal to the ranks that haven't had it, and gives them time to act on it.

    A terminal or a scheduler signals every process itself, and a second signal would interrupt a handler.
    """
    time.sleep(_POLL_SECONDS)
    for child, receipt in zip(children, receipts, strict=True):
        handled = receipt.recv(1 << 16) if wait([receipt], 0) else b""
        if number not in handled and child.process.is_alive() and child.process.pid:
            os.kill(child.process.pid, number)
    note = f"Waiting up to {_STOP_SECONDS} s for the ranks to stop. Press Ctrl-C to end them now."
    for seconds in (1, _STOP_SECONDS):
        with suppress(TimeoutError):
            try:
                collect(children, seconds, outcomes)
                _await_exit(children)
            except (MeshError, SystemExit, KeyboardInterrupt):  # the signal's doing, or a second Ctrl-C
                pass
            return
        if seconds < _STOP_SECONDS:
            print(note, file=sys.stderr, flush=True)


def _run_rank(
    rank: int,
    nprocs: int,
    folder: str,
    parent: Connection,
    wakeup: socket.socket,
    ctrl_c: bool,
    output: dict[str, socket.socket],
) -> None:
    """Runs the whole life of a rank: receives one call, makes it, and reports."""
    try:
        print_into(output)
        data = parent.recv_bytes()
        join_ranks(rank, nprocs, folder)
        call = _agree_on_call(parent, data)
        wakeup.setblocking(False)
        signal.set_wakeup_fd(wakeup.detach(), warn_on_full_buffer=False)
        try:
            signal.signal(signal.SIGINT, signal.default_int_handler if ctrl_c else signal.SIG_IGN)
            result = call()
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        for finish in UNFINISHED:
            finish()
        report(parent, _success(rank, result))
    except BaseException as error:
        for finish in () if isinstance(error, Exception) else UNFINISHED:
            with suppress(Exception):  # it has been logged
                finish()
        report(parent, Failure.capture(rank, error))
        # Exiting would close this rank's sockets, and raise errors on the others that hide this one.
        parent.poll(None)
    else:
        # A slower rank may still be connecting to this one. One that waits for more must get an error.
        parent.poll(_LINGER_SECONDS)


def _agree_on_call(parent: Connection, data: bytes) -> Callable[[], object]:
    """Tells the parent whether this rank has all that the call names. If any hasn't, it gets the code."""
    call = None
    with suppress(AttributeError):
        call = load_call(data)
    report(parent, Success(pickle.dumps(call is not None)))
    replacement = parent.recv_bytes()
    return load_call(replacement) if replacement or call is None else call


def _success(rank: int, result: object) -> Success:
    try:
        return Success(dumps(result))
    except FshardError:
        raise
    except Exception as error:  # an object may refuse with any error
        raise MeshError(
            f"Rank {rank}'s result can't be pickled, so launch can't return it: {error}."
        ) from error


def join_ranks(rank: int, nprocs: int, folder: str, device: str | None = None) -> None:
    """Sets up this process as a local rank. The ranks find each other through a file in `folder`."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too.
    threading.Thread(target=_die_with_parent, args=(folder,), daemon=True).start()
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(nprocs), LOCAL_WORLD_SIZE=str(nprocs)
    )
    if "OMP_NUM_THREADS" not in os.environ:
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)
    bind_to_loopback()
    store = dist.FileStore(os.path.join(folder, "store"), nprocs)
    start_world(torch.device(device) if device else None, DEFAULT_TIMEOUT, store)


def report(parent: Connection, outcome: Success | Failure) -> None:
    """Sends the parent this rank's outcome, after all that it has printed."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    parent.send(outcome)


def _die_with_parent(folder: str) -> None:
    parent = multiprocessing.parent_process()
    if parent is not None:
        parent.join()
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)
