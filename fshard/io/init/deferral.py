"""Runs `init` without computing its large tensors, so that each rank can compute only its own piece.

A *deferred* tensor is a plain CPU tensor whose memory is still untouched, and whose storage has an `InitExpr`
in its place. Fills, draws and elementwise ops change only the expression. Any other use computes it first.
So does a call of native code, which could reach the memory without an op. Access that escapes even that is
found out afterwards, and refused.
"""

import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import BuiltinFunctionType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from fshard.compat.frames import Unwatched, can_watch_native_calls, watching_native_calls
from fshard.compat.ops import Schema, Target, definition, is_op, schema_of, with_tensors
from fshard.compat.tensors import is_ordinary, is_untouched, storage_users, watch_memory
from fshard.compat.tracing import Interceptor, is_wrapper_subclass, no_function_modes, plain_dispatch
from fshard.errors import CheckpointError
from fshard.io.init.expressions import InitExpr, InitOp, Search, state_after, words_per_element
from fshard.ir.graph import find, find_in_call, leaves_of, map_call

aten = torch.ops.aten

LARGE = 1 << 18  # elements. Less is quicker to compute than to defer
OVERWRITES = (aten.normal_, aten.uniform_, aten.fill_, aten.zero_, aten.copy_)

_MAX_DEPTH = 64
_SPARE_PARTS = 32

_FACTORIES: dict[str, Callable[[Mapping[str, Any]], tuple[Any, ...]]] = {
    "empty": lambda named: (aten.zero_.default,),
    "zeros": lambda named: (aten.zero_.default,),
    "ones": lambda named: (aten.fill_.Scalar, 1),
    "full": lambda named: (aten.fill_.Scalar, named["fill_value"]),
    "rand": lambda named: (aten.uniform_.default,),
    "randn": lambda named: (aten.normal_.default,),
    "normal": lambda named: (aten.normal_.default, named["mean"], named["std"]),
}
_ELEMENTWISE = frozenset({"_to_copy", "clone", "masked_fill", "masked_fill_"})  # besides those tagged so
_DENSE = (None, torch.preserve_format, torch.contiguous_format)

# The methods that reach a tensor's memory without an op.
_READS = frozenset({"tolist", "__repr__", "__format__"})
_EXPOSES = frozenset(
    {"numpy", "__array__", "__dlpack__", "data_ptr", "const_data_ptr", "untyped_storage", "storage"}
    | {"share_memory_", "apply_", "map_", "map2_", "__deepcopy__", "__reduce_ex__"}
)
# Every queue, event and condition calls one of these to wake a thread. `with lock:` and logging call none.
_SIGNALS = frozenset(
    {"lock.acquire", "lock.release", "RLock._is_owned", "SimpleQueue.put", "SimpleQueue.put_nowait"}
)


@dataclass
class _Contents:
    """What a deferred storage stands for."""

    expr: InitExpr
    computed: bool = False  # something has read it, so the memory holds the values too


