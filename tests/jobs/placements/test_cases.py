import pytest

import fshard
from fshard import Wrap
from jobs.placements.helpers import assert_matches, case_policy, letters
from support import covering, gathers_the_batch, mesh
from support.cases import CASES

SETTINGS = {
    "tp3": (3, {"tp": 3}, Wrap()),
    "dp2-tp2": (4, {"dp": 2, "tp": 2}, Wrap()),
    "rows-tp": (4, {"dp": 2, "tp": 2}, Wrap(layout="rows")),
    "rows": (3, {"dp": 3}, Wrap(layout="rows")),
    "hsdp": (4, {"replica": 2, "dp": 2}, Wrap(over="dp")),
    "tp2": (2, {"tp": 2}, Wrap()),
}


def two_steps(name, axes, wrap):
    case = CASES[name]()
    step = fshard.shard(case.step, mesh(**axes), case_policy(case, axes, wrap), donate_argnums=0)
    params, whole = case.params, CASES[name]().params
    for _ in range(2):
        whole, expected = case.step(whole, case.batch)
        params, metrics = step(params, case.batch)
        assert_matches((params, metrics), (whole, expected))


# Each case is split three ways, and two ways beside dp. It also has one unit in rows and one that is flat.
@gathers_the_batch
@pytest.mark.parametrize(
    ("setting", "name"), [*(("tp3", name) for name in CASES), *covering([*SETTINGS][1:], CASES)]
)
def test_case_matches_one_device(ranks, setting, name):
    size, axes, wrap = SETTINGS[setting]
    ranks(size).run(two_steps, name, axes, wrap)


@pytest.mark.slow
def test_cases_match_on_three_axes(ranks):
    pool = ranks(8)
    for name in ("tied_embedding_and_head", "uneven_sizes", "global_norm_clipping", "three_heads"):
        pool.run(two_steps, name, {"replica": 2, "dp": 2, "tp": 2}, Wrap(over="dp"))
    pool.close()


def plan_of(name, **axes):
    case = CASES[name]()
    placed = case_policy(case, axes)
    step = fshard.shard(case.step, fshard.abstract_mesh(**axes), lambda n: n.shape is not None and placed(n))
    return step.plan(case.params, case.batch)


@pytest.mark.parametrize("name", sorted(set(CASES) - {"sorted_running_sums"}))
def test_data_parallel_plans_move_only_the_unit_and_small_sums(name):
    plan = plan_of(name, dp=2)
    assert letters(plan, "dp").replace("R", "") == "GS"
    assert all(c.nbytes <= 8 * 20 for c in plan.collectives if c.kind == "all_reduce")
    assert not plan.fallbacks


@pytest.mark.parametrize(
    ("name", "axis", "expected"),
    [
        ("batch_norm_statistics", "dp", "GRRRS"),  # the mean, the variance, and both sums of the backward
        ("global_norm_clipping", "dp", "GSRR"),  # all the squares with the loss, then all the maxima
        ("adamw_with_selective_decay", "tp", "R"),
        ("bias_after_split_contraction", "tp", "RRR"),
        ("channel_split_convolutions", "tp", "R"),
        ("complex_rotary_positions", "tp", "R"),
        ("padding_row_in_split_vocabulary", "tp", "R"),
    ],
)
def test_collectives(name, axis, expected):
    assert letters(plan_of(name, **{axis: 2}), axis) == expected


def test_heads_that_do_not_divide_are_recut_and_never_gathered():
    plan = plan_of("three_heads", tp=2)
    assert letters(plan, "tp") == "AAAARAAAA"
    assert str(plan.collectives[0]) == "all_to_all f64[24, 12@tp] -> f64[24, 12@tp(8,4)]"
