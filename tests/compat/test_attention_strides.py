"""What CUDA's attention kernels are handed, whatever strides a move has left."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fshard.compat.attention import aligned_bias
from fshard.compat.bindings import binding

aten = torch.ops.aten


class Arguments(TorchDispatchMode):
    """Stops at `op`, with its arguments."""

    def __init__(self, op):
        super().__init__()
        self.op = op

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is self.op:
            raise StopIteration(args)
        return func(*args, **(kwargs or {}))


def handed(op, *args):
    with pytest.raises(StopIteration) as stop, Arguments(op):
        binding(op, args)(*args)
    return stop.value.value


@pytest.mark.parametrize(
    "bias",
    [
        torch.randn(2, 3, 5, 13),
        torch.randn(2, 1, 1, 13).expand(2, 3, 5, 13),
        torch.randn(2, 13, 5, 3).permute(0, 3, 2, 1),
        torch.randn(2, 3, 5, 24)[..., 1:17],
        torch.randn(2, 3, 5, 1).expand(2, 3, 5, 8),
    ],
)
def test_a_bias_is_aligned_and_stays_broadcast(bias):
    aligned = aligned_bias(bias)
    assert torch.equal(aligned, bias)
    assert aligned.stride(3) == 1
    assert not any(step % 8 for step in (aligned.storage_offset(), *aligned.stride()[:3]))
    assert [step == 0 for step in aligned.stride()[:3]] == [step == 0 for step in bias.stride()[:3]]
    assert aligned_bias(aligned) is aligned


def test_the_efficient_backward_gets_the_forward_kernels_layout():
    x, seed = torch.randn(2, 4, 5, 8), torch.zeros((), dtype=torch.int64)
    some_heads = torch.randn(2, 5, 8, 8).transpose(1, 2)[:, :4]
    op = aten._scaled_dot_product_efficient_attention_backward.default
    for out in (x, some_heads):
        args = handed(op, x, x, x, x, torch.randn(2, 4, 5, 5), out, x, seed, seed, 0.0, [True] * 4)
        assert torch.equal(args[5], out)
        assert args[5].transpose(1, 2).is_contiguous()
        assert args[4].stride(2) == 8


def test_the_cudnn_backward_gets_the_querys_layout():
    x, query = torch.randn(2, 4, 5, 8), torch.randn(2, 5, 4, 8).transpose(1, 2)
    op = aten._scaled_dot_product_cudnn_attention_backward.default
    args = handed(op, x, query, x, x, x, x, x, x, None, None, None, 5, 5, 0.0, False)
    assert args[0].stride() == args[4].stride() == query.stride()
    assert torch.equal(args[0], x)
