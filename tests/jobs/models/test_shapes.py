"""Batches that change size, down to fewer rows than ranks."""

import pytest
import torch.distributed as dist
from torch.func import grad_and_value

import fshard
from support import mesh
from tests.jobs.models import small
from tests.jobs.models.checks import assert_matches, assert_plain_fsdp


def shrink_the_batch():
    loss_of, params = small.build()
    traces = []

    def fn(params, tokens):
        traces.append(len(tokens))
        return grad_and_value(loss_of)(params, tokens)

    step = fshard.shard(fn, mesh(dp=3), small.BLOCKS)
    for rows in (6, 4, 2, 1, 6, 4):
        batch = small.tokens(rows)
        assert_matches(step(params, batch), grad_and_value(loss_of)(params, batch), 1e-9)
    assert traces == [6, 4, 2, 1]
    assert_plain_fsdp(step.plan(params, small.tokens(2)))


def test_short_batches_match_and_each_shape_is_traced_once(ranks):
    ranks(3).run(shrink_the_batch)


def join_local_batches():
    loss_of, params = small.build()
    step, batch = fshard.shard(grad_and_value(loss_of), mesh(dp=3), small.BLOCKS), small.tokens(5)
    for sizes in ([1, 0, 4], [0, 5, 0]):
        joined = fshard.from_local(batch.split(sizes)[dist.get_rank()], mesh(dp=3))
        assert_matches(step(params, joined), grad_and_value(loss_of)(params, batch), 1e-9)


def test_local_batches_may_be_uneven_or_empty(ranks):
    ranks(3).run(join_local_batches)


def join_different_lengths():
    with pytest.raises(fshard.RankMismatchError, match=r"[Pp]ad"):
        fshard.from_local({"tokens": small.tokens(2, 4 + dist.get_rank())}, mesh(dp=2))


def test_local_batches_of_different_lengths_must_be_padded(ranks):
    ranks(2).run(join_different_lengths)
