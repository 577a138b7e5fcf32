import pickle
from inspect import signature

import fairlearn.metrics
import lale.lib.aif360 as lale_fairness
import numpy as np
import pandas as pd
import pytest
import sklearn
from aif360.sklearn import metrics as aif360_metrics
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.tree import DecisionTreeClassifier

from lale_orbis import metrics
from lale_orbis.metrics import blends

LALE_NAMES = [
    "disparate_impact",
    "symmetric_disparate_impact",
    "statistical_parity_difference",
    "equal_opportunity_difference",
    "average_odds_difference",
]
WEIGHTED_MEANS = [f"{name}_and_disparate_impact" for name in ("accuracy", "balanced_accuracy", "f1")]
SEX = {"feature": "sex", "reference_group": ["m"]}
INFO = {"favorable_labels": [1], "protected_attributes": [SEX]}


def simulate_decisions(seed, row_count=500):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "sex": rng.choice(["m", "f"], row_count),
            "race": pd.Series(rng.choice(list("abcd"), row_count)).mask(rng.random(row_count) < 0.1),
            "age": pd.Series(rng.integers(18, 80, row_count)).mask(rng.random(row_count) < 0.1),
        }
    )
    y, y_pred = (
        pd.Series(rng.random(row_count) < 0.3 + 0.2 * (X.sex == "m"), dtype=int, name="y") for _ in range(2)
    )
    return X, y, y_pred


@pytest.mark.parametrize("name", [*LALE_NAMES, "theil_index"])
@pytest.mark.parametrize("favorable", [0, 1])
@pytest.mark.parametrize(
    "attributes",
    [
        [SEX],
        [{"feature": "age", "reference_group": [[25, 60]]}],
        [{"feature": "race", "reference_group": ["a", "b"], "monitored_group": ["b", "c"]}],
        [SEX, {"feature": "age", "reference_group": [[25, 40], 50], "monitored_group": [[60, 99]]}],
        [SEX, {"feature": "race", "reference_group": ["a"]}],
    ],
)
def test_scorers_match_lale(name, favorable, attributes):
    X, y, y_pred = simulate_decisions(favorable)
    info = {"favorable_labels": [favorable], "protected_attributes": attributes}
    expected = getattr(lale_fairness, name)(**info).score_data(y_true=y, y_pred=y_pred, X=X)
    assert getattr(metrics, name)(**info).score_data(y, y_pred, X) == pytest.approx(expected)
    assert getattr(metrics, f"{name}_score")(X, y, y_pred, **info) == pytest.approx(expected)


@pytest.mark.parametrize("name", LALE_NAMES[:1] + LALE_NAMES[2:])
def test_scorers_match_aif360(name):
    X, y, y_pred = simulate_decisions(2)
    oracle = getattr(aif360_metrics, "disparate_impact_ratio" if name == "disparate_impact" else name)
    expected = oracle(y, y_pred, prot_attr=X.sex.to_numpy(dtype=object), priv_group="m")
    assert getattr(metrics, f"{name}_score")(X, y, y_pred, **INFO) == pytest.approx(expected)


def test_many_groups_match_fairlearn_and_omit_unknown_values():
    X, y, y_pred = simulate_decisions(3)
    info, is_known = INFO | {"protected_attributes": [{"feature": "race"}]}, X.race.notna()
    for function, oracle, sign in [
        (metrics.symmetric_disparate_impact_score, fairlearn.metrics.demographic_parity_ratio, 1),
        (metrics.statistical_parity_difference_score, fairlearn.metrics.demographic_parity_difference, -1),
        (metrics.equal_opportunity_difference_score, fairlearn.metrics.equal_opportunity_difference, -1),
    ]:
        expected = oracle(y[is_known], y_pred[is_known], sensitive_features=X.race[is_known])
        assert function(X, y, y_pred, **info) == pytest.approx(sign * expected)


