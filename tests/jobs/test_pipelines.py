"""Pipelined steps of small functional models, against one device."""

import random
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.func import grad, grad_and_value

import fshard
from benchmarks.planning import allocator_peak
from fshard import Place, Shard, optim
from support import mesh, on_ranks
from support.nccl import as_on_gpus
from support.pipelines import (
    OPTIMIZER,
    WIDTH,
    layer,
    layers,
    loss,
    rows,
    staged,
    train_alike,
    training,
)


def check(fn, grid, policy, *args, **options):
    step = fshard.shard(fn, grid, policy, **options)
    torch.testing.assert_close(fshard.gather(step(*args)), fn(*args))
    return step


def random_job(seed):
    """Layers on any ascending stages, or none, with skips, ties, side losses and frozen weights."""
    rng, size = random.Random(seed), dist.get_world_size()
    axes = rng.choice(
        [{"pp": size}] + [{"pp": 2, "dp": 2}, {"dp": 2, "pp": 2}, {"pp": 2, "tp": 2}] * (size == 4)
    )
    count = rng.randint(2, 7)
    stages = sorted(rng.choices(range(axes["pp"] * rng.randint(1, 3)), k=count))
    stages[1:] = [None if rng.random() < 0.1 else stage for stage in stages[1:]]
    wiring = [
        (
            rng.randrange(k + 1),
            rng.randrange(k + 1),
            rng.choices(["skip", "tie", "aux", "frozen", "batch"], k=2),
        )
        for k in range(count)
    ]

    def loss(params, x):
        seen, extra = [x], 0
        for k, (skipped, tied, kinds) in enumerate(wiring):
            own = params[f"layer{k}"]
            h = layer({name: p.detach() for name, p in own.items()} if "frozen" in kinds else own, seen[-1])
            h = h + seen[skipped].sin() if "skip" in kinds else h
            h = h + h @ params[f"layer{tied}"]["w"].T / 4 if "tie" in kinds else h
            h = h * x.cos() if "batch" in kinds else h
            extra = extra + h.abs().mean() if "aux" in kinds else extra
            seen.append(h)
        return seen[-1].square().mean() + extra

    options = {
        "strategy": rng.choice(["full_shard", "shard_grad_op", "no_shard"]),
        "remat": rng.random() < 0.3,
    }
    policy = staged(stages, layout=rng.choice(["flat", "rows"]), **options)
    if "tp" in axes:
        policy = fshard.or_policy(fshard.path_policy({"*.w": Place(tp=Shard(rng.randrange(2)))}), policy)
    microbatches = rng.choice([1, 2, 3, 4, 5, 8])
    weight = rng.choice([None, lambda x: (x > 0).sum()])
    optimizer = rng.choice([OPTIMIZER, optim.sgd(0.1, momentum=0.9)])
    fn = training(loss, microbatches, optimizer, weight)
    batch_rows = rng.choice([2 * microbatches, rng.randint(2, 20)])
    batches = [rows(batch_rows, length, seed=k) for k, length in enumerate(rng.choice([(3, 3), (3, 4, 6)]))]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The pipeline's|These ops gather the batch")
        schedule = rng.choice(["1f1b", "zero_bubble"])
        train_alike(fn, mesh(**axes), policy, layers(count), batches, optimizer, schedule=schedule)


@pytest.mark.parametrize(("size", "seed"), [(2 + seed % 3, seed) for seed in range(9)])
def test_random_jobs_match_one_device(ranks, size, seed):
    ranks(size).run(random_job, seed)


