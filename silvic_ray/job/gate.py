"""The gate: the checks on a night's data that can hold its commit."""

import math
import shlex
from collections.abc import Iterator

import msgspec

from silvic_ray.errors import HeldError
from silvic_ray.job.unique import Doubles
from silvic_ray.report import words
from silvic_ray.report.drift import paired
from silvic_ray.report.schema import Check, Report, over
from silvic_ray.report.summary import list_moved, list_new_values
from silvic_ray.sources.names import name_key
from silvic_ray.spec import Job
from silvic_ray.state.records import sha256

# Below this many rows, constant scores or a wholly unseen column do not hold a night.
LARGE_INPUT_ROWS = 10_000
_DEFAULT_ROW_CHANGE = 2.0
_OPTIONS = (
    *("max_drift", "max_score_drift", "drift_ignore", "max_row_change", "max_unseen"),
    *("unique", "require_baseline", "allow"),
)


def gate_key(job: Job, baseline: Report | None) -> str:
    """Equal for two runs that would judge the same scores in the same way."""
    facts = [baseline and baseline.output, *(repr(getattr(job, name)) for name in _OPTIONS)]
    return sha256(msgspec.json.encode(facts))[:16]


def run_checks(
    job: Job, report: Report, baseline: Report | None, doubles: Doubles | None
) -> list[Check]:
    """Every check that applies, passed or not."""
    checks = []
    if job.require_baseline:
        finding = "there is no baseline to compare with"
        remedy = "drop --require-baseline"
        checks.append(Check("baseline", report.drift is not None, None, None, finding, remedy))
    if baseline and not baseline.is_of_data:
        checks += _against_last_night(job, report, baseline)
    if doubles:
        finding = (
            f"{words.count(doubles.keys, 'key')} of {','.join(job.unique)} came more than once"
        )
        if doubles.share_compared < 1:
            finding += f", among the {words.percent(doubles.share_compared)} that were compared"
        checks.append(
            Check("doubled keys", not doubles.keys, doubles.keys, 0, finding, "drop --unique")
        )
    for name, own in report.each_model().items():
        own_checks = (*_drift(job, own), *_categories(job, own), *_constant(job, own))
        checks += [msgspec.structs.replace(check, model=name or None) for check in own_checks]
    return checks


def _against_last_night(job: Job, report: Report, baseline: Report) -> Iterator[Check]:
    limits_drift = job.max_drift is not None or job.max_score_drift is not None
    limit = job.max_row_change or (_DEFAULT_ROW_CHANGE if limits_drift else math.inf)
    if limit < math.inf:
        change = max(report.rows / baseline.rows, baseline.rows / report.rows)
        finding = f"there are {report.rows:,} rows, and the baseline has {baseline.rows:,}"
        is_near = change < limit or change == 1
        yield Check("row change", is_near, change, limit, finding, "raise --max-row-change")
    # A rerun with the baseline's own date and input is deliberate, so it is not a repeated input.
    is_other_night = (report.date, report.inputs.uri) != (baseline.date, baseline.inputs.uri)
    if limits_drift and is_other_night and "repeat" not in job.allow:
        finding = "the input has the same rows as the baseline's"
        is_new = not _is_repeat(report, baseline)
        yield Check("repeated input", is_new, None, None, finding, "give --allow repeat")


def _is_repeat(report: Report, baseline: Report) -> bool:
    if report.rows + report.rows_rejected != baseline.rows + baseline.rows_rejected:
        return False
    now = next(iter(report.each_model().values()))
    before = paired(next(iter(report.each_model())), now, baseline)
    if now.scores_as(before):
        # The order of the rows changes only the last digits of a mean.
        return all(
            (a.min, a.max) == (b.min, b.max)
            and math.isclose(a.mean or 0, b.mean or 0, rel_tol=1e-11)
            for a, b in zip(now.scores, before.scores)
        ) and any(scores.min != scores.max for scores in now.scores)
    old = {name_key(feature.name): feature.first_rows for feature in before.features}
    same = [
        old[name_key(f.name)] == f.first_rows
        for f in now.features
        if f.first_rows and old.get(name_key(f.name))
    ]
    return bool(same) and all(same) and report.inputs.bytes == baseline.inputs.bytes


