"""Time contenders in one run, check that they agree, and state each result as a ratio."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Action = Callable[[], Any]

# Peers that narrow thresholds to float32 send a few rows down another branch.
_MOST_DIFFERING_SHARE = 0.002


@dataclass(frozen=True)
class Result:
    """Times are seconds per row, or plain seconds where `per_row` is false."""

    case: str
    ours: float
    peers: dict[str, float] = field(default_factory=dict)
    target: float | None = None
    """The least ratio of the fastest peer's time to ours."""
    per_row: bool = True

    @property
    def fastest_peer(self) -> str:
        return min(self.peers, key=self.peers.__getitem__)

    @property
    def ratio(self) -> float:
        return self.peers[self.fastest_peer] / self.ours

    def show(self, seconds: float) -> str:
        return duration(seconds) + "/row" * self.per_row


def duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6), ("ns", 1e-9)):
        if seconds >= size or unit == "ns":
            break
    return f"{float(f'{seconds / size:.3g}'):g} {unit}"


def seconds_of(action: Action) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def race(actions: Mapping[str, Action], rounds: int = 3, least_s: float = 0.1) -> dict[str, float]:
    """The best time of each action. They take turns, so that a noisy spell hits them all."""
    times: dict[str, list[float]] = {name: [] for name in actions}
    for _ in range(rounds):
        for name, action in actions.items():
            spell = [seconds_of(action)]
            while sum(spell) < least_s:
                spell.append(seconds_of(action))
            times[name].append(float(np.median(spell)))
    return {name: min(spells) for name, spells in times.items()}


def check_agreement(peer: str, theirs: Any, ours: Any) -> None:
    theirs = np.asarray(theirs, np.float64).reshape(np.shape(ours))
    share = 1 - np.isclose(theirs, ours, rtol=1e-4, atol=1e-5 * np.abs(ours).max()).mean()
    if share > _MOST_DIFFERING_SHARE:
        raise AssertionError(f"{peer} disagrees with silvic-ray on {share:.2%} of the scores")


def markdown(results: Iterable[Result]) -> str:
    lines = [
        "| Case | silvic-ray | Fastest peer | Ratio | Target | Other peers |",
        "|---" * 6 + "|",
    ]
    return "\n".join([*lines, *map(markdown_row, results)])


def markdown_row(result: Result) -> str:
    peers = [f"{n} {result.show(s)}" for n, s in sorted(result.peers.items(), key=lambda p: p[1])]
    target = ""
    if result.target is not None:
        target = f"{result.target:.3g}x" + ", **missed**" * (result.ratio < result.target)
    ratio = f"**{float(f'{result.ratio:.3g}'):g}x**"
    cells = [result.case, result.show(result.ours), peers[0], ratio, target, ", ".join(peers[1:])]
    return f"| {' | '.join(cells)} |"
