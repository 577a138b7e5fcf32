"""Write a frame as CSV, TSV, xlsx or Parquet."""

import io
import math
import os
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from .filesystem import get_format_suffix, open_bytes, write_atomically
from .grids import escape_formulas
from .parsing import MAX_EXACT_DIGITS, convert_to_text

_MAX_SHEET_ROWS, _MAX_SHEET_COLUMNS = 1_048_575, 16_384


def write_table(frame: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write a table atomically, without its index.

    Text never becomes a formula. In CSV and TSV, text such as `=1+1` gets a leading apostrophe, which
    `read_table` removes.

    Parameters
    ----------
    frame : DataFrame
        The table.
    path : path-like
        Its suffix selects the format: .csv, .tsv, .xlsx or .parquet, optionally followed by one such as .gz.

    Examples
    --------
    >>> from tempfile import TemporaryDirectory
    >>> with TemporaryDirectory() as directory:
    ...     write_table(pd.DataFrame({"note": ["=1+1"]}), Path(directory, "notes.csv"))
    ...     Path(directory, "notes.csv").read_text().split()
    ['note', "'=1+1"]
    """
    path = Path(path).expanduser()
    check_format(path)
    with write_atomically(path) as temporary_path, open_bytes(temporary_path, "wb") as file:
        _WRITERS[get_format_suffix(path)](frame.rename(columns=str).reset_index(drop=True), file)


def check_format(path: str | os.PathLike[str]) -> None:
    """Raise `ValueError` if `write_table` does not support the suffix of `path`."""
    if get_format_suffix(Path(path)) not in _WRITERS:
        raise ValueError(f"Cannot infer the format of {path}. End its name in one of {', '.join(_WRITERS)}.")


def _write_delimited(frame: pd.DataFrame, file: IO[bytes], separator: str) -> None:
    names = escape_formulas(pd.Series(frame.columns, dtype="str"))
    columns = [_encode_delimited_column(column, separator) for _, column in frame.items()]
    # Arrow quotes all text or none. Any separator needs quotes, since a spreadsheet may assume another one.
    texts = [pa.array(names)] + [
        column.dictionary for column in columns if pa.types.is_dictionary(column.type)
    ]
    needs_quotes = any(pc.any(pc.match_substring_regex(text, '[,;|\t"\r\n]|^ ')).as_py() for text in texts)
    options = pa.csv.WriteOptions(
        include_header=False, delimiter=separator, quoting_style="needed" if needs_quotes else "none"
    )
    pa.csv.write_csv(pa.table([[name] for name in names], names=list(names)), file, options)
    pa.csv.write_csv(pa.table(columns, names=list(names)), file, options)


def _encode_delimited_column(column: pd.Series, separator: str) -> pa.Array:
    if column.dtype.kind == "f" and separator != ",":
        # Unless commas separate the fields, 1.234 could be read as 1234, so it is written as 1.2340.
        texts = pa.array(column).cast(pa.string()).to_pandas()
        is_ambiguous = texts.str.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}")
        if is_ambiguous.any() and is_ambiguous.sum() == texts.str.contains(".", regex=False).sum():
            return pa.array(texts.mask(is_ambiguous, texts + "0"))
    if column.dtype.kind in "iuf":
        return pa.array(column)
    codes, values = (convert_to_text(column) if column.dtype == object else column).factorize()
    texts = escape_formulas(convert_to_text(pd.Series(values))).to_numpy(dtype=object)
    return pa.DictionaryArray.from_arrays(codes, pa.array(texts, pa.large_string()), mask=codes < 0)


def _write_parquet(frame: pd.DataFrame, file: IO[bytes]) -> None:
    from pyarrow import parquet

    columns = {name: _encode_parquet_column(column) for name, column in frame.items()}
    parquet.write_table(pa.table(columns), file)


def _encode_parquet_column(column: pd.Series) -> pa.Array:
    try:
        return pa.array(column)
    except pa.ArrowException:  # The column mixes numbers and text.
        return pa.array(convert_to_text(column.astype(object)))


def _write_workbook(frame: pd.DataFrame, file: IO[bytes]) -> None:
    import xlsxwriter

    if len(frame) > _MAX_SHEET_ROWS or frame.shape[1] > _MAX_SHEET_COLUMNS:
        raise ValueError(
            f"A sheet has at most {_MAX_SHEET_ROWS:,} rows and {_MAX_SHEET_COLUMNS:,} columns, got "
            f"{len(frame):,} and {frame.shape[1]:,}. Write CSV or Parquet."
        )
    buffer = io.BytesIO()
    try:
        with xlsxwriter.Workbook(buffer, {"constant_memory": True, "use_zip64": True}) as book:
            sheet = book.add_worksheet()
            sheet.add_write_handler(str, type(sheet).write_string)  # Never a formula or a link.
            sheet.freeze_panes(1, 0)
            for index, (name, column) in enumerate(frame.items()):
                style = book.add_format({"num_format": _get_number_format(column)})
                sheet.set_column(index, index, min(max(len(name) + 2, 19), 40), style)
            rows = frame.astype(object).where(frame.notna(), None).itertuples(index=False, name=None)
            for index, values in enumerate(chain([frame.columns], rows)):
                if sheet.write_row(index, 0, map(_encode_sheet_cell, values)):
                    raise ValueError(f"Row {index + 1} has text too long for a cell. Write CSV or Parquet.")
    except xlsxwriter.exceptions.XlsxFileError as error:
        raise OSError(str(error)) from error
    file.write(buffer.getvalue())


def _get_number_format(column: pd.Series) -> str:
    if column.dtype.kind != "M":
        return "General"
    return "yyyy-mm-dd" if column.equals(column.dt.normalize()) else "yyyy-mm-dd hh:mm:ss"


def _encode_sheet_cell(cell: object) -> object:
    """Convert to text what a sheet cannot store exactly, such as long integers and dates before 1901."""
    if isinstance(cell, pd.Timestamp) and cell.year > 1900:
        return cell.tz_convert(None) if cell.tz else cell
    if isinstance(cell, int | Decimal) and abs(cell) < 10**MAX_EXACT_DIGITS:
        return cell
    return cell if cell is None or (isinstance(cell, float) and math.isfinite(cell)) else str(cell)


_WRITERS: dict[str, Callable[[pd.DataFrame, IO[bytes]], None]] = {
    ".csv": partial(_write_delimited, separator=","),
    ".tsv": partial(_write_delimited, separator="\t"),
    ".xlsx": _write_workbook,
    ".parquet": _write_parquet,
}
