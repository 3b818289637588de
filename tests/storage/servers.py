"""Small stand-ins for GCS and Azure Blob Storage on loopback, for the real client libraries.

They follow the stores' documentation, for only the requests that a job makes.
"""

import gzip
import itertools
import json
import logging
import threading
import uuid
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit
from xml.sax.saxutils import escape

from werkzeug import Request, Response
from werkzeug.http import parse_range_header
from werkzeug.serving import make_server

_versions = itertools.count(1)
_DATE = "Mon, 01 Jan 2024 00:00:00 GMT"


@dataclass
class Blob:
    data: bytes
    encoding: str | None = None
    version: int = field(default_factory=lambda: next(_versions))
    copy_id: str | None = None
    copy_status: str | None = None


class _Server:
    def __init__(self):
        self.blobs, self._lock = {}, threading.Lock()
        self.hook = None
        """Called with each request. A response that it returns is sent in place of the store's."""

    def __call__(self, environ, start_response):
        request = Request(environ)
        request.get_data()
        if not ((hook := self.hook) and (response := hook(request))):
            with self._lock:
                response = self.answer(request)
        return response(environ, start_response)

    def listed(self, bucket, request):
        """One page: its blobs by key, the folders that a delimiter makes, and the next token."""
        prefix, blobs, folders = request.args.get("prefix", ""), {}, set()
        for path, blob in sorted(self.blobs.items()):
            if path.startswith(f"{bucket}/{prefix}"):
                name, slash, _ = path.removeprefix(f"{bucket}/{prefix}").partition("/")
                if slash and request.args.get("delimiter"):
                    folders.add(f"{prefix}{name}/")
                else:
                    blobs[path.removeprefix(f"{bucket}/")] = blob
        after = request.args.get("pageToken") or request.args.get("marker") or ""
        most = int(request.args.get("maxResults") or request.args.get("maxresults") or 5000)
        names = [name for name in sorted([*blobs, *folders]) if name > after]
        page, token = names[:most], names[most - 1] if len(names) > most else ""
        return {n: blobs[n] for n in page if n in blobs}, [n for n in page if n in folders], token


def _stored_bytes(blob, wanted, headers):
    headers = headers | ({"Content-Encoding": blob.encoding} if blob.encoding else {})
    if not wanted:
        return Response(blob.data, 200, headers)
    if not (span := parse_range_header(wanted).range_for_length(len(blob.data))):
        return Response("Request range not satisfiable", 416, {"x-ms-error-code": "InvalidRange"})
    headers["Content-Range"] = f"bytes {span[0]}-{span[1] - 1}/{len(blob.data)}"
    return Response(blob.data[slice(*span)], 206, headers)


def _json(document, status=200):
    return Response(json.dumps(document), status, mimetype="application/json")


class Gcs(_Server):
    always_unpacks = False
    """Whether to unpack a gzip object, and so ignore the range, even if gzip is accepted."""

    @staticmethod
    def refusal(status, message):
        return _json({"error": {"code": status, "message": message}}, status)

    def answer(self, request):
        bucket, _, key = request.path.partition("/v1/b/")[2].partition("/o")
        if request.path.startswith("/upload/"):
            return self._upload(request, bucket)
        if not key:
            if bucket != "box":
                return self.refusal(404, "The specified bucket does not exist")
            blobs, folders, token = self.listed(bucket, request)
            items = [self._describe(*item) for item in blobs.items()]
            return _json({"items": items, "prefixes": folders, "nextPageToken": token or None})
        key, _, target = key[1:].partition(f"/rewriteTo/b/{bucket}/o/")
        if not (blob := self.blobs.get(f"{bucket}/{key}")):
            return self.refusal(404, "No such object")
        if request.args.get("generation", blob.version, int) != blob.version:
            return self.refusal(404, "No such object")
        if request.args.get("ifGenerationMatch", blob.version, int) != blob.version:
            return self.refusal(412, "Precondition Failed")
        if target:
            self.blobs[f"{bucket}/{target}"] = Blob(blob.data, blob.encoding)
            return _json({"done": True})
        if request.method == "DELETE":
            del self.blobs[f"{bucket}/{key}"]
            return Response(status=204)
        if request.args.get("alt") != "media":
            return _json(self._describe(key, blob))
        accepts_gzip = "gzip" in request.headers.get("Accept-Encoding", "")
        if blob.encoding == "gzip" and (self.always_unpacks or not accepts_gzip):
            with suppress(gzip.BadGzipFile):
                return Response(gzip.decompress(blob.data))
        return _stored_bytes(blob, request.headers.get("Range"), {})

    def _upload(self, request, bucket):
        parts = request.data.split(f"\n--{request.mimetype_params['boundary']}".encode())
        description, data = (part.partition(b"\n\n")[2] for part in parts[:2])
        key, encoding = map(json.loads(description).get, ["name", "contentEncoding"])
        if request.args.get("ifGenerationMatch") == "0" and f"{bucket}/{key}" in self.blobs:
            return self.refusal(412, "Precondition Failed")
        blob = self.blobs[f"{bucket}/{key}"] = Blob(data, encoding)
        return _json(self._describe(key, blob))

    def _describe(self, key, blob):
        return {
            "name": key,
            "size": str(len(blob.data)),
            "generation": str(blob.version),
            "etag": f"C{blob.version}=",
            "updated": "2024-01-01T00:00:00.000Z",
        } | ({"contentEncoding": blob.encoding} if blob.encoding else {})


