import numpy as np
import pandas as pd
import pytest

from lale_orbis.learners import TablePreparation, UnfamiliarValuesWarning


def make_table():
    return pd.DataFrame(
        {
            "income": [10.0, 20, 30, np.nan] * 5,
            "job": ["Nurse", " nurse", "cook", None] * 5,
            "code": pd.Categorical([1, 2] * 10),
            "day": pd.date_range("2020-01-01", periods=20),
            "name": [f"person {number}" for number in range(20)],
        }
    )


def test_one_hot_form_standardizes_numbers_and_encodes_frequent_categories():
    preparation = TablePreparation().fit(make_table())
    matrix = pd.DataFrame(preparation.transform(make_table()), columns=preparation.get_feature_names_out())
    assert list(matrix) == [
        "income",
        "day",
        "income missing",
        "job=nurse",
        "job=",
        "job=cook",
        "code=1",
        "code=2",
    ]
    assert matrix.income[:4].tolist() == pytest.approx([-1.2247, 0, 1.2247, 0], abs=1e-4)
    assert matrix.iloc[:4, 2:].to_numpy().tolist() == [
        [0, 1, 0, 0, 1, 0],
        [0, 1, 0, 0, 0, 1],
        [0, 0, 0, 1, 1, 0],
        [1, 0, 1, 0, 0, 1],
    ]
    assert "person" not in repr(vars(preparation))


def test_column_kinds_persist_across_input_dtypes():
    preparation, X = TablePreparation().fit(make_table()), make_table()
    reread = X.assign(
        income=X.income.astype(str), job=X.job.str.upper(), code=X.code.astype(float), day=X.day.astype(str)
    )
    assert (preparation.transform(reread) == preparation.transform(X)).all()
    with pytest.raises(ValueError, match="'income'"):
        preparation.transform(X.assign(income="a lot"))


@pytest.mark.parametrize("words", [[], ["?"]])
def test_numeric_text_is_rejected_but_codes_are_accepted(words):
    amounts = pd.DataFrame({"income": [*map(str, range(900, 1100)), *words]})
    with pytest.raises(ValueError, match=r"'income'.*categorical_features"):
        TablePreparation().fit(amounts)
    postcodes = pd.DataFrame({"code": [*(f"{number:05d}" for number in range(9900, 10100)), *words]})
    for codes in postcodes, amounts.astype("category"):
        assert TablePreparation().fit(codes).kinds_ == ["category"]


def test_booleans_may_arrive_as_integers():
    flags = pd.DataFrame({"flag": [True, False] * 20})
    preparation = TablePreparation().fit(flags)
    assert preparation.transform(flags.astype(int)).tolist() == preparation.transform(flags).tolist()
    assert preparation.transform(flags).sum() == 40


def test_text_after_thousands_of_numbers_is_rejected():
    with pytest.raises(ValueError, match=r"'income'.*5000"):
        TablePreparation().fit(pd.DataFrame({"income": [*range(5000), "pending"]}))


def test_later_date_is_clipped_to_the_training_range():
    days = pd.Series(pd.date_range("2020-01-01", periods=300))
    X = pd.DataFrame({"day": days.mask(days.index == 0, pd.Timestamp("2200-12-31")), "wait": days - days[0]})
    preparation = TablePreparation().fit(X)
    last, later = preparation.transform(pd.concat([X.tail(1), X.tail(1) + pd.Timedelta(days=900)]))
    assert later[0] == last[0] == pytest.approx(3**0.5, abs=0.05)  # the end of an even spread
    assert later[1] == last[1]


def test_out_of_range_numbers_are_clipped_with_a_warning():
    preparation = TablePreparation().fit(pd.DataFrame({"debt": np.linspace(0.1, 0.8, 200)}))
    ends = preparation.transform(pd.DataFrame({"debt": [0.114, 0.786]}))
    with pytest.warns(UnfamiliarValuesWarning, match=r"'debt'.*0.114.*0.786"):
        assert preparation.transform(pd.DataFrame({"debt": [-3, 42.1]})).tolist() == ends.tolist()


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        ({"income": np.nan}, "'income'.*25%"),
        ({"job": None}, "'job'"),
        ({"job": [3, 4] * 10}, "'job'.*3, 4.*'nurse', 'cook'"),
    ],
)
def test_drifted_column_is_named_in_a_warning(change, pattern):
    with pytest.warns(UnfamiliarValuesWarning, match=pattern) as caught:
        TablePreparation().fit(make_table()).transform(make_table().assign(**change))
    assert len(caught) == 1


@pytest.mark.filterwarnings("error")
def test_expected_missing_rare_and_later_values_do_not_warn():
    preparation = TablePreparation().fit(make_table())
    preparation.transform(make_table().assign(day=pd.Timestamp("2030-01-01"), name="new"))
    rarely_empty = TablePreparation().fit(pd.DataFrame({"income": [*range(99), None]}))
    rarely_empty.transform(pd.DataFrame({"income": [np.nan]}))


@pytest.mark.parametrize("spelling", ["${:,.0f}", "{:,.2f} €", "{:,.0f}", "{}%"])
def test_formatted_amounts_are_rejected(spelling):
    with pytest.raises(ValueError, match=r"'income'.*numbers"):
        TablePreparation().fit(pd.DataFrame({"income": map(spelling.format, range(10_000, 99_000, 300))}))


@pytest.mark.parametrize("spelling", ["%Y-%m-%d", "%d.%m.%Y %H:%M", "%b %d, %Y"])
def test_dates_as_text_are_rejected(spelling):
    with pytest.raises(ValueError, match=r"'day'.*dates"):
        TablePreparation().fit(pd.DataFrame({"day": pd.date_range("2020", periods=99).strftime(spelling)}))


@pytest.mark.parametrize(
    "spelling", ["555 123 {:04}", "123-45-{:04}", "{} High Street", "2,8,{}", "45-42-{:02}", "Block 2-{:02}"]
)
def test_other_text_with_digits_is_accepted(spelling):
    preparation = TablePreparation().fit(pd.DataFrame({"text": map(spelling.format, range(99))}))
    assert preparation.summaries_[0].keys == []