@pytest.mark.parametrize(
    ("name", "below", "above"),
    [
        ("arithmetic", 0.65, 0.9),
        ("geometric", 0.6, 0.9),
        ("harmonic", 0.72 / 1.3, 0.9),
        ("hard_threshold", 0.25, 0.9),
        ("soft_threshold", 0.9 / 16, 0.9),
    ],
)
def test_blends_match_their_formulas(name, below, above):
    assert getattr(blends, name)(0.9, np.array([0.4, 0.9])) == pytest.approx([below, above])
    X, y, y_pred = simulate_decisions(4)
    components = (
        balanced_accuracy_score(y, y_pred),
        metrics.symmetric_disparate_impact_score(X, y, y_pred, **INFO),
    )
    scorer = pickle.loads(pickle.dumps(getattr(metrics, name)(**INFO, threshold=0.9)))
    assert scorer.score_data(y, y_pred, X) == pytest.approx(getattr(blends, name)(*components, 0.9))


def test_undefined_ratios_are_nan_but_blends_stay_finite():
    X, y, _ = simulate_decisions(5)
    assert np.isnan(metrics.symmetric_disparate_impact_score(X, y, 0 * y, **INFO))
    assert metrics.arithmetic_score(X, y, 0 * y, **INFO) == 0.75
    assert metrics.disparate_impact_score(X, y, (X.sex == "f") * 1, **INFO) == np.inf
    assert metrics.symmetric_disparate_impact_score(X, y, (X.sex == "f") * 1, **INFO) == 0


@pytest.mark.parametrize(
    "corrupt", [lambda y: y.astype(str), lambda y: y * 0.5 + 0.2, lambda y: (y * 0.7 + 0.3).round(1)]
)
def test_scores_and_differently_spelled_decisions_raise(corrupt):
    X, y, y_pred = simulate_decisions(6)
    with pytest.raises(ValueError, match="y_pred"):
        metrics.disparate_impact_score(X, y, corrupt(y_pred), **INFO)


@pytest.mark.parametrize("name", WEIGHTED_MEANS)
@pytest.mark.parametrize("classes", [["no", "yes"], ["no", "yes", "later"]])
def test_weighted_means_match_lale(name, classes):
    X = simulate_decisions(7)[0][["sex"]]
    y, y_pred = (pd.Series(np.random.default_rng(seed).choice(classes, len(X)), name="y") for seed in (0, 1))
    arguments = ["yes"], [SEX], None, 0.3
    for decisions in y_pred, y_pred.replace("yes", "no"):
        expected = getattr(lale_fairness, name)(*arguments).score_data(y, decisions, X)
        assert getattr(metrics, name)(*arguments).score_data(y, decisions, X) == pytest.approx(expected)


def test_threshold_is_keyword_only_and_fairness_weight_is_validated():
    with pytest.raises(TypeError, match="positional"):
        metrics.soft_threshold([1], [SEX], None, 0.5)
    with pytest.raises(ValueError, match=r"fairness_weight.*\b50\b"):
        metrics.f1_and_disparate_impact([1], [SEX], None, 50)


@pytest.mark.parametrize("name", [name for name in metrics.__all__ if name.endswith("_score")])
def test_integer_weights_equal_repeated_rows(name):
    X, y, y_pred = simulate_decisions(8)
    weights = np.random.default_rng(0).integers(0, 4, len(y)) + y_pred.to_numpy() * (X.sex == "f").to_numpy()
    function, rows = pickle.loads(pickle.dumps(getattr(metrics, name))), X.index.repeat(weights)
    assert function.__name__ == name
    assert all(f"\n{parameter} : " in function.__doc__ for parameter in signature(function).parameters)
    expected = function(X.loc[rows], y[rows], y_pred[rows], **INFO)
    assert function(X, y, y_pred, sample_weight=weights, **INFO) == pytest.approx(expected)


@pytest.mark.parametrize("routing", [False, True])
def test_grid_search_passes_weights_to_a_dict_of_scorers(routing):
    X, y, _ = simulate_decisions(9)
    X = X.assign(sex=X.sex == "m")[["sex", "age"]]
    weights = np.random.default_rng(0).exponential(size=len(y))
    info = INFO | {"protected_attributes": [{"feature": "sex", "reference_group": [1]}]}
    scoring = {"blend": metrics.geometric(**info), "f1": metrics.f1_and_disparate_impact(**info)}
    tree, (train, test) = DecisionTreeClassifier(max_depth=5, random_state=0), next(KFold(2).split(X))
    with sklearn.config_context(enable_metadata_routing=routing):
        learner = sklearn.clone(tree).set_fit_request(sample_weight=True) if routing else tree
        grid = GridSearchCV(learner, {}, scoring=scoring, refit=False, cv=2 * [(train, test)])
        grid.fit(X, y, sample_weight=weights)
    tree.fit(X.iloc[train], y[train], sample_weight=weights[train])
    for name, scorer in scoring.items():
        expected = scorer.score_estimator(tree, X.iloc[test], y[test], weights[test])
        assert grid.cv_results_[f"split0_test_{name}"][0] == pytest.approx(expected)
        assert expected != pytest.approx(scorer(tree, X.iloc[test], y[test]))


