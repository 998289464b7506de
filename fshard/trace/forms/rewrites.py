"""Ops that are recorded as other ops."""

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fshard.compat.schemas import schema_of
from fshard.compat.tracing import plain_dispatch
from fshard.graph import Target
from fshard.trace.forms import (
    aliases,
    batch_norm,
    ctc,
    embedding_bag,
    embeddings,
    indexing,
    masked_scatter,
    random,
)
from fshard.trace.origins import refuse
from fshard.trace.simplify import becomes_full

if TYPE_CHECKING:
    from fshard.trace.recorder import Recorder

aten = torch.ops.aten

# Takes the op's arguments by name. Returns its result, or NotImplemented to record it as it is.
Rewrite = Callable[["Recorder", Target, dict[str, Any]], Any]


@cache
def rewrite_for(op: Target) -> Rewrite | None:
    schema = schema_of(op)
    if random.is_random(schema):
        return random.rewrite
    if op is aliases.TIE:
        return aliases.record
    if schema.namespace != "aten" or schema.outs:
        return None
    if schema.name.startswith("_foreach_"):
        return _foreach
    if schema.name in batch_norm.FORWARD:
        return batch_norm.forward
    if schema.name in batch_norm.BACKWARD:
        return batch_norm.backward
    return _BY_NAME.get(schema.name)


def is_replaced(op: Target) -> bool:
    """Whether every call of the op is recorded as other ops, so that it needs no rule."""
    if rewrite_for(op) is random.rewrite:
        return random.sampler_of(schema_of(op)) is not None
    always = (_foreach, batch_norm.forward, batch_norm.backward)
    families = (masked_scatter.forward, masked_scatter.backward, ctc.forward, ctc.backward)
    bags = (embedding_bag.forward, embedding_bag.backward, embedding_bag.per_sample_weights_backward)
    return rewrite_for(op) in (*always, *families, *bags) or becomes_full(op)


def _foreach(recorder: "Recorder", op: Target, named: dict[str, Any]) -> Any:
    schema = schema_of(op)
    name = schema.name.removeprefix("_foreach_")
    count = len(next(item for item in named.values() if isinstance(item, (list, tuple))))
    if isinstance(named.get("scalars"), Tensor):
        problem = f"{op} reads its scalars from a tensor"
        named["scalars"] = recorder.contents(named["scalars"], problem, "Pass them as a list of numbers.")
        with plain_dispatch():
            named["scalars"] = named["scalars"].tolist()
    results = []
    for index in range(count):
        row = {k: v[index] if isinstance(v, (list, tuple)) else v for k, v in named.items()}
        results.append(_one_of_foreach(name, {key: row[key] for key in schema.arguments}))
    return None if schema.written else results


def _one_of_foreach(name: str, row: dict[str, Any]) -> Any:
    plain = name.removesuffix("_")
    if plain == "norm":
        return torch.linalg.vector_norm(row["self"], row["ord"], dtype=row.get("dtype"))
    if plain == "powsum":
        return row["self"].to(row["dtype"] or row["self"].dtype).abs().pow(row["ord"]).sum()
    if plain in ("maximum", "minimum"):
        name = name.replace(plain, "clamp_min" if plain == "maximum" else "clamp_max")
    options: dict[str, Any] = {key: row.pop(key) for key in ("alpha", "memory_format") if key in row}
    if plain in ("addcmul", "addcdiv"):
        options["value"] = row.popitem()[1]
    return getattr(aten, name)(*row.values(), **options)


def _copy(recorder: "Recorder", op: Target, named: dict[str, Any]) -> Any:
    return torch.empty_like(named["self"]).copy_(named["src"])


def _cast_number(recorder: "Recorder", op: Target, named: dict[str, Any]) -> Any:
    """`vmap` casts a Python number that meets one scalar for each example."""
    if isinstance(named["self"], Tensor):
        return NotImplemented
    with plain_dispatch():
        number = op(named["self"], dtype=named["dtype"])
    return recorder.inputs.literal(number).to(named["device"] or number.device)


def _as_strided_copy(recorder: "Recorder", op: Target, named: dict[str, Any]) -> Any:
    geometry = named["size"], named["stride"], named["storage_offset"]
    if "src" not in named:
        return named["self"].as_strided(*geometry).clone(memory_format=torch.contiguous_format)
    result = named["self"].clone()
    result.as_strided(*geometry).copy_(named["src"])
    return result


def _zero_tensor(recorder: "Recorder", op: Target, named: dict[str, Any]) -> Any:
    return torch.zeros(named["size"], dtype=named["dtype"], device=named["device"])


def _hidden_write(recorder: "Recorder", op: Target, named: dict[str, Any]) -> Any:
    raise refuse(f"{op} can't be traced", "Use plain batch norm: its statistics cover the global batch.")


_BY_NAME: dict[str, Rewrite] = {
    "batch_norm_update_stats": _hidden_write,
    "batch_norm_gather_stats": _hidden_write,
    "batch_norm_gather_stats_with_counts": _hidden_write,
    "index": indexing.index,
    "index_put": indexing.index_put,
    "index_put_": indexing.index_put,
    "_index_put_impl_": lambda _, op, n: aten.index_put_(
        n["self"], n["indices"], n["values"], n["accumulate"]
    ),
    "embedding": embeddings.forward,
    "embedding_dense_backward": embeddings.backward,
    "_embedding_bag": embedding_bag.forward,
    "_embedding_bag_forward_only": embedding_bag.forward,
    "_embedding_bag_backward": embedding_bag.backward,
    "_embedding_bag_per_sample_weights_backward": embedding_bag.per_sample_weights_backward,
    "masked_scatter": masked_scatter.forward,
    "masked_scatter_backward": masked_scatter.backward,
    "_ctc_loss": ctc.forward,
    "_ctc_loss_backward": ctc.backward,
    "copy": _copy,
    "_to_copy": _cast_number,
    "as_strided_copy": _as_strided_copy,
    "as_strided_scatter": _as_strided_copy,
    "_efficientzerotensor": _zero_tensor,
}
