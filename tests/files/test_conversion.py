"""Conversion of cells to numbers, dates, booleans and categories."""

import warnings

import numpy as np
import pandas as pd
import pytest

from lale_orbis.files.tables import read_raw, read_table
from lale_orbis.utils.errors import Parameter, ParameterError


@pytest.fixture
def make_raw_table(tmp_path):
    def write_and_read(columns, sep=";", **options):
        pd.DataFrame(columns).assign(other="x").to_csv(tmp_path / "table.csv", sep=sep, index=False)
        return read_raw(tmp_path / "table.csv", **{"tell": lambda note: None, **options})

    return write_and_read


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["1", "+2", "3.0", "1e3", "-.5"], [1, 2, 3, 1000, -0.5]),
        (["1,5", "1.234", "1.234.567,25"], [1.5, 1234, 1234567.25]),
        (["1.5", "1,234", "12,34,567"], [1.5, 1234, 1234567]),
        (["0,125", "1,250"], [0.125, 1.25]),
        (["1\u00a0234,5", "1'234"], [1234.5, 1234]),
        (["(12.5)", "12.5-", "\u221212.5", "\uff11\uff12"], [-12.5, -12.5, -12.5, 12]),
        (["$1,200.50", "-$3", "($4)", "5"], [1200.5, -3, -4, 5]),
        (["12,5 €", "-3 €"], [12.5, -3]),
        (["36 months", " 60 months"], [36, 60]),
        (["12%", "7.5 %"], [0.12, 0.075]),
        (["1", "NA", "n/a", "#DIV/0!", "inf", "?", ""], [1, *[np.nan] * 6]),
    ],
)
def test_numbers_are_parsed(make_raw_table, cells, numbers):
    np.testing.assert_array_equal(make_raw_table({"a": cells}).typed()["a"], numbers)


@pytest.mark.parametrize(
    "cells",
    [
        ["None", "Basic", "NA"],
        ["None", "NA"],
        ["007", "12"],
        ["12345678901234567890", "12345678901234567891"],
        ["1", "2", "3", "more"],
        ["1-5", "6-10"],
        ["1 year", "2 years"],
        ["9th", "10th"],
        ["may", "jun"],
        ["1.2.3", "1.2.4"],
        ["$5", "€5", "£5"],
    ],
)
def test_non_numeric_text_is_preserved(make_raw_table, cells):
    assert make_raw_table({"a": cells}).typed()["a"].tolist() == cells


@pytest.mark.parametrize(
    "cells",
    [
        ["2024-01-31", "2024-04-03 13:05"],
        ["2024-01-31T01:00:00+01:00", "2024-04-03T13:05:00Z"],
        ["2024/01/31", "2024/4/3 1:05 PM"],
        ["31/01/2024", "03/04/2024 13:05:00"],
        ["1/31/24", "4/3/24 1:05 pm"],
        ["31.01.2024", "3.4.2024 13:05"],
        ["31 Jan 2024", "April 3, 2024 13:05"],
        ["31-JAN-24", "2024-04-03 13:05"],
    ],
)
def test_dates_are_parsed(make_raw_table, cells):
    assert make_raw_table({"a": cells}).typed()["a"].tolist() == [
        pd.Timestamp("2024-01-31"),
        pd.Timestamp("2024-04-03 13:05"),
    ]


def test_zero_padded_number_is_reported(make_raw_table):
    with pytest.warns(UserWarning, match="'a'.*'05'.*row 2"):
        make_raw_table({"a": ["05", *map(str, range(6, 30))]}, tell=warnings.warn).typed()


def test_booleans_are_parsed(make_raw_table):
    table = make_raw_table({"a": ["TRUE", "false"], "b": ["True", ""]}).typed()
    assert (table["a"].dtype, table["a"].tolist(), table["b"].dtype) == (bool, [True, False], "boolean")


def test_spellings_are_merged_except_in_identifiers(make_raw_table):
    assert make_raw_table({"a": ["MALE", " Male", "Male ", "female"]}).typed()["a"].tolist() == [
        "Male"
    ] * 3 + ["female"]
    identifiers = ["aB", "Ab", *(f"k{n}" for n in range(200))]
    assert make_raw_table({"a": identifiers}).typed()["a"].tolist() == identifiers


