import time
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from fshard.errors import MeshError
from fshard.ir import MeshShape
from fshard.runtime.ranks.comm import communicator
from fshard.runtime.ranks.mesh import fit_axes, make_mesh, mesh_device, mesh_shape, mesh_timeout
from fshard.runtime.ranks.world import select_device


def describe_grid():
    mesh = make_mesh("cpu", dp=-1, tp=2)
    groups = [dist.get_process_group_ranks(mesh[name].get_group()) for name in ("dp", "tp")]
    return mesh_shape(mesh), mesh_device(mesh), mesh_timeout(mesh), groups


def wait_for_a_stalled_rank():
    mesh = make_mesh("cpu", timeout=2, dp=-1)
    assert mesh_timeout(mesh) == timedelta(seconds=2)
    if dist.get_rank() == 1:
        time.sleep(60)
    dist.all_reduce(torch.ones(1), group=mesh.get_group("dp"))


def read_a_users_mesh():
    assert mesh_shape(init_device_mesh("cpu", (2,), mesh_dim_names=("x",))) == MeshShape(("x",), (2,))
    with pytest.raises(MeshError, match="unnamed axes"):
        mesh_shape(init_device_mesh("cpu", (2,)))


def test_axes_are_row_major_and_share_the_default_timeout(ranks):
    shape, device, timeout, groups = ranks(4).run(describe_grid)[1]
    assert (str(shape), device.type, timeout) == ("(dp=2, tp=2)", "cpu", timedelta(minutes=10))
    assert groups == [[1, 3], [0, 1]]


def test_the_timeout_applies_to_an_axis(ranks):
    with pytest.raises(RuntimeError, match="Timed out"):
        ranks(2).run(wait_for_a_stalled_rank)


def test_a_mesh_that_the_user_built(ranks):
    ranks(2).run(read_a_users_mesh)


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"dp": 2, "tp": 2}, "needs 4 ranks, but the world has 6"),
        ({"dp": -1, "tp": 4}, "needs a multiple of 4 ranks, but the world has 6"),
        ({"dp": -1, "tp": -1}, "Only one"),
        ({"dp": 0}, "positive integers"),
        ({"dp": 6.0}, "positive integers"),
        ({}, "at least one"),
    ],
)
def test_axes_that_do_not_fit(axes, message):
    with pytest.raises(MeshError, match=message):
        fit_axes(axes, 6)


@pytest.mark.parametrize(
    ("options", "message"), [({"timeout": -1}, "timeout"), ({"device": "dp"}, "not a device")]
)
def test_bad_options(options, message):
    with pytest.raises(MeshError, match=message):
        make_mesh(**options, dp=1)


TORCHRUN = {"RANK": "6", "WORLD_SIZE": "8", "MASTER_ADDR": "localhost"}


@pytest.mark.parametrize(
    ("variables", "current", "bound", "expected"),
    [
        ({}, None, None, 0),
        (TORCHRUN, None, None, 2),
        (TORCHRUN | {"LOCAL_RANK": "1"}, None, None, 1),
        (TORCHRUN | {"LOCAL_RANK": "1"}, 0, None, 1),
        (TORCHRUN | {"LOCAL_RANK": "1"}, 3, None, 3),
        (TORCHRUN | {"LOCAL_RANK": "1"}, 0, 0, 0),
    ],
)
def test_the_choice_among_four_gpus(monkeypatch, variables, current, bound, expected):
    for name in (*TORCHRUN, "LOCAL_RANK"):
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    chosen = []
    world = None if bound is None else SimpleNamespace(bound_device_id=torch.device("cuda", bound))
    monkeypatch.setattr(dist, "group", SimpleNamespace(WORLD=world))
    monkeypatch.setattr(dist, "is_initialized", lambda: world is not None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: current is not None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    select_device(torch.device("cuda"))
    assert chosen == [expected]


def reuse_groups():
    comm = communicator(make_mesh("cpu", a=2, b=1, c=2))
    assert comm._process_group((0, 1), comm.ranks((0, 1))) is comm.mesh.get_group(0)
    assert comm._process_group((0, 2), comm.ranks((0, 2))) is dist.group.WORLD


def test_several_axes_use_a_group_that_exists(ranks):
    ranks(4).run(reuse_groups)
