"""Symbolic sizes: numbers that are worked out from the sizes of a batch, and may differ on the next call.

A `Size` acts as the int that it is now, its *hint*, and also keeps a formula. So the user's step, torch and
the passes all run on it unchanged. Whatever they learn about it, by comparing it or by making it a plain
int, is noted as a *condition*. What they made is right for all sizes that meet the conditions.
"""

import functools
import math
import operator
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from fshard.compat.symbolic import Node, ordinary_layers, unwrap_nodes
from fshard.ir.callers import (
    expects_unhashable,
    in_program,
    is_only_shown,
    package_of,
    type_test_in,
    user_line,
)
from fshard.ir.polynomials import Terms, as_python, common_part, long_division, plus, times

_ORDERS = {"lt": ("<", ">="), "le": ("<=", ">"), "gt": (">", "<="), "ge": (">=", "<")}  # if true, if false

_GROWTH = 16  # how far past its hint a symbol may go. The passes' choices were made for speed at the hint


class Symbols:
    """The symbols of one compilation, `s0`, `s1` and so on, and the conditions on them.

    Once it is closed, a number of its own that someone has kept is just its hint.
    """

    def __init__(self) -> None:
        unwrap_nodes()
        self.conditions: dict[str, str] = {}  # as Python, each with the line of the user's that set it
        self.hints: list[int] = []
        self.is_open, self.is_fixed = True, False
        self.type_test = ""  # a line of the step that would tell a symbolic number from a plain one
        self.undoings: list[Callable[[], None]] = []  # of its runs' changes to Python state, should it fail
        self.numbers: list[_Symbolic] = []
        self._sizes: dict[frozenset[tuple[tuple[str, ...], int]], Size] = {}
        self._by_source: dict[Hashable, int] = {}
        self._solved: dict[str, Terms] = {}  # the symbols that a condition equates with a polynomial
        self._solved_at: dict[str, str] = {}
        self._hints: dict[str, int] = {}  # of each factor

    def new(self, hint: int, source: Hashable, bounded: bool = True) -> int:
        """Returns the symbol for what `source` names, or `hint` if that is 0 or 1, which broadcast."""
        if hint <= 1 or source in self._by_source:
            return self._by_source.get(source, hint)
        name = f"s{len(self.hints)}"
        self.hints.append(hint)
        self.require(f"1 < {name} <= {_GROWTH * max(hint, _GROWTH)}" if bounded else f"1 < {name}")
        self._by_source[source] = self.factor(name, hint)
        return self._by_source[source]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Makes these the symbols that `current_symbols` gives, and closes them afterwards."""
        token = _current.set(self)
        try:
            with ordinary_layers():
                yield
        finally:
            _current.reset(token)
            self.is_open = False
            for number in self.numbers:
                _SET_CLASS(number, _ClosedSize if type(number) is Size else _ClosedReal)

    def note_code(self, code: CodeType) -> None:
        """Takes note of a function that the step runs."""
        self.type_test = self.type_test or type_test_in(code)

    def pin_all(self) -> None:
        """Makes the compilation one for the hints alone."""
        self.is_fixed = True
        for symbol in self._by_source.values():
            operator.index(symbol)

    @property
    def sources(self) -> list[Hashable]:
        """What each symbol stands for."""
        return list(self._by_source)

    def pinned(self) -> dict[int, str]:
        """Returns the symbols that can have only one value, by number, each with the line that says so.

        After `pin_all` there are none, since that says nothing of the next compilation.
        """
        symbols = enumerate(() if self.is_fixed else self._by_source.values())
        return {k: self._solved_at[f"s{k}"] for k, symbol in symbols if not any(self.canonical(symbol))}

    def size(self, terms: Terms) -> Any:
        """Returns the polynomial as an int if it is constant, or else as the one `Size` for it."""
        terms = {factors: n for factors, n in terms.items() if n}
        if not any(terms):
            return terms.get((), 0)
        if (key := frozenset(terms.items())) not in self._sizes:
            hint = sum(n * math.prod(map(self._hints.__getitem__, factors)) for factors, n in terms.items())
            self._sizes[key] = _number(Size, self, as_python(terms), hint)
            self._sizes[key].terms = terms
        return self._sizes[key]

    def factor(self, formula: str, hint: int) -> Any:
        """Returns a `Size` whose formula is no polynomial."""
        self._hints[formula] = hint
        return self.size({(formula,): 1}) if self.is_open else hint

    def require(self, condition: str) -> None:
        if not self.is_open:
            _check_not_running()
        elif condition not in self.conditions:
            self.conditions[condition] = user_line()

    def equate(self, left: Any, right: Any) -> None:
        """Notes that two sizes are equal. After `n % 4 == 0`, for one, 4 is known to divide `n`."""
        difference = self.canonical(left - right) if self.is_open else {}
        for factors, n in common_part(difference).items() if len(difference) > 1 else ():
            nonzero = tuple(factor for factor in factors if factor.isidentifier())  # a quotient may be 0
            difference = long_division(difference, {nonzero: n})[0]
        for symbol in (f"s{k}" for k in reversed(range(len(self.hints)))):
            sign = difference.get((symbol,))
            if sign in (1, -1) and sum(symbol in factors for factors in difference) == 1:
                self._solved[symbol] = {k: -sign * n for k, n in difference.items() if k != (symbol,)}
                self._solved_at[symbol] = user_line()
                return

    def canonical(self, number: Any) -> Terms:
        """Returns the number's polynomial, without the symbols that are known to equal others."""
        terms = _terms(number)
        for symbol, solution in self._solved.items():
            total: Terms = {}
            for factors, n in terms.items():
                term = {tuple(x for x in factors if x != symbol): n}
                total = plus(total, functools.reduce(times, [solution] * factors.count(symbol), term))
            terms = total
        return {factors: n for factors, n in terms.items() if n}


