"""Takes transformers' caches across the edge of a step, with keys and values that are written in place.

A cache is an object that holds tensors, so it crosses as a tree of its attributes. Each kind of layer keeps
its own code, and so a recurrent state needs nothing here. The layers that append to their keys and values get
`Appending` mixed in. They write into buffers with room to spare, and attend over the part that is filled.
"""

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fshard.errors import ArgumentError

BUFFERS = ("key_buffer", "value_buffer")
"""The attributes that hold a layer's keys and values. Positions lie along the last dimension but one."""

COUNTS = ("keys_held", "values_held", "cumulative_length")
"""The attributes of an `Appending` layer that grow with each token."""

_LEAST_ROOM = 128  # positions. A long buffer grows by an eighth, so each is copied about eight times

Resize = Callable[[Tensor, int, int, int], Tensor]
"""Given a buffer, returns one that starts with its positions `start` to `stop`, and has a new capacity."""


def _filled(buffer: str, count: str) -> property:
    """Returns an attribute that is the filled part of a buffer. transformers' own methods get and set it."""

    def read(layer: Any) -> Any:
        x = getattr(layer, buffer)
        return None if x is None else x[..., : getattr(layer, count), :]

    def write(layer: Any, x: Tensor | None) -> None:
        vars(layer).update({buffer: x, count: 0 if x is None or x.ndim < 2 else x.shape[-2]})

    return property(read, write)


