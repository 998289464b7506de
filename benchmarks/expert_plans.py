"""Plans the gradient of two layers of Qwen3-30B-A3B, with 4,096 tokens a rank, for a cluster of GPUs."""

import math
from typing import Any

import torch
from torch.func import functional_call, grad_and_value
from transformers import AutoConfig, AutoModelForCausalLM

import fshard

GIB, LENGTH = 2**30, 4096
SIZES = {
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "moe_intermediate_size": 768,
    "num_experts_per_tok": 8,
}


def plan(layers: int = 2, **axes: int) -> fshard.Plan:
    """Under FSDP, and with the experts placed on the axis `ep` if there is one."""
    config = AutoConfig.for_model("qwen3_moe", num_hidden_layers=layers, use_cache=False, **SIZES)
    with torch.device("meta"):
        model: Any = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    policy: fshard.Policy = fshard.ModuleWrapPolicy({type(model.model.layers[0])})
    if "ep" in axes:
        policy = fshard.or_policy(fshard.hf_ep_policy(model), policy)
    mesh = fshard.abstract_mesh("cuda", **axes)
    tokens = torch.empty(math.prod(axes.values()), LENGTH, dtype=torch.int64, device="meta")
    gradient = grad_and_value(lambda params, batch: functional_call(model, params, kwargs=batch).loss)
    step = fshard.shard(gradient, mesh, policy, data_axes=tuple(axes))
    return step.plan(dict(model.named_parameters()), {"input_ids": tokens, "labels": tokens})


def main() -> None:
    for axes in ({"dp": 8}, {"dp": 64}, {"dp": 2, "ep": 32}):
        found = plan(2, **axes)
        moves = [c for c in found.collectives if c.unit is None and c.nbytes > 64]
        worst = f", at worst {found.worst_peak_bytes / GIB:.1f}" if found.worst_peak_bytes else ""
        print(
            f"{found.mesh}: peak {found.peak_bytes / GIB:.2f} GiB{worst}; "
            f"{sum(c.nbytes for c in moves) / GIB:.2f} GiB of activations move, "
            f"by {', '.join(sorted({c.kind for c in moves})) or 'nothing'}"
        )


if __name__ == "__main__":
    main()
