"""Apply the commit markers that Databricks leaves beside the files of a plain folder.

A write puts `_started_ID` in each folder that it touches, then files with `-tid-ID-` in their
names, then `_committed_ID`, which lists the files that it added to and removed from that folder.
The files of failed writes, and removed files, stay until a vacuum deletes them. A vacuum
eventually deletes the markers too.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import msgspec

from silvic_ray.errors import InputError, InputNotReadyError
from silvic_ray.sources.base import input_changed
from silvic_ray.storage import Location

_MARKER = re.compile(r"_(started|committed)_((?:vacuum)?\d+)")
_WRITE_OF_FILE = re.compile(r"-tid-(\d+)-")


class _Commit(msgspec.Struct):
    added: frozenset[str]
    removed: frozenset[str]


@dataclass
class _Folder:
    """`started` holds write IDs, and `commits` is keyed by them. `names` has the listed files."""

    started: set[str] = field(default_factory=set)
    commits: dict[str, _Commit] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)


def is_commit_marker(path: str) -> bool:
    return "/_" in path and _MARKER.fullmatch(path.rpartition("/")[2]) is not None


def paths_to_skip(
    place: Location, listed: Collection[str], is_wanted: Callable[[str], bool]
) -> set[str]:
    """The markers in `listed`, and the files there that Databricks would not read.

    `is_wanted` tells whether a path would be in `listed` if its file existed.
    """
    folders = _marked_folders(place, listed)
    committed_in = {write: path for path, folder in folders.items() for write in folder.commits}
    skipped = set()
    for path, folder in folders.items():
        removed = {name for commit in folder.commits.values() for name in commit.removed}
        _refuse_missing_files(place.at(path), folder, removed, is_wanted)
        for name in folder.names:
            match = _WRITE_OF_FILE.search(name)
            write = match[1] if match else ""
            if name in removed or _MARKER.fullmatch(name):
                skipped.add(f"{path}/{name}")
            elif write in folder.commits:
                if name not in folder.commits[write].added:
                    skipped.add(f"{path}/{name}")
            elif write in folder.started:
                if write in committed_in:
                    raise InputNotReadyError(
                        f"{place.at(path)}/_started_{write}: this write is committed in "
                        f"{place.at(committed_in[write])} but not here; "
                        "wait for it to finish, or write the input again",
                        uri=str(place),
                    )
                skipped.add(f"{path}/{name}")
    return skipped


def _marked_folders(place: Location, listed: Collection[str]) -> dict[str, _Folder]:
    if not (markers := sorted(filter(is_commit_marker, listed))):
        return {}
    folders: dict[str, _Folder] = defaultdict(_Folder)
    for marker, commit in zip(markers, place.map(_read_commit, map(place.at, markers))):
        folder, write = folders[marker.rpartition("/")[0]], marker.rpartition("_")[2]
        if commit is None:
            folder.started.add(write)
        else:
            folder.commits[write] = commit
    for path in listed:
        parent, _, name = path.rpartition("/")
        if parent in folders:
            folders[parent].names.add(name)
    return folders


def _read_commit(marker: Location) -> _Commit | None:
    """None for a `_started_` marker."""
    if marker.path.rpartition("/")[2].startswith("_started_"):
        return None
    try:
        return msgspec.json.decode(marker.read(), type=_Commit)
    except FileNotFoundError:
        raise input_changed(str(marker)) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputNotReadyError(
            f"{marker}: this commit marker is damaged or half written ({error}), so it is not "
            "known which files count; wait for its writer, or write the input again",
            uri=str(marker),
        ) from None


def _refuse_missing_files(
    place: Location, folder: _Folder, removed: set[str], is_wanted: Callable[[str], bool]
) -> None:
    for write, commit in folder.commits.items():
        # Skip a write whose own marker a vacuum lists as removed. A later write may have removed
        # its files, and the vacuum may have deleted that later write's marker. The files would
        # then be gone for a good reason, yet not be in `removed`.
        if f"_committed_{write}" in removed:
            continue
        for name in sorted(commit.added - removed - folder.names):
            if is_wanted(f"{place.path}/{name}"):
                raise InputError(
                    f"{place}/_committed_{write}: it commits {name}, which is not there; "
                    "restore that file, or delete the marker if it was moved on purpose"
                )
