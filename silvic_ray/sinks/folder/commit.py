"""Publish a run's staged parts in a folder. The result is valid only once `_SUCCESS` is there.

A run that has lost its lease may still have requests on their way to the store. Three rules make
such a late request harmless:

1. Whatever a run publishes is a copy of a file that it staged before it last checked its lease.
   The next run starts by deleting those files, so a late copy has no source.
2. A run deletes only names that it listed before it last checked its lease. Each run's parts have
   its id in their names, so a late delete cannot name a later run's.
3. `_SUCCESS` holds its run's id, and is deleted only if it is still the one that was listed.

A run deletes its own journals and staged parts only after it writes `_SUCCESS`. If it crashes
earlier, the next run copies the reusable parts, deletes the originals, and repeats the commit.
docs/commit.md lists the races that remain.
"""

import logging
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from silvic_ray.errors import RunError
from silvic_ray.sinks.folder.contents import Contents
from silvic_ray.sinks.folder.names import (
    FAILURE,
    MANIFEST,
    REJECTED,
    STAGING,
    SUCCESS,
    with_published_names,
)
from silvic_ray.sinks.staging import Staging, part_stem, rejections_stem
from silvic_ray.state import documents
from silvic_ray.state.journal import Journal
from silvic_ray.state.lease import CheckLease, leased
from silvic_ray.state.records import Manifest, Receipt, sha256
from silvic_ray.state.scratch import Scratch
from silvic_ray.storage import Location
from silvic_ray.storage.confirmed import Copy, copy_all, remove_all
from silvic_ray.storage.faults import cannot_commit

log = logging.getLogger(__name__)


def new_staging(output: Location, omits_partition_columns: bool = True) -> Staging:
    return Staging(output, Scratch(output / STAGING), omits_partition_columns)


