"""A plan as one HTML page with SVG pictures, no scripts and nothing to fetch."""

import itertools
import math
from collections.abc import Iterable, Sequence
from html import escape
from typing import NamedTuple

from fshard.ir import MeshShape, Split, spell
from fshard.planner.formatting import duration, grouped, pattern, short_source, size, span
from fshard.planner.memory import Memory
from fshard.planner.pipeline import Pipeline
from fshard.planner.prediction import Parameter, Prediction
from fshard.planner.table import COLLECTIVE_HEADING, UNIT_HEADING, Row, collective_rows, summary, unit_rows
from fshard.planner.tasks import Task, Timeline
from fshard.policy import Unit

_WIDTH, _LEFT = 1040, 76
_MOST_CELLS = 32  # along one side of a picture
_MOST_TURNS, _MOST_BARS = 800, 200  # that a pipeline's schedule, and a lane of its timeline, draw one by one
_BLANK = "#eceef1"

MEMORY_COLOURS = ("#3b6ea5", "#8fb4d9", "#d9822b", "#5aa469", "#b9b2c9")
COLOURS = {
    "forward": "#5aa469",
    "backward": "#2f6f4f",
    "update": "#8fb4d9",
    "all_gather": "#8a6fc0",
    "reduce_scatter": "#d9822b",
    "all_reduce": "#c4453c",
    "all_to_all": "#c9a227",
    "permute": "#4aa3a2",
    "send": "#d46fa8",
}
_TURNS = {  # each kind's name, its colour, and its colour on every other stage of a rank
    "F": ("forward", COLOURS["forward"], "#84c290"),
    "B": ("backward", "#3b6ea5", "#7199c6"),
    "W": ("weights' gradients", "#c9a227", "#dcc063"),
    "U": ("update", "#b9b2c9", "#b9b2c9"),
}


def _svg(width: float, height: float, label: str, parts: Iterable[str]) -> str:
    return (
        f'<svg viewBox="0 0 {width:g} {height:g}" width="{width:g}" role="img" aria-label="{escape(label)}">'
        f"{''.join(parts)}</svg>"
    )


def _box(x: float, y: float, width: float, height: float, colour: str, tip: str = "") -> str:
    title = f"<title>{escape(tip)}</title>" if tip else ""
    place = f'x="{x:.1f}" y="{y:.1f}" width="{width:.2f}" height="{height:.2f}"'
    return f'<rect {place} fill="{colour}">{title}</rect>'


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _shade(index: int) -> str:
    return "#d9822b" if index == 0 else ("#8fb4d9", "#c5d8ec")[index % 2]


def mesh_picture(mesh: MeshShape) -> str:
    """The last axis runs down, and the others across."""
    down = mesh.sizes[-1] if mesh.ndim > 1 else 1
    across = math.prod(mesh.sizes) // down
    rows, columns = min(down, _MOST_CELLS), min(across, 4 * _MOST_CELLS)
    cell = min(22, (_WIDTH - _LEFT) / columns)
    axes = [f"{name}={ranks}" for name, ranks in zip(mesh.names, mesh.sizes, strict=True)]
    caption = " x ".join(axes[:-1] or axes) + (" (in part)" if (rows, columns) != (down, across) else "")
    parts = [_text(_LEFT, 12, caption), _text(_LEFT - 8, 30, axes[-1] if mesh.ndim > 1 else "", "end")]
    for row, column in itertools.product(range(rows), range(columns)):
        rank = column * down + row
        x, y = _LEFT + column * cell, 20 + row * cell
        parts.append(_box(x, y, cell - 1, cell - 1, _shade(2 if rank else 0), f"rank {rank}"))
    return _svg(_WIDTH, 22 + rows * cell, f"The mesh {mesh}", parts)