@on_ranks(2)
def test_dropout_draws_what_it_would_without_a_pipeline():
    def with_dropout(params, x):
        for each in params.values():
            x = F.dropout(layer(each, x), 0.3)
            x = x + F.scaled_dot_product_attention(*[x[:, None]] * 3, dropout_p=0.2)[:, 0]
        return x.square().mean()

    fn, results = fshard.accumulate(grad_and_value(with_dropout), 4), []
    for grid, stages, schedule in [
        (mesh(dp=2), [None] * 4, "1f1b"),
        (mesh(pp=2), [0, 0, 1, 1], "1f1b"),
        (mesh(pp=2), range(4), "zero_bubble"),
    ]:
        torch.manual_seed(0)
        step = fshard.shard(fn, grid, staged(stages, remat=schedule != "1f1b"), schedule=schedule)
        results.append(fshard.gather(step(layers(4), rows(8, 5))))
    for result in results[1:]:
        torch.testing.assert_close(result, results[0])
    assert not torch.allclose(step(layers(4), rows(8, 5))[1], results[0][1])


@on_ranks(3)
def test_an_evaluation_step_gives_every_rank_its_results():
    def metrics(params, x):
        early = layer(params["layer0"], x)
        out = layer(params["layer2"], layer(params["layer1"], early))
        return {"loss": out.square().mean(), "positive": (early > 0).sum(), "profile": out.mean(0)}

    step = check(fshard.accumulate(metrics, 5), mesh(pp=3), staged(range(3)), layers(3), rows(10))
    assert {span.kind for span in step.plan(layers(3), rows(10)).pipeline.spans} <= {"F", "U"}


@on_ranks(2)
def test_a_step_without_microbatches_works_and_says_that_stages_idle():
    def fn(params, x):
        return grad(loss)(params, x), layer(params["layer0"], x) > 0

    with pytest.warns(fshard.FshardWarning, match="stages will idle, since the step has one microbatch"):
        check(fn, mesh(pp=2), staged([0, 1]), layers(2), rows(4))


@on_ranks(2)
def test_rows_that_are_joined_over_the_stages_count_twice_with_a_warning():
    fn = fshard.accumulate(loss, 4)
    step, x = fshard.shard(fn, mesh(pp=2), staged([0, 1])), rows(4)
    torch.testing.assert_close(step(layers(2), fshard.from_local(x, mesh(pp=2), ())), fn(layers(2), x))
    with pytest.warns(fshard.FshardWarning, match="The batch is split over pp"):
        torch.testing.assert_close(step(layers(2), fshard.from_local(x, mesh(pp=2))), fn(layers(2), x))


@on_ranks(2)
def test_large_weights_that_run_only_on_another_stage_are_named():
    def fn(params, x):
        return (layer(params["layer1"], layer(params["layer0"], x)) @ params["layer0"]["head"]).mean()

    params = layers(2)
    params["layer0"]["head"] = torch.ones(WIDTH, 1 << 16).double()
    with pytest.warns(
        fshard.FshardWarning, match=r"read only on another, so each call sends them: layer0\.head\."
    ):
        check(fshard.accumulate(fn, 3), mesh(pp=2), staged([0, 1]), params, rows(3))


@on_ranks(2)
def test_ranks_with_no_stage_are_named():
    with pytest.warns(fshard.FshardWarning, match="ranks at pp=1 have no stage"):
        check(fshard.accumulate(grad(loss), 3), mesh(pp=2), staged([0, 2]), layers(2), rows(6))


@on_ranks(3)
def test_a_loop_that_is_written_in_python_is_pipelined_too():
    def fn(params, x):
        pairs = [grad_and_value(loss)(params, part) for part in x.chunk(6)]
        grads = [each for each, _ in pairs]
        return torch.utils._pytree.tree_map(lambda *terms: sum(terms), *grads), torch.stack(
            [x for _, x in pairs]
        )

    step = check(fn, mesh(pp=3), staged(range(3)), layers(3), rows(12))
    assert step.plan(layers(3), rows(12)).pipeline.ideal_bubble == pytest.approx(2 / 6)


def twice(params, x):
    for _ in range(2):
        for each in params.values():
            x = layer(each, x)
    return x.square().mean()


def clipped(params, x):
    grads = grad(loss)(params, x)
    return optim.clip_by_global_norm(0.1).update(grads, ())[0]


def penalized(params, x):
    return grad(loss, argnums=1)(params, x).square().sum()


