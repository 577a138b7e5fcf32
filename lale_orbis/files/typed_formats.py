"""Read the formats that store column types: Parquet, Arrow, SAS, Stata, SPSS, ARFF and JSON Lines."""

import codecs
import io
import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from ..utils.errors import Note, Parameter, ParameterError
from ..utils.validation import format_values
from .filesystem import TableSizeError, check_shape
from .grids import Notify, decode_text, make_unique_names
from .parsing import MAX_EXACT_DIGITS, convert_to_text, is_missing_label, is_non_response, unify_dtype

_ENCODING = Parameter("encoding")
# Stata's period formats, which pyreadstat returns as counts of periods since 1960.
_PERIODS_PER_YEAR = {"%tw": 52, "%tm": 12, "%tq": 4, "%th": 2}
_ARFF_DATE_ATTRIBUTE = re.compile(
    r"""^([ \t]*@attribute[ \t]+("[^"\n]*"|'[^'\n]*'|\S+)[ \t]+)date\b[ \t]*(.*?)[ \t]*$""", re.I | re.M
)
_JAVA_DATE_FIELDS = {"yyyy": "%Y", "yy": "%y", "MMMM": "%B", "MMM": "%b", "MM": "%m", "M": "%m", "dd": "%d"}
_JAVA_DATE_FIELDS |= {"d": "%d", "HH": "%H", "H": "%H", "hh": "%I", "h": "%I", "mm": "%M", "ss": "%S"}
_JAVA_DATE_FIELDS |= {"SSS": "%f", "a": "%p", "EEEE": "%A", "EEE": "%a", "XXX": "%z", "X": "%z", "Z": "%z"}


def _read_parquet(data: bytes, encoding: None, notify: Notify) -> pd.DataFrame:
    from pyarrow.parquet import ParquetFile

    parquet = ParquetFile(io.BytesIO(data), coerce_int96_timestamp_unit="us")  # Nanoseconds end in 2262.
    check_shape(parquet.metadata.num_rows, parquet.metadata.num_columns)
    return _convert_arrow_table(parquet.read())


def _read_arrow(data: bytes, encoding: None, notify: Notify) -> pd.DataFrame:
    from pyarrow import feather

    if data.startswith((b"ARROW1", b"FEA1")):
        return _convert_arrow_table(feather.read_table(pa.BufferReader(data)))
    return _convert_arrow_table(pa.ipc.open_stream(data).read_all())


def _convert_arrow_table(table: pa.Table) -> pd.DataFrame:
    frame = pd.concat(map(_convert_arrow_column, table.columns), axis=1).set_axis(table.column_names, axis=1)
    return frame.loc[:, ~frame.columns.str.startswith("__index_level_")]  # The index that pandas stores.


def _convert_arrow_column(column: pa.ChunkedArray) -> pd.Series:
    dtype = column.type
    if pa.types.is_dictionary(dtype):
        # Arrow cannot decode a dictionary of string views, which Polars writes.
        value_type = pa.large_string() if pa.types.is_string_view(dtype.value_type) else dtype.value_type
        column = column.cast(pa.dictionary(dtype.index_type, value_type))
        return _convert_arrow_column(column.cast(value_type))
    if pa.types.is_decimal(dtype):
        column = column.cast(pa.string()).cast(pa.float64() if dtype.scale > 0 else pa.string())
    # NumPy stores integers with missing values as floats, which would round long identifiers.
    is_exact = pa.types.is_integer(dtype) or pa.types.is_boolean(dtype)
    return column.to_pandas(types_mapper=pd.ArrowDtype if is_exact else None, date_as_object=False)


def _read_statistical(function_name: str, data: bytes, encoding: str | None, notify: Notify) -> pd.DataFrame:
    """Read `data` with the pyreadstat function `function_name`, then apply date formats and value labels."""
    try:
        frame, metadata = _call_pyreadstat(function_name, data, encoding)
    except UnicodeError, LookupError:
        if encoding is not None:
            problem = f"The file cannot be read as {encoding}. Give its actual "
            raise ParameterError(problem, _ENCODING, ".") from None
        # XPORT declares no encoding, and SAS on Windows writes it in Windows-1252.
        frame = _read_statistical(function_name, data, "cp1252", notify)
        notify(Note("Read the file as Windows-1252. If its text looks wrong, give ", _ENCODING, "."))
        return frame
    for name, display_format in metadata.original_variable_types.items():
        if (period_count := _PERIODS_PER_YEAR.get(str(display_format).replace("-", "")[:3])) is not None:
            frame[name] = _convert_stata_periods(frame[name], period_count)
    for name, labels in metadata.variable_value_labels.items():
        frame[name] = _apply_value_labels(frame[name], labels, notify)
    return frame


def _call_pyreadstat(function_name: str, data: bytes, encoding: str | None) -> tuple[pd.DataFrame, Any]:
    """Return the frame and its metadata. Raise `UnicodeError` or `LookupError` for an invalid encoding."""
    import pyreadstat

    read = getattr(pyreadstat, function_name)
    # ReadStat uses iconv, which lacks most of Python's aliases, such as latin-1.
    options = {"encoding": codecs.lookup(encoding).name.replace("_", "-")} if encoding else {}
    try:
        metadata = read(io.BytesIO(data), metadataonly=True, **options)[1]
        check_shape(metadata.number_rows or 0, metadata.number_columns)
        return read(io.BytesIO(data), **options)
    except pyreadstat.ReadstatError as error:
        if "encoding" in str(error) or "character set" in str(error):  # ReadStat has one exception type.
            raise UnicodeError(str(error)) from error
        raise


