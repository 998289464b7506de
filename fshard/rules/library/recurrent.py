"""The fused cells that LSTMs and GRUs call on CUDA, split by batch. Tensors with one dimension are biases."""

from torch.distributed.tensor import Shard

from fshard.rules.base import OpInfo, Strategy
from fshard.rules.build import REPLICATED, SUM, Strategies, table
from fshard.rules.call import results


def _cell(info: OpInfo) -> Strategies:
    yield Strategy(
        tuple(Shard(0) if spec.ndim == 2 else REPLICATED for spec in info.inputs),
        tuple(Shard(0) if spec.ndim == 2 else SUM for spec in results(info)),
    )


RULES = table(
    {
        "_thnn_fused_lstm_cell _thnn_fused_lstm_cell_backward_impl": _cell,
        "_thnn_fused_gru_cell _thnn_fused_gru_cell_backward": _cell,
    }
)
