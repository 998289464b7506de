import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.func import functional_call, grad

import fshard
from fshard import Place, Shard, Wrap
from fshard.runtime.calls import operands
from support import mesh

PLACES = {"0.weight": Place(tp=Shard(0)), "2.weight": Place(tp=Shard(1))}
CASES = {
    "flat": ({"dp": 4}, {"*": Wrap()}),
    "rows": ({"dp": 4}, {"": Wrap(layout="rows")}),
    "no_shard": ({"dp": 4}, {"": Wrap("no_shard")}),
    "hsdp": ({"dp": 2, "fsdp": 2}, {"": Wrap(over="fsdp")}),
    "tp": ({"tp": 4}, PLACES),
    "2d": ({"dp": 2, "tp": 2}, PLACES),
    "2d_rows": ({"tp": 2, "dp": 2}, PLACES | {"": Wrap(layout="rows")}),
}


def build(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Linear(7, 3)).eval()
    model[1].running_mean.normal_()
    model[2].bias.requires_grad_(False)
    return model


def root(node):
    return None


def check_rank_zero_wins(case):
    axes, patterns = CASES[case]
    model, expected, policy = build(dist.get_rank()), build(0), fshard.path_policy(patterns)
    params = fshard.distribute(model, mesh(**axes), policy)
    for p in model.parameters():
        p.detach().zero_()
    assert [(k, p.requires_grad) for k, p in params.items()] == [
        (k, p.requires_grad) for k, p in expected.named_parameters()
    ]
    torch.testing.assert_close(fshard.gather(params), dict(expected.named_parameters()), rtol=0, atol=0)
    torch.testing.assert_close(dict(model.named_buffers()), dict(expected.named_buffers()), rtol=0, atol=0)

    gradient = grad(lambda p, x: functional_call(model, p, x).square().mean())
    x = torch.randn(8, 5)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(operands, "packed_buffer", lambda *_: pytest.fail("the step copied its parameters"))
        grads = fshard.shard(gradient, mesh(**axes), policy)(params, x)
    torch.testing.assert_close(fshard.gather(grads), gradient(dict(expected.named_parameters()), x))


@pytest.mark.parametrize("case", CASES)
def test_rank_zeros_values_enter_a_step_without_a_copy(ranks, case):
    ranks(4).run(check_rank_zero_wins, case)


def check_tree():
    def tree(offset):
        w = torch.arange(15.0).view(5, 3).t() + offset
        odd = [torch.tensor(2 + offset), torch.ones(0, 2), torch.tensor([True, bool(offset)])]
        return {"params": {"w": w, "odd": odd}, "mu": {"params": {"w": -w}}, "rate": 0.1, "none": None}

    flat = fshard.distribute(tree(dist.get_rank()), mesh(dp=2), root)
    torch.testing.assert_close(fshard.gather(flat), tree(0))
    rows = fshard.distribute(flat, mesh(dp=2), lambda node: None if node.path else Wrap(layout="rows"))
    assert rows["params"]["w"].placements == (Shard(0),)
    for again in (rows, fshard.distribute(rows, mesh(other=2), root)):
        torch.testing.assert_close(fshard.gather(again), tree(0))


def test_trees_keep_their_other_leaves_and_sharded_ones_are_moved(ranks):
    ranks(2).run(check_tree)


def check_only_rank_zero_has_values():
    with torch.device("meta" if dist.get_rank() else "cpu"):
        model = build(0)
    params = fshard.gather(fshard.distribute(model, mesh(dp=2), root))
    torch.testing.assert_close(params | dict(model.named_buffers()), dict(build(0).state_dict()))


def test_the_other_ranks_may_build_the_model_on_the_meta_device(ranks):
    ranks(2).run(check_only_rank_zero_has_values)


def check_errors():
    rank = dist.get_rank()
    with pytest.raises(fshard.RankMismatchError, match=r"w: f32\[2.*w: f32\[3"):
        fshard.distribute({"w": torch.ones(2 + rank)}, mesh(dp=2), root)
    with pytest.raises(fshard.PolicyError, match="ZeroDivisionError"):
        fshard.distribute(build(0), mesh(dp=2), lambda node: bool(1 / rank))
    with pytest.raises(fshard.TraceError, match="leaf inner is a Sequential"):
        fshard.distribute({"inner": build(0)}, mesh(dp=2), root)
    assert fshard.distribute({}, mesh(dp=2), root) == {}


def test_errors_reach_every_rank_and_leave_the_mesh_usable(ranks):
    ranks(2).run(check_errors)
