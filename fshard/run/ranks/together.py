"""Work that each rank does alone, but that must fail on all of them or on none."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from fshard.errors import FshardError, RankMismatchError
from fshard.run.ranks.host import Host


@dataclass(frozen=True)
class Fault:
    """One rank's error, as the others hear of it."""

    rank: int
    kind: type[FshardError] | None  # None for an error that is not one of fshard's own
    text: str

    @staticmethod
    def of(host: Host, error: Exception) -> "Fault":
        text = "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
        if isinstance(error, FshardError) and type(error).__module__ == FshardError.__module__:
            return Fault(host.index, type(error), text)
        return Fault(host.index, None, text)


def earlier(one: Fault | None, other: Fault | None) -> Fault | None:
    return min(one, other, key=lambda fault: fault.rank) if one and other else one or other


def first_fault(host: Host, what: str, error: Exception | None) -> Fault | None:
    """Every rank says whether it failed, and hears of the first that did. Success is one small exchange."""
    if not host.agree(what, (), flag=error is not None)[0]:
        return None
    return host.reduce(None if error is None else Fault.of(host, error), earlier, what)


@contextmanager
def before_agreeing(host: Host, what: str) -> Iterator[None]:
    """For work that leads up to an `agree`. If it raises, the other ranks' `agree` raises and quotes it."""
    try:
        yield
    except Exception as error:
        report_instead_of_agreeing(host, what, error)
        raise


def report_instead_of_agreeing(host: Host, what: str, error: Exception) -> None:
    with suppress(RankMismatchError):
        host.agree(what, [f"the error {error!r}"])


@contextmanager
def all_or_none(host: Host, what: str) -> Iterator[Callable[[], None]]:
    """If the block raises on one rank, it raises on every rank.

    It gives a function that raises if another rank has failed: call that before each collective.
    """
    known_to_all = False

    def check() -> None:
        nonlocal known_to_all
        known_to_all = True
        if fault := first_fault(host, what, None):
            raise (fault.kind or FshardError)(f"Rank {fault.rank} failed in {what}. {fault.text}")
        known_to_all = False

    try:
        yield check
    except Exception as error:
        if not known_to_all:
            first_fault(host, what, error)
        raise
    check()
