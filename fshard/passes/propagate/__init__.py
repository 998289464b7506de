"""Choose, for each op, the layouts that it reads and writes."""

from fshard.passes.propagate.choices import Choice, Execution, Fallback, Placed
from fshard.passes.propagate.sweeps import propagate

__all__ = ["Choice", "Execution", "Fallback", "Placed", "propagate"]
