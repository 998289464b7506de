"""Runs one call of a model's module as a sharded step: an encoder's pass, the prefill, or a token's decode.

Its caches go in and come out sharded, as the step that filled them left them. Its other results are whole.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.func import functional_call

from fshard.compat.modules import stand_in
from fshard.hf.caches import (
    BUFFERS,
    append_in_place,
    appending_layers,
    check_cache,
    described,
    is_cache,
    omitted_mask,
    restored,
)
from fshard.ir import Place
from fshard.ir.trace import Leaf
from fshard.manual import constrain
from fshard.policy import Node, Policy, Wrap
from fshard.rules import Rule
from fshard.runtime.calls.sharded import Sharded, shard
from fshard.runtime.calls.sizes import WithChangingSizes
from fshard.runtime.generation.buffers import resized
from fshard.trees import flatten

_INPUTS, _CACHES, _SIZES = 1, 2, 3  # the step's arguments, after the weights
_TOKENS = ("decoder_input_ids", "decoder_inputs_embeds", "input_ids", "inputs_embeds")


class _SizeOf(str):
    """Stands for a count, and names the tensor whose length carries it. An int would be a constant."""


class ModuleSteps:
    """The steps of one model: one for each module that is called, and for each layout of its caches."""

    def __init__(
        self,
        model: nn.Module,
        mesh: DeviceMesh,
        policy: Policy,
        data_axes: str | tuple[str, ...] | None,
        rules: Mapping[Any, Rule] | None,
    ) -> None:
        self._model, self._mesh, self._policy = model, mesh, _with_whole_root(policy)
        self._data_axes, self._rules = data_axes, rules
        self._steps: dict[Hashable, Sharded[..., Any]] = {}

        def generate(weights: dict[str, Tensor]) -> dict[str, Tensor]:
            functional_call(stand_in(model, lambda: None), weights)  # shows the policy the modules' classes
            return weights

        self.laid_out = shard(generate, mesh, self._policy, data_axes=data_axes)
        """Returns the weights as the steps take them. Only the root's are moved, once for all the tokens."""

    def call(
        self, weights: Mapping[str, Tensor], module: nn.Module, args: Any, kwargs: Mapping[str, Any]
    ) -> Any:
        """Returns `module(*args, **kwargs)` with these weights, and leaves its caches as that would."""
        caches = {name: x for name, x in kwargs.items() if is_cache(x)}
        kwargs, tokens = {name: x for name, x in kwargs.items() if name not in caches}, _new_tokens(kwargs)
        for cache in caches.values():
            check_cache(cache)
            kwargs |= omitted_mask(module, kwargs, cache)
            for layer in appending_layers(cache):
                layer.make_room(tokens, resized)
        kwargs = dict(sorted(kwargs.items()))  # their order would tell one call from another
        counts: dict[tuple[str, int], _SizeOf] = {}

        def count(kind: str, n: int) -> _SizeOf:
            return counts.setdefault((kind, n), _SizeOf(f"{kind} {len(counts)}"))

        trees = {name: described(cache, count) for name, cache in caches.items()}
        # With the new tokens, a count is the mask's length, and never the 1 that needs a trace of its own.
        sizes = {str(name): torch.zeros(n + tokens, dtype=torch.bool) for (_, n), name in counts.items()}
        output, trees, (cls, slots) = self._step(module, trees)(weights, (args, kwargs), trees, sizes)
        caches = {name: restored(tree, caches.get(name)) for name, tree in trees.items()}
        for cache in caches.values():
            append_in_place(cache)
        return cls(**output, **{key: caches[name] for key, name in slots.items()}) if slots else output

    def _step(self, module: nn.Module, trees: object) -> Sharded[..., Any]:
        leaves, structure = flatten(trees)
        key = module, structure, tuple(x.placements if isinstance(x, DTensor) else () for x in leaves)
        if key not in self._steps:
            places = [_place_of(x) if isinstance(x, Tensor) else None for x in leaves]
            self._steps[key] = shard(
                WithChangingSizes(_function(self._model, module, places), _changing_sizes),
                self._mesh,
                self._policy,
                data_axes=self._data_axes,
                donate_argnums=_CACHES,
                in_specs={_CACHES: structure.unflatten(places), _SIZES: Place()},
                out_specs=(Place(), None, None),
                rules=self._rules,
            )
        return self._steps[key]


def _with_whole_root(policy: Policy) -> Policy:
    """Returns the policy with the root unit whole. Its tables would be so for most of each step anyway."""

    def decide(node: Node) -> Any:
        answer = policy(node)
        if node.path or node.shape is not None:
            return answer
        return replace(answer if isinstance(answer, Wrap) else Wrap(), strategy="no_shard", over=None)

    return decide


def _function(model: nn.Module, module: nn.Module, places: Sequence[Place | None]) -> Any:
    """Returns the single-device step. It gives the output, the caches, and where those go in the output."""

    def generate(weights: Any, inputs: Any, trees: Any, sizes: Mapping[str, Tensor]) -> Any:
        (args, kwargs), (leaves, structure) = inputs, flatten(trees)
        tokens = _new_tokens(kwargs)
        leaves = [sizes[x].shape[0] - tokens if isinstance(x, _SizeOf) else x for x in leaves]
        caches = {name: restored(tree) for name, tree in structure.unflatten(leaves).items()}
        layers = [layer for cache in caches.values() for layer in appending_layers(cache)]
        by_id = dict(zip(map(id, leaves), places, strict=True))
        for layer in layers:  # or the buffer might be moved to where the new keys are
            layer.placed_like = lambda x, buffer: constrain(x, by_id.get(id(buffer)))
        # A policy sees the classes of the outermost module that is called, so that must be the whole model.
        output = functional_call(stand_in(model, lambda: module(*args, **kwargs, **caches)), weights)
        for layer in layers:
            del layer.placed_like
        cls, slots = type(output), {}
        for key, x in output.items() if isinstance(output, Mapping) else ():
            if is_cache(x):
                slots[key] = name = next((name for name, cache in caches.items() if cache is x), f"new {key}")
                caches[name] = x
        if slots:
            output = {key: x for key, x in output.items() if key not in slots}
        return output, {name: described(cache) for name, cache in caches.items()}, (cls, slots)

    return generate


def _new_tokens(kwargs: Mapping[str, Any]) -> int:
    """Returns how many positions the call adds to its cache. If that is wrong, the cache is only copied."""
    given = (kwargs.get(name) for name in _TOKENS)
    return next((x.shape[1] for x in given if isinstance(x, Tensor) and x.ndim > 1), 1)


def _place_of(x: Tensor) -> Place:
    if not isinstance(x, DTensor):
        return Place()
    return Place(**dict(zip(x.device_mesh.mesh_dim_names or (), x.placements, strict=True)))


def _changing_sizes(leaf: Leaf) -> dict[int, Hashable]:
    """Names the rows and the lengths. Any other size becomes symbolic once it has changed."""
    ndim = len(leaf.shape)
    if leaf.arg == _SIZES:
        return {0: leaf.keys[0].split()[0]}
    if leaf.arg not in (_INPUTS, _CACHES) or ndim < 2:
        return {}
    if leaf.arg == _INPUTS:
        return {ndim - 2 if leaf.dtype.is_floating_point else ndim - 1: "length", 0: "rows"}
    if leaf.keys[-1] in BUFFERS:
        return {0: "rows", ndim - 2: "capacity"}
    return {0: "rows", ndim - 2: "length"} if leaf.keys[-1] in ("keys", "values") else {0: "rows"}
