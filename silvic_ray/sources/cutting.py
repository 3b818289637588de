"""Cut files into pieces, from sizes alone."""

from collections.abc import Sequence

from silvic_ray.sources.formats.detect import can_split
from silvic_ray.sources.pieces import InputFile, Piece

_LEAST_SHARD_BYTES = 8 << 20
MOST_SHARD_BYTES = 256 << 20
_WANTED_SHARDS_PER_INPUT = 64
_WANTED_PIECES_PER_FILE = 4


def shard_bytes(input_bytes: int, shard_mb: float | None) -> int:
    """The size of a shard.

    By default it is small enough to share a small input among many cores, and large enough to hide
    fixed costs.
    """
    return _bytes_within_limits(input_bytes // _WANTED_SHARDS_PER_INPUT, shard_mb)


def cut_files(files: Sequence[InputFile], shard_mb: float | None) -> list[Piece]:
    """Cut each file on its own, so that its pieces stay reusable when other files change."""
    pieces = []
    for file in files:
        count = file.size // _bytes_within_limits(file.size // _WANTED_PIECES_PER_FILE, shard_mb)
        if count <= 1 or not can_split(file.uri):
            count = 1
        pieces += [Piece(file, index, count) for index in range(count)]
    return pieces


def _bytes_within_limits(preferred_bytes: int, shard_mb: float | None) -> int:
    if shard_mb is not None:
        return int(shard_mb * 2**20)
    return min(max(preferred_bytes, _LEAST_SHARD_BYTES), MOST_SHARD_BYTES)
