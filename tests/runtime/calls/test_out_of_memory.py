"""A rank that can't allocate, wherever in a call, raises on every rank instead of leaving them waiting."""

import contextlib
import ctypes
import itertools
import sys

import psutil
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import distribute_tensor
from torch.func import grad
from torch.utils._python_dispatch import TorchDispatchMode

import fshard
from benchmarks import null_gpu
from fshard import FshardError, MeshError, Place, Shard, Wrap
from support import Pool, mesh, on_ranks

CAUSE = "allocate"  # in the allocator's own message


class FailingAllocation(TorchDispatchMode):
    """The op that would make new tensor number `point` asks the allocator for an exabyte."""

    def __init__(self, point):
        super().__init__()
        self.left = point

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "fshard":  # a collective of shard_map: go on into its kernel
            with self:
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args)
        if op.namespace == "aten" and not (op.is_view or op._schema.is_mutable):
            self.left -= 1
            if self.left == -1:
                torch.empty(1 << 60, dtype=torch.uint8)
        return op(*args, **(kwargs or {}))


def error_of(step, *args):
    """The type of the call's error, and its text with its notes."""
    try:
        step(*args)
    except Exception as error:
        return type(error), "\n".join([str(error), *getattr(error, "__notes__", ())])
    return None, ""


def layers(width, count=3):
    return {f"layer{i}": {"w": torch.randn(width, width) / width} for i in range(count)}


def loss(params, x):
    for layer in params.values():
        x = (x @ layer["w"]).tanh()
    return x.square().mean()


def by_layer(strategy="full_shard"):
    return lambda node: Wrap(strategy) if node.path.startswith("layer") and "." not in node.path else None


def units():
    """Gathers and reductions are in flight, and the plain parameters are packed on every call."""
    return grad(loss), mesh(dp=-1), by_layer(), (layers(8), torch.randn(5, 8))


def replicas():
    """These all-reduces are large enough to send their second half when they are waited for."""
    return grad(loss), mesh(dp=-1), by_layer("no_shard"), (layers(160), torch.randn(5, 160))


def split_softmax():
    """The handlers of softmax each hold collectives between their allocations."""
    fn = grad(lambda p, x: (x @ p["w"]).log_softmax(-1).cumsum(-1).square().mean())
    policy = {"w": Place(tp=Shard(1))}
    return fn, mesh(tp=-1), lambda node: policy.get(node.path), ({"w": torch.randn(4, 7)}, torch.randn(2, 4))


def two_axes():
    policy = {"layer0.w": Place(tp=Shard(1)), "layer1.w": Place(tp=Shard(0))}
    return grad(loss), mesh(dp=2, tp=2), lambda node: policy.get(node.path), (layers(8), torch.randn(5, 8))


def manual():
    def body(x):
        return fshard.all_gather(fshard.pmax(x, "dp") * fshard.psum(x.exp(), "dp"), "dp")

    mapped = fshard.shard_map(body, mesh(dp=-1), Place(dp=Shard(0)), Place())
    return lambda p, x: mapped(x * 2), mesh(dp=-1), by_layer(), ({}, torch.randn(12, 2))


def resharded():
    """Collectives outside the program: an argument arrives cut another way, and one is changed in place."""

    def fn(p, x, total):
        return loss(p, total.add_(x))

    params = layers(8, 1)
    params["layer0"]["w"] = distribute_tensor(params["layer0"]["w"], mesh(dp=-1), [Shard(1)])
    x = distribute_tensor(torch.randn(6, 8), mesh(dp=-1), [Shard(1)])
    return fn, mesh(dp=-1), by_layer(), (params, x, torch.randn(6, 8))


def pipeline():
    """Transfers are in flight between the stages, in a loop and after it."""
    fn = fshard.accumulate(torch.func.grad_and_value(loss), 3)
    policy = fshard.path_policy({f"layer{k}": Wrap(stage=fshard.Stage("pp", k)) for k in range(3)})
    return fn, mesh(pp=-1), policy, (layers(8), torch.randn(6, 8))


def fail_everywhere(case, victims):
    """Each call fails one allocation later than the last, until one gets through."""
    fn, grid, policy, args = case()
    step, rank = fshard.shard(fn, grid, policy), dist.get_rank()
    step(*args)
    whole = torch.utils._pytree.tree_map(torch.clone, fshard.gather(args))
    for point in itertools.count():
        with FailingAllocation(point + victims.index(rank)) if rank in victims else contextlib.nullcontext():
            kind, text = error_of(step, *args)
        if kind is None:
            break
        assert CAUSE in text and kind is not MeshError, (point, text)
        assert rank in victims or issubclass(kind, FshardError)
        torch.testing.assert_close(fshard.gather(args), whole)
    fn(*whole)
    torch.testing.assert_close(fshard.gather(step(*args)), fn(*whole))
    return point


@pytest.mark.parametrize(
    ("case", "size", "victims"),
    [
        (units, 2, [0]),
        (units, 3, [1]),
        (units, 3, [2, 0]),
        (replicas, 3, [2]),
        (split_softmax, 3, [1]),
        (two_axes, 4, [2]),
        (manual, 3, [0]),
        (resharded, 3, [1]),
        (pipeline, 3, [1]),
    ],
)
def test_each_allocation_of_a_call_may_fail_and_the_mesh_stays_usable(ranks, case, size, victims):
    points = ranks(size).run(fail_everywhere, case, victims, timeout=120)
    assert len(set(points)) == 1 and points[0] >= 8


