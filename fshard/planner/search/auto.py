"""`auto`: plans the most promising proposals in full, and corrects the estimates by what that shows."""

import contextlib
import importlib.util
import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NoReturn

import torch

from fshard.capture.call import Traced
from fshard.errors import FshardError, PolicyError
from fshard.errors.arguments import checks_arguments
from fshard.ir import Place
from fshard.passes.options import Options
from fshard.passes.pipeline import Scheduled, schedule_call
from fshard.planner.formatting import size
from fshard.planner.hardware import Hardware
from fshard.planner.memory import Memory
from fshard.planner.plan import plan_of
from fshard.planner.prediction import Search
from fshard.planner.search.placements import Explorer, Placement, assigned
from fshard.planner.search.solver import Clock
from fshard.planner.search.stages import Staging, stagings
from fshard.planner.search.storage import Proposal, Storage, short_policy, unit_paths
from fshard.planner.search.survey import Prices
from fshard.policy import Assignment, Node, Policy, Wrap

_USABLE = 0.9  # of a device's memory: the rest is for its libraries and the allocator's slack


@checks_arguments()
@dataclass(frozen=True, repr=False)
class Auto:
    """Stands in for a policy in `shard`. Make one with `auto`."""

    memory: int | None
    hardware: Hardware | None
    time_limit: float

    def budget(self, hardware: Hardware) -> int | None:
        if self.memory is None and hardware.capacity is not None:
            return int(_USABLE * hardware.capacity)
        return self.memory

    def __call__(self, node: Node) -> NoReturn:
        raise PolicyError(
            "auto() needs the step in order to choose, so only shard takes it, and only on its own. "
            "Use shard(fn, mesh, auto()).plan(*args).policy here: the arguments may be meta tensors."
        )

    def __repr__(self) -> str:
        given = [f"memory={self.memory}"] if self.memory else []
        given += [f"hardware=<{self.hardware.name}>"] if self.hardware else []
        return f"auto({', '.join(given)})"


@checks_arguments()
def auto(memory: float | None = None, hardware: Hardware | None = None, *, time_limit: float = 60) -> Auto:
    """Search for the fastest policy whose peak fits in `memory` bytes a rank. `plan.policy` is its choice.

    Args:
        memory: By default nine tenths of the hardware's capacity, or no limit if that is unknown.
        hardware: By default a real mesh is calibrated, and an abstract one has H100s or nominal CPUs.
        time_limit: Seconds after which the search settles for the best plan so far that fits.

    >>> import fshard, torch
    >>> step = fshard.shard(lambda p, x: x @ p["w"], fshard.abstract_mesh(dp=2), auto(memory=1e6))
    >>> step.plan({"w": torch.empty(8, 8)}, torch.empty(4, 8)).policy
    path_policy({'': Wrap(strategy='no_shard')})
    """
    if memory is not None and not (_is_number(memory) and 1 <= memory < math.inf):
        raise PolicyError(
            f"auto's memory is the bytes that a rank may use, such as 40e9, but got {memory!r}."
        )
    if hardware is not None and not isinstance(hardware, Hardware):
        raise PolicyError(f"auto's hardware is a Hardware, such as Hardware.h100(), but got {hardware!r}.")
    if not (_is_number(time_limit) and time_limit >= 0):
        raise PolicyError(f"auto's time_limit is a number of seconds, but got {time_limit!r}.")
    if importlib.util.find_spec("scipy") is None:
        raise PolicyError(
            "auto() solves with SciPy, which the extra fshard[auto] installs. Run: pip install scipy"
        )
    return Auto(None if memory is None else int(memory), hardware, time_limit)


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool)


_EFFORT = 24_000  # ops to plan in full, over all the candidates
_FEWEST, _MOST = 2, 8  # candidates
_CLOSE = 1.25  # an estimate within this factor of the best may turn out better


@dataclass(frozen=True)
class Chosen:
    policy: Policy
    hardware: Hardware
    search: Search


def choose(
    request: Auto,
    options: Options,
    traced: Traced,
    device: torch.device,
    hardware: Hardware,
    earlier: Chosen | None,
    schedules: dict[Assignment, Scheduled],
) -> Chosen:
    """`earlier` is the choice for another call with these parameters. It stands if it fits: no state moves.

    The winner's staging is left in `schedules`.
    """
    judge = _Judge(options, traced, device, hardware, request.budget(hardware))
    if earlier is not None and (judge.budget is None or judge.trial(earlier.policy).fits):
        return earlier
    clock = Clock(request.time_limit)
    best = _search(judge, clock)
    schedules[best.scheduled.assignment] = best.scheduled
    return Chosen(best.policy, hardware, Search(judge.budget, judge.count, clock.ran_out))


