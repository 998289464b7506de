"""Diverts calls of `flex_attention` and `create_block_mask`, which no torch function mode sees.

Users hold these functions under any name, and inside `torch.compile`'s wrappers. So the function objects stay
where they are, and are lent other code while a step is traced. Threads that don't trace run torch's own.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch._functorch import pyfunctorch

Function = Callable[..., Any]

_C: Any = torch._C
_functorch: Any = pyfunctorch
_lock = threading.Lock()
_originals: dict[FunctionType, FunctionType] = {}  # a copy of each function that has other code now
_borrowers: list[Mapping[Any, Function]] = []


class _Thread(threading.local):
    replacements: Mapping[Any, Function] | None = None


_thread = _Thread()


def _lent_code(*args: Any, _fshard_route: Function, **kwargs: Any) -> Any:
    """Runs with torch's globals, so it gets all that it needs as a default."""
    return _fshard_route(args, kwargs)


def _route(function: FunctionType, original: FunctionType, args: Any, kwargs: Any) -> Any:
    return (_thread.replacements or {}).get(function, original)(*args, **kwargs)


def _lend(function: FunctionType) -> None:
    original = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    _originals[function] = original
    route = partial(_route, function, original)
    function.__kwdefaults__ = (function.__kwdefaults__ or {}) | {"_fshard_route": route}
    function.__code__ = _lent_code.__code__


@contextmanager
def diverting(replacements: Mapping[Any, Function]) -> Iterator[None]:
    """Makes this thread's calls of each function go to its replacement."""
    with _lock:
        for function in replacements.keys() - _originals.keys():
            _lend(function)
        _borrowers.append(replacements)
    before, _thread.replacements = _thread.replacements, replacements
    try:
        yield
    finally:
        _thread.replacements = before
        with _lock:
            _borrowers.remove(replacements)
            while _originals and not _borrowers:
                function, original = _originals.popitem()
                function.__code__, function.__kwdefaults__ = original.__code__, original.__kwdefaults__


def in_custom_forward() -> bool:
    """Returns whether the `forward` of an `autograd.Function` is running, or inference mode is on."""
    return not _C._is_fwd_grad_enabled()


@contextmanager
def with_autograd() -> Iterator[None]:
    """Records gradients inside a program, whose steady calls skip autograd's dispatch keys altogether."""
    views = _C.DispatchKey.ADInplaceOrView
    with torch.inference_mode(False), _C._SetExcludeDispatchKeyGuard(views, False), torch.enable_grad():
        yield


@contextmanager
def own_transforms() -> Iterator[None]:
    """Lets `vmap` work under `plain_dispatch`, where constants and reads are computed during a trace."""
    front, back = _C.DispatchKey.FuncTorchDynamicLayerFrontMode, _C.DispatchKey.FuncTorchDynamicLayerBackMode
    if not _C._dispatch_tls_is_dispatch_key_excluded(front):
        yield
        return
    with (
        _functorch.temporarily_clear_interpreter_stack(),
        _C._SetExcludeDispatchKeyGuard(front, False),
        _C._SetExcludeDispatchKeyGuard(back, False),
    ):
        yield
