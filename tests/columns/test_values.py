"""Matching columns to features, and converting every Arrow type as the trainers do."""

import subprocess
import sys
from dataclasses import replace
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from silvic_ray import InputError
from silvic_ray.columns.binding import Binding, bind
from silvic_ray.columns.frames import as_frame
from silvic_ray.columns.levels import LevelIndex
from silvic_ray.columns.values import matrix_values, table_values, unseen_levels
from silvic_ray.devices import cpu
from silvic_ray.model.forest import Feature, InputRules
from silvic_ray.verify import reference
from tests.forests import random_forest

NAN = np.nan
NUMBER_TYPES = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
NUMBER_TYPES += ["float16", "float32", "float64", "bool"]


def binding_of(levels=None, **rules):
    return Binding((Feature("x", levels=levels),), (0,), InputRules(**rules), frozenset(), True)


def converted(column, binding=None, **options):
    binding, table = binding or binding_of(**options), pa.table({"x": column})
    (values,), bad = table_values(binding, table, binding.locate(table.schema))
    assert values.dtype in (np.float32, np.float64)
    return values, bad


def layouts(column):
    """The column without its first three rows: as a slice, in chunks and as dictionaries."""
    yield column[3:]
    yield pa.chunked_array([column[3:12], column[:0], column[12:]])
    yield pa.chunked_array([column[3:12].dictionary_encode(), column[12:].dictionary_encode()])
    yield column.dictionary_encode(null_encoding="encode")[3:]


@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize("null_share", [0, 0.3, 1])
@pytest.mark.parametrize("name", NUMBER_TYPES)
def test_numbers_are_rounded_once(name, null_share, precision):
    rng = np.random.default_rng(0)
    if "int" in name:
        numbers = np.frombuffer(rng.bytes(8 * 45), name, 45)
    else:
        numbers = rng.standard_normal(45).clip(0).astype(name)
    null = rng.random(45) < null_share
    want = np.where(null, NAN, numbers.astype(precision))[3:]
    for column in layouts(pa.array(numbers, mask=null)):
        assert_array_equal(converted(column, precision=precision)[0], want)
    assert len(converted(pa.chunked_array([], pa.from_numpy_dtype(numbers.dtype)))[0]) == 0


def test_a_wide_integer_beside_a_null_takes_no_detour_through_float64():
    values, _ = converted(pa.array([2**60 + 2**36 + 1, None]), precision="float32")
    assert_array_equal(values, [2.0**60 + 2.0**37, NAN])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_float_column_is_not_copied_or_changed(dtype):
    numbers = np.arange(100, dtype=dtype)
    values, _ = table_values(binding_of(), pa.table({"x": pa.array(numbers)[5:]}), [0])
    assert values.columns["address"] == numbers.ctypes.data
    converted(pa.array(numbers, mask=numbers > 50), missing_value=3.0)
    assert_array_equal(numbers, np.arange(100))


@pytest.mark.parametrize("make", [pa.decimal32, pa.decimal64, pa.decimal128, pa.decimal256])
def test_a_decimal_is_its_nearest_float64(make):
    decimals = [Decimal(n).scaleb(-7) for n in range(-(10**8), 10**8, 999_983)]
    values, _ = converted(pa.array([*decimals, None], make(9, 7)))
    assert_array_equal(values, [*map(float, decimals), NAN])


@pytest.mark.parametrize("scale", [-3, 0, 2, 22, 23, 30])
@pytest.mark.parametrize("largest", [2**53, 2**53 + 1, 2**63, 2**64 + 5, 2**128 + 5])
def test_decimals_at_the_limits_of_float64(scale, largest):
    digits = [0, 7, *np.random.default_rng(0).integers(2**53, size=300).tolist(), largest]
    for sign in ("", "-"):
        decimals = [Decimal(f"{sign}{n}e{-scale}") for n in digits]
        values, _ = converted(pa.array([None, *decimals, None], pa.decimal256(50, scale))[1:])
        assert_array_equal(values, [*map(float, decimals), NAN])