@dataclass(frozen=True)
class _Trial:
    policy: Policy
    scheduled: Scheduled
    seconds: float
    memory: Memory
    fits: bool


@dataclass
class _Judge:
    options: Options
    traced: Traced
    device: torch.device
    hardware: Hardware
    budget: int | None
    count: int = 0
    smallest: Memory | None = None  # of all the trials' peaks

    def trial(self, policy: Policy) -> _Trial:
        self.count += 1
        scheduled = schedule_call(self.options, self.traced, assigned(self.options, self.traced, policy))
        plan = plan_of(scheduled, self.device, self.hardware)
        fits = self.budget is None or plan.peak_bytes <= self.budget
        if self.smallest is None or plan.peak_bytes < self.smallest.total:
            self.smallest = plan.memory
        return _Trial(policy, scheduled, plan.step_time, plan.memory, fits)


@dataclass(eq=False)
class _Candidate:
    """One placement and one set of units."""

    placement: Placement
    storage: Storage
    unseen: float  # the memory that its estimates miss
    margin: float = 0.0  # a share of the budget, which grows each time that a proposal overshoots
    proposals: list[Proposal] = field(default_factory=list)


def _search(judge: _Judge, clock: Clock) -> _Trial:
    """Searches without stages, and then along each axis on which a pipeline might beat what that found."""
    plain = _Searcher(judge, clock)
    best, staged = plain.run(None), []
    for staging in stagings(judge.options, judge.traced, plain.paths, plain.prices):
        if best is None or (staging.least_seconds < best.seconds and not clock.stops()):
            with contextlib.suppress(FshardError):  # the step's own specs or rules refuse it
                staged.append(_Searcher(judge, clock, staging))
    for searcher in sorted(staged, key=_Searcher.promise):
        best = searcher.run(best)
    if best is None:
        raise _nothing_fits(judge, clock)
    return best


