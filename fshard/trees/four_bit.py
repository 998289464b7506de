"""Takes apart bitsandbytes' `Params4bit`, which holds the packed bytes itself and the scales in an attribute.

It stands in for `__tensor_flatten__` and `__tensor_unflatten__`, which that class lacks. The library is never
imported here: no such weight exists until the user has imported it.
"""

import sys
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor

Maker = Callable[[Tensor, dict[str, Any]], Tensor]
"""Makes a weight from its data and the other arguments of `Params4bit`."""


def layers() -> Any:
    """Returns the library's module of layers and their weights, or None if nothing has imported it."""
    return sys.modules.get("bitsandbytes.nn.modules")


def weight_type() -> type:
    kind: type = layers().Params4bit
    return kind


@cache
def is_weight_type(kind: type) -> bool:
    """Returns whether it is one of the library's quantized parameters. The 8-bit one is only refused."""
    return any(issubclass(kind, getattr(layers(), name, ())) for name in ("Params4bit", "Int8Params"))


def is_weight(x: object) -> bool:
    return is_weight_type(cast(Any, type(x)))


def problem_with(x: Any) -> str | None:
    """Returns why a weight of this library can't be taken apart, if it can't."""
    if not is_weight(x):
        return None
    if not hasattr(x, "quant_state"):
        return (
            "its layer takes over as it runs, which can't be traced. Use load_in_4bit=True, or torchao's "
            "Int8WeightOnlyConfig."
        )
    if x.quant_state is None:
        return (
            "is not quantized yet. Load the model with from_pretrained, or move it to a device with "
            "model.to(device), which quantizes it."
        )
    if getattr(x.quant_state, "packing_format_for_cpu", False):
        return (
            "bitsandbytes has repacked for this CPU, with rounded scales, as it does when the model is first "
            "called in eval mode. Load the model again, and distribute it before you call it yourself."
        )
    return None


def take_apart(x: Any) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Returns the tensors and the settings. The data comes as bytes, even if it poses as floats."""
    state = x.quant_state
    parts = {"packed": x.data.reshape(-1).view(torch.uint8), "absmax": state.absmax, "code": state.code}
    context = {"quant_type": state.quant_type, "blocksize": state.blocksize, "storage": x.dtype}
    if state.nested:
        inner = state.state2
        parts |= {"offset": state.offset, "nested_absmax": inner.absmax, "nested_code": inner.code}
        context["nested"] = {"blocksize": inner.blocksize, "dtype": inner.dtype}
    return parts, context


def put_together(
    parts: Mapping[str, Tensor],
    context: Mapping[str, Any],
    shape: tuple[int, ...],
    dtype: torch.dtype,
    make: Maker,
) -> Tensor:
    """Undoes `take_apart`, for a weight that encodes one of this shape and dtype."""
    state_of = sys.modules["bitsandbytes.functional"].QuantState
    inner = None
    if "nested" in context:
        inner = state_of(parts["nested_absmax"], code=parts["nested_code"], **context["nested"])
    shared = {"quant_type": context["quant_type"], "blocksize": context["blocksize"]}
    scales = {"code": parts["code"], "offset": parts.get("offset"), "state2": inner}
    options = {
        "quant_state": state_of(parts["absmax"], torch.Size(shape), dtype=dtype, **scales, **shared),
        "compress_statistics": inner is not None,
        "quant_storage": context["storage"],
        "bnb_quantized": True,
    }
    return make(parts["packed"].view(context["storage"]).view(-1, 1), options | shared)


def real_weight(data: Tensor, options: dict[str, Any]) -> Tensor:
    weight: Tensor = weight_type()(data, **options)
    return weight


def note_weight(layer: Any, weight: Any) -> None:
    """Tells a layer of its new weight, if that is a 4-bit one: the layer holds on to the scales too."""
    if is_weight(weight):
        layer.quant_state, weight.module = weight.quant_state, layer
