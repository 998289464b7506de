"""Small calls of every op that has a rule or a decomposition, recorded from ordinary torch code."""

import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from fshard.capture.decompositions.embeddings import (
    EMBEDDING_BAG,
    EMBEDDING_BAG_BACKWARD,
    PER_SAMPLE_WEIGHTS_BACKWARD,
)
from fshard.capture.decompositions.layers import CTC_LOSS, CTC_LOSS_BACKWARD
from fshard.kernels import (
    ATTENTION,
    ATTENTION_BACKWARD,
    ATTENTION_BIAS,
    ATTENTION_MARKS,
    LINEAR_CROSS_ENTROPY,
)
from fshard.kernels.routed import routed_linear
from rules.flex_samples import flex_attention
from rules.recording import Sample, record

aten = torch.ops.aten
Calls = Iterator[tuple[Any, ...]]  # a function, then its arguments


def x(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def data(*shape: int) -> torch.Tensor:
    return torch.rand(shape, dtype=torch.float64)


def ints(high: int, *shape: int) -> torch.Tensor:
    return torch.randint(high, shape)


def pointwise() -> Calls:
    yield lambda a, b: (a + b, a - b, torch.rsub(a, b), a * b, a / b, -a), x(3, 1, 4), x(5, 1)
    yield lambda a: (a + 2, a * 2, a / 2, aten.mul.Scalar(a, 2), aten.div.Scalar(a, 2)), data(3, 4)
    yield lambda a, b: (a // b, a.div(b, rounding_mode="floor")), ints(50, 3, 4), ints(5, 4) + 1
    yield lambda a: a.clone(), data(3, 4)
    yield lambda a: (a.double(), a.long(), a.bool(), a.half()), data(3, 4).float() * 9
    yield lambda a, b: (torch.complex(a, b).conj_physical(), torch.polar(a, b).conj()), data(3, 4), data(4)
    yield torch.where, data(3, 1) > 0.5, x(3, 4), x(4)
    yield lambda a, m: [a.masked_fill(m, v) for v in (0, 2, a[0, 0])], data(3, 4), data(4) > 0.5
    for activation in (F.elu, F.hardswish, F.hardsigmoid, F.hardtanh, F.leaky_relu, F.gelu, F.softplus):
        yield activation, x(3, 4)
    for activation in (F.mish, F.silu, F.softshrink, F.hardshrink, F.logsigmoid, torch.tanh, torch.frexp):
        yield activation, x(3, 4)
    yield F.threshold, x(3, 4), 0.1, 2.0
    yield F.prelu, x(2, 3, 4), x(3)
    yield aten.native_dropout_backward, data(3, 4), data(3, 4) > 0.5, 2.0


def experts() -> Calls:
    yield routed_linear, x(6, 4), x(3, 5, 4), ints(3, 6)


def reductions() -> Calls:
    names = "sum mean nansum prod amax amin argmax argmin var std var_mean std_mean max min"
    for name in names.split():
        yield getattr(torch, name), data(3, 4)
        yield getattr(torch, name), data(3, 4, 2), 1
    for reduce in (torch.sum, torch.mean, torch.amax, torch.logsumexp, torch.var):
        yield functools.partial(reduce, dim=(0, -1), keepdim=True), data(3, 4, 2)
    for reduce in (torch.any, torch.all, torch.sum, torch.count_nonzero):
        yield lambda a, f=reduce: (f(a), f(a, 1), f(a, (0, 2)), f(a, ())), data(3, 4, 2) > 0.2
    yield lambda a: (a.amax(0), a.amin(1), a.argmax(0), a.argmin(keepdim=True)), -ints(3, 5, 4) - 1
    yield lambda a: (a.aminmax(dim=0), a.median(1), a.nanmedian(0), a.mode(1), a.kthvalue(2, 0)), data(3, 4)
    yield lambda a: (a.histc(4), a.histc(4, 0, 1)), data(3, 4)
    for order in (2, 1, 0, 3, -1.5, torch.inf, -torch.inf):
        yield torch.linalg.vector_norm, data(3, 4) - 0.5, order, 0
    yield lambda a: (torch.linalg.vector_norm(a), a.var(0), a.mean()), torch.complex(data(3, 4), data(3, 4))
    yield lambda a: (a.sum(0), a.amax(), a.mean(), a.cumsum(0)), data()


def scans() -> Calls:
    for scan in (torch.cumsum, torch.cumprod, torch.cummax, torch.cummin, torch.logcumsumexp, torch.sort):
        yield scan, data(3, 4, 2), 1
    yield lambda a: (a.sort(stable=True), a.topk(2, 0)), data(3, 4)
    yield F.glu, x(3, 4)
    yield lambda a: (torch.fft.irfft(torch.fft.rfft(a)), torch.fft.fft(a + 0j, dim=0)), data(3, 4)
    yield torch.searchsorted, data(3, 4).cumsum(1), data(3, 5)
    yield torch.bucketize, data(3, 5), data(4).cumsum(0)


def products() -> Calls:
    yield torch.mm, data(3, 4), data(4, 5)
    yield torch.mm, data(1, 4), data(4, 1)
    yield torch.bmm, data(2, 3, 4), data(2, 4, 5)
    yield lambda a, b: (a @ b, b @ b, b.vdot(b)), data(3, 4), data(4)
    for bias in ((5,), (3, 1), ()):
        yield functools.partial(torch.addmm, beta=2, alpha=3), data(*bias), data(3, 4), data(4, 5)
    yield lambda *a: (torch.baddbmm(*a), torch.addbmm(*a)), data(5), data(2, 3, 4), data(2, 4, 5)
    yield torch.linalg.cross, data(4, 3), data(1, 3)
    a = data(3, 2, 2)
    a = a @ a.mT + torch.eye(2)
    names = "cholesky inv qr lu lu_factor eig det slogdet svd svdvals eigh eigvalsh matrix_exp"
    for name in names.split():
        yield getattr(torch.linalg, name), a
    yield torch.cholesky_inverse, a
    yield lambda a: (torch.linalg.pinv(a), torch.linalg.pinv(a, rtol=data(3) / 99)), a
    yield lambda *lu: (torch.lu_unpack(*lu), torch.linalg.lu_solve(*lu, a)), *torch.linalg.lu_factor(a)
    yield torch.linalg.householder_product, a, data(3, 2)
    yield torch.cdist, x(3, 2, 4), x(3, 5, 4)
    for solve in (torch.linalg.solve, aten.triangular_solve, torch.cholesky_solve, torch.cdist):
        yield solve, a, a + 1
    yield functools.partial(torch.linalg.solve_triangular, upper=True), a, data(3, 2, 4)


def views() -> Calls:
    for old, new in [
        ((4, 3, 2), (12, 2)),
        ((12, 2), (4, 6)),
        ((1, 6), (2, 1, 3)),
        ((6, 4), (4, 6)),
        ((), (1,)),
    ]:
        yield torch.Tensor.view, data(*old), new
    yield lambda a: (aten._unsafe_view(a, [-1]), aten.view_copy(a, [2, 6])), data(3, 4)
    yield lambda a: (a.squeeze(), a.squeeze(1), a.squeeze((0, 1)), a.unsqueeze(1)), data(3, 1, 2)
    yield lambda a: (a.permute(2, 0, 1), a.transpose(0, 2), a[0].t(), a[0, 0].t()), data(3, 4, 2)
    yield torch.Tensor.expand, data(3, 1, 1), (2, -1, 4, 1)
    yield lambda a: (a.unfold(1, 2, 2), a.diagonal(1, 0, 2), a.diag_embed(0, 0, 2)), x(3, 5, 4)
    yield torch.diagonal_scatter, data(3, 3, 4), data(4, 3)
    yield lambda a: torch.view_as_real(torch.view_as_complex(a)), data(3, 4, 2)
    yield lambda a: (a.view(torch.int64), a.view(torch.int32)), data(3, 4)


def factories() -> Calls:
    yield torch.full, (3, 4), 2
    for bounds in ((5,), (2, 7), (9, -4, -3), (0.5, 2, 0.3)):
        yield torch.arange, *bounds


def slices() -> Calls:
    for window in (
        slice(1, -1),
        slice(4, 8),
        slice(-8, None),
        slice(1, None, 3),
        slice(0, 7, 2),
        slice(0, 0),
    ):
        yield lambda a, w=window: a[:, w], x(3, 12)
    yield lambda a: (a[1], a[:, -1]), x(3, 4, 2)
    yield lambda a, b: (a.slice_scatter(b, 0, 3), a.slice_scatter(b, 0, 1, None, 2)), data(6, 2), data(3, 2)
    yield torch.select_scatter, data(3, 4, 2), data(3, 2), 1, -1
    yield torch.cat, [data(3, 4), data(3, 8), data(0), data(3, 0)], 1
    yield torch.cat, [data(3, 4), ints(5, 2, 4)]
    yield lambda a: (a.split(3), a.split(4), a.split([3, 0, 6]), a.unbind(1)), data(9, 2)
    yield lambda a: (a.unsafe_split(3), a.unsafe_split_with_sizes([2, 4])), data(6, 2)
    yield torch.stack, [data(3, 4), data(3, 4)], 1
    yield lambda a: (F.pad(a, (1, 2)), F.pad(a, (0, 0, 1, -1), value=2.0)), data(3, 4)
    yield (
        lambda a: (a.flip(0), a.roll(1, 1), a.roll(2), a.repeat(2, 1, 3, 2), a.tril(), a.triu(1)),
        data(3, 4, 2),
    )


def indexing() -> Calls:
    rows, columns = ints(10, 3, 1) - 5, ints(4, 2)
    for index in ((rows,), (rows, slice(None), columns), (slice(None), rows % 3, columns)):
        yield lambda a, i=index: a[i], data(5, 3, 4)
    yield lambda a: a[rows, columns], data(5, 4) > 0.5
    yield aten._unsafe_index, data(3, 4), [None, columns]
    for put in (aten.index_put, aten._unsafe_index_put):
        yield put, data(5, 3, 4), [rows, None, columns], data(3, 1, 3), True
    yield aten.index_put, data(3, 5), [None, torch.tensor([-1, 0, 2])], data(3, 3)
    yield aten.index_put, data(3, 4, 2), [data(3, 4) > 0.5], data()
    yield torch.gather, x(3, 5), 1, ints(5, 3, 4)
    yield torch.gather, x(4, 5), 1, ints(5, 3, 4)
    a, distinct = data(3, 5), data(3, 5).argsort()[:, :2]
    for source in (data(3, 2), 2.0):
        yield lambda s: (a.scatter(1, distinct, s), aten.scatter(a, 1, distinct, s, reduce="add")), source
    yield torch.scatter_reduce, a, 1, ints(5, 3, 4), data(3, 4), "mean"
    yield torch.index_select, x(3, 5, 2), 1, ints(5, 4)
    yield torch.index_add, a, 1, ints(5, 4), data(3, 4)
    yield torch.index_copy, a, 1, distinct[0], data(3, 2)
    yield torch.index_reduce, a, 1, ints(5, 4), data(3, 4), "amax"
    yield lambda i: (a.index_fill(1, i, 2.0), a.index_fill(1, i, a[0, 0])), torch.tensor([-1, 1])
    for options in ({}, {"padding_idx": 4}, {"scale_grad_by_freq": True}):
        yield functools.partial(F.embedding, **options), torch.arange(12).view(3, 4) * 2 % 7, x(7, 3)


def bags() -> Calls:
    table = ints(3, 7, 3).double() - 2  # with ties, and no maximum above an empty bag's zero
    matrix = torch.tensor([[5, 0, 6, 2], [4, 4, 4, 4], [3, 1, 4, 0]])
    for indices, offsets in ((matrix, None), (matrix.view(-1).int(), torch.tensor([0, 4, 4, 7, 12]).int())):
        grad, scales = data(len(indices if offsets is None else offsets), 3), data(*indices.shape)
        for padding in (-1, 4):
            for mode in range(3):
                yield EMBEDDING_BAG, table, indices, offsets, None, mode, padding
            yield EMBEDDING_BAG_BACKWARD, grad, indices, offsets, None, 7, padding < 0, padding
        yield EMBEDDING_BAG, table, indices, offsets, scales, 0, 4
        yield EMBEDDING_BAG_BACKWARD, grad, indices, offsets, scales, 7, False, -1
        yield PER_SAMPLE_WEIGHTS_BACKWARD, grad, table, indices, offsets, 4


def segments() -> Calls:
    lengths = torch.tensor([[3, 0, 4], [1, 5, 1]])
    for reduce in ("sum", "mean", "max", "min", "prod"):
        reduced = functools.partial(torch.segment_reduce, reduce=reduce)
        tied = (ints(2, 2, 7, 3).double() + 1).requires_grad_()
        yield functools.partial(reduced, lengths=lengths, axis=1), tied
        yield functools.partial(reduced, offsets=torch.tensor([1, 4, 4, 6]), initial=0.5), x(7, 2)


def norms() -> Calls:
    masked = data(3, 5).masked_fill(torch.arange(5) > 1, -torch.inf).requires_grad_()
    for scores in (x(3, 5), masked, x(3, 5).float() * 100):
        yield lambda a: (a.softmax(1), a.log_softmax(1), aten._safe_softmax(a, 1)), scores
    yield F.layer_norm, x(3, 2, 4), (4,), x(4), x(4)
    yield F.layer_norm, x(3, 2, 4), (2, 4)
    yield F.group_norm, x(3, 6, 2), 3, x(6), x(6)
    for training in (False, True):
        yield F.batch_norm, x(3, 4, 2), data(4), data(4), x(4), x(4), training


def losses() -> Calls:
    labels = torch.tensor([1, -100, 4, 0, -100, 4])
    for reduction in ("none", "mean", "sum"):
        for loss in (F.mse_loss, F.smooth_l1_loss, F.huber_loss, F.soft_margin_loss, F.binary_cross_entropy):
            yield functools.partial(loss, reduction=reduction), data(3, 4).requires_grad_(), data(3, 4)
        logits = functools.partial(
            F.binary_cross_entropy_with_logits, reduction=reduction, pos_weight=data(4)
        )
        yield logits, data(3, 4), data(3, 4), data(3, 1)
        nll = functools.partial(F.nll_loss, reduction=reduction)
        yield nll, x(6, 5), labels
        yield functools.partial(nll, ignore_index=4), x(6, 5), labels.clamp(min=0), data(5)
        yield nll, x(3, 5, 2, 1), labels.view(3, 2, 1), data(5)


def ctc() -> Calls:
    lengths = torch.tensor([6, 4, 5, 2]), torch.tensor([1, 3, 0, 2])
    operands = data(6, 4, 5).log_softmax(-1), ints(4, 4, 4) + 1, *lengths
    yield CTC_LOSS, *operands, 0, True
    yield CTC_LOSS_BACKWARD, data(4), *operands, *CTC_LOSS(*operands, 0, True), 0, True


def checks() -> Calls:
    yield aten._assert_async, torch.tensor(True)
    yield aten._assert_async, torch.tensor(True), "a message"


def convolutions() -> Calls:
    yield F.conv2d, x(3, 2, 4, 4), x(4, 2, 3, 3), x(4), 2, 1
    yield F.conv1d, x(3, 3, 5), x(4, 3, 2)
    yield F.conv_transpose1d, x(3, 3, 5), x(3, 4, 2)
    yield functools.partial(F.conv1d, groups=3), x(2, 6, 5), x(12, 2, 2), x(12)
    yield functools.partial(F.conv1d, groups=4), x(2, 4, 5), x(4, 1, 2), x(4)
    yield functools.partial(F.conv_transpose1d, groups=2), x(2, 4, 5), x(4, 3, 2), x(6)
    for n, smooth in ((1, ["linear"]), (2, ["bilinear", "bicubic"]), (3, ["trilinear"])):
        image = x(2, 3, *[3] * n)
        for mode in ("nearest", "nearest-exact", *smooth):
            yield F.interpolate, image, 4, None, mode
        for mode in ("reflect", "replicate"):
            yield F.pad, image, (1, 1) * n, mode
        if n > 1:
            for pool in ("avg_pool", "max_pool", "adaptive_avg_pool", "adaptive_max_pool"):
                yield getattr(F, f"{pool}{n}d"), image, 2
            yield (
                getattr(F, f"max_unpool{n}d"),
                *getattr(F, f"max_pool{n}d")(image, 3, return_indices=True),
                3,
            )
            yield functools.partial(F.grid_sample, align_corners=False), image, x(2, *[2] * n, n)
    for mode in ("bilinear", "bicubic"):
        yield functools.partial(F.interpolate, size=2, mode=mode, antialias=True), x(2, 3, 4, 4)
    yield F.pixel_shuffle, x(3, 4, 2, 2), 2
    yield F.unfold, x(3, 2, 3, 3), 2


def attention() -> Calls:
    attend = F.scaled_dot_product_attention
    for mask in (None, data(3, 5), data(2, 1, 3, 5), data(1, 3, 3, 5)):
        yield attend, x(2, 3, 3, 4), x(2, 3, 5, 4), x(2, 3, 5, 4), mask
    for heads in (3, 1):
        grouped = functools.partial(attend, is_causal=True, enable_gqa=True)
        yield grouped, x(2, 6, 3, 4), x(2, heads, 3, 4), x(2, heads, 3, 4)
    flags, order = data(2, 1, 1, 3) > -1, torch.arange(3).repeat(2, 3, 1, 1)
    flags[:, :, :, 1] = False
    yield ATTENTION_BIAS, [flags], [order.mT], [order], ["ge"], False, torch.float64
    yield ATTENTION_MARKS, [order.mT], [order]
    marks = ints(2, 2, 6, 1, 6)
    for heads, *mask in ((6, None, None), (3, None, None), (3, data(2, 1, 1, 3), None), (3, None, marks)):
        operands = data(2, 6, 3, 4), data(2, heads, 3, 4), data(2, heads, 3, 4), *mask
        options = 0.0, True, None, ["cpu", "cpu"], [] if mask[1] is None else ["eq"], [-1, -1], 2
        yield ATTENTION, *operands, *options
        yield ATTENTION_BACKWARD, data(2, 6, 3, 4), *operands, *ATTENTION(*operands, *options), *options


def output_loss() -> Calls:
    for bias, cap in ((None, None), (data(7), 2.0)):
        operands = data(6, 4), data(7, 4), bias, ints(7, 6), data(6), data(6)
        yield LINEAR_CROSS_ENTROPY, *operands, -100, 0.5, cap, 0.5, 4, [*[True] * 4, bias is not None]


FAMILIES: list[Callable[[], Calls]] = [
    *(pointwise, reductions, scans, products, experts, views, factories, slices),
    *(indexing, bags, segments, norms, losses, ctc, checks, convolutions, attention, output_loss),
    flex_attention,
]


@functools.cache
def samples() -> dict[Any, list[Sample]]:
    """By op, one for each signature."""
    found: dict[Any, dict[str, Sample]] = defaultdict(dict)
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        for family in FAMILIES:
            for function, *args in family():
                for sample in record(function, *args):
                    found[sample.op].setdefault(sample.signature(), sample)
    return {op: list(calls.values()) for op, calls in found.items()}
