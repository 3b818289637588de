"""Run the command line in this process."""

import logging
import signal
import sys
import threading
from unittest.mock import patch

from silvic_ray import cli


def command(capsys, *arguments):
    """The exit code, standard output and standard error. The process is left as it was."""
    ours, on_term = logging.getLogger("silvic_ray"), signal.getsignal(signal.SIGTERM)
    capsys.readouterr()
    with (
        patch.multiple(ours, handlers=[], propagate=ours.propagate, level=ours.level),
        patch.object(logging.root, "handlers", []),
        patch.object(threading, "excepthook"),
        patch.object(sys, "unraisablehook"),
    ):
        try:
            code = cli.run(list(map(str, arguments)))
        finally:
            signal.signal(signal.SIGTERM, on_term)
            logging.captureWarnings(False)
    return code, *capsys.readouterr()
