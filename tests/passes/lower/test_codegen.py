"""The Python that a program becomes."""

import math
import weakref

import pytest
import torch

from fshard.passes.lower.codegen import failed_call, to_python
from fshard.passes.lower.program import Emitter, GroupOf, Program, Var


def test_arguments_arrive_as_they_were_given():
    code, x, known, first, last = Emitter(), *(Var() for _ in range(4))
    plain = [(1,), [], -math.inf, -0.0, True, None, "text", torch.int8]
    args = [x, (known,)], GroupOf((0,)), *plain
    code.emit(lambda *args, k: [repr(args), (0, k)], args, (first, None, last), kwargs={"k": x}, single=False)
    run = to_python(Program((x,), tuple(code.calls), (first, last)), {known: "known", GroupOf((0,)): "group"})
    assert run(["x"]) == [repr((["x", ("known",)], "group", *plain)), "x"]


def test_a_tensor_is_freed_after_its_last_read_or_hold():
    code, x, held = Emitter(), Var(), Var()
    inputs, seen = [torch.ones(1), torch.ones(1)], []
    alive = [weakref.ref(tensor) for tensor in inputs]

    def look(*_):
        seen.append([ref() is not None for ref in alive])

    code.do(look, x)
    code.emit(look, (), (), holds=(held,))
    code.do(look)
    to_python(Program((x, held), tuple(code.calls), ()))(inputs)
    assert seen == [[True, True], [False, True], [False, False]]


def test_an_error_is_traced_to_its_call():
    code, x = Emitter(), Var()
    code.make((), None, math.sqrt, code.make((), None, math.log, code.make((), None, abs, x)))
    run = to_python(Program((x,), tuple(code.calls), ()))
    for number, position in (("text", 0), (0, 1), (0.5, 2)):
        with pytest.raises((TypeError, ValueError)) as raised:
            run([number])
        assert failed_call(raised.value) is code.calls[position]
