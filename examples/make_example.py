"""Make the example's model and shards: `python examples/make_example.py`. README.md has credits."""

from pathlib import Path

import lightgbm
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn.datasets import load_breast_cancer

HERE = Path(__file__).parent
SHARD_ROWS = 200


def main() -> None:
    data = load_breast_cancer()
    names, malignant = list(data.feature_names), data.target == 0
    training = lightgbm.Dataset(data.data[::2], malignant[::2], feature_name=names)
    params = {"objective": "binary", "num_leaves": 8, "deterministic": True, "verbose": -1}
    lightgbm.train(params, training, num_boost_round=40).save_model(HERE / "model.txt")

    table = pa.table([range(len(malignant)), *data.data.T], names=["id", *names])
    (HERE / "shards").mkdir(exist_ok=True)
    for number, start in enumerate(range(0, len(table), SHARD_ROWS)):
        shard = table.slice(start, SHARD_ROWS)
        pq.write_table(shard, HERE / "shards" / f"part-{number}.parquet", compression="zstd")


if __name__ == "__main__":
    main()
