"""Read delimited text or a workbook into a grid of cells, and extract the table from that grid.

A grid is indexed by row number, from 1. An empty cell is "", and a field that its row lacks is missing.
Unlike the formats in `typed_formats`, these may have titles, totals and notes around the table.
"""

import io
import re
import unicodedata
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ..utils.errors import Note, Parameter, ParameterError
from ..utils.validation import find_name, format_values
from .filesystem import TableSizeError, check_shape, check_size
from .parsing import convert_to_arrow, convert_to_text, is_number, unify_dtype

type Notify = Callable[[str], None]

WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # xlsx and ods; xls.

# With all code pages as candidates, chardet mistakes Western text for Central European or Chinese.
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
_ENCODING = Parameter("encoding")
_HEADER_ROW = Parameter("header_row")
_SAMPLE_CHARACTER_COUNT = 50_000
_SAMPLE_ROW_COUNT = 100
_TOTAL_LABEL = re.compile(r"((grand )?totals?|sum|summe|gesamt)\s*:?", re.IGNORECASE)
# Leading apostrophes match too, so that unescaping always restores the original text.
_FORMULA = r"(?s)'*\s*([=@]|[+-].)"


def escape_formulas(texts: pd.Series) -> pd.Series:
    """Prefix an apostrophe to each string that a spreadsheet would evaluate as a formula."""
    formulas = texts[texts.str.match(_FORMULA)]
    formulas = formulas[~is_number(formulas, words_as_units=False)] if len(formulas) else formulas
    return texts.mask(texts.index.isin(formulas.index), "'" + formulas)


def _unescape_formulas(texts: pd.Series) -> pd.Series:
    is_quoted = texts.str.startswith("'")
    return texts.mask(is_quoted & texts.str.match(_FORMULA), texts.str.slice(1)) if is_quoted.any() else texts


def decode_text(data: bytes, encoding: str | None, notify: Notify) -> str:
    """Decode `data` with `encoding`, or with the one that chardet detects, and normalize line endings."""
    codec = encoding or ("ascii" if data.isascii() and b"\0" not in data else None)
    if codec is None:
        import chardet  # Slow to import.

        options = {"max_bytes": len(data) + 1, "include_encodings": _ENCODINGS, "no_match_encoding": None}
        codec = chardet.detect(data, **options)["encoding"]  # type: ignore[arg-type]
    if codec is None:
        problem = "The file is neither a workbook nor text in UTF-8, UTF-16 or Windows-1252."
        raise ParameterError(f"{problem} Save it as CSV UTF-8, or give its ", _ENCODING, ", such as cp1250.")
    try:
        text = data.decode(codec).removeprefix("\ufeff")
    except (LookupError, UnicodeError) as error:
        raise ParameterError(
            f"The file cannot be read as {codec} ({error}). Check ", _ENCODING, "."
        ) from None
    if not encoding and codec == "Windows-1252" and (example := re.search(r"[^\x00-\x7f]+\w{0,12}", text)):
        notify(Note(f"Read the file as Windows-1252. If {example[0]!r} looks wrong, give ", _ENCODING, "."))
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\0", "")


def resolve_separator(text: str, separator: str | None) -> str:
    """Validate `separator`, or detect the separator of `text` if it is None."""
    if separator:
        character = {"tab": "\t", r"\t": "\t", "space": " "}.get(separator, separator)
        if len(character) != 1 or not character.isascii() or character in '"\r\n':
            problem = f" must be one character, such as ';', got {separator!r}."
            raise ParameterError(Parameter("separator"), problem)
        return character
    sample = "\n".join(text[:_SAMPLE_CHARACTER_COUNT].splitlines()[:_SAMPLE_ROW_COUNT])
    candidates = [character for character in ",;\t|" if character in sample] or [" "]
    if len(candidates) == 1:
        return candidates[0]
    from clevercsv import Sniffer  # Slow to import.

    dialect = Sniffer().sniff(sample, delimiters=candidates)
    return (dialect and dialect.delimiter) or candidates[0]


