"""What runs once, what lies in the arena, and what a failed rank must still issue."""

import torch

from fshard.passes.lower.codegen import to_python
from fshard.passes.lower.linking import communicating_calls, hoist_constants, link
from fshard.passes.lower.program import Emitter, GroupOf, Program, Var

aten, F32, CPU = torch.ops.aten, torch.float32, torch.device("cpu")


def functions(calls):
    return [call.fn for call in calls]


def plus_ones(size):
    code, x = Emitter(), Var((size,), F32)
    ones = code.make((size,), F32, torch.ones, size)
    total = code.make((size,), F32, torch.add, x, code.make((size,), F32, torch.neg, ones))
    return Program((x,), tuple(code.calls), (total,))


def test_small_constants_are_made_once():
    setup, body = hoist_constants(plus_ones(3), ())
    assert (functions(setup.calls), functions(body.calls)) == ([torch.ones, torch.neg], [torch.add])
    known = dict(zip(setup.outputs, to_python(setup)([]), strict=True))
    assert len(known) == 1
    assert to_python(body, known)([torch.arange(3.0)])[0].tolist() == [-1, 0, 1]


def test_large_constants_are_not_kept():
    assert not hoist_constants(plus_ones(1 << 20), ())[0].calls


def test_results_their_bases_and_calls_with_effects_run_every_time():
    code = Emitter()
    zeros = code.make((2,), F32, torch.zeros, 2)
    view = code.window(code.make((4,), F32, torch.ones, 4), 1, (2,))
    code.do(print, "a call")
    assert not hoist_constants(Program((), tuple(code.calls), (zeros, view)), ())[0].calls


def through_a_buffer():
    code, x = Emitter(), Var((4,), F32)
    buffer = code.empty(64, F32, CPU, scratch=True)
    window = code.window(buffer, 4, (4,))
    code.do(torch.Tensor.copy_, window, x)
    doubled = code.make((4,), F32, torch.mul, window, 2)
    return Program((x,), tuple(code.calls), (doubled,)), buffer, window


def test_on_the_cpu_buffers_lie_in_the_arena_and_their_views_are_made_once():
    program, buffer, window = through_a_buffer()
    linked = link(program, CPU)
    assert (linked.arena, linked.arena_nbytes, linked.setup.outputs) == ({buffer: 0}, 256, (window,))
    assert functions(linked.body.calls) == [torch.Tensor.copy_, torch.mul]


def test_on_a_gpu_each_call_allocates_its_buffers():
    program, _, _ = through_a_buffer()
    linked = link(program, torch.device("cuda"))
    assert (linked.arena, linked.arena_nbytes, linked.body.calls) == ({}, 0, program.calls)


def test_inductor_gets_the_body_only_if_asked():
    code, x = Emitter(), Var((4,), F32)
    y = x
    for _ in range(5):
        y = code.make((4,), F32, aten.sin.default, y)
    program = Program((x,), tuple(code.calls), (y,))
    plain, compiled = link(program, CPU), link(program, CPU, {})
    assert (len(plain.body.calls), plain.contiguous_inputs) == (5, False)
    assert (len(compiled.body.calls), compiled.contiguous_inputs) == (1, True)


def test_the_calls_that_communicate_are_the_starts_and_their_waits():
    def start(group, x): ...
    def wait(handle): ...

    code, x, handles = Emitter(), Var((4,), F32), [Var(), Var(), Var()]
    for axis, handle in zip((1, 0, 1), handles, strict=True):
        code.emit(start, (GroupOf((axis,)), x), (handle,))
    y = code.make((4,), F32, torch.neg, x)
    code.do(wait, handles[0])
    program = Program((x,), tuple(code.calls), (y,))
    assert functions(communicating_calls(program.calls)) == [start, start, start, wait]
    assert link(program, CPU).groups == (GroupOf((1,)), GroupOf((0,)))
