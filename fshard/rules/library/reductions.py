"""Reductions. Those that can't be left pending have rewrites in terms of those that can."""

import torch
from torch.distributed.tensor import Partial, Shard

from fshard.rules.base import OpInfo, Rule
from fshard.rules.build import MAX, MIN, SUM, Strategies, linear, strategy, table, uniform, wrap
from fshard.rules.call import named, results

_EMPTY_MEANS_NONE = table({"any.dims all.dims": None})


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
    """A reduction whose outputs are these reductions of the results for the pieces."""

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
    """With equal bounds, the bins depend on all the data."""
    args = named(info)
    if args["min"] != args["max"]:
        yield from (uniform(info, Shard(dim), SUM) for dim in range(info.inputs[0].ndim))


RULES = table(
    {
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
