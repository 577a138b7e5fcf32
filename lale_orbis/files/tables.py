"""Read a table from a file in two steps: `read_raw` finds its cells, and `RawTable.typed` converts them."""

import os
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pandas as pd

from ..utils.errors import AmbiguousInputError, Parameter, ParameterError, raise_combined_error
from ..utils.validation import find_name
from . import grids
from .conversion import CONVENTIONS, KINDS, ColumnConverter, ColumnFormat
from .filesystem import get_format_suffix, read_bytes
from .typed_formats import FIXED_ENCODING_SUFFIXES, TYPED_FORMATS, UNSUPPORTED_FORMATS, read_typed_format


def read_table(
    path: str | os.PathLike[str],
    *,
    kinds: Mapping[str, str] | None = None,
    columns: Iterable[str] | None = None,
    written_as: Mapping[str, ColumnFormat] | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Read a table from a file, and convert its columns.

    Parameters
    ----------
    path : path-like
        The file, which may be compressed.
    kinds, columns, written_as : optional
        As for `RawTable.typed`.
    **options
        As for `read_raw`.

    Returns
    -------
    DataFrame

    Examples
    --------
    >>> from tempfile import TemporaryDirectory
    >>> with TemporaryDirectory() as directory:
    ...     _ = Path(directory, "loans.csv").write_text("id;income\\n007;1.200,5\\n")
    ...     read_table(Path(directory, "loans.csv")).to_dict("list")
    {'id': ['007'], 'income': [1200.5]}
    """
    return read_raw(path, **options).typed(kinds, columns, written_as)


def read_raw(
    path: str | os.PathLike[str],
    *,
    sheet: str | None = None,
    header_row: int | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    date_order: str | None = None,
    last_year: int | None = None,
    tell: grids.Notify = warnings.warn,
) -> RawTable:
    """Read a file's header and data rows, without converting the cells. Omitted options are detected.

    Parameters
    ----------
    path : path-like
        The file, which may be compressed.
    sheet : str, optional
        The name of a workbook's sheet.
    header_row : int, optional
        The row number of the header, counted from 1, or 0 if there is none.
    separator : str, optional
        The field separator: one character, "tab" or "space".
    encoding : str, optional
        The text encoding.
    decimal : {".", ","}, optional
        The decimal mark of ambiguous columns, such as one with only "1,234".
    date_order : {"dmy", "mdy"}, optional
        The order of day and month in ambiguous columns.
    last_year : int, optional
        The latest year that two digits may stand for.
    tell : callable, default=warnings.warn
        Receives a message for each assumption and each skipped row.

    Returns
    -------
    RawTable
    """
    explicit_format = _check_format_options(decimal=decimal, date_order=date_order, last_year=last_year)
    path = Path(path).expanduser()
    data = read_bytes(path)
    suffix = ".parquet" if data[:4] == data[-4:] == b"PAR1" else get_format_suffix(path)
    if name := UNSUPPORTED_FORMATS.get(suffix):
        raise ValueError(f"{name} files are not supported. Export the table as CSV or Parquet.")
    is_workbook = data.startswith(grids.WORKBOOK_SIGNATURES)
    if encoding is not None and (is_workbook or suffix in FIXED_ENCODING_SUFFIXES):
        problem = f" does not apply to {path.name}, whose format fixes the encoding. Omit it."
        raise ParameterError(Parameter("encoding"), problem)
    if is_workbook:
        cells = grids.extract_table(grids.read_sheet(data, sheet, tell), header_row, tell)
        return RawTable(cells, explicit_format, tell)
    if sheet is not None:
        raise ParameterError(f"{path.name} is not a workbook. Omit ", Parameter("sheet"), ".")
    if suffix in TYPED_FORMATS:
        return RawTable(
            read_typed_format(data, suffix, encoding, tell), explicit_format, tell, has_types=True
        )

    text = grids.decode_text(data, encoding, tell)
    del data  # Lowers the peak memory.
    separator = grids.resolve_separator(text, separator)
    cells = grids.extract_table(grids.parse_delimited(text, separator), header_row, tell)
    return RawTable(cells, explicit_format, tell, is_comma_separated=separator == ",")


def _check_format_options(**options: Any) -> ColumnFormat:
    """Validate the options that are not None, and return them."""
    options = {key: value for key, value in options.items() if value is not None}
    for key, value in options.items():
        if value not in CONVENTIONS.get(key, range(1900, 2200)):
            expected = " or ".join(map(repr, CONVENTIONS.get(key, ()))) or "a year such as 2010"
            raise ParameterError(Parameter(key), f" must be {expected}, got {value!r}.")
    return options


@dataclass(frozen=True)
class RawTable:
    """The unconverted data rows of a file, as `read_raw` returns them."""

    cells: pd.DataFrame  # Indexed by the row number in the file.
    explicit_format: ColumnFormat  # The options of `read_raw` that apply to all columns.
    tell: grids.Notify
    has_types: bool = False  # Whether the file stores column types, so that the text "12" stays text.
    is_comma_separated: bool = False

    @property
    def columns(self) -> list[str]:
        return list(self.cells.columns)

    def text(self, columns: Iterable[str] | None = None) -> pd.DataFrame:
        """Return columns as text, exactly as in the file.

        Parameters
        ----------
        columns : iterable of str, optional
            The columns to return. By default, all.

        Returns
        -------
        DataFrame
        """
        names = self.columns if columns is None else list(columns)
        return self.typed(dict.fromkeys(names, "text"), names)

    def typed(
        self,
        kinds: Mapping[str, str] | None = None,
        columns: Iterable[str] | None = None,
        written_as: Mapping[str, ColumnFormat] | None = None,
    ) -> pd.DataFrame:
        """Convert columns to numbers, dates, booleans, or text with merged spellings.

        Parameters
        ----------
        kinds : dict, optional
            Overrides the inferred kind of some columns: "number", "date", "category" (the `category` dtype),
            "text" (exactly as in the file), "label" (inferred, with markers such as "NA" as missing) or
            "time" (inferred, with months and quarters as dates).
        columns : iterable of str, optional
            The columns to convert, in any letter case; the result has these spellings. By default, all.
        written_as : dict, optional
            The expected format of each column, such as a model's `written_as_`.

        Returns
        -------
        DataFrame
        """
        return self.convert_with_formats(kinds or {}, columns, written_as or {})[0]

    def convert_with_formats(
        self, kinds: Mapping[str, str], columns: Iterable[str] | None, written_as: Mapping[str, ColumnFormat]
    ) -> tuple[pd.DataFrame, dict[str, ColumnFormat]]:
        """Return the result of `typed`, and the detected format of each column."""
        for name, kind in kinds.items():
            if kind not in KINDS:
                raise ValueError(f"The kind of {name!r} must be one of {', '.join(KINDS)}, got {kind!r}.")
        file_columns = self.columns
        kinds = {find_name(name, file_columns): kind for name, kind in kinds.items()}
        converted, formats, errors = {}, {}, []
        for name in file_columns if columns is None else columns:
            cells, training_format = self.cells[find_name(name, file_columns)], written_as.get(name, {})
            converter = ColumnConverter(
                {key: value for key, value in training_format.items() if key not in self.explicit_format},
                partial(self._get_default, cells, training_format, written_as),
                self.tell,
            )
            try:
                converted[name] = converter.convert_cells(cells, kinds.get(cells.name), self.has_types)
            except AmbiguousInputError as error:
                errors.append(error)
            formats[name] = self.explicit_format | converter.detected_format
        raise_combined_error(errors)
        return pd.DataFrame(converted, self.cells.index).reset_index(drop=True), formats

    def _get_default(
        self,
        cells: pd.Series,
        training_format: ColumnFormat,
        written_as: Mapping[str, ColumnFormat],
        key: str,
    ) -> Any:
        """Resolve an ambiguous `key` by the explicit option, else by training, else by the other columns."""
        if key in self.explicit_format or key not in CONVENTIONS:
            return (training_format | self.explicit_format).get(key)
        in_file = {other[key] for other in self._unambiguous_formats if key in other}
        if key in training_format:  # A convention that no training column had takes precedence.
            in_training = {other.get(key) for other in written_as.values()}
            return min(in_file - in_training, default=training_format[key])
        if not in_file and key == "decimal" and self.is_comma_separated and not training_format.get("whole"):
            return None if cells.str.contains(",").any() else "."
        return min(in_file) if len(in_file) == 1 else None

    @cached_property
    def _unambiguous_formats(self) -> list[ColumnFormat]:
        """The format that each column has without any default."""
        formats = []
        for _, cells in self.cells.head(10_000).items():
            converter = ColumnConverter({}, get_default=lambda key: None, notify=lambda message: None)
            with suppress(AmbiguousInputError):
                converter.convert_cells(cells, None, self.has_types)
            formats.append(converter.detected_format)
        return formats


@dataclass(frozen=True)
class TableSource:
    """The origin of a table, a named dataset or a file, with all that is needed to load it again."""

    dataset: str | None = None
    path: Path | None = None
    options: dict[str, Any] = field(default_factory=dict)  # The keyword arguments of `read_raw`.
    kinds: dict[str, str] = field(default_factory=dict)
    written_as: dict[str, ColumnFormat] = field(default_factory=dict)
    dropped: list[str] = field(default_factory=list)
    test: TableSource | None = None  # A second file, with the held-out rows.

    @property
    def name(self) -> str:
        """The display name. It omits the directory, which may contain a user name."""
        if self.path is not None:
            return self.path.name
        return "loans (synthetic)" if self.dataset == "loans" else str(self.dataset)
