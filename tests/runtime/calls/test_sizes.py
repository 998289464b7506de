"""Batches whose sizes change from call to call."""

import functools
import json
import logging
import math
import threading
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad_and_value

import fshard
from fshard import FshardError, FshardWarning, Place, Shard, Wrap
from fshard.passes.lower import inductor
from fshard.runtime.calls import notice, symbolic
from fshard.runtime.calls.sizes import History
from support import gathers_the_batch, mesh, on_ranks
from support.pretrained import build

LENGTHS = (9, 14, 11, 30, 16, 8, 21)


def one_unit(node):
    return None


def weights():
    return {"w": torch.arange(12.0, dtype=torch.float64).view(3, 4).sin()}


def rows_of(*shape):
    return (torch.arange(math.prod(shape) * 3.0, dtype=torch.float64) + sum(shape)).cos().view(*shape, 3)


def counted(fn, on, policy=one_unit, **options):
    """Returns the sharded step, and a list that grows each time its Python runs."""
    runs = []

    def step(*args):
        runs.append(None)
        return fn(*args)

    return fshard.shard(step, on, policy, **options), runs


def traces_for(fn, batches, on, params=None, policy=one_unit, **options):
    """Compares each call with one device, and returns how often the step's Python ran."""
    params = weights() if params is None else params
    step, runs = counted(fn, on, policy, **options)
    with mock.patch.object(History, "note_failure") as failed:
        for batch in batches:
            torch.testing.assert_close(fshard.gather(step(params, batch)), fn(params, batch))
    failed.assert_not_called()
    return len(runs)


def trained(use):
    return grad_and_value(lambda p, x: use(x @ p["w"]).sin().mean())


def tokens(rows, length):
    ids = (torch.arange(rows * length).view(rows, length) * 7 + length) % 13
    mask = torch.arange(length) < length - torch.arange(rows)[:, None] % 3
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}


def gradient_of(model):
    def loss(params, batch):
        return functional_call(model, params, kwargs=batch | {"use_cache": False}).loss

    return grad_and_value(loss), {name: p.detach() for name, p in model.named_parameters()}


