"""Runs a CUDA build of torch with no GPU, on libraries whose kernels and collectives do nothing.

All of torch's host code is real: its choice of kernels, its checks of devices, dtypes and strides,
`ProcessGroupNCCL`, and its detection of syncs. Values mean nothing, and nothing runs concurrently.
"""

import ctypes
import re
import shutil
import subprocess
from pathlib import Path

import torch

_SOURCE = Path(__file__).with_suffix(".c")
_TORCH = Path(torch.__file__).parent
_HEADERS = _TORCH.parent / "nvidia/cu13/include"
_CALLERS = ("c10_cuda", "torch_cuda", "torch_python", "caffe2_nvrtc")
_REPLACED = re.compile(r" U ((?:cuda|nccl|cu)[A-Z]\w+|cublas\w+|__cudaLaunch\w+|__cudaGetKernel)")
_KEPT = re.compile(r"String|ErrorName|nccl(GetVersion|GetLastError)")
_QUALIFIERS = ("__device_builtin__", "__host__", "__device__", "CUDARTAPI")

AVAILABLE = (_HEADERS / "driver_types.h").exists() and all(map(shutil.which, ("cc", "nm")))


def build(folder: Path) -> dict[str, str]:
    """Compiles the libraries in `folder`, and returns the environment variables that load them."""
    callers = [_TORCH / f"lib/lib{name}.so" for name in _CALLERS]
    symbols = subprocess.run(["nm", "-Du", *callers], check=True, capture_output=True, text=True).stdout
    names = sorted({name for name in _REPLACED.findall(symbols) if not _KEPT.search(name)})
    defaults, library = folder / "defaults.c", folder / "libcuda.so.1"
    defaults.write_text("".join(f"__attribute__((weak)) int {name}() {{ return 0; }}\n" for name in names))
    (folder / "crt").mkdir()  # the wheels leave out this header, which comes with CUDA's compiler
    (folder / "crt/host_defines.h").write_text(
        "".join(f"#define {name}\n" for name in _QUALIFIERS)
        + "".join(
            f"#define {name}(n) __attribute__((aligned(n)))\n" for name in ("__align__", "__builtin_align__")
        )
    )
    options = ["-shared", "-fPIC", f"-I{folder}", f"-I{_HEADERS}", f"-Wl,-soname,{library.name}"]
    subprocess.run(["cc", *options, _SOURCE, defaults, "-o", library, "-ldl"], check=True)
    return {
        "LD_PRELOAD": str(library),
        "TORCH_DISABLE_NATIVE_JIT": "1",  # torch's own Triton kernels need a real driver
    }


def launches() -> int:
    """How many kernels and copies this process has asked for, outside cuBLAS and NCCL."""
    return ctypes.c_long.in_dll(ctypes.CDLL(None), "null_gpu_launches").value
