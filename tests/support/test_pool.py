import os
import time
import warnings

import pytest
import torch
import torch.distributed as dist

import support


def total(offset):
    value = torch.tensor(dist.get_rank() + offset)
    dist.all_reduce(value, group=support.mesh(dp=-1).get_group("dp"))
    return value


def fail_on_last_rank():
    rank = dist.get_rank()
    assert rank == 0
    dist.barrier()


def test_ranks_communicate_and_are_reused(ranks):
    assert ranks(3).run(total, 1) == [6, 6, 6]
    assert ranks(3).run(os.getpid) == ranks(3).run(os.getpid)


def test_a_failed_assert_shows_its_line_and_variables(ranks):
    with pytest.raises(AssertionError) as caught:
        ranks(2).run(fail_on_last_rank)
    assert "assert rank == 0" in str(caught.value.__cause__)
    assert "rank = 1" in str(caught.value.__cause__)


def test_a_hang_times_out_and_the_pool_restarts(ranks):
    with pytest.raises(TimeoutError, match=r"\[0, 1\]"):
        ranks(2).run(time.sleep, 60, timeout=0.3)
    assert ranks(2).run(total, 0) == [1, 1]


def test_warnings_are_errors(ranks):
    with pytest.raises(UserWarning, match="careful"):
        ranks(1).run(warnings.warn, "careful")
