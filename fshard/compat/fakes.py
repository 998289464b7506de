"""Fake tensors, which have a shape, strides and a device but no data.

torch's `FakeTensor` is a meta tensor in C++, so torch asks Python for its device several times in each op,
and it is slow to construct. The fakes made here know their device in C++ and cost a tenth as much. No kernel
may run on them: `Fakes.call` swaps in torch's own for that.
"""

import inspect
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch._subclasses import fake_tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from fshard.compat.tensors import innermost, make_wrapper, storage_id

_C: Any = torch._C
_META = _C.DispatchKeySet(_C.DispatchKey.Meta)
_SET_STORAGE = torch.ops.aten.set_.source_Storage_storage_offset
_DATA = inspect.getattr_static(Tensor, "data")
_CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
storage_of: Callable[[Tensor], UntypedStorage] = _C.TensorBase.untyped_storage
_NO_DISPATCH = Tensor.__torch_dispatch__
_AS_IT_IS = nullcontext()
_UNMAPPED, _SPACING = 1 << 62, 1 << 42

FAKE_MODULE = fake_tensor.__name__
NEEDS_DATA = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
NO_FAKE_KERNEL = fake_tensor.UnsupportedOperatorException


class Geometry(NamedTuple):
    """How a tensor reads its storage."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    conj: bool = False
    neg: bool = False


def geometry_of(t: Tensor) -> Geometry:
    fields = tuple(t.shape), t.stride(), t.storage_offset(), t.dtype, t.is_conj(), t.is_neg()
    return tuple.__new__(Geometry, fields)  # skips the Python frame of the class's own constructor


class Fake(fake_tensor.FakeTensor):
    """A subclass, so that libraries which look for `FakeTensor` know not to read its data."""

    # Slots, since libraries copy one tensor's `__dict__` to another.
    __slots__ = ("fake_device", "fake_family", "fake_memo")

    constant = real_tensor = pytype = dispatch_keys = None
    fake_device: Any
    fake_family: "Fakes"
    fake_memo: Any  # the tracer's, about its storage and geometry: cleared when either may change
    device: Any = property(attrgetter("fake_device"))

    @property
    def data(self) -> Any:
        return _DATA.__get__(self)

    @data.setter
    def data(self, other: Tensor) -> None:
        _DATA.__set__(self, other)
        self.fake_memo = None

    @property
    def fake_mode(self) -> Any:  # type: ignore[override]
        return self.fake_family._mode

    def untyped_storage(self) -> UntypedStorage:
        """Returns a meta storage that stands for its own, which would refuse to give a pointer."""
        with _C.DisableTorchFunction(), _C._DisableTorchDispatch():
            own = storage_of(self)
            stand_ins = self.fake_family._stand_ins
            if own._cdata not in stand_ins:
                stand_in: Any = _meta_storage(own.nbytes())
                address = _UNMAPPED + len(stand_ins) * _SPACING if own.nbytes() else 0
                stand_in.data_ptr, stand_ins[own._cdata] = lambda: address, (own, stand_in)
            return stand_ins[own._cdata][1]

    def data_ptr(self) -> int:
        """Returns an address that holds nothing, but compares with other fakes' as a real one would."""
        start = self.untyped_storage().data_ptr()
        return start + int(self.storage_offset()) * self.itemsize if self.numel() else 0

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Runs an op that no mode sees: one after the trace, or the view that `as_subclass` takes."""
        fake = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Fake))
        family, storage = fake.fake_family, storage_of(fake) if func.is_view else None
        result = family.call(func, args, kwargs or {})
        return tree_map_only(Tensor, lambda x: family.make(geometry_of(x), x.device, storage), result)


class Fakes:
    """A family of fake tensors: those of one trace."""

    def __init__(self) -> None:
        self._mode: Any = fake_tensor.FakeTensorMode()
        self._stand_ins: dict[int, tuple[UntypedStorage, UntypedStorage]] = {}

    def empty(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        strides: Sequence[int] | None = None,
    ) -> Fake:
        """Returns a fake with a storage of its own, contiguous by default."""
        fake: Fake = make_wrapper(Fake, shape, strides, dtype=dtype, device=device)
        fake.fake_family, fake.fake_device, fake.fake_memo = self, device, None
        _C._set_throw_on_mutable_data_ptr(fake)  # or else C code would take the null pointer for its data
        return fake

    def make(self, geometry: Geometry, device: torch.device, storage: UntypedStorage | None = None) -> Fake:
        """Returns a fake that reads another's storage, or else the start of a new one."""
        shape, strides, offset, dtype, conj, neg = geometry
        fake = self.empty(shape, dtype, device, strides)
        if storage is not None:
            _SET_STORAGE.redispatch(_META, fake, storage, offset, shape, strides)
        if conj or neg:
            _C._set_conj(fake, conj)
            _C._set_neg(fake, neg)
        return fake

    def owns(self, tensor: Tensor) -> bool:
        return type(tensor) is Fake and tensor.fake_family is self

    def call(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Returns the result of `fn` on torch's own fakes, each a copy of one of these."""
        storages: dict[int, UntypedStorage] = {}

        def copy(fake: Fake) -> Tensor:
            shape, strides, offset, dtype, conj, neg = geometry_of(fake)
            storage = _meta_storage(storage_of(fake).nbytes())
            meta = torch.empty(0, dtype=dtype, device="meta")
            meta.set_(storages.setdefault(storage_id(fake), storage), offset, shape, strides)
            _C._set_conj(meta, conj)
            _C._set_neg(meta, neg)
            return fake_tensor.FakeTensor(self._mode, meta, fake.fake_device)

        with _C._DisableTorchDispatch(), _C.DisableTorchFunction(), _C._DisableFuncTorch():
            args, kwargs = tree_map_only(Fake, copy, (tuple(args), dict(kwargs)))
            symbolic = any(map(_is_symbolic, tree_leaves((args, kwargs))))
        self._mode.cache_enabled &= not symbolic  # its keys are made of SymPy's expressions
        with self.active(), _C._EnablePythonDispatcher() if symbolic else _AS_IT_IS:
            result = fn(*args, **kwargs)
            if fn is _CPU_ATTENTION and result[0].dtype == torch.float64:  # torch 2.11 gives float32 sums
                return result[0], result[1].double()
            return result

    @contextmanager
    def active(self) -> Iterator[None]:
        """Makes factories return torch's fakes. Shape errors are raised without also being logged."""
        log = logging.getLogger(FAKE_MODULE)
        disabled, log.disabled = log.disabled, True
        try:
            with self._mode:
                yield
        finally:
            log.disabled = disabled


def _meta_storage(nbytes: int) -> UntypedStorage:
    """Returns a storage with no data. Its own constructor would take no symbolic size."""
    return torch.empty((nbytes,), dtype=torch.uint8, device="meta").untyped_storage()


def _is_symbolic(item: object) -> bool:
    if isinstance(item, fake_tensor.FakeTensor):
        return item._has_symbolic_sizes_strides or _is_symbolic(storage_of(item).nbytes())
    return isinstance(item, (torch.SymInt, torch.SymFloat))


def as_view_of(base: Tensor) -> AbstractContextManager[object]:
    """Makes new fakes inference tensors just if `base` is one, as its views are, whatever the mode."""
    inference = base.is_inference()
    return _AS_IT_IS if inference == torch.is_inference_mode_enabled() else _C._InferenceMode(inference)


def change_geometry(op: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Runs an in-place op that changes only how a fake reads its storage, such as `t_` or `resize_`."""
    fake = args[0]
    if op is torch.ops.aten.set_.default:  # its kernel would take a storage on the meta device
        op, args = (
            torch.ops.aten.set_.source_Tensor,
            (fake, fake.fake_family.empty((0,), fake.dtype, fake.device)),
        )
    owns = {stand_in._cdata: own for own, stand_in in fake.fake_family._stand_ins.values()}
    args = [owns.get(x._cdata, x) if isinstance(x, UntypedStorage) else x for x in args]
    with _C._DisableTorchDispatch(), _C._PreserveDispatchKeyGuard():
        _C._set_meta_in_tls_dispatch_include(True)
        op(*args, **kwargs)
    fake.fake_memo = None


def wraps_fakes(item: object) -> bool:
    """Returns whether it is a tensor subclass that keeps fakes in its attributes, as a quantized one may."""
    if not isinstance(item, Tensor) or type(item) is Fake or type(item).__torch_dispatch__ is _NO_DISPATCH:
        return False
    return any(type(part) is Fake or wraps_fakes(part) for part in vars(item).values())


def is_fake(item: object) -> bool:
    return isinstance(item, Tensor) and isinstance(innermost(item), fake_tensor.FakeTensor)
