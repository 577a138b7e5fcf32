import numpy as np
import pandas as pd
import pytest

from lale_orbis import OrbisSampler, datasets
from lale_orbis.checks import find_repair_mark


def make_repaired_table(X, y, info, method):
    table, labels = OrbisSampler(**info, method=method, random_state=0).fit_resample(X, y)
    return table.assign(label=labels, generated=np.arange(len(table)) >= len(X))


@pytest.fixture(scope="module")
def loans():
    return datasets.make_loans(2000)


@pytest.mark.parametrize("method", ["smote", "crossover"])
def test_flag_is_detected_in_any_order_and_as_text(loans, method):
    table = make_repaired_table(*loans, method)
    assert find_repair_mark(table) == "generated"
    assert find_repair_mark(table.sample(frac=0.75, random_state=0).drop(columns="label")) == "generated"
    assert find_repair_mark(table.astype({"generated": str})) == "generated"


@pytest.mark.parametrize("method", ["smote", "crossover"])
@pytest.mark.parametrize(
    "columns", [["term_months", "late_payments"], ["hours_per_week", "credit_score"], ["region"]]
)
def test_flag_is_detected_by_row_order_in_coarse_table(loans, method, columns):
    X, y, info = loans
    info = {**info, "protected_attributes": info["protected_attributes"][:1]}
    assert find_repair_mark(make_repaired_table(X[["sex", *columns]], y, info, method)) == "generated"


@pytest.mark.parametrize(
    "columns", [slice(None), ["sex", "term_months", "late_payments"], ["sex", "income", "amount"], ["sex"]]
)
def test_sorting_by_ordinary_flag_is_not_detected(loans, columns):
    X, y, _ = loans
    for flag in (
        X.has_guarantor,
        y == "approved",
        X.sex == "Male",
        X.late_payments == 0,
        X.amount.between(9e3, 2e4),
    ):
        table = X.loc[:, columns].assign(flag=flag)
        assert find_repair_mark(table) is None
        assert find_repair_mark(table.sort_values("flag", kind="stable")) is None
        assert find_repair_mark(table.sort_values(["flag", "sex"])) is None


def test_follow_up_records_are_not_detected(loans):
    X = loans[0]
    later = X[:800].assign(term_months=X.term_months[800:1600].to_numpy(), returning=True)
    assert find_repair_mark(pd.concat([X.assign(returning=False), later])) is None


def test_flag_is_detected_by_cyclic_parents():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"age": rng.integers(18, 70, 1500), "score": rng.integers(100, size=1500)})
    y = pd.Series(rng.random(1500) < np.where(X.age < 30, 0.5, 0.05))
    info = {
        "favorable_labels": [True],
        "protected_attributes": [{"feature": "age", "reference_group": [[0, 29]]}],
    }
    assert find_repair_mark(make_repaired_table(X, y, info, "smote")) == "generated"
