"""Write a table as Parquet with each library's defaults."""

import shutil
import tempfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.files import Writer


def _by_duckdb(table: pa.Table, path: Path) -> None:
    import duckdb

    duckdb.from_arrow(table).write_parquet(str(path))


def _by_polars(table: pa.Table, path: Path) -> None:
    import polars

    polars.from_arrow(table).write_parquet(path)


@cache
def _spark() -> Any:
    from pyspark.sql import SparkSession

    # By default Spark listens on every address, and serves a web page.
    settings = {"spark.driver.bindAddress": "127.0.0.1", "spark.driver.host": "127.0.0.1"}
    settings |= {"spark.ui.enabled": "false", "spark.driver.memory": "4g"}
    return SparkSession.builder.master("local[1]").config(map=settings).getOrCreate()


def _by_spark(table: pa.Table, path: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(table, f"{folder}/rows.parquet")
        _spark().read.parquet(f"{folder}/rows.parquet").coalesce(1).write.parquet(f"{folder}/out")
        (part,) = Path(folder, "out").glob("part-*")
        shutil.move(part, path)


WRITERS: dict[str, Writer] = {"pyarrow": pq.write_table, "DuckDB": _by_duckdb, "Polars": _by_polars}
if find_spec("pyspark"):
    WRITERS["Spark"] = _by_spark
