"""`FlatShard`: a tensor of which this rank holds one range of a unit's flat buffer."""

import weakref
from collections.abc import Callable, Container, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NoReturn

import torch
from torch import Tensor, UntypedStorage

from fshard.compat.tensors import make_wrapper, no_torch_function
from fshard.errors import FshardError
from fshard.ir import Layout, Run, Shape, spell
from fshard.ir.graph import find_in_call, map_arguments, map_call
from fshard.rules import is_elementwise
from fshard.runtime.ranks.comm import Communicator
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

    Elementwise ops and `zeros_like` work on it. Nothing on it communicates: an op that would have to
    raises, and `fshard.gather` gives the whole value.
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
        them: the step has then worked on a copy.
        """
        self.buffer = self._local = None
        if self._aliases and kept is not None and not any(alias in kept for alias in self._aliases):
            for alias in list(self._aliases.values()):
                alias.give_up()

    def _alias(self, view: "FlatShard") -> "FlatShard":
        if self._aliases is None:
            self._aliases = weakref.WeakValueDictionary({id(self): self})
        self._aliases[id(view)], view._aliases = view, self._aliases  # noqa: SLF001
        return view

    def to_local(self) -> Tensor:
        """Returns this rank's range, as a 1-D view of the buffer."""
        if self._local is None:
            if self.buffer is None:
                raise FshardError(
                    f"This FlatShard ({self.spec}) was donated to a sharded step, which took its memory. "
                    "Use the value that the step returned, or take the argument out of donate_argnums."
                )
            self._local = member_of(self.buffer, self.spec)
        return self._local

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"FlatShard({self.spec}, {'donated' if self.donated else f'local={self.to_local()}'})"

    def __deepcopy__(self, memo: dict[int, object]) -> "FlatShard":
        return FlatShard.of(self.spec, self.to_local().clone(), self.requires_grad)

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

        def wrap(local: Tensor) -> FlatShard:
            spec = first.spec
            return FlatShard.of(make_spec(spec.shape, local.dtype, spec.layout, spec.comm), local)

        if not op.is_view:
            return map_arguments(result, Tensor, wrap)
        same_kind = torch.is_inference_mode_enabled() == first.is_inference()
        with nullcontext() if same_kind else torch.inference_mode(first.is_inference()):  # as its base is
            return first._alias(wrap(result))  # noqa: SLF001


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
        if x.ndim == 0:
            return x
        if (
            type(x) not in (Tensor, torch.nn.Parameter)
            or torch.broadcast_shapes(x.shape, spec.shape) != spec.shape
        ):
            _refuse(f"{op} with a {type(x).__name__} of shape {tuple(x.shape)}", first)
        return relayout(
            x.expand(spec.shape), spec.shape, Layout.whole(spec.comm.shape), spec.layout, spec.comm
        )

    return localize


def _refuse(action: str, shard: FlatShard, remedy: str = "Do it inside a sharded step") -> NoReturn:
    shard.to_local()  # a donated shard has the more useful error
    raise FshardError(
        f"{action} needs more of this FlatShard ({shard.spec}) than the range that this rank holds. "
        f"{remedy}, or call fshard.gather on every rank first."
    )
