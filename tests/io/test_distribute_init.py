import pytest
import torch
import torch.distributed as dist
from torch import nn

import fshard
from fshard import Place, Shard, Wrap
from fshard.io.init.initialise import Workspace
from support import mesh


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(4))


def build(*extra):
    with torch.device("meta"):
        layers = nn.Embedding(9, 6, padding_idx=2), nn.Linear(6, 6), nn.Linear(6, 6), nn.BatchNorm1d(6)
        return nn.Sequential(*layers, nn.MultiheadAttention(6, 2), *(make() for make in extra))


def values(model, axes, patterns=None, **options):
    before = torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0).get_state()
    params = fshard.distribute(model, mesh(**axes), fshard.path_policy(patterns or {}), **options)
    assert torch.equal(torch.get_rng_state(), before)
    assert all(p.is_meta and type(p) is nn.Parameter for p in model.parameters())
    return {k: x.detach() for k, x in (fshard.gather(params) | dict(model.named_buffers())).items()}


def built(*args, **options):
    return values(build(), *args, **options)


def intricate(module):
    """Reads, rescales and replaces leaves that earlier calls wrote."""
    if isinstance(module, nn.Sequential):
        for p in module.parameters():
            nn.init.trunc_normal_(p)
        nn.init.orthogonal_(module[1].weight)
        module[2].weight.data = module[1].weight.t() / module[1].weight.norm()
        module[2].bias = nn.Parameter(torch.arange(6.0))
        row = module[0].weight[0]
        module[1].bias.data.zero_()
        row.fill_(7)
        module[3].weight.mul_(0).add_(3)


@pytest.mark.parametrize("init", [None, intricate])
def test_values_are_the_same_on_every_mesh_and_policy(ranks, init):
    (expected,) = ranks(1).run(built, {"dp": 1}, init=init)
    placed = {"1.weight": Place(tp=Shard(1)), "0": Wrap(layout="rows")}
    results = ranks(2).run(built, {"dp": 2}, {"*": Wrap()}, init=init)
    for result in results + ranks(4).run(built, {"dp": 2, "tp": 2}, placed, init=init):
        torch.testing.assert_close(result, expected, rtol=0, atol=0)


def test_the_default_is_each_modules_own_initialisation(ranks):
    first, other = (ranks(2).run(built, {"dp": 2}, seed=seed)[0] for seed in (0, 1))
    assert not first["0.weight"][2].any() and first["0.weight"][3].all()
    assert 0.3 < first["1.weight"].abs().max() <= 6**-0.5
    assert not first["4.out_proj.bias"].any()
    assert first["3.running_var"].tolist() == [1] * 6 and first["3.num_batches_tracked"] == 0
    assert not torch.equal(first["1.weight"], first["2.weight"])
    assert not torch.equal(first["1.weight"], other["1.weight"])


def test_init_sees_whole_leaves(ranks):
    got = ranks(2).run(built, {"dp": 2}, init=intricate)[1]
    torch.testing.assert_close(got["1.weight"] @ got["2.weight"], torch.eye(6) / 6**0.5)
    assert got["2.bias"].tolist() == list(range(6))
    assert got["0.weight"][0].tolist() == [7] * 6 and got["0.weight"][1:].abs().max() <= 2
    assert got["3.weight"].tolist() == [3] * 6 and got["3.running_var"].tolist() == [1] * 6


def most_whole_at_once():
    def init(module):
        if isinstance(module, nn.Sequential):
            for p in module.parameters():
                p.data.view(-1).normal_()

    counts, whole = [], Workspace.whole

    def counted(self, leaf, **options):
        x = whole(self, leaf, **options)
        counts.append(len(self._open))
        return x

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Workspace, "whole", counted)
        built({"dp": 2}, init=init)
    return max(counts)


def test_an_init_of_the_whole_model_holds_one_leaf_at_a_time(ranks):
    assert ranks(2).run(most_whole_at_once) == [1, 1]


def check_errors():
    def half(module):
        for p in module.parameters(recurse=False):
            p[: 2 if isinstance(module, Scale) else None] = 1

    def fail_on_one_rank(module):
        if isinstance(module, nn.Sequential) and dist.get_rank():
            raise ValueError("no such file")
        intricate(module)

    for init in (None, half):
        with pytest.raises(fshard.CheckpointError, match=r"values: 5\.gain\. "):
            values(build(Scale), {"dp": 2}, init=init)
    with pytest.raises(fshard.CheckpointError, match=r"values: w\. "):
        fshard.distribute({"w": torch.empty(2, device="meta")}, mesh(dp=2), lambda node: None)
    model = build()
    with pytest.raises(ValueError if dist.get_rank() else fshard.FshardError, match="no such file"):
        values(model, {"dp": 2}, init=fail_on_one_rank)
    assert all(x.is_meta for x in model.state_dict().values())
    with pytest.raises(fshard.RankMismatchError, match="seed=0"):
        built({"dp": 2}, seed=dist.get_rank())


def test_unwritten_leaves_and_failures_raise_on_every_rank(ranks):
    ranks(2).run(check_errors)
