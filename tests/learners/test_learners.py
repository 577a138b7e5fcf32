"""The logistic and the boosted model, against scikit-learn and LightGBM."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pickle import dumps

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from lale_orbis.learners import TablePreparation, boosting, forest, logistic, make_learner

LEARNERS = ["logistic", "boosting"]
pytestmark = pytest.mark.filterwarnings("ignore::lale_orbis.learners.UnfamiliarValuesWarning")


def make_table(n_rows=1500, n_classes=2, seed=0):
    rng = np.random.default_rng(seed)
    town = rng.zipf(1.3, n_rows) % 400
    X = pd.DataFrame(
        {
            "amount": rng.normal(size=n_rows),
            "incomplete": np.where(rng.random(n_rows) < 0.2, np.nan, rng.normal(size=n_rows)),
            "count": rng.poisson(1, n_rows),
            "town": pd.Categorical(town),
            "job": rng.choice(["a", "b", "c", None], n_rows),
        }
    )
    signal = np.sin(3 * X.amount) + X.incomplete.fillna(1) + X["count"] * (X.job == "a") + town % 3
    noisy = signal + rng.logistic(size=n_rows) / 2
    return X, pd.qcut(noisy, n_classes, labels=False).to_numpy()


def make_coded_table(*arguments, **settings):
    X, y = make_table(*arguments, **settings)
    return TablePreparation(form="trees").fit_transform(X), y


@parametrize_with_checks(
    [make_learner("logistic", C=1.0), make_learner("boosting", n_estimators=15, min_child_samples=5)],
    expected_failed_checks=lambda _: {
        f"check_sample_weight_equivalence_on_{kind}_data": "Only the ratios of the weights matter."
        for kind in ("dense", "sparse")
    },
)
def test_common_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("n_classes", [2, 4])
def test_logistic_regression_on_matrix_matches_scikit_learn(n_classes):
    X, y = make_table(n_classes=n_classes)
    matrix = TablePreparation().fit_transform(X).astype(float)
    weights = np.random.default_rng(0).permutation(np.linspace(0.5, 1.5, len(y)))
    actual = make_learner("logistic", C=0.3, tol=1e-10).fit(matrix, y, weights)
    expected = LogisticRegression(C=0.3, tol=1e-9, max_iter=5000).fit(matrix, y, weights)
    np.testing.assert_allclose(actual.predict_proba(matrix), expected.predict_proba(matrix), atol=1e-4)


def test_logistic_coefficients_have_documented_layout_for_any_block_size(monkeypatch):
    prepared, y = make_coded_table()
    model = make_learner("logistic").fit(prepared, y)
    expected = model.coef_[0, model.starts_[:-1] + prepared.codes].sum(axis=1) + model.intercept_
    assert (model.decision_function(prepared) == expected).all()
    monkeypatch.setattr(logistic, "_BLOCK_CELL_COUNT", 1000)
    np.testing.assert_allclose(make_learner("logistic").fit(prepared, y).coef_, model.coef_, atol=1e-6)


def test_useless_columns_cost_the_logistic_model_little():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(4000, 60))
    y = X[:, 0] + rng.logistic(size=4000) > 0

    def compute_loss(columns):
        model = make_pipeline(TablePreparation(form="linear"), make_learner("logistic"))
        return log_loss(y[1500:], model.fit(columns[:1500], y[:1500]).predict_proba(columns[1500:]))

    assert compute_loss(X) < compute_loss(X[:, :1]) + 0.015


def test_repeated_rows_of_a_person_do_not_weaken_the_penalty():
    X, y = make_table(400)
    people = np.arange(400).repeat(8)
    repeated = TablePreparation(form="trees").fit_transform(X.iloc[people], people=people)
    expected = make_learner("logistic").fit(repeated[::8], y).predict_proba(repeated)
    np.testing.assert_allclose(
        make_learner("logistic").fit(repeated, y[people]).predict_proba(repeated), expected, atol=0.05
    )


@pytest.mark.parametrize(("n_classes", "n_leaves"), [(2, 2), (2, 8), (3, 12), (2, 100)])
@pytest.mark.parametrize("uses_kernel", [False, True])
def test_forest_scores_match_lightgbm(n_classes, n_leaves, uses_kernel, monkeypatch):
    prepared, y = make_coded_table(30_000, n_classes)
    assert prepared.codes.max() > forest.TREE_CODE_COUNT
    n_outputs = 1 if n_classes == 2 else n_classes
    examples = boosting._BoostingData(prepared[:6000], y[:6000], np.ones(6000), np.zeros((6000, n_outputs)))
    booster = boosting._create_booster(examples, {"num_leaves": n_leaves, "min_data_in_leaf": 5})
    for _ in range(12):
        booster.update()
    new = prepared[np.arange(6000, 9000)]
    new.codes[::7, 0] = 0  # A missing value in a column that had none.
    monkeypatch.setattr(forest, "_MIN_KERNEL_WORK", 0 if uses_kernel else np.inf)
    actual = boosting._convert_to_forest(booster, 0, prepared.codings).compute_scores(new.codes, n_outputs)
    np.testing.assert_allclose(
        actual.squeeze(),
        booster.predict(boosting._convert_for_lightgbm(new.codes), raw_score=True),
        atol=1e-8,
    )


@pytest.mark.parametrize("name", LEARNERS)
@pytest.mark.parametrize("n_classes", [2, 3])
def test_score_is_identical_for_single_row_batch_and_kernel(name, n_classes, monkeypatch):
    prepared, y = make_coded_table(n_classes=n_classes)
    model = make_learner(name).fit(prepared, y)
    scores = model.decision_function(prepared)
    assert all((model.decision_function(prepared[[row]]) == scores[row]).all() for row in range(30))
    monkeypatch.setattr(forest, "_MIN_KERNEL_WORK", 0)
    assert (model.decision_function(prepared) == scores).all()


def test_the_settled_hyperparameters_give_the_same_model_without_validation():
    prepared, y = make_coded_table()
    training, validation = (prepared[:1000], y[:1000]), (prepared[1000:], y[1000:], None)
    stopped = make_learner("boosting", n_estimators=500, random_state=3).fit(*training, validation=validation)
    assert 10 < stopped.settled_["n_estimators"] < 200
    refitted = make_learner("boosting", **stopped.settled_, random_state=3).fit(*training)
    assert (refitted.decision_function(prepared) == stopped.decision_function(prepared)).all()


@pytest.mark.parametrize("name", LEARNERS)
def test_fits_agree_in_threads_and_at_any_scale_of_weights(name):
    prepared, y = make_coded_table()
    weights = np.random.default_rng(0).uniform(0.2, 3, len(y))

    def compute_scores(scale):
        return make_learner(name).fit(prepared, y, weights * scale).decision_function(prepared)

    with ThreadPoolExecutor(3) as threads:
        first, *others = threads.map(compute_scores, [1, 2.0**-80, 2.0**80])
    assert all((other == first).all() for other in others)
    assert not np.allclose(first, make_learner(name).fit(prepared, y).decision_function(prepared))


@pytest.mark.parametrize("name", LEARNERS)
def test_a_rare_or_absent_class_gets_a_small_probability(name):
    prepared, y = make_coded_table()
    y = np.append(2, y[1:])
    probabilities = make_learner(name).fit(prepared, y, classes=range(4)).predict_proba(prepared)
    assert probabilities.min() > 0
    assert probabilities[:, 2:].mean() < 0.002
    assert (probabilities.argmax(axis=1) == y).mean() > 0.7


@pytest.mark.parametrize("name", LEARNERS)
def test_uninformative_table_gives_the_base_rate(name):
    X = pd.DataFrame({"constant": 1.0, "empty": np.nan, "name": [f"person {row}" for row in range(200)]})
    model = make_pipeline(TablePreparation(form="trees"), make_learner(name)).fit(X, np.arange(200) % 4 == 0)
    assert model.predict_proba(X)[:, 1] == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize("name", LEARNERS)
@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 999), signs=st.tuples(*[st.sampled_from([-1, 1])] * 2), n_rows=st.integers(60, 1200)
)
def test_score_is_monotone_in_constrained_columns(name, seed, signs, n_rows):
    X, y = make_table(n_rows, seed=seed)
    X.loc[::15, "amount"] = 999999999
    directions = dict(zip(["amount", "incomplete"], signs, strict=True))
    people = np.arange(n_rows) % (n_rows // 8 if seed % 2 else n_rows)  # With few persons, leaves are pruned.
    preparation = TablePreparation(form="trees", monotonic_cst=directions)
    model = make_learner(name, **{"min_child_samples": 3} if name == "boosting" else {})
    model.fit(preparation.fit_transform(X, people=people), y)
    ascending_values = np.concatenate([[-1e12], np.linspace(-4, 4, 60), [999999999, 1e12]])
    for column, sign in directions.items():
        varied = X.iloc[np.arange(50).repeat(len(ascending_values))].assign(
            **{column: np.tile(ascending_values, 50)}
        )
        scores = model.decision_function(preparation.transform(varied)).reshape(50, -1)
        assert (sign * np.diff(scores) >= 0).all()


@pytest.mark.parametrize("name", LEARNERS)
def test_monotone_column_is_still_learned(name):
    X, y = make_table()
    prepared = TablePreparation(form="trees", monotonic_cst={"incomplete": 1}).fit_transform(X)
    unconstrained_accuracy = (
        make_learner(name)
        .fit(make_coded_table()[0][:1000], y[:1000])
        .score(make_coded_table()[0][1000:], y[1000:])
    )
    assert (
        make_learner(name).fit(prepared[:1000], y[:1000]).score(prepared[1000:], y[1000:])
        > unconstrained_accuracy - 0.02
    )


@pytest.mark.parametrize("rows_per_person", [1, 12])
def test_every_leaf_covers_five_persons(rows_per_person):
    X, y = make_table(300)
    people = np.arange(300).repeat(rows_per_person)
    prepared = TablePreparation(form="trees").fit_transform(X.iloc[people], people=people)
    model = make_learner("boosting", num_leaves=40, min_child_samples=1, n_estimators=10).fit(
        prepared, y[people]
    )
    trees, total = model.forest_, np.zeros(300)
    for tree in range(len(trees.columns)):
        leaves = []
        for codes in prepared.codes[::rows_per_person]:
            node = 0
            while node >= 0:
                code = int(codes[trees.columns[tree, node]])
                goes_left = trees.left_codes[tree, node, code // 8] >> code % 8 & 1
                node = trees.children[tree, node, 1 - goes_left]
            leaves.append(~node)
        counts = np.bincount(leaves, minlength=trees.leaf_values.shape[1])
        assert counts[counts > 0].min() >= 5 and not trees.leaf_values[tree, counts == 0].any()
        np.testing.assert_allclose(trees.leaf_shares[tree], counts / 300)
        total += trees.leaf_values[tree, leaves]
    assert (model.decision_function(prepared[::rows_per_person]) == total + model.intercept_).all()
    assert model.score(prepared, y[people]) > 0.7  # Chance is 0.5.


@pytest.mark.parametrize("name", LEARNERS)
def test_rows_of_another_preparation_raise(name):
    prepared, y = make_coded_table()
    model = make_learner(name).fit(prepared, y)
    for other in make_coded_table(300)[0], np.zeros(prepared.shape):
        with pytest.raises(ValueError, match=r"X .*TablePreparation"):
            model.predict(other)


def test_predicting_a_few_rows_needs_neither_lightgbm_nor_numba():
    X, y = make_table()
    model = make_pipeline(TablePreparation(form="trees"), make_learner("boosting")).fit(X, y)
    code = (
        "import pickle, sys; model, X = pickle.load(sys.stdin.buffer); model.predict(X);"
        "print({'lightgbm', 'numba'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], input=dumps((model, X))).strip() == b"set()"
