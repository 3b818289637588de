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
    """For a hardware check: the least ratio of the peer's time to ours."""
    per_row: bool = True
    rival: str | None = None
    """The peer to compare with, if it is not the fastest."""

    @property
    def compared(self) -> str:
        return self.rival or min(self.peers, key=self.peers.__getitem__)

    @property
    def ratio(self) -> float:
        return self.peers[self.compared] / self.ours

    def cells(self) -> dict[str, str]:
        unit = "/row" if self.per_row else ""
        by_speed = sorted(self.peers.items(), key=lambda peer: peer[1])
        peers = {name: f"{name} {duration(seconds)}" for name, seconds in by_speed}
        cells = {
            "Case": self.case,
            "silvic-ray": duration(self.ours) + unit,
            "Peer": peers.pop(self.compared),
            "Ratio": f"**{rounded(self.ratio)}x**",
            "Other peers": ", ".join(peers.values()),
        }
        if self.target:
            verdict = "missed" if self.ratio < self.target else "met"
            cells["Target"] = f"{self.target:.3g}x, {verdict}"
        return cells


@dataclass(frozen=True)
class Figure:
    """A measurement that has no peer."""

    case: str
    value: str

    def cells(self) -> dict[str, str]:
        return {"Case": self.case, "Measured": self.value}


def rounded(number: float) -> str:
    return f"{float(f'{number:.3g}'):g}"


def duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6), ("ns", 1e-9)):
        if seconds >= size or unit == "ns":
            break
    return f"{rounded(seconds / size)} {unit}"


def seconds_of(action: Action) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def cpu_seconds_of(action: Action) -> float:
    began = time.process_time()
    action()
    return time.process_time() - began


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


def print_tables(results: Iterable[Result | Figure]) -> list[Result | Figure]:
    """Print each result as a row of Markdown as soon as it comes."""
    seen: list[Result | Figure] = []
    for result in results:
        cells = result.cells()
        if not seen or type(seen[-1]) is not type(result):
            print(f"\n| {' | '.join(cells)} |\n{'|---' * len(cells)}|")
        print(f"| {' | '.join(cells.values())} |", flush=True)
        seen.append(result)
    return seen
