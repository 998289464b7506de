"""What the step does with the `.grad` of its arguments, and of the tensors that it closes over."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fshard.capture.closure.holders import Holder, dotted
from fshard.capture.recorder import Recorder
from fshard.compat.fakes import is_fake
from fshard.compat.tensors import innermost
from fshard.errors import TraceError
from fshard.ir.builder import twin
from fshard.ir.graph import Value
from fshard.ir.trace import Captured, Change, Leaf


@dataclass
class _GradField:
    """The `.grad` of a closed-over tensor."""

    tensor: Tensor
    before: Tensor | None
    after: Tensor | None = None


@dataclass
class GradUpdates:
    """How each call repeats what the step does to the `.grad` of closed-over tensors."""

    captured: dict[Value, Captured] = field(default_factory=dict)
    found: list[tuple[Holder, bool]] = field(default_factory=list)  # each `.grad`, and whether it was None

    def change(self) -> Change | None:
        return next(
            (Change(grad.name) for grad, absent in self.found if (grad.read() is None) != absent), None
        )


class Gradients:
    """Follows the step's uses of `.grad`."""

    def __init__(self, recorder: Recorder, arguments: Sequence[Tensor]) -> None:
        self._recorder, self._arguments = recorder, arguments
        self._indices = {id(fake): index for index, fake in enumerate(arguments)}
        self._inherits: dict[int, bool] = {}  # by argument: whether an earlier `.grad` would have counted
        self._used = False
        self._slots: dict[int, _GradField] = {}
        self._targets: dict[int, Value] = {}  # by slot: the input that takes its new gradient

    def note_access(self, tensor: Tensor, reads: bool) -> None:
        """Notes that the step is about to read `tensor.grad`, or else to assign or delete it."""
        if not tensor.is_leaf or innermost(tensor) is not tensor:
            return
        self._used |= reads and tensor.grad is not None
        if (index := self._indices.get(id(tensor))) is not None:
            self._inherits.setdefault(index, reads or tensor.grad is not None)
        elif not is_fake(tensor) and id(tensor) not in self._slots:
            closed = self._recorder.inputs.closed.get(id(tensor))
            self._slots[id(tensor)] = _GradField(tensor, closed.grad if closed else tensor.grad)

    def restore(self) -> None:
        """Notes the `.grad` that the step left on each closed-over tensor, and puts back the earlier one."""
        closed = self._recorder.inputs.closed
        for key, item in closed.items():
            plain = item.tensor.is_leaf and not is_fake(item.tensor)
            if plain and (item.tensor.grad is not item.grad or id(item.grad) in closed):
                self._slots.setdefault(key, _GradField(item.tensor, item.grad))
            elif not is_fake(item.tensor):
                for leaf in _leaves_behind(item.tensor):
                    if is_fake(leaf.grad):
                        self._slots.setdefault(id(leaf), _GradField(leaf, None))
        for slot in self._slots.values():
            slot.after, slot.tensor.grad = slot.tensor.grad, slot.before

    def owners(self) -> list[tuple[Tensor, Tensor | None]]:
        """Returns the closed-over tensors whose `.grad` matters, with what it was."""
        return [(slot.tensor, slot.before) for slot in self._slots.values()]

    def changes(self) -> dict[Value, Value]:
        """Returns the new gradients of closed-over tensors, by the input that each is written to."""
        inputs, changes = self._recorder.inputs, {}
        for key, slot in self._slots.items():
            if slot.after is slot.before:
                continue
            if slot.after is None:
                assert slot.before is not None
                inputs.adopt(slot.before)
                continue
            if id(slot.before) in inputs.closed:
                target = inputs.closed[id(slot.before)].value
            else:
                inputs.adopt(slot.tensor)
                target = self._targets[key] = twin(inputs.closed[key].value)
            changes[target] = self._recorder.value_of(innermost(slot.after))
        return changes

    def updates(self, holder_of: Callable[[Tensor], Holder]) -> GradUpdates:
        """Returns how a call repeats the step's assignments to `.grad`."""
        updates = GradUpdates()
        for key, slot in self._slots.items():
            owner = holder_of(slot.tensor)
            grad = grad_in(owner)
            updates.found.append((grad, slot.before is None))
            if key in self._targets:
                updates.captured[self._targets[key]] = Captured(grad.name, _renewing(owner))
            elif slot.after is None and slot.before is not None:
                value = self._recorder.inputs.closed[id(slot.before)].value
                updates.captured[value] = Captured(grad.name, _clearing(owner))
        return updates

    def left(self) -> list[int]:
        """Returns the arguments on which the step leaves a gradient."""
        return [i for i, fake in enumerate(self._arguments) if fake.is_leaf and fake.grad is not None]

    def inherited(self) -> list[int]:
        """Returns the arguments whose earlier `.grad` the step would read or add to."""
        return sorted(i for i in {*self._inherits, *self.left()} if self._inherits.get(i, True))

    def refuse_dropped(self, leaves: Sequence[Leaf]) -> None:
        if (left := self.left()) and not self._used:
            leaf = leaves[left[0]]
            raise TraceError(
                f"The step leaves a gradient in .grad of argument {f'{leaf.arg!r} {leaf.path}'.strip()} and "
                "never uses it, but a call doesn't fill an argument's .grad. Return the gradients, as in "
                "{name: p.grad for name, p in params.items()}, or update the parameters inside the step."
            )


def _leaves_behind(tensor: Tensor) -> list[Tensor]:
    """Returns the tensors to which a backward pass through this one gives gradients."""
    nodes = [tensor.grad_fn] if tensor.grad_fn else []
    seen = set(nodes)
    for node in nodes:
        earlier = {before: None for before, _ in node.next_functions if before and before not in seen}
        seen.update(earlier)
        nodes += earlier
    return [node.variable for node in nodes if hasattr(node, "variable")]


def grad_in(owner: Holder) -> Holder:
    return Holder(dotted(owner.name, "grad"), owner, lambda tensor: tensor.grad)


def _renewing(owner: Holder) -> Callable[[], object]:
    """Gives the tensor a new `.grad`, for the call to write to."""

    def read() -> object:
        tensor: Any = owner.read()
        tensor.grad = torch.zeros_like(tensor)
        return tensor.grad

    return read


def _clearing(owner: Holder) -> Callable[[], object]:
    """Takes the tensor's `.grad` away. A call may ask for it more than once."""
    taken = None

    def read() -> object:
        nonlocal taken
        tensor: Any = owner.read()
        if tensor.grad is not None:
            taken, tensor.grad = tensor.grad, None
        return taken

    return read
