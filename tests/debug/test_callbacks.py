"""A step's callbacks see on rank 0 what they would see on one device, in the same order."""

import contextlib
import dataclasses
import functools
import io
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch.func import grad, grad_and_value, jvp, vmap
from torch.utils.checkpoint import checkpoint

import fshard
from fshard import Place, Shard, Wrap, debug, optim
from support import mesh, on_ranks
from support.covering import covering
from support.pipelines import layer, layers, rows, staged

SEEN = []
OPTIMIZER = optim.adamw(1e-2)


def note(name, *values):
    SEEN.append((name, values))


def noted_by(call):
    SEEN.clear()
    result = call()
    return result, SEEN.copy()


def assert_like_one_device(step, fn, *args):
    """Returns the step's result."""
    whole = fshard.gather(args)
    expected_result, expected = noted_by(lambda: fn(*whole))
    result, seen = noted_by(lambda: step(*args))
    assert bool(seen) == (dist.get_rank() == 0)
    assert [name for name, _ in seen] == [name for name, _ in expected]
    for (name, values), (_, wanted) in zip(seen, expected, strict=True):
        torch.testing.assert_close(values, wanted, msg=lambda text, name=name: f"{name}: {text}")
    torch.testing.assert_close(fshard.gather(result), expected_result)
    return result


def noisy_loss(params, x):
    debug.callback(note, "batch", x, {"rows": x.shape[0], "shape": x.shape})
    for name, each in params.items():
        x = layer(each, x)
        debug.callback(note, name, x, x.mean())
        x.register_hook(functools.partial(debug.callback, note, f"d {name}"))
    debug.callback(note, "constant", torch.ones(2))
    debug.callback(note, "constant", torch.ones(2))
    debug.callback(note, "nothing")
    return x.square().mean()


def training(microbatches):
    def train_step(params, state, x):
        debug.callback(note, "params", params)
        grads, loss = fshard.accumulate(grad_and_value(noisy_loss), microbatches)(params, x)
        debug.callback(note, "grads", grads, loss)
        updates, state = OPTIMIZER.update(grads, state, params)
        params = optim.apply_updates(params, updates)
        debug.callback(note, "after", params, updates["layer0"]["w"].norm())
        return params, state, loss

    return train_step


def each_layer(count, wrap):
    return fshard.path_policy({f"layer{k}": wrap for k in range(count)})


COLUMNS = {f"layer{k}": Wrap() for k in range(3)} | {f"layer{k}.w": Place(tp=Shard(k % 2)) for k in range(3)}
SETTINGS = {
    "one rank": ({"dp": 1}, each_layer(3, Wrap()), {}),
    "remat": ({"dp": 3}, each_layer(3, Wrap(remat=True)), {}),
    "rows": ({"dp": 3}, each_layer(3, Wrap("shard_grad_op", layout="rows")), {"check_ranks": False}),
    "hybrid": ({"dp": 2, "fsdp": 2}, each_layer(3, Wrap(over="fsdp")), {}),
    "tensor": ({"dp": 2, "tp": 2}, fshard.path_policy(COLUMNS), {}),
    "pipeline": ({"pp": 3}, staged([0, 1, 2], remat=True), {}),
    "zero bubble": ({"pp": 2, "dp": 2}, staged([0, 1, None]), {"schedule": "zero_bubble"}),
}


def train(setting, microbatches):
    axes, policy, options = SETTINGS[setting]
    fn, on = training(microbatches), mesh(**axes)
    step = fshard.shard(fn, on, policy, donate_argnums=(0, 1), **options)
    params = fshard.distribute(layers(3), on, policy)
    state = OPTIMIZER.init(params)
    assert noted_by(lambda: step.plan(params, state, rows(24)))[1] == []
    for count in (24, 48, 72):
        params, state, _ = assert_like_one_device(step, fn, params, state, rows(count, seed=count))


@pytest.mark.filterwarnings("ignore:The pipeline's stages will idle")
@pytest.mark.parametrize(("setting", "microbatches"), covering(SETTINGS, (4, 2, 1), one_in=3))
def test_whole_values_come_in_program_order(ranks, setting, microbatches):
    ranks(torch.Size(SETTINGS[setting][0].values()).numel()).run(train, setting, microbatches)


def sharded(fn, **options):
    return fshard.shard(fn, mesh(dp=-1), lambda node: None, **options)


def shown(x):
    debug.callback(note, "x", x)
    return x.sin()


def with_autograd(p, x):
    w = p["w"].detach().requires_grad_()
    return torch.autograd.grad(checkpoint(lambda y: shown(y).cos(), x @ w, use_reentrant=False).sum(), w)


def written_later(p, x):
    y = x @ p["w"]
    debug.callback(note, "before", y)
    y.mul_(2)
    debug.callback(note, "after", y, y.T, y > 0, y.argmax(1), y.bfloat16(), y[:0], y[:1])
    return y


