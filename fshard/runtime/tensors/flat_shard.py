"""`FlatShard`: a tensor of which this rank holds one range of a unit's flat buffer."""

import itertools
import weakref
from collections.abc import Callable, Container, Sequence
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NoReturn

import torch
from torch import Tensor, UntypedStorage
from torch.distributed.tensor import DTensor

from fshard.compat.ops import schema_of
from fshard.compat.tensors import make_wrapper, no_torch_function, set_data
from fshard.errors import FshardError
from fshard.ir import Layout, Run, Shape, spell
from fshard.ir.graph import find, find_in_call, map_arguments, map_call
from fshard.rules import is_elementwise
from fshard.runtime.ranks.comm import Communicator
from fshard.runtime.tensors.corrections import agree_to_move, replicated
from fshard.runtime.tensors.donated import mark_donated, refuse_donated
from fshard.runtime.tensors.norms import pending_norm
from fshard.runtime.tensors.relayout import relayout

aten = torch.ops.aten

_SAME_POSITIONS = {
    aten.alias,
    aten.clone,
    aten.copy,
    aten.copy_,
    aten.detach,
    aten.empty_like,
    aten.fill,
    aten.fill_,
    aten.full_like,
    aten.ones_like,
    aten.zero_,
    aten.zeros_like,
}
_ON_LISTS = ("_foreach_", "_fused_adam_.", "_fused_adamw_.", "_fused_adagrad_.", "_fused_sgd_.")
_FOREACH_REDUCTIONS = ("_foreach_norm", "_foreach_max", "_foreach_powsum", "_foreach_mm")


@dataclass(frozen=True, eq=False)
class TensorSpec:
    """Everything about a sharded tensor but its data. `make_spec` gives equal ones as one object."""

    shape: Shape
    dtype: torch.dtype
    layout: Layout
    comm: Communicator

    def __str__(self) -> str:
        return spell(self.shape, self.dtype, self.layout, self.comm.shape)


make_spec = lru_cache(maxsize=1 << 16)(TensorSpec)


@dataclass(frozen=True, eq=False)
class FlatBuffer:
    """This rank's part of a run of a flat buffer."""

    data: Tensor
    run: Run


VIEWED: weakref.WeakKeyDictionary[UntypedStorage, Run] = weakref.WeakKeyDictionary()
"""The run that a storage holds. Under `no_shard` and "rows", users hold plain views, which can't say."""


