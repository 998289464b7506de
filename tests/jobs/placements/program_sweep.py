"""Compares random programs with one device.

Run `python -m jobs.placements.program_sweep RANKS FIRST_SEED COUNT` in the tests folder.
"""

import copy
import sys
import traceback
import warnings
from collections.abc import Iterator

import torch

import fshard
from jobs.placements.programs import draw
from support import Pool, mesh


def compare(seed: int, ranks: int) -> None:
    """Two steps, the second of which is given the sharded results of the first."""
    program = draw(seed, ranks)
    moments = {name: p.cos() for name, p in program.params.items()}
    whole, state = copy.deepcopy((program.params, moments)), (program.params, moments)
    step = fshard.shard(program.step, mesh(**program.axes), program.policy, **program.options)
    for _ in range(2):
        *whole, expected = program.step(*whole, program.batch)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(ran replicated|gather the batch)")
            *state, results = step(*state, program.batch)
        got = fshard.gather((state, results))
        torch.testing.assert_close(got, (whole, expected), rtol=1e-7, atol=1e-7, equal_nan=True)


def failures(pool: Pool, seeds: range) -> Iterator[str]:
    for seed in seeds:
        try:
            pool.run(compare, seed, pool.size, timeout=60)
        except Exception as error:
            cause = "".join(traceback.format_exception(error.__cause__ or error))[-900:]
            yield f"Seed {seed} on {pool.size} ranks: {draw(seed, pool.size)}\n{cause}"


def main(ranks: int, first: int, count: int) -> int:
    pool, failed = Pool(ranks), 0
    try:
        for failure in failures(pool, range(first, first + count)):
            failed += 1
            print(failure, flush=True)
    finally:
        pool.close()
    print(f"{failed} of {count} programs failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
