from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.exceptions import NotFittedError
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from xgboost import XGBClassifier

from experiments.reasons import applicants, share_named_first
from lale_orbis import FairDecisionClassifier, OrbisSearch, load, save
from lale_orbis.classifiers import OrbisClassifier, ParityClassifier
from lale_orbis.explanations import attributions
from lale_orbis.explanations.attributions import Attributions, estimate_permutation_attributions
from lale_orbis.explanations.background import BackgroundDistribution
from lale_orbis.learners import BoostingClassifier, LogisticClassifier, TablePreparation
from lale_orbis.learners.averages import AverageClassifier

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SAVED = Path(__file__).parents[1] / "files" / "saved"
UNREPAIRED = {"imbalance_repair_level": 0, "bias_repair_level": 0, "random_state": 0}


@pytest.fixture(scope="module")
def table():
    """With missing values, a special code, dates, bands and categories."""
    X, y, info = applicants(1200, seed=0)
    rng = np.random.default_rng(0)
    X.loc[rng.random(len(X)) < 0.1, "savings"] = np.nan
    X.loc[rng.random(len(X)) < 0.05, "noise"] = 999
    X["job"] = rng.choice(["cook", "nurse", "clerk", None], len(X))
    X["band"] = rng.choice(["<20%", "20%-<30%", "42", "60+"], len(X))
    X["born"] = pd.Timestamp("1970-01-01") + pd.to_timedelta(rng.integers(9000, size=len(X)), unit="D")
    return X.set_axis(X.index[::-1] + 7), y.to_numpy(), info


def make_coded_pipeline(learner):
    return make_pipeline(TablePreparation(form="trees"), learner)


def make_onehot_pipeline(learner):
    return make_pipeline(TablePreparation(), learner)


def make_sklearn_pipeline(learner):
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    steps = (OneHotEncoder(drop="if_binary"), ["district", "job"]), (numbers, ["income", "savings", "score"])
    return make_pipeline(make_column_transformer(*steps), learner)


def make_lightgbm():
    return LGBMClassifier(n_estimators=15, num_leaves=8, verbose=-1, n_jobs=1)


def make_catboost():
    return CatBoostClassifier(iterations=10, depth=3, verbose=0, thread_count=1, allow_writing_files=False)


EXACT = {
    "logistic": lambda: make_coded_pipeline(LogisticClassifier()),
    "boosting": lambda: make_coded_pipeline(BoostingClassifier(n_estimators=15)),
    "average": lambda: AverageClassifier(
        [make_coded_pipeline(LogisticClassifier()), make_onehot_pipeline(make_lightgbm())], [2, 1]
    ),
    "linear": lambda: make_onehot_pipeline(LogisticRegression()),
    "lightgbm": lambda: make_onehot_pipeline(make_lightgbm()),
    "lightgbm on codes": lambda: make_coded_pipeline(make_lightgbm()),
    "xgboost": lambda: make_onehot_pipeline(XGBClassifier(n_estimators=10, max_depth=3, n_jobs=1)),
    "catboost": lambda: make_onehot_pipeline(make_catboost()),
    "histograms": lambda: make_onehot_pipeline(HistGradientBoostingClassifier(max_iter=10, max_leaf_nodes=8)),
    "linear after sklearn": lambda: make_sklearn_pipeline(LogisticRegression()),
}
ESTIMATED = {
    "bayes": lambda: make_onehot_pipeline(GaussianNB()),
    "bayes after sklearn": lambda: make_sklearn_pipeline(GaussianNB()),
    "curves": lambda: make_pipeline(TablePreparation(form="linear"), LogisticRegression()),
    "unusual loss": lambda: make_onehot_pipeline(SGDClassifier(loss="modified_huber", alpha=0.1)),
}


def check_sums_and_batches(model, X):
    batch = model.contributions(X)
    assert list(batch.columns) == model.features_ and batch.index.equals(X.index)
    assert batch.attrs["reference_score"] == pytest.approx(model.reference_score_, abs=1e-12)
    assert np.allclose(batch.sum(axis=1) + model.reference_score_, model.predict_score(X), rtol=0, atol=1e-10)
    assert np.allclose(model.contributions(X.iloc[[3]]), batch.iloc[[3]], rtol=0, atol=1e-5)
    assert model.reasons(X.iloc[[3]]).equals(model.reasons(X).iloc[[3]])


def check_exact(model, X, monkeypatch):
    """No score is evaluated by permutation, and the unadjusted contributions add up to the scores."""
    with monkeypatch.context() as patch:
        patch.delattr(attributions, "score_mixed_rows")
        patch.setattr(Attributions, "adjust_to_scores", lambda self, _: self.contributions[0].T)
        scores = model.contributions(X).sum(axis=1) + model.reference_score_
    assert np.allclose(scores, model.predict_score(X), atol=1e-4)


