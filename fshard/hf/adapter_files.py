"""Has PEFT itself say what an adapter's file holds for a model, and what a model's adapter puts in a file."""

import json
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fshard.errors import CheckpointError, listed, warn
from fshard.hf.adapters import adapter_of, adapter_prefixes, peft_model_in
from fshard.hf.lookup import leaves_of

CONFIG_FILE = "adapter_config.json"

# Settings that leave a loaded adapter's function as it is, or whose effect shows in the keys and the shapes.
_HARMLESS = re.compile(
    r"init|dropout|target|modules|layers_|_path$|_config$|token_indices|^(r|bias|revision|task_type|auto_mapping"
    r"|inference_mode|peft_version|megatron_core|ensure_weight_tying|tokenizer_kwargs|total_step|tfinal|deltaT)$"
)
_CHANGES_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")  # values of `init_lora_weights`


@dataclass(frozen=True)
class LoadedAdapter:
    """What PEFT makes of an adapter's file."""

    values: Mapping[str, Tensor]  # by the names of the model's leaves
    unused: Mapping[str, Tensor]
    expected: Collection[str]  # the parameters that a complete file holds


def load_adapter(model: nn.Module, tensors: Mapping[str, Tensor], file: Path, strict: bool) -> LoadedAdapter:
    """Returns what `PeftModel.from_pretrained` would write to the model's leaves, and writes none of it."""
    from peft import set_peft_model_state_dict

    tuned: Any = peft_model_in(model)
    adapter, saved = _adapter_for(tuned, file), _saved_settings(file)
    config, leaves = tuned.peft_config[adapter], leaves_of(model)
    _compare_settings(saved, config, file, strict)
    _check_prompt(tuned, adapter, tensors, file)
    writes = _Writes(leaves)
    try:
        with warnings.catch_warnings(), _saved_by(config, saved), writes:
            warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")
            outcome: Any = set_peft_model_state_dict(tuned, dict(tensors), adapter)
    except KeyError as error:
        raise CheckpointError(f"{file} lacks {error}, which the model's adapter needs.") from error
    except (RuntimeError, ValueError) as error:
        raise CheckpointError(f"{file} doesn't fit the model's adapter. {error}") from error
    replaced = [name for name, x in leaves_of(model).items() if leaves.get(name) is not x]
    if replaced := replaced + [name for name, x in writes.values.items() if x.is_meta]:
        raise CheckpointError(
            f"PEFT makes {listed(replaced)} anew when it loads {file}. "
            "Load it with PeftModel.from_pretrained, and pass that model without weights=."
        )
    unused = {key: tensors.get(key, torch.empty(0)) for key in outcome.unexpected_keys}
    expected = saved_parameters(model, adapter)
    if config.is_prompt_learning:  # whose encoder takes its keys apart from the model
        unused, expected = {}, []
    return LoadedAdapter(writes.values, unused, expected)


def _check_prompt(tuned: Any, adapter: str, tensors: Mapping[str, Tensor], file: Path) -> None:
    """Raises if the model computes its prompt with an encoder, since a file holds only the result."""
    config = tuned.peft_config[adapter]
    if config.is_prompt_learning and not config.inference_mode:
        trained = tuned.prompt_encoder[adapter].named_parameters()
        if lost := [name for name, _ in trained if name not in ("embedding.weight", *tensors)]:
            raise CheckpointError(
                f"{file} holds a finished prompt, and not the encoder's {listed(lost)}. "
                "Build the model with inference_mode=True, or resume its training with fshard.load."
            )


def saved_parameters(model: nn.Module, adapter: str) -> list[str]:
    """Returns the parameters of an adapter that its file is made from."""
    from peft import get_peft_model_state_dict

    tuned: Any = peft_model_in(model)
    prefixes, parameters = adapter_prefixes(model), dict(model.named_parameters())
    own = [name for name in parameters if adapter_of(name, tuned.peft_config, prefixes) == adapter]
    if tuned.peft_config[adapter].is_prompt_learning:
        return own
    state = tuned.state_dict(keep_vars=True)
    saved = set(
        map(id, get_peft_model_state_dict(tuned, state, adapter, save_embedding_layers=False).values())
    )
    return [name for name in own if parameters[name].requires_grad or id(parameters[name]) in saved]


def _adapter_for(tuned: Any, file: Path) -> str:
    """Returns the adapter that a file is for. PEFT saves each but the default in a folder of its name."""
    names = (file.absolute().parent.name, "default", *tuned.peft_config)
    return next(name for name in names if name in tuned.peft_config)


def _saved_settings(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.with_name(CONFIG_FILE).read_bytes()))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError) as error:
        raise CheckpointError(f"{file.with_name(CONFIG_FILE)} can't be read: {error}.") from error


