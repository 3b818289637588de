"""`silvic-ray devices`: find the devices of this machine or of a cluster, and test them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from silvic_ray import devices
from silvic_ray.engines.ray.session import ray_session
from silvic_ray.errors import CheckError, DeviceError, SilvicError
from silvic_ray.model.forest import Feature, Forest
from silvic_ray.report import words
from silvic_ray.scoring.scorer import Scorer


@dataclass(frozen=True)
class Probe:
    """What became of one device's self-test."""

    status: Literal["ok", "absent", "unusable", "wrong", "busy"]
    detail: str
    """The device's name if it is ok; otherwise the cause and the remedy."""


@dataclass(frozen=True)
class Finding:
    """One kind of device on one machine. Only a cluster's nodes have addresses and counts."""

    kind: str
    probe: Probe
    node: str | None = None
    count: int | None = None


def _test_forest() -> Forest:
    """Trees with every kind of split, and leaves that add up differently in another order."""
    rng, trees = np.random.default_rng(0), 24
    # Each tree has three splits and four leaves. Feature 0 is the categorical one.
    feature = np.arange(3 * trees, dtype=np.int32) % 4
    is_set = feature == 0
    leaves = rng.standard_normal((4 * trees, 1)) * 10.0 ** rng.integers(-4, 3, (4 * trees, 1))
    return Forest(
        format="built-in",
        objective="self-test",
        features=tuple(Feature(f"x{index}", categorical=index == 0) for index in range(4)),
        base=np.array([0.5], np.float32),
        split_starts=3 * np.arange(trees + 1),
        tree_output=np.zeros(trees, np.int32),
        round_starts=np.arange(trees + 1),
        feature=feature,
        threshold=rng.standard_normal(3 * trees),
        left=np.tile(np.array([1, ~0, ~2], np.int32), trees),
        right=np.tile(np.array([2, ~1, ~3], np.int32), trees),
        missing_left=rng.random(3 * trees) < 0.5,
        zero_is_missing=feature == 1,
        category_set=np.where(is_set, np.cumsum(is_set) - 1, -1),
        leaf_values=leaves.astype(np.float32),
        set_starts=np.arange(is_set.sum() + 1),
        set_words=rng.integers(1 << 32, size=is_set.sum(), dtype=np.uint32),
    )


def probe(kind: str) -> Probe:
    """Test this process's device of that kind against the reference."""
    try:
        name = devices.backend(kind).describe()
    except DeviceError as error:
        return Probe("absent", str(error))
    try:
        Scorer(_test_forest(), kind)
    except SilvicError as error:
        return Probe("wrong" if isinstance(error, CheckError) else "unusable", str(error))
    return Probe("ok", name)


def local_findings() -> list[Finding]:
    return [Finding(kind, probe(kind)) for kind in devices.KINDS]


def cluster_findings(address: str) -> list[Finding]:
    with ray_session(address):
        from silvic_ray.engines.ray.probing import probe_nodes

        answers = probe_nodes(probe)
    findings = []
    for node, kind, count, result in answers:
        if result is None:
            result = Probe("busy", "all are in use, so none was tested; try again later")
        elif result.status == "absent":
            # The node declares this missing device, so Ray would send work to it.
            result = Probe("unusable", result.detail)
        findings.append(Finding(kind, result, node, count))
    declared = {finding.kind for finding in findings}
    return findings + [
        Finding(name, Probe("absent", f"no node has the Ray resource {kind.ray_resource}; add one"))
        for name, kind in devices.KINDS.items()
        if name not in declared
    ]


def describe_findings(findings: Sequence[Finding]) -> str:
    rows = [("NODE", "COUNT", "DEVICE", "SELF-TEST", "DETAIL")] + [
        (f.node or "-", str(f.count or "-"), f.kind, f.probe.status, f.probe.detail)
        for f in findings
    ]
    if not any(finding.node for finding in findings):
        return words.table([row[2:] for row in rows])  # Without NODE and COUNT.
    return words.table(rows)


def refuse_faulty(findings: Sequence[Finding]) -> None:
    """Raise for a device that gives wrong bits, or else for one that is there but does not work."""
    for status, error in (("wrong", CheckError), ("unusable", DeviceError)):
        for finding in findings:
            if finding.probe.status == status:
                place = f"node {finding.node}: " if finding.node else ""
                raise error(place + finding.probe.detail)
