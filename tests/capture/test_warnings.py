"""Steps that trace, but hardly do what was meant."""

import copy
import random
import sys
import tempfile

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad

from fshard import optim
from fshard.errors import FshardWarning
from tests.capture.interpreter import traced
from tests.capture.replay import X


def test_pythons_generators():
    own = random.Random(0)
    with pytest.warns(FshardWarning, match=r"Python's random module.*torch\.rand"):
        traced(lambda x: x * random.random(), X)
    with pytest.warns(FshardWarning, match="the generator own"):
        traced(lambda x: x * own.random(), X)


def test_numpys_generators():
    np = pytest.importorskip("numpy")
    own = np.random.default_rng(0)
    with pytest.warns(FshardWarning, match="NumPy's global generator"):
        traced(lambda x: x * np.random.rand(), X)
    with pytest.warns(FshardWarning, match="the generator own"):
        traced(lambda x: x * own.random(), X)


def test_bookkeeping_is_not_a_draw(tmp_path, monkeypatch):
    (tmp_path / "draws_on_import.py").write_text("import random\nTOKEN = random.random()\n")
    monkeypatch.syspath_prepend(tmp_path)

    def fn(x):
        __import__("draws_on_import")
        with tempfile.TemporaryDirectory(dir=tmp_path):
            return x + torch.rand(3)

    traced(fn, X)
    del sys.modules["draws_on_import"]


STUDENT = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
TEACHER = copy.deepcopy(STUDENT).requires_grad_(False)
PARAMS = {name: p.detach() for name, p in STUDENT.named_parameters()}


def train(output, params=PARAMS):
    optimizer = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(0.1))

    def step(params, state, x):
        grads = grad(lambda p: output(p, x).square().mean())(params)
        updates, state = optimizer.update(grads, state, params)
        return optim.apply_updates(params, updates), state, output(params, x)

    traced(step, params, optimizer.init(params), X)


def test_a_module_that_is_called_with_its_own_parameters():
    with pytest.warns(FshardWarning, match=r"Sequential.*argument 0, such as 0\.bias.*functional_call"):
        train(lambda p, x: STUDENT(x))
    with pytest.warns(FshardWarning, match="functional_call"):
        train(lambda p, x: STUDENT.forward(x), {"model": PARAMS})


def test_a_teacher_or_a_frozen_part_is_not_that():
    train(lambda p, x: functional_call(STUDENT, p, x) - TEACHER(x))
    train(lambda p, x: functional_call(STUDENT, p, x) - STUDENT(x))
    train(lambda p, x: F.linear(x, p["0.weight"], p["0.bias"]) - TEACHER(x))
    train(lambda p, x: functional_call(STUDENT, p, x), {"0.bias": PARAMS["0.bias"]})
