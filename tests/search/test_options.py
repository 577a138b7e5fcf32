"""A fixed rate, the model in use, time, rows without an outcome, and estimated groups."""

import re

import numpy as np
import pandas as pd
import pytest
from fairlearn.metrics import equal_opportunity_difference, equalized_odds_difference
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.pipeline import make_pipeline

from lale_orbis import FairDecisionClassifier, Logistic, OrbisSearch, ParityClassifier, Prepare, load, save
from lale_orbis.learners import TablePreparation

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
LOGISTIC = Prepare(form="linear") >> Logistic


@pytest.fixture(scope="module")
def search(by_group):
    def unfitted(estimator=LOGISTIC, **parameters):
        return OrbisSearch(estimator, **by_group | {"n_jobs": 1, "random_state": 0} | parameters)

    return unfitted


@pytest.fixture(scope="module")
def unseen(applicants):
    return applicants(60_000, seed=99)


@pytest.mark.parametrize("repair", ["weight", "crossover", "undersample", "relabel", "parity"])
@pytest.mark.parametrize("rate", [0.1, 0.6])
def test_each_repair_selects_the_rate_fairly(repair, rate, search, applicants, unseen, worst_ratio):
    fitted = search(selection_rate=rate, repairs=[repair]).fit(*applicants(8000))
    decisions = fitted.predict(unseen[0])
    assert fitted.best_.repair == repair and fitted.verdict_ != "not met"
    assert decisions.mean() == pytest.approx(rate, rel=0.1)
    assert worst_ratio(decisions, unseen[0].group) >= 0.78


@pytest.mark.parametrize("estimator_type", [OrbisSearch, ParityClassifier, FairDecisionClassifier])
@pytest.mark.parametrize(
    ("constraint", "gap"),
    [("equal_opportunity", equal_opportunity_difference), ("equalized_odds", equalized_odds_difference)],
)
def test_weighted_selection_rate_holds_under_a_gap_constraint(
    estimator_type, constraint, gap, applicants, by_group, unseen
):
    (X, y), (new, outcomes) = applicants(8000), (part[:20_000] for part in unseen)
    weights, new_weights = (np.where(rows.debt > 0, 3.0, 1.0) for rows in (X, new))
    model = estimator_type(**by_group, constraint=constraint, selection_rate=0.25, random_state=0).fit(
        X, y, weights
    )
    decisions = model.predict(new)
    assert np.average(decisions, weights=new_weights) == pytest.approx(0.25, rel=0.1)
    assert model.verdict_ == "met"
    assert gap(outcomes, decisions, sensitive_features=new.group, sample_weight=new_weights) <= 0.1


@pytest.mark.parametrize("repair", ["weight", "relabel", "parity"])
def test_predict_probabilities_and_select_follow_one_score(repair, search, applicants, unseen, worst_ratio):
    fitted, (X, y) = search(selection_rate=0.2, repairs=[repair]).fit(*applicants(12_000)), unseen
    score, probability = fitted.predict_score(X), fitted.predict_proba(X)[:, 1]
    assert (fitted.predict(X) == (score > 0)).all()
    assert (np.diff(probability[np.argsort(score)]) >= 0).all()
    by_tenth = pd.DataFrame({"predicted": probability, "observed": y}).groupby(pd.qcut(score, 10)).mean()
    assert by_tenth.predicted.to_numpy() == pytest.approx(by_tenth.observed.to_numpy(), abs=0.04)

    selected = fitted.select(X, 12_000)
    assert selected.sum() == 12_000 and probability[selected].min() > probability[~selected].max()
    assert worst_ratio(selected, X.group) >= 0.8
    assert (fitted.get_pipeline().select(X, 12_000) == selected).all()
    with pytest.raises(ValueError, match="not shown to be fair at that share"):
        fitted.select(X, 60)


@pytest.mark.parametrize("rate", [0, 1, 5, -0.1, "5%", np.nan])
def test_selection_rate_outside_the_unit_interval_is_rejected(rate, search, applicants):
    with pytest.raises(ValueError, match=re.escape(f"selection_rate={rate!r}")):
        search(selection_rate=rate).fit(*applicants(100))


