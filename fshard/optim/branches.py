"""Records code that reads tensors into Python numbers and branches on them, as optimizers' steps do.

`item()` gives a 0-d float64 tensor that acts as a Python float. A branch on a tensor is taken both ways, in
separate runs, and `where` picks between the results. So the graph holds for every value.
"""

import inspect
import math
import re
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fshard.capture.decompositions.scalars import FORMS
from fshard.capture.decompositions.table import decomposer_for
from fshard.capture.reads import Why
from fshard.capture.recorder import Recorder
from fshard.compat.isolation import as_if_eager
from fshard.errors import TraceError
from fshard.ir.builder import twin
from fshard.ir.graph import Value, find_in_call, map_call

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

CPU = torch.device("cpu")

_MOST_PATHS = 64
_MATH = (
    "sqrt",
    "exp",
    "expm1",
    "log",
    "log2",
    "log10",
    "log1p",
    "pow",
    "sin",
    "cos",
    "tanh",
    "floor",
    "ceil",
)
_MATH_LOCK = threading.RLock()
_PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)
_MAKES_A_TENSOR = re.compile("^(full|clone|to|double)$|^new_|_like$")
_UNREADABLE = Why(
    "It needs a tensor's value in Python",
    "What item() returns serves for arithmetic, comparisons, math's functions and torch's, but can't "
    "become an int, a float or a shape.",
)


