import pickle

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard

from fshard.errors import PolicyError
from fshard.hf.policies import hf_tp_policy
from fshard.ir import Place
from fshard.policy import ModuleWrapPolicy, Node, Wrap, and_policy, or_policy, path_policy, size_policy

KEEP = Wrap("shard_grad_op")


def subtree(path="block", type=None, unwrapped=10):
    return Node(path, type, 1000, unwrapped, None)


def leaf(path, *aliases):
    return Node(path, None, 12, 12, (3, 4), aliases)


def never_asked(node):
    raise AssertionError


def test_class_policy_wraps_subclasses():
    policy = ModuleWrapPolicy([nn.Linear, nn.GRU], KEEP)
    types = (nn.Linear, nn.LazyLinear, nn.GRU, nn.ReLU, None)
    assert [policy(subtree(type=found)) for found in types] == [KEEP, KEEP, KEEP, None, None]


def test_size_policy_counts_unwrapped_elements_and_skips_leaves():
    policy = size_policy(10)
    assert [policy(node) for node in (subtree(unwrapped=9), subtree(), leaf("w"))] == [None, Wrap(), None]


@pytest.mark.parametrize(
    ("pattern", "hits", "misses"),
    [
        ("blocks.*", ["blocks.0"], ["blocks", "blocks.0.up", "old.blocks.0"]),
        ("**.up.weight", ["up.weight", "a.b.up.weight"], ["setup.weight", "up.weights"]),
        ("a.**", ["a", "a.b.c"], ["ab"]),
        ("*.*_proj", ["attention.q_proj"], ["q_proj", "a.b.q_proj"]),
        ("*", ["a"], ["", "a.b"]),
        ("", [""], ["a"]),
        ("*.w[0]", ["a.w[0]"], ["a.w0"]),
    ],
)
def test_patterns(pattern, hits, misses):
    policy = path_policy({pattern: True})
    assert [path for path in hits + misses if policy(subtree(path))] == hits


def test_first_pattern_wins():
    assert path_policy({"a.*": KEEP, "a.b": True})(subtree("a.b")) == KEEP
    assert path_policy({"a.b": False, "a.*": KEEP})(subtree("a.b")) is False


def test_patterns_match_aliases():
    tied = leaf("embed.weight", "head.weight")
    rows, columns = Place(tp=Shard(0)), Place(tp=Shard(1))
    assert path_policy({"head.weight": rows})(tied) == rows
    assert path_policy({"embed.weight": rows, "head.weight": Place(tp=Shard(-2))})(tied) == rows
    with pytest.raises(PolicyError, match=r"embed\.weight as .* and head\.weight as"):
        path_policy({"embed.weight": rows, "head.weight": columns})(tied)


def test_or_gives_the_first_truthy_decision():
    assert or_policy(lambda _: None, lambda _: False, lambda _: KEEP, never_asked)(subtree()) == KEEP
    assert or_policy(lambda _: Place(), never_asked)(leaf("w")) == Place()
    assert not or_policy(lambda _: None, lambda _: False)(subtree())
    assert not or_policy()(subtree())


def test_and_gives_the_last_decision_if_all_are_truthy():
    assert and_policy(lambda _: True, lambda _: Wrap(), lambda _: KEEP)(subtree()) == KEEP
    assert not and_policy(lambda _: KEEP, lambda _: None, never_asked)(subtree())


def test_compositions_nest_print_and_pickle():
    large_linear = and_policy(ModuleWrapPolicy({nn.Linear}), size_policy(10, KEEP))
    policy = or_policy(path_policy({"head": True}), large_linear)
    nodes = subtree("head"), subtree(type=nn.Linear), subtree(type=nn.Linear, unwrapped=9), subtree()
    assert [policy(node) for node in nodes] == [True, KEEP, None, None]
    assert repr(policy) == (
        "or_policy(path_policy({'head': True}), "
        "and_policy(ModuleWrapPolicy({torch.nn.modules.linear.Linear}), "
        "size_policy(10, wrap=Wrap(strategy='shard_grad_op'))))"
    )
    assert pickle.loads(pickle.dumps(policy)) == policy


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Wrap("zero3"), "full_shard"),
        (lambda: Wrap(layout="columns"), "rows"),
        (lambda: Wrap(over=0), "axis name"),
        (lambda: Wrap(over=("dp", "dp")), "distinct"),
        (lambda: Wrap(reduce_dtype=torch.int32), "floating"),
        (lambda: ModuleWrapPolicy({nn.ReLU()}), "takes classes"),
        (lambda: ModuleWrapPolicy("Block"), "'Block'"),
        (lambda: ModuleWrapPolicy({nn.Linear}, "no_shard"), "must be a Wrap"),
        (lambda: size_policy(-1), "-1"),
        (lambda: path_policy({"w": Shard(0)}), "a Place"),
        (lambda: or_policy({nn.Linear}), "ModuleWrapPolicy"),
        (lambda: hf_tp_policy(nn.Linear(2, 2)), "declares no"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(PolicyError, match=message):
        make()


@pytest.fixture
def llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=16, attention_bias=True, **sizes)
    )


def split_dims(model, suffixes):
    policy = hf_tp_policy(model, "model")
    found = {}
    for name, _ in model.named_parameters():
        place = policy(leaf(name))
        found |= {suffix: place and place.axes["model"].dim for suffix in suffixes if name.endswith(suffix)}
    return found


def test_hugging_face_plan(llama):
    expected = {"q_proj.weight": 0, "q_proj.bias": 0, "o_proj.weight": 1, "o_proj.bias": None}
    expected |= {"down_proj.weight": 1, "lm_head.weight": 0, "norm.weight": None}
    assert split_dims(llama, expected) == expected


def test_hugging_face_plan_under_lora(llama):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(llama, peft.LoraConfig(r=2, target_modules=["q_proj", "o_proj"]))
    expected = {"q_proj.base_layer.weight": 0, "o_proj.base_layer.weight": 1, "k_proj.weight": 0}
    expected |= {"q_proj.lora_A.default.weight": None, "q_proj.lora_B.default.weight": 0}
    expected |= {"o_proj.lora_A.default.weight": 1, "o_proj.lora_B.default.weight": None}
    assert split_dims(model, expected) == expected
