"""Nights of customers with missing values and unseen categories, and a model for them."""

from functools import cache

import lightgbm
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import silvic_ray

PLANS = ["basic", "family", "plus"]


def night(rows=3000, seed=1, **changed):
    """Rows with missing values, unseen plans and unseen store codes."""
    rng = np.random.default_rng(seed)
    columns = {
        "id": [f"customer-{seed}-{row}" for row in range(rows)],
        "spend": rng.lognormal(3, 0.5, rows),
        "age": np.where(rng.random(rows) < 0.2, np.nan, rng.normal(40, 12, rows)),
        "plan": rng.choice([*PLANS, "trial", None], rows, p=[0.4, 0.3, 0.2, 0.06, 0.04]).tolist(),
        "store": rng.integers(0, 6, rows),
    }
    return pa.table(columns | changed)


@cache
def booster(classes=2):
    frame = night(seed=0).drop_columns("id").to_pandas().query("plan in @PLANS and store < 5")
    frame["plan"] = frame["plan"].astype("category")
    signal = frame.spend / 10 + frame.age.fillna(30) / 12 + frame.plan.cat.codes + frame.store % 2
    labels = (signal.rank(pct=True) * (classes - 1e-9)).astype(int)
    settings = {"objective": "multiclass", "num_class": classes} if classes > 2 else {}
    data = lightgbm.Dataset(frame, labels, categorical_feature=["plan", "store"])
    return lightgbm.train(
        {"objective": "binary", "verbose": -1, "num_threads": 1} | settings, data, 8
    )


def write_input(folder, table, files=1):
    folder.mkdir(parents=True, exist_ok=True)
    size = -(-len(table) // files)
    for number in range(files):
        pq.write_table(table.slice(number * size, size), folder / f"{number}.parquet")
    return folder


def run(folder, table=None, files=1, **options):
    """Score `table` from `folder/in` to `folder/out`, with one shard for each file."""
    if table is not None:
        write_input(folder / "in", table, files)
    # Any smaller and the planner cuts files into pieces; twice this and it joins them.
    shard_mb = max(file.stat().st_size / 2**20 for file in (folder / "in").iterdir()) + 0.001
    defaults = {"model": booster(), "engine": "inline", "device": "cpu", "shard_mb": shard_mb}
    return silvic_ray.score(input=folder / "in", output=folder / "out", **defaults | options)


def saved_model(folder, classes=2):
    booster(classes).save_model(folder / "model.txt")
    return folder / "model.txt"
