"""Which forward instructions are run again in the backward pass."""

import pytest
import torch
from torch.func import grad

import fshard
from fshard.passes.schedule.remat import rematerialize
from tests.passes.schedule.stages import calls_of, layers

aten = torch.ops.aten


def repeated(fn, *args, policy=None):
    instrs, *rest = calls_of("rematerialize", fn, *args, policy=policy)
    forward = {instr.action for instr in instrs if not instr.origin.backward}
    return [i.target for i in rematerialize(instrs, *rest) if i.origin.backward and i.action in forward]


@pytest.mark.parametrize("units", [(), ("l1",), ("l0", "l1")])
def test_only_the_units_that_ask_repeat_their_products(units):
    def loss(params, x):
        for layer in params.values():
            x = (x @ layer["w"]).sin() + layer["b"]
        return x.sum()

    policy = fshard.path_policy({f"l{i}": fshard.Wrap(remat=f"l{i}" in units) for i in range(3)})
    assert repeated(grad(loss), layers(), torch.empty(4, 8), policy=policy).count(aten.mm.default) == len(
        units
    )


@pytest.mark.parametrize(("rows", "expected"), [(4, []), (1 << 14, [aten.sin.default] * 2)])
def test_a_large_activation_is_made_again_from_the_operand_that_is_kept_anyway(rows, expected):
    def loss(params, x):
        return (((x @ params["w"]).sin() @ params["w"]).sin() @ params["w"]).sum()

    assert (
        repeated(grad(loss), {"w": torch.empty(8, 8)}, torch.empty(rows, 8), policy=lambda _: None)
        == expected
    )
