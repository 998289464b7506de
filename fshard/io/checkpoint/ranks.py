"""Makes the ranks of a save or load succeed or fail together, and runs a save in the background."""

import atexit
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor
from torch.distributed.tensor import DTensor

from fshard.errors import CheckpointError, FshardError
from fshard.io.checkpoint.index import NamedLeaf, named_leaves
from fshard.runtime.ranks.comm import world_control
from fshard.runtime.ranks.control import ControlPlane, first_fault
from fshard.runtime.ranks.world import UNFINISHED
from fshard.runtime.tensors.flat_shard import FlatShard
from fshard.trees import Structure, flatten

T = TypeVar("T")


@dataclass(frozen=True)
class RankGroup:
    """The ranks of one save or load."""

    control: ControlPlane
    what: str
    """The call, for comparing and for errors: "save('run/latest')"."""

    @staticmethod
    def of(tree: object, what: str) -> "RankGroup":
        """Returns every rank of the process group, with the timeout of the tree's mesh."""
        tensors = (leaf for leaf in flatten(tree)[0] if isinstance(leaf, Tensor))
        sharded = next((x for x in tensors if isinstance(x, FlatShard | DTensor)), None)
        if sharded is None:
            return RankGroup(world_control(None), what)
        mesh = sharded.spec.comm.mesh if isinstance(sharded, FlatShard) else sharded.device_mesh
        return RankGroup(world_control(mesh), what)

    @property
    def leads(self) -> bool:
        return self.control.index == 0

    def agree(self, lines: Sequence[str]) -> None:
        self.control.agree(self.what, lines)

    def leaves(self, tree: object) -> tuple[list[NamedLeaf], Structure]:
        """Returns the tree's leaves, once every rank is known to have the same."""
        leaves, structure = self.each(lambda: named_leaves(tree))
        self.agree([str(leaf) for leaf in leaves])
        return leaves, structure

    def each(self, action: Callable[[], T]) -> T:
        """Returns this rank's result of `action`. If it fails on any rank, all raise `CheckpointError`."""
        try:
            result = action()
        except CheckpointError as error:
            first_fault(self.control, self.what, error)
            raise
        except Exception as error:
            message = str(error) if isinstance(error, FshardError) else f"{self.what} failed: {_cause(error)}"
            first_fault(self.control, self.what, CheckpointError(message))
            raise CheckpointError(message) from error
        if fault := first_fault(self.control, self.what, None):
            raise CheckpointError(f"Rank {fault.rank} failed in {self.what}. {fault.text}")
        return result


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, OSError) else f"{type(error).__name__}: {error}"


class _Save(Future[None]):
    """A future that knows whether its outcome has been read."""

    seen = False

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.seen = True
        return error

    def unseen_error(self) -> BaseException | None:
        error = super().exception()
        return None if self.seen else error


_pending: list[_Save] = []


def start_in_background(work: Callable[[], None]) -> Future[None]:
    """Runs `work` on a thread that the interpreter waits for at exit."""
    future = _Save()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            work()
        except BaseException as error:
            logging.getLogger("fshard").error("A save in the background failed. %s", str(error))
            traceback.clear_frames(error.__traceback__)
            future.set_exception(error)
        else:
            future.set_result(None)

    threading.Thread(target=run, name="fshard-save", daemon=False).start()
    _pending.append(future)
    return future


def wait_for_background() -> None:
    """Waits for the save in the background, and raises its failure unless the user has read it."""
    if _pending:
        error = _pending[0].unseen_error()
        _pending.clear()
        if error is not None:
            raise CheckpointError(f"An earlier save with block=False failed. {error}") from error


def _wait_at_exit() -> None:
    try:
        wait_for_background()
    except CheckpointError:
        traceback.print_exc()
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        os._exit(1)  # Python ignores an exit handler's error, and would report success.


UNFINISHED.append(wait_for_background)
atexit.register(_wait_at_exit)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_pending.clear)
