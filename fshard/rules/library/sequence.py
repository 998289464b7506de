"""Strategies that keep a sequence split where an op reads across it: attention, and short shifts."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import Shard

from fshard.compat.attention import KERNELS
from fshard.ir.groups import Axis, find_axis
from fshard.ir.sizes import Window, hint, is_symbolic
from fshard.kernels.attention import Attention
from fshard.kernels.context import SplitAttention
from fshard.kernels.halo import fetch, overlap, part, pieces
from fshard.kernels.masks import Mask
from fshard.rules.base import Entry, EvenStrategy, OpInfo, named, named_local, results
from fshard.rules.build import REPLICATED, SUM, Strategies, strategy

_KERNEL_OF = {op: name for name, ops in KERNELS.items() for op in ops}
_POSITIONS = Shard(2)
_LONGEST_SHIFT = 16


def attention_by_position(info: OpInfo) -> Strategies:
    """Splits the positions, for fused attention or its backward op, unless it has dropout or a dense bias.

    Keys that are another sequence than the queries are whole.
    """
    args = named(info)
    query, key = args["query"], args["key"]
    dense = (
        args["dropout_p"] or args.get("attn_mask") or args.get("attn_bias") or args.get("return_debug_mask")
    )
    if dense or query.ndim != 4 or query.shape[0] != key.shape[0] or _KERNEL_OF.get(info.op) == "efficient":
        return  # that kernel's log-sum-exps are padded, so `ATTENTION` takes its place
    same = query.shape[2] == key.shape[2]
    if (args["is_causal"] and not same) or not key.shape[2]:
        return
    keys: Entry = _POSITIONS if same else REPLICATED
    inputs: dict[str, Entry] = dict.fromkeys(("query", "out", "logsumexp", "grad_out"), _POSITIONS)
    grads = [_POSITIONS if same else SUM] * 2
    outputs = [_POSITIONS, *grads] if "out" in args else [_POSITIONS] * 2 + [REPLICATED] * len(info.outputs)
    found = strategy(
        info, outputs, _of_own_positions if same else _of_own_queries, key=keys, value=keys, **inputs
    )
    yield EvenStrategy(found.inputs, found.outputs, found.handler)


def _of_own_positions(info: OpInfo, axis: str) -> Sequence[Tensor | None]:
    return _attend(info, find_axis(axis))


def _of_own_queries(info: OpInfo, axis: str) -> Sequence[Tensor | None]:
    return _attend(info, None)


def _attend(info: OpInfo, axis: Axis | None) -> Sequence[Tensor | None]:
    """Runs the op on this rank's queries. `axis` is the one that splits the keys too, if any."""
    whole, args = named(info), named_local(info)
    query, key, value = args["query"], args["key"], args["value"]
    found: Sequence[Tensor] = ()
    if 0 not in query.shape[:2]:  # else the axis's other ranks have nothing either
        attention, given = _attention_of(whole, args, _KERNEL_OF.get(info.op)), [query, key, value]
        if backward := "out" in args:
            given = [args["grad_out"], *given, args["out"], args["logsumexp"].flatten(2)]
        runner: Any = attention
        if axis:
            runner = SplitAttention.of(attention, axis, key)
        else:
            given.append((whole["query"].offset(2), 0))
        found = (runner.backward if backward else runner.forward)(*given)
    return [
        None
        if spec is None
        else (
            query.new_zeros(spec.local_shape, dtype=spec.dtype) if x is None else x.reshape(spec.local_shape)
        )
        for x, spec in itertools.zip_longest(found, info.outputs)  # the kernel's notes on dropout come last
    ]


def _attention_of(whole: dict[str, Any], args: dict[str, Any], kernel: str | None) -> Attention:
    lengths = whole["query"].shape[2], whole["key"].shape[2]
    if kernel:
        return Attention(Mask(*lengths, args["is_causal"]), args["scale"], [kernel] * 2)
    mask = Mask(*lengths, *(args[name] for name in ("is_causal", "window_size", "marks", "tests", "tile")))
    return Attention(mask, args["scale"], args["kernels"])


def _shift_of(info: OpInfo) -> tuple[int, int, Any] | None:
    """Returns the op as `out[i] = x[i + offset]`, or a fill beyond `x`: the dimension, offset and fill."""
    args, source, output = named(info), info.inputs[0], results(info)[0]
    if "pad" in args:
        padded = [k for k in range(0, len(args["pad"]), 2) if any(args["pad"][k : k + 2])]
        if len(padded) != 1:
            return None
        return source.ndim - 1 - padded[0] // 2, -args["pad"][padded[0]], args["value"]
    if len(info.inputs) > 1 or args["step"] != 1 or not source.ndim:
        return None
    dim, back = args["dim"] % source.ndim, "input_sizes" in args
    start = Window.of((output if back else source).shape[dim], args["start"], args["end"]).start
    return dim, -start if back else start, 0


def shift(info: OpInfo) -> Strategies:
    """Keeps a dimension split through a slice or a padding of only its ends, as when labels are shifted.

    The first dimension is left out: that is a batch, which is not shifted.
    """
    if (found := _shift_of(info)) is None or not found[0]:
        return
    dim, offset, _ = found
    before, after = info.inputs[0].shape[dim], results(info)[0].shape[dim]
    ends = offset, before - after - offset
    moved = 0 if any(map(is_symbolic, ends)) else sum(map(abs, ends))
    if 0 < moved <= min(_LONGEST_SHIFT, hint(before) // 4, hint(after) // 4):
        yield EvenStrategy((Shard(dim),), (Shard(dim),), _shifted)


def _shifted(info: OpInfo, name: str) -> Tensor:
    found, axis, x = _shift_of(info), find_axis(name), info.local_args[0]
    assert found is not None
    (dim, offset, fill), output = found, results(info)[0]
    length = info.inputs[0].shape[dim]
    spans = [range(own.start + offset, own.stop + offset) for own in pieces(output.shape[dim], axis.size)]
    wanted = [overlap(span, range(length)) for span in spans]
    fetched = fetch(x, dim, length, wanted, axis)
    if fetched.shape == output.local_shape:
        return fetched.contiguous()
    out = torch.full(output.local_shape, fill, dtype=x.dtype, device=x.device)
    part(out, dim, spans[axis.index], wanted[axis.index]).copy_(fetched)
    return out
