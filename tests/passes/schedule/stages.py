"""The input of the scheduling passes for a small step, and instructions that are written by hand."""

from unittest import mock

import torch
from torch.func import grad

import fshard
from fshard.ir import WHOLE, Layout
from fshard.ir.effects import Effect
from fshard.ir.graph import Op, Origin, Value
from fshard.passes.propagate import Choice, Execution
from fshard.passes.schedule import driver
from fshard.passes.schedule.instructions import Compute, Instruction, LocalValue


def calls_of(name, fn, *args, policy=None, **axes):
    """Plans `fn`, and returns the arguments that the pass of this name gets."""
    policy = policy or fshard.path_policy({"*": fshard.Wrap()})
    with mock.patch.object(driver, name, wraps=getattr(driver, name)) as spy:
        fshard.shard(fn, fshard.abstract_mesh(**axes or {"dp": 2}), policy, donate_argnums=0).plan(*args)
    return spy.call_args.args


def layers(count=3, width=8):
    return {f"l{i}": {"w": torch.empty(width, width), "b": torch.empty(width)} for i in range(count)}


def loss(params, x):
    for layer in params.values():
        x = (x @ layer["w"] + layer["b"]).sin()
    return x.sum()


GRADIENTS = grad(loss)


def only(instrs, action):
    return [instr for instr in instrs if isinstance(instr.action, action)]


def local_value(shape=(4, 4)):
    return LocalValue(Value(shape, torch.float32, torch.device("cpu")), Layout((WHOLE,)))


def compute(target, *inputs, effect=Effect.PURE, shape=(4, 4), extra=()):
    out = local_value(shape)
    op = Op(target, (*(x.value for x in inputs), *extra), {}, (out.value,), effect=effect)
    choice = Choice(Execution.AS_TRACED, tuple(x.layout for x in inputs), (out.layout,))
    return Instruction(Compute(op, choice), inputs, (out,), Origin())
