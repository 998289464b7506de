"""fshard with its defaults, donating its state."""

from functools import partial
from typing import Literal
from unittest import mock

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.func import functional_call, grad_and_value

import fshard
from benchmarks.workloads import (
    COLUMN_SPLIT,
    ROW_SPLIT,
    Batch,
    Step,
    System,
    Workload,
    free_weights,
)
from fshard import optim

Params = dict[str, Tensor]


def data_parallel(
    workload: Workload,
    strategy: Literal["full_shard", "shard_grad_op", "no_shard"] = "full_shard",
    compile: bool = False,
    remat: bool = False,
    device: str = "cpu",
) -> Step:
    wrap = fshard.Wrap(strategy, remat=remat)
    policy = fshard.or_policy(
        fshard.path_policy({workload.block_pattern: wrap}),
        lambda node: node.path == "" and fshard.Wrap(strategy),
    )
    return _started(workload, fshard.make_mesh(device, dp=-1), policy, compile)


def without_overlap(workload: Workload) -> Step:
    """Each collective is waited for where it starts, to show what overlap is worth."""
    with mock.patch("fshard.passes.schedule.overlap.split_collectives", list):
        return data_parallel(workload)


def megatron(axis: str) -> dict[str, fshard.Place]:
    """The blocks' projections, split by columns and then by rows."""
    return {
        f"blocks.*.{name}.weight": fshard.Place(**{axis: fshard.Shard(dim)})
        for dim, names in enumerate((COLUMN_SPLIT, ROW_SPLIT))
        for name in names
    }


def tensor_parallel(workload: Workload) -> Step:
    policy = fshard.or_policy(
        fshard.path_policy(megatron("tp")), fshard.path_policy({workload.block_pattern: True})
    )
    return _started(workload, fshard.make_mesh("cpu", tp=-1), policy)


def expert_parallel(workload: Workload) -> Step:
    experts = fshard.hf_ep_policy(workload.model())
    policy = fshard.or_policy(experts, fshard.path_policy({workload.block_pattern: True}))
    return _started(workload, fshard.make_mesh("cpu", ep=-1), policy)


class UnplannedTrainer:
    """Shards a workload's step, and leaves all compilation to its first call. `start` makes its state."""

    def __init__(
        self, workload: Workload, mesh: DeviceMesh, policy: fshard.Policy, compile: bool = False
    ) -> None:
        model, optimizer = workload.model(), optim.adamw(workload.learning_rate)

        def loss_of(params: Params, frozen: Params, batch: Batch) -> Tensor:
            cast = {name: p.to(workload.compute or p.dtype) for name, p in params.items()}
            loss: Tensor = functional_call(model, (cast, frozen), batch)
            return loss

        def train_step(
            params: Params, frozen: Params, state: optim.AdamState, batch: Batch
        ) -> tuple[Params, optim.AdamState, Tensor]:
            grads, loss = grad_and_value(loss_of)(params, frozen, batch)
            updates, state = optimizer.update(grads, state, params)
            return optim.apply_updates(params, updates), state, loss

        self.model, self._optimizer, self._mesh, self._policy = model, optimizer, mesh, policy
        names = mesh.mesh_dim_names or ()
        self._data_axes = names if "ep" in names else None
        self._step = fshard.shard(
            train_step,
            mesh,
            policy,
            data_axes=self._data_axes,
            params_argnums=(0, 1),
            donate_argnums=(0, 2),
            compile=compile,
        )

    def start(self) -> Step:
        params, frozen = _halves(
            fshard.distribute(self.model, self._mesh, self._policy, data_axes=self._data_axes)
        )
        state = self._optimizer.init(params)

        def step(batch: Batch) -> Tensor:
            nonlocal params, state
            params, state, loss = self._step(params, frozen, state, batch)
            return loss

        return step


class Trainer(UnplannedTrainer):
    """Plans the step ahead of its first call, and checks that every op has a rule."""

    def __init__(
        self, workload: Workload, mesh: DeviceMesh, policy: fshard.Policy, compile: bool = False
    ) -> None:
        super().__init__(workload, mesh, policy, compile)
        shapes, frozen = _halves(
            {
                name: torch.empty_like(p, device="meta", requires_grad=p.requires_grad)
                for name, p in self.model.named_parameters()
            }
        )
        self.plan = self._step.plan(shapes, frozen, self._optimizer.init(shapes), workload.batch(0))
        if self.plan.fallbacks:
            raise AssertionError(f"Some ops have no rule, and would run replicated: {self.plan.fallbacks}")
        self._policy = self.plan.policy


def _halves(params: Params) -> tuple[Params, Params]:
    """The parameters that train, and the frozen ones."""
    return fshard.partition(params, lambda path, p: p.requires_grad)


def _started(workload: Workload, mesh: DeviceMesh, policy: fshard.Policy, compile: bool = False) -> Step:
    trainer = Trainer(workload, mesh, policy, compile)
    step = trainer.start()
    free_weights(trainer.model)
    return step


OURS: dict[str, System] = {
    "fshard": data_parallel,
    "fshard-compiled": partial(data_parallel, compile=True),
    "fshard-shard-grad-op": partial(data_parallel, strategy="shard_grad_op"),
    "fshard-no-shard": partial(data_parallel, strategy="no_shard"),
    "fshard-remat": partial(data_parallel, remat=True),
    "fshard-no-overlap": without_overlap,
    "fshard-tp": tensor_parallel,
    "fshard-ep": expert_parallel,
}
