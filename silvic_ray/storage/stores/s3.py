"""Amazon S3 and stores like it, through s3fs."""

from collections.abc import Sequence
from typing import Any

from botocore import exceptions

from silvic_ray.storage.faults import DeniedError, Fault, UnsupportedError, fault_of_status
from silvic_ray.storage.retries import DEADLINE_S
from silvic_ray.storage.stores.base import COPY_BYTES, FOLDER, Info
from silvic_ray.storage.stores.objects import ObjectStore, Page

_CONFIG = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 256}
_KEYS_A_REQUEST = 1000
_BAD_CREDENTIALS = {
    "400",  # An answer to HEAD has no body, so an expired token shows only as its status.
    "ExpiredToken",
    "InvalidAccessKeyId",
    "InvalidToken",
    "SignatureDoesNotMatch",
    "TokenRefreshRequired",
}
_NO_CREDENTIALS = (
    exceptions.NoCredentialsError,
    exceptions.CredentialRetrievalError,
    exceptions.MetadataRetrievalError,
    exceptions.SSOError,
    exceptions.TokenRetrievalError,
)
_BAD_OPTION = (
    exceptions.ParamValidationError,
    exceptions.ProfileNotFound,
    exceptions.PartialCredentialsError,
    exceptions.InvalidRegionError,
)


class S3(ObjectStore):
    def __init__(self, fs: Any) -> None:
        options = fs.storage_options | {"config_kwargs": _CONFIG | fs.config_kwargs}
        super().__init__(type(fs)(*fs.storage_args, **options))
        self.fs.retries = 1

    async def _send(self, operation: str, path: str, **arguments: Any) -> Any:
        bucket, key, version = self.fs.split_path(path)
        if version:
            arguments["VersionId"] = version
        return await self.fs._call_s3(operation, Bucket=bucket, Key=key, **arguments)

    async def _stat(self, path: str) -> Info:
        head = await self._send("head_object", path)
        return {"type": "file", "size": head["ContentLength"], "ETag": head["ETag"]}

    async def _page(self, prefix: str, is_deep: bool, token: str | None, most: int) -> Page:
        bucket, start, _ = self.fs.split_path(prefix)
        root = prefix.removesuffix(start)
        query = {"Bucket": bucket, "Prefix": start, "MaxKeys": min(most, _KEYS_A_REQUEST)}
        if not is_deep:
            query["Delimiter"] = "/"
        if token:
            query["ContinuationToken"] = token
        answer = await self.fs._call_s3("list_objects_v2", **query)
        folders = {root + p["Prefix"][:-1]: FOLDER for p in answer.get("CommonPrefixes", [])}
        files = {
            root + item["Key"]: {"type": "file", "size": item["Size"], "ETag": item["ETag"]}
            for item in answer.get("Contents", [])
        }
        return Page(files | folders, answer.get("NextContinuationToken"))

    async def _get(self, path: str, **conditions: str) -> bytes:
        body = (await self._send("get_object", path, **conditions))["Body"]
        try:
            return bytes(await body.read())
        finally:
            body.close()

    def read(self, path: str, info: Info) -> bytes:
        return self._request(lambda: self._get(path), info["size"])

    def read_range(self, path: str, info: Info, start: int, end: int) -> bytes:
        conditions = {"Range": f"bytes={start}-{end - 1}", "IfMatch": info["ETag"]}
        return self._request(lambda: self._get(path, **conditions), end - start)

    def write(self, path: str, data: bytes) -> None:
        self._request(lambda: self.fs._pipe_file(path, data), len(data))

    def create(self, path: str, data: bytes) -> None:
        try:
            self._request(lambda: self._send("put_object", path, Body=data, IfNoneMatch="*"))
        except FileNotFoundError:  # The file exists: S3 answers 412, which maps to `Fault.ABSENT`.
            raise FileExistsError(path) from None

    def copy(self, source: str, target: str) -> None:
        bucket, key, _ = self.fs.split_path(source)
        origin = {"Bucket": bucket, "Key": key}
        try:
            self._request(lambda: self._send("copy_object", target, CopySource=origin), COPY_BYTES)
        except DeniedError:
            self.info(source)  # S3 may deny an absent source. This raises if it is absent.
            raise

    def remove(self, path: str) -> None:
        self._request(lambda: self._send("delete_object", path))

    def remove_if_unchanged(self, path: str, listed: Info) -> None:
        try:
            self._request(lambda: self._send("delete_object", path, IfMatch=listed["ETag"]))
        except UnsupportedError:
            self.remove(path)

    def remove_many(self, paths: Sequence[str]) -> bool:
        def remove(group: Sequence[str]) -> None:
            bucket = self.fs.split_path(group[0])[0]
            keys = {"Objects": [{"Key": self.fs.split_path(p)[1]} for p in group], "Quiet": True}
            self._request(lambda: self.fs._call_s3("delete_objects", Bucket=bucket, Delete=keys))

        try:
            for first in range(0, len(paths), _KEYS_A_REQUEST):
                remove(paths[first : first + _KEYS_A_REQUEST])
        except UnsupportedError:
            return False
        return True

    def _renew_credentials(self) -> None:
        self.fs.connect(refresh=True, timeout=DEADLINE_S)

    def _fault_of(self, error: BaseException) -> Fault:
        # s3fs raises an OSError, whose `__cause__` holds the store's answer.
        if isinstance(answer := error.__cause__, exceptions.ClientError):
            if answer.response["Error"].get("Code") in _BAD_CREDENTIALS:
                return Fault.NO_CREDENTIALS
            return fault_of_status(answer.response["ResponseMetadata"]["HTTPStatusCode"])
        if isinstance(error, exceptions.ReadTimeoutError | exceptions.ConnectTimeoutError):
            return Fault.TIMED_OUT
        if isinstance(error, _NO_CREDENTIALS):
            return Fault.NO_CREDENTIALS
        return Fault.BAD_OPTION if isinstance(error, _BAD_OPTION) else super()._fault_of(error)
