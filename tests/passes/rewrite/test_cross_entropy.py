"""A linear layer and its cross-entropy become one chunked op, where that gives the same result."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, grad_and_value

import fshard
from support import gathers_the_batch
from support.kernels import at_any_size, watching
from support.pool import mesh

CLASSES, WIDTH = 23, 8


def logits_of(p, batch):
    return F.linear(batch["x"] @ p["mix"], p["head"])


def loss(logits, batch, **options):
    return F.cross_entropy(logits.flatten(0, 1), batch["y"].flatten(), **options)


def shifted(p, batch):
    logits = logits_of(p, batch)[..., :-1, :].contiguous()
    return F.cross_entropy(logits.view(-1, CLASSES), batch["y"][..., 1:].reshape(-1))


def by_sequence(p, batch):
    """As in preference tuning: each token's gradient depends on the loss."""
    scores = loss(logits_of(p, batch), batch, reduction="none").view(batch["y"].shape).sum(1)
    return F.logsigmoid(scores[0] - scores[1:]).mean()


def two_heads(p, batch):
    return loss(logits_of(p, batch), batch) * loss(F.linear(batch["x"], p["head"]), batch)


def scaled_gradient(p, batch):
    logits = logits_of(p, batch)
    return loss(logits * 0.25 + logits.detach() * 0.75, batch)


def also_regularized(p, batch):
    logits = logits_of(p, batch)
    return loss(logits, batch) + 1e-2 * logits.logsumexp(-1).square().mean()


CHUNKED = {
    "mean": lambda p, b: loss(logits_of(p, b), b),
    "sum": lambda p, b: loss(logits_of(p, b), b, reduction="sum") / (b["y"] >= 0).sum(),
    "weighted tokens": lambda p, b: (
        loss(logits_of(p, b), b, reduction="none") * b["x"][..., 0].flatten()
    ).sum(),
    "weighted classes": lambda p, b: loss(logits_of(p, b), b, weight=p["bias"].detach().abs()),
    "smoothed": lambda p, b: loss(logits_of(p, b), b, label_smoothing=0.1),
    "bias": lambda p, b: loss(F.linear(b["x"] @ p["mix"], p["head"], p["bias"]), b),
    "capped": lambda p, b: loss(torch.tanh(logits_of(p, b) / 3) * 3, b),
    "scaled": lambda p, b: loss(logits_of(p, b) * 0.3, b),
    "frozen head": lambda p, b: loss(F.linear(b["x"] @ p["mix"], p["head"].detach()), b),
    "head alone": lambda p, b: loss(F.linear(b["x"], p["head"]), b),
    "tied": lambda p, b: loss(F.linear(F.embedding(b["y"].clamp_min(0), p["head"]) @ p["mix"], p["head"]), b),
    "matmul": lambda p, b: loss(b["x"] @ p["mix"] @ p["head"].t(), b),
    "a class ignored": lambda p, b: F.cross_entropy(
        logits_of(p, b).flatten(0, 1), b["y"].flatten().abs() % 4, ignore_index=2
    ),
    "shifted": shifted,
    "by sequence": by_sequence,
    "two heads": two_heads,
}
if hasattr(F, "linear_cross_entropy"):
    CHUNKED["torch's own"] = lambda p, b: F.linear_cross_entropy(
        (b["x"] @ p["mix"]).flatten(0, 1), p["head"], b["y"].flatten()
    )
KEPT = {"also regularized": also_regularized, "scaled gradient": scaled_gradient}


def arguments(dtype=torch.float64, rows=4):
    torch.manual_seed(0)
    params = {
        "mix": torch.randn(WIDTH, WIDTH) / 2,
        "head": torch.randn(CLASSES, WIDTH),
        "bias": torch.randn(CLASSES),
    }
    labels = torch.randint(CLASSES, (rows, 7))
    labels[0, 2:], labels[-1, :1] = -100, -100
    return {k: x.to(dtype) for k, x in params.items()}, {
        "x": torch.randn(rows, 7, WIDTH).to(dtype),
        "y": labels,
    }


def run(fn, axes, args, dim=0):
    """The result, and how many rows of logits were ever held."""
    policy = fshard.path_policy({"head": fshard.Place(tp=fshard.Shard(dim))} if "tp" in axes else {})
    with at_any_size():
        step = fshard.shard(fn, mesh(**axes), policy)
        plan = step.plan(*args)
        step(*args)
    with watching() as seen:
        result = step(*args)
    assert not plan.fallbacks
    return fshard.gather(result), seen, plan


def holds_logits(seen):
    return any("log_softmax" in str(op) for op, *_ in seen)


def check_all(axes, dim):
    for name, fn in (CHUNKED | KEPT).items():
        args = arguments()
        result, seen, _ = run(grad_and_value(fn), axes, args, dim)
        torch.testing.assert_close(
            result, grad_and_value(fn)(*args), msg=lambda text, name=name: f"{name}: {text}"
        )
        if "tp" not in axes and torch.distributed.get_rank() == 0:  # the last may have no rows
            assert holds_logits(seen) == (name in KEPT), name
            wide = [
                x for *_, x in seen if isinstance(x, torch.Tensor) and x.ndim == 2 and x.shape[1] == CLASSES
            ]
            assert name in KEPT or all(len(x) <= 5 for x in wide if len(x) != WIDTH), name


@gathers_the_batch
@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "axes", "dim"),
    [(1, {"dp": 1}, 0), (3, {"dp": 3}, 0), (3, {"tp": 3}, 0), (2, {"tp": 2}, 1), (4, {"dp": 2, "tp": 2}, 0)],
    ids=str,
)
def test_every_form_matches_one_device(ranks, size, axes, dim):
    ranks(size).run(check_all, axes, dim)


