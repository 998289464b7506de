"""Tiny Llamas with quantized weights and LoRA adapters, and a train step for them."""

import torch
from torch import nn
from torch.func import functional_call, grad_and_value

import fshard
from fshard import optim

SIZES = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
FOUR_BIT = {
    "fp4": {},  # the library's defaults
    "nf4": {"quant_type": "nf4", "use_double_quant": True},
    "nf4_as_floats": {"quant_type": "nf4", "use_double_quant": True, "quant_storage": torch.bfloat16},
    "nf4_in_bf16": {"quant_type": "nf4", "use_double_quant": True, "compute_dtype": torch.bfloat16},
}


def base_model(layers, **sizes):
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        **SIZES | sizes, num_hidden_layers=layers, attention_bias=True, use_cache=False
    )
    model = transformers.LlamaForCausalLM(config)
    for name, p in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(p, std=0.1)
    return model


def load_4bit(model, folder, options):
    """As people do it: through `from_pretrained`, and PEFT's preparation."""
    import peft
    import transformers
    from safetensors.torch import save_file

    model.config.save_pretrained(folder)  # the model's own method writes only on rank 0
    save_file(model.state_dict(), f"{folder}/model.safetensors")
    options = {f"bnb_4bit_{name}": value for name, value in options.items()}
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **options)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)
    return peft.prepare_model_for_kbit_training(loaded, use_gradient_checkpointing=False)


def quantize(model, kind):
    from torchao import quantization as ao

    for layer in model.modules():
        if kind == "ao_nf4" and isinstance(layer, nn.Linear):
            layer.weight = nn.Parameter(ao.to_nf4(layer.weight.detach(), 64, 16), requires_grad=False)
    if kind != "ao_nf4":
        ao.quantize_(model, {"float8": ao.Float8WeightOnlyConfig, "int8": ao.Int8WeightOnlyConfig}[kind]())
    return model


def build(kind, folder, layers=2, **sizes):
    """Returns a model that is the same on every rank. With a `kind` of None, it is not quantized."""
    import peft

    model = base_model(layers, **sizes)
    if kind in FOUR_BIT:
        model = load_4bit(model, folder, FOUR_BIT[kind])
    torch.manual_seed(1)
    lora = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(model, lora).train()
    if kind is not None and kind not in FOUR_BIT:
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Linear) and "layers" in name and "lora" not in name:
                quantize(nn.Sequential(layer), kind)
    return model


def policy_of(model, **options):
    block = type(model.get_base_model().model.layers[0])
    return lambda node: fshard.Wrap(**options) if node.type is block else None


def split(params):
    return fshard.partition(params, lambda path, p: p.requires_grad)


def steps_of(model, how="func"):
    """Returns the loss, the optimizer and the train step."""
    optimizer = optim.adamw(1e-2, eps=1e-4)

    def loss_of(adapters, frozen, tokens):
        return functional_call(model, (adapters, frozen), (tokens,), {"labels": tokens}).loss

    def gradients(adapters, frozen, tokens):
        if how == "func":
            return grad_and_value(loss_of)(adapters, frozen, tokens)
        leaves = {name: p.detach().requires_grad_() for name, p in adapters.items()}
        loss = loss_of(leaves, frozen, tokens)
        return dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values())), strict=True)), loss.detach()

    def step(adapters, frozen, state, tokens):
        grads, loss = gradients(adapters, frozen, tokens)
        updates, state = optimizer.update(grads, state, adapters)
        return optim.apply_updates(adapters, updates), state, loss

    return loss_of, optimizer, step
