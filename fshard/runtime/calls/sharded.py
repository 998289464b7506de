"""`shard`, and the step that it returns."""

import copy
import functools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, ParamSpec, TypeVar

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fshard.capture import is_tracing
from fshard.capture.call import locate, replay
from fshard.compat.tensors import in_transform
from fshard.errors import MeshError, TraceError
from fshard.errors.arguments import checks_arguments
from fshard.passes.options import Options
from fshard.passes.pipeline import paused_collector
from fshard.passes.stages import ScheduleName
from fshard.passes.taps import purposes_in
from fshard.planner import AbstractMesh, Hardware, Plan, plan_of
from fshard.planner.search import Auto
from fshard.policy import Policy, also_within, check_policy
from fshard.rules import Rule
from fshard.runtime.calls.cache import Chooser, TraceCache
from fshard.runtime.calls.differences import Report
from fshard.runtime.calls.dispatch import Dispatcher, Prepared
from fshard.runtime.calls.entry import Entry
from fshard.runtime.calls.executable import outside_inference_mode
from fshard.runtime.calls.journal import Journal
from fshard.runtime.calls.verify import verify
from fshard.runtime.ranks.calibrate import calibrated
from fshard.runtime.ranks.comm import Communicator, communicator
from fshard.runtime.ranks.mesh import mesh_device, mesh_shape
from fshard.runtime.ranks.signals import counted_on, uninterrupted
from fshard.trees import flatten_parts

P = ParamSpec("P")
R = TypeVar("R")

_SAMPLED = 16


