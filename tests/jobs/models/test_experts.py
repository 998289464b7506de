"""Unedited mixtures of experts, under FSDP and under expert parallelism."""

import pytest
from torch.func import grad_and_value

import fshard
from support import mesh
from tests.jobs.models.checks import assert_matches, assert_plain_fsdp

pytest.importorskip("transformers")
experts = pytest.importorskip("tests.jobs.models.experts")


def match_both_ways(name, count):
    model, block = experts.build(name)
    params, batch = dict(model.named_parameters()), experts.batch_of(5, 6)
    fn = grad_and_value(experts.loss_of(model))
    expected = fn(params, batch)

    step = fshard.shard(fn, mesh(dp=count), fshard.ModuleWrapPolicy({block}))
    assert_matches(step(params, batch), expected)
    assert_plain_fsdp(step.plan(params, batch), largest_sum=128)

    axes = {"dp": 2, "ep": 2} if (name, count) == ("Qwen3Moe", 4) else {"ep": count}
    step = fshard.shard(fn, mesh(**axes), experts.ep_policy(model, block), data_axes=tuple(axes))
    assert_matches(step(params, batch), expected)
    plan = step.plan(params, batch)
    assert experts.activation_traffic(plan) == experts.dispatches(1), str(plan)


@pytest.mark.parametrize(
    "count", [pytest.param(2, marks=pytest.mark.slow), 3, pytest.param(4, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("name", experts.MODELS)
def test_loss_and_gradients_match_with_only_the_collectives_that_are_due(ranks, name, count):
    ranks(count).run(match_both_ways, name, count)
