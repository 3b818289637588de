"""The names of the files in an output folder."""

import re
from collections.abc import Sequence
from itertools import count

from silvic_ray.sinks.partitions import folder_of
from silvic_ray.state.records import Receipt

SUCCESS = "_SUCCESS"
MANIFEST = "_manifest.json"
REPORT = "_report.json"
PAGE = "_report.html"
FAILURE = "_failure.json"
STAGING = "_staging"
REJECTED = "_rejected"
STARTED = f"{STAGING}/started"
"""The date and time of a dated job's first try."""
SNAPSHOT = f"{STAGING}/snapshot"
"""The id of the input table's snapshot, so that a resumed job reads the same one."""
HELD = "held.json"
"""A file in the staging folder that describes a held night, for `silvic-ray accept` to publish."""

PUBLISHED_PART = re.compile(
    r"([^/=]+=[^/]*/)*part-\d+-silvic-[0-9a-f]{16}\.parquet"
    rf"|{REJECTED}/rejected-\d+-silvic-[0-9a-f]{{16}}\.jsonl"
)
PART_NAMED_BY_DIGEST = re.compile(
    rf"(?:part-\d+-\d+|{REJECTED}/rejected-\d+)-([0-9a-f]{{16}})\.(?:parquet|jsonl)"
)
"""How release 0.1.0 named a part: with the start of its SHA-256."""


def with_published_names(receipts: Sequence[Receipt], run_id: str) -> list[Receipt]:
    """Number the parts in order. Each name has the run's id, so no other result can use it."""
    digits = max(6, len(str(sum(len(receipt.files) for receipt in receipts))))
    part_numbers, rejected_numbers = count(), count()

    def stem(number: int) -> str:
        return f"{number:0{digits}d}-silvic-{run_id}"

    renamed = []
    for receipt in receipts:
        names = [
            f"{folder_of(part.partition)}part-{stem(next(part_numbers))}.parquet"
            for part in receipt.parts
        ]
        for _ in receipt.rejections:
            names.append(f"{REJECTED}/rejected-{stem(next(rejected_numbers))}.jsonl")
        renamed.append(receipt.renamed(names))
    return renamed


def is_read_as_data(name: str) -> bool:
    """Whether a reader of the folder would open this file.

    Readers skip names that start with `_` or `.`, such as Hadoop's checksums. But a reader that is
    given the pattern `*.parquet` opens every match, however its name starts.
    """
    return name.endswith(".parquet") or not name.startswith(("_", "."))
