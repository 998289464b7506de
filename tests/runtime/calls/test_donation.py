"""Donated state is updated in place, and nothing else ever is."""

import pytest
import torch

import fshard
from fshard import FshardError
from support import mesh, on_ranks

WRAPS = [fshard.Wrap(), fshard.Wrap("no_shard"), fshard.Wrap(layout="rows")]


def state(wrap):
    values = {"a": torch.randn(5, 4), "b": torch.randn(6, 4), "c": torch.randn(9)}
    policy = lambda node: wrap if node.shape is None else None  # noqa: E731
    return values, fshard.distribute(values, mesh(dp=2), policy), policy


def addresses(tree):
    return {name: x.data_ptr() for name, x in fshard.to_local(tree).items() if x.numel()}


def doubled(p):
    return {k: 2 * v for k, v in p.items()}


@pytest.mark.parametrize("wrap", WRAPS)
@on_ranks(2)
def test_donated_memory_is_reused_and_other_memory_is_not(wrap):
    values, p, policy = state(wrap)
    before = addresses(p)
    kept = fshard.shard(doubled, mesh(dp=2), policy)(p)
    torch.testing.assert_close(fshard.gather((p, kept)), (values, doubled(values)))
    step = fshard.shard(doubled, mesh(dp=2), policy, donate_argnums=0)
    new = step(step(p))
    assert addresses(new) == before
    torch.testing.assert_close(fshard.gather((kept, new)), (doubled(values), doubled(doubled(values))))


@on_ranks(2)
def test_a_donated_flat_shard_raises():
    _, p, policy = state(fshard.Wrap())
    step = fshard.shard(doubled, mesh(dp=2), policy, donate_argnums=0)
    step(p)
    for use in (step, fshard.gather, fshard.to_local, doubled):
        with pytest.raises(FshardError, match="donated"):
            use(p)


@pytest.mark.parametrize("wrap", WRAPS)
@on_ranks(2)
def test_memory_shared_with_a_kept_argument_is_safe(wrap):
    def fn(p, ema):
        return doubled(p), {k: p[k] + 3 * ema[k] for k in p}

    for share in (lambda p: p, lambda p: {k: v.detach() for k, v in p.items()}):
        values, p, policy = state(wrap)
        ema = share(p)
        out = fshard.shard(fn, mesh(dp=2), policy, donate_argnums=0)(p, ema)
        torch.testing.assert_close(fshard.gather((out, ema)), (fn(values, values), values))
    values, p, policy = state(wrap)
    out = fshard.shard(fn, mesh(dp=2), policy, donate_argnums=(0, 1))(p, p)
    torch.testing.assert_close(fshard.gather(out), fn(values, values))


def swap(p, q):
    return q, p


def chase(p, q):
    return {k: q[k] + 1 for k in p}, {k: p[k] * q[k] for k in p}


def read_old_afterwards(p, q):
    new = doubled(p)
    return new, q, (new["a"] @ new["b"].T).sum() * (p["a"] @ p["b"].T).sum()


def keep_the_old(p, q):
    return doubled(p), q, p


@pytest.mark.parametrize("wrap", WRAPS)
@on_ranks(2)
def test_an_update_in_place_waits_for_every_read(wrap):
    for fn in (swap, chase, read_old_afterwards, keep_the_old):
        (first, p, policy), (second, q, _) = state(wrap), state(wrap)
        step = fshard.shard(fn, mesh(dp=2), policy, donate_argnums=(0, 1))
        for _ in range(2):
            expected, out = fn(first, second), step(p, q)
            torch.testing.assert_close(fshard.gather(out), expected)
            (first, second), (p, q) = expected[:2], out[:2]


