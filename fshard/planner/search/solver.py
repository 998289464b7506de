"""A mixed-integer linear program, solved by SciPy's HiGHS."""

import importlib
import math
import time
from collections.abc import Iterable

_LEAST_SECONDS = 0.05


class Clock:
    """A time limit, which remembers whether it has cut anything short."""

    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds
        self.ran_out = False

    def left(self) -> float:
        return self._end - time.monotonic()

    def stops(self) -> bool:
        """Whether the caller must give up what it was about to do."""
        self.ran_out |= self.left() <= 0
        return self.ran_out


class Model:
    """Minimises a linear cost of variables that are at least zero."""

    def __init__(self) -> None:
        self.costs: list[float] = []
        self._uppers: list[float] = []
        self._integral: list[bool] = []
        self._entries: list[tuple[int, int, float]] = []
        self._ranges: list[tuple[float, float]] = []

    def variable(self, cost: float = 0.0, upper: float = 1, integral: bool = False) -> int:
        self.costs.append(cost)
        self._uppers.append(upper)
        self._integral.append(integral)
        return len(self.costs) - 1

    def require(
        self, terms: Iterable[tuple[int, float]], low: float = -math.inf, high: float = math.inf
    ) -> None:
        """`low <= sum(weight * variable) <= high`."""
        self._entries += [(len(self._ranges), variable, weight) for variable, weight in terms]
        self._ranges.append((low, high))

    def solve(self, clock: Clock) -> list[float] | None:
        """The best values found in time, or None if there are none."""
        if not self._entries:
            return [0.0] * len(self.costs)
        optimize, sparse = map(importlib.import_module, ("scipy.optimize", "scipy.sparse"))
        rows, columns, weights = zip(*self._entries, strict=True)
        matrix = sparse.csc_matrix((weights, (rows, columns)), shape=(len(self._ranges), len(self.costs)))
        scale = 1e6 / (max(map(abs, self.costs)) or 1)  # the solver's tolerances are absolute
        result = optimize.milp(
            [cost * scale for cost in self.costs],
            integrality=self._integral,
            bounds=optimize.Bounds(0, self._uppers),
            constraints=optimize.LinearConstraint(matrix, *zip(*self._ranges, strict=True)),
            options={"time_limit": max(clock.left(), _LEAST_SECONDS), "mip_rel_gap": 1e-4},
        )
        clock.ran_out |= result.status == 1
        return None if result.x is None else [float(value) for value in result.x]
