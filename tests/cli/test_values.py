import json
from math import inf

import pandas as pd
import pytest

from lale_orbis.cli import values
from lale_orbis.groups import Groups


def parse_protected(text, frame):
    return values.parse_protected(text, frame, {})


def parse_values(text, column):
    return values.ValueParser(column, {}).parse_values(text)


FRAME = pd.DataFrame(
    {
        "Sex": ["Male", "Female", "Male", None],
        "race": ["White", "Asian", "Black", "Mixed, other"],
        "age": [18, 25, 26, 70],
        "pay": [0.5, 25.0, 25.01, None],
        "code": pd.Categorical([1, 2, 2, 1]),
        "income": [">50K", "<=50K", "<=50K", ">50K"],
        "age>40": [False, False, False, True],
    }
)


@pytest.mark.parametrize(
    ("text", "feature", "group"),
    [
        ("sex=Male", "Sex", ["Male"]),
        (" SEX == male ", "Sex", ["Male"]),
        ("race=White, asian", "race", ["White", "Asian"]),
        ("race=Mixed, other", "race", ["Mixed, other"]),
        ("age>=25", "age", [[25, inf]]),
        ("age > 25", "age", [[26, inf]]),
        ("age<25", "age", [[-inf, 24]]),
        ("age<=25", "age", [[-inf, 25]]),
        ("age=25..60", "age", [[25, 60]]),
        ("age=>=25", "age", [[25, inf]]),
        ("age=18,60..", "age", [18, [60, inf]]),
        ("code=2.0", "code", [2]),
        ("income=>50K", "income", [">50K"]),
        ("income=<=50K", "income", ["<=50K"]),
        ("age>40=true", "age>40", [1]),
    ],
)
def test_reference_groups(text, feature, group):
    expected = {"feature": feature, "reference_group": group}
    assert json.dumps(parse_protected(text, FRAME)) == json.dumps(expected)


@pytest.mark.parametrize(("text", "rows"), [("pay>25", [2]), ("pay>=25", [1, 2]), ("pay<25", [0])])
def test_strict_inequalities_on_floats(text, rows):
    groups = Groups.of(FRAME, [parse_protected(text, FRAME)])
    assert list(FRAME.index[groups.levels[groups.codes, 0] == 1]) == rows


def test_a_bare_name_makes_each_value_a_group():
    assert parse_protected("Race", FRAME) == {"feature": "race"}
    with pytest.raises(ValueError, match="'age>=25'"):
        parse_protected("age", pd.DataFrame({"age": range(18, 80)}))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rase=White", "no column 'rase'. Did you mean 'race'"),
        ("zzz", "The columns are 'Sex', 'race'"),
        ("race=White,Asain", "no value 'Asain'. Did you mean 'Asian'"),
        ("sex=1", "values are 'Male', 'Female'"),
        ("sex=", "nothing after"),
        ("sex!=Male", "operator '!='"),
        ("sex>1", "needs numbers"),
        ("age>=old", "'old' is not a number"),
        ("age=60..25", "'60..25' is reversed"),
        ("age>70", "from 18 to 70"),
        ("age>=18", "no group to compare with"),
    ],
)
def test_invalid_condition_error_names_remedy(text, message):
    with pytest.raises(ValueError, match=message):
        parse_protected(text, pd.concat([FRAME] * 5))


def test_names_that_differ_only_in_case_require_exact_spelling():
    frame = pd.DataFrame(columns=["age", "Age"])
    assert parse_protected("Age", frame) == {"feature": "Age"}
    with pytest.raises(ValueError, match=r"'age'.*'Age'"):
        parse_protected("AGE", frame)


def test_parsed_values_have_column_type():
    assert (
        json.dumps(parse_values("TRUE", FRAME["age>40"]) + parse_values("25", FRAME["pay"])) == "[true, 25.0]"
    )


def test_amount_accepts_an_inequality_and_suggests_a_range():
    costs = pd.Series(range(5, 5000, 10)) + 0.5
    assert parse_values(">=$2,000", costs) == parse_values("2000..", costs) == [[2000, inf]]
    with pytest.raises(ValueError, match=r"2000\.\."):
        parse_values("2000", costs)


def test_rule_in_the_wrong_unit_is_reported(capsys):
    frame, formats = pd.DataFrame({"dti": [0.2, 0.6, None]}), {"dti": {"unit": "%"}}
    for text in "dti<=45%", "dti<=0.45":
        assert values.parse_rule(text, frame, formats)["values"] == [[-inf, 0.45]]
    assert not capsys.readouterr().err
    with pytest.raises(ValueError, match="45%"):
        values.parse_rule("dti<=45", frame, formats)
    values.parse_rule("dti<=45", frame, {})
    assert "dti<=45" in capsys.readouterr().err


def test_value_with_trailing_period_matches():
    assert parse_values(">50k", pd.Series([">50K", "<=50K.", ">50K."])) == [">50K", ">50K."]
