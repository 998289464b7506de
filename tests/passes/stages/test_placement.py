"""What crosses between the stages, what a rank holds, and what is refused."""

import types

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad
from torch.utils._pytree import tree_map

import fshard
from fshard import Stage, Wrap, optim
from fshard.passes.lower import lower
from fshard.passes.lower.linking import link
from fshard.passes.lower.program import GroupOf
from fshard.trees import flatten
from support.pipelines import OPTIMIZER, WIDTH, layer, layers, loss, rows, staged, training, transfers

ACTIVATION, WEIGHT = f"f64[6, {WIDTH}]", f"f64[{WIDTH}, {WIDTH}]"


def plan_of(loss, stages, microbatches=4, params=None, **options):
    params, mesh = params or layers(len(stages)), fshard.abstract_mesh(pp=2)
    step = fshard.shard(training(loss, microbatches), mesh, staged(stages), donate_argnums=(0, 1), **options)
    return step.plan(params, OPTIMIZER.init(params), rows(6 * microbatches))


def test_one_activation_crosses_each_way_wherever_the_ops_without_weights_lie():
    def with_norms_and_widening(params, x):
        for each in params.values():
            wide = torch.cat([x * x.square().mean(-1, keepdim=True).rsqrt()] * 3, -1).relu()
            x = x + layer(each, sum(wide.chunk(3, -1)))
        return x.square().mean()

    assert transfers(plan_of(with_norms_and_widening, [0, 0, 1, 1])) == {ACTIVATION: 8}


def test_what_needs_only_the_batch_is_made_again_and_not_sent():
    def gated(params, x):
        gate, h = x.sin().cumsum(-1), x
        for each in params.values():
            h = layer(each, h) * gate
        return (h - x).square().mean()

    assert transfers(plan_of(gated, [0, 1])) == {ACTIVATION: 8}


@pytest.mark.parametrize("microbatches", [4, 16])
def test_a_tied_weight_crosses_once_each_way(microbatches):
    def tied(params, x):
        table = params["layer0"]["w"]
        return (layer(params["layer2"], layer(params["layer1"], x @ table)) @ table.T).square().mean()

    counts = transfers(plan_of(tied, [0, 0, 1], microbatches))
    assert counts.pop(ACTIVATION) == 2 * microbatches
    assert [what.startswith(WEIGHT) for what in counts.elements()] == [True, True]


def test_a_global_norm_takes_one_number_from_a_stage():
    small = [c for c in plan_of(loss, [0, 0, 0, 1, 1, 1]).collectives if c.nbytes < 64]
    assert 0 < len(small) <= 3 and all(c.nbytes == 8 for c in small)


def test_a_frozen_first_stage_gets_no_gradient():
    def fn(params, x):
        def of_last(last, x):
            return layer(last, layer(params["layer0"], x)).square().mean()

        return {"layer1": fshard.accumulate(grad(of_last), 4)(params["layer1"], x)}

    plan = fshard.shard(fn, fshard.abstract_mesh(pp=2), staged([0, 1])).plan(layers(2), rows(24))
    assert [c.reason for c in plan.collectives] == ["from the forward of stage 0"] * 4


def test_a_stage_gathers_and_reduces_once_however_many_microbatches():
    step = fshard.shard(
        fshard.accumulate(grad(loss), 8), fshard.abstract_mesh(pp=2, dp=2), staged([0, 0, 1, 1])
    )
    moved = [(c.kind, c.unit) for c in step.plan(layers(4), rows(16)).collectives if c.axes == ("dp",)]
    assert sorted(moved) == [(kind, f"layer{k}") for kind in ("all_gather", "reduce_scatter") for k in (0, 1)]


@pytest.mark.parametrize("schedule", ["1f1b", "zero_bubble"])
@pytest.mark.parametrize("trains", [True, False])
def test_activations_in_flight_do_not_grow_with_the_microbatches(schedule, trains):
    def beyond_the_batch(microbatches):
        fn, x = fshard.accumulate(grad(loss) if trains else loss, microbatches), rows(64 * microbatches)
        step = fshard.shard(fn, fshard.abstract_mesh(pp=4), staged(range(4)), schedule=schedule)
        return [peak - x.nbytes for peak in step.plan(layers(4), x).pipeline.peak_bytes]

    few, many = beyond_the_batch(12), beyond_the_batch(120)
    assert few == many
    assert not (trains and schedule == "1f1b") or few[1] > few[2]


def test_the_plan_draws_the_schedule():
    plan = plan_of(loss, [0, 1])
    text = str(plan)
    assert "pp=0   F0 F1 ......B0    F2 B1    F3 B2    ...B3" in text
    assert "pp=1   ...F0 B0    F1 B1    F2 B2    F3 B3    ......" in text
    assert "25.0% with equal stages" in text and plan.peak_bytes == max(plan.pipeline.peak_bytes)
    slow = fshard.Link(latency=1.0, bandwidth=1e9)
    delayed = plan.on(fshard.Hardware(**vars(plan.hardware) | {"axes": (("pp", slow),)}))
    assert delayed.step_time > 4 > plan.step_time and delayed.pipeline.bubble > 100 * plan.pipeline.bubble


def test_stages_against_the_dataflow_are_refused_by_name():
    with pytest.raises(fshard.PolicyError, match=r"layer2 is on stage 0, .* layer1 has computed on stage 1"):
        plan_of(loss, [0, 1, 0, 1])


