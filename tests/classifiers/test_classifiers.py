import subprocess
import sys
from typing import ClassVar

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from lale_orbis import (
    Logistic,
    Orbis,
    OrbisClassifier,
    OrbisSampler,
    Parity,
    ParityClassifier,
    Prepare,
    audit,
    datasets,
    metrics,
)
from lale_orbis.learners import TablePreparation

for_each_classifier = pytest.mark.parametrize("classifier_type", [OrbisClassifier, ParityClassifier])


def make_logistic():
    return make_pipeline(TablePreparation(), LogisticRegression(C=0.1))


class RecordingClassifier(ClassifierMixin, BaseEstimator):
    fit_arguments: ClassVar[dict] = {}

    def fit(self, X, y, sample_weight=None):
        RecordingClassifier.fit_arguments = {"X": X, "y": y, "weights": sample_weight}
        return self


@for_each_classifier
def test_decision_depends_only_on_the_features_of_its_row(classifier_type, loan_table, unseen_loans):
    (X, y, info), new_rows = loan_table, unseen_loans[0][:300]
    model = classifier_type(**info, random_state=0).fit(X, y)
    decisions = model.predict(new_rows)
    assert set(decisions) == set(y)
    assert [model.predict(new_rows[index : index + 1])[0] for index in range(20)] == decisions[:20].tolist()
    assert (model.predict(new_rows[::-1]) == decisions[::-1]).all()
    for variant in (
        new_rows.drop(columns="sex"),
        new_rows.assign(sex="?", extra=1),
        new_rows[new_rows.columns[::-1]],
        pl.from_pandas(new_rows),
    ):
        assert (model.predict(variant) == decisions).all()
    assert model.predict_proba(new_rows).sum(axis=1) == pytest.approx(1)
    text = next(name for name in model.features_ if new_rows[name].dtype.kind == "O")
    assert len(model.predict(new_rows.assign(**{text: "never seen"}))) == 300
    with pytest.raises(ValueError, match=text):
        model.predict(new_rows.drop(columns=text))


@for_each_classifier
@pytest.mark.parametrize(("unfavorable", "favorable"), [("yes", "no"), (False, True), (1, 0)])
def test_label_spelling_does_not_affect_decisions(classifier_type, unfavorable, favorable, loan_table):
    X, y, info = loan_table
    is_favorable = y.isin(info["favorable_labels"]).to_numpy()
    expected = classifier_type(make_logistic(), **info | {"favorable_labels": [1]}, random_state=0).fit(
        X, is_favorable * 1
    )
    model = classifier_type(make_logistic(), **info | {"favorable_labels": [favorable]}, random_state=0)
    model.fit(X, np.where(is_favorable, favorable, unfavorable))
    assert (model.predict(X) == np.where(expected.predict(X), favorable, unfavorable)).all()
    column = model.classes_.tolist().index(favorable)
    assert model.predict_proba(X)[:, column] == pytest.approx(expected.predict_proba(X)[:, 1])
    assert ((model.predict_score(X) > 0) == (model.predict(X) == favorable)).all()


@for_each_classifier
def test_more_than_two_labels(classifier_type):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"group": rng.integers(0, 2, 900), "x": rng.uniform(0, 3, 900)})
    y = np.array(["low", "best", "high"])[X.x.astype(int)]
    model = classifier_type(
        favorable_labels=["best"], protected_attributes=[{"feature": "group"}], random_state=0
    ).fit(X, y)
    assert (model.predict(X) == y).mean() > 0.85
    assert (model.classes_[model.predict_proba(X).argmax(axis=1)] == y).mean() > 0.9


def test_learner_receives_repaired_sizes_without_protected_column(loan_table):
    X, y, info = loan_table
    sizes = OrbisSampler(**info).fit(X, y).sizes_
    OrbisClassifier(RecordingClassifier(), **info).fit(X, y)
    assert RecordingClassifier.fit_arguments["X"].columns.tolist() == X.columns.drop("sex").tolist()
    assert (
        np.bincount(RecordingClassifier.fit_arguments["y"]).tolist()
        == sizes.new.to_numpy().reshape(-1, 2).sum(axis=0).tolist()
    )
    model = OrbisClassifier(RecordingClassifier(), **info).fit(X, y, sample_weight=np.arange(len(y)))
    assert RecordingClassifier.fit_arguments["weights"].tolist() == [*range(len(y)), *model.parents_[:, 0]]

    OrbisClassifier(RecordingClassifier(), **info, method="weight", redact=False).fit(X, y)
    assert RecordingClassifier.fit_arguments["X"].equals(X)
    totals = (
        pd.Series(RecordingClassifier.fit_arguments["weights"])
        .groupby([X.sex, RecordingClassifier.fit_arguments["y"]], dropna=False)
        .sum()
    )
    assert sorted(totals) == pytest.approx(sorted(sizes.new[sizes.new > 0]))


