"""The private parts of c10d, of `torch.distributed.checkpoint`'s files and of `torch.save`'s."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.checkpoint.filesystem import _StorageInfo

_ALL_GATHER = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_REDUCE_SCATTER = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def all_gather_single(whole: Tensor, part: Tensor, group: dist.ProcessGroup) -> dist.Work | None:
    work: dist.Work | None = _ALL_GATHER(whole, part, group=group, async_op=True)
    return work


def reduce_scatter_single(part: Tensor, whole: Tensor, group: dist.ProcessGroup) -> dist.Work | None:
    work: dist.Work | None = _REDUCE_SCATTER(part, whole, group=group, async_op=True)
    return work


def start_fake_world(size: int) -> None:
    """Makes this process rank 0 of `size` ranks whose collectives do nothing, to measure one rank."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=size, store=FakeStore())


def group_timeout(group: ProcessGroup) -> timedelta | None:
    """Returns how long the group's collectives wait, if its backend says."""
    for device in group._device_types:
        timeout = getattr(getattr(group._get_backend(device), "options", None), "_timeout", None)
        if isinstance(timeout, timedelta):
            return timeout
    return None


DCP_VERSION = "1.0.0"

_METADATA = "torch.distributed.checkpoint.metadata"
METADATA_GLOBALS = frozenset(
    {
        (_METADATA, "BytesStorageMetadata"),
        (_METADATA, "ChunkStorageMetadata"),
        (_METADATA, "Metadata"),
        (_METADATA, "MetadataIndex"),
        (_METADATA, "StorageMeta"),
        (_METADATA, "TensorProperties"),
        (_METADATA, "TensorStorageMetadata"),
        (_METADATA, "_MEM_FORMAT_ENCODING"),
        ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
        ("torch.serialization", "_get_layout"),
        *(
            (module, name)
            for module in ("pathlib", "pathlib._local")
            for name in ("PosixPath", "WindowsPath")
        ),
    }
)
"""The classes and functions that a `.metadata` pickle names, apart from dtypes and `torch.Size`."""


def storage_info(file: str, offset: int, length: int) -> object:
    """Returns the object that tells `dcp.load` where a record is."""
    return _StorageInfo(file, offset, length)


def elements_offset(archive: Any) -> int:
    """Returns where the elements start in a readable `torch.save` archive of one tensor."""
    reader: Any = torch._C.PyTorchFileReader(archive)
    return int(reader.get_record_offset("data/0"))
