"""Add a job's receipts up into its report."""

import datetime as dt
import math
import time
from collections import Counter
from collections.abc import Sequence

import numpy as np

from silvic_ray.columns.binding import Binding
from silvic_ray.model.forest import Forest
from silvic_ray.report import schema
from silvic_ray.scoring.statistics import SCORE_BINS, SCORE_SHIFT, Bins, Profile, add_up
from silvic_ray.spec import Job
from silvic_ray.state.records import Receipt
from silvic_ray.storage import Location

_STEPS = ("read", "score", "verify", "write", "profile")


def build_report(
    job: Job,
    forest: Forest,
    binding: Binding,
    inputs: schema.Inputs,
    receipts: Sequence[Receipt],
    engine: str,
    started: float,
) -> schema.Report:
    """A report with no drift. `started` is when this run began."""
    now = time.time()
    rows = sum(receipt.rows for receipt in receipts)
    profile = add_up(receipt.profile for receipt in receipts)
    features = _features(Bins.of(forest, binding), profile)
    devices: Counter[str] = Counter()
    for receipt in receipts:
        devices[receipt.device] += receipt.rows
    seconds = {step: sum(r.seconds.get(step, 0.0) for r in receipts) for step in _STEPS}
    # A shard that began before this run is a reused one.
    first_start = min((r.started for r in receipts if r.started >= started), default=now)
    seconds |= {"total": now - started, "startup": min(first_start, now) - started}
    return schema.Report(
        format_version=schema.REPORT_VERSION,
        status="committed",
        finished_at=dt.datetime.now(dt.UTC).replace(microsecond=0),
        date=job.date,
        output=str(Location.parse(job.output, job.storage)),
        rows=rows,
        rows_rejected=sum(receipt.rows_rejected for receipt in receipts),
        rows_profiled=profile.rows_sampled,
        retries=sum(receipt.retries for receipt in receipts),
        engine=engine,
        devices=dict(devices),
        model=schema.Model(
            forest.fingerprint,
            forest.format,
            forest.objective,
            forest.tree_count,
            len(forest.inputs.features),
            forest.output_count,
        ),
        transform=list(job.transform),
        inputs=inputs,
        verification=schema.Verification(
            sum(receipt.rows_verified for receipt in receipts),
            min(receipt.verify_rate for receipt in receipts),
            wrong_rate_bound(min(receipt.least_share_sampled for receipt in receipts), rows),
        ),
        seconds=schema.Seconds(**{name: round(value, 3) for name, value in seconds.items()}),
        warnings=_warnings(features, sampled=profile.rows_sampled < rows),
        drift=None,
        scores=_scores(profile, forest.classes, rows),
        features=features,
    )


def wrong_rate_bound(share_sampled: float, rows: int) -> float | None:
    """With 95% confidence, at most this share of the rows is wrong. None if none was sampled.

    If a share `s` of each batch is checked, `w` wrong rows all go unnoticed with a chance of at
    most `(1 - s)**w`. This finds the `w` that makes that chance 5%, and divides it by `rows`.
    """
    if share_sampled in (0, 1):
        return 0.0 if share_sampled else None
    return min(math.log(0.05) / math.log1p(-share_sampled) / rows, 1.0)


def _warnings(features: list[schema.Feature], sampled: bool) -> list[str]:
    every = "every sampled row" if sampled else "every row"

    def state(feature: schema.Feature) -> str:
        if not feature.unseen_rate:
            return "is missing"
        return "holds an unseen category" + (" or nothing" if feature.missing_rate else "")

    return [f"{f.name!r} {state(f)} in {every}" for f in features if f.is_empty]


def _shares(counts: np.ndarray, total: float) -> list[float]:
    return [float(f"{share:.5g}") for share in (counts / total).tolist()]


def _features(bins: Bins, profile: Profile) -> list[schema.Feature]:
    features = []
    for position, index in enumerate(bins.binding.used):
        feature, edges = bins.binding.features[index], bins.edges[position]
        counts = profile.features[bins.starts[position] : bins.starts[position + 1]]
        *shares, missing, unseen = _shares(counts, counts.sum())
        codes = range(len(feature.levels)) if feature.levels else feature.known_codes
        labels = None
        if codes:
            names = np.array([str(level) for level in feature.levels or codes], object)
            groups = np.split(names, np.searchsorted(codes, edges, "right"))
            labels = [f"{g[0]} (+{len(g) - 1})" if len(g) > 1 else g[0] for g in groups]
            if feature.takes == "hashed":  # The model stores no names.
                labels = [f"group {n} ({len(group):,})" for n, group in enumerate(groups, 1)]
        categorical = feature.categorical or bool(codes)
        features.append(
            schema.Feature(
                feature.name,
                categorical,
                missing,
                unseen if codes else None,
                edges.tolist(),
                shares,
                labels,
            )
        )
    return features


def _scores(profile: Profile, classes: Sequence[object] | None, rows: int) -> list[schema.Scores]:
    outputs, scores = profile.summary.shape[1], []
    for output in range(outputs):
        mine = profile.score_bins // SCORE_BINS == output
        bins = (
            (profile.score_bins[mine] % SCORE_BINS << SCORE_SHIFT)
            .astype(np.uint32)
            .view(np.float32)
        )
        counts = profile.score_counts[mine]
        order = np.argsort(bins)[np.isfinite(np.sort(bins))]
        least, greatest, total = (
            value if math.isfinite(value) else None for value in profile.summary[:, output].tolist()
        )
        name = "score" if outputs == 1 else f"score[{classes[output] if classes else output}]"
        mean = None if total is None else total / rows
        scores.append(
            schema.Scores(
                name,
                least,
                greatest,
                mean,
                [float(str(b)) for b in bins[order]],
                _shares(counts[order], counts.sum()),
            )
        )
    return scores
