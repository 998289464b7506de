"""Every decomposition computes what its op does, out of ops that have rules."""

import pytest
import torch

from fshard.capture import is_replaced
from fshard.compat.ops import torch_decomposition
from fshard.rules import own_decomposition, rule_for
from fshard.rules.base import leaves
from fshard.rules.decompositions import DECOMPOSITIONS
from rules.recording import Sample, record
from rules.samples import samples

aten = torch.ops.aten
NAN, INF = float("nan"), float("inf")


def assert_decomposed(sample: Sample, **tolerance) -> None:
    pairs = zip(leaves(sample.run(own_decomposition(sample.op))), leaves(sample.run()), strict=True)
    compared = [
        (got, want) for got, want in pairs if got is not None
    ]  # a kernel may return what wasn't asked
    assert compared
    for got, want in compared:
        torch.testing.assert_close(got, want, equal_nan=True, **tolerance)


@pytest.mark.parametrize(
    "op", [op for op in sorted(DECOMPOSITIONS, key=str) if "rms" not in str(op)], ids=str
)
def test_decomposition_matches_its_op(op):
    applicable = [sample for sample in samples()[op] if sample.run(DECOMPOSITIONS[op]) is not NotImplemented]
    assert applicable
    for sample in applicable:
        assert_decomposed(sample)
        made = record(DECOMPOSITIONS[op], *sample.args, **sample.kwargs)
        assert all(rule_for(call.op) or torch_decomposition(call.op) or is_replaced(call.op) for call in made)
        assert sample.signature() not in [call.signature() for call in made if call.op is op]


def test_rms_norm_decompositions_match_autograd():
    x, weight, grad = (torch.randn(shape, dtype=torch.float64) for shape in ((3, 4), (4,), (3, 4)))
    want, pull = torch.func.vjp(lambda x, w: torch.nn.functional.rms_norm(x, (4,), w, 1e-6), x, weight)
    got, rstd = own_decomposition(aten._fused_rms_norm.default)(x, [4], weight, 1e-6)
    grads = own_decomposition(aten._fused_rms_norm_backward.default)(grad, x, [4], rstd, weight, [True, True])
    torch.testing.assert_close((got, *grads), (want, *pull(grad)))


def test_half_precision_sums_do_not_overflow():
    x = torch.full((4096, 2), 100.0, dtype=torch.float16)
    assert_decomposed(Sample(aten.mean.default, (x,), {}))
    assert_decomposed(Sample(aten.linalg_vector_norm.default, (x,), {}))
    assert_decomposed(Sample(aten.mse_loss.default, (x, x * 0), {}))
    loss, count = own_decomposition(aten.nll_loss_forward.default)(x, torch.arange(4096) % 2, None, 1, 0)
    assert (loss.item(), count.item(), loss.dtype) == (-100, 2048, torch.float16)


def test_variance_is_stable_far_from_zero():
    assert_decomposed(Sample(aten.var.correction, (torch.arange(64.0) + 1e6,), {}))


@pytest.mark.parametrize(
    "op", [aten.max.dim, aten.min.dim, aten.argmax.default, aten.argmin.default], ids=str
)
def test_extremes_take_the_first_tie_and_any_nan(op):
    assert_decomposed(Sample(op, (torch.tensor([[1, 3, 3, 1], [2, NAN, 5, NAN], [-INF] * 4]), 1), {}))


def test_logsumexp_of_infinities():
    assert_decomposed(
        Sample(aten.logsumexp.default, (torch.tensor([[-INF, -INF], [INF, 0], [900, 0]]), [1]), {})
    )


def test_decompositions_lead_back_to_ops_with_rules():
    x, rows = torch.rand(3, 4), torch.rand(3)
    pending = [Sample(aten.addr.default, (x, rows, x[0]), {}), Sample(aten.rot90.default, (x,), {})]
    while pending:
        sample = pending.pop()
        if not rule_for(sample.op):
            formula = torch_decomposition(sample.op)
            torch.testing.assert_close(sample.run(formula), sample.run())
            pending += record(formula, *sample.args, **sample.kwargs)
