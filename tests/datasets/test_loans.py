import pandas as pd
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import balanced_accuracy_score

from lale_orbis import datasets


def compute_rate_ratios(X, favorable):
    disadvantaged = [X["sex"] == "Female", X["age"] < 25, X["ethnicity"] == "Hazel"]
    return [favorable[group].mean() / favorable[~group].mean() for group in disadvantaged]


def test_random_state_determines_table():
    X, y, _ = datasets.load("loans")
    same, other = datasets.make_loans(), datasets.make_loans(random_state=1)
    pd.testing.assert_frame_equal(X, same[0])
    assert y.equals(same[1]) and not y.equals(other[1])


def test_table_has_rare_outcome_mixed_dtypes_and_missing_values():
    X, y, info = datasets.load("loans")
    assert y.isin(info["favorable_labels"]).mean() == pytest.approx(0.15)
    assert set(X.dtypes.astype(str)) == {"str", "int64", "float64", "bool"}
    assert set(X.columns[X.isna().any()]) == {"occupation", "income", "credit_score"}


def test_bias_controls_disparity():
    tables = [datasets.make_loans(100_000, bias) for bias in (0, 1, 2)]
    unbiased, biased, doubly_biased = (compute_rate_ratios(X, y == "approved") for X, y, _ in tables)
    assert unbiased == pytest.approx([1, 1, 1], abs=0.08)
    assert all(lower < higher < 0.7 for higher, lower in zip(biased, doubly_biased, strict=True))


def test_model_without_protected_columns_is_accurate_and_unfair():
    X, y, _ = datasets.load("loans")
    features, approved = pd.get_dummies(X.drop(columns=["sex", "age"])), y == "approved"
    model = HistGradientBoostingClassifier(class_weight="balanced", max_iter=40, random_state=0)
    decisions = model.fit(features[:5000], approved[:5000]).predict(features[5000:])
    assert balanced_accuracy_score(approved[5000:], decisions) > 0.75
    assert max(compute_rate_ratios(X[5000:], decisions)[:2]) < 0.75


@pytest.mark.parametrize("arguments", [{"n_rows": 0}, {"n_rows": 1.5}, {"bias": -1}, {"bias": float("nan")}])
def test_invalid_argument_is_named(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        datasets.make_loans(**arguments)