@pytest.mark.parametrize(
    ("cell", "option", "evidence", "value"),
    [
        ("1,234", {"decimal": ","}, "0,5", 1.234),
        ("1,234", {"decimal": "."}, "0.5", 1234),
        ("1.234", {"decimal": ","}, "0,5", 1234),
        ("03/04/2024", {"date_order": "dmy"}, "31/01/2024", pd.Timestamp("2024-04-03")),
        ("03/04/2024", {"date_order": "mdy"}, "01/31/2024", pd.Timestamp("2024-03-04")),
    ],
)
def test_ambiguous_format_is_resolved_by_option_or_other_column(
    make_raw_table, cell, option, evidence, value
):
    with pytest.raises(ParameterError, match=f"'a'.*'{cell}'.*row 2") as raised:
        make_raw_table({"a": [cell]}).typed()
    assert Parameter(*next(iter(option.items()))) in raised.value.args
    assert make_raw_table({"a": [cell]}, **option).typed()["a"][0] == value
    assert make_raw_table({"a": [cell], "b": [evidence]}).typed()["a"][0] == value
    assert make_raw_table({"a": [cell], "b": [evidence]}).typed(columns=["a"])["a"][0] == value


def test_comma_separated_file_defaults_to_decimal_point(make_raw_table):
    assert make_raw_table({"a": ["1.234"]}, sep=",").typed()["a"][0] == 1.234


@pytest.mark.parametrize(
    ("cells", "invalid_cell"),
    [
        ([f"{n}.5" for n in range(30)], "about 12"),
        ([f"{n}.5" for n in range(30)], "12,5"),
        ([f"{n}/01/2024" for n in range(1, 31)], "01/31/2024"),
    ],
)
def test_invalid_cell_is_located(make_raw_table, cells, invalid_cell):
    table = make_raw_table({"a": [*cells, invalid_cell]})
    with pytest.raises(ParameterError, match=f"'a'.*'{invalid_cell}'.*row 32.*kinds"):
        table.typed()
    assert table.typed({"a": "category"})["a"].dtype == "category"
    assert list(table.typed(columns=["other"])) == ["other"]


def test_single_row_is_read_with_explicit_kinds(make_raw_table):
    table = make_raw_table(
        {"ID": [" 007a"], "Age": ["09"], "Zip Code": ["12"], "cover": ["None"], "pay": ["NA"], "day": [""]}
    )
    kinds = {"age": "number", "zip_code": "category", "cover": "category", "pay": "number", "day": "date"}
    expected = {
        "age": [9],
        "zip_code": pd.Categorical(["12"]),
        "cover": pd.Categorical(["None"]),
        "pay": [np.nan],
        "day": pd.array([None], "datetime64[us]"),
    }
    pd.testing.assert_frame_equal(table.typed(kinds, kinds), pd.DataFrame(expected))
    assert table.text(["ID", "Age"]).iloc[0].tolist() == [" 007a", "09"]


@pytest.mark.parametrize(
    ("kinds", "message"),
    [
        ({"income": "date"}, "'income'.*'45000'.*row 2.*date"),
        ({"other": "number"}, "'other'.*'x'.*row 2.*number"),
        ({"incme": "number"}, "'incme'.*'income'"),
        ({"income": "float"}, "'income'.*'float'"),
    ],
)
def test_invalid_kind_or_column_is_rejected(make_raw_table, kinds, message):
    with pytest.raises(ValueError, match=message):
        make_raw_table({"income": ["45000"]}).typed(kinds)


AMOUNTS = [f"{n}.5" for n in range(30)]


def test_repeated_word_among_numbers_is_missing_and_stored(make_raw_table):
    with pytest.warns(UserWarning, match=r"'Exempt'.*'a'.*40"):
        table, formats = make_raw_table(
            {"a": AMOUNTS + ["Exempt"] * 40}, tell=warnings.warn
        ).convert_with_formats({}, ["a"], {})
    np.testing.assert_array_equal(table.a, [*map(float, AMOUNTS), *[np.nan] * 40])
    assert make_raw_table({"a": ["EXEMPT"]}).typed({"a": "number"}, ["a"], formats).a.isna().all()


def test_format_omits_rare_words(make_raw_table):
    _, formats = make_raw_table({"a": AMOUNTS + ["Jo Smith"] * 4}).convert_with_formats({}, ["a"], {})
    assert "Smith" not in str(formats)


@pytest.mark.parametrize("codes", [["V44", "E909"], ["V44", "V44"], ["038.9", "38.9"]])
def test_codes_among_numbers_become_categories(make_raw_table, codes):
    assert make_raw_table({"a": AMOUNTS + codes}).typed().a.tolist() == AMOUNTS + codes