def cut_picture(parameter: Parameter) -> str:
    """The pieces that `Place` cuts: dimension 0 runs down, and the others across."""
    counts = [1, 1]
    for state in parameter.layout.states:
        if isinstance(state, Split):
            counts[min(state.dim, 1)] *= state.cut.ranks
    rows, columns = (min(count, _MOST_CELLS // 2) for count in counts)
    width, height = 64 if len(parameter.shape) > 1 else 8, 32
    cells = itertools.product(range(rows), range(columns))
    parts = (
        _box(j * width / columns, i * height / rows, width / columns, height / rows, _shade(i * columns + j))
        for i, j in cells
    )
    return _svg(64, height, f"{counts[0]} by {counts[1]} pieces", parts)


def storage_picture(parameter: Parameter, mesh: MeshShape) -> str:
    """The ranks of its unit, and how much of the piece each stores."""
    slot = parameter.layout.slot
    if slot is None:
        return ""
    over, ranks = slot.segment.over, slot.segment.ranks
    home = slot.segment.home
    first = mesh.peer(home[:1], mesh.origin, home[1]) if home else mesh.origin
    shown = [mesh.peer(over, first, k) for k in range(0, ranks, -(-ranks // (4 * _MOST_CELLS)))]
    held = [stop - start for start, stop in (slot.segment.piece(slot.index, coords) for coords in shown)]
    width, parts = 256 / len(shown), [_box(0, 0, 256, 16, _BLANK)]
    for k, count in enumerate(held):
        if count:
            height = max(16 * count / max(held), 1)
            tip = f"rank {mesh.index(range(mesh.ndim), shown[k])}: {count:,} elements"
            parts.append(_box(k * width, 16 - height, width * 0.9, height, MEMORY_COLOURS[0], tip))
    return _svg(256, 16, "The elements on each rank", parts)


def _time_axis(total: float, y: float) -> list[str]:
    anchors = ("start", "middle", "middle", "middle", "end")
    return [
        _text(_LEFT + (_WIDTH - _LEFT) * k / 4, y, duration(total * k / 4), anchor)
        for k, anchor in enumerate(anchors)
    ]


def memory_picture(memory: Sequence[Memory], timeline: Timeline) -> str:
    """Stacked areas. Each column shows its fullest moment, so that no peak is lost."""
    height, columns = 220, (_WIDTH - _LEFT) // 2
    fullest: dict[int, Memory] = {}
    for (start, stop), held in zip((*timeline.tasks, (timeline.total,) * 2), memory, strict=True):
        first, last = (min(int(t / (timeline.total or 1) * columns), columns - 1) for t in (start, stop))
        for column in range(first, last + 1):
            if column not in fullest or held.total > fullest[column].total:
                fullest[column] = held
    for column in range(columns):
        fullest.setdefault(column, fullest.get(column - 1, memory[0]))
    peak = max(held.total for held in memory) or 1
    stacks = [list(itertools.accumulate(fullest[column].parts().values())) for column in range(columns)]
    parts = []
    for layer, colour in reversed(list(enumerate(MEMORY_COLOURS))):
        steps = "".join(f"V{10 + height * (1 - stack[layer] / peak):.1f}h2" for stack in stacks)
        parts.append(f'<path d="M{_LEFT} {10 + height}{steps}V{10 + height}z" fill="{colour}"/>')
    parts += [_text(_LEFT - 8, 14 + height * (1 - k / 2), size(peak * k / 2), "end") for k in range(3)]
    return _svg(_WIDTH, height + 32, "Memory over the step", parts + _time_axis(timeline.total, height + 28))


class _Bar(NamedTuple):
    """Its ends are in pixels from the start of the step."""

    start: float
    stop: float
    colour: str
    tip: str


def _lane(name: str, y: int, height: int, bars: Sequence[_Bar], coarse: bool) -> list[str]:
    """One row of a timeline. If `coarse`, each pixel shows the bar at its middle, which bounds the size."""
    parts = [
        _text(_LEFT - 8, y + height / 2 + 4, name, "end"),
        _box(_LEFT, y, _WIDTH - _LEFT, height, _BLANK),
    ]
    if not coarse:
        return parts + [_box(_LEFT + x.start, y, x.stop - x.start, height, x.colour, x.tip) for x in bars]
    pixels = {k: bar.colour for bar in bars for k in range(round(bar.start), round(bar.stop))}
    for colour in dict.fromkeys(pixels.values()):
        runs = itertools.groupby(pixels.get(k) == colour for k in range(_WIDTH - _LEFT))
        steps = "".join(("h{}" if drawn else "m{} 0").format(len([*run])) for drawn, run in runs)
        parts.append(
            f'<path d="M{_LEFT} {y + height / 2:g}{steps}" stroke="{colour}" stroke-width="{height}"/>'
        )
    return parts


def timeline_picture(tasks: Sequence[Task], timeline: Timeline, most: float = math.inf) -> str:
    """A lane for compute, and one for each set of axes. A lane of over `most` bars has no tips."""
    scale = (_WIDTH - _LEFT) / (timeline.total or 1)

    def bar(start: float, stop: float, kind: str, tip: str) -> _Bar:
        end = max(stop * scale, start * scale + 0.4)
        return _Bar(start * scale, end, COLOURS[kind], f"{tip}: {duration(stop - start)}")

    runs = _stretches(tasks, timeline, 0.2 / scale)
    lanes = [("compute", [bar(start, stop, key[0], " ".join(key).strip()) for key, start, stop in runs])]
    for transfers in grouped(timeline.transfers, lambda transfer: transfer[0].axes):
        bars = [
            bar(start, stop, c.kind, f"{c}, {size(c.nbytes)}, {c.reason}, {short_source(c.source)}")
            for c, start, stop in transfers
        ]
        lanes.append((",".join(transfers[0][0].axes), bars))
    parts = [
        x for k, (name, bars) in enumerate(lanes) for x in _lane(name, 30 * k, 24, bars, len(bars) > most)
    ]
    parts += _time_axis(timeline.total, 30 * len(lanes) + 10)
    return _svg(_WIDTH, 30 * len(lanes) + 16, "Compute and collectives over the step", parts)


def schedule_picture(pipeline: Pipeline) -> str:
    """A row for each position, whose gaps are the bubbles. A turn shows its microbatch if there is room."""
    ranks, total, coarse = len(pipeline.memory), pipeline.step_time, len(pipeline.spans) > _MOST_TURNS
    scale, rows, labels = (_WIDTH - _LEFT) / (total or 1), [list[_Bar]() for _ in range(ranks)], []
    for position, stage, kind, microbatch, start, stop in pipeline.spans:
        name, *colours = _TURNS[kind]
        tip = f"stage {stage}, {name}" + f" of microbatch {microbatch}" * (kind != "U")
        left, right = start * scale, stop * scale
        if kind != "U" and not coarse and right - left > 8 * len(str(microbatch)) + 2:
            labels.append(_text(_LEFT + (left + right) / 2, 22 * position + 13, str(microbatch), "middle"))
        rows[position].append(
            _Bar(left, right, colours[stage // ranks % 2], f"{tip}: {duration(stop - start)}")
        )
    parts = [
        x for k, bars in enumerate(rows) for x in _lane(f"{pipeline.axis}={k}", 22 * k, 18, bars, coarse)
    ]
    parts = ['<g class="turns">', *parts, '</g><g class="labels">', *labels, "</g>"]
    return _svg(_WIDTH, 22 * ranks + 16, "The schedule", parts + _time_axis(total, 22 * ranks + 10))


def peak_picture(memory: Memory, most: int) -> str:
    """One stacked bar, whose full width stands for `most` bytes."""
    scale, left, parts = 256 / (most or 1), 0.0, []
    for (name, nbytes), colour in zip(memory.parts().items(), MEMORY_COLOURS, strict=True):
        parts += [_box(left, 0, nbytes * scale, 16, colour, f"{name} {size(nbytes)}")] * bool(nbytes)
        left += nbytes * scale
    return _svg(256, 16, "What the peak consists of", parts)


def _stretches(
    tasks: Sequence[Task], timeline: Timeline, least: float
) -> list[tuple[tuple[str, str], float, float]]:
    """Unbroken runs of compute in one phase and block. A gap shorter than `least` is no break."""
    runs: list[tuple[tuple[str, str], float, float]] = []
    for task, (start, stop) in zip(tasks, timeline.tasks, strict=True):
        depth = pattern(task.module).partition("*")[0].count(".") + 1
        key = (task.phase, ".".join(task.module.split(".")[:depth]))
        if runs and start - runs[-1][2] < least and (runs[-1][0] == key or stop - start < least):
            runs[-1] = (runs[-1][0], runs[-1][1], stop)
        elif stop > start:
            runs.append((key, start, stop))
    return runs


_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1d2430; background: #fff; max-width: 1040px;
       margin: 24px auto; padding: 0 16px }
h1 { font-size: 24px; margin-bottom: 8px } h2 { font-size: 17px; margin: 28px 0 6px }
p { margin: 4px 0 } svg { max-width: 100%; vertical-align: middle }
svg text { font-size: 12px; fill: #566070 }
.turns rect { stroke: #fff; stroke-width: 0.4 } .labels text { fill: #fff; pointer-events: none }
.scroll { overflow-x: auto } table { border-collapse: collapse; width: 100%; font-size: 13px }
th, td { text-align: left; padding: 3px 14px 3px 0; border-bottom: 1px solid #e3e6ea }
th, .note { color: #566070 } .note { font-size: 13px; margin-bottom: 8px }
td, pre { font-family: ui-monospace, monospace } pre { white-space: pre-wrap; font-size: 13px }
i { display: inline-block; width: 10px; height: 10px; margin-right: 5px }
.note span { margin-right: 16px; white-space: nowrap }
"""


def page(plan: Prediction) -> str:
    title = escape(f"Plan on the mesh {plan.mesh}")
    pipeline = plan.pipeline
    where = escape(f" (at {pipeline.axis}=0)") if pipeline else ""
    peak = pipeline.memory[0] if pipeline else plan.memory
    held = (f"{name} {size(nbytes)}" for name, nbytes in peak.parts().items())
    shown = {task.phase for task in plan.tasks} | {collective.kind for collective in plan.collectives}
    collectives = (row for _, row in collective_rows(plan.collectives))
    sections = {
        "The mesh": mesh_picture(plan.mesh),
        "The pipeline's schedule": _schedule(pipeline) if pipeline else "",
        "The pipeline's positions": _positions(pipeline, plan.units) if pipeline else "",
        f"Memory over the step, and at its peak{where}": _legend(zip(held, MEMORY_COLOURS, strict=True))
        + memory_picture(plan.memory_over_time, plan.timeline),
        f"Compute and collectives{where}": _legend(item for item in COLOURS.items() if item[0] in shown)
        + timeline_picture(plan.tasks, plan.timeline, _MOST_BARS if pipeline else math.inf),
        "Units": _text_table(UNIT_HEADING, (row for _, row in unit_rows(plan.units, plan.mesh))),
        "Parameters": _parameters(plan),
        f"Collectives{where}": _text_table(COLLECTIVE_HEADING, collectives),
        "Ops with no rule, which run replicated": _text_table(("op",), ((str(f),) for f in plan.fallbacks)),
        "Ops that gather the batch": _text_table(("op",), ((str(g),) for g in plan.batch_gathers)),
        "The policy": f"<pre>{escape(repr(plan.policy))}</pre>",
    }
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{title}</title><style>{_STYLE}</style></head><body><h1>{title}</h1>"
        + "".join(f"<p>{escape(line)}</p>" for line in summary(plan))
        + "".join(f"<h2>{heading}</h2>{body}" for heading, body in sections.items() if body)
        + "</body></html>\n"
    )


def _schedule(pipeline: Pipeline) -> str:
    kinds = {turn.kind for turn in pipeline.spans}
    keys = [(name, colour) for kind, (name, colour, _) in _TURNS.items() if kind in kinds]
    keys += [("paler: every other stage of a rank", _TURNS["F"][2])] * (
        pipeline.stages > len(pipeline.memory)
    )
    return f"<p>{escape(str(pipeline))}</p>{_legend([*keys, ('idle', _BLANK)])}{schedule_picture(pipeline)}"


def _positions(pipeline: Pipeline, units: Sequence[Unit]) -> str:
    """What each position holds, how long it idles between the step's first and last turns, and its peak."""
    ranks, most, rows = len(pipeline.memory), max(pipeline.peak_bytes), []
    idle = [max(turn.stop for turn in pipeline.spans)] * ranks
    for turn in pipeline.spans:
        idle[turn.position] -= turn.stop - turn.start
    for k, memory in enumerate(pipeline.memory):
        paths = [x.path or "the root" for x in units if x.leaves and x.stage and x.stage.index % ranks == k]
        cells = (
            f"{pipeline.axis}={k}",
            ", ".join(map(str, range(k, pipeline.stages, ranks))),
            ", ".join(map(span, grouped(paths, pattern))),
            duration(max(idle[k], 0)),
            size(memory.total),
        )
        rows.append((*map(escape, cells), peak_picture(memory, most)))
    legend = _legend(zip(pipeline.memory[0].parts(), MEMORY_COLOURS, strict=True))
    return legend + _table(("ranks", "stages", "units", "idle", "peak", "of which"), rows)


def _parameters(plan: Prediction) -> str:
    """Like parameters share a row, on whichever stages they lie. Its pictures are of the first."""

    def spelled(p: Parameter) -> tuple[str, str]:
        """Returns its layout in two parts, of which the second is its stage's position."""
        home = p.layout.slot.segment.home if p.layout.slot else None
        position = str(home[1]) if home else ""
        return spell(p.shape, p.dtype, p.layout, plan.mesh).removesuffix(position), position

    rows = []
    for group in grouped(plan.parameters, lambda p: (pattern(p.path), spelled(p)[0])):
        cells = span([p.path for p in group]), spelled(group[0])[0] + span([spelled(p)[1] for p in group])
        rows.append((*map(escape, cells), cut_picture(group[0]), storage_picture(group[0], plan.mesh)))
    return _table(
        ("parameter", "layout", "pieces, the first in orange", "which ranks store that piece"), rows
    )


def _legend(entries: Iterable[tuple[str, str]]) -> str:
    keys = (f'<span><i style="background:{colour}"></i>{escape(name)}</span> ' for name, colour in entries)
    return f'<p class="note">{"".join(keys)}</p>'


def _text_table(heading: Row, rows: Iterable[Row]) -> str:
    return _table(heading, [tuple(map(escape, row)) for row in rows])


def _table(heading: Row, rows: Sequence[Row]) -> str:
    """The cells are HTML already."""
    head = "".join(f"<th>{escape(name)}</th>" for name in heading)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f'<div class="scroll"><table><tr>{head}</tr>{body}</table></div>' if rows else ""
