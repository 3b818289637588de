"""Input files for whole jobs, made once and kept in CACHE."""

import json
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks.workloads import CACHE, Workload

_DISTINCT_FILES = 4
_GROUP_ROWS = 250_000
# File systems limit the links to one file.
_MOST_LINKS = 10_000
_LEVELS = [f"category {code}" for code in range(200)]

Writer = Callable[[pa.Table, Path], Any]


def write_parquet(table: pa.Table, path: Path, **options: Any) -> None:
    pq.write_table(table, path, row_group_size=_GROUP_ROWS, **{"use_dictionary": False} | options)


def write_ipc(table: pa.Table, path: Path) -> None:
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write_table(table, _GROUP_ROWS)


def write_csv(table: pa.Table, path: Path) -> None:
    pyarrow.csv.write_csv(table, path)


def write_with_nulls_and_text(workload: Workload, table: pa.Table, path: Path) -> None:
    """As a warehouse would: nulls for NaN, names for codes, a text id, dictionaries and zstd."""
    columns = [pa.array(column.to_numpy(), from_pandas=True) for column in table.columns]
    for index in range(workload.features - workload.categorical, workload.features):
        columns[index] = pa.array(_LEVELS).take(columns[index].cast(pa.int32()))
    columns[-1] = columns[-1].cast(pa.string())
    write_parquet(
        pa.table(columns, table.column_names), path, compression="zstd", use_dictionary=True
    )


def model_for_text(workload: Workload) -> Path:
    """The workload's model, as if it had been trained on pandas categories."""
    path = CACHE / f"{workload.name}-text.txt"
    levels = "pandas_categorical:" + json.dumps([_LEVELS] * workload.categorical)
    path.write_text(workload.model_file.read_text().replace("pandas_categorical:null", levels))
    return path


def input_table(workload: Workload, rows: int, number: int = 0) -> pa.Table:
    table = workload.input_table(rows, seed=number + 1)
    return table.append_column("id", pa.array(np.arange(rows) + number * rows))


def input_folder(
    workload: Workload, files: int, rows: int, write: Writer = write_parquet, kind: str = "parquet"
) -> Path:
    """`files` files of `rows` rows. Past the first few they are hard links, to spare the disk."""
    folder = CACHE / f"{workload.name}-{files}x{rows}-{kind}"
    if not (folder / "_SUCCESS").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        paths = [folder / f"{number:06d}.{kind}" for number in range(files)]
        for number, path in enumerate(paths):
            if number % _MOST_LINKS < _DISTINCT_FILES:
                write(input_table(workload, rows, number), path)
            else:
                path.hardlink_to(paths[number - _DISTINCT_FILES])
        (folder / "_SUCCESS").touch()
    return folder


def data_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("[0-9]*"))


@contextmanager
def scratch_folder() -> Iterator[Path]:
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        yield Path(folder)


@contextmanager
def bucket_of(folder: Path, options: Mapping[str, Any]) -> Iterator[str]:
    """A new bucket, with the folder's files under `rows`."""
    store, name = fsspec.filesystem("s3", **options), f"silvic-{uuid.uuid4().hex[:12]}"
    store.mkdir(name)
    try:
        store.put(list(map(str, data_files(folder))), f"{name}/rows/")
        yield f"s3://{name}"
    finally:
        store.invalidate_cache()
        store.rm(name, recursive=True)