USES = {
    "none": (lambda h: h, 2),
    "arithmetic": (lambda h: h[:, 1:] - h[:, :-1] / h.shape[1] ** 0.5, 2),
    "blocks": (lambda h: F.pad(h, (0, 0, 0, -h.shape[1] % 4)).unflatten(1, (-1, 4)).amax(2), 3),
    "threshold": (lambda h: h.cos() if h.shape[1] > 12 else h, 3),
    "window": (lambda h: h[:, -12:], 3),
    "one value": (lambda h: h * 2 if h.shape[1] == 16 else h, 3),
    "positions": (lambda h: h * 2 if torch.arange(h.shape[1]).max() > 12 else h, 3),
    "tensor": (lambda h: h * torch.tensor(h.shape[1]) if isinstance(h.shape[1], int) else h, 2),
    "loop": (lambda h: sum(h[:, k] for k in range(h.shape[1])), len(LENGTHS)),
}
COUNTS = {
    "mask": lambda h, x: h[x[..., 0] > 0],
    "item": lambda h, x: h.flatten(0, 1)[: (x[..., 0] > 0).sum().item()],
    "tolist": lambda h, x: h.flatten(0, 1)[: sum((x[..., 0] > 0).sum(1).tolist()) // 2],
}


@pytest.mark.parametrize("name", USES)
@on_ranks(2)
def test_lengths_share_a_trace_unless_the_step_tells_them_apart(name):
    use, expected = USES[name]
    traces = traces_for(trained(use), [rows_of(4, n) for n in LENGTHS], mesh(dp=2))
    assert traces == expected


def every_size(axes):
    sizes = [(rows, length) for rows in (6, 0, 1, 2, 4, 5, 7, 9) for length in (5, 2)]
    sizes += [(5, 0), (5, 1), (7, 1), (9, 3)]
    fn = grad_and_value(lambda p, x: (x @ p["w"]).cumsum(1).sin().sum() / max(x.shape[0], 1))
    traces_for(fn, [rows_of(*each) for each in sizes], mesh(**axes))


@pytest.mark.parametrize(
    "axes", [{"dp": 1}, {"dp": 3}, pytest.param({"dp": 2, "x": 2}, marks=pytest.mark.slow)]
)
def test_sizes_of_zero_and_one_and_rows_that_the_ranks_do_not_divide(ranks, axes):
    ranks(math.prod(axes.values())).run(every_size, axes)


@pytest.mark.slow
@on_ranks(2)
def test_a_llama_with_a_sliding_window_and_each_ranks_own_padding():
    model, on = build("MistralForCausalLM", dtype=torch.float64, sliding_window=10), mesh(dp=2)
    fn, params = gradient_of(model)
    step, runs = counted(fn, on, fshard.ModuleWrapPolicy({type(model.model.layers[0])}))
    pad = {"input_ids": 0, "attention_mask": 0, "labels": -100}
    for length in LENGTHS:
        batch = fshard.from_local(tokens(2, length - dist.get_rank()), on, pad=pad)
        got = fshard.gather(step(params, batch))
        torch.testing.assert_close(got, fn(params, fshard.gather(batch)), rtol=1e-5, atol=1e-6)
    assert len(runs) == 2


def collectives_of(step, *args):
    """Returns the result, and the name and elements of each collective that the call starts."""
    group, seen = type(fshard.runtime.ranks.comm.communicator(step._mesh).group((0,))), []

    def noting(name):
        real = getattr(group, name)
        return lambda self, out, *rest: seen.append((name, out.numel())) or real(self, out, *rest)

    names = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all")
    with mock.patch.multiple(group, **{name: noting(name) for name in names}):
        result = step(*args)
    return fshard.gather(result), seen


@pytest.mark.slow
@on_ranks(4)
def test_tensor_parallelism_remat_and_dropout_do_what_they_do_at_a_fixed_size():
    model, on = build(dtype=torch.float64, attention_dropout=0.3).train(), mesh(dp=2, tp=2)
    fn, params = gradient_of(model)
    blocks = fshard.path_policy({"model.layers.*": Wrap(remat=True)})
    policy = fshard.or_policy(fshard.hf_tp_policy(model), blocks)
    step, runs = counted(fn, on, policy)
    for length in (9, 14):
        step(params, tokens(4, length))
    outcomes = []
    for each in (step, fshard.shard(fn, on, policy)):
        torch.manual_seed(0)
        outcomes.append(collectives_of(each, params, tokens(4, 21)))
    assert len(runs) == 2
    torch.testing.assert_close(outcomes[0][0], outcomes[1][0], rtol=1e-12, atol=1e-12)
    assert outcomes[0][1] == outcomes[1][1] != []


@pytest.mark.slow
@on_ranks(2)
def test_an_encoders_and_a_decoders_lengths_change_apart():
    torch.manual_seed(0)
    model = nn.Transformer(4, 2, 1, 1, 8, dropout=0.0, batch_first=True).double()

    def loss(params, batch):
        mask = model.generate_square_subsequent_mask(batch[1].shape[1], dtype=torch.float64)
        inputs = tuple(F.pad(x, (0, 1)) for x in batch)
        return functional_call(model, params, inputs, {"tgt_mask": mask}).sin().mean()

    batches = [(rows_of(4, a), rows_of(4, b)) for a, b in ((9, 6), (11, 7), (13, 13), (7, 12), (10, 5))]
    assert traces_for(grad_and_value(loss), batches, mesh(dp=2), dict(model.named_parameters())) == 2


@pytest.mark.slow
@on_ranks(2)
def test_images_of_any_size_in_either_memory_format():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3, 2), nn.GroupNorm(2, 4), nn.MaxPool2d(2), nn.Upsample(scale_factor=2.0)
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()).double()
    fn = grad_and_value(lambda p, x: functional_call(model, p, x).sin().mean())
    images = [rows_of(2, *size).permute(0, 3, 1, 2) for size in ((20, 26), (23, 31), (37, 22), (26, 41))]
    for batches in (images, [x.contiguous() for x in images]):
        traces = traces_for(fn, batches, mesh(dp=2), dict(model.named_parameters()))
        assert traces == 2 or torch.__version__ < "2.13"  # whose pooling tells odd sizes from even ones


