"""`unwrap`, and what handlers do with indices that are out of range."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from fshard.errors import RuleError
from fshard.ir import Cut
from fshard.rules import rule_for, unwrap
from fshard.rules.base import results, tensors_of
from fshard.rules.bind import checked_strategies
from fshard.rules.check import simulate

aten = torch.ops.aten


def test_tensors_are_found_in_lists_and_keywords():
    x, index, weight = torch.ones(4, 3), torch.tensor([0, 1]), torch.ones(3)
    info = unwrap(aten.index.Tensor, (x, [None, index]), {})
    assert info.args == (info.inputs[0], [None, info.inputs[1]])
    assert info.local_args[1][1] is index
    info = unwrap(aten.mul.Tensor, (x,), {"other": weight})
    assert (info.kwargs, info.local_kwargs) == ({"other": info.inputs[1]}, {"other": weight})


def test_absent_results_are_none():
    x, statistic = torch.ones(4, 3), torch.ones(4, 1)
    args = (x, x, [3], statistic, statistic, None, None, [True, False, False])
    outputs = unwrap(aten.native_layer_norm_backward.default, args, {}).outputs
    assert [spec and spec.shape for spec in outputs] == [(4, 3), None, None]


def test_a_shape_that_depends_on_data_is_an_error():
    with pytest.raises(RuleError, match=r"aten.nonzero.default"):
        unwrap(aten.nonzero.default, (torch.ones(3),), {})


def _unwrap_dtensor():
    x = distribute_tensor(torch.arange(10.0).view(5, 2), init_device_mesh("cpu", (2,)), [Shard(0)])
    info = unwrap(aten.t.default, (x,), {})
    return info.inputs[0].shape, info.outputs[0].shape, info.inputs[0].offset(0), info.local_args[0].tolist()


def test_a_dtensor_gives_its_global_shape_and_local_piece(ranks):
    assert ranks(2).run(_unwrap_dtensor)[1] == ((5, 2), (2, 5), 3, [[6, 7], [8, 9]])


@pytest.mark.parametrize("bad", [6, -7])
@pytest.mark.parametrize(
    "call",
    [
        lambda x, i: (aten.embedding.default, x, i),
        lambda x, i: (aten.nll_loss_forward.default, x[:2], i, None, 1, -100),
        lambda x, i: (aten.index.Tensor, x, [i]),
        lambda x, i: (aten.index_put.default, x, [i], x[0]),
        lambda x, i: (aten.gather.default, x, 0, i[None]),
        lambda x, i: (aten.index_add.default, x, 0, i, x[:2]),
    ],
)
def test_an_index_outside_a_split_dimension_raises(call, bad):
    op, *args = call(torch.ones(6, 6), torch.tensor([1, bad]))
    info = unwrap(op, args, {})
    (handled,) = (checked for checked in checked_strategies(info, rule_for(op)) if checked.strategy.handler)
    expected = [torch.empty(spec.shape) for spec in results(info)]
    with pytest.raises(IndexError):
        simulate(info, tensors_of(args, {}), expected, [handled.bind(Cut.even(6, 2))], (2,))
