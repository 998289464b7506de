"""Private torch names for building tensors and running plain ones fast."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor.placement_types import _StridedShard

_C: Any = torch._C
make_wrapper: Any = Tensor._make_wrapper_subclass
no_torch_function: Any = torch._C._disabled_torch_function_impl


def local_of(x: DTensor) -> Tensor:
    """A DTensor's own local tensor, with no autograd node in between."""
    local = x._local_tensor
    return local.wait() if isinstance(local, AsyncCollectiveTensor) else local


def make_dtensor(
    local: Tensor, mesh: DeviceMesh, placements: tuple[Placement, ...], shape: tuple[int, ...]
) -> DTensor:
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=stride)


def like_dtensor(local: Tensor, like: DTensor, requires_grad: bool) -> DTensor:
    """Several times cheaper than `make_dtensor`."""
    construct: Any = DTensor
    result: DTensor = construct(local, like._spec, requires_grad=requires_grad)
    return result


def strided_shard(dim: int, split_factor: int) -> Placement:
    """FSDP2's placement for a dimension that a later mesh axis has cut first."""
    return _StridedShard(dim, split_factor=split_factor)


def split_factor_of(placement: Placement) -> tuple[int, int] | None:
    """The dimension and factor of a strided shard."""
    return (placement.dim, int(placement.split_factor)) if isinstance(placement, _StridedShard) else None


def storage_id(x: Tensor) -> int:
    """Equal for tensors that share a storage, fake and empty ones too."""
    return int(_C._storage_id(x))


def storage_users(x: Tensor) -> int:
    """A count that is higher by one for each live view of `x`."""
    return torch._C._storage_Use_Count(x.untyped_storage()._cdata)


def watch_memory(x: Tensor) -> None:
    """Makes the storage copy-on-write. As it has no twin, the first pointer taken to it copies nothing."""
    torch._lazy_clone(x)


def is_untouched(x: Tensor) -> bool:
    """Whether nothing has taken a writable pointer to the storage since `watch_memory`."""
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
    """Whether it is dense and has data."""
    return x.layout is torch.strided and not (x.is_meta or x.is_nested or x.is_quantized)
