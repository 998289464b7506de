import cProfile
import dataclasses
import itertools
import pstats
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import distribute_tensor

import fshard
from fshard import Replicate, Shard
from fshard.io.checkpoint.index import Box, range_boxes
from fshard.io.checkpoint.metadata import read_index
from fshard.runtime.calls import operands
from fshard.runtime.tensors.values import spec_held
from fshard.trees import tree_leaves
from support import mesh
from support.checkpoints import LAYOUTS, assert_same, check_state, counting, save_state, state

FIXTURE = Path(__file__).parent / "fixtures" / "version_1"


def between_all_layouts(folder, layouts):
    for source in layouts:
        save_state(folder / str(source), 1, source)
        for target in layouts:
            like = state(2, target)
            loaded = fshard.load(folder / str(source), like)
            assert_same(loaded, state(1))
            assert_same(like, state(2))
            for new, old in zip(tree_leaves(loaded["params"]), tree_leaves(like["params"]), strict=True):
                assert (type(new), spec_held(new)) == (type(old), spec_held(old))


def test_any_layout_loads_in_any_other(ranks, tmp_path):
    ranks(4).run(between_all_layouts, tmp_path, [*LAYOUTS, None])
    for source in LAYOUTS:
        check_state(tmp_path / source, 1)
        ranks(3).run(check_state, tmp_path / source, 1, "flat")


def test_each_element_is_stored_once_and_replicas_share_the_work(ranks, tmp_path):
    ranks(4).run(save_state, tmp_path, 1, "hybrid")
    index, _ = read_index(tmp_path)
    for item in index.values():
        assert item.dtype is None or sum(r.box.numel for r in item.records) == Box.whole(item.shape).numel
    assert len(list(tmp_path.glob("*.distcp"))) == 4


def test_a_flat_range_is_exactly_its_boxes():
    whole = counting((3, 2, 4), 0)
    for start, stop in itertools.combinations(range(25), 2):
        parts = [
            Box.whole((3, 2, 4)).select(whole, box).flatten() for box in range_boxes((3, 2, 4), start, stop)
        ]
        assert torch.cat(parts).tolist() == list(range(start, stop))
        assert len(parts) <= 5


def test_large_tensors(tmp_path):
    fshard.save(tmp_path, [counting((700, 501), 1)[1:]])
    assert fshard.load(tmp_path, [torch.empty(699, 501)])[0].equal(counting((700, 501), 1)[1:])


def save_own_values(path):
    with pytest.warns(fshard.FshardWarning, match="differ in x, rank, but .* fshard.from_local"):
        fshard.save(path, {"x": torch.full((3,), dist.get_rank()), "rank": dist.get_rank()})
    return fshard.load(path, {"x": torch.full((3,), 9), "rank": 9})


def test_plain_leaves_come_from_rank_0(ranks, tmp_path):
    for loaded in ranks(3).run(save_own_values, tmp_path):
        assert_same(loaded, {"x": torch.full((3,), 0), "rank": 0})