class Azure(_Server):
    def __init__(self):
        super().__init__()
        self.pending = {}
        self.ending = lambda target: None
        """How a copy to `target` will end, after a while. None makes it immediate."""
        self.shows_old_file = False
        """Whether a pending copy's target keeps its old bytes. Azure's is documented as empty."""

    @staticmethod
    def refusal(status, code, message=""):
        body = f"<Error><Code>{code}</Code><Message>{escape(message or code)}</Message></Error>"
        return Response(body, status, {"x-ms-error-code": code}, mimetype="application/xml")

    def answer(self, request):
        path = request.path.removeprefix("/account/")
        if request.method in ("GET", "HEAD"):
            self._advance_copies()
        if request.args.get("comp") == "list":
            return self._list(request, path)
        blob = self.blobs.get(path)
        if request.method == "PUT":
            return self._put(request, path, blob)
        if not blob:
            return self.refusal(404, "BlobNotFound")
        headers = self._headers(blob)
        if request.headers.get("If-Match", headers["ETag"]) != headers["ETag"]:
            return self.refusal(412, "ConditionNotMet")
        if request.method == "DELETE":
            del self.blobs[path]
            self.pending.pop(path, None)
            return Response(status=202)
        return _stored_bytes(blob, request.headers.get("x-ms-range"), headers)

    def _put(self, request, path, old):
        if request.headers.get("x-ms-copy-action") == "abort":
            self._end_copy(path, "aborted")
            return Response(status=204)
        if path in self.pending:
            return self.refusal(409, "PendingCopyOperation")
        if url := request.headers.get("x-ms-copy-source"):
            return self._copy(unquote(urlsplit(url).path).removeprefix("/account/"), path, old)
        if old and request.headers.get("If-None-Match") == "*":
            return self.refusal(409, "BlobAlreadyExists")
        self.blobs[path] = Blob(request.data, request.headers.get("x-ms-blob-content-encoding"))
        return Response(status=201, headers=self._headers(self.blobs[path]))

    def _copy(self, source, target, old):
        if source not in self.blobs:
            return self.refusal(404, "CannotVerifyCopySource")
        shown = old.data if old and self.shows_old_file else b""
        self.blobs[target] = Blob(shown, copy_id=uuid.uuid4().hex, copy_status="pending")
        ending = self.ending(target)
        # A copy lasts for some reads rather than for a time, so that tests repeat exactly.
        self.pending[target] = source, itertools.chain(["pending"] * 3, itertools.repeat(ending))
        if not ending:
            self._end_copy(target, "success")
        return Response(status=202, headers=self._headers(self.blobs[target]))

    def _advance_copies(self):
        for target, (source, statuses) in list(self.pending.items()):
            if (status := next(statuses) if source in self.blobs else "failed") != "pending":
                self._end_copy(target, status)

    def _end_copy(self, target, status):
        source, _ = self.pending.pop(target)
        data = self.blobs[source].data if status == "success" else b""
        self.blobs[target] = Blob(data, copy_id=self.blobs[target].copy_id, copy_status=status)

    def _headers(self, blob):
        copy = {"x-ms-copy-id": blob.copy_id, "x-ms-copy-status": blob.copy_status}
        own = {"ETag": f'"0x{blob.version}"', "Last-Modified": _DATE, "x-ms-blob-type": "BlockBlob"}
        return own | (copy if blob.copy_id else {})

    def _list(self, request, container):
        if container != "box":
            return self.refusal(404, "ContainerNotFound")
        blobs, folders, token = self.listed(container, request)
        # A listing's tags have no quotes, unlike a header's.
        entries = [
            f"<Blob><Name>{escape(key)}</Name><Properties><Last-Modified>{_DATE}</Last-Modified>"
            f"<Etag>0x{blob.version}</Etag><Content-Length>{len(blob.data)}</Content-Length>"
            "<BlobType>BlockBlob</BlobType></Properties></Blob>"
            for key, blob in blobs.items()
        ] + [f"<BlobPrefix><Name>{escape(name)}</Name></BlobPrefix>" for name in folders]
        return Response(
            f'<EnumerationResults ServiceEndpoint="{self.url}" ContainerName="{container}">'
            f"<Blobs>{''.join(entries)}</Blobs>"
            f"<NextMarker>{escape(token)}</NextMarker></EnumerationResults>",
            mimetype="application/xml",
        )


@contextmanager
def serve(app):
    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    server = make_server("127.0.0.1", 0, app, threaded=True)
    app.url = f"http://127.0.0.1:{server.port}"
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield app
    finally:
        server.shutdown()
