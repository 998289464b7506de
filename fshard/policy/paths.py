"""Dotted paths, the patterns that match them, and the warning for a pattern that matches nothing."""

import difflib
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache

from fshard.errors import warn

Parts = tuple[str, ...]


def split(*paths: str) -> Parts:
    """The segments of these paths, one after another. The root has none."""
    return tuple(part for path in paths if path for part in path.split("."))


def prefixes(parts: Parts) -> Iterator[Parts]:
    """From the root down to `parts` itself."""
    return (parts[:length] for length in range(len(parts) + 1))


def suffixes(parts: Parts) -> Iterator[Parts]:
    """The non-empty endings, longest first."""
    return (parts[start:] for start in range(len(parts)))


def common_prefix(paths: Iterable[Parts]) -> Parts:
    listed = list(paths)
    first, last = min(listed, default=()), max(listed, default=())
    return next((first[:i] for i, part in enumerate(first) if part != last[i]), first)


def enclosing(path: str, among: Collection[str]) -> str | None:
    """The longest of these paths that is, or holds, `path`.

    >>> enclosing("blocks.1.up", {"", "blocks.1"}), enclosing("head", {"blocks.1"})
    ('blocks.1', None)
    """
    while path and path not in among:
        path = path.rpartition(".")[0]
    return path if path in among else None


def matches(pattern: str, path: str) -> bool:
    """Whether `path` fits `pattern`, where `*` is one segment or part of one, and `**` any number.

    >>> matches("**.up.weight", "blocks.0.up.weight"), matches("blocks.*", "blocks.0.up")
    (True, False)
    """
    return _compile(pattern).fullmatch(path and path + ".") is not None


@lru_cache(maxsize=4096)
def _compile(pattern: str) -> re.Pattern[str]:
    def translate(part: str) -> str:
        return r"(?:[^.]*\.)*" if part == "**" else "[^.]*".join(map(re.escape, part.split("*"))) + r"\."

    return re.compile("".join(map(translate, split(pattern))))


Sought = frozenset[str | type]
"""Patterns and classes."""

_ANNOUNCED: ContextVar[set[Sought] | None] = ContextVar("fshard_sought", default=None)
_MOST_REPORTED = 5


def announce(sought: Sought) -> None:
    announced = _ANNOUNCED.get()
    if announced is not None:
        announced.add(sought)


@contextmanager
def warn_unmatched(paths: Collection[str], types: Collection[type]) -> Iterator[None]:
    """Warn about whatever is announced in this block and is not among these paths and types."""
    announced: set[Sought] = set()
    token = _ANNOUNCED.set(announced)
    try:
        yield
    finally:
        _ANNOUNCED.reset(token)
    missing = sorted(
        {item for items in announced for item in items if not _exists(item, paths, types)}, key=str
    )
    if missing:
        lines = [
            _about_pattern(item, paths) if isinstance(item, str) else _about_class(item, types)
            for item in missing[:_MOST_REPORTED]
        ]
        if len(missing) > _MOST_REPORTED:
            lines.append(f"{len(missing) - _MOST_REPORTED} more match nothing either.")
        warn("\n".join(lines))


def _exists(item: str | type, paths: Collection[str], types: Collection[type]) -> bool:
    if isinstance(item, str):
        return item in paths or ("*" in item and any(matches(item, path) for path in paths))
    return any(issubclass(found, item) for found in types)


def _about_pattern(pattern: str, paths: Collection[str]) -> str:
    nearest = _nearest(pattern, (path for path in paths if path))
    return f"The policy's pattern {pattern!r} matches nothing. The nearest paths are: {nearest}."


def _about_class(sought: type, types: Collection[type]) -> str:
    problem = f"The policy's class {sought.__name__} matches nothing"
    if not types:
        return (
            f"{problem}, because no module is known to own these parameters. "
            "Give distribute the module itself, call the module in the step, or use path_policy."
        )
    nearest = _nearest(sought.__name__, (found.__name__ for found in types))
    return f"{problem}. The nearest classes with parameters are: {nearest}."


def _nearest(name: str, names: Iterable[str]) -> str:
    return ", ".join(difflib.get_close_matches(name, set(names), n=4, cutoff=0)) or "none"
