"""Run a function on local pieces: the part of `shard_map` that needs no process group."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from fshard.compat.functorch import innermost
from fshard.layout import Place
from fshard.manual.boundary import Boundary, Enter, Leave
from fshard.manual.region import Region
from fshard.manual.specs import checked_dims, even_dims, spread
from fshard.trees import Path, flatten


def run_body(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    boundary: Boundary,
    in_specs: object,
    out_specs: object,
    *,
    dtensors: bool,
) -> Any:
    """`fn` between the ways in and out. With `dtensors`, split results stay split."""
    mesh = boundary.mesh
    if len(args) == 1 and not isinstance(in_specs, (tuple, list)):
        in_specs = (in_specs,)
    leaves, structure = flatten((args, dict(kwargs)))
    places = spread(in_specs, args, "shard_map's in_specs")
    places += [None] * (len(leaves) - len(places))
    entries = {
        index: even_dims(x, place or Place(), mesh, _describe("argument", path[1:]))
        for index, (x, place, path) in enumerate(zip(leaves, places, structure.paths(), strict=True))
        if isinstance(x, Tensor)
    }

    region = Region(boundary)
    for index, dims in entries.items():
        leaves[index] = Enter(boundary, dims, isinstance(innermost(leaves[index]), DTensor))(leaves[index])
    local_args, local_kwargs = structure.unflatten(leaves)
    with region.run():
        returned = fn(*local_args, **local_kwargs)
        results, structure = flatten(returned)
        results = [region.localize(x) if isinstance(x, Tensor) else x for x in results]

    exits, others = {}, {}
    places = spread(out_specs, returned, "shard_map's out_specs")
    for index, (x, place, path) in enumerate(zip(results, places, structure.paths(), strict=True)):
        what = _describe("result", path)
        if isinstance(x, Tensor):
            exits[index] = what, x, checked_dims(x, place or Place(), mesh, what)
        else:
            others[what] = x
    region.check_closed(x for _, x, _ in exits.values())
    boundary.check_results(list(exits.values()), others)
    for index, (_, x, dims) in exits.items():
        results[index] = Leave(boundary, dims, dtensors and max(dims) >= 0)(x)
    return structure.unflatten(results)


def _describe(kind: str, path: Path) -> str:
    return f"shard_map's {kind} {'.'.join(path)}".rstrip()
