"""Keep two runs off one output: a file lock on a local disk, and an expiring lease elsewhere."""

import logging
import re
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

import msgspec

from silvic_ray.errors import LeaseLostError, RunError
from silvic_ray.storage import Location
from silvic_ray.storage.cutoff import Cutoff, Threads, cleaning_up, sleep
from silvic_ray.storage.stores.disk import disk_faults

_LOCK_FILE = ".silvic.lock"
_CLAIMS = "_lease"
LEASE_FILE = re.compile(rf"{re.escape(_LOCK_FILE)}|{_CLAIMS}/[0-9]+")
LEASE_S = 60.0

CheckLease = Callable[[], None]
"""Raises LeaseLostError if another run has taken over. Once it has raised, it always does."""

log = logging.getLogger(__name__)


@contextmanager
def leased(folder: Location) -> Iterator[CheckLease]:
    if folder.is_local:
        with _locked(folder):
            yield lambda: None  # A file lock cannot be taken from a process that is alive.
    else:
        with _Lease(folder) as lease:
            yield lease.check


def _busy(folder: Location) -> RunError:
    return RunError(f"{folder}: another run is writing here; let it finish, or stop it")


@contextmanager
def _locked(folder: Location) -> Iterator[None]:
    import filelock

    lock = filelock.FileLock(Path(folder.path, _LOCK_FILE))

    with folder.named_in_errors(), disk_faults():
        Path(folder.path).mkdir(parents=True, exist_ok=True)
        with suppress(filelock.Timeout):
            lock.acquire(blocking=False)
    if not lock.is_locked:
        raise _busy(folder)
    try:
        yield
    finally:
        lock.release()


class _Claim(msgspec.Struct):
    owner: str
    expires: float
    """Seconds since the epoch, or 0 once the claim is released."""


class _Lease:
    """Claims are numbered files, and the one with the highest number holds the lease.

    Taking over means creating the next number, which the store lets only one run do. The highest
    claim is never deleted, only marked as expired. If it were deleted, a stalled run's late
    renewal could write a lower claim again, and that one would then hold the lease.
    """

    def __init__(self, folder: Location) -> None:
        self._folder, self._claims = folder, folder / _CLAIMS
        self._owner, self._number = uuid.uuid4().hex, 0
        self._heartbeat = Threads(1)

    def __enter__(self) -> Self:
        self._number = self._wait_until_free() + 1
        try:
            self._own_file.create(self._claim(time.time() + LEASE_S))
            if not self._is_mine():
                raise _busy(self._folder)
            self._heartbeat.submit(self._keep_alive)
        except KeyboardInterrupt as stop:
            self._release(stop)
            raise
        return self

    def __exit__(self, _: object, cause: BaseException | None, __: object) -> None:
        self._release(cause)

    def _release(self, cause: BaseException | None) -> None:
        """Mark the claim as expired. If that fails, it expires by itself at the end of its term."""
        self._heartbeat.stop()
        with cleaning_up(cause):
            self._renew(expires=0)
            for number in self._numbers()[:-1]:
                (self._claims / str(number)).remove()

    def check(self) -> None:
        if not self._is_mine():
            raise LeaseLostError(
                f"{self._folder}: another run took over after this one stalled; let it finish"
            )

    @property
    def _own_file(self) -> Location:
        return self._claims / str(self._number)

    def _wait_until_free(self) -> int:
        """Wait until the highest claim is released or expires, and give its number."""
        first_seen = self._highest()
        number, claim = first_seen
        if claim and (wait_s := min(claim.expires - time.time(), LEASE_S)) > 0:
            log.info(
                "Waiting up to %.0f s to see whether the run that holds the output is alive", wait_s
            )
            deadline = time.monotonic() + wait_s
            while claim and claim.expires and time.monotonic() < deadline:
                time.sleep(LEASE_S / 30)
                number, claim = self._highest()
                # A claim that has changed, but was not released, belongs to a run that is alive.
                if claim and claim.expires and (number, claim) != first_seen:
                    raise _busy(self._folder)
        return number

    def _keep_alive(self) -> None:
        """Renew until `_release` stops this thread. A lost lease is left for the commit to find."""
        while True:
            sleep(LEASE_S / 6)
            # One stalled request must not use up the whole term.
            with Cutoff(LEASE_S / 4).applied(), suppress(RunError):
                self._renew(time.time() + LEASE_S)

    def _renew(self, expires: float) -> None:
        self.check()
        self._own_file.write(self._claim(expires))

    def _claim(self, expires: float) -> bytes:
        return msgspec.json.encode(_Claim(self._owner, expires))

    def _numbers(self) -> list[int]:
        return sorted(int(name) for name in self._claims.files() if name.isdecimal())

    def _highest(self) -> tuple[int, _Claim | None]:
        """The highest number, and its claim. The claim is None if it is absent or damaged.

        With None the lease counts as free. This is safe: if the claim's owner is still alive, its
        next `check` raises LeaseLostError.
        """
        number = max(self._numbers(), default=0)
        if not number:
            return 0, None
        try:
            return number, msgspec.json.decode((self._claims / str(number)).read(), type=_Claim)
        except (FileNotFoundError, msgspec.DecodeError, UnicodeError):
            return number, None

    def _is_mine(self) -> bool:
        number, claim = self._highest()
        return number == self._number and claim is not None and claim.owner == self._owner
