import pytest
import torch
from torch.distributed.tensor import Replicate, Shard
from torch.func import grad, jvp, vmap

from fshard.capture import trace
from fshard.errors import PolicyError, TraceError
from fshard.ir import Place
from fshard.ir.trace import Leaf
from fshard.manual import constrain, ops

LAST = Place(tp=Shard(-1))


def markers(fn):
    """The shape, axes and dimensions of each constraint in the trace of `fn` on a [2, 4, 6] tensor."""
    traced = trace(lambda xs: [fn(*xs)], [Leaf(0, (), (2, 4, 6), torch.float32)], torch.device("cpu"))
    found = (op for op in traced.graph.ops if op.target is ops.constrain)
    return [(op.inputs[0].shape, dict(zip(*op.args[1:], strict=True))) for op in found]


def test_identity_outside_a_step():
    tree = {"x": torch.ones(2)}
    assert constrain(tree, LAST) is tree


def test_gradient_and_tangent_are_constrained_alike():
    def pinned(x):
        return constrain(x.sin(), LAST).cos()

    twice = [((2, 4, 6), {"tp": 2})] * 2
    assert markers(grad(lambda x: pinned(x).sum())) == twice
    assert markers(lambda x: sum(jvp(pinned, (x,), (x,)))) == twice


def test_dimensions_are_those_of_one_example_under_vmap():
    place = Place(dp=Replicate(), tp=Shard(0))
    assert markers(vmap(lambda x: constrain(x, place), in_dims=1)) == [((4, 2, 6), {"dp": -1, "tp": 1})]


def _write_result(x):
    h = x * 1
    constrain(h, LAST)[0].mul_(2)
    return h.sum()


def _write_source(x):
    h = x * 1
    pinned = constrain(constrain(h, LAST), LAST)
    h.mul_(2)
    return pinned.sum()


@pytest.mark.parametrize("transform", [lambda fn: fn, grad, vmap])
@pytest.mark.parametrize("fn", [_write_result, _write_source])
def test_a_write_that_an_alias_would_show_is_refused(fn, transform):
    with pytest.raises(TraceError, match=r"constrain at test_constrain\.py:\d+ makes a copy"):
        markers(transform(fn))


def test_a_write_that_an_argument_would_show_is_refused():
    with pytest.raises(TraceError, match="makes a copy"):
        markers(lambda x: constrain(x, LAST).add_(1))


def test_a_write_that_nothing_else_sees_is_allowed():
    def update(x):
        x.sub_(constrain(x, LAST).sin())
        return constrain(x, LAST)

    assert markers(update)
    assert markers(grad(lambda x: constrain(x.sin(), LAST).relu_().sum()))


def test_tree_prefix():
    assert markers(lambda x: sum(constrain((x, x[0]), (None, LAST)))) == [((4, 6), {"tp": 1})]


@pytest.mark.parametrize(
    ("place", "message"), [(Place(tp=Shard(3)), r"f32\[2, 4, 6\].*3 dimension"), (Shard(0), "Use a Place")]
)
def test_bad_places(place, message):
    with pytest.raises(PolicyError, match=message):
        markers(lambda x: constrain(x, place))
