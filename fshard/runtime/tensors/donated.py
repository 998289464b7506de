"""Keeps a plain view of a flat buffer from being read after a step has written over it.

Under `no_shard` and "rows", users hold plain tensors, or `DTensor`s around them. One that is donated becomes
a `DonatedTensor`, which refuses to be used. An alias of it, such as a `detach()`, can't be found, but it can
be counted among the users of the storage. The step then works on a copy, and the alias keeps its values.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

from torch import Tensor, UntypedStorage
from torch.distributed.tensor import DTensor
from torch.nn import Parameter

from fshard.compat.tensors import local_of, no_subclass_functions, storage_id, tensors_on
from fshard.errors import FshardError
from fshard.ir import spell

GONE = "was donated to a sharded step, or was being updated in place by one that failed"

_METADATA = frozenset(
    {
        *("shape", "size", "ndim", "dim", "numel", "nelement", "__len__", "__hash__", "nbytes"),
        *("dtype", "itemsize", "element_size", "is_floating_point", "is_complex"),
        *("device", "is_cpu", "is_cuda", "is_meta", "layout", "is_nested", "is_quantized", "is_sparse"),
        *("stride", "storage_offset", "is_contiguous", "untyped_storage"),
        *("requires_grad", "is_leaf", "grad_fn", "grad", "_backward_hooks", "_post_accumulate_grad_hooks"),
        *("empty_like", "zeros_like", "ones_like", "full_like", "new_empty", "new_zeros"),
    }
)

_VIEWS: weakref.WeakKeyDictionary[UntypedStorage, dict[int, weakref.ref[Tensor]]] = (
    weakref.WeakKeyDictionary()
)
"""By `id`, the views of each storage that users have been given, or have donated."""


class DonatedTensor(Tensor):
    """What a donated tensor turns into. It still tells its shape and its layout, but not its values."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(getattr(func, "__self__", None), "__name__", "")
        if name not in _METADATA:
            refuse_donated("A tensor")
        with no_subclass_functions():
            return func(*args, **kwargs or {})

    def __format__(self, spec: str) -> str:
        return refuse_donated("A tensor") if spec else repr(self)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"DonatedTensor({spell(tuple(self.shape), self.dtype)})"


class _DonatedParameter(DonatedTensor, Parameter):
    pass


class _DonatedDTensor(DonatedTensor, DTensor):
    pass


def refuse_donated(what: str) -> NoReturn:
    raise FshardError(
        f"{what} {GONE}, so its values are gone. Use the value that the step returned, or load a checkpoint. "
        "To keep a snapshot, clone or gather it before the call, or take the argument out of donate_argnums."
    )


def mark_donated(tensors: Iterable[Tensor]) -> None:
    """Makes these plain tensors and `DTensor`s refuse any further use."""
    for x in tensors:
        if type(x) is Tensor:
            x.__class__ = DonatedTensor
        elif isinstance(x, DTensor):
            mark_donated([local_of(x)])
            x.__class__ = _DonatedDTensor
        else:
            x.__class__ = _DonatedParameter if isinstance(x, Parameter) else DonatedTensor


def note_views(buffer: Tensor, views: Iterable[Tensor]) -> None:
    """Notes views of `buffer` that users hold. Unlike an alias, such a view may be known to be safe."""
    known = _VIEWS.setdefault(buffer.untyped_storage(), {})
    before = len(known)
    known.update({id(x): weakref.ref(x) for x in views})
    if len(known).bit_length() > before.bit_length():  # each time that it doubles
        for key in [key for key, ref in known.items() if ref() is None]:
            del known[key]


def is_noted(x: Tensor) -> bool:
    """Returns whether `note_views` was given this very tensor."""
    ref = _VIEWS.get(x.untyped_storage(), {}).get(id(x))
    return ref is not None and ref() is x


def has_other_readers(buffer: Tensor, pieces: Sequence[Tensor], buffers: int) -> bool:
    """Returns whether writing over `buffer` might change a tensor in use, other than its `pieces`.

    `buffers` is the number of tensors on its storage that the call itself has made.
    """
    storage, ids = buffer.untyped_storage(), set(map(id, pieces))
    known, others = _VIEWS.setdefault(storage, {}), tensors_on(storage) - buffers - len(ids)
    if not known.keys() >= ids:
        note_views(buffer, pieces)
    start, stop = buffer.data_ptr(), buffer.data_ptr() + buffer.nbytes
    for key in known.keys() - ids if others else ():
        x = known[key]()
        if x is not None and storage_id(x) == storage_id(buffer):  # or else its `.data` has been set
            others -= isinstance(x, DonatedTensor) or not (x.numel() and start <= x.data_ptr() < stop)
    return others > 0
