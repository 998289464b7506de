"""Decides which files an export makes and what each holds, so that transformers and PEFT load them."""

import gc
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fshard.errors import CheckpointError, listed
from fshard.hf.adapter_files import CONFIG_FILE, loses_state, resized_tables, saved_adapter, saved_parameters
from fshard.hf.adapters import (
    ADAPTER_FILE,
    adapter_of,
    adapter_prefixes,
    is_adapter_name,
    peft_model_in,
    saved_adapter_name,
    unwrapped_model,
    unwrapped_name,
)
from fshard.hf.conversions import Conversion, Translation, from_file, to_file
from fshard.hf.lookup import described_by, find_models, leaves_of
from fshard.hf.private import is_pretrained, unsaved_keys
from fshard.hf.weights import MODEL_FILE, is_model_folder, saved_config

_PROMPT = re.compile(r"prompt_encoder\.[^.]+\.embedding\.weight")
_PASS_MODEL = "Pass model= to save_safetensors"


@dataclass(frozen=True)
class Output:
    """One file, and how its tensors are made from the exported ones."""

    file: Path
    conversions: Sequence[Conversion]
    shapes: Mapping[str, Tensor] | None  # its tensors on the meta device, unless only running can tell


@dataclass(frozen=True)
class Export:
    outputs: Sequence[Output]
    warnings: Sequence[str] = field(default_factory=list)


