import pytest
import torch
from torch.func import grad

import fshard
from fshard import Place, Shard, Wrap, optim
from fshard.passes.lower import lower
from fshard.trees import flatten
from support import mesh

OPTIMIZER = optim.muon(0.02)
CASES = {
    "flat": ({"dp": 4}, {"*": Wrap()}),
    "rows": ({"dp": 4}, {"": Wrap(layout="rows")}),
    "no_shard": ({"dp": 4}, {"": Wrap("no_shard")}),
    "2d": ({"dp": 2, "tp": 2}, {"*.up": Place(tp=Shard(1)), "*.down": Place(tp=Shard(0))}),
}


def problem(layers):
    torch.manual_seed(0)
    params = {str(i): {"up": torch.randn(8, 16) / 3, "down": torch.randn(16, 8) / 4} for i in range(layers)}
    return params, torch.randn(32, 8)


def loss(params, x):
    for layer in params.values():
        x = x + (x @ layer["up"]).tanh() @ layer["down"]
    return x.square().mean()


def train_step(params, state, x):
    updates, state = OPTIMIZER.update(grad(loss)(params, x), state, params)
    return optim.apply_updates(params, updates), state


def train(case):
    axes, patterns = CASES[case]
    (params, x), policy = problem(3), fshard.path_policy(patterns)
    params = fshard.distribute(params, mesh(**axes), policy)
    step, state = fshard.shard(train_step, mesh(**axes), policy), OPTIMIZER.init(params)
    for _ in range(2):
        params, state = step(params, state, x)
    return fshard.gather(params)


@pytest.mark.parametrize("case", CASES)
def test_values_match_torch(ranks, case):
    params, x = problem(3)
    reference = torch.optim.Muon([p.requires_grad_() for p in flatten(params)[0]], lr=0.02)
    for _ in range(2):
        reference.zero_grad()
        loss(params, x).backward()
        reference.step()
    torch.testing.assert_close(ranks(4).run(train, case)[3], params, rtol=0, atol=2e-3)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("layers", [3, 8])
def test_each_matrix_is_orthogonalised_once(case, layers):
    axes, patterns = CASES[case]
    params, x = problem(layers)
    step = fshard.shard(train_step, fshard.abstract_mesh(**axes), fshard.path_policy(patterns))
    schedule = step._traces.scheduled(*flatten(((params, OPTIMIZER.init(params), x), {}))).schedule
    products = [
        sum(call.outs[0].shape[0] for call in lower(schedule, coords).calls if "bmm" in str(call.fn))
        for coords in schedule.mesh.peers(range(len(axes)), schedule.mesh.origin)
    ]
    per_layer = 2 * 5 * 3
    assert sum(products) == layers * per_layer
    assert max(products) == -(-layers // 4) * per_layer
