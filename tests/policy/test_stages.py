import itertools
import pickle
import random
from functools import wraps

import pytest
import torch
from torch import nn

import fshard
from examples import llama
from fshard import Node, Place, PolicyError, Shard, Stage, Wrap, or_policy, path_policy, pipeline_policy
from fshard.ir.trace import Leaf, Modules
from fshard.policy import assign_parameters, modules_of, stage_boundaries

MESH = fshard.abstract_mesh(pp=2, tp=2).shape


class Block(nn.Linear):
    def __init__(self):
        super().__init__(4, 4, bias=False)


def stages_in(assignment):
    return {leaf: unit.stage.index for unit in assignment.units for leaf in unit.leaves}


def assigned(model, policy):
    return assign_parameters(*modules_of(model), MESH, policy)


def stages_of(model, classes, stages):
    """Each parameter's stage, by its module's path where it is a weight."""
    found = stages_in(assigned(model, pipeline_policy(model, classes, stages)))
    return {name.removesuffix(".weight"): stage for name, stage in found.items() if not name.endswith("bias")}


def model_with(forward, base=nn.Module):
    """Registers its parts in an order that no test runs them in."""
    model = type("Model", (base,), {"forward": forward} if forward else {})()
    model.last, model.norms = nn.LayerNorm(4), nn.ModuleList(nn.LayerNorm(4) for _ in range(3))
    model.blocks, model.first = nn.ModuleList(Block() for _ in range(3)), nn.LayerNorm(4)
    return model


def mentioned_early(self, x):
    if self.last is not None and len(self.blocks) and self.last:
        x = x.to(self.last.weight.dtype)
    x = self.first(x)
    for block in self.blocks:
        x = block(x)
    return self.last(x)


def nested(self, x):
    return self.last(self.blocks[-1](self.blocks[1](self.blocks[0](self.first(x if x.ndim else -x)))))


def aliased(self, x):
    last, first = self.last, self.first
    blocks = self.blocks
    x = first(x)
    return last(sum(blocks[k](x) for k in range(3)))


def returns_early(self, x):
    if x.ndim:
        return self.last(self.body(x))
    return self.last(self.body(self.first(x)))


def in_the_loop(self, x):
    for k, block in enumerate(self.blocks):
        x = block(self.first(x))
        if k == 2:
            x = self.last(x)
    return x


class Base(nn.Module):
    def prepare(self):
        for block in self.blocks:
            block.ready = True

    @property
    def entry(self):
        return self.first

    @torch.no_grad()
    def body(self, x):
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, x):
        self.prepare()
        return self.body(self.entry(x))


class Derived(Base):
    def forward(self, x):
        return self.last(super().forward(x))


def decorated(forward, noted):
    def wrapper(*args):
        return forward(*args)

    return wraps(forward)(wrapper) if noted else wrapper


@pytest.mark.parametrize(
    "forward",
    [
        mentioned_early,
        nested,
        aliased,
        returns_early,
        in_the_loop,
        None,
        decorated(nested, noted=True),
        decorated(Derived.forward, noted=False),
    ],
)
def test_the_order_is_that_of_the_code(forward):
    found = stages_of(model_with(forward, Derived), Block, 3)
    assert [found[name] for name in ("first", "blocks.0", "blocks.1", "blocks.2", "last")] == [0, 0, 1, 2, 2]


def test_lists_in_one_loop_run_in_turn():
    def forward(self, x):
        for block, norm in zip(self.blocks, self.norms, strict=True):
            x = norm(block(x))

    found = stages_of(model_with(forward), Block, 3)
    assert [found[f"norms.{k}"] for k in range(3)] == [0, 1, 2]


def test_registration_decides_where_the_code_says_nothing():
    found = stages_of(model_with(None), Block, 3)
    assert (found["last"], found["first"]) == (0, 2)


