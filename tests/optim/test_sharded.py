"""Each optimizer under `shard`, beside its torch.optim twin on one device."""

from collections import Counter
from unittest import mock

import pytest
import torch
from torch.distributed.tensor import DTensor
from torch.func import grad
from torch.testing import assert_close

import fshard
from fshard import Place, Shard, Wrap, optim
from fshard.passes.schedule import FoldedSchedule
from fshard.trees import flatten, tree_leaves
from support import covering, mesh, on_ranks
from support.optimizers import CASES, ours, twin

PLACED = {"*.up": Place(tp=Shard(1)), "*.bias": Place(tp=Shard(0)), "*.down": Place(tp=Shard(0))}
SETUPS = {
    "flat": (3, {"dp": 3}, {"0": Wrap()}),
    "2d": (4, {"dp": 2, "tp": 2}, PLACED | {"0": Wrap()}),
    "rows": (3, {"dp": 3}, {"": Wrap(layout="rows")}),
    "hybrid": (4, {"dp": 2, "tp": 2}, {"": Wrap(over="tp")}),
    "alone": (1, {"dp": 1}, {"": Wrap()}),
}


def problem(case="", dtype=torch.float64, layers=1, width=5):
    torch.manual_seed(0)
    shapes = {"up": (width, 2 * width + 1), "down": (2 * width + 1, width)}
    if case != "Muon":
        shapes |= {"bias": (2 * width + 1,), "stack": (2, width, 3), "gain": ()}
    params = {
        f"{i}.{k}": torch.randn(shape, dtype=dtype) / 3 for i in range(layers) for k, shape in shapes.items()
    }
    return params, torch.randn(20, 12, width, dtype=dtype)


def loss(params, x):
    for i in dict.fromkeys(name.partition(".")[0] for name in params):
        x = x + (x @ params[f"{i}.up"] + params.get(f"{i}.bias", 0)).tanh() @ params[f"{i}.down"]
        if f"{i}.stack" in params:
            x = x + params[f"{i}.gain"] * (x @ params[f"{i}.stack"]).sin().sum((0, 2)).unsqueeze(1)
    return x.square().mean()


def sharded(transform, on, patterns, traces):
    def train_step(params, state, x):
        traces.append(None)
        updates, state = transform.update(grad(loss)(params, x), state, params)
        return optim.apply_updates(params, updates), state

    return fshard.shard(train_step, on, fshard.path_policy(patterns), donate_argnums=(0, 1))


def start(transform, params, setup, traces):
    _, axes, patterns = SETUPS[setup]
    patterns = {key: x for key, x in patterns.items() if key != "*.bias" or "0.bias" in params}
    params = fshard.distribute(params, mesh(**axes), fshard.path_policy(patterns))
    return sharded(transform, mesh(**axes), patterns, traces), params, transform.init(params)


# Muon rounds to bfloat16, in which split products would differ by enough to hide a fault.
@mock.patch.object(torch.Tensor, "bfloat16", lambda x: x.clone())
def largest_difference(case, setup, dtype=torch.float64):
    """Trains for 20 steps. Checks that one trace serves, and that no rank holds all of a matrix's state."""
    (expected, batches), traces = problem(case, dtype), []
    step, params, state = start(ours(case), expected, setup, traces)
    _, step_twin = twin(case, expected)
    large = [x for x in tree_leaves(state) if x.numel() > 11]
    assert setup == "alone" or all(isinstance(x, fshard.FlatShard | DTensor) for x in large)
    for x in batches:
        params, state = step(params, state, x)
        step_twin(grad(loss)(expected, x))
    assert len(traces) == 1
    shaped = [x for x in tree_leaves(state) if x.ndim]
    assert setup == "alone" or all(isinstance(x, fshard.FlatShard | DTensor) for x in shaped)
    return max(float((x - expected[name]).abs().max()) for name, x in fshard.gather(params).items())


@pytest.mark.parametrize(
    ("case", "setup"),
    [
        *((case, "flat") for case in CASES),
        *covering([case for case in CASES if case != "Muon"], ["2d"], one_in=6),
        ("Muon", "2d"),
        *(("adafactor", setup) for setup in ("2d", "rows", "hybrid", "alone")),
        *covering(["Rprop", "Adafactor"], ["rows", "hybrid"], one_in=3),
    ],
)
def test_twenty_steps_follow_torch(ranks, case, setup):
    assert max(ranks(SETUPS[setup][0]).run(largest_difference, case, setup)) < 1e-9


