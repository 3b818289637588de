"""Stage parts: write them whole, where no reader looks, under names made from their content."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import msgspec
import pyarrow as pa

from silvic_ray.columns.kept import KeptTypes
from silvic_ray.errors import CheckError
from silvic_ray.sinks.parquet import decode_part, encode_part
from silvic_ray.sources.partitions import key_column
from silvic_ray.state.records import Part, Partition, sha256
from silvic_ray.state.scratch import Scratch
from silvic_ray.storage import Listing, Location

# Dictionaries and compression cost much and gain little on scores.
_SCORE_TYPES = (pa.float32(), pa.list_(pa.float32()), pa.list_(pa.list_(pa.float32())))
_HASHED_BYTES = 8 << 20


@dataclass(frozen=True)
class Staging:
    """Where a run stages its files. It pickles, and is all that a worker knows of a sink."""

    output: Location
    scratch: Scratch
    """Below `output`."""
    omits_partition_columns: bool = True

    def name_for(self, stem: str, digest: str) -> str:
        """A staged file's path from `output`.

        It includes the digest, so a retry that gives different bytes cannot overwrite the file.
        """
        file = self.scratch.file(f"{stem}-{digest[:16]}", ".staged")
        return file.path.removeprefix(f"{self.output.path.rstrip('/')}/")

    def stage(self, stem: str, data: bytes, rows: int = 0) -> Part:
        digest = sha256(data)
        part = Part(self.name_for(stem, digest), rows, len(data), digest)
        (self.output / part.name).write(data)
        return part

    def stage_table(self, stem: str, table: pa.Table, partition: Partition = ()) -> Part:
        scores = [field.name for field in table.schema if field.type in _SCORE_TYPES]
        omitted = [name for name, _ in partition if self.omits_partition_columns]
        part = self.stage(stem, encode_part(table.drop_columns(omitted), scores))
        types = KeptTypes.of(table)
        schema = bytes(types.schema.serialize())
        return msgspec.structs.replace(
            part, rows=len(table), schema=schema, empty=types.empty, partition=partition
        )


def part_stem(shard_number: int, part_number: int) -> str:
    return f"part-{shard_number:06d}-{part_number:04d}"


def rejections_stem(shard_number: int, file_number: int) -> str:
    return f"rejected-{shard_number:06d}-{file_number:04d}"


def types_of(part: Part) -> KeptTypes:
    return _types(part.schema, part.empty)


@lru_cache(64)
def _types(schema: bytes, empty: frozenset[str]) -> KeptTypes:
    return KeptTypes(pa.ipc.read_schema(pa.py_buffer(schema)), empty)


def read_part(output: Location, part: Part) -> bytes:
    """The bytes of a staged or published part. Raises CheckError if it is missing or altered."""
    try:
        data = (output / part.name).read()
    except FileNotFoundError:
        raise CheckError(f"{output / part.name} is missing") from None
    if sha256(data) != part.sha256:
        raise CheckError(f"{output / part.name} was altered: its SHA-256 differs")
    return data


def read_table(output: Location, part: Part) -> pa.Table:
    """As `read_part`, but decoded and with its partition columns. The row count is checked too."""
    data = read_part(output, part)
    try:
        table = decode_part(data)
    except (pa.ArrowException, OSError) as error:
        raise CheckError(f"{output / part.name} is not Parquet ({str(error).strip()})") from None
    if len(table) != part.rows:
        raise CheckError(f"{output / part.name} has {len(table):,} rows, not {part.rows:,}")
    return _with_partition_columns(table, part)


def _with_partition_columns(table: pa.Table, part: Part) -> pa.Table:
    omitted = {name: text for name, text in part.partition if name not in table.column_names}
    if not omitted:
        return table
    for position, field in enumerate(types_of(part).schema):
        if field.name in omitted:
            text = omitted[field.name]
            cell = pa.nulls(1, field.type) if text is None else key_column(text, 1).cast(field.type)
            table = table.add_column(position, field, pa.repeat(cell[0], len(table)))
    return table


def faults_of(output: Location, listing: Listing, parts: Sequence[Part]) -> list[str | None]:
    """For each part, what is wrong with it, or None. Each is read in chunks, to its end."""

    def fault_of(part: Part) -> str | None:
        if part.name not in listing:
            return f"{part.name} is missing"
        if (size := listing[part.name]["size"]) != part.size:
            return f"{part.name} was altered: it has {size:,} bytes, not {part.size:,}"
        digest = hashlib.sha256()
        for start in range(0, size, _HASHED_BYTES):
            try:
                digest.update((output / part.name).read(start, min(start + _HASHED_BYTES, size)))
            except FileNotFoundError:
                return f"{part.name} is missing"
        if digest.hexdigest() != part.sha256:
            return f"{part.name} was altered: its SHA-256 differs"
        return None

    return output.map(fault_of, parts)
