"""A signal during training, and then `save`: all the ranks write one step's state, or all refuse.

FSHARD_SIGNAL_TRIES=200 sends each kind of signal at that many random times. Add -s for the counts.
"""

import os
import random
import signal
import threading
import time
from collections import Counter
from contextlib import contextmanager
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fshard
from fshard import Wrap
from fshard.io.checkpoint import ranks as ranks_module
from fshard.runtime.ranks.gloo import PairwiseGroup
from support import Pool, mesh
from support.checkpoints import assert_same, counting, error_of

WRAPS = [Wrap(), Wrap(layout="rows"), Wrap("no_shard")]


def start():
    return {name: counting((5, 4), 0) for name in "abc"}


def after(steps):
    return {name: x + steps for name, x in start().items()}


def job(wrap=Wrap(), in_place=False, **options):
    """A step that adds 1 to every weight, through collectives, and its state after one call."""

    def fn(params, x):
        ones = {name: (x @ p).sum() * 0 + 1 for name, p in params.items()}
        return {name: p.add_(ones[name]) if in_place else p + ones[name] for name, p in params.items()}

    grid, policy = mesh(dp=-1), lambda node: node.path == "" and wrap
    sharded = fshard.shard(fn, grid, policy, **options)
    step = lambda params: sharded(params, torch.ones(6, 5))  # noqa: E731
    return step, step(fshard.distribute(start(), grid, policy))


