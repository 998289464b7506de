"""Locks a checkpoint's folder, publishes a new index at one stroke, and deletes what is left over."""

import errno
import os
import re
import secrets
import sys
from contextlib import suppress
from pathlib import Path

from fshard.errors import CheckpointError
from fshard.errors.arguments import checks_arguments
from fshard.io.checkpoint.index import Index, files_of
from fshard.io.checkpoint.metadata import METADATA, OUR_FILE, NewerFormatError, encode, read_index

if sys.platform != "win32":
    import fcntl

_DCP_FILE = re.compile(r"__\d+_\d+\.distcp")


def as_path(path: str | os.PathLike[str]) -> Path:
    """Returns an absolute path, so that a save in the background doesn't follow the working directory."""
    if not isinstance(path, str | os.PathLike):
        raise CheckpointError(f"The first argument must be a path, but it is a {type(path).__name__}.")
    if "://" in os.fspath(path):
        raise CheckpointError(f"{path} is a URL. Use a folder that every rank has mounted.")
    return Path(path).expanduser().absolute()


@checks_arguments()
def has_checkpoint(path: str | os.PathLike[str]) -> bool:
    """Returns whether a save to `path` has ever finished. A killed one may leave just the folder.

    >>> has_checkpoint("nothing-was-saved-here")
    False
    """
    return (as_path(path) / METADATA).is_file()


def data_file(folder: Path, token: str, rank: int) -> Path:
    """Returns the file that a rank writes in the save that has this token."""
    return folder / f"fshard-{token}-{rank}.distcp"


def sync_folder(folder: Path) -> None:
    """Makes the folder's entries durable, on file systems that need and allow it."""
    if sys.platform == "win32":
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    """Makes a folder and its parents, durably."""
    if not folder.exists():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)
    elif not folder.is_dir():
        raise CheckpointError(f"{folder} is a file, but a checkpoint needs a folder. Choose another path.")


class Transaction:
    """Holds a folder during one save, on the first rank. Only it publishes or deletes.

    A folder's first save makes its draft of the index before any data file. So where there is no index, data
    files with a draft are an unfinished save's, and those without are a checkpoint that has lost its index.
    """

    def __init__(self, folder: Path) -> None:
        make_folder(folder)
        self.token = secrets.token_hex(8)
        self._folder, self._lock, self._published = folder, _lock(folder), False
        self._draft = folder / f"fshard-{self.token}.tmp"
        try:
            self._keep = self._survey()
            self._sweep()
            if not has_checkpoint(folder):
                self._draft.touch()
                sync_folder(folder)
        except BaseException:
            _unlock(self._lock)
            raise

    def publish(self, index: Index) -> None:
        """Switches from the old checkpoint to the new, whose data files have been synced."""
        files = files_of(index)
        for name, size in files.items():
            file = self._folder / name
            if not file.exists() or file.stat().st_size != size:
                raise CheckpointError(
                    f"{file} is not all visible to rank 0. Use a folder that every rank shares."
                )
        with self._draft.open("wb") as stream:
            stream.write(encode(index))
            stream.flush()
            os.fsync(stream.fileno())
        sync_folder(self._folder)
        self._keep |= files.keys()  # until the rename is durable, either checkpoint may be the one
        self._draft.replace(self._folder / METADATA)
        sync_folder(self._folder)
        self._keep, self._published = set(files), True

    def expect_stragglers(self) -> None:
        """Keeps the draft, since a rank that was lost may yet write its file."""
        self._keep.add(self._draft.name)

    def release(self) -> None:
        """Deletes the old data if the new was published, and otherwise the new."""
        try:
            self._sweep()
        finally:
            _unlock(self._lock)

    def _survey(self) -> set[str]:
        """Returns the data files to keep until the new checkpoint is published."""
        names = sorted(os.listdir(self._folder))
        if METADATA in names:
            try:
                return set(files_of(read_index(self._folder)[0]))
            except NewerFormatError:
                raise
            except CheckpointError:
                if any(OUR_FILE.fullmatch(name) or _DCP_FILE.fullmatch(name) for name in names):
                    return set(names)
                others = [METADATA]
        else:
            hidden = (".", "lost+found")
            others = [name for name in names if not (OUR_FILE.fullmatch(name) or name.startswith(hidden))]
            ours = [name for name in names if OUR_FILE.fullmatch(name)]
            unfinished = tuple(name.removesuffix(".tmp") for name in ours if name.endswith(".tmp"))
            if orphans := [name for name in ours if not name.startswith(unfinished)]:
                raise CheckpointError(
                    f"{self._folder} holds a checkpoint's data, such as {orphans[0]}, but not its "
                    f"{METADATA}, which a copy of `folder/*` leaves behind. Restore that file, save to "
                    "another folder, or delete the data yourself."
                )
        if others:
            raise CheckpointError(
                f"{self._folder} is not a checkpoint, and holds {others[0]}. Save to a new or empty folder."
            )
        return set()

    def _sweep(self) -> None:
        """Deletes the data files that are not to be kept. Any that resist are left for the next save."""
        with suppress(OSError):
            names = set(os.listdir(self._folder)) - self._keep
            for name in sorted(names, key=lambda name: name.endswith(".tmp")):  # a draft outlives its data
                if OUR_FILE.fullmatch(name) or (self._published and _DCP_FILE.fullmatch(name)):
                    (self._folder / name).unlink(missing_ok=True)


def _lock(folder: Path) -> int | None:
    """Keeps out another job's save, where the file system has locks. It ends with this process."""
    if sys.platform == "win32":
        return None
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        os.close(descriptor)
        if isinstance(error, BlockingIOError):
            raise CheckpointError(f"Another job is saving to {folder}. Give each its own folder.") from None
        return None
    return descriptor


def _unlock(descriptor: int | None) -> None:
    if sys.platform != "win32" and descriptor is not None:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing isn't enough if a data loader has forked since
        os.close(descriptor)
