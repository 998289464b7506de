"""Makes one op of a padding and a slice that together shift a tensor, as a language model does its labels.

The length then never changes, so on a split sequence only what crosses a boundary moves.
"""

import torch

from fshard.ir.editor import Editor
from fshard.ir.graph import Op
from fshard.ir.patterns import aten_name
from fshard.ir.sizes import Window, is_symbolic

aten = torch.ops.aten


def rewrite_shift(editor: Editor, op: Op) -> None:
    """Replaces the op, if it slices a tensor that was padded on one dimension back to its length."""
    if aten_name(op) != "slice" or (padding := editor.producers.get(op.inputs[0])) is None:
        return
    if padding.target is not aten.constant_pad_nd.default or editor.only_reader(op.inputs[0]) is not op:
        return
    source, named, amounts = padding.inputs[0], op.arguments, list(padding.arguments["pad"])
    at = 2 * ((-1 - named["dim"]) % len(source.shape))
    if at >= len(amounts) or any(map(is_symbolic, amounts)) or min(amounts) < 0:
        return
    taken = Window.of(op.inputs[0].shape[named["dim"]], named["start"], named["end"], named["step"])
    if any(amounts[:at] + amounts[at + 2 :]) or op.results[0].shape != source.shape:
        return
    if taken.step != 1 or is_symbolic(taken.start):
        return
    ahead = taken.start - amounts[at]
    if abs(ahead) < taken.length:
        amounts[at : at + 2] = -ahead, ahead
        shifted = editor.at(op).call(padding.target, source, amounts, padding.arguments["value"])
        editor.replace(op.results[0], shifted)
