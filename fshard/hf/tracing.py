"""Tells the tracer how Hugging Face models fail to trace, and what to do about it."""

from fshard.capture.advice import Frames, Library, is_refused_by_transform, module_of, register_library
from fshard.compat.assertions import argument
from fshard.hf.experts import reroute_experts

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
    "through fshard.hf_generate(model, mesh, policy)."
)


def _advice_for(error: RuntimeError, frames: Frames) -> str | None:
    in_hook = any(frame.f_code.co_name.startswith("make_inputs_require_grad") for frame in frames)
    if in_hook and "requires_grad_()" in str(error):
        return _INPUT_HOOK
    modules = set(map(module_of, frames))
    if not (is_refused_by_transform(error) and any(name.startswith("transformers.") for name in modules)):
        return None
    return _CHECKPOINTING if "torch.utils.checkpoint" in modules else None


def _calls_of(name: str, frames: Frames) -> Frames:
    """Returns the frames that run the function of transformers that has this public name."""
    return [f for f in frames if f.f_code.co_name == name and module_of(f).startswith("transformers.")]


def _remedy_for_read(frames: Frames) -> str | None:
    return _GENERATE if _calls_of("generate", frames) else None


def _omitted_message(frames: Frames) -> object:
    """While tracing, `torch_compilable_check(cond, msg)` passes only `cond` on to torch."""
    return next((argument(frame, 1) for frame in _calls_of("torch_compilable_check", frames)), None)


register_library(Library(_advice_for, _remedy_for_read, _omitted_message, reroute_experts))
