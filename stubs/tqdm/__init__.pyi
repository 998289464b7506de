"""The part of tqdm that the examples use."""

from collections.abc import Iterable, Iterator
from typing import Generic, Self, TypeVar

_T = TypeVar("_T")

class tqdm(Generic[_T]):
    def __init__(
        self,
        iterable: Iterable[_T],
        desc: str | None = None,
        *,
        disable: bool | None = False,
        mininterval: float = 0.1,
    ) -> None: ...
    def __iter__(self) -> Iterator[_T]: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *details: object) -> None: ...
    def set_postfix_str(self, s: str = "", refresh: bool = True) -> None: ...
