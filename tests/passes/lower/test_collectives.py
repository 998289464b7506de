"""The collectives of `shard_map` start, and are waited for later."""

import torch

import fshard
from examples.ring_attention import SEQUENCE, ring_attention


def test_ring_attention_computes_while_the_next_keys_and_values_travel():
    mesh = fshard.abstract_mesh(cp=4)
    attention = fshard.shard_map(ring_attention, mesh, SEQUENCE, SEQUENCE)
    specs = dict.fromkeys(range(3), SEQUENCE)
    step = fshard.shard(attention, mesh, lambda node: None, params_argnums=(), in_specs=specs)
    tasks = step.plan(*(torch.empty(2, 4, 16, 8, device="meta") for _ in range(3))).tasks
    waits = {task.awaits: position for position, task in enumerate(tasks)}
    behind = [tasks[position : waits[position]] for position, task in enumerate(tasks) if task.collectives]
    assert len(behind) == 6
    assert all(any("bmm" in task.name for task in between) for between in behind)
