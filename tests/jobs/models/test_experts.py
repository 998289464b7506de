"""Unedited mixtures of experts, under FSDP and under expert parallelism."""

from collections import Counter

import pytest
import torch
from torch.func import grad_and_value

import fshard
from fshard import optim
from support import covering, mesh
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


@pytest.mark.parametrize(("name", "count"), covering(experts.MODELS, [3, 2, 4], one_in=3))
def test_loss_and_gradients_match_with_only_the_collectives_that_are_due(ranks, name, count):
    ranks(count).run(match_both_ways, name, count)


def train(axes, folder):
    """Tensor parallelism, remat, microbatches, clipping, Muon and new lengths; then a checkpoint, to FSDP."""
    model, block = experts.build("Qwen3Moe")
    policy, grid = experts.ep_policy(model, block, fshard.Wrap(remat=True)), mesh(**axes)
    if "tp" in axes:
        split = {"**.gate_up_proj": 1, "**.experts.down_proj": 2}
        both = {path: fshard.Place(ep=fshard.Shard(0), tp=fshard.Shard(dim)) for path, dim in split.items()}
        policy = fshard.or_policy(fshard.path_policy(both), fshard.hf_tp_policy(model), policy)
    by_kind = optim.partitioned(lambda path, p: p.ndim == 3, optim.muon(1e-2), optim.sgd(0.1))
    optimizer = optim.chain(optim.clip_by_global_norm(0.5), by_kind)

    def train_step(params, state, batch):
        grads, loss = fshard.accumulate(grad_and_value(experts.loss_of(model)), 2)(params, batch)
        updates, state = optimizer.update(grads, state, params)
        return optim.apply_updates(params, updates), state, loss

    data_axes = tuple(axis for axis in axes if axis != "tp")
    step = fshard.shard(train_step, grid, policy, data_axes=data_axes, donate_argnums=(0, 1))
    params = fshard.distribute(model, grid, policy, data_axes=data_axes)
    expected = {name: p.detach() for name, p in model.named_parameters()}
    state, expected_state = optimizer.init(params), optimizer.init(expected)
    for length in (6, 9, 7):
        batch = experts.batch_of(8, length, seed=length)
        params, state, loss = step(params, state, batch)
        expected, expected_state, expected_loss = train_step(expected, expected_state, batch)
        assert_matches((params, loss), (expected, expected_loss), 2e-3)
    plan = step.plan(params, state, batch)
    assert experts.activation_traffic(plan)["all_to_all", "counts of rows for the experts"] == 2
    if "tp" not in axes:
        on_ep = Counter((c.kind, c.reason) for c in plan.collectives if c.axes == ("ep",) and c.nbytes > 128)
        assert on_ep.keys() <= experts.dispatches(2).keys(), str(plan)
    fshard.save(folder, params)
    like = fshard.distribute(model, mesh(dp=grid.size()), fshard.ModuleWrapPolicy({block}))
    assert_matches(fshard.load(folder, like), fshard.gather(params), 0)


@pytest.mark.slow
@pytest.mark.parametrize("axes", [{"dp": 2, "ep": 2}, {"ep": 2, "tp": 2}], ids=str)
def test_expert_parallelism_combines_with_the_rest(ranks, axes, tmp_path):
    ranks(4).run(train, axes, tmp_path / "step")


def on_split_sequences():
    model, block = experts.build("Mixtral")
    fn, params = grad_and_value(experts.loss_of(model)), dict(model.named_parameters())
    batch, by_position = experts.batch_of(2, 13), fshard.Place(cp=fshard.Shard(1), ep=fshard.Shard(0))
    for axis in ("ep", "cp"):
        policy = fshard.or_policy(fshard.hf_ep_policy(model, axis), fshard.ModuleWrapPolicy({block}))
        step = fshard.shard(fn, mesh(ep=2, cp=2), policy, data_axes=("ep", "cp"), in_specs={1: by_position})
        assert_matches(step(params, batch), fn(params, batch))
        assert experts.activation_traffic(step.plan(params, batch)).items() >= experts.dispatches(1).items()


@pytest.mark.slow
def test_with_context_parallelism_on_another_axis_and_on_the_same(ranks):
    ranks(4).run(on_split_sequences)


def with_each_implementation():
    model, block = experts.build("GptOss")
    params, batch = dict(model.named_parameters()), experts.batch_of(2, 4)

    def gradients(params, batch):
        return torch.autograd.grad(experts.loss_of(model)(params, batch), [*params.values()])

    step = fshard.shard(gradients, mesh(dp=1), fshard.ModuleWrapPolicy({block}))
    for implementation, limit in [("eager", 7.0), ("batched_mm", 7.0), ("batched_mm", 0.1)]:
        model.set_experts_implementation(implementation)
        model.model.layers[0].mlp.experts.limit = limit
        assert_matches(step(params, batch), gradients(params, batch))
        assert any("sorted_mm" in task.name for task in step.plan(params, batch).tasks)


def test_every_stock_implementation_is_rewritten_and_its_settings_count(ranks):
    ranks(1).run(with_each_implementation)


@pytest.mark.slow
def test_plans_at_real_sizes():
    from benchmarks.expert_plans import GIB, plan

    few, many, parallel = plan(dp=8), plan(dp=64), plan(dp=2, ep=32)
    assert many.peak_bytes <= few.peak_bytes and not experts.activation_traffic(many)
    assert parallel.peak_bytes < 12 * GIB
    assert experts.activation_traffic(parallel) == experts.dispatches(2)


def test_a_deep_model_folds(tmp_path, monkeypatch):
    model, block = experts.build("Mixtral", layers=12, output_router_logits=False)
    policy = experts.ep_policy(model, block, fshard.Wrap(remat=True))
    step = fshard.shard(
        grad_and_value(experts.loss_of(model)), fshard.abstract_mesh(ep=3), policy, data_axes="ep"
    )
    monkeypatch.setenv("FSHARD_DUMP", str(tmp_path))
    plan = step.plan(dict(model.named_parameters()), experts.batch_of(3, 4))
    assert [*tmp_path.glob("*/*folded_program*")] and not [*tmp_path.glob("*/*not_folded*")]
    assert experts.activation_traffic(plan) == experts.dispatches(12, trips=3)
    assert sum("topk" in task.name for task in plan.tasks) == 12


def test_hf_ep_policy_refuses_a_dense_model():
    with pytest.raises(fshard.PolicyError, match="Linear has none of transformers' stacked experts"):
        fshard.hf_ep_policy(torch.nn.Linear(2, 2))