class FolderSink:
    """The output folder, for one run that holds its lease."""

    def __init__(self, staging: Staging, check_lease: CheckLease) -> None:
        self._output, self.check_lease = staging.output, check_lease
        self._run_id = staging.scratch.run_id
        self.staging, self.journal = staging, Journal(staging.scratch)
        self.has_deleted_success = False

    def take_over(self, contents: Contents, reused: Sequence[Receipt]) -> list[Receipt]:
        """Copy the reused parts to this run's names, and delete the files of earlier runs.

        Gives the reused receipts, less any whose parts have gone since `contents` was listed.
        """
        self._probe_store()
        renamed = [receipt.renamed(self._staged_names(receipt)) for receipt in reused]
        gone = copy_all(self._output, _copies(reused, renamed))
        adopted = [
            new for old, new in zip(reused, renamed) if gone.isdisjoint(p.name for p in old.files)
        ]
        self.journal.add(adopted)
        self.journal.flush()
        self._remove(contents.run_files)
        return adopted

    def commit(self, manifest: Manifest, reports: Mapping[str, bytes]) -> None:
        """Replace whatever result is there. The parts of `manifest` are this run's staged ones."""
        self.journal.flush()
        published = msgspec.structs.replace(
            manifest,
            shards=with_published_names(manifest.shards, self._run_id),
            reports={name: sha256(data) for name, data in reports.items()},
        )
        files = {**reports, MANIFEST: documents.encode(published)}
        descriptions = [self._stage_as(name, data) for name, data in files.items()]
        parts = _copies(manifest.shards, published.shards)
        success = self._stage_success()

        contents = Contents.scan(self._output)
        contents.refuse_foreign(overwrite=True)
        self._refuse_missing([c.source for c in parts if contents.size_of(c.source) != c.size])
        self._remove_success(contents)
        # The old parts go first, so that no reader sees two results at once.
        self._remove(contents.parts | ({FAILURE} & contents.listing.keys()))
        self._copy(parts)
        self._copy(descriptions)
        self._check_listing({copy.target: copy.size for copy in parts})
        self._copy([success])
        self._clean_up()

    def keep_result(self, contents: Contents) -> None:
        """Keep the finished result, and delete earlier runs' files so that late copies fail."""
        if contents.run_files:
            # An earlier run's conditional delete of `_SUCCESS` may still arrive. Write a new
            # `_SUCCESS`, which that delete cannot match.
            success = self._stage_success()
            self._remove(contents.run_files)
            self._copy([success])
        if contents.leftovers:
            self._clean_up()

    def keep_held_report(self, reports: Mapping[str, bytes]) -> None:
        self._copy([self._stage_as(f"{STAGING}/{name}", data) for name, data in reports.items()])

    def note_failure(self, data: bytes) -> None:
        note = self._stage_as(FAILURE, data)
        try:
            self._copy([note])
        finally:
            (self._output / note.source).remove()

    def restore_success(self) -> None:
        """After losing the lease, restore a newer run's `_SUCCESS` if our late delete removed it.

        Only a store with no conditional delete lets that happen.
        """
        if not (self.has_deleted_success and _lacks_only_success(Contents.scan(self._output))):
            return
        with leased(self._output) as check_lease:
            contents = Contents.scan(self._output)
            # If another run has files here, it may be the one that deleted `_SUCCESS`.
            has_other_run = any(self._run_id not in name for name in contents.run_files)
            if _lacks_only_success(contents) and not has_other_run:
                sink = FolderSink(new_staging(self._output), check_lease)
                sink._copy([sink._stage_success()])
                sink._clean_up()

    def _probe_store(self) -> None:
        """Write the run's marker, and raise if the store lacks what a commit needs."""
        marker = self.staging.scratch.marker
        if marker.is_local:
            marker.write(b"")
            return
        marker.create(b"")
        marker.create(b"a store that heeds the condition does not write this")
        if (info := marker.info()) and info["size"]:
            # Check the lease before blaming the store: a later run may have taken over, and deleted
            # the marker between the two `create` calls.
            self.check_lease()
            with self._output.named_in_errors():
                raise cannot_commit("overwrites a file when told to create it only if it is absent")
        # A commit also needs the store to copy files.
        source = f"{STAGING}/{marker.path.rpartition('/')[2]}"
        self._copy([Copy(source, self.staging.name_for("copy", sha256(b"")), size=0)])

    def _staged_names(self, receipt: Receipt) -> list[str]:
        number = receipt.shard.number
        stems = [part_stem(number, index) for index in range(len(receipt.parts))]
        stems += [rejections_stem(number, index) for index in range(len(receipt.rejections))]
        return [self.staging.name_for(stem, p.sha256) for stem, p in zip(stems, receipt.files)]

    def _stage_as(self, target: str, data: bytes) -> Copy:
        return Copy(self.staging.stage("file", data).name, target, len(data))

    def _stage_success(self) -> Copy:
        return self._stage_as(SUCCESS, msgspec.json.encode({"run": self._run_id}))

    def _remove_success(self, contents: Contents) -> None:
        if listed := contents.listing.get(SUCCESS):
            self.check_lease()
            self.has_deleted_success = True
            (self._output / SUCCESS).remove_if_unchanged(listed)
            self.check_lease()
            if (self._output / SUCCESS).info():
                raise RunError(
                    f"{self._output / SUCCESS} is still there after it was deleted; check the "
                    "store and your access to it, then run the same command again"
                )

    def _remove(self, listed: Collection[str]) -> None:
        if listed:
            self.check_lease()
            remove_all(self._output, listed)

    def _copy(self, copies: Sequence[Copy]) -> None:
        self.check_lease()
        self._refuse_missing(copy_all(self._output, copies))

    def _refuse_missing(self, names: Collection[str]) -> None:
        if names:
            self.check_lease()
            raise RunError(
                f"{self._output / min(names)} is missing or cut short; run the same command again"
            )

    def _check_listing(self, sizes: Mapping[str, int]) -> None:
        """The folder must hold these parts at these sizes, and nothing else that looks like one."""
        contents = Contents(self._output, self._output.files())
        contents.refuse_foreign(overwrite=True)
        found = {name: contents.size_of(name) for name in contents.parts}
        if wrong := {name for name, _ in found.items() ^ sizes.items()}:
            self.check_lease()
            raise RunError(
                f"{self._output / min(wrong)} is not as the commit left it; stop whatever else "
                "writes here, then run the same command again"
            )

    def _clean_up(self) -> None:
        """The result is published by now, so a failure here does not fail the run."""
        try:
            self._remove(Contents(self._output, self._output.files()).leftovers)
        except RunError as error:
            log.warning("The result is published, but its staged files remain: %s", error)
        if self._output.is_local:
            root = Path(self._output.path)
            partitions_deepest_first = sorted(root.rglob("*=*"), reverse=True)
            for folder in (root / STAGING, root / REJECTED, *partitions_deepest_first):
                with suppress(OSError):
                    folder.rmdir()  # It fails unless the folder is empty.


def _copies(sources: Sequence[Receipt], targets: Sequence[Receipt]) -> list[Copy]:
    return [
        Copy(old.name, new.name, old.size)
        for source, target in zip(sources, targets)
        for old, new in zip(source.files, target.files)
    ]


def _lacks_only_success(contents: Contents) -> bool:
    if SUCCESS in contents.listing or not (manifest := contents.sound_manifest):
        return False
    sizes = {name: contents.size_of(name) for name in contents.parts}
    return sizes == {part.name: part.size for part in manifest.files}
