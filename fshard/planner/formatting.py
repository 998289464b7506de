"""Sizes, times and repeated names, as a plan spells them."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")

_INDEX = re.compile(r"(?<![^._ ])\d+(?=$|\.|[ ][a-z])")


def size(nbytes: float) -> str:
    """A number of bytes.

    >>> size(12), size(3 << 19)
    ('12 B', '1.5 MiB')
    """
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.1f} TiB"


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"


def short_source(source: str) -> str:
    """The file's own name, and the line."""
    return re.split(r"[/\\]", source)[-1]


def pattern(text: str) -> str:
    """`text` with `*` for each index in its paths, so that repeated blocks have the same one.

    >>> pattern("blocks.12.fc1.weight"), pattern("f32[8, 4]")
    ('blocks.*.fc1.weight', 'f32[8, 4]')
    """
    return _INDEX.sub("*", text)


def span(texts: Sequence[str]) -> str:
    """One name for several that have the same pattern.

    >>> span(["blocks.2 again", "blocks.1 again", "blocks.0 again", "blocks.5 again"])
    'blocks.0-2,5 again'
    """
    columns = iter(zip(*(_INDEX.findall(text) for text in texts), strict=True))
    return _INDEX.sub(lambda _: _ranges(map(int, next(columns))), texts[0])


def _ranges(numbers: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    parts = [str(first) if first == last else f"{first}-{last}" for first, last in runs]
    return ",".join(parts if len(parts) <= 4 else [*parts[:2], "...", parts[-1]])


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """The items that have one key, in the order in which the keys first appear."""
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())
