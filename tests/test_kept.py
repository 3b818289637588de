"""Kept columns come out with their values, or the job is refused."""

from decimal import Decimal

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from silvic_ray import InputError
from silvic_ray.audit import audit
from tests.nights import Night, make_rows


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: [x], lambda x: {"inner": x}])
@pytest.mark.parametrize("shard_mb", [0.001, 8])
@pytest.mark.parametrize("large", [Decimal(10**18 + 1), 10**18 + 1])
def test_an_id_is_never_rounded_to_fit_another_files_floats(tmp_path, large, shard_mb, wrap):
    night = Night(tmp_path, files=0)
    for name, value in (("a", large), ("b", 0.5)):
        night.put(f"{name}.parquet", make_rows(1).append_column("key", pa.array([wrap(value)])))
    with pytest.raises(InputError, match="no one type holds"):
        night.run(keep="key", shard_mb=shard_mb)
    assert not (night.output / "_SUCCESS").info()


def test_an_arrow_file_as_polars_writes_it(tmp_path):
    night = Night(tmp_path, files=0)
    kept = pl.DataFrame(
        {
            "level": pl.Series(["x", None, "y"], dtype=pl.Categorical),
            "tags": [["a", "b"], None, []],
            "levels": pl.Series([["a"], ["b", "a"], None], dtype=pl.List(pl.Categorical)),
            "place": [{"city": "Oslo"}, None, {"city": None}],
        }
    )
    (tmp_path / "in").mkdir()
    pl.from_arrow(make_rows(3)).hstack(kept).write_ipc(tmp_path / "in" / "a.arrow")
    night.run(keep=kept.columns)
    assert pq.read_table(tmp_path / "out", columns=kept.columns).to_pylist() == kept.to_dicts()
    assert list(audit(str(night.output), model=None, storage={}, rows=3, shards=1, seed=0))
    group = pq.read_metadata(next((tmp_path / "out").glob("part-*"))).row_group(0)
    assert group.column(1).compression == "SNAPPY"


@pytest.mark.parametrize(
    "column",
    [pc.run_end_encode(pa.array([1, 1])), pa.array([(1, 2, 3)] * 2, pa.month_day_nano_interval())],
)
def test_a_type_that_parquet_lacks_is_refused(tmp_path, column):
    night = Night(tmp_path, files=0)
    (tmp_path / "in").mkdir()
    pa.feather.write_feather(make_rows(2).append_column("odd", column), tmp_path / "in" / "a.arrow")
    with pytest.raises(InputError, match="cannot be written"):
        night.run(keep="odd")
