"""A part of a cross product of slow cases. FSHARD_ALL_CASES=1 runs all of it."""

import itertools
import os


def covering(*axes, one_in=2):
    """One in so many of the combinations, along diagonals: every item is used, with partners that vary."""
    everything = os.environ.get("FSHARD_ALL_CASES") == "1"
    return [
        tuple(item for _, item in chosen)
        for chosen in itertools.product(*map(enumerate, axes))
        if everything or sum(index for index, _ in chosen) % one_in == 0
    ]
