"""Rules for ops that work along dimensions: reductions, scans, sorts and softmax."""

import math

import torch
from torch import Tensor
from torch.distributed.tensor import Partial, Shard

from fshard.manual import pmax, psum
from fshard.rules.base import Handler, OpInfo, Rule, Strategy, named, named_local, results
from fshard.rules.build import (
    MAX,
    MIN,
    SUM,
    Family,
    Strategies,
    along,
    aten_set,
    linear,
    strategy,
    uniform,
    unstrided,
    widened,
    wrap,
)

_EMPTY_MEANS_NONE = aten_set("any.dims all.dims")


def _reduced(info: OpInfo) -> list[int]:
    dims, ndim = named(info).get("dim"), info.inputs[0].ndim
    if dims is None or not (isinstance(dims, int) or dims or info.op in _EMPTY_MEANS_NONE):
        return list(range(ndim))
    return wrap(dims, ndim) if ndim else []


def _kept_dims(info: OpInfo) -> Strategies:
    reduced, ndim = _reduced(info), info.inputs[0].ndim
    keepdim = results(info)[0].ndim == ndim
    for position, dim in enumerate(dim for dim in range(ndim) if dim not in reduced):
        yield uniform(info, Shard(dim), Shard(dim if keepdim else position))


def _leaving(*pending: Partial) -> Rule:
    """Returns the rule of a reduction whose outputs are these reductions of the pieces' results."""

    def rule(info: OpInfo) -> Strategies:
        yield from _kept_dims(info)
        dtype, kind = results(info)[0].dtype, pending[0].reduce_op
        if (dtype == torch.bool and kind in ("sum", "product")) or (dtype.is_complex and kind != "sum"):
            return
        for dim in _reduced(info):
            yield strategy(info, pending, self=Shard(dim))

    return rule


def _sum(info: OpInfo) -> Strategies:
    yield from _leaving(SUM)(info)
    yield from linear(info)


def _mean(info: OpInfo) -> Strategies:
    yield from _kept_dims(info)
    yield from linear(info)


def _extreme(kind: Partial) -> Rule:
    return lambda info: [*_leaving(kind)(info), uniform(info, kind)]


def _all(info: OpInfo) -> Strategies:
    yield from _leaving(MIN)(info)
    if info.inputs[0].dtype == torch.bool:
        yield uniform(info, MIN)


def _histogram(info: OpInfo) -> Strategies:
    """Splits any dimension, unless the bounds are equal: then the bins depend on all the data."""
    args = named(info)
    if args["min"] != args["max"]:
        yield from (uniform(info, Shard(dim), SUM) for dim in range(info.inputs[0].ndim))


REDUCTIONS = Family(
    rules={
        "histc": _histogram,
        "sum sum.dim_IntList": _sum,
        "mean mean.dim": _mean,
        "nansum count_nonzero count_nonzero.dim_IntList": _leaving(SUM),
        "prod prod.dim_int": _leaving(Partial("product")),
        "amax max": _extreme(MAX),
        "amin min": _extreme(MIN),
        "aminmax": _leaving(MIN, MAX),
        "any any.dim any.dims": _leaving(MAX),
        "all all.dim all.dims": _all,
        "var.correction std.correction var_mean.correction std_mean.correction": _kept_dims,
        "linalg_vector_norm logsumexp argmax argmin max.dim min.dim": _kept_dims,
        "median.dim nanmedian.dim mode kthvalue": _kept_dims,
    }
)


def _cumsum(info: OpInfo) -> Strategies:
    yield from along("dim")(info)
    yield from linear(info)


def _search(info: OpInfo) -> Strategies:
    """Splits the values, and with them the leading dimensions that the sorted sequence shares."""
    args = named(info)
    shared = args["sorted_sequence"].ndim - 1 if "sorted_sequence" in args else 0
    for dim in range(results(info)[0].ndim):
        yield uniform(info, Shard(dim)) if dim < shared else strategy(info, Shard(dim), self=Shard(dim))


SCANS = Family(
    rules={
        "cumsum": _cumsum,
        "cumprod cummax cummin logcumsumexp sort sort.stable topk glu glu_backward": along("dim"),
        "_fft_c2c _fft_r2c _fft_c2r": along("dim"),
        "searchsorted.Tensor bucketize.Tensor": _search,
    },
    lowerings={"searchsorted.Tensor bucketize.Tensor": unstrided},
)


def _softmax_rule(handler: Handler) -> Rule:
    def rule(info: OpInfo) -> Strategies:
        yield from along("dim")(info)
        if ndim := info.inputs[0].ndim:
            split = Shard(*wrap(named(info)["dim"], ndim))
            yield Strategy((split,) * len(info.inputs), (split,), handler)

    return rule


def _row_sums(x: Tensor, info: OpInfo, axis: str) -> Tensor:
    return psum(x.sum(named(info)["dim"], keepdim=True), axis)


def _shifted(info: OpInfo, axis: str) -> Tensor:
    """Returns this rank's logits, less the largest of each whole row."""
    x, dim = widened(named_local(info)["self"]), named(info)["dim"]
    peak = x.amax(dim, keepdim=True) if x.shape[dim] else x.sum(dim, keepdim=True) - math.inf
    return x - pmax(peak, axis)


def _softmax(info: OpInfo, axis: str) -> Tensor:
    weights = _shifted(info, axis).exp_()
    return weights.div_(_row_sums(weights, info, axis)).to(results(info)[0].dtype)


def _log_softmax(info: OpInfo, axis: str) -> Tensor:
    shifted = _shifted(info, axis)
    return shifted.sub_(_row_sums(shifted.exp(), info, axis).log()).to(results(info)[0].dtype)


def _softmax_backward(info: OpInfo, axis: str) -> Tensor:
    args = named_local(info)
    grad, output = widened(args["grad_output"]), widened(args["output"])
    return (grad - _row_sums(grad * output, info, axis)).mul_(output).to(results(info)[0].dtype)


def _log_softmax_backward(info: OpInfo, axis: str) -> Tensor:
    args = named_local(info)
    grad, output = widened(args["grad_output"]), widened(args["output"])
    return torch.addcmul(grad, output.exp(), _row_sums(grad, info, axis), value=-1).to(results(info)[0].dtype)


SOFTMAX = Family(
    rules={
        "_softmax": _softmax_rule(_softmax),
        "_log_softmax": _softmax_rule(_log_softmax),
        "_softmax_backward_data": _softmax_rule(_softmax_backward),
        "_log_softmax_backward_data": _softmax_rule(_log_softmax_backward),
        "_safe_softmax": along("dim"),
    }
)
