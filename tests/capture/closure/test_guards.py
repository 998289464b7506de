"""A change to a Python value that the step read takes effect. No other change causes a trace."""

# Steps reach their state in every way that users write, these included.
# ruff: noqa: PLW0108, PLW0603

import argparse
import contextvars
import copy
import dataclasses
import functools
import gc
import itertools
import logging
import math
import multiprocessing
import os
import queue
import random
import sys
import threading
import weakref
from collections import ChainMap, Counter, OrderedDict, UserDict, defaultdict, deque, namedtuple
from types import ModuleType, SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import grad

from fshard import FshardWarning, TraceError
from tests.capture.interpreter import traced
from tests.capture.replay import Replayed, X, follows_eager, notices

WEIGHT, COUNT, LOG = 2.0, 0, []
LOGGER = logging.getLogger(__name__)


class Plain:
    def __init__(self, **fields):
        vars(self).update(fields)


@dataclasses.dataclass(slots=True)
class Slotted:
    a: object = None
    b: object = None


class Aliased(Plain):
    def __getattribute__(self, name):
        return object.__getattribute__(self, {"a": "hidden"}.get(name, name))

    def __setattr__(self, name, value):
        object.__setattr__(self, {"a": "hidden"}.get(name, name), value)


class Dotted(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


class Local(threading.local):
    pass


def new_class():
    return type("Settings", (), {})


OWNERS = [Plain, Slotted, SimpleNamespace, argparse.Namespace, nn.Module, threading.local, Local, new_class]
OWNERS += [lambda: ModuleType("settings"), lambda: lambda: None]


def handed(owner):
    return owner.a


@pytest.mark.parametrize("make", [*OWNERS, Aliased, Dotted])
@pytest.mark.parametrize("read", ["directly", "in a helper", "by a computed name"])
def test_an_attribute(make, read):
    owner = make()
    owner.a = 2.0
    fn = {
        "directly": lambda x: x * owner.a,
        "in a helper": lambda x: x * handed(owner),
        "by a computed name": lambda x: x * getattr(owner, chr(97)),
    }[read]
    step = notices(fn, lambda: setattr(owner, "a", 3.0))
    owner.a = float("2")
    torch.testing.assert_close(step(X), [X * 2])
    assert len(step.traces) == 2


@pytest.mark.parametrize("make", OWNERS)
def test_an_attribute_that_is_not_read_may_change(make):
    owner = make()
    owner.a, owner.b = 2.0, 0
    result = traced(lambda x: x * owner.a * handed(owner), X)
    owner.b = 1
    assert result.still_valid()


def test_an_unread_class_attribute_may_change():
    class Settings:
        rate, step = 2, 0

    class Layer(nn.Module):
        calls = 0

        def forward(self, x):
            return x * Settings.rate * getattr(slice(1, 2, 3), "step")  # noqa: B009

    result = traced(Layer(), X)
    Settings.step = Layer.calls = 1
    assert result.still_valid()


def test_an_unread_attribute_with_a_common_name_may_change():
    class Trainer:
        def __init__(self):
            self.lr, self.loss, self.history, self.params = 0.1, 0.0, [], {"w": X}

        def step(self, x):
            out = SimpleNamespace(loss=x.sum(), history=[x], params=2)
            return out.loss * self.lr + out.history[0] * getattr(out, "params")  # noqa: B009

    trainer = Trainer()
    result = traced(trainer.step, X)
    trainer.loss, trainer.params, trainer.epoch = 1.5, None, 3
    trainer.history.append(1.5)
    assert result.still_valid()
    assert "__getattribute__" not in vars(Trainer) and "__getattribute__" not in vars(nn.Module)


@pytest.mark.parametrize("make", [dict, OrderedDict, UserDict, Counter, ChainMap, Dotted])
@pytest.mark.parametrize(
    "read", [lambda d: d["a"], lambda d: d.get("a", 1), lambda d: sum(d.values()), lambda d: dict(**d)["a"]]
)
def test_an_entry(make, read):
    table = make({"a": 2})
    notices(lambda x: x * read(table), lambda: table.update({"a": 5}))


def scaled(x, settings):
    return x * settings["w"]


@pytest.mark.parametrize(
    "read",
    [
        "alias = settings; y = x * alias['w']",
        "y = scaled(x, settings) + scaled(x, settings)",
        "y = x * settings.get('w', WEIGHT)",
        "settings.setdefault('eps', 0); y = x * settings['w']",
        "y = grad(lambda x: (x * x * settings['w']).sum())(x)",
    ],
)
def test_the_other_entries_of_a_dict_may_change(read):
    space = globals() | {"settings": (settings := {"w": 2, "step": 0})}
    exec(f"def fn(x):\n    {read}\n    return y", space)
    step = notices(space["fn"], lambda: settings.update(w=3))
    settings["step"] += 1
    assert step.traces[-1].still_valid() and not step.traces[-1].advances


def test_objects_that_are_unpacked_into_a_call():
    owners = [Plain(a=2)]
    notices(lambda x: x * handed(*owners), lambda: setattr(owners[0], "a", 3))


def test_a_relative_import_in_the_step(tmp_path, monkeypatch):
    (tmp_path / "importing").mkdir()
    (tmp_path / "importing" / "settings.py").write_text("W = 2")
    (tmp_path / "importing" / "__init__.py").write_text("def fn(x):\n from .settings import W\n return x * W")
    monkeypatch.syspath_prepend(tmp_path)
    step = Replayed(__import__("importing").fn)
    step(X)
    sys.modules["importing.settings"].W = 3
    torch.testing.assert_close(step(X), [X * 3])


def test_settings_that_a_cached_function_returns():
    settings = functools.cache(lambda: Plain(a=2))
    step = Replayed(lambda x: x * settings().a)
    step(X)
    settings().a = 3
    torch.testing.assert_close(step(X), [X * 3])


def test_objects_that_other_threads_or_processes_share():
    shared, loader = multiprocessing.Value("d", 2.0), torch.utils.data.DataLoader(rows := [1, 2])
    notices(lambda x: x * shared.value, lambda: setattr(shared, "value", 3))
    notices(lambda x: x * len(loader), lambda: rows.append(3))


def test_a_proxy_or_an_idle_iterator_is_not_taken_for_a_loader():
    owner = Plain(a=2)
    box = {
        "proxy": weakref.proxy(owner),
        "rows": iter([1]),
        "batches": iter(torch.utils.data.DataLoader([1])),
    }
    step = notices(lambda x: x * dict(box)["proxy"].a, lambda: setattr(owner, "a", 3))
    assert not any(trace.advances for trace in step.traces)


def test_guards_keep_no_replaced_tensor_alive():
    trainer, earlier = Plain(state=Plain(params={"w": torch.ones(3)}, rate=1)), []
    step = Replayed(lambda x: x * trainer.state.rate * len(trainer.state.params))
    for rate in (1, 2, 3):
        torch.testing.assert_close(step(X), [step.fn(X)])
        earlier.append(weakref.ref(trainer.state.params["w"]))
        trainer.state = Plain(params={"w": torch.ones(3)}, rate=rate)
    gc.collect()
    assert len(step.traces) == 2 and [reference() for reference in earlier] == [None] * 3
    assert step.traces[0].change().name == "trainer.state.rate"


def test_beside_another_thread():
    done, owner, own = threading.Event(), Plain(t=0), random.Random(0)
    thread = threading.Thread(target=lambda: done.wait())
    thread.start()
    while sys._current_frames()[thread.ident].f_code.co_name != "wait" or not done._cond._waiters:
        done.wait(0.001)
    try:
        step = Replayed(functools.partial(beside_a_leftover, owner))
        torch.testing.assert_close([step(X), step(X)], [[X], [X * 2]])
        with pytest.warns(FshardWarning, match="draws from"):
            assert traced(lambda x: x * own.random(), X).advances
    finally:
        done.set()
        thread.join()


def test_what_was_absent():
    table, owner, items = {}, Plain(mask=None), []
    notices(lambda x: x * table.get("a", 2), lambda: table.update(a=3))
    notices(lambda x: x * (2 if "b" in table else 3), lambda: table.update(b=None))
    notices(lambda x: x * getattr(owner, "a", 2), lambda: setattr(owner, "a", 3))
    notices(lambda x: x if owner.mask is None else x * owner.mask, lambda: setattr(owner, "mask", X))
    notices(lambda x: x + sum(items), lambda: items.append(X))


def test_containers():
    rows, names, order, pair = [[1, 2]], {"a"}, OrderedDict(a=2, b=3), namedtuple("Pair", "a b")([1], 2)
    notices(lambda x: x * rows[0][-1], lambda: rows[0].append(3))
    notices(lambda x: x * len(rows), lambda: rows.append(None))
    notices(lambda x: x * sum(name in names for name in "ab"), lambda: names.add("b"))
    notices(lambda x: x * next(iter(order.values())), lambda: order.move_to_end("a"))
    notices(lambda x: x * pair.a[0], lambda: pair.a.insert(0, 7))
    window = deque([1, 2], maxlen=2)
    notices(lambda x: x * max(window), lambda: window.append(5))


@pytest.mark.parametrize(("old", "new"), [(0.0, -0.0), (1, 1.0), (1, True)])
def test_equal_numbers_that_compute_differently(old, new):
    box = [old]
    result = traced(lambda x: x.long() * box[0], X)
    box[0] = new
    assert not result.still_valid()


def test_a_container_may_be_replaced_by_one_that_reads_alike():
    settings = {"scale": X, "rates": [0.5, float("nan")], "step": 0}
    step = Replayed(lambda x: x * settings["scale"] * len(str(settings["rates"])))
    for i in range(3):
        settings = {"scale": X + i, "rates": [float("0.5"), float("nan")], "step": i}
        torch.testing.assert_close(step(X), [step.fn(X)])
    assert len(step.traces) == 1


def test_an_object_that_is_compared_by_identity():
    fast, slow = Plain(), Plain()
    owner = Plain(mode=fast)
    notices(lambda x: x * 2 if owner.mode is fast else x, lambda: setattr(owner, "mode", slow))
    notices(lambda x: x * 2 if owner.mode is fast else x, lambda: setattr(owner, "mode", fast))


def test_the_shape_of_a_tensor_whose_values_are_unused():
    box = Plain(table=torch.ones(2))
    notices(lambda x: x * len(box.table), lambda: setattr(box, "table", torch.ones(3)))


def test_what_a_closed_over_tensor_says_of_itself():
    layer, scale = nn.Linear(3, 3), torch.ones(3)
    scale.power = 2
    notices(lambda x: (x * scale) ** scale.power, lambda: setattr(scale, "power", 3))
    notices(lambda x: x * layer.weight.element_size(), layer.double)
    notices(
        lambda x: x * sum(p.requires_grad for p in layer.parameters()),
        lambda: layer.bias.requires_grad_(False),
    )


def test_a_backward_function_that_only_torch_calls():
    owner = Plain(strength=1)

    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return -owner.strength * gradient

    def fn(x, reverse=Reversed.apply):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(reverse(x).sum(), x)[0]

    notices(fn, lambda: setattr(owner, "strength", 3))


def test_the_hook_of_a_closed_over_tensor():
    weight, scale = torch.ones(2, 3, requires_grad=True), [2]
    weight.register_hook(lambda gradient: gradient * scale[0])
    notices(lambda x: torch.autograd.grad((x * weight).sum(), weight)[0], lambda: scale.insert(0, 3))


def test_an_array():
    np = pytest.importorskip("numpy")
    weights, box = np.ones(3, dtype="float32"), Plain(rate=np.float32(2))
    notices(lambda x: x * torch.tensor(weights), lambda: weights.__imul__(2))
    notices(lambda x: x * float(box.rate), lambda: setattr(box, "rate", np.float32(3)))


def weighted(x):
    return x * WEIGHT


def test_a_global(monkeypatch):
    notices(grad(lambda x: weighted(x).sum()), lambda: monkeypatch.setitem(globals(), "WEIGHT", 3.0))
    notices(lambda x: x * globals()["WEIGHT"], lambda: monkeypatch.setitem(globals(), "WEIGHT", 4.0))


def test_functions_that_are_redefined(monkeypatch):
    def helper(x, by=2, *, plus=0):
        return x * by + plus

    notices(lambda x: weighted(x), lambda: monkeypatch.setitem(globals(), "weighted", torch.neg))
    notices(helper, lambda: setattr(helper, "__defaults__", (3,)))
    notices(helper, lambda: helper.__kwdefaults__.update(plus=1))
    notices(helper, lambda: setattr(helper, "__code__", (lambda x, by, *, plus: x - by).__code__))
    notices(nn.ReLU(), lambda: monkeypatch.setattr(F, "relu", lambda x, inplace: -x))
    notices(lambda x: torch.tanh(x), lambda: monkeypatch.setattr(torch, "tanh", torch.sin))


def test_methods_that_are_redefined():
    class Base(nn.Module):
        def forward(self, x):
            return x * 2

        def other(self, x):
            return x + 1

    class Layer(Base):
        def forward(self, x):
            return super().forward(x) + super().other(x)

    class Doubler:
        def __call__(self, x):
            return x * 2

    layer, doubler = Layer(), Doubler()
    notices(layer, lambda: setattr(Base, "forward", lambda self, x: x * 3))
    notices(layer, lambda: setattr(Base, "other", lambda self, x: x))
    notices(layer, lambda: setattr(layer, "__class__", Base))
    notices(layer, lambda: setattr(layer, "forward", torch.neg))
    notices(lambda x: doubler(x), lambda: setattr(Doubler, "__call__", lambda self, x: -x))
    notices(lambda x: Doubler()(x), lambda: setattr(Doubler, "__call__", lambda self, x: x))


def test_wrappers():
    target, table = Plain(a=2), {"a": 2}
    reference, bound, get = weakref.ref(target), functools.partial(torch.mul, other=2), table.get
    notices(lambda x: x * reference().a, lambda: setattr(target, "a", 3))
    notices(lambda x: x * copy.copy(target).a, lambda: setattr(target, "a", 4))
    notices(torch.no_grad()(lambda x: x * target.a), lambda: setattr(target, "a", 5))
    notices(bound, lambda: bound.keywords.update(other=3))
    notices(lambda x: x * get("a"), lambda: table.update(a=3))
    values, event = table.values(), threading.Event()
    notices(lambda x: x * sum(values), lambda: table.update(a=4))
    notices(lambda x: x * event.is_set(), event.set)


@pytest.mark.parametrize("values", [(2, 3), (X, X + 1)])
def test_a_context_variable(values):
    variable = contextvars.ContextVar("scale", default=values[0])
    notices(lambda x: x * variable.get(), lambda: variable.set(values[1]))


def test_the_environment(monkeypatch):
    step = notices(lambda x: x * int(os.getenv("SCALE", "2")), lambda: monkeypatch.setenv("SCALE", "3"))
    monkeypatch.setenv("UNREAD", "1")
    assert step.traces[-1].still_valid()


def test_a_hook_on_every_module():
    handles = []
    try:
        hook = nn.modules.module.register_module_forward_hook
        notices(nn.Tanh(), lambda: handles.append(hook(lambda module, args, y: -y)))
    finally:
        for handle in handles:
            handle.remove()


def test_state_that_the_step_sets_for_a_while():
    drop = nn.Dropout(1.0)

    def fn(x):
        before, drop.p = drop.p, 0.0
        y = drop(x)
        drop.p = before
        return y + drop(x)

    step = notices(fn, lambda: setattr(drop, "p", 0.0))
    assert not any(trace.advances for trace in step.traces)


def test_steps_that_each_set_the_mode_do_not_take_turns_at_tracing():
    drop = nn.Dropout(1.0)
    train, evaluate = Replayed(lambda x: drop.train()(x)), Replayed(lambda x: drop.eval()(x))
    for _ in range(4):
        torch.testing.assert_close((train(X), evaluate(X)), ([X * 0], [X]))
    assert (len(train.traces), len(evaluate.traces)) == (2, 1)


def note(log, item):
    log.append(item)


def bump(counts, key):
    counts[key] = counts.get(key, 0) + 1


def tracing_counters():
    n, log, counts, owner, module, space = (
        0,
        [],
        defaultdict(int),
        Plain(n=0),
        nn.Identity(),
        SimpleNamespace(n=0),
    )
    cell, ticks, logs, key, add = [0], itertools.count(), defaultdict(list), "n", log.append
    module.n, module.log, tally = 0, [], type("Tally", (), {"n": 0})()

    def variable(x):
        nonlocal n
        n += 1
        print(f"trace {n} of {x.size()}", n)
        LOGGER.info("trace %d", n)
        log.append(n)

    def spelled_out(x):
        global COUNT
        COUNT = COUNT + 1
        owner.n = owner.n + 1
        counts["n"] = counts.get("n", 0) + 1
        counts[key] = counts[key] + 1
        space.n = space.n + 1

    def in_place(x):
        owner.n += 1
        module.n += 1
        space.n += 1
        cell[0] += 1
        counts[key] += 1
        type(tally).n += round(1.0)
        next(ticks)

    def logged(x, by_default=log):
        LOG.append(len(LOG) + 1)
        module.log.append((module.n, x.shape))
        by_default.append(1)
        logs["a"].append(1)
        add(1)

    def handed_over(x):
        note(log, "traced")
        note(log, "again")
        counts[tuple(x.shape)] += 1
        logs.setdefault("b", []).append(1)
        logs[key].append(1)

    return variable, spelled_out, in_place, logged, handed_over, lambda x: bump(counts, "n")


@pytest.mark.parametrize("index", range(6))
def test_a_counter_or_a_log_causes_no_trace(index):
    count = tracing_counters()[index]
    step = Replayed(lambda x: (count(x), x * 2)[1])
    for _ in range(3):
        step(X)
    assert len(step.traces) == 1


def test_a_value_that_is_only_printed_may_change(capsys):
    epoch, log = 0, []

    def fn(x):
        print("epoch", epoch)
        log.append(epoch)
        if len(x) > 9:
            raise ValueError(f"in epoch {epoch}")

    result = traced(fn, X)
    epoch = 1
    log.clear()
    assert result.still_valid() and capsys.readouterr().out == "epoch 0\n"


def test_a_value_that_reaches_the_result_through_a_list():
    owner = Plain(terms=[], weight=2)

    def fn(x):
        owner.terms.append(owner.weight)
        y = x * sum(owner.terms)
        owner.terms.clear()
        return y

    notices(fn, lambda: setattr(owner, "weight", 3))


def counted(state, x):
    state.t += 1
    return x * state.t


def warmed_up(state, x):
    state.t += 1
    return x * 2 if state.t > 4 else x


def alternating(state, x):
    state.t = not state.t
    return x * state.t


def by_the_logs_length(state, x):
    note(state.log, 1)
    return (lambda log: x * 2 if len(log) > 4 else x)(state.log)


def by_the_logs_sum(state, x):
    note(state.log, 1)
    return x * sum(state.log)


def through_an_alias(state, x):
    counts = state.counts
    counts["a"] += 1
    return x * 2 if counts["a"] > 4 else x


def in_a_loop(state, x):
    for group in [state.counts]:
        group["a"] += 1
        x = -x if group["a"] % 4 == 0 else x
    return x


def by_a_variable_key(state, x, key="a"):
    state.counts[key] += 1
    return -x if state.counts[key] % 4 == 0 else x


def by_a_threshold_on_a_sum(state, x):
    note(state.log, 1)
    return -x if math.fsum(state.log) > 4 else x


def by_a_schedule(state, x):
    next(state.schedule)
    return x * state.rates[0]


def from_a_queue(state, x):
    return x * state.queue.get()


def popped(state, x):
    return x * state.rest.pop()


def iterated(state, x):
    return x * next(state.numbers) + next(state.batches)


def initialised(state, x):
    if not state.t:
        state.t = 5
        return -x
    return x


def beside_a_leftover(state, x):
    state.t += 1
    state.last = x
    return x * state.t


ADVANCING = [counted, warmed_up, alternating, by_the_logs_length, by_the_logs_sum, popped, iterated]
ADVANCING += [through_an_alias, in_a_loop, by_a_variable_key, by_a_threshold_on_a_sum, by_a_schedule]
ADVANCING += [from_a_queue]


@pytest.mark.parametrize("make", [Plain, nn.Module])
@pytest.mark.parametrize("fn", [*ADVANCING, initialised, beside_a_leftover])
def test_state_that_the_step_advances(make, fn):
    def build():
        state, batches = make(), [X * i for i in range(9)]
        state.t, state.log, state.rest = 0, [], list(range(9))
        state.numbers, state.batches = itertools.count(), (batch for batch in batches)
        state.counts, state.rates, state.queue = {"a": 0}, [0], queue.Queue()
        state.queue.queue.extend(range(9))
        state.schedule = (state.rates.insert(0, rate) for rate in range(9))
        return functools.partial(fn, state), lambda: state.t

    step = follows_eager(build, calls=7)
    assert step.traces[0].advances.name and len(step.traces) == (2 if fn is initialised else 7)


def test_what_is_set_once_and_for_all_costs_no_trace():
    class Lazy:
        base = 2

        @functools.cached_property
        def scale(self):
            return self.base * 2

    owner = Lazy()
    step = Replayed(lambda x: x * owner.scale)
    torch.testing.assert_close([step(X), step(X)], [[X * 4]] * 2)
    assert len(step.traces) == 1
    owner.scale = 5
    torch.testing.assert_close(step(X), [X * 5])


@pytest.mark.filterwarnings("ignore:The step draws")
def test_python_draws_are_made_on_every_call():
    def build():
        own = random.Random(0)
        return lambda x: x * own.random(), own.random

    follows_eager(build)


def test_an_iterator_is_not_advanced_twice():
    numbers, log = itertools.count(), []
    with pytest.raises(TraceError, match="takes items from numbers"):
        traced(lambda x: log.append(x * next(numbers)), X)


class Stretched(nn.Module):
    """Keeps the rates for the longest input, until a short one comes."""

    def __init__(self):
        super().__init__()
        self.rates = nn.Buffer(torch.ones(3))
        self.first_rates, self.longest = self.rates, 3

    def forward(self, x):
        length = torch.arange(len(x)).max() + 1
        if length > self.longest:
            self.rates, self.longest = torch.ones(3) / length, length
        if length < 3 and self.longest > 3:
            self.rates, self.longest = self.first_rates, 3
        return x * self.rates


def test_constants_that_the_step_keeps_beside_a_number():
    ours, theirs, steps = Stretched(), Stretched(), defaultdict(lambda: Replayed(ours))
    for length in (2, 8, 5, 8, 9, 5, 2, 5, 2, 2):
        x = torch.ones(length, 3)
        torch.testing.assert_close(steps[length](x), [theirs(x)])
        torch.testing.assert_close((ours.rates, ours.first_rates), (theirs.rates, theirs.first_rates))


def test_a_data_set_is_not_compared_unless_the_step_reads_it_all():
    rows = list(range(2_000_000))
    result = traced(lambda x: x * rows[3] / len(rows), X)
    rows[4] = 0
    assert result.still_valid()
    rows[3] = 0
    assert result.change().name == "rows[3]"
    with pytest.warns(FshardWarning, match="reads rows.*will not be seen"):
        traced(lambda x: x * max(rows), X)


def test_under_a_profiler_and_a_debugger(monkeypatch):
    owner, before = Plain(a=2), (sys.getprofile(), sys.gettrace())
    sys.setprofile(lambda *_: None), sys.settrace(lambda *_: None)
    try:
        notices(lambda x: weighted(x), lambda: monkeypatch.setitem(globals(), "WEIGHT", 3.0))
        notices(lambda x: x * handed(owner), lambda: setattr(owner, "a", 3))
    finally:
        sys.setprofile(before[0]), sys.settrace(before[1])


WAYS = {
    "plain": (lambda inner: Plain(a=inner), ".a"),
    "slotted": (Slotted, ".a"),
    "namespace": (lambda inner: SimpleNamespace(a=inner), ".a"),
    "module": (lambda inner: (module := nn.Module(), setattr(module, "a", inner))[0], ".a"),
    "class": (lambda inner: type("Settings", (), {"a": inner}), ".a"),
    "dict": (lambda inner: {"a": inner, "b": 0}, "['a']"),
    "dict by a variable": (lambda inner: {"a": inner}, "[KEY]"),
    "list": (lambda inner: [0, inner], "[-1]"),
    "deque": (lambda inner: deque([inner]), "[0]"),
}


@pytest.mark.parametrize("seed", range(40))
def test_random_changes_to_random_state(seed):
    """Builds nests of objects, a step that reads them in several styles, and changes any level of them."""
    rng = random.Random(seed)
    nests = [rng.choices(list(WAYS.values()), k=rng.randint(0, 10 if i else 3)) for i in range(4)]

    def filled(ways):
        value = rng.choice([rng.randint(1, 3), rng.random(), torch.rand(3), True])
        return functools.reduce(lambda inner, way: way[0](inner), reversed(ways), value)

    def spelled(ways):
        return "".join(suffix for _, suffix in ways)

    space, lines = {"__name__": "generated", "KEY": "a"}, []
    for i, ways in enumerate(nests):
        space[f"root{i}"], cut = filled(ways), rng.randint(0, len(ways))
        head, tail = f"root{i}{spelled(ways[:cut])}", spelled(ways[cut:])
        styles = f"{head}{tail}", f"(lambda o: o{tail})({head})", f"[o{tail} for o in [{head}]][0]"
        lines.append(f"    x = x * {rng.choice(styles)} + 1\n")
    exec(f"def fn(x):\n{''.join(lines[:3])}    return x", space)  # the last nest is never read
    step = Replayed(space["fn"])
    for _ in range(12):
        torch.testing.assert_close(step(X), [space["fn"](X)])
        index = rng.randrange(4)
        cut, traces = rng.randint(0, len(nests[index])), len(step.traces)
        space["new"] = filled(nests[index][cut:])
        exec(f"root{index}{spelled(nests[index][:cut])} = new", space)
        if index == 3:
            step(X)
            assert len(step.traces) == traces
