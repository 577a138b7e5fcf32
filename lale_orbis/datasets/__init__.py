"""Public benchmark tables and a synthetic loan table, each with its `fairness_info`."""

import os
import shutil
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from .loans import make_loans

__all__ = ["load", "make_loans", "names", "people"]

_RETRY_COUNT = 3


@dataclass(frozen=True)
class CatalogEntry:
    """The source, the label, the protected groups and the column roles of a public dataset."""

    row_count: int  # Before preprocessing.
    target: str
    favorable: str | int
    protected_attributes: list[dict[str, Any]]
    source: int | str | None = None  # An OpenML ID, the URL of a CSV file, or None if it needs an agreement.
    person: str | None = None  # The column of person identifiers.
    dropped_columns: Sequence[str] = ()  # In neither variant.
    paper_only_columns: Sequence[str] = ()  # Leaks and weights that the ORBIS paper kept.
    default_only_columns: Sequence[str] = ()
    categorical_columns: Sequence[str] = ()  # Numeric codes.
    unfavorable: str | int | None = None  # If set, it replaces all labels other than `favorable`.
    preprocess: str | None = None  # A key of `_PREPROCESSORS`.


def _preprocess_compas(table: pd.DataFrame, variant: str) -> pd.DataFrame:
    """Apply ProPublica's row filters, and keep the two largest races and what was known at screening."""
    table = table[
        table["days_b_screening_arrest"].between(-30, 30)
        & (table["is_recid"] != -1)
        & (table["c_charge_degree"] != "O")
        & table["race"].isin(["Caucasian", "African-American"])
    ]
    columns = ["sex", "race", "age_cat", "c_charge_degree", "priors_count"]
    if variant == "paper":
        bins = pd.cut(table["priors_count"], [-1, 0, 3, float("inf")], labels=["0", "1 to 3", "More than 3"])
        table = table.assign(priors_count=bins.astype("str"))
    else:
        columns += ["age", "juv_fel_count", "juv_misd_count", "juv_other_count", "c_charge_desc"]
    return table[[*columns, "two_year_recid"]]


def _preprocess_speeddating(table: pd.DataFrame, variant: str) -> pd.DataFrame:
    """Drop OpenML's derived columns: a flag for missing values and a binned copy of most ratings."""
    derived = [name for name in table if name == "has_null" or (name.startswith("d_") and name != "d_age")]
    return table.drop(columns=derived)


def _preprocess_meps(table: pd.DataFrame, variant: str) -> pd.DataFrame:
    non_categorical = {"AGE", "PCS42", "MCS42", "K6SUM42", "RACE", "UTILIZATION", "PERWT15F"}
    return table.astype({name: "category" for name in table if name not in non_categorical})


def _preprocess_diabetes(table: pd.DataFrame, variant: str) -> pd.DataFrame:
    """The source has "?" for a missing value, and "Unknown/Invalid" for a missing gender."""
    return table.mask(table.isin(["?", "Unknown/Invalid"]))


_PREPROCESSORS = {
    "compas": _preprocess_compas,
    "speeddating": _preprocess_speeddating,
    "meps": _preprocess_meps,
    "diabetes": _preprocess_diabetes,
}
_CATALOG_TEXT = Path(__file__).with_name("catalog.toml").read_text(encoding="utf-8")
CATALOG = {name: CatalogEntry(**fields) for name, fields in tomllib.loads(_CATALOG_TEXT).items()}


def names() -> list[str]:
    """List the names that `load` accepts.

    Examples
    --------
    >>> names()[:3]
    ['loans', 'ricci', 'tae']
    """
    return ["loans", *CATALOG]


def load(name: str, variant: str = "default") -> tuple[pd.DataFrame, pd.Series, dict[str, Any]]:
    """Load a named dataset.

    `loans` is synthetic and built in. The others are read from the directory in the environment variable
    `LALE_ORBIS_DATA` if that is set, and are otherwise downloaded once into a cache.

    Parameters
    ----------
    name : str
        One of `names()`.
    variant : {"default", "paper"}, default="default"
        "default" has no label leaks, identifiers or survey weights. "paper" has the columns of the ORBIS
        paper's experiments, leaks included. Both have the same rows, and neither is encoded.

    Returns
    -------
    X : DataFrame
    y : Series
    info : dict
        Lale's `fairness_info`.

    Examples
    --------
    >>> X, y, info = load("loans")
    >>> info["favorable_labels"]
    ['approved']
    """
    _check_name(name)
    if variant not in ("default", "paper"):
        raise ValueError(f"variant must be 'default' or 'paper', got {variant!r}.")
    if name == "loans":
        return make_loans()

    entry, table = CATALOG[name], _load_table(name, variant)
    y = table[entry.target]
    if entry.unfavorable is not None:
        y = y.where(y == entry.favorable, entry.unfavorable)
    excluded = entry.default_only_columns if variant == "paper" else entry.paper_only_columns
    # `fetch_openml` has already dropped the columns that OpenML marks as row identifiers.
    X = table.drop(columns=[entry.target, *entry.dropped_columns, *excluded], errors="ignore")
    info = {
        "favorable_labels": [entry.favorable],
        "protected_attributes": deepcopy(entry.protected_attributes),
    }
    return X.astype(dict.fromkeys(entry.categorical_columns, "category")), y, info