def parse_delimited(text: str, separator: str) -> pd.DataFrame:
    """Split `text` into cells. Its rows may have different numbers of fields."""
    check_size(rows=text.count("\n") - 1)
    # Remove padding: spaces that align columns, and spaces before a quote, as in `1, "a, b"`.
    if separator == " ":
        text = re.sub(r'(?m)("[^"]*")|(?<![^ \n]) +| +$', r"\1", text)
    elif '"' in text and f'{separator} "' in text:
        text = re.sub(rf'("[^"]*")|(?<={re.escape(separator)}) +(?=")', r"\1", text)

    # Arrow parses rows of one width at a time: first the most frequent width, then each other one.
    _, sample = _parse_rows(text[:_SAMPLE_CHARACTER_COUNT], separator, 1)
    modal_width = max(sample, key=lambda width: len(sample[width]), default=1)
    cells, skipped_rows = _parse_rows(text, separator, modal_width)
    row_numbers = pd.RangeIndex(1, len(cells) + sum(map(len, skipped_rows.values())) + 1)
    check_shape(len(row_numbers), max([modal_width, *skipped_rows]))
    blocks = [
        _parse_rows("\n".join(rows.values()), separator, width)[0].set_axis(list(rows))
        for width, rows in skipped_rows.items()
    ]
    cells = cells.set_axis(row_numbers.difference([number for block in blocks for number in block.index]))
    cells = pd.concat([cells, *blocks]).sort_index().astype("str") if blocks else cells
    if len(cells) <= text.count("\n"):
        _check_quotes(cells, text)
    return cells.apply(_unescape_formulas) if "'" in text else cells


def _parse_rows(text: str, separator: str, width: int) -> tuple[pd.DataFrame, dict[int, dict[int, str]]]:
    """Return the rows that have `width` fields, and the text of the others by width and row number."""
    skipped_rows: dict[int, dict[int, str]] = defaultdict(dict)

    def skip_row(row: pa.csv.InvalidRow) -> str:
        skipped_rows[row.actual_columns][row.number] = row.text
        return "skip"

    check_size(columns=width)
    data, names = (text + "\n").encode(), list(map(str, range(width)))
    table = pa.csv.read_csv(
        pa.BufferReader(data),
        pa.csv.ReadOptions(column_names=names, use_threads=False, block_size=min(len(data), 2**31 - 1)),
        pa.csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=skip_row,
        ),
        pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string()), check_utf8=False),
    )
    return table.to_pandas(), skipped_rows


def _check_quotes(cells: pd.DataFrame, text: str) -> None:
    """Require each multiline cell to occur in `text` between quotes. Otherwise a quote was not closed."""
    for _, column in cells.items():
        offset = 0
        for row_number, cell in column[column.str.contains("\n", regex=False)].items():
            offset = text.find('"' + cell.replace('"', '""') + '"', offset)
            if offset < 0:
                raise ValueError(
                    f"Row {row_number} has a quote that is not closed where its field ends. "
                    'Correct it; a quote inside a field is written "".'
                )


def read_sheet(data: bytes, sheet_name: str | None, notify: Notify) -> pd.DataFrame:
    """Read the sheet `sheet_name` of a workbook, or by default the first visible one with a table."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    supports_merges = b"META-INF/manifest.xml" not in data  # Calamine cannot read the merged cells of ods.
    try:
        if zipfile.is_zipfile(io.BytesIO(data)):
            _check_declared_size(data)
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        visible = [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
        names = [find_name(sheet_name, book.sheet_names, "sheet")] if sheet_name else visible
        sheets = [
            book.get_sheet_by_name(name, load_merged_cells=supports_merges)
            for name in names or book.sheet_names
        ]
        sheet = _select_sheet(sheets, notify)
        check_size(columns=sheet.width)
        cells = pd.DataFrame(sheet.to_python(), dtype=object)
    except (CalamineError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(
            f"The workbook is damaged or has a password ({error}). Save it again, without a password."
        ) from error
    top, left = sheet.start or (0, 0)
    cells.index, cells.columns = cells.index + top, cells.columns + left
    for (first_row, column), (last_row, last_column) in sheet.merged_cell_ranges if supports_merges else []:
        # A vertically merged cell stores its value only in the first row.
        if column == last_column and first_row in cells.index and column in cells.columns:
            cells.loc[first_row:last_row, column] = cells.loc[first_row, column]
    return cells.set_axis(cells.index + 1)


def _check_declared_size(data: bytes) -> None:
    """Calamine allocates a sheet's bounding box, which a single distant cell can make too large."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        check_size(bytes=sum(member.file_size for member in archive.infolist()))
        for name in archive.namelist():
            with archive.open(name) as member:
                corner = re.search(rb'<dimension ref="\w+:([A-Z]+)(\d+)"', member.read(4096))
            if corner:
                width = sum((letter - 64) * 26**power for power, letter in enumerate(corner[1][::-1]))
                try:
                    check_size(cells=width * int(corner[2]))
                except TableSizeError as error:
                    cell = (corner[1] + corner[2]).decode()
                    raise TableSizeError(f"{error} A sheet extends to {cell}: delete unused cells.") from None


