"""PyTorch's own ways to train in parallel, each with its best ordinary settings."""

from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    parallelize_module,
)

import fshard
from benchmarks.workloads import COLUMN_SPLIT, ROW_SPLIT, Batch, Step, System, Workload


def fsdp2(workload: Workload, compile_blocks: bool = False, device: str = "cpu") -> Step:
    model, mesh = workload.model(), fshard.make_mesh(device, dp=-1)
    precision = MixedPrecisionPolicy(workload.compute, workload.compute and torch.float32)
    for block in workload.blocks(model):
        if compile_blocks:
            block.compile(dynamic=False)
        fully_shard(block, mesh=mesh, mp_policy=precision)
    fully_shard(model, mesh=mesh, mp_policy=precision)
    return _trainer(workload, model)


def fsdp1(workload: Workload) -> Step:
    model, cpu = workload.model(), torch.device("cpu")
    policy = ModuleWrapPolicy({type(workload.blocks(model)[0])})
    return _trainer(workload, FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=cpu))


def ddp(workload: Workload) -> Step:
    return _trainer(
        workload, nn.parallel.DistributedDataParallel(workload.model(), gradient_as_bucket_view=True)
    )


def tensor_parallel(workload: Workload) -> Step:
    model, mesh = workload.model(), fshard.make_mesh("cpu", tp=-1)
    plan: dict[str, ParallelStyle] = {name: ColwiseParallel() for name in COLUMN_SPLIT}
    plan |= {name: RowwiseParallel() for name in ROW_SPLIT}
    for block in workload.blocks(model):
        parallelize_module(block, mesh, plan)
    return _trainer(workload, model, split_batch=False)


def _trainer(workload: Workload, model: nn.Module, split_batch: bool = True) -> Step:
    # One fused call can't mix DTensors with plain tensors.
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [[p for p in trained if isinstance(p, DTensor) == kind] for kind in (True, False)]
    optimizer = torch.optim.AdamW(
        [{"params": group} for group in groups if group], workload.learning_rate, fused=True
    )
    rank, size = (dist.get_rank(), dist.get_world_size()) if split_batch else (0, 1)

    def step(batch: Batch) -> Tensor:
        loss: Tensor = model(*(part.chunk(size)[rank] for part in batch))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


PEERS: dict[str, System] = {
    "fsdp2": fsdp2,
    "fsdp2-compiled": partial(fsdp2, compile_blocks=True),
    "fsdp1": fsdp1,
    "ddp": ddp,
    "dtensor-tp": tensor_parallel,
}
