"""Compares every transformers architecture, shrunk, on two ranks with one device.

Run `python -m jobs.models.architecture_sweep [NAME ...]` in the tests folder. A name is a task (causal,
masked, seq2seq or image), a model type, or both, as in masked/bert.

Each takes the loss and gradients of a padded batch, in train mode without dropout, and then of two batches
of other sizes. "Python ran 1+1+0" counts the runs of the step's Python in each of those calls. If a result
is off by no more than rounding moves one device's own, as at a ReLU's kink, it must match in float64.
"""

import argparse
import json
import os
import resource
import sys
import time
import warnings
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn

import fshard
from fshard.hf.experts import is_experts
from jobs.models import architectures
from jobs.models.architectures import SIZES, Gradient, Recipe, Sizes, Tree, first_line
from support import Pool, mesh

UNTRAINED = "doesn't train on one device"
VERDICTS = ("holds", "noisy", "refused", "crashed", "wrong", "trains on one device", UNTRAINED)
TOLERANCE = 1e-3
MOST_BYTES = 8 << 30
RESTART_EVERY = 40


class Outcome(NamedTuple):
    verdict: str
    detail: str


def _policy(model: nn.Module) -> fshard.Policy:
    """Each member of a list of modules that has parts of its own is a unit."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    blocks = {type(block) for members in lists for block in members.children() if [*block.children()]}
    return fshard.ModuleWrapPolicy(blocks - {nn.ModuleList}) if blocks else lambda node: None


def distance(actual: tuple[Tree, Tensor], expected: tuple[Tree, Tensor]) -> tuple[float, str]:
    """Returns the largest relative error of the loss or a gradient, and whose it is.

    A gradient that is zero but for rounding is measured against a hundredth of the largest.
    """
    ours, theirs = (grads | {"the loss": loss} for grads, loss in (actual, expected))
    floor = 1e-2 * max(grad.norm() for grad in expected[0].values())
    errors = []
    for name, x in theirs.items():
        scale = x.norm() if name == "the loss" else max(x.norm(), floor)
        error = (ours[name] - x).norm() / scale if ours[name].shape == x.shape else torch.tensor(torch.inf)
        errors.append((error.nan_to_num(torch.inf).item(), name))
    return max(errors)


def _noise(fn: Gradient, params: Tree, batch: Tree, expected: tuple[Tree, Tensor]) -> float:
    """Returns how far one device's own result moves when its parameters move by a few roundings."""
    torch.manual_seed(0)
    nudged = ({name: p * (1 + 3e-7 * torch.randn_like(p)) for name, p in params.items()} for _ in range(3))
    return max(distance(fn(each, batch), expected)[0] for each in nudged)


def _expected(name: str, model: nn.Module, fn: Gradient, sizes: Sizes) -> tuple[Tree, Any] | None:
    """Returns a batch and one device's result. If the model refuses these sizes, only the rows change."""
    for attempt in (sizes, SIZES[0]._replace(rows=sizes.rows)):
        batch = architectures.batch_for(name, model, attempt)
        try:
            result = fn(architectures.trained(model), batch)
        except Exception:
            continue
        if all(x.isfinite().all() for x in (result[1], *result[0].values())):
            return batch, result
    return None


def compare(recipe: Recipe, method: str, batches: int, place_experts: bool = False) -> Outcome:
    """Runs on each rank. The reference is another instance, since a model may keep state."""
    reference, model = architectures.build(recipe), architectures.build(recipe)
    on_one_device, gradient = (architectures.gradient_of(each, method) for each in (reference, model))
    runs: list[None] = []

    def fn(params: Tree, batch: Tree) -> tuple[Tree, Tensor]:
        runs.append(None)
        return gradient(params, batch)

    params, counts, shapes, notes = architectures.trained(model), [], [], []
    policy = _policy(model)
    if place_experts and any(map(is_experts, model.modules())):
        policy = fshard.or_policy(fshard.hf_ep_policy(model, "dp"), policy)
    step, noisy = fshard.shard(fn, mesh(dp=2), policy, data_axes="dp"), False
    for sizes in SIZES[:batches]:
        if (found := _expected(recipe.name, reference, on_one_device, sizes)) is None:
            notes.append(f"one device fails on {sizes.rows} rows")
            continue
        (batch, expected), before = found, len(runs)
        shapes.append("x".join(map(str, next(iter(batch.values())).shape)))
        try:
            with warnings.catch_warnings(record=True, action="always") as caught:
                actual = fshard.gather(step(params, batch))
        except fshard.FshardError as error:
            return Outcome("refused", f"on {shapes[-1]}: {first_line(error)}")
        counts.append(len(runs) - before)
        notes += [str(w.message).split(". ")[0] for w in caught if "gather the batch" in str(w.message)]
        off, where = distance(actual, expected)
        if off > TOLERANCE:
            noise = _noise(on_one_device, architectures.trained(reference), batch, expected)
            notes.append(f"on {shapes[-1]}, {where} is off by {off:.1e} where rounding gives {noise:.1e}")
            noisy = True
            if off > 4 * noise or recipe.dtype == torch.float64:
                return Outcome("wrong", notes[-1])
    if not counts:
        return Outcome(UNTRAINED, notes[0])
    ran = f"{', '.join(shapes)}; Python ran {'+'.join(map(str, counts))}"
    return Outcome("noisy" if noisy else "holds", "; ".join([ran, *notes]))


