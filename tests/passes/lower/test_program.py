"""Variables and calls are values: no pass changes the program that it is given."""

import dataclasses
from unittest import mock

import pytest
import torch
from torch.func import functional_call, grad

import fshard
from fshard.passes.lower import driver
from fshard.passes.lower.inductor import compiled
from fshard.passes.lower.memory import in_place
from fshard.passes.lower.peephole import tidy
from fshard.passes.lower.program import Emitter, Program, Var
from support.kernels import at_any_size
from support.llama import Config, Llama


def test_the_roots_of_a_long_chain_of_shared_aliases():
    root = var = Var()
    for _ in range(5000):
        var = Var(bases=(Var(bases=(var,)), Var(bases=(var,))))
    assert var.roots() == [root]


def test_a_copy_is_a_root_and_hides_its_bases_only_if_it_is_fresh():
    root = Var()
    copy = Var(bases=(root,), copies=True)
    view = Var(bases=(copy,))
    assert (view.roots(), view.roots(fresh={copy})) == ([copy, root], [copy])


def test_new_bases_reach_the_views_of_a_variable_and_of_those_that_it_replaces():
    code, x = Emitter(), Var((4,), torch.float32)
    made = code.make(x.shape, x.dtype, torch.sin, x)
    same = code.alias(x.shape, torch.Tensor.contiguous, made)
    view = code.window(same, 0, (2,))
    before = Program((x,), tuple(code.calls), (view,))
    after = before.with_calls(before.calls[::2], replaced={same: made}, sharing={made: [x]})
    assert after.outputs[0].roots() == [x] and view.roots() == [made]
    assert after.calls[1].reads == after.calls[0].outs and after.outputs == after.calls[1].outs


def snapshot(program):
    return [
        (
            call.fn,
            repr(call.args),
            dict(call.kwargs),
            [var and (var, var.bases, var.copies) for var in call.outs],
        )
        for call in program.calls
    ]


def test_the_passes_leave_their_input_alone():
    model, tokens = (
        Llama(Config(width=32, layers=1, vocab=16, head_dim=8)),
        torch.zeros(2, 4, dtype=torch.int64),
    )
    fn = grad(lambda params, x: functional_call(model, params, (x, x)))
    with mock.patch.object(driver, "tidy", side_effect=LookupError) as spy, pytest.raises(LookupError):
        fshard.shard(fn, fshard.abstract_mesh(dp=2), lambda _: None).plan(
            dict(model.named_parameters()), tokens
        )
    program, device = spy.call_args.args
    with at_any_size():
        for rewrite in (lambda p: tidy(p, device, all_draws=False), lambda p: compiled(p, {}), in_place):
            before = snapshot(program)
            assert rewrite(program).calls != program.calls
            assert snapshot(program) == before
    for value, name in ((program.inputs[0], "bases"), (program.calls[0], "dense")):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(value, name, ())
