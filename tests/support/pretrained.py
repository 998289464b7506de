"""Tiny Hugging Face models, and their weights through `distribute`."""

import torch
import transformers

import fshard
from support import mesh

TINY = {"vocab_size": 22, "hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 1}
TINY |= {"num_attention_heads": 2}
DECODER = TINY | {"num_key_value_heads": 2}
EXPERTS = {"n_routed_experts": 4, "moe_intermediate_size": 6, "num_experts_per_tok": 2, "n_group": 1}
EXPERTS |= {"topk_group": 1, "first_k_dense_replace": 0, "q_lora_rank": 4, "kv_lora_rank": 4}
SIZES = {
    "LlamaForCausalLM": DECODER | {"attention_bias": True},
    "MistralForCausalLM": DECODER,
    "MixtralForCausalLM": DECODER | {"num_local_experts": 11},
    "DeepseekV3ForCausalLM": DECODER | EXPERTS,
    "NomicBertModel": TINY,
    "T5ForConditionalGeneration": {"vocab_size": 22, "d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 1},
    "BertForMaskedLM": TINY,
}


def build(name="LlamaForCausalLM", device="cpu", dtype=torch.float32, **changes):
    """A model in which every saved tensor is random, and the same each time."""
    cls = getattr(transformers, name)
    torch.manual_seed(0)
    with torch.device(device):
        model = cls._from_config(cls.config_class(**SIZES[name] | changes), dtype=dtype)
    for x in model.state_dict().values():
        x.normal_(std=0.3)
    return model.eval()


def state(model):
    return {name: x.detach() for name, x in (*model.named_parameters(), *model.named_buffers())}


def distributed(model, weights=None, **options):
    return fshard.distribute(model, mesh(dp=-1), fshard.size_policy(200), weights=weights, **options)


def loaded(model, weights, **options):
    """The model's whole state, once it has been distributed."""
    params = fshard.gather(distributed(model, weights, **options))
    return state(model) | {name: x.detach() for name, x in params.items()}


def assert_equal(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
