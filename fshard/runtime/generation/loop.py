"""Runs a Hugging Face model's own `generate` on every rank, with each call of a module as a sharded step.

So all its options mean what they do there. The ranks get the same logits and draw alike, and so they choose
the same tokens and stop together.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.experimental import implicit_replication

from fshard.capture import is_tracing
from fshard.compat.modules import CALL, tensor_slots
from fshard.errors import ArgumentError, MeshError, PolicyError, RankMismatchError, TraceError, listed
from fshard.errors.arguments import checks_arguments
from fshard.hf.adapters import unwrapped_model
from fshard.hf.lookup import leaves_of
from fshard.planner.search import Auto
from fshard.policy import Policy, check_policy
from fshard.rules import Rule
from fshard.runtime.calls.generators import drawing_alike
from fshard.runtime.generation.buffers import WHAT, reorder_rows
from fshard.runtime.generation.steps import ModuleSteps
from fshard.runtime.ranks.comm import Communicator, communicator
from fshard.runtime.ranks.control import ControlPlane, report_instead_of_agreeing
from fshard.runtime.tensors.values import gather

Params = Mapping[str, Tensor] | Sequence[Mapping[str, Tensor]]

_ABSENT = object()


class Generate(Protocol):
    def __call__(self, params: Params, /, *args: Any, **options: Any) -> Any: ...


@checks_arguments("model", "mesh")
def hf_generate(
    model: nn.Module,
    mesh: DeviceMesh,
    policy: Policy,
    *,
    data_axes: str | tuple[str, ...] | None = None,
    rules: Mapping[Any, Rule] | None = None,
) -> Generate:
    """Returns `generate(params, **options)`: what `model.generate(**options)` would be with those weights.

    Every rank calls it with the global batch, and gets the whole result. The weights and the key-value cache
    stay sharded. `params` is a dict by name, or a tuple of them. The other arguments are as for `shard`.

    >>> import fshard, transformers
    >>> config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2)
    >>> model, mesh = transformers.GPT2LMHeadModel(config).eval(), fshard.make_mesh("cpu", dp=-1)
    >>> policy = fshard.size_policy(100)
    >>> generate, params = hf_generate(model, mesh, policy), fshard.distribute(model, mesh, policy)
    >>> generate(params, input_ids=torch.tensor([[1, 2, 3]]), max_new_tokens=2, pad_token_id=0).shape
    torch.Size([1, 5])
    """
    if not callable(getattr(model, "generate", None)):
        raise ArgumentError(
            f"hf_generate needs a model that has a generate method, but a {type(model).__name__} has none. "
            "Load it with a class that has a head, such as AutoModelForCausalLM."
        )
    if isinstance(policy, Auto):
        raise PolicyError("hf_generate needs the policy that the weights are stored by: the plan's .policy.")
    check_policy(policy)
    steps = ModuleSteps(model, mesh, policy, data_axes, rules)

    def generate(params: Params, /, *args: Any, **options: Any) -> Any:
        if is_tracing():
            raise TraceError("generate decides from the data when to stop, so call it outside the step.")
        comm = communicator(mesh)
        try:
            result = _generate(model, steps, comm, params, args, options)
        except (RankMismatchError, MeshError):  # all have heard of it
            raise
        except Exception as error:  # perhaps of this rank's own streamer, while the others go on
            report_instead_of_agreeing(comm.control, WHAT, error)
            raise
        comm.control.agree(WHAT, ["its last token"])
        return result

    return generate


def _generate(
    model: Any, steps: ModuleSteps, comm: Communicator, params: Params, args: Any, options: Any
) -> Any:
    weights = steps.laid_out(_by_name(model, params))

    def whole(x: Any) -> Any:
        return gather(x).to(comm.device) if isinstance(x, Tensor) else x

    args, options = [*map(whole, args)], {name: whole(x) for name, x in options.items()}
    options |= _overrides(model, args, options, comm.control)
    loans = _Loans()

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with loans.undone():
            return steps.call(weights, module, args, kwargs)

    for module in model.modules():
        loans.add(vars(module), CALL, partial(call, module))
        if hasattr(type(module), "generate") and not hasattr(type(module), "_reorder_cache"):
            loans.add(vars(module), "_reorder_cache", partial(reorder_rows, comm))
    _lend_weights(model, weights, loans)
    with loans.made(), drawing_alike(comm), implicit_replication():  # every plain tensor here is replicated
        return model.generate(*args, **options)


def _by_name(model: nn.Module, params: Params) -> dict[str, Tensor]:
    """Returns the weights in one dict. A wrong name would leave the model on its own, stale weight."""
    parts: Sequence[Any] = params if isinstance(params, (tuple, list)) else [params]
    named = all(isinstance(part, Mapping) for part in parts)
    if not (named and all(isinstance(x, Tensor) for part in parts for x in part.values())):
        raise ArgumentError(
            "generate takes the parameters first, as a dict of tensors by name or a tuple of such dicts, "
            f"but it got a {type(params).__name__} that is neither."
        )
    weights, known = {name: x for part in parts for name, x in part.items()}, leaves_of(model)
    if unknown := [name for name in weights if name not in known]:
        raise ArgumentError(
            f"generate got {listed(unknown)}, which the {type(model).__name__} doesn't have. Name the "
            "parameters as model.named_parameters() does."
        )
    return weights


def _lend_weights(model: nn.Module, weights: Mapping[str, Tensor], loans: "_Loans") -> None:
    """Has the loop see the given weights: it asks for their device, and must never compute with the model's.

    It gets whole what PEFT keeps beside the model, such as a soft prompt, which is read outside any call.
    """
    prefix, leaves = unwrapped_model(model)[0], leaves_of(model)
    given = dict(weights) | gather({name: x for name, x in weights.items() if not name.startswith(prefix)})
    by_id = {id(leaves[name]): x for name, x in given.items()}
    for table, key in tensor_slots(model):
        if id(table[key]) in by_id:
            loans.add(table, key, by_id[id(table[key])])


def _overrides(model: Any, args: Any, options: Mapping[str, Any], control: ControlPlane) -> dict[str, Any]:
    """Returns the options to change, which leave the result as it is."""
    configs = options.get("generation_config"), *args, getattr(model, "generation_config", None)

    def setting(name: str) -> Any:
        return options.get(name, next(filter(None, (getattr(each, name, None) for each in configs)), None))

    changes: dict[str, Any] = {}
    if setting("cache_implementation") not in (None, "dynamic", "quantized"):  # the rest change no value
        changes["cache_implementation"] = None
    if (seconds := setting("max_time")) is not None:
        criteria = [*(options.get("stopping_criteria") or ()), _out_of_time(seconds, control)]
        changes |= {"max_time": None, "stopping_criteria": criteria}
    return changes


def _out_of_time(seconds: float, control: ControlPlane) -> Callable[..., Tensor]:
    """Returns a stopping criterion that holds on all ranks, once the time is up on one."""
    end = time.monotonic() + seconds

    def criterion(input_ids: Tensor, scores: object, **kwargs: object) -> Tensor:
        late, _ = control.agree(WHAT, ["its check of the time"], flag=time.monotonic() > end)
        return torch.full(input_ids.shape[:1], bool(late), device=input_ids.device)

    return criterion


class _Loans:
    """Entries that a model has while the loop runs. The steps, and their guards, see it without them."""

    def __init__(self) -> None:
        self._lent: list[tuple[dict[str, Any], str, object]] = []
        self._own: list[object] = []

    def add(self, table: dict[str, Any], key: str, value: object) -> None:
        self._lent.append((table, key, value))

    @contextmanager
    def made(self) -> Iterator[None]:
        self._lend()
        try:
            yield
        finally:
            self._take_back()

    @contextmanager
    def undone(self) -> Iterator[None]:
        self._take_back()
        try:
            yield
        finally:
            self._lend()

    def _lend(self) -> None:
        self._own = [table.get(key, _ABSENT) for table, key, _ in self._lent]
        for table, key, value in self._lent:
            table[key] = value

    def _take_back(self) -> None:
        for (table, key, _), own in zip(self._lent, self._own, strict=True):
            if own is _ABSENT:
                table.pop(key, None)
            else:
                table[key] = own
