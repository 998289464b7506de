"""The first stage: traces a step into a functional graph.

In: a function, and the shapes and dtypes of its tensors. Out: a `Trace`, which has the graph, the line and
module behind each op, and the tensors that the step closes over. It knows no mesh and no policy.

Start at `tracer.trace`. A `Recording` runs the step on fake tensors. Python-level calls pass through
`functions`, and the ATen calls that they make reach `recorder`, which infers their results (`shapes`), turns
writes into new values (`aliasing`, `views`) and replaces a few ops (`decompositions`). `closure` and
`leftovers` deal with all that is not an argument. `signature` and `call` wrap this for trees of arguments.

It may import `errors`, `compat`, `trees` and `ir`.
"""

from fshard.capture.decompositions.table import is_replaced
from fshard.capture.expansion import expand, graph_of
from fshard.capture.recording import is_tracing
from fshard.capture.tracer import trace

__all__ = ["expand", "graph_of", "is_replaced", "is_tracing", "trace"]
