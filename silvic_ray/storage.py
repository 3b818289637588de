"""Files behind any fsspec URI: retries for passing faults, atomic writes, and no leaked secrets."""

import errno
import os
import re
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import fsspec
import tenacity
from fsspec.implementations.local import LocalFileSystem

from silvic_ray.errors import InputError, RunError, SilvicError

T = TypeVar("T")

ATTEMPTS = 7
BACKOFF_S = 0.5
REQUESTS_AT_ONCE = 32
_EXTRAS = {
    "s3": "s3",
    "s3a": "s3",
    "gs": "gcs",
    "gcs": "gcs",
    "az": "azure",
    "abfs": "azure",
    "abfss": "azure",
}
_SECRET_NAME = re.compile(r"secret|token|passw|key|credential|connection_string|auth|sig", re.I)
_NETWORK_PACKAGES = ("botocore", "aiobotocore", "aiohttp", "gcsfs", "azure", "urllib3", "requests")


def _secrets(options: Any, secret: bool = False) -> Iterator[str]:
    if isinstance(options, Mapping):
        for name, value in options.items():
            yield from _secrets(value, secret or bool(_SECRET_NAME.search(str(name))))
    elif secret and isinstance(options, str) and len(options) >= 4:
        yield options


def redact(text: str, options: Mapping[str, Any] | None = None) -> str:
    """Blank the passwords and signatures of URIs, and secret storage options, in a text."""
    cloud = {n: v for n, v in os.environ.items() if n.startswith(("AWS_", "AZURE_", "FSSPEC_"))}
    for secret in sorted([*_secrets(options), *_secrets(cloud)], key=len, reverse=True):
        text = text.replace(secret, "***")
    text = re.sub(r"(?<=://)[^/\s@:]*:[^/\s]*@", "***@", text)
    return re.sub(r"(://[^\s?]+\?)[^\s'\"=]+=[^\s'\"]*", r"\1***", text)


def is_storage_fault(error: BaseException) -> bool:
    """Whether the store failed, as opposed to a reader finding bad bytes in what it was given."""
    if type(error).__module__.startswith(_NETWORK_PACKAGES):
        return True
    # pyarrow reports damaged files as a bare OSError with no number.
    return isinstance(error, OSError) and (type(error) is not OSError or error.errno is not None)


def _may_pass(error: BaseException) -> bool:
    lasting = isinstance(error, FileNotFoundError | FileExistsError | IsADirectoryError)
    return is_storage_fault(error) and not lasting and "Credential" not in type(error).__name__


def _stop(state: tenacity.RetryCallState) -> bool:
    # S3 sometimes denies a request that it allows a moment later, but seldom for long.
    denied = state.outcome is not None and isinstance(state.outcome.exception(), PermissionError)
    return state.attempt_number >= (3 if denied else ATTEMPTS)


@dataclass(frozen=True)
class Location:
    """A path on a file system. It pickles, so workers open the same place with the same options."""

    fs: Any = field(repr=False)
    path: str
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def parse(
        cls, uri: str | os.PathLike[str], storage: Mapping[str, Any] | None = None
    ) -> "Location":
        """`storage` holds fsspec's options by protocol, such as `{"s3": {"anon": True}}`."""
        protocol = fsspec.core.split_protocol(str(uri))[0] or "file"
        options = dict((storage or {}).get(protocol, {}))
        try:
            # Other processes write here too, so a remembered listing would mislead.
            fs, path = fsspec.url_to_fs(str(uri), **{"use_listings_cache": False} | options)
        except (ImportError, ValueError, TypeError, OSError) as error:
            extra = _EXTRAS.get(protocol) if isinstance(error, ImportError) else None
            remedy = f"install silvic-ray's `{extra}` extra" if extra else "check the URI"
            raise InputError(redact(f"{uri}: {error}; {remedy}", options)) from None
        return cls(fs, path.rstrip("/") or "/", options)

    def __truediv__(self, name: str) -> "Location":
        return self.at(f"{self.path.rstrip('/')}/{name}")

    def __str__(self) -> str:
        return self.uri_of(self.path)

    def uri_of(self, path: str) -> str:
        """How a path on this file system is shown and stored."""
        return path if self.is_local else redact(self.fs.unstrip_protocol(path))

    def of_uri(self, uri: str) -> "Location":
        """The inverse of `uri_of`, for this place and the files that it stands for."""
        return self if uri == str(self) else self.at(self.fs._strip_protocol(uri))

    def at(self, path: str) -> "Location":
        return replace(self, path=path)

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    def retrying(self, action: Callable[[], T], on_retry: Callable[[], None] = lambda: None) -> T:
        """Run `action`, again with backoff if a remote store fails in a way that may pass."""
        with self._explained():
            if self.is_local:
                return action()
            return tenacity.Retrying(
                retry=tenacity.retry_if_exception(_may_pass),
                wait=tenacity.wait_random_exponential(2 * BACKOFF_S, max=30, min=BACKOFF_S),
                stop=_stop,
                before_sleep=lambda _: on_retry(),
                reraise=True,
            )(action)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (SilvicError, FileNotFoundError, FileExistsError):
            raise
        except Exception as error:
            if not is_storage_fault(error):
                raise
            full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
            cause = (
                "the disk is full; free some space"
                if full
                else f"{error}; check the store and your access to it"
            )
            message = f"{self}: {cause}, then run the same command again"
            raise RunError(redact(message, self.options)) from None

    def info(self) -> dict[str, Any] | None:
        try:
            return dict(self.retrying(lambda: self.fs.info(self.path)))
        except FileNotFoundError:
            return None

    def files(self) -> dict[str, dict[str, Any]]:
        """Every file below this folder, by its path from here."""
        found = self.retrying(lambda: self.fs.find(self.path, detail=True))
        start = len(self.path.rstrip("/")) + 1
        # Some tools mark a folder in an object store with an empty key that ends in a slash.
        return {
            path[start:]: info for path, info in found.items() if path[start:] and path[-1] != "/"
        }

    def read(self) -> bytes:
        return bytes(self.retrying(lambda: self.fs.cat_file(self.path)))

    def write(self, data: bytes, on_retry: Callable[[], None] = lambda: None) -> None:
        """Write all of `data` or nothing."""
        if self.is_local:
            self.retrying(lambda: _replace_local(Path(self.path), data))
        else:
            self.retrying(lambda: self.fs.pipe_file(self.path, data), on_retry)

    def publish_as(self, target: "Location") -> None:
        """Make this file appear at `target`, whole. An object store keeps the original."""
        if self.is_local:
            target.retrying(lambda: Path(target.path).parent.mkdir(exist_ok=True))
            target.retrying(lambda: Path(self.path).replace(target.path))
        else:
            target.retrying(lambda: self.fs.cp_file(self.path, target.path))

    def remove(self) -> None:
        try:
            self.retrying(lambda: self.fs.rm_file(self.path))
        except FileNotFoundError:
            return

    def remove_all(self, names: Sequence[str]) -> None:
        """Remove files below this folder, in bulk where the store can."""
        paths = [(self / name).path for name in names]
        # `rm` would take these characters for a pattern.
        if paths and self.fs.async_impl and not re.search(r"[*?[]", self.path):
            self.retrying(lambda: self.fs.rm(paths))
        else:
            for path in paths:
                self.at(path).remove()


def _replace_local(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".silvic-{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            # Otherwise a power cut could leave `_SUCCESS` beside empty parts.
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