class Appending:
    """Mixed into a layer whose `update` would concatenate.

    One with a sliding window holds more than that window between two calls of `make_room`, but shows no more.
    """

    key_buffer: Tensor
    value_buffer: Tensor
    keys_held: int
    values_held: int
    cumulative_length: int  # with a sliding window, of all the tokens so far
    sliding_window: int
    is_sliding: bool
    is_initialized: bool
    placed_like: Callable[[Tensor, Tensor], Tensor] | None = None  # a step's way to lay one out as a buffer

    keys, values = map(_filled, BUFFERS, COUNTS)

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        start, stop = self.keys_held, self.keys_held + keys.shape[-2]
        if not self.is_initialized or start == 0:
            return super().update(keys, values, *args, **kwargs)  # type: ignore[misc]
        if stop < self.key_buffer.shape[-2] and keys.dtype == self.key_buffer.dtype:
            if place := self.placed_like:
                keys, values = place(keys, self.key_buffer), place(values, self.value_buffer)
            self.key_buffer[..., start:stop, :] = keys
            self.value_buffer[..., start:stop, :] = values
            self.keys_held = self.values_held = stop
        else:
            self.keys, self.values = torch.cat([self.keys, keys], -2), torch.cat([self.values, values], -2)
        if not self.is_sliding:
            return self.keys, self.values
        self.cumulative_length += keys.shape[-2]
        first = start - self._in_view(start)
        return self.key_buffer[..., first:stop, :], self.value_buffer[..., first:stop, :]

    def _in_view(self, held: int) -> int:
        """Returns how many of the positions that it holds the next token attends to."""
        return min(held, self.sliding_window - 1) if self.is_sliding else held

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_appending, type(self).__bases__[1:], vars(self)  # pickle can't find its class by name

    def get_seq_length(self) -> int:
        return self.cumulative_length if self.is_sliding else self.keys_held

    def get_mask_sizes(self, query: int | Tensor) -> tuple[int, int]:
        length = query.shape[0] if isinstance(query, Tensor) else query  # some versions pass the positions
        seen = self._in_view(self.keys_held)
        return seen + length, self.get_seq_length() - seen

    def make_room(self, tokens: int, resize: Resize) -> None:
        """Makes the buffers long enough for so many more tokens, and one to spare."""
        held = self.keys_held
        if held and held + tokens >= self.key_buffer.shape[-2]:
            kept = held if getattr(self, "record_past", False) else self._in_view(held)  # for a later crop
            capacity = _next_prime(kept + tokens + max(kept // 8, _LEAST_ROOM))
            for buffer, count in zip(BUFFERS, COUNTS, strict=False):
                vars(self).update(
                    {buffer: resize(getattr(self, buffer), held - kept, held, capacity), count: kept}
                )


def _next_prime(n: int) -> int:
    """A capacity is prime: one that the length divided would make two strides equal, and need a new trace."""
    return next(k for k in itertools.count(n) if all(k % d for d in range(2, math.isqrt(k) + 1)))


@functools.cache
def _appending(cls: type) -> type:
    return type(cls.__name__, (Appending, cls), {})


def _new_appending(cls: type) -> Any:
    return object.__new__(_appending(cls))


def is_cache(item: object) -> bool:
    from transformers.cache_utils import Cache

    return isinstance(item, Cache)


def check_cache(cache: Any) -> None:
    """Raises for a kind of cache that can't stay sharded."""
    from transformers import cache_utils

    for part in (cache, *(x for x in vars(cache).values() if is_cache(x))):
        fixed = any(isinstance(layer, cache_utils.StaticLayer) for layer in getattr(part, "layers", ()))
        if fixed or isinstance(part, cache_utils.QuantizedCache) or getattr(part, "offloading", False):
            raise ArgumentError(
                f"hf_generate shards a dynamic cache, but it got a {type(part).__name__} that is static, "
                "quantized or offloaded. Leave the cache and its implementation out of the options."
            )


def _own_layers(cache: Any) -> list[Any]:
    """Returns the layers of self-attention. Those of cross-attention are filled once."""
    return getattr(getattr(cache, "self_attention_cache", cache), "layers", [])


def append_in_place(cache: Any) -> None:
    """Mixes `Appending` into each layer that holds keys, and would concatenate the next."""
    from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

    concatenating = DynamicLayer.update, DynamicSlidingWindowLayer.update
    for k, layer in enumerate(layers := _own_layers(cache)):
        if getattr(type(layer), "update", None) in concatenating and getattr(layer.keys, "ndim", 0) > 1:
            layers[k] = _new_appending(layer.__class__)
            for name, value in vars(layer).items():
                setattr(layers[k], name, value)


def appending_layers(cache: Any) -> list[Appending]:
    return [layer for layer in _own_layers(cache) if isinstance(layer, Appending)]


def omitted_mask(module: nn.Module, kwargs: Mapping[str, Any], cache: Any) -> dict[str, Tensor]:
    """Returns the mask of ones that `generate` drops. With it, one trace serves padded prompts too."""
    tokens, layers = kwargs.get("input_ids"), _own_layers(cache)
    if kwargs.get("attention_mask") is not None or getattr(tokens, "ndim", 0) != 2 or not layers:
        return {}
    only_attention = all(hasattr(layer, "update") and not hasattr(layer, "conv_states") for layer in layers)
    if not only_attention or "attention_mask" not in inspect.signature(module.forward).parameters:
        return {}
    rows, length = kwargs["input_ids"].shape
    return {"attention_mask": kwargs["input_ids"].new_ones(rows, cache.get_seq_length() + length)}


@dataclass(frozen=True)
class Described:
    """A cache or one of its layers, as a pytree."""

    cls: type
    attributes: Mapping[str, Any]


def described(item: Any, count: Callable[[str, int], object] = lambda kind, n: n) -> Any:
    """Returns a cache as a pytree, with `count(kind, n)` for each number that grows with the tokens.

    The kind is "window" for what a sliding window holds, and else "length".
    """
    if type(item) is list:
        return [described(part, count) for part in item]
    if not _is_part_of_cache(item.__class__):
        return item
    attributes = {name: described(part, count) for name, part in vars(item).items()}
    for name in COUNTS if isinstance(item, Appending) else ():
        if name in attributes:
            windowed = item.is_sliding and name != "cumulative_length"
            attributes[name] = count("window" if windowed else "length", attributes[name])
    return Described(type(item), attributes)


@functools.cache
def _is_part_of_cache(cls: type) -> bool:
    return any(base.__module__ == "transformers.cache_utils" for base in cls.__mro__)


def restored(item: Any, old: Any = None) -> Any:
    """Undoes `described`. It fills in the objects of `old`, if given, as a call of the model would have."""
    if type(item) is list:
        olds = old if type(old) is list else []
        return [restored(part, olds[k] if k < len(olds) else None) for k, part in enumerate(item)]
    if not isinstance(item, Described):
        return item
    new: Any = old if type(old) is item.cls else object.__new__(item.cls)
    new.__dict__ = {name: restored(part, vars(new).get(name)) for name, part in item.attributes.items()}
    return new