@on_ranks(3)
def test_transforms_autograd_and_writes():
    for fn in (
        lambda p, x: vmap(vmap(shown), in_dims=1)(x @ p["w"]),
        lambda p, x: vmap(grad(lambda row: shown(row @ p["w"]).sum()))(x),
        lambda p, x: jvp(lambda w: shown(x @ w), (p["w"],), (p["w"],)),
        with_autograd,
        written_later,
    ):
        assert_like_one_device(sharded(fn), fn, layers(1)["layer0"], rows(5))
    _, seen = noted_by(lambda: vmap(vmap(shown), in_dims=1)(rows(5)))
    assert all(torch.equal(x, rows(5).T) for _, (x,) in seen)


@on_ranks(2)
def test_shard_map_shows_rank_zeros_piece():
    def body(x):
        debug.callback(note, "local", x, fshard.psum(x.sum(), "dp"))
        return x * 2

    mapped = fshard.shard_map(body, mesh(dp=2), Place(dp=Shard(0)), Place(dp=Shard(0)))
    _, seen = noted_by(lambda: sharded(lambda p, x: mapped(x))({}, rows(4)))
    expected = [(rows(4)[:2], rows(4).sum())] * (dist.get_rank() == 0)
    torch.testing.assert_close([values for _, values in seen], expected)


@on_ranks(3)
def test_results_and_collectives_stay_and_kept_values_are_copies():
    kept = []

    def spoil(x):
        kept.append((x, x.clone()))
        kept.append((x.clone(), x.clone()))
        kept.pop(-2)[0].zero_()

    def fn(params, x, watch):
        def loss(params):
            y = x
            for each in params.values():
                y = torch.dropout(layer(each, y), 0.5, True)
                for value in (y, each["w"]) * watch:
                    debug.callback(spoil, value)
            return y.sum()

        return grad(loss)(params)

    step, results = fshard.shard(fn, mesh(dp=3), each_layer(2, Wrap())), []
    for watch in (False, True, True):
        torch.manual_seed(0)
        results.append(fshard.gather(step(layers(2), rows(7), watch)))
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)
    assert len(kept) == 8 * (dist.get_rank() == 0) and all(torch.equal(*pair) for pair in kept)
    plans = [step.plan(layers(2), rows(7), watch) for watch in (False, True)]
    assert Counter(map(str, plans[0].collectives)) == Counter(map(str, plans[1].collectives))


class Collector:
    def __init__(self):
        self.values = []

    def add(self, x):
        self.values = [*self.values, x.item()]


@on_ranks(2)
def test_state_that_callbacks_change_causes_no_trace_and_rebinding_counts():
    log, late, collector, traces, report = [], [], Collector(), [], note

    def fn(p, x, given):
        traces.append(None)
        debug.callback(log.append, x.sum())
        debug.callback(lambda total: late.append(total.item()), x.sum())
        debug.callback(collector.add, x.sum())
        debug.callback(report, "total", x.sum())
        debug.callback(given, x.sum())
        return x

    step, mine, passed = sharded(fn), dist.get_rank() == 0, []
    for k in range(4):
        step({}, torch.full((2,), k / 2), passed.append)
    assert len(traces) == 1 and log == late == collector.values == passed == [0, 1, 2, 3] * mine
    log = []
    step({}, torch.ones(2), passed.append)
    late, collector = [], Collector()
    step({}, torch.ones(2), passed.append)
    reports, others = [], []
    report = lambda name, x: reports.append(x)  # noqa: E731
    step({}, torch.ones(2), others.append)
    assert [len(x) for x in (log, late, collector.values, reports, others)] == [
        n * mine for n in (3, 2, 2, 1, 1)
    ]


def remember(table, x):
    table[len(table)] = x.item()


@on_ranks(2)
def test_state_that_only_callbacks_read_causes_no_trace():
    calls, history, table, traces, scales = 0, [], {}, [], [1.0]
    bound = functools.partial(remember, table)

    def is_due():
        return calls % 2 == 0

    def every_other(x):
        nonlocal calls
        calls += 1
        if is_due():
            history.append(len(history) + x.item() * scales[0])

    def fn(p, x):
        traces.append(None)
        debug.callback(every_other, x.sum())
        debug.callback(lambda total: history.insert(len(history), -1), x.sum())
        debug.callback(bound, x.sum())
        return x.sum() * scales[0]

    step = sharded(fn)
    assert [step({}, torch.ones(2)) for _ in range(4)] == [2] * 4 and len(traces) == 1
    assert (history, len(table)) == (([], 0) if dist.get_rank() else ([-1, 3, -1, -1, 6, -1], 4))
    scales[0] = 2.0
    assert step({}, torch.ones(2)) == 4


@on_ranks(3)
def test_a_callback_that_raises_fails_every_rank_and_loses_nothing():
    def check(total):
        assert total < 10, "too large"

    def fn(p, x):
        debug.callback(check, x.sum())
        return {"w": p["w"] + x.sum()}

    for check_ranks in (True, False):
        step = sharded(fn, donate_argnums=0, check_ranks=check_ranks)
        params = step({"w": torch.zeros(6)}, torch.ones(3))
        with pytest.raises(
            fshard.FshardError if dist.get_rank() else AssertionError, match="too large"
        ) as info:
            step(params, torch.ones(12))
        params = step(info.value.step_result, torch.ones(3))
        assert fshard.gather(params)["w"].tolist() == [18] * 6


