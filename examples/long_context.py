"""Trains an unedited Hugging Face Llama on packed documents, with each sequence split over the ranks.

The one line that asks for it is `in_specs`. The first step's loss is checked against one device.

    python examples/long_context.py --ranks 2 --length 4096
"""

import argparse
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call, grad_and_value
from transformers import LlamaConfig, LlamaForCausalLM

import fshard
from fshard import Place, Shard, optim

Params = dict[str, Tensor]
Batch = dict[str, Tensor]

VOCABULARY = 256
SIZES: dict[str, Any] = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}


def packed_batch(length: int) -> Batch:
    """One row of documents that each count up from a random token. Positions start again in each."""
    starts = torch.rand(length) < 8 / length
    starts[0] = True
    index = torch.arange(length)
    first = (index * starts).cummax(0).values
    tokens = (torch.randint(VOCABULARY, (length,))[first] + index - first) % VOCABULARY
    batch = {"input_ids": tokens, "position_ids": index - first, "labels": tokens.masked_fill(starts, -100)}
    return {name: x[None] for name, x in batch.items()}


def train(length: int, layers: int, steps: int) -> tuple[fshard.Plan, list[float]]:
    """Returns the step's plan, and each step's loss."""
    torch.manual_seed(0)  # every rank makes the same model and the same batches
    config = LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=layers, num_key_value_heads=1, **SIZES)
    model, optimizer = LlamaForCausalLM(config), optim.adamw(1e-2)

    def loss_of(params: Params, batch: Batch) -> Any:
        return functional_call(model, params, kwargs={**batch, "use_cache": False}).loss

    def train_step(
        params: Params, state: optim.AdamState, batch: Batch
    ) -> tuple[Params, optim.AdamState, Tensor]:
        grads, loss = grad_and_value(loss_of)(params, batch)
        updates, state = optimizer.update(grads, state, params)
        return optim.apply_updates(params, updates), state, loss

    batches = [packed_batch(length) for _ in range(steps)]
    with torch.no_grad():
        expected = loss_of(dict(model.named_parameters()), batches[0]).item()

    mesh = fshard.make_mesh(cp=-1)
    policy = fshard.ModuleWrapPolicy({type(model.model.layers[0])})
    step = fshard.shard(train_step, mesh, policy, in_specs={2: Place(cp=Shard(1))}, donate_argnums=(0, 1))
    params = fshard.distribute(model, mesh, policy)
    state = optimizer.init(params)
    plan, losses = step.plan(params, state, batches[0]), []
    for batch in batches:
        params, state, loss = step(params, state, batch)
        losses.append(loss.item())
    torch.testing.assert_close(losses[0], expected, rtol=1e-3, atol=0)
    return plan, losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=torch.cuda.device_count() or 2)
    parser.add_argument("--length", type=int, help="by default 4096, or 601 with --quick")
    parser.add_argument("--quick", action="store_true", help="one layer, and a few short steps")
    options = parser.parse_args()
    length, layers, steps = (601, 1, 5) if options.quick else (4096, 2, 20)
    plan, losses = fshard.launch(train, options.ranks, options.length or length, layers, steps)[0]
    print(f"{plan}\nThe first loss matches one device.\nloss {losses[0]:.3f} -> {losses[-1]:.3f}")


if __name__ == "__main__":
    main()
