"""The errors and the warning that fshard raises. `arguments` blames an argument of the wrong kind."""

import inspect
import warnings
from collections.abc import Sequence


class FshardError(Exception):
    """The base of every fshard error. Each says what was wrong, where, and what to do."""


class MeshError(FshardError):
    """A mesh doesn't fit the processes, or a rank stopped answering."""


class PolicyError(FshardError):
    """A policy or a placement can't be applied."""


class TraceError(FshardError):
    """The step can't be captured as one graph of static shapes."""


class RuleError(FshardError):
    """An op rule is malformed or unsound."""


class RankMismatchError(FshardError):
    """The ranks disagree about something that must be the same on all of them."""


class CheckpointError(FshardError):
    """A checkpoint can't be written or read."""


class ArgumentError(FshardError, ValueError, TypeError):
    """An argument is of the wrong kind, or doesn't suit the function that it was given to."""


class FshardWarning(UserWarning):
    """The step runs, but costs more than it needs to, or is unlikely to do what was meant."""


def warn(message: str) -> None:
    """Issue a `FshardWarning` at the user's line, however deep in fshard the caller is."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("fshard", "contextlib"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FshardWarning, stacklevel=level)


def listed(names: Sequence[str], most: int = 20) -> str:
    """Join the first few names for a message, and count the rest."""
    rest = len(names) - most
    return ", ".join(names[:most]) + f", and {rest} more" * (rest > 0)