def people(name: str) -> pd.Series | None:
    """Load the person identifier of each row of a named dataset, to pass as `people`.

    Parameters
    ----------
    name : str
        One of `names()`.

    Returns
    -------
    Series or None
        None if the dataset has no person identifiers.

    Examples
    --------
    >>> people("loans") is None
    True
    """
    _check_name(name)
    if name == "loans" or CATALOG[name].person is None:
        return None
    return _load_table(name, "default")[CATALOG[name].person]


def get_local_path(name: str) -> Path | None:
    """Return the path of dataset `name` under `LALE_ORBIS_DATA`, or None if that variable is not set."""
    directory = os.environ.get("LALE_ORBIS_DATA")
    return Path(directory).expanduser() / f"{name}.csv.gz" if directory else None


def _check_name(name: str) -> None:
    if name not in names():
        raise ValueError(f"There is no dataset {name!r}. Choose from: {', '.join(names())}.")


def _load_table(name: str, variant: str) -> pd.DataFrame:
    table = _read_source(name, entry := CATALOG[name])
    table = _PREPROCESSORS[entry.preprocess](table, variant) if entry.preprocess else table
    return table.reset_index(drop=True)


def _read_source(name: str, entry: CatalogEntry) -> pd.DataFrame:
    if (path := get_local_path(name)) and path.exists():
        try:
            return _validate_table(_read_csv(path), entry)
        except (ValueError, EOFError, OSError) as error:
            raise ValueError(f"{path} is not the {name} table ({error}). Replace the file.") from error
    if entry.source is None:
        raise FileNotFoundError(
            f"{name} is not downloaded automatically, because MEPS has a data use agreement "
            "(https://meps.ahrq.gov/data_stats/data_use.jsp). Once you accept it, save the extract of HC-181 "
            f"that docs/datasets.md describes as {name}.csv.gz, and set LALE_ORBIS_DATA to its directory."
        )
    if path:
        raise FileNotFoundError(
            f"LALE_ORBIS_DATA is {path.parent}, which has no {name}.csv.gz. "
            "Put the file there, or unset the variable to download the table."
        )
    return _download_table(name, entry)


def _download_table(name: str, entry: CatalogEntry) -> pd.DataFrame:
    import pooch
    from sklearn.datasets import fetch_openml

    cache_root = Path(os.environ.get("LALE_ORBIS_CACHE") or pooch.os_cache("lale-orbis")).expanduser()
    cache_directory = cache_root / f"{name}.download"
    try:
        if isinstance(entry.source, str):
            cache = pooch.create(cache_directory, "", retry_if_failed=_RETRY_COUNT)
            cache.registry["table.csv"], cache.urls["table.csv"] = None, entry.source
            return _validate_table(_read_csv(cache.fetch("table.csv")), entry)
        # The pandas parser splits text at commas inside single quotes.
        options = {"parser": "liac-arff", "target_column": None, "as_frame": True, "n_retries": _RETRY_COUNT}
        download = fetch_openml(data_id=entry.source, data_home=cache_directory, **options)
        return _validate_table(download.frame, entry)
    except OSError as error:
        raise OSError(
            f"Could not download {name} ({error}). Check the connection, "
            f"or set LALE_ORBIS_DATA to a directory that contains {name}.csv.gz."
        ) from error
    except ValueError as error:
        shutil.rmtree(cache_directory, ignore_errors=True)  # Otherwise an error page would stay cached.
        raise ValueError(
            f"The download is not the {name} table ({error}). It was discarded; try again later."
        ) from error


def _read_csv(path: Path | str) -> pd.DataFrame:
    return pd.read_csv(path, keep_default_na=False, na_values=[""], low_memory=False)


def _validate_table(table: pd.DataFrame, entry: CatalogEntry) -> pd.DataFrame:
    if len(table) != entry.row_count or entry.target not in table:
        raise ValueError(
            f"expected {entry.row_count:,} rows and a column {entry.target!r}, "
            f"got {len(table):,} rows and the columns {list(table)[:5]}..."
        )
    return pd.DataFrame({name: _normalize_dtype(column) for name, column in table.items()})


def _normalize_dtype(column: pd.Series) -> pd.Series:
    """Give a column the same dtype from CSV and from ARFF, which has codes as text and counts as floats."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype("str")
    with suppress(ValueError):
        numbers = pd.to_numeric(column)
        return numbers.astype("int64") if (numbers % 1 == 0).all() else numbers
    return column.astype("str")
