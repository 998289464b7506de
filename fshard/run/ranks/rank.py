"""A rank that `launch` started: how it joins the others, and what it reports to its parent."""

import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist

from fshard.run.ranks.world import (
    DEFAULT_TIMEOUT,
    UNFINISHED,
    bind_to_loopback,
    start_world,
)

_LINGER_SECONDS = 2.0


class RankTracebackError(Exception):
    """The traceback of an error in another process, shown as that error's cause."""


@dataclass(frozen=True)
class Success:
    result: bytes
    """Pickled by value. `multiprocessing` would share tensors' memory, which dies with the rank."""


@dataclass(frozen=True)
class Failure:
    rank: int
    when: float
    summary: str
    trace: str
    pickles: tuple[bytes, ...]
    """The error itself, then its class and message, as far as they can be pickled."""

    @staticmethod
    def capture(rank: int, error: BaseException) -> "Failure":
        when, pickles = time.monotonic(), []
        for form in (error, (type(error), str(error))):
            with suppress(Exception):
                pickles.append(pickle.dumps(form))
        trace = "".join(traceback.format_exception(error))
        return Failure(rank, when, f"{type(error).__name__}: {error}", trace, tuple(pickles))

    def error(self) -> BaseException:
        """The error again, of its own class where that can be imported here."""
        error = self._revive()
        error.__cause__ = RankTracebackError(f"on rank {self.rank}:\n{self.trace}")
        return error

    def _revive(self) -> BaseException:
        for data in self.pickles:
            with suppress(Exception):
                form = pickle.loads(data)
                error: BaseException = form[0].__new__(*form) if isinstance(form, tuple) else form
                return error
        return RuntimeError(self.summary)


def join_ranks(rank: int, nprocs: int, folder: str, device: str | None = None) -> None:
    """Sets up this process as a local rank. The ranks find each other through a file in `folder`."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent, which ends every rank.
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
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    parent.send(outcome)


def run_rank(rank: int, nprocs: int, folder: str, parent: Connection) -> None:
    """The whole life of a rank: receives one call, makes it, and reports."""
    try:
        call = parent.recv_bytes()
        join_ranks(rank, nprocs, folder)
        fn, args = pickle.loads(call)
        result = fn(*args)
        for finish in UNFINISHED:
            finish()
        report(parent, Success(pickle.dumps(result)))
    except BaseException as error:
        report(parent, Failure.capture(rank, error))
        # Exiting would close this rank's sockets, and raise errors on the others that hide this one.
        parent.poll(None)
    else:
        # A slower rank may still be connecting to this one. One that waits for more must get an error.
        parent.poll(_LINGER_SECONDS)


def _die_with_parent(folder: str) -> None:
    parent = multiprocessing.parent_process()
    if parent is not None:
        parent.join()
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)
