"""Small calls of the ops of `flex_attention`."""

import torch
from torch import Tensor

from fshard.ir.flex import Mod, ModCall, Ref, name_of
from fshard.kernels.flex import COPY_BESIDE, FLEX_ATTENTION, FLEX_ATTENTION_BACKWARD, FLEX_BLOCK_COUNTS


def flex_attention():
    def data(*shape):
        return torch.randn(shape, dtype=torch.float64)

    biased = name_of(Mod((ModCall(Tensor.addcmul, (Ref(0), Ref(1), Ref(2)), {}),), Ref(3)))
    ordered = name_of(Mod((ModCall(Tensor.ge, (Ref(0), Ref(1)), {}),), Ref(2)))
    sizes = (2, 4, 3, 5)
    indices = [torch.arange(n).view([-1 if d == dim else 1 for d in range(4)]) for dim, n in enumerate(sizes)]
    limits = [indices[0] + indices[2] - 1, indices[3]]
    for heads in (2, 1):
        tensors = data(2, 4, 3, 2), data(2, heads, 5, 2), data(2, heads, 5, 3)
        shared = *tensors, [data(1, 4, 1, 5), data(2, 1, 3, 1)], limits, biased, ordered, 0.5, 4
        yield FLEX_ATTENTION, *shared, True
        given = data(2, 4, 3, 3), data(2, 4, 3), *FLEX_ATTENTION(*shared, False)
        yield FLEX_ATTENTION_BACKWARD, *shared, *given, [0, 1]
    yield FLEX_BLOCK_COUNTS, indices, limits, ordered, 2, 3, 4
    yield COPY_BESIDE, data(2, 3), data(2, 3)
