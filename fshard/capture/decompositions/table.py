"""Ops that are recorded as other ops."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from fshard.capture.decompositions.embeddings import (
    embedding_backward,
    embedding_bag_backward,
    embedding_bag_forward,
    embedding_forward,
    per_sample_weights_backward,
)
from fshard.capture.decompositions.indexing import (
    bincount,
    index,
    index_put,
    masked_scatter_backward,
    masked_scatter_forward,
    masked_select,
)
from fshard.capture.decompositions.layers import (
    BATCH_NORM_BACKWARD,
    BATCH_NORM_FORWARD,
    batch_norm_backward,
    batch_norm_forward,
    ctc_backward,
    ctc_forward,
)
from fshard.capture.decompositions.random import decompose_random, is_random, sampler_of
from fshard.capture.decompositions.scalars import TIE, record_tie
from fshard.capture.origins import refuse
from fshard.capture.recorder import Decomposer, Recorder
from fshard.compat.ops import Target, schema_of
from fshard.compat.tracing import in_forward_ad, plain_dispatch
from fshard.ir.simplify import becomes_full

aten = torch.ops.aten


@cache
def decomposer_for(op: Target) -> Decomposer | None:
    schema = schema_of(op)
    if is_random(schema):
        return decompose_random
    if op is TIE:
        return record_tie
    if schema.namespace != "aten" or schema.outs:
        return None
    if schema.name.startswith("_foreach_"):
        return _foreach
    if schema.name in BATCH_NORM_FORWARD:
        return batch_norm_forward
    if schema.name in BATCH_NORM_BACKWARD:
        return batch_norm_backward
    return _BY_NAME.get(schema.name)


def is_replaced(op: Target) -> bool:
    """Returns whether every call of the op is recorded as other ops, so that it needs no rule."""
    if decomposer_for(op) is decompose_random:
        return sampler_of(schema_of(op)) is not None
    always = (_foreach, batch_norm_forward, batch_norm_backward)
    families = (masked_scatter_forward, masked_scatter_backward, ctc_forward, ctc_backward)
    bags = (embedding_bag_forward, embedding_bag_backward, per_sample_weights_backward)
    return decomposer_for(op) in (*always, *families, *bags) or becomes_full(op)


def _foreach(recorder: Recorder, op: Target, named: dict[str, Any]) -> Any:
    schema = schema_of(op)
    name = schema.name.removeprefix("_foreach_")
    count = len(next(item for item in named.values() if isinstance(item, (list, tuple))))
    if isinstance(named.get("scalars"), Tensor):
        problem = f"{op} reads its scalars from a tensor"
        named["scalars"] = recorder.contents(named["scalars"], problem, "Pass them as a list of numbers.")
        with plain_dispatch():
            named["scalars"] = named["scalars"].tolist()
    results = []
    for position in range(count):
        row = {k: v[position] if isinstance(v, (list, tuple)) else v for k, v in named.items()}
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


def _copy(recorder: Recorder, op: Target, named: dict[str, Any]) -> Any:
    return torch.empty_like(named["self"]).copy_(named["src"])


def _cast_number(recorder: Recorder, op: Target, named: dict[str, Any]) -> Any:
    """Records the cast that `vmap` makes of a Python number that meets one scalar for each example."""
    if isinstance(named["self"], Tensor):
        return NotImplemented
    with plain_dispatch():
        number = op(named["self"], dtype=named["dtype"])
    return recorder.inputs.literal(number).to(named["device"] or number.device)


def _as_strided_copy(recorder: Recorder, op: Target, named: dict[str, Any]) -> Any:
    geometry = named["size"], named["stride"], named["storage_offset"]
    if "src" not in named:
        return named["self"].as_strided(*geometry).clone(memory_format=torch.contiguous_format)
    result = named["self"].clone()
    result.as_strided(*geometry).copy_(named["src"])
    return result


def _zero_tensor(recorder: Recorder, op: Target, named: dict[str, Any]) -> Any:
    if not named["size"] and named["device"].type == "cpu" and in_forward_ad():
        # It may be the tangent of a Python number, which the dispatcher reads back as one.
        with plain_dispatch():
            return torch.zeros((), dtype=named["dtype"], device="cpu")
    return torch.zeros(named["size"], dtype=named["dtype"], device=named["device"])


def _hidden_write(recorder: Recorder, op: Target, named: dict[str, Any]) -> Any:
    raise refuse(f"{op} can't be traced", "Use plain batch norm: its statistics cover the global batch.")


_BY_NAME: dict[str, Decomposer] = {
    "batch_norm_update_stats": _hidden_write,
    "batch_norm_gather_stats": _hidden_write,
    "batch_norm_gather_stats_with_counts": _hidden_write,
    "index": index,
    "index_put": index_put,
    "index_put_": index_put,
    "_index_put_impl_": lambda _, op, n: aten.index_put_(
        n["self"], n["indices"], n["values"], n["accumulate"]
    ),
    "embedding": embedding_forward,
    "embedding_dense_backward": embedding_backward,
    "_embedding_bag": embedding_bag_forward,
    "_embedding_bag_forward_only": embedding_bag_forward,
    "_embedding_bag_backward": embedding_bag_backward,
    "_embedding_bag_per_sample_weights_backward": per_sample_weights_backward,
    "masked_select": masked_select,
    "bincount": bincount,
    "masked_scatter": masked_scatter_forward,
    "masked_scatter_backward": masked_scatter_backward,
    "_ctc_loss": ctc_forward,
    "_ctc_loss_backward": ctc_backward,
    "copy": _copy,
    "_to_copy": _cast_number,
    "as_strided_copy": _as_strided_copy,
    "as_strided_scatter": _as_strided_copy,
    "_efficientzerotensor": _zero_tensor,
}
