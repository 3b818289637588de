from unittest.mock import patch

import ray

from tests.nights import MODEL
from tests.tables.lakes import Delta, assert_scored
from tests.tables.test_output import DAYS, fill


def test_a_backfill_of_two_models_starts_ray_once(tmp_path):
    lake = fill(Delta(tmp_path, tmp_path))
    options = {"model": {"a": MODEL, "b": MODEL}, "engine": "ray", "max_workers": 1}
    with patch.object(ray, "init", wraps=ray.init) as init:
        report = lake.night(1, date="2024-05-01..2024-05-02", **options)
    assert (init.call_count, report["engine"], ray.is_initialized()) == (1, "ray", False)
    for name in "ab":
        got = lake.read("scores").rename_columns({f"{name}_raw_score": "raw_score"})
        assert_scored(got, DAYS[1], DAYS[2])
