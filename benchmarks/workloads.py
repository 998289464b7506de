"""The standard workloads, and what a system must offer to be measured on them."""

import random
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pydoc_data.topics import topics
from statistics import mean
from typing import Any

import torch
from torch import Tensor, nn

from llama import Config, Llama

Batch = tuple[Tensor, ...]
Step = Callable[[Batch], Tensor]
"""Trains on a global batch, and returns the loss over the rows that this rank saw."""
System = Callable[["Workload"], Step]

COLUMN_SPLIT = ("attention.q", "attention.k", "attention.v", "mlp.gate", "mlp.up")
ROW_SPLIT = ("attention.o", "mlp.down")


@dataclass(frozen=True)
class Workload:
    config: Config
    rows: int
    length: int
    container: str = "blocks"  # the module whose children are units
    loss_tolerance: float = 1e-3  # between systems. Their dropout masks differ
    compute: torch.dtype | None = None  # what parameters are cast to. Those that train are stored in float32
    learning_rate: float = 3e-4

    @property
    def block_pattern(self) -> str:
        return f"{self.container}.*"

    def model(self) -> nn.Module:
        """Called with a batch's tensors, it returns the loss."""
        torch.manual_seed(0)
        return Llama(self.config)

    def blocks(self, model: nn.Module) -> list[nn.Module]:
        return list(model.get_submodule(self.container).children())

    def batch(self, step: int) -> Batch:
        """One of four batches in turn. The model memorises them, so a wrong update shows in the loss."""
        generator = torch.Generator().manual_seed(step % 4)
        tokens = torch.randint(self.config.vocab, (self.rows, self.length + 1), generator=generator)
        return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()


class PretrainedGPT2(Workload):
    """Hugging Face's model as it is, but for dropout, so that every system has one loss curve."""

    def model(self) -> nn.Module:
        from transformers import AutoModelForCausalLM

        return _NextTokenLoss(AutoModelForCausalLM.from_pretrained("openai-community/gpt2").eval())


