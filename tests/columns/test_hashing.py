"""Rows are told apart by their hashes, however they are chunked or sliced."""

import pyarrow as pa
import pytest

from silvic_ray.columns.hashing import row_hashes

PAIR = pa.struct({"a": pa.int64(), "b": pa.int64()})
COLUMNS = {
    "lists": pa.array([[1, 2], [2, 1], [1], [], None, [None], [0], [0, 0]]),
    "lists of lists": pa.array([[[1], [2]], [[1, 2], []], [[1, 2]], None]),
    "fixed lists": pa.array([[1, 2], None, [2, 1], [None, None]], pa.list_(pa.int8(), 2)),
    "structs": pa.array([(1, 2), (2, 1), None, (None, None)], PAIR),
    "maps": pa.array([{"a": 1, "b": 2}, {"a": 2, "b": 1}, None, {}], pa.map_("string", "int8")),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_different_nested_cells_have_different_hashes(name):
    table = pa.table({"cells": COLUMNS[name]})
    hashes = row_hashes(table).tolist()
    assert len(set(hashes)) == len(table)
    sliced = pa.concat_tables(table.slice(row, 1) for row in range(len(table)))
    assert row_hashes(sliced).tolist() == hashes


def test_a_hash_depends_on_which_cells_share_a_row():
    first, second = (row_hashes(pa.table({"a": [1, 2], "b": b})) for b in ([1, 2], [2, 1]))
    assert len({*first, *second}) == 4
