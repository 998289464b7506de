"""Tiny configurations of unedited Hugging Face models, and a padded batch for each."""

import torch
import transformers as hf
from torch.func import functional_call, grad_and_value

ROWS = 6
TOKENS = (torch.arange(ROWS * 7).view(ROWS, 7) * 5) % 13 + 3
MASK = torch.arange(7) < torch.tensor([7, 2, 3, 7, 6, 5])[:, None]
CLASSES = torch.arange(ROWS) % 2
TEXT = {"input_ids": TOKENS, "attention_mask": MASK.long(), "labels": TOKENS.where(MASK, -100)}
IMAGES = {"pixel_values": torch.arange(ROWS * 768.0).view(ROWS, 3, 16, 16).square().sin(), "labels": CLASSES}
SPEECH = {"input_features": torch.arange(ROWS * 40.0).view(ROWS, 4, 10).sin(), "labels": TEXT["labels"]}

IDS = {"vocab_size": 16, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
STACK = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 24}
DECODER = IDS | STACK | {"num_key_value_heads": 2, "head_dim": 4}
SEQ2SEQ = IDS | {"d_model": 16, "decoder_start_token_id": 1}
SEQ2SEQ |= {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 24}.items()
}
T5 = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
EXPERTS = {"num_local_experts": 3}
STAGES = {"hidden_sizes": [4, 8], "depths": [1, 1]}
WHISPER = {"num_mel_bins": 4, "max_source_positions": 5, "max_target_positions": 8}

# name -> the class, its configuration, the classes to wrap, and a batch
MODELS = {
    "gpt2": ("GPT2LMHeadModel", IDS | {"n_embd": 16, "n_layer": 2, "n_head": 2}, "GPT2Block", TEXT),
    "llama": ("LlamaForCausalLM", DECODER, "LlamaDecoderLayer", TEXT),
    "qwen3": ("Qwen3ForCausalLM", DECODER | {"tie_word_embeddings": True}, "Qwen3DecoderLayer", TEXT),
    "gemma2": ("Gemma2ForCausalLM", DECODER | {"sliding_window": 3}, "Gemma2DecoderLayer", TEXT),
    "mixtral": ("MixtralForCausalLM", DECODER | EXPERTS, "MixtralDecoderLayer", TEXT),
    "t5": ("T5ForConditionalGeneration", IDS | T5, "T5Block", TEXT),
    "bert": ("BertForMaskedLM", IDS | STACK, "BertLayer", TEXT),
    "vit": ("ViTForImageClassification", STACK | {"image_size": 16, "patch_size": 8}, "ViTLayer", IMAGES),
    "resnet": ("ResNetForImageClassification", STAGES | {"embedding_size": 4}, "ResNetStage", IMAGES),
    "convnext": ("ConvNextForImageClassification", STAGES | {"num_stages": 2}, "ConvNextStage", IMAGES),
    "whisper": (
        "WhisperForConditionalGeneration",
        SEQ2SEQ | WHISPER,
        "WhisperEncoderLayer WhisperDecoderLayer",
        SPEECH,
    ),
}


def build(name, **changes):
    """The model in eval mode, the classes of its blocks, and a batch."""
    torch.manual_seed(0)
    kind, config, blocks, batch = MODELS[name]
    kind = getattr(hf, kind)
    model = kind(kind.config_class(**config | changes)).eval()
    with torch.no_grad():  # the default initialisation leaves many gradients too small to compare
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.2)
    return model, {type(m) for m in model.modules() if type(m).__name__ in blocks.split()}, batch


def gradients_of(model):
    return grad_and_value(lambda params, batch: functional_call(model, params, kwargs=dict(batch)).loss)
