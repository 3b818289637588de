"""Keep Ray's lines off the console. Its own log files still get them."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from silvic_ray.machine import environment

_STDERR = 2


@contextmanager
def quiet_backend() -> Iterator[None]:
    """Hide Ray's C++ log lines, and the notice that it prints when its log level is changed."""
    level = os.environ.get("RAY_BACKEND_LOG_LEVEL", "fatal")
    console = os.dup(_STDERR)
    with environment(RAY_BACKEND_LOG_LEVEL=level), Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), _STDERR)
        try:
            yield
        finally:
            os.dup2(console, _STDERR)
            os.close(console)


@contextmanager
def quiet_loggers() -> Iterator[None]:
    """Hide Ray's Python log lines from the console.

    Users cannot act on its warnings about our settings. Our tests fail on those warnings instead.
    """

    def is_not_from_ray(record: logging.LogRecord) -> bool:
        return record.name.partition(".")[0] != "ray"

    handlers = [h for name in ("ray", "ray.data") for h in logging.getLogger(name).handlers]
    consoles = [handler for handler in handlers if isinstance(handler, logging.StreamHandler)]
    for handler in consoles:
        handler.addFilter(is_not_from_ray)
    try:
        yield
    finally:
        for handler in consoles:
            handler.removeFilter(is_not_from_ray)