def with_buffers(tensors: Mapping[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """Returns the tensors and, if they are all the model's parameters, the rest of its state."""
    leaves = leaves_of(model)
    return {**tensors, **{name: leaves[name] for name in _dropped_buffers(tensors, model)}}


def plan_export(target: Path, tensors: Mapping[str, Tensor], model: nn.Module | None) -> Export:
    """Returns what to write for these meta tensors. A model that is not given is looked for."""
    is_file = target.suffix == ".safetensors"
    folder = target.parent if is_file else target
    shapes = {name: tuple(x.shape) for name, x in tensors.items()}
    for_transformers = model is not None or bool(saved_config(folder))
    models = find_models(shapes, folder) if model is None else [model]
    is_known = any(is_pretrained(each) or peft_model_in(each) for each in models)
    warnings = [] if is_known or target.name not in (MODEL_FILE, folder.name) else _unrelated(folder, tensors)
    if not models:
        return Export([_by_names(target, tensors)], warnings)
    model = models[0]
    if all(dropped := [_dropped_buffers(tensors, each) for each in models]):
        warnings.append(
            f"The export to {target} lacks buffers that are part of the model's state: {listed(dropped[0])}. "
            f"Loading it will reset them. {_PASS_MODEL}, or add them to the parameters."
        )
    if is_file and target.name != ADAPTER_FILE and (peft_model_in(model) or not is_model_folder(target)):
        return Export([_renamed(target, tensors, {name: name for name in tensors})], warnings)
    if peft_model_in(model) is None:
        outputs = [_base(target if is_file else folder / MODEL_FILE, tensors, model)]
    elif peft_model_in(model) is not model:
        outputs = [_by_names(target, tensors)]
    else:
        if len(models) > 1 and _own_buffers(model, shapes):
            del models, model
            model = _only_one(shapes, folder)
        outputs = _tuned(folder, tensors, model, warnings, adapter_only=is_file)
        if len(outputs) > 1 and not for_transformers:  # a reader of that file alone must find the adapter too
            outputs[0] = _renamed(outputs[0].file, tensors, {name: name for name in tensors})
    return Export(outputs, warnings)


def _unrelated(folder: Path, tensors: Mapping[str, Tensor]) -> list[str]:
    """Returns a warning if `from_pretrained` would find none of these, as under a wrapper's prefix."""
    model = None if any(map(_is_tuned, tensors)) else next(described_by(folder), None)
    if model is None:
        return []
    names = leaves_of(model)
    loading = from_file(model, tensors, names, note=False)
    if loading.conversions or any(name in names for name in loading.renamed.values()):
        return []
    return [
        f"from_pretrained will load nothing from {folder}. Its config's model has {listed([*names], 2)}, "
        f"and the export has {listed([*tensors], 2)}. Pass that model's parameters, by its own names."
    ]


def _is_tuned(name: str) -> bool:
    return is_adapter_name(name) or name.startswith("prompt_encoder.")


def _dropped_buffers(tensors: Mapping[str, Tensor], model: nn.Module) -> list[str]:
    """Returns the persistent buffers that are missing, if no parameter is."""
    if not _is_whole(tensors, model):
        return []
    leaves, own, (prefix, base) = leaves_of(model), adapter_prefixes(model), unwrapped_model(model)
    given, saved = {id(leaves.get(name)) for name in tensors}, model.state_dict(keep_vars=True)
    unsaved = unsaved_keys(base)
    return [
        name
        for name, x in model.named_buffers()
        if name in saved and id(x) not in given and not f"{name}.".startswith(own)
        if unwrapped_name(name, prefix) not in unsaved
    ]


def _is_whole(tensors: Mapping[str, Tensor], model: nn.Module) -> bool:
    leaves = leaves_of(model)
    return {id(leaves.get(name)) for name in tensors} >= set(map(id, model.parameters()))


def _renamed(file: Path, tensors: Mapping[str, Tensor], keys: Mapping[str, str]) -> Output:
    return _output(file, tensors, Translation(keys))


def _output(file: Path, tensors: Mapping[str, Tensor], translation: Translation) -> Output:
    return Output(file, translation.steps(), translation.apply(tensors))


def _by_names(target: Path, tensors: Mapping[str, Tensor]) -> Output:
    """Does what can be done without the model: the names tell PEFT's common methods from other weights."""
    own = [name for name in tensors if _is_tuned(name)]
    if target.suffix != ".safetensors":
        others = [name for name in tensors.keys() - set(own) if not name.endswith(".bias")]
        target /= ADAPTER_FILE if own and not others else MODEL_FILE
    if target.name != ADAPTER_FILE:
        return _renamed(target, tensors, {name: name for name in tensors})
    if encoder := [name for name in own if not (is_adapter_name(name) or _PROMPT.fullmatch(name))]:
        raise CheckpointError(f"PEFT saves the prompt that {listed(encoder)} compute. {_PASS_MODEL}.")
    names: dict[str, str] = {}
    for name in tensors:
        key = "prompt_embeddings" if _PROMPT.fullmatch(name) else saved_adapter_name(name)
        if names.setdefault(key, name) != name:
            raise CheckpointError(f"{names[key]} and {name} are of two adapters. Save each alone.")
    return _renamed(target, tensors, {name: key for key, name in names.items()})


def _base(file: Path, tensors: Mapping[str, Tensor], model: nn.Module) -> Output:
    """Gives a model's tensors the keys and the layout that `save_pretrained` would."""
    prefix, base = unwrapped_model(model)
    if not is_pretrained(base) and peft_model_in(model) is None:
        return _renamed(file, tensors, {name: name for name in tensors})
    leaves, state = leaves_of(model), model.state_dict(keep_vars=True)
    tied: Mapping[str, str] = getattr(base, "all_tied_weights_keys", {})
    aliases: dict[int, list[str]] = {}
    for name in state:
        if name.startswith(prefix):
            aliases.setdefault(id(state[name]), []).append(unwrapped_name(name, prefix))
    names: dict[str, str] = {}  # by the base model's name
    for name in tensors:
        key = unwrapped_name(name, prefix)
        if name in leaves and (name not in state or key in unsaved_keys(base)):
            continue
        first = next((alias for alias in aliases.get(id(leaves.get(name)), ()) if alias not in tied), key)
        names[key if first in names or prefix + first in tensors else first] = name
    plain = {key: tensors[name] for key, name in names.items()}
    known = {alias for each in aliases.values() for alias in each}
    translation = _loadable(base, plain, known) if is_pretrained(base) else Translation({k: k for k in plain})
    steps = [Conversion(tuple(names[key] for key in step.sources), step.run) for step in translation.steps()]
    return Output(file, steps, translation.apply(plain))


def _loadable(base: nn.Module, tensors: Mapping[str, Tensor], names: set[str]) -> Translation:
    """Returns a translation that `from_pretrained` undoes. Part of a fused projection keeps its own name."""
    wanted = {name: x.shape for name, x in tensors.items()}
    try:
        translation = to_file(base, [name for name in tensors if name in names])
        translation = Translation(
            {name: name for name in tensors if name not in names} | dict(translation.renamed),
            translation.conversions,
        )
        stored = translation.apply(tensors)
        back = from_file(base, stored, names, note=False).apply(stored)
        if {name: x.shape for name, x in back.items()} == wanted:
            return translation
    except (RuntimeError, ValueError, LookupError, NotImplementedError):
        pass
    loading = from_file(base, tensors, names, note=False)
    if changed := [name for name in tensors if loading.renamed.get(name) != name]:
        raise CheckpointError(
            f"from_pretrained would misread {listed(changed)}, which {type(base).__name__}'s files hold "
            "in another layout. Export all the parameters together, or use fshard.save."
        )
    return loading


def _own_buffers(model: Any, given: Collection[str]) -> list[Tensor]:
    own, state = adapter_prefixes(model), model.state_dict(keep_vars=True).keys() - given
    return [
        x for name, x in model.named_buffers() if name in state and adapter_of(name, model.peft_config, own)
    ]


def _only_one(shapes: Mapping[str, tuple[int, ...]], folder: Path) -> nn.Module:
    """Returns a model for an adapter whose file may take buffers from it, if it can't matter which."""
    gc.collect()  # a model that is no longer used may linger in a cycle
    first, *others = find_models(shapes, folder)
    ours = _own_buffers(first, shapes)
    for other in others:
        theirs = _own_buffers(other, shapes)
        if len(ours) != len(theirs) or not all(x.equal(y) for x, y in zip(ours, theirs, strict=True)):
            raise CheckpointError(f"The adapter has buffers, and could be of several models. {_PASS_MODEL}.")
    return first


def _tuned(
    folder: Path, tensors: Mapping[str, Tensor], model: Any, warnings: list[str], *, adapter_only: bool
) -> list[Output]:
    """Returns an adapter's file, and the base's if all of that is given too."""
    leaves, prefixes = leaves_of(model), adapter_prefixes(model)
    owners = {name: adapter_of(name, model.peft_config, prefixes) for name in leaves}
    base = {name: x for name, x in tensors.items() if owners.get(name) is None}
    adapters = {owner: name for name in tensors if (owner := owners.get(name))}
    whole = not adapter_only and _is_whole(tensors, model)
    if not (adapters or adapter_only):
        return [_base(folder / MODEL_FILE, tensors, model)]
    if len(adapters) > 1 and whole:
        warnings.append(f"Only fshard can load {folder}, since it holds several adapters. Save each alone.")
        return [_renamed(folder / MODEL_FILE, tensors, {name: name for name in tensors})]
    if len(adapters) > 1:
        raise CheckpointError(
            f"{' and '.join([*adapters.values()][:2])} are of two adapters. Save each alone."
        )
    adapter = next(iter(adapters), None) or next(iter(model.peft_config))
    if whole and loses_state(model.peft_config[adapter]) and not (folder / CONFIG_FILE).exists():
        return [_renamed(folder / MODEL_FILE, tensors, {name: name for name in tensors})]  # it isn't for PEFT
    given = {id(leaves.get(name)) for name in tensors}
    lacking = [name for name in saved_parameters(model, adapter) if id(leaves[name]) not in given]
    if lacking and model.peft_config[adapter].is_prompt_learning:
        raise CheckpointError(f"The prompt can't be saved without {listed(lacking)}.")
    if lacking:
        warnings.append(f"The export to {folder} lacks {listed(lacking)}, which PEFT will initialise anew.")
    state, tables = model.state_dict(keep_vars=True), set(map(id, resized_tables(model, adapter)))
    if left := [name for name, x in model.named_parameters() if id(x) in tables - given and not owners[name]]:
        warnings.append(
            f"The export to {folder} lacks {listed(left)}, whose added tokens' rows will be lost."
        )
    changed = {name for name, x in state.items() if not whole or x.requires_grad or id(x) in tables}
    trained = [name for name in base if name in changed]
    sources = (*(name for name in tensors if name not in base), *trained)

    def run(values: Sequence[Tensor]) -> dict[str, Tensor]:
        held = dict(zip(sources, values, strict=True))
        saved = saved_adapter(model, adapter, held)
        prefix = "base_model.model." * is_pretrained(model)  # which transformers adds to an adapter's keys
        # PEFT loads any of the base's own weights that it finds beside an adapter.
        return {prefix + key: x for key, x in (*saved.items(), *((name, held[name]) for name in trained))}

    if unknown := [name for name in tensors if name not in leaves and not whole]:
        raise CheckpointError(f"PEFT would not load {listed(unknown)}, which the model doesn't have.")
    output = Output(folder / ADAPTER_FILE, [Conversion(sources, run)], None)
    return [_base(folder / MODEL_FILE, base, model), output] if whole else [output]
