"""Private torch names for building and inspecting tensors, generators and pytree containers."""

import struct
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch._C import _functorch
from torch._functorch.pyfunctorch import (
    temporarily_clear_interpreter_stack,
    temporarily_pop_interpreter_stack,
)
from torch.autograd import forward_ad
from torch.autograd.graph import Node
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils import _pytree

_C: Any = torch._C
make_wrapper: Any = Tensor._make_wrapper_subclass
no_torch_function: Any = torch._C._disabled_torch_function_impl
no_subclass_functions: Callable[[], AbstractContextManager[None]] = _C.DisableTorchFunctionSubclass

storage_id: Callable[[Tensor], int] = _C._storage_id
"""Returns a number that is equal for tensors that share a storage, fake and empty ones too."""
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
"""Returns the number that this thread's next autograd node will get."""


BLOCK = 624  # words in the state of the CPU's Mersenne Twister

# After the seed: one more than the words left in the block, a flag, the next word's index, then the block.
_LEFT, _NEXT, _WORDS = 8, 16, 24
_BYTES = 5056

Flatten = Callable[[Any], Any]
"""A container to its children, its static data and, optionally, its children's keys."""
Unflatten = Callable[[Any, Iterable[Any]], Any]


def local_of(x: DTensor) -> Tensor:
    """Returns a DTensor's own local tensor, with no autograd node in between."""
    local = x._local_tensor
    return local.wait() if isinstance(local, AsyncCollectiveTensor) else local


def make_dtensor(
    local: Tensor, mesh: DeviceMesh, placements: tuple[Placement, ...], shape: tuple[int, ...]
) -> DTensor:
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=stride)


def set_data(x: Tensor, source: Tensor) -> None:
    """Gives a wrapper subclass the shape, dtype and device of another, as `x.data = source` does."""
    with _C._DisableTorchDispatch(), _C.DisableTorchFunction():
        _C.TensorBase.data.__set__(x, source)


def strided_shard(dim: int, split_factor: int) -> Placement:
    """Returns FSDP2's placement for a dimension that a later mesh axis has cut first."""
    return _StridedShard(dim, split_factor=split_factor)


def split_factor_of(placement: Placement) -> tuple[int, int] | None:
    """Returns the dimension and factor of a strided shard."""
    return (placement.dim, int(placement.split_factor)) if isinstance(placement, _StridedShard) else None


def storage_users(x: Tensor) -> int:
    """Returns a count that is higher by one for each live view of `x`."""
    return torch._C._storage_Use_Count(x.untyped_storage()._cdata)