@pytest.mark.parametrize(
    "attributes",
    [
        [SEX, {"feature": "race", "reference_group": ["a"]}],
        [{"feature": "age", "reference_group": [[25, 40]], "monitored_group": [[60, 99]]}, SEX],
    ],
)
def test_group_counts_match_lale(attributes):
    X, y, _ = simulate_decisions(10)
    expected = lale_fairness.count_fairness_groups(X, y, [1], attributes)
    pd.testing.assert_frame_equal(metrics.count_fairness_groups(X, y, [1], attributes), expected)


def test_group_counts_name_each_value_without_a_reference_group():
    X, y, _ = simulate_decisions(10)
    counts = metrics.count_fairness_groups(X, y, [1], [{"feature": "race"}])["count"]
    assert counts.to_dict() == X.fillna({"race": "unknown"}).groupby([y, "race"]).size().to_dict()


@pytest.mark.parametrize("name", [*LALE_NAMES, *WEIGHTED_MEANS])
def test_batched_scores_match_lale_even_if_a_batch_lacks_a_group(name):
    X, y, _ = simulate_decisions(11)
    X = pd.DataFrame({"age": X.age, "sex": (X.sex == "m") * 1}).sort_values("sex")
    y, info = y[X.index], INFO | {"protected_attributes": [{"feature": "sex", "reference_group": [1]}]}
    tree = DecisionTreeClassifier(max_depth=5, random_state=0).fit(X, y)
    batches = [(X.iloc[rows], y.iloc[rows]) for rows in np.array_split(np.arange(len(X)), 3)]
    expected = getattr(lale_fairness, name)(**info)(tree, X, y)
    assert getattr(metrics, name)(**info).score_estimator_batched(tree, iter(batches)) == pytest.approx(
        expected
    )

    scorer = getattr(metrics, name)([1], [{"feature": 1, "reference_group": [1]}])
    arrays = [(labels.to_numpy(), tree.predict(rows), rows.to_numpy()) for rows, labels in batches]
    assert scorer.score_data_batched(arrays) == pytest.approx(expected)


def test_batches_support_probabilities_and_reject_an_empty_iterator():
    X, _, y_pred = simulate_decisions(12)
    X = X.assign(p=np.where(X.sex == "m", 0.9, 0.2), q=np.where(X.sex == "m", 0.1, 0.8))
    scorer = metrics.disparate_impact([1], [{"feature": "group", "probabilities": {"m": "p", "f": "q"}}])
    batches = iter([(None, y_pred[:100], X[:100]), (None, y_pred[100:], X[100:])])
    assert scorer.score_data_batched(batches) == scorer.score_data(None, y_pred, X)
    with pytest.raises(ValueError, match="batches"):
        scorer.score_data_batched(batches)


def test_regression_blend_matches_lale():
    X, y, _ = simulate_decisions(13)
    y_true, y_pred = (y + np.random.default_rng(seed).normal(size=len(y)) / 3 for seed in (0, 1))
    arguments = [[0.5, 100.0]], [SEX], None, 0.3
    expected = lale_fairness.r2_and_disparate_impact(*arguments).score_data(y_true, y_pred, X)
    assert metrics.r2_and_disparate_impact(*arguments).score_data(y_true, y_pred, X) == pytest.approx(
        expected
    )


@pytest.mark.parametrize("library", [metrics, lale_fairness], ids=["ours", "lale"])
def test_error_rates_reject_a_label_in_neither_list(library):
    X, y, y_pred = simulate_decisions(14)
    scorer = library.equal_opportunity_difference(**INFO, unfavorable_labels=[0])
    assert np.isfinite(scorer.score_data(y, y_pred, X))
    with pytest.raises(ValueError, match=r"labels.*\b2\b"):
        scorer.score_data(y, y_pred.mask(X.race == "a", 2), X)