def test_preparation_is_fitted_on_original_rows_only():
    X = np.random.default_rng(0).normal(size=(400, 3))
    X[:, 0] = X[:, 0] > 0
    attributes = [{"feature": 0, "reference_group": [1]}]
    model = OrbisClassifier(
        make_pipeline(StandardScaler(), LogisticRegression()),
        favorable_labels=[True],
        protected_attributes=attributes,
    )
    model.fit(X, X[:, 1] > 1)
    assert model.estimator_[0].mean_ == pytest.approx(X[:, 1:].mean(axis=0))
    assert (model.predict(X) == model.predict(X[:, 1:])).all()


@pytest.mark.parametrize("method", ["smote", "crossover", "weight"])
def test_higher_bias_level_raises_disparate_impact(method, loan_table, unseen_loans):
    X, y, info = loan_table
    models = [
        OrbisClassifier(make_logistic(), **info, method=method, bias_repair_level=level, random_state=0)
        for level in (0, 1, 2.5)
    ]
    impacts = [metrics.disparate_impact(**info)(model.fit(X, y), *unseen_loans) for model in models]
    assert impacts[0] < impacts[1] < impacts[2] - 0.05


def test_missing_capability_is_rejected_only_where_required(loan_table):
    X, y, info = loan_table
    neighbors, margins = (
        make_pipeline(TablePreparation(), last) for last in (KNeighborsClassifier(), LinearSVC())
    )
    assert len(set(OrbisClassifier(neighbors, **info).fit(X, y).predict(X))) == 2
    assert not hasattr(OrbisClassifier(margins, **info).fit(X, y), "predict_proba")
    with pytest.raises(ValueError, match=r"KNeighborsClassifier.*sample_weight"):
        OrbisClassifier(neighbors, **info, method="weight").fit(X, y)
    with pytest.raises(ValueError, match=r"predict_proba.*LinearSVC"):
        ParityClassifier(margins, **info).fit(X, y)


def test_class_weight_keys_are_the_users_labels(loan_table):
    X, y, info = loan_table
    zero_is_favorable = 1 - y.isin(info["favorable_labels"])
    learner = make_pipeline(
        TablePreparation(), LogisticRegression(class_weight={0: 1000, 1: 1}, max_iter=999)
    )
    model = OrbisClassifier(learner, **info | {"favorable_labels": [0]}).fit(X, zero_is_favorable)
    assert (model.predict(X) == 0).mean() > 0.6


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"intersectional": False},
        {"constraint": "equal_opportunity", "tolerance": 0.12},
        {"performance": "f1", "intersectional": False},
    ],
)
def test_parity_rule_generalizes_with_several_attributes(settings):
    X, y, info = datasets.make_loans(n_rows=36_000, random_state=1)
    model = ParityClassifier(make_logistic(), **info, **settings, random_state=0).fit(X[:12_000], y[:12_000])
    goal = {name: value for name, value in settings.items() if name != "performance"}
    result = audit(X[12_000:], y[12_000:], model.predict(X[12_000:]), **info, **goal)
    worst = result.worst_guarded.estimate
    assert worst <= 0.12 if "tolerance" in goal else worst >= 0.8
    assert model.verdict_ == "met"
    assert result.overall["balanced_accuracy"] > 0.68


POOLED_GROUP_NAMES = [
    "ethnicity=not Alder, sex=not Male",
    "ethnicity=not Alder, sex=Male",
    "ethnicity=Alder, sex=not Male",
    "ethnicity=Alder, sex=Male",
]


