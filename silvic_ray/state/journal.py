"""Store verified receipts as they come, so that another run need not redo their shards."""

import re
import time
from collections.abc import Callable, Iterable

import msgspec

from silvic_ray.state import documents
from silvic_ray.state.records import Receipt
from silvic_ray.state.scratch import Scratch

JOURNAL_VERSION = 2
JOURNAL_FILE = re.compile(r"journal-[-0-9a-f]+\.json")
_INTERVAL_S = 1.0


class _Entry(msgspec.Struct):
    format_version: int
    receipts: list[Receipt]


class Journal:
    """Each flush writes a new file, because an object store cannot append."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._files_written = 0
        self._next_flush = 0.0
        self._waiting: list[Receipt] = []

    def add(self, receipts: Iterable[Receipt]) -> None:
        self._waiting += receipts
        if time.monotonic() >= self._next_flush:
            self.flush()

    def flush(self) -> None:
        if self._waiting:
            self._files_written += 1
            entry = documents.encode(_Entry(JOURNAL_VERSION, self._waiting))
            self._scratch.file(f"journal-{self._files_written:06d}", ".json").write(entry)
            self._waiting = []
            self._next_flush = time.monotonic() + _INTERVAL_S


def decode_journal(data: bytes, locate: Callable[[str], str]) -> list[Receipt]:
    """Raises ValueError, with the cause, if the file cannot be used.

    Version 1 is a bare list of receipts. It gives each part's published name, even if the part is
    still staged. `locate` turns that name into the part's actual path.
    """
    try:
        document = msgspec.json.decode(data, type=list | dict)
        if isinstance(document, list):
            receipts = msgspec.convert(document, list[Receipt])
            return [r.renamed([locate(part.name) for part in r.files]) for r in receipts]
        if (version := document.get("format_version")) != JOURNAL_VERSION:
            raise ValueError(f"has format version {version}, which this release cannot read")
        if documents.is_altered(document):
            raise ValueError("is damaged")
        return msgspec.convert(document, _Entry).receipts
    except (msgspec.DecodeError, UnicodeError):
        raise ValueError("is damaged") from None
