"""Replaces patterns in a traced graph with ops that have better kernels. It knows no mesh.

Each rewrite looks at one op, and either leaves the graph alone or tells an `Editor` what replaces what.
"""

from dataclasses import replace

import torch

from fshard.rewrite.attention import AttentionRewriter
from fshard.rewrite.cross_entropy import rewrite_cross_entropy
from fshard.rewrite.editor import Editor
from fshard.trace import Trace

__all__ = ["rewritten"]


def rewritten(trace: Trace, device: torch.device) -> Trace:
    """`device` is the mesh's, which the graph's own is not if this machine lacks it."""
    editor = Editor(trace.graph)
    attention = AttentionRewriter(editor, trace)
    for op in trace.graph.ops:
        attention.rewrite(op)
        rewrite_cross_entropy(editor, op, device)
    return replace(trace, graph=editor.result())
