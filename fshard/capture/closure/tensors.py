"""Turns the tensors that a step closes over into inputs and outputs of its graph.

The recorder knows which real tensors the step used, and `Reach` knows which holders have them. Between
them they say what the step wrote (`final_values`), and how a later call finds each tensor (`capture`).
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from fshard.capture.closure.gradients import Gradients, grad_in
from fshard.capture.closure.holders import Holder, fixed
from fshard.capture.closure.reach import Reach
from fshard.capture.closure.records import Advance, Sort
from fshard.capture.inputs import NUMBERS, ClosedTensor, use_meta
from fshard.capture.recorder import Recorder
from fshard.compat.fakes import is_fake
from fshard.compat.hooks import hooks_of
from fshard.compat.tensors import innermost, storage_id
from fshard.compat.tracing import is_wrapper_subclass
from fshard.errors import TraceError
from fshard.ir.graph import Value
from fshard.ir.trace import Captured, Change


def keep_constants(recorder: Recorder, reach: Reach, advances: Sequence[Advance]) -> None:
    """Makes real the constants that the step stored in an object whose numbers it also read and changed.

    They are Python state too, like the frequencies that dynamic RoPE keeps for the longest batch so far.
    """
    owners = {id(advance.owner) for advance in advances if advance.sort is Sort.NUMBER or advance.to_number}
    for snapshot in reach.snapshots if owners else ():
        if (
            id(snapshot.owner) not in owners
            and id(snapshot.enclosing and snapshot.enclosing.owner) not in owners
        ):
            continue
        for key, item in snapshot.changes().items():
            if not isinstance(item, Tensor) or not recorder.fakes.owns(fake := innermost(item)):
                continue
            if (real := recorder.known(fake)) is not None:
                snapshot.assign(key, real := real.to(fake.device, copy=True))
                if real.ndim == 0:
                    NUMBERS[real] = None


def final_values(recorder: Recorder, reach: Reach, gradients: Gradients) -> dict[Value, Value]:
    """Returns the final value of each closed-over tensor or `.grad` that the step changed, by its input.

    Replacing a tensor in its holder, as `self.mean = self.mean * 0.9` does, counts as writing to it.
    """
    for buffer in _replaced_buffers(reach):  # it is an input even if the step never read it
        recorder.inputs.adopt(buffer)
    new_gradients = gradients.changes()
    closed = [item for item in recorder.inputs.closed.values() if not is_fake(item.tensor)]
    tensors_in_storage = Counter(storage_id(item.tensor) for item in closed)
    changes = {}
    for item in closed:
        holder, fake = _take_replacement(reach, item) or (None, item.fake)
        final = recorder.value_of(innermost(fake))
        if final is item.value:
            continue
        if (final.shape, final.dtype) != (recorder.inputs.shape_of(item), item.value.dtype):
            raise TraceError(
                f"The step replaces {(holder or _holders_of(reach, item)[0]).name}, which it closes over, "
                "with a tensor of another shape or dtype. Pass it as an argument, and return the new value."
            )
        if tensors_in_storage[storage_id(item.tensor)] > 1:
            raise TraceError(
                f"The step writes to {_holders_of(reach, item)[0].name}, which shares memory with another "
                "tensor that it closes over. Close over one of them, and take the view inside the step."
            )
        changes[item.value] = final
    return changes | new_gradients


def _replaced_buffers(reach: Reach) -> Iterator[Tensor]:
    """Yields the real buffers in whose place a module now has a fake of the same shape and dtype."""
    for seen in reach.modules:
        for name, new in seen.module.named_buffers(recurse=False):
            old = seen.buffers.before.get(name)
            if old is None or is_fake(old) or not is_fake(new):
                continue
            if (old.shape, old.dtype) == (new.shape, new.dtype):
                yield old


def _take_replacement(reach: Reach, item: ClosedTensor) -> tuple[Holder, Tensor] | None:
    """Returns the first holder in which the step replaced the tensor with a fake, and that fake.

    The real tensor is put back wherever that fake is, since each call will write to it.
    """
    replacements = [
        (holder, now)
        for holder in reach.holders.get(id(item.tensor), ())
        if holder.put and isinstance(now := holder.read(), Tensor) and is_fake(now)
    ]
    for holder, fake in replacements:
        if fake is replacements[0][1]:
            holder.write(item.tensor)
    return replacements[0] if replacements else None


def _holders_of(reach: Reach, item: ClosedTensor) -> list[Holder]:
    """Returns the tensor's holders. If none was found, later calls get this very tensor."""
    return reach.holders_of(item.tensor) or [fixed(f"the tensor first used at {item.source}", item.tensor)]


