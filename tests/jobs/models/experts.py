"""Published mixtures of experts, shrunk, and what the tests ask of their plans."""

from collections import Counter

import torch
import transformers as hf
from torch.func import functional_call

import fshard
from tests.jobs.models.zoo import DECODER

_ROUTED = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
_LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4}
MODELS = {
    "Mixtral": _ROUTED | {"num_local_experts": 3},
    "Qwen3Moe": _ROUTED | {"num_experts": 5, "moe_intermediate_size": 8},
    "Olmoe": _ROUTED | {"num_experts": 4},
    "DeepseekV3": _LATENT
    | {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1}
    | {"moe_intermediate_size": 8, "first_k_dense_replace": 0, "num_key_value_heads": 4},
    "GptOss": _ROUTED | {"num_local_experts": 6, "sliding_window": 3},
}


def build(name, layers=1, **changes):
    """The model with its default expert code, and the class of its blocks."""
    torch.manual_seed(0)
    kind = getattr(hf, f"{name}ForCausalLM")
    config = DECODER | {"num_hidden_layers": layers, "use_cache": False} | MODELS[name] | changes
    model = kind(kind.config_class(**config))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.2)
    return model, type(model.model.layers[0])


def batch_of(rows, length, seed=0):
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(3, 16, (rows, length), generator=generator)
    mask = torch.arange(length) < torch.randint(2, length + 1, (rows, 1), generator=generator)
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.where(mask, -100)}


def loss_of(model):
    return lambda params, batch: functional_call(model, params, kwargs=dict(batch)).loss


def ep_policy(model, block, wrap=fshard.Wrap()):
    return fshard.or_policy(fshard.hf_ep_policy(model), fshard.ModuleWrapPolicy({block}, wrap))


def activation_traffic(plan, largest_sum=128):
    """How many collectives of each kind and reason move something other than a unit or a small sum."""
    moves = [c for c in plan.collectives if c.unit is None]
    return Counter((c.kind, c.reason) for c in moves if c.kind != "all_reduce" or c.nbytes > largest_sum)


def dispatches(layers, trips=2):
    """The traffic of expert parallelism: for each layer, one count, and rows there and back in each pass."""
    return {
        ("all_to_all", "counts of rows for the experts"): layers,
        ("all_to_all", "rows to their experts"): trips * layers,
        ("all_to_all", "rows from their experts"): trips * layers,
    }
