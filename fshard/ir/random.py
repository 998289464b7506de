"""The two ops that all randomness is made of. An element's draw depends only on its global position."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_CPU_TILE = 1 << 15  # two int64 tiles stay in the L2 cache
_DEVICE_TILE = 1 << 24
GAMMA = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))

torch.library.define("fshard::positions", "(SymInt[] size, Device device) -> Tensor")
torch.library.define(
    "fshard::uniform",
    "(Tensor positions, Tensor key, int salt, ScalarType dtype) -> Tensor",
    tags=(torch.Tag.pointwise,),
)


def signed(number: int) -> int:
    return (number + (1 << 63)) % (1 << 64) - (1 << 63)


def _mix(state: Tensor, scratch: Tensor) -> Tensor:
    """SplitMix64's finalizer, in place, without the last shift, which leaves the high bits alone."""
    for shift, multiplier in _ROUNDS:
        torch.bitwise_right_shift(state, shift, out=scratch).bitwise_and_((1 << (64 - shift)) - 1)
        state.bitwise_xor_(scratch).mul_(signed(multiplier))
    return state


def _positions(size: Sequence[int], device: torch.device) -> Tensor:
    """Each element's row-major index."""
    return torch.arange(math.prod(size), device=device).view(tuple(size))


def _uniform(positions: Tensor, key: Tensor, salt: int, dtype: torch.dtype) -> Tensor:
    """Uniform in [0, 1), on the finest even grid that `dtype` holds exactly."""
    key = key.to(positions.device)
    seed = _mix(key + signed((salt + 1) * GAMMA), torch.empty_like(key))
    bits = 1 - round(math.log2(torch.finfo(dtype).eps))
    flat = positions.reshape(-1)
    out = torch.empty(positions.shape, dtype=dtype, device=positions.device)
    tile = _CPU_TILE if positions.device.type == "cpu" else _DEVICE_TILE
    buffers = flat.new_empty(2, min(tile, flat.numel()))
    for source, target in zip(flat.split(tile), out.view(-1).split(tile), strict=True):
        state, scratch = buffers[:, : source.numel()]
        _mix(torch.add(seed, source, alpha=signed(GAMMA), out=state), scratch)
        target.copy_(state.bitwise_right_shift_(64 - bits).bitwise_and_((1 << bits) - 1)).mul_(2.0**-bits)
    return out


def _fake_positions(size: Sequence[int], device: torch.device) -> Tensor:
    return torch.empty(size, dtype=torch.int64, device=device)


def _fake_uniform(positions: Tensor, key: Tensor, salt: int, dtype: torch.dtype) -> Tensor:
    return positions.new_empty(positions.shape, dtype=dtype)


torch.library.impl("fshard::positions", "default", _positions)
torch.library.impl("fshard::uniform", "default", _uniform)
torch.library.register_fake("fshard::positions", _fake_positions)
torch.library.register_fake("fshard::uniform", _fake_uniform)

POSITIONS = torch.ops.fshard.positions.default
UNIFORM = torch.ops.fshard.uniform.default


def draw_key() -> int:
    """Takes a call's key from torch's default generator."""
    return int(torch.randint((1 << 63) - 1, (), device="cpu"))
