"""Compile with Numba, and cache the machine code in a way that cannot fail a job.

Numba's own cache has these faults, which this one avoids:

- It raises if no folder is writable, and loads a damaged file unchecked.
- It numbers its files through a shared index, so processes that start together can mix them up.
- It misses changes to the files that a function imports.
- It is tied to the source's path, and `ray job submit` unpacks each job at a new path.
"""

import hashlib
import pickle
import re
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

import numba
from numba.core import caching
from numba.core.serialize import dumps

_DIGEST_BYTES = 32
_OWN_IMPORT = re.compile(r"^from ((?:\.|silvic_ray)[\w.]*) import (\([^)]*|.*)", re.MULTILINE)


def cached_njit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Like `njit(cache=True, nogil=True)`."""

    def decorate(function: Callable[..., Any]) -> Any:
        dispatcher = numba.njit(nogil=True, **options)(function)
        # With no folder to write to, each process compiles for itself.
        with suppress(RuntimeError, OSError):
            dispatcher._cache = _Cache(function)
        return dispatcher

    return decorate


def _source_digest(module_name: str) -> str:
    """A digest of a module's source, and of all of our modules that it depends on."""
    digests, waiting = {}, [module_name]
    while waiting:
        name = waiting.pop()
        if name not in digests and name in sys.modules:
            digests[name], imported = _digest_and_imports(name)
            waiting += imported
    return hashlib.sha256(repr(sorted(digests.items())).encode()).hexdigest()


@cache
def _digest_and_imports(module_name: str) -> tuple[str, list[str]]:
    """`from a import b` gives both `a` and `a.b`, because `b` may be a module."""
    module = sys.modules[module_name]
    source = Path(module.__file__).read_text("utf-8") if module.__file__ else ""
    imported = []
    for parent, members in _OWN_IMPORT.findall(source):
        parent = resolve_name(parent, module.__package__)
        imported += [parent, *(f"{parent}.{member}" for member in re.findall(r"\w+", members))]
    return hashlib.sha256(source.encode()).hexdigest(), imported


class _OneSubfolder:
    """Replaces the subfolder that Numba names after the source's path."""

    @classmethod
    def get_suitable_cache_subpath(cls, _source_path: str) -> str:
        return "silvic-ray"


class _InNumbaCacheDir(_OneSubfolder, caching.UserProvidedCacheLocator):  # type: ignore[misc]
    pass


class _InHome(_OneSubfolder, caching.UserWideCacheLocator):  # type: ignore[misc]
    pass


class _FirstWritableFolder(caching.CompileResultCacheImpl):  # type: ignore[misc]
    _locator_classes = (_InNumbaCacheDir, _InHome, caching.InTreeCacheLocator)


class _Cache(caching.FunctionCache):  # type: ignore[misc]
    _impl_class = _FirstWritableFolder

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        origin = numba.__version__, _source_digest(function.__module__)
        self._cache_file = _CheckedFiles(Path(self.cache_path), self._impl.filename_base, origin)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):
            super().save_overload(signature, compiled)


class _CheckedFiles:
    """Stores each compiled variant in a file of its own.

    A file starts with a digest of `origin` (Numba's version and the source's digest), the
    variant's key, and the rest of the file.
    """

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
        name = hashlib.sha256(repr((self._origin, key)).encode()).hexdigest()[:16]
        return self._folder / f"{self._stem}.{name}.nbc"

    def _digest(self, key: object, data: bytes) -> bytes:
        return hashlib.sha256(repr((self._origin, key)).encode() + data).digest()