@on_ranks(3)
def test_what_came_before_a_failure_is_shown():
    def fn(p, index):
        debug.callback(note, "before", index)
        picked = torch.arange(4.0)[index]
        debug.callback(note, "after", picked)
        return picked.sum()

    step = sharded(fn)
    SEEN.clear()
    with pytest.raises((IndexError, fshard.FshardError), match="out of"):
        step({}, torch.tensor([0, 1, 9]))
    assert [(name, x.tolist()) for name, (x,) in SEEN] == [("before", [0, 1, 9])] * (dist.get_rank() == 0)
    assert step({}, torch.tensor([0, 1, 2])) == 3


@on_ranks(2)
def test_print_formats_inside_and_outside_a_step():
    def fn(p, x):
        debug.print("{loss:.2f} {x:.1f} {n} {d[a]} {{}}", loss=x.mean(), x=x[:2], n=x.shape[0], d={"a": "b"})
        debug.print(f"{x.shape[0]} rows")
        return x

    step = sharded(fn)
    with contextlib.redirect_stdout(io.StringIO()) as out:
        for n in (4, 6, 8):
            result = step({}, torch.arange(float(n)))
        fn({}, result.full_tensor() if hasattr(result, "full_tensor") else result)
        debug.print("{w}", w=fshard.distribute({"w": torch.ones(3)}, mesh(dp=2), lambda node: None)["w"])
    lines = [x for n in (4, 6, 8, 8) for x in (f"{(n - 1) / 2:.2f} [0.0, 1.0] {n} b {{}}", f"{n} rows")]
    assert out.getvalue().splitlines() == [*lines, "tensor([1., 1., 1.])"] * (dist.get_rank() == 0)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda p, x, log: debug.print(f"{x.sum()}"), "f-string of a tensor"),
        (lambda p, x, log: debug.print("{y}", x=x), r"field \{y\}, but the values are named x"),
        (lambda p, x, log: debug.print(x), "takes a format string"),
        (lambda p, x, log: debug.callback(x), "takes the function first"),
        (lambda p, x, log: debug.callback(lambda: x + 1), "a tensor of the trace"),
        (lambda p, x, log: debug.callback(log.append, x), "a copy that nothing will read"),
        (lambda p, x, log: debug.callback(lambda y: log.append(y + 1), x), "a copy that nothing will read"),
    ],
)
def test_mistakes_are_refused_as_the_step_is_traced(fn, message):
    with pytest.raises(fshard.FshardError, match=message):
        fshard.shard(fn, fshard.abstract_mesh(dp=2), lambda node: None).plan({}, torch.ones(2), [])


@on_ranks(2)
def test_a_callback_sees_sizes_and_loop_variables_as_one_device_would():
    seen = []

    def fn(p, x):
        rows = x.shape[0]
        for name in "ab":
            debug.callback(lambda: seen.append((name, rows)))  # noqa: B023

    step = sharded(fn)
    for n in (4, 5, 7):
        step({}, torch.ones(n))
    assert seen == [(name, n) for n in (4, 5, 7) for name in "ab"] * (dist.get_rank() == 0)


class Logger:
    def __init__(self):
        self.seen = []

    def __call__(self, x):
        self.seen.append(x)


@dataclasses.dataclass
class LoggerTree:
    seen: list = dataclasses.field(default_factory=list)

    __call__ = Logger.__call__


@pytest.mark.parametrize(("kind", "message"), [(Logger, "by its contents"), (LoggerTree, "to a copy")])
def test_an_argument_that_a_callback_would_change_is_refused(kind, message):
    for pick in (lambda log: log, lambda log: log.__call__, lambda log: log.seen.append):

        def fn(p, x, log, pick=pick):
            debug.callback(pick(log), x)

        step = fshard.shard(fn, fshard.abstract_mesh(dp=2), lambda node: None)
        with pytest.raises(fshard.TraceError, match=message):
            step.plan({}, torch.ones(2), kind())


@on_ranks(2)
def test_a_method_as_an_argument_gets_values_of_any_dtype():
    one, other, closed = Logger(), Logger(), LoggerTree()

    def fn(p, x, log):
        debug.callback(log, x.to(torch.float8_e4m3fn))
        debug.callback(closed, x.sum())

    step = sharded(fn)
    for k, log in enumerate([one, other, one]):
        step({}, torch.full((2,), float(k)), log.__call__)
    seen = [[x.tolist() for x in log.seen] for log in (one, other, closed)]
    assert seen == ([[[0, 0], [2, 2]], [[1, 1]], [0, 2, 4]] if dist.get_rank() == 0 else [[], [], []])


@pytest.mark.slow
@on_ranks(2)
def test_compiled():
    def fn(p, x):
        return grad(lambda p: shown(x @ p["w"]).sum())(p)

    assert_like_one_device(sharded(fn, compile=True), fn, {"w": rows(8)}, rows(4))
