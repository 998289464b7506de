"""Trains an unedited Qwen3 mixture of experts on the text of Python's manual, with expert parallelism.

    python examples/train_moe.py                # each rank keeps some experts, and tokens travel to them
    python examples/train_moe.py --fsdp         # experts are gathered, and tokens stay
    torchrun --nproc-per-node 2 examples/train_moe.py

It uses GPUs where there are some.
"""

import argparse
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call, grad_and_value
from transformers import AutoConfig, AutoModelForCausalLM

import fshard
from fshard import optim

Params = dict[str, Tensor]

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
EXPERTS = {"num_experts": 8, "moe_intermediate_size": 64, "num_experts_per_tok": 2}
ROWS, LENGTH = 16, 64


def train(steps: int, fsdp: bool) -> None:
    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen3_moe", vocab_size=256, use_cache=False, **SIZES, **EXPERTS)
    model: Any = AutoModelForCausalLM.from_config(config)
    optimizer = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(3e-3))

    def loss_of(params: Params, tokens: Tensor) -> Any:
        # With the routers' logits, the model adds its load-balancing loss, here over the global batch.
        inputs = {"input_ids": tokens, "labels": tokens, "output_router_logits": True}
        return functional_call(model, params, kwargs=inputs).loss

    def train_step(params: Params, state: Any, tokens: Tensor) -> tuple[Params, Any, Tensor]:
        grads, loss = grad_and_value(loss_of)(params, tokens)
        updates, state = optimizer.update(grads, state, params)
        return optim.apply_updates(params, updates), state, loss

    mesh = fshard.make_mesh(ep=-1)
    policy: fshard.Policy = fshard.ModuleWrapPolicy({type(model.model.layers[0])})
    if not fsdp:
        policy = fshard.or_policy(fshard.hf_ep_policy(model), policy)
    step = fshard.shard(train_step, mesh, policy, data_axes="ep", donate_argnums=(0, 1))
    params = fshard.distribute(model, mesh, policy, data_axes="ep")
    state = optimizer.init(params)

    text, leader = torch.tensor(list("\n".join(topics.values()).encode())), mesh.get_rank() == 0
    batches = text[torch.randint(len(text) - LENGTH, (steps, ROWS, 1)) + torch.arange(LENGTH)]
    plan = step.plan(params, state, batches[0])
    if leader:
        print(plan, flush=True)
    for index, tokens in enumerate(batches):
        params, state, loss = step(params, state, tokens)
        if leader and (index % 20 == 0 or index == steps - 1):
            print(f"step {index}: loss {loss.item():.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=torch.cuda.device_count() or 2)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--quick", action="store_const", dest="steps", const=10, help="take only a few steps")
    parser.add_argument("--fsdp", action="store_true", help="gather the experts instead")
    options = parser.parse_args()
    fshard.launch(train, options.ranks, options.steps, options.fsdp)


if __name__ == "__main__":
    main()
