"""Optimizers in the styles that third parties write, and the torch.optim twins of fshard's."""

import math
from functools import partial

import torch
from torch.optim import Optimizer, lr_scheduler

from fshard import optim


class OldAdam(Optimizer):
    """Counts in a Python int, uses `math` and `.data`, and changes a copy of the rate in place."""

    def __init__(self, params, lr=1e-2):
        super().__init__(params, {"lr": lr})

    def step(self, closure=None):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state, grad = self.state[p], p.grad.data
                if not state:
                    state["step"], state["m"], state["v"] = 0, torch.zeros_like(p), torch.zeros_like(p)
                state["step"] += 1
                state["m"].mul_(0.9).add_(grad, alpha=0.1)
                state["v"] = 0.99 * state["v"] + 0.01 * grad**2
                size = group["lr"]
                size *= math.sqrt(1 - 0.99 ** state["step"]) / (1 - 0.9 ** state["step"])
                size *= min(1.0, state["step"] / 4)
                p.data.addcdiv_(state["m"], state["v"].sqrt() + 1e-8, value=-size)
                if state["step"] % 3 == 0:
                    p.data.mul_(1 - group["lr"])


class Anchored(torch.optim.SGD):
    """Scales by the norm of all the gradients, and pulls each parameter back to where it started."""

    @torch.no_grad()
    def step(self, closure=None):
        params = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        norm = sum(p.grad.square().sum() for p in params).sqrt().item()
        for p in params:
            start = self.state[p].setdefault("start", p.clone())
            p.grad.div_(max(norm, 0.5)).add_(p - start, alpha=0.1)
        super().step()


SCHEDULE = optim.warmup_cosine_decay_schedule(0.002, 0.02, 3, 25)
T = torch.optim
CASES = {
    "SGD": (T.SGD, {"lr": 0.05, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    "SGD-nesterov": (T.SGD, {"lr": SCHEDULE, "momentum": 0.9, "nesterov": True, "fused": True}),
    "SGD-plain": (T.SGD, {"maximize": True}),
    "Adam": (T.Adam, {"lr": SCHEDULE, "amsgrad": True, "weight_decay": 0.1, "foreach": True}),
    "AdamW": (T.AdamW, {"lr": 0.01, "maximize": True, "capturable": True}),
    "Adamax": (T.Adamax, {"lr": SCHEDULE, "weight_decay": 0.1}),
    "Adadelta": (T.Adadelta, {"weight_decay": 0.1}),
    "Adagrad": (T.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.3, "fused": True}),
    "NAdam": (T.NAdam, {"lr": SCHEDULE, "weight_decay": 0.1, "decoupled_weight_decay": True}),
    "RAdam": (T.RAdam, {"lr": 0.02}),
    "RMSprop": (T.RMSprop, {"lr": 0.002, "centered": True, "momentum": 0.5}),
    "Rprop": (T.Rprop, {"lr": SCHEDULE}),
    "ASGD": (T.ASGD, {"lr": SCHEDULE, "t0": 3, "lambd": 0.1}),
    "Adafactor": (T.Adafactor, {"lr": 0.3, "weight_decay": 0.1}),
    "Muon": (T.Muon, {"lr": SCHEDULE}),
    "OldAdam": (OldAdam, {"lr": SCHEDULE}),
    "Anchored": (Anchored, {"lr": 0.05, "momentum": 0.5}),
    "adafactor": (T.Adafactor, {"lr": 0.3, "weight_decay": 0.1, "d": 1.1, "eps": (1e-3, 0.4)}),
    "adafactor-scheduled": (T.Adafactor, {"lr": SCHEDULE}),
}


def ours(case):
    """Returns a case's transformation. Those in lower case are fshard's own."""
    cls, options = CASES[case]
    return (optim.adafactor if case.islower() else partial(optim.from_torch, cls))(**options)


def twin(case, params, **changes):
    """Returns torch's optimizer, and a function that steps it and its schedule on a dict of gradients."""
    cls, options = CASES[case]
    options = {key: x for key, x in options.items() if key not in ("capturable", "fused")} | changes
    schedule = options["lr"] if callable(options.get("lr")) else None
    optimizer = cls(list(params.values()), **options | ({"lr": 1.0} if schedule else {}))
    scheduler = schedule and lr_scheduler.LambdaLR(optimizer, lambda count: float(schedule(count)))

    def step(grads):
        for name, p in params.items():
            p.grad = None if grads[name] is None else grads[name].clone()
        optimizer.step()
        if scheduler:
            scheduler.step()

    return optimizer, step
