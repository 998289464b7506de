"""Dotted paths, the patterns that match them, and the warning for a pattern that matches nothing."""

import difflib
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache

from fshard.errors import warn

Parts = tuple[str, ...]
"""A path, split at its dots."""

Sought = frozenset[str | type]
"""The patterns and classes that a ready-made policy looks for."""

_ANNOUNCED: ContextVar[set[Sought] | None] = ContextVar("fshard_sought", default=None)
_MOST_REPORTED = 5


def split(*paths: str) -> Parts:
    """Returns the parts of these paths, one after another. The root has none."""
    joined = ".".join(filter(None, paths))
    return tuple(joined.split(".")) if joined else ()


def prefixes(parts: Parts) -> list[Parts]:
    """Returns the paths from the root down to `parts` itself."""
    return [parts[:length] for length in range(len(parts) + 1)]


def suffixes(parts: Parts) -> list[Parts]:
    """Returns the non-empty endings, longest first."""
    return [parts[start:] for start in range(len(parts))]


def common_prefix(paths: Iterable[Parts]) -> Parts:
    listed = list(paths)
    first, last = min(listed, default=()), max(listed, default=())
    return next((first[:i] for i, part in enumerate(first) if part != last[i]), first)


def enclosing(path: str, among: Collection[str]) -> str | None:
    """Returns the longest of these paths that is, or holds, `path`.

    >>> enclosing("blocks.1.up", {"", "blocks.1"}), enclosing("head", {"blocks.1"})
    ('blocks.1', None)
    """
    while path and path not in among:
        path = path.rpartition(".")[0]
    return path if path in among else None


def matches(pattern: str, path: str) -> bool:
    """Returns whether `path` fits `pattern`, where `*` is one part or some of one, and `**` any number.

    >>> matches("**.up.weight", "blocks.0.up.weight"), matches("blocks.*", "blocks.0.up")
    (True, False)
    """
    return first_match((pattern,), path) is not None


def first_match(patterns: tuple[str, ...], path: str) -> str | None:
    """Returns the first of the patterns that `path` fits."""
    match = _compile(patterns).fullmatch(path and path + ".")
    return patterns[match.lastindex - 1] if match and match.lastindex else None


@lru_cache(maxsize=4096)
def _compile(patterns: tuple[str, ...]) -> re.Pattern[str]:
    def translate(part: str) -> str:
        return r"(?:[^.]*\.)*" if part == "**" else "[^.]*".join(map(re.escape, part.split("*"))) + r"\."

    return re.compile("|".join(f"({''.join(map(translate, split(pattern)))})" for pattern in patterns))


def announce(sought: Sought) -> None:
    """Tells the enclosing `warn_unmatched` what a ready-made policy looks for.

    Policies call it when they are asked, so the warning also reaches those that a user's own function calls.
    """
    announced = _ANNOUNCED.get()
    if announced is not None:
        announced.add(sought)


@contextmanager
def warn_unmatched(paths: Collection[str], types: Collection[type]) -> Iterator[None]:
    """Warns about whatever is announced in this block and is not among these paths and types."""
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