def test_all_ambiguous_columns_are_reported_together(make_raw_table):
    columns = {"a": [*AMOUNTS, "<5"], "b": [*AMOUNTS, "ten"], "c": ["03/04/2024"] * 31}
    with pytest.raises(ValueError, match=r"(?s)'a'.*'<5'.*'b'.*'ten'.*'c'.*'03/04/2024'"):
        make_raw_table(columns).typed()


def test_two_digit_years_are_contiguous(make_raw_table):
    current_year = pd.Timestamp.now().year
    for years in (
        range(current_year - 77, current_year - 20),
        range(current_year - 95, current_year - 60),
        range(current_year - 3, current_year + 31),
        [current_year - 70],
    ):
        for template in "12/16/{}", "16-Dec-{} 10:30":
            cells = [template.format(str(year)[2:]) for year in years]
            last_year = years[-1] if len(years) == 35 else None  # They could also be maturity dates.
            assert make_raw_table({"a": cells}, last_year=last_year).typed().a.dt.year.tolist() == list(years)


@pytest.mark.parametrize(
    ("training_cell", "new_cell", "message"),
    [
        ("€12", "£12", "'£'.*'€'"),
        ("12.5", "12.5%", "'%'"),
        ("12%", "12", "'%'"),
        ("31/01/2024", "01/31/2024", "date_order='mdy'"),
        ("0,5", "0.5", "decimal='.'"),
    ],
)
def test_format_that_differs_from_training_is_rejected(make_raw_table, training_cell, new_cell, message):
    _, formats = make_raw_table({"a": [training_cell]}).convert_with_formats({}, ["a"], {})
    with pytest.raises(ValueError, match=f"Column 'a'.*{message}"):
        make_raw_table({"a": [new_cell]}).typed(written_as=formats)


def test_training_format_is_default_unless_file_contradicts_it(make_raw_table):
    formats = {"a": {"date_order": "dmy"}}
    assert make_raw_table({"a": ["03/04/2024"]}).typed(written_as=formats).a[0] == pd.Timestamp("2024-04-03")
    with pytest.raises(ValueError, match=r"'a'.*date_order='mdy'"):
        make_raw_table({"a": ["03/04/2024"], "b": ["01/31/2024"]}).typed(columns=["a"], written_as=formats)


def test_numeric_codes_are_padded_as_in_training(make_raw_table):
    _, formats = make_raw_table({"a": ["007", "120"]}).convert_with_formats({}, ["a"], {})
    assert make_raw_table({"a": ["7", "120.0"]}).typed({"a": "category"}, ["a"], formats).a.tolist() == [
        "007",
        "120",
    ]


def test_percentages_are_compatible_with_fractions(make_raw_table):
    for training_cell, new_cell in ("0.125", "12.5%"), ("12.5%", "0.125"):
        _, formats = make_raw_table({"a": [training_cell]}).convert_with_formats({}, ["a"], {})
        assert make_raw_table({"a": [new_cell]}).typed(written_as=formats).a[0] == 0.125


def test_sentinel_date_does_not_shift_century(make_raw_table):
    _, formats = make_raw_table({"a": ["1963-07-20", "9999-12-31"]}).convert_with_formats({}, ["a"], {})
    assert make_raw_table({"a": ["07/20/63"]}).typed(written_as=formats).a[0].year == 1963


def test_trailing_period_is_removed_from_labels(make_raw_table):
    assert make_raw_table({"a": ["Male", "Male.", "Male"]}).typed({"a": "label"}).a.tolist() == ["Male"] * 3


@pytest.mark.parametrize(
    "periods",
    [
        ["2024Q2", "2023Q4"],
        ["2024-Q2", "2023 q4"],
        ["Q2 2024", "Q4-2023"],
        ["Apr 2024", "October 2023"],
        ["04/2024", "10/2023"],
        ["2024-04", "2023/10"],
    ],
)
def test_months_and_quarters_are_parsed_as_times(tmp_path, periods):
    pd.DataFrame({"when": [*periods, None], "n": 1}).to_csv(tmp_path / "a.csv", index=False)
    times = read_table(tmp_path / "a.csv", kinds={"when": "time"}).when
    assert times.tolist() == [pd.Timestamp("2024-04-01"), pd.Timestamp("2023-10-01"), pd.NaT]