def everything():
    """An optimizer with every new kind of state."""
    others = optim.partitioned(lambda path, p: "down" in path, ours("Adafactor"), ours("NAdam"))
    each = optim.partitioned(lambda path, p: "up" in path or "stack" in path, ours("adafactor"), others)
    return optim.loss_scale(optim.chain(optim.clip_by_global_norm(1.0), each), 1.0, growth_interval=2)


def train(setup, folder, resume):
    params, batches = problem()
    step, *carried = start(everything(), params, setup, [])
    if resume:
        carried = fshard.load(folder, carried)
    for index in range(3 * resume, 6):
        if index == 3 and not resume:
            fshard.save(folder, list(carried))
        carried = step(*carried, batches[index])
    return fshard.gather(carried)


def test_training_goes_on_the_same_on_another_mesh(ranks, tmp_path):
    expected = ranks(3).run(train, "flat", tmp_path, False)[0]
    found = ranks(4).run(train, "2d", tmp_path, True)[0]
    assert_close(tree_leaves(found), tree_leaves(expected), rtol=1e-6, atol=1e-9)


@on_ranks(3)
def test_adafactor_takes_gradients_as_arguments():
    (expected, batches), traces, transform = problem("Muon"), [], ours("adafactor")
    policy = fshard.path_policy({"": Wrap()})

    def apply(params, state, grads):
        traces.append(None)
        updates, state = transform.update(grads, state, params)
        return optim.apply_updates(params, updates), state

    step, params = fshard.shard(apply, mesh(dp=3), policy), fshard.distribute(expected, mesh(dp=3), policy)
    state, (_, step_twin) = transform.init(params), twin("adafactor", expected)
    for x in batches[:2]:
        grads = grad(loss)(expected, x)
        params, state = step(params, state, fshard.distribute(grads, mesh(dp=3), policy))
        step_twin(grads)
    assert_close(fshard.gather(params), expected, rtol=1e-12, atol=1e-12)
    assert len(traces) == 1


RATE = {"value": 1.0}


class Tunable(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.sub_(RATE["value"])


@on_ranks(2)
def test_python_state_that_a_class_reads_counts():
    transform = optim.from_torch(Tunable)
    step = fshard.shard(lambda p, s: transform.update(p, s, p)[0], mesh(dp=2), lambda node: None)
    params = {"w": torch.zeros(4)}
    for RATE["value"] in (1.0, 3.0):
        assert fshard.gather(step(params, transform.init(params)))["w"].tolist() == [-RATE["value"]] * 4


def planned(transform, layers, width=5):
    params, batches = problem("Muon", torch.float32, layers, width)
    params = {name: p.to("meta") for name, p in params.items()}
    args = params, transform.init(params), batches[0].to("meta")
    return sharded(transform, fshard.abstract_mesh(dp=4), {"*": Wrap()}, []), args


def added_collectives(transform):
    """Returns the collectives that a step of two layers has beyond those that it has with plain SGD."""
    plans = (step.plan(*args) for step, args in (planned(each, 2, 16) for each in (transform, optim.sgd())))
    found, plain = (Counter((c.kind, c.nbytes) for c in plan.collectives) for plan in plans)
    assert not plain - found
    return dict(found - plain)


@pytest.mark.parametrize("case", ["SGD", "Adam", "RAdam", "Rprop"])
def test_an_elementwise_optimizer_adds_no_collective(case):
    assert not added_collectives(ours(case))


def test_a_check_of_the_gradients_costs_one_number():
    assert added_collectives(optim.apply_if_finite(optim.adamw())) == {("all_reduce", 4): 1}
    clipped = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw())
    assert added_collectives(optim.loss_scale(clipped)) == {("all_reduce", 8): 1}


def test_adafactor_sends_only_rows_and_columns_means():
    vectors = {(kind, 4 * size): 4 for kind in ("reduce_scatter", "all_gather") for size in (16, 33)}
    assert added_collectives(optim.adafactor()) == vectors | {("all_reduce", 32): 1, ("all_reduce", 16): 1}
    assert max(nbytes for _, nbytes in added_collectives(ours("Adafactor"))) < 4 * 16 * 33


@pytest.mark.parametrize("case", ["scaled", "Adam"])
def test_a_deep_stack_folds(case):
    clipped = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw() if case == "scaled" else ours(case))
    step, args = planned(optim.loss_scale(clipped) if case == "scaled" else clipped, 12)
    assert isinstance(step._traces.scheduled(*flatten((args, {}))).schedule, FoldedSchedule)
