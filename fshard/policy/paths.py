"""Dotted paths, and the patterns that match them."""

import re
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache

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
