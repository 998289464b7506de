"""Unedited models whose sequence is split, against one device."""

import contextlib
import math
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.func import functional_call, grad_and_value

import fshard
from examples.long_context import train
from fshard import Place, Shard
from support.kernels import watching
from support.pool import mesh

LENGTH, TILE = 29, 4  # no number of ranks divides the length
SEQUENCE = {1: Place(cp=Shard(1))}


@contextlib.contextmanager
def small_tiles():
    """Cuts attention into tiles, and the loss into chunks, at sizes too small to gain from it."""
    loss = {"FEWEST_LOGITS": 1, "FEWEST_CLASSES": 1, "_CPU_CHUNK": (8, 1)}
    with (
        mock.patch("fshard.passes.rewrite.attention._CPU_TILE", TILE),
        mock.patch.multiple("fshard.passes.rewrite.cross_entropy", **loss),
    ):
        yield


def language_model(family, **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"sliding_window": 6} if family == "mistral" else {}
    config = transformers.AutoConfig.for_model(family, vocab_size=20, num_hidden_layers=1, **sizes | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).double()
    fn = grad_and_value(lambda p, batch: functional_call(model, p, kwargs=batch | {"use_cache": False}).loss)
    return fn, {name: p.detach() for name, p in model.named_parameters()}


def batch_of(kind, length=LENGTH, rows=2):
    tokens, index = torch.randint(20, (rows, length)), torch.arange(length)
    extra = {
        "packed": {"position_ids": torch.stack([index % 11, (index + 3) % 17] * 2)[:rows]},
        "padded": {"attention_mask": torch.stack([index < length - 9, index >= 10] * 2)[:rows].long()},
    }
    return {"input_ids": tokens, "labels": tokens.clone(), **extra[kind]}


def check(step, fn, *args):
    torch.testing.assert_close(fshard.gather(step(*args)), fn(*args), rtol=1e-5, atol=1e-6)


def exchanges(step, *args):
    """How many collectives of each kind move floats over `cp`, and what the others move, but for sums."""
    found = [c for c in step.plan(*args).collectives if c.unit is None and c.axes == ("cp",)]
    texts = [str(c) for c in found if c.kind != "all_reduce"]
    floats = Counter(text.split()[0] for text in texts if " f64[" in text)
    return dict(floats), [text.split(" ->")[0] for text in texts if " f64[" not in text]


NEIGHBOURS, HEADS = {"permute": 3}, {"all_to_all": 14}
GATHERED = {"all_gather": 2, "reduce_scatter": 1, "permute": 8}


def check_model(family, kind, axes, expected):
    fn, params = language_model(family)
    dims = {"q": 0, "k": 0, "v": 0, "o": 1} if "tp" in axes else {}
    places = {f"model.layers.*.self_attn.{k}_proj.weight": Place(tp=Shard(dim)) for k, dim in dims.items()}
    policy = fshard.path_policy(places)
    specs = {1: Place(cp=Shard(1), **({"dp": Shard(0)} if "dp" in axes else {}))}
    step = fshard.shard(fn, mesh(**axes), policy, in_specs=specs)
    count = 1 if axes == {"cp": 4} else 2  # a model indexes a batch of one row in another way
    rows = f"{count}@dp" if "dp" in axes else count
    masks = {"packed": f"all_gather i64[{rows}, 29@cp]", "padded": f"all_gather bool[{rows}, 1, 1, 29@cp]"}
    batch = batch_of(kind, rows=count)
    with small_tiles():
        check(step, fn, params, batch)
        with watching() as seen:
            grads, _ = step(params, batch)
        floats, others = exchanges(step, params, batch)
    assert not [op for op, *_ in seen if "log_softmax" in str(op)]  # the loss runs in chunks
    held = sum(x.numel() for x in fshard.to_local(grads).values())
    assert held <= 1.1 * sum(x.numel() for x in params.values()) / axes["cp"] / axes.get("dp", 1)
    assert floats == expected, floats
    assert others == [masks[kind], f"permute i64[{count // axes.get('dp', 1)}, 1]"], others


