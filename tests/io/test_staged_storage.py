"""A pipeline's parameters outside a step: each lies only on its stage's ranks, and is seen whole."""

import math
from unittest import mock

import pytest
import torch
from torch import nn

import fshard
from fshard import Place, Shard, Stage, Wrap, optim
from fshard.io import safetensors
from fshard.io.init import deferral, expressions
from fshard.policy import assign_parameters, modules_of
from support import mesh, on_ranks
from support.checkpoints import assert_same

files = pytest.importorskip("safetensors.torch")

PLACES = {"**.up.weight": Place(tp=Shard(0)), "**.down.weight": Place(tp=Shard(1))}
CASES = {  # the mesh, the number of stages, and their Wrap
    "interleaved": ({"pp": 2}, 4, Wrap(layout="rows")),
    "pp3": ({"pp": 3}, 4, Wrap()),
    "idle_rank": ({"pp": 3}, 2, Wrap()),
    "pp4": ({"pp": 4}, 4, Wrap()),
    "dp_pp": ({"dp": 2, "pp": 2}, 4, Wrap()),
    "no_shard": ({"dp": 2, "pp": 2}, 2, Wrap("no_shard")),
    "rows": ({"pp": 2, "dp": 2}, 2, Wrap(layout="rows")),
    "pp_tp": ({"pp": 2, "tp": 2}, 2, Wrap()),
    "tp_pp_rows": ({"tp": 2, "pp": 2}, 4, Wrap(layout="rows")),
}


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, width + 2), nn.Linear(width + 2, width)
        self.gain, self.nothing = nn.Parameter(torch.randn(())), nn.Parameter(torch.ones(0, 3))

    def reset_parameters(self):
        nn.init.normal_(self.gain)


class Model(nn.Module):
    def __init__(self, width=5):
        super().__init__()
        self.embed = nn.Embedding(3, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(4))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 3, bias=False)
        self.head.weight = self.embed.weight


def build(device="cpu", seed=0, width=5):
    torch.manual_seed(seed)
    with torch.device(device):
        return Model(width)


def values(model):
    return {name: x.detach() for name, x in model.named_parameters()}


def laid_out(case, model):
    axes, stages, wrap = CASES[case]
    policy = fshard.pipeline_policy(model, Block, stages, wrap=wrap)
    return mesh(**axes), fshard.or_policy(policy, fshard.path_policy(PLACES)) if "tp" in axes else policy


def unstaged(tree, **options):
    return fshard.distribute(tree, mesh(dp=-1), lambda node: None, **options)


def is_here(case, name):
    axes, stages, _ = CASES[case]
    first, second, *_ = name.split(".")
    stage = int(second) * stages // 4 if first == "blocks" else {"embed": 0, "norm": stages - 1}[first]
    return mesh(**axes).get_local_rank("pp") == stage % axes["pp"]


def assert_staged(case, tree, expected):
    """The values are right, and a rank has no memory at all for another stage's."""
    assert_same(tree, expected)
    for name, local in fshard.to_local(tree).items():
        assert isinstance(tree[name], fshard.FlatShard)
        assert is_here(case, name) or local.untyped_storage().nbytes() == 0, name


def distributes(case, folder):
    model = build(seed=torch.distributed.get_rank())  # only rank 0's values count
    layout, expected = laid_out(case, model), values(build())
    params = fshard.distribute(model, *layout)
    assert_staged(case, params, expected)
    assert_staged(case, fshard.distribute(values(model), *layout), expected)
    assert_staged(case, fshard.distribute(unstaged(model), *layout), expected)
    assert_same(unstaged(params), expected)
    assert_staged(case, fshard.distribute(build("meta"), *layout, weights=folder), expected)
    drawn = fshard.gather(unstaged(build("meta"), seed=3))
    assert_staged(case, fshard.distribute(build("meta"), *layout, seed=3), drawn)


def computes(case):
    model = build()
    params, expected = fshard.distribute(values(model), *laid_out(case, model)), values(model)
    zeros = {name: torch.zeros_like(x) for name, x in expected.items()}
    muon = optim.partitioned(lambda path, x: x.ndim == 2, optim.muon(), optim.adamw())
    for transform in (optim.sgd(momentum=0.9), muon):
        moments = [
            x
            for x in fshard.trees.tree_leaves(transform.init(params))
            if x is not None and x.is_floating_point()
        ]
        assert moments and {x.spec for x in moments} <= {x.spec for x in params.values()}
    assert_staged(case, optim.adamw().init(params).mu, zeros)

    def change(x, plain):
        return torch.where(x > 0, x * 2 + plain, -x).double().clamp_(max=0.5)

    changed = {name: change(x, expected[name]) for name, x in params.items()}
    assert_staged(case, changed, {name: change(x, x) for name, x in expected.items()})
    doubled = torch._foreach_add([*params.values()], [*params.values()])
    assert_same([*doubled], [x * 2 for x in expected.values()])
    assert_same({name: x.full_tensor() for name, x in fshard.as_dtensors(params).items()}, expected)


def saves(case, folder):
    model, blank = build(), build(seed=1)
    params, expected = fshard.distribute(model, *laid_out(case, model)), values(model)
    like = fshard.distribute(blank, *laid_out(case, blank))
    other = fshard.distribute(blank, mesh(pp=-1), fshard.pipeline_policy(blank, Block, 3))
    fshard.save(folder / "staged", params)
    for each in (unstaged(blank), other, values(blank)):
        assert_same(fshard.load(folder / "staged", each), expected)
    assert_staged(case, fshard.load(folder / "staged", like), expected)
    fshard.save(folder / "unstaged", unstaged(model))
    assert_staged(case, fshard.load(folder / "unstaged", like), expected)
    fshard.save_safetensors(folder / "out.safetensors", params)
    torch.testing.assert_close(files.load_file(folder / "out.safetensors"), expected, rtol=0, atol=0)


