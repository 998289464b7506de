"""Runs torch's own operator samples through `shard` on two ranks, with the first input split.

Run `python -m jobs.placements.op_sweep [samples for each op] [op name ...]` in the tests folder.
"""

import itertools
import sys
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor

import fshard
from fshard import Place, Replicate, Shard
from support import Pool, mesh

# Their results are random or uninitialised, or depend on the memory behind a tensor.
INCOMPARABLE = (
    *("empty", "new_empty", "resize", "as_strided", "rand", "normal", "bernoulli", "multinomial", "uniform"),
    *("cauchy", "exponential", "geometric", "log_normal", "dropout", "rrelu", "fractional", "lowrank"),
)


class Outcome(NamedTuple):
    call: str
    verdict: str  # "split", "fallback", "refused", "wrong" or "raised"
    detail: str = ""


@cache
def entries() -> dict[str, Any]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db

    named = {".".join(filter(None, (entry.name, entry.variant_test_name))): entry for entry in op_db}
    return {
        name: entry
        for name, entry in named.items()
        if torch.float64 in entry.supported_dtypes("cpu") and not any(part in name for part in INCOMPARABLE)
    }


def names() -> list[str]:
    return list(entries())


def _calls(name: str, count: int) -> Iterator[tuple[Any, int]]:
    """Samples from across the op's list, each with the next of the dimensions that can be split."""
    torch.manual_seed(0)
    usable = []
    for sample in itertools.islice(entries()[name].sample_inputs("cpu", torch.float64), 60):
        first = sample.input[0] if isinstance(sample.input, (list, tuple)) and sample.input else sample.input
        if isinstance(first, Tensor) and first.layout == torch.strided and 1 < first.numel() < 20_000:
            usable.append((sample, [dim for dim, size in enumerate(first.shape) if size > 1]))
    for turn in range(count if usable else 0):
        sample, dims = usable[turn * len(usable) // count]
        if turn < len(usable) * len(dims):
            yield sample, dims[(0, -1, 1)[turn % 3] % len(dims)]


def _judge(name: str, sample: Any, dim: int) -> Outcome | None:
    leaves, tree = optree.tree_flatten((sample.input, sample.args, sample.kwargs))
    tensors = {i: x for i, x in enumerate(leaves) if isinstance(x, Tensor)}
    call = f"{name} of {[list(x.shape) for x in tensors.values()]} split on {dim}"
    op = entries()[name].op  # a step that looked it up would have all of torch's table guarded

    def fn(_: object, first: Tensor, rest: list[Tensor]) -> Any:
        given = dict(zip(tensors, [first, *rest], strict=True))
        x, args, kwargs = tree.unflatten(given.get(i, leaf) for i, leaf in enumerate(leaves))
        return optree.tree_leaves(op(x, *args, **kwargs))

    def arguments() -> tuple[Any, ...]:
        first, *rest = (x.clone() for x in tensors.values())
        return {}, first, rest

    try:
        expected = fn(*arguments())
    except Exception:
        return None
    if any(isinstance(x, Tensor) and x.layout != torch.strided for x in (*tensors.values(), *expected)):
        return None
    specs = {1: Place(tp=Shard(dim)), 2: Place(tp=Replicate())}
    step = fshard.shard(fn, mesh(tp=2), lambda node: None, in_specs=specs)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            got = fshard.gather(step(*arguments()))
    except fshard.FshardError as error:
        return Outcome(call, "refused", str(error)[:200])
    try:
        torch.testing.assert_close(got, expected, equal_nan=True)
    except AssertionError as error:
        return Outcome(call, "wrong", str(error)[:400])
    fallbacks = step.plan(*arguments()).fallbacks if caught else ()
    return Outcome(call, "fallback" if fallbacks else "split", ", ".join(str(f.op) for f in fallbacks))


def _outcomes(name: str, count: int) -> list[Outcome]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [outcome for sample, dim in _calls(name, count) if (outcome := _judge(name, sample, dim))]


def sweep(pool: Pool, chosen: Sequence[str], count: int) -> Iterator[Outcome]:
    for name in chosen:
        try:
            ranks = pool.run(_outcomes, name, count, timeout=90)
        except Exception as error:
            yield Outcome(name, "raised", repr(error)[:400])
        else:
            yield from (max(seen, key=lambda o: o.verdict == "wrong") for seen in zip(*ranks, strict=True))


def main(count: str = "3", *chosen: str) -> int:
    pool, verdicts = Pool(2), Counter[str]()
    try:
        for outcome in sweep(pool, chosen or pool.run(names)[0], int(count)):
            verdicts[outcome.verdict] += 1
            if outcome.verdict != "split":
                print(f"{outcome.verdict}: {outcome.call}: {outcome.detail}", flush=True)
    finally:
        pool.close()
    print(f"{verdicts.total()} calls: {dict(verdicts)}")
    return int(verdicts["wrong"] + verdicts["raised"] > 0 or verdicts["split"] < 0.6 * verdicts.total())


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
