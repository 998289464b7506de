import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard

from fshard.errors import FshardWarning, PolicyError
from fshard.ir import MeshShape, Place
from fshard.ir.trace import Leaf, Modules
from fshard.policy import (
    ModuleWrapPolicy,
    Wrap,
    as_policy,
    assign_parameters,
    modules_of,
    or_policy,
    path_policy,
    size_policy,
)

MESH = MeshShape(("dp", "tp"), (2, 2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up = nn.LayerNorm(4), nn.Linear(4, 8)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 4)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.norm, self.head = nn.LayerNorm(4), nn.Linear(4, 10)
        self.head.weight = self.embed.weight


def assigned(policy, mesh=MESH, data_axes=None):
    return assign_parameters(*modules_of(Model()), mesh, policy, data_axes)


def sizes(assignment):
    return {unit.path: unit.numel for unit in assignment.units}


def segment_of(assignment, path):
    paths = [name for name, _ in Model().named_parameters()]
    return assignment.inputs[paths.index(path)].slot.segment


def test_policy_sees_every_node_once_children_first():
    seen = []
    assigned(lambda node: seen.append(node) or node.type is Block)
    order = [node.path for node in seen]
    assert len(set(order)) == len(order)
    assert order.index("blocks.1.up.bias") < order.index("blocks.1") < order.index("blocks") < order.index("")
    nodes = dict(zip(order, seen, strict=True))
    assert (nodes[""].type, nodes[""].numel, nodes[""].unwrapped_numel) == (Model, 154, 58)
    assert (nodes["embed.weight"].shape, nodes["embed.weight"].aliases) == ((10, 4), ("head.weight",))
    assert "head.weight" not in nodes


def test_tied_leaf_joins_the_unit_that_holds_all_its_names():
    assignment = assigned(ModuleWrapPolicy({nn.Embedding, nn.Linear}))
    assert sizes(assignment) == {"": 64, "blocks.0.up": 40, "blocks.1.up": 40, "head": 10}
    assert "embed.weight" in assignment.units[0].leaves


def test_size_policy_and_an_empty_root():
    assert sizes(assigned(size_policy(45))) == {"": 58, "blocks.0": 48, "blocks.1": 48}
    root = assigned(lambda node: node.shape is not None).units[0]
    assert (root.path, root.leaves, root.segments, root.strategy) == ("", (), (), "full_shard")


def test_matrices_come_first_in_a_segment():
    segment = segment_of(assigned(ModuleWrapPolicy({Block})), "blocks.0.up.bias")
    names = [member.path.removeprefix("blocks.0.") for member in segment.members]
    assert (names, segment.align) == (["up.weight", "norm.bias", "norm.weight", "up.bias"], 8)


@pytest.mark.parametrize(
    ("wrap", "data_axes", "placed", "unplaced"),
    [
        (Wrap(), None, (0,), (0,)),
        (Wrap(), ("tp", "dp"), (0,), (0, 1)),
        (Wrap(over="tp"), ("dp", "tp"), (), (1,)),
        (Wrap("no_shard"), None, (), ()),
    ],
)
def test_axes_that_a_segment_is_sharded_over(wrap, data_axes, placed, unplaced):
    assignment = assigned(path_policy({"": wrap, "**.up.weight": Place(tp=Shard(0))}), data_axes=data_axes)
    assert segment_of(assignment, "blocks.0.up.weight").over == placed
    assert segment_of(assignment, "norm.weight").over == unplaced


def test_one_rank_still_has_a_sharded_segment():
    assert segment_of(assigned(lambda _: None, MeshShape(("dp",), (1,))), "norm.weight").over == (0,)


@pytest.mark.parametrize("data_axes", [None, ("dp", "tp")])
def test_decisions_as_a_policy_need_no_module(data_axes):
    wraps = ModuleWrapPolicy({Block}, Wrap(layout="rows", remat=True))
    original = assigned(
        or_policy(wraps, path_policy({"head.weight": Place(tp=Shard(0))})), data_axes=data_axes
    )
    policy = eval(repr(as_policy(original)))
    again = assign_parameters(modules_of(Model())[0], Modules(), MESH, policy, None)
    assert (again.units, again.inputs) == (original.units, original.inputs)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda node: "yes" if node.path == "blocks.1" else None, "returned 'yes' for blocks.1"),
        (or_policy(lambda node: 0, lambda node: True), "returned 0 for embed.weight"),
        (lambda node: node.type.__name__ == "Block", "AttributeError.*embed.weight"),
        (path_policy({"norm": Place(tp=Shard(0))}), "placed norm as .* for leaves, such as norm.weight"),
        (path_policy({"norm": Wrap(over="fsdp")}), r"for norm names the axis 'fsdp'.*\(dp=2, tp=2\)"),
        (path_policy({"norm.bias": Place(mp=Shard(0))}), "norm.bias is f32.*no axis 'mp'"),
        (path_policy({"norm.bias": Place(tp=Shard(1))}), r"norm.bias is f32\[4\].*use Shard\(0\)"),
        ({Block}, "A policy is a function"),
        (Block, "A policy is a function"),
    ],
)
def test_bad_policies(policy, message):
    with pytest.raises(PolicyError, match=message):
        assigned(policy)


def test_unknown_data_axis():
    with pytest.raises(PolicyError, match="data_axes names the axis 'batch'"):
        assigned(lambda _: None, data_axes="batch")


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (path_policy({"block.*": True}), r"'block\.\*' matches nothing.*blocks\.0"),
        (or_policy(lambda _: True, ModuleWrapPolicy({nn.RMSNorm})), "RMSNorm matches nothing.*LayerNorm"),
        (
            lambda node: node.numel > 0 and ModuleWrapPolicy({Block, nn.Bilinear})(node),
            "Bilinear matches nothing.*Linear",
        ),
    ],
)
def test_warns_once_about_what_matches_nothing(policy, message):
    with pytest.warns(FshardWarning, match=message) as caught:
        assigned(policy)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    ("prefixes", "roles"),
    [
        (("params.", "first.", "opt.nu."), ["", "0:first", "0:opt.nu"]),
        (("0.", "1.0.mu."), ["", "0:1.0.mu"]),
        (("model.", "m.model."), ["", "0:m"]),
        (("encoder.", "decoder."), ["", ""]),
        (("0.", "1."), ["", ""]),
    ],
)
def test_mirrors_by_name_alone(prefixes, roles):
    names = ("up.weight", "down.weight")
    leaves = [Leaf(0, (prefix + name,), (4, 4), torch.float32) for prefix in prefixes for name in names]
    found = assign_parameters(leaves, Modules(), MESH, lambda _: None, None).roles
    assert found[::2] == found[1::2] == tuple(roles)
