"""Runs the program that GPUs would run, and the NCCL path's collectives, on Gloo ranks."""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist

from fshard.passes.lower.state import RankState
from fshard.runtime.ranks import nccl
from fshard.runtime.ranks.comm import Communicator
from fshard.runtime.ranks.groups import SoloGroup

_CALLS = {
    "all_gather": (nccl, "all_gather_single"),
    "reduce_scatter": (nccl, "reduce_scatter_single"),
    "all_reduce": (dist, "all_reduce"),
    "all_to_all": (dist, "all_to_all_single"),
    "broadcast": (dist, "broadcast"),
}


@contextlib.contextmanager
def recorded(run=True):
    """Lists the kind and the largest buffer's bytes of each collective that torch is asked for."""
    calls = []

    def spy(kind, real):
        def call(*args, **kwargs):
            calls.append((kind, max(x.nbytes for x in args if isinstance(x, torch.Tensor))))
            return real(*args, **kwargs) if run else None

        return call

    with contextlib.ExitStack() as stack:
        for kind, (module, name) in _CALLS.items():
            stack.enter_context(mock.patch.object(module, name, spy(kind, getattr(module, name))))
        yield calls


def _native_group(comm, axes):
    """For one axis, or for all of them."""
    wide = [axis for axis in axes if comm.shape.sizes[axis] > 1]
    if not wide:
        return SoloGroup()
    return nccl.NativeGroup(comm.mesh.get_group(wide[0]) if len(wide) == 1 else dist.group.WORLD)


@contextlib.contextmanager
def as_on_gpus():
    with (
        mock.patch.object(RankState, "on_gpu", True),
        mock.patch.object(Communicator, "group", _native_group),
    ):
        yield
