"""The warning for a ready-made class or pattern that matches nothing.

Ready-made policies announce what they look for when they are asked, so the warning also reaches
those that a user's own function calls.
"""

import difflib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from fshard.errors import warn
from fshard.policy.paths import matches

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
