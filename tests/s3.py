"""An S3 server on loopback, behind a hook that can fail or hold any request.

It is moto's, or the real one that SILVIC_TEST_S3 names, such as `http://127.0.0.1:9000`. That one
must accept the keys in loopback.py.
"""

import io
import logging
import os
import queue
import socket
import struct
import threading
import uuid
from contextlib import contextmanager, suppress

import fsspec
import psutil
from moto.server import create_backend_app
from werkzeug import Request, Response
from werkzeug.middleware.http_proxy import ProxyMiddleware
from werkzeug.serving import make_server

from tests.nights import PATIENCE_S


def refusal(status, code):
    body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>"
    return Response(body, status, mimetype="application/xml")


UNDONE_DELETE = Response(
    "<DeleteResult><Error><Key>k</Key><Code>InternalError</Code></Error></DeleteResult>",
    mimetype="application/xml",
)
"""How S3 answers a batch delete that failed for its keys: with 200."""


def reset(request):
    """Drop the connection without an answer."""
    connection = request.environ["werkzeug.socket"]
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.shutdown(socket.SHUT_RDWR)
    return Response()


def trickle(over):
    """An answer that sends a byte now and then, until the event is set."""

    def drops():
        while not over.wait(0.1):
            yield b" "

    return Response(drops(), headers={"Content-Length": "1000000"})


def scorer_behind(request):
    """The Ray actor that sent a request, or None if no actor under this process sent it."""
    port = request.environ["REMOTE_PORT"]
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            is_actor = "".join(process.cmdline()).startswith("ray::MapWorker")
            if is_actor and any(c.laddr.port == port for c in process.net_connections()):
                return process
    return None


class Server:
    def __init__(self):
        self.hook = None
        """Called with each request. A response that it returns is sent in place of the store's."""
        if real := os.environ.get("SILVIC_TEST_S3"):
            self._store = ProxyMiddleware(None, {"/": {"target": real, "host": None}})
            self._store.targets = {"/": self._store.targets.popitem()[1]}
        else:
            self._store = create_backend_app("s3")
        # moto's conditional writes are not atomic.
        self._one_at_a_time = threading.Lock()

    def __call__(self, environ, start_response):
        request = Request(environ)
        if (hook := self.hook) and (response := hook(request)):
            request.get_data()
            return response(environ, start_response)
        with self._one_at_a_time:
            return list(self._store(environ, start_response))

    def deliver(self, request):
        """Pass a request that a hook was given to the store, now or later. Gives the response."""
        environ = request.environ | {"wsgi.input": io.BytesIO(request.get_data())}
        environ.pop("werkzeug.request", None)
        with self._one_at_a_time:
            return Response.from_app(self._store, environ, buffered=True)

    def bucket(self):
        name = f"test-{uuid.uuid4().hex[:12]}"
        fsspec.filesystem("s3", endpoint_url=self.url).mkdir(name)
        return f"s3://{name}"


@contextmanager
def serve():
    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    app = Server()
    server = make_server("127.0.0.1", 0, app, threaded=True)
    app.url = f"http://127.0.0.1:{server.port}"
    thread = threading.Thread(target=server.serve_forever, daemon=True)
    thread.start()
    try:
        yield app
    finally:
        server.shutdown()


class Gate:
    """A hook that holds each read of one input file by a scoring process, until it is opened."""

    def __init__(self, suffix):
        self._suffix, self._opened = suffix, threading.Event()
        self.held = queue.Queue()

    def __call__(self, request):
        wanted = request.method == "GET" and request.path.endswith(self._suffix)
        if wanted and not self._opened.is_set() and (process := scorer_behind(request)):
            self.held.put(process)
            self._opened.wait(PATIENCE_S)

    def next(self):
        return self.held.get(timeout=PATIENCE_S)

    def open(self):
        self._opened.set()
