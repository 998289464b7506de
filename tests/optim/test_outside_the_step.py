"""A torch.optim optimizer, a scheduler and torch's clipping on sharded parameters, as the manual has them."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad
from torch.testing import assert_close

import fshard
from fshard import Place, Shard, Wrap
from support import mesh

SETUPS = {
    "flat": ({"dp": 3}, {"0": Wrap()}),
    "2d": ({"dp": 2, "tp": 2}, {"0.weight": Place(tp=Shard(0)), "2.weight": Place(tp=Shard(1))}),
    "rows": ({"dp": 3}, {"": Wrap(layout="rows")}),
}


def train(setup, make, order, folder=None, resume=False):
    """Takes steps 0 to 5, or resumes at 3. With no setup, it is plain torch on one device."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3)).double()
    params, batches = dict(model.named_parameters()), torch.randn(6, 12, 5).double()
    gradients = grad(lambda params, x: functional_call(model, params, x).square().mean())
    if setup:
        on, policy = mesh(**SETUPS[setup][0]), fshard.path_policy(SETUPS[setup][1])
        params, gradients = fshard.distribute(model, on, policy), fshard.shard(gradients, on, policy)
    optimizer = make(params.values(), lr=0.1)
    scheduler, norms = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8), []

    def everything():
        return {"params": params, "optimizer": optimizer.state_dict(), "scheduler": scheduler.state_dict()}

    if resume:
        for p in params.values():
            p.grad = torch.zeros_like(p)
        optimizer.step()
        run = fshard.load(folder, everything())
        optimizer.load_state_dict(run["optimizer"])
        scheduler.load_state_dict(run["scheduler"])
        with torch.no_grad():
            for name, p in params.items():
                p.copy_(run["params"][name])
    for index in range(3 * resume, 6):
        if index == 3 and folder and not resume:
            fshard.save(folder, everything())
        for name, gradient in gradients(params, batches[index]).items():
            params[name].grad = gradient.detach()
        norms.append(float(fshard.gather(nn.utils.clip_grad_norm_(params.values(), 0.05, order))))
        optimizer.step()
        scheduler.step()
    return {name: p.detach() for name, p in fshard.gather(params).items()}, norms[-3:]


@pytest.mark.parametrize(
    ("saved", "resumed", "make", "order"),
    [
        ("flat", "2d", partial(torch.optim.AdamW, fused=True), 2.0),
        ("rows", "flat", partial(torch.optim.SGD, momentum=0.9), torch.inf),
    ],
)
def test_training_and_resuming_on_another_mesh_match_one_device(ranks, tmp_path, saved, resumed, make, order):
    expected = train(None, make, order)
    for setup, resume in ((saved, False), (resumed, True)):
        for found in ranks(4 if setup == "2d" else 3).run(train, setup, make, order, tmp_path, resume):
            assert_close(found, expected)
