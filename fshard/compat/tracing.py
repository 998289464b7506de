"""Fake tensors, dispatch modes and the state of autograd and functorch, for the tracer."""

import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import fake_tensor
from torch.utils import _python_dispatch

from fshard.compat.frames import Unwatched
from fshard.compat.tensors import innermost

_C: Any = torch._C
_modes: Any = _python_dispatch
_compiler: Any = torch.compiler
_CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default

FAKE_MODULE = fake_tensor.__name__
NEEDS_DATA = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
# The attributes of a module that hold its own attributes, parameters, buffers and children.
MODULE_TABLES = ("__dict__", "_parameters", "_buffers", "_modules")
MODULE_INTERNALS = frozenset(vars(nn.Module()))  # the attributes that every module has
_MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
NO_FAKE_KERNEL = fake_tensor.UnsupportedOperatorException


class Interceptor(_python_dispatch.TorchDispatchMode):
    """While entered, hands every ATen call to `handle(op, args, kwargs)`."""

    supports_higher_order_operators = True

    def __init__(self, handle: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> None:
        initialize: Callable[[], None] = super().__init__
        initialize()
        self.handle = handle

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default wraps each call in a guard that imports Dynamo

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with Unwatched():
            return self.handle(func, args, kwargs or {})


class Fakes:
    """A family of tensors that have shapes and no data."""

    def __init__(self) -> None:
        self._mode: Any = fake_tensor.FakeTensorMode()

    def make(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        strides: Sequence[int] | None = None,
    ) -> Tensor:
        with _C._DisableTorchDispatch(), _C.DisableTorchFunction(), _C._DisableFuncTorch():
            if strides is None:
                meta = torch.empty(shape, dtype=dtype, device="meta")
            else:
                meta = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
            return fake_tensor.FakeTensor(self._mode, meta, device)

    def alias(self, base: Any, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
        """Another reading of a fake's storage."""
        with _C._DisableTorchDispatch(), _C.DisableTorchFunction(), _C._DisableFuncTorch():
            meta = torch.empty(0, dtype=base.dtype, device="meta")
            meta.set_(base.untyped_storage(), offset, shape, strides)
            return fake_tensor.FakeTensor(self._mode, meta, base.fake_device)

    def corrected(self, op: object, result: Any) -> Any:
        """A shape function's result, as the kernel gives it. torch 2.11 is wrong about float64 attention."""
        if op is not _CPU_ATTENTION or result[0].dtype != torch.float64:
            return result
        output, sums = result
        return output, self.make(sums.shape, output.dtype, sums.device, sums.stride())

    def owns(self, tensor: Tensor) -> bool:
        return isinstance(tensor, fake_tensor.FakeTensor) and tensor.fake_mode is self._mode

    @contextmanager
    def active(self) -> Iterator[None]:
        """Makes factories return fakes. Shape errors are raised without also being logged."""
        log = logging.getLogger(FAKE_MODULE)
        disabled, log.disabled = log.disabled, True
        try:
            with self._mode:
                yield
        finally:
            log.disabled = disabled


def is_fake(item: object) -> bool:
    return isinstance(item, Tensor) and isinstance(innermost(item), fake_tensor.FakeTensor)


def is_wrapper_subclass(tensor: Tensor) -> bool:
    return bool(_C._dispatch_keys(tensor).has(_C.DispatchKey.Python))


@contextmanager
def plain_dispatch() -> Iterator[None]:
    """Runs ops as written: no modes, no functorch transforms and no autocast."""
    with _modes._disable_current_modes(), no_function_modes(), _C._DisableFuncTorch(), _C._DisableAutocast():
        yield


def has_dispatch_modes() -> bool:
    return bool(_C._len_torch_dispatch_stack())


def no_function_modes() -> AbstractContextManager[None]:
    guard: AbstractContextManager[None] = _C.DisableTorchFunction()
    return guard


@contextmanager
def compiling() -> Iterator[None]:
    """Makes `torch.compiler.is_compiling()` true, so that libraries skip their checks of data.

    Functions under `torch.compile` run as written.
    """
    eager = _compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
    before, _compiler._is_compiling_flag = _compiler._is_compiling_flag, True
    try:
        with eager:
            yield
    finally:
        _compiler._is_compiling_flag = before


@contextmanager
def no_vendor_kernels() -> Iterator[None]:
    """Turns cuDNN and oneDNN off, and leaves their other settings alone."""
    before = _C._get_cudnn_enabled(), _C._get_mkldnn_enabled()
    _C._set_cudnn_enabled(False)
    _C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        _C._set_cudnn_enabled(before[0])
        _C._set_mkldnn_enabled(before[1])


def active_transforms() -> list[str]:
    """The running functorch transforms, outermost first: "Grad", "Vmap" or "Jvp"."""
    return [level.key().name for level in _C._functorch.get_interpreter_stack() or ()]


def running_node_number() -> int | None:
    node = _C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def rerun_node(grads: Sequence[Tensor | None]) -> Any:
    """From a hook of the running autograd node, its results once more."""
    return _C._current_autograd_node()(*grads)


def running_backward_pass() -> int | None:
    task = int(_C._current_graph_task_id())
    return None if task < 0 else task


def module_tables(module: nn.Module) -> tuple[dict[str, Any], ...]:
    return tuple(getattr(module, name, {}) for name in MODULE_TABLES)


def module_registries(module: nn.Module) -> list[dict[Any, Any]]:
    """The tables of its parameters, buffers, children and hooks."""
    tables = (getattr(module, name, None) for name in (*MODULE_TABLES[1:], *_MODULE_HOOKS))
    return [table for table in tables if isinstance(table, dict)]


def fake_device(tensor: Any) -> torch.device:
    """Answers `prim.device`, which C++ asks of a fake tensor many times for each op."""
    device: torch.device = (
        torch.device("meta") if tensor.fake_mode.in_kernel_invocation else tensor.fake_device
    )
    return device