@on_ranks(3)
def test_a_rank_that_trips_over_the_zeros_quotes_the_first_error():
    def body(x):
        return 7 // fshard.all_gather(x + 1, "dp")

    mapped = fshard.shard_map(body, mesh(dp=-1), Place(dp=Shard(0)), Place())
    labels = torch.tensor([0, 0, 5])  # the last rank's is out of range
    step = fshard.shard(lambda p, x: mapped(F.embedding(x, torch.ones(2, 1).long())), mesh(dp=-1), by_layer())
    kind, text = error_of(step, {}, labels)
    assert "out of range" in text
    assert kind is IndexError if dist.get_rank() == 2 else "Rank 2 failed too" in text


@on_ranks(3)
def test_from_local_raises_on_every_rank():
    batch = torch.ones(2, 1 + dist.get_rank()).T  # it is copied, and then its rows move
    for point in range(2):
        fshard.from_local(batch, mesh(dp=-1))
        with FailingAllocation(point) if dist.get_rank() == 1 else contextlib.nullcontext():
            assert CAUSE in error_of(fshard.from_local, batch, mesh(dp=-1))[1]


def collectives_after_each_failure():
    """How many collectives each call gives to NCCL. Only the last call succeeds."""
    grid = fshard.make_mesh("cuda", 120, dp=-1)
    step = fshard.shard(grad(loss), grid, by_layer())
    group = grid.get_group()._get_backend(torch.device("cuda"))
    args = fshard.distribute(layers(8), grid, by_layer()), fshard.from_local(torch.ones(2, 8), grid)
    step(*args)
    issued = []
    for point in itertools.count():
        before = group._get_sequence_number_for_group()
        with FailingAllocation(point) if dist.get_rank() == 1 else contextlib.nullcontext():
            kind, text = error_of(step, *args)
        issued.append(group._get_sequence_number_for_group() - before)
        if kind is None:
            break
        assert CAUSE in text and kind is not MeshError, (point, text)
    return issued


@pytest.mark.slow
@pytest.mark.skipif(not null_gpu.AVAILABLE, reason="needs a CUDA 13 build of torch and a C compiler")
def test_on_gpus_a_failed_rank_issues_as_many_collectives_as_the_others(tmp_path, monkeypatch):
    for name, value in null_gpu.build(tmp_path).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")  # so results are zeros, on which ranks agree
    healthy, failed = fshard.launch(collectives_after_each_failure, 2)
    assert healthy == failed == [healthy[-1]] * len(healthy)
    assert len(healthy) >= 8 and healthy[-1] >= 6


@contextlib.contextmanager
def spare_memory(mebibytes):
    """The process can map only so much more."""
    import resource

    before = resource.getrlimit(resource.RLIMIT_DATA)
    limit = psutil.Process().memory_info().data + int(mebibytes * 2**20)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def under_limits(width, rows, victims, limits, check_ranks=True):
    """The error under each limit, and then that of a call with none."""
    ctypes.CDLL(None).mallopt(-3, 1 << 16)  # M_MMAP_THRESHOLD: each tensor is mapped, and unmapped when freed
    grid = fshard.make_mesh("cpu", dp=-1)
    step = fshard.shard(grad(loss), grid, by_layer(), check_ranks=check_ranks)
    args = (
        fshard.distribute(layers(width), grid, by_layer()),
        fshard.from_local(torch.ones(rows, width), grid),
    )
    expected = fshard.gather(step(*args))
    seen = []
    for limit in limits:
        step._dispatcher._builder._arena.release()  # as before a first call
        dist.barrier()
        with spare_memory(limit) if dist.get_rank() in victims else contextlib.nullcontext():
            seen.append(error_of(step, *args))
    return *seen, error_of(lambda: torch.testing.assert_close(fshard.gather(step(*args)), expected))


@pytest.fixture
def own_ranks():
    if sys.platform != "linux":
        pytest.skip("limits a process's memory")
    pool = Pool(3)
    yield pool
    pool.close()


@pytest.mark.slow
def test_a_rank_whose_memory_is_full_of_activations_frees_them_to_go_on(own_ranks):
    """A layer's weights and each activation take 4 MiB, so neither fits once an allocation has failed."""
    results = own_ranks.run(under_limits, 1024, 1024, [1], range(8, 22, 3))
    for rank, (*limited, free) in enumerate(results):
        assert {kind for kind, _ in limited} == {RuntimeError if rank == 1 else FshardError}
        assert all(CAUSE in text for _, text in limited)
        assert free == (None, "")


@pytest.mark.slow
@pytest.mark.parametrize("check_ranks", [True, False])
def test_with_no_room_for_a_collective_the_mesh_survives_only_if_all_ranks_lack_it(own_ranks, check_ranks):
    for (kind, text), free in own_ranks.run(under_limits, 1024, 2, [0, 1, 2], [2], check_ranks):
        assert kind is RuntimeError and CAUSE in text and "restart" not in text
        assert free == (None, "")
    results = own_ranks.run(under_limits, 1024, 2, [1], [2], check_ranks)
    for rank, ((kind, text), (later, _)) in enumerate(results):
        assert kind is (RuntimeError if rank == 1 else MeshError)
        assert CAUSE in text and "restart the job" in text
        assert later is MeshError
