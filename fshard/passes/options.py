"""The arguments of `shard`, checked once."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from fshard.capture import is_replaced
from fshard.capture.signature import Argument, StepFunction
from fshard.compat.ops import definition, overload_of
from fshard.errors import PolicyError, RuleError, TraceError, warn
from fshard.ir import MeshShape
from fshard.passes.stages import ORDERS
from fshard.policy import Policy
from fshard.rules import Rule


@dataclass(frozen=True)
class Options(StepFunction):
    """The user's function, and how it is to be sharded."""

    mesh: MeshShape
    policy: Policy
    data_axes: str | tuple[str, ...] | None
    rules: Mapping[Callable[..., Any], Rule]
    schedule: str = "1f1b"
    check_nans: bool = False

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
        schedule: str = "1f1b",
        check_nans: bool = False,
    ) -> "Options":
        if not callable(fn):
            raise TraceError(f"shard takes the function first, then the mesh and the policy, but got {fn!r}.")
        if in_specs is not None and not isinstance(in_specs, Mapping):
            raise PolicyError(
                f"in_specs maps an argument's index or name to its Place, but it is {in_specs!r}."
            )
        if not isinstance(schedule, str) or schedule not in ORDERS:
            raise PolicyError(
                f"shard's schedule is {' or '.join(map(repr, ORDERS))}, but it is {schedule!r}. Stages "
                "interleave under either, if there are more of them than ranks."
            )
        shape = _Parameters(fn)
        specs = {shape.find(key, "in_specs"): spec for key, spec in (in_specs or {}).items()}
        params = shape.positions(params_argnums, "params_argnums")
        donated = shape.positions(donate_argnums, "donate_argnums")
        # A step that finds a NaN has run to its end, so it must not have written over its arguments.
        step = fn, shape.names, params, frozenset() if check_nans else donated, specs, out_specs
        return Options(*step, mesh, policy, data_axes, _checked(rules or {}), schedule, check_nans)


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
