"""Checking that the systems did the same work, and laying their figures out as a table."""

import math
from collections.abc import Mapping
from statistics import mean, median

from benchmarks.measure import Record
from benchmarks.workloads import WORKLOADS, FineTune, Workload

CAVEAT = "These CPU ratios reflect Gloo and framework overhead. They predict nothing about a GPU cluster."


def check_losses(workload: str, records: Mapping[str, Record], baseline: str) -> None:
    """Dropout's noise averages out, so the mean over the steps must agree more closely than one step."""
    each, expected = WORKLOADS[workload].loss_tolerance, records[baseline].losses
    overall = max(each / math.sqrt(len(expected)), Workload.loss_tolerance)
    for name, record in records.items():
        pairs = enumerate(zip(record.losses, expected, strict=True))
        checks = [(f"step {step}", *losses, each) for step, losses in pairs]
        checks.append(("the mean step", mean(record.losses), mean(expected), overall))
        for label, own, theirs, tolerance in checks:
            if not math.isclose(own, theirs, rel_tol=tolerance, abs_tol=tolerance):
                raise AssertionError(
                    f"On {workload}, {label} has a loss of {own} in {name}, {theirs} in {baseline}."
                )


def ratio(record: Record, baseline: Record, speedup: bool) -> float:
    """The median of the ratios of paired steps."""
    pairs = zip(record.samples, baseline.samples, strict=True)
    return median(base / own if speedup else own / base if base else math.nan for own, base in pairs)


def progress(results: Mapping[str, Mapping[str, Record]]) -> str:
    """Each system's tokens a second, and its mean loss over the last third of the steps.

    That stands beside the first third's. But where every step has new text, whose difficulty varies by more
    than the model learns, it stands beside the published weights' loss on the same batches.
    """
    lines = []
    for name, records in results.items():
        workload, count = WORKLOADS[name], len(next(iter(records.values())).losses)
        third = max(count // 3, 1)
        untrained = workload.untrained_loss(range(count)[-third:]) if isinstance(workload, FineTune) else None
        for system, record in records.items():
            timed = zip(range(count)[-len(record.samples) :], record.samples, strict=True)
            speed = median(1e3 * workload.batch(step)[0].numel() / ms for step, ms in timed)
            before, after = untrained or mean(record.losses[:third]), mean(record.losses[-third:])
            lines.append(
                f"{name}, {system}: {speed:,.0f} tokens a second, loss from {before:.3f} to {after:.3f}"
            )
    return "\n".join(lines)


def totals(results: Mapping[str, Mapping[str, Record]]) -> dict[str, dict[str, Record]]:
    """The same results, with each system's sum over the steps as its only sample."""
    return {
        name: {system: Record([sum(record.samples)], record.losses) for system, record in records.items()}
        for name, records in results.items()
    }


def breakdown(results: Mapping[str, Mapping[str, Record]]) -> str:
    """Where the seconds of each whole run went."""
    lines = []
    for name, records in results.items():
        for system, record in records.items():
            first, *later = record.samples
            lines.append(f"{name}, {system}: {first:.2f} s to the end of the first step")
            if later:
                lines[-1] += f"; later steps {median(later):.3f} s at the median and {max(later):.3f} at most"
    return "\n".join(lines)


def table(results: Mapping[str, Mapping[str, Record]], baseline: str, unit: str, speedup: bool) -> str:
    """Markdown, with a row for each system."""

    def cell(records: Mapping[str, Record], name: str) -> str:
        multiple = ratio(records[name], records[baseline], speedup)
        return f"{median(records[name].samples):.1f} {unit} ({multiple:.2f}x)"

    systems = next(iter(results.values()))
    rows = [["system", *results]]
    rows += [[name, *(cell(records, name) for records in results.values())] for name in systems]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(
        f"| {row[0].ljust(widths[0])} | {' | '.join(map(str.rjust, row[1:], widths[1:]))} |" for row in rows
    )
