"""`auto()`."""

import re
import sys
from dataclasses import replace

import pytest
import torch
from torch.func import functional_call, grad_and_value

import fshard
from fshard import Hardware, Link, Place, Shard, Wrap, optim
from fshard.planner.search.storage import short_policy
from support import gathers_the_batch
from support.cases import CASES
from support.llama import Config, Llama
from support.pool import mesh

pytest.importorskip("scipy")

# Arithmetic is dear and latency is free, so that even tiny models are worth splitting.
FAST = Link(latency=0, bandwidth=1e9)
TINY = Hardware("tiny", 1e6, 1e6, 1e6, 1e7, 0, FAST, FAST, overlap=0, queued=False)


def matches_one_device(names, axes, hardware):
    placed = 0
    for name in names:
        case = CASES[name]()
        step = fshard.shard(case.step, mesh(**axes), fshard.auto(hardware=hardware), donate_argnums=0)
        placed += "Place" in repr(step.plan(case.params, case.batch).policy)
        ours = theirs = case.params
        for _ in range(2):
            theirs, expected = case.step(theirs, case.batch)
            ours, metrics = step(ours, case.batch)
            torch.testing.assert_close(
                fshard.gather((ours, metrics)), (theirs, expected), rtol=1e-8, atol=1e-8, msg=name
            )
    return placed


@gathers_the_batch
@pytest.mark.slow
def test_every_case_matches_one_device(ranks):
    placed, _ = ranks(2).run(matches_one_device, list(CASES), {"dp": 2}, TINY)
    assert 0 < placed < len(CASES)


def test_a_calibrated_2d_mesh_matches_one_device(ranks):
    ranks(4).run(matches_one_device, list(CASES)[:2], {"dp": 2, "tp": 2}, None)


def trainer(model):
    optimizer = optim.adamw(1e-3)

    def step(params, state, batch):
        grads, loss = grad_and_value(lambda p: functional_call(model, p, batch))(params)
        updates, state = optimizer.update(grads, state, params)
        return optim.apply_updates(params, updates), state, loss

    return step, optimizer


def feeds_back():
    grid, model = mesh(dp=2), Llama(Config(width=32, layers=1, vocab=32, head_dim=8))
    fn, optimizer = trainer(model)
    step, whole = fshard.shard(fn, grid, fshard.auto(hardware=TINY)), dict(model.named_parameters())
    tokens = torch.arange(8).view(2, 4)
    plan = step.plan(whole, optimizer.init(whole), (tokens, tokens))
    params = fshard.distribute(model, grid, plan.policy)
    state, before = optimizer.init(params), repr(fshard.as_dtensors(params)["head.weight"].placements)
    params, state, _ = step(params, state, (tokens, tokens))
    assert repr(fshard.as_dtensors(params)["head.weight"].placements) == before
    assert step.plan(params, state, (tokens, tokens)).policy is plan.policy
    longer = tokens.repeat(8, 4)
    assert step.plan(params, state, (longer, longer)).policy == plan.policy
    return plan


def test_the_ranks_agree_and_the_choice_stands(ranks):
    first, second = ranks(2).run(feeds_back)
    assert first == second


def refuses_together():
    step = fshard.shard(lambda p, x: x @ p["w"], mesh(dp=2), fshard.auto(8, TINY))
    with pytest.raises(fshard.PolicyError, match="smallest peak"):
        step({"w": torch.ones(4, 4)}, torch.ones(4, 4))


def test_a_budget_that_nothing_fits_fails_on_every_rank(ranks):
    ranks(2).run(refuses_together)


def llama_plan(policy, rows=4, length=2048, data_axes=None, **axes):
    with torch.device("meta"):
        model = Llama(Config(width=2048, layers=3, vocab=4096, head_dim=128, rotary=True))
    fn, optimizer = trainer(model)
    params, tokens = (
        dict(model.named_parameters()),
        torch.empty(rows, length, dtype=torch.int64, device="meta"),
    )
    grid = fshard.abstract_mesh("cuda", **axes)
    step = fshard.shard(fn, grid, policy, donate_argnums=(0, 1), data_axes=data_axes)
    return step.plan(params, optimizer.init(params), (tokens, tokens))


