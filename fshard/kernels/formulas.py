"""A graph of elementwise ops and row reductions, as scalar C++ terms for one element of a row.

A row is the last dimension. An op that slices or joins rows cuts them into parts of one width, and each part
of a value is a term of its own. So a rotary embedding is elementwise in its two halves.
Each op rounds its result to its dtype, as it would in a kernel of its own.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from string import Formatter
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fshard.compat.bindings import define_op
from fshard.compat.ops import is_op, schema_of
from fshard.ir.graph import Graph, Op, Value
from fshard.ir.random import UNIFORM
from fshard.ir.sizes import Window, gcd

_LONGEST_REDUCTION = 1 << 20  # one thread, or one block, takes a whole row

COMPUTED_AS = {
    torch.float16: "float",
    torch.bfloat16: "float",
    torch.float32: "float",
    torch.float64: "double",
    torch.int64: "i64",
    torch.int32: "int",
    torch.bool: "bool",
}
HALVES = {torch.float16: "float16", torch.bfloat16: "bfloat16"}

# By ATen name, with the schema's arguments. These three tables need a result of floating type.
_ARITHMETIC = {
    "add": "{self} + {alpha} * {other}",
    "sub": "{self} - {alpha} * {other}",
    "rsub": "{other} - {alpha} * {self}",
    "mul": "{self} * {other}",
    "div": "{self} / {other}",
    "addcmul": "{self} + {value} * {tensor1} * {tensor2}",
    "neg": "-{self}",
    "abs": "fabs({self})",
    "reciprocal": "1 / {self}",
    "sqrt": "sqrt({self})",
    "rsqrt": "rsqrt({self})",
    "relu": "{self} < 0 ? 0 : {self}",
    "clamp_min": "{self} < {min} || {min} != {min} ? {min} : {self}",
    "threshold_backward": "{self} <= {threshold} ? 0 : {grad_output}",
    "tanh_backward": "{grad_output} * (1 - {output} * {output})",
    "sigmoid_backward": "{grad_output} * (1 - {output}) * {output}",
    "native_dropout_backward": "{grad_output} * {mask} * {scale}",
    "pow 2": "{self} * {self}",
    "pow 3": "{self} * {self} * {self}",
    "pow 0.5": "sqrt({self})",
    "pow -0.5": "rsqrt({self})",
    "pow -1": "1 / {self}",
}
_EXPONENTIAL = {  # the CPU has these in float32 alone
    "exp": "exp({self})",
    "tanh": "tanh({self})",
    "sigmoid": "sigmoid({self})",
    "silu": "{self} / (1 + exp(-{self}))",
    "silu_backward": "{grad_output} * silu_slope({self})",
    "gelu tanh": "{self} / 2 * (1 + gelu_tanh_of({self}))",
    "gelu_backward tanh": "{grad_output} * gelu_tanh_slope({self})",
}
_CUDA_ONLY = {
    **{name: f"{name}({{self}})" for name in ("log", "log1p", "sin", "cos", "tan", "erf", "ceil")},
    "gelu none": "{self} * normal_cdf({self})",
    "gelu_backward none": "{grad_output} * gelu_slope({self})",
}
_SELECTIONS = {"where": "{condition} ? {self} : {other}", "masked_fill": "{mask} ? {value} : {self}"}
_LOGIC = {"bitwise_and": "{self} & {other}", "bitwise_or": "{self} | {other}", "bitwise_not": "!{self}"}
_COMPARISONS = {
    name: f"{{self}} {sign} {{other}}"
    for name, sign in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items()
}
_COPIES = {"_to_copy": "{self}", "expand": "{self}", "full": "{fill_value}"}
_TEXTS = _ARITHMETIC | _EXPONENTIAL | _CUDA_ONLY | _SELECTIONS | _LOGIC | _COMPARISONS | _COPIES
_SOFTMAXES = ("_softmax", "_safe_softmax", "logsumexp")
_RESHAPING = ("slice", "slice_backward", "cat")


def _iota(size: Sequence[int], strides: Sequence[int], start: int, device: torch.device) -> Tensor:
    total = torch.full((), start, dtype=torch.int64, device=device)
    for length, stride in zip(size, strides, strict=True):
        total = total.unsqueeze(-1).add(torch.arange(length, device=device), alpha=stride)
    return total


IOTA = define_op(
    "iota(SymInt[] size, SymInt[] strides, SymInt start, Device device) -> Tensor",
    _iota,
    lambda size, strides, start, device: torch.empty(size, dtype=torch.int64, device=device),
)
"""`start`, plus each element's indices times `strides`. A kernel computes it in place of loading it."""


