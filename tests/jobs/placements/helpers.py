"""Policies and summaries that the placement tests share."""

import importlib
import sys
from pathlib import Path

import torch

import fshard
from fshard import Place, Shard, Wrap

_LETTERS = {"all_gather": "G", "reduce_scatter": "S", "all_reduce": "R", "all_to_all": "A", "permute": "P"}


def unwrapped(node):
    return None


def case_policy(case, axes, wrap=Wrap()):
    """Every subtree is a unit, and the case's own leaves are split on tp if the mesh has that axis."""

    def policy(node):
        if node.shape is None:
            return wrap
        return Place(tp=Shard(case.tp[node.path])) if "tp" in axes and node.path in case.tp else None

    return policy


def letters(plan, axis):
    """The collectives on one axis: Gather, reduce-Scatter, all-Reduce, All-to-all and Permute."""
    return "".join(_LETTERS[c.kind] for c in plan.collectives if axis in c.axes)


def assert_matches(sharded, whole):
    torch.testing.assert_close(fshard.gather(sharded), whole, rtol=1e-8, atol=1e-8)


def example(name):
    """An example script as a module. The scripts import each other by their bare names."""
    folder = str(Path(__file__).parents[3] / "examples")
    if folder not in sys.path:
        sys.path.append(folder)
    return importlib.import_module(name)
