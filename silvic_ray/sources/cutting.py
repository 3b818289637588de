"""Cut files into pieces, from sizes alone."""

from collections.abc import Sequence

from silvic_ray.sources.formats.detect import can_split
from silvic_ray.sources.pieces import InputFile, Piece

_LEAST_SHARD_BYTES = 8 << 20
MOST_SHARD_BYTES = 256 << 20


def shard_bytes(input_bytes: int, shard_mb: float | None) -> int:
    """The size of a shard.

    By default it is small enough to share a small input among many cores, and large enough to hide
    fixed costs.
    """
    if shard_mb is not None:
        return int(shard_mb * 2**20)
    return min(max(input_bytes // 64, _LEAST_SHARD_BYTES), MOST_SHARD_BYTES)


def cut_files(files: Sequence[InputFile], shard_mb: float | None) -> list[Piece]:
    """A file's pieces depend on that file alone, so they stay reusable when others change."""
    pieces = []
    for file in files:
        count = file.size // shard_bytes(16 * file.size, shard_mb)
        count = count if count > 1 and can_split(file.uri) else 1
        pieces += [Piece(file, index, count) for index in range(count)]
    return pieces
