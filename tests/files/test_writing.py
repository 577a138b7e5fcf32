import csv

import openpyxl
import pandas as pd
import pytest

from lale_orbis.files.filesystem import write_atomically
from lale_orbis.files.tables import read_table
from lale_orbis.files.writing import write_table

FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "{=1+1}", "'=1", "http://example.invalid"]
TABLE = pd.DataFrame(
    {
        "=name": FORMULAS,
        "note": ['a "b", c;', "two\nlines", "None", "NA", "Zürich", None, "<script>"],
        "id": ["007", "12345678901234567890", "1", "2", "3", "4", "5"],
        "count": [-3, 0, 1, 2, 3, 4, 10**14],
        "rate": [1.234, -2.345, None, 4, 5, 6, 7],
        "flag": [True, False] * 3 + [True],
        "when": pd.to_datetime(["2024-04-03 12:30:00", None, *["1999-01-02 00:00:00"] * 5]),
    }
)


@pytest.mark.parametrize(
    "name", ["a.csv", "a.TSV", "a.xlsx", "a.parquet", "a.csv.gz", "a.csv.zip", "a.tsv.zst", "a.parquet.xz"]
)
def test_round_trip_preserves_table(tmp_path, name):
    write_table(TABLE, tmp_path / name)
    pd.testing.assert_frame_equal(read_table(tmp_path / name), TABLE)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_csv_escapes_formulas_but_not_negative_numbers(tmp_path):
    write_table(TABLE.assign(typed="-1.5"), tmp_path / "a.csv")
    with (tmp_path / "a.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.reader(file))
    assert [row[0] for row in rows[:5]] == ["'=name", "'=1+1", "'+A1", "'-2+3", "'@SUM(A1)"]
    assert (rows[1][3], rows[2][4], rows[1][-1]) == ("-3", "-2.345", "-1.5")


def test_simple_values_are_not_quoted(tmp_path):
    write_table(
        pd.DataFrame({"id": ["007"], "decision": pd.Categorical(["yes"]), 3: [0.5]}), tmp_path / "a.csv"
    )
    assert (tmp_path / "a.csv").read_text() == "id,decision,3\n007,yes,0.5\n"


def test_workbook_has_no_formula_or_link(tmp_path):
    write_table(TABLE, tmp_path / "a.xlsx")
    sheet = openpyxl.load_workbook(tmp_path / "a.xlsx").active
    assert [(cell.value, cell.data_type, cell.hyperlink) for cell in sheet["A"]] == [
        (text, "s", None) for text in ["=name", *FORMULAS]
    ]
    assert sheet["D2"].value == -3


@pytest.mark.parametrize(
    ("frame", "name", "message"),
    [
        (TABLE, "a.json", "a\\.json.*\\.csv"),
        (pd.DataFrame({"a": ["x" * 40_000]}), "a.xlsx", "Row 2"),
        (pd.DataFrame({"a": range(1_048_576)}), "a.xlsx", "1,048,576"),
    ],
)
def test_failed_write_preserves_existing_file(tmp_path, frame, name, message):
    (tmp_path / name).write_text("old")
    with pytest.raises(ValueError, match=message):
        write_table(frame, tmp_path / name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_atomic_write_replaces_at_exit_and_preserves_mode(tmp_path):
    target = tmp_path / "a.txt"
    target.write_text("old")
    target.chmod(0o600)
    with write_atomically(target) as temporary:
        temporary.write_text("new")
        assert target.read_text() == "old"
    assert (target.read_text(), target.stat().st_mode & 0o777) == ("new", 0o600)


def test_workbook_write_error_names_file_and_cause(tmp_path, monkeypatch):
    def raise_disk_full(self):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("xlsxwriter.Workbook._store_workbook", raise_disk_full)
    with pytest.raises(OSError, match=r"a\.xlsx.*No space left"):
        write_table(TABLE, tmp_path / "a.xlsx")
    assert not list(tmp_path.iterdir())
