"""Real Delta and Iceberg tables behind one interface. Only their own libraries touch them."""

import os

import deltalake
import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg.catalog import load_catalog

import silvic_ray
from tests.forests import assert_same_bits
from tests.nights import MODEL, make_rows, raw_scores


def day_of_rows(day, count=100, first_id=None):
    """Rows of one day of May 2024, in two regions."""
    rows = make_rows(count, 1000 * day if first_id is None else first_id)
    rows = rows.rename_columns([name.replace(" ", "_") for name in rows.column_names])
    rows = rows.append_column(
        "day", pa.repeat(pa.scalar(f"2024-05-{day:02}").cast("date32"), count)
    )
    return rows.append_column("region", pa.array(np.resize(["north", "São Paulo/%20"], count)))


def assert_scored(got, *inputs):
    """Every row is there once, with the reference's bits."""
    rows, got = pa.concat_tables(inputs).sort_by("id"), got.sort_by("id")
    assert got["id"].to_pylist() == rows["id"].to_pylist()
    spaced = rows.rename_columns([name.replace("_", " ") for name in rows.column_names])
    assert_same_bits(got["raw_score"].to_numpy(), raw_scores(spaced)[:, 0])
    for name in {"day", "region"} & set(got.column_names):
        assert got[name].cast(rows[name].type).to_pylist() == rows[name].to_pylist()


class Lake:
    def __init__(self, folder, root, endpoint=None):
        self.folder, self.root, self.endpoint = folder, str(root), endpoint

    def options(self, **changes):
        return {
            "model": str(MODEL),
            "input": self.uri("features"),
            "output": self.uri("scores"),
            "output_format": self.format,
            "keep": "id,day,region",
            "outputs": "raw_score",
            "device": "cpu",
            "engine": "inline",
            "shard_mb": 0.001,
            "storage": self.storage,
        } | changes

    def score(self, **changes):
        return silvic_ray.score(**self.options(**changes))

    def night(self, day, **changes):
        dated = {"where": "day = '{date}'", "date": f"2024-05-{day:02}", "partition_by": "day"}
        return self.score(**dated | changes)

    def flags(self):
        """What a command needs to find the tables."""
        lines = [f'"{key}" = "{value}"' for key, value in self.storage.get("iceberg", {}).items()]
        (self.folder / "job.toml").write_text("\n".join(["[storage.iceberg]", *lines]))
        return ["--config", self.folder / "job.toml"]


class Delta(Lake):
    format, storage = "delta", {}

    def uri(self, name):
        return f"{self.root}/{name}"

    @property
    def _access(self):
        return self.endpoint and {"aws_endpoint_url": self.endpoint, "aws_allow_http": "true"}

    def table(self, name, version=None):
        return deltalake.DeltaTable(self.uri(name), version, storage_options=self._access)

    def append(self, name, rows, partition_by=None, **options):
        options |= {"partition_by": partition_by, "storage_options": self._access}
        deltalake.write_deltalake(self.uri(name), rows, mode="append", **options)

    def add_column(self, name, field):
        fields = deltalake.Schema.from_arrow(pa.schema([field])).fields
        self.table(name).alter.add_columns(fields)

    def delete(self, name, condition):
        self.table(name).delete(condition)

    def compact(self, name):
        self.table(name).optimize.compact()
        self.table(name).vacuum(0, dry_run=False, enforce_retention_duration=False, full=True)

    def version(self, name):
        return self.table(name).version()

    def notes(self, name):
        return next(iter(self.table(name).history(1)))

    def read(self, name, version=None):
        if self.endpoint:  # A query keeps the GIL, which the test's S3 server needs.
            return self.table(name, version).to_pyarrow_dataset().to_table()
        query = deltalake.QueryBuilder().register("t", self.table(name, version))
        rows = pa.table(query.execute("select * from t").read_all())
        return pl.from_arrow(rows).to_arrow()

    def read_by_others(self, name):
        yield pl.read_delta(self.uri(name), storage_options=self._access).to_arrow()
        yield duckdb.from_arrow(self.table(name).to_pyarrow_dataset()).to_arrow_table()


class Iceberg(Lake):
    format = "iceberg"

    def __init__(self, folder, root, endpoint=None):
        super().__init__(folder, root, endpoint)
        warehouse = self.root if endpoint else f"file://{root}"
        settings = {"uri": f"sqlite:///{folder}/catalog.db", "warehouse": warehouse}
        if endpoint:
            settings |= {"s3.endpoint": endpoint, "s3.region": os.environ["AWS_DEFAULT_REGION"]}
        self.storage, self._catalog = {"iceberg": settings}, load_catalog("lake", **settings)
        self._catalog.create_namespace_if_not_exists("db")

    def uri(self, name):
        return f"iceberg://lake/db.{name}"

    def table(self, name):
        return self._catalog.load_table(f"db.{name}")

    def append(self, name, rows, partition_by=None):
        if not self._catalog.table_exists(f"db.{name}"):
            with self._catalog.create_table(f"db.{name}", rows.schema).update_spec() as spec:
                for column in partition_by or ():
                    spec.add_identity(column)
        self.table(name).append(rows)

    def add_column(self, name, field):
        with self.table(name).update_schema() as schema:
            schema.union_by_name(pa.schema([field]))

    def delete(self, name, condition):
        self.table(name).delete(condition)

    def compact(self, name):
        table = self.table(name)
        old = [task.file.file_path for task in table.scan().plan_files()]
        table.overwrite(table.scan().to_arrow())
        for path in old:
            table.io.delete(path)

    def version(self, name):
        return self.table(name).metadata.current_snapshot_id

    def notes(self, name):
        return self.table(name).current_snapshot().summary.additional_properties

    def read(self, name, version=None):
        return self.table(name).scan(snapshot_id=version).to_arrow()

    def read_by_others(self, name):
        yield pl.scan_iceberg(self.table(name)).collect().to_arrow()
        yield self.table(name).scan().to_duckdb("t").table("t").to_arrow_table()


def without(rows, ids):
    return rows.filter(pc.invert(pc.is_in(rows["id"], pa.array(ids))))
