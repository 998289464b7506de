"""Steps that call `routed_linear`, with their experts gathered or placed."""

import copy
import random
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch.func import functional_call, grad_and_value

import fshard
from benchmarks.planning import allocator_peak
from fshard import Place, Shard, Wrap, routed_linear
from support import gathers_the_batch, mesh

EP = {"layer.up": Place(ep=Shard(0)), "layer.down": Place(ep=Shard(0))}

MIDDLES = {
    "gated": lambda h, scale, params: F.silu(h[:, : h.shape[1] // 2]) * h[:, h.shape[1] // 2 :],
    "interleaved": lambda h, scale, params: h[:, ::2].clamp(max=1).sigmoid() * (h[:, 1::2] + 1),
    "scaled": lambda h, scale, params: F.glu(h) * scale,
    "normed": lambda h, scale, params: (
        (g := h.chunk(2, 1)[0]) * g.square().mean(1, True).add(1).rsqrt() * params["gain"]
    ),
    "centred": lambda h, scale, params: ((g := F.tanh(h.chunk(2, 1)[0])) - g.mean(1, True)).sin(),
    "mixing rows": lambda h, scale, params: h.chunk(2, 1)[1].tanh() - h.mean(0)[: h.shape[1] // 2],
}


def job(middle="gated", experts=5, rows=7, width=4, routing=None, seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = {
        "up": (experts, 2 * width, 6),
        "down": (experts, 6, width),
        "gain": (width,),
        "router": (6, experts),
    }
    params = {name: torch.randn(shape, generator=generator).double() / 2 for name, shape in shapes.items()}
    x = torch.randn(rows, 6, generator=generator).double()

    def loss(params, x):
        params = params["layer"]
        scale, index = (x @ params["router"]).softmax(1).topk(1)
        index = index[:, 0] if routing is None else routing(index[:, 0])
        h = MIDDLES[middle](routed_linear(x * params["gain"].sum(), params["up"], index), scale, params)
        return (routed_linear(h, params["down"], index) * scale).sin().sum()

    return grad_and_value(loss), {"layer": params}, x


def all_to_alls(plan):
    return Counter(c.reason for c in plan.collectives if c.kind == "all_to_all")


def match(axes, places, data_axes, **options):
    fn, params, x = job(**options)
    step = fshard.shard(fn, mesh(**axes), fshard.path_policy(places), data_axes=data_axes)
    torch.testing.assert_close(fshard.gather(step(params, x)), fn(params, x), msg=lambda m: f"{m}\n{options}")
    return step.plan(params, x)


def between_the_products():
    for middle in MIDDLES:
        assert not all_to_alls(match({"ep": 3}, {}, "ep", middle=middle))
        found = all_to_alls(match({"ep": 3}, EP, "ep", middle=middle))
        assert found["counts of rows for the experts"] == 1
        if middle in ("gated", "interleaved", "centred"):
            assert found["rows to their experts"] == found["rows from their experts"] == 2, found


def test_whatever_lies_between_the_products_is_right(ranks):
    ranks(3).run(between_the_products)


def lopsided():
    routings = [lambda index: index * 0, lambda index: index * 0 - 1, lambda index: index % 2 * 2]
    for routing, (experts, rows) in zip(routings * 2, [(5, 7)] * 3 + [(3, 2), (2, 1), (4, 30)], strict=True):
        match({"ep": 3}, EP, "ep", experts=experts, rows=rows, routing=routing)


def test_experts_and_ranks_may_have_no_rows(ranks):
    ranks(3).run(lopsided)


def with_fused_kernels():
    for middle in ("gated", "interleaved"):
        match({"ep": 2}, EP, "ep", middle=middle, rows=600, width=96)


@pytest.mark.slow
def test_fused_kernels_take_the_rows_that_arrive(ranks):
    ranks(2).run(with_fused_kernels)


def random_placements(count):
    rng = random.Random(0)
    choices = [None, Shard(0), Shard(1), Shard(2)]
    for seed in range(count):
        places = {"layer": Wrap(remat=rng.random() < 0.5)}
        for name in ("layer.up", "layer.down"):
            given = {"ep": rng.choice([Shard(0)] * 3 + choices), "tp": rng.choice(choices)}
            places[name] = Place(**{axis: entry for axis, entry in given.items() if entry})
        axes = dict.fromkeys(rng.sample(["ep", "tp"], 2), 2)
        sizes = {"experts": rng.randint(1, 5), "rows": rng.randint(1, 9), "width": rng.randint(2, 4)}
        data_axes = rng.choice([("ep",), ("ep",), ("ep", "tp"), ("tp",), ()])
        match(axes, places, data_axes, middle=rng.choice([*MIDDLES]), seed=seed, **sizes)


@gathers_the_batch
def test_random_placements_on_two_axes(ranks):
    ranks(4).run(random_placements, 10)


def bad_index_on_one_rank():
    weights = {name: Place(ep=Shard(0)) for name in ("first", "second")}

    def loss(params, x, first, second):
        return routed_linear(routed_linear(x, params["first"], first).sin(), params["second"], second).sum()

    step = fshard.shard(grad_and_value(loss), mesh(ep=3), fshard.path_policy(weights), data_axes="ep")
    params, x, good = {name: torch.randn(4, 2, 2) for name in weights}, torch.randn(9, 2), torch.arange(9) % 4
    bad = good.where(torch.arange(9) != 4, 4)
    for indices in [(bad, good), (good.flip(0), bad)]:
        with pytest.raises((IndexError, fshard.FshardError), match="has 4 experts, but got the index 4"):
            step(params, x, *indices)
        expected = grad_and_value(loss)(params, x, good, good)
        torch.testing.assert_close(fshard.gather(step(params, x, good, good)), expected)


def test_a_rank_that_fails_between_dispatches_leaves_the_mesh_usable(ranks):
    ranks(3).run(bad_index_on_one_rank)


def test_a_plan_gives_the_balanced_peak_and_the_worst():
    fn, params, x = job(experts=8, rows=4096)
    plans = [
        fshard.shard(fn, fshard.abstract_mesh(ep=8), fshard.path_policy(places), data_axes="ep").plan(
            params, x
        )
        for places in ({}, EP)
    ]
    assert plans[0].worst_peak_bytes is None and "balanced" not in str(plans[0])
    assert 2 * plans[1].peak_bytes < plans[1].worst_peak_bytes < 8 * plans[1].peak_bytes
    assert "assume balanced routing" in str(plans[1])


def test_auto_places_experts_that_are_larger_than_their_tokens():
    pytest.importorskip("scipy")
    fn, params, x = job(experts=64, rows=512, width=4096)
    step = fshard.shard(fn, fshard.abstract_mesh("cuda", dp=16), fshard.auto(), data_axes="dp")
    assert all_to_alls(step.plan(params, x))["rows to their experts"] == 2


def counted_under_remat():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.router, self.weight = torch.nn.Linear(4, 5), torch.nn.Parameter(torch.randn(5, 4, 4))
            self.register_buffer("load", torch.zeros(self.router.out_features))
            self.bins = 5

        def forward(self, x):
            score, index = (self.router(x).sigmoid() - self.load / 100).max(1)
            self.load += index.bincount(minlength=self.bins)
            return routed_linear(x, self.weight, index) * score.unsqueeze(1)

    def gradient_of(model):
        def gradient(params, x):
            found = torch.autograd.grad(functional_call(model, params, x).sin().mean(), [*params.values()])
            return dict(zip(params, found, strict=True))

        return fshard.accumulate(gradient, 2)

    model, x = torch.nn.Sequential(Layer(), Layer()), torch.randn(11, 4)
    reference, params = copy.deepcopy(model), dict(model.named_parameters())
    policy = fshard.path_policy({"*.weight": Place(ep=Shard(0)), "*": Wrap(remat=True)})
    step = fshard.shard(gradient_of(model), mesh(ep=3), policy, data_axes="ep")
    assert sum(task.name == "aten.max.dim" for task in step.plan(params, x).tasks) == 2 * 2
    for calls in (1, 2):
        torch.testing.assert_close(fshard.gather(step(params, x)), gradient_of(reference)(params, x))
        assert torch.equal(model[1].load, reference[1].load) and model[1].load.sum() == calls * len(x)

    def too_few_bins(params, x):
        return (x @ params).argmax(1).bincount(minlength=2)

    with pytest.raises((RuntimeError, fshard.FshardError), match="expects them below minlength=2"):
        fshard.shard(too_few_bins, mesh(ep=3), lambda node: None)(torch.eye(4), torch.eye(4))


def test_bincount_of_a_routers_choices_counts_each_token_once(ranks):
    ranks(3).run(counted_under_remat)


def peaks(places):
    torch.manual_seed(0)
    x, index = torch.randn(2048, 64), torch.arange(2048) % 8

    def loss(params, x, index):
        gate, up = routed_linear(x, params["layer"]["up"], index).chunk(2, 1)
        return routed_linear(F.silu(gate) * up, params["layer"]["down"], index).square().mean()

    whole, policy = (
        {"layer": {"up": torch.randn(8, 256, 64), "down": torch.randn(8, 64, 128)}},
        fshard.path_policy(places),
    )
    step = fshard.shard(grad_and_value(loss), mesh(ep=2), policy, data_axes="ep")

    def start():
        params = fshard.distribute(whole, mesh(ep=2), policy, data_axes="ep")
        batch = fshard.from_local((x[:1024].clone(), index[:1024].clone()), mesh(ep=2))
        return lambda: step(params, *batch)

    return step.plan(whole, x, index).peak_bytes, allocator_peak(start)


@pytest.mark.parametrize("places", [{}, EP], ids=["gathered", "placed"])
def test_the_peak_is_what_the_allocator_sees(ranks, places):
    predicted, measured = ranks(2).run(peaks, places)[0]
    assert predicted == pytest.approx(measured, rel=0.1)
