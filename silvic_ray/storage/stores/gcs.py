"""Google Cloud Storage, through gcsfs."""

from contextlib import suppress
from types import MethodType
from typing import Any

from gcsfs.retry import HttpError, NonRetryableError
from google.auth.exceptions import GoogleAuthError

from silvic_ray.errors import InputError
from silvic_ray.storage.faults import Fault, fault_of_status
from silvic_ray.storage.stores.base import COPY_BYTES, FOLDER, Info
from silvic_ray.storage.stores.objects import ObjectStore, Page

# gcsfs raises FileExistsError whenever a request's precondition fails, even for a delete.
_Replaced = FileExistsError


class Gcs(ObjectStore):
    def __init__(self, fs: Any) -> None:
        super().__init__(_without_retries(fs))

    async def _stat(self, path: str) -> Info:
        bucket, key, generation = self.fs.split_path(path)
        return _describe(await self._get_json("b/{}/o/{}", bucket, key, generation=generation))

    async def _page(self, prefix: str, is_deep: bool, token: str | None, most: int) -> Page:
        bucket, _, start = prefix.partition("/")
        query = {"delimiter": None if is_deep else "/", "pageToken": token, "maxResults": most}
        answer = await self._get_json("b/{}/o", bucket, prefix=start, **query)
        folders = {f"{bucket}/{name[:-1]}": FOLDER for name in answer.get("prefixes", [])}
        files = {f"{bucket}/{item['name']}": _describe(item) for item in answer.get("items", [])}
        return Page(files | folders, answer.get("nextPageToken"))

    async def _get_json(self, *path: str, **query: Any) -> Any:
        return await self.fs._call("GET", *path, json_out=True, **query)

    def read(self, path: str, info: Info) -> bytes:
        return bytes(self._request(lambda: self.fs._cat_file(path), info["size"]))

    def read_range(self, path: str, info: Info, start: int, end: int) -> bytes:
        if info["encoding"]:
            return self._read_encoded(path, info, start, end)
        version = {"generation": info["generation"]}
        data = self._request(lambda: self.fs._cat_file(path, start, end, **version), end - start)
        return bytes(data)

    def _read_encoded(self, path: str, info: Info, start: int, end: int) -> bytes:
        """A range of the stored bytes of an object that has a Content-Encoding.

        Without `Accept-Encoding: gzip`, GCS unpacks the whole object and ignores the range.
        """
        fs, url = self.fs, self.fs.url(path, info["generation"])
        session = {"session_kwargs": fs.session_kwargs | {"auto_decompress": False}}
        options = fs.storage_options | session
        as_stored = _without_retries(type(fs)(*fs.storage_args, **options))
        wanted = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "gzip"}
        headers, data = self._request(
            lambda: as_stored._call("GET", url, headers=wanted), end - start
        )
        was_unpacked = info["encoding"] == "gzip" and "Content-Encoding" not in headers
        if was_unpacked or len(data) != end - start:
            raise InputError(
                "GCS does not send this file as it is stored, because of its Content-Encoding; "
                "set its Cache-Control to no-transform, or store it without that encoding"
            )
        return bytes(data)

    def write(self, path: str, data: bytes) -> None:
        self._request(lambda: self.fs._pipe_file(path, data), len(data))

    def create(self, path: str, data: bytes) -> None:
        self._request(lambda: self.fs._pipe_file(path, data, mode="create"))

    def copy(self, source: str, target: str) -> None:
        self._request(lambda: self.fs._cp_file(source, target), COPY_BYTES)

    def remove(self, path: str) -> None:
        self._request(lambda: self.fs._rm_file(path))

    def remove_if_unchanged(self, path: str, listed: Info) -> None:
        bucket, key, _ = self.fs.split_path(path)
        condition = {"ifGenerationMatch": listed["generation"]}
        with suppress(_Replaced):
            self._request(lambda: self.fs._call("DELETE", "b/{}/o/{}", bucket, key, **condition))

    def _renew_credentials(self) -> None:
        # If the metadata server did not answer at the start, gcsfs went on anonymously.
        if self.fs.storage_options.get("token") is None:
            self.fs.credentials.connect()

    def _fault_of(self, error: BaseException) -> Fault:
        if isinstance(error, GoogleAuthError | NonRetryableError):
            return Fault.NO_CREDENTIALS
        if isinstance(error, HttpError):
            return fault_of_status(int(error.code or 0))
        if type(error) is OSError and str(error).startswith("Forbidden"):
            return Fault.DENIED
        return super()._fault_of(error)


def _without_retries(fs: Any) -> Any:
    """Strip the decorator that tries each request six times. gcsfs has no option to turn it off."""
    fs._request = MethodType(type(fs)._request.__wrapped__, fs)
    return fs


def _describe(item: dict[str, Any]) -> Info:
    return {
        "type": "file",
        "size": int(item["size"]),
        "etag": item["etag"],
        "generation": item["generation"],
        "encoding": item.get("contentEncoding"),
    }
