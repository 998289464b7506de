"""Compiles a kernel's source: with the C++ compiler for the CPU, and with NVRTC for CUDA."""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch

from fshard.errors import warn
from fshard.kernels.source import NAME

Grid = tuple[int, int, int]
"""CUDA's number of blocks, and a block's threads in x and y."""

Kernel = Callable[[bytes, Grid], object]
"""Takes its packed `Args`."""

# No flag may change a value: ops are not contracted or reordered, and NaN and infinity stay as they are.
_HOST_FLAGS = "-std=c++17 -O3 -shared -fPIC -ffp-contract=off -fno-math-errno -fno-trapping-math -fwrapv"
_VECTOR_FLAGS = {
    "AVX2": "-mavx2 -mfma",
    "AVX512": "-mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma -mprefer-vector-width=512",
}
_unbuildable: set[str] = set()  # the device types that have been warned about


class BuildError(Exception):
    """A compiler or the CUDA driver refused a kernel."""


def kernel_for(source: str, device: torch.device, threaded: bool) -> Kernel | None:
    """Returns the compiled kernel, or None if it is turned off or can't be built. The first failure warns."""
    if os.environ.get("FSHARD_KERNELS") == "0" or device.type in _unbuildable:
        return None
    try:
        return _for_cuda(source, device.index) if device.type == "cuda" else _for_host(source, threaded)
    except (BuildError, OSError, RuntimeError) as error:
        _unbuildable.add(device.type)
        needs = (
            "NVRTC, which comes with torch" if device.type == "cuda" else "a C++ compiler, as c++ or in CXX"
        )
        warn(
            f"fshard can't build its fused kernels for {device.type}, so their ops run one by one in ATen. "
            f"The results are right, but the step is slower. The kernels need {needs}. To do without them "
            f"and this warning, set FSHARD_KERNELS=0. The cause: {str(error)[:1000]}"
        )
        return None


@cache
def _for_host(source: str, threaded: bool) -> Kernel:
    """Compiles a library, and keeps it between runs under a hash of its source, flags and machine."""
    command = [
        *shlex.split(os.environ.get("CXX", "c++")),
        *_HOST_FLAGS.split(),
        *_VECTOR_FLAGS.get(torch.backends.cpu.get_cpu_capability(), "").split(),
        "-fopenmp" if threaded else "-fopenmp-simd",
    ]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fshard")
    digest = hashlib.sha256(repr((source, command, platform.platform())).encode()).hexdigest()
    library = folder / f"{digest[:32]}.so"
    if not library.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as own:  # other ranks may be building it too
            built = Path(own, library.name)
            arguments = [*command, "-x", "c++", "-", "-o", str(built)]
            done = subprocess.run(arguments, input=source, capture_output=True, text=True, check=False)
            if done.returncode:
                raise BuildError(done.stderr or f"{command[0]} exited with status {done.returncode}")
            built.replace(library)
    function = ctypes.CDLL(str(library))[NAME]
    function.argtypes, function.restype = [ctypes.c_char_p], None
    return lambda args, grid: function(args)


def cubin_of(source: str, capability: tuple[int, int]) -> bytes:
    """Returns machine code for this compute capability. Unlike PTX, it loads under an older driver."""
    nvrtc, program, size = _nvrtc(), ctypes.c_void_p(), ctypes.c_size_t()
    options = [b"--gpu-architecture=sm_%d%d" % capability, b"--std=c++17", b"--fmad=false"]
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"fused.cu", 0, None, None)
    failed = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    product = "ProgramLog" if failed else "CUBIN"
    nvrtc[f"nvrtcGet{product}Size"](program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    nvrtc[f"nvrtcGet{product}"](program, buffer)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    if failed:
        raise BuildError(f"NVRTC's error {failed}: {buffer.value.decode(errors='replace')}")
    return buffer.raw


@cache
def _nvrtc() -> ctypes.CDLL:
    if torch.version.cuda is None:
        raise BuildError("this torch was not built for CUDA")
    return ctypes.CDLL(f"libnvrtc.so.{torch.version.cuda.partition('.')[0]}")


@cache
def _driver() -> Any:
    driver, pointer = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p
    driver.cuLaunchKernel.argtypes = [pointer, *[ctypes.c_uint] * 7, pointer, pointer, pointer]
    return driver


@cache
def _for_cuda(source: str, index: int) -> Kernel:
    driver, module, function = _driver(), ctypes.c_void_p(), ctypes.c_void_p()
    cubin = cubin_of(source, torch.cuda.get_device_capability(index))
    with torch.cuda.device(index):
        _bind_context(index)
        status = driver.cuModuleLoadData(ctypes.byref(module), cubin)
        status = status or driver.cuModuleGetFunction(ctypes.byref(function), module, NAME.encode())
    if status:
        raise BuildError(f"the CUDA driver's error {status}, on loading a kernel")

    def launch(args: bytes, grid: Grid) -> None:
        blocks, x, y = grid
        stream, parameters = torch.cuda.current_stream(index).cuda_stream, ctypes.byref(ctypes.c_char_p(args))
        status = driver.cuLaunchKernel(function, blocks, 1, 1, x, y, 1, 0, stream, parameters, None)
        if status:  # this thread may have another device's context, or none yet
            with torch.cuda.device(index):
                _bind_context(index)
                status = driver.cuLaunchKernel(function, blocks, 1, 1, x, y, 1, 0, stream, parameters, None)
        if status:
            raise RuntimeError(f"CUDA driver error {status}, on launching a fused kernel")

    return launch


def _bind_context(index: int) -> None:
    """Gives this thread the device's context, which the driver needs. Any call of CUDA's runtime does so."""
    torch.cuda.current_stream(index).query()
