"""CSV as people save it scores as a clean file does, or is refused with its cause."""

import csv
import json
import subprocess
import sys
import unicodedata
import uuid
from dataclasses import replace

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import silvic_ray
from silvic_ray import InputError
from silvic_ray.columns.batches import batch_features
from silvic_ray.columns.binding import name_columns
from silvic_ray.model.forest import Feature
from silvic_ray.storage import Location
from tests.forests import assert_same_bits, random_forest
from tests.people import COMPRESS, assert_scores, people, put, read_batches, score

ROWS = people()


def saved(rows=ROWS, **options):
    return rows.to_csv(**{"index": False} | options)


def with_cell(value, column="net income", row=3, rows=ROWS, **options):
    rows = rows.astype({column: object})
    rows.loc[row, column] = value
    return saved(rows, **options)


CLEAN = saved()
HEADER, BODY = CLEAN.split("\n", 1)
SAME = {
    "bom and crlf": "\ufeff" + saved(lineterminator="\r\n"),
    "cr": saved(lineterminator="\r"),
    "utf-16": saved(sep="\t").encode("utf-16"),
    "no last newline": CLEAN.rstrip(),
    "semicolons": saved(sep=";"),
    "decimal commas": saved(ROWS.assign(**{"price, net": 1.5}), sep=";", decimal=","),
    "quoted decimal commas": saved(decimal=","),
    "pipes": saved(sep="|"),
    "all quoted": saved(quoting=csv.QUOTE_ALL),
    **{f"missing as {word}": saved(na_rep=word) for word in ("NA", "NaN", "null", " n/A ", " ")},
    "booleans": CLEAN.replace("True", "TRUE").replace("False", " false"),
    "header": ' ID,AGE ,"Net\nIncome", Member,CITY\n' + BODY,
    "padded": saved(sep=";").replace(";", "; "),
    "spaces round numbers": saved(float_format=lambda number: f"  {number:.17e} "),
    "spaces round a category": CLEAN.replace("New York", " New York "),
    "NULs after a category": CLEAN.replace("New York", "New York\0\0"),
    "minus sign": CLEAN.replace(",-", ",\N{MINUS SIGN}"),
    "accents apart": unicodedata.normalize("NFD", CLEAN),
    "blank lines": f"\n{HEADER}\n\n  \n,,,,\n{BODY}\n,,\n,,,,\n",
    "title": 'sep=;\n"Members by age,\nand city";;;;\nYear;2024;;;\n\n' + saved(sep=";"),
    "quoted newlines": saved(ROWS.assign(note='a "b"\r\n1,2,3,4,5,6\n')),
    "stray quote in a cell": CLEAN.replace("\n", ',5" nail\n'),
    "pandas index": saved(index=True),
    "trailing delimiters": CLEAN.replace("\n", ",,\n"),
    "latin-1 in an unused column": CLEAN.encode().replace(b"\n", b",caf\xe9\n"),
}


@pytest.mark.parametrize("name", SAME)
def test_an_ordinary_file_scores_as_a_clean_one(tmp_path, name):
    assert_scores(score(put(tmp_path / "a.csv", SAME[name]), tmp_path / "out"), ROWS)


