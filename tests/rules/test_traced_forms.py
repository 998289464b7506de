"""Checks of data, and ops that are traced as other ops, keep the batch split."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import functional_call, grad, grad_and_value

import fshard
from fshard import Place, Shard
from fshard.capture.constants import Checks
from support import gathers_the_batch, mesh
from tests.capture.interpreter import check, run, traced

X = torch.linspace(0.1, 0.9, 48).view(4, 6, 2)
PARAMS = {"w": torch.linspace(1, 2, 6)}
TARGETS, LABELS = torch.tensor([[1, 1], [1, 0], [1, 0], [1, 1]]), torch.tensor([2, 1, 1, 2])


def collectives(fn, *args, on=None, **options):
    plan = fshard.shard(fn, on or fshard.abstract_mesh(dp=2), lambda node: None, **options).plan(*args)
    assert not plan.fallbacks
    return [str(c) for c in plan.collectives]


def ctc(p, x, targets, lengths):
    scores = (x * p["w"][:2]).log_softmax(-1).transpose(0, 1)
    return F.ctc_loss(scores, targets, torch.tensor([6, 5, 4, 6]), lengths)


def scatter(p, x):
    return x.masked_scatter(x[..., :1] > 0.4, x.flip(1) * p["w"][:2]).square().sum()


def descend(p, x, rate, i):
    w = p["w"].add(grad(lambda w: (x[..., i] * w).square().sum())(p["w"]), alpha=-rate)
    return {"w": w.addcdiv(w, w + 1, value=rate) + torch.full_like(w, rate)}


@pytest.mark.parametrize(
    "fn",
    [
        lambda p, x: torch.bernoulli(x),
        lambda p, x: torch.multinomial(x[..., 0], 1),
        lambda p, x: torch.multinomial(x[..., 0], 3, True),
        lambda p, x: [F.one_hot(x.long(), 3), F.one_hot(x.long(), 3) + 1],
        lambda p, x: {"w": torch.normal(p["w"], p["w"].abs())},
        lambda p, x: torch.distributions.Categorical(logits=x, validate_args=True).log_prob(x[..., 0].long()),
        lambda p, x: torch.distributions.Independent(torch.distributions.Normal(x, 1), 2, True).log_prob(x),
    ],
)
def test_checks_add_no_collective(fn, monkeypatch):
    grid = {"on": fshard.abstract_mesh(dp=2, tp=2), "in_specs": {1: Place(dp=Shard(0), tp=Shard(1))}}
    checked = collectives(fn, PARAMS, X), collectives(fn, PARAMS, X, **grid)
    monkeypatch.setattr(Checks, "require", lambda *args: None)
    assert checked == (collectives(fn, PARAMS, X), collectives(fn, PARAMS, X, **grid))
    assert not checked[0]


def test_collectives():
    gather, reduce = "all_gather the root", "reduce_scatter the root"
    assert collectives(grad(ctc), PARAMS, X, TARGETS, LABELS) == [gather, reduce]
    assert collectives(descend, PARAMS, X, torch.tensor(0.1), torch.tensor(1)) == [gather, reduce]
    assert collectives(grad(scatter), PARAMS, X) == [
        gather,
        "all_gather i64[4@dp, 1] -> i64[4, 1]",
        "all_gather f32[24@dp, 2] -> f32[24, 2]",
        "reduce_scatter f32[4, 6, 2]+dp -> f32[4@dp, 6, 2]",
        reduce,
    ]


def check_on_ranks():
    def sharded(fn):
        return fshard.shard(fn, mesh(dp=2), lambda node: None)

    rows = Place(dp=Shard(0))
    local_one_hot = fshard.shard_map(lambda i: F.one_hot(i, 3), mesh(dp=2), rows, rows)
    one_hot = sharded(lambda p, i: F.one_hot(i, 3))
    with pytest.raises((RuntimeError, fshard.FshardError), match="one_hot expects classes from 0 to 2"):
        one_hot(PARAMS, torch.tensor([0, 1, 3]))
    for fn, *args in [
        (grad_and_value(ctc), X, TARGETS, LABELS),
        (grad_and_value(scatter), X[:3]),
        (descend, X, torch.tensor(0.1), torch.tensor(-1)),
        (lambda p, i: F.one_hot(i, 3), torch.tensor([2])),
        (lambda p, i: local_one_hot(i), torch.tensor([2, 0])),
    ]:
        torch.testing.assert_close(*fshard.gather((sharded(fn)(PARAMS, *args), fn(PARAMS, *args))))


@gathers_the_batch
def test_on_ranks(ranks):
    ranks(2).run(check_on_ranks)


@pytest.fixture
def llava():
    hf = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = hf.LlavaConfig(
        text_config=sizes | {"model_type": "llama", "vocab_size": 16, "use_cache": False},
        vision_config=sizes | {"model_type": "clip_vision_model", "image_size": 4, "patch_size": 2},
        image_token_index=15,
        vision_feature_layer=-1,
    )
    ids = torch.tensor([[15, 15, 15, 15, 3, 4], [5, 15, 15, 15, 15, 6]])
    batch = {"input_ids": ids, "labels": ids, "pixel_values": torch.randn(2, 3, 4, 4)}
    return hf.LlavaForConditionalGeneration(config), batch


@pytest.mark.slow
def test_llava(llava):
    model, batch = llava
    params = {name: p.detach() for name, p in model.named_parameters()}
    fn = grad_and_value(lambda p, batch: functional_call(model, p, kwargs=batch).loss)
    assert not any("@dp, 6" in text for text in collectives(fn, params, batch))  # the tokens stay put
    result = check(fn, params, batch)
    with pytest.raises(RuntimeError, match="Image features and image tokens do not match"):
        run(result, params, batch | {"input_ids": batch["input_ids"].clamp(max=14)})
    with pytest.raises(fshard.TraceError, match=r"fshard\.hf_generate"):
        traced(lambda ids: model.generate(ids, max_new_tokens=2), batch["input_ids"])
    model.enable_input_require_grads()
    with pytest.raises(fshard.TraceError, match=r"Remove it with model\.disable_input_require_grads"):
        traced(fn, params, batch)