class _NextTokenLoss(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        logits = self.model(tokens, use_cache=False).logits
        return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


@dataclass(frozen=True)
class HuggingFace(Workload):
    """A causal language model from a config, in train mode, which computes its own loss."""

    container: str = "model.model.layers"
    family: str = "llama"
    settings: Mapping[str, Any] = field(default_factory=dict)
    lora: Mapping[str, Any] | None = None  # PEFT's settings
    masked: bool = True  # the batch has an attention mask of ones

    def base(self) -> nn.Module:
        from transformers import AutoConfig, AutoModelForCausalLM

        sizes = self.config
        config = AutoConfig.for_model(
            self.family,
            hidden_size=sizes.width,
            num_hidden_layers=sizes.layers,
            num_attention_heads=sizes.width // sizes.head_dim,
            num_key_value_heads=sizes.kv_heads,
            vocab_size=sizes.vocab,
            bos_token_id=0,
            eos_token_id=0,
            **self.settings,
        )
        model: nn.Module = AutoModelForCausalLM.from_config(config)
        return model

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        model: Any = self.base()
        if self.lora is not None:
            from peft import LoraConfig, get_peft_model

            frozen = model.to(self.compute or torch.float32)
            model = get_peft_model(frozen, LoraConfig(**self.lora)).get_base_model()
        return _OwnLoss(model).train()

    def batch(self, step: int) -> Batch:
        tokens, _ = super().batch(step)
        return tokens, tokens.clone(), *([torch.ones_like(tokens)] if self.masked else [])


class _OwnLoss(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor, labels: Tensor, mask: Tensor | None = None) -> Tensor:
        loss: Tensor = self.model(input_ids=tokens, attention_mask=mask, labels=labels, use_cache=False).loss
        return loss


@dataclass(frozen=True)
class Ragged(HuggingFace):
    """Each step has a random length from `shortest` to `length`, as when a collator pads each batch."""

    shortest: int = 17

    def batch(self, step: int) -> Batch:
        return self.batch_of_length(step, random.Random(step).randint(self.shortest, self.length))

    def batch_of_length(self, step: int, length: int) -> Batch:
        return tuple(part[:, :length].contiguous() for part in super().batch(step))


@dataclass(frozen=True)
class FineTune(HuggingFace):
    """Published weights, on the English of Python's manual, shuffled. Every step has new text."""

    name: str = ""

    def base(self) -> nn.Module:
        from transformers import AutoModelForCausalLM

        model: nn.Module = AutoModelForCausalLM.from_pretrained(self.name, dtype=torch.float32)
        return model

    def batch(self, step: int) -> Batch:
        rows = _manual(self.name).unfold(0, self.length, self.length)
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
        tokens = rows[order.roll(-step * self.rows)[: self.rows]]
        return tokens, tokens.clone(), torch.ones_like(tokens)

    def untrained_loss(self, steps: Iterable[int]) -> float:
        """The mean loss of the published weights on these steps' batches, with dropout as in training."""
        model = self.model()
        with torch.no_grad():
            return mean(float(model(*self.batch(step))) for step in steps)


@cache
def _manual(model: str) -> Tensor:
    from transformers import AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(model)
    return torch.tensor(tokenizer.encode("\n".join(dict.fromkeys(topics.values())), verbose=False))


def free_weights(model: nn.Module) -> None:
    """A sharded step needs only the module's code. `model.to("meta")` would untie tied weights."""
    for parameter in model.parameters():
        parameter.data = torch.empty(0)


GPT2_BLOCKS = "model.transformer.h"

WORKLOADS = {
    "small": Workload(Config(width=128, layers=8, vocab=1024), rows=4, length=32),
    "wide": Workload(Config(width=512, layers=6, vocab=4096), rows=2, length=64),
    "long": Workload(Config(width=256, layers=4, vocab=4096), rows=8, length=256),
    "deep": Workload(Config(width=256, layers=16, vocab=4096), rows=8, length=256),
    "big": Workload(Config(width=768, layers=12, vocab=4096), rows=2, length=64),
    "pipeline": Workload(Config(width=256, layers=8, vocab=512), rows=16, length=128),
    "gpt2": PretrainedGPT2(Config(width=768, layers=12, vocab=50257), 2, 64, GPT2_BLOCKS),
    "dropout": HuggingFace(Config(256, 4, 4096, head_dim=64), 8, 256, GPT2_BLOCKS, 1e-2, family="gpt2"),
    "context": HuggingFace(Config(256, 2, 4096, kv_heads=2), 2, 2048, settings={"intermediate_size": 768}),
    "vocab": HuggingFace(
        Config(128, 1, 65_536, head_dim=16, kv_heads=2), 4, 1024, settings={"intermediate_size": 768}
    ),
    "ragged": Ragged(Config(256, 8, 4096, kv_heads=2), 8, 128, settings={"intermediate_size": 768}),
    "experts": HuggingFace(
        Config(256, 2, 4096, kv_heads=2),
        8,
        256,
        family="qwen3_moe",
        settings={"num_experts": 16, "moe_intermediate_size": 256, "num_experts_per_tok": 2},
    ),
    # Dropout gives this loss a standard deviation of 1% in eager torch, so 6% is four of a difference's.
    "finetune-gpt2": FineTune(
        Config(768, 12, 50_257), 2, 1024, GPT2_BLOCKS, 6e-2, learning_rate=5e-5, name="openai-community/gpt2"
    ),
    "finetune-lora": FineTune(
        Config(576, 30, 49_152),
        2,
        1024,
        loss_tolerance=1e-2,
        lora={"r": 16, "lora_alpha": 32, "lora_dropout": 0.05, "target_modules": "all-linear"},
        name="HuggingFaceTB/SmolLM2-135M-Instruct",
    ),
}
