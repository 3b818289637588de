"""All features in one column, and dates as features."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline

from silvic_ray import InputError, Predictor
from silvic_ray.columns.vectors import vector_matrix
from tests.applicants import FORESTS, NUMBERS, applicants, assert_same_scores

X, Y = applicants()
MATRIX = X[NUMBERS].mask(X[NUMBERS] < 3, 0).to_numpy()
VECTOR = pa.struct(
    {
        "type": pa.int8(),
        "size": pa.int32(),
        "indices": pa.list_(pa.int32()),
        "values": pa.list_(pa.float64()),
    }
)


def spark_vectors(matrix):
    def cell(row):
        places = np.flatnonzero(row)
        sparse = {"type": 0, "size": len(row), "indices": places, "values": row[places]}
        return {"type": 1, "values": row} if row.all() else sparse

    return pa.array(map(cell, matrix), VECTOR)


COLUMNS = {
    "list": pa.array(list(MATRIX), from_pandas=True),
    "large": pa.array(MATRIX.tolist(), pa.large_list(pa.float64())),
    "fixed": pa.array(MATRIX.tolist(), pa.list_(pa.float64(), 3)),
    "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ascontiguousarray(MATRIX)),
    "spark": spark_vectors(MATRIX),
}


@pytest.mark.parametrize("has_steps", [False, True])
@pytest.mark.parametrize("kind", COLUMNS)
def test_a_vector_is_read_as_a_row_of_an_array(kind, has_steps):
    model = make_pipeline(*[SimpleImputer()] * has_steps, FORESTS["xgboost"]()).fit(MATRIX, Y)
    column = pa.chunked_array([COLUMNS[kind][5:100], COLUMNS[kind][100:]])
    predictor = Predictor(model, features="vector", verify_rate=1)
    assert_same_scores(
        predictor.predict(pa.table({"vector": column})), model.predict_proba(MATRIX[5:])
    )


def test_a_wrong_vector_is_a_bad_row():
    lists = pa.chunked_array([[[1, 2], None, [3], [4, None], [5, 6, 7]]])
    matrix, (bad,) = vector_matrix(lists, "v", 2)
    assert bad.rows.tolist() == [1, 2, 4]
    np.testing.assert_array_equal(matrix[[0, 3]], [[1, 2], [4, np.nan]])
    cells = [
        {"type": 0, "size": size, "indices": indices, "values": [7.0]}
        for size, indices in ((2, [1]), (3, [1]), (2, [2]), (2, [-1]), (2, [0, 1]), (2, [0]))
    ]
    vectors = pa.array([*cells, None, {"type": 1, "values": [1.0]}], VECTOR)
    matrix, (bad,) = vector_matrix(pa.chunked_array([vectors]), "v", 2)
    assert bad.rows.tolist() == [1, 2, 3, 4, 6, 7]
    assert matrix[[0, 5]].tolist() == [[0, 7], [7, 0]]


def days(unit):
    return (pd.Timestamp("2025-01-01") + pd.to_timedelta(X.age * 9, "D")).dt.as_unit(unit)


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_thresholds_show_the_unit_of_time(unit):
    rows = days(unit).to_frame("day")
    model = FORESTS["forest"]().fit(rows, Y)
    predictor, column = Predictor(model, verify_rate=1), pa.array(rows.day)
    for kind in (pa.date32(), pa.timestamp("ms", "Asia/Tokyo"), pa.timestamp("ns")):
        got = predictor.predict(pa.table({"day": column.cast(kind)}))
        assert_same_scores(got, model.predict_proba(rows))
    with pytest.raises(InputError, match="row 2: column 'day' is missing"):
        predictor.predict(rows.mask(rows.index.to_frame(name="day") == 2))


@pytest.mark.parametrize("form", ["%j", "%Y%m%d", "%Y%m%d%H", "%Y%m%d%H%M%S"])
def test_other_numbers_for_dates_are_not_taken_for_counts(form):
    model = FORESTS["forest"]().fit(days("s").dt.strftime(form).astype(int).to_frame("day"), Y)
    with pytest.raises(InputError, match="it records no unit of time"):
        Predictor(model).predict(days("s").to_frame("day"))