@pytest.mark.parametrize("wrap", WRAPS)
@on_ranks(2)
def test_frozen_leaves_pass_through_uncopied_but_a_clone_is_a_copy(wrap):
    values, p, policy = state(wrap)
    snapshot = fshard.shard(lambda p: {k: v.clone() for k, v in p.items()}, mesh(dp=2), policy)(p)
    for donate in ((), (0,)):
        before = addresses(p)
        p = fshard.shard(lambda p: p | {"b": p["b"] + 1}, mesh(dp=2), policy, donate_argnums=donate)(p)
        assert all(address == before[name] for name, address in addresses(p).items() if name != "b")
    torch.testing.assert_close(fshard.gather((snapshot, p)), (values, values | {"b": values["b"] + 2}))


@on_ranks(2)
def test_results_never_share_the_buffers_of_a_later_call():
    values, p, policy = state(fshard.Wrap())
    step = fshard.shard(lambda p: (p["a"].T[0], torch.ones(3)), mesh(dp=2), policy)
    column, ones = step(p)
    ones.zero_()
    assert step(doubled(p))[1].tolist() == [1, 1, 1]
    torch.testing.assert_close(column, values["a"].T[0])


@on_ranks(2)
def test_plain_arguments_are_never_overwritten():
    flat = torch.randn(16)
    before = flat.clone()
    fshard.shard(doubled, mesh(dp=2), lambda node: fshard.Wrap("no_shard"), donate_argnums=0)({"w": flat[:5]})
    assert torch.equal(flat, before)


@pytest.mark.parametrize("wrap", WRAPS)
@on_ranks(2)
def test_donating_leaves_a_gathered_tree_and_a_second_result_alone(wrap):
    for donate in ((), 0):
        values, p, policy = state(wrap)
        p, target = fshard.shard(lambda p: (p, p), mesh(dp=2), policy, donate_argnums=donate)(p)
        best = fshard.gather(p)
        fshard.shard(doubled, mesh(dp=2), policy, donate_argnums=0)(p)
        torch.testing.assert_close((best, fshard.gather(target)), (values, values))


@pytest.mark.parametrize("wrap", WRAPS)
@on_ranks(2)
def test_halves_that_were_updated_apart_are_one_buffer_again(wrap):
    values, p, policy = state(wrap)
    before = addresses(p)
    p |= fshard.shard(doubled, mesh(dp=2), policy, donate_argnums=0)({"b": p["b"]})
    p = fshard.shard(doubled, mesh(dp=2), policy, donate_argnums=0)(p)
    assert addresses(p) == before
    torch.testing.assert_close(fshard.gather(p), doubled(values | {"b": 2 * values["b"]}))


@pytest.mark.parametrize("wrap", WRAPS)
@on_ranks(2)
def test_state_made_in_inference_mode_can_be_donated_outside_it(wrap):
    values, p, policy = state(wrap)
    step = fshard.shard(doubled, mesh(dp=2), policy, donate_argnums=0)
    with torch.inference_mode():
        p = fshard.shard(doubled, mesh(dp=2), policy)(p)
    torch.testing.assert_close(fshard.gather(step(p)), doubled(doubled(values)))


@pytest.mark.parametrize("wrap", WRAPS)
@on_ranks(2)
def test_writing_to_an_alias_of_another_argument_is_refused(wrap):
    _, p, policy = state(wrap)
    step = fshard.shard(lambda p, q: p["a"].mul_(2).sum() + q["a"].sum(), mesh(dp=2), policy)
    with pytest.raises(fshard.TraceError, match="shares memory"):
        step(p, {k: v.detach() for k, v in p.items()})


@pytest.mark.parametrize("wrap", WRAPS)
@on_ranks(2)
def test_a_lazy_conjugate_is_not_taken_for_its_buffer(wrap):
    *_, policy = state(wrap)
    z = torch.randn(5, dtype=torch.complex64)
    p = fshard.distribute({"z": z}, mesh(dp=2), policy)
    out = fshard.shard(doubled, mesh(dp=2), policy)({"z": p["z"].conj()})
    torch.testing.assert_close(fshard.gather(out), {"z": 2 * z.conj()})