_current: ContextVar[Symbols | None] = ContextVar("symbols", default=None)


def current_symbols() -> Symbols | None:
    """Returns the symbols of the compilation that is running, if it has any."""
    return _current.get()


def _check_not_running() -> None:
    assert not in_program(), "A program holds a symbolic size that was not given this call's value."


class _Symbolic:
    """What a symbolic int and a symbolic float share. Each is an instance of its plain kind too."""

    symbols: Symbols
    formula: str
    hint: Any = None  # hides the property of this name that torch has from 2.14
    results: dict[Hashable, Any]  # of its operations so far

    def pinned(self) -> Any:
        """Returns the hint, which it must then always be."""
        self.symbols.require(f"{self.formula} == {_formula(self.hint)}")
        if type(self) is Size:
            self.symbols.equate(self, self.hint)
        return self.hint

    def __hash__(self) -> int:
        """The user's code gets a plain number's. The rest needs only to find the same formula again."""
        if package_of(caller := sys._getframe(1)) in ("fshard", "torch"):
            return id(self)
        if self.symbols.is_open and expects_unhashable(caller):
            raise TypeError("unhashable type: 'Size'")
        return hash(self.pinned())

    def __repr__(self) -> str:
        return self._text("", sys._getframe(1))

    def __format__(self, spec: str) -> str:
        return self._text(spec, sys._getframe(1))

    def _text(self, spec: str, caller: FrameType) -> str:
        """Returns what the user's code would see of a plain number. That pins it, unless it is only shown."""
        if package_of(caller) in ("fshard", "torch"):
            return self.formula
        return format(self.hint if is_only_shown(caller) else self.pinned(), spec)

    def __eq__(self, other: object) -> Any:
        return self is other or _equal(self, other)

    def __ne__(self, other: object) -> Any:
        equal = self is other or _equal(self, other)
        return equal if equal is NotImplemented else not equal

    def __bool__(self) -> bool:
        self.symbols.require(f"{self.formula} {'!=' if self.hint else '=='} 0")
        if not self.hint and type(self) is Size:
            self.symbols.equate(self, 0)
        return bool(self.hint)

    def __int__(self) -> int:
        return int(self.pinned())

    def __float__(self) -> float:
        return float(self.pinned())

    def __complex__(self) -> complex:
        return complex(self.pinned())

    def __neg__(self) -> Any:
        return operator.mul(self, -1)

    def __pos__(self) -> Any:
        return self

    def __abs__(self: Any) -> Any:
        return -self if self < 0 else self

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __sym_max__(self: Any, other: Any) -> Any:
        return max(self, other)

    def __sym_min__(self: Any, other: Any) -> Any:
        return min(self, other)

    def __sym_float__(self) -> Any:
        return operator.mul(self, 1.0)

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: object) -> Any:
        return self

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return type(self.hint), (self.pinned(),)

    def __array__(self, dtype: object = None, copy: object = None) -> Any:
        return sys.modules["numpy"].array(self.pinned(), dtype=dtype)