@pytest.mark.parametrize(
    ("family", "kind", "axes", "expected"),
    [
        ("llama", "packed", {"cp": 2}, HEADS),
        ("llama", "padded", {"cp": 3}, GATHERED),
        ("llama", "packed", {"cp": 4}, GATHERED),
        ("mistral", "padded", {"cp": 2}, NEIGHBOURS),
        ("mistral", "packed", {"cp": 3}, NEIGHBOURS),
        ("mistral", "padded", {"cp": 4}, NEIGHBOURS),
        ("llama", "padded", {"dp": 2, "cp": 2}, HEADS),
        ("llama", "packed", {"cp": 2, "tp": 2}, GATHERED),
    ],
)
def test_packed_and_padded_batches(ranks, family, kind, axes, expected):
    ranks(math.prod(axes.values())).run(check_model, family, kind, axes, expected)


def check_changing_lengths():
    inner, params = language_model("mistral", sliding_window=20, num_key_value_heads=1)
    traces = []

    def fn(params, batch):
        traces.append(None)
        return inner(params, batch)

    policy = fshard.path_policy({"model.layers.*": fshard.Wrap(remat=True)})
    step = fshard.shard(fn, mesh(cp=2), policy, in_specs=SEQUENCE)
    with small_tiles():
        for length in (29, 37, 19, 45, 33):
            check(step, inner, params, batch_of("packed", length))
    assert len(traces) == 2


@pytest.mark.slow
def test_with_remat_and_changing_lengths(ranks):
    ranks(2).run(check_changing_lengths)


def check_accumulate():
    inner, params = language_model("llama", num_key_value_heads=1)
    fn = fshard.accumulate(inner, 2)
    step = fshard.shard(fn, mesh(cp=2), lambda node: None, in_specs=SEQUENCE)
    batch = batch_of("padded", rows=4)
    check(step, fn, params, batch)
    assert set(exchanges(step, params, batch)[0]) == set(GATHERED)


def test_with_accumulate(ranks):
    ranks(2).run(check_accumulate)


def gathering():
    return pytest.warns(fshard.FshardWarning, match="gather the batch.* over cp")


def heads_of(x, count):
    return x.unflatten(-1, (count, -1)).transpose(1, 2)


def check_hand_written():
    params = {"embed": torch.randn(20, 8).double(), "head": torch.randn(20, 8).double()}
    tokens, sdpa = torch.randint(20, (2, LENGTH)), F.scaled_dot_product_attention

    def distance():
        return torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)

    def memory(p):
        return heads_of(p["head"].expand(2, -1, -1), 2)

    layers = [
        (lambda p, x: sdpa(x, x, x, is_causal=True), GATHERED),
        (lambda p, x: sdpa(x, x, x), {"all_gather": 2, "reduce_scatter": 1}),
        (lambda p, x: sdpa(x, memory(p), memory(p)), {}),
        (
            lambda p, x: sdpa(x, memory(p), memory(p), torch.arange(LENGTH)[:, None] >= torch.arange(20) - 3),
            {},
        ),
        (lambda p, x: sdpa(x, x, x, -distance().abs().double()), None),  # a float mask need only be right
    ]
    for k, (attend, expected) in enumerate(layers):

        @grad_and_value
        def fn(p, tokens, attend=attend):
            x = attend(p, heads_of(F.embedding(tokens, p["embed"]), 2)).transpose(1, 2).flatten(2)
            logits = F.linear(x, p["head"])
            return F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())

        step = fshard.shard(fn, mesh(cp=3), lambda node: None, in_specs=SEQUENCE)
        with small_tiles(), gathering() if expected is None else contextlib.nullcontext():
            check(step, fn, params, tokens)
            floats, others = exchanges(step, params, tokens)
        assert expected is None or (floats, others) == (expected, ["permute i64[2, 1]"]), (k, floats, others)


def test_hand_written_attention_and_shifted_logits(ranks):
    ranks(3).run(check_hand_written)


def check_dropout():
    """Each query's weights sum to 1 on average, so with values of 1 the output has a mean of 1."""
    x = torch.randn(2, 2, 64, 4)

    def fn(params, x):
        return F.scaled_dot_product_attention(x / 4, x, torch.ones_like(x), dropout_p=0.5)

    step = fshard.shard(fn, mesh(cp=2), lambda node: None, in_specs={1: Place(cp=Shard(2))})
    with gathering():
        out = fshard.gather(step({}, x))
    assert abs(out.mean() - 1) < 0.05 < out.std()


def test_attention_dropout(ranks):
    ranks(2).run(check_dropout)


def test_the_example_learns(ranks):
    _, losses = ranks(2).run(train, 255, 1, 5)[0]
    assert losses[-1] < losses[0] - 0.5