@pytest.mark.parametrize("missing", [None, 3.0])
@pytest.mark.parametrize("precision", ["float32", "float64"])
def test_long_columns_are_read_alike_whole_in_slices_and_by_row(precision, missing):
    rng, count = np.random.default_rng(0), 3000
    whole, null = rng.integers(-5, 5, count), rng.random(count) < 0.3
    large = np.where(np.arange(count) % 1500 == 700, 2**24 + 1, whole)
    numbers = [whole / 3, whole.astype("f4"), large, large.astype("i4"), whole > 0]
    columns = [pa.array(some, mask=null) for some in numbers]
    columns += [columns[0].dictionary_encode(), columns[3].cast(pa.decimal128(14, 2))]
    table = pa.table(columns, names=list("abcdefg"))[11:]
    rules = InputRules(precision, missing_value=missing)
    binding = Binding(tuple(map(Feature, "abcdefg")), tuple(range(7)), rules, frozenset(), True)
    want = np.array([*numbers, numbers[0], large], precision)
    want = np.where(null | (want == missing), NAN, want)[:, 11:]

    values, _ = table_values(binding, table, range(7))
    assert_array_equal(list(values), want)
    assert_array_equal(list(values[:, 515:2000][:, 2:]), want[:, 517:2000])
    for rows in (np.arange(0, 2989, 3), np.arange(0, 2989, 97), rng.integers(2989, size=50)):
        assert_array_equal(values[:, rows], want[:, rows])
    forest = random_forest(features=7)
    forest = replace(forest, threshold=rng.choice([1 / 3, 2, 2**24 + 0.5], len(forest.threshold)))
    for kernel in cpu.load(forest).kernels().values():
        assert_array_equal(kernel(values), reference.raw_scores(forest, want))


