"""Private torch names for how an `nn.Module` is called, and where it keeps its tensors."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

CALL = "_compiled_call_impl"
"""The attribute that, if an instance has it, runs in place of its hooks and `forward`."""


def tensor_slots(model: nn.Module) -> Iterator[tuple[dict[str, Any], str]]:
    """Yields the dictionary and the key under which each parameter or buffer is kept."""
    for module in model.modules():
        for table in (module._parameters, module._buffers):
            yield from ((table, name) for name, x in table.items() if x is not None)


def stand_in(model: nn.Module, forward: Callable[[], Any]) -> nn.Module:
    """Returns a module with the model's class, children and tensors, but no hooks and another `forward`."""
    twin = object.__new__(type(model))
    nn.Module.__init__(twin)
    vars(twin).update(
        _modules=model._modules, _parameters=model._parameters, _buffers=model._buffers, forward=forward
    )
    return twin
