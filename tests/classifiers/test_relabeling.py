"""`method="relabel"`: the levels hold on new rows, and only one learner is kept."""

import numpy as np
import pytest
from sklearn.base import BaseEstimator, clone
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

from lale_orbis import OrbisClassifier, OrbisSampler
from lale_orbis.learners import TablePreparation


@pytest.fixture(scope="module")
def training_rows(applicants):
    return applicants(8000)


@pytest.fixture(scope="module")
def new_rows(applicants):
    return applicants(40_000, seed=1)


@pytest.fixture
def fit_relabeled(training_rows, by_group):
    def fit(estimator=None, rows=training_rows, sample_weight=None, **parameters):
        parameters = {"imbalance_repair_level": 1, "bias_repair_level": 1} | parameters
        model = OrbisClassifier(estimator, **by_group, method="relabel", random_state=0, **parameters)
        return model.fit(*rows, sample_weight)

    return fit


def test_bias_level_moves_the_ratio_that_fraction_of_the_way(fit_relabeled, new_rows, worst_ratio):
    X, _ = new_rows
    unrepaired, half, full = (
        worst_ratio(fit_relabeled(bias_repair_level=level).predict(X), X.group) for level in (0, 0.5, 1)
    )
    assert unrepaired < 0.6
    assert half == pytest.approx((1 + unrepaired) / 2, abs=0.05)
    assert full == pytest.approx(1, abs=0.05)


def test_imbalance_level_matches_class_weights(fit_relabeled, training_rows, new_rows):
    columns = ["income", "debt", "district", "job"]
    for level, class_weight in (0, None), (1, "balanced"):
        expected = make_pipeline(TablePreparation(), LogisticRegression(class_weight=class_weight))
        expected.fit(training_rows[0][columns], training_rows[1])
        model = fit_relabeled(imbalance_repair_level=level, bias_repair_level=0)
        assert (model.predict(new_rows[0]) == expected.predict(new_rows[0][columns])).mean() > 0.95


@pytest.mark.parametrize("learner", [LogisticRegression(), LinearSVC(), KNeighborsClassifier(25)])
def test_learners_without_probabilities_or_weights(learner, fit_relabeled, new_rows, worst_ratio):
    X, y = (values[:10_000] for values in new_rows)
    decisions = fit_relabeled(make_pipeline(TablePreparation(), learner)).predict(X)
    assert worst_ratio(decisions, X.group) > 0.9
    assert (
        balanced_accuracy_score(y, decisions) > balanced_accuracy_score(y, fit_relabeled().predict(X)) - 0.02
    )


def test_many_groups(fit_relabeled, applicants, worst_ratio):
    shares = (0.4, 0.3, 0.2, 0.1)
    model = fit_relabeled(rows=applicants(12_000, shares=shares), pool_others=False)
    X, _ = applicants(40_000, seed=1, shares=shares)
    assert worst_ratio(model.predict(X), X.group) > 0.85


def test_equal_opportunity_closes_the_gap_in_true_positive_rates(fit_relabeled, new_rows):
    X, y = new_rows

    def compute_gap(level):
        model = fit_relabeled(constraint="equal_opportunity", bias_repair_level=level)
        return np.ptp((y * model.predict(X))[y == 1].groupby(X.group).mean())

    assert compute_gap(1) < 0.04 < 0.1 < compute_gap(0)


def test_selection_rate(fit_relabeled, new_rows, worst_ratio):
    decisions = fit_relabeled(selection_rate=0.15).predict(new_rows[0])
    assert decisions.mean() == pytest.approx(0.15, abs=0.015)
    assert worst_ratio(decisions, new_rows[0].group) > 0.85


def test_weights_and_missing_outcomes(fit_relabeled, training_rows, new_rows, worst_ratio):
    def compute_weights(X):
        return np.where((X.group == "B") & (X.income < 0), 3.0, 1.0)

    X, y = training_rows
    with pytest.warns(UserWarning, match="2,000"):
        model = fit_relabeled(rows=(X, y.mask(X.index % 4 == 0)), sample_weight=compute_weights(X))
    X, _ = new_rows
    assert worst_ratio(model.predict(X), X.group, compute_weights(X)) > 0.92


def test_three_labels_are_all_predicted(fit_relabeled, training_rows, worst_ratio):
    X, y = training_rows
    decisions = fit_relabeled(rows=(X, y.mask((y == 0) & (X.debt > 0), 2))).predict(X)
    assert set(decisions) == {0, 1, 2}
    assert worst_ratio(decisions, X.group) > 0.9


def test_monotone_column(fit_relabeled, new_rows):
    model, X = fit_relabeled(monotonic_cst={"district": -1}), new_rows[0][:2000]
    assert (model.predict_score(X.assign(district=X.district + 1)) <= model.predict_score(X)).all()


def test_probabilities_are_calibrated_to_the_real_outcome(fit_relabeled, new_rows):
    X, y = new_rows
    probabilities = fit_relabeled().predict_proba(X)[:, 1]
    by_decile = (
        y.to_frame().assign(predicted=probabilities).groupby(probabilities.argsort().argsort() // 4000)
    )
    np.testing.assert_allclose(*by_decile.mean().T.to_numpy(), atol=0.03)


def test_only_one_learner_is_kept(fit_relabeled):
    def find_fitted_learners(value):
        if isinstance(value, BaseEstimator) and hasattr(value, "intercept_"):
            yield value
        children = value if isinstance(value, list | tuple) else getattr(value, "__dict__", {}).values()
        for child in children:
            yield from find_fitted_learners(child)

    assert len(list(find_fitted_learners(fit_relabeled()))) == 1


def test_test_rows_never_reach_a_folds_targets(by_group):
    """On noise, a student that had seen its test rows' labels would score them above chance."""
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.integers(2, size=600), rng.normal(size=(600, 40))])
    y = rng.integers(2, size=600)
    learner = KNeighborsClassifier(1)
    info = by_group | {"protected_attributes": [{"feature": 0}]}
    model = OrbisClassifier(learner, **info, method="relabel", random_state=0).fit(X, y)
    assert np.ptp(model.predict_proba(X)[:, 1]) < 0.15
    assert (clone(model).fit(X, y).predict(X) == model.predict(X)).all()


@pytest.mark.parametrize("parameter", [{"selection_rate": 0.2}, {"constraint": "equalized_odds"}])
def test_other_methods_reject_its_parameters(parameter, training_rows, by_group):
    with pytest.raises(ValueError, match=next(iter(parameter))):
        OrbisClassifier(**by_group, method="weight", **parameter).fit(*training_rows)


def test_sampler_rejects_it(training_rows, by_group):
    with pytest.raises(ValueError, match="relabel"):
        OrbisSampler(**by_group, method="relabel").fit_resample(*training_rows)
