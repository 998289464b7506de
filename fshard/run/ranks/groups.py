"""What the backends' groups share, and the group of one rank."""

from collections.abc import Sequence

from torch import Tensor

from fshard.group import Group, Wait, reduce_stacked


def ranges_of(whole: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
    return whole.split_with_sizes(list(sizes))


def then(first: Wait, second: Wait) -> Wait:
    def wait() -> None:
        first()
        second()

    return wait


def reduce_gathered(group: Group, out: Tensor, x: Tensor, kind: str, what: str) -> Wait:
    """An all-reduce for any dtype and kind: every rank reduces all the values, in the same order."""
    stacked = x.new_empty(group.size, len(x))

    def finish() -> None:
        out.copy_(reduce_stacked(stacked, kind))

    return then(group.all_gather(stacked.view(-1), x, [len(x)] * group.size, what), finish)


class SoloGroup:
    """One rank, with no process group."""

    size, index = 1, 0

    def all_gather(self, whole: Tensor, part: Tensor, sizes: Sequence[int], what: str) -> Wait:
        whole.copy_(part)
        return lambda: None

    def reduce_scatter(self, part: Tensor, whole: Tensor, sizes: Sequence[int], what: str) -> Wait:
        return self.all_gather(part, whole, sizes, what)

    def all_reduce(self, out: Tensor, x: Tensor, kind: str, what: str) -> Wait:
        return self.all_gather(out, x, (), what)

    def all_to_all(
        self, out: Tensor, x: Tensor, receive: Sequence[int], send: Sequence[int], what: str
    ) -> Wait:
        return self.all_gather(out, x, (), what)