def pool_for(ranks, case):
    return ranks(math.prod(CASES[case][0].values()))


@pytest.mark.parametrize("case", CASES)
def test_distribute(ranks, case, tmp_path):
    files.save_file(values(build()), tmp_path / "model.safetensors")
    pool_for(ranks, case).run(distributes, case, tmp_path / "model.safetensors")


@pytest.mark.parametrize("case", ["pp3", "no_shard", "tp_pp_rows"])
def test_state_and_elementwise_ops(ranks, case):
    pool_for(ranks, case).run(computes, case)


@pytest.mark.parametrize("case", ["interleaved", "idle_rank", "dp_pp", "no_shard", "rows", "pp_tp"])
def test_checkpoints_and_exports(ranks, case, tmp_path):
    pool_for(ranks, case).run(saves, case, tmp_path)


def reads_its_own(case, file):
    read_at, counts = safetensors._read_at, []

    def counted(*args):
        counts.append(read_at(*args))
        return counts[-1]

    model = build("meta")
    with mock.patch.object(safetensors, "_read_at", counted):
        params = fshard.distribute(model, *laid_out(case, model), weights=file)
    assert sum(counts) == sum(x.nbytes for name, x in fshard.to_local(params).items() if is_here(case, name))


def test_a_rank_reads_only_its_stages(ranks, tmp_path):
    files.save_file(values(build()), tmp_path / "model.safetensors")
    ranks(4).run(reads_its_own, "dp_pp", tmp_path / "model.safetensors")


@on_ranks(4)
def test_a_rank_draws_only_its_stages_large_weights():
    write, counts = expressions.InitExpr.write, []

    def counted(expr, out, ranges):
        counts.append(len(out))
        write(expr, out, ranges)

    model = build("meta", width=512)
    with mock.patch.object(expressions.InitExpr, "write", counted):
        params = fshard.distribute(model, *laid_out("pp_tp", model))
    large = [x for x in params.values() if x.numel() >= deferral.LARGE]
    assert len(large) == 8 and sum(counts) == sum(x.numel() for x in large) // 4
    torch.testing.assert_close(
        fshard.gather(params), fshard.gather(unstaged(build("meta", width=512))), rtol=0, atol=0
    )


def tiny_llama(device):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2}
    torch.manual_seed(0)
    with torch.device(device):
        config = transformers.LlamaConfig(vocab_size=16, tie_word_embeddings=True, **sizes)
        return transformers.LlamaForCausalLM(config)


def exports(folder):
    import peft

    def staged(model, block, **options):
        policy = fshard.or_policy(fshard.pipeline_policy(model, block, 2), fshard.hf_tp_policy(model))
        return fshard.distribute(model, mesh(pp=2, tp=1), policy, **options)

    model = tiny_llama("meta")
    block = type(model.model.layers[0])
    fshard.save_safetensors(folder / "base", staged(model, block, weights=folder / "given"), model=model)
    adapted = peft.get_peft_model(tiny_llama("cpu"), peft.LoraConfig(r=2, target_modules=["q_proj"]))
    params = staged(adapted, block)
    adapters = {name: x for name, x in params.items() if x.requires_grad}
    assert sum(x.numel() > 0 for x in fshard.to_local(adapters).values()) == len(adapters) // 2
    fshard.save_safetensors(folder / "adapter", adapters, model=adapted)
    found = files.load_file(folder / "adapter/adapter_model.safetensors")
    torch.testing.assert_close(found, peft.get_peft_model_state_dict(adapted), rtol=0, atol=0)


def test_hugging_face_and_peft_exports(ranks, tmp_path):
    pytest.importorskip("peft")
    tiny_llama("cpu").save_pretrained(tmp_path / "given")
    ranks(2).run(exports, tmp_path)
    found, given = (files.load_file(tmp_path / name / "model.safetensors") for name in ("base", "given"))
    torch.testing.assert_close(found, given, rtol=0, atol=0)


@on_ranks(4)
def test_the_stages_share_a_batch():
    grid = mesh(pp=2, dp=2)
    batch = fshard.from_local(torch.full((1,), grid.get_local_rank("dp")), grid, "dp")
    assert fshard.gather(batch).tolist() == [0, 1]
    with pytest.raises(fshard.RankMismatchError, match="give them the same batch"):
        fshard.from_local(torch.full((1,), grid.get_local_rank("pp")), grid, "dp")


FIRST = Wrap(stage=Stage("pp", 0))


@pytest.mark.parametrize(
    ("decisions", "data_axes", "message"),
    [
        ({"norm": Wrap(stage=Stage("dp", 1))}, None, "embed on pp and norm on dp.* along one axis"),
        ({"norm": Wrap(stage=Stage("stage", 1))}, None, "for norm names the axis 'stage'"),
        ({"norm": Wrap(over=("dp", "pp"))}, None, r"Wrap\(over=\('dp', 'pp'\)\) splits values over pp"),
        ({"norm.bias": Place(pp=Shard(0))}, None, r"Place\(pp=Shard\(0\)\) splits values over pp"),
        ({}, ("pp", "dp"), "data_axes splits values over pp.* such as that of embed"),
    ],
)
def test_the_stages_axis_has_no_other_use(decisions, data_axes, message):
    model = nn.ModuleDict({"embed": nn.Embedding(2, 2), "norm": nn.LayerNorm(2)})
    policy, shape = fshard.path_policy({"embed": FIRST} | decisions), fshard.abstract_mesh(pp=2, dp=2).shape
    with pytest.raises(fshard.PolicyError, match=message):
        assign_parameters(*modules_of(model), shape, policy, data_axes)
