"""The function mode: handles the Python-level calls that need care before they reach the dispatcher.

Every call of a torch function and every read of a tensor's attribute passes through it. So there is just
one mode, and it finds each function's handler with one look-up.
"""

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from fshard.capture.advice import PLAIN_OPS, READS_DATA, omitted_message
from fshard.capture.closure.gradients import Gradients
from fshard.capture.decompositions import packed
from fshard.capture.decompositions.layers import fit_for_fusion, with_tensor_lengths
from fshard.capture.decompositions.scalars import FORMS, Subscripts, tie
from fshard.capture.inputs import allows_meta, use_meta
from fshard.capture.origins import refuse
from fshard.capture.quantized import refuse_gradient
from fshard.capture.reads import Why
from fshard.capture.recorder import Recorder, store
from fshard.compat.assertions import ASSERT, TRUTH_TESTS, failure_message
from fshard.compat.attention import enabled_kernels
from fshard.compat.fakes import geometry_of, is_fake
from fshard.compat.frames import Unwatched, called_from
from fshard.compat.ops import PACK_PADDED, PAD_PACKED, schema_of
from fshard.compat.symbolic import through_python
from fshard.compat.tensors import innermost, storage_id
from fshard.compat.tracing import (
    active_transforms,
    in_make_fx,
    no_function_modes,
    no_vendor_kernels,
    plain_dispatch,
    rerun_node,
)
from fshard.ir.graph import leaves_of, map_arguments
from fshard.ir.resizing import at_hints
from fshard.ir.sizes import current_symbols, is_symbolic

Function = Callable[..., Any]

PLACEHOLDER = "<traced tensor>"  # what a number that has no value yet is formatted as

_GRAD, _DATA, _REQUIRES_GRAD = (inspect.getattr_static(Tensor, x) for x in ("grad", "data", "requires_grad"))
# These run with the watch on calls left on: the first call back into the user's code, and the others are
# quicker than pausing it.
_REAL = (Tensor, torch.nn.Parameter)
_WATCHED = frozenset(
    {
        *(Tensor.backward, torch.autograd.backward, torch.autograd.grad),
        *(
            inspect.getattr_static(Tensor, name).__get__
            for name in ("shape", "ndim", "dtype", "requires_grad")
        ),
        *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.is_complex),
    }
)
_NUMBER_READS = (Tensor.__float__, Tensor.__int__, Tensor.__index__)
_READS = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, *_NUMBER_READS)
_CONTROL_FLOW = frozenset({"cond", "while_loop", "scan", "associative_scan", "map_impl"})
_FUSED_NORMS = ("FusedRmsNormBackward", "NativeGroupNormBackward")
_DROPOUT_POSITIONS: Mapping[object, int] = {
    F.scaled_dot_product_attention: 4,
    F.multi_head_attention_forward: 10,
}


