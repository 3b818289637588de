"""What the object stores share: cancellable requests, and folders that are only prefixes.

fsspec's own `info`, `find` and `glob` are not used. Each makes many requests, which could not be
timed or retried one by one. An access policy for a single folder also denies some of them.
"""

import asyncio
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, NamedTuple

from fsspec.utils import glob_translate

from silvic_ray.errors import InputError
from silvic_ray.storage.cutoff import at_once
from silvic_ray.storage.faults import Fault
from silvic_ray.storage.retries import with_retries
from silvic_ray.storage.stores.base import FOLDER, WILDCARD, Info, Listing, Store

_PAGE_ENTRIES = 5000


class Page(NamedTuple):
    entries: Listing
    """By whole path. A folder's path has no slash at its end."""
    next_token: str | None


class AsyncStore(Store, ABC):
    """A store with an asynchronous client, whose paths are listed by prefix."""

    @abstractmethod
    def _list(self, prefix: str, is_deep: bool) -> Listing:
        """The paths that start with `prefix`. Unless `is_deep`, subfolders are not entered."""

    def _renew_credentials(self) -> None:
        """Make the client look for credentials again, if it remembers having found none."""

    def find(self, folder: str) -> Listing:
        entries = self._list(f"{folder}/", is_deep=True)
        return {path: info for path, info in entries.items() if info["type"] == "file"}

    def glob(self, pattern: str) -> Listing:
        if WILDCARD.search(pattern.partition("/")[0]):
            raise InputError("a bucket's name cannot have a wildcard; name the bucket")
        return self._glob("", pattern)

    def _glob(self, folder: str, pattern: str) -> Listing:
        """`folder` is literal, and ends in a slash. Only folders that may match are listed."""
        # For `in/day=*/a.csv`, `literal` is `in/day=`, `wild` is `*` and `rest` is `a.csv`.
        wildcard = WILDCARD.search(pattern)
        literal = pattern[: wildcard.start()] if wildcard else pattern
        wild, slash, rest = pattern[len(literal) :].partition("/")
        if "**" in wild:
            entries = _with_folders(self._list(folder + literal, is_deep=True))
            return _matching(entries, folder, pattern)
        matches = _matching(self._list(folder + literal, is_deep=False), folder, literal + wild)
        if not slash:
            return matches
        folders = [f"{path}/" for path, info in matches.items() if info["type"] == "directory"]
        below = at_once(lambda inner: self._glob(inner, rest), folders)
        return {path: info for listing in below for path, info in listing.items()}

    def _request[T](self, send: Callable[[], Coroutine[Any, Any, T]], size: int = 0) -> T:
        def handle(error: BaseException) -> Fault:
            if (fault := self._fault_of(error)) is Fault.NO_CREDENTIALS:
                with suppress(Exception):  # The next try reports whatever is still wrong.
                    self._renew_credentials()
            return fault

        return with_retries(
            lambda: asyncio.run_coroutine_threadsafe(send(), self.fs.loop), handle, size
        )


class ObjectStore(AsyncStore):
    """A path is a bucket's name, a slash and a key."""

    @abstractmethod
    async def _stat(self, path: str) -> Info:
        """Describe the object of exactly this name."""

    @abstractmethod
    async def _page(self, prefix: str, is_deep: bool, token: str | None, most: int) -> Page:
        """One page of `_list`."""

    def info(self, path: str) -> Info:
        return self._request(lambda: self._file_or_folder(path))

    async def _file_or_folder(self, path: str) -> Info:
        try:
            if "/" in path:
                return await self._stat(path)
        except Exception as error:
            # A denial may only mean that there is no such file. If an access policy allows just
            # `in/*`, S3 denies requests for `in` itself, and for absent files below it.
            fault = self._fault_of(error)
            if fault not in (Fault.ABSENT, Fault.DENIED):
                raise
            if fault is Fault.DENIED and await self._is_listed(path):
                raise
        page = await self._first_entry(f"{path}/")
        if not (page.entries or page.next_token):
            raise FileNotFoundError(path)
        return FOLDER

    async def _is_listed(self, path: str) -> bool:
        try:
            return path in (await self._first_entry(path)).entries
        except Exception as error:
            if self._fault_of(error) is Fault.DENIED:
                return False
            raise

    def _list(self, prefix: str, is_deep: bool) -> Listing:
        entries: Listing = {}
        token = None

        def next_page() -> Coroutine[Any, Any, Page]:
            return self._page_of_bucket(prefix, is_deep, token, _PAGE_ENTRIES)

        while True:
            page = self._request(next_page)
            entries |= page.entries
            token = page.next_token
            if not token:
                return entries

    async def _first_entry(self, prefix: str) -> Page:
        return await self._page_of_bucket(prefix, is_deep=True, token=None, most=1)

    async def _page_of_bucket(
        self, prefix: str, is_deep: bool, token: str | None, most: int
    ) -> Page:
        """As `_page`, but a missing bucket raises InputError."""
        try:
            return await self._page(prefix, is_deep, token, most)
        except Exception as error:
            if self._fault_of(error) is not Fault.ABSENT:
                raise
        bucket = prefix.partition("/")[0]
        raise InputError(f"there is no bucket {bucket!r}; check its name, or create it")


def _matching(entries: Listing, folder: str, pattern: str) -> Listing:
    matcher = re.compile(glob_translate(pattern))
    return {path: info for path, info in entries.items() if matcher.match(path[len(folder) :])}


def _with_folders(entries: Listing) -> Listing:
    folders: Listing = {}
    for path in entries:
        parent = path.rpartition("/")[0]
        while parent and parent not in folders:
            folders[parent] = FOLDER
            parent = parent.rpartition("/")[0]
    return folders | entries