def test_boundaries_are_the_best():
    draw = random.Random(0)
    for _ in range(200):
        work = [draw.choice([0, 1, 2.5, 7]) for _ in range(draw.randint(1, 7))]
        stages, before, after = draw.randint(1, len(work)), draw.randint(0, 9), draw.randint(0, 9)
        padded = [x + before * (k == 0) + after * (k == len(work) - 1) for k, x in enumerate(work)]
        ways = [[0, *cuts, len(work)] for cuts in itertools.combinations(range(1, len(work)), stages - 1)]
        largest = [max(sum(padded[a:b]) for a, b in itertools.pairwise(way)) for way in ways]
        assert largest[ways.index(stage_boundaries(work, stages, before, after))] == min(largest)
    assert stage_boundaries([1] * 7, 3, after=9) == [0, 3, 6, 7]
    assert stage_boundaries([0] * 6, 3) == [0, 2, 4, 6]


def tiny_llama(tied=False):
    """Its head is as much work as two of its six blocks."""
    with torch.device("meta"):
        model = llama.Llama(llama.Config(width=32, layers=6, vocab=26 * 32))
    if tied:
        model.head.weight = model.embed.weight
    return model


@pytest.mark.parametrize("tied", [False, True])
def test_a_head_is_work_and_a_lookup_is_not(tied):
    found = stages_of(tiny_llama(tied), llama.Block, 2)
    assert [found[f"blocks.{k}.mlp.up"] for k in range(6)] == [0, 0, 0, 0, 1, 1]
    assert (found["embed"], found["norm"], found.get("head")) == (0, 1, None if tied else 1)


def test_a_table_that_is_multiplied_at_the_end_is_work():
    def forward(self, x):
        return self.body(self.first(x)) @ self.first.weight.T

    model = model_with(forward, Base)
    for rows, expected in ((1, [0, 0, 1]), (100, [0, 0, 0])):
        model.first, model.blocks = nn.Embedding(rows, 4), nn.ModuleList(Block() for _ in range(4))
        found = stages_of(model, Block, 2)
        assert [found["first"], found["blocks.1"], found["blocks.2"]] == expected


@pytest.mark.parametrize("prefix", [(), ("params",), ("state", "norm")])
def test_paths_are_enough(prefix):
    model = tiny_llama(tied=True)
    policy = pipeline_policy(model, llama.Block, 4)
    leaves = [  # as two arguments
        Leaf(x.ndim, (*prefix, name), tuple(x.shape), x.dtype, False) for name, x in model.named_parameters()
    ]
    expected = {".".join((*prefix, name)): k for name, k in stages_in(assigned(model, policy)).items()}
    assert stages_in(assign_parameters(leaves, Modules(), MESH, policy)) == expected
    assert policy(Node(".".join((*prefix, "blocks.0.adapter.norm")), None, 1, 1, None)) is None


def test_other_policies_place_the_leaves_and_wrap_within():
    model, wrap = tiny_llama(tied=True), Wrap("shard_grad_op", remat=True)
    others = path_policy({"**.weight": Place(tp=Shard(0)), "blocks.5.mlp": Wrap()})
    decisions = dict(
        assigned(model, or_policy(pipeline_policy(model, llama.Block, 2, wrap=wrap), others)).decisions
    )
    assert all(decisions[name] == Place(tp=Shard(0)) for name, _ in model.named_parameters())
    assert decisions["blocks.5.mlp"] == Wrap(stage=Stage("pp", 1))
    assert decisions["blocks.5"] == Wrap("shard_grad_op", remat=True, stage=Stage("pp", 1))
    assert decisions[""] == Wrap("shard_grad_op", stage=Stage("pp", 0))


def test_a_containers_own_parameters_lie_where_they_are_used():
    def forward(self, x):
        return self.body(x + self.start) * self.end

    model = model_with(forward, Base)
    model.end, model.start = nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(1, 9, 4))
    found = stages_of(model, Block, 3)
    assert (found["start"], found["end"]) == (0, 2)


