"""Advice for errors that are raised on well-known constructs that a functional step can't use."""

import inspect
import re
import traceback

from fshard.compat.tracing import FAKE_MODULE

_CHECKPOINTING = (
    "torch.func.grad can't differentiate through torch.utils.checkpoint, which Hugging Face's gradient "
    "checkpointing uses too. Turn it off (model.gradient_checkpointing_disable() and "
    "model.disable_input_require_grads()), and have the policy return Wrap(remat=True) for the blocks "
    "to recompute."
)
_INPUT_HOOK = (
    "The model has a hook that makes its embeddings require a gradient, which torch.func.grad refuses. "
    "Remove it with model.disable_input_require_grads(). Turning gradient checkpointing on installs the "
    "hook, and turning it off may leave it. If that is still on, call model.gradient_checkpointing_disable() "
    "too, and have the policy return Wrap(remat=True) for the blocks to recompute."
)
_GENERATE = (
    "generate() decides from the data when to stop, so it can't be traced. Call it outside the step, "
    "after model.load_state_dict(fshard.gather(params))."
)
_SCHEDULE = (
    "A learning-rate schedule receives the step count as a 0-d tensor, which has no data while the step is "
    "traced. Write it with torch.where, torch.clamp and torch.cos in place of if, min and math.cos, or "
    "build it from fshard.optim's schedules."
)
_EXPERTS = (
    "This implementation of a mixture of experts doesn't work under torch.func. "
    'Load the model with experts_implementation="batched_mm".'
)
_OLD_FUNCTION = (
    "The step calls an autograd.Function that has no setup_context, which torch.func refuses. Give it one, "
    "or take the gradient with torch.autograd.grad or loss.backward(), which work inside a sharded step."
)
_META = (
    "The step mixes in a tensor on the meta device, which has no data. Take the device from one of the "
    "step's arguments, not from a model that was built on the meta device."
)


def advice_for(error: RuntimeError) -> str | None:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    modules = {frame.f_globals.get("__name__") for frame in frames}
    functions = {frame.f_code.co_name for frame in frames}
    refused_by_transform = "setup_context" in str(error) or "saved tensor hooks" in str(error)
    if "requires_grad_()" in str(error) and any(
        name.startswith("make_inputs_require_grad") for name in functions
    ):
        return _INPUT_HOOK
    if refused_by_transform and "torch.utils.checkpoint" in modules:
        return _CHECKPOINTING
    if refused_by_transform and "transformers.integrations.moe" in modules:
        return _EXPERTS
    if "must override the setup_context" in str(error):
        return _OLD_FUNCTION
    if "device" in str(error) and re.search(r"\bmeta\b", str(error)) and FAKE_MODULE in modules:
        return _META
    return None


def remedy_for_read() -> str | None:
    """What to do instead of reading a tensor's data, if the running code is of a well-known kind."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module, code = frame.f_globals.get("__name__", ""), frame.f_code
        if module.startswith("transformers.") and code.co_name == "generate":
            return _GENERATE
        if module.startswith("fshard.optim.") and code.co_name == "_rate_at":
            return _SCHEDULE
    return None


def needs_math_attention(error: RuntimeError) -> bool:
    """Whether the step wants a derivative that fused attention lacks."""
    message = str(error)
    return "_scaled_dot_product" in message and ("derivative" in message or "forward AD" in message)
