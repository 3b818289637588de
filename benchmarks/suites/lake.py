"""The lake, in each writer's files and as each library's table, beside the best assembly of peers.

That assembly is Polars feeding the fastest library. Its time is the sum of those two, each spread
perfectly over the cores. It is not charged for converting the rows, so a real one would be slower.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import polars
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.distant import Distant
from benchmarks.files import Writer, data_files, input_folder, scratch_folder, write_csv
from benchmarks.jobs import lightgbm_loader, read_files, time_job, time_ray_data
from benchmarks.lake import LAKE, Lake, fresh_lake
from benchmarks.measure import Result, cpu_seconds_of, race, seconds_of
from benchmarks.peers import load_peers
from benchmarks.suites.forests import ROWS, against_peers
from benchmarks.writers import WRITERS
from silvic_ray import Predictor, score_dataset
from silvic_ray.engines.ray.session import ray_session
from silvic_ray.machine import usable_cores

_FILES, _FILE_ROWS = 32, 250_000
# Enough for a tiny job to verify the minimum number of rows that every job verifies.
_TINY_ROWS = 1500
_SMALL_FILES, _SMALL_FILE_ROWS = 1600, 2500
_SLOW_FILES, _PEER_FILE_ROWS = 8, 20_000


def _with_unused_columns(table: pa.Table, path: Path) -> None:
    for number, name in enumerate(table.column_names):
        table = table.add_column(2 * number, f"unused {name}", table[name])
    pq.write_table(table, path)


_LAYOUTS: dict[str, tuple[int, int, Writer]] = {
    "pyarrow": (_FILES, _FILE_ROWS, pq.write_table),
    "half unused": (_FILES, _FILE_ROWS, _with_unused_columns),
    "groups of 10,000": (_FILES, _FILE_ROWS, partial(pq.write_table, row_group_size=10_000)),
    "1 MB files": (_SMALL_FILES, _SMALL_FILE_ROWS, pq.write_table),
}


def _read_by_polars(path: Path) -> None:
    scan = polars.scan_csv if path.suffix == ".csv" else polars.scan_parquet
    for _ in scan(path).collect_batches(chunk_size=32_768):
        pass


def _once_started(seconds: Callable[[Path], float], source: Path, less: Path) -> float:
    """Seconds for each row that `source` has beyond those of `less`.

    On Ray, `less` must be large enough to start every actor.
    """
    less_s = min(seconds(less) for _ in range(2))
    return (seconds(source) - less_s) / (_row_count(source) - _row_count(less))


def _row_count(folder: Path) -> int:
    files = data_files(folder)
    is_csv = files[0].suffix == ".csv"
    return len(files) * (_FILE_ROWS if is_csv else pq.read_metadata(files[0]).num_rows)


def _tables(table: pa.Table) -> dict[str, object]:
    frame = table.to_pandas()
    decimals = [field.name for field in table.schema if pa.types.is_decimal(field.type)]
    return {
        "Arrow": table,
        "Polars": polars.from_arrow(table),
        "pandas": frame.astype(dict.fromkeys(decimals, float)),
        "pandas with Decimal objects": frame,
    }


class _Races:
    """Each public method yields the cases whose names contain `only`. Times are seconds per row."""

    def __init__(self, lake: Lake, only: str) -> None:
        self._lake, self._only = lake, only
        self._predictor, self._table = Predictor(lake.model_file, threads=1), lake.input_table(ROWS)
        matrix = lake.matrix(self._table)
        peers = load_peers(lake.model_file)
        self._float32_s, self._peers = against_peers(self._predictor, matrix, matrix, peers)
        # The table's values need float64, so a float64 matrix gives the least time for the table.
        self._kernel = partial(self._predictor.predict, matrix.astype("f8", order="F"))
        self._kernel_s = race({"": self._kernel})[""] / ROWS
        self._library = min(self._peers, key=self._peers.__getitem__)
        self._tiny = input_folder(lake, usable_cores(), _TINY_ROWS, pq.write_table)

    def in_memory(self) -> Iterator[Result]:
        yield Result(f"{self._lake.name}, a float32 matrix", self._float32_s, self._peers)
        predict = self._predictor.predict
        for name, rows in _tables(self._table).items():
            if self._only in (case := f"{self._lake.name}, `Predictor` on {name}"):
                times = race({name: partial(predict, rows), "": self._kernel})
                peers = {self._library: self._peers[self._library], "our kernel": times[""] / ROWS}
                yield Result(case, times[name] / ROWS, peers, rival=self._library)

    def jobs(self, engine: str, writers: dict[str, Writer]) -> Iterator[Result]:
        for name, write in writers.items():
            if self._only in (case := f"{self._lake.name}, {name}, {engine}"):
                count, kind = (_SLOW_FILES, "csv") if name == "CSV" else (_FILES, f"{name}.parquet")
                folder = partial(input_folder, self._lake, rows=_FILE_ROWS, write=write, kind=kind)
                source = folder(count)
                reads = [
                    cpu_seconds_of(partial(_read_by_polars, p)) for p in data_files(source)[:4]
                ]
                rival, read_s = f"Polars + {self._library}", min(reads) / _FILE_ROWS
                others = {rival: self._peers[self._library], "Polars + our kernel": self._kernel_s}
                totals = {peer: (read_s + s) / usable_cores() for peer, s in others.items()}
                less = folder(count // 4) if engine == "ray" else self._tiny
                ours = _once_started(partial(self._job, engine, ""), source, less)
                yield Result(case, ours, totals, rival=rival)

    def from_a_store(self) -> Iterator[Result]:
        for name, (count, rows, write) in _LAYOUTS.items():
            if self._only in (case := f"from a store, {name}"):
                source = input_folder(self._lake, count, rows, write, f"{name}.parquet")
                distant_s, disk_s = (
                    _once_started(partial(self._job, "inline", start), source, self._tiny)
                    for start in (f"{Distant.protocol}://", "")
                )
                yield Result(case, distant_s, {"the same job from disk": disk_s})

    def on_ray_data(self) -> Iterator[Result]:
        def timed(seconds: Callable[[Path], float], count: int, rows: int = _FILE_ROWS) -> float:
            folder = partial(input_folder, self._lake, rows=rows, write=pq.write_table)
            return _once_started(seconds, folder(count), folder(count // 4))

        if self._only in (case := "`score_dataset`"):
            floor_s = timed(_pass_through, _FILES) + self._kernel_s / usable_cores()
            yield Result(case, timed(self._dataset, _FILES), {"Ray Data + our kernel": floor_s})
        if self._only in (case := "lake, pyarrow, ray"):
            peer_s = timed(self._lightgbm, 2 * _SLOW_FILES, _PEER_FILE_ROWS)
            ours = timed(partial(self._job, "ray", ""), _FILES)
            yield Result(case, ours, {"Ray Data + LightGBM": peer_s})

    def _job(self, engine: str, uri_start: str, source: Path) -> float:
        return time_job(self._lake.model_file, f"{uri_start}{source}", engine=engine)[0]

    def _dataset(self, source: Path) -> float:
        rows = read_files(data_files(source))
        return _time_writing(score_dataset(rows, model=self._lake.model_file, keep=["id"]))

    def _lightgbm(self, source: Path) -> float:
        load, files = lightgbm_loader(self._lake.model_file), data_files(source)
        return time_ray_data(load, self._lake, files, usable_cores(), _PEER_FILE_ROWS)


class _KeepId:
    def __call__(self, block: pa.Table) -> pa.Table:
        return block.select(["id"])


def _pass_through(source: Path) -> float:
    import ray.data

    pool = ray.data.ActorPoolStrategy(min_size=1, max_size=usable_cores())
    options = {"batch_format": "pyarrow", "batch_size": None, "compute": pool, "num_cpus": 0}
    return _time_writing(read_files(data_files(source)).map_batches(_KeepId, **options))


def _time_writing(dataset: Any) -> float:
    with scratch_folder() as output:
        return seconds_of(partial(dataset.write_parquet, str(output)))


def run(only: str, seed: int) -> Iterator[Result]:
    races = _Races(LAKE, only)
    yield from races.in_memory()
    yield from races.jobs("inline", WRITERS | {"CSV": write_csv})
    yield from races.from_a_store()
    with ray_session():
        yield from races.jobs("ray", WRITERS)
        yield from races.on_ray_data()
    if only in (fresh := fresh_lake(seed)).name:
        races = _Races(fresh, only)
        yield from races.in_memory()
        yield from races.jobs("inline", {"DuckDB": WRITERS["DuckDB"]})
