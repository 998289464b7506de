"""A quick sample of the sweep over transformers' architectures, whose own module runs all of them."""

from unittest import mock

import pytest

import fshard

pytest.importorskip("transformers")
sweep = pytest.importorskip("jobs.models.architecture_sweep")

NAME = "causal/opt"


def compare_with_a_gradient_that_is_off():
    def gather(tree, gather=fshard.gather):
        grads, loss = gather(tree)
        name = max(grads, key=lambda name: grads[name].norm())
        return grads | {name: 1.01 * grads[name]}, loss

    with mock.patch.object(fshard, "gather", gather):
        return sweep.compare(sweep.Recipe(NAME, "everything"), "torch.func", 1).verdict


@pytest.mark.slow
def test_a_right_gradient_holds_and_one_that_is_a_hundredth_off_is_wrong(ranks):
    assert sweep.judge(ranks(2), NAME, 1) == ("holds", "by torch.func, 4x12; Python ran 1")
    assert ranks(2).run(compare_with_a_gradient_that_is_off) == ["wrong"] * 2
