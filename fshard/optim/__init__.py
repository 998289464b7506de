"""Optimizers as pure functions, in Optax's shape, with `torch.optim`'s defaults and results.

In: trees of gradients, state and parameters. Out: updates and the next state. They are ordinary single-device
code: `shard` traces them with the rest of the step. May import: `manual` and the folders before it.
"""

from fshard.optim.adafactor import AdafactorState, adafactor
from fshard.optim.adam import AdamState, adamw, scale_by_adam
from fshard.optim.adapter import TorchState, from_torch
from fshard.optim.base import Transform, apply_updates, chain, partitioned, stateless
from fshard.optim.finite import LossScaleState, all_finite, apply_if_finite, loss_scale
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
    "AdafactorState",
    "AdamState",
    "LossScaleState",
    "MomentumState",
    "Schedule",
    "StepState",
    "TorchState",
    "Transform",
    "adafactor",
    "adamw",
    "add_decayed_weights",
    "all_finite",
    "apply_if_finite",
    "apply_updates",
    "chain",
    "clip_by_global_norm",
    "constant_schedule",
    "cosine_decay_schedule",
    "descend",
    "exponential_decay",
    "from_torch",
    "global_norm",
    "join_schedules",
    "linear_schedule",
    "loss_scale",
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
