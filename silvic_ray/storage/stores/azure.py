"""Azure Blob Storage, through the client that adlfs sets up."""

from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from azure.core import MatchConditions, exceptions
from azure.storage.blob import BlobProperties

from silvic_ray.errors import RunError
from silvic_ray.storage.faults import Fault, fault_of_status
from silvic_ray.storage.retries import DEADLINE_S, TRIES, attempts
from silvic_ray.storage.stores.base import COPY_BYTES, FOLDER, Info
from silvic_ray.storage.stores.objects import ObjectStore, Page

_ONE_TRY: dict[str, Any] = {"retry_total": 0, "read_timeout": DEADLINE_S}
# Set `is_directory` as adlfs does, because adlfs reads it to tell an empty file from a folder.
_UPLOAD: dict[str, Any] = {"retry_total": 0, "metadata": {"is_directory": "false"}}
_FAULTS: dict[Any, Fault] = {
    "AuthenticationFailed": Fault.NO_CREDENTIALS,
    "BlobAlreadyExists": Fault.NAME_TAKEN,
}
_TIMEOUTS = (exceptions.ServiceRequestTimeoutError, exceptions.ServiceResponseTimeoutError)


class Azure(ObjectStore):
    def path_of(self, uri: str) -> str:
        """The URI's path, with any `?` or `#` kept. adlfs would cut the path at either one."""
        # While adlfs parses the URI, swap both for control characters, which no blob's name holds.
        hidden = uri.translate(str.maketrans("?#", "\1\2"))
        return super().path_of(hidden).translate(str.maketrans("\1\2", "?#"))

    def _blob(self, path: str) -> Any:
        container, _, name = path.partition("/")
        name, _, version = name.partition("?versionid=")
        return self.fs.service_client.get_blob_client(container, name, version_id=version or None)

    def _send(
        self, path: str, send: Callable[[Any], Coroutine[Any, Any, Any]], size: int = 0
    ) -> Any:
        return self._request(lambda: send(self._blob(path)), size)

    async def _stat(self, path: str) -> Info:
        return _describe(await self._blob(path).get_blob_properties(**_ONE_TRY))

    async def _page(self, prefix: str, is_deep: bool, token: str | None, most: int) -> Page:
        container, _, start = prefix.partition("/")
        client = self.fs.service_client.get_container_client(container)
        listing = client.list_blobs if is_deep else client.walk_blobs
        pages = listing(start, ["metadata"], results_per_page=most, **_ONE_TRY).by_page(token)
        entries = {}
        async for item in await anext(pages):
            if isinstance(item, BlobProperties):
                entries[f"{container}/{item.name}"] = _describe(item)
            else:
                entries[f"{container}/{item.name[:-1]}"] = FOLDER
        return Page(entries, pages.continuation_token)

    def _download(self, path: str, size: int, **options: Any) -> bytes:
        async def download(blob: Any) -> bytes:
            # By default the client unpacks each range as if it were a whole file.
            stream = await blob.download_blob(decompress=False, **options, **_ONE_TRY)
            return bytes(await stream.readall())

        return bytes(self._send(path, download, size))

    def read(self, path: str, info: Info) -> bytes:
        return self._download(path, info["size"])

    def read_range(self, path: str, info: Info, start: int, end: int) -> bytes:
        size = end - start
        return self._download(path, size, offset=start, length=size, **_if_match(info["etag"]))

    def write(self, path: str, data: bytes) -> None:
        self._send(path, lambda blob: blob.upload_blob(data, overwrite=True, **_UPLOAD), len(data))

    def create(self, path: str, data: bytes) -> None:
        self._send(path, lambda blob: blob.upload_blob(data, overwrite=False, **_UPLOAD))

    def copy(self, source: str, target: str) -> None:
        """Copy, and wait for the end. Azure shows an empty target for a pending or failed copy."""
        url = self._blob(source).url
        # Retry a failed copy. If its source is gone, the retry raises FileNotFoundError.
        for _ in attempts():
            started = self._send(
                target, lambda blob: blob.start_copy_from_url(url, **_ONE_TRY), COPY_BYTES
            )
            if started["copy_status"] == "success" or self._succeeds(target, started["copy_id"]):
                return
        raise RunError(
            f"the copy to it failed {TRIES} times; check the store, then run the same command again"
        )

    def _succeeds(self, target: str, copy_id: str) -> bool:
        """Wait for the copy, and say whether it succeeded. If it failed, remove its target."""
        with suppress(FileNotFoundError):
            properties = self._when_ended(target, copy_id)
            if properties.copy.id == copy_id:
                if properties.copy.status == "success":
                    return True
                self.remove_if_unchanged(target, {"etag": properties.etag})
        return False

    def _when_ended(self, target: str, copy_id: str) -> Any:
        """The target's properties, once this copy is no longer pending."""
        for _ in attempts():
            properties = self._properties(target)
            if (properties.copy.id, properties.copy.status) != (copy_id, "pending"):
                return properties
        # Abort, or Azure could keep the copy pending for two weeks, blocking writes to the target.
        self._send(target, lambda blob: blob.abort_copy(copy_id, **_ONE_TRY))
        return self._properties(target)

    def _properties(self, path: str) -> Any:
        return self._send(path, lambda blob: blob.get_blob_properties(**_ONE_TRY))

    def remove(self, path: str) -> None:
        self._send(path, lambda blob: blob.delete_blob(**_ONE_TRY))

    def remove_if_unchanged(self, path: str, listed: Info) -> None:
        self._send(path, lambda blob: blob.delete_blob(**_if_match(listed["etag"]), **_ONE_TRY))

    def _fault_of(self, error: BaseException) -> Fault:
        # Go by status, not class: the client also raises "not found" for a source that is denied.
        if status := getattr(error, "status_code", None):
            return _FAULTS.get(getattr(error, "error_code", None)) or fault_of_status(status)
        if isinstance(error, exceptions.ClientAuthenticationError):
            return Fault.NO_CREDENTIALS
        return Fault.TIMED_OUT if isinstance(error, _TIMEOUTS) else super()._fault_of(error)


def _describe(blob: Any) -> Info:
    # Hierarchical namespaces, Hadoop and adlfs store a folder as a blob with one of these marks.
    marks = {name.lower() for name, value in (blob.metadata or {}).items() if value == "true"}
    if marks & {"hdi_isfolder", "is_directory"}:
        return FOLDER
    encoding = blob.content_settings.content_encoding
    return {"type": "file", "size": blob.size, "etag": blob.etag, "encoding": encoding}


def _if_match(etag: str) -> dict[str, Any]:
    # A listing's tags have no quotes, unlike a header's.
    quoted = '"' + etag.strip('"') + '"'
    return {"etag": quoted, "match_condition": MatchConditions.IfNotModified}
