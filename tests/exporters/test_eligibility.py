"""Python, a loaded model, the command and ONNX apply eligibility rules identically."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from sklearn.pipeline import make_pipeline

from lale_orbis import OrbisClassifier, export, load, save
from lale_orbis.cli import main
from lale_orbis.files.writing import write_table
from lale_orbis.learners import TablePreparation, make_learner

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
OVER_1, END_OF_DAY = np.nextafter(1, 2).item(), "2024-05-31T23:59:59.999999"
# The learner reads the last four columns too, and none of the others.
RULES = {
    "ratio": [[0, 0.1], [0.3, np.inf]],
    "single": [[0, 0.1]],
    "state": ["NY", "Île"],
    "term": [36, 60],
    "verified": [True],
    "applied": [["2024-01-01", END_OF_DAY]],
    "income": [[OVER_1, 5]],
    "branch": [[0, 4]],
    "born": [[None, "1972-06-01"]],
    "postcode": [f"P{code}" for code in range(280)],
}
# The passing and the failing values of the columns that only a rule reads.
VALUES = {
    "ratio": ([0, 0.1, 0.3, 7], [np.nextafter(0.1, 1), np.nextafter(0.3, 0), np.nan]),
    "single": (np.float32([0.1, 0]), np.float32([0.1000001, np.nan])),
    "state": (["NY", " ny", "ÎLE"], ["NJ", None]),
    "term": ([36, 60], [48, np.nan]),
    "verified": ([True], [False, None]),
    "applied": (pd.to_datetime(["2024-01-01T00:00:00.0", END_OF_DAY]), pd.to_datetime(["2024-06-01", None])),
}


@pytest.fixture(scope="module")
def fitted(applicants):
    (X, y, info), rng = applicants, np.random.default_rng(0)
    X = X.assign(income=X.income.mask(X.index < 40, pd.Series([1, OVER_1, 5, np.nextafter(5, 6)] * 10)))
    is_eligible = (X.income > 1) & (X.income <= 5) & (X.branch < 5) & (X.born <= "1972-06-01")
    is_eligible &= X.postcode.str[1:].astype(int) < 280
    for name, (passing, failing) in VALUES.items():
        indices = rng.integers(len(passing), size=len(X))
        is_failing = rng.random(len(X)) < 0.04
        indices[is_failing] = len(passing) + rng.integers(len(failing), size=is_failing.sum())
        X[name], is_eligible = pd.Series([*passing, *failing]).array[indices], is_eligible & ~is_failing
    model = OrbisClassifier(
        make_pipeline(TablePreparation(form="linear"), make_learner("logistic")),
        **info,
        method="weight",
        eligibility=[{"feature": name, "values": values} for name, values in RULES.items()],
        drop_features=list(VALUES),
    )
    return model.fit(X, y), X, is_eligible.to_numpy()


def test_every_interface_gives_the_same_decisions(fitted, tmp_path, monkeypatch):
    model, X, is_eligible = fitted
    monkeypatch.chdir(tmp_path)
    expected = model.predict(X) == "approved"
    assert model.rule_features_ == list(VALUES) and 0.2 < expected[is_eligible].mean() < 0.8
    assert np.array_equal(model.predict_score(X) > -100, is_eligible)

    save(model, "model.skops")
    assert np.array_equal(load("model.skops").predict(X) == "approved", expected)
    for suffix in "csv", "parquet":
        write_table(X, f"rows.{suffix}")
        assert (
            main(["predict", "model.skops", f"rows.{suffix}", "--out", f"{suffix}.csv", "--reasons", "1"])
            == 0
        )
        output = pd.read_csv(f"{suffix}.csv")
        assert np.array_equal(output.prediction == "approved", expected)
        assert np.array_equal(output.prediction_failed_rules.isna(), is_eligible)
        assert output.reason_1[~is_eligible].isin(list(RULES)).all()

    assert main(["export", "model.skops", "--out", "model.onnx"]) == 0
    session, feeds = onnxruntime.InferenceSession("model.onnx"), {}
    for declared in session.get_inputs():
        cells, is_text = X[[declared.name]], declared.type == "tensor(string)"
        feeds[declared.name] = (
            cells.astype(str).fillna("").to_numpy(object) if is_text else cells.to_numpy(float)
        )
    score, favorable = session.run(["score", "favorable"], feeds)
    assert np.array_equal(favorable, expected)
    assert score == pytest.approx(model.predict_score(X), abs=1e-4)


def test_scorecard_lists_the_rules(fitted, tmp_path):
    model = fitted[0]
    export(model, tmp_path / "points.csv")
    table = pd.read_csv(tmp_path / "points.csv")
    rules = table[table.column == "(eligibility)"]
    assert rules.value.str.split().str[0].tolist() == list(RULES) and rules.points.isna().all()
    assert set(table.column) == {"(eligibility)", *model.learner_features_, "(cut-off)"}