def test_an_unknown_schedule_is_refused():
    with pytest.raises(fshard.PolicyError, match="'1f1b' or 'zero_bubble', but it is 'gpipe'"):
        fshard.shard(loss, fshard.abstract_mesh(pp=2), staged([0, 1]), schedule="gpipe")


def test_stages_on_an_axis_of_one_rank_are_no_pipeline():
    step = fshard.shard(grad(loss), fshard.abstract_mesh(pp=1, dp=2), staged([1, 0]))
    assert step.plan(layers(2), rows(4)).pipeline is None


def test_a_shard_map_over_the_stages_axis_is_refused():
    mesh = fshard.abstract_mesh(pp=2)
    total = fshard.shard_map(
        lambda x: fshard.psum(x.sum(), "pp"), mesh, fshard.Place(pp=fshard.Shard(0)), fshard.Place()
    )
    step = fshard.shard(
        lambda p, x: loss(p, x) + total(x),
        mesh,
        lambda node: Wrap(stage=Stage("pp", 1)) if node.path == "layer1" else None,
    )
    with pytest.raises(
        fshard.PolicyError, match=r"at test_placement.py:\d+ over pp, along which the pipeline's stages lie"
    ):
        step.plan(layers(2), rows(4))


@pytest.mark.parametrize("head", ["layer0", "layer2"], ids=["tied", "misplaced"])
def test_a_head_that_is_fused_with_its_loss_counts_as_a_forward_use(head):
    def language_model(params, tokens):
        hidden = layer(params["layer1"], params["layer0"]["w"][tokens])
        return F.cross_entropy(hidden @ params[head]["w"].T, tokens)

    table = {"w": torch.empty(4096, WIDTH).double()}
    params, tokens = layers(2) | {"layer0": table, "layer2": {"w": table["w"].clone()}}, torch.arange(1024)
    step = fshard.shard(
        fshard.accumulate(grad(language_model), 4), fshard.abstract_mesh(pp=2), staged([0, 1, 0])
    )
    if head == "layer2":
        with pytest.raises(fshard.PolicyError, match="layer2 is on stage 0"):
            step.plan(params, tokens)
    else:
        plan = step.plan(params, tokens)
        assert transfers(plan) == {f"f64[256, {WIDTH}]": 8, f"f64[4096, {WIDTH}]": 2}
        assert plan.pipeline.ideal_bubble == pytest.approx(1 / 4)


def test_a_tied_head_with_a_bias_of_its_own_runs_on_the_last_stage():
    def tied(params, x):
        table = params["layer0"]["w"]
        return (
            F.linear(
                layer(params["layer2"], layer(params["layer1"], x @ table)), table, params["layer3"]["b"]
            )
            .sin()
            .sum()
        )

    assert plan_of(tied, [0, 0, 1, 1]).pipeline.ideal_bubble == pytest.approx(1 / 4)


def test_a_tied_gradient_crosses_once_also_if_the_microbatches_are_no_loop():
    def tied(params, x):
        table = params["layer0"]["w"]
        return (layer(params["layer2"], layer(params["layer1"], x @ table)) @ table.T).square().mean()

    plan = plan_of(tied, [0, 0, 1], 2, schedule="zero_bubble")
    assert sum(what.startswith(WEIGHT) for what in transfers(plan).elements()) == 2
    assert plan.pipeline.schedule == "1f1b"


@pytest.mark.parametrize("change", ["noise", "gradient"])
def test_weights_that_the_step_perturbs_stay_on_their_stage(change):
    gradient = fshard.accumulate(grad(loss), 4)

    def fn(params, x):
        first = gradient(params, x) if change == "gradient" else tree_map(torch.randn_like, params)
        norm = optim.global_norm(first) if change == "gradient" else 100
        return gradient(tree_map(lambda p, g: p + g / norm, params, first), x)

    plan = fshard.shard(fn, fshard.abstract_mesh(pp=2), staged([0, 0, 1, 1])).plan(layers(4), rows(24))
    assert transfers(plan).keys() == {ACTIVATION}


def test_state_that_the_first_call_sets_up_keeps_no_microbatch_out_of_the_loop():
    config = types.SimpleNamespace(kind=None)

    def lazy(params, x):
        if config.kind is None:
            config.kind = "regression"
        return loss(params, x)

    assert plan_of(lazy, [0, 1]).pipeline.ideal_bubble == pytest.approx(1 / 4)


def test_every_position_makes_the_same_groups_in_the_same_order():
    """Only the last stage sums over two axes, and the third position has no stage."""

    def fn(params, x):
        return (layer(params["layer0"], x) @ params["layer1"]["w"]).square().sum()

    policy = fshard.or_policy(
        fshard.path_policy({"layer1.w": fshard.Place(tp=fshard.Shard(1))}), staged([0, 1])
    )
    step = fshard.shard(fn, fshard.abstract_mesh(pp=3, dp=2, tp=2), policy)
    schedule = step._traces.scheduled(*flatten(((layers(2), rows(4)), {}))).schedule
    made = [link(lower(schedule, (k, 0, 0)), torch.device("cpu")).groups for k in range(3)]
    collective = [[x for x in groups if len(x.axes) > 1 or x.swaps] for groups in made]
    assert collective == [[GroupOf((1, 2)), GroupOf((0,), swaps=True)]] * 3
