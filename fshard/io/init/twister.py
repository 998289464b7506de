"""Jumps ahead in torch's CPU generator, in a few milliseconds whatever the distance.

The Mersenne Twister's words follow a linear recurrence over GF(2). So if t^d leaves the remainder r modulo
the recurrence's characteristic polynomial, word d + j is the XOR of the words i + j for the terms t^i of r.
A polynomial is an `int` here, whose bit i is the coefficient of t^i.
"""

import operator
from collections.abc import Iterable
from functools import cache, lru_cache, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fshard.compat.tensors import BLOCK, read_twister, with_twister

Words = NDArray[np.uint32]
_DEGREE = 19937
_MIDDLE = 397
_TWIST = 0x9908B0DF
_NEAR = 1 << 20  # words that it is quicker to step over
_BATCH = 128  # blocks that fit in the L2 cache


def jumped(state: Tensor, words: int) -> Tensor:
    """Returns the generator's state after it has drawn this many more 32-bit words."""
    block, drawn = read_twister(state)
    blocks, last = divmod(drawn + words - 1, BLOCK)
    if blocks > 0:
        # Count from the next block: the first word of a seeded one doesn't follow the recurrence.
        twister = np.random.MT19937(0)
        twister.state = {"bit_generator": "MT19937", "state": {"key": block, "pos": BLOCK}}
        distance = (blocks - 1) * BLOCK
        if distance < _NEAR:
            twister.random_raw(distance, output=False)
            block = _next_words(twister, BLOCK)
        else:
            terms = _power_terms(distance)
            windows = np.lib.stride_tricks.sliding_window_view(_next_words(twister, _DEGREE + BLOCK), BLOCK)
            batches = (windows[terms[at : at + _BATCH]] for at in range(0, len(terms), _BATCH))
            block = reduce(np.bitwise_xor, (np.bitwise_xor.reduce(batch) for batch in batches))
    return with_twister(state, block, last + 1)


def _next_words(twister: np.random.MT19937, count: int) -> Words:
    """Returns the next words of the recurrence. NumPy gives them tempered, which is undone here."""
    words: NDArray[Any] = twister.random_raw(count).astype(np.uint32)
    words ^= words >> 18
    words ^= (words << 15) & np.uint32(0xEFC60000)
    tempered = words
    for _ in range(4):  # each round recovers seven more bits
        words = tempered ^ ((words << 7) & np.uint32(0x9D2C5680))
    words ^= (words >> 11) ^ (words >> 22)
    return words


@lru_cache(maxsize=256)
def _power_terms(exponent: int) -> NDArray[np.int16]:
    """Returns the terms of t^exponent modulo the characteristic polynomial."""
    power = 1
    for bit in f"{exponent:b}":
        square = int(f"{power:b}", 4)  # over GF(2), squaring doubles each term's exponent
        power = _remainder(square << int(bit))
    return _terms(power)


def _remainder(polynomial: int) -> int:
    """Returns the remainder modulo the characteristic polynomial.

    Write that as t^n (1 + u). Dividing by 1 + u is multiplying by (1 + u)(1 + u^2)(1 + u^4)...
    """
    terms, quotient = _characteristic_terms(), polynomial >> _DEGREE
    gaps = [_DEGREE - term for term in terms[:-1]]
    while gaps := [gap for gap in gaps if gap < quotient.bit_length()]:
        quotient ^= _total(quotient >> gap for gap in gaps)
        gaps = [2 * gap for gap in gaps]
    return polynomial ^ _total(quotient << term for term in terms)


@cache
def _characteristic_terms() -> list[int]:
    """Returns the terms of the characteristic polynomial, by Horner's rule over the twist's bits.

    The lower 31 come from the next word.
    """
    polynomial = 1
    for bit in range(32):
        later = bit < 31
        polynomial = (polynomial << BLOCK - later) ^ (polynomial << _MIDDLE - later) ^ (_TWIST >> bit & 1)
    terms: list[int] = _terms(polynomial).tolist()
    return terms


def _terms(polynomial: int) -> NDArray[np.int16]:
    data = np.frombuffer(polynomial.to_bytes(_DEGREE // 8 + 1, "little"), np.uint8)
    return np.flatnonzero(np.unpackbits(data, bitorder="little")).astype(np.int16)


def _total(polynomials: Iterable[int]) -> int:
    return reduce(operator.xor, polynomials, 0)
