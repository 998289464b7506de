"""Steps out of a running trace, so that another can be made."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils import _python_dispatch

_C: Any = torch._C
_modes: Any = _python_dispatch
_compiler: Any = torch.compiler


@contextmanager
def as_if_eager() -> Iterator[None]:
    """Turns off all modes, transforms and compilers. Unlike under `plain_dispatch`, new modes work."""
    with ExitStack() as stack:
        for _ in range(_C._len_torch_function_stack()):
            stack.callback(_C._push_on_torch_function_stack, _C._pop_torch_function_stack())
        stack.enter_context(_modes._disable_current_modes())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(_C._DisableFuncTorch())
        stack.enter_context(_C._DisableAutocast())
        if "torch._dynamo" in sys.modules:
            stack.enter_context(_compiler.set_stance("force_eager"))
        stack.callback(setattr, _compiler, "_is_compiling_flag", _compiler._is_compiling_flag)
        _compiler._is_compiling_flag = False
        yield