def _select_sheet(sheets: list, notify: Notify) -> Any:
    """Return the first sheet with a table. Raise if a later one is larger."""
    tables = [sheet for sheet in sheets if sheet.width > 1 and sheet.height > 1]
    if not tables:
        return max(sheets, key=lambda sheet: sheet.height)
    if len(tables) > 1:
        names, parameter = ", ".join(repr(sheet.name) for sheet in tables), Parameter("sheet")
        if tables[0] is not max(tables, key=lambda sheet: sheet.width * sheet.height):
            raise ParameterError(f"The workbook has tables on the sheets {names}. Give ", parameter, ".")
        notify(Note(f"Read only the first of the sheets {names}. Choose another with ", parameter, "."))
    return tables[0]


def extract_table(grid: pd.DataFrame, header_row: int | None, notify: Notify) -> pd.DataFrame:
    """Return the data rows, with column names, one dtype for each column, and empty cells as missing.

    `header_row` is the header's row number, 0 if there is no header, or None to detect it.
    """
    is_filled = pd.DataFrame(
        np.transpose([_is_filled(column) for _, column in grid.items()]), grid.index, grid.columns
    )
    rows = is_filled.index[is_filled.any(axis=1)]
    if rows.empty:
        raise ValueError("The file is empty. Export the table again.")
    if header_row is None:
        header_row = _find_header_row(_strip_cells(grid.loc[rows[:_SAMPLE_ROW_COUNT]]))
        if header_row > rows[0]:
            message = f"Used row {header_row} as the header and skipped the rows above it."
            notify(Note(f"{message} If that is wrong, give ", _HEADER_ROW, "."))
    elif header_row and header_row not in rows:
        raise ParameterError(f"Row {header_row} is empty and cannot be the header. Check ", _HEADER_ROW, ".")
    rows = rows[rows > header_row]
    if rows.empty:
        raise ValueError("The file has a header but no rows of data. Export the table again.")

    first_row = header_row or rows[0]
    header = _strip_cells(grid.loc[[first_row]]).iloc[0]
    field_counts = grid.count(axis=1)
    rows = _skip_rows(rows, _find_footer(is_filled, rows, field_counts), "notes below the table", notify)
    _check_field_counts(field_counts.loc[rows], field_counts.loc[first_row], header, is_filled.loc[rows])
    if header_row:
        rows = _skip_rows(rows, _find_repeated_headers(grid, header_row), "a repeated header", notify)
    if len(rows) > 2 and _has_total_row(grid, rows):
        rows = _skip_rows(rows, rows[-1:], "totals", notify)
    is_data = is_filled.index.isin(rows)
    is_used = is_filled[is_data].any() | (header != "")
    cells = grid.loc[is_data, is_used].where(is_filled.loc[is_data, is_used])
    if header_row:
        names = [" ".join(unicodedata.normalize("NFC", cell).split()) for cell in header[is_used]]
    else:
        names = [f"column {number}" for number in range(1, cells.shape[1] + 1)]
    return cells.apply(unify_dtype).set_axis(make_unique_names(names, notify), axis=1)


def make_unique_names(header: list[str], notify: Notify) -> list[str]:
    """Rename empty and repeated column names, as in "column 3" and "name.1"."""
    names: dict[str, None] = {}
    for number, original in enumerate(header, start=1):
        name = stem = original or f"column {number}"
        suffix = 0
        while name in names or (name != original and name in header):
            suffix += 1
            name = f"{stem}.{suffix}"
        if name != original:
            notify(
                f"Column {number} has {'a repeated' if original else 'no'} name, so it is called {name!r}."
            )
        names[name] = None
    return list(names)


def _is_filled(column: pd.Series) -> np.ndarray:
    if column.dtype == object:
        return np.array([not isinstance(cell, str) or bool(cell.strip()) for cell in column])
    lengths = pc.binary_length(pc.utf8_trim_whitespace(convert_to_arrow(column)))
    return lengths.fill_null(0).to_numpy() > 0


def _strip_cells(cells: pd.DataFrame) -> pd.DataFrame:
    """Convert all cells to stripped strings, with "" for missing ones."""
    flat = pd.Series(cells.to_numpy(dtype=object).ravel(), dtype=object)
    texts = convert_to_text(flat).fillna("").str.strip().to_numpy(dtype=object)
    return pd.DataFrame(texts.reshape(cells.shape), cells.index, cells.columns, object)


def _skip_rows(rows: pd.Index, skipped_rows: pd.Index, content: str, notify: Notify) -> pd.Index:
    if skipped_rows.empty:
        return rows
    notify(f"Skipped row {format_values(skipped_rows, 5)}, with {content}.")
    return rows.difference(skipped_rows)


