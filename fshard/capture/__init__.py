"""The first stage: a step as a functional graph, with the lines and modules that each op comes from."""

from fshard.capture.decompositions.table import is_replaced
from fshard.capture.expansion import expand, graph_of
from fshard.capture.recording import is_tracing
from fshard.capture.tracer import trace

__all__ = ["expand", "graph_of", "is_replaced", "is_tracing", "trace"]
