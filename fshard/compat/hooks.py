"""Private torch names for the autograd hooks on a tensor."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Hooks:
    """Those given to a tensor's `register_hook` and `register_post_accumulate_grad_hook`, in order."""

    on_gradient: tuple[Callable[..., Any], ...] = ()
    after_accumulating: tuple[Callable[..., Any], ...] = ()

    def __hash__(self) -> int:
        return len(self.on_gradient)  # a callable object may have no hash

    @property
    def functions(self) -> tuple[Callable[..., Any], ...]:
        return self.on_gradient + self.after_accumulating

    def register(self, x: Tensor) -> None:
        for hook in self.on_gradient:
            x.register_hook(hook)
        for hook in self.after_accumulating:
            x.register_post_accumulate_grad_hook(hook)


def hooks_of(x: Any) -> Hooks | None:
    first, second = x._backward_hooks, x._post_accumulate_grad_hooks
    if not (first or second):
        return None
    return Hooks(tuple((first or {}).values()), tuple((second or {}).values()))


def share_hooks(x: Any, source: Any) -> None:
    """Gives `x` the hooks of the tensor that it stands for. Their handles remove them from both."""
    if x is source or not x.requires_grad:
        return
    if source._backward_hooks:
        x._backward_hooks = source._backward_hooks
    if source._post_accumulate_grad_hooks:
        x._post_accumulate_grad_hooks = source._post_accumulate_grad_hooks
