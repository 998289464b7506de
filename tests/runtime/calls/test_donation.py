"""Donated state is updated in place, and nothing else ever is."""

import copy
import itertools
import pickle
import shutil
import tempfile

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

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


def assert_intact_or_refused(tree, values):
    """Returns whether it is intact, on which the ranks must agree."""
    try:
        torch.testing.assert_close(fshard.gather(tree), values)
    except FshardError as error:
        assert "donated" in str(error) and not isinstance(error, fshard.RankMismatchError)
        return False
    return True


@pytest.mark.parametrize("wrap", WRAPS)
@on_ranks(2)
def test_a_donated_tensor_raises(wrap):
    _, p, policy = state(wrap)
    step, pieces = fshard.shard(doubled, mesh(dp=2), policy, donate_argnums=0), fshard.to_local(p)
    step(p)
    for use in (step, fshard.gather, fshard.to_local, doubled, copy.deepcopy, pickle.dumps):
        with pytest.raises(FshardError, match="donated"):
            use(p)
    for use in (torch.sum, torch.Tensor.tolist, torch.Tensor.numpy, torch.ones(1).mul, lambda x: x.data):
        with pytest.raises(FshardError, match="donated"):
            use(pieces["b"])
    assert p["a"].shape == (5, 4) and "donated" in repr(p["a"]).lower()


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("size", [1, 3])
def test_a_snapshot_that_shares_memory_is_never_overwritten(ranks, size, wrap):
    ranks(size).run(keep_snapshots, wrap)


def keep_snapshots(wrap):
    grid, values = mesh(dp=-1), {"a": torch.randn(2, 4), "b": torch.randn(7)}
    policy = fshard.path_policy({"": wrap})
    step = fshard.shard(doubled, grid, policy, donate_argnums=0)
    through = fshard.shard(lambda p: p | {"b": p["b"] + 0}, grid, policy)
    aliases = [lambda x: x, torch.Tensor.detach, lambda x: x.data, torch.nn.Parameter]
    aliases += [] if wrap == fshard.Wrap() else [lambda x: x.view(x.shape)]
    for keep in (through, *(lambda p, f=f: {k: f(v) for k, v in p.items()} for f in aliases)):
        for donate_the_snapshot in (False, True):
            p = fshard.distribute(values, grid, policy)
            donated, kept = (keep(p), p) if donate_the_snapshot else (p, keep(p))
            new = step(step(donated))
            for name in values:
                assert_intact_or_refused(kept[name], values[name])
            torch.testing.assert_close(fshard.gather(new), doubled(doubled(values)))


@pytest.mark.parametrize("wrap", WRAPS)
@on_ranks(2)
def test_holding_on_to_donated_state_costs_no_copy_and_gives_load_its_layout(wrap):
    values, first, policy = state(wrap)
    folder = [tempfile.mkdtemp() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(folder)
    fshard.save(folder[0], first)
    step, before = fshard.shard(doubled, mesh(dp=2), policy, donate_argnums=0), addresses(first)
    second = step(first)
    assert addresses(step(step(second))) == before
    with pytest.raises(fshard.CheckpointError, match="donated"):
        fshard.save(folder[0], first)
    loaded = fshard.load(folder[0], like=first)
    torch.testing.assert_close(fshard.gather(loaded), values)
    before = addresses(loaded)
    assert addresses(step(loaded)) == before
    if dist.get_rank() == 0:
        shutil.rmtree(folder[0])


def descend(p, labels):
    grads = torch.func.grad(lambda p: F.cross_entropy(p["w"].expand(len(labels), -1), labels))(p)
    return {"w": p["w"] - grads["w"]}


def descend_in_place(p, labels):
    p["w"].copy_(descend(p, labels)["w"])


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("size", [1, 3])
def test_state_is_never_half_updated_after_a_failed_step(ranks, size, wrap):
    ranks(size).run(fail_on_labels, wrap)


def fail_on_labels(wrap):
    grid, policy, values = mesh(dp=-1), fshard.path_policy({"": wrap}), {"w": torch.randn(5)}
    donating = fshard.shard(descend, grid, policy, donate_argnums=0)
    in_place, good = fshard.shard(descend_in_place, grid, policy), torch.tensor([0, 1, 2])
    for step, labels in itertools.product((donating, in_place), ([0, 1, 9], [9, 9, 9])):
        p = fshard.distribute(values, grid, policy)
        with pytest.raises((IndexError, FshardError), match="out of bounds"):
            step(p, torch.tensor(labels))
        intact = assert_intact_or_refused(p, values)
        if step is in_place and (grid.size() == 1 or labels[0] == 9):  # no rank got as far as the update
            assert intact
            step(p, good)
            torch.testing.assert_close(fshard.gather(p), descend(values, good))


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
def test_rows_are_updated_in_place_beside_a_scalar():
    policy = fshard.path_policy({"": fshard.Wrap(layout="rows")})
    p = fshard.distribute({"w": torch.ones(4, 2), "gain": torch.ones(())}, mesh(dp=2), policy)
    step, before = fshard.shard(doubled, mesh(dp=2), policy, donate_argnums=0), addresses(p)
    assert addresses(step(step(p))) == before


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