class _Int(_Symbolic):
    __class__ = int  # type: ignore[assignment]
    terms: Terms

    def __index__(self) -> int:
        return int(self.pinned())

    def __round__(self, digits: int | None = None) -> Any:
        return self if digits is None else round(self.pinned(), digits)

    def __trunc__(self) -> Any:
        return self

    __floor__ = __ceil__ = __trunc__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(0, name):
            raise AttributeError(f"'int' object has no attribute {name!r}")
        return getattr(self.pinned(), name)

    def bit_length(self) -> int:
        return int(self).bit_length()


class _Float(_Symbolic):
    __class__ = float  # type: ignore[assignment]

    def __int__(self) -> int:
        return int(self.__trunc__())

    def __trunc__(self) -> Any:
        return self.symbols.factor(f"int({self.formula})", int(self.hint))

    def __floor__(self) -> Any:
        return self.symbols.factor(f"int({self.formula} // 1)", int(self.hint // 1))

    def __ceil__(self) -> Any:
        return -(-self).__floor__()

    def __round__(self, digits: int | None = None) -> Any:
        if digits is not None:
            return round(self.pinned(), digits)
        return self.symbols.factor(f"round({self.formula})", round(self.hint))

    def is_integer(self) -> bool:
        return bool(self.pinned().is_integer())


class Size(_Int, torch.SymInt):
    """An int that depends on symbols. There is one object for each polynomial."""


class Real(_Float, torch.SymFloat):
    """A float that depends on symbols, such as `1 / length`."""


class _ClosedSize(_Int):
    """What a `Size` becomes. A real op would take a `SymInt` for a placeholder, and be silently wrong."""


class _ClosedReal(_Float):
    pass


SYMBOLIC = (Size, Real, _ClosedSize, _ClosedReal)
_SET_CLASS = vars(object)["__class__"].__set__


def _number(kind: Any, symbols: Symbols, formula: str, hint: float) -> Any:
    number = object.__new__(kind)
    number.symbols, number.formula, number.hint, number.results = symbols, formula, hint, {}
    number.node = Node(number, type(hint))
    symbols.numbers.append(number)
    return number


def is_symbolic(number: object) -> bool:
    return type(number) in SYMBOLIC


def hint(number: Any) -> Any:
    """Returns what a size is now, for a choice that is right at any size, but better at some."""
    return number.hint if type(number) in SYMBOLIC else number


def _operand(number: Any) -> Any:
    """Returns it as a plain number or a symbolic one that is in use, or None if it is no real number."""
    kind = type(number)
    if kind is int or kind is float:
        return number
    if kind in SYMBOLIC:
        return number if number.symbols.is_open else number.pinned()
    return int(number) if isinstance(number, int) else float(number) if isinstance(number, float) else None


def _formula(number: Any) -> str:
    if type(number) in SYMBOLIC:
        return str(number.formula)
    return f"({number!r})" if number - number == 0 else f"float('{number}')"


def _equal(number: _Symbolic, other: Any) -> Any:
    """Compares two numbers. That they differ is no condition for fshard's own code, but for 0 and 1.

    What it does for unequal sizes is right for equal ones too, and a length of 64 should not need a trace of
    its own because a head is as wide.
    """
    if (operand := _operand(other)) is None:
        return number.pinned() == other if hasattr(other, "__array_interface__") else NotImplemented
    equal = number.hint == hint(operand)
    if equal or (type(operand) is int and 0 <= operand <= 1) or package_of(sys._getframe(2)) != "fshard":
        number.symbols.require(f"{number.formula} {'==' if equal else '!='} {_formula(operand)}")
    if equal and type(number) is Size and isinstance(operand, int):
        number.symbols.equate(number, operand)
    return equal


def _terms(number: Any) -> Terms:
    terms: Terms = number.terms if type(number) is Size else {(): number}
    return terms


def _symbols_of(*numbers: Any) -> Symbols | None:
    return next((x.symbols for x in numbers if type(x) is Size), None)


def gcd(*numbers: int) -> int:
    """Returns `math.gcd`, or with symbolic sizes a divisor that they have in common at every size."""
    symbols = _symbols_of(*numbers)
    if symbols is None:
        return math.gcd(*numbers)
    if len(distinct := {id(x): x for x in numbers if is_symbolic(x) or x}) == 1:
        return abs(*distinct.values())
    polynomials = list(filter(None, map(symbols.canonical, numbers)))
    if not polynomials:
        return 0
    parts = [long_division(terms, common_part(terms))[0] for terms in polynomials]
    shared = (part for part in parts if not any(long_division(other, part)[1] for other in parts))
    divisor = times(common_part(*polynomials), max(shared, key=len, default={(): 1}))
    found: int = abs(symbols.size(divisor))
    return found


def lcm(first: int, second: int) -> int:
    """Returns a common multiple of two positive sizes: of plain ones, the least."""
    return first // gcd(first, second) * second


def divides(divisor: int, number: int) -> bool:
    """Returns whether a positive size divides another at every size."""
    symbols = _symbols_of(divisor, number)
    if symbols is None:
        return number % divisor == 0
    return not long_division(symbols.canonical(number), symbols.canonical(divisor))[1]


class Window(NamedTuple):
    """The indices that a slice takes, like a `range` whose numbers may be symbolic."""

    start: int
    length: int
    step: int

    @staticmethod
    def of(size: int, start: int | None, stop: int | None, step: int = 1) -> "Window":
        """Returns the indices of a slice with a positive step.

        >>> Window.of(10, -7, None, 2)
        Window(start=3, length=4, step=2)
        """

        def clamped(index: int | None, default: int) -> int:
            return default if index is None else max(index + size, 0) if index < 0 else min(index, size)

        first = clamped(start, 0)
        return Window(first, (max(clamped(stop, size) - first, 0) + step - 1) // step, step)


def _floor_division(symbols: Symbols, left: Any, right: Any) -> Any:
    if not right:
        raise ZeroDivisionError("integer division or modulo by zero")
    quotient, rest = map(symbols.size, long_division(symbols.canonical(left), symbols.canonical(right)))
    if type(rest) is int and (type(right) is int or not rest):
        return quotient + (rest and rest // right)
    return quotient + symbols.factor(f"({_formula(rest)}//{_formula(right)})", hint(rest) // hint(right))


_ON_INTS: dict[str, Callable[[Symbols, Any, Any], Any]] = {
    "add": lambda symbols, a, b: symbols.size(plus(_terms(a), _terms(b))),
    "sub": lambda symbols, a, b: symbols.size(plus(_terms(a), _terms(b), -1)),
    "mul": lambda symbols, a, b: symbols.size(times(_terms(a), _terms(b))),
    "floordiv": _floor_division,
    "mod": lambda symbols, a, b: a - a // b * b,
}
_ON_FLOATS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"}


def _computed(name: str, symbols: Symbols, left: Any, right: Any) -> Any:
    """Returns the result of an operator, of which at least one operand is symbolic."""
    ints, plain = isinstance(left, int) and isinstance(right, int), getattr(operator, f"__{name}__")
    if ints and name in _ON_INTS:
        return _ON_INTS[name](symbols, left, right)
    result = plain(hint(left), hint(right))
    if name in _ORDERS:
        if left is not right:
            symbols.require(f"{_formula(left)} {_ORDERS[name][not result]} {_formula(right)}")
        return result
    if name == "pow" and ints and type(right) is int and 0 <= right <= 4:
        return left ** (right - 1) * left if right else 1
    if name in _ON_FLOATS and type(result) is float:
        formula = f"({_formula(left)} {_ON_FLOATS[name]} {_formula(right)})"
        symbols.require(f"type({formula}) is float")  # not a division by zero, nor a root of a negative
        return _number(Real, symbols, formula, result)
    return plain(*(x.pinned() if type(x) in SYMBOLIC else x for x in (left, right)))


def _operator(name: str, reflected: bool) -> Callable[[Any, Any], Any]:
    plain = getattr(operator, f"__{name}__")

    def method(number: Any, other: Any) -> Any:
        key = method, id(other) if type(other) in SYMBOLIC else other if type(other) is int else None
        if number.symbols.is_open and (result := number.results.get((*key, type(other)))) is not None:
            return result
        if (right := _operand(other)) is None:
            if (number.symbols.is_open and isinstance(other, torch.Tensor)) or not hasattr(
                type(other), "__neg__"
            ):
                return NotImplemented
            left, right = number.pinned(), other  # such as a complex number, or NumPy's
        else:
            left = _operand(number)
        left, right = (right, left) if reflected else (left, right)
        symbolic = [x for x in (left, right) if type(x) in SYMBOLIC]
        if not symbolic:
            return plain(left, right)
        result = _computed(name, symbolic[0].symbols, left, right)
        if type(other) in (int, Size) and len(symbolic) == 1 + (type(other) is Size):
            number.results[*key, type(other)] = result
        return result

    return method


for _name in (*_ON_FLOATS, "and", "or", "xor", "lshift", "rshift"):
    setattr(_Symbolic, f"__{_name}__", _operator(_name, reflected=False))
    setattr(_Symbolic, f"__r{_name}__", _operator(_name, reflected=True))
for _name in _ORDERS:
    setattr(_Symbolic, f"__{_name}__", _operator(_name, reflected=False))
