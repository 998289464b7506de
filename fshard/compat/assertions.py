"""Recognizes the places where torch tests a tensor's data only in order to raise, and gives their messages.

Each place is known by its function's code object, so a function that torch drops fails the import, and a
test that moves to another function is refused like any other read of data. Messages come from arguments,
read by position, and from public attributes. tests/compat/test_assertions.py makes each truth test in these
functions false in turn, and checks that torch raises.
"""

import contextlib
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.distributions import ContinuousBernoulli, Distribution, Geometric, constraints

ASSERT: Callable[[object, object], None] = torch._assert
TRUTH_TESTS = frozenset({torch._is_all_true, Tensor._is_all_true, Tensor.__bool__})

_NO_MESSAGE = "Expected cond to be True, but got False"


def argument(frame: FrameType, position: int) -> Any:
    """Returns an argument of a running function, whatever the function calls it."""
    assert position < frame.f_code.co_argcount, frame
    return frame.f_locals[frame.f_code.co_varnames[position]]


def failure_message(frame: FrameType, omitted: Callable[[], object] = lambda: None) -> str | None:
    """Returns what the function in `frame` raises if the truth test that it is making is false.

    Returns None if it may do anything else. `omitted()` gives the message of a check that was passed none.
    """
    code = frame.f_code
    if code is ASSERT.__code__:
        return str(argument(frame, 1))
    if code is _CHECK_ALL:
        message = argument(frame, 2)
        return _evaluated(omitted() if message is None else message)
    if code in _SYMMETRY_TESTS and frame.f_back:  # it returns the failed test, for its caller to raise
        frame = frame.f_back
    describe = _VALIDATIONS.get(frame.f_code)
    return describe(argument(frame, 0), frame) if describe else None


def _evaluated(message: object) -> str:
    if message is not None:
        with contextlib.suppress(Exception):  # it is written for a failure, and may read the data
            return str(message() if callable(message) else message)
    return _NO_MESSAGE


def _bad_parameter(distribution: Distribution, frame: FrameType) -> str:
    """Describes the parameter being checked: the variable whose value is a key of `arg_constraints`."""
    kind, wanted = type(distribution).__name__, distribution.arg_constraints
    for value in frame.f_locals.values():
        if isinstance(value, str) and value in wanted:
            return f"Expected parameter {value} of {kind} to satisfy {wanted[value]}"
    return f"Expected the parameters of {kind} to satisfy {wanted}"


def _bad_sample(distribution: Distribution, frame: FrameType) -> str:
    kind = type(distribution).__name__
    return f"Expected the value to be within the support of {kind}, {distribution.support}"


def _bad_probs(distribution: Distribution, frame: FrameType) -> str:
    return f"The parameter probs of {type(distribution).__name__} has invalid values"


_CHECK_ALL = torch._check_tensor_all_with.__code__
_SYMMETRY_TESTS = [
    type(constraint).check.__code__
    for constraint in (constraints.positive_definite, constraints.positive_semidefinite)
]
_VALIDATIONS: dict[CodeType, Callable[[Distribution, FrameType], str]] = {
    Distribution.__init__.__code__: _bad_parameter,
    Distribution._validate_sample.__code__: _bad_sample,
    Geometric.__init__.__code__: _bad_probs,
    ContinuousBernoulli.__init__.__code__: _bad_probs,
}