@gathers_the_batch
@on_ranks(2)
def test_a_split_sequence_and_shard_map():
    on = mesh(cp=2)
    body = fshard.shard_map(lambda h: h + fshard.psum(h, "cp"), on, Place(cp=Shard(1)), Place(cp=Shard(1)))
    fn = trained(lambda h: body(h.cumsum(1)))
    step, runs = counted(fn, on, in_specs={1: Place(cp=Shard(1))})
    oracle = trained(lambda h: h.cumsum(1) + sum(h.cumsum(1).chunk(2, 1)).repeat(1, 2, 1))
    for length in (6, 10, 8, 20):
        x = rows_of(2, length)
        torch.testing.assert_close(fshard.gather(step(weights(), x)), oracle(weights(), x))
    assert len(runs) == 2


@on_ranks(2)
def test_microbatches_of_any_length():
    fn = fshard.accumulate(trained(lambda h: h.cumsum(1)), 4)
    assert traces_for(fn, [rows_of(8, n) for n in LENGTHS], mesh(dp=2)) == 2


@pytest.mark.parametrize("name", COUNTS)
@on_ranks(1)
def test_counts_that_are_read_from_the_batch_share_a_trace(name):
    fn = grad_and_value(lambda p, x: COUNTS[name](x @ p["w"], x).sin().mean())
    batches = [rows_of(4, 20) + shift for shift in (0.0, 0.2, -0.3, 0.5, 0.7, -0.5)]
    assert traces_for(fn, batches, mesh(dp=1)) == 2


@on_ranks(1)
def test_sizes_leave_a_step_as_plain_numbers():
    seen = []

    def fn(params, x):
        seen.append(x.shape)
        return x.shape, 1 / x.shape[1], {"tokens": x.shape[0] * x.shape[1]}

    step = fshard.shard(fn, mesh(dp=1), one_unit)
    for n in LENGTHS:
        shape, share, counts = step(weights(), rows_of(2, n))
        assert (shape, share, counts) == ((2, n, 3), 1 / n, {"tokens": 2 * n})
        assert [*map(type, (shape, shape[1], share, counts["tokens"]))] == [torch.Size, int, float, int]
    assert seen == [(2, n, 3) for n in LENGTHS[:2]] and type(seen[1][1]) is int


@on_ranks(1)
def test_a_size_that_the_step_keeps_for_its_next_call():
    class Memory:
        last = 0

        def __call__(self, params, x):
            before, self.last = self.last, x.shape[1]
            return x.sum() * before

    eager, step = Memory(), fshard.shard(Memory(), mesh(dp=1), one_unit)
    with pytest.warns(FshardWarning, match="advances"):
        for n in (4, 4, 6, 6, 9, 5, 5, 5, 7, 4):
            torch.testing.assert_close(step({}, rows_of(2, n)), eager({}, rows_of(2, n)))


class GrowingTable:
    longest = 0

    def __call__(self, params, x):
        if (n := x.shape[1]) > self.longest:
            self.longest, self.table = n, (torch.arange(n) / n).cos()
        return x * self.table[:n, None]


class SetOnce:
    kept = None

    def __call__(self, params, x):
        if self.kept is None and x.shape[1] > 9:
            self.kept = {"lengths": [x.shape[1]]}
        return x * (self.kept["lengths"][0] if self.kept else 1)


class AsksTheType:
    def __call__(self, params, x):
        return x * 2 if type(x.shape[1]) is int else x


