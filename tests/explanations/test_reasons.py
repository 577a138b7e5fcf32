"""Directions, reason codes and eligibility rules in `reasons`."""

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.pipeline import make_pipeline

from lale_orbis import OrbisClassifier, ParityClassifier, export
from lale_orbis.learners import TablePreparation, make_learner

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
INFO = {"favorable_labels": [True], "protected_attributes": [{"feature": "sex"}], "random_state": 0}
BANDS = ["<20%", "20%-<30%", "30%-<40%", "40%+"]
COLUMNS = ["income", "savings", "tenure", "opened", "debt", "branch"]


@pytest.fixture(scope="module")
def table():
    """The best tenure is 0. Higher income and savings, an earlier date and a lower band are better."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(3000, 3)), columns=COLUMNS[:3])
    days, band, X["branch"] = rng.integers(1000, size=3000), *rng.integers(4, size=(2, 3000))
    X["opened"], X["debt"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D"), np.array(BANDS)[band]
    X["sex"], is_missing = rng.choice(["F", "M"], 3000), rng.random(3000) < 0.1
    latent = 2 * X.income + X.savings - X.tenure**2 - days / 300 - band + X.branch % 2 - 3 * is_missing
    y = latent + rng.logistic(size=3000) > -4
    return X.assign(savings=X.savings.mask(is_missing)).set_axis(X.index[::-1]), y.to_numpy()


def fit_model(table, learner="logistic", **parameters):
    options = {"categorical_features": ["branch"], "keep_features": ["opened"]} | INFO | parameters
    if learner == "parity":
        return ParityClassifier(**options).fit(*table)
    steps = TablePreparation(), RandomForestClassifier(5, min_samples_leaf=20, random_state=0)
    if learner != "forest":
        steps = TablePreparation(form="trees"), make_learner(learner)
    return OrbisClassifier(make_pipeline(*steps), method="weight", **options).fit(*table)


@pytest.fixture(scope="module")
def logistic(table):
    return fit_model(table)


def stack_reasons(reasons, top):
    parts = [reasons.filter(like=f"reason_{rank}") for rank in range(1, top + 1)]
    return pd.concat(part.set_axis(["column", "direction"], axis=1) for part in parts).dropna()


@pytest.mark.parametrize("learner", ["logistic", "boosting", "parity", "forest"])
def test_moving_a_value_against_its_direction_raises_the_score(table, learner):
    model, X = fit_model(table, learner), table[0][:60]
    reasons = model.reasons(X, top=3, directions=True)
    assert reasons[["reason_1", "reason_2", "reason_3"]].equals(model.reasons(X, top=3))
    assert model.reasons(X[7:20], top=3, directions=True).equals(reasons[7:20])
    cells = stack_reasons(reasons, 3).query(
        "column in ['income', 'savings', 'tenure'] and direction != 'missing'"
    )
    assert len(cells) > 20 and (cells.direction != "unfavorable").mean() > 0.9
    grid = np.linspace(-4, 4, 200)
    for label, column, direction in cells.query("direction != 'unfavorable'").itertuples():
        value = X.loc[label, column]
        values = [value, *grid[grid < value if direction == "too high" else grid > value]]
        scores = model.predict_score(X.loc[[label] * len(values)].assign(**{column: values}))
        assert scores[1:].max() > scores[0]


def test_directions_follow_the_true_effects(table, logistic):
    X = table[0]
    cells = stack_reasons(logistic.reasons(X, top=2, directions=True), 2)
    assert cells.query("column != 'tenure'").groupby("column").direction.agg(set).to_dict() == {
        "income": {"too low"},
        "savings": {"too low", "missing"},
        "opened": {"too recent"},
        "debt": {"too high"},
        "branch": {"unfavorable"},
    }
    tenure = cells.query("column == 'tenure'").direction
    assert tenure.tolist() == np.where(X.tenure[tenure.index] > 0, "too high", "too low").tolist()


def test_columns_with_one_code_are_summed_before_ranking(table, logistic):
    X, codes = table[0], pd.DataFrame({"column": COLUMNS, "code": [1, 2, 3, 2, 2, 4]})
    totals = logistic.contributions(X).T.groupby(codes.set_index("column").code).sum().T
    is_explained = ~logistic.predict(X) & (totals.min(axis=1) < 0)
    reasons = logistic.reasons(X, top=2, codes=codes)
    assert list(reasons) == ["reason_1", "reason_1_code", "reason_2", "reason_2_code"]
    expected = [row[row < -1e-5].nsmallest(2).index.tolist() for _, row in totals[is_explained].iterrows()]
    actual = [row.dropna().tolist() for _, row in reasons.filter(like="code")[is_explained].iterrows()]
    assert actual == expected
    assert np.array_equal(reasons.reason_1_code.isna(), logistic.predict(X))


def test_code_for_a_direction_overrides_the_blank_one(table, logistic, tmp_path):
    lines = ["Tenure,Too High,007,Long", *(f"{name},,0{index},Other" for index, name in enumerate(COLUMNS))]
    (tmp_path / "codes.csv").write_text("\n".join(["Column,Direction,Code,Wording", *lines, "unused,,9,X"]))
    reasons = logistic.reasons(table[0], top=1, directions=True, codes=tmp_path / "codes.csv")
    assert set(reasons.query("reason_1 == 'tenure'").itertuples(index=False, name=None)) == {
        ("tenure", "too high", "007", "Long"),
        ("tenure", "too low", "02", "Other"),
    }


@pytest.mark.parametrize(
    ("codes", "expected"),
    [
        ({"column": COLUMNS[:4], "code": "A"}, "'debt', 'branch'|'branch', 'debt'"),
        ({"column": COLUMNS, "code": ["A"] * 5 + [None]}, "'branch'"),
        (
            {"column": COLUMNS, "code": COLUMNS, "direction": [None, "too low", *[None] * 4]},
            "'savings'.*missing",
        ),
        ({"column": COLUMNS, "code": "A", "direction": "up"}, "'up'"),
        ({"column": [*COLUMNS, "debt"], "code": range(7)}, "'debt' has two"),
        ({"name": COLUMNS, "code": "A"}, "'column'"),
    ],
)
def test_invalid_codes_are_rejected(table, logistic, codes, expected):
    with pytest.raises(ValueError, match=expected):
        logistic.reasons(table[0], codes=pd.DataFrame(codes))


def test_failed_rule_is_the_first_reason(table):
    X = table[0]
    model = fit_model(table, eligibility=[{"feature": "savings", "values": [[-2, -1], [0, 1]]}])
    is_ineligible = ~(X.savings.between(-2, -1) | X.savings.between(0, 1))
    reasons = model.reasons(X, directions=True)[is_ineligible]
    savings = X.savings[is_ineligible]
    is_low = (savings < -2) | savings.between(-0.5, 0)
    assert (reasons.reason_1 == "savings").all() and (reasons.reason_2 != "savings").all()
    expected = np.select([savings.isna(), is_low], ["missing", "too low"], "too high")
    assert reasons.reason_1_direction.tolist() == expected.tolist()
    is_learner_favorable = (model.predict_proba(X)[:, 1] > 0.95)[is_ineligible]
    assert is_learner_favorable.any() and reasons.reason_2[is_learner_favorable].isna().all()
    assert reasons.reason_2.notna().any()
    assert np.allclose(model.contributions(X).sum(axis=1) + model.reference_score_, model.predict_score(X))


@pytest.mark.parametrize("learner", ["logistic", "boosting"])
def test_text_is_one_reason_and_cannot_be_exported(learner, tmp_path):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"sex": rng.choice(["F", "M"], 600), "income": rng.normal(size=600)})
    X["note"] = [" ".join(words) for words in rng.choice(["late", "paid", "rent", "car", "loan"], (600, 3))]
    y = X.income - 3 * X.note.str.contains("late") + rng.logistic(size=600) > -1
    pipeline = make_pipeline(TablePreparation(form="trees", text_features=["note"]), make_learner(learner))
    model = OrbisClassifier(pipeline, **INFO, method="weight", text_features=["note"]).fit(X, y)
    reasons = model.reasons(X[X.note.str.contains("late") & X.income.between(-0.3, 0)], 1, directions=True)
    assert reasons.value_counts().idxmax() == ("note", "unfavorable")
    assert model.contributions(X).note.groupby(X.note.str.contains("late")).mean().diff().iloc[1] < -1.5
    with pytest.raises(ValueError, match="'note'"):
        export(model, tmp_path / "model.onnx")