class FlatShard(Tensor):
    """A tensor with the global shape, holding this rank's range of a unit's flat buffer.

    Elementwise ops and `zeros_like` work on it, and its norm is a pending `DTensor`. An op that would need
    the other ranks' ranges raises, and `fshard.gather` gives the whole value.
    """

    spec: TensorSpec
    buffer: FlatBuffer | None = None  # the buffer that it shares with its neighbours, if any
    _local: Tensor | None = None  # made on first use; a donated shard has neither
    _aliases: "weakref.WeakValueDictionary[int, FlatShard] | None" = None  # itself among them

    __torch_function__ = no_torch_function

    @staticmethod
    def of(spec: TensorSpec, local: Tensor, requires_grad: bool = False) -> "FlatShard":
        shard: FlatShard = make_wrapper(
            FlatShard, spec.shape, dtype=spec.dtype, device=local.device, requires_grad=requires_grad
        )
        shard.spec, shard._local = spec, local
        return shard

    @staticmethod
    def within(buffer: FlatBuffer, spec: TensorSpec, requires_grad: bool = False) -> "FlatShard":
        return members_of(buffer, [spec], [requires_grad])[0]

    @property
    def form(self) -> TensorSpec:
        """`spec`, under a name that programs may use."""
        return self.spec

    @property
    def block(self) -> FlatBuffer | None:
        """`buffer`, under a name that programs may use."""
        return self.buffer

    @property
    def donated(self) -> bool:
        return self.buffer is None and self._local is None

    def give_up(self, kept: Container[int] | None = None) -> None:
        """Lets go of the memory, because a step has taken it over.

        Given the ids of the arguments that were `kept`, its aliases do too, unless one of those is among
        them: the step has then worked on a copy. So does the piece that `to_local` has handed out.
        """
        if kept is not None and not (self._aliases and any(alias in kept for alias in self._aliases)):
            if self._local is not None and id(self._local) not in kept:
                mark_donated([self._local])
            if aliases := self._aliases:
                for alias in list(aliases.values()):
                    alias._aliases = None  # noqa: SLF001
                    alias.give_up(kept)
        self.buffer = self._local = None

    def aliased_by(self, view: "FlatShard") -> "FlatShard":
        """Returns `view`, which shares this shard's memory, and so must be given up with it."""
        if self._aliases is None:
            self._aliases = weakref.WeakValueDictionary({id(self): self})
        self._aliases[id(view)], view._aliases = view, self._aliases  # noqa: SLF001
        return view

    def to_local(self) -> Tensor:
        """Returns this rank's range, as a 1-D view of the buffer."""
        if self._local is None:
            if self.buffer is None:
                refuse_donated(f"This FlatShard ({self.spec})")
            self._local = member_of(self.buffer, self.spec)
        return self._local

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"FlatShard({self.spec}, {'donated' if self.donated else f'local={self.to_local()}'})"

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """Shares the memory of a shard that is laid out alike, and copies its range of a plain tensor."""
        if value.shape != self.shape:
            raise FshardError(
                f".data of a FlatShard ({self.spec}) can't be given the shape {tuple(value.shape)}, since "
                "its place in the unit's buffer is fixed. Change the gathered tree, and distribute it again."
            )
        if isinstance(value, FlatShard):
            spec, local = value.spec, value.to_local().detach()
        else:
            spec = make_spec(self.spec.shape, value.dtype, self.spec.layout, self.spec.comm)
            local = _range_of(value.detach(), self, "Setting .data").to(spec.comm.device, copy=True)
        set_data(self, FlatShard.of(spec, local))
        if self._aliases is not None and value is not self:
            del self._aliases[id(self)]
            self._aliases = None
        self.spec, self.buffer, self._local = spec, None, local
        if isinstance(value, FlatShard):
            value.aliased_by(self)

    def __deepcopy__(self, memo: dict[int, object]) -> "FlatShard":
        copy = FlatShard.of(self.spec, self.to_local().clone(), self.requires_grad)
        vars(copy).update(
            deepcopy({k: v for k, v in vars(self).items() if k not in FlatShard.__annotations__}, memo)
        )
        copy.grad = deepcopy(self.grad, memo) if self.is_leaf else None
        return copy

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        _refuse("Pickling", self, "Save it with fshard.save or fshard.save_safetensors")

    def tolist(self) -> NoReturn:
        _refuse("tolist()", self)

    def numpy(self, *, force: bool = False) -> NoReturn:
        _refuse("numpy()", self)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        first = find_in_call(args, kwargs, FlatShard)[0]
        if str(op) == "aten._has_compatible_shallow_copy_type.default":
            return False
        if (
            op is aten.linalg_vector_norm.default
            and (norm := _norm(schema_of(op).bind(args, kwargs))) is not None
        ):
            return norm
        if op.__name__.startswith(_ON_LISTS):
            return _foreach(op, args, kwargs, first)
        if not (op.overloadpacket in _SAME_POSITIONS or is_elementwise(op) or torch.Tag.pointwise in op.tags):
            parts = op.decompose(*args, **kwargs)  # inference mode hands composite ops over whole
            return _refuse(str(op), first) if parts is NotImplemented else parts
        written = kwargs.get("out", args[0] if op.overloadpacket.__name__.endswith("_") else None)
        if written is not None and not isinstance(written, FlatShard):
            _refuse(f"{op} into a plain tensor", first)
        local_args, local_kwargs = map_call(args, kwargs, Tensor, _localizer(first, str(op)))
        result = op(*local_args, **local_kwargs)
        if written is not None:
            return written
        if not op.is_view:
            return map_arguments(result, Tensor, partial(_like, first))
        same_kind = torch.is_inference_mode_enabled() == first.is_inference()
        with nullcontext() if same_kind else torch.inference_mode(first.is_inference()):  # as its base is
            return first.aliased_by(_like(first, result))


