import os
import pickle
import resource
import struct
import zlib
from collections import deque
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import fshard
from fshard.io.checkpoint.folder import Transaction
from fshard.io.safetensors import list_tensors
from support import mesh
from support.checkpoints import check_state, error_of, save_state, state


@pytest.fixture
def saved(ranks, tmp_path):
    ranks(2).run(save_state, tmp_path, 1, "flat")
    return tmp_path


def load_error(path, **changes):
    return error_of(fshard.load, path, state(9, "flat") | changes)


def flip(file, position):
    data = bytearray(file.read_bytes())
    data[position] ^= 0x10
    file.write_bytes(data)


DAMAGE = {
    "missing": Path.unlink,
    "empty": lambda file: os.truncate(file, 0),
    "halved": lambda file: os.truncate(file, file.stat().st_size // 2),
    "a byte short": lambda file: os.truncate(file, file.stat().st_size - 1),
    "flipped": lambda file: flip(file, file.stat().st_size // 2),
}


@pytest.mark.parametrize("pattern", ["*-1.distcp", ".metadata"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_named_on_every_rank_and_can_be_saved_over(ranks, saved, pattern, damage):
    (file,) = saved.glob(pattern)
    DAMAGE[damage](file)
    assert all(str(file) in message for message in ranks(2).run(load_error, saved))
    if (damage, pattern) != ("missing", ".metadata"):
        ranks(2).run(save_state, saved, 2, "flat")
        check_state(saved, 2)
        assert len(os.listdir(saved)) == 3


def test_data_that_has_lost_its_metadata_is_never_deleted(ranks, saved):
    index = (saved / ".metadata").read_bytes()
    (saved / ".metadata").unlink()
    (saved / "fshard-0123456789abcdef.tmp").touch()  # of another save, which was killed
    before = set(os.listdir(saved))
    assert all("but not its .metadata" in m for m in ranks(2).run(error_of, save_state, saved, 2, "flat"))
    assert "hidden file" in error_of(fshard.load, saved, {})
    assert set(os.listdir(saved)) == before
    (saved / ".metadata").write_bytes(index)
    check_state(saved, 1)


def test_no_flipped_byte_goes_unnoticed(tmp_path):
    tree = {"w": torch.ones(5), "step": 3}
    fshard.save(tmp_path, tree)
    for file in tmp_path.iterdir():
        size = file.stat().st_size
        for position in {*range(0, size, 13), *range(size - 30, size)}:
            flip(file, position)
            assert file.name in error_of(fshard.load, tmp_path, tree)
            flip(file, position)


def test_a_newer_format_is_neither_read_nor_replaced(ranks, saved):
    body = (saved / ".metadata").read_bytes()[:-16] + struct.pack("<I", 2)
    (saved / ".metadata").write_bytes(body + struct.pack("<I", zlib.crc32(body)) + b"\nFSHARD\n")
    messages = ranks(2).run(load_error, saved) + ranks(2).run(error_of, save_state, saved, 2)
    assert all("format version 2" in message and "Upgrade" in message for message in messages)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"params": {"a.wieght": torch.ones(7, 5)}}, ["lacks params.a.wieght", "names are params.a.weight"]),
        ({"params": {"a.bias": torch.ones(8)}}, ["params.a.bias is f32[7]", "f32[8] in `like`"]),
        ({"params": {"a.bias": torch.ones(7).half()}}, ["params.a.bias is f32[7]", "f16[7]"]),
        ({"params": {"c": 1.0}}, ["params.c is f32[1]", "a Python value in `like`"]),
        ({"values": {"step": torch.tensor(1)}}, ["values.step is a Python value"]),
    ],
)
def test_a_leaf_that_does_not_match_is_named(ranks, saved, changes, words):
    assert all(word in message for message in ranks(2).run(load_error, saved, **changes) for word in words)


@pytest.mark.parametrize(
    ("like", "name"),
    [
        ({"state": {}}, "state.0"),
        ({"state": None}, "state.0"),
        ({"history": []}, "history.0.loss"),
        ({"history": [{"loss": 0}]}, "history.1.loss"),
        ({"window": deque([0])}, "window.1"),
        ({}, "state.0"),
    ],
)
def test_what_grew_during_a_run_is_not_cut_short(tmp_path, like, name):
    grown = {"state": {0: torch.ones(2)}, "history": [{"loss": 1.0}] * 2, "window": deque([1, 2]), "stat": {}}
    fshard.save(tmp_path, grown)
    assert f"has {name}" in error_of(fshard.load, tmp_path, like)
    assert fshard.load(tmp_path, grown)["window"] == grown["window"]


RUN = {"params": {"w": 1, "b": 2}, "opt": ({"w": 1, "b": 2}, {"n": 3}), "history": {0: 0.5, 1: 0.25}}


@pytest.mark.parametrize(
    ("like", "names"),
    [
        (RUN | {"history": {0: 0.5}}, "history.1"),
        (RUN | {"opt": ({"w": 1}, {"n": 3})}, "opt.0.b"),
        (RUN | {"opt": RUN["opt"][:1]}, "opt.1"),
        ({"params": RUN["params"], "opt": RUN["opt"]}, "history"),
        ({"params": {"w": 1}}, "params.b, opt, history"),
    ],
)
def test_what_like_leaves_out_is_named(tmp_path, like, names):
    fshard.save(tmp_path, RUN)
    with pytest.warns(fshard.FshardWarning, match=f"also has {names}, which") as caught:
        assert fshard.load(tmp_path, like) == like
    assert caught[0].filename == __file__


