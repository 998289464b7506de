"""A plan as text that fits a screen."""

from collections.abc import Collection, Sequence

from fshard.ir import MeshShape, Split
from fshard.passes.lower import Collective
from fshard.planner.formatting import duration, grouped, pattern, short_source, size, span
from fshard.planner.pipeline import Pipeline
from fshard.planner.prediction import Prediction
from fshard.policy import Unit

Row = tuple[str, ...]

UNIT_HEADING = ("unit", "count", "leaves", "elements", "strategy")
COLLECTIVE_HEADING = ("collective", "axes", "count", "each", "reason", "source")
_GATHER_HEADING = "gathers the batch, so a rank's work grows with the mesh"
_MOST_UNITS, _MOST_COLLECTIVES, _MOST_FALLBACKS = 8, 20, 4
_PICTURE_WIDTH = 84


def table(plan: Prediction) -> str:
    lines = [f"Plan on the mesh {plan.mesh}", ""]
    lines += _section(UNIT_HEADING, unit_rows(plan.units, plan.mesh), _MOST_UNITS, right={1, 2, 3})
    lines += _section(COLLECTIVE_HEADING, collective_rows(plan.collectives), _MOST_COLLECTIVES, right={2, 3})
    fallbacks = [(1, (str(fallback),)) for fallback in plan.fallbacks]
    lines += _section(("fallback: no rule, so it runs replicated",), fallbacks, _MOST_FALLBACKS, right=())
    gathers = [(1, (str(gather),)) for gather in plan.batch_gathers]
    lines += _section((_GATHER_HEADING,), gathers, _MOST_FALLBACKS, right=())
    lines += picture(plan.pipeline) if plan.pipeline else []
    return "\n".join(lines + summary(plan))


def picture(pipeline: Pipeline) -> list[str]:
    """The schedule, with a row for each position. A turn shows its microbatch if there is room."""
    ranks, spans = len(pipeline.memory), pipeline.ideal_spans
    length = max((span.stop for span in spans), default=1.0)
    scale = min(_PICTURE_WIDTH / length, 3)
    rows = [["."] * round(length * scale) for _ in range(ranks)]
    for position, stage, kind, microbatch, start, stop in spans:
        letter = kind.lower() if stage // ranks % 2 else kind
        first, last = round(start * scale), round(stop * scale)
        fits = scale > len(str(pipeline.microbatches - 1)) + 1 - 1e-9
        cells = f"{letter}{microbatch}".ljust(last - first) if fits else letter * (last - first)
        rows[position][first:last] = cells[: last - first]
    legend = "F forward, B backward" + ", W weights' gradients" * any(span.kind == "W" for span in spans)
    legend += ", . idle" + "; small letters for every other stage of a rank" * (pipeline.stages > ranks)
    shown = [
        (nbytes, (f"{pipeline.axis}={k}", "".join(row), size(nbytes)))
        for k, (row, nbytes) in enumerate(zip(rows, pipeline.peak_bytes, strict=True))
    ]
    return [
        str(pipeline),
        *_section(("ranks", legend, "peak"), shown, ranks, right={2}),
    ]


def summary(plan: Prediction) -> list[str]:
    times, capacity = plan.timeline, plan.hardware.capacity
    waiting = "waiting" if plan.pipeline else f"collectives {duration(times.communication)}, of which"
    lines = [
        f"Peak memory {size(plan.peak_bytes)} a rank: {plan.memory}",
        f"Predicted step {duration(times.total)} on {plan.hardware.name}: compute {duration(times.compute)}, "
        f"{waiting} {duration(times.exposed)} {'on the first stage' if plan.pipeline else 'not hidden'}",
    ]
    if plan.worst_peak_bytes is not None:
        lines.append(
            "These assume balanced routing. If one rank's experts get every token, its peak is "
            + size(plan.worst_peak_bytes)
        )
    if capacity is not None and plan.peak_bytes > capacity:
        lines.append(f"It does not fit in the {size(capacity)} of one {plan.hardware.name}")
    if search := plan.search:
        budget = "" if search.budget is None else f" within {size(search.budget)}"
        cut = ". It reached its time limit, so a faster plan may exist" if search.timed_out else ""
        lines.append(f"auto() chose the fastest{budget} of {search.evaluated} planned in full{cut}")
    return lines


def unit_rows(units: Sequence[Unit], mesh: MeshShape) -> list[tuple[int, Row]]:
    """A row for each set of like units, with its elements as its weight."""
    groups = grouped(
        (unit for unit in units if unit.leaves),
        lambda unit: (pattern(unit.path), len(unit.leaves), unit.numel, _storage(unit, mesh)),
    )
    return [
        (
            len(group) * group[0].numel,
            (
                span([unit.path or "the root" for unit in group]),
                str(len(group)),
                str(len(group[0].leaves)),
                f"{group[0].numel:,}",
                _storage(group[0], mesh),
            ),
        )
        for group in groups
    ]


def collective_rows(collectives: Sequence[Collective]) -> list[tuple[int, Row]]:
    """A row for each set of like collectives, with its bytes as its weight."""
    groups = grouped(collectives, lambda c: (c.kind, c.axes, c.nbytes, pattern(c.reason), c.source))
    return [
        (
            len(group) * group[0].nbytes,
            (
                group[0].kind,
                ",".join(group[0].axes),
                str(len(group)),
                size(group[0].nbytes),
                span([collective.reason for collective in group]),
                short_source(group[0].source),
            ),
        )
        for group in groups
    ]


def _storage(unit: Unit, mesh: MeshShape) -> str:
    over = sorted({axis for segment in unit.segments for axis in segment.over})
    placed = {
        axis
        for segment in unit.segments
        for member in segment.members
        for axis, state in enumerate(member.states)
        if isinstance(state, Split)
    }
    parts = [unit.strategy + (f" over {','.join(mesh.named(over))}" if over else "")]
    parts += [f"placed on {','.join(mesh.named(sorted(placed)))}"] * bool(placed)
    parts += ["rows"] * any(segment.kind == "rows" for segment in unit.segments)
    parts += [f"at {mesh.names[home[0]]}={home[1]}" for home in {x.home for x in unit.segments} if home]
    return ", ".join(parts + ["remat"] * unit.remat)


def _section(heading: Row, rows: Sequence[tuple[int, Row]], most: int, right: Collection[int]) -> list[str]:
    """The heaviest rows, in their own order and in aligned columns."""
    if not rows:
        return []
    kept = sorted(sorted(range(len(rows)), key=lambda i: -rows[i][0])[:most])
    shown = [heading, *(rows[i][1] for i in kept)]
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    lines = [
        "  ".join(
            cell.rjust(width) if k in right else cell.ljust(width)
            for k, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in shown
    ]
    left_out = len(rows) - len(kept)
    return [*lines, *[f"and {left_out} more rows, which plan.save() shows"] * bool(left_out), ""]
