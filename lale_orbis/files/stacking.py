"""Concatenate the tables of two files, such as a training file and a test file."""

import pandas as pd

from .parsing import normalize_label


def get_column_kinds(table: pd.DataFrame) -> dict[str, str]:
    """Return the `kinds` with which `read_table` reads another file like `table`. Booleans need none."""
    kinds = {"i": "number", "f": "number", "M": "date", "O": "category"}
    return {name: kinds[dtype.kind] for name, dtype in table.dtypes.items() if dtype.kind in kinds}


def stack(first: pd.DataFrame, second: pd.DataFrame) -> pd.DataFrame:
    """Concatenate the rows of two tables.

    Parameters
    ----------
    first : DataFrame
        Determines the columns of the result, and the spelling of its categories.
    second : DataFrame
        The rows to append. They have missing values in the columns that it lacks.

    Returns
    -------
    DataFrame
        The rows of both, indexed from 0.

    Examples
    --------
    >>> stack(pd.DataFrame({"sex": ["Male"]}), pd.DataFrame({"sex": ["MALE", "Other"]})).sex.tolist()
    ['Male', 'Male', 'Other']
    """
    columns = {}
    for name, column in first.items():
        appended = second[name] if name in second else column.iloc[:0].reindex(second.index)
        if column.dtype.kind == "O":
            appended = _match_spellings(appended, column)
        combined = pd.concat([column, appended], ignore_index=True)
        columns[name] = combined.astype("category") if column.dtype == "category" else combined
    return pd.DataFrame(columns, pd.RangeIndex(len(first) + len(second)))


def _match_spellings(column: pd.Series, reference: pd.Series) -> pd.Series:
    known_values = reference.dropna().unique().tolist()
    by_key = {normalize_label(value): value for value in known_values}
    new_values = set(column.dropna().unique().tolist()) - set(known_values)
    spellings = {value: by_key.get(normalize_label(value), str(value)) for value in new_values}
    return column.astype(object).map(lambda value: spellings.get(value, value)).astype("str")
