"""Takes apart a tensor that wraps others, such as a quantized weight, and puts it together again.

Such a tensor is one leaf of a user's tree. Where it crosses into fshard, `flatten_parts` yields the plain
tensors inside it, which are stored, gathered and saved as any others. Where it comes back out it is a
`PackedTensor`, and `rebuilt` makes the library's own tensor again: for a trace, or once the parts are whole.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, NoReturn, TypeVar, cast

import optree
import torch
from torch import Tensor

from fshard.compat.subclasses import is_torchs_wrapper
from fshard.compat.tensors import make_wrapper, no_torch_function
from fshard.errors import ArgumentError, FshardError
from fshard.trees import four_bit
from fshard.trees.containers import NAMESPACE
from fshard.trees.structure import Path, Structure, flatten, tree_map, without_addresses

T = TypeVar("T")

FORMAT = "format"
"""The key of the text that goes with the parts, by which ranks and checkpoints compare their packings."""

FROZEN = (
    "A quantized weight can't be trained. Keep it out of grad and the optimizer, as with "
    "fshard.partition(params, lambda path, p: p.requires_grad), and train adapters beside it."
)
_ANY_DEVICE = torch.device("meta")  # stands for the parts' device, which differs by rank


@dataclass(frozen=True)
class Packing:
    """All of a wrapper but the tensors inside it. The shape and dtype are those of the weight it encodes."""

    kind: type
    names: tuple[str, ...]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    context: Any = field(hash=False)

    @cached_property
    def text(self) -> str:
        return without_addresses(f"{self.kind.__name__}({list(self.shape)}, {self.dtype}, {self.context})")


class PackedTensor(Tensor):
    """A quantized weight whose `parts` may be sharded. It has the shape and dtype of the weight they encode.

    A step sees the library's own tensor in its place, and `fshard.gather` returns that too.
    """

    packing: Packing
    parts: Mapping[str, Tensor]

    __torch_function__ = no_torch_function

    @staticmethod
    def of(packing: Packing, parts: Iterable[Tensor]) -> "PackedTensor":
        named = dict(zip(packing.names, parts, strict=True))
        device = named[packing.names[0]].device
        packed: PackedTensor = make_wrapper(PackedTensor, packing.shape, dtype=packing.dtype, device=device)
        packed.packing, packed.parts = packing, named
        return packed

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"PackedTensor({self.packing.kind.__name__}, {list(self.shape)}, parts={list(self.parts)})"

    def __deepcopy__(self, memo: dict[int, object]) -> "PackedTensor":
        return PackedTensor.of(self.packing, deepcopy(list(self.parts.values()), memo))

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise FshardError(f"A {self} can't be pickled. Save it with fshard.save.")

    def requires_grad_(self, requires_grad: bool = True) -> "PackedTensor":
        if requires_grad:
            raise ArgumentError(FROZEN)
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if op in (torch.ops.aten.detach.default, torch.ops.aten.clone.default):
            return PackedTensor.of(args[0].packing, map(op, args[0].parts.values()))
        raise FshardError(
            f"{op} can't run on a quantized weight outside a step, where it is only packed parts. Do it "
            f"inside a sharded step, or call fshard.gather on every rank first. {FROZEN}"
        )


@dataclass(frozen=True)
class _Opened:
    """The node that stands for a wrapper while a tree is flattened. Its leaves rebuild a `PackedTensor`."""

    packing: Packing
    parts: Sequence[Any]


def _flatten(node: Any) -> tuple[list[Any], Packing, tuple[str, ...]]:
    return [*node.parts, node.packing.text], node.packing, (*node.packing.names, FORMAT)


def _unflatten(packing: Any, children: Iterable[Any]) -> Any:
    return PackedTensor.of(packing, list(children)[:-1])


optree.register_pytree_node(
    cast(Any, _Opened), _flatten, _unflatten, path_entry_type=optree.PyTreeEntry, namespace=NAMESPACE
)


@cache
def is_packed_type(kind: type) -> bool:
    """Returns whether its instances are tensors that wrap others, and that fshard takes apart."""
    if not issubclass(kind, Tensor) or is_torchs_wrapper(kind):
        return False
    return kind is PackedTensor or hasattr(kind, "__tensor_flatten__") or four_bit.is_weight_type(kind)


def is_packed(item: object) -> bool:
    return is_packed_type(cast(Any, type(item)))


def holds_packed(leaves: Iterable[object]) -> bool:
    return any(map(is_packed_type, set(map(type, leaves))))


def _opened(x: Any, path: Callable[[], Path] = tuple) -> _Opened:
    """`path` is asked only for an error."""
    if type(x) is PackedTensor:
        packing, parts = x.packing, list(x.parts.values())
    else:
        problem = four_bit.problem_with(x) or (x.requires_grad and f"requires grad. {FROZEN}")
        if problem:
            raise ArgumentError(f"{'.'.join(path()) or 'The tensor'} is a {type(x).__name__} that {problem}")
        packing, parts = _taken_apart(x)
    return _Opened(packing, [_opened(part, path) if is_packed(part) else part for part in parts])


def _taken_apart(x: Any) -> tuple[Packing, list[Tensor]]:
    if four_bit.is_weight(x):
        named, context = four_bit.take_apart(x)
        kind, shape, dtype = four_bit.weight_type(), tuple(x.quant_state.shape), x.quant_state.dtype
        return Packing(kind, tuple(named), shape, (), dtype, context), list(named.values())
    names, context = x.__tensor_flatten__()
    packing = Packing(type(x), tuple(names), tuple(x.shape), x.stride(), x.dtype, _on(_ANY_DEVICE, context))
    return packing, [getattr(x, name) for name in names]


def _on(device: torch.device, context: T) -> T:
    """Returns a copy of the context that names this device in place of any other."""
    return tree_map(lambda item: device if isinstance(item, torch.device) else item, context)


def flatten_parts(tree: object, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], Structure]:
    """Does `flatten`, but each wrapper yields its plain tensors, and then its format as text.

    The structure rebuilds each wrapper as a `PackedTensor`.
    """
    leaves, structure = flatten(tree, is_leaf)
    if not holds_packed(leaves):
        return leaves, structure

    def opened(position: int, leaf: object) -> object:
        return _opened(leaf, lambda: structure.paths()[position]) if is_packed(leaf) else leaf

    return flatten(structure.unflatten([opened(*each) for each in enumerate(leaves)]), is_leaf)


def named_parts(name: str, x: Tensor) -> list[tuple[str, Tensor]]:
    """Returns the plain tensors in a wrapper, each under its path. Any other tensor is its own only part."""
    if not is_packed(x):
        return [(name, x)]
    items, structure = flatten_parts({name: x})
    named = zip(structure.paths(), items, strict=True)
    return [(".".join(path), item) for path, item in named if isinstance(item, Tensor)]


def for_each_part(values: Sequence[T], tree: object) -> list[T]:
    """Returns a value for each item of `flatten_parts(tree)`, given one for each leaf of `flatten(tree)`."""
    counts = (len(flatten_parts(leaf)[0]) if is_packed(leaf) else 1 for leaf in flatten(tree)[0])
    return [value for value, count in zip(values, counts, strict=True) for _ in range(count)]


def wrappers_of(items: Sequence[Any], structure: Structure) -> list[tuple[Path, tuple[int, ...]] | None]:
    """Returns, for each item that `flatten_parts` gave, the path and shape of the wrapper that it lies in."""
    if all(kind is not _Opened for _, kind, _ in structure.containers()):
        return [None] * len(items)
    # An item that is no tensor may be a container that `is_leaf` kept whole.
    tree = structure.unflatten([item if isinstance(item, Tensor) else None for item in items])
    leaves, outer = flatten(tree)
    found = zip(outer.paths(), leaves, strict=True)
    return for_each_part([(path, x.packing.shape) if is_packed(x) else None for path, x in found], tree)


def rebuilt(tree: T, make_4bit: four_bit.Maker = four_bit.real_weight) -> T:
    """Returns the tree with the library's own tensor for each `PackedTensor`, whose parts must be whole."""

    def whole(x: Any) -> Any:
        if type(x) is not PackedTensor:
            return x
        packing, parts = x.packing, {name: whole(part) for name, part in x.parts.items()}
        kind: Any = packing.kind
        if four_bit.is_weight_type(kind):
            return four_bit.put_together(parts, packing.context, packing.shape, packing.dtype, make_4bit)
        context = _on(x.device, packing.context)
        return kind.__tensor_unflatten__(parts, context, torch.Size(packing.shape), packing.strides)

    leaves, structure = flatten(tree)
    return cast(T, structure.unflatten(list(map(whole, leaves)))) if holds_packed(leaves) else tree
