"""Gloo ranks that outlive a test, so that each test needn't start its own."""

import contextlib
import functools
import multiprocessing
import os
import pickle
import reprlib
import shutil
import tempfile
import traceback
import warnings
from collections.abc import Callable, Sequence
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import torch
from torch.distributed.device_mesh import DeviceMesh

from fshard.runtime.ranks.launch import Child, Failure, Success, broadcast, collect, join_ranks, kill, report
from fshard.runtime.ranks.mesh import make_mesh

R = TypeVar("R")

# Ranks fork from a server that has made the slow imports, so a restart takes a fraction of a second.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["support.preload"])
IGNORED_BY_TEST: list[str] = []  # the warnings that the running test's marks let the ranks give
_TESTS = Path(__file__).parents[1]


@functools.cache
def start_server() -> None:
    """Starts the fork server. It lacks pytest's sys.path, and would find no fshard, or another copy."""
    path = [str(_TESTS.parent), str(_TESTS), *filter(None, [os.environ.get("PYTHONPATH")])]
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(path)):
        forkserver.ensure_running()


@functools.cache
def mesh(**axes: int) -> DeviceMesh:
    """A CPU mesh over this pool's ranks, made once."""
    return make_mesh("cpu", None, **axes)


class Pool:
    """`size` ranks. They start on first use, and again after any failure."""

    def __init__(self, size: int, ignored_warnings: Sequence[str] = ()) -> None:
        self.size = size
        self._ignored = tuple(ignored_warnings)
        self._children: list[Child] = []
        self._folder = ""

    def run(self, fn: Callable[..., R], *args: Any, timeout: float = 180, **kwargs: Any) -> list[R]:
        """Each rank's result of a module-level function. The first error on any rank is raised here."""
        __tracebackhide__ = True
        call = pickle.dumps((IGNORED_BY_TEST, pickle.dumps((fn, args, kwargs))))
        if not self._children:
            self._start()
        try:
            broadcast(self._children, call)
            return collect(self._children, timeout)
        except BaseException as error:
            self.close()
            raise error.with_traceback(None) from error.__cause__

    def close(self) -> None:
        kill(self._children)
        self._children = []
        shutil.rmtree(self._folder, ignore_errors=True)

    def _start(self) -> None:
        start_server()
        self._folder = tempfile.mkdtemp(prefix="fshard-test-")
        for rank in range(self.size):
            ours, theirs = CONTEXT.Pipe()
            args = (rank, self.size, self._folder, theirs, self._ignored)
            process = CONTEXT.Process(target=_serve, args=args)
            process.start()
            theirs.close()
            self._children.append(Child(process, ours))


class Pools:
    """The `ranks` fixture: `ranks(2).run(fn, *args)`."""

    def __init__(self, ignored_warnings: Sequence[str] = ()) -> None:
        self._ignored = ignored_warnings
        self._pools: dict[int, Pool] = {}

    def __call__(self, size: int) -> Pool:
        return self._pools.setdefault(size, Pool(size, self._ignored))

    def close(self) -> None:
        for pool in self._pools.values():
            pool.close()


def _serve(rank: int, size: int, folder: str, parent: Connection, ignored: Sequence[str]) -> None:
    # Under Linux's default policy, Gloo's threads preempt their rank, and spin on a lock that it holds.
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    join_ranks(rank, size, folder, "cpu")
    torch.set_num_threads(1)
    while True:
        call = parent.recv_bytes()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                also_ignored, call = pickle.loads(call)
                for message in (*ignored, *also_ignored):
                    warnings.filterwarnings("ignore", message)
                fn, args, kwargs = pickle.loads(call)
                torch.manual_seed(0)
                report(parent, Success(pickle.dumps(fn(*args, **kwargs))))
        except BaseException as error:
            if isinstance(error, AssertionError) and not error.args:
                error.add_note(_locals(error))
            report(parent, Failure.capture(rank, error))


def _locals(error: BaseException) -> str:
    """The variables at a bare `assert`, which pytest can't rewrite in another process."""
    frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
    brief = reprlib.Repr()
    brief.maxstring = brief.maxother = 300
    brief.maxlist = brief.maxtuple = brief.maxdict = 12
    return "\n".join(f"  {name} = {brief.repr(value)}" for name, value in frame.f_locals.items())
