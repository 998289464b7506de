"""What the tracer takes for an assertion is one, in this version of torch."""

import sys

import pytest
import torch
from torch import distributions
from torch.overrides import TorchFunctionMode

from fshard.compat.assertions import TRUTH_TESTS, failure_message

HALF, EYE = torch.tensor([0.5]), torch.eye(2)


class Falsify(TorchFunctionMode):
    """Notes the message of each truth test, and makes the one at `position` false."""

    def __init__(self, position=None):
        super().__init__()
        self.position, self.messages = position, []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in TRUTH_TESTS:
            self.messages.append(failure_message(sys._getframe(1)))
            if len(self.messages) - 1 == self.position:
                return False if func is torch.Tensor.__bool__ else torch.tensor(False)
        return func(*args, **(kwargs or {}))


class Covariance(distributions.Distribution):
    arg_constraints = {  # noqa: RUF012
        "definite": distributions.constraints.positive_definite,
        "semidefinite": distributions.constraints.positive_semidefinite,
    }

    def __init__(self, definite, semidefinite):
        self.definite, self.semidefinite = definite, semidefinite
        super().__init__(validate_args=True)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda: torch._check_tensor_all(HALF > 0, lambda: "too low"), ["too low"]),
        (lambda: torch._check_tensor_all(HALF > 0), ["Expected cond"]),
        (lambda: distributions.Normal(HALF, HALF, True), ["loc of Normal", "scale of Normal"]),
        (lambda: distributions.Exponential(HALF, True).log_prob(HALF), ["rate of", "support of Exponential"]),
        (lambda: distributions.Geometric(HALF, validate_args=True), ["probs of Geometric has"]),
        (lambda: distributions.ContinuousBernoulli(HALF, validate_args=True), ["Bernoulli has invalid"]),
    ],
)
def test_torch_raises_wherever_a_recognized_test_is_false(call, expected):
    with Falsify() as seen:
        call()
    assert None not in seen.messages
    assert all(any(part in message for message in seen.messages) for part in expected)
    for position in range(len(seen.messages)):
        with pytest.raises((RuntimeError, ValueError)), Falsify(position):
            call()


@pytest.mark.parametrize("name", Covariance.arg_constraints)
def test_torch_raises_for_an_asymmetric_matrix(name):
    matrices = {"definite": EYE, "semidefinite": EYE, name: torch.tensor([[2.0, 0], [1, 2]])}
    with Falsify() as seen, pytest.raises(ValueError, match=f"parameter {name}"):
        Covariance(**matrices)
    assert all(f"parameter {name} of Covariance" in message for message in seen.messages[-3:])


def test_a_branch_has_no_message():
    with Falsify() as seen:
        assert (1 if HALF > 0 else 2) == 1
    assert seen.messages == [None]
