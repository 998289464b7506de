"""The collectives and the local work of a Llama's step: right numbers could hide waste."""

from collections import Counter

import pytest
import torch
from torch.func import functional_call, grad_and_value

import fshard
from fshard import optim
from fshard.compat.bindings import fused_adamw
from fshard.passes.lower import lower
from fshard.passes.lower.memory import lifetimes
from fshard.passes.lower.updates import Tiled
from fshard.trees import flatten
from support import covering, mesh
from support.llama import Block, Config, Llama

LAYERS = 3
OPTIMIZERS = {
    "adamw": lambda: optim.adamw(1e-2),
    "masked, scheduled": lambda: optim.adamw(
        lambda step: 1e-2 / (1 + step.double()), mask=lambda path, p: p.ndim > 1
    ),
    "clipped": lambda: optim.chain(optim.clip_by_global_norm(0.1), optim.adamw(1e-2)),
    "sgd": lambda: optim.sgd(0.1, momentum=0.9),
}


def setup(optimizer, wrap=fshard.Wrap(), layers=LAYERS, frozen=(), length=8):
    torch.manual_seed(0)
    model = Llama(Config(width=32, layers=layers, vocab=50, head_dim=16)).double()
    for name, p in model.named_parameters():
        p.requires_grad_(not any(part in name for part in frozen))

    def train(params, state, batch):
        live, rest = fshard.partition(params, lambda path, p: p.requires_grad)
        grads, loss = grad_and_value(lambda p: functional_call(model, p | rest, batch))(live)
        updates, state = optimizer.update(grads, state, live)
        return params | optim.apply_updates(live, updates), state, loss

    params = dict(model.named_parameters())
    state = optimizer.init({name: p for name, p in params.items() if p.requires_grad})
    batch = tuple(torch.randint(50, (2, 6, length)))
    policy = fshard.or_policy(fshard.ModuleWrapPolicy({Block}, wrap), lambda node: not node.path and wrap)
    return model, train, policy, (params, state, batch)


def planned(optimizer, *args, **kwargs):
    _, train, policy, arguments = setup(optimizer, *args, **kwargs)
    step = fshard.shard(train, fshard.abstract_mesh(dp=2), policy, donate_argnums=(0, 1))
    scheduled = step._traces.scheduled(*flatten((arguments, {})))
    return step.plan(*arguments), lower(scheduled.schedule, (1,))


def short(plan):
    return [f"{c.kind} {'' if c.unit is None else c.unit or 'root'}".strip() for c in plan.collectives]


def test_full_shard_regathers_all_but_the_last_block_and_prefetches():
    assert short(planned(optim.adamw())[0]) == [
        "all_gather root",
        "all_gather blocks.0",
        "all_gather blocks.1",
        "all_gather blocks.2",
        "all_reduce",
        "all_gather blocks.1",
        "reduce_scatter blocks.2",
        "all_gather blocks.0",
        "reduce_scatter blocks.1",
        "reduce_scatter blocks.0",
        "reduce_scatter root",
    ]


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("shard_grad_op", {"all_gather": LAYERS + 1, "reduce_scatter": LAYERS + 1, "all_reduce": 1}),
        ("no_shard", {"all_reduce": LAYERS + 2}),
    ],
)
def test_other_strategies(strategy, expected):
    plan, _ = planned(optim.adamw(), fshard.Wrap(strategy))
    assert Counter(c.kind for c in plan.collectives) == expected


def test_clipping_costs_one_small_all_reduce():
    plain, clipped = (planned(OPTIMIZERS[name]())[0] for name in ("adamw", "clipped"))
    assert Counter(short(clipped)) - Counter(short(plain)) == {"all_reduce": 1}
    assert all(c.nbytes <= 16 for c in clipped.collectives if c.kind == "all_reduce")


@pytest.mark.parametrize("strategy", ["full_shard", "shard_grad_op"])
def test_frozen_leaves_are_gathered_with_their_unit_but_never_reduced(strategy):
    whole, _ = planned(optim.adamw(), fshard.Wrap(strategy))
    partial, _ = planned(optim.adamw(), fshard.Wrap(strategy), frozen=("mlp.",))
    assert sorted(short(partial)) == sorted(short(whole))
    reduced = {c.nbytes for c in partial.collectives if c.kind == "reduce_scatter" and c.unit}
    assert reduced == {8 * (4 * 32 * 32 + 2 * 32)}


