"""When each of a program's tensors holds memory, and where in one arena its buffers go."""

from collections.abc import Container, Iterable, Mapping

from fshard.lower.program import Program, Var

_ALIGNMENT = 256


def lifetimes(program: Program, fresh: Container[Var] = ()) -> dict[Var, tuple[int, int]]:
    """For each variable that owns memory, the first and last call during which it is needed.

    The copies in `fresh` don't keep their bases alive. What no call makes is there from the start.
    """
    spans = dict.fromkeys(program.inputs, (0, 0))
    for position, call in enumerate(program.calls):
        for var in call.outs:
            if var is not None and (not var.bases or var.copies):
                spans[var] = (position, position)
        for var in call.reads:
            for root in var.roots(fresh):
                spans[root] = (spans.get(root, (0,))[0], position)
    for var in program.outputs:
        for root in var.roots(fresh):
            spans[root] = (spans.get(root, (0,))[0], len(program.calls))
    return spans


def pack_arena(spans: Mapping[Var, tuple[int, int]]) -> tuple[dict[Var, int], int]:
    """Byte offsets at which buffers that are live together don't overlap, and the arena's size.

    Each goes in the lowest gap. No order of placing them is always best, so a few are tried: the largest
    first, for the small ones to fill what is left, and by time in each direction, as an allocator would.
    """
    ordered = sorted(spans, key=lambda var: spans[var][0])
    rivals: dict[Var, list[Var]] = {}
    live: list[Var] = []
    for var in ordered:
        live = [other for other in live if spans[other][1] >= spans[var][0]]
        rivals[var] = list(live)
        for other in live:
            rivals[other].append(var)
        live.append(var)
    backwards = sorted(spans, key=lambda var: -spans[var][1])
    by_size = [sorted(order, key=lambda var: -var.nbytes) for order in (ordered, backwards)]
    return min(
        (_first_fit(order, rivals) for order in (*by_size, ordered, backwards)), key=lambda fit: fit[1]
    )


def _first_fit(order: Iterable[Var], rivals: Mapping[Var, Iterable[Var]]) -> tuple[dict[Var, int], int]:
    placed: dict[Var, tuple[int, int]] = {}
    for var in order:
        nbytes, offset = -(-var.nbytes // _ALIGNMENT) * _ALIGNMENT, 0
        for start, stop in sorted(placed[other] for other in rivals[var] if other in placed):
            if start - offset >= nbytes:
                break
            offset = max(offset, stop)
        placed[var] = offset, offset + nbytes
    size = max((stop for _, stop in placed.values()), default=0)
    return {var: start for var, (start, _) in placed.items()}, size


def arena_spans(program: Program) -> dict[Var, tuple[int, int]]:
    """The lifetimes of the buffers that never leave the program."""
    scratch = {call.outs[0] for call in program.calls if call.effect == "scratch"}
    return {var: span for var, span in lifetimes(program).items() if var in scratch}