def tensors_on(storage: torch.UntypedStorage) -> int:
    """Returns how many tensors share the storage."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


def watch_memory(x: Tensor) -> None:
    """Makes the storage copy-on-write. As it has no twin, the first pointer taken to it copies nothing."""
    torch._lazy_clone(x)


def is_untouched(x: Tensor) -> bool:
    """Returns whether nothing has taken a writable pointer to the storage since `watch_memory`."""
    return bool(_C._is_cow_tensor(x))


def below_autograd() -> AbstractContextManager[Any]:
    """Skips autograd and view tracking, like inference mode, but makes ordinary tensors."""
    guard: AbstractContextManager[Any] = torch._C._AutoDispatchBelowADInplaceOrView()
    return guard


def no_autocast() -> AbstractContextManager[Any]:
    guard: AbstractContextManager[Any] = torch._C._DisableAutocast()
    return guard


def profiling() -> bool:
    return bool(torch._C._autograd._profiler_enabled())


def is_ordinary(x: Tensor) -> bool:
    """Returns whether it is dense and has data."""
    return x.layout is torch.strided and not (x.is_meta or x.is_nested or x.is_quantized)


def is_twister(state: Tensor) -> bool:
    return state.shape == (_BYTES,)


def read_twister(state: Tensor) -> tuple[NDArray[np.uint32], int]:
    """Returns the current block of words, and how many of them have been drawn."""
    data = state.numpy().tobytes()
    (left,) = struct.unpack_from("i", data, _LEFT)
    return np.frombuffer(data, np.uint64, BLOCK, _WORDS).astype(np.uint32), BLOCK + 1 - left


def with_twister(state: Tensor, block: NDArray[np.uint32], drawn: int) -> Tensor:
    """Returns a copy of `state` for which `read_twister` gives these."""
    data = bytearray(state.numpy().tobytes())
    struct.pack_into("i", data, _LEFT, BLOCK + 1 - drawn)
    struct.pack_into("Q", data, _NEXT, drawn)
    data[_WORDS : _WORDS + 8 * BLOCK] = block.astype(np.uint64).tobytes()
    return torch.frombuffer(data, dtype=torch.uint8)


def registered_container(cls: type) -> tuple[Flatten, Unflatten] | None:
    """Returns how torch takes `cls` apart and rebuilds it, in optree's calling convention."""
    node = _pytree.SUPPORTED_NODES.get(cls)
    if node is None:
        return None

    def flatten(container: object) -> tuple[list[Any], Any, list[Hashable] | None]:
        if node.flatten_with_keys_fn is None:
            return *node.flatten_fn(container), None
        pairs, context = node.flatten_with_keys_fn(container)
        return [child for _, child in pairs], context, [_plain_key(key) for key, _ in pairs]

    return flatten, lambda context, children: node.unflatten_fn(list(children), context)


def _plain_key(key: object) -> Hashable:
    return next((getattr(key, field) for field in ("name", "key", "idx") if hasattr(key, field)), str(key))


def apply(function: type[torch.autograd.Function], *args: object) -> Tensor:
    """Calls `function.apply`, which torch leaves untyped, for a function with one result."""
    result: Tensor = function.apply(*args)
    return result


def transform_level() -> int:
    """Returns how many `torch.func` transforms are running."""
    return _functorch.maybe_current_level() or 0


def in_transform() -> bool:
    return _functorch.peek_interpreter_stack() is not None


def is_transformed(x: Tensor) -> bool:
    """Returns whether an op on `x` may be differentiated or batched."""
    return (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or (x.requires_grad and torch.is_grad_enabled())
    )


def untransformed() -> AbstractContextManager[object]:
    """Runs ops as if no transform were running, so that new tensors are ordinary ones."""
    context: AbstractContextManager[object] = temporarily_clear_interpreter_stack()
    return context


def layers(x: Tensor, level: int) -> Iterator[Tensor]:
    """Yields `x` as each transform up to `level` sees it, and last as plain autograd does."""
    while _functorch.is_functorch_wrapped_tensor(x):
        if 0 <= _functorch.maybe_get_level(x) <= level:
            yield x
        x = _functorch.get_unwrapped(x)
    yield x


def writes_to(x: Tensor) -> int:
    """Returns how often its memory has been written to. An inference tensor keeps no count."""
    return innermost(x)._version


def innermost(x: Tensor) -> Tensor:
    """Returns the tensor inside the transforms' wrappers."""
    while _functorch.is_functorch_wrapped_tensor(x):
        x = _functorch.get_unwrapped(x)
    return x


def tangents(x: Tensor, level: int) -> list[Tensor]:
    """Returns the tangents that forward-mode AD carries with `x`, in any of its layers up to `level`."""
    if forward_ad._current_level < 0:
        return []
    found = []
    with torch._C.DisableTorchFunction(), ExitStack() as stack:
        for layer in layers(x, level):
            while transform_level() > max(_functorch.maybe_get_level(layer), 0):
                stack.enter_context(temporarily_pop_interpreter_stack())
            if not _functorch.is_batchedtensor(layer):
                found.append(forward_ad.unpack_dual(layer).tangent)
    return [tangent for tangent in found if tangent is not None]


def node_number(node: Node) -> int:
    return node._sequence_nr()
