"""Compares random programs with one device, over random sequences of the batch's sizes.

Run `python -m jobs.placements.size_sweep RANKS FIRST_SEED COUNT` in the tests folder.
"""

import copy
import random
import sys
import traceback
import warnings
from collections import Counter
from unittest import mock

import torch

import fshard
from fshard.runtime.calls.sizes import History
from jobs.placements.program_ops import OPS, SIZE_OPS
from jobs.placements.programs import Tree, draw
from support import Pool, mesh

CALLS = 10
SIZES = (0, 1, 2, 3, *range(2, 20), *range(8, 20))


def _resized(batch: Tree, sizes: dict[int, int], generator: torch.Generator) -> Tree:
    """New values, with each size that `sizes` has changed wherever it occurs."""
    resized = {}
    for name, x in batch.items():
        shape = [sizes.get(size, size) for size in x.shape]
        if x.is_floating_point():
            resized[name] = torch.randn(shape, generator=generator, dtype=x.dtype)
        else:
            resized[name] = torch.randint(int(x.max()) + 1 if x.numel() else 1, shape, generator=generator)
    return resized


def compare(seed: int, ranks: int) -> Counter[str]:
    """Returns how many calls there were, and how many needed no trace though their sizes were new."""
    program, rng = draw(seed, ranks, (*OPS, *SIZE_OPS)), random.Random(seed)
    generator, counts, seen = torch.Generator().manual_seed(seed), Counter[str](), set()
    moments = {name: p.cos() for name, p in program.params.items()}
    whole, state = copy.deepcopy((program.params, moments)), (program.params, moments)
    step = fshard.shard(program.step, mesh(**program.axes), program.policy, **program.options)
    present = sorted({size for x in program.batch.values() for size in x.shape})
    changing = {len(next(iter(program.batch.values()))), *rng.sample(present, 1)}
    for _ in range(5 * CALLS):
        sizes = {size: rng.choice(SIZES) for size in changing if rng.random() < 0.8}
        batch = _resized(program.batch, sizes, generator)
        try:
            with warnings.catch_warnings(action="error"):
                *after, expected = program.step(*copy.deepcopy(whole), batch)
        except (RuntimeError, IndexError, ValueError, ZeroDivisionError, UserWarning):
            continue  # such as where a parameter has the old size
        if counts["calls"] == CALLS or not expected[0].abs() < 1e4:
            break
        traces, shapes = list(step._traces._variants), tuple(x.shape for x in batch.values())
        with warnings.catch_warnings(), mock.patch.object(History, "note_failure") as failed:
            warnings.filterwarnings("ignore", ".*(ran replicated|gather the batch|keeps retracing)")
            *state, results = step(*state, batch)
        whole = after
        got = fshard.gather((state, results))
        torch.testing.assert_close(got, (whole, expected), rtol=1e-6, atol=1e-6, equal_nan=True)
        reused = set(step._traces._variants) == set(traces) and shapes not in seen
        counts.update(calls=1, new=shapes not in seen, reused=reused)
        counts.update(f"fixed sizes: {call.args[0]}" for call in failed.call_args_list)
        seen.add(shapes)
    return counts


def sweep(pool: Pool, seeds: range) -> tuple[list[str], Counter[str]]:
    """Returns the failures, and the sum of the other programs' counts."""
    failures, counts = [], Counter[str]()
    for seed in seeds:
        try:
            counts += pool.run(compare, seed, pool.size, timeout=120)[0]
        except Exception as error:
            cause = "".join(traceback.format_exception(error.__cause__ or error))[-900:]
            failures.append(f"Seed {seed}: {draw(seed, pool.size, (*OPS, *SIZE_OPS))}\n{cause}")
    return failures, counts


def main(ranks: int, first: int, count: int) -> int:
    pool = Pool(ranks)
    try:
        failures, counts = sweep(pool, range(first, first + count))
    finally:
        pool.close()
    print(*failures, *(f"{n} {what}" for what, n in counts.most_common()), sep="\n")
    print(f"{len(failures)} of {count} programs failed")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
