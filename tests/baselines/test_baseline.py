import logging
import pickle
import random
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from lale_orbis import datasets
from lale_orbis.baselines import METHODS, Baseline
from lale_orbis.baselines.mitigators import (
    compute_fair_smote_sizes,
    compute_fos_sizes,
    compute_undersampling_sizes,
)

SEX = [{"feature": "sex", "reference_group": ["m"]}]
INFO = {"favorable_labels": [1], "protected_attributes": SEX}
EVERY_METHOD = [
    pytest.param(name, marks=pytest.mark.skipif(bool(method.missing), reason=method.missing))
    for name, method in METHODS.items()
]


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    male, skill = rng.random(400) < 0.6, rng.normal(size=400)
    X = pd.DataFrame({"sex": np.where(male, "m", "f"), "skill": skill, "proxy": male + rng.normal(size=400)})
    return X, (2 * skill + 1.5 * male + rng.logistic(size=400) / 2 > 1.2).astype(int)


def create_baseline(method, **parameters):
    return Baseline(method, LogisticRegression(), **INFO | {"random_state": 0} | parameters)


def compute_rate_gap(X, decisions):
    return abs(decisions[X["sex"] == "m"].mean() - decisions[X["sex"] == "f"].mean())


@pytest.mark.parametrize("name", EVERY_METHOD)
def test_baseline_is_accurate_reproducible_and_matches_its_catalog_entry(name, table):
    X, y = table
    model = create_baseline(name).fit(X, y)
    decisions = model.predict(X)
    if name != "dummy":
        assert roc_auc_score(y, model.favorable_score(X)) > 0.7
        assert balanced_accuracy_score(y, decisions) > 0.6

    # A second fit with the same seed, in which the favorable label sorts first instead of last.
    relabeled = clone(model).set_params(favorable_labels=["accept"]).fit(X, np.where(y, "accept", "reject"))
    assert (relabeled.predict(X) == np.where(decisions, "accept", "reject")).all()

    if model.reads_protected_:
        with pytest.raises(ValueError, match="'sex'"):
            model.predict(X.drop(columns="sex"))
    else:
        assert (model.predict(X.drop(columns="sex")) == decisions).all()
    if not model.randomized_:
        assert (model.predict(X[::-1])[::-1] == decisions).all()
    if name != "adversarial_debiasing":
        assert (pickle.loads(pickle.dumps(model)).predict(X) == decisions).all()


@pytest.mark.parametrize(
    "name",
    [
        "fos",
        "fair_smote",
        "undersampling",
        "reweighing",
        "exponentiated_gradient_dp",
        "threshold_optimizer_dp",
    ],
)
def test_parity_methods_narrow_the_gap(name, table):
    X, y = table
    assert compute_rate_gap(X, create_baseline(name).fit(X, y).predict(X)) < compute_rate_gap(
        X, create_baseline("unmitigated").fit(X, y).predict(X)
    )


def test_reweighing_uses_kamiran_and_calders_weights(table):
    X, y = table
    cells = pd.DataFrame({"sex": X["sex"], "y": y})
    size = {
        keys: cells.groupby(list(keys))["y"].transform("size") for keys in [("sex",), ("y",), ("sex", "y")]
    }
    weights = size["sex",] * size["y",] / (len(y) * size["sex", "y"])
    features = X.drop(columns="sex").to_numpy()
    expected = LogisticRegression().fit(features, y, sample_weight=weights).predict_proba(features)[:, 1]
    np.testing.assert_allclose(
        create_baseline("reweighing").fit(X, y).favorable_score(X), expected, atol=1e-6
    )


def test_prejudice_remover_equals_aif360s_own_wrapper(table, monkeypatch, tmp_path):
    from aif360.algorithms.inprocessing import PrejudiceRemover

    from lale_orbis.baselines.mitigators import convert_to_aif360

    monkeypatch.setenv("PATH", sys.executable.rpartition("/")[0], prepend=":")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    X, y = table
    dataset = convert_to_aif360((X["sex"] == "m").to_numpy(int), X.drop(columns="sex").to_numpy(), y)
    expected = PrejudiceRemover().fit(dataset).predict(dataset).scores.ravel()
    np.testing.assert_allclose(
        create_baseline("prejudice_remover").fit(X, y).favorable_score(X), expected, atol=1e-5
    )


def test_docs_match_the_catalog():
    page = (Path(__file__).parents[2] / "docs" / "baselines.md").read_text(encoding="utf-8")
    rows = {
        cells[0].strip("`"): cells[2:5] for cells in (line[2:].split(" | ") for line in page.splitlines())
    }
    for name, method in METHODS.items():
        declared = [method.reads_protected, method.randomized, method.uses_learner]
        assert rows[name] == ["yes" if trait else "no" for trait in declared], name