class Deferral:
    """The deferred tensors of one run of `init`.

    Args:
        search: Answers `any` and `all`, with which `trunc_normal_` rejects values.
    """

    def __init__(self, search: Search) -> None:
        self._search = search
        self._contents: weakref.WeakKeyDictionary[UntypedStorage, _Contents] = weakref.WeakKeyDictionary()
        self._temporaries: list[tuple[Tensor, int]] = []  # an alias of each, and its storage's users with it
        self._thread: int | None = None
        self._native_calls = 0  # those that are running

    @contextmanager
    def active(self, stand_in: type[Tensor]) -> Iterator[None]:
        """Watches every use of a tensor. Ops on a `stand_in` are left to it, to pass on to `call`.

        It sees only this thread's, so it defers nothing once there is a worker to hand a tensor to.
        Daemon threads are nearly always there, for progress bars and logs, so they count only when signalled.
        """
        start, own = threading.Thread.start, threading.current_thread()

        def start_unwatched(thread: threading.Thread) -> None:
            if threading.current_thread() is own:
                self._thread = None
                with Unwatched(), plain_dispatch():
                    self.compute_all()
            start(thread)

        def on_native_call(function: BuiltinFunctionType, starts: bool) -> None:
            if _bypasses_ops(function) or (others and function.__qualname__ in _SIGNALS):
                self._native_calls += 1 if starts else -1
                if starts:
                    with plain_dispatch():
                        self.compute_all()

        def handle(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            with no_function_modes():
                args = with_tensors(op, args)
                if is_op(op) and any(True for _ in find_in_call(args, kwargs, stand_in)):
                    return op(*args, **kwargs)
                return self.call(op, args, kwargs)

        others = set(threading.enumerate()) - {own, threading.main_thread()}
        watchable = can_watch_native_calls() and all(thread.daemon for thread in others)
        self._thread = own.ident if watchable else None
        try:
            with (
                _Escapes(self),
                Interceptor(handle),
                patch.object(threading.Thread, "start", start_unwatched),
                watching_native_calls(on_native_call),
            ):
                yield
        finally:
            self._thread = None

    def make(self, shape: Sequence[int], expr: InitExpr) -> Tensor:
        x = torch.empty(shape, dtype=expr.dtype, device="cpu")
        watch_memory(x)
        self._contents[x.untyped_storage()] = _Contents(expr)
        return x

    def expr_of(self, x: Tensor) -> InitExpr | None:
        """Returns the values of `x`, if it is a contiguous range of a deferred tensor."""
        contents = self._contents_of(x)
        if contents is None or x.dtype != contents.expr.dtype or not x.is_contiguous():
            return None
        if x.is_conj() or x.is_neg() or not x.numel():
            return None
        start = int(x.storage_offset())
        return contents.expr.between(start, start + x.numel())

    def compute(self, tensors: Iterable[Tensor], *, for_good: bool) -> None:
        """Puts the values in memory. Unless they are only to be read, the expression goes `for_good`."""
        for x in tensors:
            if self._contents_of(x):
                self._compute(x.untyped_storage(), for_good)

    def compute_all(self) -> None:
        self._forget_unused()
        self._temporaries.clear()
        for storage in list(self._contents):
            if self._contents_of(_tensor_on(storage, torch.uint8)):
                self._compute(storage, for_good=True)

    def call(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Defers the op, or else runs it."""
        tensors = list(find_in_call(args, kwargs, Tensor))
        opaque = not is_op(op) or op.namespace != "aten" or any(map(is_wrapper_subclass, tensors))
        if opaque or self._native_calls or threading.get_ident() != self._thread:
            self.compute_all()
            return op(*args, **kwargs)
        schema = schema_of(op)
        if schema.view and not definition(op, "cpu"):
            result = op(*args, **kwargs)
            # `torch.tensor` reads single elements without an op.
            self.compute((x for x in find(leaves_of(result), Tensor) if x.numel() == 1), for_good=True)
            return result
        named = schema.bind(args, kwargs)
        if not schema.outs and named.get("memory_format") in _DENSE and not named.get("pin_memory"):
            for attempt in (self._factory, self._elementwise, self._truth):
                if (result := attempt(op, schema, args, kwargs)) is not None:
                    return result
        self.compute(find([named[name] for name in schema.written], Tensor), for_good=True)
        self.compute(tensors, for_good=False)
        return op(*args, **kwargs)

    def _factory(self, op: Any, schema: Schema, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        named, like = schema.bind(args, kwargs), schema.name.endswith("_like")
        filler = _FACTORIES.get(schema.name.removeprefix("new_").removesuffix("_like"))
        if filler is None or not (like or "size" in named):
            return None
        shape = torch.Size(named["self"].shape if like else named["size"])
        dense = not like or (is_ordinary(named["self"]) and named["self"].is_contiguous())
        if shape.numel() >= LARGE and dense and min(shape) > 0:
            sample = op(**named | ({"self": named["self"].new_empty(0)} if like else {"size": [0]}))
            fill, *operands = filler(named)
            if is_ordinary(sample) and sample.device.type == "cpu":
                node = InitOp(shape.numel(), sample.dtype, fill, tuple(operands), overwrites=True)
                if deferred := _started(node, named.get("generator")):
                    return self._temporary(shape, InitExpr.of(deferred))
        return op(*args, **kwargs)

    def _elementwise(self, op: Any, schema: Schema, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        overwrites, in_place = op.overloadpacket in OVERWRITES, bool(schema.written)
        pointwise = torch.Tag.pointwise in schema.tags or schema.name in _ELEMENTWISE
        if not (overwrites or (pointwise and not _draws(op))) or len(schema.returned) != 1:
            return None
        tensors = list(find_in_call(args, kwargs, Tensor))
        wide = [x for x in tensors if x.ndim or not x.is_cpu]
        if not wide or not all(self._is_pending(x) and x.shape == wide[0].shape for x in wide):
            return None
        first = wide[0]
        if first is not args[0] if in_place else first.numel() < LARGE:
            return None
        self.compute((x for x in tensors if not x.ndim), for_good=True)
        options = {name: item for name, item in kwargs.items() if name != "generator"}
        dtype = first.dtype
        if not _draws(op):  # a small call finds the result's dtype, and raises what the real one would
            small, named = map_call(args, options, Tensor, lambda x: x.new_ones(2) if x.ndim else x)
            sample = op(*small, **named)
            if not is_ordinary(sample) or not sample.is_cpu:
                return None
            dtype = sample.dtype
            if dtype.is_floating_point and not any(x.is_floating_point() for x in wide):
                return None  # it may be the default dtype, which can change before the op runs
        operands = map_call(args[overwrites:], options, Tensor, lambda x: self.expr_of(x) or x.clone())
        node = InitOp(first.numel(), dtype, op, *operands, overwrites=overwrites, in_place=in_place)
        whole = self._contents[first.untyped_storage()].expr
        if node.depth > _MAX_DEPTH or len(whole.parts) > _SPARE_PARTS + whole.numel // LARGE:
            return None
        if (deferred := _started(node, kwargs.get("generator"))) is None:
            return None
        if not in_place:
            return self._temporary(first.shape, InitExpr.of(deferred))
        written = whole.overwritten(int(first.storage_offset()), InitExpr.of(deferred))
        self._contents[first.untyped_storage()] = _Contents(written)
        return first

    def _truth(self, op: Any, schema: Schema, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op not in (aten.any.default, aten.all.default) or not self._is_pending(args[0]):
            return None
        expr, sought = self.expr_of(args[0]), op is aten.any.default
        assert expr is not None
        if expr.numel < LARGE:
            return None
        found = self._search(expr, lambda chunk: bool(op(chunk)) == sought)
        return op(args[0].new_full((1,), found == sought))

    def _temporary(self, shape: Sequence[int], expr: InitExpr) -> Tensor:
        """Returns a deferred tensor that outlives `init`'s use of it, for one last look at its memory."""
        self._forget_unused()
        x = self.make(shape, expr)
        alias = _tensor_on(x.untyped_storage(), x.dtype)
        self._temporaries.append((alias, storage_users(alias)))
        return x

    def _forget_unused(self) -> None:
        self._temporaries = [
            (x, users) for x, users in self._temporaries if self._is_pending(x) and storage_users(x) >= users
        ]

    def _contents_of(self, x: Tensor) -> _Contents | None:
        plain = is_ordinary(x) and not is_wrapper_subclass(x)
        contents = self._contents.get(x.untyped_storage()) if plain else None
        if contents is None or is_untouched(x):
            return contents
        del self._contents[x.untyped_storage()]
        if contents.computed:
            return None
        raise CheckpointError(
            f"init gave a tensor of {contents.expr.numel:,} elements to code that fshard can't watch, "
            "such as a native callback or a thread that polls, before its values were computed. "
            "Call data_ptr() on the tensor first, which computes them."
        )

    def _is_pending(self, x: Tensor) -> bool:
        return self.expr_of(x) is not None and not self._contents[x.untyped_storage()].computed

    def _compute(self, storage: UntypedStorage, for_good: bool) -> None:
        contents = self._contents[storage]
        if not contents.computed:
            memory = _tensor_on(storage, contents.expr.dtype)
            contents.expr.write(memory, [(0, contents.expr.numel)])
            watch_memory(memory)
            contents.computed = True
            self._temporaries = [
                pair for pair in self._temporaries if pair[0].untyped_storage() is not storage
            ]
        if for_good:
            del self._contents[storage]
            storage.data_ptr()  # ends the watch


class _Escapes(TorchFunctionMode):
    """Computes a deferred tensor before Python or NumPy gets at its memory."""

    def __init__(self, deferral: Deferral) -> None:
        super().__init__()
        self._deferral = deferral

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in _READS or name in _EXPOSES:
            with Unwatched(), plain_dispatch():
                self._deferral.compute(find(args, Tensor), for_good=name in _EXPOSES)
        return func(*args, **(kwargs or {}))


def _bypasses_ops(function: BuiltinFunctionType) -> bool:
    """Returns whether a C function may use a tensor's memory with no op and no method of the tensor."""
    package = (function.__module__ or "builtins").partition(".")[0]
    return "to_dlpack" in function.__name__ if package == "torch" else package not in sys.stdlib_module_names


def _tensor_on(storage: UntypedStorage, dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage)


def _draws(op: Target) -> bool:
    return torch.Tag.nondeterministic_seeded in schema_of(op).tags


def _started(node: InitOp, generator: torch.Generator | None) -> InitOp | None:
    """Returns the node, or None if it can't be deferred. A draw moves its generator on, as if it had run."""
    if not _draws(node.op):
        return node
    generator = generator or torch.default_generator
    if generator.device.type != "cpu" or not words_per_element(node.op, node.dtype):
        return None
    node = replace(node, state=generator.get_state())
    generator.set_state(state_after(node))
    return node