def _name(op: Op) -> str:
    """Returns the op's key in the tables."""
    schema = schema_of(op.target)
    if schema.namespace != "aten":
        return ""
    if schema.name == "pow":
        exponent = op.arguments["exponent"]
        return f"pow {exponent:g}" if exponent in (2, 3, 0.5, -0.5, -1) else ""
    if schema.name in ("gelu", "gelu_backward"):
        return f"{schema.name} {op.arguments['approximate']}"
    return schema.name


def can_fuse(op: Op) -> bool:
    """Returns whether a kernel on the op's device can compute it."""
    if not is_op(op.target) or len(op.outputs) != 1 or (out := op.outputs[0]) is None or not out.numel:
        return False
    dtypes, cuda = {value.dtype for value in (*op.inputs, out)}, out.device.type == "cuda"
    if not dtypes.issubset(COMPUTED_AS) or not (
        cuda or (out.device.type == "cpu" and torch.float16 not in dtypes)
    ):
        return False
    if op.target in (UNIFORM, IOTA):
        return True
    name, named, floating = _name(op), op.arguments, out.dtype.is_floating_point
    if any(isinstance(item, complex) for item in named.values()):
        return False
    if named.get("rounding_mode") or named.get("memory_format") or name not in (*_TEXTS, *_ROW_OPS):
        return False
    if name in _CUDA_ONLY or name in _EXPONENTIAL or name in _SOFTMAXES:
        floating &= cuda or (name not in _CUDA_ONLY and torch.float64 not in dtypes)
    if name in _ROW_OPS:
        return floating and _along_rows(op, name, named)
    if name in _COMPARISONS:  # torch would compare an integer tensor with a float in float32
        exact = op.inputs[0].dtype.is_floating_point or op.inputs[0].dtype == torch.int64
        whole = op.inputs[0].dtype.is_floating_point or not isinstance(named["other"], float)
        return exact and whole and len({value.dtype for value in op.inputs}) == 1
    if name in _LOGIC:
        return dtypes == {torch.bool}
    if name in _COPIES:
        return name != "_to_copy" or "device" not in op.kwargs
    return floating or name in _SELECTIONS or (name in ("add", "mul") and dtypes == {torch.int64})


def _along_rows(op: Op, name: str, named: dict[str, Any]) -> bool:
    """Returns whether the op works on the last dimension alone, and keeps it."""
    shape, dim = op.inputs[0].shape, named.get("dim")
    dims = [dim] if isinstance(dim, int) else list(dim or ())
    if not shape or dims not in ([-1], [len(shape) - 1]) or not named.get("keepdim", True):
        return False
    if any(value.shape[:-1] != shape[:-1] or value.shape[-1:] <= (1,) for value in op.inputs):
        return False
    if name in _RESHAPING:
        alike = all(value.dtype == op.results[0].dtype for value in op.inputs)
        return alike and named.get("step", 1) == 1 and op.results[0].shape[-1] > 1
    narrows = (
        named.get("dtype") not in (None, torch.float32, torch.float64) or op.inputs[0].dtype == torch.float64
    )
    return shape[-1] <= _LONGEST_REDUCTION and not (narrows and op.inputs[0].dtype != op.results[0].dtype)


def _start(op: Op) -> int:
    """Returns where a slice, or its gradient, begins in the whole row."""
    whole = max(op.inputs[0].shape[-1], op.results[0].shape[-1])
    return Window.of(whole, op.arguments["start"], None).start


def part_width(ops: Iterable[Op]) -> int:
    """Returns the widest parts that the rows of all these ops can be cut into; 0 if each is one element."""
    edges = []
    for op in ops:
        edges += [value.shape[-1] for value in (*op.inputs, *op.results) if value.shape[-1:] > (1,)]
        if _name(op) in ("slice", "slice_backward"):
            edges.append(_start(op))
    return gcd(*edges)


class ScalarTerm(NamedTuple):
    """A scalar. `text` has a `{}` field for each of `args`, which are the numbers of earlier terms."""

    kind: Literal["load", "number", "map", "sum", "max"]
    ctype: str
    text: str = ""
    args: tuple[int, ...] = ()
    slot: int = 0  # of a load among the operands, or of a number among the numbers


class KernelInput(NamedTuple):
    """One part of an input, an output or an iota."""

    value: Value
    start: int  # in its row