def test_size_rules():
    counts = np.array([[200, 100], [300, 500], [7, 0]])
    assert compute_fos_sizes(counts).tolist() == [[200, 200], [500, 500], [7, 0]]
    assert compute_fair_smote_sizes(counts).tolist() == [[500, 500], [500, 500], [500, 0]]
    assert compute_undersampling_sizes(counts).tolist() == [[7, 7], [7, 7], [7, 0]]


class RowCountingClassifier(LogisticRegression):
    def fit(self, X, y):
        self.seen_ = np.bincount(y).tolist()
        return super().fit(X, y)


@pytest.mark.parametrize(("name", "pick"), [("fair_smote", np.max), ("undersampling", np.min)])
def test_learner_gets_the_resized_rows(name, pick, table):
    X, y = table
    model = Baseline(name, RowCountingClassifier(), **INFO, random_state=0).fit(X, y)
    assert model.mitigator_.learner.seen_ == [2 * pick(pd.crosstab(X["sex"], y).to_numpy())] * 2


def test_rows_of_one_group_get_that_groups_rule(table):
    X, y = table
    model, women = create_baseline("prejudice_remover").fit(X, y), (X["sex"] == "f").to_numpy()
    assert (model.predict(X[women]) == model.predict(X)[women]).all()
    assert model.predict(X[women].assign(sex="m")).mean() > model.predict(X[women]).mean()


def test_without_a_reference_group_the_leading_value_is_privileged(table):
    X, y = table
    unnamed = create_baseline("equalized_odds", protected_attributes=[{"feature": "sex"}]).fit(X, y)
    assert (unnamed.group_encoder_.encode_rows(X) == (X["sex"] == "m")).all()


def test_unseen_group_is_rejected_where_each_group_has_a_rule(table):
    X, y = table
    model = create_baseline("threshold_optimizer_dp", protected_attributes=[{"feature": "sex"}]).fit(X, y)
    with pytest.raises(ValueError, match="'sex=x'"):
        model.predict(X.assign(sex="x"))


def test_raw_tables_and_arrays():
    X, y, info = datasets.make_loans(600)
    decisions = Baseline("threshold_optimizer_dp", **info, combine="and", random_state=0).fit(X, y).predict(X)
    assert balanced_accuracy_score(y, decisions) > 0.8

    numbers, y = np.column_stack([X["sex"] == "Male", X["debt_to_income"]]), y.to_numpy()
    by_position = {"protected_attributes": [{"feature": 0, "reference_group": [1]}]}
    model = Baseline("equalized_odds", LogisticRegression(), **info | by_position, random_state=0).fit(
        numbers, y
    )
    assert len(model.predict(numbers[:5])) == 5


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"method": "smot"}, "method .*'smot'"),
        ({"combine": "or"}, "combine .*'or'"),
        ({"redact": False}, "TablePreparation"),
        ({"protected_attributes": [{"feature": "sex", "reference_group": ["m", "f"]}]}, "reference_group"),
    ],
)
def test_invalid_parameters_are_named(parameters, message, table):
    with pytest.raises(ValueError, match=message):
        create_baseline("smote").set_params(**parameters).fit(*table)


def test_missing_library_names_the_extra(table, monkeypatch):
    monkeypatch.setattr("lale_orbis.baselines.mitigators.find_spec", lambda module: None)
    with pytest.raises(ModuleNotFoundError, match="'baselines' extra"):
        create_baseline("lfr").fit(*table)


def test_global_generators_and_filters_are_restored(table):
    def get_global_state():
        return pickle.dumps((np.random.get_state(), random.getstate())), list(warnings.filters)  # noqa: NPY002

    before, handlers = get_global_state(), list(logging.getLogger().handlers)
    create_baseline("equalized_odds").fit(*table).predict(table[0])
    assert get_global_state() == before
    assert logging.getLogger().handlers == handlers


def test_first_import_of_aif360_is_silent_and_changes_no_setting():
    script = """
import logging, matplotlib
from lale_orbis import baselines, datasets
matplotlib.use("svg")
X, y, info = datasets.make_loans(200)
for name in "gerryfair", "disparate_impact_remover":
    baselines.Baseline(name, **info).fit(X, y)
assert not logging.getLogger().handlers and matplotlib.get_backend() == "svg"
"""
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (finished.returncode, finished.stdout, finished.stderr) == (0, "", "")
