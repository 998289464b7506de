"""A small functional model with stages, and what tests ask of a pipeline's plan."""

from collections import Counter

import torch
from torch.func import grad_and_value

import fshard
from fshard import Stage, Wrap, optim

WIDTH = 8


def layers(count, width=WIDTH, seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"w": (width, width), "b": (width,)}
    return {
        f"layer{k}": {
            name: torch.randn(shape, generator=generator).double() / 3 for name, shape in shapes.items()
        }
        for k in range(count)
    }


def layer(params, x):
    return x + (x @ params["w"] + params["b"]).tanh()


def loss(params, x):
    for each in params.values():
        x = layer(each, x)
    return x.square().mean()


def rows(count, *sizes, seed=0):
    return torch.randn(count, *sizes, WIDTH, generator=torch.Generator().manual_seed(seed)).double()


def staged(stages, **options):
    """The policy that puts layer k on `stages[k]`, or on none."""
    wraps = (Wrap(**options, stage=None if stage is None else Stage("pp", stage)) for stage in stages)
    return fshard.path_policy({f"layer{k}": wrap for k, wrap in enumerate(wraps)})


OPTIMIZER = optim.chain(optim.clip_by_global_norm(0.5), optim.adamw(1e-2))


def training(loss, microbatches, optimizer=OPTIMIZER, weight=None):
    def train_step(params, state, batch):
        grads, value = fshard.accumulate(grad_and_value(loss), microbatches, weight)(params, batch)
        updates, state = optimizer.update(grads, state, params)
        return optim.apply_updates(params, updates), state, value

    return train_step


def train_alike(fn, mesh, policy, model, batches, optimizer=OPTIMIZER, tolerance=1e-7, **options):
    """Trains a module or a tree sharded and on one device. Returns the plan and the parameters."""
    step = fshard.shard(fn, mesh, policy, donate_argnums=(0, 1), **options)
    params = fshard.distribute(model, mesh, policy, data_axes=options.get("data_axes"))
    expected = fshard.gather(params)
    state, expected_state = optimizer.init(params), optimizer.init(expected)
    for batch in batches:
        params, state, value = step(params, state, batch)
        expected, expected_state, expected_value = fn(expected, expected_state, batch)
        assert type(value) is torch.Tensor
        wanted = expected, expected_state, expected_value
        torch.testing.assert_close(
            fshard.gather((params, state, value)), wanted, atol=tolerance, rtol=tolerance
        )
    return step.plan(params, state, batches[-1]), params


def transfers(plan, smallest=64):
    """Counts the messages that the first position sends and receives, apart from single numbers."""
    on_axis = [c for c in plan.collectives if "pp" in c.axes]
    assert {c.kind for c in on_axis} <= {"send"}, str(plan)
    return Counter(c.what for c in on_axis if c.nbytes >= smallest)
