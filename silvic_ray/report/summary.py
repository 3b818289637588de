"""A report in a few lines, for the end of a log."""

from collections.abc import Sequence

from silvic_ray.report import words
from silvic_ray.report.schema import Feature, Report

_MOST_WARNINGS = 10
_LONGEST_WARNING = 160


def list_moved(moved: Sequence[tuple[str, float]], report: Report) -> str:
    """List what has shifted, each with its stability index and any share of the model's gain."""
    gains = {
        f.name: f"; {words.percent(f.gain_share)} of the gain"
        for f in report.features
        if f.gain_share is not None
    }
    return words.listed([f"{words.short(n)} ({index:.2f}{gains.get(n, '')})" for n, index in moved])


def list_new_values(feature: Feature) -> str:
    share, names = words.percent(feature.unseen_rate or 0), map(repr, feature.new_values)
    examples = f", such as {', '.join(names)}" if feature.new_values else ""
    return (
        f"{words.short(feature.name)!r} holds an unseen category in {share} of the rows{examples}"
    )


def summarise(report: Report) -> str:
    seconds = report.seconds.total
    rows_per_s = report.rows / max(seconds, 1e-3)
    rate = "" if report.inputs.shards_reused else f" ({rows_per_s:,.0f} rows/s)"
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
    for name, model_report in report.each_model().items():
        if model_report.drift:
            whose = f", for {name}" if name else ""
            moved = list_moved(model_report.drift.shifted, model_report)
            lines.append(f"Shifted since the baseline{whose}: {moved or 'nothing'}")
    for warning in report.warnings[:_MOST_WARNINGS]:
        lines.append(f"Warning: {words.short(warning, _LONGEST_WARNING)}")
    if (not_shown := len(report.warnings) - _MOST_WARNINGS) > 0:
        lines.append(f"The report has {words.count(not_shown, 'more warning')}")
    if report.table:
        lines.append(f"Table: {report.table}")
    return "\n".join([*lines, f"Output: {report.output}"])
