import numpy as np
import pandas as pd
import pytest

from lale_orbis.checks import find_calendar_columns


def make_dates(first_year, year_count, row_count=2000):
    days = np.random.default_rng(first_year).integers(365 * year_count, size=row_count)
    return pd.Series(pd.Timestamp(first_year, 1, 1) + pd.to_timedelta(days, "D"))


ENCODERS = {
    "date": lambda dates: dates,
    "zoned": lambda dates: dates.dt.tz_localize("UTC"),
    "objects": lambda dates: dates.dt.date,
    "gaps": lambda dates: dates.mask(dates.index % 7 == 0),
    "year": lambda dates: dates.dt.year,
    "yyyymm": lambda dates: dates.dt.strftime("%Y%m").astype(int),
    "yyyymmdd": lambda dates: dates.dt.strftime("%Y%m%d").astype(float),
    "month as text": lambda dates: dates.dt.strftime("%Y-%m"),
    "quarter": lambda dates: dates.dt.to_period("Q"),
    "unix": lambda dates: (dates - pd.Timestamp(0)).dt.total_seconds(),
}


@pytest.mark.parametrize("encode", ENCODERS.values(), ids=list(ENCODERS))
def test_row_date_is_detected_but_birth_date_is_not(encode):
    frame = pd.DataFrame({"a": encode(make_dates(1950, 50)), "b": encode(make_dates(2020, 4))})
    assert find_calendar_columns(frame) == ["b"]
    assert find_calendar_columns(frame.sort_values("a")) == ["b"]


def test_earlier_wider_date_is_personal():
    frame = pd.DataFrame({"opened": make_dates(2012, 10), "applied": make_dates(2022, 2)})
    assert find_calendar_columns(frame) == ["applied"]
    assert find_calendar_columns(frame[["opened"]]) == ["opened"]  # Alone, it may be the row date.


def test_dates_derived_from_row_date_are_detected():
    applied = make_dates(2016, 6)
    frame = pd.DataFrame({"applied": applied, "due": applied + pd.Timedelta(days=900)})
    frame["exported"] = pd.Timestamp("2025-01-01")
    frame["closed"] = applied.astype("datetime64[s]").mask(frame.index % 2 == 0, np.datetime64("9999-12-31"))
    assert find_calendar_columns(frame) == list(frame)


def test_amounts_codes_and_durations_are_not_dates():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "area": rng.integers(1900, 2600, 500),
            "price": rng.integers(200_000, 205_000, 500),
            "pressure": rng.normal(2000, 1, 500),
            "waited": pd.to_timedelta(rng.integers(90, size=500), "D"),
            "size": rng.choice(["2020-10", "small"], 500),
            "empty": np.nan,
        }
    )
    assert find_calendar_columns(frame) == []
