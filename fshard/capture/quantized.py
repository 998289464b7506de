"""Lets the code of bitsandbytes and torchao run in a trace, on quantized weights whose parts are fakes.

A wrapper's own `__torch_function__` and `__torch_dispatch__` run as in eager torch, and the trace records the
ops that they make on its parts. This file removes what stands in the way of that. Each change to a library is
made once, and has no effect outside a trace.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any, TypeVar

import torch
from torch import Tensor

from fshard.capture.origins import refuse
from fshard.compat.subclasses import apply_transformable, pass_unwrapped
from fshard.compat.tensors import make_wrapper
from fshard.compat.tracing import active_transforms
from fshard.ir.graph import find, map_call
from fshard.ir.trace import Leaf
from fshard.trees import four_bit
from fshard.trees.packed import FROZEN, is_packed, rebuilt

T = TypeVar("T")

# Products with a constant weight, their second argument. Their backward passes keep nothing else.
_PRODUCTS = {"bitsandbytes": "MatMul4Bit", "torchao": "LinearNF4"}
_as_traced = ContextVar("as_traced", default=False)


def traceable(tree: T) -> T:
    """Returns the step's arguments with the library's own tensor, on fake parts, for each quantized one."""
    return rebuilt(tree, _fake_4bit)


def refuse_gradient(tensors: object) -> None:
    """Raises if there is a quantized weight among the tensors, of which the step wants gradients."""
    if any(map(is_packed, find([tensors], Tensor))):
        raise refuse("The step differentiates with respect to a quantized weight", FROZEN)


def prepare_quantized(leaves: Sequence[Leaf], is_tracing: Callable[[], bool]) -> None:
    """Gets ready those of the libraries that the user has imported, for a step with these leaves."""
    if _PRODUCTS.keys().isdisjoint(sys.modules) and not any(leaf.part_of for leaf in leaves):
        return
    _keep_wrappers(is_tracing)
    if four_bit.layers() is not None:
        _keep_layers_unchanged(four_bit.layers().Linear4bit, is_tracing)
    for function in torch.autograd.Function.__subclasses__():
        if _PRODUCTS.get(function.__module__.partition(".")[0]) == function.__name__:
            _allow_transforms(function, is_tracing)


@contextmanager
def layers_as_traced() -> Iterator[None]:
    """Has 4-bit layers that run eagerly leave their parameters as they are, as they do in a trace."""
    token = _as_traced.set(True)
    try:
        yield
    finally:
        _as_traced.reset(token)


def _holds(condition: Callable[[], bool]) -> bool:
    """Keeps the condition from `torch.compile`, whose graph it would break."""
    return not torch.compiler.is_dynamo_compiling() and condition()


@cache
def _keep_wrappers(is_tracing: Callable[[], bool]) -> None:
    pass_unwrapped(lambda x: _holds(is_tracing) and is_packed(x))


@cache
def _allow_transforms(function: Any, is_tracing: Callable[[], bool]) -> None:
    def applied(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _holds(is_tracing) and cls is function and not kwargs and active_transforms():
            return apply_transformable(function, args, lambda x: x is args[1])
        inherited: Any = super(function, cls)
        return inherited.apply(*args, **kwargs)

    function.apply = classmethod(applied)


class _Layer:
    """A `Linear4bit`, as its `forward` must see it in order to leave its parameters as they are.

    That would cast the bias in place, and in eval mode, on some CPUs, round and repack the weight for good.
    """

    support_avx512bf16_for_cpu = False

    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        vars(self).update(layer=layer, input_dtype=dtype)

    @property
    def bias(self) -> Any:
        return None if self.layer.bias is None else self.layer.bias.to(self.compute_dtype or self.input_dtype)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.layer, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.layer, name, value)


@cache
def _keep_layers_unchanged(kind: Any, is_tracing: Callable[[], bool]) -> None:
    forward = kind.forward

    @wraps(forward)
    def unchanging(self: Any, x: Tensor) -> Any:
        is_traced = _holds(lambda: is_tracing() or _as_traced.get())
        return forward(_Layer(self, x.dtype) if is_traced else self, x)

    kind.forward = unchanging


def _fake_4bit(data: Tensor, options: dict[str, Any]) -> Tensor:
    kind = _wrapper_for(four_bit.weight_type())
    weight: Tensor = make_wrapper(kind, data.shape, dtype=data.dtype, device=data.device)
    vars(weight).update(options, module=None, wrapped=data)
    return weight


@cache
def _wrapper_for(base: Any) -> type:
    """Returns a `Params4bit` that wraps its data, since a fake can't be one. PEFT knows it by its name."""

    def on_data(cls: Any, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_call(args, kwargs or {}, cls, lambda x: x.wrapped)
        return func(*args, **kwargs)

    def unchanged(self: Any, *args: Any, **kwargs: Any) -> Any:
        """A cast would ruin the packed bytes. The layer has its own dtype to compute in."""
        return self

    members = {"__torch_function__": classmethod(on_data), "__torch_dispatch__": classmethod(on_data)}
    casts = ("to", "type_as", "float", "double", "half", "bfloat16", "detach", "contiguous")
    return type(base)(base.__name__, (base,), members | dict.fromkeys(casts, unchanged))  # type: ignore[no-any-return]
