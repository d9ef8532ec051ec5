"""Tests of reading tables as spreadsheets export them."""

import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flickerlab import InputError
from flickerlab.report.comparison_exports import format_spreadsheet_csv
from flickerlab.tables import Row, read_table

ROWS = [("ours, v2", "walk"), ("é", "007")]


def read_rows(directory, text, name="table.csv", required=("method", "clip_name")) -> list[Row]:
    (directory / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return read_table(directory / name, required).rows


@pytest.mark.parametrize(
    ("text", "line_numbers"),
    [
        ('method,clip_name\n"ours, v2",walk\né,007', [2, 3]),
        ("\ufeffMethod; Clip Name ;;\r\nours, v2;walk;;\r\n;;;\r\né;007;;\r\n", [2, 4]),
        ("sep=;\nclip-name;method\nwalk;ours, v2\n007;é\n", [3, 4]),
        ('My "runs, final\n\n\tMETHOD\tclip name\r\tours, v2\twalk\r\té\t007\r', [4, 5]),
        ('method, clip_name, note\n"ours, v2", walk, "a\nb"\n# later\nmethod,clip_name,note\né, 007\n\n', [2, 6]),
    ],
)
def test_csv_dialects_parse_to_same_rows(tmp_path, text, line_numbers):
    rows = read_rows(tmp_path, text)
    assert [(row.get_text("method"), row.get_text("clip_name")) for row in rows] == ROWS
    assert [row.line for row in rows] == line_numbers


def test_json_records_parse_to_rows(tmp_path):
    records = [{"Method": method, "clip name": clip, "score": 1.234, "note": None} for method, clip in ROWS]
    rows = read_rows(tmp_path, json.dumps(records), "table.JSON")
    assert [(row.get_text("method"), row.get_text("clip_name")) for row in rows] == ROWS
    assert rows[1].get_number("score") == 1.234
    with pytest.raises(InputError, match="record 2: the note is empty"):
        rows[1].get_text("note")


@pytest.mark.parametrize(
    ("text", "name", "cause"),
    [
        ("method,clips\na,b", "t.csv", "no column named clip_name. It has method, clips"),
        ("method,clip_name,Method\na,b,c", "t.csv", "two columns named method"),
        ("method,clip_name,\nours, v2,walk", "t.csv", "line 2: 'walk' is beyond"),
        ('method,clip_name\na,"b\nc,d\n', "t.csv", "line 2: a quote is never closed"),
        ("method,clip_name\n,\n", "t.csv", "no rows"),
        ("method,clip_name\na,b".encode("utf-16"), "t.csv", "not UTF-8"),
        ('{"method": "a"}', "t.json", "list of records"),
        ('[{"method": "a", "method": "b"}]', "t.json", "two columns"),
    ],
)
def test_invalid_table_error_reports_cause(tmp_path, text, name, cause):
    with pytest.raises(InputError, match=cause):
        read_rows(tmp_path, text, name)


@pytest.mark.parametrize(
    ("separator", "cells", "values"),
    [
        (";", ["1,5", "1,234", "1.234", "−2", "1.234,5", "1 000"], [1.5, 1.234, 1234, -2, 1234.5, 1000]),  # noqa: RUF001
        (";", ["0.125", "1.234", "1,234", "1E-3", ".5"], [0.125, 1.234, 1234, 0.001, 0.5]),
        (",", ["1.234", "3"], [1.234, 3]),
        (";", ["1.234", "3"], "line 2: the score '1.234' could be 1.234 or 1234"),
        (";", ["1,5", "1.5", "1,234"], "line 4: .* could be"),
        *((";", [text], "must be a number") for text in ("nan", "1e999", "1_0", "1,2,3", "4 stars", "-", "e5")),
    ],
)
def test_decimal_mark_is_inferred_per_column(tmp_path, separator, cells, values):
    rows = read_rows(tmp_path, "".join(f"x{separator}{cell}\n" for cell in ["score", *cells]), required=["x", "score"])
    if isinstance(values, list):
        assert [row.get_number("score") for row in rows] == values
    else:
        with pytest.raises(InputError, match=values):
            [row.get_number("score") for row in rows]


def test_paths_are_relative_to_the_table(tmp_path):
    rows = read_rows(tmp_path, "path\nout/a.mp4\nout\\a.mp4\n/data/a.mp4", required=["path"])
    assert [str(row.get_path("path")) for row in rows] == [f"{tmp_path}/out/a.mp4"] * 2 + ["/data/a.mp4"]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(*[st.text(',;\t"\n é=', max_size=4).map("a{}z".format)] * 2), min_size=1),
    st.sampled_from(",;\t"),
)
def test_csv_writer_output_round_trips(tmp_path_factory, cells, separator):
    csv.writer(text := io.StringIO(), delimiter=separator).writerows([("method", "clip_name"), *cells])
    rows = read_rows(tmp_path_factory.getbasetemp(), text.getvalue())
    assert [(row.get_text("method"), row.get_text("clip_name")) for row in rows] == cells


def test_formula_escaping_round_trips(tmp_path):
    names = ["+flow", "-x", "=A1", "@home", "'+quoted", "'plain"]
    (tmp_path / "a.csv").write_text(format_spreadsheet_csv(["method", "-psnr"], [[name, -1.5] for name in names]))
    rows = read_table(tmp_path / "a.csv", ["method"]).rows
    assert [(row.get_text("method"), row.get_number("_psnr")) for row in rows] == [(name, -1.5) for name in names]
