"""Dispatch modes, and the state of autograd, functorch and modules, for the tracer."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _python_dispatch, _pytree

from fshard.compat.fakes import Fake, wraps_fakes
from fshard.compat.frames import Unwatched

_C: Any = torch._C
_DETACH = torch.ops.aten.detach.default
# What torch's C++ asks where it needs plain ints of a tensor that has symbolic ones, which that pins.
_PLAIN_SIZES: dict[int, Callable[[Tensor], object]] = {
    id(torch.ops.aten.size.default): lambda x: tuple(map(int, x.shape)),
    id(torch.ops.aten.stride.default): lambda x: tuple(map(int, x.stride())),
    id(torch.ops.aten.storage_offset.default): lambda x: int(x.storage_offset()),
}
_PLAIN_TYPES = ((Fake,), ())
_TRACER_MODES = (2, 1)  # dispatch modes: the fakes' and the recorder's. And one function mode
_PROXY = _C._TorchDispatchModeKey.PROXY
_modes: Any = _python_dispatch
_compiler: Any = torch.compiler

# The attributes of a module that hold its own attributes, parameters, buffers and children.
MODULE_TABLES = ("__dict__", "_parameters", "_buffers", "_modules")
MODULE_INTERNALS = frozenset(vars(nn.Module()))  # the attributes that every module has
_MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
MODULE_REGISTRIES = (*MODULE_TABLES[1:], *_MODULE_HOOKS)
# What torch reads to call a module or walk it, and which matters only as far as the registries do.
MODULE_PLUMBING = MODULE_INTERNALS - {"training"} | {
    "_compiled_call_impl",
    "_call_impl",
    "named_modules",
    "__class__",
}
_MODULE_GLOBALS = vars(nn.modules.module)

no_function_modes: Callable[[], AbstractContextManager[None]] = _C.DisableTorchFunction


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

    def resume(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Calls `fn` with the mode on, from inside `handle`, which torch runs with it off."""
        _modes._push_mode(self)  # entering it again would only set flags that are set already
        try:
            return fn(*args, **kwargs)
        finally:
            _modes._pop_mode()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if id(func) in _PLAIN_SIZES:
            with no_function_modes():
                return _PLAIN_SIZES[id(func)](args[0])
        if types not in _PLAIN_TYPES and any(map(wraps_fakes, _pytree.tree_leaves((args, kwargs)))):
            return NotImplemented  # the subclass goes first, and its ops on its parts come back here
        if sys.getprofile() is None and sys.gettrace() is None:
            return self.handle(func, args, kwargs or {})
        with Unwatched():
            return self.handle(func, args, kwargs or {})


def in_make_fx(func: object, args: Sequence[Any]) -> bool:
    """Returns whether `make_fx` makes this call: under its mode, or to copy an input before that is on."""
    if (
        func is _DETACH
        and args
        and getattr(getattr(args[0], "fake_mode", None), "in_kernel_invocation", False)
    ):
        return True
    return _C._get_dispatch_mode(_PROXY) is not None


def is_wrapper_subclass(tensor: Tensor) -> bool:
    return bool(_C._dispatch_keys(tensor).has(_C.DispatchKey.Python))


@contextmanager
def plain_dispatch() -> Iterator[None]:
    """Runs ops as written: no modes, no functorch transforms and no autocast."""
    with _modes._disable_current_modes(), no_function_modes(), _C._DisableFuncTorch(), _C._DisableAutocast():
        yield


def has_dispatch_modes() -> bool:
    return bool(_C._len_torch_dispatch_stack())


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
    """Returns the running functorch transforms, outermost first: "Grad", "Vmap" or "Jvp"."""
    return [level.key().name for level in _C._functorch.get_interpreter_stack() or ()]


def is_transformed() -> bool:
    """Returns whether a functorch transform, forward-mode AD, or a mode other than the tracer's sees ops."""
    modes = _C._len_torch_dispatch_stack(), _C._len_torch_function_stack()
    return (
        bool(active_transforms()) or torch.autograd.forward_ad._current_level >= 0 or modes != _TRACER_MODES
    )


def in_forward_ad() -> bool:
    """Returns whether a `dual_level` is open, other than that of `torch.func.jvp`."""
    return torch.autograd.forward_ad._current_level >= 0 and "Jvp" not in active_transforms()


def running_node_number() -> int | None:
    node = _C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def rerun_node(grads: Sequence[Tensor | None]) -> Any:
    """Returns the running autograd node's results once more, from one of its hooks."""
    return _C._current_autograd_node()(*grads)


def running_backward_pass() -> int | None:
    task = int(_C._current_graph_task_id())
    return None if task < 0 else task


def module_tables(module: nn.Module) -> tuple[dict[str, Any], ...]:
    return tuple(getattr(module, name, {}) for name in MODULE_TABLES)


def is_layer_namespace(namespace: dict[str, Any]) -> bool:
    """Returns whether these are the globals of torch's layers, which call functions that users may patch."""
    return str(namespace.get("__name__")).startswith("torch.nn.modules.")


def is_module_plumbing(frame: FrameType) -> bool:
    """Returns whether it is one of `nn.Module`'s own methods, which look in `__dict__` for the registries."""
    return frame.f_globals is _MODULE_GLOBALS


def is_global_hooks(item: object) -> bool:
    """Returns whether it is one of the tables of hooks that every module runs."""
    return any(item is getattr(nn.modules.module, f"_global{name}") for name in _MODULE_HOOKS)


def environment_entry(frame: FrameType) -> tuple[dict[Any, Any], Any] | None:
    """Returns the table behind `os.environ` and a key of it, if the frame is looking a variable up."""
    environment: Any = os.environ
    if frame.f_code is not type(environment).__getitem__.__code__ or not isinstance(
        key := frame.f_locals["key"], str
    ):
        return None
    return environment._data, environment.encodekey(key)
