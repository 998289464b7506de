"""`auto()` chooses stages."""

import importlib
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad_and_value

import fshard
from fshard import Hardware, Link, Place, PolicyError, Shard
from support.llama import Config, Llama
from support.pool import mesh

pytest.importorskip("scipy")
search = importlib.import_module("fshard.planner.search.auto")

FAST, SLOW = Link(latency=0, bandwidth=1e12), Link(latency=0, bandwidth=1e5)
EVEN = Hardware("tiny", 1e8, 1e8, 1e8, 1e10, 0, FAST, FAST, overlap=0, queued=False)
FAR = replace(EVEN, axes=(("far", SLOW),))


class Chain(nn.Module):
    """Runs its layers in the order given, each as many times as it is listed."""

    def __init__(self, order=(0, 1, 2, 3), width=64, between=torch.tanh):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in set(order))
        self.order, self.width, self.between = order, width, between

    def forward(self, x):
        for k in self.order:
            x = self.between(self.layers[k](x))
        return x.square().mean()


def trainer(model, microbatches):
    once = grad_and_value(lambda p, batch: functional_call(model, p, batch))

    def step(params, batch):
        grads, loss = (fshard.accumulate(once, microbatches) if microbatches else once)(params, batch)
        return {name: p - 0.1 * grads[name] for name, p in params.items()}, loss

    return step


def planned(policy=None, model=None, microbatches=8, rows=16, axes=None, **options):
    model, grid = model or Chain(), fshard.abstract_mesh(**axes or {"far": 2})
    policy = policy or fshard.auto(hardware=FAR)
    step = fshard.shard(trainer(model, microbatches), grid, policy, donate_argnums=0, **options)
    return step.plan(dict(model.named_parameters()), torch.empty(rows, model.width))


def stages_of(plan):
    return {unit.path: unit.stage.index for unit in plan.units if unit.leaves}


def test_stages_cross_the_slow_link_and_the_printed_policy_reproduces_the_plan():
    axes = {"near": 2, "far": 2}
    plan = planned(axes=axes, rows=32, schedule="zero_bubble")
    assert (plan.pipeline.axis, plan.pipeline.schedule) == ("far", "zero_bubble")
    assert {c.kind for c in plan.collectives if c.nbytes > 8 and "far" in c.axes} == {"send"}
    again = planned(eval(repr(plan.policy), vars(fshard)), axes=axes, rows=32, schedule="zero_bubble").on(FAR)
    assert (again.step_time, again.peak_bytes, again.units) == (plan.step_time, plan.peak_bytes, plan.units)


def test_the_order_and_the_work_come_from_the_trace():
    plan = planned(model=Chain((2, 2, 2, 0, 3, 1)))
    assert stages_of(plan) == {"layers.2": 0, "layers.0": 1, "layers.3": 1, "layers.1": 1}


def test_two_unrolled_microbatches_count():
    assert planned(microbatches=2, rows=4).pipeline.microbatches == 2


def test_stages_interleave_where_the_bubble_costs_more_than_the_sends():
    link = Link(latency=0, bandwidth=1e6)
    policy = fshard.auto(hardware=replace(EVEN, axes=(("far", link),)))
    assert planned(policy, Chain(range(8), width=256), microbatches=4, rows=4).pipeline.stages == 4


def test_each_stage_is_split_on_another_axis():
    plan = planned(model=Chain(width=256), axes={"far": 2, "near": 2}, rows=8)
    assert plan.pipeline.axis == "far" and "Place(near=Shard" in repr(plan.policy)


def test_stages_recompute_to_fit_the_budget():
    model = Chain(width=32)
    model.layers = nn.ModuleList(nn.Sequential(x, *(nn.GELU() for _ in range(12))) for x in model.layers)
    budget = 0.9 * planned(model=model).peak_bytes
    plan = planned(fshard.auto(budget, FAR), model)
    assert plan.pipeline and plan.peak_bytes <= budget
    assert any(unit.remat for unit in plan.units)


@pytest.mark.parametrize(
    "options",
    [
        {"microbatches": None},
        {"microbatches": 1},
        {"policy": fshard.auto(hardware=EVEN), "rows": 256},
        {"data_axes": "far"},
        {"in_specs": {1: Place(far=Shard(0))}},
        {"model": Chain(between=lambda x: fshard.constrain(x, Place(far=Shard(0))))},
        {
            "model": Chain(
                between=fshard.shard_map(torch.tanh, fshard.abstract_mesh(far=2), *[Place(far=Shard(0))] * 2)
            )
        },
    ],
    ids=["no accumulate", "one microbatch", "fast links", "data_axes", "in_specs", "constrain", "shard_map"],
)
def test_no_pipeline_is_explored_where_none_can_win_or_is_allowed(options, monkeypatch):
    explorers, real = [], search.Explorer
    monkeypatch.setattr(search, "Explorer", lambda *args: explorers.append(args) or real(*args))
    assert planned(**options).pipeline is None
    assert len(explorers) == 1


def test_the_time_limit_holds_for_pipelines():
    with pytest.warns(match="time limit"):
        assert planned(fshard.auto(hardware=FAR, time_limit=0)).pipeline is None


def test_stages_that_are_refused_are_skipped(monkeypatch):
    refused = []

    def refuse(*args):
        refused.append(args)
        raise PolicyError("The policy's stages contradict the step.")

    monkeypatch.setattr("fshard.passes.pipeline.schedule_stages", refuse)
    assert planned().pipeline is None and refused


def matches_one_device():
    torch.manual_seed(0)
    model, grid = Llama(Config(width=32, layers=2, vocab=32, head_dim=8)).double(), mesh(far=2)
    model.head.weight = model.embed.weight
    fn, batch = trainer(model, 4), tuple(torch.randint(32, (2, 4, 2)))
    theirs = {name: p.detach() for name, p in model.named_parameters()}
    step = fshard.shard(fn, grid, fshard.auto(hardware=FAR))
    plan = step.plan(theirs, batch)
    assert plan.pipeline and stages_of(plan)["blocks.1"] == 1
    ours = fshard.distribute(model, grid, plan.policy)
    for _ in range(2):
        (ours, loss), (theirs, expected) = step(ours, batch), fn(theirs, batch)
        torch.testing.assert_close(fshard.gather((ours, loss)), (theirs, expected))


def test_a_chosen_pipeline_with_tied_weights_matches_one_device(ranks):
    ranks(2).run(matches_one_device)
