"""Formats that store column types. Each test writes its file with another library."""

from datetime import date
from functools import partial

import pandas as pd
import polars as pl
import pyarrow as pa
import pyreadstat
import pytest
from pyarrow import feather, parquet

from lale_orbis.files.tables import read_table
from lale_orbis.utils.errors import Parameter, ParameterError

WRITERS = {
    "version5.xpt": partial(pyreadstat.write_xport, file_format_version=5),
    "version8.xpt": partial(pyreadstat.write_xport, file_format_version=8),
    "table.dta": pyreadstat.write_dta,
    "table.sav": pyreadstat.write_sav,
    "table.zsav": partial(pyreadstat.write_sav, compress=True),
    "table.por": pyreadstat.write_por,
}


@pytest.mark.parametrize("name", WRITERS)
def test_zeros_dates_and_trailing_blank_cells_are_preserved(tmp_path, name):
    days = [date(2024, month, 15) for month in range(1, 11)]
    expected = pd.DataFrame({"HIRED": [0, 1] * 5, "DAY": days, "NOTE": ["reviewed twice"] * 6 + [""] * 4})
    WRITERS[name](expected, tmp_path / name)
    table = read_table(tmp_path / name)
    assert table.HIRED.tolist() == [0, 1] * 5
    assert table.DAY.dt.date.tolist() == days
    assert table.NOTE.fillna("").tolist() == expected.NOTE.tolist()


def test_stata_periods_match_pandas(tmp_path):
    days = pd.to_datetime(["1955-11-20", "2024-08-15", None])
    formats = {name: name for name in ("td", "tw", "tm", "tq", "th")}
    path = tmp_path / "table.dta"
    pd.DataFrame(dict.fromkeys(formats, days)).to_stata(path, write_index=False, convert_dates=formats)
    pd.testing.assert_frame_equal(read_table(path), pd.read_stata(path).astype("datetime64[us]"))


@pytest.mark.parametrize("name", ["table.dta", "table.sav"])
def test_value_labels_replace_codes_but_not_measurements(tmp_path, name):
    frame = pd.DataFrame({"sex": [1, 2, 2, 7, 9], "age": [25, 38, 61, 90, 99]})
    labels = {"sex": {1: "Male", 2: "Female", 9: "Refused"}, "age": {90: "90 or older", 99: "Refused"}}
    WRITERS[name](frame, tmp_path / name, variable_value_labels=labels)
    notes = []
    table = read_table(tmp_path / name, tell=notes.append)
    assert table.sex.tolist() == ["Male", "Female", "Female", "7", "Refused"]
    assert table.age.fillna(-1).tolist() == [25, 38, 61, 90, -1]
    assert len(notes) == 1 and "'age'" in notes[0]


def write_encoded_file(path, text, encoding):
    if path.suffix == ".xpt":
        pyreadstat.write_xport(pd.DataFrame({"city": ["x" * 20]}), path)
        path.write_bytes(path.read_bytes().replace(b"x" * 20, text.encode(encoding).ljust(20)))
    elif path.suffix == ".arff":
        path.write_text(f"@relation a\n@attribute city string\n@data\n{text}\n", encoding=encoding)
    else:
        path.write_text(f'{{"city": "{text}"}}\n', encoding=encoding)


@pytest.mark.parametrize("name", ["table.xpt", "table.arff", "table.jsonl"])
@pytest.mark.parametrize(
    ("text", "encoding", "option"),
    [
        ("Québec", "utf-8", None),
        ("Québec", "cp1252", None),
        ("Québec", "latin-1", "latin-1"),
        ("Łódź", "cp1250", "cp1250"),
    ],
)
def test_encoding_is_applied(tmp_path, name, text, encoding, option):
    write_encoded_file(tmp_path / name, text, encoding)
    assert read_table(tmp_path / name, encoding=option, tell=print).city.tolist() == [text]


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("a.xpt", "utf-8"),
        ("a.xpt", "unknown"),
        ("a.jsonl", "utf-8"),
        ("a.parquet", "utf-8"),
        ("a.por", "utf-8"),
    ],
)
def test_wrong_or_inapplicable_encoding_is_rejected_by_name(tmp_path, name, encoding):
    write_encoded_file(tmp_path / name, "Québec", "cp1252")
    with pytest.raises(ParameterError) as raised:
        read_table(tmp_path / name, encoding=encoding)
    assert Parameter("encoding") in raised.value.args


def write_arrow_stream(table, path):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table)


@pytest.mark.parametrize(
    "write_arrow",
    [feather.write_feather, write_arrow_stream, lambda table, path: pl.from_arrow(table).write_ipc(path)],
)
def test_arrow_is_read_like_parquet(tmp_path, write_arrow):
    identifiers = [2**60 + 1, 2**60 + 2, None]
    table = pa.table(
        {
            "id": identifiers,
            "hired": [True, None, False],
            "sex": pa.array(["F", "M", None]).dictionary_encode(),
            "city": ["Oslo", None, "Rome"],
            "day": [date(2024, 1, 31)] * 3,
        }
    )
    parquet.write_table(table, tmp_path / "table.parquet")
    write_arrow(table, tmp_path / "table.arrow")
    result = read_table(tmp_path / "table.arrow")
    pd.testing.assert_frame_equal(result, read_table(tmp_path / "table.parquet"))
    assert result.id[:2].tolist() == list(map(str, identifiers[:2])) and result.hired.dtype == "boolean"


@pytest.mark.parametrize(
    ("declaration", "cell"),
    [
        ("date", "2024-04-03T00:00:00"),
        ('DATE "dd/MM/yyyy"', "03/04/2024"),
        ("date 'MMM d yyyy HH:mm'", "'Apr 3 2024 00:00'"),
        ("date \"yyyyMMdd'T'HH\"", "20240403T00"),
    ],
)
def test_arff_dates_follow_declared_pattern(tmp_path, declaration, cell):
    header = f"@relation a\n@attribute 'due date' {declaration}\n@attribute date string\n@data\n"
    (tmp_path / "table.arff").write_text(f"{header}{cell},first\n?,second\n")
    table = read_table(tmp_path / "table.arff")
    assert table["due date"].tolist() == [pd.Timestamp("2024-04-03"), pd.NaT]
    assert table.date.tolist() == ["first", "second"]


def test_arff_error_gives_line_but_not_record(tmp_path):
    (tmp_path / "table.arff").write_text("@relation a\n@attribute name string\n@data\nJane,52000\n")
    with pytest.raises(ValueError, match="line 4") as raised:
        read_table(tmp_path / "table.arff")
    assert "Jane" not in str(raised.value)
