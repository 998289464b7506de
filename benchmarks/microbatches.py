"""What `accumulate` costs against its number of microbatches: the first call, and a steady step."""

import time
from statistics import median
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.func import functional_call, grad_and_value

import fshard
from fshard import optim

COUNTS, STEPS = (2, 8, 32), 5
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 256}
LAYERS, ROWS, LENGTH = 8, 2, 16  # the rows are a microbatch's, on each rank

Tree = dict[str, Tensor]


def predicted(tokens: Tensor) -> Tensor:
    return (tokens[:, 1:] != -100).sum()


def cpu_seconds(microbatches: int) -> tuple[float, float]:
    """CPU seconds of the first call of a thin Hugging Face Llama's train step, and the median of the next."""
    config = transformers.AutoConfig.for_model("llama", **SIZES, num_hidden_layers=LAYERS, use_cache=False)
    auto: Any = transformers.AutoModelForCausalLM
    model, optimizer = auto.from_config(config), optim.adamw(1e-3)
    mesh, policy = fshard.make_mesh("cpu", dp=-1), fshard.ModuleWrapPolicy({type(model.model.layers[0])})
    gradient = grad_and_value(lambda params, x: functional_call(model, params, x, {"labels": x}).loss)

    def train(params: Tree, state: Any, tokens: Tensor) -> tuple[Tree, Any, Tensor]:
        grads, loss = fshard.accumulate(gradient, microbatches, predicted)(params, tokens)
        updates, state = optimizer.update(grads, state, params)
        return optim.apply_updates(params, updates), state, loss

    step, params = (
        fshard.shard(train, mesh, policy, donate_argnums=(0, 1)),
        fshard.distribute(model, mesh, policy),
    )
    state = optimizer.init(params)
    tokens = torch.arange(microbatches * ROWS * mesh.size() * LENGTH).view(-1, LENGTH) % config.vocab_size
    samples = []
    for _ in range(1 + STEPS):
        start = time.process_time()
        params, state, _ = step(params, state, tokens)
        samples.append(time.process_time() - start)
    return samples[0], median(samples[1:])


def sweep() -> list[tuple[float, float]]:
    """The seconds for each count. One microbatch goes first, to warm up."""
    return [cpu_seconds(count) for count in (1, *COUNTS)][1:]


def main() -> None:
    (seconds,) = fshard.launch(sweep, 1)
    for count, (first, steady) in zip(COUNTS, seconds, strict=True):
        print(
            f"With {count} microbatches, the first call takes {first:.2f} CPU seconds, "
            f"{first / seconds[0][0]:.2f} times that with {COUNTS[0]}, and a later step {steady:.3f}."
        )


if __name__ == "__main__":
    main()
