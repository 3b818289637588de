"""Keep two runs off one output: a file lock on a local disk, and an expiring lease elsewhere."""

import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from silvic_ray.errors import RunError
from silvic_ray.storage import Location

LOCK_FILE = ".silvic.lock"
LEASE_FOLDER = "_lease"
LEASE_S = 60.0

log = logging.getLogger(__name__)


def _busy(output: Location) -> RunError:
    return RunError(f"{output}: another run is writing here; let it finish, or stop it")


@contextmanager
def exclusive(output: Location) -> Iterator[Callable[[], None]]:
    """Hold the output. The function that this gives raises if the hold has been lost."""
    if not output.is_local:
        with _Lease(output) as lease:
            yield lease.renew
        return

    import filelock

    lock = filelock.FileLock(Path(output.path, LOCK_FILE))

    def acquire() -> None:
        Path(output.path).mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise _busy(output) from None

    output.retrying(acquire)
    try:
        yield lambda: None
    finally:
        lock.release()


class _Claim(msgspec.Struct):
    owner: str
    expires: float


class _Lease:
    """Claims are numbered files, and the highest rules.

    Taking over means creating the next number, which the store lets only one run do. A run that
    was merely slow finds that out when it next renews.
    """

    def __init__(self, output: Location) -> None:
        self._output, self._folder = output, output / LEASE_FOLDER
        self._owner, self._number = uuid.uuid4().hex, 0
        self._released, self._renewing = threading.Event(), threading.Lock()
        self._heartbeat = threading.Thread(target=self._keep_alive, daemon=True)

    def __enter__(self) -> "_Lease":
        seen = self._highest()
        if seen[1] and (wait_s := min(seen[1].expires - time.time(), LEASE_S)) > 0:
            log.info(
                "Waiting up to %.0f s to see whether the run that holds the output is alive", wait_s
            )
            deadline = time.monotonic() + wait_s
            while seen[1] and time.monotonic() < deadline:
                time.sleep(LEASE_S / 30)
                if (now := self._highest())[1] and now != seen:
                    raise _busy(self._output)
                seen = now
        self._number = seen[0] + 1
        self._folder.retrying(self._create)
        if not self._is_mine():
            raise _busy(self._output)
        self._heartbeat.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._heartbeat.join()
        with suppress(RunError):  # An unreleased lease expires.
            if self._is_mine():
                for number in self._numbers():
                    (self._folder / str(number)).remove()

    def renew(self) -> None:
        with self._renewing:
            if not self._is_mine():
                raise RunError(
                    f"{self._output}: another run took over after this one stalled; let it finish"
                )
            (self._folder / str(self._number)).write(self._claim())

    def _keep_alive(self) -> None:
        while not self._released.wait(LEASE_S / 6):
            with suppress(RunError):  # The commit renews too, and fails there.
                self.renew()

    def _create(self) -> None:
        fs, path = self._folder.fs, (self._folder / str(self._number)).path
        try:
            fs.pipe_file(path, self._claim(), mode="create")
        except OSError:
            # Stores differ in how they say that the name is taken.
            if not fs.exists(path):
                raise

    def _claim(self) -> bytes:
        return msgspec.json.encode(_Claim(self._owner, time.time() + LEASE_S))

    def _numbers(self) -> list[int]:
        return sorted(int(name) for name in self._folder.files() if name.isdigit())

    def _highest(self) -> tuple[int, _Claim | None]:
        number = max(self._numbers(), default=0)
        try:
            data = (self._folder / str(number)).read() if number else None
        except FileNotFoundError:
            data = None
        return number, msgspec.json.decode(data, type=_Claim) if data else None

    def _is_mine(self) -> bool:
        claim = self._highest()[1]
        return claim is not None and claim.owner == self._owner
