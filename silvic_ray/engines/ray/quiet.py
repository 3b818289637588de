"""Keep Ray's lines off the console. Its own log files still get them."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from silvic_ray.machine import environment


@contextmanager
def quiet_backend() -> Iterator[None]:
    """Hide Ray's C++ log lines, and the notice that it prints when its log level is changed."""
    level, console = os.environ.get("RAY_BACKEND_LOG_LEVEL", "fatal"), os.dup(2)
    with environment(RAY_BACKEND_LOG_LEVEL=level), Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(console, 2)
            os.close(console)


@contextmanager
def quiet_loggers() -> Iterator[None]:
    """Hide Ray's Python log lines from the console.

    Users cannot act on its warnings about our settings. Our tests fail on those warnings instead.
    """

    def not_rays(record: logging.LogRecord) -> bool:
        return record.name.partition(".")[0] != "ray"

    handlers = [h for name in ("ray", "ray.data") for h in logging.getLogger(name).handlers]
    consoles = [handler for handler in handlers if isinstance(handler, logging.StreamHandler)]
    for handler in consoles:
        handler.addFilter(not_rays)
    try:
        yield
    finally:
        for handler in consoles:
            handler.removeFilter(not_rays)
