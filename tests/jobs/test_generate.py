"""`hf_generate` against `model.generate`."""

import copy
import os
import pickle
from collections import Counter
from unittest import mock

import pytest
import torch

import fshard
from fshard.passes.lower.writes import write_in_place
from support import covering, mesh, scripts

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")

from support.pretrained import DECODER, build  # noqa: E402

GROUPED = {"num_attention_heads": 4, "hidden_size": 24}
everything = pytest.mark.skipif(os.environ.get("FSHARD_ALL_CASES") != "1", reason="FSHARD_ALL_CASES is not 1")


def prompts(rows, length, padded=True):
    tokens = torch.randint(3, 22, (rows, length), generator=torch.Generator().manual_seed(length))
    mask = torch.arange(length) >= torch.arange(rows)[:, None] % 3 * padded
    return {"input_ids": tokens * mask, "attention_mask": mask.long(), "pad_token_id": 0}


class Twins:
    """A model's sharded `generate`, and a copy that has its weights. The model's own are then spoilt."""

    def __init__(self, model, axes):
        self.model, self.whole, policy = model, copy.deepcopy(model), fshard.size_policy(1000)
        if "tp" in axes:
            policy = fshard.or_policy(fshard.hf_tp_policy(model), policy)
        self.params = fshard.distribute(model, mesh(**axes), policy)
        self.generate = fshard.hf_generate(model, mesh(**axes), policy)
        for p in model.parameters():
            p.data = torch.full_like(p, torch.nan)

    def check(self, **options):
        options = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True} | options
        torch.manual_seed(1)
        expected = self.whole.generate(**options)
        torch.manual_seed(1)
        got = self.generate(self.params, **options)
        assert torch.equal(got.sequences, expected.sequences), options
        torch.testing.assert_close(got.logits, expected.logits, rtol=1e-4, atol=1e-5)
        return got


def cache_in(output):
    return next(x for x in output.values() if isinstance(x, transformers.Cache))


def programs(generate):
    steps = next(cell.cell_contents for cell in generate.__closure__ if hasattr(cell.cell_contents, "_steps"))
    families = [family for step in steps._steps.values() for family in step._dispatcher._families.values()]
    assert not any(family.fixed for family in families)
    return [call._first.entry.executable.program() for family in families for call in family.symbolic]


@mock.patch("fshard.hf.caches._LEAST_ROOM", 4)  # so that the buffers grow
def _decodes(axes, rows):
    twins = Twins(build(**GROUPED), axes)
    twins.check(**prompts(rows, 5))
    twins.check(**prompts(rows, 300, padded=False), max_new_tokens=2)
    ended = twins.check(**prompts(rows, 7), eos_token_id=[3, 4, 5, 6, 7], do_sample=True, top_p=0.9).sequences
    assert len(set((ended[:, 7:] != 0).sum(1).tolist())) > 1  # the rows finish at different times
    layer = cache_in(twins.check(**prompts(rows, 3), max_new_tokens=14, min_new_tokens=14)).layers[0]
    twins.check(**prompts(rows // 2, 5), num_beams=2)  # on three ranks, a prompt's beams lie on two

    own_rows, own_heads, capacity, _ = fshard.to_local(layer.key_buffer).shape
    assert layer.keys.shape[2] == 16 and capacity < 24
    assert own_rows <= -(-rows // axes["dp"]) and own_heads == 2 // axes.get("tp", 1)
    _, decode = programs(twins.generate)
    moved = [c for call in decode.calls for c in call.collectives if c.unit is None]
    assert all(", 1, " in c.what for c in moved), moved  # of one position, so never of the cache
    assert Counter(c.kind for c in moved) == Counter(all_gather=len(axes), all_reduce=3 * ("tp" in axes))
    assert sum(call.fn is write_in_place for call in decode.calls) == 2


@pytest.mark.parametrize(("size", "axes", "rows"), [(3, {"dp": 3}, 8), (4, {"dp": 2, "tp": 2}, 4)], ids=str)
def test_one_prefill_and_one_decode_serve_all_prompts(ranks, size, axes, rows):
    ranks(size).run(_decodes, axes, rows)


def adapted(config, base=None):
    model = peft.get_peft_model(base or build(), config).eval()
    for p in model.parameters():
        p.data.normal_(std=0.3)
    return model


def of_type(kind, **settings):
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **settings))
    for p in model.parameters():
        p.data.normal_(std=0.3)
    return model.eval()


def t5():
    return build("T5ForConditionalGeneration", decoder_start_token_id=0)


HYBRID = DECODER | {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}
MODELS = {
    "t5-lora": (lambda: adapted(peft.LoraConfig(task_type="SEQ_2_SEQ_LM"), t5()), {"min_new_tokens": 6}),
    "prefix": (lambda: adapted(peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)), {}),
    "sliding": (
        lambda: build("MistralForCausalLM", sliding_window=4),
        {"min_new_tokens": 12, "max_new_tokens": 12},
    ),
    "soft-prompt": (
        lambda: adapted(peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)),
        {},
    ),
    "hybrid": (lambda: of_type("lfm2", **HYBRID), {"num_beams": 2}),
    "chunked": (build, {"prefill_chunk_size": 2, "cache_implementation": "static", "max_time": 1e3}),
}


