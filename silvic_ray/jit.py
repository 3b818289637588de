"""Compile with Numba, and cache the machine code in a way that cannot fail a job.

Numba's own cache raises if no folder is writable, and loads a damaged file unchecked. It also
numbers its files through a shared index, so processes that start together can mix them up.
"""

import hashlib
import pickle
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps

_DIGEST_BYTES = 32


def cached_njit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Like `njit(cache=True, nogil=True)`."""

    def decorate(function: Callable[..., Any]) -> Any:
        dispatcher = numba.njit(nogil=True, **options)(function)
        # With no folder to write to, each process compiles for itself.
        with suppress(RuntimeError, OSError):
            dispatcher._cache = _Cache(function)
        return dispatcher

    return decorate


class _Cache(FunctionCache):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        origin = numba.__version__, self._impl.locator.get_source_stamp()
        self._cache_file = _CheckedFiles(Path(self.cache_path), self._impl.filename_base, origin)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):
            super().save_overload(signature, compiled)


class _CheckedFiles:
    """A file for each compiled variant. It starts with a digest of its origin, key and contents."""

    def __init__(self, folder: Path, stem: str, origin: object) -> None:
        self._folder, self._stem, self._origin = folder, stem, origin

    def load(self, key: object) -> Any:
        try:
            stored = self._path(key).read_bytes()
        except OSError:
            return None
        digest, data = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        return pickle.loads(data) if digest == self._digest(key, data) else None

    def save(self, key: object, compiled: Any) -> None:
        data, partial = dumps(compiled), self._folder / f"{uuid.uuid4().hex}.partial"
        try:
            partial.write_bytes(self._digest(key, data) + data)
            partial.replace(self._path(key))
        finally:
            partial.unlink(missing_ok=True)

    def _path(self, key: object) -> Path:
        name = hashlib.sha256(repr(key).encode()).hexdigest()[:16]
        return self._folder / f"{self._stem}.{name}.nbc"

    def _digest(self, key: object, data: bytes) -> bytes:
        return hashlib.sha256(repr((self._origin, key)).encode() + data).digest()
