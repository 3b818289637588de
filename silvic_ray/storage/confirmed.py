"""Remove and copy files in a folder, and confirm each change with a fresh listing.

S3 answers 200 to a batch delete that failed for some keys, and a store may answer a copy before
it is whole.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from silvic_ray.errors import RunError
from silvic_ray.storage.location import Location
from silvic_ray.storage.retries import attempts


class Copy(NamedTuple):
    source: str
    target: str
    size: int


def remove_all(folder: Location, names: Collection[str]) -> None:
    left = sorted(names)
    if not left:
        return
    for attempt in attempts():
        if attempt == 0:
            folder.remove_in_bulk(left)
        else:
            # Send one request for each file, so that the store reports each failure.
            folder.map(lambda name: (folder / name).remove(), left)
        left = sorted(folder.files().keys() & left)
        if not left:
            return
    raise RunError(
        f"{folder / left[0]} is still there after it was deleted; check the store and your "
        "access to it, then run the same command again"
    )


def copy_all(folder: Location, copies: Sequence[Copy]) -> set[str]:
    """Copy the files, and give the sources that were missing. The rest are copied in full."""
    if not copies:
        return set()
    gone: set[str] = set()

    def start(copy: Copy) -> None:
        try:
            (folder / copy.source).copy_to(folder / copy.target)
        except FileNotFoundError:
            gone.add(copy.source)

    left = unstarted = list(copies)
    for _ in attempts():
        folder.map(start, unstarted)
        sizes = {name: info["size"] for name, info in folder.files().items()}
        left = [c for c in left if c.source not in gone and sizes.get(c.target) != c.size]
        if not left:
            return gone
        unstarted = [copy for copy in left if copy.target not in sizes]
    raise RunError(
        f"{folder / left[0].target} is not whole after it was copied; check the store, "
        "then run the same command again"
    )