def compute_incumbent_score(X):
    return X.income - 0.3 * X.debt


@pytest.mark.parametrize("as_scores", [False, True])
def test_fairer_alternative_to_the_incumbent_is_found(as_scores, search, applicants, unseen, worst_ratio):
    (X, y), (new, outcomes) = applicants(6000), unseen
    cut = compute_incumbent_score(X).quantile(0.7)
    incumbent = (compute_incumbent_score(X) > cut) * 1
    fitted = search(objective="least_disparity", selection_rate=0.3 if as_scores else None)
    fitted.fit(X, y, incumbent=compute_incumbent_score(X) if as_scores else incumbent)
    measures, decisions, old = (
        fitted.beside_incumbent_.measures,
        fitted.predict(new),
        compute_incumbent_score(new) > cut,
    )
    assert measures.incumbent.fairness == pytest.approx(worst_ratio(incumbent, X.group), abs=0.002)
    assert measures.incumbent.performance == pytest.approx(balanced_accuracy_score(y, incumbent), abs=0.002)
    assert fitted.alternative_found_ and "fairest alternative" in fitted.summary()
    assert decisions.mean() == pytest.approx(0.3, rel=0.1)
    assert worst_ratio(decisions, new.group) > worst_ratio(old, new.group) + 0.3
    assert balanced_accuracy_score(outcomes, decisions) > balanced_accuracy_score(outcomes, old) - 0.02


def test_summary_lists_the_trials_if_no_alternative_is_found(search, applicants):
    X, y = applicants(3000)
    fitted = search(objective="least_disparity").fit(X, y, incumbent=y)
    assert fitted.alternative_found_ is False
    assert "No alternative was found" in fitted.summary() and "Tried: " in fitted.summary()


def test_larger_max_loss_gives_more_fairness(search, applicants):
    tight, loose = (
        search(objective="least_disparity", max_loss=loss).fit(*applicants(5000)) for loss in (0.003, 0.03)
    )
    assert tight.best_.given_up <= 0.003 and loose.best_.given_up <= 0.03
    assert loose.best_.fairness > tight.best_.fairness + 0.1 and loose.alternative_found_


@pytest.mark.parametrize(
    ("incumbent", "parameters", "message"),
    [
        (compute_incumbent_score, {}, "incumbent.*selection_rate"),
        (lambda X: X.job, {}, "incumbent holds .*'clerk'"),
        (lambda X: X.income > 99, {}, "incumbent .* same decision"),
        (lambda X: X.income > 0, {"selection_rate": 0.05}, "selection_rate=0.05"),
        (lambda X: X.income[1:] > 0, {}, "incumbent"),
    ],
)
def test_unusable_incumbent_is_named(incumbent, parameters, message, search, applicants):
    X, y = applicants(300)
    with pytest.raises(ValueError, match=message):
        search(**parameters).fit(X, y, incumbent=incumbent(X))


@pytest.mark.parametrize("repair", ["weight", "relabel"])
def test_time_series_test_rows_follow_the_training_rows(repair, search, applicants):
    calls = []

    class RecordingClassifier(LogisticRegression):
        def fit(self, X, y, sample_weight=None):
            self.rows_ = X.index
            return super().fit(X, y, sample_weight)

        def predict_proba(self, X):
            calls.append((self.rows_, X.index))
            return super().predict_proba(X)

    X, y = applicants(3000)
    month = np.random.default_rng(0).integers(12, size=3000)
    fitted = search(RecordingClassifier(), max_evals=3, repairs=["none", repair]).fit(
        X.drop(columns="job"), y, time=month
    )
    in_folds = [(train, test) for train, test in calls if len(train) < 3000]
    if repair == "relabel":  # A teacher also scores its own training rows, to relabel them.
        in_folds = [(train, test) for train, test in in_folds if not test.equals(train)]
    assert len(in_folds) >= 5 and all(month[train].max() < month[test].min() for train, test in in_folds)
    assert fitted.by_period_.period.iloc[-1] == "8 to 11"


