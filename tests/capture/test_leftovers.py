"""State that the step creates in what it closes over is refused. Caches and logs are not."""

import copy
import queue
import threading
from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad

import fshard
from fshard.errors import TraceError
from support import mesh
from tests.capture.interpreter import check, traced
from tests.capture.replay import X, follows_eager

AVERAGE = None


class Running(nn.Module):
    average = None

    def forward(self, x):
        self.average = x if self.average is None else (self.average + x) / 2
        return self.average


@dataclass(slots=True)
class Slotted:
    average: object = None


@pytest.mark.parametrize("make", [Running, Slotted, lambda: SimpleNamespace(average=None), lambda: Running])
def test_an_attribute(make):
    owner = make()
    with pytest.raises(TraceError, match=r"(?s)\.average.*reads it back.*as an argument"):
        traced(lambda x: Running.forward(owner, x), X)
    assert owner.average is None


def test_variables():
    total = 0

    def local(x):
        nonlocal total
        total = total + x

    def not_local(x):
        globals()["AVERAGE"] = x if AVERAGE is None else AVERAGE + x

    for fn, name in (local, "total"), (not_local, "AVERAGE"):
        with pytest.raises(TraceError, match=f"new tensor in {name}"):
            traced(fn, X)
    assert total == 0 and AVERAGE is None


def accumulates(state, x):
    state["n"] = state.get("n", 0) + x.sum()


def counts(state, x):
    state["n"] = state.get("n", 0) + torch.ones(())
    return x * state["n"]


def counts_in_place(state, x):
    return x * state.setdefault("n", torch.zeros(())).add_(1)


def keeps_the_first(state, x):
    return x - state.setdefault("n", x)


def keeps_a_draw(state, x):
    return x + state.setdefault("n", torch.rand(3))


def lags(state, x):
    y = x * state.get("n", 1)
    state.setdefault("n", torch.ones(3) * 2)
    return y


def grows(state, x):
    state[len(state)] = torch.ones(3)
    return x * sum(state.values())


def branches(state, x):
    if "n" in state and state["n"] > 0:
        return -x
    state["n"] = x.sum()
    return x


def under_a_transform(state, x):
    return grad(lambda x: state.setdefault("n", [x * 2])[0].mul(x).sum())(x)


STATEFUL = [accumulates, counts, counts_in_place, keeps_the_first, keeps_a_draw, lags, grows, branches]


@pytest.mark.parametrize("fn", [*STATEFUL, under_a_transform])
def test_an_entry(fn):
    state = {}
    with pytest.raises(TraceError, match=r"new tensor in state\["):
        traced(lambda x: fn(state, x), X)
    assert not state


def test_tensors_that_move_between_places():
    a, b = torch.zeros(2, 3), torch.ones(2, 3)
    window, queue = deque([a, b], maxlen=2), [a, b]
    for fn in (lambda x: (x + window[0] * window[1], window.append(x)), lambda x: x + queue.pop()):
        with pytest.raises(TraceError, match="takes a tensor out of"):
            traced(fn, X)
    assert list(map(id, window)) == list(map(id, queue)) == [id(a), id(b)]


def test_the_steps_own_error_leaves_no_fake_behind():
    log = []
    with pytest.raises(ZeroDivisionError):
        traced(lambda x: (log.append(x), 1 / 0), X)
    assert not log


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.rates, self.length, self.tables = nn.Buffer(torch.rand(3)), 0, {}

    def forward(self, x):
        if len(x) > self.length:
            self.length = len(x)
            self.tables["cos"] = (torch.arange(len(x))[:, None] * self.rates + x.new_ones(3)).cos()[None]
        self.last = x * self.tables["cos"][0, : len(x)]
        return self.last


def test_a_cache_goes_with_its_bookkeeping():
    assert len(follows_eager(lambda: (Table(), list)).traces) == 1
    model = Table()
    traced(model, X)
    assert (model.length, model.tables) == (0, {}) and not hasattr(model, "last")


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_a_weight_that_a_hook_computes(wrap):
    model = wrap(nn.Linear(3, 2))
    check(lambda p, x: functional_call(model, p, x), dict(model.named_parameters()), X)
    assert type(model.weight) is torch.Tensor


def test_logs_and_counters_see_one_run():
    stats, lines, losses, total = {"calls": 0}, [], [], [torch.zeros(3)]

    def fn(x):
        stats["calls"] += 1
        stats["loss"] = x.sum()
        lines.append("step")
        losses.append(x.sum())
        total[0] = total[0] + x[0]

    assert len(traced(fn, X).written) == 1
    assert (stats, lines, losses) == ({"calls": 1}, ["step"], [])