def check_precision(axes):
    def upcast(p, batch):
        logits = logits_of({k: x.bfloat16() for k, x in p.items()}, {"x": batch["x"].bfloat16()})
        return loss((torch.tanh(logits / 30) * 30).float(), batch)

    def autocast(p, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return CHUNKED["bias"](p, batch)

    for fn, tolerance in (
        (CHUNKED["smoothed"], 1e-5),
        (CHUNKED["capped"], 1e-5),
        (upcast, 3e-2),
        (autocast, 3e-2),
    ):
        args = arguments(torch.float32)
        result, seen, _ = run(grad_and_value(fn), axes, args)
        torch.testing.assert_close(result, grad_and_value(fn)(*args), rtol=tolerance, atol=tolerance / 4)
        assert not holds_logits(seen) and any("fused" in str(op) for op, *_ in seen)


@pytest.mark.parametrize("axes", [{"dp": 2}, {"tp": 2}], ids=str)
def test_the_fused_kernels_in_single_and_half_precision(ranks, axes):
    ranks(2).run(check_precision, axes)


def products(fn):
    """The rows of the matmuls that make logits or read their gradient, for 28 tokens."""
    _, seen, _ = run(fn, {"dp": 1}, arguments())
    matmuls = [args[-2:] for op, args, *_ in seen if op.overloadpacket.__name__ in ("mm", "matmul", "addmm_")]
    return sum(a.numel() * b.shape[1] for a, b in matmuls if CLASSES in (*a.shape, *b.shape)) / (
        28 * WIDTH * CLASSES
    )


def check_products():
    assert products(CHUNKED["mean"]) == 1
    assert products(grad_and_value(CHUNKED["mean"])) == 3
    assert products(grad(CHUNKED["weighted tokens"])) == 3
    assert products(grad(CHUNKED["frozen head"])) == 2
    assert products(grad_and_value(by_sequence)) == 4


def test_no_matmul_is_repeated_unless_the_gradient_needs_the_loss(ranks):
    ranks(1).run(check_products)


def check_edges():
    fn = CHUNKED["mean"]

    def with_logits(p, batch):
        return fn(p, batch), logits_of(p, batch)

    def second_order(p, batch):
        return sum(g.square().sum() for g in grad(fn)(p, batch).values())

    def with_autograd(p, batch):
        leaves = [p[name].requires_grad_() for name in ("mix", "head")]
        return torch.autograd.grad(fn(p, batch), leaves)

    def quantized(p, batch):
        return loss(logits_of(p, batch).to(torch.float8_e4m3fn).double(), batch)

    steps = [
        quantized,
        grad(with_logits, has_aux=True),
        grad(second_order),
        with_autograd,
        fshard.accumulate(grad_and_value(fn), 2),
    ]
    for step, kept in zip(steps, (True, True, True, False, False), strict=True):
        result, seen, _ = run(step, {"dp": 3}, arguments(rows=6))
        torch.testing.assert_close(result, step(*arguments(rows=6)))
        assert holds_logits(seen) == kept
    for params, batch in (arguments(rows=2), arguments(rows=2)):  # a rank has no rows; then no label counts
        result, _, _ = run(grad_and_value(fn), {"dp": 3}, (params, batch))
        torch.testing.assert_close(result, grad_and_value(fn)(params, batch), equal_nan=True)
        batch["y"].fill_(-100)
        result, _, _ = run(grad_and_value(fn), {"dp": 3}, (params, batch))
        torch.testing.assert_close(result, grad_and_value(fn)(params, batch), equal_nan=True)


def test_other_readers_second_derivatives_microbatches_and_empty_ranks(ranks):
    ranks(3).run(check_edges)


def check_bad_label(axes):
    params, batch = arguments()
    for label in (CLASSES, -1):
        batch["y"][-1, -1] = label
        with pytest.raises((IndexError, fshard.FshardError), match=f"Target {label} is out of bounds"):
            run(grad(CHUNKED["mean"]), axes, (params, batch))


@pytest.mark.parametrize("axes", [{"dp": 2}, {"tp": 2}], ids=str)
def test_a_label_out_of_range_raises_on_every_rank(ranks, axes):
    ranks(2).run(check_bad_label, axes)


def test_a_split_vocabulary_moves_no_logits_and_no_weight():
    params = {"head": torch.empty(8192, 64, device="meta"), "mix": torch.empty(64, 64, device="meta")}
    batch = {
        "x": torch.empty(2, 1024, 64, device="meta"),
        "y": torch.empty(2, 1024, dtype=torch.int64, device="meta"),
    }
    policy = fshard.path_policy({"head": fshard.Place(tp=fshard.Shard(0))})
    plan = fshard.shard(grad_and_value(CHUNKED["mean"]), fshard.abstract_mesh(tp=4), policy).plan(
        params, batch
    )
    assert [(c.kind, c.nbytes) for c in plan.collectives] == [
        *[("all_gather", 4 * 2 * 256 * 4)] * 8,
        ("all_reduce", 64 * 64 * 4),
    ]
    assert plan.peak_bytes < 2048 * 2048 * 4 / 2  # half of a rank's logits


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="needs torch 2.13")
def test_torchs_chunked_form_works_under_torch_func(ranks):
    ranks(2).run(check_torchs_chunked_form)


def check_torchs_chunked_form():
    def chunked(p, batch):
        x, options = (batch["x"] @ p["mix"]).flatten(0, 1), torch.nn.LinearCrossEntropyOptions()
        return F.linear_cross_entropy(x, p["head"], batch["y"].flatten(), options=options)

    result, seen, _ = run(grad_and_value(chunked), {"dp": 2}, arguments())
    torch.testing.assert_close(result, grad_and_value(CHUNKED["mean"])(*arguments()))
    assert not holds_logits(seen)
