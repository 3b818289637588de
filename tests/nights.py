"""A small nightly job to run and break: its model, its input, and the scores that it must give."""

import hashlib
import io
import json
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import silvic_ray
from silvic_ray.model import load_forest
from silvic_ray.storage import Location
from silvic_ray.verify import reference
from tests.forests import assert_same_bits

ROOT = Path(__file__).parents[1]
MODEL = ROOT / "examples" / "model.txt"
PATIENCE_S = 120


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return result


@cache
def example_forest():
    return load_forest(MODEL)


@cache
def example_rows():
    return pq.read_table(ROOT / "examples" / "shards").drop_columns("id")


def make_rows(count, first_id=0, seed=0):
    """Each column is drawn from the example's, and one has nulls."""
    rng, example = np.random.default_rng([seed, first_id]), example_rows()
    columns = {name: rng.choice(example[name], count) for name in example.column_names}
    columns["worst area"] = pa.array(columns["worst area"], mask=rng.random(count) < 0.1)
    return pa.table({"id": np.arange(first_id, first_id + count), **columns})


def raw_scores(rows, iterations=None):
    forest = example_forest().first_rounds(iterations) if iterations else example_forest()
    values = [rows[name].to_numpy() for name in example_rows().column_names]
    return reference.raw_scores(forest, values)


def forge_last_part(output, content):
    """Replace the last part with a table or bytes, and fix its size and digest in the manifest."""
    part, manifest = (
        max(output.glob("*.parquet")),
        json.loads((output / "_manifest.json").read_text()),
    )
    part.write_bytes(content) if isinstance(content, bytes) else pq.write_table(content, part)
    data = part.read_bytes()
    forged = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    manifest["shards"][-1]["parts"][-1] |= forged
    (output / "_manifest.json").write_text(json.dumps(manifest))


class Night:
    """Each input file is a shard of its own. `root` is a path or a URI."""

    def __init__(self, root, files=4, rows=300):
        self.root = Location.parse(root)
        self.input, self.output = self.root / "in", self.root / "out"
        self.tables = {}
        for number in range(files):
            self.put(f"{number}.parquet", make_rows(rows, number * rows))

    def put(self, name, table, **options):
        sink = io.BytesIO()
        pq.write_table(table, sink, **options)
        (self.input / name).write(sink.getvalue())
        self.tables[name] = table

    def drop(self, name):
        (self.input / name).remove()
        self.tables.pop(name, None)

    def options(self, **changes):
        return {
            "model": str(MODEL),
            "input": str(self.input),
            "output": str(self.output),
            "keep": "id",
            "outputs": "score,raw_score",
            "device": "cpu",
            "engine": "inline",
            "shard_mb": 0.05,
        } | changes

    def run(self, **changes):
        return silvic_ray.score(**self.options(**changes))

    def flags(self, **changes):
        return [
            f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
            for name, value in self.options(**changes).items()
            if value is not None
        ]

    def start(self, before=(), env=None, **changes):
        command = [*before, sys.executable, ROOT / "jobs" / "score.py", *self.flags(**changes)]
        return subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=env
        )

    def names(self):
        return sorted(self.output.files())

    def json(self, name):
        return json.loads((self.output / name).read())

    def read(self):
        """As a reader that takes every Parquet file below the folder would."""
        parts = [(self.output / n).read() for n in self.names() if n.endswith(".parquet")]
        return pa.concat_tables(pq.read_table(pa.BufferReader(part)) for part in parts)

    def expected(self, iterations=None):
        columns = ["id", *example_rows().column_names]
        rows = pa.concat_tables(
            (table.select(columns) for table in self.tables.values()), promote_options="permissive"
        )
        rows = rows.sort_by("id")
        return rows["id"].to_pylist(), raw_scores(rows, iterations)

    def assert_exact(self, **how):
        """Every row is there once and in order, with the reference's bits."""
        ids, raw = self.expected(**how)
        got = self.read()
        in_order = [self.tables[name]["id"].to_pylist() for name in sorted(self.tables)]
        assert got["id"].to_pylist() == [row for some in in_order for row in some]
        got = got.sort_by("id")
        assert got["id"].to_pylist() == ids
        assert_same_bits(got["raw_score"].to_numpy(), raw[:, 0])
        assert_same_bits(got["score"].to_numpy(), example_forest().link(raw)[:, 0].astype("f4"))
        assert self.json("_report.json")["rows"] == self.json("_manifest.json")["rows"] == len(ids)
        assert "_SUCCESS" in self.names()
        assert "_failure.json" not in self.names()

    def assert_nothing_published(self):
        assert [n for n in self.names() if n == "_SUCCESS" or n.endswith(".parquet")] == []
