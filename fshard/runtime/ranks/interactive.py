"""What `launch` needs for code that new ranks can't import, as in a notebook: pickling, and printing."""

import codecs
import io
import linecache
import os
import pickle
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing.connection import wait
from typing import Any
from weakref import WeakValueDictionary

import cloudpickle

from fshard.errors import MeshError

_STREAMS = ("stdout", "stderr")
_POLL_SECONDS = 0.1
_DEEPEST_BLAME = 8  # functions that call each other

# A class that came back with its code would overwrite the parent's own, whose methods would then read stale
# copies of their globals. So it comes back as the id that it has in the parent.
_SENT: "WeakValueDictionary[int, type]" = WeakValueDictionary()  # in the parent
_RECEIVED: dict[type, int] = {}  # in a rank


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Notes the classes that it pickles with their code, and refers to those that the parent has sent."""

    def __init__(self) -> None:
        self._file, self._returning = io.BytesIO(), False
        self.classes: dict[type, int] = {}
        super().__init__(self._file)

    def reducer_override(self, item: object) -> object:
        if isinstance(item, type) and item in _RECEIVED and self._returning:
            return _sent_class, (_RECEIVED[item],)
        reduced = super().reducer_override(item)
        if isinstance(item, type) and reduced is not NotImplemented:
            self.classes[item], _SENT[id(item)] = id(item), item
        return reduced

    def dumps(self, value: object, *, returning: bool) -> bytes:
        self._returning = returning
        self.dump(value)
        return self._file.getvalue()


def _sent_class(key: int) -> type:
    return _SENT[key]


def dumps(value: object) -> bytes:
    """Pickles classes and functions for the parent: by name where that works, or else with their code."""
    with suppress(Exception):
        return pickle.dumps(value)
    return _Pickler().dumps(value, returning=True)


def call_by_name(fn: Callable[..., object], args: tuple[object, ...]) -> bytes | None:
    """Pickles a call for ranks that import what it names, or returns None if they can't."""
    with suppress(Exception):
        return pickle.dumps((fn, args, {}, {})) if _main_is_importable() else None
    return None


def call_by_value(fn: Callable[..., object], args: tuple[object, ...]) -> bytes:
    """Pickles a call with its code, and with the lines of a notebook's cells, which errors show."""
    cells = {name: entry for name, entry in list(linecache.cache.items()) if entry[1:2] == (None,)}
    pickler = _Pickler()
    try:
        return pickler.dumps((fn, args, cells, pickler.classes), returning=False)
    except Exception as error:  # an object may refuse with any error
        parts = {f"args[{index}]": arg for index, arg in enumerate(args)} | {"fn": fn}
        raise MeshError(
            f"launch can't send {_blame(parts)} to the ranks, since it can't be pickled: {error}. "
            "Make it inside the function, so that each rank has its own."
        ) from error


def load_call(data: bytes) -> Callable[[], object]:
    """Returns a call that has been pickled in either way."""
    fn, args, cells, classes = pickle.loads(data)
    _RECEIVED.update(classes)
    linecache.cache.update(cells)
    return partial(fn, *args)


def _blame(parts: dict[str, object], depth: int = 0) -> str:
    """Names the part that can't be pickled, or the variable of a function that is the reason."""
    for name, part in parts.items():
        try:
            cloudpickle.dumps(part)
        except Exception:
            inner = _blame(_variables(part), depth + 1) if depth < _DEEPEST_BLAME else ""
            return inner or f"{name} (of type {type(part).__name__})"
    return "" if depth else "its arguments"


def _variables(fn: Any) -> dict[str, object]:
    """Returns the globals and cells that a function mentions, by a description of each."""
    if not hasattr(fn, "__code__"):
        return {}
    found: dict[str, object] = {}
    codes = [fn.__code__]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, type(code))]
        found |= {name: fn.__globals__[name] for name in code.co_names if name in fn.__globals__}
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        with suppress(ValueError):  # an empty cell
            found[name] = cell.cell_contents
    return {f"{fn.__name__}'s variable {name!r}": item for name, item in found.items() if item is not fn}


def _main_is_importable() -> bool:
    """Returns whether a new rank runs the main module again. A package's `__main__.py` counts as run."""
    main = sys.modules["__main__"]
    return getattr(main, "__spec__", None) is not None or os.path.isfile(
        getattr(main, "__file__", None) or ""
    )


@contextmanager
def without_missing_script() -> Iterator[None]:
    """Hides a script's name, such as "<stdin>", if the processes that start would fail to open it."""
    names = vars(sys.modules["__main__"])
    hidden = {} if _main_is_importable() or "__file__" not in names else {"__file__": names.pop("__file__")}
    try:
        yield
    finally:
        names.update(hidden)


@contextmanager
def relayed_output() -> Iterator[dict[str, socket.socket]]:
    """Yields a socket for each standard stream that Python has replaced, and copies what arrives to that.

    A notebook shows what is written to `sys.stdout`, but new ranks inherit only the kernel's own descriptors.
    """
    names = [name for name in _STREAMS if getattr(sys, name) not in (None, getattr(sys, f"__{name}__"))]
    with ExitStack() as stack:
        pairs = {name: [stack.enter_context(end) for end in socket.socketpair()] for name in names}
        done = threading.Event()
        for name, (ours, _) in pairs.items():
            thread = threading.Thread(target=_relay, args=(ours, getattr(sys, name), done), daemon=True)
            thread.start()
            stack.callback(thread.join)
        stack.callback(done.set)
        yield {name: theirs for name, (_, theirs) in pairs.items()}


def _relay(source: socket.socket, stream: Any, done: threading.Event) -> None:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    while True:
        finished = done.is_set()
        if wait([source], 0 if finished else _POLL_SECONDS):
            text = decoder.decode(source.recv(1 << 16))
            with suppress(Exception):  # if nothing read on, the ranks would block
                stream.write(text)
                stream.flush()
        elif finished:
            return


def print_into(sockets: dict[str, socket.socket]) -> None:
    """Sends this rank's output, that of compiled code included, to the sockets of `relayed_output`."""
    for name, target in sockets.items():
        descriptor = _STREAMS.index(name) + 1
        with target:
            os.dup2(target.fileno(), descriptor)
        lines = open(descriptor, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
        setattr(sys, name, lines)