def test_it_is_a_value():
    model = tiny_llama()
    policy = pipeline_policy(model, [llama.Block], 2, "stage", Wrap(remat=True))
    assert repr(policy) == (
        f"pipeline_policy(Llama, {{{llama.__name__}.Block}}, 2, axis='stage', wrap=Wrap(remat=True))"
    )
    assert b"torch" not in pickle.dumps(policy)
    same = pipeline_policy(tiny_llama(), llama.Block, 2, "stage", Wrap(remat=True))
    assert {policy, same, pickle.loads(pickle.dumps(policy))} == {policy}
    assert policy != pipeline_policy(model, llama.Block, 3, "stage", Wrap(remat=True))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"model": {}}, "takes the model itself"),
        ({"classes": "Block"}, "takes classes"),
        ({"classes": nn.GRU}, "no instance.*GRU.* It holds: Block, LayerNorm, ModuleList"),
        ({"stages": 4}, "can't fill 4 stages: Model holds only 3"),
        ({"stages": 0}, "from 1 to 1024 stages"),
        ({"wrap": Wrap(stage=Stage("pp", 0))}, "chooses the stages"),
    ],
)
def test_bad_input(given, message):
    with pytest.raises(PolicyError, match=message):
        pipeline_policy(**{"model": model_with(None), "classes": Block, "stages": 2} | given)


def test_another_models_policy_warns():
    with pytest.warns(fshard.FshardWarning, match="blocks.* matches nothing"):
        assigned(nn.Linear(2, 2), pipeline_policy(model_with(None), Block, 2))


SIZES = {"vocab_size": 16, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SEQ2SEQ = {"d_model": 16, "encoder_layers": 2, "decoder_layers": 2, "decoder_start_token_id": 1}
SEQ2SEQ |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
OPT = {"hidden_size": 16, "word_embed_proj_dim": 8, "num_hidden_layers": 4, "num_attention_heads": 2}


def pretrained(name, **options):
    kind = getattr(pytest.importorskip("transformers"), name)
    with torch.device("meta"):
        model = kind(kind.config_class(**SIZES, **options))
    return model, {
        type(each) for each in model.modules() if type(each).__name__.endswith(("rLayer", "Block"))
    }


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        (
            "OPTForCausalLM",
            OPT,
            {"embed_tokens": 0, "embed_positions": 0, "project_in": 0}
            | {"decoder.final_layer_norm": 3, "project_out": 3},
        ),
        (
            "T5ForConditionalGeneration",
            {"d_model": 16, "num_layers": 2},
            {"shared": 0, "encoder.final_layer_norm": 1, "decoder.final_layer_norm": 3},
        ),
        (
            "WhisperForConditionalGeneration",
            SEQ2SEQ,
            {"conv2": 0, "encoder.layer_norm": 1, "embed_tokens": 2, "decoder.embed_positions": 2},
        ),
    ],
)
def test_what_runs_around_and_between_stacks(name, options, expected):
    model, classes = pretrained(name, **options)
    found = stages_of(model, classes, 4)
    assert {end: next(found[path] for path in found if path.endswith(end)) for end in expected} == expected
    units = assigned(model, pipeline_policy(model, classes, 4)).units
    assert not {unit.path for unit in units} & dict(model.named_parameters()).keys()


def test_peft_models():
    peft = pytest.importorskip("peft")
    model, classes = pretrained("OPTForCausalLM", **OPT)
    earlier, plain = pipeline_policy(model, classes, 4), stages_of(model, classes, 4)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
    found = stages_of(model, classes, 4)
    assert plain.items() < {
        (k[len("base_model.model.") :].replace(".base_layer", ""), n) for k, n in found.items()
    }
    assert assigned(model, earlier).units == assigned(model, pipeline_policy(model, classes, 4)).units

    model, _ = pretrained("OPTForCausalLM", **OPT)
    model = peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    assert stages_of(model, classes, 4)["prompt_encoder.default.embedding"] == 0