def test_it_finds_tensor_parallelism_and_its_policy_reproduces_the_plan():
    plan = llama_plan(fshard.auto(), dp=4, tp=4, data_axes="dp")
    by_output = {f"**.{name}.weight": Place(tp=Shard(0)) for name in ("q", "k", "v", "gate", "up")}
    by_input = {f"**.{name}.weight": Place(tp=Shard(1)) for name in ("o", "down")}
    by_hand = llama_plan(fshard.path_policy({"blocks.*": Wrap(), **by_output, **by_input}), dp=4, tp=4)
    assert plan.step_time <= by_hand.step_time
    assert plan.policy.decisions["blocks.*.attention.q.weight"] == Place(tp=Shard(0))
    again = llama_plan(eval(repr(plan.policy), vars(fshard)), dp=4, tp=4)
    assert (again.collectives, again.peak_bytes, again.step_time) == (
        plan.collectives,
        plan.peak_bytes,
        plan.step_time,
    )


def test_a_budget_buys_only_as_much_remat_as_it_needs():
    free, lean = (
        llama_plan(fshard.path_policy({"blocks.*": Wrap(remat=remat)}), dp=4) for remat in (False, True)
    )
    budget = (free.peak_bytes + 2 * lean.peak_bytes) // 3
    plan = llama_plan(fshard.auto(budget), dp=4, data_axes="dp")
    assert plan.peak_bytes <= budget
    assert any(unit.remat for unit in plan.units)
    assert plan.step_time < lean.step_time


def mlp_plan(policy, rules=None, activation=torch.relu):
    params = {"up": torch.empty(64, 256), "down": torch.empty(256, 64)}
    step = fshard.shard(
        lambda p, x: activation(x @ p["up"]) @ p["down"], fshard.abstract_mesh(tp=2), policy, rules=rules
    )
    return step.plan(params, torch.empty(1, 64))


@torch.library.custom_op("fshard_auto_test::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


twice.register_fake(torch.empty_like)


def test_a_user_rule_opens_up_a_placement():
    request = fshard.auto(hardware=replace(TINY, within_node=Link(1e-4, 1e9)))
    without = mlp_plan(request, activation=twice)
    with_rule = mlp_plan(request, {twice: fshard.einsum_rule("ab->ab")}, twice)
    assert [c.kind for c in with_rule.collectives] == ["all_reduce"]
    assert with_rule.step_time < without.step_time


def test_the_smallest_peak_that_it_reports_can_be_had():
    with pytest.raises(fshard.PolicyError, match=r"fits in 1000 B.*parameters 64\.0 KiB") as caught:
        mlp_plan(fshard.auto(1000))
    smallest = int(re.search(r"\(([\d,]+) bytes\)", str(caught.value))[1].replace(",", ""))
    assert mlp_plan(fshard.auto(smallest)).peak_bytes == smallest


def test_the_time_limit_gives_a_plan_and_says_so():
    with pytest.warns(fshard.FshardWarning, match="time limit"):
        plan = mlp_plan(fshard.auto(time_limit=0))
    assert plan.search.timed_out
    assert "reached its time limit" in str(plan)


def test_a_pattern_is_used_only_where_it_matches_nothing_else():
    wraps = {"a.0": Wrap(remat=True), "a.1": Wrap(), "a.2": Wrap(), "b.0": Wrap(), "b.1": Wrap()}
    policy = short_policy(wraps, [f"{path}.w" for path in (*wraps, "b.norm")])
    assert list(policy.decisions) == ["a.0", "a.*", "b.0", "b.1"]


@pytest.mark.parametrize(
    "options", [{"memory": -1}, {"memory": "8GB"}, {"hardware": "h100"}, {"time_limit": float("nan")}]
)
def test_bad_requests_are_refused(options):
    with pytest.raises(fshard.PolicyError, match=next(iter(options))):
        fshard.auto(**options)


def test_auto_is_no_policy_without_a_step():
    with pytest.raises(fshard.PolicyError, match=r"plan\(\*args\)\.policy"):
        mlp_plan(fshard.or_policy(fshard.auto()))


def test_without_scipy_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy", None)
    with pytest.raises(fshard.PolicyError, match=r"fshard\[auto\]"):
        fshard.auto()