def test_constraint_holds_in_the_latest_period(search, applicants, worst_ratio):
    (early, early_y), (late, late_y) = applicants(8000, gap=0), applicants(4000, 1, gap=0.7)
    X, y = pd.concat([early, late], ignore_index=True), np.r_[early_y, late_y]
    days = pd.Series(pd.date_range("2022-01-01", periods=12_000, freq="h"))
    fitted, (new, _) = search().fit(X, y, time=days), applicants(40_000, 2, gap=0.7)
    assert worst_ratio(search().fit(X, y).predict(new), new.group) < 0.75
    assert worst_ratio(fitted.predict(new), new.group) >= 0.8


@pytest.mark.filterwarnings("ignore::lale_orbis.FairnessWarning")
@pytest.mark.parametrize(("last_gap", "verdict"), [(0, "met"), (0.7, "inconclusive")])
def test_decline_in_the_last_period_is_inconclusive(last_gap, verdict, search, applicants):
    (early, early_y), (late, late_y) = applicants(22_000, gap=0), applicants(2000, 1, gap=last_gap)
    X, y = pd.concat([early, late], ignore_index=True), np.r_[early_y, late_y]
    assert search().fit(X, y, time=np.arange(24_000) // 2000).verdict_ == verdict


@pytest.mark.filterwarnings("ignore::lale_orbis.FairnessWarning")
def test_model_at_chance_in_the_latest_period_is_not_met(search, applicants):
    X, y = applicants(6000, gap=0)
    y[4000:] = np.random.default_rng(0).permutation(y[4000:])
    assert search().fit(X, y, time=np.arange(6000) // 500).verdict_ == "not met"


def test_time_column_is_hidden_from_winner_and_refits(search, applicants):
    X, y = applicants(3000)
    X.insert(0, "wave", np.random.default_rng(0).integers(6, size=3000))
    fitted = search().fit(X, y, time=X.wave)
    assert fitted.hidden_features_ == {"wave": "says when a row happened"}
    for again in fitted.refit(fitted.best_, X, y), fitted.get_pipeline().fit(X, y):
        assert (again.predict_score(X) == fitted.predict_score(X)).all()


@pytest.mark.parametrize(
    ("time", "message"),
    [
        ([2023, 2024] * 150, "periods"),
        (["soon", "later"] * 150, "cannot be ordered"),
        ([1, 2, None] * 100, "time.*missing"),
    ],
)
def test_unusable_times_are_named(time, message, search, applicants):
    with pytest.raises(ValueError, match=message):
        search().fit(*applicants(300), time=time)


@pytest.mark.parametrize("estimator_type", [OrbisSearch, ParityClassifier, FairDecisionClassifier])
def test_rows_without_an_outcome_count_in_rates_and_ratios(
    estimator_type, applicants, by_group, unseen, worst_ratio
):
    X, y = applicants(10_000)
    known = y.map({1: "repaid", 0: "defaulted"}).where(compute_incumbent_score(X) > -0.3)
    model = estimator_type(**by_group | {"favorable_labels": ["repaid"]}, selection_rate=0.3, random_state=0)
    if estimator_type is OrbisSearch:
        assert f"missing in {known.isna().sum():,} rows" in model.fit(X, known).summary()
    else:
        with pytest.warns(UserWarning, match=f"missing in {known.isna().sum():,} rows"):
            model.fit(X, known)
    decisions = model.predict(unseen[0]) == "repaid"
    assert model.classes_.tolist() == ["defaulted", "repaid"]
    assert decisions.mean() == pytest.approx(0.3, rel=0.1)
    assert model.verdict_ == "met" and worst_ratio(decisions, unseen[0].group) >= 0.8


ESTIMATED = [{"feature": "race", "probabilities": {"A": "p_a", "B": "p_b"}}]


def replace_group_with_probabilities(X, seed=0):
    """Calibrated probabilities from a noisy sign of the group, such as a surname."""
    sign = np.where(X.group == "A", 1, -1) + np.random.default_rng(seed).normal(size=len(X))
    p_a = 1 / (1 + 0.45 / 0.55 * np.exp(-2 * sign))
    return X.drop(columns="group").assign(p_a=p_a, p_b=1 - p_a)


@pytest.mark.parametrize("as_codes", [False, True])
def test_input_of_the_group_probabilities_is_hidden(as_codes, search):
    rng = np.random.default_rng(0)
    tract, wealth = rng.integers(100, size=8000), rng.normal(0, 2, 100)
    p_a = 1 / (1 + np.exp(-wealth[tract] - rng.normal(0, 2, 8000)))
    is_a = rng.random(8000) < p_a
    X = pd.DataFrame({"p_a": p_a, "p_b": 1 - p_a, "income": rng.normal(is_a), "proxy": rng.normal(2 * is_a)})
    X["place"] = [f"tract {code}" for code in tract] if as_codes else wealth[tract]
    y = (X.income + rng.normal(size=8000) > 1).astype(int)
    assert list(search(protected_attributes=ESTIMATED).fit(X, y).hidden_features_) == ["place"]
    kept = search(protected_attributes=ESTIMATED, keep_features=["place"]).fit(X, y)
    assert "place" in kept.features_ and "can falsify the verdict" in kept.summary()


@pytest.mark.parametrize("repair", ["weight", "smote", "relabel", "parity"])
def test_estimated_groups(repair, search, applicants, unseen, worst_ratio, tmp_path):
    X, y = applicants(6000)
    X, new = replace_group_with_probabilities(X), unseen[0].drop(columns="group")
    fitted = search(protected_attributes=ESTIMATED, repairs=[repair]).fit(X, y)
    assert fitted.features_ == ["income", "debt", "district", "job"]
    assert fitted.verdict_ == "met" and "groups are estimated" in fitted.summary().splitlines()[0]
    assert worst_ratio(fitted.predict(new), unseen[0].group) >= 0.8

    printed = {}
    exec(fitted.get_pipeline().pretty_print(), printed)
    save(fitted, tmp_path / "model.skops")
    for model in printed["pipeline"].fit(X, y), load(tmp_path / "model.skops"):
        assert (model.predict(X) == fitted.predict(X)).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"p_b": 0.9}, "sum to more than 1"),
        ({"p_b": 40}, "Divide percentages by 100"),
        ({"p_b": "high"}, "must hold probabilities"),
        ({"p_b": np.nan}, "No row has all"),
    ],
)
def test_unusable_probabilities_are_named(change, message, search, applicants):
    X, y = applicants(300)
    with pytest.raises(ValueError, match=message):
        search(protected_attributes=ESTIMATED).fit(replace_group_with_probabilities(X).assign(**change), y)


