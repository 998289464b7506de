"""The Python state that transformers and PEFT keep in a model counts on every call."""

import warnings

import pytest
import torch
from torch.func import functional_call, grad_and_value

import fshard
from support import mesh, on_ranks

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")


def llama(**changes):
    torch.manual_seed(0)
    sizes = {"vocab_size": 23, "hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, use_cache=False, **changes)
    return transformers.LlamaForCausalLM(config)


def weights(model):
    return {name: p.detach() for name, p in model.named_parameters()}


def same(ours, theirs):
    torch.testing.assert_close(fshard.gather(ours), theirs, rtol=1e-4, atol=1e-5)


@on_ranks(2)
def test_adapters_that_are_switched_around_the_call_or_in_it():
    model, traces = peft.get_peft_model(llama(), peft.LoraConfig(r=2, init_lora_weights=False)), []
    model.add_adapter("other", peft.LoraConfig(r=2, init_lora_weights=False))
    params, tokens = weights(model), torch.randint(23, (3, 5))

    def score(p, tokens):
        traces.append(torch.compiler.is_compiling())
        return functional_call(model, p, tokens).logits

    def ratio(p, tokens):
        with model.disable_adapter():
            reference = score(p, tokens)
        return score(p, tokens) - reference

    around, inside = (fshard.shard(fn, mesh(dp=2), lambda node: None) for fn in (score, ratio))
    counts = []
    for _ in range(3):
        for name in ("default", "other"):
            model.set_adapter(name)
            same(around(params, tokens), score(params, tokens))
            with model.disable_adapter():
                same(around(params, tokens), score(params, tokens))
            same(inside(params, tokens), ratio(params, tokens))
        counts.append(sum(traces))
    assert counts[0] == counts[-1] <= 8


@on_ranks(2)
def test_dynamic_rope_keeps_the_longest_batchs_frequencies():
    def job():
        rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
        model = llama(max_position_embeddings=8, initializer_range=0.3, rope_parameters=rope)
        return weights(model), grad_and_value(lambda p, x: functional_call(model, p, x, {"labels": x}).loss)

    (params, fn), (_, plain) = job(), job()
    step = fshard.shard(fn, mesh(dp=2), lambda node: None)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The step keeps retracing.*max_seq_len_cached")
        for length in (6, 32, 16, 32, 6, 16):
            x = torch.randint(23, (2, length))
            same(step(params, x), plain(params, x))
