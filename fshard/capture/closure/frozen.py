"""Python state that needs more than guards: random generators, and the numbers in `torch.optim` objects."""

import pickle
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fshard.capture.closure.holders import ATOMS
from fshard.errors import warn


@dataclass(slots=True)
class _Generator:
    owner: object
    get: Callable[[], Any]
    put: Callable[[Any], None]
    state: bytes = b""

    def now(self) -> bytes:
        return pickle.dumps(self.get())


class Generators:
    def __init__(self) -> None:
        self._known: dict[str, _Generator] = {}
        self._drawn: dict[str, None] = {}
        self._mark()

    def see(self, name: str, item: Any) -> None:
        """Watches an object that the step can reach, if it is a generator."""
        numpy = sys.modules.get("numpy.random")
        if type(item) is random.Random:
            self._add(f"the generator {name}", item, item.getstate, item.setstate)
        elif type(item) is getattr(numpy, "RandomState", None):
            self._add(f"the generator {name}", item, lambda: item.get_state(legacy=False), item.set_state)
        elif type(item) is getattr(numpy, "Generator", None):
            bits = item.bit_generator
            self._add(
                f"the generator {name}", item, lambda: bits.state, lambda to: setattr(bits, "state", to)
            )

    @contextmanager
    def excused(self) -> Iterator[None]:
        """Draws made meanwhile are not the step's."""
        self._note()
        yield
        self._mark()

    def rewind(self) -> None:
        for generator in self._known.values():
            generator.put(pickle.loads(generator.state))

    def drawn(self, may_be_by_step: Callable[[object], bool]) -> list[str]:
        self._note()
        return [name for name in self._drawn if may_be_by_step(self._known[name].owner)]

    def _add(self, name: str, owner: object, get: Callable[[], Any], put: Callable[[Any], None]) -> None:
        self._known.setdefault(name, _Generator(owner, get, put, pickle.dumps(get())))

    def _note(self) -> None:
        self._drawn.update((name, None) for name, known in self._known.items() if known.now() != known.state)

    def _mark(self) -> None:
        self._add(
            "Python's random module",
            getattr(random.random, "__self__", None),
            random.getstate,
            random.setstate,
        )
        if numpy := sys.modules.get("numpy.random"):
            self._add(
                "NumPy's global generator",
                numpy.get_state.__self__,
                lambda: numpy.get_state(legacy=False),
                numpy.set_state,
            )
        for generator in self._known.values():
            generator.state = generator.now()


def warn_of_draws(names: list[str]) -> None:
    if names:
        warn(
            f"The step draws from {' and '.join(names)}, so it is traced anew on every call, which is slow. "
            "Draw with torch (torch.rand, torch.randint), or draw outside the step and pass the values in as "
            "tensors, such as Wav2Vec2's mask_time_indices."
        )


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
        """Returns the names of those whose numbers the step has changed."""
        return [name for item, (name, before) in self._before.items() if _numbers(item) != before]
