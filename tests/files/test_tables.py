"""Reading of files: formats, encodings, layouts and limits."""

import bz2
import csv
import datetime
import gzip
import io
import lzma
import subprocess
import sys
import zipfile

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lale_orbis.files import filesystem, grids
from lale_orbis.files.tables import read_raw, read_table
from lale_orbis.utils.columns import convert_to_floats

CLEAN = "id,city,income,cover\n007,Zürich,1200.5,None\n008,Malmö,,NA\n009,Zürich,-3,Full\n"
EXPECTED = pd.DataFrame(
    {
        "id": ["007", "008", "009"],
        "city": ["Zürich", "Malmö", "Zürich"],
        "income": [1200.5, None, -3],
        "cover": ["None", "NA", "Full"],
    }
)
ROWS = [list(EXPECTED), *EXPECTED.astype(object).where(EXPECTED.notna(), None).to_numpy().tolist()]
GERMAN = CLEAN.replace(",", ";").replace("1200.5", "1.200,5")


def read_content(tmp_path, content, name="table.csv", **options):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(path, **{"tell": lambda note: None, **options})


def write_workbook(tmp_path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(tmp_path / "book.xlsx")
    return tmp_path / "book.xlsx"


TEXT_VARIANTS = {
    "clean": CLEAN,
    "semicolons": GERMAN,
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "windows": GERMAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac": CLEAN.replace("\n", "\r"),
    "title": "Loans, 2024\n\n" + GERMAN,
    "padded title": "Loans,,,\n,,,\n" + CLEAN + ",,,\n",
    "separator line": "sep=;\n" + GERMAN,
    "group names": "Who,,What,Extras\n" + CLEAN,
    "empty rows": CLEAN.replace("\n008", "\n\n  \n008") + "\n\n",
    "spaces": CLEAN.replace(",", " , "),
    "spaces before quotes": CLEAN.replace(",Malmö", ', "Malmö"'),
    "separator after every row": CLEAN.replace("\n", ",\n"),
    "separator after data rows": CLEAN.replace("\n", ",\n").replace("cover,", "cover"),
    "totals": CLEAN + "Total,,1197.5,\n",
    "footer": CLEAN + "\n\nTotal lent under rule 1: 123450\nTotal lent under rule 2: 0\n",
    "padded footer": CLEAN + ",,,\nSource: the loan book,,,\n",
    "row count": CLEAN + "(3 rows)\n",
    "header repeated": CLEAN.replace("\n009", "\n\ufeffid,city,income,cover\n009"),
    "spellings": CLEAN.replace("009,Zürich", "009,ZU\u0308RICH"),
}


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
def test_text_file_variants_give_same_table(tmp_path, variant):
    pd.testing.assert_frame_equal(read_content(tmp_path, TEXT_VARIANTS[variant]), EXPECTED)


@pytest.mark.parametrize(("suffix", "module"), [("GZ", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed_file_is_read_unless_truncated(tmp_path, suffix, module):
    compressed = module.compress(CLEAN.encode())
    pd.testing.assert_frame_equal(read_content(tmp_path, compressed, f"table.csv.{suffix}"), EXPECTED)
    with pytest.raises(OSError, match=f"table.csv.{suffix}"):
        read_content(tmp_path, compressed[:-20], f"table.csv.{suffix}")


def test_zip_must_contain_one_file(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.csv", CLEAN)
        archive.writestr("__MACOSX/._a.csv", "")
    pd.testing.assert_frame_equal(read_table(tmp_path / "a.zip"), EXPECTED)
    with zipfile.ZipFile(tmp_path / "a.zip", "a") as archive:
        archive.writestr("b.csv", CLEAN)
    with pytest.raises(ValueError, match=r"a\.zip.* 2"):
        read_table(tmp_path / "a.zip")


def test_workbook_notes_title_and_offset_are_skipped(tmp_path):
    path = write_workbook(
        tmp_path, Notes=[["Read me"], ["Hello"]], Data=[[], ["Loans"], *([None, *r] for r in ROWS)]
    )
    with pytest.warns(UserWarning, match=r"row 3.*header_row"):
        pd.testing.assert_frame_equal(read_table(path), EXPECTED)


def test_workbook_with_several_tables_requires_sheet(tmp_path):
    path = write_workbook(tmp_path, Old=ROWS[:2], New=ROWS)
    with pytest.raises(ValueError, match=r"'Old', 'New'.*sheet"):
        read_table(path)
    pd.testing.assert_frame_equal(read_table(path, sheet="new"), EXPECTED)
    with pytest.raises(ValueError, match=r"'News'.*'New'"):
        read_table(path, sheet="News")


def test_workbook_cell_types_are_preserved(tmp_path):
    noon = datetime.datetime(2024, 4, 3, 12)
    rows = [["rate", "when", "flag", "mixed"], [1.234, noon, True, 12], [2.345, noon.date(), False, "13"]]
    expected = {"rate": [1.234, 2.345], "when": [noon, noon.replace(hour=0)], "flag": [True, False]}
    table = read_table(write_workbook(tmp_path, Data=rows), decimal=",")
    pd.testing.assert_frame_equal(table, pd.DataFrame({**expected, "mixed": [12, 13]}))


def test_vertically_merged_cell_fills_its_rows(tmp_path):
    path = write_workbook(tmp_path, Data=[[], ["region", "n"], ["North", 1], [None, 2], [None, 3]])
    book = openpyxl.load_workbook(path)
    book.active.merge_cells("A3:A4")
    book.save(path)
    assert read_table(path)["region"].fillna("").tolist() == ["North", "North", ""]


def test_parquet_preserves_long_identifiers_and_named_index(tmp_path):
    frame = pd.DataFrame({"id": pd.array([2**62 + 1, None]), "zip": ["10", "20"], "sex": ["m", "M "]})
    frame.rename_axis("row").set_axis(pd.Index([5, 3], name="row")).to_parquet(tmp_path / "a.parquet")
    expected = {"id": [str(2**62 + 1), None], "zip": ["10", "20"], "sex": ["m", "m"], "row": [5, 3]}
    pd.testing.assert_frame_equal(read_table(tmp_path / "a.parquet"), pd.DataFrame(expected))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "010,Bern,5\n", "Row 5 .* 3 .* 4.*separator"),
        (CLEAN.replace("Malmö", "Paris, TX"), "Row 3 .* 5 .* 4.*separator"),
        (CLEAN.replace("Zürich,1200.5", "Paris, TX,1200.5"), "Row 2 .* 5 "),
        ("a,b\nx,y,z\np,q\nr,s\n", "Row 2 .* 3 "),
        (CLEAN.replace("NA", '"NA'), "Row 3 .*quote"),
        (CLEAN.split("\n", 1)[1], "Row 1 .*header_row=0"),
        ("id,city\n", "no rows"),
        ("", "empty"),
        (" \n,,\n", "empty"),
        (bytes(range(256)) * 4, "encoding"),
        (b"PK\x03\x04 cut short", "workbook"),
        (b"PAR1 damaged PAR1", "as Parquet"),
    ],
)
def test_malformed_file_is_rejected(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read_content(tmp_path, content)


@pytest.mark.parametrize(
    ("content", "names", "row_count"),
    [
        (",a,b\n0,x,y\n1,z,w\n", ["column 1", "a", "b"], 2),
        ("a,b,\nx,y,a note\nz,w,\n", ["a", "b", "column 3"], 2),
        ("a,a,a.1\n1,2,3\n", ["a", "a.2", "a.1"], 1),
        ("0,1,2,label\n.5,.1,.2,x\n", ["0", "1", "2", "label"], 1),
        ('a,b\n"x\ny",1\n#z,2\n', ["a", "b"], 2),
        ("a\nx\ny\n", ["a"], 2),
        ("fuel,size,n\nShell,big,1\nEsso,big,2\nTotal,small,3\n", ["fuel", "size", "n"], 3),
        ("fuel,n\nShell,1\nEsso,2\nTotal,7\n", ["fuel", "n"], 3),
        ("fuel,n\nShell,1\nEsso,2\nTotal,3\n", ["fuel", "n"], 2),
    ],
)
def test_data_rows_and_columns_are_detected(tmp_path, content, names, row_count):
    table = read_content(tmp_path, content)
    assert (list(table), len(table)) == (names, row_count)


@pytest.mark.parametrize("preamble", ["", "Loans\n\n"])
@pytest.mark.parametrize("index", [50, 97, 98, 99, 200])
def test_row_position_does_not_affect_parsing(tmp_path, preamble, index):
    def read_with_line(line):
        lines = [f"{n},x" for n in range(300)]
        lines.insert(index, line)
        return read_content(tmp_path, preamble + "n,word\n" + "\n".join(lines))

    assert read_with_line("")["n"].tolist() == list(range(300))
    for field, word in [('"a,b"', "a,b"), (' "a"', "a"), ('"a\nb"', "a\nb")]:
        assert read_with_line(f"7,{field}")["word"].tolist() == ["x"] * index + [word] + ["x"] * (300 - index)
    for malformed_line in ["7", "7,x,y", '7,"x']:
        with pytest.raises(ValueError, match=f"Row {index + 2 + len(preamble.splitlines())} has"):
            read_with_line(malformed_line)


def test_options_override_detection(tmp_path):
    content = "x y\nmiasto 2024\nŁódź 5\n".encode("cp1250")
    table = read_content(tmp_path, content, encoding="cp1250", separator=" ", header_row=2)
    assert table.to_dict("list") == {"miasto": ["Łódź"], "2024": [5]}


def test_assumptions_and_skipped_rows_are_reported(tmp_path):
    notes = []
    read_content(
        tmp_path,
        ("Loans\n" + TEXT_VARIANTS["totals"].replace(",,NA", ",n/a,NA")).encode("cp1252"),
        tell=notes.append,
    )
    for note, expected_value in zip(notes, ["Windows-1252", "row 2", "row 6", "'n/a'"], strict=True):
        assert expected_value in note


@pytest.mark.parametrize("unit", filesystem.LIMITS)
def test_size_limits_are_enforced(tmp_path, monkeypatch, unit):
    monkeypatch.setitem(filesystem.LIMITS, unit, 200 if unit == "bytes" else 2)
    with pytest.raises(ValueError, match=f"{filesystem.LIMITS[unit]} {unit}"):
        read_content(tmp_path, gzip.compress(CLEAN.encode() * 10), "table.csv.gz")


def test_oversized_sheet_is_rejected_before_loading(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["XFD40000"] = "x"
    book.save(tmp_path / "far.xlsx")
    with pytest.raises(ValueError, match="XFD40000"):
        read_table(tmp_path / "far.xlsx")


def test_missing_file_and_directory_are_rejected(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.csv"):
        read_raw(tmp_path / "absent.csv")
    with pytest.raises(IsADirectoryError):
        read_raw(tmp_path)


def test_reading_csv_imports_no_reader_of_another_format(tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN, encoding="utf-8")
    code = "import sys, lale_orbis.files.tables as t; t.read_table(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, tmp_path / "a.csv"], text=True).split()
    assert "pyarrow.csv" in modules
    unneeded = {"sklearn", "scipy", "clevercsv", "python_calamine", "pyreadstat", "arff", "pyarrow.parquet"}
    assert unneeded.isdisjoint(modules)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("ascii_row_count", [0, 30_000])
def test_encoding_is_detected_from_currency_sign(tmp_path, encoding, ascii_row_count):
    rows = ["x,1.5"] * ascii_row_count + [f'x,"€{amount:,}.25"' for amount in range(20_000, 20_300)]
    table = read_content(tmp_path, "\n".join(["name,income", *rows]).encode(encoding))
    assert table.income.iloc[-1] == 20_299.25


def test_parquet_text_is_parsed_as_dates_but_not_numbers(tmp_path):
    pd.DataFrame({"day": ["2024-01-31", None], "code": ["12", "13"]}).to_parquet(tmp_path / "table.parquet")
    table = read_table(tmp_path / "table.parquet")
    assert table.day[0] == pd.Timestamp("2024-01-31") and table.code.tolist() == ["12", "13"]


@pytest.mark.parametrize("index", [0, 500])
def test_text_after_closing_quote_is_appended(tmp_path, index):
    lines = ["1,x"] * 500
    lines.insert(index, '1,"ab"c')
    assert read_content(tmp_path, "n,word\n" + "\n".join(lines)).word[index] == "abc"


def test_unbalanced_quotes_are_rejected(tmp_path):
    with pytest.raises(ValueError, match=r"Row 2 .*quote"):
        read_content(tmp_path, 'n,word\n1,"a\n2,b\n3,"c\n4,d\n')


def test_file_without_header_requires_header_row(tmp_path):
    with pytest.raises(ValueError, match="header_row=0"):
        read_content(tmp_path, "F,660\nM,635\n")
    table = read_content(tmp_path, "F,660\nM,635\n", header_row=0)
    assert table.to_dict("list") == {"column 1": ["F", "M"], "column 2": [660, 635]}


def test_space_aligned_columns_are_parsed(tmp_path):
    table = read_content(tmp_path, ' sex  score job\n  F    660 "a  b"  \n  M     35 c\n')
    assert table.to_dict("list") == {"sex": ["F", "M"], "score": [660, 35], "job": ["a  b", "c"]}


def test_ods_workbook_is_read(tmp_path):
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    rows = ("".join(map(cell.format, line.split(","))) for line in CLEAN.splitlines())
    body = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    with zipfile.ZipFile(tmp_path / "a.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f'<table:table table:name="A">{body}</table:table>')
    pd.testing.assert_frame_equal(read_table(tmp_path / "a.ods"), EXPECTED)


def test_typed_formats_give_same_table(tmp_path):
    table = EXPECTED.assign(cover=pd.Categorical(EXPECTED.cover))
    table.to_stata(tmp_path / "a.dta", write_index=False, version=118)
    table.to_json(tmp_path / "a.jsonl.gz", orient="records", lines=True)
    table.to_feather(tmp_path / "a.feather")
    types = ["id string", "city string", "income numeric", "cover {None,NA,Full}"]
    header = "@relation a\n" + "".join(f"@attribute {declaration}\n" for declaration in types) + "@data\n"
    (tmp_path / "a.arff").write_text(header + CLEAN.split("\n", 1)[1].replace(",,", ",?,"), encoding="utf-8")
    for path in tmp_path.iterdir():
        pd.testing.assert_frame_equal(read_table(path), EXPECTED)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.rds", "^R "),
        ("a.sav", "as SPSS"),
        ("a.sas7bdat", "as SAS"),
        ("a.dta", "as Stata"),
    ],
)
def test_unsupported_or_corrupt_format_is_named(tmp_path, name, message):
    with pytest.raises(ValueError, match=message):
        read_content(tmp_path, bytes(range(256)) * 4, name)


def test_spark_parquet_is_read_as_stored(tmp_path):
    days = [datetime.datetime(9999, 12, 31), datetime.datetime(2024, 1, 31)]
    table = pa.table({"until": days, "a": [1, 2], "a ": [3, 4]})
    pq.write_table(table, tmp_path / "a.parquet", use_deprecated_int96_timestamps=True)
    result = read_table(tmp_path / "a.parquet")
    assert result.to_dict("list") == table.to_pydict()
    assert convert_to_floats(result.until, "date")[0] == days[0].replace(tzinfo=datetime.UTC).timestamp()


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.lists(st.text('ab ,;"\né', max_size=5), min_size=1, max_size=4), min_size=1, max_size=6))
def test_ragged_rows_match_csv_module(rows):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    grid = grids.parse_delimited(text.getvalue(), ",")
    assert [grid.loc[row_number].tolist()[: len(row)] for row_number, row in enumerate(rows, start=1)] == rows


def test_json_lines_preserve_long_integers(tmp_path):
    numbers = ["12345678901234567", "null", "12345678901234568", "7", "123456789012345678901234"]
    (tmp_path / "a.jsonl").write_text("".join(f'{{"id": {number}, "n": 1}}\n' for number in numbers))
    assert read_table(tmp_path / "a.jsonl").id.fillna("null").tolist() == numbers