@dataclass
class Formula:
    """What a kernel computes. It iterates over `shape`, whose last size is the width of a part."""

    shape: tuple[int, ...]
    terms: list[ScalarTerm] = field(default_factory=list)
    operands: list[KernelInput] = field(default_factory=list)
    numbers: list[float | int] = field(default_factory=list)
    stores: dict[int, int] = field(default_factory=dict)  # the term for each operand that is written
    iotas: dict[Value, tuple[Sequence[int], int]] = field(default_factory=dict)  # strides and start

    def is_row_value(self, slot: int) -> bool:
        return self.operands[slot].value.shape[-1:] <= (1,) < self.shape[-1:]

    @property
    def rowwise(self) -> bool:
        """Whether a row must be taken as a whole."""
        return any(term.kind in ("sum", "max") for term in self.terms) or any(
            map(self.is_row_value, self.stores)
        )


def formula_of(graph: Graph) -> Formula:
    """Returns the formula of ops that `can_fuse`, whose outputs differ at most in their last size."""
    shape = graph.outputs[0].shape
    writer = _TermWriter(Formula((*shape[:-1], part_width(graph.ops) or 1)))
    for op in graph.ops:
        writer.visit(op)
    for value in graph.outputs:
        for k, term in enumerate(writer.parts(value)):
            writer.formula.stores[writer.operand(value, k)] = term
    return writer.formula


