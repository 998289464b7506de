"""What a user asks of the search."""

import importlib.util
import math
from dataclasses import dataclass
from typing import NoReturn

from fshard.errors import PolicyError
from fshard.plan import Hardware
from fshard.policy import Node

_USABLE = 0.9  # of a device's memory: the rest is for its libraries and the allocator's slack


@dataclass(frozen=True, repr=False)
class Auto:
    """Stands in for a policy in `shard`. Make one with `auto`."""

    memory: int | None
    hardware: Hardware | None
    time_limit: float

    def budget(self, hardware: Hardware) -> int | None:
        if self.memory is None and hardware.capacity is not None:
            return int(_USABLE * hardware.capacity)
        return self.memory

    def __call__(self, node: Node) -> NoReturn:
        raise PolicyError(
            "auto() needs the step in order to choose, so only shard takes it, and only on its own. "
            "Use shard(fn, mesh, auto()).plan(*args).policy here: the arguments may be meta tensors."
        )

    def __repr__(self) -> str:
        given = [f"memory={self.memory}"] if self.memory else []
        given += [f"hardware=<{self.hardware.name}>"] if self.hardware else []
        return f"auto({', '.join(given)})"


def auto(memory: float | None = None, hardware: Hardware | None = None, *, time_limit: float = 60) -> Auto:
    """Search for the fastest policy whose peak fits in `memory` bytes a rank. `plan.policy` is its choice.

    Args:
        memory: By default nine tenths of the hardware's capacity, or no limit if that is unknown.
        hardware: By default a real mesh is calibrated, and an abstract one has H100s or nominal CPUs.
        time_limit: Seconds after which the search settles for the best plan so far that fits.

    >>> import fshard, torch
    >>> step = fshard.shard(lambda p, x: x @ p["w"], fshard.abstract_mesh(dp=2), auto(memory=1e6))
    >>> step.plan({"w": torch.empty(8, 8)}, torch.empty(4, 8)).policy
    path_policy({'': Wrap(strategy='no_shard')})
    """
    if memory is not None and not (_is_number(memory) and 1 <= memory < math.inf):
        raise PolicyError(
            f"auto's memory is the bytes that a rank may use, such as 40e9, but got {memory!r}."
        )
    if hardware is not None and not isinstance(hardware, Hardware):
        raise PolicyError(f"auto's hardware is a Hardware, such as Hardware.h100(), but got {hardware!r}.")
    if not (_is_number(time_limit) and time_limit >= 0):
        raise PolicyError(f"auto's time_limit is a number of seconds, but got {time_limit!r}.")
    if importlib.util.find_spec("scipy") is None:
        raise PolicyError(
            "auto() solves with SciPy, which the extra fshard[auto] installs. Run: pip install scipy"
        )
    return Auto(None if memory is None else int(memory), hardware, time_limit)


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool)
