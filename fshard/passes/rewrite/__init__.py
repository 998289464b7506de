"""Replaces patterns in a traced graph with ops that have better kernels. It knows no mesh.

Each rewrite looks at one op, and either leaves the graph alone or tells an `Editor` what replaces what.
"""

from dataclasses import replace

import torch

from fshard.ir.editor import Editor
from fshard.ir.trace import Trace
from fshard.passes.rewrite.attention import AttentionRewriter
from fshard.passes.rewrite.cross_entropy import rewrite_cross_entropy
from fshard.passes.rewrite.gradients import simplify_gradients

__all__ = ["rewritten"]


def rewritten(trace: Trace, device: torch.device) -> Trace:
    """`device` is the mesh's, which the graph's own is not if this machine lacks it."""
    trace = replace(trace, graph=simplify_gradients(trace.graph))
    editor = Editor(trace.graph)
    attention = AttentionRewriter(editor, trace)
    for op in trace.graph.ops:
        attention.rewrite(op)
        rewrite_cross_entropy(editor, op, device)
    return replace(trace, graph=editor.result())
