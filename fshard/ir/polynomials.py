"""Polynomials with integer coefficients, which are the formulas of symbolic sizes."""

import functools
import math
import operator
from collections import Counter

Terms = dict[tuple[str, ...], int]
"""A polynomial: the coefficient of each product of factors. A factor is a symbol or a floor division."""


def plus(left: Terms, right: Terms, sign: int = 1) -> Terms:
    """Returns their sum, or with a `sign` of -1 their difference."""
    return left | {factors: left.get(factors, 0) + sign * n for factors, n in right.items()}


def times(left: Terms, right: Terms) -> Terms:
    terms: Terms = {}
    for some, m in left.items():
        for more, n in right.items():
            factors = tuple(sorted(some + more))
            terms[factors] = terms.get(factors, 0) + m * n
    return terms


def long_division(dividend: Terms, divisor: Terms) -> tuple[Terms, Terms]:
    """Returns a quotient, and the terms that the divisor's leading one doesn't divide."""

    def leading(terms: Terms) -> tuple[str, ...]:
        return max(terms, key=lambda factors: (len(factors), factors[::-1]))

    quotient: Terms = {}
    rest: Terms = {}
    lead = leading(divisor)
    while dividend := {factors: n for factors, n in dividend.items() if n}:
        top = leading(dividend)
        if dividend[top] % divisor[lead] or any(top.count(x) < lead.count(x) for x in lead):
            rest[top] = dividend.pop(top)
            continue
        factors = list(top)
        for factor in lead:
            factors.remove(factor)
        term = {tuple(factors): dividend[top] // divisor[lead]}
        quotient, dividend = plus(quotient, term), plus(dividend, times(term, divisor), -1)
    return quotient, rest


def common_part(*polynomials: Terms) -> Terms:
    """Returns the largest single term that divides every term of them all."""
    terms = [term for each in polynomials for term in each.items()]
    shared = functools.reduce(operator.and_, (Counter(factors) for factors, _ in terms))
    return {tuple(sorted(shared.elements())): math.gcd(*(n for _, n in terms))}


def as_python(terms: Terms) -> str:
    """Returns it as an expression that needs no further brackets."""
    products = [
        "*".join([str(n)] * (n != 1 or not factors) + [*factors]) for factors, n in sorted(terms.items())
    ]
    return products[0] if len(products) == 1 and "*" not in products[0] else f"({'+'.join(products[::-1])})"
