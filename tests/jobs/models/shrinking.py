"""Makes a small config for any transformers architecture, going by the names of its settings."""

import dataclasses
import re
from typing import Any

from transformers import PreTrainedConfig

WIDTH, HEADS, EXPERTS, VOCABULARY, IMAGE = 64, 4, 4, 128, 64
MOST_LAYERS = 4

LEVELS = ("everything", "not the heads' widths", "not the stages' widths", "no widths")
"""What to shrink, from most to least. A model's sizes may be tied in ways that their names don't tell."""

_LAYERS = r"(n|num)_(\w+_)?layers?(_per_stack)?|(\w+_)?(en|de)coder_layers|depth|num_blocks|\w+_per_block"
_INDICES = r"\w+_(idxs|indexes|indices|layer_ids)|(cross_attention|moe|mlp_only|index)_layers"
_NOT_WIDTHS = r"window|chunk|kernel|block|patch|context|pool_|cache|codebook"

# A pattern of names, and the largest value that they keep. The first match counts.
_COUNTS = {
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"first_k_dense\w*|num_dense_layers|\w+_layer_offset|\w*layer_(index_start|start_index)": 1,
    r"max_window_layers|\w*layer_(index_end|end_index)|topk_group|n_group": 1,
    r"\w+_(period|interval|sparse_step|every_n_layers)|layer_group_size|sliding_window_pattern": 2,
    r"\w*experts_per_tok\w*|moe_(k|topk|top_k)|top_k_experts|(\w+_)?n_groups|o_groups|window_size": 2,
    _LAYERS: 2,
    r"(\w+_)?(n|num)_(local_|routed_)?experts|zero_expert_num": EXPERTS,
    r"\w*vocab_size\w*|\w+_vocab|vocab_offset": VOCABULARY,
    r"max_\w*(positions?|seq_len|pos_emb)\w*|n_positions|n_ctx|original_max_position_embeddings": 256,
    r"sliding_window(_size)?|(mamba_|attention_)?chunk_size|attention_window|local_attention": 8,
    r"(image|crop)_size": IMAGE,
    r"num_labels": 5,
}
_HEAD_WIDTHS = {
    r"qk_(no|ro)pe_head_dim|rotary_dim": WIDTH // HEADS // 2,
    r"mamba_(d_head|head_?dim)": 2 * WIDTH // HEADS,
    r"\w*head_(dim|size)|d_head|dim_head|d_kv|kv_channels": WIDTH // HEADS,
}
_WIDTHS = {
    r"\w*heads?": HEADS,
    r"\w*state_size|mamba_d_state|\w+_rank": 16,
    r"mamba_d_ssm": 2 * WIDTH,
    r"\w*(intermediate|ffn)\w*_(size|dim)\w*|d_?ff|dim_ff|d_inner|feed_forward_size|mlp_dim": 96,
    rf"(?!\w*({_NOT_WIDTHS}))\w*(size|dim|width|channels?)\w*": WIDTH,
    r"d_model|n_embd|d_latents|num_latents": WIDTH,
}
_STAGE_WIDTHS = r"\w*(hidden_sizes|embed_dims?|channels)"
_STAGE_DEPTHS = r"depths?|\w*block_repeats|block_sizes|stage_num\w+"
_RANDOM = r"\w*(drop(out)?(_|$)|pdrop|layerdrop|dropout|jitter|noise)\w*"

# What the names can't tell, by model type: settings that have no default, or that must fit one another.
HINTS: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "cvt": {"depth": [1, 2, 3]},
    "dots1": {"n_routed_experts": EXPERTS, "n_shared_experts": 1},
    "efficientnet": {"width_coefficient": 0.25, "depth_coefficient": 0.5, "hidden_dim": 320},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"expand": 1},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "local_attn_chunk_length": 4},
    "xmod": {"default_language": "en_XX"},
}
_IF_UNSET = {
    "pad_token_id": 0,
    "vocab_size": VOCABULARY,
    "head_dim": WIDTH // HEADS,
    "num_key_value_heads": HEADS,
    "num_experts_per_tok": 2,
}


def shrink(config: PreTrainedConfig, level: str) -> PreTrainedConfig:
    """Returns a config of the same class with few layers, small sizes and no dropout."""
    names = [field.name for field in dataclasses.fields(config) if field.init]
    given = {name: vars(config)[name] for name in names if name in vars(config)}
    settings = {name: _smaller(name, value, level) for name, value in given.items()}
    settings |= _fewer_layers(given, level)
    heads, shared = (getattr(config, name, None) for name in ("num_attention_heads", "num_key_value_heads"))
    if settings.get("num_key_value_heads") == HEADS and isinstance(heads, int) and shared < heads:
        settings["num_key_value_heads"] = HEADS // 2
    changed = {
        name: value
        for name, value in settings.items()
        if isinstance(value, PreTrainedConfig) or value != given[name]
    }
    changed |= {name: value for name, value in _IF_UNSET.items() if given.get(name, value) is None}
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        changed["decoder_start_token_id"] = 0
    return type(config)(**changed | HINTS.get(config.model_type, {}))


def _smaller(name: str, value: Any, level: str) -> Any:
    if isinstance(value, PreTrainedConfig):
        return shrink(value, level)
    if isinstance(value, list | tuple):
        if re.fullmatch(_STAGE_DEPTHS, name):
            return type(value)(min(depth, 2) for depth in value)
        if re.fullmatch(_STAGE_WIDTHS, name) and level in LEVELS[:2]:
            return type(value)(width // 4 if width % 4 == 0 else width for width in value)
        if name == "num_heads" and level == "everything":
            return type(value)(min(heads, 2) for heads in value)
        if re.fullmatch(rf"{_RANDOM}|\w+_token_id|\w+_per_layer|attention_window|image_size", name):
            return type(value)(_smaller(name.removesuffix("_per_layer"), item, level) for item in value)
    if isinstance(value, float) and re.fullmatch(_RANDOM, name):
        return 0.0
    if type(value) is not int:
        return value
    if re.fullmatch(r"\w+_token_(id|index)", name):
        return value if value < VOCABULARY else VOCABULARY - 1 - value % 29
    limits = dict(_COUNTS)
    if level != "no widths":
        limits |= _HEAD_WIDTHS if level == "everything" else dict.fromkeys(_HEAD_WIDTHS, value)
        limits |= _WIDTHS
    return next((min(value, most) for names, most in limits.items() if re.fullmatch(names, name)), value)


def _fewer_layers(given: dict[str, Any], level: str) -> dict[str, Any]:
    """Returns the settings that keep one layer of each kind, where lists say what each layer is."""
    count = next((name for name in ("num_hidden_layers", "num_layers", "n_layer") if given.get(name)), None)
    if count is None:
        return {}
    lists = {name: value for name, value in given.items() if isinstance(value, list | tuple)}
    indices = {name: value for name, value in lists.items() if re.fullmatch(_INDICES, name)}
    each = {
        name: value
        for name, value in lists.items()
        if len(value) == given[count] and name not in indices and not re.fullmatch(_STAGE_DEPTHS, name)
    }
    first = {}
    for layer in range(given[count]):
        kind = [value[layer] for value in each.values()], [layer in value for value in indices.values()]
        first.setdefault(repr(kind), layer)
    kept = [*first.values()][:MOST_LAYERS]
    kept = kept if len(kept) > 1 else [*range(min(given[count], 2))]
    return {
        count: len(kept),
        **{name: _smaller(name, [value[layer] for layer in kept], level) for name, value in each.items()},
        **{name: [new for new, old in enumerate(kept) if old in value] for name, value in indices.items()},
    }
