import warnings

import pytest
import torch
from torch import Tensor

import fshard
from fshard import Partial, Place, Replicate, RuleError, Shard, Strategy, Wrap
from jobs.placements.helpers import assert_matches, example, letters, unwrapped
from support import gathers_the_batch, mesh

aten = torch.ops.aten


def custom_step(axes, over):
    custom = example("custom_rule")
    params, x = custom.make_inputs()
    policy = custom.POLICY if "tp" in axes else lambda node: node.shape is None and Wrap(over=over)
    step = fshard.shard(custom.train_step, mesh(**axes), policy, rules=custom.RULES)
    assert_matches(step(params, x), custom.train_step(params, x))
    plan = step.plan(params, x)
    assert not plan.fallbacks
    return {axis: letters(plan, axis) for axis in axes}


@pytest.mark.parametrize(
    ("size", "axes", "over", "expected"),
    [
        (2, {"tp": 2}, None, {"tp": "RRR"}),
        (4, {"dp": 2, "tp": 2}, None, {"dp": "GSR", "tp": "RRR"}),
        (4, {"replica": 2, "dp": 2}, "dp", {"replica": "RR", "dp": "GSR"}),
    ],
)
def test_custom_ops_with_autograd_stay_split(ranks, size, axes, over, expected):
    assert ranks(size).run(custom_step, axes, over)[0] == expected


def test_the_examples_rules_are_sound():
    custom = example("custom_rule")
    params, x = custom.make_inputs()
    fshard.check_rule(custom.PRODUCT, custom.RULES[custom.PRODUCT], x, params["up"])
    fshard.check_rule(custom.CENTER, custom.center_rule, x)


def numbered_rows(info, axis):
    (x,), (spec,) = info.local_args, info.inputs
    assert len(spec.held[0]) <= 1, spec.held
    return x + spec.offset(0) + torch.arange(len(x))[:, None]


@torch.library.custom_op("placements::number_rows", mutates_args=())
def number_rows(x: Tensor) -> Tensor:
    return x + torch.arange(len(x))[:, None]


number_rows.register_fake(torch.empty_like)


def strided_input(axes, place):
    def fn(_, x):
        return number_rows(x.flatten(0, 1))

    rules = {number_rows: lambda info: [Strategy((Shard(0),), (Shard(0),), numbered_rows)]}
    x = torch.randn(3, 5, 2, dtype=torch.float64)
    step = fshard.shard(fn, mesh(**axes), unwrapped, in_specs={1: place}, rules=rules)
    assert_matches(step({}, x), fn({}, x))


@gathers_the_batch
@pytest.mark.parametrize(
    ("size", "axes", "place"),
    [
        (2, {"tp": 2}, Place(tp=Shard(1))),
        (4, {"dp": 2, "tp": 2}, Place(dp=Shard(0), tp=Shard(1))),
        (4, {"dp": 2, "tp": 2}, Place(dp=Shard(0), tp=Shard(0))),
    ],
)
def test_a_handler_is_given_one_range(ranks, size, axes, place):
    ranks(size).run(strided_input, axes, place)


def planned(fn, place, rules=None):
    step = fshard.shard(fn, fshard.abstract_mesh(tp=2), unwrapped, in_specs={1: place}, rules=rules)
    return step.plan({}, torch.ones(4, 6, 2))


def test_a_users_rule_replaces_ours_and_gets_no_strided_split():
    def fn(_, x):
        return x.flatten(0, 1).sin().sum()

    rows = {aten.sin.default: lambda info: [Strategy((Shard(0),), (Shard(0),))]}
    assert letters(planned(fn, Place(tp=Shard(1))), "tp") == "R"
    assert letters(planned(fn, Place(tp=Shard(0)), rows), "tp") == "R"
    assert letters(planned(fn, Place(tp=Shard(1)), rows), "tp")[0] in "AG"
    assert letters(planned(fn, Place(tp=Shard(0)), {aten.sin.default: lambda info: []}), "tp") == "G"


def test_an_op_without_a_rule_is_decomposed():
    plan = planned(lambda _, x: torch.renorm(x, 2, 0, 1.0), Place(tp=Shard(0)))
    assert not plan.fallbacks
    assert not plan.collectives


def falls_back():
    def fn(_, x):
        return number_rows(x) + number_rows(x.cos())

    step, x = fshard.shard(fn, mesh(dp=2), unwrapped), torch.randn(5, 2, dtype=torch.float64)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_matches(step({}, x), fn({}, x))
    (fallback,), (warning,) = step.plan({}, x).fallbacks, caught
    line = f"test_user_rules.py:{fn.__code__.co_firstlineno + 1}"
    assert fallback.op is torch.ops.placements.number_rows.default
    assert fallback.source.endswith(line)
    assert line in str(warning.message)


def test_a_fallback_is_right_and_is_reported_once(ranks):
    ranks(2).run(falls_back)


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        (Strategy((Shard(0), Replicate()), (Shard(0),)), "one entry for each tensor: 1 here"),
        (Strategy((Shard(0),), ()), "outputs must be a tuple"),
        (Strategy((Shard(3),), (Partial(),)), "no dimension 3"),
    ],
)
def test_a_malformed_strategy_fails_while_planning(strategy, message):
    with pytest.raises(RuleError, match=rf"sin.*f32\[4, 6, 2\].*{message}"):
        planned(lambda _, x: x.sin(), Place(tp=Shard(0)), {aten.sin.default: lambda info: [strategy]})


def wrong_handler():
    strategy = Strategy((Shard(0),), (Shard(0),), lambda info, axis: info.local_args[0][:1])
    step = fshard.shard(
        lambda _, x: x.sin(), mesh(dp=2), unwrapped, rules={aten.sin.default: lambda i: [strategy]}
    )
    with pytest.raises(RuleError, match=r"returned \['f32\[1\]'\].*f32\[2\]"):
        step({}, torch.ones(4))


def test_a_handlers_result_is_checked(ranks):
    ranks(2).run(wrong_handler)
