"""Rules for the products of a mixture of experts.

Splitting the experts themselves is no strategy, since the rows are then split on the same axis by another
index. `passes.propagate.experts` chooses that.
"""

from torch.distributed.tensor import Shard

from fshard.kernels.experts import ROUTED_LINEAR, ROUTED_OUTER, SORTED_OUTER_MM
from fshard.rules.base import OpInfo, changed
from fshard.rules.build import SUM, Family, Strategies, linear, local_shape, strategy


def _routed_linear(info: OpInfo) -> Strategies:
    yield strategy(info, Shard(0), x=Shard(0), index=Shard(0))
    yield strategy(info, Shard(1), weight=Shard(1))
    yield strategy(info, SUM, x=Shard(1), weight=Shard(2))
    yield from linear(info, "x")


def _routed_outer(info: OpInfo) -> Strategies:
    yield strategy(info, SUM, left=Shard(0), right=Shard(0), index=Shard(0))
    yield strategy(info, Shard(1), left=Shard(1))
    yield strategy(info, Shard(2), right=Shard(1))


EXPERTS = Family(
    rules={ROUTED_LINEAR: _routed_linear, ROUTED_OUTER: _routed_outer},
    lowerings={SORTED_OUTER_MM: lambda info: changed(info, experts=local_shape(info)[0])},
)