WHOLE = ROWS.assign(**{"net income": 5})
NOTED = saved(ROWS.assign(note="x"))
REFUSED = {
    "row 3: column 'net_income' holds 'about 5', which is not a number": with_cell("about 5"),
    "row 3: .*'1,234', where ',' could mark decimals or thousands": with_cell("1,234"),
    "'1.234', where '.' could mark": with_cell("1.234", rows=WHOLE, sep=";"),
    "'1,234', where ',' could mark": with_cell("1,234", rows=WHOLE, sep=";"),
    "'1.250', where '.' could mark": saved(sep=";", decimal=",") + "x;1.250;1;1;NA\n",
    "'1,5', but the decimal mark here is '.'": with_cell("1,5", sep=";"),
    "'1,234.5', which has thousands separators": with_cell("1,234.5"),
    "'new york', which may be .* the model's 'New York'": with_cell("new york", "city"),
    "5 cells, but the row '9,1,2' near line 62 has 3": CLEAN + "9,1,2\n",
    "near line 2 has 6": f"{HEADER}\n9,1,2,5,true,NA\n{BODY}",
    "quote in the row at line 2 is not closed": NOTED.replace(",x\n", ',"x\n', 1),
    "line 2 is not closed where its cell ends": NOTED.replace(",x\n", ',"x\n', 2),
    "line 1 looks like a row of data": f"{BODY}{HEADER}\n",
    "row of totals": CLEAN + "Total,2500,99000.5,,\n",
    "says 'Sum' and looks like": CLEAN + f"Sum,{ROWS.age.sum()},1000,0.5,NA\n",
    "says 'Grand total' and looks like": CLEAN + "Grand total,,,,\n",
    "seems to have no header": BODY,
    "not UTF-8": CLEAN.encode("cp1252"),
    "nor whole UTF-16": CLEAN.encode("utf-16")[:-1],
    "all match the feature 'age'": saved(ROWS.rename(columns={"age": "Age"}).assign(AGE=1)),
    "needs the column 'member'": saved(ROWS.drop(columns="member")),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_doubtful_file_is_refused_with_its_cause(tmp_path, message):
    with pytest.raises(InputError, match=rf"a\.csv\b.*{message}"):
        score(put(tmp_path / "a.csv", REFUSED[message]), tmp_path / "out")


@pytest.mark.parametrize("name", ["Sum", "TOTAL", "Grand Total"])
@pytest.mark.parametrize("column", ["id", "surname"])
def test_a_last_customer_with_the_name_of_a_total_is_scored(tmp_path, name, column):
    rows = ROWS.assign(surname="Lee")
    rows.loc[len(rows) - 1, column] = name
    assert_scores(score(put(tmp_path / "a.csv", saved(rows)), tmp_path / "out"), rows)


def test_bad_cells_can_be_set_aside(tmp_path):
    put(tmp_path / "in/a.csv", with_cell("#DIV/0!"))
    put(tmp_path / "in/b.csv", with_cell("?", "age", row=5))
    got = score(tmp_path / "in", tmp_path / "out", max_bad_rows=2)
    assert_scores(got, pd.concat([ROWS.drop(3), ROWS.drop(5)]))
    (file,) = (tmp_path / "out/_rejected").iterdir()
    rejected = map(json.loads, file.read_text().splitlines())
    assert [(row["source_file"][-5:], row["source_row"], row["column"]) for row in rejected] == [
        ("a.csv", 3, "net_income"),
        ("b.csv", 5, "age"),
    ]


def test_a_bad_row_need_not_have_the_outputs_partition_key(tmp_path):
    rows = ROWS.assign(day=["" if row == 3 else "1" for row in ROWS.index])
    source = put(tmp_path / "a.csv", with_cell("?", rows=rows))
    assert_scores(score(source, tmp_path / "day=1", keep="id,day", max_bad_rows=1), ROWS.drop(3))


def test_kept_columns_stay_as_written(tmp_path):
    source = put(tmp_path / "a.csv", f"{HEADER.upper()}\nNA,07,1.50,TRUE,007\n,1e1,,0,Rome\n")
    keep = ["id", "age", "net income", "city"]
    got = score(source, tmp_path / "out", keep=keep, categories=["city"])
    assert got.select(keep).to_pydict() == {
        "id": ["NA", ""],
        "age": ["07", "1e1"],
        "net income": ["1.50", ""],
        "city": ["007", "Rome"],
    }


def test_categories_that_look_like_numbers_stay_categories(tmp_path):
    rows = ROWS[ROWS["city"].isin(["007", "NA"])]
    source = put(tmp_path / "a.csv", saved(rows))
    assert_scores(score(source, tmp_path / "out", categories=["city"]), rows)


def forest_of(*features):
    return replace(random_forest(features=len(features)), features=features)


def read(path, forest):
    """The features of each batch, parsed."""
    binding = name_columns(forest)
    parsed = (
        batch_features(binding, b).columns for b in read_batches(Location.parse(path), binding)
    )
    return [pa.table({binding.names[index]: own[index] for index in own}) for own in parsed]


@pytest.mark.parametrize("mark", [".", ","])
@pytest.mark.parametrize("last", ["1", " NA", "true"], ids=["as read", "cast", "one by one"])
def test_numbers_are_correctly_rounded(tmp_path, last, mark):
    bits = np.random.default_rng(0).integers(0x7FF << 52, size=2000)
    texts = [f"{number:.20e}" for number in bits.view(np.float64)]
    texts += ["9007199254740993", "9007199254740993.0000001", "2.4703282292062328e-324"]
    texts += ["-0", "1e400", "-inf", "+.5"]
    lines = "".join(f"a;{text.replace('.', mark)}\n" for text in [*texts, last])
    (batch,) = read(put(tmp_path / "a.csv", f"id;x\n{lines}"), forest_of(Feature("x")))
    got = batch["x"].to_numpy()[:-1]
    assert got.tobytes() == np.array([float(text) for text in texts]).tobytes()


@pytest.mark.parametrize(
    ("features", "text", "want"),
    [
        ([Feature("x"), Feature("X")], "X,x\n1,2\n,\n", {"x": [2, None], "X": [1, None]}),
        ([Feature("x")], "x\n1\n\n2\n", {"x": [1, None, 2]}),
        ([Feature("x")], "a,b,x,c\n1,2,3,4\n,5,,\n,,,\n", {"x": [3, None]}),
        ([Feature("x", levels=("Part", "Total"))], "x\nPart\nTotal\n", {"x": ["Part", "Total"]}),
        (
            [Feature("x", levels=(2**63, 2**63 + 1))],
            f"x\n{2**63 + 1}\nNA\n{2**63}\n",
            {"x": [2**63 + 1, None, 2**63]},
        ),
    ],
    ids=["all missing", "one column", "only an unused cell", "a category Total", "hashed ids"],
)
def test_rows_that_look_odd_are_kept(tmp_path, features, text, want):
    batches = read(put(tmp_path / "a.csv", text), forest_of(*features))
    assert pa.concat_tables(batches).to_pydict() == want


def test_a_late_bad_cell_in_a_remote_file_loses_and_repeats_no_row(tmp_path):
    forest, count = random_forest(features=2), 300_000
    lines = [f"{row},{row % 7}.5,{row % 11}\n" for row in range(count)]
    lines[-9] = "late,oops,1\n"
    source = f"memory://{uuid.uuid4()}/a.csv.zst"
    with fsspec.open(source, "wb") as file:
        file.write(COMPRESS["zst"]("".join(["id,x0,x1\n", *lines]).encode()))
    got = score(source, tmp_path / "out", model=forest, keep=[], max_bad_rows=1, allow="constant")
    rows = np.delete(np.arange(count), -9)
    np.testing.assert_array_equal(got["source_row"], rows)
    want = silvic_ray.Predictor(forest, device="cpu").predict(np.c_[rows % 7 + 0.5, rows % 11])
    assert_same_bits(got["score"].to_numpy(), want)


def test_a_quote_left_open_in_a_large_file_is_refused(tmp_path):
    source = put(tmp_path / "a.csv", 'x,note\n1,"a\n' + "2,b\n" * 800_000)
    with pytest.raises(InputError, match="close the quote"):
        list(read(source, forest_of(Feature("x"))))


_STREAM = """
import sys, pyarrow
from silvic_ray.columns.binding import name_columns
from silvic_ray.sources.listing import list_inputs
from silvic_ray.columns.batches import request_for
from silvic_ray.sources.files import FileSource
from silvic_ray.sources.pieces import Piece
from silvic_ray.storage import Location
from tests.forests import random_forest

place = Location.parse(sys.argv[1])
request = request_for(name_columns(random_forest(features=2)), ("id",))
batches = FileSource(place).batches(map(Piece, list_inputs(place)), request, lambda extent: None)
rows = sum(batch.rows for batch in batches)
print(rows, pyarrow.default_memory_pool().max_memory(), "pandas" in sys.modules)
"""


def test_a_large_file_streams_in_bounded_memory_without_pandas(tmp_path, pytestconfig):
    block = COMPRESS["zst"](f"{'k' * 990},1.5,true\n".encode() * 1000)
    source = put(tmp_path / "a.csv.zst", COMPRESS["zst"](b"id,x0,x1\n") + block * 400)
    command = [sys.executable, "-c", _STREAM, source]
    rows, peak, pandas = subprocess.check_output(command, cwd=pytestconfig.rootpath).split()
    assert (int(rows), pandas) == (400_000, b"False")
    assert int(peak) < 200e6