@pytest.mark.parametrize("name", ["twice", "clipped", "penalized"])
@on_ranks(2)
def test_a_microbatch_that_goes_through_the_stages_again_runs_alone(name):
    fn = fshard.accumulate(clipped if name == "clipped" else grad(globals()[name]), 3)
    with pytest.warns(fshard.FshardWarning, match="microbatches must run one at a time: at .*pipelines.py"):
        check(fn, mesh(pp=2), staged([0, 0, 1, 1]), layers(4), rows(6))


@on_ranks(2)
def test_running_statistics_pass_from_microbatch_to_microbatch_on_their_stage():
    def fn(params, x, statistics):
        def normalized(params, x, statistics):
            for each, (mean, variance) in zip(params.values(), statistics, strict=True):
                x = F.batch_norm(layer(each, x), mean, variance, training=True)
            return x.sin().mean()

        return fshard.accumulate(lambda p, x: grad(normalized)(p, x, statistics), 6)(params, x)

    got, expected = ([(rows(1)[0], rows(1)[0].exp()) for _ in range(2)] for _ in range(2))
    step = fshard.shard(fn, mesh(pp=2), staged([0, 1]), schedule="zero_bubble")
    result = fshard.gather(step(layers(2), rows(24), got))
    torch.testing.assert_close((result, got), (fn(layers(2), rows(24), expected), expected))


@on_ranks(2)
def test_values_of_any_dtype_and_of_no_size_cross():
    def fn(params, x):
        h = layer(params["layer0"], x)
        crossing = h > 0, h.argmax(-1), h.bfloat16(), torch.complex(h, -h).conj(), h[:, :0], h.sum().float()
        w = params["layer1"]["w"]
        return [(each.reshape(-1, 1) * w[0]).abs().sum().double() for each in crossing]

    check(fshard.accumulate(fn, 3), mesh(pp=2), staged([0, 1]), layers(2), rows(9))


@on_ranks(2)
def test_one_trace_serves_every_length():
    traces = []

    def counted(params, x):
        traces.append(None)
        return loss(params, x)

    step = fshard.shard(
        fshard.accumulate(grad(counted), 4), mesh(pp=2), staged(range(4)), schedule="zero_bubble"
    )
    for length in (3, 5, 9, 40, 2):
        x = rows(8, length)
        torch.testing.assert_close(fshard.gather(step(layers(4), x)), grad(loss)(layers(4), x))
    assert len(traces) == 2


@on_ranks(4)
def test_a_shard_map_on_the_whole_mesh_runs_within_a_stage():
    grid, by_rows = mesh(pp=2, dp=2), Place(dp=Shard(0))

    def centred(x, bias):
        return x - fshard.pmean((x * bias).mean(0), "dp")

    mapped = fshard.shard_map(centred, grid, (by_rows, Place()), by_rows)

    def with_centring(centre, params, x):
        h = centre(layer(params["layer0"], x), params["layer0"]["b"])
        return layer(params["layer1"], h).square().mean()

    fn, plain = (
        fshard.accumulate(grad(partial(with_centring, centre)), 3)
        for centre in (mapped, lambda x, bias: x - (x * bias).mean(0))
    )
    got = fshard.shard(fn, grid, staged([0, 1]))(layers(2), rows(12))
    torch.testing.assert_close(fshard.gather(got), plain(layers(2), rows(12)))


NOTED = []


@torch.library.custom_op("pipelines::noted", mutates_args=())
def noted(x: torch.Tensor, forward: bool) -> torch.Tensor:
    """Its backward pass scales by what its latest forward pass has noted."""
    NOTED.extend([x.sum().item()] * forward)
    return x * NOTED[-1]


