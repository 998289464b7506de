"""Optimizers as pure functions, in Optax's shape, with `torch.optim`'s defaults and results.

In: trees of gradients, state and parameters. Out: updates and the next state. They are ordinary single-device
code: `shard` traces them with the rest of the step. May import: `manual` and the folders before it.
"""

from fshard.optim.adam import AdamState, adamw, scale_by_adam
from fshard.optim.base import Transform, apply_updates, chain, partitioned, stateless
from fshard.optim.momentum import MomentumState, sgd, trace
from fshard.optim.muon import muon, orthogonalize, scale_by_muon
from fshard.optim.scaling import (
    StepState,
    add_decayed_weights,
    clip_by_global_norm,
    descend,
    global_norm,
    scale,
    scale_by_learning_rate,
)
from fshard.optim.schedules import (
    Schedule,
    constant_schedule,
    cosine_decay_schedule,
    exponential_decay,
    join_schedules,
    linear_schedule,
    warmup_cosine_decay_schedule,
)

__all__ = [
    "AdamState",
    "MomentumState",
    "Schedule",
    "StepState",
    "Transform",
    "adamw",
    "add_decayed_weights",
    "apply_updates",
    "chain",
    "clip_by_global_norm",
    "constant_schedule",
    "cosine_decay_schedule",
    "descend",
    "exponential_decay",
    "global_norm",
    "join_schedules",
    "linear_schedule",
    "muon",
    "orthogonalize",
    "partitioned",
    "scale",
    "scale_by_adam",
    "scale_by_learning_rate",
    "scale_by_muon",
    "sgd",
    "stateless",
    "trace",
    "warmup_cosine_decay_schedule",
]
