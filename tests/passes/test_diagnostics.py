"""The warnings about a schedule, which need no ranks."""

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad

import fshard
from fshard.passes.diagnostics import diagnose
from fshard.trees import flatten


def warnings_of(fn, *args):
    step = fshard.shard(fn, fshard.abstract_mesh(dp=2), lambda node: None)
    return list(diagnose(step._traces.scheduled(*flatten((args, {})))))


def test_only_a_large_closed_over_tensor_is_named():
    def warnings_for(rows):
        table = torch.zeros(rows, 4)
        return warnings_of(lambda p, x: table[x] * p, torch.ones(4), torch.zeros(2, dtype=torch.int64))

    assert not warnings_for(8)
    [warning] = warnings_for(1 << 18)
    assert "closes over large tensors" in warning and "f32[262144, 4]" in warning


def test_a_frozen_parameter_that_the_step_trains_is_named():
    model = nn.Linear(4, 4)

    def step(params, x):
        grads = grad(lambda p: functional_call(model, p, x).square().sum())(params)
        return {name: p - grads[name] for name, p in params.items()}

    assert not warnings_of(step, dict(model.named_parameters()), torch.ones(2, 4))
    model.bias.requires_grad_(False)
    [warning] = warnings_of(step, dict(model.named_parameters()), torch.ones(2, 4))
    assert "requires_grad is False: bias." in warning


@pytest.mark.parametrize(
    ("op", "fn"),
    [("sort", lambda y: y.sort(0).values.sum()), ("mm", lambda y: (y @ y.T).softmax(1).square().sum())],
)
def test_an_op_that_gathers_the_batch_is_named_once(op, fn, tmp_path):
    step, arguments = grad(lambda p, x: fn(x * p)), (torch.ones(4), torch.ones(6, 4))
    [warning] = warnings_of(step, *arguments)
    assert "gather the batch" in warning and warning.count(f"aten.{op}.default at test_diagnostics.py") == 1
    plan = fshard.shard(step, fshard.abstract_mesh(dp=2), lambda node: None).plan(*arguments)
    plan.save(tmp_path / "plan.html")
    assert str(plan.batch_gathers[0]) in str(plan) and "over dp" in (tmp_path / "plan.html").read_text()


@pytest.mark.parametrize(
    "move",
    [
        lambda x, i: x[i],
        lambda x, i: x.index_select(0, i.flip(0)),
        lambda x, i: x.new_zeros(2 * len(x), 4).index_add(0, i, x),
        lambda x, i: x[:-1],
    ],
)
def test_rows_that_every_rank_gets_through_a_sum_are_reported(move):
    step = grad(lambda p, x, i: (move(x, i) @ p).sin().sum())
    [warning] = warnings_of(step, torch.ones(4, 4), torch.ones(64, 4), torch.arange(64))
    assert "gather the batch" in warning


@pytest.mark.parametrize("shape", [(1, 6, 6), (6, 6)])
def test_an_argument_that_all_examples_share_is_not_the_batch(shape):
    step = grad(lambda p, x, shared: ((x @ p) * shared.cos().cos()).sin().sum())
    assert not warnings_of(step, torch.ones(4, 6), torch.ones(64, 6, 4), torch.ones(shape))


def test_a_gather_that_the_step_asks_for_is_not_reported():
    def loss(p, x):
        return fshard.constrain(x * p, fshard.Place(dp=fshard.Replicate())).sort(0).values[0].sum()

    assert not warnings_of(grad(loss), torch.ones(4), torch.ones(6, 4))


def test_microbatches_of_unequal_sizes_stay_split():
    step = fshard.accumulate(grad(lambda p, x: (x @ p).sin().sum()), 2)
    arguments = torch.ones(4, 4), torch.ones(15, 4)
    plans = [
        fshard.shard(step, fshard.abstract_mesh(dp=n), lambda node: None).plan(*arguments) for n in (1, 4)
    ]
    alone, shared = (sum(task.flops for task in plan.tasks) for plan in plans)
    assert shared == alone * 4 / 15 and not plans[1].batch_gathers