class FunctionMode(TorchFunctionMode):
    """`device` is the mesh's, which this machine may lack."""

    def __init__(self, recorder: Recorder, gradients: Gradients, device: torch.device) -> None:
        self._recorder, self._gradients, self._absent_gpu = recorder, gradients, _is_absent_gpu(device)
        subscripts = Subscripts(recorder)
        self._replacements: dict[object, Function] = {
            Tensor.__getitem__: subscripts.get,
            Tensor.__setitem__: subscripts.set,
            Tensor.select: subscripts.select,
            torch.select: subscripts.select,
            Tensor.__format__: self._format,
            Tensor.__deepcopy__: lambda x, memo: x.detach().clone().requires_grad_(x.requires_grad),
            _DATA.__set__: _set_data,
            Tensor.is_set_to: _is_set_to,
            F.one_hot: partial(_one_hot, recorder),
            PACK_PADDED: partial(packed.pack, recorder),
            PAD_PACKED: packed.pad,
            ASSERT: self._assert,
        }
        wrappers: list[tuple[Function, Iterable[Any]]] = [  # each takes the function, then its arguments
            (self._grad_access, (_GRAD.__get__, _GRAD.__set__, _GRAD.__delete__)),
            (_set_requires_grad, (Tensor.requires_grad_, _REQUIRES_GRAD.__set__)),
            (self._truth_test, TRUTH_TESTS),
            (self._with_tensor_scalar, FORMS),
            (self._read, _READS),
            (self._apply, (Tensor.apply_, Tensor.map_, Tensor.map2_)),
            (_view, (Tensor.view, Tensor.view_as)),
            (self._construct, (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)),
            (self._tensor_split, (torch.tensor_split, Tensor.tensor_split)),
            (self._attention, _DROPOUT_POSITIONS),
            (self._norm, (F.rms_norm, torch.rms_norm, F.group_norm, torch.group_norm)),
            (_recurrent, (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)),
            (_fake_quantize, (torch.fused_moving_avg_obs_fake_quant,)),
            (_ctc_loss, (F.ctc_loss, torch.ctc_loss)),
        ]
        if current_symbols():
            wrappers.append((through_python, (F.interpolate,)))
        self._replacements |= {func: partial(wrapper, func) for wrapper, funcs in wrappers for func in funcs}
        self._handlers: dict[object, Function] = {}

    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and type(args[0]) in _REAL:
            self._recorder.inputs.touched.add(id(args[0]))
        if func in _WATCHED:
            if func is torch.autograd.grad:
                refuse_gradient(args[1:2])
            return func(*args, **kwargs) if kwargs else func(*args)
        with Unwatched():
            if in_make_fx(func, args):  # its mode lies below the recorder's, and so would miss ops
                raise refuse(
                    "make_fx, which torch.func.linearize calls, can't be traced", "Use torch.func.jvp."
                )
            handler = self._handlers.get(func)
            if handler is None:
                handler = self._handlers[func] = self._handler_for(func)
            return handler(*args, **kwargs) if kwargs else handler(*args)

    def _handler_for(self, func: Function) -> Function:
        if getattr(func, "namespace", None) == "higher_order" and func.__name__ in _CONTROL_FLOW:
            raise refuse(f"{func} can't be traced", PLAIN_OPS)
        if func is getattr(F, "linear_cross_entropy", None):  # from torch 2.13
            # Its chunked form fails under torch.func, and fshard has its own.
            return lambda *args, **kwargs: func(*args, **kwargs | {"options": None})
        handler = self._replacements.get(func, func)
        if allows_meta() and (position := _device_argument(func)) is not None:
            return partial(self._on_mesh_device, handler, position)
        return handler

    def _on_mesh_device(self, handler: Function, position: int, /, *args: Any, **kwargs: Any) -> Any:
        """Gives the mesh's device to a step that takes a device from a closed-over meta tensor."""
        if position < len(args) and isinstance(x := args[position], Tensor):
            with no_function_modes():
                if x.is_meta and not is_fake(x) and use_meta():
                    args = (*args[:position], self._recorder.inputs.adopt(x), *args[position + 1 :])
        return handler(*args, **kwargs)

    def _grad_access(self, func: Function, /, *args: Any) -> Any:
        reads = func == _GRAD.__get__ and not called_from("zero_grad")  # which looks only in order to clear
        with no_function_modes():
            self._gradients.note_access(args[0], reads)
        return func(*args)

    def _truth_test(self, func: Function, holds: Tensor) -> Any:
        """Takes a test as true, and checks it as the step runs, if a false one only leads to an error."""
        frame = sys._getframe(1)
        while frame.f_back is not None and frame.f_code.co_name == "__torch_function__":
            frame = frame.f_back
        with self:  # a message may format tensors
            message = failure_message(frame, omitted_message)
        if message is None:  # the trace depends on whether a number is zero, and not on the number
            return func(holds.bool() if func is Tensor.__bool__ else holds)
        self._recorder.checks.require(holds, message)
        return True if func is Tensor.__bool__ else torch.ones((), dtype=torch.bool, device="cpu")

    def _with_tensor_scalar(self, func: Function, /, *args: Any, **kwargs: Any) -> Any:
        result = FORMS[func](self._recorder, func, *args, **kwargs)
        return func(*args, **kwargs) if result is NotImplemented else result

    def _read(self, func: Function, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        problem = f"The step reads a tensor's values into Python with {func.__name__}()"
        if innermost(tensor).ndim != tensor.ndim:
            raise refuse(f"{problem} under vmap", "Read it outside vmap.")
        if func in _NUMBER_READS or func is Tensor.tolist:
            return self._recorder.evaluate(func, (innermost(tensor),), Why(problem, READS_DATA))
        real = self._recorder.contents(innermost(tensor), problem, READS_DATA)
        of_batch = self._recorder.known(innermost(tensor)) is None
        with plain_dispatch():
            copy = real.clone()
            if of_batch:
                self._recorder.reader.lend(copy)
            return func(copy, *args, **kwargs)

    def _apply(self, func: Function, tensor: Tensor, /, *args: Any) -> Tensor:
        """Runs a Python function on each element, which takes reading them all."""
        problem = f"The step reads a tensor's values into Python with {func.__name__}()"
        target, *rest = map_arguments(
            (tensor, *args), Tensor, lambda x: self._recorder.contents(innermost(x), problem, READS_DATA)
        )
        with plain_dispatch():
            result = func(target.clone(), *rest)
        return tensor.copy_(self._recorder.inputs.literal(result))

    def _construct(self, func: Function, /, *args: Any, **kwargs: Any) -> Any:
        if (sized := _of_sizes(func, *args, **kwargs)) is not None:
            return sized
        kwargs = {name: self._as_numbers(arg) for name, arg in kwargs.items()}
        return func(*map(self._as_numbers, args), **kwargs)

    def _tensor_split(self, func: Function, /, *args: Any, **kwargs: Any) -> Any:
        kwargs = {name: arg if name == "input" else self._as_sections(arg) for name, arg in kwargs.items()}
        return func(*args[:1], *map(self._as_sections, args[1:]), **kwargs)

    def _as_sections(self, sections: Any) -> Any:
        """Returns a tensor of indices as a list, since `tensor_split` would read it behind the dispatcher."""
        if not isinstance(sections, Tensor):
            return sections
        why = "The shapes of the results of tensor_split depend on data", "Give it the indices as a list."
        real = self._recorder.contents(innermost(sections), *why)
        with plain_dispatch():
            return real.tolist()

    def _as_numbers(self, data: Any) -> Any:
        """Returns a list with its tensors' contents, which a constructor would read behind the dispatcher."""
        if not isinstance(data, (list, tuple)):
            return data
        why = "The step builds a tensor from a list of tensors", "Use torch.stack."
        return map_arguments(data, Tensor, lambda t: self._recorder.contents(innermost(t), *why))

    def _attention(self, func: Function, /, *args: Any, **kwargs: Any) -> Any:
        is_sdpa = func is F.scaled_dot_product_attention
        if self._absent_gpu:
            func = partial(_without_dropout, func)
        if active_transforms() in ([], ["Grad"]):
            self._recorder.attention_kernels &= enabled_kernels()
            return fit_for_fusion(func, *args, **kwargs) if is_sdpa else func(*args, **kwargs)
        # Fused kernels have no batching rule, forward derivative or second derivative.
        with sdpa_kernel(SDPBackend.MATH):
            return func(*args, **kwargs)

    def _norm(self, func: Function, /, *args: Any, **kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if active_transforms() in ([], ["Grad"]):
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


def _one_hot(recorder: Recorder, input: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 0:
        why = Why("The shape of the result of one_hot depends on data", "Give it num_classes.")
        if not input.numel() or innermost(input).ndim != input.ndim:
            raise refuse(*why)
        num_classes = recorder.evaluate(Tensor.__int__, (innermost(input.max()),), why) + 1
    if input.dtype != torch.int64:
        raise RuntimeError("one_hot is only applicable to index tensor of type LongTensor.")
    in_range = (input >= 0) & (input < num_classes)
    recorder.checks.require(in_range, f"one_hot expects classes from 0 to {num_classes - 1}")
    return (input.unsqueeze(-1) == torch.arange(num_classes, device=input.device)).long()


def _of_sizes(func: Function, /, *args: Any, **kwargs: Any) -> Tensor | None:
    """Returns the tensor of a symbolic number or a flat list with one, which a constructor would pin."""
    data: Any = args[-1] if args else None
    numbers = data if isinstance(data, (list, tuple)) else [data]
    if not any(map(is_symbolic, numbers)) or not all(isinstance(x, (int, float)) for x in numbers):
        return None
    like = func(*args[:-1], at_hints(data), **kwargs)
    parts = [torch.full((), x, dtype=like.dtype, device=like.device) for x in numbers]
    made = torch.stack(parts) if like.ndim else parts[0]
    return made.requires_grad_() if like.requires_grad else made


def _view(func: Function, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Copies if the strides allow no view. Sharded tensors are traced as contiguous, whatever they were."""
    try:
        return func(x, *args, **kwargs)
    except (RuntimeError, ValueError) as error:
        if not str(error).startswith(("Cannot view a tensor", "view size is not compatible")):
            raise
    copy = x.clone(memory_format=torch.contiguous_format)
    tie(copy, x, "a view that depends on how a sharded tensor is laid out in memory")
    return func(copy, *args, **kwargs)


def _is_set_to(x: Tensor, tensor: Tensor) -> bool:
    x, y = innermost(x), innermost(tensor)
    return storage_id(x) == storage_id(y) and geometry_of(x)[:3] == geometry_of(y)[:3]


def _set_requires_grad(func: Function, tensor: Tensor, /, requires_grad: bool = True) -> Any:
    if requires_grad:
        refuse_gradient(tensor)
    return func(tensor, requires_grad)


def _set_data(tensor: Tensor, data: Tensor) -> None:
    if not is_fake(tensor):
        raise refuse("The step assigns to .data of a closed-over tensor", "Use tensor.copy_(value).")
    tensor.data = data


def _without_vendor_kernels(func: Function, /, *args: Any, **kwargs: Any) -> Any:
    with no_vendor_kernels():  # their workspaces have no known size
        return func(*args, **kwargs)


def _recurrent(func: Function, /, *args: Any, **kwargs: Any) -> Any:
    call = partial(packed.recur, func) if packed.is_packed(args) else func
    return _without_vendor_kernels(call, *args, **kwargs)


def _ctc_loss(func: Function, /, *args: Any, **kwargs: Any) -> Any:
    given, named = with_tensor_lengths(args, kwargs)
    return _without_vendor_kernels(func, *given, **named)


def _fake_quantize(func: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Sizes the statistics of each channel on their first use, which the kernel would do out of sight."""
    named = schema_of(torch.ops.aten.fused_moving_avg_obs_fake_quant.default).bind(args, kwargs)
    if named["per_row_fake_quant"] and not named["running_min"].numel():
        channels = (args[0] if args else kwargs["input"]).shape[named["ch_axis"]]
        named["running_min"].resize_(channels).fill_(torch.inf)
        named["running_max"].resize_(channels).fill_(-torch.inf)
        named["scale"].resize_(channels)
        named["zero_point"].resize_(channels)
    return func(*args, **kwargs)


def _device_argument(func: Function) -> int | None:
    """Returns the position of an argument whose device the call reads before the dispatcher sees it."""
    name = getattr(func, "__name__", "")
    if name in ("to", "type_as"):
        return 1
    getter = name == "__get__" and getattr(getattr(func, "__self__", None), "__name__", "") == "device"
    return 0 if getter or name.startswith("new_") or name.endswith("_like") else None


def _is_absent_gpu(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.cuda.is_available()


def _without_dropout(func: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Calls attention so that the CPU, like a GPU, picks its fused kernel, which has no dropout.

    Such a trace is only ever planned. Dropout costs a GPU's kernel no memory and little time.
    """
    if func in _DROPOUT_POSITIONS and not kwargs.get("need_weights"):
        kwargs.pop("dropout_p", None)
        args = tuple(0.0 if position == _DROPOUT_POSITIONS[func] else x for position, x in enumerate(args))
    return func(*args, **kwargs)


class _WithoutDropout(TorchFunctionMode):
    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _without_dropout(func, *args, **kwargs or {})


def as_on(device: torch.device) -> AbstractContextManager[object]:
    """Makes attention that a pass records pick the kind of kernel that it would in a trace for `device`."""
    return _WithoutDropout() if _is_absent_gpu(device) else nullcontext()
