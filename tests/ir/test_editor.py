"""What an edited graph keeps, drops and moves."""

import torch

from fshard.ir.builder import twin
from fshard.ir.editor import Editor
from fshard.ir.effects import Effect
from fshard.ir.graph import Graph, Op, Origin, Value

aten = torch.ops.aten

X = Value((2,), torch.float32, torch.device("cpu"))


def op(name, x, effect=None):
    return Op(getattr(aten, name).default, (x,), {}, (twin(x),), Origin(module=name), effect)


def names(graph):
    return [each.target.overloadpacket.__name__ for each in graph.ops]


def test_only_the_readers_of_a_replaced_value_are_new():
    sin = op("sin", X)
    cos = op("cos", *sin.results)
    exp = op("exp", *cos.results, Effect.UNKNOWN)
    neg = op("neg", *exp.results)
    editor = Editor(Graph((X,), (sin, cos, exp, neg), neg.results))
    editor.replace(*cos.results, editor.at(cos).call(aten.tan.default, X))
    tan, reader, last = editor.result().ops
    assert (tan.origin, reader.origin, reader.effect) == (cos.origin, exp.origin, Effect.UNKNOWN)
    assert reader.inputs == tan.results and last is neg and exp.inputs == cos.results


def test_an_op_that_is_left_unread_stays_only_if_its_effect_is_unknown():
    cos = op("cos", X, Effect.UNKNOWN)
    sin = op("sin", *cos.results)
    exp = op("exp", *sin.results)
    editor = Editor(Graph((X,), (cos, sin, exp), exp.results))
    editor.at(exp).call(aten.tan.default, *sin.results)
    editor.replace(*exp.results, X)
    assert names(editor.result()) == ["cos"]


def test_an_op_that_is_needed_earlier_takes_along_the_unknown_effects_before_it():
    sin = op("sin", X)
    neg, first, second = op("neg", *sin.results), op("cos", X, Effect.UNKNOWN), op("exp", X, Effect.UNKNOWN)
    editor = Editor(Graph((X,), (sin, neg, first, second), neg.results))
    assert editor.depends(second.results, first) and not editor.depends(first.results, second)
    editor.replace(*sin.results, *second.results)
    assert names(editor.result()) == ["cos", "exp", "neg"]


def test_a_call_that_the_graph_has_is_not_made_again():
    sin, cos = op("sin", X), op("cos", X, Effect.UNKNOWN)
    editor = Editor(Graph((X,), (sin, cos), sin.results))
    editor.at(cos)
    assert editor.find_or_call(sin.target, X) is sin.results[0]
    assert editor.find_or_call(cos.target, X) is not cos.results[0]
