"""Sharding propagation: chooses, for each op, the layouts that it reads and writes.

In: a graph and its `Assignment`. Out: `Placed`, a new graph with a `Choice` for each op. It holds no
collectives yet: scheduling inserts them where a value is read in another layout than it is made in.
Start at `sweeps.propagate`. May import: `policy`, `rules` and the folders before them.
"""

from fshard.passes.propagate.choices import Choice, Execution, Fallback, Placed
from fshard.passes.propagate.sweeps import propagate

__all__ = ["Choice", "Execution", "Fallback", "Placed", "propagate"]
