"""Brings each value to the ranks that read it: a free instruction runs there too, and others send theirs."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from fshard.errors import PolicyError
from fshard.ir import VARYING
from fshard.ir.loops import BEGIN, END
from fshard.kernels.experts import EXCHANGE_COUNTS, EXCHANGE_ROWS
from fshard.passes.schedule.instructions import Compute, Instruction, LocalValue, Send, redone


def dispatched_rows(instrs: Sequence[Instruction]) -> set[LocalValue]:
    """Returns the rows that have travelled to their experts, and their counts. Their sizes depend on data."""
    rows: set[LocalValue] = set()
    for instr in instrs:
        action = instr.action
        if isinstance(action, Compute) and instr.target is EXCHANGE_ROWS:
            rows.update(() if action.op.arguments["back"] else instr.outputs)
        elif instr.target is EXCHANGE_COUNTS or (rows and not rows.isdisjoint(instr.inputs)):
            rows.update(x for x in instr.outputs if VARYING in x.layout.states)
    return rows


def with_sends(
    instrs: Sequence[Instruction],
    outputs: Sequence[LocalValue],
    ranks: int,
    unsendable: Collection[LocalValue],
) -> tuple[list[Instruction], list[list[LocalValue]]]:
    """Returns instructions that read only what their own ranks hold, and each position's outputs.

    Each has a stage, but for the two ends of a loop, which all ranks run.
    """
    readers: defaultdict[LocalValue, set[int]] = defaultdict(set)  # their stages
    for x in outputs:
        readers[x].update(() if _has_home(x) else range(ranks))
    placements: dict[Instruction, list[int]] = {}
    for instr in reversed(instrs):
        wanted = {stage for x in instr.outputs for stage in readers[x]}
        if (stage := instr.origin.stage) is not None:
            kept = wanted or not instr.effect.may.drop or any(map(_has_home, instr.outputs))
            placements[instr] = [stage] if kept else []
        else:  # on each rank, with the reader that comes first
            first = {stage % ranks: stage for stage in sorted(wanted, reverse=not instr.origin.backward)}
            placements[instr] = sorted(first.values())
        for x in instr.inputs:
            readers[x].update(placements[instr])

    result: list[Instruction] = []
    held: list[dict[LocalValue, LocalValue]] = [{} for _ in range(ranks)]  # where it isn't the original
    for instr in instrs:
        if instr.target is BEGIN or instr.target is END:
            result.append(instr)
        elif (stage := instr.origin.stage) is None:
            result += [redone(instr, held[k % ranks]).on_stage(k) for k in placements[instr]]
        elif placements[instr]:
            result.append(instr.reading(held[stage % ranks]))
            for x in instr.outputs:
                for to in sorted({reader % ranks for reader in readers[x]} - {stage % ranks}):
                    if x in unsendable:
                        raise _experts_parted(instr)
                    held[to][x] = LocalValue(x.value, x.layout)
                    result.append(Instruction(Send(to), (x,), (held[to][x],), instr.origin))
    return result, [[copies.get(x, x) for x in outputs] for copies in held]


def _has_home(x: LocalValue) -> bool:
    return x.layout.slot is not None and x.slot.segment.home is not None


def _experts_parted(instr: Instruction) -> PolicyError:
    return PolicyError(
        f"The experts of {instr.origin.module or instr.origin.source} have weights on two stages, but "
        "the rows that travel to placed experts can't be sent on. Put all their weights on one stage."
    )
