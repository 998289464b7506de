"""Runs the CUDA source of fused kernels on CPU tensors, with CUDA's grid, by compiling it for the host."""

import contextlib
import ctypes
import functools
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

from fshard.ir.graph import Op, Value, map_call
from fshard.kernels import build, can_fuse, fused
from fshard.kernels.source import NAME

CUDA = torch.device("cuda", 0)
# A vector load that is not aligned would fault on a GPU, so it traps here.
_FLAGS = [
    "-std=c++17",
    "-shared",
    "-fPIC",
    "-fwrapv",
    "-fsanitize=alignment",
    "-fsanitize-undefined-trap-on-error",
]


@functools.cache
def _compiled(source):
    text = f'#include "{Path(__file__).with_suffix(".h")}"\n{source}\nHOST_LAUNCHER({NAME})\n'
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/kernel.so"
        subprocess.run(["c++", *_FLAGS, "-x", "c++", "-", "-o", library], input=text, text=True, check=True)
        launch = ctypes.CDLL(library).launch
    if torch.version.cuda:  # NVRTC needs no GPU
        assert build.cubin_of(source, (8, 0)).startswith(b"\x7fELF")

    def run(args, grid):
        blocks, x, y = grid
        assert blocks and 0 < x * y <= 512 and x % 32 == 0
        launch(ctypes.c_char_p(args), *grid)

    return run


def _fuses_on_cuda(op):
    args, kwargs = map_call(op.args, op.kwargs, Value, lambda value: replace(value, device=CUDA))
    return can_fuse(Op(op.target, args, kwargs, (replace(op.outputs[0], device=CUDA),)))


@contextlib.contextmanager
def emulated():
    """While entered, a `Fused` that is first called on CPU tensors gets its CUDA kernel."""
    launch = fused._launch
    with (
        mock.patch.object(
            fused, "_launch", lambda f, layouts, order, _, *rest: launch(f, layouts, order, CUDA, *rest)
        ),
        mock.patch.object(fused, "can_fuse", _fuses_on_cuda),
        mock.patch.object(build, "kernel_for", lambda source, device, threaded: _compiled(source)),
    ):
        yield