@contextmanager
def handling(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        assert signal.signal(number, before) is handler


@contextmanager
def signal_in_exchange(count, number, who):
    """Signals the ranks `who` once they have posted the messages of their exchange numbered `count`."""
    real, counter = PairwiseGroup.exchange, iter(range(1 << 30))

    def exchange(*args):
        wait = real(*args)
        if next(counter) == count and dist.get_rank() in who:
            signal.raise_signal(number)
        return wait

    with mock.patch.object(PairwiseGroup, "exchange", exchange):
        yield


def ctrl_c_in_a_step(path, wrap, options):
    for count in range(3):
        step, params = job(wrap, **options)
        with (
            handling(signal.SIGINT, signal.default_int_handler),
            pytest.raises(KeyboardInterrupt),
            signal_in_exchange(count, signal.SIGINT, range(4)),
        ):
            params = step(params)
        if "donate_argnums" in options:
            assert "donated" in error_of(fshard.save, path, params)
        else:
            fshard.save(path, params)
            steps = 2 if options.get("in_place") else 1
            assert_same(fshard.load(path, params), after(steps))
            assert_same(step(params), after(steps + 1))


@pytest.mark.parametrize(
    ("size", "wrap", "options"),
    [
        (2, WRAPS[0], {}),
        (3, WRAPS[1], {"in_place": True}),
        (4, WRAPS[2], {}),
        *((2, wrap, {"donate_argnums": 0}) for wrap in WRAPS),
    ],
)
def test_ctrl_c_takes_effect_when_the_step_ends(ranks, tmp_path, size, wrap, options):
    ranks(size).run(ctrl_c_in_a_step, tmp_path, wrap, options)


def before_and_in_a_step(path):
    """Rank 0 has the signal just before the step, and the others just after they have entered it."""
    step, params = job()
    with handling(signal.SIGTERM, lambda *_: fshard.save(path, params)):
        if dist.get_rank() == 0:
            signal.raise_signal(signal.SIGTERM)
        with signal_in_exchange(0, signal.SIGTERM, (1, 2)):
            stepped = step(params)
    assert_same(fshard.load(path, params), after(1))
    assert_same(stepped, after(2))


def test_ranks_that_have_just_entered_a_step_join_the_save(ranks, tmp_path):
    ranks(3).run(before_and_in_a_step, tmp_path)


def one_rank_in_a_step(path):
    step, params = job()
    with (
        handling(signal.SIGTERM, lambda *_: fshard.save(path, params)),
        signal_in_exchange(1, signal.SIGTERM, [1]),
        pytest.raises(fshard.RankMismatchError) as caught,
    ):
        step(step(params))
    assert "set a flag" in str(caught.value) and not fshard.has_checkpoint(path)
    assert_same(step(params), after(2))


def test_a_save_on_one_rank_raises_on_all_and_leaves_the_mesh_usable(ranks, tmp_path):
    ranks(3).run(one_rank_in_a_step, tmp_path)


def from_different_steps(path, wrap):
    step, old = job(wrap)
    new = step(old)
    for save in (fshard.save, fshard.save_safetensors):
        assert "from different steps" in error_of(save, path, new if dist.get_rank() == 1 else old)
    assert not os.listdir(path)


@pytest.mark.parametrize("wrap", WRAPS[:2], ids=repr)
def test_a_rank_that_missed_the_last_result_is_noticed(ranks, tmp_path, wrap):
    ranks(3).run(from_different_steps, tmp_path, wrap)


def alarm_in_a_step(path):
    step, params = job()
    refusals = []
    with (
        handling(signal.SIGVTALRM, lambda *_: refusals.append(error_of(fshard.save, path, params))),
        signal_in_exchange(1, signal.SIGVTALRM, [0]),
    ):
        assert_same(step(params), after(2))
    return refusals


def test_a_handler_that_breaks_into_a_step_cannot_save(ranks, tmp_path):
    (refusal,), none = ranks(2).run(alarm_in_a_step, tmp_path)
    assert "in the middle of a step" in refusal and not none


def interrupted_while_tracing(path):
    def fn(params):
        if dist.get_rank() == 1:
            raise KeyboardInterrupt
        return params

    _, params = job()
    with pytest.raises(KeyboardInterrupt if dist.get_rank() == 1 else fshard.TraceError):
        fshard.shard(fn, mesh(dp=-1), lambda node: None)(params)
    fshard.save(path, params)
    assert_same(fshard.load(path, params), after(1))


def test_an_interrupted_trace_fails_on_every_rank_and_the_state_can_be_saved(ranks, tmp_path):
    ranks(2).run(interrupted_while_tracing, tmp_path)


@torch.library.custom_op("test_signals::interrupt", mutates_args=())
def interrupt(x: torch.Tensor, rank: int) -> torch.Tensor:
    if dist.get_rank() == rank:
        raise KeyboardInterrupt
    return x.clone()


interrupt.register_fake(lambda x, rank: torch.empty_like(x))


def interrupted_in_an_op(path):
    _, params = job()
    step = fshard.shard(lambda p: interrupt(p["a"], 1) @ p["b"].T, mesh(dp=-1), lambda node: None)
    with pytest.raises(KeyboardInterrupt if dist.get_rank() == 1 else fshard.FshardError):
        step(params)
    fshard.save(path, params)
    assert_same(fshard.load(path, params), after(1))


def test_an_op_that_is_interrupted_fails_as_any_other(ranks, tmp_path):
    ranks(3).run(interrupted_in_an_op, tmp_path)


def test_a_second_ctrl_c_breaks_in_but_a_launchers_echo_does_not():
    seen = []

    def fn(params):
        for now in (0.0, 0.1, 5.0):
            with mock.patch("fshard.runtime.ranks.signals.time", mock.Mock(monotonic=lambda now=now: now)):
                signal.raise_signal(signal.SIGINT)
            seen.append(now)

    with handling(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        fshard.shard(fn, fshard.make_mesh("cpu", dp=1), lambda node: None)({})
    assert seen == [0.0, 0.1]


def cut_short(path):
    step, params = job()
    with (
        handling(signal.SIGVTALRM, signal.default_int_handler),
        signal_in_exchange(1, signal.SIGVTALRM, [1]),
        pytest.raises(KeyboardInterrupt if dist.get_rank() == 1 else fshard.MeshError),
    ):
        step(params)
    with pytest.raises(fshard.FshardError) as caught:
        fshard.save(path, params)
    return str(caught.value)


def handler_breaks_in_and_fails(path):
    step, params = job()
    with (
        handling(signal.SIGTERM, lambda *_: fshard.save(path, params)),
        mock.patch("fshard.runtime.ranks.signals._ECHO_SECONDS", -1),
        signal_in_exchange(1, signal.SIGTERM, [1]),
        pytest.raises(fshard.CheckpointError if dist.get_rank() == 1 else fshard.MeshError),
    ):
        step(params)


def others_wait_elsewhere(path):
    step, params = job()
    if dist.get_rank() == 0:
        step(params)
        return dist.barrier()
    with (
        handling(signal.SIGINT, signal.default_int_handler),
        pytest.raises(KeyboardInterrupt),
        signal_in_exchange(1, signal.SIGINT, [1]),
    ):
        step(params)
    with mock.patch.object(ranks_module, "_PATIENCE", timedelta(seconds=0.2)):
        assert "didn't all join" in error_of(fshard.save, path, params)
    return dist.barrier()


@pytest.mark.slow
def test_no_rank_waits_for_a_save_that_cannot_happen(tmp_path):
    pool = Pool(2)
    try:
        assert "KeyboardInterrupt cut an earlier call short" in pool.run(cut_short, tmp_path)[1]
        pool.close()
        pool.run(handler_breaks_in_and_fails, tmp_path)
        pool.close()
        pool.run(others_wait_elsewhere, tmp_path)
    finally:
        pool.close()
    assert not os.listdir(tmp_path)


class Stop(BaseException):
    pass


def train_until_signalled(path, way, who, seed):
    """Returns whether this rank saved. Each rank's signal comes at a slightly different, random time."""
    shared, own = random.Random(seed), random.Random(f"{seed} {dist.get_rank()}")
    step, params = job(
        shared.choice(WRAPS), in_place=shared.random() < 0.3, donate_argnums=shared.choice([(), (), 0])
    )
    number, flags = signal.SIGINT if way == "except" else signal.SIGTERM, []

    def save_and_stop(*_):
        fshard.save(path, params)
        raise Stop

    def stopping():
        return (
            way == "flag" and fshard.gather(fshard.from_local(torch.tensor([bool(flags)]), mesh(dp=-1))).any()
        )

    handlers = {
        "except": signal.default_int_handler,
        "handler": save_and_stop,
        "flag": lambda *_: flags.append(1),
    }
    delay = 0.01 + shared.random() * 0.02 + own.random() * shared.choice([0, 0.001, 0.01])
    timer = threading.Timer(delay, os.kill, (os.getpid(), number if dist.get_rank() in who else 0))
    dist.barrier()
    with handling(number, handlers[way]):
        try:
            try:
                timer.start()
                while not stopping():
                    params = step(params)
                    time.sleep(0.0005)  # a data loader
            except KeyboardInterrupt:
                pass
            save_and_stop()
        except Stop:
            return True
        except fshard.FshardError:
            return False
        finally:
            timer.join()


@pytest.mark.parametrize(
    ("way", "who"),
    [(way, who) for way in ("except", "handler", "flag") for who in ((0, 1, 2), (1,))],
    ids=str,
)
def test_signals_at_random_times(ranks, tmp_path, way, who):
    counts = Counter()
    for seed in range(int(os.environ.get("FSHARD_SIGNAL_TRIES", "2"))):
        path = tmp_path / str(seed)
        outcomes = ranks(3).run(train_until_signalled, path, way, who, seed, timeout=60)
        assert outcomes == [fshard.has_checkpoint(path)] * 3
        if outcomes[0]:
            saved = fshard.load(path, start())
            assert_same(saved, after(saved["a"][0, 0]))
        counts["saved" if outcomes[0] else "refused"] += 1
    print(way, who, dict(counts))
    assert way != "flag" or not counts["refused"]
