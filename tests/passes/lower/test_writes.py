"""Writes into part of a tensor: they are made in place, and never show where they shouldn't."""

import random

import pytest
import torch

import fshard
from fshard import Place, Shard
from support import mesh

WHOLE, ROWS = Place(), Place(dp=Shard(0))


def by_slice(cache, new, at):
    cache[:, :, 3:4] = new


def by_index(cache, new, at):
    cache[:, :, at] = new


def by_index_copy(cache, new, at):
    cache.index_copy_(2, at, new)


def at_each_rows_position(cache, new, at):
    cache[torch.arange(len(cache)), :, at.expand(len(cache))] = new[:, :, 0]


def through_two_views(cache, new, at):
    for head in range(2):
        cache[:, head][:, 3] += new[:, head, 0] + cache[:, 0, :4].sum(1)


def from_itself(cache, new, at):
    return cache.slice_scatter(cache[:, :, 0:3], 2, 2, 5)


def functionally(cache, new, at):
    return cache.scatter(2, at.expand_as(new), new)


WRITES = (
    by_slice,
    by_index,
    by_index_copy,
    at_each_rows_position,
    through_two_views,
    from_itself,
    functionally,
)


def stepping(write):
    def step(params, cache, new, at):
        result = write(cache, new, at)
        cache = cache if result is None else result
        return cache, cache[:, :, :6].sum(2)

    return step


def sharded(fn, **options):
    return fshard.shard(fn, mesh(dp=-1), lambda node: None, **{"in_specs": {3: WHOLE}} | options)


def by_rows(x):
    return sharded(lambda params, x: x + 0, in_specs={}, out_specs=ROWS)({}, x)


def pointer(x):
    return fshard.to_local(x).data_ptr()


def _keeps_its_memory():
    for write in WRITES:
        fn, whole = stepping(write), torch.randn(4, 2, 512, 8)
        step, cache = sharded(fn, donate_argnums=1), by_rows(whole)
        start = pointer(cache)
        for at in range(3):
            rest = torch.randn(4, 2, 1, 8), torch.tensor([at])
            (cache, got), (whole, expected) = step({}, cache, *rest), fn({}, whole, *rest)
            torch.testing.assert_close(fshard.gather((cache, got)), (whole, expected))
            assert pointer(cache) == start or not at, write.__name__  # a user's own tensor is copied once
            start = pointer(cache)
        plan = step.plan({}, cache, *rest)
        assert not plan.collectives and plan.peak_bytes < 1.5 * whole[: -(-4 // mesh(dp=-1).size())].nbytes


@pytest.mark.parametrize("size", [1, 3])
def test_a_donated_cache_is_written_in_place(ranks, size):
    ranks(size).run(_keeps_its_memory)


def _spares_what_others_hold():
    rest, before = (torch.ones(4, 2, 1, 8), torch.tensor([1])), torch.randn(4, 2, 512, 8)
    step, cache = sharded(stepping(functionally), donate_argnums=1), by_rows(before)
    alias, piece = fshard.to_local(cache).detach(), fshard.to_local(cache).clone()
    step({}, cache, *rest)
    assert torch.equal(alias, piece)
    with pytest.raises(fshard.FshardError, match="donated"):
        fshard.gather(cache)

    own, whole = before.clone(), dict.fromkeys((1, 2, 3), WHOLE)
    sharded(stepping(functionally), donate_argnums=1, in_specs=whole)({}, own, *rest)
    assert torch.equal(own, before)

    kept = by_rows(before)
    sharded(stepping(functionally))({}, kept, *rest)
    both = sharded(lambda p, a, b, at: a.index_fill(2, at, 5.0) + b, donate_argnums=1)(
        {}, kept, kept, rest[1]
    )
    torch.testing.assert_close(
        fshard.gather((kept, both)), (before, before.index_fill(2, rest[1], 5.0) + before)
    )

    with pytest.raises(fshard.TraceError, match="shares memory"):
        sharded(stepping(by_index))({}, kept, kept[:, :, 1:2], rest[1])

    start = pointer(kept)  # not donated, but written to
    assert sharded(stepping(by_index))({}, kept, *rest)[0] is kept and pointer(kept) == start
    torch.testing.assert_close(fshard.gather(kept), before.index_fill(2, rest[1], 1.0))


def test_only_the_steps_own_writes_show(ranks):
    ranks(2).run(_spares_what_others_hold)


def _fails_after_writing():
    def fn(params, cache, new, at):
        by_index(cache, new, at[:1])
        return cache[:, :, at].sum()

    rest = torch.ones(4, 2, 1, 8), torch.tensor([1, 9999])
    small, large = by_rows(torch.zeros(4, 2, 4, 8)), by_rows(torch.zeros(4, 2, 512, 8))
    for cache in (small, large):
        with pytest.raises((IndexError, fshard.FshardError), match="out of bounds"):
            sharded(fn)({}, cache, *rest)
    assert not fshard.gather(small).any()
    with pytest.raises(fshard.FshardError, match="updated in place"):
        fshard.gather(large)


def test_a_failed_step_leaves_its_argument_as_it_was_or_unusable(ranks):
    ranks(2).run(_fails_after_writing)


def random_step(seed):
    """Writes, scatters and reads through random views of one tensor, and of what is made from it."""

    def step(params, x, y):
        chance, tensors, results = random.Random(seed), [x, x, y * 2], []

        def view_of(t):
            for _ in range(chance.randrange(3)):
                dim, start = chance.randrange(t.ndim), chance.randrange(2)
                options = [
                    t.transpose(0, dim),
                    t.narrow(dim, start * (t.shape[dim] > 1), max(t.shape[dim] - 1, 1)),
                ]
                t = chance.choice(options + [t.select(dim, -start)] * (t.ndim > 1))
            return t

        for k in range(chance.randrange(2, 7)):
            part, other, kind = (
                view_of(chance.choice(tensors)),
                view_of(chance.choice(tensors)),
                chance.randrange(6),
            )
            if kind == 0:
                part[0] = other.sum() / 100 + k
            elif kind == 1:
                part[-1] += k
            elif kind == 2:
                tensors.append(part.select_scatter(part[-1], 0, 0))
            elif kind == 3:
                tensors.append(part.index_fill(0, torch.tensor([0]), k))
            elif kind == 4:
                part.copy_(part.select_scatter(part[0] + 1, 0, -1))
            else:
                results.append(other * 1)
        return results, [view_of(t) for t in tensors[3:] if chance.random() < 0.7]

    return step


def _random_steps(seeds, compile=False):
    for seed in seeds:
        fn, donated = random_step(seed), seed % 2
        x, y = torch.randn(4, 3, 2000), torch.randn(4, 3, 5)
        step = sharded(fn, in_specs={}, donate_argnums=(1,) * donated, compile=compile)
        for _ in range(2):
            given = x.clone()
            got, expected = step({}, given, y), fn({}, x, y)
            torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3, msg=f"seed {seed}")
            assert donated or torch.allclose(given, x, rtol=1e-3, atol=1e-3), seed
            pointers = [t.untyped_storage().data_ptr() for t in (*got[0], *got[1])]
            assert len(set(pointers)) == len(pointers), seed


def test_random_writes_match_one_device(ranks):
    ranks(1).run(_random_steps, range(60))
