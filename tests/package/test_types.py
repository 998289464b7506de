"""mypy sees through `shard`."""

import re
import subprocess
import sys

import pytest

PROGRAM = """
import fshard
from torch import Tensor, ones

def fn(params: dict[str, Tensor], scale: float) -> Tensor:
    return params["w"] * scale

mesh = fshard.make_mesh(dp=-1)
step = fshard.shard(fn, mesh, fshard.or_policy(fshard.size_policy(10), lambda node: node.path == "w"))
result: Tensor = step({"w": ones(2)}, 2.0)
step({"w": ones(2)}, "two")  # wrong
step.plan({"w": ones(2)})  # wrong
text: str = step({"w": ones(2)}, 2.0)  # wrong
fshard.shard(fn, mesh, lambda node: "yes")  # wrong
fshard.shard(fn, mesh, fshard.Wrap())  # wrong
fshard.Wrap("half_shard")  # wrong
"""


@pytest.mark.slow
def test_mypy_rejects_wrong_arguments_and_policies(tmp_path, pytestconfig):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", str(tmp_path / "program.py")]
    output = subprocess.run(
        command, cwd=pytestconfig.rootpath, capture_output=True, text=True, check=False
    ).stdout
    rejected = {int(line) for line in re.findall(r"program\.py:(\d+): error", output)}
    assert rejected == {n for n, line in enumerate(PROGRAM.split("\n"), 1) if "# wrong" in line}, output