class _Searcher:
    """Searches the plans without stages, or else the pipelines of one `staging`."""

    def __init__(self, judge: _Judge, clock: Clock, staging: Staging | None = None) -> None:
        self._judge, self._clock, self._staging = judge, clock, staging
        options = staging.options if staging else judge.options
        self.prices = staging.prices if staging else Prices(options.mesh, judge.hardware)
        self._explorer = Explorer(options, judge.traced, self.prices, clock)
        self.paths = unit_paths({w.path: w.stored for w in self._explorer.unplaced.survey.weights.values()})
        self._starts = [self._explorer.unplaced, *self._explorer.of_experts()]
        self._effort = min(max(_EFFORT // (len(judge.traced.trace.graph.ops) + 1), _FEWEST), _MOST)
        self._families: list[_Candidate] = []
        self._tried: set[Hashable] = set()
        self._best: _Trial | None = None
        self._best_estimate = float("inf")
        for placement in self._starts:
            self._add(placement)
        self._explore(lean=False)

    def promise(self) -> float:
        """The least estimate of a proposal that may fit."""
        return min((p.seconds for f in self._families for p in f.proposals), default=math.inf)

    def run(self, rival: _Trial | None) -> _Trial | None:
        """Returns the fastest plan that fits, which may be the rival."""
        self._best = rival
        self._try_fastest()
        if self._best is None:
            self._explore(lean=True)
            self._try_leanest()
            self._try_fastest()
        return self._best

    def _explore(self, lean: bool) -> None:
        """Split the model on one more axis at a time, for as long as the last one paid."""
        frontier = self._starts
        while frontier:
            grown = [new for base in frontier for new in self._explorer.extensions(base, lean)]
            for placement in grown:
                self._add(placement)
            fitting = [(p.seconds, f.placement) for f in self._families for p in f.proposals]
            leader = min(fitting, key=lambda pair: pair[0])[1] if fitting and not lean else None
            frontier = [placement for placement in grown if leader in (None, placement)][:2]

    def _add(self, placement: Placement) -> None:
        if self._staging:
            storages = self._staging.storages(placement, self.paths)
        else:
            choices = [self.paths, []] if self.paths else [self.paths]
            storages = [Storage(placement.survey, x, placement.data_axes, self.prices) for x in choices]
        for storage in storages:
            self._families.append(_Candidate(placement, storage, unseen=2 * storage.largest))
            self._propose(self._families[-1])

    def _propose(self, family: _Candidate) -> None:
        budget = self._judge.budget
        room = None if budget is None else budget * (1 - family.margin) - family.unseen
        family.proposals = family.storage.fastest(room, self._clock)
        if self._staging and budget is not None and not family.proposals:  # `unseen` may be too cautious
            family.proposals = [p for p in [family.storage.leanest(remat=True)] if p.nbytes <= budget]

    def _try_fastest(self) -> None:
        fitted = missed = 0
        while fitted < self._effort and missed < (self._effort if self._best else _MOST):
            untried = [(f, p) for f in self._families for p in f.proposals if (f, p.wraps) not in self._tried]
            if not untried:
                return
            family, proposal = min(untried, key=lambda pair: pair[1].seconds)
            if self._staging and self._best and proposal.seconds > self._best.seconds:
                return  # a pipeline is slow to plan, and its estimate errs on the low side
            if proposal.seconds > _CLOSE * self._best_estimate or (self._best and self._clock.stops()):
                return
            fits = self._try(family, proposal)
            fitted, missed = fitted + fits, missed + (not fits)

    def _try_leanest(self) -> None:
        leanest = [(f, f.storage.leanest(remat)) for f in self._families for remat in (True, False)]
        if self._staging:
            leanest = [(f, p) for f, p in leanest if p.nbytes <= _CLOSE * (self._judge.budget or math.inf)]
        leanest.sort(key=lambda pair: pair[1].nbytes + 2 * pair[0].storage.largest)
        distinct = {(family, proposal.wraps): (family, proposal) for family, proposal in leanest}
        for key in list(distinct)[: 2 * self._effort]:
            if self._best is None and key not in self._tried:
                self._try(*distinct[key])

    def _try(self, family: _Candidate, proposal: Proposal) -> bool:
        self._tried.add((family, proposal.wraps))
        try:
            trial = self._judge.trial(self._policy(dict(proposal.wraps), family.placement.places))
        except PolicyError:
            if self._staging is None:
                raise
            return False  # the step can't be cut there
        if trial.fits and (self._best is None or trial.seconds < self._best.seconds):
            self._best, self._best_estimate = trial, proposal.seconds
        if self._judge.budget is not None:
            family.unseen = trial.memory.total - proposal.nbytes
            family.margin = family.margin if trial.fits else 2 * family.margin + 0.005
            self._propose(family)
            if not trial.fits:  # the correction is rough, so only its leanest plan can rule a family out
                family.proposals = family.proposals or [family.storage.leanest(remat=True)]
        return trial.fits

    def _policy(self, wraps: Mapping[str, Wrap], places: Mapping[str, Place]) -> Policy:
        """The decisions as the policy stage reads them back, with the step's own `data_axes` written in."""
        options, traced = self._judge.options, self._judge.traced
        leaves = [leaf.path for leaf in traced.signature.leaves if leaf.arg in options.params]
        leaves += [alias for aliases in traced.trace.modules.aliases.values() for alias in aliases]
        policy = short_policy({**wraps, **places}, leaves)
        if options.data_axes is None:
            return policy
        return short_policy(dict(assigned(options, traced, policy).decisions), leaves)


def _nothing_fits(judge: _Judge, clock: Clock) -> PolicyError:
    smallest, budget = judge.smallest, judge.budget
    assert smallest is not None and budget is not None
    largest = max(smallest.parts().items(), key=lambda item: item[1])[0]
    remedy = {
        "activations": "Use a smaller batch, or microbatches with fshard.accumulate",
        "buffers": "Split the largest modules' weights, or use more ranks",
    }.get(largest, "Use more ranks" + ("" if judge.options.donated else ", or pass donate_argnums"))
    late = " before the time limit" if clock.ran_out else ""
    return PolicyError(
        f"auto() found no plan{late} that fits in {size(budget)} a rank on the mesh {judge.options.mesh}. "
        f"The smallest peak was {size(smallest.total)} ({smallest.total:,} bytes): {smallest}. "
        f"{remedy}, or allow more memory."
    )