def _quietly(fn: Any, *args: Any) -> Any:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            return fn(*args)
    finally:
        transformers.logging.set_verbosity(verbosity)


def _recipe_on_rank_0(name: str) -> Recipe | str | None:
    return None if dist.get_rank() else architectures.find_recipe(name)


def judge(pool: Pool, name: str, batches: int, timeout: float = 180, place_experts: bool = False) -> Outcome:
    """Returns an architecture's verdict. With no batches, it is only tried on one device."""
    try:
        recipe = pool.run(_quietly, _recipe_on_rank_0, name, timeout=timeout)[0]
    except Exception as error:
        recipe = first_line(error)
    if isinstance(recipe, str):
        return Outcome(UNTRAINED, recipe)
    how = ["eval mode"] * (not recipe.training)
    how += ["torch.func fails on one device"] * ("torch.func" not in recipe.methods)
    if not batches:
        return Outcome("trains on one device", "; ".join([f"shrunk: {recipe.level}", *how]))

    def attempt(recipe: Recipe, method: str) -> Outcome:
        try:
            outcomes = pool.run(_quietly, compare, recipe, method, batches, place_experts, timeout=timeout)
        except Exception as error:
            return Outcome("crashed", first_line(error))
        return max(outcomes, key=lambda outcome: VERDICTS.index(outcome.verdict))

    method, *others = recipe.methods
    verdict, detail = attempt(recipe, method)
    if verdict == "refused" and others:
        refusal, (method,) = detail, others
        verdict, detail = attempt(recipe, method)
        how.append("torch.func was refused " + ("alike" if detail == refusal else refusal))
    if verdict == "noisy":
        exact = attempt(recipe._replace(dtype=torch.float64), method)
        verdict = "holds" if exact.verdict == "holds" else "wrong"
        how.append("it holds in float64" if verdict == "holds" else f"in float64: {': '.join(exact)}")
    return Outcome(verdict, "; ".join([f"by {method}, {detail}", *how]))


def _parse() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument(
        "--batches",
        type=int,
        choices=range(len(SIZES) + 1),
        default=len(SIZES),
        help="1 leaves out the other sizes, and 0 only tries one device",
    )
    parser.add_argument(
        "--place-experts", action="store_true", help="use expert parallelism where it applies"
    )
    parser.add_argument("--slice", default=":", metavar="START:STOP[:STEP]", help="as in Python")
    parser.add_argument("--log", type=Path, help="a file that keeps the verdicts, to resume from")
    parser.add_argument("--timeout", type=float, default=180, help="seconds for each attempt")
    options = parser.parse_args()
    spellings = {name: {name, *name.split("/")} for name in architectures.classes()}
    if unknown := set(options.names).difference(*spellings.values()):
        parser.error(f"There is no architecture or task {unknown.pop()}.")
    chosen = [name for name in spellings if not options.names or spellings[name] & set(options.names)]
    try:
        return options, chosen[slice(*(int(part) if part else None for part in options.slice.split(":")))]
    except (TypeError, ValueError):
        parser.error(f"--slice takes START:STOP[:STEP], not {options.slice}.")


def main() -> int:
    options, chosen = _parse()
    os.environ["HF_HUB_OFFLINE"] = "1"  # for the ranks, since some models would fetch kernels
    logged = options.log.read_text().splitlines() if options.log and options.log.exists() else []
    outcomes = {name: Outcome(*rest) for name, *rest in map(json.loads, logged)}
    pool = Pool(2)
    try:
        for index, name in enumerate(chosen, 1):
            start = time.monotonic()
            if name not in outcomes:
                pool.run(resource.setrlimit, resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
                outcomes[name] = judge(pool, name, options.batches, options.timeout, options.place_experts)
                if options.log:
                    with options.log.open("a") as log:
                        print(json.dumps([name, *outcomes[name]]), file=log)
            verdict, detail = outcomes[name]
            print(f"{name}: {verdict} ({time.monotonic() - start:.1f} s): {detail}", flush=True)
            if index % RESTART_EVERY == 0:
                pool.close()  # frees what the models' code has cached
    finally:
        pool.close()
    totals = Counter(outcomes[name].verdict for name in chosen)
    print(f"{len(chosen)} architectures. " + ", ".join(f"{v}: {totals[v]}" for v in VERDICTS if totals[v]))
    return int(totals["wrong"] + totals["crashed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