class _Held(NamedTuple):
    tensor: Tensor
    holders: list[Holder]  # the step may read it through any of them


def capture(
    recorder: Recorder, reach: Reach, gradients: Gradients, used: Collection[Value]
) -> tuple[dict[Value, Captured], Callable[[], Change | None]]:
    """Returns how a call reads each closed-over tensor in `used`, and a check that it still can."""
    closed, owners = recorder.inputs.closed, gradients.owners()

    def holder_of(tensor: Tensor) -> Holder:
        return next(iter(reach.holders_of(tensor)), fixed("a tensor", tensor))

    # A `.grad` is found through the tensor that owns it, so only the owner is searched for.
    grads = {id(grad) for _, grad in owners}
    needed = [item.tensor for key, item in closed.items() if item.value in used and key not in grads]
    reach.search([*needed, *(owner for owner, _ in owners)])
    for owner, grad in owners:
        if grad is not None:
            reach.holders.setdefault(id(grad), []).insert(0, grad_in(holder_of(owner)))
    grad_updates = gradients.updates(holder_of)

    captured, held = {}, {}
    for key, item in closed.items():
        if item.value in used or item.value in grad_updates.captured:
            holders = _holders_of(reach, item)
            _check_has_data(item, holders[0])
            captured[item.value] = Captured(holders[0].name, holders[0].read)
            held[key] = _Held(item.tensor, holders)
    for owner, _ in owners:  # its shape and dtype are those of its `.grad`, even if the graph never reads it
        held.setdefault(id(owner), _Held(owner, [holder_of(owner)]))
    change = _validity(reach, list(held.values()))
    return captured | grad_updates.captured, lambda: change() or grad_updates.change()


def _check_has_data(item: ClosedTensor, holder: Holder) -> None:
    if item.tensor.is_meta and not use_meta():
        raise TraceError(
            f"The step uses {holder.name} at {item.source}, but it is on the meta device "
            "and has no data. Pass it as an argument, or give the model to fshard.distribute, "
            "which fills in its buffers. They must then stay on the module: don't move it to meta."
        )


def _validity(reach: Reach, held: Sequence[_Held]) -> Callable[[], Change | None]:
    """Returns a check that each tensor's holders agree, and have one of the same kind."""
    kinds = [(holders[0], _kind(tensor), tensor.is_meta) for tensor, holders in held]
    # Pairs of holders of one object. If they part, there is no telling which of them the step reads.
    aliases = [(holders[0], other) for _, holders in held for other in holders[1:]]
    for parent in _ancestors(holder for _, holders in held for holder in holders):
        if not isinstance(item := parent.read(), (type, nn.Module)):
            aliases += [(parent, other) for other in reach.holders_of(item) if other is not parent]

    def change() -> Change | None:
        for holder, kind, was_meta in kinds:
            now = holder.read()
            # A trace of a meta tensor is only for plans, and stays good.
            is_usable = isinstance(now, Tensor) and not is_wrapper_subclass(now) and now.is_meta <= was_meta
            if not is_usable or _kind(now) != kind:
                return Change(holder.name)
        return next((Change(other.name) for one, other in aliases if one.read() is not other.read()), None)

    return change


def _kind(x: Any) -> tuple[object, ...]:
    return x.shape, x.dtype, x.is_contiguous() or x.stride(), x.requires_grad, hooks_of(x)


def _ancestors(holders: Iterable[Holder]) -> list[Holder]:
    found: dict[int, Holder] = {}
    for holder in holders:
        parent = holder.parent
        while parent is not None and id(parent) not in found:
            found[id(parent)], parent = parent, parent.parent
    return list(found.values())
