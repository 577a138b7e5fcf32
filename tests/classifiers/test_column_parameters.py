"""Column indices in a learner's parameters refer to the user's X; foreign learners get dense matrices."""

import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from xgboost import XGBClassifier

from lale_orbis import OrbisClassifier, load, save
from lale_orbis.learners import TablePreparation, make_learner

RNG = np.random.default_rng(0)
X = pd.DataFrame(
    {
        "sex": RNG.integers(2, size=800),
        "income": RNG.normal(size=800),
        "debt": RNG.normal(size=800),
        "region": RNG.integers(4, size=800),
    }
)
y = (np.sin(3 * X.income) + X.income / 2 - X.debt + RNG.logistic(size=800) / 3 > 0).astype(int)


def fit_classifier(learner, table=X):
    info = {"favorable_labels": [1], "protected_attributes": [{"feature": 0}]}
    return OrbisClassifier(learner, **info, method="weight", random_state=0).fit(table, y)


def make_histogram(**parameters):
    return HistGradientBoostingClassifier(max_iter=15, **parameters)


def make_xgboost(**parameters):
    return XGBClassifier(n_estimators=15, n_jobs=1, **parameters)


def make_lightgbm(**parameters):
    return LGBMClassifier(n_estimators=15, n_jobs=1, verbose=-1, **parameters)


def make_catboost(**parameters):
    return CatBoostClassifier(15, verbose=0, allow_writing_files=False, thread_count=1, **parameters)


def assert_increases_only_with_income(model, table):
    def compute_changes(column_index):
        shifted = table + 0.3 * (np.arange(4) == column_index)
        return model.predict_score(shifted) - model.predict_score(table)

    assert compute_changes(1).min() >= -1e-6 and compute_changes(1).max() > 0
    assert compute_changes(2).mean() < 0


@pytest.mark.parametrize("table", [X, X.to_numpy()], ids=["frame", "array"])
@pytest.mark.parametrize(
    "learner",
    [
        make_histogram(monotonic_cst=[0, 1, 0, 0]),
        make_xgboost(monotone_constraints=(0, 1)),
        make_xgboost(monotone_constraints="(0,1,0,0)"),
        make_lightgbm(monotone_constraints=[0, 1, 0, 0]),
        make_catboost(monotone_constraints={1: 1}),
        make_catboost(monotone_constraints="1:1"),
        make_pipeline(StandardScaler(), make_histogram(monotonic_cst=np.array([0, 1, 0, 0]))),
        make_pipeline(TablePreparation(form="trees"), make_xgboost(monotone_constraints=(0, 1))),
        make_pipeline(TablePreparation(form="trees", monotonic_cst={1: 1}), make_learner("boosting")),
        CalibratedClassifierCV(make_histogram(monotonic_cst=[0, 1, 0, 0]), cv=2),
        make_histogram(monotonic_cst=[1, 0, 0]),  # its length is that of the learner's own input
    ],
    ids=lambda learner: type(learner).__name__,
)
def test_monotone_constraint_applies_to_column_of_x(learner, table):
    assert_increases_only_with_income(fit_classifier(learner, table), table)


def test_classifier_monotone_index_applies_to_column_of_array():
    model = fit_classifier(None).set_params(monotonic_cst={1: 1}).fit(X.to_numpy(), y)
    assert_increases_only_with_income(model, X.to_numpy())


@pytest.mark.parametrize("selection", [[3], [0, 3], ["sex", "region"], [True, False, False, True]])
def test_categorical_selection_applies_to_column_of_x(selection):
    learner = make_histogram(categorical_features=selection)
    model = fit_classifier(learner)
    assert np.array(model.features_)[model.estimator_.is_categorical_].tolist() == ["region"]
    assert learner.categorical_features == selection


def test_catboost_categorical_index_applies_to_column_of_x():
    model = fit_classifier(make_catboost(cat_features=[0, 3]))
    assert model.estimator_.get_cat_feature_indices() == [model.features_.index("region")]


@pytest.mark.parametrize(
    "learner",
    [
        make_histogram(interaction_cst=[{0, 1}, {2, 3}]),
        make_xgboost(interaction_constraints="[[0, 1], [2, 3]]"),
        make_lightgbm(interaction_constraints=[[0, 1], [2, 3]]),
        make_lightgbm(interaction_constraints="[0,1],[2,3]"),
    ],
    ids=lambda learner: type(learner).__name__,
)
def test_interaction_constraint_makes_income_additive(learner):
    model = fit_classifier(learner)
    income_effects = model.predict_score(X.assign(income=0.5)) - model.predict_score(X.assign(income=-0.5))
    assert income_effects.mean() > 0.1 and np.ptp(income_effects) < 1e-4


def test_index_after_expanding_preparation_is_rejected():
    with pytest.raises(ValueError, match=r"monotone_constraints.*form='trees'"):
        fit_classifier(make_pipeline(TablePreparation(), make_xgboost(monotone_constraints=(0, 1))))


@pytest.mark.filterwarnings("ignore::lale_orbis.PrivacyWarning")
@pytest.mark.parametrize("form", ["trees", "linear"])
def test_foreign_learner_gets_dense_matrix(form, tmp_path):
    model = fit_classifier(make_pipeline(TablePreparation(form=form), make_catboost()))
    save(model, tmp_path / "model.skops")
    assert model.score(X, y) > 0.8
    assert load(tmp_path / "model.skops").predict_score(X[:1]) == pytest.approx(model.predict_score(X)[:1])


def test_linear_trees_have_contributions():
    model = fit_classifier(make_pipeline(TablePreparation(), make_lightgbm(linear_tree=True)))
    assert model.reasons(X[:3].assign(debt=3.0)).reason_1.tolist() == ["debt"] * 3