def _drift(job: Job, report: Report) -> Iterator[Check]:
    if not (drift := report.drift):
        return
    on_scores = ("--max-drift", job.max_drift)
    if job.max_score_drift is not None:
        on_scores = "--max-score-drift", job.max_score_drift
    elif any(drift.features[name] > (job.max_drift or 0) for name in drift.ignored):
        # An ignored feature has shifted, so the scores are expected to shift too and get no limit.
        # The other features are still checked.
        on_scores = "--max-drift", None
    for name, indexes, (flag, limit) in (
        ("score drift", drift.scores, on_scores),
        ("feature drift", drift.gated_features, ("--max-drift", job.max_drift)),
    ):
        if limit is None or not indexes:
            continue
        moved, remedy = over(indexes, limit), f"raise {flag}"
        if name == "feature drift":
            names = shlex.quote(",".join([*drift.ignored, *(name for name, _ in moved[:10])]))
            remedy = f"give --drift-ignore {words.printable(names)}, or {remedy}"
        finding = (
            f"the drift from {drift.baseline} is over {limit:g} for {list_moved(moved, report)}"
        )
        yield Check(name, not moved, max(indexes.values()), limit, finding, remedy)


def _categories(job: Job, report: Report) -> Iterator[Check]:
    listing = [feature for feature in report.features if feature.unseen_rate is not None]
    ignored = set(map(name_key, job.drift_ignore))
    rates = {f.name: f.unseen_rate or 0 for f in listing if name_key(f.name) not in ignored}
    if job.max_unseen is not None and rates:
        names = dict(over(rates, job.max_unseen))
        finding = words.listed([list_new_values(f) for f in listing if f.name in names])
        worst, limit = max(rates.values()), job.max_unseen
        yield Check("unseen categories", not names, worst, limit, finding, "raise --max-unseen")
    if listing and report.rows >= LARGE_INPUT_ROWS and "unseen" not in job.allow:
        lost = [repr(words.short(f.name)) for f in listing if f.is_empty and f.unseen_rate]
        finding = f"{words.listed(lost)} holds no category that was seen in training"
        yield Check("wholly unseen columns", not lost, len(lost), 0, finding, "give --allow unseen")


def _constant(job: Job, report: Report) -> Iterator[Check]:
    if report.features and report.rows >= LARGE_INPUT_ROWS and "constant" not in job.allow:
        varies = any(scores.min != scores.max for scores in report.scores)
        finding = f"every score is {words.number(report.scores[0].min)}"
        yield Check("constant scores", varies, None, None, finding, "give --allow constant")


def reason_to_hold(report: Report, page: str) -> HeldError | None:
    """`page` is where the report's page will be if the commit is held."""
    if not (failed := [check for check in report.checks if not check.passed]):
        return None
    findings = (f"model {c.model!r}: {c.finding}" if c.model else c.finding for c in failed)
    remedies = " and ".join(dict.fromkeys(check.remedy for check in failed))
    drifts = [
        own.drift
        for own in report.each_model().values()
        if own.drift and own.drift.limit is not None
    ]
    return HeldError(
        f"{'; '.join(findings)}. Nothing was published; see {page}. Repair the input, or publish "
        f"these scores with `silvic-ray accept {shlex.quote(report.output)} --reason TEXT`. To "
        f"let such nights pass, {remedies}",
        checks=[check.name for check in failed],
        baseline=report.drift and report.drift.baseline,
        limit=report.drift and report.drift.limit,
        shifted={n: i for d in drifts for n, i in over(d.scores | d.gated_features, d.limit or 0)},
        page=page,
    )
