"""The architectures that transformers ships, each as a small model with batches, on one device."""

import inspect
import re
from collections import defaultdict
from collections.abc import Callable
from difflib import get_close_matches
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.func import functional_call, grad_and_value
from transformers.models.auto import modeling_auto

from jobs.models.shrinking import IMAGE, LEVELS, shrink

Tree = dict[str, Tensor]
Gradient = Callable[[Tree, Tree], tuple[Tree, Tensor]]

TASKS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "image": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
}
METHODS = ("torch.func", "autograd.grad")
MOST_ELEMENTS = 30_000_000


class Sizes(NamedTuple):
    rows: int
    length: int
    target: int  # a decoder's length
    growth: int  # pixels beyond the config's image size


SIZES = (Sizes(4, 12, 7, 0), Sizes(5, 19, 10, 32), Sizes(7, 15, 13, 16))


class Recipe(NamedTuple):
    """How an architecture was made to train on one device."""

    name: str
    level: str
    training: bool = True  # False if it draws random values in train mode even so
    methods: tuple[str, ...] = METHODS
    dtype: torch.dtype = torch.float32


@cache
def classes() -> dict[str, str]:
    """Returns the name of each model class, by `task/model type`.

    Of the types that share a class, only the one whose name is most like it is kept.
    """
    found = {}
    for task, mapping in TASKS.items():
        types = defaultdict(list)
        for model_type, names in mapping.items():
            types[names if isinstance(names, str) else names[0]].append(model_type)
        for name, aliases in types.items():
            found[f"{task}/{get_close_matches(name.lower(), aliases, 1, 0)[0]}"] = name
    return found


def build(recipe: Recipe) -> nn.Module:
    """Returns the same model on every call and rank."""
    kind = getattr(transformers, classes()[recipe.name])

    def construct() -> Any:
        config = shrink(kind.config_class(), recipe.level)
        if recipe.name.startswith("causal/") and hasattr(config, "is_decoder"):
            config.is_decoder = True
        return kind(config)

    with torch.device("meta"):
        shapes = construct()
    if (elements := sum(x.numel() for x in (*shapes.parameters(), *shapes.buffers()))) > MOST_ELEMENTS:
        raise MemoryError(f"It still has {elements:,} elements.")
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)  # which fills what the model leaves uninitialised with NaN
    try:
        model = construct().float()
    finally:
        torch.use_deterministic_algorithms(False)
    for parameter in trained(model).values():  # the default initialisation leaves many gradients at zero
        parameter.nan_to_num_(0).add_(torch.randn_like(parameter), alpha=0.03)
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    return model.to(recipe.dtype).train(recipe.training)


def trained(model: nn.Module) -> Tree:
    return {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}


def batch_for(name: str, model: Any, sizes: Sizes) -> Tree:
    """Returns images, or rows of tokens of which all but the first are padded on the right."""
    generator, config = torch.Generator().manual_seed(sizes.length), model.config
    if name.startswith("image/") and model.main_input_name != "input_ids":
        vision = getattr(config, "vision_config", config)
        side = getattr(vision, "image_size", IMAGE)
        side = (side if isinstance(side, int) else side[0]) + sizes.growth
        pixels = torch.randn(sizes.rows, getattr(vision, "num_channels", 3), side, side, generator=generator)
        return {"pixel_values": pixels.to(model.dtype), "labels": torch.arange(sizes.rows) % 2}

    def padded(length: int) -> tuple[Tensor, Tensor]:
        kept = torch.arange(length) < length - torch.arange(sizes.rows)[:, None]
        return torch.randint(10, 60, kept.shape, generator=generator), kept

    tokens, kept = padded(sizes.length)
    labels, counted = padded(sizes.target) if config.is_encoder_decoder else (tokens, kept)
    if name.startswith("masked/"):
        labels, counted = tokens, kept
    labels = torch.arange(sizes.rows) % 2 if name.startswith("image/") else labels.masked_fill(~counted, -100)
    pad = getattr(config.get_text_config(), "pad_token_id", None) or 0
    batch = {"input_ids": tokens.masked_fill(~kept, pad), "attention_mask": kept.long(), "labels": labels}
    if name.startswith("seq2seq/") and hasattr(model, "prepare_decoder_input_ids_from_labels"):
        batch["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(labels)  # as collators do
    return batch


def gradient_of(model: nn.Module, method: str) -> Gradient:
    """Returns a function from parameters and a batch to gradients and the loss."""
    takes_labels = "labels" in inspect.signature(model.forward).parameters

    def loss_of(params: Tree, batch: Tree) -> Tensor:
        if takes_labels:
            return functional_call(model, params, kwargs=batch).loss
        logits = functional_call(
            model, params, kwargs={k: x for k, x in batch.items() if k != "labels"}
        ).logits
        return F.cross_entropy(logits.flatten(0, -2), batch["labels"].flatten())

    def by_autograd(params: Tree, batch: Tree) -> tuple[Tree, Tensor]:
        leaves = {name: p.detach().requires_grad_() for name, p in params.items()}
        loss = loss_of(leaves, batch)
        grads = torch.autograd.grad(loss, [*leaves.values()], materialize_grads=True)
        return dict(zip(leaves, grads, strict=True)), loss.detach()

    return grad_and_value(loss_of) if method == "torch.func" else by_autograd


def first_line(error: BaseException) -> str:
    text = re.sub(r"\S*site-packages/", "", str(error))
    lines = [line.strip() for line in text.splitlines() if line.strip()] or [""]
    return f"{type(error).__name__}: {' '.join(lines[: 2 if lines[0].endswith(':') else 1])}"[:300]


def find_recipe(name: str) -> Recipe | str:
    """Returns the smallest form that trains on one device, or else why the smallest doesn't."""
    reasons = []
    for level in LEVELS:
        try:
            return _checked(Recipe(name, level))
        except Exception as error:
            reasons.append(first_line(error))
    return reasons[0]


def _checked(recipe: Recipe) -> Recipe:
    model = build(recipe)
    params, batch = trained(model), batch_for(recipe.name, model, SIZES[0])
    grads, loss = gradient_of(model, "autograd.grad")(params, batch)
    if not all(x.isfinite().all() for x in (loss, *grads.values())) or not any(
        map(Tensor.any, grads.values())
    ):
        raise ArithmeticError("Its gradients are not finite, or are all zero.")
    if gradient_of(model, "autograd.grad")(params, batch)[1] != loss:
        if not recipe.training:
            raise ArithmeticError("Its loss is random even in eval mode.")
        return _checked(recipe._replace(training=False))
    try:
        gradient_of(model, "torch.func")(params, batch)
    except Exception:
        return recipe._replace(methods=METHODS[1:])
    return recipe
