"""The check of torch's version, which comes before anything else of torch is used."""

import re
import warnings

OLDEST, NEWEST = (2, 11), (2, 14)


def check_version(version: str) -> None:
    """Refuses a torch that is too old, and warns of one that is newer than any that fshard knows."""
    release = tuple(int(number) for number in re.findall(r"\d+", version)[:2])
    oldest, newest = (f"{major}.{minor}" for major, minor in (OLDEST, NEWEST))
    supported = f"fshard supports torch {oldest} to {newest}, but this is torch {version}."
    remedy = f"pip install 'torch>={oldest},<{NEWEST[0]}.{NEWEST[1] + 1}'"
    if release < OLDEST:
        raise ImportError(f"{supported} Upgrade it: {remedy}")
    if release > NEWEST:
        warnings.warn(
            f"{supported} It relies on private parts of torch, which may have changed. "
            f"If anything fails, upgrade fshard, or go back: {remedy}",
            RuntimeWarning,
            stacklevel=2,
        )
