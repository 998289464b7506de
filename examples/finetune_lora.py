"""Fine-tunes a pretrained chat model with LoRA, in bfloat16, to restore capitals and punctuation.

    python examples/finetune_lora.py
    python examples/finetune_lora.py --quick        # the first two layers, for two steps
    python examples/finetune_lora.py --qlora        # on a 4-bit base, which needs bitsandbytes

The model is built on the meta device, and each rank reads only its own share of the weights.
With --qlora, each rank loads and quantizes the model, and then keeps only its share of the packed bytes.
It needs transformers and peft, and downloads the model on first use.
"""

import argparse
import re
from collections.abc import Iterator, Mapping
from pydoc_data.topics import topics
from typing import Any

import torch
from huggingface_hub import snapshot_download
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.func import functional_call, grad_and_value
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Subset
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    DataCollatorForSeq2Seq,
)

import fshard
from fshard import optim

Params = dict[str, Tensor]
Row = dict[str, list[int]]
Batch = Mapping[str, Tensor]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Sentences(Dataset[Row]):
    """Sentences of Python's manual, each of its own length."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        prose = " ".join(" ".join(topics.values()).split())
        self.sentences = sorted(set(re.findall(r"(?<=\. )[A-Z][A-Za-z ,]{30,55}\.(?= )", prose)))

    def __len__(self) -> int:
        return len(self.sentences)

    def __getitem__(self, index: int) -> Row:
        sentence, end = self.sentences[index], self.tokenizer.eos_token_id
        prompt = self.tokenizer.encode(re.sub(r"[,.]", "", sentence.lower()) + " =>")
        answer = [*self.tokenizer.encode(f" {sentence}"), end]
        return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


def batches(data: Dataset[Row], tokenizer: Any, rows: int, mesh: DeviceMesh) -> Iterator[Batch]:
    """Each rank pads its own rows to their longest, and `from_local` pads those to the longest of all."""
    sampler: DistributedSampler[Row] = DistributedSampler(data, mesh.size(), mesh.get_rank())
    collator = DataCollatorForSeq2Seq(tokenizer)
    fills = {"input_ids": tokenizer.pad_token_id, "attention_mask": 0, "labels": -100}
    for own in DataLoader(data, rows, sampler=sampler, collate_fn=collator):
        yield fshard.from_local(own, mesh, pad=fills)


def in_4_bits(folder: str, config: Any) -> Any:
    four_bit = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    base = AutoModelForCausalLM.from_pretrained(folder, config=config, quantization_config=four_bit)
    return prepare_model_for_kbit_training(base, use_gradient_checkpointing=False)


def finetune(folder: str, steps: int, rows: int, layers: int | None, qlora: bool) -> None:
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(folder, use_cache=False)
    config.num_hidden_layers = layers or config.num_hidden_layers
    if qlora:
        base = in_4_bits(folder, config)
    else:
        with torch.device("meta"):
            base = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"]))
    optimizer = optim.adamw(1e-3)

    def loss_of(adapters: Params, frozen: Params, batch: Batch) -> Tensor:
        loss: Tensor = functional_call(model, (adapters, frozen), kwargs=dict(batch)).loss
        return loss

    def train_step(
        adapters: Params, frozen: Params, state: optim.AdamState, batch: Batch
    ) -> tuple[Params, optim.AdamState, Tensor]:
        grads, loss = grad_and_value(loss_of)(adapters, frozen, batch)
        updates, state = optimizer.update(grads, state, adapters)
        return optim.apply_updates(adapters, updates), state, loss

    mesh = fshard.make_mesh(dp=-1)
    policy = fshard.ModuleWrapPolicy({type(base.model.layers[0])})
    weights = None if qlora else folder
    params = fshard.distribute(model, mesh, policy, weights=weights, strict=layers is None, release=qlora)
    adapters, frozen = fshard.partition(params, lambda path, p: p.requires_grad)
    state = optimizer.init(adapters)
    step = fshard.shard(train_step, mesh, policy, params_argnums=(0, 1), donate_argnums=(0, 2))
    eval_step = fshard.shard(loss_of, mesh, policy, params_argnums=(0, 1))

    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="right")
    data, held_out = Sentences(tokenizer), 2 * rows * mesh.size()
    order = torch.randperm(len(data)).tolist()
    testing = list(batches(Subset(data, order[:held_out]), tokenizer, rows, mesh))
    training = batches(Subset(data, order[held_out:]), tokenizer, rows, mesh)

    def report(text: str) -> None:
        if mesh.get_rank() == 0:
            print(text, flush=True)

    def evaluate(adapters: Params) -> float:
        model.eval()
        losses = [eval_step(adapters, frozen, batch) for batch in testing]
        model.train()
        return torch.stack(losses).mean().item()

    before = evaluate(adapters)
    for index, batch in zip(range(steps), training, strict=False):
        adapters, state, loss = step(adapters, frozen, state, batch)
        report(f"step {index + 1}: loss {loss.item():.3f}")
    report(f"held-out loss {before:.3f} -> {evaluate(adapters):.3f} on {mesh.size()} ranks")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=torch.cuda.device_count() or 2)
    parser.add_argument("--steps", type=int, help="by default 8, or 2 with --quick")
    parser.add_argument("--rows", type=int, default=1, help="on each rank; most CPUs are slow in bfloat16")
    parser.add_argument("--quick", action="store_true", help="keep only the first two layers")
    parser.add_argument("--qlora", action="store_true", help="quantize the base to 4 bits")
    options = parser.parse_args()
    folder = snapshot_download(MODEL, allow_patterns=["*.json", "merges.txt", "model.safetensors"])
    steps, layers = (2, 2) if options.quick else (8, None)
    fshard.launch(
        finetune, options.ranks, folder, options.steps or steps, options.rows, layers, options.qlora
    )


if __name__ == "__main__":
    main()
