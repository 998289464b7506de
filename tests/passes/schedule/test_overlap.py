"""Collectives run behind the matrix products that don't depend on them."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.func import functional_call, grad, grad_and_value

import fshard
from fshard import Place, Shard, Wrap, optim
from fshard.passes.schedule.instructions import Gather, Start, Wait
from fshard.passes.schedule.overlap import overlap
from support import mesh
from support.llama import Config, Llama
from support.nccl import as_on_gpus
from tests.passes.schedule.stages import GRADIENTS, calls_of, layers, only

LETTERS = {"all_gather": "G", "reduce_scatter": "S", "all_reduce": "R", "all_to_all": "A"}
OPTIMIZER = optim.sgd(0.1, momentum=0.9)


def setup(sequence_parallel, remat, width=48, layers=2, length=12):
    model = Llama(Config(width=width, layers=layers, vocab=32, head_dim=width // 12)).double()
    if sequence_parallel:
        model.embed.register_forward_hook(lambda module, args, x: fshard.constrain(x, Place(tp=Shard(1))))

    def train(params, state, batch):
        grads, loss = grad_and_value(lambda p: functional_call(model, p, batch))(params)
        updates, state = OPTIMIZER.update(grads, state, params)
        return optim.apply_updates(params, updates), state, loss

    splits = {"q": 0, "k": 0, "v": 0, "gate": 0, "up": 0, "o": 1, "down": 1}
    places = {f"**.{name}.weight": Place(tp=Shard(dim)) for name, dim in splits.items()}
    policy = fshard.path_policy({"blocks.*": Wrap(remat=remat), **places})
    return model, train, policy, tuple(torch.randint(32, (2, 2, length)))


def planned(sequence_parallel=False, remat=False, dp=1):
    with torch.device("meta"):
        model, train, policy, batch = setup(sequence_parallel, remat, width=768, layers=3, length=2048)
    params = dict(model.named_parameters())
    step = fshard.shard(train, fshard.abstract_mesh("cuda", dp=dp, tp=4), policy, donate_argnums=(0, 1))
    return step.plan(params, OPTIMIZER.init(params), batch)


def order(plan, least=1 << 20):
    """The large collectives on tp, each with a dot for every product between its start and its wait."""
    waits = {task.awaits: position for position, task in enumerate(plan.tasks)}
    return " ".join(
        LETTERS[c.kind] + "." * sum(bool(task.flops) for task in plan.tasks[position : waits[position]])
        for position, task in enumerate(plan.tasks)
        for c in task.collectives
        if c.axes == ("tp",) and c.nbytes >= least
    )


def without_overlap():
    return mock.patch("fshard.passes.schedule.overlap.hide_reshards", list)


def test_weight_gradients_hide_the_all_reduce_of_the_input_gradient():
    assert order(planned()) == " ".join(["R R"] * 3 + ["R... R...."] * 3)


def test_a_reduce_scatter_shares_its_cover_with_the_gather_after_it():
    backward = "G. S. G. S.. G.. S. G. S.. G.. S. G. S...."
    assert order(planned(sequence_parallel=True)) == "G S " * 6 + backward


def test_a_recomputed_block_has_its_input_regathered_ahead():
    plan = planned(sequence_parallel=True, remat=True)
    waits = {task.awaits: position for position, task in enumerate(plan.tasks)}
    regathers = [
        plan.tasks[position : waits[position]]
        for position, task in enumerate(plan.tasks)
        if task.collectives and task.phase == "backward" and task.module.endswith("attention.q")
    ]
    assert len(regathers) == 3
    assert all(any(task.flops for task in between) for between in regathers)


@pytest.mark.parametrize("remat", [False, True])
def test_the_first_regather_starts_after_the_loss_and_is_still_hidden(remat):
    plan = planned(remat=remat, dp=2)
    start = next(i for i, task in enumerate(plan.tasks) if any("again" in c.reason for c in task.collectives))
    between = itertools.takewhile(lambda task: task.awaits != start, plan.tasks[start:])
    modules = {task.module[: len("blocks.2")] for task in between if task.flops}
    assert modules == {"blocks.2"}


@pytest.mark.parametrize(
    ("sequence_parallel", "remat", "dp"), [(False, False, 1), (False, True, 2), (True, True, 2)]
)
def test_the_step_is_faster_in_little_more_memory(sequence_parallel, remat, dp):
    plan = planned(sequence_parallel, remat, dp)
    with without_overlap():
        serial = planned(sequence_parallel, remat, dp)
    assert "." not in order(serial)
    assert sorted(map(str, plan.collectives)) == sorted(map(str, serial.collectives))
    assert plan.timeline.exposed < 0.8 * serial.timeline.exposed
    assert plan.peak_bytes <= 1.06 * serial.peak_bytes


def test_a_product_that_would_hold_much_memory_is_not_put_off():
    def fn(params, x):
        return grad(lambda p, x: ((x @ p["up"]).cumsum(0) @ p["down"]).square().sum(), (0, 1))(params, x)

    policy = fshard.path_policy({"up": Place(tp=Shard(1)), "down": Place(tp=Shard(0))})
    step = fshard.shard(fn, fshard.abstract_mesh("cuda", tp=2), policy)

    def plan(hidden):
        params = {"up": torch.empty(8, hidden), "down": torch.empty(hidden, 8)}
        return step.plan(params, torch.empty(1024, 8))

    assert [order(plan(hidden), 1) for hidden in (4, 512)] == ["R R..", "R R."]


def trains(axes, sequence_parallel, remat, on_gpus):
    model, train, policy, batch = setup(sequence_parallel, remat, length=11)
    grid, whole = mesh(**axes), {name: p.detach() for name, p in model.named_parameters()}
    params = fshard.distribute(model, grid, policy)
    state, whole_state = OPTIMIZER.init(params), OPTIMIZER.init(whole)
    step = fshard.shard(train, grid, policy, donate_argnums=(0, 1))
    for _ in range(2):
        with as_on_gpus() if on_gpus else contextlib.nullcontext():
            assert "." in order(step.plan(params, state, batch), 1)
            params, state, loss = step(params, state, batch)
        whole, whole_state, expected = train(whole, whole_state, batch)
        torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(fshard.gather(params), whole, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize(
    ("size", "axes", "sequence_parallel", "remat", "on_gpus"),
    [
        (2, {"tp": 2}, False, True, False),
        (3, {"tp": 3}, True, True, False),
        (3, {"tp": 3}, True, False, True),
        (4, {"dp": 2, "tp": 2}, True, True, True),
    ],
)
def test_training_matches_one_device(ranks, size, axes, sequence_parallel, remat, on_gpus):
    ranks(size).run(trains, axes, sequence_parallel, remat, on_gpus)


def compiled_gradients():
    fn = grad(lambda p, x: ((x @ p["up"]).sin() @ p["down"]).square().sum(), (0, 1))
    policy = fshard.path_policy({"up": Place(tp=Shard(1)), "down": Place(tp=Shard(0))})
    step = fshard.shard(fn, mesh(tp=2), policy, compile=True)
    params, x = (
        {"up": torch.randn(4, 6).double(), "down": torch.randn(6, 4).double()},
        torch.randn(5, 4).double(),
    )
    assert "." in order(step.plan(params, x), 1)
    torch.testing.assert_close(fshard.gather(step(params, x)), fn(params, x))


@pytest.mark.slow
def test_compiled_regions_run_while_a_reshard_is_in_flight(ranks):
    ranks(2).run(compiled_gradients)


def fails_while_a_reshard_is_in_flight():
    def fn(params, x, tokens):
        pending, other = x @ params["w"], x @ params["table"]
        return (F.embedding(tokens, params["table"]) + other + pending.sin()).sum()

    policy = fshard.path_policy({"w": Place(tp=Shard(0))})
    step = fshard.shard(fn, mesh(dp=2, tp=2), policy)
    params, x, tokens = {"w": torch.ones(4, 4), "table": torch.ones(4, 4)}, torch.ones(2, 4), torch.arange(2)
    tasks = step.plan(params, x, tokens).tasks
    start, lookup = (
        next(position for position, task in enumerate(tasks) if chosen(task))
        for chosen in (lambda t: any(c.axes == ("tp",) for c in t.collectives), lambda t: "embed" in t.name)
    )
    assert start < lookup < next(position for position, task in enumerate(tasks) if task.awaits == start)
    with pytest.raises(IndexError if dist.get_rank() >= 2 else fshard.FshardError):
        step(params, x, 9 * tokens)
    torch.testing.assert_close(step(params, x, tokens), fn(params, x, tokens))


def test_the_mesh_survives_a_failure_while_a_reshard_is_in_flight(ranks):
    ranks(4).run(fails_while_a_reshard_is_in_flight)


def halves(policy=None, count=3, width=8, **axes):
    """The order of the units' starts (capitals) and waits."""
    args = calls_of("overlap", GRADIENTS, layers(count, width), torch.empty(4, width), policy=policy, **axes)
    words = []
    for instr in only(overlap(*args), (Start, Wait)):
        whole = instr.action.instr
        letter = "g" if isinstance(whole.action, Gather) else "a" if whole.inputs[0].layout.slot else "s"
        words.append(
            (letter.upper() if isinstance(instr.action, Start) else letter) + whole.action.unit.path[1]
        )
    return " ".join(words)


def test_a_gather_starts_at_the_wait_before_it_and_a_reduction_ends_behind_the_next():
    assert halves() == "G0 g0 G1 g1 G2 g2 S2 G1 S1 s2 g1 S0 s1 s0"


def test_the_sum_over_replicas_starts_as_soon_as_its_shard_is_there():
    order = halves(fshard.path_policy({"*": Wrap(over="shard")}), replica=2, shard=2)
    assert order.endswith("S1 s2 A2 g1 S0 s1 A1 s0 a2 A0 a1 a0")


@pytest.mark.parametrize("width", [8, 2048])
def test_large_reductions_take_turns_with_gathers_on_the_cpu(width):
    backward = halves(count=4, width=width).split("S3")[1].split()
    assert (backward.index("s3") < backward.index("G2")) == (width == 2048)