@torch.library.custom_op("pipelines::noise", mutates_args=())
def noise(x: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(x)


noted.register_fake(lambda x, forward: torch.empty_like(x))
noise.register_fake(torch.empty_like)


@on_ranks(2)
def test_custom_ops_keep_their_order_and_draw_other_values_on_each_stage():
    def fn(params, x):
        h = layer(params["layer0"], x)
        noted(h, True)
        return noted(grad(lambda p: loss(p, x))(params)["layer0"]["w"], False)

    with pytest.warns(fshard.FshardWarning, match="pipelines.noted.* may have effects"):
        check(fshard.accumulate(fn, 4), mesh(pp=2), staged([0, 1]), layers(2), rows(8))

    def noises(params, x):
        return [noise(layer(each, x)).sum(0) for each in params.values()]

    torch.manual_seed(0)
    step = fshard.shard(fshard.accumulate(noises, 3), mesh(pp=2), staged([0, 1]))
    drawn = [x for _ in range(2) for x in step(layers(2), rows(3))]
    assert len({x.sum().item() for x in drawn}) == 4


@on_ranks(2)
def test_after_a_failure_all_ranks_have_lost_the_same_parameters():
    def fn(params, x, index):
        grads = fshard.accumulate(grad(loss), 4)(params, x)
        torch.utils._pytree.tree_map(lambda p, g: p.sub_(g), params, grads)
        return params["layer1"]["b"][index]

    params = fshard.distribute(layers(2), mesh(pp=2), staged([0, 1]))
    with pytest.raises((IndexError, fshard.FshardError), match="out of bounds"):
        fshard.shard(fn, mesh(pp=2), staged([0, 1]))(params, rows(8), torch.tensor([WIDTH]))
    lost = [None, None]
    dist.all_gather_object(lost, [x.donated for x in torch.utils._pytree.tree_leaves(params)])
    assert lost[0] == lost[1]


@on_ranks(3)
def test_muon_stacks_the_matrices_of_all_stages():
    optimizer = optim.partitioned(lambda path, p: p.ndim == 2, optim.muon(1e-2), optim.sgd(0.1))
    train_alike(
        training(loss, 3, optimizer), mesh(pp=3), staged(range(3)), layers(3), [rows(6)] * 2, optimizer, 2e-3
    )


@on_ranks(4)
def test_the_calls_that_gpus_make():
    with as_on_gpus():
        fn, policy = training(loss, 4), staged(range(4))
        train_alike(fn, mesh(pp=2, dp=2), policy, layers(4), [rows(8)] * 2, schedule="zero_bubble")


@pytest.mark.parametrize("stage", range(3))
@on_ranks(3)
def test_a_bad_index_on_one_stage_raises_on_all_and_the_mesh_goes_on(stage):
    def looking_up(params, batch):
        x, index = batch
        for k, each in enumerate(params.values()):
            x = layer(each, x).gather(1, index) if k == stage else layer(each, x)
        return x.square().mean()

    fn, index = fshard.accumulate(grad(looking_up), 6), torch.arange(WIDTH).flip(0).repeat(12, 1)
    step, bad = fshard.shard(fn, mesh(pp=3), staged(range(3))), index.clone()
    bad[3, 0] = WIDTH
    with pytest.raises((RuntimeError, fshard.FshardError), match="out of bounds"):
        step(layers(3), (rows(12), bad))
    args = layers(3), (rows(12), index)
    torch.testing.assert_close(fshard.gather(step(*args)), fn(*args))


def peaks(schedule):
    params, x, policy = layers(4, 128), torch.randn(8 * 256, 128).double(), staged([0, 0, 1, 1])
    step = fshard.shard(training(loss, 8), mesh(pp=2), policy, donate_argnums=(0, 1), schedule=schedule)

    def prepare():
        own, batch = fshard.distribute(params, mesh(pp=2), policy), x.clone()
        args = [own, OPTIMIZER.init(own)]

        def call():
            args[:] = step(*args, batch)[:2]

        return call

    predicted = step.plan(params, OPTIMIZER.init(params), x).pipeline.peak_bytes
    return predicted[dist.get_rank()], allocator_peak(prepare)


@pytest.mark.parametrize("schedule", ["1f1b", "zero_bubble"])
def test_each_stages_peak_is_what_its_allocator_sees(ranks, schedule):
    for predicted, measured in ranks(2).run(peaks, schedule):
        assert predicted == pytest.approx(measured, rel=0.1)
