"""Replaces patterns in a traced graph with ops that have better kernels. It knows no mesh.

A trace goes in, and one that computes the same comes out. Each rewrite matches a pattern (ir/patterns.py) at
one op, and tells an `Editor` what replaces what. It may import the folders up to kernels/.
"""

from dataclasses import replace

import torch

from fshard.ir.editor import Editor
from fshard.ir.trace import Trace
from fshard.passes.rewrite.attention import AttentionRewriter
from fshard.passes.rewrite.cross_entropy import rewrite_cross_entropy
from fshard.passes.rewrite.gradients import simplify_gradients
from fshard.passes.rewrite.shifts import rewrite_shift

__all__ = ["rewritten"]


def rewritten(trace: Trace, device: torch.device) -> Trace:
    """Returns the trace after all rewrites. `device` is the mesh's, which this machine may lack."""
    trace = replace(trace, graph=simplify_gradients(trace.graph))
    editor = Editor(trace.graph)
    attention = AttentionRewriter(editor, trace, device)
    for op in trace.graph.ops:
        attention.rewrite(op)
        rewrite_shift(editor, op)
        rewrite_cross_entropy(editor, op, device)
    return replace(trace, graph=editor.result())
