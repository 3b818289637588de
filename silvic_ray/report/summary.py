"""A report in a few lines, for the end of a log."""

from collections.abc import Sequence

from silvic_ray.report import words
from silvic_ray.report.drift import shifted
from silvic_ray.report.schema import Report

_MOST_WARNINGS = 10


def list_moved(moved: Sequence[tuple[str, float]]) -> str:
    return words.listed([f"{words.short(name)} ({index:.2f})" for name, index in moved])


def summarise(report: Report) -> str:
    seconds = report.seconds.total
    rate = (
        "" if report.inputs.shards_reused else f" ({report.rows / max(seconds, 1e-3):,.0f} rows/s)"
    )
    rows, verified = words.count(report.rows, "row"), words.count(report.verification.rows, "row")
    lines = [
        f"Scored {rows} on {', '.join(report.devices)} in {seconds:.1f} s{rate}",
        f"Verified {verified} against the reference, bit for bit",
    ]
    if report.explanation:
        explained = words.count(report.explanation.rows, "row")
        lines.append(f"Explained {explained}, whose contributions all add up to their raw scores")
    if report.rows_rejected:
        rejected = words.count(report.rows_rejected, "bad row")
        lines.append(f"Set {rejected} aside in {report.output}/_rejected")
    if report.drift:
        moved = list_moved(shifted(report.drift))
        lines.append(f"Shifted since the baseline: {moved or 'nothing'}")
    lines += [f"Warning: {words.short(text, 160)}" for text in report.warnings[:_MOST_WARNINGS]]
    if (more := len(report.warnings) - _MOST_WARNINGS) > 0:
        lines.append(f"The report has {words.count(more, 'more warning')}")
    return "\n".join([*lines, f"Output: {report.output}"])
