"""Mixed precision written in the step: narrow gathers, wide masters."""

import pytest
import torch
from torch.func import grad

import fshard
from support import mesh
from tests.jobs.models import small
from tests.jobs.models.checks import assert_matches


def nbytes(plan, kind):
    return sum(c.nbytes for c in plan.collectives if c.kind == kind and c.unit is not None)


def train_narrow(how, reduce_dtype):
    loss_of, params = small.build(dtype=torch.float32)

    def policy(node):
        return fshard.Wrap(reduce_dtype=reduce_dtype) if node.type in (small.Block, small.Model) else None

    def narrow_loss(params, tokens):
        if how == "cast":
            return loss_of({name: p.bfloat16() for name, p in params.items()}, tokens)
        if how == "ambient":
            return loss_of(params, tokens)
        with torch.autocast("cpu", torch.bfloat16):
            return loss_of(params, tokens)

    batch, step = small.tokens(6), fshard.shard(grad(narrow_loss), mesh(dp=2), policy)
    wide = fshard.shard(grad(loss_of), mesh(dp=2), small.BLOCKS).plan(params, batch)
    with torch.autocast("cpu", torch.bfloat16, enabled=how == "ambient"):
        grads, expected, plan = (
            step(params, batch),
            grad(narrow_loss)(params, batch),
            step.plan(params, batch),
        )
    assert_matches(grads, expected, 0.01)
    assert {g.dtype for g in grads.values()} == {torch.float32}
    # Autocast leaves norms and embeddings in float32.
    assert nbytes(plan, "all_gather") <= nbytes(wide, "all_gather") * (0.55 if how == "cast" else 0.65), str(
        plan
    )
    share = nbytes(plan, "reduce_scatter") / nbytes(wide, "reduce_scatter")
    assert share == pytest.approx(0.5 if reduce_dtype else 1, abs=0.05)
    if how == "ambient":
        assert_matches(step(params, batch), grad(loss_of)(params, batch), 1e-5)


@pytest.mark.parametrize(
    ("how", "reduce_dtype"), [("cast", None), ("cast", torch.bfloat16), ("autocast", None), ("ambient", None)]
)
def test_weights_are_gathered_narrow_and_reduced_as_asked(ranks, how, reduce_dtype):
    ranks(2).run(train_narrow, how, reduce_dtype)


def take_a_tiny_step():
    def fn(params, x):
        grads = grad(lambda p: (x @ p["w"].bfloat16()).sum())(params)
        return {"w": params["w"] - 1e-5 * grads["w"]}

    new = fshard.shard(fn, mesh(dp=2), lambda node: None)(
        {"w": torch.ones(4, 4)}, torch.ones(2, 4).bfloat16()
    )
    assert_matches(new, {"w": torch.full((4, 4), 1 - 2e-5)}, 1e-7)


def test_masters_keep_updates_that_bfloat16_would_lose(ranks):
    ranks(2).run(take_a_tiny_step)