@pytest.mark.parametrize("name", EXACT | ESTIMATED)
@pytest.mark.parametrize("kind", ["threshold", "joint", "separate"])
def test_contributions_add_up_to_the_score_that_decides(table, name, kind, monkeypatch):
    X, y, info = table
    learner, rule = (EXACT | ESTIMATED)[name](), {"sex=F": [-0.3, 1.2], "sex=M": [-0.9, 0.4]}
    if kind == "threshold":
        model = OrbisClassifier(learner, **info, **UNREPAIRED, decision_threshold=0.7)
    else:
        groups = make_coded_pipeline(LogisticClassifier()) if kind == "separate" else None
        model = ParityClassifier(learner, **info, rule=rule, group_estimator=groups, random_state=0)
    model.fit(X, y)
    if name in EXACT:
        check_exact(model, X[:20], monkeypatch)
    check_sums_and_batches(model, X[:20])


def test_three_labels_and_monotone_columns_and_arrays(table, monkeypatch):
    X, y, info = table
    three_labels = np.where(y == 1, 1, np.where(X["tenure"] > 0, 0, 2))
    model = OrbisClassifier(**info, **UNREPAIRED).fit(X, three_labels)
    check_exact(model, X[:20], monkeypatch)
    monotone = ParityClassifier(**info, monotonic_cst={"income": 1}, random_state=0).fit(X, y)
    check_sums_and_batches(monotone, X[:20])
    matrix = np.column_stack([X["sex"] == "F", X["income"], X["score"]])
    by_position = [{"feature": 0, "reference_group": [0]}]
    array_model = OrbisClassifier(
        LogisticRegression(), favorable_labels=[0], protected_attributes=by_position
    )
    assert (
        array_model.fit(matrix, y).contributions(matrix).corrwith(pd.DataFrame(matrix)[[1, 2]]).max() < -0.999
    )


@pytest.mark.parametrize("name", ["linear", "lightgbm", "linear after sklearn", "bayes"])
def test_prefit_model_that_reads_a_protected_column(table, name, monkeypatch):
    X, y, info = table
    incumbent = (EXACT | ESTIMATED)[name]().fit(X[:400], np.where(y[:400], "yes", "no"))
    model = FairDecisionClassifier(
        incumbent, **info | {"favorable_labels": ["no"]}, cv="prefit", random_state=0
    )
    check_sums_and_batches(model.fit(X[400:], np.where(y[400:], "yes", "no")), X[:20])
    if "linear" in name:
        check_exact(model, X[:20], monkeypatch)


@pytest.mark.parametrize(
    "name", ["linear", "linear after sklearn", "lightgbm", "xgboost", "catboost", "histograms"]
)
def test_contributions_match_shap(table, name):
    shap = pytest.importorskip("shap")
    X, y, info = table
    model = OrbisClassifier(EXACT[name](), **info, **UNREPAIRED).fit(X, y)
    preparation, learner = model.steps_
    prepared = preparation.transform(X[model.features_])
    if "linear" in name:
        explainer = shap.LinearExplainer(learner, shap.maskers.Independent(prepared, len(prepared)))
    else:
        explainer = shap.TreeExplainer(learner)
    by_feature, names = explainer.shap_values(prepared), preparation.get_feature_names_out()
    actual = model.contributions(X)
    for column in actual:
        expected = by_feature[:, [column in name for name in names]].sum(axis=1)
        assert np.allclose(actual[column], expected, atol=1e-4), column


def test_permutations_are_exact_for_pairwise_interactions():
    rng = np.random.default_rng(0)
    rows, background = pd.DataFrame(rng.normal(size=(5, 4))), pd.DataFrame(rng.normal(size=(8, 4)))
    contributions = estimate_permutation_attributions(
        lambda X: (X[0] * X[1] + 2 * X[2]).to_numpy(), rows, background
    ).contributions[0]
    first = [((row[0] - background[0]) * (row[1] + background[1]) / 2).mean() for _, row in rows.iterrows()]
    assert np.allclose(contributions[0], first)
    assert np.allclose(contributions[2], 2 * (rows[2] - background[2].mean()))
    assert not contributions[3].any()


