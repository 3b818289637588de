"""A path in a store. Error messages include the path, and writes are all or nothing."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import pyarrow as pa

from silvic_ray import redaction
from silvic_ray.errors import InputError, RunError, SilvicError
from silvic_ray.storage import encoded
from silvic_ray.storage.cutoff import at_once
from silvic_ray.storage.remote_file import RemoteFile
from silvic_ray.storage.stores import open_store, options_for
from silvic_ray.storage.stores.base import Info, Listing, Store, version_of
from silvic_ray.storage.stores.disk import Disk, disk_faults, temporary_file


class Fetched(NamedTuple):
    info: Info
    tail: bytes
    """The last bytes of the file as it is stored, or all of them."""


@dataclass(frozen=True)
class Location:
    """It pickles, so workers open the same place with the same options."""

    store: Store = field(repr=False, compare=False)
    path: str
    given_uri: str = field(default="", repr=False)
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    root_uri: str = ""
    """The URI's scheme and host, if `path` omits the host or the account. Otherwise empty."""
    root_path: str = ""
    """The start of `path` that `root_uri` stands for."""

    @classmethod
    def parse(
        cls, uri: str | os.PathLike[str], storage: Mapping[str, Any] | None = None
    ) -> "Location":
        """`storage` holds fsspec's options by protocol, such as `{"s3": {"anon": True}}`."""
        uri = os.fspath(uri)
        options = options_for(uri, storage or {})
        redaction.remember(uri, options)
        store, path = open_store(uri, options)
        path = path.rstrip("/") or "/"
        refuse_unless_utf8(path)
        return cls(store, path, uri, options, *_root(store.fs, uri, path))

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A worker's messages must hide the same secrets as the driver's.
        vars(self).update(state)
        redaction.remember(self.given_uri, self.options)

    def __truediv__(self, name: str) -> "Location":
        return self.at(f"{self.path.rstrip('/')}/{name}")

    def __str__(self) -> str:
        return self.uri_of(self.path)

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"

    def uri_of(self, path: str) -> str:
        """The URI to show and store for a path in this store, with any password blanked."""
        if self.is_local:
            return path
        if self.root_uri:
            return self.root_uri + path.removeprefix(self.root_path)
        return redaction.without_login(self.store.fs.unstrip_protocol(path))

    def of_uri(self, uri: str) -> "Location":
        """The inverse of `uri_of`, for this place and the files below it."""
        here = str(self)
        if uri == here or uri.startswith(f"{here}/"):
            return self.at(self.path + uri.removeprefix(here))
        return self.at(self.store.path_of(uri))

    def at(self, path: str) -> "Location":
        return replace(self, path=path)

    @property
    def is_local(self) -> bool:
        return isinstance(self.store, Disk)

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except SilvicError as error:
            raise error.reworded(f"{self}: {error}") from None

    def map[T, R](self, request: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Make a request to this store for each item, several at once if the store is remote."""
        return list(map(request, items)) if self.is_local else at_once(request, items)

    def info(self) -> Info | None:
        with self.named_in_errors(), suppress(FileNotFoundError):
            return self.store.info(self.path)
        return None

    @property
    def is_folder(self) -> bool:
        info = self.info()
        return info is not None and info["type"] == "directory"

    def files(self) -> Listing:
        """Every file below this folder, by its path from here."""
        with self.named_in_errors():
            found = self.store.find(self.path)
        start = len(self.path.rstrip("/")) + 1
        # Some tools mark a folder in an object store with an empty key that ends in a slash.
        return {
            path[start:]: info for path, info in found.items() if path[start:] and path[-1] != "/"
        }

    def walk(self) -> Listing:
        """Every file below this folder, and on a disk every folder too, by its whole path."""
        with self.named_in_errors():
            return self.store.find_with_folders(self.path)

    def glob(self) -> Listing:
        """The files and folders that this path matches, by their whole paths."""
        with self.named_in_errors():
            return self.store.glob(self.path)

    def fetch(self, tail_bytes: int) -> Fetched:
        """Fetch a remote file's info and its last `tail_bytes`, to pass to `open`."""
        with self.named_in_errors():
            info = self._file_info()
            size = info["size"]
            if not size or (size > tail_bytes and not info.get("has_ranges", True)):
                return Fetched(info, b"")
            start = max(size - tail_bytes, 0)
            return Fetched(info, self.store.read_range(self.path, info, start, size))

    @contextmanager
    def open(self, fetched: Fetched | None = None) -> Iterator[tuple[Any, str | None]]:
        """Give the file, open for reads at any offset, and its version (None for a local file).

        This location is added to the message of any SilvicError raised in the `with` block.
        """
        with self.named_in_errors(), disk_faults():
            if self.is_local:
                with pa.OSFile(self.path) as file:
                    yield file, None
            else:
                info, tail = fetched or (self._file_info(), b"")
                with self._open_remote(info, tail) as file:
                    yield file, version_of(info)

    @contextmanager
    def _open_remote(self, info: Info, tail: bytes) -> Iterator[Any]:
        if not tail and not info.get("has_ranges", True):
            with temporary_file() as copy:
                self.store.download(self.path, info, copy)
                copy.seek(0)
                yield copy
            return
        with RemoteFile(self.store, self.path, info, tail) as file:
            try:
                if encoding := info.get("encoding"):
                    with encoded.readable(file, encoding) as readable:
                        yield readable
                else:
                    yield file
            except (pa.ArrowException, OSError, InputError):
                if file.failure:
                    raise file.failure from None
                if "encoding" not in info:
                    encoded.refuse_if_packed(RemoteFile(self.store, self.path, info, tail))
                raise

    def read(self, start: int = 0, end: int | None = None) -> bytes:
        """The whole file, unpacked if it has a Content-Encoding.

        If `end` is given, only the stored bytes from `start` to `end`, with no unpacking.
        """
        with self.named_in_errors():
            info = self._file_info()
            if end is not None:
                end = min(end, info["size"])
                return self.store.read_range(self.path, info, start, end) if start < end else b""
            if info.get("encoding"):
                return encoded.unpacked(RemoteFile(self.store, self.path, info).read())
            return self.store.read(self.path, info)

    def _file_info(self) -> Info:
        info = self.store.info(self.path)
        if info["type"] == "directory":
            raise FileNotFoundError(self.path)
        return info

    def write(self, data: bytes) -> None:
        """Write all of `data` or nothing."""
        with self._writing():
            self.store.write(self.path, data)

    def create(self, data: bytes) -> None:
        """Write to an object store, or do nothing if the file exists. The check is atomic."""
        with self._writing(), suppress(FileExistsError):
            self.store.create(self.path, data)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self.named_in_errors():
            try:
                yield
            except (FileNotFoundError, FileExistsError) as error:
                raise RunError(
                    f"it cannot be written ({error}); check that its bucket or folder exists and "
                    "is not locked, then run the same command again"
                ) from None

    def copy_to(self, target: "Location") -> None:
        """Copy within one store. Raises FileNotFoundError if this file is gone."""
        with target.named_in_errors():
            self.store.copy(self.path, target.path)

    def remove(self) -> None:
        with self.named_in_errors(), suppress(FileNotFoundError):
            self.store.remove(self.path)

    def remove_if_unchanged(self, listed: Info) -> None:
        """Remove the file, unless it has changed since `listed`. Not every store can check that."""
        with self.named_in_errors(), suppress(FileNotFoundError):
            self.store.remove_if_unchanged(self.path, listed)

    def remove_in_bulk(self, names: Sequence[str]) -> None:
        """Remove files below this folder. Some may remain even if the store reports success."""
        places = [self / name for name in names]
        with self.named_in_errors():
            is_done = self.store.remove_many([place.path for place in places])
        if not is_done:
            self.map(Location.remove, places)


def refuse_unless_utf8(path: str) -> None:
    """Paths go into manifests and output columns, which hold only UTF-8."""
    try:
        path.encode()
    except UnicodeEncodeError:
        shown = os.fsencode(path).decode(errors="backslashreplace")
        raise InputError(f"{shown}: this name is not UTF-8; rename it") from None


def _root(fs: Any, uri: str, path: str) -> tuple[str, str]:
    """A Location's `root_uri` and `root_path`. Both are empty if `path` keeps the URI's host.

    fsspec's paths omit the account of `abfss://box@account/a`, and the host of `sftp://host/a`.
    """
    uri = redaction.without_login(uri)
    start = re.match(r"\w+://(?P<host>[^/]+)", uri)
    if not start or start["host"] in redaction.without_login(fs.unstrip_protocol(path)):
        return "", ""
    below = uri[start.end() :].rstrip("/")
    if not path.endswith(below):
        return "", ""
    return start.group(), path.removesuffix(below)
