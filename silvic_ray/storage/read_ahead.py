"""Fetch the ranges of a file that a reader will want, many at once, shortly before it does."""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

from silvic_ray.storage.cutoff import Threads

# Receiving this much on one connection takes about as long as waiting for a store's first byte.
_REQUEST_BYTES = 2 << 20
_MOST_GAP_BYTES = 256 << 10
_MOST_HELD_BYTES = 96 << 20


class Wanted(NamedTuple):
    """Bytes that are read once, from first to last."""

    start: int
    end: int
    turn: int
    """Its place in the reading order. Reads of ranges with the same `turn` are interleaved."""


@dataclass
class _Request:
    start: int
    end: int
    due: float
    """When it is first read, in turns: 2.5 is halfway through turn 2."""
    unread: int
    """How many of its wanted bytes the reader has yet to take."""
    answer: Future[bytes] | None = None


def _plan(ranges: Iterable[Wanted]) -> list[_Request]:
    """The requests that cover the ranges. Long ranges are cut, and nearby ones are joined."""
    requests: list[_Request] = []
    for wanted in sorted(ranges):
        # A footer may give ranges that overlap.
        planned_end = requests[-1].end if requests else 0
        for start in range(max(wanted.start, planned_end), wanted.end, _REQUEST_BYTES):
            end = min(start + _REQUEST_BYTES, wanted.end)
            due = wanted.turn + (start - wanted.start) / (wanted.end - wanted.start)
            if requests and _can_extend(requests[-1], start, end):
                last = requests[-1]
                last.end = end
                last.due = min(last.due, due)
                last.unread += end - start
            else:
                requests.append(_Request(start, end, due, end - start))
    return requests


def _can_extend(request: _Request, start: int, end: int) -> bool:
    return start - request.end <= _MOST_GAP_BYTES and end - request.start <= _REQUEST_BYTES


class ReadAhead:
    """Not thread-safe. A response is dropped once the reader has taken all its wanted bytes."""

    def __init__(
        self, ranges: Iterable[Wanted], fetch: Callable[[int, int], bytes], threads: Threads
    ) -> None:
        self._fetch, self._threads = fetch, threads
        self._requests = _plan(ranges)
        self._starts = [request.start for request in self._requests]
        self._waiting = deque(sorted(self._requests, key=lambda request: request.due))
        self._held_bytes = 0
        self._send_what_fits()

    def take(self, start: int, end: int) -> bytes | memoryview | None:
        """These bytes, or None unless all of them are planned and still held."""
        index = bisect_right(self._starts, start) - 1
        position = start
        shares = []
        while position < end:
            if not 0 <= index < len(self._requests):
                return None
            request = self._requests[index]
            if not request.start <= position < request.end or request.unread <= 0:
                return None
            share_end = min(end, request.end)
            shares.append((request, position, share_end))
            position = share_end
            index += 1
        parts = [self._take_from(*share) for share in shares]
        return parts[0] if len(parts) == 1 else b"".join(parts)

    def _take_from(self, request: _Request, start: int, end: int) -> memoryview:
        answer = request.answer or self._send(request)
        data = memoryview(answer.result())
        request.unread -= end - start
        if request.unread <= 0:
            request.answer = None
            self._held_bytes -= request.end - request.start
            self._send_what_fits()
        return data[start - request.start : end - request.start]

    def _send_what_fits(self) -> None:
        while self._waiting and self._held_bytes < _MOST_HELD_BYTES:
            request = self._waiting.popleft()
            if request.answer is None and request.unread > 0:
                self._send(request)

    def _send(self, request: _Request) -> Future[bytes]:
        request.answer = self._threads.submit(self._fetch, request.start, request.end)
        self._held_bytes += request.end - request.start
        return request.answer
