"""Symbolic sizes compute what ints do, wherever their conditions hold."""

import functools
import math
import operator
import random
from collections import Counter, UserDict
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import pytest

from fshard.ir.resizing import Binding, Resizer, compiled
from fshard.ir.sizes import Symbols, Window, divides, gcd, is_symbolic

BINARY = (
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max) * 2,
    *(operator.truediv, lambda a, b: a + 1 if a == b else a * 2, lambda a, b: -(-a // b)),
)
UNARY = (abs, operator.neg, math.floor, math.ceil, round, lambda a: a**2, lambda a: a * 0.3, lambda a: a or 7)


def expression(rng, depth):
    if not depth:
        leaf = rng.choice([0, 1, 0, 1, None])
        number = rng.randint(-3, 9)
        return lambda sizes: number if leaf is None else sizes[leaf]
    fn, parts = (rng.choice(UNARY), 1) if rng.random() < 0.25 else (rng.choice(BINARY), 2)
    operands = [expression(rng, rng.randrange(depth)) for _ in range(parts)]
    return lambda sizes: fn(*(operand(sizes) for operand in operands))


def traced(fn, hints):
    """Returns `fn` of symbols, as a function of sizes that gives None where a condition fails."""
    symbols = Symbols()
    with symbols.in_use():
        result = fn([symbols.new(hint, k) for k, hint in enumerate(hints)])

    def at(sizes):
        binding = Binding(sizes)
        holds = all(binding.meets(compiled(condition)) for condition in symbols.conditions)
        return Resizer().resized(result, binding) if holds else None

    return at


def test_random_arithmetic_is_right_wherever_its_conditions_hold():
    rng, served = random.Random(0), 0
    for _ in range(600):
        fn, hints = expression(rng, 4), [rng.randint(2, 12) for _ in range(2)]
        try:
            expected = fn(hints)
        except ZeroDivisionError:
            continue
        at = traced(fn, hints)
        assert at(hints) == expected
        for sizes in ([rng.randint(2, 30) for _ in range(2)] for _ in range(10)):
            if (got := at(sizes)) is not None:
                assert (got, type(got)) == (fn(sizes), type(fn(sizes)))
                served += 1
    assert served > 3000


@pytest.mark.parametrize(
    "fn",
    [
        lambda n: {5: "five"}.get(n, "other"),
        lambda n: UserDict({5: "five"}).get(n, "other"),
        lambda n: Counter([n])[5],
        lambda n: {"5": "five"}.get(f"{n}", "other"),
        lambda n: len(str((n, n))),
        lambda n: "%d" % n,  # noqa: UP031
        lambda n: isinstance(n, int) + isinstance(n / 2, float),
        lambda n: [0] * n,
        lambda n: n in range(4, 8),
        lambda n: float(np.sqrt(n) + np.float32(2) * n + np.prod([n, 2])),
        lambda n: (math.log(n), 2**n, 1 << n, n & 3, n.bit_length(), n * Fraction(1, 3), n + 1j),
    ],
)
def test_pythons_other_uses_of_an_int_are_right_or_excluded(fn):
    for hint in (5, 6):
        at = traced(lambda sizes: fn(sizes[0]), [hint])
        assert at([hint]) == fn(hint)
        assert all(at([n]) in (None, fn(n)) for n in range(2, 13))


def test_printing_pins_nothing(capsys):
    def shown(sizes):
        print(f"length {sizes[0]}", tuple(sizes))
        return sizes[0] + 1

    assert traced(shown, [5])([9]) == 10
    assert capsys.readouterr().out == "length 5 (5,)\n"


def test_common_divisors_hold_at_every_size():
    def divisors(sizes):
        rows, length = sizes
        shifted = gcd(6 * rows * (length - 1), 4 * length - 4)
        before = divides(4, length)
        assert length % 4 == 0
        return shifted, gcd(rows, length + 1), before, divides(4, length)

    assert traced(divisors, [3, 8])([7, 20]) == (2 * 19, 1, False, True)


def test_a_window_is_the_slice_of_a_range():
    bounds = (None, -9, -3, 0, 2, 5, 9)
    for size, start, stop, step in (
        (n, a, b, c) for n in (0, 5) for a in bounds for b in bounds for c in (1, 3)
    ):
        window, taken = Window.of(size, start, stop, step), range(size)[start:stop:step]
        assert (window.start, window.length) == (taken.start, len(taken))


@dataclass(frozen=True)
class Holder:
    size: int
    fixed: list


def test_resizing_rebuilds_only_what_holds_a_size():
    fixed = [1, 2]

    def made(sizes):
        (n,) = sizes
        holder = Holder(n + 1, fixed)
        return holder, {"same": holder}, lambda: n * 2, functools.partial(operator.add, n), slice(n, None)

    holder, table, closure, partial, part = traced(made, [4])([10])
    assert holder.size == 11 and not is_symbolic(holder.size) and holder.fixed is fixed
    assert table["same"] is holder
    assert (closure(), partial(1), part) == (20, 11, slice(10, None))
