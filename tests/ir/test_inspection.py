"""The printer shows each stage, and the verifier catches a broken pass in each."""

import re
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.func import grad

import fshard
from fshard.ir import Cut, Layout, Split
from fshard.passes import pipeline
from fshard.passes.lower import driver as lowering
from fshard.passes.schedule import driver as scheduling
from fshard.passes.schedule.instructions import Wait


def loss(params, x):
    for block in params["blocks"]:
        x = (x @ block["w"]).tanh()
    return x.sum()


def plan(depth=2):
    step = fshard.shard(grad(loss), fshard.abstract_mesh(dp=2), fshard.path_policy({"blocks.*": True}))
    return step.plan({"blocks": [{"w": torch.ones(4, 4)} for _ in range(depth)]}, torch.ones(6, 4))


def dumps(folder):
    return {path.stem.partition("-")[2]: path.read_text() for path in sorted(folder.glob("*/*.txt"))}


def test_a_gradient_can_be_followed_from_the_trace_to_its_reduce_scatter(tmp_path, monkeypatch):
    monkeypatch.setenv("FSHARD_DUMP", str(tmp_path))
    plan()
    found = dumps(tmp_path)
    assert (next(iter(found)), list(found)[-1]) == ("trace", "in_place")
    assert "input v0: f32[4, 4] <params.blocks.0.w>" in found["trace"]
    assert re.search(r"<result blocks.1.w> = aten.mm.*# weight gradient, test_inspection.py", found["phases"])
    assert re.search(r"f32\[4, 4\]\+dp = aten.mm", found["propagate"])
    start = re.search(
        r"(v\d+): handle = start reduce_scatter\(v\d+\) of unit 'blocks.1' over dp", found["overlap"]
    )
    assert re.search(rf"flat@dp <blocks.1.w> = wait\({start[1]}\)", found["overlap"])
    assert re.search(r"handle = reduce_scatter\(group\[0\], .*blocks.1", found["in_place"])


def test_a_folded_form_prints_its_regions(tmp_path, monkeypatch):
    monkeypatch.setenv("FSHARD_DUMP", str(tmp_path))
    plan(40)
    found = dumps(tmp_path)
    for name in ("fold", "folded_schedule", "folded_program"):
        forward, backward = re.findall(
            r"repeat (\d+) times:.* blocks.(\d+) to blocks.(\d+)\n    \S", found[name]
        )
        trips, first, last = map(int, forward)
        assert trips == last - first + 2 > 25 and backward == (forward[0], forward[2], forward[1])


def test_a_deep_step_that_does_not_fold_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("FSHARD_DUMP", str(tmp_path))
    plan(9)
    assert "No run of layers is long enough" in dumps(tmp_path)["not_folded"]


def test_nothing_is_written_without_the_switch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plan()
    assert not list(tmp_path.iterdir())


def with_bad_cut(placed):
    op = placed.graph.ops[0]
    choice = replace(placed.choices[op], outputs=(Layout((Split(0, Cut.even(5, 2)),)),))
    return replace(placed, choices={**placed.choices, op: choice})


def without_waits(program):
    return replace(program, calls=tuple(call for call in program.calls if not call.holds))


FAULTS = [
    (pipeline, "with_phases", lambda graph: replace(graph, ops=graph.ops[::-1]), "before it is made"),
    (pipeline, "with_phases", lambda graph: replace(graph, ops=graph.ops * 2), "a second time"),
    (pipeline, "propagate", with_bad_cut, "another length"),
    (scheduling, "fold_casts", lambda instrs: instrs[:-1], "never made"),
    (
        scheduling,
        "overlap",
        lambda xs: [replace(x, action=Wait(x)) if isinstance(x.action, Wait) else x for x in xs],
        "before its start",
    ),
    (lowering, "in_place", without_waits, "never waited for"),
]


@pytest.mark.parametrize(("module", "name", "fault", "message"), FAULTS)
def test_the_verifier_names_the_pass_that_broke_its_form(module, name, fault, message):
    real = getattr(module, name)
    with (
        mock.patch.object(module, name, lambda *args: fault(real(*args))),
        pytest.raises(AssertionError, match=message) as caught,
    ):
        plan()
    assert f"The pass {name.removeprefix('with_')} broke" in caught.value.__notes__[0]
