"""The arguments of `shard`, checked once."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from fshard.compat.ops import overload_of
from fshard.compat.schemas import definition
from fshard.errors import PolicyError, RuleError, TraceError, warn
from fshard.layout import MeshShape
from fshard.policy import Policy
from fshard.rules import Rule
from fshard.trace import is_replaced

Argument = int | str
"""An argument's position, even if it is passed by name; or the name of one that has no position."""


@dataclass(frozen=True)
class Options:
    fn: Callable[..., Any]
    mesh: MeshShape
    policy: Policy
    names: tuple[str, ...]  # of the parameters that have positions
    params: frozenset[Argument]
    donated: frozenset[Argument]
    data_axes: str | tuple[str, ...] | None
    in_specs: Mapping[Argument, Any]
    out_specs: Any
    rules: Mapping[Callable[..., Any], Rule]

    @staticmethod
    def of(
        fn: Callable[..., Any],
        mesh: MeshShape,
        policy: Policy,
        params_argnums: int | tuple[int, ...],
        donate_argnums: int | tuple[int, ...],
        data_axes: str | tuple[str, ...] | None,
        in_specs: Mapping[int | str, Any] | None,
        out_specs: Any,
        rules: Mapping[Any, Rule] | None,
    ) -> "Options":
        if not callable(fn):
            raise TraceError(f"shard takes the function first, then the mesh and the policy, but got {fn!r}.")
        if in_specs is not None and not isinstance(in_specs, Mapping):
            raise PolicyError(
                f"in_specs maps an argument's index or name to its Place, but it is {in_specs!r}."
            )
        shape = _Parameters(fn)
        specs = {shape.find(key, "in_specs"): spec for key, spec in (in_specs or {}).items()}
        params = shape.positions(params_argnums, "params_argnums")
        donated = shape.positions(donate_argnums, "donate_argnums")
        return Options(
            fn, mesh, policy, shape.names, params, donated, data_axes, specs, out_specs, _checked(rules or {})
        )

    def argument(self, keyword: str) -> Argument:
        return self.names.index(keyword) if keyword in self.names else keyword

    def name(self, argument: Argument, keys: tuple[str, ...] = ()) -> str:
        """What messages call a leaf: `batch.tokens`."""
        if isinstance(argument, int):
            argument = self.names[argument] if argument < len(self.names) else f"args[{argument}]"
        return ".".join((argument, *keys))


class _Parameters:
    def __init__(self, fn: Callable[..., Any]) -> None:
        try:
            self._all = list(inspect.signature(fn).parameters.values())
        except (TypeError, ValueError):
            self._all = list(inspect.signature(lambda *args, **kwargs: None).parameters.values())
        self.names = tuple(
            p.name for p in self._all if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        )

    def positions(self, argnums: int | tuple[int, ...], option: str) -> frozenset[Argument]:
        if argnums == 0 and option == "params_argnums":  # the default suits a function of no arguments too
            return frozenset({0})
        return frozenset(
            self.find(n, option)
            for n in (argnums if isinstance(argnums, (tuple, list, range)) else [argnums])
        )

    def find(self, key: object, option: str) -> Argument:
        kinds = {p.kind for p in self._all}
        if isinstance(key, str) and key in self.names:
            return self.names.index(key)
        if isinstance(key, str) and (
            inspect.Parameter.VAR_KEYWORD in kinds or any(p.name == key for p in self._all)
        ):
            return key
        if (
            type(key) is int
            and key >= 0
            and (key < len(self.names) or inspect.Parameter.VAR_POSITIONAL in kinds)
        ):
            return key
        taken = ", ".join(p.name for p in self._all)
        raise PolicyError(
            f"{option} names the argument {key!r}, but the function takes ({taken}). Positions count from 0."
        )


def _checked(rules: Mapping[Any, Rule]) -> dict[Callable[..., Any], Rule]:
    checked = {}
    for key, rule in rules.items():
        op = overload_of(key)
        if op is None:
            raise RuleError(
                f"The keys of rules= are op overloads, such as torch.ops.aten.mm.default, not {key!r}."
            )
        if not callable(rule):
            raise RuleError(f"The rule for {op} must be a function of an OpInfo, but it is {rule!r}.")
        if is_replaced(op) or all(definition(op, device) for device in ("cpu", "cuda")):
            warn(
                f"The rule for {op} is never used, because that op is traced as the ops that it is made of. "
                "Give rules for those, or wrap it in torch.library.custom_op."
            )
        checked[op] = rule
    return checked
