"""A custom op that draws gives one value, whichever rank holds it."""

import pytest
import torch
import torch.distributed as dist

import fshard
from support import mesh, on_ranks


@torch.library.custom_op("generators::jitter", mutates_args=())
def jitter(x: torch.Tensor) -> torch.Tensor:
    return x + torch.rand_like(x)


@torch.library.custom_op("generators::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


for op in (jitter, double):
    op.register_fake(torch.empty_like)


def sharded(fn, **options):
    return fshard.shard(lambda p: fn(), mesh(dp=-1), lambda node: None, **options)


def everyones(x):
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, x.tolist())
    return found


@pytest.mark.parametrize("check_ranks", [True, False])
@on_ranks(3)
def test_ranks_with_their_own_seeds_draw_alike_and_afresh(check_ranks):
    step = sharded(
        lambda: torch.cat([jitter(torch.zeros(2)), jitter(torch.zeros(2))]), check_ranks=check_ranks
    )
    torch.manual_seed(dist.get_rank())
    first, *others = everyones(torch.cat([step({}), step({})]))
    assert others == [first, first] and len(set(first)) == 8
    assert len({x for (x,) in everyones(torch.rand(1))}) == 3


@on_ranks(2)
def test_ranks_with_one_seed_draw_what_one_device_does():
    step = sharded(lambda: jitter(torch.zeros(2)))
    ours = step({}), step({})
    torch.manual_seed(0)
    torch.testing.assert_close(ours, (jitter(torch.zeros(2)), jitter(torch.zeros(2))))


@on_ranks(2)
def test_an_op_that_does_not_draw_leaves_the_generator_alone():
    state = torch.manual_seed(dist.get_rank()).get_state()
    sharded(lambda: double(torch.ones(2)))({})
    assert torch.equal(torch.get_rng_state(), state)
