"""A web server, for reading. A page of links, as a file server makes for a folder, is a folder."""

import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from html.parser import HTMLParser
from typing import IO, Any
from urllib.parse import unquote, urljoin, urlsplit

import aiohttp

from silvic_ray.errors import InputError
from silvic_ray.storage.cutoff import at_once
from silvic_ray.storage.faults import Fault, cannot_commit, fault_of_status
from silvic_ray.storage.retries import DEADLINE_S
from silvic_ray.storage.stores.base import FOLDER, Info, Listing
from silvic_ray.storage.stores.objects import AsyncStore

_PARTIAL_CONTENT = 206
_EMPTY_FILE = 416
"""The answer to a request for the first byte of a file that has none."""
# If a server states no size, we download the bytes to count them. The deadline assumes this size.
_COUNTED_BYTES = 16 << 20
_MOST_SLASHES = 32


class Http(AsyncStore):
    def info(self, path: str) -> Info:
        try:
            return self._describe(path)
        except FileNotFoundError:
            # Not every server redirects a folder's URL to the one with a slash.
            if "?" in path or self._describe(f"{path}/") != FOLDER:
                raise
            return FOLDER

    def _describe(self, url: str) -> Info:
        async def describe(response: aiohttp.ClientResponse) -> Info | None:
            if response.status == _EMPTY_FILE:
                return {"type": "file", "size": 0, "etag": ""}
            asked = self.fs.encode_url(url).path.rstrip("/")
            if response.content_type == "text/html" and response.url.path == f"{asked}/":
                return FOLDER
            has_ranges = response.status == _PARTIAL_CONTENT
            is_encoded = "Content-Encoding" in response.headers
            if has_ranges and is_encoded:
                return None  # A range of packed bytes cannot be unpacked.
            size = await _size(response, is_encoded)
            return {
                "type": "file",
                "size": size,
                "etag": _version(response),
                "has_ranges": has_ranges,
            }

        # A signed URL does not allow HEAD, so GET one byte. If it comes packed, GET the whole file.
        for headers in ({"Range": "bytes=0-0"}, {}):
            if info := self._get(url, headers, describe, _COUNTED_BYTES):
                return info
        raise InputError("the server sends only a part of the file; check its settings")

    def read(self, path: str, info: Info) -> bytes:
        return self._get(path, {}, aiohttp.ClientResponse.read, info["size"])

    def read_range(self, path: str, info: Info, start: int, end: int) -> bytes:
        async def receive(response: aiohttp.ClientResponse) -> bytes:
            _require_version(response, info)
            data = await response.read()
            return data if response.status == _PARTIAL_CONTENT else data[start:end]

        return self._get(path, {"Range": f"bytes={start}-{end - 1}"}, receive, end - start)

    def download(self, path: str, info: Info, file: IO[bytes]) -> None:
        async def receive(response: aiohttp.ClientResponse) -> None:
            _require_version(response, info)
            file.seek(0)
            async for chunk in response.content.iter_any():
                file.write(chunk)

        self._get(path, {}, receive, info["size"])

    def create(self, path: str, data: bytes) -> None:
        raise cannot_commit("is a web server")

    def _list(self, prefix: str, is_deep: bool) -> Listing:
        folder = prefix.rpartition("/")[0]
        if "?" in folder:
            raise InputError("a folder's URL cannot have a query; name each file's URL")
        if folder.count("/") > _MOST_SLASHES:
            raise InputError("the links between its pages never end; name the files with a glob")
        try:
            page = self._get(f"{folder}/", {}, aiohttp.ClientResponse.read, _COUNTED_BYTES)
        except FileNotFoundError:
            return {}
        linked = [f"{folder}/{name}" for name in _names_in(page, f"{folder}/")]
        paths = [path for path in linked if path.startswith(prefix)]
        infos = at_once(self._describe_link, paths)
        entries = {path.rstrip("/"): info for path, info in zip(paths, infos)}
        if is_deep:
            subfolders = [path for path, info in entries.items() if info == FOLDER]
            for subfolder in subfolders:
                entries |= self._list(f"{subfolder}/", is_deep)
        return entries

    def _describe_link(self, path: str) -> Info:
        try:
            return FOLDER if path.endswith("/") else self.info(path)
        except FileNotFoundError:
            raise InputError(f"its page links to {path}, which is not there") from None

    def _get[T](
        self,
        url: str,
        headers: dict[str, str],
        receive: Callable[[aiohttp.ClientResponse], Awaitable[T]],
        size: int,
    ) -> T:
        async def send() -> T:
            async with self._response(url, headers) as response:
                return await receive(response)

        return self._request(send, size)

    @asynccontextmanager
    async def _response(self, url: str, headers: dict[str, str]) -> AsyncIterator[Any]:
        # aiohttp's default would end any download after five minutes.
        options = {"timeout": aiohttp.ClientTimeout(sock_read=DEADLINE_S)} | self.fs.kwargs
        options["headers"] = options.get("headers", {}) | headers | {"Accept-Encoding": "identity"}
        session = await self.fs.set_session()
        async with session.get(self.fs.encode_url(url), **options) as response:
            if response.status != _EMPTY_FILE:
                response.raise_for_status()
            yield response

    def _fault_of(self, error: BaseException) -> Fault:
        if isinstance(error, aiohttp.ClientResponseError):
            return fault_of_status(error.status)
        is_bad_url = isinstance(error, aiohttp.InvalidURL)
        return Fault.BAD_OPTION if is_bad_url else super()._fault_of(error)


async def _size(response: aiohttp.ClientResponse, is_encoded: bool) -> int:
    if response.status == _PARTIAL_CONTENT:
        return int(response.headers["Content-Range"].rpartition("/")[2])
    if response.content_length is not None and not is_encoded:
        return response.content_length
    return sum([len(chunk) async for chunk in response.content.iter_any()])


def _version(response: aiohttp.ClientResponse) -> str:
    return response.headers.get("ETag") or response.headers.get("Last-Modified", "")


def _require_version(response: aiohttp.ClientResponse, info: Info) -> None:
    if _version(response) != info["etag"]:
        raise FileNotFoundError("it was replaced")


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.targets: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (target := dict(attrs).get("href")):
            self.targets.append(target)


def _names_in(page: bytes, folder: str) -> set[str]:
    """What the page links to directly inside the folder. A folder's name ends in a slash."""
    base = urlsplit(folder)
    links = _Links()
    links.feed(page.decode(errors="replace"))
    names = set()
    for target in links.targets:
        link = urlsplit(urljoin(folder, target))
        parent, _, name = link.path.rstrip("/").rpartition("/")
        if name and link.netloc == base.netloc and unquote(f"{parent}/") == unquote(base.path):
            names.add(_readable(name) + ("/" if link.path.endswith("/") else ""))
    return names


def _readable(name: str) -> str:
    """Percent-decode a name, such as `day%3D1`, unless the result would hold %, ?, # or /."""
    return name if re.search(r"[%?#/]", unquote(name)) else unquote(name)
