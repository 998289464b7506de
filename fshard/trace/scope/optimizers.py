"""The Python numbers in the `torch.optim` objects that the step closes over, which a trace would freeze."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fshard.trace.scope.holders import ATOMS

_Stateful = Optimizer | LRScheduler


def _plain(item: object) -> object:
    """Its Python values, without its tensors."""
    if isinstance(item, dict):
        return [_plain(value) for value in item.values()]
    if isinstance(item, (list, tuple)):
        return [_plain(value) for value in item]
    return item if isinstance(item, ATOMS) else ...


def _numbers(item: _Stateful) -> object:
    return _plain((item.param_groups, item.state)) if isinstance(item, Optimizer) else item.last_epoch


class Optimizers:
    def __init__(self) -> None:
        self.stepped: dict[Optimizer, None] = {}
        self._before: dict[_Stateful, tuple[str, object]] = {}

    def see(self, name: str, item: object) -> None:
        if isinstance(item, Optimizer) or (isinstance(item, LRScheduler) and hasattr(item, "last_epoch")):
            self._before[item] = name, _numbers(item)

    @contextmanager
    def watching(self) -> Iterator[None]:
        thread = threading.get_ident()

        def note(optimizer: Optimizer, args: object, kwargs: object) -> None:
            if threading.get_ident() == thread:
                self.stepped[optimizer] = None

        with register_optimizer_step_pre_hook(note):
            yield

    def changed(self) -> list[str]:
        """The names of those whose numbers the step has changed."""
        return [name for item, (name, before) in self._before.items() if _numbers(item) != before]

    def validity(self) -> Callable[[], bool]:
        """A check that those that were stepped have the numbers that the step found in them."""
        found = [
            (item, self._before[item][1] if item in self._before else _numbers(item)) for item in self.stepped
        ]
        return lambda: all(_numbers(item) == numbers for item, numbers in found)
