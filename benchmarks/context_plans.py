"""Plans the gradient of Llama 3 8B's layers on one long sequence, which is split over abstract GPUs.

python -m benchmarks.context_plans --ranks 8 --length 65536
"""

import argparse
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.func import functional_call, grad

import fshard

KINDS = ("plain", "packed", "padded")
GIB = 1 << 30

_SIZES: dict[str, Any] = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


def plan_of(kind: str, ranks: int = 8, length: int = 65536, layers: int = 2) -> fshard.Plan:
    """Returns the plan for one of `KINDS` of batch, in bfloat16."""
    config = transformers.LlamaConfig(num_hidden_layers=layers, max_position_embeddings=length, **_SIZES)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).bfloat16()
        extra = {"plain": [], "packed": ["position_ids"], "padded": ["attention_mask"]}[kind]
        batch = {name: torch.empty(1, length, dtype=torch.int64) for name in ("input_ids", "labels", *extra)}

    def loss(params: dict[str, Tensor], batch: dict[str, Tensor]) -> Any:
        return functional_call(model, params, kwargs={**batch, "use_cache": False}).loss

    step = fshard.shard(
        grad(loss),
        fshard.abstract_mesh("cuda", cp=ranks),
        fshard.ModuleWrapPolicy({type(model.model.layers[0])}),
        in_specs={1: fshard.Place(cp=fshard.Shard(1))},
    )
    return step.plan(dict(model.named_parameters()), batch)


def largest_exchange(plan: fshard.Plan) -> int:
    """Returns the bytes of the largest collective that moves no parameters or gradients."""
    return max((c.nbytes for c in plan.collectives if c.unit is None), default=0)


def main() -> None:
    parser = argparse.ArgumentParser(description="Plan Llama 3 8B's layers on a split sequence.")
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--length", type=int, default=65536)
    parser.add_argument("--layers", type=int, default=2)
    options = parser.parse_args()
    print("| Batch | Peak, GiB | Largest exchange of activations, GiB |\n| --- | --- | --- |")
    for kind in KINDS:
        plan = plan_of(kind, options.ranks, options.length, options.layers)
        print(f"| {kind} | {plan.peak_bytes / GIB:.2f} | {largest_exchange(plan) / GIB:.3f} |")


if __name__ == "__main__":
    main()
