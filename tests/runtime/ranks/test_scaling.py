"""A rank's connections, and its messages and Python work in a steady call, grow as log n at most."""

import functools
import math
import queue
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

import fshard
from benchmarks import null_gpu
from fshard import RankMismatchError
from fshard.compat.distributed import start_fake_world
from fshard.runtime.ranks.control import ControlPlane
from fshard.runtime.ranks.gloo import PairwiseGroup
from support import Pool, mesh, on_ranks

SIZES = [2, 3, 8, 9, 16, 64, 75, 137]


class ThreadRank:
    """A process group's `send` and `recv`, between threads."""

    def __init__(self, rank, links):
        self.rank, self.links, self.sent = lambda: rank, links, []

    def send(self, tensors, peer, tag):
        self.sent.append((peer, tensors[0].nbytes))
        self.links[self.rank()][peer].put(tensors[0].clone())
        return SimpleNamespace(wait=lambda timeout: None)

    def recv(self, tensors, peer, tag):
        link = self.links[peer][self.rank()]
        return SimpleNamespace(wait=lambda timeout: tensors[0].copy_(link.get(timeout=60)))


def on_threads(size, fn):
    """Each rank's result of `fn(host)`, and the peer and the bytes of each message that it sent."""
    links = [[queue.SimpleQueue() for _ in range(size)] for _ in range(size)]
    groups = [ThreadRank(rank, links) for rank in range(size)]
    hosts = [ControlPlane(PairwiseGroup(group, range(size), timedelta(minutes=1))) for group in groups]
    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(fn, hosts)), [group.sent for group in groups]


def bound(size):
    return 7 * math.ceil(math.log2(size) / 3)


@pytest.mark.parametrize("size", SIZES)
def test_agreeing_takes_few_messages_and_counts_each_rank_once(size):
    terms = [random.Random(rank).getrandbits(62) for rank in range(size - 1)]
    terms.append(-sum(terms))

    def agree(host):
        mine, last = terms[host.index], host.index == size - 1
        return [
            host.agree("a call", (), key=7 + host.index, balance=mine),
            host.agree("a call", (), balance=mine + last),
            host.agree("a call", (), flag=host.index),
        ]

    results, sent = on_threads(size, agree)
    assert results == [[(0, 7), (1, 0), (size - 1, 0)]] * size
    assert max(map(len, sent)) <= 3 * bound(size)


@pytest.mark.parametrize("size", SIZES)
def test_values_travel_only_between_the_ranks_that_agreeing_connects(size):
    results, sent = on_threads(size, lambda host: (host.share(host.index, ""), host.collect(host.index, "")))
    everyone = list(range(size))
    assert results == [(everyone, everyone)] + [(everyone, [])] * (size - 1)
    _, agreeing = on_threads(size, lambda host: host.agree("a call", ()))
    connected = {frozenset((rank, peer)) for rank in everyone for peer, _ in agreeing[rank]}
    assert {frozenset((rank, peer)) for rank in everyone for peer, _ in sent[rank]} <= connected
    assert max(sum(rank in pair for pair in connected) for rank in everyone) <= 2 * bound(size)


@pytest.mark.parametrize(("size", "peers", "messages"), [(2, 1, 1), (8, 7, 7), (64, 21, 14), (1024, 43, 22)])
def test_the_counts_in_the_manual(size, peers, messages):
    group = mock.Mock(rank=lambda: 0)
    ControlPlane(PairwiseGroup(group, range(size), timedelta(minutes=1))).agree("a call", (), code=0)
    assert group.send.call_count == messages
    assert len({call.args[1] for call in group.send.call_args_list + group.recv.call_args_list}) == peers


@pytest.mark.parametrize("size", [3, 75])
def test_a_mismatch_names_the_first_rank_that_differs_without_gathering_every_call(size):
    def differ(host):
        lines = ["x" * 1000, f"shape {host.index * (host.index > size // 2)}"]
        with pytest.raises(RankMismatchError) as caught:
            host.agree("a call", lines)
        return str(caught.value)

    results, sent = on_threads(size, differ)
    assert all(f"rank 0 has shape 0, but rank {size // 2 + 1} has" in message for message in results)
    assert max(nbytes for messages in sent for _, nbytes in messages) < 3000


