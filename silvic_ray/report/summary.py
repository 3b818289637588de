"""A report in a few lines, for the end of a log."""

from silvic_ray.report.drift import moved_most
from silvic_ray.report.schema import Report

# The customary index above which a population has shifted.
NOTABLE_DRIFT = 0.1


def summarise(report: Report) -> str:
    seconds, verified = report.seconds.total, report.verification.rows
    rate = (
        "" if report.inputs.shards_reused else f" ({report.rows / max(seconds, 1e-3):,.0f} rows/s)"
    )
    lines = [
        f"Scored {report.rows:,} rows on {', '.join(report.devices)} in {seconds:.1f} s{rate}",
        f"Verified {verified:,} rows against the reference, bit for bit",
    ]
    if report.rows_rejected:
        lines.append(f"Set {report.rows_rejected:,} bad rows aside in {report.output}/_rejected")
    if report.drift:
        moved = ", ".join(
            f"{n} ({index:.2f})" for n, index in moved_most(report.drift, NOTABLE_DRIFT)[:10]
        )
        lines.append(f"Shifted since the baseline: {moved or 'nothing'}")
    lines += [f"Warning: {warning}" for warning in report.warnings[:10]]
    if len(report.warnings) > 10:
        lines.append(f"There are {len(report.warnings) - 10} more warnings in the report")
    return "\n".join([*lines, f"Output: {report.output}"])
