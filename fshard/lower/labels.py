"""Ranges for `torch.profiler`, named after units and collectives. A program has them only while profiled."""

import itertools
from collections.abc import Collection, Mapping
from dataclasses import replace

from torch.profiler import record_function

from fshard.layout import Segment
from fshard.lower.program import Call, Program, Var
from fshard.policy.paths import enclosing
from fshard.schedule.steps import Finish, Gather, Kernel, Reduce, Shift, Start, Step


def unit_name(path: str | None) -> str:
    return path or "the root"


def label_of(step: Step, paths: Collection[str], owners: Mapping[Segment, str]) -> str:
    """`paths` are the units', and `owners` has the path of each segment's."""
    action = step.action
    if isinstance(action, (Start, Finish)):
        return ("start " if isinstance(action, Start) else "wait for ") + label_of(action.step, paths, owners)
    if isinstance(action, Gather):
        return f"all_gather of {unit_name(action.unit.path)}"
    if isinstance(action, Reduce):
        kind = "all_reduce" if step.inputs[0].layout.slot else "reduce_scatter"
        return f"{kind} of {unit_name(action.unit.path)}"
    if isinstance(action, Kernel):
        return f"update of {unit_name(owners[step.outputs[0].slot.segment])}"
    if isinstance(action, Shift) and not step.aliases:
        return f"{action.moves[0].kind} {action.reason}"
    direction = "backward" if step.origin.backward else "forward"
    return f"{unit_name(enclosing(step.origin.module, paths))} {direction}"


def labelled(program: Program) -> Program:
    calls: list[Call] = []
    for label, group in itertools.groupby(program.calls, lambda call: call.label):
        handle = Var()
        calls += [Call(_enter, (f"fshard: {label}",), {}, (handle,), "other"), *group]
        calls.append(Call(_leave, (handle,), {}, (), "other"))
    return replace(program, calls=tuple(calls))


def _enter(label: str) -> record_function:
    scope = record_function(label)
    scope.__enter__()
    return scope


def _leave(scope: record_function) -> None:
    scope.__exit__(None, None, None)
