"""Print one NeuronCore's speed on paper: `python -m benchmarks.neuron_estimate [MODEL ...]`.

This times nothing. It counts cycles by AWS's formulas, and adds published times for launches and
copies. It leaves out compiling, decoding and encoding.
"""

import sys
from pathlib import Path

from silvic_ray.model import load_forest
from tests.forests import random_forest
from tests.rigs._neuron.estimate import estimate


def main(paths: list[str]) -> None:
    forests = {"500 x 63 x 50": random_forest(trees=500, leaves=63, features=50, thresholds=254)}
    forests |= {Path(path).name: load_forest(path) for path in paths}
    print(
        "| Forest | M rows/s, overlapped | M rows/s, serial | Instructions | Launches a tile "
        "| Tile rows | Host bytes a row |\n|---|---|---|---|---|---|---|"
    )
    for name, forest in forests.items():
        e = estimate(forest)
        print(
            f"| {name} | {e.overlapped_rows_per_s / 1e6:.2f} | {e.serial_rows_per_s / 1e6:.2f} "
            f"| {e.instructions:,} | {e.launches} | {e.tile_rows:,} | {e.host_bytes_per_row} |"
        )


if __name__ == "__main__":
    main(sys.argv[1:])