@pytest.mark.parametrize(
    ("operator", "released", "favorable_rate"),
    [
        (
            Parity,
            {
                "rule": list(
                    map(
                        list,
                        zip(
                            POOLED_GROUP_NAMES,
                            [[0.37, 8.21], [-1.57, 6.27], [-0.33, 7.51], [-2.14, 5.71]],
                            strict=True,
                        ),
                    )
                ),
                "calibration": [1.28, 0.35],
            },
            0.385,
        ),
        (
            Orbis,
            {
                "method": "weight",
                "bias_repair_level": 2.37,
                "imbalance_repair_level": 1.0,
                "group_shift": [
                    [POOLED_GROUP_NAMES[0], 1.0],
                    [POOLED_GROUP_NAMES[1], 0.021],
                    [POOLED_GROUP_NAMES[2], 0.979],
                ],
                "decision_threshold": -2.05,
            },
            0.617,
        ),
    ],
)
def test_released_pipeline_with_pooled_group_names_still_fits(operator, released, favorable_rate):
    """The hyperparameters and the favorable rate are those of release 0.1.0's winners on this table."""
    X, y, info = datasets.make_loans(1500)
    info["protected_attributes"] = [
        {"feature": "ethnicity", "reference_group": ["Alder"]},
        {"feature": "sex", "reference_group": ["Male"]},
    ]
    trained = operator(estimator=Prepare() >> Logistic(), **info, **released).fit(X, y)
    assert np.mean(trained.predict(X) == "approved") == pytest.approx(favorable_rate, abs=0.06)


def test_explicit_rule_reproduces_the_solved_model(loan_table):
    X, y, info = loan_table
    solved = ParityClassifier(**info, random_state=0).fit(X, y)
    assert (
        ParityClassifier(**info, rule=solved.rule_, random_state=0).fit(X, y).predict(X) == solved.predict(X)
    ).all()
    with pytest.raises(ValueError, match=r"rule.*sex="):
        ParityClassifier(**info, rule={"someone": [-1, 1]}).fit(X, y)


def test_prediction_imports_neither_lale_nor_hyperopt_nor_numba(loan_table, tmp_path):
    X, y, info = loan_table
    pd.to_pickle((OrbisClassifier(**info).fit(X, y), X), tmp_path / "model")
    code = (
        "import sys, pandas; model, X = pandas.read_pickle(sys.argv[1]); model.predict(X);"
        "print({'lale', 'hyperopt', 'numba'} & set(sys.modules))"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", code, tmp_path / "model"], text=True).strip()
        == "set()"
    )


@pytest.mark.parametrize(
    ("learner", "message"),
    [
        (make_pipeline(TablePreparation(), LinearRegression()), "LinearRegression"),
        (FrozenEstimator(LogisticRegression().fit([[0], [1]], [0, 1])), "FrozenEstimator"),
    ],
)
def test_invalid_learner_is_named_in_the_error(learner, message, loan_table):
    X, y, info = loan_table
    with pytest.raises(TypeError, match=message):
        OrbisClassifier(learner, **info).fit(X, y)


def test_class_weight_applies_to_each_joint_class(loan_table):
    X, y, info = loan_table
    learner = make_pipeline(TablePreparation(), LogisticRegression(class_weight={"approved": 3}))
    assert ParityClassifier(learner, **info).fit(X, y).estimator_[-1].class_weight == {0: 1, 1: 3, 2: 1, 3: 3}


def test_category_order_of_labels_does_not_affect_probabilities(loan_table):
    X, y, info = loan_table
    ordered = y.astype(pd.CategoricalDtype(sorted(set(y), reverse=True), ordered=True))
    models = [
        OrbisClassifier(**info, method="weight", random_state=0).fit(X, labels) for labels in (y, ordered)
    ]
    assert models[1].classes_.tolist() == sorted(set(y))
    np.testing.assert_array_equal(*(model.predict_proba(X) for model in models))


@for_each_classifier
def test_decision_rule_parameter_replaces_the_built_in_rule(classifier_type, loan_table):
    X, y, info = loan_table
    low, high = ({"name": "threshold", "threshold": value} for value in (-1.0, 0.5))
    model = classifier_type(make_logistic(), **info, decision_rule=low, random_state=0).fit(X, y)
    scores = model.predict_score(X)
    model.set_decision_params(decision_rule=high, calibration=[[-1, 0.25], [1, 0.75]])
    assert model.predict_score(X) == pytest.approx(scores - 1.5, abs=1e-5)
    assert model.predict_proba(X)[abs(scores - 1.5) < 0.05, 0] == pytest.approx(0.5, abs=0.02)
    assert model.verdict_ is None


@pytest.mark.parametrize("decision_rule", [{"name": "unknown"}, {"name": "parity", "weights": [[-1, 1]]}])
def test_unusable_decision_rule_is_rejected(decision_rule, loan_table):
    X, y, info = loan_table
    with pytest.raises(ValueError, match=f"decision_rule.*{decision_rule['name']}"):
        OrbisClassifier(**info, decision_rule=decision_rule).fit(X, y)
