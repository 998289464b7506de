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
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

import torch.distributed as dist
from torch.distributed.tensor import DTensor

from fshard.errors import CheckpointError, FshardError, MeshError
from fshard.io.checkpoint.folder import as_path
from fshard.io.checkpoint.index import NamedLeaf, named_leaves
from fshard.runtime.calls.sharded import latest_call
from fshard.runtime.ranks.comm import world_control
from fshard.runtime.ranks.control import ControlPlane, digest, first_fault, report_instead_of_agreeing
from fshard.runtime.ranks.signals import HOW_TO_STOP, maybe_alone
from fshard.runtime.ranks.world import UNFINISHED
from fshard.runtime.tensors.flat_shard import FlatShard
from fshard.trees import Structure, flatten
from fshard.trees.packed import PackedTensor

T = TypeVar("T")

_PATIENCE = timedelta(seconds=5)  # for ranks that may not have had the signal that this one had


@dataclass(frozen=True)
class RankGroup:
    """The ranks of one save or load."""

    control: ControlPlane
    what: str
    """The call, for comparing and for errors: "save('run/latest')"."""

    @staticmethod
    def path(path: str | os.PathLike[str]) -> Path:
        """Returns the absolute path. If this rank's is no path, the others raise too."""
        try:
            return as_path(path)
        except CheckpointError as error:
            report_instead_of_agreeing(world_control(None), f"a call with a bad path ({error})", error)
            raise

    @staticmethod
    def of(tree: object, what: str) -> "RankGroup":
        """Waits for every rank of the process group, and returns them with the tree's mesh's timeout."""
        leaves = flatten(tree)[0]
        tensors = (
            x for leaf in leaves for x in (leaf.parts.values() if type(leaf) is PackedTensor else [leaf])
        )
        sharded = next((x for x in tensors if isinstance(x, FlatShard | DTensor)), None)
        mesh = (
            sharded.spec.comm.mesh
            if isinstance(sharded, FlatShard)
            else getattr(sharded, "device_mesh", None)
        )
        control = world_control(mesh)
        if not maybe_alone():
            control.agree(what, ())
            return RankGroup(control, what)
        try:
            control.within(_PATIENCE).agree(what, ())
        except MeshError as error:
            raise CheckpointError(
                f"{what} follows a signal or an error that not every rank may have had, and they didn't all "
                f"join it within {_PATIENCE.seconds} s. Any earlier checkpoint is intact. {HOW_TO_STOP}"
            ) from error
        return RankGroup(control, what)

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

    def differing(self, values: Sequence[object]) -> list[int]:
        """Returns the positions at which the ranks' values, which have equal reprs if equal, differ."""
        if not self.control.agree(self.what, (), detail=digest(repr(values)))[0]:
            return []
        mine: list[tuple[object, ...]] = [(value,) for value in values]  # emptied where two ranks differ
        merged = self.control.reduce(mine, _in_common, self.what)
        return [position for position, value in enumerate(merged) if not value]

    def check_one_step(self, leaves: Sequence[NamedLeaf]) -> None:
        """Raises if some ranks hold a leaf from before the last step, and others from after it."""
        latest = latest_call(dist.group.WORLD)
        fresh = {id(x) for ref in latest.results if (x := ref()) is not None}
        sharded = [leaf for leaf in leaves if leaf.spec is not None]
        if found := self.differing([(latest.unchecked, id(leaf.value) in fresh) for leaf in sharded]):
            raise CheckpointError(
                f"The ranks hold {sharded[found[0]].name or 'the tensor'} from different steps, as when a "
                f"signal stops them at different lines, so nothing was written. {HOW_TO_STOP}"
            )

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


def _in_common(mine: list[tuple[object, ...]], theirs: list[tuple[object, ...]]) -> list[tuple[object, ...]]:
    return [one if one == other else () for one, other in zip(mine, theirs, strict=True)]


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