def save_positions(path, block):
    rank, word = dist.get_rank(), "word"
    alike = {
        "set": {0, 8, 16} if rank else {16, 8, 0},
        "shared": [word, word if rank else "".join(["wo", "rd"])],
        "nan": float("nan"),
    }
    with pytest.warns(fshard.FshardWarning, match="differ in loader.epoch, loader.seen, but"):
        fshard.save(path, alike | {"loader": {"epoch": rank == 1, "seen": [0, rank // 2]}}, block=block)
    own = {"position": fshard.from_local(torch.tensor([10 * rank]), mesh(dp=-1))}
    fshard.save(path, own)
    assert fshard.to_local(fshard.load(path, own))["position"].item() == 10 * rank


@pytest.mark.parametrize("block", [True, False])
def test_only_values_that_differ_between_ranks_are_named_and_the_remedy_works(ranks, tmp_path, block):
    ranks(3).run(save_positions, tmp_path, block)


def calls_in_load(path, length):
    tree = {"history": [{"losses": [], "parts": [{}, i], "extra": {}} for i in range(length)]}
    fshard.save(path, tree)
    with cProfile.Profile() as profile:
        loaded = fshard.load(path, tree)
    assert loaded == tree
    return pstats.Stats(profile).total_calls


def test_the_work_of_a_load_is_linear_in_the_length_of_a_list(tmp_path):
    calls_in_load(tmp_path, 1)
    assert calls_in_load(tmp_path, 200) < 10 * calls_in_load(tmp_path, 20)


def on_sub_meshes(path):
    grid, whole = mesh(dp=-1, tp=2), counting((5, 3), 1)

    def tree(x):
        return {
            "tp": distribute_tensor(x, grid["tp"], [Shard(1)]),
            "twice": distribute_tensor(x, grid, [Shard(0), Shard(0)]),
            "copies": distribute_tensor(x, grid, [Replicate(), Replicate()]),
        }

    fshard.save(path, tree(whole))
    assert all(x.full_tensor().equal(whole) for x in fshard.load(path, tree(whole * 0)).values())


def test_dtensors_on_sub_meshes(ranks, tmp_path):
    ranks(4).run(on_sub_meshes, tmp_path)


def step_after_load(path, wrap):
    def packed(*args):
        raise AssertionError("The step had to repack its arguments.")

    grid, policy = mesh(dp=-1), lambda node: node.path == "" and wrap
    params = fshard.distribute({"u": counting((5, 4), 0), "v": counting((3,), 0)}, grid, policy)
    step = fshard.shard(lambda p: {k: x + 1 for k, x in p.items()}, grid, policy, donate_argnums=0)
    params = step(params)
    fshard.save(path, {"params": params, "ema": params})
    loaded = fshard.load(path, {"params": params, "ema": params})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(operands, "packed_buffer", packed)
        stepped = step(loaded["params"])
        assert_same(loaded["ema"], {"u": counting((5, 4), 1), "v": counting((3,), 1)})
        assert_same(step(loaded["ema"]), fshard.gather(stepped))
    assert_same(params, {"u": counting((5, 4), 1), "v": counting((3,), 1)})
    assert_same(
        fshard.load(path, {"ema": loaded["params"]})["ema"], fshard.gather(params)
    )  # a donated `like`


@pytest.mark.parametrize("layout", ["flat", "rows", "no_shard"])
def test_a_loaded_tree_enters_a_step_without_a_copy(ranks, tmp_path, layout):
    ranks(2).run(step_after_load, tmp_path, LAYOUTS[layout][1])


@dataclasses.dataclass
class Run:
    weight: torch.Tensor
    rng: tuple
    extras: dict


def test_containers_views_and_flags(tmp_path):
    base = torch.arange(10_000.0)
    views = {1: base[4:7], 2: base[:1].expand(2, 2), 3: torch.tensor([1j]).conj(), 4: torch.get_rng_state()}
    saved = Run(torch.nn.Parameter(torch.ones(2)), random.getstate(), views)
    fshard.save(tmp_path, saved)
    like = Run(torch.nn.Parameter(torch.zeros(2)), (), views | {1: torch.empty(3, device="meta")})
    loaded = fshard.load(tmp_path, like)
    assert_same(loaded, saved)
    assert isinstance(loaded.weight, torch.nn.Parameter) and loaded.weight.requires_grad
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < base.nbytes
    assert fshard.load(tmp_path, {"weight": torch.zeros(2)})["weight"].tolist() == [1, 1]


@pytest.mark.parametrize("tree", [{}, 3, torch.ones(2), [torch.ones(()), None, {"a": [1]}]], ids=str)
def test_any_root(tmp_path, tree):
    fshard.save(tmp_path / "new" / "folder", tree)
    assert_same(fshard.load(tmp_path / "new" / "folder", tree), tree)


@pytest.mark.slow
def test_one_process_needs_no_process_group(tmp_path):
    script = (
        "import sys, torch, fshard; fshard.save(sys.argv[1], [torch.ones(2)]);"
        "print(fshard.load(sys.argv[1], [torch.zeros(2)]), torch.distributed.is_initialized())"
    )
    out = subprocess.check_output([sys.executable, "-c", script, tmp_path], cwd=FIXTURE.parents[3], text=True)
    assert out == "[tensor([1., 1.])] False\n"


def load_version_1(sharded):
    """The fixture is never written again: every release must load it as it is."""
    expected = {
        "params": {"w": counting((7, 5), 1), "b": counting((3,), 2, torch.bfloat16)},
        "step": torch.tensor(12),
        "empty": torch.empty(0, 2),
        "notes": {"name": "version 1", "losses": [2.5, 1.5], "nothing": None},
    }
    params = {name: torch.zeros_like(x) for name, x in expected["params"].items()}
    if sharded:
        params = fshard.distribute(params, mesh(dp=-1), lambda node: None)
    like = expected | {
        "params": params,
        "step": torch.tensor(0),
        "notes": dict.fromkeys(expected["notes"], 0),
    }
    assert_same(fshard.load(FIXTURE, like), expected)


def test_format_version_1_still_loads(ranks):
    load_version_1(False)
    ranks(3).run(load_version_1, True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("block", [True, False])
def test_cuda_tensors_come_back_on_their_device(tmp_path, block):
    fshard.save(tmp_path, [counting((3, 4), 1).cuda().t()], block=block)
    (loaded,) = fshard.load(tmp_path, [torch.zeros(4, 3, device="cuda")])
    assert loaded.is_cuda and loaded.cpu().equal(counting((3, 4), 1).t())