@pytest.mark.parametrize(("name", "per_unit"), [("adamw", 1), ("masked, scheduled", 2), ("sgd", 1)])
def test_each_unit_is_updated_in_place_by_one_kernel_as_soon_as_it_is_reduced(name, per_unit):
    _, program = planned(OPTIMIZERS[name]())
    kernels = [i for i, call in enumerate(program.calls) if isinstance(call.fn, Tiled)]
    assert len(kernels) == per_unit * (LAYERS + 1)
    assert len(program.overwrites) == (2 if name == "sgd" else 3) * (LAYERS + 1)
    assert kernels[0] < max(i for i, call in enumerate(program.calls) if call.fn is torch.ops.aten.mm.default)
    if name != "sgd":
        assert all([call.fn for call in program.calls[i].fn.body.calls] == [fused_adamw] for i in kernels)


def peak(program, chosen):
    spans = [(span, var.nbytes) for var, span in lifetimes(program).items() if chosen(var)]
    return max(sum(n for (first, last), n in spans if first <= i <= last) for i in range(len(program.calls)))


def buffer_peak(layers, strategy):
    _, program = planned(optim.adamw(), fshard.Wrap(strategy), layers)
    scratch = {call.outs[0] for call in program.calls if call.effect == "scratch"}
    return peak(program, scratch.__contains__)


def test_under_full_shard_buffers_do_not_grow_with_depth():
    assert buffer_peak(4, "full_shard") == buffer_peak(7, "full_shard") < buffer_peak(7, "shard_grad_op")


def test_remat_keeps_few_activations_and_shares_the_regather():
    peaks = []
    for remat in (False, True):
        wrap = fshard.Wrap(remat=remat)
        plan, program = planned(optim.adamw(), wrap, layers=8, length=64)
        others = {*program.inputs, *(call.outs[0] for call in program.calls if call.effect == "scratch")}
        peaks.append(peak(program, lambda var, others=others: var not in others))
        assert Counter(c.kind for c in plan.collectives)["all_gather"] == 2 * 8
    assert peaks[1] < 0.3 * peaks[0]


def train_beside_one_device(name, size, wrap, donate, compile=False):
    optimizer = OPTIMIZERS[name]()
    model, train, policy, (expected, expected_state, batch) = setup(
        optimizer, wrap, layers=2, frozen=("mlp.up",)
    )
    step = fshard.shard(
        train, mesh(dp=size), policy, donate_argnums=(0, 1) if donate else (), compile=compile
    )
    params = fshard.distribute(model, mesh(dp=size), policy)
    state = optimizer.init({name: p for name, p in params.items() if p.requires_grad})
    for _ in range(3):
        expected, expected_state, expected_loss = train(expected, expected_state, batch)
        params, state, loss = step(params, state, batch)
        assert type(loss) is torch.Tensor
        torch.testing.assert_close(loss, expected_loss)
    torch.testing.assert_close(
        fshard.gather((params, state)), (expected, expected_state), rtol=1e-8, atol=1e-8
    )
    assert [p.requires_grad for p in params.values()] == [p.requires_grad for p in model.parameters()]
    return step, (params, state, batch)


def trains(*args):
    train_beside_one_device(*args)


SETTINGS = {
    "one rank": (1, fshard.Wrap(), True),
    "no_shard": (2, fshard.Wrap("no_shard"), True),
    "rows": (2, fshard.Wrap(layout="rows"), True),
    "remat": (3, fshard.Wrap(remat=True), True),
    "shard_grad_op": (4, fshard.Wrap("shard_grad_op"), False),
}


@pytest.mark.parametrize(("setting", "name"), covering(SETTINGS, OPTIMIZERS))
def test_training_matches_one_device(ranks, setting, name):
    size, wrap, donate = SETTINGS[setting]
    ranks(size).run(trains, name, size, wrap, donate)


def profiled_names(compile):
    step, arguments = train_beside_one_device("sgd" if compile else "adamw", 2, fshard.Wrap(), True, compile)
    with torch.profiler.profile(acc_events=True) as profile:
        step(*arguments)
    return [event.name for event in sorted(profile.events(), key=lambda event: event.time_range.start)]


def test_a_profile_names_units_and_collectives(ranks):
    names = ranks(2).run(profiled_names, False)[0]
    for name in (
        "blocks.0 forward",
        "blocks.1 backward",
        "start all_gather of blocks.0",
        "update of the root",
    ):
        assert f"fshard: {name}" in names
    assert "fshard: wait for reduce_scatter of blocks.1" in names


@pytest.mark.slow
def test_compiling_keeps_the_values_and_the_order_of_collectives(ranks):
    eager, compiled = (ranks(2).run(profiled_names, flag, timeout=600)[0] for flag in (False, True))
    starts = [[name for name in names if name.startswith("fshard: start")] for names in (eager, compiled)]
    assert starts[0] == starts[1] != []
    assert "aten::silu" in eager
    assert "aten::silu" not in compiled
