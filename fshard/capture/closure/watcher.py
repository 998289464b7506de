"""What the step reads and changes beyond its arguments."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from fshard.capture.closure.frozen import Generators, Optimizers
from fshard.capture.closure.gradients import Gradients, grad_in
from fshard.capture.closure.holders import Holder, Snapshot, fixed
from fshard.capture.closure.reach import Reach, other_threads_run_users_code, validity
from fshard.capture.inputs import Closed, excuse
from fshard.capture.recorder import Recorder
from fshard.compat.fakes import is_fake
from fshard.compat.frames import can_watch_calls, watching_calls
from fshard.compat.tensors import innermost, storage_id
from fshard.errors import TraceError
from fshard.ir.graph import Value
from fshard.ir.trace import Captured


@dataclass(frozen=True)
class Leftover:
    """An entry that the step has assigned, and the fake tensors that it now leads to."""

    snapshot: Snapshot
    key: Any
    fakes: list[Tensor]

    @property
    def name(self) -> str:
        return self.snapshot.spell(self.snapshot.name, self.key)


class Closure:
    def __init__(self, recorder: Recorder, gradients: Gradients, roots: Sequence[object]) -> None:
        self._recorder, self._gradients = recorder, gradients
        self.optimizers, self.generators = Optimizers(), Generators()
        self._reach = Reach(self._see_object, presume_calls=not can_watch_calls())
        self._started_alone = not other_threads_run_users_code()
        self._called: set[nn.Module] = set()
        self._maybe_new: set[int] = set()  # ids of objects that were found only by calling a module
        for root in roots:
            self._reach.walk("", root)

    @property
    def modules(self) -> list[nn.Module]:
        return self._reach.modules

    @contextmanager
    def watching(self) -> Iterator[None]:
        calls = watching_calls(lambda f: self._reach.enter(f.f_code, f.f_globals), self.generators.excused)
        with self.optimizers.watching(), calls:
            yield

    def alone(self) -> bool:
        """Whether no other thread has been seen running the user's code, now or before the step."""
        return self._started_alone and not other_threads_run_users_code()

    def see(self, module: nn.Module) -> None:
        """Notes a module that is about to run."""
        if module not in self._called:
            self._called.update(module.modules())
            if id(module) not in self._reach.seen:
                known = len(self._reach.seen)
                self._reach.walk(type(module).__name__, module)
                self._maybe_new.update(list(self._reach.seen)[known:])

    def _see_object(self, name: str, item: object) -> None:
        self.optimizers.see(name, item)
        self.generators.see(name, item)

    def changes(self) -> dict[Value, Value]:
        """The final value of each closed-over tensor that was written to, or replaced in its holder.

        A replaced tensor is put back, since each call will write to it.
        """
        recorder, changes = self._recorder, {}
        for buffer in self._replaced_buffers():
            recorder.inputs.adopt(buffer)
        gradients = self._gradients.changes()
        closed = [item for item in recorder.inputs.closed.values() if not is_fake(item.tensor)]
        sharers = Counter(storage_id(item.tensor) for item in closed)
        for item in closed:
            places = self._reach.places.get(id(item.tensor), ())
            replaced = [(h, new) for h in places if h.put and isinstance(new := h.read(), Tensor)]
            replaced = [(holder, new) for holder, new in replaced if is_fake(new)]
            holder, held = replaced[0] if replaced else (None, item.fake)
            final = recorder.value_of(innermost(held))
            for place, new in replaced:
                if new is held:
                    place.write(item.tensor)
            if final is item.value:
                continue
            if (final.shape, final.dtype) != (item.value.shape, item.value.dtype):
                raise TraceError(
                    f"The step replaces {(holder or self._holders_of(item)[0]).name}, which it closes over, "
                    "with a tensor of another shape or dtype. Pass it as an argument, and return the "
                    "new value."
                )
            if sharers[storage_id(item.tensor)] > 1:
                raise TraceError(
                    f"The step writes to {self._holders_of(item)[0].name}, which shares memory with another "
                    "tensor that it closes over. Close over one of them, and take the view inside the step."
                )
            changes[item.value] = final
        return changes | gradients

    def _replaced_buffers(self) -> Iterator[Tensor]:
        """The real buffers in whose place a module now has a fake of the same kind."""
        for module, (_, _, buffers, _) in self._reach.tables.items():
            for name, new in module.named_buffers(recurse=False):
                old = buffers.before.get(name)
                if old is None or is_fake(old) or not is_fake(new):
                    continue
                if (old.shape, old.dtype) == (new.shape, new.dtype):
                    yield old

    def leftovers(self) -> list[Leftover]:
        found, old = [], self._reach.seen.keys() - self._maybe_new
        for snapshot in self._reach.snapshots:
            for key, item in snapshot.changes().items():
                within = Reach()
                within.walk("", item, skip=old)
                fakes = [innermost(x) for x in within.seen.values() if isinstance(x, Tensor)]
                if fakes := list(filter(self._recorder.fakes.owns, fakes)):
                    found.append(Leftover(snapshot, key, fakes))
        return found

    def moved(self) -> list[str]:
        """The places that the step has taken a tensor out of, which it also used."""
        return [
            holder.name
            for key, item in self._recorder.inputs.closed.items()
            if key not in self._reach.lent
            for holder in self._reach.places.get(key, ())
            if holder.read() is not item.tensor
        ]

    def names_of(self, tensor: Tensor) -> list[str]:
        return [holder.name for holder in self._reach.places.get(id(tensor), ())]

    def remove(self, leftovers: Sequence[Leftover], caches: Collection[str] = ()) -> None:
        """Undoes assignments of fake tensors, which would break later uses of what holds them.

        What a module or one of the `caches` has noted beside them, such as their length, goes too.
        """
        in_modules = {tables[0] for tables in self._reach.tables.values()}
        for leftover in reversed(leftovers):  # so that a list's earlier entries keep their positions
            snapshot, is_cache = leftover.snapshot, leftover.name in caches
            whole = is_cache and id(snapshot.owner) not in self._reach.namespaces
            snapshot.undo(None if whole or snapshot in in_modules else [leftover.key])
            if snapshot.home and (is_cache or snapshot.home in in_modules):
                snapshot.home.undo()

    def undo(self) -> None:
        """Undoes the step's assignments and draws, unless they can't be told from another thread's."""
        if not self.alone():
            return
        self.generators.rewind()
        reach = self._reach
        lent = {
            table for module in reach.modules if id(module) in reach.lent for table in reach.tables[module]
        }
        for snapshot in reversed(reach.snapshots):
            if snapshot not in lent:
                snapshot.undo()

    def captured(self, used: Collection[Value]) -> tuple[dict[Value, Captured], Callable[[], bool]]:
        """The closed-over tensors among `used`, and a check that the trace still describes the step."""
        closed, owners = self._recorder.inputs.closed, self._gradients.owners()
        grads = {id(grad) for _, grad in owners}
        needed = [item.tensor for key, item in closed.items() if item.value in used and key not in grads]
        self._reach.search([*needed, *(owner for owner, _ in owners)])

        def holder_of(tensor: Tensor) -> Holder:
            return next(iter(self._reach.holders_of(tensor)), fixed("a tensor", tensor))

        for owner, grad in owners:
            if grad is not None:
                self._reach.places.setdefault(id(grad), []).insert(0, grad_in(holder_of(owner)))
        effects = self._gradients.effects(holder_of)
        captured, tensors = {}, []
        for item in closed.values():
            if item.value not in used and item.value not in effects.captured:
                continue
            holders = self._holders_of(item)
            if item.tensor.is_meta and not excuse():
                raise TraceError(
                    f"The step uses {holders[0].name} at {item.source}, but it is on the meta device "
                    "and has no data. Pass it as an argument, or give the model to fshard.distribute, "
                    "which fills in its buffers. They must then stay on the module: don't move it to meta."
                )
            captured[item.value] = Captured(holders[0].name, holders[0].read)
            tensors.append((item.tensor, holders))
        tensors += [
            (owner, [holder_of(owner)])
            for owner, _ in owners
            if id(owner) not in closed or closed[id(owner)].value not in captured
        ]
        checks = validity(self._reach, tensors), effects.still_valid, self.optimizers.validity()
        return captured | effects.captured, lambda: all(check() for check in checks)

    def _holders_of(self, item: Closed) -> list[Holder]:
        holders = self._reach.holders_of(item.tensor)
        return holders or [fixed(f"the tensor first used at {item.source}", item.tensor)]