@pytest.mark.parametrize("repair", ["weight", "relabel", "parity"])
def test_nothing_that_is_written_names_a_group_of_under_five_people(repair, search, applicants, tmp_path):
    import zipfile

    X, y = applicants(2000)
    people = np.arange(2000)
    X.loc[:39, "group"], people[:40] = "Hermit", np.arange(40) % 4
    fitted = search(repairs=[repair], journal=tmp_path / "journal").fit(X, y, people=people)
    save(fitted, tmp_path / "model.skops")
    with zipfile.ZipFile(tmp_path / "model.skops") as archive:
        stored = b"".join(map(archive.read, archive.namelist()))
    written = [fitted.summary(), fitted.get_pipeline().pretty_print(), (tmp_path / "journal").read_text()]
    assert "group=B" in written[1] and b"group=B" in stored
    assert "Hermit" not in " ".join(written)
    assert b"Hermit" not in stored and "Hermit".encode("utf-32-le") not in stored


def test_sklearn_pipeline_supports_all_fit_arguments_together(search, applicants):
    X, y = applicants(5000)
    rows = np.arange(5000)
    fitted = search(make_pipeline(TablePreparation(), LogisticRegression()), protected_attributes=ESTIMATED)
    options = {"people": rows // 2, "time": rows // 500, "incumbent": compute_incumbent_score(X) > 0.3}
    fitted.fit(replace_group_with_probabilities(X), y.mask(rows % 7 == 0), 1 + rows % 3, **options)
    assert set(fitted.trials_.status) <= {"ok", "pruned"}
    assert fitted.beside_incumbent_.measures.low.fairness > 0