def test_asking_for_one_whole_entry_is_only_logged(tmp_path, caplog):
    fshard.save(tmp_path, RUN)
    assert fshard.load(tmp_path, RUN) == RUN and not caplog.text
    assert fshard.load(tmp_path, {"params": {"w": 0, "b": 0}}) == {"params": RUN["params"]}
    assert "also has opt, history" in caplog.text


def test_the_other_kind_of_file_or_argument_gets_its_remedy(tmp_path):
    model, run, weights = torch.nn.Linear(1, 1), tmp_path / "run", tmp_path / "weights"
    fshard.save(run, model.state_dict())
    fshard.save_safetensors(weights, model.state_dict())
    assert "weights=" in error_of(fshard.load, weights, model.state_dict())
    assert "state_dict()" in error_of(fshard.load, run, model)
    assert "state_dict()" in error_of(fshard.save_safetensors, weights, model)
    torch.save(model.state_dict(), tmp_path / "model.bin")
    assert "fshard.load" in error_of(list_tensors, run)
    assert "torch.save" in error_of(list_tensors, tmp_path / "model.bin")


@contextmanager
def full_disk(limit):
    """Writes past `limit` bytes of any file fail in the kernel."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def save_on_full_disk(save, path, rank, limit):
    tree = fshard.distribute({"w": torch.ones(50_000), "b": torch.ones(9)}, mesh(dp=-1), lambda node: None)
    with full_disk(limit if dist.get_rank() == rank else 1 << 30):
        return error_of(save, path, tree)


@pytest.mark.parametrize(("rank", "limit"), [(0, 100), (1, 100), (1, 50_000)])
def test_a_full_disk_leaves_the_old_checkpoint_and_nothing_else(ranks, saved, rank, limit):
    before = set(os.listdir(saved))
    for message in ranks(2).run(save_on_full_disk, fshard.save, saved, rank, limit):
        assert f"-{rank}.distcp failed: File too large" in message
    assert set(os.listdir(saved)) == before
    check_state(saved, 1)


def test_a_full_disk_leaves_the_old_weights(ranks, tmp_path):
    (tmp_path / "model.safetensors").write_text("old")
    for message in ranks(2).run(save_on_full_disk, fshard.save_safetensors, tmp_path, 0, 1000):
        assert "model.safetensors failed" in message
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("name", ["thesis.tex", ".metadata"])
def test_a_folder_that_is_not_a_checkpoint_is_left_alone(ranks, tmp_path, name):
    (tmp_path / name).write_text("mine")
    assert all("is not a checkpoint" in m for m in ranks(2).run(error_of, save_state, tmp_path, 1))
    assert all("is a file" in m for m in ranks(2).run(error_of, save_state, tmp_path / name, 1))
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_files_put_beside_a_checkpoint_stay(saved):
    (saved / "config.json").write_text("{}")
    save_state(saved, 2)
    assert (saved / "config.json").exists()


def test_two_jobs_cannot_save_to_one_folder_at_once(saved):
    other = Transaction(saved)
    assert "Another job" in error_of(save_state, saved, 2)
    other.release()
    check_state(saved, 1)


def save_to_own_folder(folder):
    tree, own = state(1, "flat"), folder / str(dist.get_rank())
    own.mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(own)
        return error_of(fshard.save, "run", tree), fshard.has_checkpoint("run")


def test_a_folder_that_the_ranks_do_not_share(ranks, tmp_path):
    for message, published in ranks(2).run(save_to_own_folder, tmp_path):
        assert "every rank shares" in message and not published


class Touch:
    """Unpickling it would make a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_code_in_the_metadata_is_run(tmp_path):
    (tmp_path / ".metadata").write_bytes(pickle.dumps(Touch(tmp_path / "ran")))
    assert "never runs code" in error_of(fshard.load, tmp_path, {})
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_no_code_in_a_value_is_run(tmp_path):
    torch.distributed.checkpoint.save({"x": Touch(tmp_path / "ran")}, checkpoint_id=tmp_path, no_dist=True)
    assert "Can't load x" in error_of(fshard.load, tmp_path, {"x": 0})
    assert not (tmp_path / "ran").exists()


def refusals(path):
    grid = mesh(dp=-1)
    donated = fshard.distribute({"w": torch.ones(9)}, grid, lambda node: None)
    donated["w"].give_up()
    trees = {
        "w was donated": donated,
        "meta device": {"w": torch.empty(2, device="meta" if dist.get_rank() else "cpu")},
        "both named a.b": {"a.b": 1, "a": {"b": 2}},
        "model is a Linear": {"model": torch.nn.Linear(1, 1)},
        "where, a PosixPath": {"where": path},
        "fn, a function": {"fn": lambda: 0},
        "sparse": {"w": torch.ones(2).to_sparse()},
        "reduction pending": {"w": DTensor.from_local(torch.ones(2), grid, [fshard.Partial()])},
    }
    for words, tree in trees.items():
        message = error_of(fshard.save, path, tree)
        assert words in message, message
    assert "must be a path" in error_of(fshard.save, {"w": 1}, path)
    assert "no checkpoint at" in error_of(fshard.load, path / "absent", {})


def test_a_tree_that_could_not_be_loaded_is_refused_before_anything_is_written(ranks, saved):
    ranks(2).run(refusals, saved)
    check_state(saved, 1)
