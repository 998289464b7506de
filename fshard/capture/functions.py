"""Python-level calls that need care before they reach the dispatcher."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from types import FrameType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from fshard.capture.decompositions.layers import with_tensor_lengths
from fshard.capture.decompositions.scalars import FORMS, Subscripts
from fshard.capture.origins import refuse
from fshard.capture.recorder import PLAIN_OPS, READS_DATA, Recorder, store
from fshard.compat.assertions import ASSERT, VERDICTS, complaint
from fshard.compat.attention import enabled_kernels
from fshard.compat.tensors import innermost
from fshard.compat.tracing import active_transforms, is_fake, no_vendor_kernels, plain_dispatch, rerun_node
from fshard.ir.graph import leaves_of, map_arguments

PLACEHOLDER = "<traced tensor>"  # what a number that has no value yet is formatted as

_READS = frozenset(
    {
        Tensor.tolist,
        Tensor.numpy,
        Tensor.__array__,
        Tensor.__dlpack__,
        Tensor.__float__,
        Tensor.__int__,
        Tensor.__index__,
    }
)
_RECURRENT = frozenset({torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu})
_CTC = frozenset({F.ctc_loss, torch.ctc_loss})
_CONTROL_FLOW = frozenset({"cond", "while_loop", "scan", "associative_scan", "map_impl"})
_SET_DATA = inspect.getattr_static(Tensor, "data").__set__
_CONSTRUCTORS = frozenset({torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor})
_LINEAR_CROSS_ENTROPY = getattr(F, "linear_cross_entropy", None)  # from torch 2.13
_NORMS = frozenset({F.rms_norm, torch.rms_norm, F.group_norm, torch.group_norm})
_FUSED_NORMS = ("FusedRmsNormBackward", "NativeGroupNormBackward")
_SPLITS = frozenset({torch.tensor_split, Tensor.tensor_split})
_ATTENTION = frozenset({F.scaled_dot_product_attention, F.multi_head_attention_forward})


def _is_relay(frame: FrameType) -> bool:
    return frame.f_code.co_name in ("__torch_function__", "_verdict")


def _one_hot(recorder: Recorder, input: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 0:
        raise refuse("The shape of the result of one_hot depends on data", "Give it num_classes.")
    if input.dtype != torch.int64:
        raise RuntimeError("one_hot is only applicable to index tensor of type LongTensor.")
    in_range = (input >= 0) & (input < num_classes)
    recorder.checks.require(in_range, f"one_hot expects classes from 0 to {num_classes - 1}")
    return (input.unsqueeze(-1) == torch.arange(num_classes, device=input.device)).long()


class Calls(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        subscripts = Subscripts(recorder)
        self._instead: dict[object, Callable[..., Any]] = {
            Tensor.__getitem__: subscripts.get,
            Tensor.__setitem__: subscripts.set,
            Tensor.select: subscripts.select,
            torch.select: subscripts.select,
            Tensor.__format__: self._format,
            F.one_hot: partial(_one_hot, recorder),
            ASSERT: self._assert,
            **{func: partial(self._verdict, func) for func in VERDICTS},
        }

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in self._instead:
            return self._instead[func](*args, **kwargs)
        if (
            func in FORMS
            and (result := FORMS[func](self._recorder, func, *args, **kwargs)) is not NotImplemented
        ):
            return result
        if getattr(func, "namespace", None) == "higher_order" and func.__name__ in _CONTROL_FLOW:
            raise refuse(f"{func} can't be traced", PLAIN_OPS)
        if func in _READS:
            problem = f"The step reads a tensor's values into Python with {func.__name__}()"
            real = self._recorder.contents(innermost(args[0]), problem, READS_DATA)
            with plain_dispatch():
                return func(real.clone(), *args[1:], **kwargs)
        if func == _SET_DATA and not is_fake(args[0]):
            raise refuse("The step assigns to .data of a closed-over tensor", "Use tensor.copy_(value).")
        if func in _CONSTRUCTORS:
            args = [self._as_numbers(arg) for arg in args]
            kwargs = {name: self._as_numbers(arg) for name, arg in kwargs.items()}
        if func in _SPLITS:
            args = [*args[:1], *map(self._as_sections, args[1:])]
            kwargs = {
                name: arg if name == "input" else self._as_sections(arg) for name, arg in kwargs.items()
            }
        if func is Tensor.__deepcopy__:
            return args[0].detach().clone().requires_grad_(args[0].requires_grad)
        if func in _CTC:
            args, kwargs = with_tensor_lengths(args, kwargs)
        if func in _RECURRENT or func in _CTC:
            with no_vendor_kernels():  # their workspaces have no known size
                return func(*args, **kwargs)
        if func in _ATTENTION and active_transforms() not in ([], ["Grad"]):
            # Fused kernels have no batching rule, forward derivative or second derivative.
            with sdpa_kernel(SDPBackend.MATH):
                return func(*args, **kwargs)
        if func in _ATTENTION:
            self._recorder.attention_kernels &= enabled_kernels()
        if func is _LINEAR_CROSS_ENTROPY:  # its chunked form fails under torch.func, and fshard has its own
            kwargs = {**kwargs, "options": None}
        result = func(*args, **kwargs)
        if func in _NORMS and active_transforms() in ([], ["Grad"]):
            self._use_fused_backward(result)
        return result

    def _use_fused_backward(self, result: Tensor) -> None:
        """Records a norm's gradients as those of its fused backward kernel.

        A differentiable backward pass, such as `torch.func.grad`'s, writes them out op by op. Those ops keep
        their autograd history, and stay in the graph only if a second derivative reads them.
        """
        node, recorder = result.grad_fn, self._recorder
        if node is None or not node.name().startswith(_FUSED_NORMS):
            return

        def substitute(written_out: Sequence[Tensor | None], given: Sequence[Tensor | None]) -> None:
            if not torch.is_grad_enabled() or given[0] is None or any(x is not None for x in given[1:]):
                return
            with torch.no_grad():
                fused = leaves_of(rerun_node(given))
            for old, new in zip(written_out, fused, strict=True):
                if old is not None and new is not None and old.shape == new.shape:
                    store(recorder, innermost(old), innermost(new))

        node.register_hook(substitute)

    def _format(self, tensor: Tensor, spec: str) -> str:
        if tensor.ndim:
            return format(tensor, spec)
        real = self._recorder.known(innermost(tensor))
        with plain_dispatch():
            return PLACEHOLDER if real is None or real.ndim else format(real, spec)

    def _assert(self, condition: Any, message: object) -> None:
        if isinstance(condition, Tensor) and condition.numel() == 1:
            self._recorder.checks.require(condition.bool(), str(message))
        else:
            ASSERT(condition, message)

    def _verdict(self, func: Callable[[Tensor], Any], holds: Tensor) -> Any:
        """Where a false one only leads to an error, it is taken as true, and checked as the step runs."""
        with self:  # a message may format tensors
            message = complaint(_is_relay)
        if message is None:
            return func(holds)
        self._recorder.checks.require(holds, message)
        return True if func is Tensor.__bool__ else torch.ones((), dtype=torch.bool, device="cpu")

    def _as_sections(self, sections: Any) -> Any:
        """`tensor_split` reads a tensor of indices without the dispatcher seeing it."""
        if not isinstance(sections, Tensor):
            return sections
        why = "The shapes of the results of tensor_split depend on data", "Give it the indices as a list."
        real = self._recorder.contents(innermost(sections), *why)
        with plain_dispatch():
            return real.tolist()

    def _as_numbers(self, data: Any) -> Any:
        """A constructor reads the tensors in a list without the dispatcher seeing it."""
        if not isinstance(data, (list, tuple)):
            return data
        why = "The step builds a tensor from a list of tensors", "Use torch.stack."
        return map_arguments(data, Tensor, lambda t: self._recorder.contents(innermost(t), *why))