def members_of(
    buffer: FlatBuffer, specs: Sequence[TensorSpec], requires_grad: Sequence[bool]
) -> list[FlatShard]:
    """Returns a `FlatShard` for each of these members of `buffer`."""
    device, strided, shards = buffer.data.device, torch.strided, []
    for spec, flag in zip(specs, requires_grad, strict=True):
        # By position, since parsing keywords is a quarter of the cost.
        shard = make_wrapper(
            FlatShard, spec.shape, None, None, None, spec.dtype, strided, device, False, flag
        )
        shard.spec, shard.buffer = spec, buffer
        shards.append(shard)
    return shards


def member_of(buffer: FlatBuffer, spec: TensorSpec) -> Tensor:
    """Returns the view of `buffer` that holds one member's range."""
    slot, comm = spec.layout.slot, spec.comm
    assert slot is not None
    start = buffer.run.offset(slot.index, slot.segment.rank(comm.coords))
    return buffer.data.narrow(0, start, spec.layout.local_shape(spec.shape, comm.coords)[0])


def _localizer(first: FlatShard, op: str) -> Callable[[Tensor], Tensor]:
    spec = first.spec

    def localize(x: Tensor) -> Tensor:
        if isinstance(x, FlatShard):
            if x.spec.layout != spec.layout:
                _refuse(f"{op} with a FlatShard of another layout", x)
            return x.to_local()
        if isinstance(x, DTensor) and x.ndim == 0:  # such as a factor made of norms
            agree_to_move(x.device_mesh, x.placements, replicated(x))
            return x.full_tensor()
        return x if x.ndim == 0 else _range_of(x, first, op)

    return localize


def _range_of(x: Tensor, shard: FlatShard, op: str) -> Tensor:
    """Returns the elements of a plain tensor that go with those of `shard` on this rank."""
    spec = shard.spec
    if (
        type(x) not in (Tensor, torch.nn.Parameter)
        or torch.broadcast_shapes(x.shape, spec.shape) != spec.shape
    ):
        _refuse(f"{op} with a {type(x).__name__} of shape {tuple(x.shape)}", shard)
    return relayout(x.expand(spec.shape), spec.shape, Layout.whole(spec.comm.shape), spec.layout, spec.comm)


def _like(first: FlatShard, local: Tensor) -> FlatShard:
    spec = first.spec
    return FlatShard.of(make_spec(spec.shape, local.dtype, spec.layout, spec.comm), local)


def _norm(named: dict[str, Any]) -> Tensor | None:
    """Returns the result of `vector_norm`, if that is of the whole tensor and the ranks' norms give it."""
    x: FlatShard = named["self"]
    if named["dim"] is not None or named["keepdim"] or not named["ord"] > 0:
        return None
    return pending_norm(x.to_local(), x.spec.layout, x.spec.comm, named["ord"], named["dtype"])


def _foreach(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], shard: FlatShard) -> list[Tensor] | None:
    """Runs an elementwise op on lists of tensors as one such op on their ranges."""
    schema = schema_of(op)
    if schema.name in _FOREACH_REDUCTIONS or schema.outs:
        _refuse(str(op), shard)
    lists = {
        k: list(arg) for k, arg in enumerate(args) if isinstance(arg, (list, tuple)) and find(arg, Tensor)
    }
    if others := find_in_call([arg for k, arg in enumerate(args) if k not in lists], kwargs, FlatShard):
        _refuse(f"{op} as the scalar", others[0])
    rows = itertools.zip_longest(*lists.values())  # the op itself refuses lists of different lengths
    firsts = [next(iter(find(row, FlatShard)), None) for row in rows]
    for tensors in lists.values():
        for position, (x, first) in enumerate(zip(tensors, firsts, strict=False)):
            if first is None:
                continue
            if schema.written and tensors is lists[0] and x is not first:
                _refuse(f"{op} into a plain tensor", first)
            tensors[position] = _localizer(first, str(op))(x)
    results = op(*(lists.get(k, arg) for k, arg in enumerate(args)), **kwargs)
    if schema.written:
        return None
    return [x if first is None else _like(first, x) for x, first in zip(results, firsts, strict=True)]


def _refuse(action: str, shard: FlatShard, remedy: str = "Do it inside a sharded step") -> NoReturn:
    shard.to_local()  # a donated shard has the more useful error
    raise FshardError(
        f"{action} needs more of this FlatShard ({shard.spec}) than the range that this rank holds. "
        f"{remedy}, or call fshard.gather on every rank first."
    )