def exchanges_in(fn):
    with mock.patch.object(
        PairwiseGroup, "exchange", autospec=True, side_effect=PairwiseGroup.exchange
    ) as spy:
        fn()
    return spy.call_count


@on_ranks(4)
def test_a_steady_from_local_is_one_exchange():
    rank = dist.get_rank()
    for grid, rows in [(mesh(dp=4), 2), (mesh(dp=2, tp=2), 3), (mesh(dp=4), 2 - (rank == 3))]:
        batch = {"x": torch.ones(rows, 3), "scale": torch.tensor(2.0)}
        fshard.from_local(batch, grid, "dp")
        assert exchanges_in(functools.partial(fshard.from_local, batch, grid, "dp")) == 1


@on_ranks(3)
def test_a_steady_step_checks_the_ranks_twice_or_not_at_all():
    for check_ranks, expected in [(True, 2), (False, 0)]:
        step = fshard.shard(lambda p, x: x + 1, mesh(dp=3), lambda node: None, check_ranks=check_ranks)
        call = functools.partial(step, {}, fshard.from_local(torch.ones(2), mesh(dp=3)))
        call()
        assert exchanges_in(call) == expected


@on_ranks(3)
def test_from_local_notices_when_only_another_ranks_rows_change():
    for rows in [(2, 2, 2), (2, 1, 3), (2, 1, 3), (2, 3, 1), (2, 1, 1), (2, 3, 3), (2, 1, 3), (2, 2, 2)]:
        whole = torch.randn(sum(rows), 2)
        joined = fshard.from_local(whole.split(rows)[dist.get_rank()], mesh(dp=3))
        assert torch.equal(joined.full_tensor(), whole)


@on_ranks(4)
def test_replicas_whose_batches_are_swapped_are_refused():
    with pytest.raises(RankMismatchError, match="differs between ranks 0 and 1"):
        fshard.from_local(torch.tensor([int(dist.get_rank() in (1, 2))]), mesh(dp=2, tp=2), "dp")


def lines_in_a_steady_call(size):
    """As the first of `size` ranks, whose collectives do nothing."""
    dist.destroy_process_group()
    start_fake_world(size)
    grid, lines = fshard.make_mesh("cpu", dp=-1, tp=2), []
    params = fshard.distribute({"w": torch.ones(64, 1024)}, grid, lambda node: None)
    step = fshard.shard(torch.func.grad(lambda p, x: (x @ p["w"]).sum()), grid, lambda node: None)

    def trace(frame, event, _):
        lines.append(event)
        return trace

    for tracer in (None, None, trace):
        sys.settrace(tracer)
        step(params, fshard.from_local(torch.ones(2, 64), grid, ("dp", "tp")))
        sys.settrace(None)
    return lines.count("line")


@pytest.mark.slow
def test_the_python_work_of_a_batch_and_a_step_does_not_grow():
    def count(size):
        pool = Pool(1)
        try:
            return pool.run(lines_in_a_steady_call, size)
        finally:
            pool.close()

    assert count(8) == count(512)


def connections():
    return sum(socket.status == "ESTABLISHED" for socket in psutil.Process().net_connections())


def connections_after_a_run(folder):
    grid = fshard.make_mesh("cuda", 300, dp=-1, tp=2)
    at_first = connections()
    fshard.from_local(torch.ones(2), grid, "dp")
    fshard.save(folder, {"step": 1})
    assert fshard.load(folder, {"step": 0}) == {"step": 1}
    counts = at_first, connections()
    fshard.from_local(torch.ones(2), grid, "dp")  # no rank goes on while another counts
    dist.all_reduce(total := torch.ones(1))  # the script's own collectives connect what they need
    assert total.item() == 4
    return counts


@pytest.mark.slow
@pytest.mark.skipif(not null_gpu.AVAILABLE, reason="needs a CUDA 13 build of torch and a C compiler")
def test_on_gpus_only_one_of_the_gloo_groups_connects(tmp_path, monkeypatch):
    for name, value in null_gpu.build(tmp_path).items():
        monkeypatch.setenv(name, value)
    assert fshard.launch(connections_after_a_run, 4, tmp_path / "run") == [(3, 3)] * 4
