"""What crosses between the stages, what a rank holds, and what is refused."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad

import fshard
from fshard import Stage, Wrap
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
