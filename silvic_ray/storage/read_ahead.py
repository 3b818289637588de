"""Fetch the ranges of a file that a reader will want, many at once, shortly before it does."""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

from silvic_ray.storage.cutoff import Threads

# A store sends about this much on one connection in the time that it takes to begin an answer.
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
    """Long ranges are cut, and near ones are joined."""
    requests: list[_Request] = []
    for first, last, turn in sorted(ranges):
        # A footer may give ranges that overlap.
        for start in range(max(first, requests[-1].end if requests else 0), last, _REQUEST_BYTES):
            end, due = min(start + _REQUEST_BYTES, last), turn + (start - first) / (last - first)
            before = requests[-1] if requests else None
            is_near = before and start - before.end <= _MOST_GAP_BYTES
            if before and is_near and end - before.start <= _REQUEST_BYTES:
                before.end, before.due = end, min(before.due, due)
                before.unread += end - start
            else:
                requests.append(_Request(start, end, due, end - start))
    return requests


class ReadAhead:
    """Not thread-safe. A response is dropped once the reader has taken all its wanted bytes."""

    def __init__(
        self, ranges: Iterable[Wanted], fetch: Callable[[int, int], bytes], threads: Threads
    ) -> None:
        self._requests, self._fetch, self._threads = _plan(ranges), fetch, threads
        self._starts = [request.start for request in self._requests]
        self._waiting = deque(sorted(self._requests, key=lambda request: request.due))
        self._held_bytes = 0
        self._send_what_fits()

    def take(self, start: int, end: int) -> bytes | memoryview | None:
        """These bytes, or None unless all of them are planned and still held."""
        index, position, covering = bisect_right(self._starts, start) - 1, start, []
        while position < end:
            if not 0 <= index < len(self._requests):
                return None
            request = self._requests[index]
            if not request.start <= position < request.end or request.unread <= 0:
                return None
            covering.append((request, position, position := min(end, request.end)))
            index += 1
        parts = [self._take_from(*share) for share in covering]
        return parts[0] if len(parts) == 1 else b"".join(parts)

    def _take_from(self, request: _Request, start: int, end: int) -> memoryview:
        data = memoryview((request.answer or self._send(request)).result())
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
