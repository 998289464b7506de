"""The ranks of one save or load, which succeed or fail together."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor
from torch.distributed.tensor import DTensor

from fshard.checkpoint.leaves import Leaf, named_leaves
from fshard.errors import CheckpointError, FshardError
from fshard.run.ranks.comm import world_host
from fshard.run.ranks.host import Host
from fshard.run.ranks.together import first_fault
from fshard.run.tensors.flat_shard import FlatShard
from fshard.trees import Structure, flatten

T = TypeVar("T")


@dataclass(frozen=True)
class Team:
    host: Host
    what: str
    """The call, for comparing and for errors: "save('run/latest')"."""

    @staticmethod
    def of(tree: object, what: str) -> "Team":
        """Every rank of the process group, with the timeout of the tree's mesh."""
        tensors = (leaf for leaf in flatten(tree)[0] if isinstance(leaf, Tensor))
        sharded = next((x for x in tensors if isinstance(x, FlatShard | DTensor)), None)
        if sharded is None:
            return Team(world_host(None), what)
        mesh = sharded.form.comm.mesh if isinstance(sharded, FlatShard) else sharded.device_mesh
        return Team(world_host(mesh), what)

    @property
    def leads(self) -> bool:
        return self.host.index == 0

    def agree(self, lines: Sequence[str]) -> None:
        self.host.agree(self.what, lines)

    def leaves(self, tree: object) -> tuple[list[Leaf], Structure]:
        """The tree's leaves, once every rank is known to have the same."""
        leaves, structure = self.each(lambda: named_leaves(tree))
        self.agree([str(leaf) for leaf in leaves])
        return leaves, structure

    def each(self, action: Callable[[], T]) -> T:
        """This rank's result of `action`. If it fails on any rank, all raise `CheckpointError`."""
        try:
            result = action()
        except CheckpointError as error:
            first_fault(self.host, self.what, error)
            raise
        except Exception as error:
            message = str(error) if isinstance(error, FshardError) else f"{self.what} failed: {_cause(error)}"
            first_fault(self.host, self.what, CheckpointError(message))
            raise CheckpointError(message) from error
        if fault := first_fault(self.host, self.what, None):
            raise CheckpointError(f"Rank {fault.rank} failed in {self.what}. {fault.text}")
        return result


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, OSError) else f"{type(error).__name__}: {error}"
