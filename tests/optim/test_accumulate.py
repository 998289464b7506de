import contextlib
from collections import Counter

import pytest
import torch
from torch.func import grad, grad_and_value, vmap

import fshard
from fshard import Wrap, accumulate
from fshard.passes.lower import lower
from fshard.passes.lower.memory import lifetimes
from fshard.trees import flatten
from support import mesh


def problem(rows, width=6):
    torch.manual_seed(0)
    params = {name: {"w": torch.randn(width, width) / 3, "b": torch.randn(width)} for name in "abc"}
    mask = (torch.arange(rows) % 3 != 1).float()
    return params, {"x": torch.randn(rows, width), "mask": mask, "gain": torch.tensor(2.0), "power": 2}


def errors(params, batch):
    x = batch["x"]
    for layer in params.values():
        x = (x @ layer["w"] + layer["b"]).tanh()
    return batch["gain"] * x.pow(batch["power"]).sum(1)


def mean_loss(params, batch):
    return errors(params, batch).mean()


def masked_loss(params, batch):
    return (errors(params, batch) * batch["mask"]).sum() / count(batch)


def count(batch):
    return batch["mask"].sum()


LOSSES = {"rows": (mean_loss, None), "masked": (masked_loss, count)}


def accumulated(kind, n):
    loss, weight = LOSSES[kind]
    return accumulate(grad_and_value(loss), n, weight)


def layers(strategy):
    return fshard.path_policy({"*": Wrap(strategy)})


@pytest.mark.parametrize("kind", LOSSES)
@pytest.mark.parametrize("n", [1, 2, 3, 20])
def test_it_equals_the_whole_batch(kind, n):
    torch.testing.assert_close(
        accumulated(kind, n)(*problem(7)), grad_and_value(LOSSES[kind][0])(*problem(7))
    )


def test_weights_of_zero_add_nothing():
    x = torch.tensor([torch.nan, 4.0])
    for weight in (lambda x: x.isfinite().sum(), lambda x: int(x.isfinite())):
        assert accumulate(lambda _, x: x.mean(), 2, weight)(None, x) == 4
        assert accumulate(lambda _, x: x.mean(), 2, weight)(None, x[:1]) == 0


def test_other_results_are_averaged_or_kept():
    def fn(_, x):
        return {
            "largest": x.max(),
            "half": x.bfloat16().mean(),
            "float": float(x[0]),
            "name": "a",
            "no": None,
        }

    result = accumulate(fn, 2, lambda x: torch.tensor(1))(None, torch.arange(4))
    assert result == {"largest": 2.5, "half": 1.5, "float": 0.5, "name": "a", "no": None}
    assert result["half"].dtype == torch.bfloat16


@pytest.mark.parametrize("n", [0, -1, 2.0, True, None])
def test_a_bad_count_is_refused(n):
    with pytest.raises(ValueError, match="number of microbatches"):
        accumulate(mean_loss, n)


def test_what_cannot_be_split_or_averaged_is_named():
    x = torch.ones(3)
    with pytest.raises(ValueError, match=r"batch\.a has 3, batch\.b has 2"):
        accumulate(mean_loss, 2)(None, {"a": x, "b": x[:2]})
    with pytest.raises(ValueError, match="there are none"):
        accumulate(mean_loss, 2)(None, x[0])
    with pytest.raises(ValueError, match=r"result\.y, which is shape \(2,\)"):
        accumulate(lambda _, x: {"y": x}, 2)(None, x)
    with pytest.raises(ValueError, match="0-d tensor"):
        accumulate(mean_loss, 2, lambda x: x)(None, x)


def check_sharded(strategy):
    def under_transforms(params, batch):
        loss = accumulate(masked_loss, 2, count)
        return grad(loss)(params, batch), vmap(lambda g: loss(params, batch | {"gain": g}))(torch.arange(3.0))

    steps = [(accumulated(kind, n), rows) for kind in LOSSES for n, rows in [(3, 12), (3, 7), (5, 2)]]
    for step, rows in [*steps, (under_transforms, 8)]:
        got = fshard.shard(step, mesh(dp=2), layers(strategy))(*problem(rows))
        torch.testing.assert_close(fshard.gather(got), step(*problem(rows)))


@pytest.mark.parametrize("strategy", ["full_shard", "shard_grad_op", "no_shard"])
def test_sharded_values_match(ranks, strategy):
    ranks(2).run(check_sharded, strategy)


@pytest.mark.parametrize("kind", LOSSES)
@pytest.mark.parametrize(
    ("strategy", "reduction", "times"),
    [
        ("full_shard", "reduce_scatter", 12),
        ("shard_grad_op", "reduce_scatter", 3),
        ("no_shard", "all_reduce", 3),
    ],
)
def test_only_full_shard_reduces_each_microbatch_and_no_rows_move(kind, strategy, reduction, times):
    step = fshard.shard(accumulated(kind, 4), fshard.abstract_mesh(dp=2), layers(strategy))
    plan = step.plan(*problem(16, width=32))
    large = Counter(c.kind for c in plan.collectives if c.nbytes > 64)
    assert large[reduction] == times
    assert all(c.unit is not None for c in plan.collectives if c.kind != "all_reduce" or c.nbytes > 64)
    assert not plan.fallbacks


def peak_bytes(kind, strategy, n):
    """With microbatches of one size, leaving out the arguments."""
    step = fshard.shard(accumulated(kind, n), fshard.abstract_mesh(dp=2), layers(strategy))
    program = lower(step._traces.scheduled(*flatten((problem(64 * n, width=64), {}))).schedule, (0,))
    spans = [(var.nbytes, *span) for var, span in lifetimes(program).items() if var not in program.inputs]
    return max(sum(size for size, first, last in spans if first <= at <= last) for _, at, _ in spans)


@pytest.mark.parametrize("kind", LOSSES)
@pytest.mark.parametrize("strategy", ["full_shard", "shard_grad_op", "no_shard"])
def test_memory_does_not_grow_with_the_microbatches(kind, strategy):
    assert peak_bytes(kind, strategy, 9) < 1.05 * peak_bytes(kind, strategy, 3)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_a_microbatch_can_be_viewed_as_its_batch_can_and_writes_reach_the_batch(mode):
    def fn(scale, batch):
        assert batch[0] is batch[1]
        return scale * batch[0].view(-1).add_(1).sum()

    with mode():
        labels = torch.arange(12.0).view(6, 2)
        assert accumulate(fn, 3)(1.0, (labels, labels)) == 78 / 3
        assert torch.equal(labels, torch.arange(1.0, 13).view(6, 2))


def test_microbatches_of_two_views_of_one_tensor_see_each_others_writes():
    x = torch.ones(4, 2)
    assert accumulate(lambda _, batch: (batch[0].zero_() + batch[1]).sum(), 2)(None, (x, x.view(4, 2))) == 0