def logging_step():
    stats, box = {"calls": 0}, SimpleNamespace(scale=torch.tensor(2.0))
    rows = fshard.Place(dp=fshard.Shard(0))
    scaled = fshard.shard_map(lambda x: x * box.scale, mesh(dp=2), rows, rows)

    def fn(x):
        stats.update(calls=stats["calls"] + 1, last=x)
        return scaled(x).sum(), stats["calls"]

    step = fshard.shard(fn, mesh(dp=2), lambda _: None, params_argnums=())
    for calls, scale in enumerate((2.0, 3.0), 1):
        box.scale = torch.tensor(scale)
        torch.testing.assert_close(step(X), (X.sum() * scale, calls))


def test_the_results_are_those_of_the_first_run(ranks):
    ranks(2).run(logging_step)


def test_a_second_run_leaves_none_of_the_tracers_settings_behind():
    log, layer = [], nn.Tanh()
    traced(lambda x: log.append(layer(x) * torch.compiler.is_compiling()), X)
    assert not torch.compiler.is_compiling() and not nn.modules.module._global_forward_hooks


def test_an_ordinary_step_runs_once(capsys):
    model, teacher = nn.BatchNorm1d(3), {"weight": torch.ones(3)}
    traced(lambda x: (print("ran"), functional_call(model, teacher, x))[1], X)
    assert capsys.readouterr().out == "ran\n"


def training(make, warm=False, schedule=None):
    model = nn.Linear(3, 2)
    optimizer = make(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3) if schedule == "scheduler" else None

    def step(x):
        if schedule == "by hand":
            optimizer.param_groups[0]["lr"] *= 0.5
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
        return loss.detach()

    if warm:
        step(X)
    return step, model, optimizer


STATELESS = [lambda params: torch.optim.SGD(params, 0.1)]
WITH_STATE = [lambda params: torch.optim.SGD(params, 0.1, 0.9), lambda params: torch.optim.AdamW(params, 0.1)]


@pytest.mark.parametrize("make", WITH_STATE)
def test_a_torch_optimizer_that_makes_its_state(make):
    step, model, optimizer = training(make)
    with pytest.raises(TraceError, match=r"(?s)optimizer\.state.*fshard\.optim"):
        traced(step, X)
    assert not optimizer.state and model.weight.grad is None
    step(X)


@pytest.mark.parametrize("make", STATELESS + WITH_STATE)
@pytest.mark.parametrize("decay", [1.0, 0.5])
def test_a_torch_optimizer_that_has_its_state(make, decay):
    def build():
        step, model, optimizer = training(make, warm=True)

        def after():
            optimizer.param_groups[0]["lr"] *= decay
            return model.weight, model.weight.grad

        return step, after

    assert len(follows_eager(build).traces) == (1 if decay == 1 else 4)


def test_a_torch_optimizer_may_load_other_state():
    def build():
        step, model, optimizer = training(WITH_STATE[1], warm=True)
        saved = copy.deepcopy(optimizer.state_dict())
        return step, lambda: (optimizer.load_state_dict(copy.deepcopy(saved)), model.weight)

    follows_eager(build)


@pytest.mark.parametrize("schedule", ["scheduler", "by hand"])
def test_a_schedule_inside_the_step(schedule):
    step, _, optimizer = training(STATELESS[0], schedule=schedule)
    with pytest.raises(TraceError, match=r"(?s)advances Python numbers.*fshard\.optim"):
        traced(step, X)
    assert optimizer.param_groups[0]["lr"] == 0.1


def test_a_constant_that_is_left_behind_may_be_branched_on():
    class Longest(nn.Module):
        seen = 0

        def forward(self, x):
            length = torch.arange(len(x)).max() + 1
            if length > self.seen:
                self.seen = length
            return 2 * x

    follows_eager(lambda: (Longest(), lambda: None))


def test_removing_a_logged_tensor_leaves_the_rest_of_the_log():
    log = ["before"]

    def fn(x):
        log.extend([x.sum(), "traced", x.max()])
        return x + 1

    traced(fn, X)
    assert log == ["before", "traced"]


def test_what_another_thread_writes_during_a_trace_is_kept():
    state, asked, answered = SimpleNamespace(items=[]), queue.Queue(), queue.Queue()

    def produce():
        while (item := asked.get()) is not None:
            state.items.append(item)
            answered.put(item)

    def fn(x):
        asked.put("item")
        answered.get()
        state.last = x
        return x + 1

    producer = threading.Thread(target=produce)
    producer.start()
    asked.put("first")
    answered.get()
    try:
        traced(fn, X)
    finally:
        asked.put(None)
        producer.join()
    assert state.items == ["first", "item", "item"]