class _TermWriter:
    """Adds each op's terms to a formula. Equal terms get one number."""

    def __init__(self, formula: Formula) -> None:
        self.formula, self.width = formula, formula.shape[-1]
        self._parts: dict[Value, list[int]] = {}
        self._numbered: dict[ScalarTerm, int] = {}

    def add(self, term: ScalarTerm) -> int:
        if term not in self._numbered:
            self._numbered[term] = len(self.formula.terms)
            self.formula.terms.append(term)
        return self._numbered[term]

    def map(self, ctype: str, text: str, *args: int) -> int:
        return self.add(ScalarTerm("map", ctype, text, args))

    def reduce(self, kind: Literal["sum", "max"], ctype: str, parts: Sequence[int]) -> int:
        term = parts[0]
        for other in parts[1:]:
            term = self.map(ctype, "{0} + {1}" if kind == "sum" else "{0} > {1} ? {0} : {1}", term, other)
        return self.add(ScalarTerm(kind, ctype, "", (term,)))

    def number(self, ctype: str, number: float) -> int:
        """Adds an argument of the kernel, so that calls that differ only in such numbers share its code."""
        if type(number) is int and number in (0, 1):
            return self.map(ctype, str(number))
        self.formula.numbers.append(number)
        return self.add(ScalarTerm("number", ctype, slot=len(self.formula.numbers) - 1))

    def operand(self, value: Value, part: int) -> int:
        self.formula.operands.append(KernelInput(value, part * self.width))
        return len(self.formula.operands) - 1

    def count(self, value: Value) -> int:
        return max(value.shape[-1] // self.width, 1) if value.shape else 1

    def parts(self, value: Value) -> list[int]:
        if value not in self._parts:
            slots = [self.operand(value, k) for k in range(self.count(value))]
            self._parts[value] = [
                self.add(ScalarTerm("load", COMPUTED_AS[value.dtype], slot=slot)) for slot in slots
            ]
        return self._parts[value]

    def converted(self, term: int, ctype: str) -> int:
        own = self.formula.terms[term].ctype
        if own == ctype:
            return term
        # GCC doesn't vectorize a loop that casts a bool.
        return self.map(ctype, f"{{}} ? ({ctype})1 : ({ctype})0" if own == "bool" else f"({ctype}){{}}", term)

    def rounded(self, term: int, dtype: torch.dtype) -> int:
        term, half = self.converted(term, COMPUTED_AS[dtype]), HALVES.get(dtype)
        return self.map("float", f"from_{half}(to_{half}({{}}))", term) if half else term

    def visit(self, op: Op) -> None:
        out, name, named = op.results[0], _name(op), op.arguments
        if op.target is IOTA:
            self.formula.iotas[out] = named["strides"], named["start"]
            return
        if op.target is UNIFORM:
            terms = self._uniform(out, **named)
        elif name in _ROW_OPS:
            terms = _ROW_OPS[name](self, op, COMPUTED_AS[out.dtype])
        else:
            terms = [self._elementwise(op, name, named, k) for k in range(self.count(out))]
        self._parts[out] = [self.rounded(term, out.dtype) for term in terms]

    def _elementwise(self, op: Op, name: str, named: dict[str, Any], part: int) -> int:
        dtype = op.inputs[0].dtype if name in _COMPARISONS else op.results[0].dtype
        text, ctype = _TEXTS[name], COMPUTED_AS[dtype]
        fields = list(dict.fromkeys(key for _, key, _, _ in Formatter().parse(text) if key))
        args = []
        for key in fields:
            if isinstance(named[key], Value):
                parts = self.parts(named[key])
                term = parts[part % len(parts)]
                args.append(term if name in _SELECTIONS and key == fields[0] else self.converted(term, ctype))
            else:
                term = self.number(ctype, named[key])
                args.append(self.rounded(term, dtype) if name in _COMPARISONS else term)
        numbered = text.format(**{key: f"{{{k}}}" for k, key in enumerate(fields)})
        return self.map(COMPUTED_AS[op.results[0].dtype], numbered, *args)

    def _uniform(self, out: Value, positions: Value, key: Value, salt: int, dtype: torch.dtype) -> list[int]:
        bits, ctype = 1 - round(math.log2(torch.finfo(dtype).eps)), COMPUTED_AS[dtype]
        seed = self.map("u64", "mix({} + ({} + 1ULL) * GAMMA)", *self.parts(key), self.number("i64", salt))
        whole = f"({'int' if bits < 32 else 'i64'})(mix({{}} + {{}} * GAMMA) >> {64 - bits})"
        text = f"{whole} * ({ctype}){2.0**-bits!r}"
        return [self.map(ctype, text, seed, position) for position in self.parts(positions)]


def _wide(writer: _TermWriter, value: Value, ctype: str) -> list[int]:
    return [writer.converted(term, ctype) for term in writer.parts(value)]


def _sum(writer: _TermWriter, op: Op, ctype: str) -> list[int]:
    return [writer.reduce("sum", ctype, _wide(writer, op.inputs[0], ctype))]


def _mean(writer: _TermWriter, op: Op, ctype: str) -> list[int]:
    count = writer.number(ctype, float(op.inputs[0].shape[-1]))
    return [writer.map(ctype, "{} / {}", *_sum(writer, op, ctype), count)]


def _exponentials(writer: _TermWriter, op: Op, ctype: str, shift: str) -> tuple[int, list[int], int]:
    """Returns a row's shift, given as text of its largest element; its exponentials; and their sum."""
    parts = _wide(writer, op.inputs[0], ctype)
    peak = writer.map(ctype, shift, writer.reduce("max", ctype, parts))
    weights = [writer.map(ctype, "exp({} - {})", term, peak) for term in parts]
    return peak, weights, writer.reduce("sum", ctype, weights)


def _softmax(writer: _TermWriter, op: Op, ctype: str) -> list[int]:
    """Writes a softmax. The safe one gives zeros for a row that is all minus infinity."""
    safe = _name(op) == "_safe_softmax"
    _, weights, total = _exponentials(
        writer, op, ctype, "{0} == -infinity<float>() ? 0 : {0}" if safe else "{}"
    )
    scale = writer.map(ctype, "{0} == 0 ? 0 : 1 / {0}" if safe else "1 / {}", total)
    return [writer.map(ctype, "{} * {}", weight, scale) for weight in weights]


def _logsumexp(writer: _TermWriter, op: Op, ctype: str) -> list[int]:
    peak, _, total = _exponentials(writer, op, ctype, "fabs({0}) == infinity<float>() ? 0 : {0}")
    return [writer.map(ctype, "log({}) + {}", total, peak)]


def _softmax_backward(writer: _TermWriter, op: Op, ctype: str) -> list[int]:
    pairs = list(zip(*(_wide(writer, value, ctype) for value in op.inputs), strict=True))
    total = writer.reduce("sum", ctype, [writer.map(ctype, "{} * {}", *pair) for pair in pairs])
    return [writer.map(ctype, "({} - {}) * {}", grad, total, output) for grad, output in pairs]


def _slice(writer: _TermWriter, op: Op, ctype: str) -> list[int]:
    return writer.parts(op.inputs[0])[_start(op) // writer.width :][: writer.count(op.results[0])]


def _slice_backward(writer: _TermWriter, op: Op, ctype: str) -> list[int]:
    zero, count = writer.number(ctype, 0), writer.count(op.results[0])
    return [*[zero] * (_start(op) // writer.width), *writer.parts(op.inputs[0]), *[zero] * count][:count]


def _cat(writer: _TermWriter, op: Op, ctype: str) -> list[int]:
    return [term for value in op.inputs for term in writer.parts(value)]


_ROW_OPS: dict[str, Callable[[_TermWriter, Op, str], list[int]]] = {
    "sum": _sum,
    "mean": _mean,
    "_softmax": _softmax,
    "_safe_softmax": _softmax,
    "_softmax_backward_data": _softmax_backward,
    "logsumexp": _logsumexp,
    "slice": _slice,
    "slice_backward": _slice_backward,
    "cat": _cat,
}