@mock.patch("fshard.hf.caches._LEAST_ROOM", 4)
def _matches(name):
    make, options = MODELS[name]
    Twins(make(), {"dp": -1}).check(**prompts(4, 5), **options)


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize("name", [name for (name,) in covering(MODELS)])
def test_other_models_and_caches(ranks, name):
    ranks(2).run(_matches, name)


ROPE = {"factor": 4.0, "rope_theta": 100.0}
LONG_ROPE = {"original_max_position_embeddings": 4, "short_factor": [1.0] * 2, "long_factor": [3.0] * 2}


def _one_head_of_keys():
    rope = ROPE | LONG_ROPE | {"rope_type": "longrope"}  # as in Phi-3, it makes a table on its first call
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 1, "max_position_embeddings": 16}
    twins = Twins(build(**sizes, rope_parameters=rope), {"tp": 2})
    cache = cache_in(twins.check(**prompts(2, 3), max_new_tokens=4, min_new_tokens=4))
    _, decode = programs(twins.generate)
    moved = [c.what for call in decode.calls for c in call.collectives if c.unit is None]
    assert not any("s1" in what or "s2" in what for what in moved), moved  # the length and the capacity
    assert not cache.layers[0].key_buffer[:, :, 6:].any()
    assert torch.equal(pickle.loads(pickle.dumps(cache)).layers[0].keys, cache.layers[0].keys)


@pytest.mark.filterwarnings("ignore:These ops gather the batch")
def test_a_cache_that_cant_be_split_by_heads_stays_where_it_is(ranks):
    ranks(2).run(_one_head_of_keys)


def _reads_its_positions():
    model = build(rope_parameters=ROPE | {"rope_type": "dynamic"}, sliding_window=3)  # its mask has no window
    Twins(model, {"dp": -1}).check(**prompts(2, 5), max_new_tokens=3, min_new_tokens=3)


def test_a_model_may_read_its_batch_and_leave_its_window_to_the_cache(ranks):
    ranks(1).run(_reads_its_positions)


def _follows_its_state():
    twins, batch = Twins(adapted(peft.LoraConfig(task_type="CAUSAL_LM")), {"dp": -1}), prompts(4, 5)
    tuned = twins.check(**batch, max_new_tokens=1).logits[0]
    with twins.model.disable_adapter(), twins.whole.disable_adapter():
        assert not torch.allclose(twins.check(**batch, max_new_tokens=1).logits[0], tuned)

    rank, options = mesh(dp=-1).get_rank(), batch | {"max_new_tokens": 1, "do_sample": True}
    torch.manual_seed(rank)
    parts = fshard.partition(twins.params, lambda path, p: "lora" in path)
    sampled = [twins.generate(parts, **options).tolist() for _ in range(2)]
    assert sampled[0] != sampled[1]

    class Streamer:
        def put(self, tokens):
            if rank == 1:
                raise OSError("the pipe is closed")

    before = dict(twins.model.named_parameters())
    with pytest.raises(OSError if rank else fshard.RankMismatchError, match="the pipe is closed"):
        twins.generate(twins.params, **options, streamer=Streamer())
    assert all(p is before[name] for name, p in twins.model.named_parameters())
    with pytest.raises(
        fshard.ArgumentError, match=r"lm_head\.weight, which the PeftModelForCausalLM doesn't have"
    ):
        twins.generate({"lm_head.weight": torch.ones(1)}, **options)
    with pytest.raises(fshard.ArgumentError, match="takes the parameters first"):
        twins.generate(batch["input_ids"])
    with pytest.raises(fshard.ArgumentError, match="has none"):
        fshard.hf_generate(build().model, mesh(dp=-1), lambda node: None)
    return sampled


def test_it_follows_the_models_state_and_its_ranks_stay_together(ranks):
    first, second = ranks(2).run(_follows_its_state)
    assert first == second  # though they were seeded differently


def _pretrained(name, auto, side, tensor_parallel):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    texts = ["Good morning!", "The house is wonderful, and the garden is large.", "Thank you", "Where is it?"]
    batch = tokenizer([f"translate English to German: {x}" for x in texts], padding=True, return_tensors="pt")
    model = getattr(transformers, auto).from_pretrained(name, dtype=torch.float32)
    expected = model.generate(**batch, max_new_tokens=20)
    on = mesh(tp=-1) if tensor_parallel else mesh(dp=-1)
    policy = fshard.path_policy({"*.layers.*": True} if side == "left" else {"*.block.*": True})
    policy = fshard.or_policy(fshard.hf_tp_policy(model), policy) if tensor_parallel else policy
    got = fshard.hf_generate(model, on, policy)(
        fshard.distribute(model, on, policy), **batch, max_new_tokens=20
    )
    assert torch.equal(got, expected)


SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", "left"
T5_SMALL = "google-t5/t5-small", "AutoModelForSeq2SeqLM", "right"


@pytest.mark.slow
@everything
@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize(
    "model", [(*SMOL, False), (*SMOL, True), (*T5_SMALL, False)], ids=["smol", "smol-tp", "t5"]
)
def test_greedy_output_of_pretrained_models(ranks, model, size):
    ranks(size).run(_pretrained, *model, timeout=900)


@pytest.mark.slow
def test_the_grpo_example_samples_and_trains():
    out = scripts.python("examples/grpo.py", "--quick", "--steps=1")
    assert "step 1: reward" in out and "from the first quarter" in out
