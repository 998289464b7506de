"""Scans, sorts and transforms: each needs the whole of the dimensions that it works along."""

from torch.distributed.tensor import Shard

from fshard.graph import Target
from fshard.rules.base import OpInfo
from fshard.rules.build import Strategies, along, linear, strategy, table, uniform, unstrided
from fshard.rules.call import Lowering, named, results


def _cumsum(info: OpInfo) -> Strategies:
    yield from along("dim")(info)
    yield from linear(info)


def _search(info: OpInfo) -> Strategies:
    """Each value is looked up alone, in one sequence or in the one that shares its leading dimensions."""
    args = named(info)
    shared = args["sorted_sequence"].ndim - 1 if "sorted_sequence" in args else 0
    for dim in range(results(info)[0].ndim):
        yield uniform(info, Shard(dim)) if dim < shared else strategy(info, Shard(dim), self=Shard(dim))


RULES = table(
    {
        "cumsum": _cumsum,
        "cumprod cummax cummin logcumsumexp sort sort.stable topk glu glu_backward": along("dim"),
        "_fft_c2c _fft_r2c _fft_c2r": along("dim"),
        "searchsorted.Tensor bucketize.Tensor": _search,
    }
)

LOWERINGS: dict[Target, Lowering] = table({"searchsorted.Tensor bucketize.Tensor": unstrided})
