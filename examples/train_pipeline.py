"""Trains an unedited Llama with tied embeddings on the text of Python's manual, in a pipeline.

    python examples/train_pipeline.py                                   # a stage on each rank
    python examples/train_pipeline.py --schedule zero_bubble --stages 4 # on two ranks, two stages on each
    python examples/train_pipeline.py --ranks 4 --dp 2                  # two stages, each sharded by FSDP
    torchrun --nproc-per-node 2 examples/train_pipeline.py

The step is that of one device. It uses GPUs where there are some.
"""

import argparse
from pydoc_data.topics import topics
from typing import Any, Literal

import torch
from torch import Tensor
from torch.func import functional_call, grad_and_value
from transformers import AutoConfig, AutoModelForCausalLM

import fshard
from fshard import optim

Params = dict[str, Tensor]

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
ROWS, LENGTH, MICROBATCHES = 16, 64, 4


def train(
    steps: int, layers: int, schedule: Literal["1f1b", "zero_bubble"], stages: int | None, dp: int
) -> None:
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        "llama", vocab_size=256, num_hidden_layers=layers, tie_word_embeddings=True, use_cache=False, **SIZES
    )
    with torch.device("meta"):
        model: Any = AutoModelForCausalLM.from_config(config)
    optimizer = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(3e-3))

    def loss_of(params: Params, tokens: Tensor) -> Any:
        return functional_call(model, params, kwargs={"input_ids": tokens, "labels": tokens}).loss

    def train_step(params: Params, state: Any, tokens: Tensor) -> tuple[Params, Any, Tensor]:
        # These microbatches are the ones that flow through the stages.
        grads, loss = fshard.accumulate(grad_and_value(loss_of), MICROBATCHES)(params, tokens)
        updates, state = optimizer.update(grads, state, params)
        return optim.apply_updates(params, updates), state, loss

    mesh = fshard.make_mesh(pp=-1, dp=dp)
    policy = fshard.pipeline_policy(model, type(model.model.layers[0]), stages or mesh.size(0))
    step = fshard.shard(train_step, mesh, policy, schedule=schedule, donate_argnums=(0, 1))
    params = fshard.distribute(model, mesh, policy)  # Each rank keeps only its own stages.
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
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--schedule", choices=("1f1b", "zero_bubble"), default="1f1b")
    parser.add_argument("--stages", type=int, help="by default, the ranks over --dp. More are interleaved")
    parser.add_argument("--dp", type=int, default=1, help="ranks that share each stage, and split the batch")
    args = parser.parse_args()
    fshard.launch(train, args.ranks, args.steps, args.layers, args.schedule, args.stages, args.dp)


if __name__ == "__main__":
    main()