def _find_header_row(sample: pd.DataFrame) -> int:
    """Return the first fullest row if it has names, or else the first row that is over half as full."""
    is_filled = sample != ""
    filled_counts = is_filled.loc[:, is_filled.sum() > 1].sum(axis=1)  # A single remark is not a column.
    flat = is_number(pd.Series(sample.to_numpy().ravel()), words_as_units=False)
    is_numeric = pd.DataFrame(flat.reshape(sample.shape), sample.index, sample.columns)
    row = filled_counts.idxmax()
    names, is_below = sample.loc[row], sample.index > row
    recurs_below = ((sample[is_below] == names) & (names != "")).any(axis=None)
    if not is_numeric.loc[row].any() and not recurs_below and is_below.any():
        return row

    row = (filled_counts > filled_counts.max() / 2).idxmax()
    is_below = sample.index > row
    is_numeric_column = is_numeric[is_below].any() & (is_numeric | ~is_filled)[is_below].all()
    names = sample.loc[row, is_numeric_column].tolist()
    if names and is_numeric.loc[row, is_numeric_column].all() and not _are_consecutive_integers(names):
        raise ParameterError(
            f"Row {row} looks like data: it has a number above other numbers. Give ",
            Parameter("header_row", 0),
            " if the file has no header, or ",
            Parameter("header_row", int(row)),
            " if this is it.",
        )
    return row


def _are_consecutive_integers(names: list[str]) -> bool:
    start = int(names[0]) if names[0].isdecimal() else 0
    return len(names) > 2 and names == [str(start + offset) for offset in range(len(names))]


def _find_footer(is_filled: pd.DataFrame, rows: pd.Index, field_counts: pd.Series) -> pd.Index:
    """Find trailing rows of one cell that follow an empty row, or that lack the table's separators."""
    last_rows = rows[-_SAMPLE_ROW_COUNT:]
    records = last_rows[is_filled.loc[last_rows].sum(axis=1) > 1]
    notes = last_rows[last_rows > records.max()] if len(records) else records
    follows_empty_row = len(notes) > 0 and notes[0] > records[-1] + 1
    lacks_separators = field_counts.loc[notes].max() == 1 and field_counts.loc[records].max() > 2
    return notes if follows_empty_row or lacks_separators else notes[:0]


def _find_repeated_headers(cells: pd.DataFrame, header_row: int) -> pd.Index:
    """Find the headers of concatenated files. The first column is ignored: it may have a byte-order mark."""
    header = cells.loc[header_row].dropna()
    cells = cells.loc[header_row + 1 :]
    for key, name in header.iloc[1 if len(header) > 2 else 0 :].items():
        if (cells := cells[cells[key] == name]).empty:
            break
    return cells.index


def _check_field_counts(
    field_counts: pd.Series, header_field_count: int, header: pd.Series, is_filled: pd.DataFrame
) -> None:
    """Allow a row to differ from the header only by trailing empty fields. Otherwise cells may be shifted."""
    named_count = len(header) - (header != "").to_numpy()[::-1].argmax()
    is_too_long = is_filled.iloc[:, header_field_count:].any(axis=1)
    ragged = field_counts[(field_counts < named_count) | is_too_long]
    if len(ragged):
        total = f" ({len(ragged):,} rows differ)" if len(ragged) > 1 else ""
        problem = (
            f"Row {ragged.index[0]} has {ragged.iloc[0]} fields, but the header has {header_field_count}"
        )
        remedy = "Correct or delete the row (a value that contains the separator needs quotes), or give "
        raise ParameterError(f"{problem}{total}. {remedy}", _HEADER_ROW, " or ", Parameter("separator"), ".")


def _has_total_row(cells: pd.DataFrame, rows: pd.Index) -> bool:
    """Return whether the last row's only word is a new value like "Total", with an empty cell or a sum."""
    last_row = _strip_cells(cells.loc[rows[-1:]]).iloc[0]
    words = last_row[last_row.str.contains(r"[^\W\d]{2}")]
    if len(words) != 1 or not _TOTAL_LABEL.fullmatch(words.iloc[0]):
        return False
    earlier_rows = cells.loc[rows[:-1]]
    if (earlier_rows[words.index[0]] == words.iloc[0]).any():
        return False
    sums = earlier_rows.apply(pd.to_numeric, errors="coerce").sum(min_count=1).astype(float)
    return (last_row == "").any() or np.isclose(pd.to_numeric(last_row, errors="coerce"), sums).any()
