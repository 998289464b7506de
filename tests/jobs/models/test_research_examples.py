"""The quick modes of the DP-SGD and MAML examples."""

import contextlib
import io
import re
import sys
from importlib import import_module
from unittest import mock

import fshard


def run_quickly(name):
    """The example's two figures, and what it printed. The ranks that it would launch are these."""
    example = import_module(f"examples.{name}")
    with (
        mock.patch.object(sys, "argv", [name, "--quick"]),
        mock.patch.object(fshard, "launch", lambda fn, _, *args: [fn(*args)]),
        contextlib.redirect_stdout(io.StringIO()) as out,
    ):
        example.main()
    return *map(float, re.search(r"(\S+) -> (\S+) in 30 steps", out.getvalue()).groups()), out.getvalue()


def test_dp_sgd_learns_and_exchanges_only_units(ranks):
    before, after, out = ranks(2).run(run_quickly, "dp_sgd")[0]
    assert after > before + 0.3
    assert set(re.findall(r"^(all_\w+|reduce_scatter)", out, re.M)) == {"all_gather", "reduce_scatter"}


def test_maml_learns_and_exchanges_only_units(ranks):
    before, after, out = ranks(2).run(run_quickly, "maml")[0]
    assert after < before * 0.9
    assert set(re.findall(r"^(all_\w+|reduce_scatter)", out, re.M)) == {"all_gather", "reduce_scatter"}