class Brancher(TorchFunctionMode):
    """Records into one graph, in which equal calls on equal values give the same value."""

    def __init__(self) -> None:
        self.recorder = Recorder(CPU, decomposer_for)
        self._numbers: dict[int, Tensor] = {}  # by id, the tensors that stand for Python floats
        self._answers: dict[Value, bool] = {}
        self._default, self._branches = True, 0
        self._refusal: TraceError | None = None
        self._merged: dict[tuple[Value, Value, Value], Value] = {}

    def number(self, x: Tensor | float) -> Tensor:
        """Returns a tensor that acts as this Python float would."""
        if isinstance(x, Tensor):
            return self._as_number(x.detach().reshape(()).to(torch.float64, copy=True))
        return self._as_number(torch.full((), float(x), dtype=torch.float64, device=CPU))

    def is_number(self, x: object) -> bool:
        return id(x) in self._numbers

    def one_path(self, run: Callable[[], dict[K, Value]], answer: bool) -> tuple[dict[K, Value], set[Value]]:
        """Returns the results of a run in which each branch gets this answer, and their conditions."""
        results, asked = self._run(run, {}, answer)
        return results, set(asked)

    def all_paths(self, run: Callable[[], dict[K, Value]]) -> dict[K, Value]:
        """Returns values that equal the results of `run`, whichever way its branches go."""
        paths = 0

        def explore(given: Mapping[Value, bool]) -> dict[K, Value]:
            nonlocal paths
            if (paths := paths + 1) > _MOST_PATHS:
                raise TraceError(f"Its branches on tensors' values make more than {_MOST_PATHS} paths.")
            results, asked = self._run(run, given, True)
            while asked:
                condition = asked.pop()
                others = explore({**given, **dict.fromkeys(asked, True), condition: False})
                results = self.select(condition, results, others)
            return results

        return explore({})

    def select(self, condition: Value, yes: Mapping[K, Value], no: Mapping[K, Value]) -> dict[K, Value]:
        """Returns the values of `yes` where the condition holds, and else those of `no`."""
        if yes.keys() != no.keys() or any(yes[key].shape != no[key].shape for key in yes):
            raise TraceError("The entries of its state, or their shapes, differ from step to step.")
        return {key: self._merge(condition, yes[key], no[key]) for key in yes}

    def _merge(self, condition: Value, yes: Value, no: Value) -> Value:
        """Selects as early as it can, so that a branch between two numbers costs no pass over a tensor."""
        if yes is no:
            return yes
        if (key := (condition, yes, no)) not in self._merged:
            builder = self.recorder.builder
            first, second = builder.producers.get(yes), builder.producers.get(no)
            if first and second and first.signature == second.signature and first.outputs == (yes,):
                op = first.with_inputs(map(partial(self._merge, condition), first.inputs, second.inputs))
                (merged,) = builder.add(op.target, op.args, op.kwargs, (twin(yes),))
                assert merged is not None
            else:
                merged = builder.call(torch.ops.aten.where.self, condition, yes, no)
            self._merged[key] = merged
        return self._merged[key]

    def _run(
        self, run: Callable[[], dict[K, Value]], given: Mapping[Value, bool], default: bool
    ) -> tuple[dict[K, Value], list[Value]]:
        self._answers, self._default, self._branches = dict(given), default, 0
        recorder = self.recorder
        with (
            as_if_eager(),
            recorder.recording(),
            recorder.without_reads(_UNREADABLE),
            _math_on_tensors(),
            self,
        ):
            results = run()
        if self._refusal:  # the class caught it, and went a way that it wouldn't on real tensors
            raise self._refusal
        return results, list(self._answers)[len(given) :]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._handle(func, args, kwargs or {})
        except TraceError as error:
            self._refusal = error
            raise

    def _handle(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func is Tensor.item:
            return self.number(args[0])
        if func in (Tensor.__bool__, Tensor.is_nonzero):
            return self._decide(args[0])
        if (
            func in _PRODUCTS
            and min(x.ndim for x in args) > 1
            and args[0].shape[-1] == args[1].shape[-2] == 1
        ):
            return args[0] * args[1]  # of which a rank can make just its own range
        if func is Tensor.__setitem__ and _is_flag(args[1]) and args[0].ndim == 0:  # torch would read it
            return args[0].masked_fill_(*args[1:])
        tensors = find_in_call(args, kwargs, Tensor)
        others = [x for x in tensors if not self.is_number(x)]
        if len(others) < len(tensors):
            if func in (torch.tensor, torch.as_tensor) and isinstance(args[0], Tensor):
                return args[0].to(kwargs.get("dtype") or torch.get_default_dtype(), copy=True)
            if args and self.is_number(args[0]):
                func = _out_of_place(func)
            if not others:
                result = self._call(func, args, kwargs)
                if _MAKES_A_TENSOR.search(func.__name__):
                    return result
                # Python's booleans add up as integers, which torch's don't.
                return self._decide(result) if _is_flag(result) else self._as_number(result)
            args, kwargs = map_call(args, kwargs, Tensor, partial(self._beside, others[0]))
        return self._call(func, args, kwargs)

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = FORMS[func](self.recorder, func, *args, **kwargs) if func in FORMS else NotImplemented
        return func(*args, **kwargs) if result is NotImplemented else result

    def _as_number(self, x: T) -> T:
        if isinstance(x, Tensor) and x.ndim == 0 and x.dtype == torch.float64:
            self._numbers[id(x)] = x
        return x

    def _beside(self, other: Tensor, x: Tensor) -> Tensor:
        """Casts a number as a kernel would that applies it to `other`."""
        if not self.is_number(x):
            return x
        inexact = other.is_floating_point() or other.is_complex()
        dtype = other.dtype.to_real() if inexact else torch.get_default_dtype()
        return x.to(torch.promote_types(dtype, torch.float32) if other.ndim else dtype)

    def _decide(self, x: Tensor) -> bool:
        self._branches += 1
        if self._branches > _MOST_PATHS:  # as in a loop that this answer never ends
            raise TraceError(f"It takes more than {_MOST_PATHS} branches on tensors' values.")
        return self._answers.setdefault(self.recorder.value_of(x.reshape(()).bool()), self._default)


@contextmanager
def _math_on_tensors() -> Iterator[None]:
    """Lets `math`'s functions take the tensors. They would ask for a float, which none can give.

    Other threads find the functions as they were, and so does a module that is imported meanwhile.
    """
    thread = threading.get_ident()

    class Math(ModuleType):
        def __getattribute__(self, name: str) -> Any:
            found = super().__getattribute__(name)
            if name not in _MATH or threading.get_ident() != thread:
                return found
            frame = inspect.currentframe()
            importing = frame and frame.f_back and frame.f_back.f_code.co_name == "<module>"
            return found if importing else partial(_call_math, name, found)

    with _MATH_LOCK:
        before = type(math)
        try:
            math.__class__ = Math
            yield
        finally:
            math.__class__ = before


def _call_math(name: str, original: Callable[..., float], *args: Any) -> Any:
    numbers: list[Any] = [x.item() if isinstance(x, Tensor) else x for x in args]
    if not any(isinstance(x, Tensor) for x in numbers):
        return original(*args)
    if len(numbers) == 2:
        x, y = numbers
        return x**y if name == "pow" else math.log(x) / math.log(y)
    return getattr(numbers[0], name)()


def _is_flag(index: object) -> bool:
    return isinstance(index, Tensor) and index.ndim == 0 and index.dtype == torch.bool


def _out_of_place(func: Any) -> Any:
    """Returns the function behind `x += y` that leaves `x` alone, as Python does a float."""
    name = getattr(func, "__name__", "")
    if name in (
        "__iadd__",
        "__isub__",
        "__imul__",
        "__idiv__",
        "__itruediv__",
        "__ifloordiv__",
        "__imod__",
        "__ipow__",
    ):
        return getattr(Tensor, f"__{name[3:]}")
    return getattr(Tensor, name[:-1], func) if name.endswith("_") and not name.startswith("_") else func
