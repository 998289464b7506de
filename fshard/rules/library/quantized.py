"""Rules for the kernels of quantization libraries. They go by name, since fshard doesn't import those."""

from collections.abc import Mapping

from torch.distributed.tensor import Shard

from fshard.compat.ops import Target, is_op, schema_of
from fshard.rules.base import OpInfo, Rule
from fshard.rules.build import Strategies, strategy


def _by_rows(info: OpInfo) -> Strategies:
    """Splits the input's rows. The packed weight stays whole, so that no block is cut."""
    return (strategy(info, Shard(dim), A=Shard(dim)) for dim in range(info.inputs[0].ndim - 1))


def _whole(info: OpInfo) -> Strategies:
    return iter(())


_RULES: Mapping[tuple[str, str], Rule] = {
    ("bitsandbytes", "gemm_4bit"): _by_rows,
    ("bitsandbytes", "gemv_4bit"): _by_rows,
    ("bitsandbytes", "dequantize_4bit"): _whole,
    ("bitsandbytes", "dequantize_blockwise"): _whole,
}


def quantized_rule(op: Target) -> Rule | None:
    """Returns the rule of a kernel that reads packed weights. Each such kernel is pure."""
    if not is_op(op) or (schema := schema_of(op)).written:
        return None
    return _RULES.get((schema.namespace, schema.name))
