"""The Mersenne Twister inside the state of torch's CPU generator."""

import struct

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

BLOCK = 624  # words

# After the seed: one more than the words left in the block, a flag, the next word's index, then the block.
_LEFT, _NEXT, _WORDS = 8, 16, 24
_BYTES = 5056


def is_twister(state: Tensor) -> bool:
    return state.shape == (_BYTES,)


def read_twister(state: Tensor) -> tuple[NDArray[np.uint32], int]:
    """The current block of words, and how many of them have been drawn."""
    data = state.numpy().tobytes()
    (left,) = struct.unpack_from("i", data, _LEFT)
    return np.frombuffer(data, np.uint64, BLOCK, _WORDS).astype(np.uint32), BLOCK + 1 - left


def with_twister(state: Tensor, block: NDArray[np.uint32], drawn: int) -> Tensor:
    """A copy of `state` for which `read_twister` gives these."""
    data = bytearray(state.numpy().tobytes())
    struct.pack_into("i", data, _LEFT, BLOCK + 1 - drawn)
    struct.pack_into("Q", data, _NEXT, drawn)
    data[_WORDS : _WORDS + 8 * BLOCK] = block.astype(np.uint64).tobytes()
    return torch.frombuffer(data, dtype=torch.uint8)
