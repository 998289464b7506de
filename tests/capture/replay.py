"""Calls a step again and again as `shard` does, beside a twin that runs eagerly."""

import optree
import torch

from tests.capture.interpreter import run, traced

X = torch.arange(6.0).view(2, 3) / 6


class Replayed:
    def __init__(self, fn):
        self.fn, self.traces = fn, []

    def __call__(self, *args):
        result = next(
            (result for result in self.traces if not result.advances and result.still_valid()), None
        )
        if result is None:
            self.traces.append(result := traced(self.fn, *args))
        return run(result, *args)


def follows_eager(build, calls=4):
    """`build` gives a step, and a function to call after each call, whose results are compared too."""
    (ours, after_ours), (theirs, after_theirs) = (torch.manual_seed(0) and build() for _ in range(2))
    step = Replayed(ours)
    for call in range(calls):
        x = X + call
        torch.testing.assert_close(step(x), optree.tree_leaves(theirs(x)), rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(after_ours(), after_theirs(), rtol=1e-4, atol=1e-4)
    return step


def notices(fn, change):
    """Asserts that the step's result changes with `change`, as eager's does."""
    step, before = Replayed(fn), fn(X)
    torch.testing.assert_close(step(X), [before])
    change()
    assert not torch.equal(fn(X), before)
    torch.testing.assert_close(step(X), [fn(X)])
    return step