@pytest.mark.parametrize("text", [pa.binary(), pa.large_binary(), pa.binary_view()])
def test_texts_that_differ_in_one_byte(text):
    texts = [b"\0" * length for length in range(42)]
    texts += [one[:at] + b"x" + one[at + 1 :] for one in texts for at in range(len(one))]
    levels = tuple(one.decode() for one in texts[::2])
    want = [NAN if number % 2 else number // 2 for number in range(len(texts))]
    for step in (1, -1):
        values, _ = converted(pa.array([*texts[::step], None], text), levels=levels)
        assert_array_equal(values, [*want[::step], NAN])


def test_chunks_that_share_a_dictionary_look_it_up_once(monkeypatch):
    sizes, of_texts = [], LevelIndex.of_texts
    monkeypatch.setattr(LevelIndex, "of_texts", lambda s, c: sizes.append(len(c)) or of_texts(s, c))
    shared, other = (pa.array(list(letters)).dictionary_encode() for letters in ("abcb", "cb"))
    column = pa.chunked_array([shared[:2], shared[2:], other])
    assert_array_equal(converted(column, levels=("b", "c"))[0], [NAN, 0, 1, 0, 1, 0])
    assert sizes == [3, 2]


def test_decimal_objects_become_floats_unless_they_are_kept_or_huge():
    cells = [Decimal("123456789012345.6789"), None]
    frame = pd.DataFrame({"x": cells, "Kept": cells, "huge": [Decimal(2**53 + 1), None]})
    got = as_frame(frame, lambda _: range(3), ["kept"]).table.to_pydict()
    assert_array_equal(got["x"], [float(cells[0]), NAN])
    assert (got["Kept"], got["huge"]) == (cells, [2**53 + 1, None])


def test_a_column_of_the_null_type_is_missing():
    for levels in (None, ("a",)):
        values, bad = converted(pa.nulls(3), levels=levels, refuses_unseen=True)
        assert np.isnan(values).all() and not bad


@pytest.mark.parametrize("text", [pa.string(), pa.large_string(), pa.string_view()])
def test_text_levels(text):
    binding = binding_of(("pear", "", "Äpple", "NA"), refuses_unseen=True)
    texts = pa.array(["Äpple", None, "plum", "", "NA", "pear", "Pear"] * 3)
    encoded = texts.dictionary_encode()
    dictionary = pa.DictionaryArray.from_arrays(encoded.indices, encoded.dictionary.cast(text))
    for column in (texts.cast(text)[3:], dictionary[3:], *layouts(texts)):
        values, (bad,) = converted(column, binding)
        assert_array_equal(values, ([2, NAN, NAN, 1, 3, 0, NAN] * 3)[3:])
        assert bad.rows.tolist() == [3, 6, 10, 13, 17]
        assert np.flatnonzero(unseen_levels(column, values)).tolist() == bad.rows.tolist()


def test_each_dictionary_is_read_by_its_own_entries():
    binding = binding_of(("a", "b"))
    # An index under a null is arbitrary.
    indices = pa.array(np.int8([0, 1, 99]), mask=np.array([False, False, True]))
    for entries, want in [("ab", [0, 1]), ("ab", [0, 1]), ("ba", [1, 0]), ("zb", [NAN, 1])]:
        column = pa.DictionaryArray.from_arrays(indices, list(entries))
        assert_array_equal(converted(column, binding)[0], [*want, NAN])


@pytest.mark.parametrize(
    ("levels", "column", "want"),
    [
        ((30, 10, 20), pa.array([10, 0, None, 30], pa.uint8()), [1, NAN, NAN, 0]),
        ((30, 10, -1), pa.array([10.0, 10.5, NAN, -1.0]), [1, NAN, NAN, 2]),
        ((2**60 + 1, 2**60), pa.array([2**60, 2**60 + 1, 2**60 + 2]), [1, 0, NAN]),
        ((2**60 + 1, 2**60), pa.array([Decimal(2**60 + 1), Decimal(2**60 + 2)]), [0, NAN]),
        ((0.5, 2.0, 300), pa.array([0, 2, 44], pa.int8()), [NAN, 1, NAN]),
        ((True, False), pa.array([False, True, None]), [1, 0, NAN]),
        ((7, 5), pa.array([5, 9, None, 7]).dictionary_encode(), [1, NAN, NAN, 0]),
    ],
)
def test_number_levels_are_looked_up(levels, column, want):
    assert_array_equal(converted(column, levels=levels)[0], want)


def test_the_missing_value_is_compared_in_the_models_precision():
    column = pa.array([0.1, float(np.float32(0.1)), 1.0])
    assert np.isnan(converted(column, missing_value=0.1)[0]).tolist() == [True, False, False]
    values, _ = converted(column, missing_value=0.1, precision="float32")
    assert np.isnan(values).tolist() == [True, True, False]


def test_bad_cells_are_listed_by_reason():
    rules = {"precision": "float32", "refuses_missing": True, "refuses_infinite": True}
    _, bad = converted(pa.array([0, None, 1e300, NAN, -np.inf]), **rules)
    assert [(b.column, b.rows.tolist(), b.reason[:10]) for b in bad] == [
        ("x", [1, 3], "is missing"),
        ("x", [2, 4], "is infinit"),
    ]


def forest_of(*names, **changes):
    forest = random_forest(features=len(names))
    return replace(forest, features=tuple(map(Feature, names)), **changes)


def schema_of(*names):
    return pa.schema([(name, pa.float64()) for name in names])


def located(forest, names, columns=None):
    return bind(forest, schema_of(*names), columns).locate(schema_of(*names))


def test_a_matrix_of_floats_is_not_copied():
    matrix = np.zeros((5, 2), np.float32)
    assert np.shares_memory(matrix_values(forest_of("a", "b"), matrix)[0], matrix)


def test_columns_are_found_by_name():
    forest = forest_of("a_b", "c", rules=InputRules(names_lose_spaces=True))
    assert located(forest, ["id", "c", "a b"]) == [2, 1]
    assert located(forest, ["a_b", "c", "a b"], {"a b": "a b"}) == [2, 1]
    assert located(forest, ["a_b", "c"], ["c", "a_b"]) == [1, 0]
    assert located(forest, ["C", "A B", "c"]) == [1, 2]


@pytest.mark.parametrize("names", [["Ab"], ["AB"]])
def test_one_column_never_feeds_two_features_that_differ_in_case(names):
    with pytest.raises(InputError, match="which is absent"):
        located(forest_of("ab", "Ab"), names)


@pytest.mark.parametrize(
    ("names", "columns", "message"),
    [
        (["a_bb", "c"], None, r"'a_b', which is absent \(is 'a_bb' meant"),
        (["A_B", "A_b", "c"], None, "all match the feature 'a_b'"),
        (["a_b", "a b", "c"], None, "all match the feature 'a_b'"),
        (["a_b", "c", "c"], None, "all match the feature 'c'"),
        (["a_b", "c"], ["c"], "lists 1 column, but the model has 2"),
        (["a_b", "c"], {"z": "c"}, "no feature 'z'"),
        (["a_b", "c"], {"a_b": "c"}, "more than one feature"),
    ],
)
def test_unclear_columns_are_refused(names, columns, message):
    with pytest.raises(InputError, match=message):
        located(forest_of("a_b", "c", rules=InputRules(names_lose_spaces=True)), names, columns)


def test_unnamed_features_are_never_matched_by_position():
    forest = forest_of("f0", "f1", named=False)
    assert located(forest, ["f1", "id", "f0"]) == [2, 0]
    assert located(forest, ["a", "b"], ["b", "a"]) == [1, 0]
    for names in (["a", "b"], ["f0", "f1", "f2"]):
        with pytest.raises(InputError, match=r"have no names.*--features"):
            located(forest, names)


@pytest.mark.parametrize(
    ("feature", "data_type", "message"),
    [
        *(
            (Feature("x"), data_type, "needs a number")
            for data_type in (pa.string(), pa.date32(), pa.timestamp("s"), pa.list_(pa.string()))
        ),
        (Feature("x", True, ("a",)), pa.int64(), "needs text"),
        (Feature("x", True, (1,)), pa.string(), "needs a number"),
        (Feature("x", True), pa.dictionary(pa.int8(), pa.string()), "the code used in training"),
    ],
)
def test_wrong_types_are_refused(feature, data_type, message):
    forest = replace(random_forest(features=1), features=(feature,))
    with pytest.raises(InputError, match=f"column 'x'.*{message}"):
        bind(forest, pa.schema({"x": data_type}))


def test_a_feature_that_no_split_reads_may_have_any_type():
    forest = replace(random_forest(features=1), features=(Feature("x"), Feature("day")))
    table = pa.table({"day": ["Monday"], "x": [1.5]})
    binding = bind(forest, table.schema)
    values, _ = table_values(binding, table, binding.locate(table.schema))
    assert_array_equal(values, [[1.5], [NAN]])


CONVERT = """
import sys
import pyarrow as pa
from silvic_ray.columns.binding import Binding
from silvic_ray.columns.values import table_values
from silvic_ray.model.forest import Feature, InputRules

table = pa.ipc.open_file(sys.argv[1]).read_all()
levels = {"text": ("a",), "dictionary": ("a",), "level": (1,)}
features = tuple(Feature(name, levels=levels.get(name)) for name in table.schema.names)
used = tuple(range(len(features)))
binding = Binding(features, used, InputRules(refuses_unseen=True), frozenset(), True)
for rows in (table, table[:1], table[:0]):
    table_values(binding, rows, binding.locate(table.schema))
print("pandas" in sys.modules)
"""


def test_conversion_does_not_import_pandas(tmp_path):
    columns = {"float": [1.5, None], "int": [1, None], "bool": [True, None], "null": [None, None]}
    columns |= {"decimal": [Decimal(1), None], "text": ["a", None], "level": [1, None]}
    table = pa.table(columns | {"dictionary": pa.array(["b", None]).dictionary_encode()})
    with pa.ipc.new_file(tmp_path / "rows.arrow", table.schema) as writer:
        writer.write_table(pa.concat_tables([table, table]))
    command = [sys.executable, "-c", CONVERT, tmp_path / "rows.arrow"]
    assert subprocess.check_output(command, text=True).strip() == "False"
