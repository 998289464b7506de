"""Teaches a pretrained model to answer sums with the bare number, by GRPO (Shao et al., 2024) on a LoRA.

    python examples/grpo.py
    python examples/grpo.py --quick        # the first two layers, for two steps

Each step samples several answers to each question, scores them, and favours those that beat their group.
A sample serves one update, so its ratio of probabilities is 1 and needs no clipping. There is no KL term.
Sampling and training share the sharded weights: no rank ever holds the whole model.
It needs transformers and peft, and downloads the model on first use.
"""

import argparse
import random
import re
from typing import Any

import torch
import torch.nn.functional as F
from huggingface_hub import snapshot_download
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.func import functional_call, grad
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import fshard
from fshard import optim

Params = dict[str, Tensor]
Batch = dict[str, Tensor]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS, GROUP, TOKENS = 4, 6, 5
WORDINGS = ("What is {} plus {}?", "Add {} and {}.", "What do you get if you add {} to {}?")


def reward(answer: str, total: int) -> float:
    """Half for naming the right number first, and half for starting with a number."""
    first = re.search(r"\d+", answer)
    return (bool(first and int(first[0]) == total) + answer.strip()[:1].isdigit()) / 2


def train(folder: str, steps: int, layers: int | None) -> None:
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(folder)
    config.num_hidden_layers = layers or config.num_hidden_layers
    with torch.device("meta"):
        base = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"])).eval()
    optimizer = optim.adamw(2e-3)

    def loss_of(adapters: Params, frozen: Params, batch: Batch) -> Tensor:
        tokens, mask, sampled = batch["tokens"], batch["mask"], batch["sampled"]
        inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
        options = {"use_cache": False, "logits_to_keep": sampled.shape[1] + 1}
        logits = functional_call(model, (adapters, frozen), tokens, inputs | options).logits[:, :-1]
        surprise = F.cross_entropy(logits.mT, tokens[:, -sampled.shape[1] :], reduction="none")
        return (batch["advantages"][:, None] * surprise * sampled).sum() / sampled.sum()

    def train_step(
        adapters: Params, frozen: Params, state: optim.AdamState, batch: Batch
    ) -> tuple[Params, optim.AdamState]:
        updates, state = optimizer.update(grad(loss_of)(adapters, frozen, batch), state, adapters)
        return optim.apply_updates(adapters, updates), state

    mesh = fshard.make_mesh(dp=-1)
    policy = fshard.ModuleWrapPolicy({type(base.model.layers[0])})
    params = fshard.distribute(model, mesh, policy, weights=folder, strict=layers is None)
    adapters, frozen = fshard.partition(params, lambda path, p: p.requires_grad)
    state = optimizer.init(adapters)
    step = fshard.shard(train_step, mesh, policy, params_argnums=(0, 1), donate_argnums=(0, 2))
    generate = fshard.hf_generate(model, mesh, policy)

    tokenizer: Any = AutoTokenizer.from_pretrained(folder, padding_side="left")
    sampling = {"do_sample": True, "top_k": 0, "num_return_sequences": GROUP, "max_new_tokens": TOKENS}
    chance, means = random.Random(0), []
    for index in range(steps):
        terms = [(chance.randrange(1, 6), chance.randrange(1, 5)) for _ in range(QUESTIONS)]
        texts = [f"Question: {chance.choice(WORDINGS).format(*pair)}\nAnswer:" for pair in terms]
        prompts = tokenizer(texts, padding=True, return_tensors="pt")
        tokens = generate((adapters, frozen), **prompts, **sampling).cpu()

        answers = tokens[:, prompts["input_ids"].shape[1] :]
        words = tokenizer.batch_decode(answers, skip_special_tokens=True)
        rewards = torch.tensor([reward(text, sum(terms[k // GROUP])) for k, text in enumerate(words)])
        groups = rewards.view(QUESTIONS, GROUP)
        advantages = (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)

        ends = answers == tokenizer.eos_token_id
        sampled = (ends.cumsum(1) - ends.long() == 0).long()  # up to a row's first end, and that too
        mask = torch.cat([prompts["attention_mask"].repeat_interleave(GROUP, 0), sampled], 1)
        batch = {"tokens": tokens, "mask": mask, "sampled": sampled, "advantages": advantages.flatten()}
        adapters, state = step(adapters, frozen, state, batch)
        means.append(rewards.mean())
        if mesh.get_rank() == 0:
            print(f"step {index + 1}: reward {means[-1]:.2f}  {texts[0] + words[0]!r}", flush=True)
    first, last = (torch.stack(part).mean() for part in (means[: -(-steps // 4)], means[-steps // 4 :]))
    if mesh.get_rank() == 0:
        print(f"reward {first:.2f} -> {last:.2f}, from the first quarter of the steps to the last")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=torch.cuda.device_count() or 2)
    parser.add_argument("--steps", type=int, help="by default 12, or 2 with --quick")
    parser.add_argument("--quick", action="store_true", help="keep only the first two layers")
    options = parser.parse_args()
    folder = snapshot_download(MODEL, allow_patterns=["*.json", "merges.txt", "model.safetensors"])
    steps, layers = (2, 2) if options.quick else (12, None)
    fshard.launch(train, options.ranks, folder, options.steps or steps, layers)


if __name__ == "__main__":
    main()
