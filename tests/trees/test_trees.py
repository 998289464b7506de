from collections import OrderedDict, UserDict, defaultdict, namedtuple
from dataclasses import dataclass, field
from types import MappingProxyType, SimpleNamespace

import optree
import pytest
import torch
from torch.utils import _pytree

from fshard.trees import broadcast_prefix, combine, flatten, holds_tensor, partition, tree_map

Pair = namedtuple("Pair", "a b")


@dataclass(frozen=True, slots=True)
class Frozen:
    a: object
    b: object


@dataclass
class Derived:
    a: int
    b: int = field(init=False)

    def __post_init__(self):
        self.b = self.a + 1
        self.extra = self.a + 2


class Named(dict):
    def __init__(self, name, items):
        super().__init__(items)
        self.name = name


class AttrDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


@pytest.mark.parametrize(
    "make",
    [
        dict,
        OrderedDict,
        UserDict,
        Pair,
        Frozen,
        AttrDict,
        lambda **items: MappingProxyType(items),
        lambda **items: defaultdict(int, items),
        lambda **items: Named("train", items),
    ],
)
def test_containers_round_trip_with_their_type_and_names(make):
    leaves, structure = flatten(make(a=1, b=[2, None]))
    assert leaves == [1, 2, None]
    assert structure.paths() == [("a",), ("b", "0"), ("b", "1")]
    rebuilt, expected = structure.unflatten([3, 4, 5]), make(a=3, b=[4, 5])
    assert rebuilt == expected and type(rebuilt) is type(expected)
    assert getattr(rebuilt, "__dict__", None) == getattr(expected, "__dict__", None)
    assert {structure: "found"}[flatten(rebuilt)[1]] == "found"


def test_order_and_container_types_tell_structures_apart():
    trees = [
        {"a": 0, "b": 0},
        {"b": 0, "a": 0},
        UserDict(a=0, b=0),
        UserDict(b=0, a=0),
        Pair(0, 0),
        (0, 0),
        [0, 0],
    ]
    structures = [flatten(tree)[1] for tree in trees]
    assert len(set(structures)) == len({structure.describe() for structure in structures}) == len(trees)


def test_post_init_does_not_run_again():
    assert vars(tree_map(lambda x: 10 * x, Derived(1))) == {"a": 10, "b": 20, "extra": 30}


def test_sizes_and_classes_are_leaves():
    assert flatten([torch.Size([1, 2]), Frozen])[0] == [torch.Size([1, 2]), Frozen]


def test_hugging_face_containers():
    transformers = pytest.importorskip("transformers")
    output = transformers.modeling_outputs.CausalLMOutput(logits=torch.ones(2))
    assert flatten(output)[1].paths() == [("logits",)]
    named = tree_map(lambda x: "text", output)
    assert (type(named), named.logits, named["logits"], named.loss) == (type(output), "text", "text", None)
    batch = tree_map(torch.neg, transformers.BatchEncoding({"input_ids": torch.tensor(1)}))
    assert isinstance(batch, transformers.BatchEncoding) and batch.input_ids == -1


@pytest.mark.parametrize("registry", ["torch", "optree"])
def test_classes_that_users_registered_are_containers(registry):
    class Box:
        def __init__(self, item):
            self.item = item

    assert isinstance(flatten(Box(1))[0][0], Box)
    if registry == "torch":
        _pytree.register_pytree_node(Box, lambda box: ([box.item], None), lambda items, _: Box(*items))
    else:
        optree.register_pytree_node(
            Box, lambda box: ([box.item], None), lambda _, items: Box(*items), namespace="torch"
        )
    assert tree_map(lambda x: x + 1, Box(1)).item == 2


def test_tree_map_matches_by_key_and_names_a_mismatch():
    assert tree_map(lambda x, y: x - y, UserDict(a=5, b=7), UserDict(b=2, a=1)) == {"a": 4, "b": 5}
    with pytest.raises(ValueError, match=r"At x, the other tree lacks \['b'\] and has extra \['c'\]"):
        tree_map(max, {"x": {"a": 1, "b": 2}}, {"x": {"a": 1, "c": 2}})


def test_a_prefix_covers_subtrees():
    spec, tree = Frozen(0, 0), Pair({"x": 1, "y": 2}, [3])
    assert broadcast_prefix({"b": None, "a": spec}, tree, lambda x: isinstance(x, Frozen)) == [
        spec,
        spec,
        None,
    ]
    with pytest.raises(ValueError, match=r"At a\.x, the prefix has a container"):
        broadcast_prefix(Pair({"x": [0], "y": 0}, 0), tree)


def test_holds_tensor_searches_attributes_and_survives_cycles():
    class Slotted:
        __slots__ = ("unset", "value")

    loop, slotted = SimpleNamespace(), Slotted()
    loop.parts = [loop, {"deep": slotted}]
    assert not holds_tensor(loop)
    slotted.value = torch.ones(1)
    assert holds_tensor(loop)


@pytest.mark.parametrize(
    ("tree", "matching", "other"),
    [
        ({"x": {"a": 1, "b": 2}, "y": {"b": 3}}, {"x": {"a": 1}}, {"x": {"b": 2}, "y": {"b": 3}}),
        (Frozen(1, 2), Frozen(1, None), Frozen(None, 2)),
        ([UserDict(a=1, b=2), {"b": 3}], [UserDict(a=1), None], [UserDict(b=2), {"b": 3}]),
        ({"b": None, "empty": {}}, {}, {"b": None, "empty": {}}),
    ],
)
def test_combine_undoes_partition(tree, matching, other):
    assert partition(tree, lambda path, leaf: path.endswith("a")) == (matching, other)
    assert flatten(combine(matching, other)) == flatten(tree)


def test_combine_names_where_trees_differ():
    with pytest.raises(ValueError, match="differ at x"):
        combine({"x": [1, 2]}, {"x": [1]})