def _compare_settings(saved: Mapping[str, Any], config: Any, file: Path, strict: bool) -> None:
    """Raises if the same weights would compute something else in this model, as with another `lora_alpha`."""
    own = json.loads(json.dumps(config.to_dict(), default=sorted))
    keys = [key for key in saved if key in own and not _HARMLESS.search(key)]
    keys += ["init_lora_weights"] * _changes_base(saved.get("init_lora_weights"))
    differences = [
        f"{key}={saved[key]!r}, not {own.get(key)!r}"
        for key in keys
        if (saved[key] or None) != (own.get(key) or None)
    ]
    if differences:
        message = (
            f"The adapter in {file} was saved with {'; '.join(differences)}. "
            f"Build the model with peft.PeftConfig.from_pretrained({str(file.parent)!r})."
        )
        if strict or _changes_base(saved.get("init_lora_weights")):
            raise CheckpointError(message)
        warn(message)


def _changes_base(init: object) -> bool:
    return str(init).lower().startswith(_CHANGES_BASE)


def loses_state(config: Any) -> bool:
    """Returns whether files of the base and of this adapter are too little to go on training from."""
    return bool(config.is_prompt_learning) or _changes_base(getattr(config, "init_lora_weights", None))


def check_base_is_loadable(model: nn.Module, path: Path) -> None:
    """Raises if an adapter's initialisation has changed the base, which loading the base would undo."""
    for config in getattr(peft_model_in(model), "peft_config", {}).values():
        if _changes_base(init := getattr(config, "init_lora_weights", None)):
            raise CheckpointError(
                f"init_lora_weights={init!r} changes the base's weights, and loading {path} would undo that. "
                "Load the base with from_pretrained before adding the adapter. If those weights have been "
                "changed already, build the model with init_lora_weights=True."
            )


@contextmanager
def _saved_by(config: Any, saved: Mapping[str, Any]) -> Iterator[None]:
    """Tells PEFT which of its releases wrote the file, since it corrects the weights of some."""
    own = getattr(config, "peft_version", None)
    theirs = config.peft_version = (saved.get("peft_version") or "0") if saved else own
    try:
        yield
    finally:
        if config.peft_version == theirs:
            config.peft_version = own


class _Writes(TorchFunctionMode):
    """Notes what would be copied into these leaves, in place of copying it."""

    def __init__(self, leaves: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._names = {id(x): name for name, x in reversed(list(leaves.items()))}
        self.values: dict[str, Tensor] = {}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is Tensor.copy_ and id(args[0]) in self._names:
            self.values[self._names[id(args[0])]] = args[1]
            return args[0]
        return func(*args, **kwargs or {})


def resized_tables(model: Any, adapter: str) -> list[Tensor]:
    """Returns the base's tables of tokens, if its vocabulary is known to have changed since it was loaded."""
    from transformers import AutoConfig

    try:
        if not (origin := model.peft_config[adapter].base_model_name_or_path):
            return []
        before = AutoConfig.from_pretrained(origin, local_files_only=True, trust_remote_code=False)
        if before.get_text_config().vocab_size == model.config.get_text_config().vocab_size:
            return []
        layers = (model.get_input_embeddings(), model.get_output_embeddings())
        return [layer.weight for layer in layers if layer is not None]
    except (OSError, ValueError, AttributeError, TypeError, NotImplementedError):
        return []


def saved_adapter(model: Any, adapter: str, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns what `save_pretrained` would write for an adapter, if its leaves had the `given` values.

    Buffers that are not given are the model's. Parameters that are not given are left out.
    """
    from peft import get_peft_model_state_dict

    leaves = leaves_of(model)
    values = {id(leaves[name]): x for name, x in given.items()}
    state = {
        name: values.get(id(x), x)
        for name, x in model.state_dict(keep_vars=True).items()
        if id(x) in values or not isinstance(x, nn.Parameter)
    }
    try:
        with _holding(model, given), torch.no_grad():
            saved = get_peft_model_state_dict(model, state, adapter, save_embedding_layers=False)
    except KeyError as error:
        raise CheckpointError(f"The adapter can't be saved without all its parameters: {error}") from error
    return {key: x.detach() for key, x in saved.items()}


@contextmanager
def _holding(model: nn.Module, values: Mapping[str, Tensor]) -> Iterator[None]:
    """Puts the values of a prompt's encoder in the model, since PEFT runs it to get the prompt."""
    before = {name: x for name, x in leaves_of(model).items() if name.startswith("prompt_encoder.")}

    def put(leaves: Mapping[str, Tensor]) -> None:
        for name, x in leaves.items():
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, x)

    try:
        put({name: nn.Parameter(values[name], False) for name in before if name in values})
        yield
    finally:
        put(before)
