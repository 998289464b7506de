"""`launch` with code that the ranks can't import: from stdin, under a script's guard, and in a notebook."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

pytestmark = pytest.mark.slow

ENVIRONMENT = {"PYTHONPATH": str(Path(__file__).parents[3]), "CUDA_VISIBLE_DEVICES": ""}

FROM_STDIN = """
import dataclasses, fshard

@dataclasses.dataclass
class Point:
    x: int

    def moved(self):
        return self.x + offset

class Far(Exception):
    pass

def check(point):
    raise Far(Point(point.x + offset))

offset = 2
try:
    fshard.launch(lambda point: check(point), 1, Point(1))
except Far as error:
    offset = 10  # the class must still read this variable, and not a copy from the rank
    print(error.args == (Point(3),), Point(1).moved(), __file__)
"""

SCRIPT = """
import fshard

WHERE = "imported"

def top():
    return WHERE

if __name__ == "__main__":
    WHERE = "copied"

    def guarded():
        return WHERE

    print(fshard.launch(top, 1), fshard.launch(guarded, 1))
"""

TRAIN = """
import dataclasses, os, signal, sys, time
import torch, fshard

@dataclasses.dataclass
class Result:
    weight: torch.Tensor

model, x = torch.nn.Linear(4, 3), torch.randn(6, 4)

def descend(params, x):
    grads = torch.func.grad(lambda p: torch.func.functional_call(model, p, x).square().mean())(params)
    return {name: p - grads[name] for name, p in params.items()}

def main():
    mesh, policy = fshard.make_mesh("cpu", dp=-1), lambda node: None
    params = fshard.shard(descend, mesh, policy)(fshard.distribute(model, mesh, policy), x)
    print("hello from", mesh.get_rank())
    print("careful \\u2713", file=sys.stderr)
    return Result(fshard.gather(params)["weight"].detach())

for result in fshard.launch(main, 2):
    assert type(result) is Result
    torch.testing.assert_close(result.weight, descend(dict(model.named_parameters()), x)["weight"])
"""

STALL = """
def stall(kernel):
    print(os.getpid())
    os.kill(kernel, signal.SIGINT)  # as the notebook's stop button does
    time.sleep(600)

fshard.launch(stall, 1, os.getpid())
"""


def python(*args, **options):
    env = os.environ | ENVIRONMENT
    done = subprocess.run(
        [sys.executable, *args], env=env, capture_output=True, text=True, timeout=120, check=False, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_classes_from_stdin_go_to_the_ranks_and_come_back_as_themselves():
    assert python("-", input=FROM_STDIN) == "True 11 <stdin>\n"


def test_a_rank_uses_its_own_copy_of_a_script_where_it_has_one(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    assert python(tmp_path / "script.py") == "['imported'] ['copied']\n"


@pytest.mark.filterwarnings("ignore:Jupyter is migrating its paths")
def test_a_notebook_trains_shows_what_the_ranks_print_and_can_be_interrupted(tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    folders = dict.fromkeys(("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"), str(tmp_path))
    path = os.pathsep.join(filter(None, [ENVIRONMENT["PYTHONPATH"], os.environ.get("PYTHONPATH")]))
    for name, value in (ENVIRONMENT | folders | {"PYTHONPATH": path}).items():
        monkeypatch.setenv(name, value)
    sources = TRAIN, STALL, "import multiprocessing; print(multiprocessing.active_children())"
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    nbclient.NotebookClient(notebook, timeout=120, allow_errors=True).execute()
    train, stall, after = notebook.cells

    def printed(cell, stream="stdout"):
        return "".join(x.text for x in cell.outputs if x.get("name") == stream)

    assert not [x.evalue for x in train.outputs if x.output_type == "error"]
    assert sorted(printed(train).splitlines()) == ["hello from 0", "hello from 1"]
    assert printed(train, "stderr").count("careful \u2713\n") == 2
    assert stall.outputs[-1].ename == "KeyboardInterrupt"
    assert printed(after) == "[]\n" and not psutil.pid_exists(int(printed(stall)))
