"""Output of every released format version still opens. Each folder is the example, scored."""

import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import silvic_ray
from silvic_ray.audit import audit
from tests.nights import MODEL

VERSIONS = sorted((Path(__file__).parent / "stored").iterdir())


@pytest.mark.parametrize("stored", VERSIONS, ids=lambda path: path.name)
def test_it_is_audited_compared_with_and_replaced(stored, tmp_path):
    checks = audit(str(stored), model=str(MODEL), storage={}, rows=1, shards=1, seed=0)
    assert "none missing" in next(checks)
    assert "is the one that made these scores" in next(checks)

    output = shutil.copytree(stored, tmp_path / "scores")
    job = {
        "model": MODEL,
        "input": MODEL.parent / "shards",
        "keep": "id",
        "outputs": "score,raw_score",
    }
    report = silvic_ray.score(**job, output=output, baseline=stored, overwrite=True)
    assert max(report["drift"]["features"].values()) == 0
    assert pq.read_table(output)["raw_score"] == pq.read_table(stored)["raw_score"]
