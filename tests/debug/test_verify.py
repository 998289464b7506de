"""`verify` is true for a correct step and false for a faulty one, and changes nothing."""

import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.func import functional_call, grad, grad_and_value

import fshard
from fshard import Place, Shard, Wrap, debug, optim
from support import covering, mesh, on_ranks
from support.pipelines import layers, loss, rows, staged, training

ROWS = Place(dp=Shard(0))


def sharded(fn, **options):
    return fshard.shard(fn, mesh(dp=-1), lambda node: None, **options)


def readme(precision, dropout, seed=0, fault=lambda x: x):
    """Returns the reports for the first two steps of the README's example."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.TransformerEncoderLayer(16, 2, 32, dropout, batch_first=True))
    model, optimizer = model.bfloat16() if precision == "bfloat16" else model, optim.adamw(1e-3)

    def loss_of(params, batch):
        with torch.autocast("cpu", enabled=precision == "autocast"):
            return (fault(functional_call(model, params, batch["x"])) - batch["y"]).square().mean()

    def train_step(params, state, batch):
        grads, value = grad_and_value(loss_of)(params, batch)
        updates, state = optimizer.update(grads, state, params)
        return optim.apply_updates(params, updates), state, value

    wrap = Wrap(reduce_dtype=torch.bfloat16 if precision == "reduced" else None)
    policy = fshard.ModuleWrapPolicy({nn.TransformerEncoderLayer}, wrap)
    step = fshard.shard(train_step, mesh(dp=-1), policy, donate_argnums=(0, 1))
    params = fshard.distribute(model, mesh(dp=-1), policy)
    state, reports = optimizer.init(params), []
    for _ in range(2):
        batch = {name: torch.randn(6, 4, 16, dtype=model[0].linear1.weight.dtype) for name in "xy"}
        before, generator = fshard.gather((params, state)), torch.get_rng_state()
        reports.append(step.verify(params, state, batch))
        torch.testing.assert_close(fshard.gather((params, state)), before, rtol=0, atol=0)
        assert torch.equal(torch.get_rng_state(), generator)
        params, state, _ = step(params, state, batch)
    return reports


@pytest.mark.parametrize(
    ("precision", "dropout"),
    [("autocast", 0.0), *covering(("float32", "bfloat16", "reduced"), (0.1, 0.0), one_in=3)],
)
def test_a_correct_step_agrees(ranks, precision, dropout):
    first, *others = ranks(3).run(readme, precision, dropout)
    assert all(first), first
    assert others == [first] * 2
    assert "agrees with one device in all" in str(first[0]) and ("op by op" in str(first[0])) == bool(dropout)


def centred_on_each_rank(precision, dropout):
    centre = fshard.shard_map(lambda x: x - x.mean(0), mesh(dp=2), ROWS, ROWS)
    return readme(precision, dropout, fault=centre)


@pytest.mark.parametrize(("precision", "dropout"), [("float32", 0.1), ("autocast", 0.0)])
def test_a_shard_map_that_depends_on_the_mesh_differs(ranks, precision, dropout):
    for report in ranks(2).run(centred_on_each_rank, precision, dropout)[1]:
        assert not report and "differs from one device" in str(report) and "have size 1" in str(report)


@on_ranks(2)
def test_correct_shard_maps_agree():
    mean = fshard.shard_map(lambda x: fshard.pmean(x.mean(), "dp"), mesh(dp=2), ROWS, Place())
    swap = fshard.shard_map(lambda x: fshard.ppermute(x, "dp", [(0, 1), (1, 0)]), mesh(dp=2), ROWS, ROWS)
    params = layers(1)["layer0"]
    assert sharded(grad(lambda p, x: mean((x @ p["w"]).sin()))).verify(params, rows(4))
    report = sharded(lambda p, x: swap(x) @ p["w"]).verify(params, rows(4))
    assert report and "between the ranks" in str(report)


@torch.library.custom_op("verify::running_sum", mutates_args=())
def running_sum(x: torch.Tensor) -> torch.Tensor:
    return x.cumsum(0)


running_sum.register_fake(torch.empty_like)


@on_ranks(2)
def test_a_wrong_rule_is_found_by_path_however_small_its_effect():
    def fn(p, x):
        return {
            "fine": x * 2,
            "count": (running_sum(x) > 0).sum(),
            "wrong": x + 1e-3 * running_sum(x),
            "n": 3,
        }

    rules = {torch.ops.verify.running_sum.default: fshard.einsum_rule("ij->ij")}
    report = sharded(fn, rules=rules).verify({}, rows(8).float())
    assert {x.path for x in report.differences if x.excess > 1} == {"result.wrong", "result.count"}


@on_ranks(2)
def test_writes_buffers_and_python_state_are_compared_and_put_back():
    norm, generator, seen = nn.BatchNorm1d(8).double(), random.Random(0), []
    norm.calls = 0

    def fn(p, x, cache):
        norm.calls += 1
        debug.callback(seen.append, x)
        p["b"].add_(norm(x).square().mean(0).detach() * norm.calls * generator.random())
        x.mul_(2)
        cache["last"] = x.sum()
        return x.log()

    params, x, cache = fshard.distribute(layers(1)["layer0"], mesh(dp=2), lambda node: None), rows(4), {}
    with pytest.warns(fshard.FshardWarning, match="traced anew"):
        report = sharded(fn).verify(params, x, cache=cache)
    assert report and "not finite, on both" in str(report), report
    paths = " ".join(x.path for x in report.differences)
    assert all(name in paths for name in ("argument p", "argument x", "cache.last", "running_mean")), paths
    torch.testing.assert_close((fshard.gather(params), x), (layers(1)["layer0"], rows(4)), rtol=0, atol=0)
    assert (norm.calls, norm.num_batches_tracked, norm.running_mean.any(), cache, seen) == (
        0,
        0,
        False,
        {},
        [],
    )
    assert generator.random() == random.Random(0).random()


@on_ranks(2)
def test_a_closed_over_optimizer_keeps_its_weights_and_gradients():
    w = nn.Parameter(torch.ones(8, dtype=torch.float64))
    optimizer = torch.optim.SGD([w], 0.1)

    def fn(p, x):
        (x @ w).square().sum().backward()
        optimizer.step()

    step = sharded(fn)
    report = step.verify({}, rows(4))
    assert report and [x.path for x in report.differences if x.path != "result"] == ["closed-over w"]
    assert w.grad is None and w.tolist() == [1] * 8
    step({}, rows(4))
    before = w.detach().clone(), w.grad.clone()
    assert step.verify({}, rows(4))
    torch.testing.assert_close((w.detach(), w.grad), before, rtol=0, atol=0)


@on_ranks(2)
def test_a_pipeline_with_dropout_agrees():
    fn = training(lambda p, x: loss(p, torch.dropout(x, 0.5, True)), 4, optim.adamw(1e-2))
    torch.manual_seed(dist.get_rank())
    params = fshard.distribute(layers(2), mesh(pp=2), staged([0, 1]))
    report = fshard.shard(fn, mesh(pp=2), staged([0, 1])).verify(
        params, optim.adamw(1e-2).init(params), rows(8)
    )
    assert report, report
