"""The cheapest ways to run ATen ops from Python: their bindings, and Inductor without Dynamo."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from fshard.compat.attention import FOR_ANY_STRIDES
from fshard.compat.ops import packet_of

_FUNCTIONS = torch._C._VariableFunctions

COPY_EACH: Callable[[list[Tensor], list[Tensor]], object] = torch._foreach_copy_
"""Copies to each target from its source: on CUDA in one kernel, if each pair has the same dense strides."""

# The generated bindings of these take the schema's own arguments, and are a few microseconds faster.
_ARITHMETIC = {"add", "addcdiv", "addcmul", "div", "lerp", "maximum", "minimum", "mul", "pow", "sub"}
_UNARY = {"abs", "cos", "erf", "exp", "log", "neg", "reciprocal", "rsqrt", "sigmoid", "sign", "sin", "sqrt"}
_VIEWS = {"permute", "reshape", "select", "squeeze", "t", "transpose", "unsqueeze"}
_WITH_OUT = _ARITHMETIC | _UNARY | {"addmm", "baddbmm", "bmm", "mm", "clamp", "tanh"}
_WITHOUT_OUT = _VIEWS | {"cat", "relu", "stack"}
_DIRECT = {name: getattr(_FUNCTIONS, name) for name in (*_WITH_OUT, *_WITHOUT_OUT)} | {
    "expand": Tensor.expand
}
_IN_PYTHON: dict[object, Callable[..., Any]] = {}  # fshard's own ops
_OWN_WITH_OUT: set[object] = set()


def define_op(
    schema: str,
    run: Callable[..., Any] | None = None,
    fake: Callable[..., Any] | None = None,
    *,
    takes_out: bool = False,
) -> Any:
    """Returns a new op of fshard's.

    A program calls `run` itself, so a profile shows the kernels inside it. An op that lowering replaces needs
    no `run`, and one that is never traced no `fake`. With `takes_out`, `run` can write its result to `out=`.
    """
    name, _, signature = schema.partition("(")
    torch.library.define(f"fshard::{name}", f"({signature}")
    op = getattr(torch.ops.fshard, name).default
    if run is not None:
        torch.library.impl(f"fshard::{name}", "default", run)
        _IN_PYTHON[op] = run
    if fake is not None:
        torch.library.register_fake(f"fshard::{name}", fake)
    if takes_out:
        _OWN_WITH_OUT.add(op)
    return op


def grouped_mm(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """Multiplies each group of rows, or of the summed dimension if both are matrices, in one kernel."""
    return torch._grouped_mm(left, right, ends)


def _direct_name(op: Any, args: Sequence[Any]) -> str | None:
    if getattr(op, "namespace", None) != "aten" or (args and isinstance(args[0], (int, float, complex))):
        return None
    name: str = op.overloadpacket.__name__
    return name if name in _DIRECT else None


def takes_out(op: Callable[..., Any], args: Sequence[Any]) -> bool:
    """Returns whether `binding(op, args)` can write its result to `out=`."""
    return _direct_name(op, args) in _WITH_OUT or (packet_of(op) is not None and op in _OWN_WITH_OUT)


def binding(op: Callable[..., Any], args: Sequence[Any]) -> Callable[..., Any]:
    """Returns what to call for `op` on tensors with dense rows."""
    if packet_of(op) is not None and (own := FOR_ANY_STRIDES.get(op) or _IN_PYTHON.get(op)):
        return own
    name = _direct_name(op, args)
    fn: Callable[..., Any] = _DIRECT[name] if name else getattr(op, "_op", op)
    return fn


def returns_one_tensor(op: Callable[..., Any]) -> bool:
    schema = getattr(op, "_schema", None)
    return schema is not None and [str(result.type) for result in schema.returns] == ["Tensor"]


def fused_adamw(
    param: Tensor, mu: Tensor, nu: Tensor, grad: Tensor, count: Tensor, lr: Tensor | float, **settings: float
) -> None:
    """Makes one AdamW update in place. `count` is a float32 tensor on the same device, and includes it."""
    step: Any = torch._fused_adamw_
    step([param], [grad], [mu], [nu], [], [count], lr=lr, amsgrad=False, maximize=False, **settings)


# Inputs are ours and keep their strides. Casts are kept as written, as they are without compilation.
_OPTIONS = {"size_asserts": False, "alignment_asserts": False, "emulate_precision_casts": True}


def compile_function(
    fn: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]
) -> Callable[..., Sequence[Tensor]]:
    """Compiles `fn` for tensors like `inputs`. Those that it writes to must not overlap the others."""
    from torch import _inductor
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    with FakeTensorMode(shape_env=ShapeEnv()):
        fakes: Any = [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) for x in inputs
        ]
        graph = make_fx(fn)(*fakes)
    options = {name: value for name, value in _OPTIONS.items() if hasattr(_inductor.config, name)}
    result: Callable[..., Sequence[Tensor]] = _inductor.compile(graph, fakes, options)
    return result
