"""Encode rows on the host: feature values in, byte planes of codes out."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from silvic_ray.columns.in_place import InPlaceValues
from silvic_ray.devices.codebook import Codebook, bit_lengths, round_down
from silvic_ray.kernels.cpu.encode import CHANNEL, SearchTables, encode, index_cuts
from silvic_ray.model.forest import ZERO_BAND


def _lay_out_heaps(channels: NDArray[Any], cuts: NDArray[np.float64]) -> NDArray[np.float64]:
    """The cuts of each one-byte channel, as a full binary search tree, breadth first.

    Cuts 1 to 7 go in the order 4, 2, 6, 1, 3, 5, 7, after one unused entry. This also sets each
    channel's `heap_depth` and `first_heap`.
    """
    depths = np.where(channels["plane_count"] == 1, bit_lengths(channels["cut_count"]), 0)
    sizes = 1 << depths
    channels["heap_depth"], channels["first_heap"] = depths, np.cumsum(sizes) - sizes
    owner = np.repeat(np.arange(len(channels)), sizes)
    node = np.arange(len(owner)) - channels["first_heap"][owner]
    height = depths[owner] - bit_lengths(node)
    rank = np.where(node > 0, ((2 * node + 1) << height) - sizes[owner], 0)
    # The kernel loads a whole register even for a few cuts, so the end is padded.
    return np.pad(cuts[channels["first_cut"][owner] + rank], (0, 16))


class Encoder:
    """Holds a codebook's search tables. Safe to share between threads."""

    def __init__(self, codebook: Codebook) -> None:
        self.plane_count = int(codebook.plane_starts[-1])
        channels = np.zeros(len(codebook.channels), CHANNEL)
        channels["feature"] = [channel.feature for channel in codebook.channels]
        channels["zero_band"] = [ZERO_BAND if c.zero_is_missing else -1 for c in codebook.channels]
        channels["first_plane"] = codebook.plane_starts[:-1]
        channels["plane_count"] = np.diff(codebook.plane_starts)
        channels["cut_count"] = counts = codebook.code_counts - 2
        channels["half"] = 2 * counts + 8
        # A search may start at the last cut and read up to twice as many entries as there are cuts,
        # so each channel's cuts are padded.
        room = 3 * counts + 5
        channels["first_cut"] = np.cumsum(room) - room
        channels["first_bucket"] = 2 * (np.cumsum(channels["half"]) - channels["half"])
        cuts = np.full(room.sum(), np.inf)
        for channel, first in zip(codebook.channels, channels["first_cut"] + 1):
            cuts[first : first + len(channel.cuts)] = channel.cuts
        buckets = np.zeros(2 * channels["half"].sum(), np.int32)
        index_cuts(channels, cuts, buckets)
        heaps = _lay_out_heaps(channels, cuts)
        self._tables = SearchTables(
            channels, round_down(cuts), cuts, buckets, round_down(heaps), heaps
        )

    def encode(
        self, values: InPlaceValues, start: int, count: int, planes: NDArray[np.uint8]
    ) -> None:
        """Encode `count` rows, from row `start`, into `planes[:, :count]`."""
        encode(values.columns, start, count, self._tables, planes)