def _convert_stata_periods(periods: pd.Series, periods_per_year: int) -> pd.Series:
    """Return the first day of each period."""
    years, offsets = np.divmod(periods.dropna().to_numpy(dtype="int64"), periods_per_year)
    unit, length = ("D", 7) if periods_per_year == 52 else ("M", 12 // periods_per_year)
    days = np.datetime64("1960") + years.astype("m8[Y]") + (offsets * length).astype(f"m8[{unit}]")
    return pd.Series(days.astype("M8[us]"), periods.dropna().index)


def _apply_value_labels(column: pd.Series, labels: dict[Any, str], notify: Notify) -> pd.Series:
    """Return the labels if most distinct values have one, else the values without non-response codes."""
    values = column.dropna().drop_duplicates()
    is_labelled = values.isin(labels)
    missing_labels = {label for label in labels.values() if is_non_response(label) or is_missing_label(label)}
    missing_codes = [code for code in values[is_labelled] if labels[code] in missing_labels]
    if is_labelled[~values.isin(missing_codes)].mean() > 0.5:
        return column.map(labels).fillna(convert_to_text(column)).astype("str")
    if missing_codes:
        notify(
            f"Read {format_values(missing_codes)} in column {column.name!r} as missing, because of the value "
            f"label {format_values(labels[code] for code in missing_codes)}."
        )
    return column.mask(column.isin(missing_codes))


def _read_json_lines(data: bytes, encoding: str | None, notify: Notify) -> pd.DataFrame:
    parse = json.JSONDecoder(parse_int=_parse_json_integer).decode
    lines = decode_text(data, encoding, notify).split("\n")
    return pd.DataFrame([parse(line) for line in lines if line.strip()])


def _parse_json_integer(digits: str) -> int | str:
    """Keep a long integer as text, since a column with missing values would round it to a float."""
    return digits if len(digits.lstrip("-")) > MAX_EXACT_DIGITS else int(digits)


def _read_arff(data: bytes, encoding: str | None, notify: Notify) -> pd.DataFrame:
    """liac-arff has no date type and SciPy no string type, so dates are read as strings, then parsed."""
    import arff

    text = decode_text(data, encoding, notify)
    try:
        content = arff.loads(_ARFF_DATE_ATTRIBUTE.sub(r"\1string", text))
    except arff.ArffException as error:  # Its message can quote a whole record.
        raise ValueError(f"{type(error).__name__} in line {error.line}") from None
    frame = pd.DataFrame(content["data"], columns=[name for name, _ in content["attributes"]])
    for _, quoted_name, pattern in _ARFF_DATE_ATTRIBUTE.findall(text):
        name = quoted_name.strip("\"'")
        frame[name] = pd.to_datetime(frame[name], format=_convert_date_pattern(pattern), utc=True)
    return frame


def _convert_date_pattern(pattern: str) -> str:
    """Convert a Java `SimpleDateFormat` pattern, which may be quoted or empty, to a pandas format."""
    pattern = re.sub(r"""^(["'])(.*)\1$""", r"\2", pattern).replace("\\'", "'")
    token = r"'[^']*'|([A-Za-z])\1*"
    date_format = re.sub(token, lambda match: _JAVA_DATE_FIELDS.get(match[0], match[0].strip("'")), pattern)
    return date_format or "ISO8601"


# For each suffix, the name of the format and its reader.
TYPED_FORMATS: dict[str, tuple[str, Callable[..., pd.DataFrame]]] = {
    ".parquet": ("Parquet", _read_parquet),
    **dict.fromkeys([".feather", ".arrow", ".arrows"], ("Arrow", _read_arrow)),
    ".dta": ("Stata", partial(_read_statistical, "read_dta")),
    ".sas7bdat": ("SAS", partial(_read_statistical, "read_sas7bdat")),
    ".xpt": ("SAS XPORT", partial(_read_statistical, "read_xport")),
    **dict.fromkeys([".sav", ".zsav"], ("SPSS", partial(_read_statistical, "read_sav"))),
    ".por": ("SPSS portable", partial(_read_statistical, "read_por")),
    ".arff": ("ARFF", _read_arff),
    **dict.fromkeys([".jsonl", ".ndjson"], ("JSON Lines", _read_json_lines)),
}
FIXED_ENCODING_SUFFIXES = {".parquet", ".feather", ".arrow", ".arrows", ".por"}
UNSUPPORTED_FORMATS = {".rds": "R", ".rdata": "R", ".rda": "R", ".json": "JSON", ".xml": "XML"}
UNSUPPORTED_FORMATS |= {".pkl": "pickle", ".sqlite": "SQLite", ".h5": "HDF5"}


def read_typed_format(data: bytes, suffix: str, encoding: str | None, notify: Notify) -> pd.DataFrame:
    """Read the columns with their stored types and unique names. Rows are numbered from 1."""
    format_name, read = TYPED_FORMATS[suffix]
    try:
        frame = read(data, encoding, notify)
    except MemoryError, ImportError, ParameterError, TableSizeError:
        raise
    except Exception as error:  # The libraries do not distinguish corruption from unsupported features.
        raise ValueError(
            f"Could not read the file as {format_name} ({error}). Check that it is complete and has "
            "that format, or export it as CSV or Parquet."
        ) from error
    if frame.empty:
        raise ValueError("The file has no rows of data. Export the table again.")
    check_shape(*frame.shape)
    names = frame.columns.astype(str)
    names = names.str.strip() if names.str.strip().is_unique else names
    frame = frame.apply(unify_dtype).set_axis(pd.RangeIndex(1, len(frame) + 1))
    return frame.set_axis(make_unique_names(list(names), notify), axis=1)
