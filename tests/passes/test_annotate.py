"""Each op's phase and effect."""

import pytest
import torch
from torch.func import grad

import fshard
from fshard.ir.effects import Effect
from fshard.ir.graph import Phase
from fshard.trees import flatten
from support import mesh

aten = torch.ops.aten
CALLS = []


@torch.library.custom_op("annotate::count", mutates_args=())
def count(x: torch.Tensor) -> torch.Tensor:
    CALLS.append("count")
    return x + len(CALLS)


@torch.library.custom_op("annotate::note", mutates_args=())
def note(x: torch.Tensor) -> None:
    CALLS.append("note")


count.register_fake(torch.empty_like)
note.register_fake(lambda x: None)


def ops_of(fn, *args, **options):
    step = fshard.shard(fn, fshard.abstract_mesh(dp=1), lambda node: None, **options)
    return step._traces.scheduled(*flatten((args, {}))).traced.trace.graph.ops


def loss(params, x):
    return ((x @ params["a"]).tanh() @ params["b"]).sum()


PARAMS, BATCH = {"a": torch.ones(3, 5), "b": torch.ones(5, 7)}, torch.ones(2, 3)


def descend(params, x):
    grads = grad(loss)(params, x)
    return {name: params[name] - 0.1 * grads[name] for name in params}


def test_what_two_gradients_need_is_an_input_gradient():
    def biased(params, x):
        return ((x @ params["a"] + params["bias"]).tanh() @ params["b"]).sum()

    ops = ops_of(grad(biased), PARAMS | {"bias": torch.ones(5)}, BATCH)
    assert {(op.results[0].shape, op.origin.phase) for op in ops if op.target is aten.mm.default} == {
        ((2, 5), Phase.FORWARD),
        ((5, 7), Phase.WEIGHT_GRADIENT),
        ((2, 5), Phase.INPUT_GRADIENT),
        ((3, 5), Phase.WEIGHT_GRADIENT),
    }


def test_an_update_that_a_later_backward_pass_reads_is_part_of_its_forward_pass():
    ops = ops_of(lambda p, x: descend(descend(p, x), x), PARAMS, BATCH)
    phases = [op.origin.phase for op in ops if op.target is aten.sub.Tensor]
    assert phases == [Phase.FORWARD] * 2 + [Phase.UPDATE] * 2


def twice(params, x):
    count(x * 2)
    return count(x) + count(x)


@pytest.mark.parametrize(("ruled", "effects"), [(False, [Effect.UNKNOWN] * 3), (True, [Effect.PURE] * 2)])
def test_a_custom_op_is_pure_only_with_a_rule(ruled, effects):
    rules = {torch.ops.annotate.count.default: fshard.einsum_rule("ab->ab")} if ruled else None
    ops = ops_of(twice, {}, BATCH, rules=rules)
    assert [op.effect for op in ops if "count" in str(op.target)] == effects


@torch.library.custom_op("annotate::attend", mutates_args=())
def attend(x: torch.Tensor, dropout_p: float) -> torch.Tensor:
    return x.clone()


attend.register_fake(lambda x, dropout_p: torch.empty_like(x))


def test_a_custom_op_draws_only_with_a_dropout_rate():
    ops = ops_of(lambda p, x: [attend(x, rate) for rate in (0.0, 0.0, 0.5, 0.5)], {}, BATCH)
    assert [(op.effect, op.origin.salt) for op in ops] == [
        *[(Effect.UNKNOWN, None)] * 2,
        (Effect.DRAWS, 0),
        (Effect.DRAWS, 1),
    ]


def effects_happen_on_every_call():
    def fn(params, x):
        note(x)
        return count(torch.zeros(2)) + 10 * count(torch.zeros(2))

    results = []
    for step in (fn, fshard.shard(fn, mesh(dp=1), lambda node: None)):
        CALLS.clear()
        results.append(([fshard.gather(step({}, BATCH)).tolist() for _ in range(2)], list(CALLS)))
    assert results[0] == results[1]


def test_a_custom_op_is_not_merged_hoisted_or_dropped(ranks):
    ranks(1).run(effects_happen_on_every_call)