@dataclass
class LatestCall:
    """The last call of a step on all the ranks. A signal may stop one before it keeps the results."""

    results: Sequence[weakref.ref[Tensor]] = ()  # a sample of them
    unchecked: int = 0  # how many calls so far have had no check between the ranks

    def note(self, results: list[Any], agreed: bool) -> None:
        sample = results[:: len(results) // _SAMPLED + 1]
        self.results = [weakref.ref(x) for x in sample if isinstance(x, Tensor)]
        self.unchecked += not agreed


@functools.lru_cache(maxsize=1)
def latest_call(world: dist.ProcessGroup | None) -> LatestCall:
    """Returns the record for this default process group."""
    return LatestCall()


@checks_arguments("check_ranks", "check_nans")
def shard(
    fn: Callable[P, R],
    mesh: DeviceMesh | AbstractMesh,
    policy: Policy | Auto,
    *,
    params_argnums: int | tuple[int, ...] = 0,
    donate_argnums: int | tuple[int, ...] = (),
    data_axes: str | tuple[str, ...] | None = None,
    in_specs: Mapping[Any, Any] | None = None,
    out_specs: Any = None,
    rules: Mapping[Any, Rule] | None = None,
    compile: bool = False,
    check_ranks: bool = True,
    schedule: ScheduleName = "1f1b",
    check_nans: bool = False,
) -> "Sharded[P, R]":
    """Makes a single-device function run over a mesh. It returns what `fn` would.

    Args:
        policy: Decides, for each subtree of the parameters, how it is stored. Or `auto()`.
        params_argnums: The arguments that hold parameters.
        donate_argnums: The arguments whose memory the step may take. They must not be used again.
        data_axes: The axes that split the batch. By default, those that no `Place` of the policy names.
        in_specs: By argument index or name, a `Place` or a tree prefix of them.
        out_specs: A `Place`, or a tree prefix of the result.
        rules: Sharding rules by op, which take precedence over the built-in ones.
        compile: Run the compute between collectives through Inductor.
        check_ranks: Compare the ranks' calls before any tensor moves.
        schedule: The order in which a pipeline's stages take the microbatches: "1f1b" or "zero_bubble".
        check_nans: Raise for the first op that makes a NaN. It is slower, and donates nothing.

    >>> import fshard, torch
    >>> step = shard(lambda p, x: (x @ p["w"]).sum(), fshard.abstract_mesh(dp=4), lambda node: None)
    >>> plan = step.plan({"w": torch.empty(8, 8)}, torch.empty(16, 8))
    >>> [str(c) for c in plan.collectives]
    ['all_gather the root', 'all_reduce f32[]+dp -> f32[]']
    """
    if not isinstance(mesh, (DeviceMesh, AbstractMesh)):
        raise MeshError(
            f"shard's second argument is a mesh from make_mesh or abstract_mesh, but it is {mesh!r}."
        )
    check_policy(policy)
    shape = mesh.shape if isinstance(mesh, AbstractMesh) else mesh_shape(mesh)
    options = Options.of(
        fn,
        shape,
        policy,
        params_argnums,
        donate_argnums,
        data_axes,
        in_specs,
        out_specs,
        rules,
        schedule,
        check_nans,
    )
    return Sharded(options, mesh, compile, check_ranks)


class Sharded(Generic[P, R]):
    """A function that `shard` has wrapped. Every rank of its mesh calls it together."""

    @checks_arguments()
    def __init__(
        self, options: Options, mesh: DeviceMesh | AbstractMesh, compile: bool, check_ranks: bool
    ) -> None:
        functools.update_wrapper(self, options.fn, updated=())
        self._options, self._mesh, self._check_ranks = options, mesh, check_ranks
        ranks = math.prod(options.mesh.sizes)
        self._shared = ranks > 1 and isinstance(mesh, DeviceMesh) and dist.get_backend() != "fake"
        everyone = self._shared and ranks == dist.get_world_size()
        self._latest = latest_call(dist.group.WORLD) if everyone else None
        self._device = mesh.device if isinstance(mesh, AbstractMesh) else mesh_device(mesh)
        policy = options.policy
        chooser = Chooser(policy, options, mesh, self._device) if isinstance(policy, Auto) else None
        self._traces = TraceCache(options, self._device, chooser)
        self._dispatcher = Dispatcher(options, self._traces, compile, check_ranks)

    @checks_arguments()
    @paused_collector()
    def plan(self, *args: P.args, **kwargs: P.kwargs) -> Plan:
        """Returns what a call with these arguments would do. They and buffers may be meta tensors.

        What the step reads of its batch must have real values. Nothing communicates, unless that is sharded
        or the policy is `auto()` on a real mesh: then every rank must call it.
        """
        _refuse_nesting()
        with outside_inference_mode():
            scheduled = self._traces.scheduled(*flatten_parts((args, kwargs)), planning=True)
        if chosen := self._traces.chosen(scheduled):
            plan = replace(
                plan_of(scheduled, self._device, chosen.hardware), policy=chosen.policy, search=chosen.search
            )
        else:
            plan = plan_of(scheduled, self._device, calibrated(self._mesh) or Hardware.nominal(self._device))
        return replace(plan, policy=also_within(plan.policy, scheduled.assignment.model_path))

    @checks_arguments()
    @uninterrupted()
    def verify(self, *args: P.args, **kwargs: P.kwargs) -> Report:
        """Runs the step sharded and on one device, and returns a report that is true if they agree.

        It leaves the arguments, what the step closes over and the generators as they were, and runs no debug
        callback. Every rank must call it, and needs the memory for the whole step.

        >>> import fshard, torch
        >>> step = shard(lambda p, x: x @ p["w"], fshard.make_mesh("cpu", dp=-1), lambda node: None)
        >>> bool(step.verify({"w": torch.eye(2)}, torch.ones(4, 2)))
        True
        """
        comm, latest = self._communicator(), self._latest
        self._latest = None  # its results are not the job's
        try:
            with outside_inference_mode():
                prepare, run = functools.partial(self._prepare, comm), functools.partial(self._run, comm)
                return verify(self._options, comm, (args, kwargs), prepare, run)
        finally:
            self._latest = latest
            self._dispatcher.notice.stop()

    @uninterrupted()
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        comm, arguments = self._communicator(), (args, kwargs)
        try:
            return self._run(comm, self._prepare(comm, arguments), arguments)
        finally:
            self._dispatcher.notice.stop()

    def _communicator(self) -> Communicator:
        _refuse_nesting()
        if isinstance(self._mesh, AbstractMesh):
            raise MeshError(
                f"{self._mesh} has no devices, so the step can only .plan(). Use make_mesh to run it."
            )
        return communicator(self._mesh)

    def _prepare(self, comm: Communicator, arguments: object) -> Prepared:
        with outside_inference_mode():
            return self._dispatcher.prepare(comm, arguments)

    def _run(self, comm: Communicator, prepared: Prepared, arguments: object) -> R:
        entry, items, tensors, fed, seed = prepared
        if self._shared:
            counted_on(comm.disconnect)
        traced, journal = entry.scheduled.traced, None
        objects = locate(arguments, traced.edited) if traced.edited else {}
        if purposes_in(traced.trace):
            journal = Journal(entry.scheduled, comm, entry.executable.sizes)
            results = _journalled(journal, entry, tensors, fed, seed)
        else:
            results = entry(tensors, fed, seed)
        self._dispatcher.notice.stop()
        if self._latest is not None:
            self._latest.note(results, self._check_ranks)
        for position in traced.copied:
            results[position] = copy.copy(results[position])
        for position, item in traced.echoed:
            results[position] = items[item]
        returned, edits = traced.structure.unflatten(results)
        if edits:
            replay(objects, traced.edited, edits)
        result: R = returned
        if journal is not None:
            journal.call_back(result)
        return result


def _journalled(
    journal: Journal, entry: Entry, tensors: list[Tensor], fed: Sequence[Tensor], seed: int
) -> list[Any]:
    """Calls an entry whose program has taps. If that fails, the callbacks before the failure still run."""
    entry.executable.journal = journal
    try:
        return entry(tensors, fed, seed)
    except Exception as error:
        journal.salvage(error)
        raise
    finally:
        entry.executable.journal = None


def _refuse_nesting() -> None:
    if is_tracing() or in_transform():
        raise TraceError(
            "A sharded step was called under grad, vmap or another shard, but no autograd history crosses "
            "its edge. Put the transform inside the function, and shard the outermost one."
        )
