"""Trains a LoRA adapter on a pretrained chat model by direct preference optimisation (Rafailov et al., 2023).

    python examples/dpo.py
    python examples/dpo.py --check        # also trains on one device, and compares
    python examples/dpo.py --quick        # the first two layers, for three steps

The reference model is the same model under PEFT's `disable_adapter()`, so its weights are held only once.
The preferred answer is a sentence of Python's manual, and the rejected one has its words in reverse.
It needs transformers and peft, and downloads the model on first use.
"""

import argparse
import re
from collections.abc import Callable, Iterator
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from huggingface_hub import snapshot_download
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.func import functional_call, grad_and_value
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import fshard
from fshard import optim

Params = dict[str, Tensor]
Batch = dict[str, Tensor]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "From the manual:"
LENGTH, PAIRS, BETA = 20, 4, 0.1
LORA: dict[str, Any] = {"r": 8, "lora_alpha": 16, "target_modules": ["q_proj", "v_proj"]}


def preferences(folder: str, steps: int) -> Iterator[Batch]:
    """Yields whole batches of shape [pairs, 2, length], with the preferred answer first."""
    tokenizer: Any = AutoTokenizer.from_pretrained(folder)
    prose = " ".join(" ".join(topics.values()).split())
    sentences = sorted(set(re.findall(r"(?<=\. )[A-Z][A-Za-z ,]{30,55}(?=\. )", prose)))
    for step in range(steps):
        chosen = [sentences[(step * PAIRS + pair) * 7 % len(sentences)] for pair in range(PAIRS)]
        texts = [f"{PROMPT} {' '.join(text.split()[::way])}" for text in chosen for way in (1, -1)]
        tokens = tokenizer(
            texts, padding="max_length", max_length=LENGTH, truncation=True, return_tensors="pt"
        )
        batch = {name: tokens[name].view(PAIRS, 2, LENGTH) for name in ("input_ids", "attention_mask")}
        is_answer = torch.arange(LENGTH) >= len(tokenizer.encode(PROMPT))
        yield batch | {"answer": batch["attention_mask"] * is_answer}


def train(
    model: Any, adapters: Params, frozen: Params, batches: list[Batch], wrap: Callable[..., Any]
) -> tuple[Params, list[float]]:
    """Returns the trained adapters and each step's loss. `wrap` shards a function, or leaves it as it is."""
    optimizer = optim.adamw(2e-4, eps=1e-6)

    def scores(adapters: Params, frozen: Params, batch: Batch) -> Tensor:
        """Returns the log-probability of each answer."""
        tokens, mask, answer = (
            batch[name].flatten(0, 1) for name in ("input_ids", "attention_mask", "answer")
        )
        logits = functional_call(model, (adapters, frozen), (tokens, mask)).logits[:, :-1]
        losses = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")
        return -(losses.view(len(tokens), -1) * answer[:, 1:]).sum(1).view(-1, 2)

    def loss_of(adapters: Params, frozen: Params, batch: Batch, reference: Tensor) -> Tensor:
        chosen, rejected = (scores(adapters, frozen, batch) - reference).unbind(1)
        return -F.logsigmoid(BETA * (chosen - rejected)).mean()

    def train_step(
        adapters: Params, frozen: Params, state: optim.AdamState, batch: Batch, reference: Tensor
    ) -> tuple[Params, optim.AdamState, Tensor]:
        grads, loss = grad_and_value(loss_of)(adapters, frozen, batch, reference)
        updates, state = optimizer.update(grads, state, adapters)
        return optim.apply_updates(adapters, updates), state, loss

    score, step = wrap(scores), wrap(train_step)
    state, losses = optimizer.init(adapters), []
    for batch in batches:
        with model.disable_adapter():
            reference = score(adapters, frozen, batch)
        margin = fshard.gather(score(adapters, frozen, batch)) - fshard.gather(reference)
        adapters, state, loss = step(adapters, frozen, state, batch, reference)
        losses.append(loss.item())
        report(
            f"step {len(losses)}: loss {losses[-1]:.4f}, margin {(margin[:, 0] - margin[:, 1]).mean():.3f}"
        )
    return adapters, losses


def report(text: str) -> None:
    if torch.distributed.get_rank() == 0:
        print(text, flush=True)


def run(folder: str, steps: int, layers: int | None, check: bool) -> None:
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(folder, use_cache=False)
    config.num_hidden_layers = layers or config.num_hidden_layers
    with torch.device("meta"):
        base = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(**LORA))

    mesh = fshard.make_mesh(dp=-1)
    policy = fshard.ModuleWrapPolicy({type(base.model.layers[0])})
    params = fshard.distribute(model, mesh, policy, weights=folder, strict=layers is None)
    adapters, frozen = fshard.partition(params, lambda path, p: p.requires_grad)
    batches = list(preferences(folder, steps))
    sharded = partial(fshard.shard, mesh=mesh, policy=policy, params_argnums=(0, 1))
    trained, losses = train(model, adapters, frozen, batches, sharded)
    if not check:
        return

    start, trained = (
        {name: p.detach().cpu() for name, p in fshard.gather(x).items()} for x in (adapters, trained)
    )
    if mesh.get_rank() == 0:
        report("on one device:")
        whole = AutoModelForCausalLM.from_pretrained(folder, config=config, dtype=torch.float32)
        with torch.no_grad():
            expected, expected_losses = train(
                get_peft_model(whole, LoraConfig(**LORA)), start, {}, batches, lambda fn: fn
            )
        loss_gap = max(abs(ours - theirs) for ours, theirs in zip(losses, expected_losses, strict=True))
        weight_gap = max((trained[name] - expected[name]).abs().max().item() for name in expected)
        report(f"largest difference: {loss_gap:.1e} in a loss, {weight_gap:.1e} in a weight")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=torch.cuda.device_count() or 2)
    parser.add_argument("--steps", type=int, help="by default 6, or 3 with --quick")
    parser.add_argument("--check", action="store_true", help="also train on one device, and compare")
    parser.add_argument("--quick", action="store_true", help="keep only the first two layers")
    options = parser.parse_args()
    folder = snapshot_download(MODEL, allow_patterns=["*.json", "merges.txt", "model.safetensors"])
    steps, layers = (3, 2) if options.quick else (6, None)
    fshard.launch(run, options.ranks, folder, options.steps or steps, layers, options.check)


if __name__ == "__main__":
    main()
