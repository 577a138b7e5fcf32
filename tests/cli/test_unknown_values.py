import json

import pandas as pd
import pytest

AUDIT = "audit rows.csv --target approved --favorable 1 --protected race=5 --protected sex=1 --json"


def write_applications(race_codes, approval_percentages):
    """200 rows for each race code, with sex 1 or 2; and 10 rows with race 5 and sex 3."""
    rows = [
        (race, 1 + index // 100, int(index % 100 < percentage))
        for race, percentage in zip(race_codes, approval_percentages, strict=True)
        for index in range(200)
    ]
    rows += [(race_codes[0], 3, int(index < 8)) for index in range(10)]
    pd.DataFrame(rows, columns=["race", "sex", "approved"]).to_csv("rows.csv", index=False)


def test_bare_value_in_two_columns_is_error(run):
    write_applications([5, 3, 2], [80, 40, 80])
    error = run(f"{AUDIT} --unknown 3", status=2).err
    assert "--unknown race=3" in error and "--unknown sex=3" in error


@pytest.mark.parametrize(("option", "expected_ratio"), [("sex=3", 0.5), ("Race=3", 1), ("race=2,3", 1)])
def test_value_applies_to_named_column_only(run, option, expected_ratio):
    write_applications([5, 3, 2, 4], [80, 40, 80, 80])
    result = json.loads(run(f"{AUDIT} --unknown {option} --unknown sex=3").out)
    assert result["worst_pair"]["estimate"] == pytest.approx(expected_ratio)


@pytest.mark.parametrize(("cell", "option"), [("6.0", "6"), ("6", "6.0"), ("6.00", "race=6")])
def test_integer_code_matches_any_spelling(run, cell, option):
    write_applications(["5", cell, "2"], [80, 20, 60])
    result = json.loads(run(f"{AUDIT} --unknown {option} --unknown sex=3").out)
    assert result["worst_pair"]["estimate"] == pytest.approx(0.75)


@pytest.mark.parametrize(("option", "expected"), [("sex=5", "'sex'"), ("rase=3", "'race'")])
def test_missing_value_or_column_is_error(run, option, expected):
    write_applications([5, 3], [80, 40])
    assert expected in run(f"{AUDIT} --unknown {option}", status=2).err
