"""Plans on real ranks."""

import pytest
import torch
import torch.nn.functional as F

import fshard
from benchmarks.ours import Trainer
from benchmarks.planning import allocator_peak, hand_written, measured_peak
from benchmarks.workloads import Config, Workload
from support.pool import mesh

WORKLOAD = Workload(Config(width=128, layers=2, vocab=256), rows=4, length=32)


def peaks(label, remat):
    trainer = Trainer(WORKLOAD, mesh(dp=2), hand_written(remat)[label])
    return trainer.plan.peak_bytes, measured_peak(trainer, WORKLOAD)


@pytest.mark.parametrize(("label", "remat"), [("full_shard", True), ("no_shard", False)])
def test_the_peak_is_what_the_allocator_sees(ranks, label, remat):
    predicted, measured = ranks(2).run(peaks, label, remat)[0]
    assert predicted == pytest.approx(measured, rel=0.05)


def peaks_with_a_split_vocabulary(names):
    workload = Workload(Config(width=32, layers=1, vocab=2048), rows=4, length=32)
    policy = fshard.path_policy(dict.fromkeys(names, fshard.Place(dp=fshard.Shard(0))))
    trainer = Trainer(workload, mesh(dp=2), policy)
    assert any("handler" in collective.reason for collective in trainer.plan.collectives)
    return trainer.plan.peak_bytes, measured_peak(trainer, workload)


@pytest.mark.parametrize("names", [["head.weight"], ["head.weight", "embed.weight"]])
def test_the_peak_counts_what_handlers_make(ranks, names):
    predicted, measured = ranks(2).run(peaks_with_a_split_vocabulary, names)[0]
    assert predicted == pytest.approx(measured, rel=0.05)


def peaks_on_a_split_sequence(key_heads, window):
    """Attention's own buffers are most of this step's memory."""

    def loss(params, batch):
        query = (batch["x"] * params["query"]).transpose(1, 2)
        key = (batch["x"][:, :, :key_heads] * params["key"]).transpose(1, 2)
        documents, index = batch["documents"], torch.arange(query.shape[2])
        mask = (index[:, None] >= index) & (index[:, None] - window < index)
        mask = mask & (documents[:, None, :, None] == documents[:, None, None])
        return F.scaled_dot_product_attention(query, key, key, mask, enable_gqa=True).square().mean()

    specs = {1: fshard.Place(cp=fshard.Shard(1))}
    step = fshard.shard(torch.func.grad(loss), mesh(cp=2), lambda node: None, in_specs=specs)
    params = {"query": torch.randn(64), "key": torch.randn(64)}
    batch = {"x": torch.randn(1, 2048, 6, 64), "documents": torch.arange(2048)[None] // 700}
    step(params, batch)
    own_share = batch["x"].nbytes // 2  # the profiler doesn't see what was allocated before it
    return step.plan(params, batch).peak_bytes, own_share + allocator_peak(
        lambda: lambda: step(params, batch)
    )


@pytest.mark.parametrize(("key_heads", "window"), [(2, 2048), (3, 2048), (3, 300)])
def test_the_peak_on_a_split_sequence(ranks, key_heads, window):
    predicted, measured = map(
        max, zip(*ranks(2).run(peaks_on_a_split_sequence, key_heads, window), strict=True)
    )
    assert predicted == pytest.approx(measured, rel=0.1)


def plan_alone_then_calibrated():
    grid = fshard.make_mesh("cpu", calibrated=2)
    step = fshard.shard(lambda p, x: (x @ p["w"]).sum(), grid, lambda node: None)
    arguments = {"w": torch.ones(8, 8)}, torch.ones(3, 8)
    if grid.get_rank() == 1:
        assert step.plan(*arguments).hardware == fshard.Hardware.cpu()
    hardware, plan = fshard.calibrate(grid), step.plan(*arguments)
    assert plan.hardware == hardware
    return plan


def test_one_rank_can_plan_and_all_share_a_calibration(ranks):
    first, second = ranks(2).run(plan_alone_then_calibrated)
    assert first == second
    assert [name for name, _ in first.hardware.axes] == ["calibrated"]
