"""Private torch names for building a `DTensor`, and for stepping in where one acts."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, _dispatch

from fshard.compat.ops import Target

Handler = Callable[[Target, tuple[Any, ...], dict[str, Any]], Any]

_new: Any = DTensor.__new__


def like_dtensor(local: Tensor, like: DTensor, requires_grad: bool = False) -> DTensor:
    """Returns a DTensor laid out as `like` is, several times faster than `make_dtensor`."""
    result: DTensor = _new(DTensor, local, like._spec, requires_grad=requires_grad)
    return result


def metadata_of(x: DTensor) -> tuple[object, object, object]:
    """Returns the objects that say how `x` is laid out. torch replaces them, and changes only the first."""
    spec = x._spec
    return spec, spec.placements, spec.tensor_meta


def take_contents(x: DTensor, source: DTensor) -> None:
    """Gives `x` the piece and the placements of `source`."""
    x._local_tensor, x._spec = source._local_tensor, source._spec


def handle_op(op: Target, handler: Handler) -> None:
    """Has `handler` take the calls of `op` on DTensors. Its own calls of `op` run as they did before."""
    handlers: dict[Any, Any] = DTensor._op_dispatcher._custom_op_handlers
    earlier = handlers.get(op)

    def handle(op: Target, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            if earlier is None:
                handlers.pop(op, None)
            else:
                handlers[op] = earlier
            return handler(op, args, kwargs)
        finally:
            handlers[op] = handle

    handlers[op] = handle


def override(name: str, applies: Callable[[DTensor], bool], method: Callable[..., Any]) -> None:
    """Has `method` stand in for a method, or for a property's setter, on the DTensors it `applies` to."""
    earlier = inspect.getattr_static(DTensor, name)
    is_property = inspect.isdatadescriptor(earlier)
    otherwise = earlier.__set__ if is_property else earlier

    def either(x: DTensor, /, *args: Any, **kwargs: Any) -> Any:
        return (method if applies(x) else otherwise)(x, *args, **kwargs)

    setattr(DTensor, name, property(earlier.__get__, either) if is_property else either)


def before_moving_operands(
    action: Callable[[Tensor, DeviceMesh, Sequence[Placement], Sequence[Placement]], None],
) -> None:
    """Calls `action(local, mesh, source, target)` whenever an op is about to redistribute an operand."""
    dispatch: Any = _dispatch
    move = dispatch.redistribute_local_tensor

    def announced(local: Tensor, source: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
        action(local, source.mesh, source.placements, target.placements)
        return move(local, source, target, *args, **kwargs)

    dispatch.redistribute_local_tensor = announced
