"""The first stage: a step as a functional graph, with the lines and modules that each op comes from."""

from fshard.trace.builder import draws
from fshard.trace.expansion import expand, graph_of
from fshard.trace.forms.random_ops import POSITIONS, UNIFORM
from fshard.trace.forms.rewrites import is_replaced
from fshard.trace.result import Captured, Leaf, Modules, Trace
from fshard.trace.step import is_tracing, trace

__all__ = [
    "POSITIONS",
    "UNIFORM",
    "Captured",
    "Leaf",
    "Modules",
    "Trace",
    "draws",
    "expand",
    "graph_of",
    "is_replaced",
    "is_tracing",
    "trace",
]