def test_parity_rule_attributions_approximate_those_of_the_whole_model():
    X, y, info = applicants(2000, seed=0)
    model = ParityClassifier(
        **info, group_estimator=make_coded_pipeline(LogisticClassifier()), random_state=0
    ).fit(X, y)
    rows = X[model.features_][:30]
    background = BackgroundDistribution.from_preparation(model.steps_[0]).sample_rows(300, model.features_)
    shapley = estimate_permutation_attributions(model.predict_score, rows, background).contributions[0].T
    assert np.std(model.contributions(rows).to_numpy() - shapley) < 0.1 * np.std(shapley)


def test_reasons_are_negative_contributions_in_ascending_order(table):
    X, y, info = table
    model = OrbisClassifier(**info, **UNREPAIRED).fit(X, y)
    reasons, contributions = model.reasons(X, top=12), model.contributions(X)
    assert list(reasons) == [f"reason_{rank}" for rank in range(1, 13)]
    for label, decision in zip(X.index[:100], model.predict(X), strict=False):
        row = contributions.loc[label].sort_values()
        assert reasons.loc[label].dropna().tolist() == (
            [] if decision else row.index[row < -1e-6 * row.abs().sum()].tolist()
        )
    assert model.reasons(X[model.predict(X) == 1]).isna().all(axis=None)
    is_unselected = model.predict_score(X) < 2
    explained = model.reasons(X, unfavorable=is_unselected)["reason_1"].notna()
    assert np.array_equal(explained, is_unselected)
    with pytest.raises(ValueError, match="top"):
        model.reasons(X, top=0)
    with pytest.raises(NotFittedError, match="fit"):
        OrbisClassifier(**info).reasons(X)


@pytest.mark.parametrize("gap, repairs", [(0, ["none"]), (1, ["parity"])])
def test_the_one_bad_column_is_the_first_reason(gap, repairs):
    X, y, info = applicants(3000, seed=2, gap=gap)
    assert share_named_first(OrbisSearch(**info, repairs=repairs, random_state=0).fit(X, y)) >= 0.95


def test_background_describes_no_fewer_than_five_persons():
    people = np.arange(300) // 3
    X = pd.DataFrame({"pay": np.random.default_rng(0).normal(size=100)[people], "town": "large"})
    X.loc[people < 4, "town"] = "tiny"
    reference = BackgroundDistribution.from_frame(X, ["number", "category"], people)
    assert reference.values[1] == ["large"]
    assert not set(reference.values[0]) & set(X["pay"])
    assert reference.shares[0].min() * 100 >= 5 - 1e-9
    assert reference.shares[0] @ reference.values[0] == pytest.approx(X["pay"].mean())


@pytest.mark.parametrize("name", ["boosting", "histograms", "bayes after sklearn"])
def test_a_saved_model_gives_the_same_contributions(table, name, tmp_path):
    X, y, info = table
    model = OrbisClassifier((EXACT | ESTIMATED)[name](), **info, **UNREPAIRED).fit(X, y)
    save(model, tmp_path / "model.skops")
    assert load(tmp_path / "model.skops").contributions(X[:5]).equals(model.contributions(X[:5]))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("file", sorted(SAVED.glob("format-1-*.skops")), ids=lambda file: file.stem)
def test_files_of_format_1_are_explained(file):
    rows, model = pd.read_csv(SAVED / "rows.csv")[:10], load(file)
    check_sums_and_batches(model, rows)


def test_model_without_background_raises(table):
    X, y, info = table
    model = OrbisClassifier(make_sklearn_pipeline(GaussianNB()), **info, **UNREPAIRED).fit(X, y)
    model.reference_ = None  # As after loading a file of format 1
    with pytest.raises(NotFittedError, match="format 1"):
        model.contributions(X)


def test_rejected_rows_above_the_reference_get_their_largest_shortfall_as_reason():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(3000, 3)), columns=["income", "history", "noise"])
    y = (2 * X.income + 2 * X.history + rng.logistic(size=3000) > 0).astype(int)
    X["group"] = rng.choice(["A", "B"], 3000)
    info = {"favorable_labels": [1], "protected_attributes": [{"feature": "group"}]}
    learner = make_pipeline(TablePreparation(), LogisticRegression())
    model = OrbisClassifier(learner, **info, method="weight", decision_threshold=4).fit(X, y)
    is_rejected, reasons = model.predict(X) == 0, model.reasons(X).reason_1
    assert np.array_equal(reasons.notna(), is_rejected)
    is_above_reference = is_rejected & (model.contributions(X).min(axis=1) > 0)
    is_clear = is_above_reference & ((X.income - X.history).abs() > 0.3)
    assert is_clear.sum() > 50
    assert (reasons[is_clear] == X.loc[is_clear, ["income", "history"]].idxmin(axis=1)).all()
    assert model.reasons(X[is_clear][:1]).reason_1.iloc[0] == reasons[is_clear].iloc[0]
