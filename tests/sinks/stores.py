"""A local disk and S3 behind one hook, which sees each storage call of each run.

The hook gets a `Call`, and passes it on by calling it: at once, later, or never.
"""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from werkzeug import Response

from silvic_ray.storage import Location
from tests.s3 import UNDONE_DELETE, refusal


class Dead(BaseException):
    """Raised for each call of a run that has crashed."""


@dataclass(frozen=True)
class Call:
    run: str
    changes: bool
    deletes: bool
    target: str
    """The path, and for a batch delete the names too."""
    send: Callable
    acknowledge: Callable
    """Answer that a delete has succeeded, without doing it."""
    refuse: Callable


class S3:
    def __init__(self, server, conditional=True):
        self.root, self._server = server.bucket(), server
        self._conditional, self.hook = conditional, None
        server.hook = self._intercept

    def options(self, run):
        """Runs are told apart by their user agent."""
        config = {"user_agent": f"run={run}"}
        return {"storage": {"s3": {"config_kwargs": config}}}

    def has_conditional_delete(self):
        """True for moto. A real server is probed with a delete whose condition is false."""
        if "SILVIC_TEST_S3" not in os.environ:
            return True
        file = Location.parse(self.root) / "probe"
        file.write(b"")
        file.remove_if_unchanged({"ETag": '"0"'})
        return file.info() is not None

    def _intercept(self, request):
        agent = request.headers["User-Agent"].split()[0]
        if not (self.hook and agent.startswith("run=")):
            return None
        in_bulk, body = "delete" in request.args, request.get_data()
        if not self._conditional and request.method == "DELETE":
            request.environ.pop("HTTP_IF_MATCH", None)
        return self.hook(
            Call(
                run=agent.removeprefix("run="),
                changes=request.method not in ("GET", "HEAD"),
                deletes=in_bulk or request.method == "DELETE",
                target=request.path + (body.decode() if in_bulk else ""),
                send=lambda: self._server.deliver(request),
                acknowledge=lambda: UNDONE_DELETE if in_bulk else Response(status=204),
                refuse=lambda: refusal(403, "AccessDenied"),
            )
        )


class Disk:
    """One run at a time, as the file lock sees to that."""

    def __init__(self, root, monkeypatch):
        self.root, self.hook, self._run = str(root), None, None
        self._inside = threading.local()
        for name in ("info", "files", "read", "write", "copy_to", "remove", "remove_if_unchanged"):
            monkeypatch.setattr(Location, name, self._intercepted(name, getattr(Location, name)))

    def options(self, run):
        self._run = run
        return {}

    def _intercepted(self, name, method):
        def die():
            raise Dead

        def intercept(place, *arguments):
            if not self.hook or getattr(self._inside, "hook", False):
                return method(place, *arguments)
            call = Call(
                run=self._run,
                changes=name not in ("info", "files", "read"),
                deletes=name.startswith("remove"),
                target=(arguments[0] if name == "copy_to" else place).path,
                send=lambda: method(place, *arguments),
                acknowledge=lambda: None,
                refuse=die,
            )
            # Storage calls that the hook itself makes are not intercepted.
            self._inside.hook = True
            try:
                return self.hook(call)
            finally:
                self._inside.hook = False

        return intercept


def deliver_late(call):
    """Send a delayed call. A missing file is ignored, as nobody is waiting for the answer."""
    with suppress(FileNotFoundError):
        call.send()
