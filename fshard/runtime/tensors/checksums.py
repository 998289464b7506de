"""Gives a tensor's raw bytes on the CPU, and their CRC-32."""

import ctypes
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from zlib import crc32
else:
    try:
        from zlib_ng.zlib_ng import crc32  # zlib's values, several times as fast
    except ImportError:
        from zlib import crc32

__all__ = ["checksum", "crc32", "memory_of", "on_host"]

_CHUNK_BYTES = 1 << 26


def memory_of(x: Tensor) -> memoryview:
    """Returns the bytes of a contiguous CPU tensor, for as long as it lives."""
    return memoryview((ctypes.c_ubyte * x.nbytes).from_address(x.data_ptr())).cast("B")


def on_host(x: Tensor, copy: bool = False) -> Tensor:
    """Returns the values of `x`, contiguous on the CPU."""
    x = x.resolve_conj().resolve_neg()
    return x.to("cpu", copy=copy, memory_format=torch.contiguous_format).contiguous()


def checksum(x: Tensor) -> int:
    """Returns the CRC-32 of the tensor's bytes. It waits for the device."""
    flat, crc = x.detach().reshape(-1), 0
    for chunk in map(on_host, flat.split(_CHUNK_BYTES // x.itemsize) if flat.numel() else ()):
        crc = crc32(memory_of(chunk), crc)
    return crc