class ZeroFactor:
    def __call__(self, params, x):
        n = x.shape[1]
        return x * (n // 2) if n // 32 * n == n // 32 * 4 else x


class CachesOutOfSight:
    def __init__(self):
        self.twice = functools.cache(lambda n: 2 * n)

    def __call__(self, params, x):
        return x * self.twice(x.shape[1])


@pytest.mark.parametrize("kind", [GrowingTable, SetOnce, AsksTheType, ZeroFactor, CachesOutOfSight])
@on_ranks(1)
def test_python_that_could_mistake_a_symbolic_size(kind):
    eager, sharded = kind(), kind()
    step = fshard.shard(sharded, mesh(dp=1), one_unit)
    with warnings.catch_warnings(action="ignore", category=FshardWarning):
        for n in LENGTHS:
            torch.testing.assert_close(step({}, rows_of(2, n)), eager({}, rows_of(2, n)))
    torch.testing.assert_close(sharded({}, rows_of(2, 14)), eager({}, rows_of(2, 14)))


@on_ranks(1)
def test_a_size_that_no_copy_reaches_is_compiled_at_fixed_sizes_with_each_effect_once():
    class Record:
        __slots__ = ("length",)

    log = []

    def fn(params, x):
        log.append({"length": x.shape[1]})
        (record := Record()).length = x.shape[1]
        return x + 1, record

    step = fshard.shard(fn, mesh(dp=1), one_unit)
    assert [step({}, rows_of(2, n))[1].length for n in LENGTHS[:4]] == list(LENGTHS[:4])
    assert json.dumps(log) == json.dumps([{"length": n} for n in LENGTHS[:4]])


@pytest.mark.slow
@on_ranks(1)
def test_a_library_that_goes_around_its_cache_for_symbolic_sizes():
    halves = functools.cache(lambda shape: (*shape[:-1], 2, shape[-1] // 2))

    def use(h):
        try:
            return h.view(halves(h.shape))
        except TypeError:
            return h.view(halves.__wrapped__(h.shape))

    assert traces_for(trained(use), [rows_of(2, n) for n in LENGTHS], mesh(dp=1)) == 2


@pytest.mark.parametrize("name", ["text", "count"])
@on_ranks(2)
def test_one_rank_logs_a_size(name):
    log, first = [], dist.get_rank() == 0

    def fn(params, x):
        if first:
            log.append(f"length {x.shape[1]}" if name == "text" else (x > 0).sum().item())
        return (x @ params["w"]).sum()

    step = fshard.shard(fn, mesh(dp=2), one_unit)
    for n in LENGTHS[:4]:
        torch.testing.assert_close(step(weights(), rows_of(4, n)), (rows_of(4, n) @ weights()["w"]).sum())


@pytest.mark.slow
@on_ranks(2)
def test_t5s_two_lengths():
    fn, params = gradient_of(
        build("T5ForConditionalGeneration", dtype=torch.float64, decoder_start_token_id=0)
    )
    batches = [
        tokens(2, a) | {"labels": tokens(2, b)["labels"]} for a, b in ((9, 6), (11, 7), (14, 13), (10, 5))
    ]
    traces = traces_for(fn, batches, mesh(dp=2), params)
    assert traces == 2


@on_ranks(2)
def test_python_state_that_changes_on_one_rank_only():
    settings = {"level": 0}

    def fn(params, x):
        return (x @ params["w"]).sum() * (2 if settings["level"] > 100 else 1)

    step = fshard.shard(fn, mesh(dp=2), one_unit)
    for turn, n in enumerate((9, 14, 9, 9, 11, 14, 9, 9)):
        settings["level"] = turn % 3 if dist.get_rank() else 0
        torch.testing.assert_close(step(weights(), rows_of(4, n)), fn(weights(), rows_of(4, n)))


@on_ranks(2)
def test_bad_batches_raise_on_every_rank_and_the_step_goes_on():
    def fn(params, batch):
        if batch["x"].shape[1] > 25:
            raise ValueError(f"{batch['x'].shape[1]} is too long")
        return F.cross_entropy((batch["x"] @ params["w"]).flatten(0, 1), batch["y"].flatten())

    def batch(n, label=0):
        return {"x": rows_of(2, n), "y": torch.tensor([[1], [label]]).repeat(1, n)}

    step, runs = counted(grad_and_value(fn), mesh(dp=2))
    for n in (9, 14):
        step(weights(), batch(n))
    with pytest.raises(ValueError, match="30 is too long"):
        step(weights(), batch(30))
    with pytest.raises((IndexError, FshardError), match="out of bounds"):
        step(weights(), batch(11, label=9))
    with pytest.raises(fshard.RankMismatchError, match=r"f64\[2, 10, 3\].*f64\[2, 11, 3\]"):
        step(weights(), batch(10 + dist.get_rank()))
    before = len(runs)
    torch.testing.assert_close(step(weights(), batch(12))[1], fn(weights(), batch(12)))
    assert len(runs) == before


@pytest.mark.parametrize("options", [{"check_ranks": False}, {"policy": "auto"}])
@on_ranks(2)
def test_without_checks_and_with_a_search(options):
    if options.get("policy"):
        options = {"policy": fshard.auto(hardware=fshard.Hardware.nominal(torch.device("cpu")))}
    batches = [rows_of(4, n) for n in (30, 14, 11, 9, 21)]
    assert traces_for(trained(lambda h: h), batches, mesh(dp=2), **options) == 2


@on_ranks(1)
def test_only_a_size_that_keeps_causing_traces_is_warned_of():
    assert traces_for(trained(lambda h: h), [rows_of(2, n) for n in range(2, 40)], mesh(dp=1)) == 2
    with pytest.warns(FshardWarning, match=r"keeps retracing.*test_sizes.py:\d+ depends on the size"):
        traces_for(trained(lambda h: h / len(h)), [rows_of(n, 2) for n in range(2, 14)], mesh(dp=1))


@on_ranks(1)
def test_a_step_that_takes_no_symbolic_size_is_traced_at_each():
    def fn(params, x):
        return x.sum() * int.__add__(x.shape[1], 1)

    step = fshard.shard(fn, mesh(dp=1), one_unit)
    with pytest.warns(FshardWarning, match="fails with symbolic sizes .TypeError"):
        for n in range(2, 12):
            torch.testing.assert_close(step({}, rows_of(2, n)), fn({}, rows_of(2, n)))


@on_ranks(1)
def test_entries_do_not_pile_up():
    step = fshard.shard(trained(lambda h: h), mesh(dp=1), one_unit)
    for n in range(2, 100):
        step(weights(), rows_of(2, n))
    ((call,),) = (family.symbolic for family in step._dispatcher._families.values())
    assert len(call._entries) == symbolic._KEPT_ENTRIES


@pytest.mark.slow
@on_ranks(1)
def test_inductor_compiles_only_the_sizes_that_recur():
    fn = trained(lambda h: ((h * 2).tanh() + 1).sigmoid().cos())
    with mock.patch.object(inductor, "compile_function", wraps=inductor.compile_function) as compiles:
        step, runs = counted(fn, mesh(dp=1), compile=True)
        counts = []
        for lengths in ((5,), range(6, 20), [21] * 40, [21] * 40):
            for n in lengths:
                torch.testing.assert_close(
                    fshard.gather(step(weights(), rows_of(2, n))), fn(weights(), rows_of(2, n))
                )
            counts.append(compiles.call_count)
    assert 0 < counts[0] == counts[1] < counts[2] == counts[3] and len(runs) == 2


@on_ranks(2)
def test_a_slow_first_call_says_what_it_is_doing_on_the_first_rank():
    heard, said = threading.Event(), []

    def log(text, *values):
        said.append(text % values)
        if "is now tracing its Python" in said[-1]:
            heard.set()

    def fn(params, x):
        assert dist.get_rank() or heard.wait(30)
        return x.sum()

    with (
        mock.patch.multiple(notice, _FIRST_SECONDS=0.0, _LATER_SECONDS=0.01),
        mock.patch.object(logging.getLogger("fshard"), "warning", log),
    ):
        fshard.shard(fn, mesh(dp=2), one_unit)({}, rows_of(2, 2))
        for thread in threading.enumerate():
            if thread.name == "fshard notice":
                thread.join()
    assert bool(said) == (dist.get_rank() == 0)
