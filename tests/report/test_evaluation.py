import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from lale_orbis import Logistic, OrbisSearch, Prepare, audit, fair_stratified_train_test_split
from lale_orbis.datasets import make_loans
from lale_orbis.fairness.validation import pool_verdict
from lale_orbis.report import evaluate, search_page
from lale_orbis.report.score_metrics import compute_reliance
from lale_orbis.report.search_summary import (
    describe_deciding_result,
    describe_model,
    describe_ranking_loss,
    format_reference_table,
)


def make_verdict(rows, first, second, with_outcomes=True, **goal):
    """Select `first` and `second` of two groups of favorable rows. One more row has no group."""
    X = pd.DataFrame({"group": [*np.repeat(["a", "b"], rows), None]})
    decisions = np.r_[np.arange(rows) < first, np.arange(rows) < second, False]
    info = {"favorable_labels": [True], "protected_attributes": [{"feature": "group"}]}
    return audit(
        X, X.group.notna() if with_outcomes else None, decisions, **info, confidence=0.98, **goal
    ).evidence


def search_and_evaluate(X, y, info, train_count, row_arguments=None, **settings):
    train, test = (
        {name: values[rows] for name, values in (row_arguments or {}).items()}
        for rows in (slice(train_count), slice(train_count, None))
    )
    search = OrbisSearch(Prepare >> Logistic, **info, max_evals=3, n_jobs=1, random_state=0, **settings)
    search.fit(X[:train_count], y[:train_count], **train)
    return evaluate(search, X[:train_count], y[:train_count], X[train_count:], y[train_count:], **test)


def test_deployed_model_has_pooled_verdict():
    X, y, info = make_loans(9000)
    info["protected_attributes"] = [{"feature": "sex"}]
    is_changed = (X.index >= 6000) & (X.sex == "Female")
    X["credit_score"] -= 150 * is_changed
    evaluation = search_and_evaluate(X, y, info, 6000, selection_rate=0.3, repairs=["none", "parity"])
    search, model = evaluation.search, evaluation.model

    assert (search.best_estimator_.verdict_, model.verdict_) == ("met", "not met")
    assert (model.predict(X) == search.predict(X)).all()
    assert search.select(X[:1000], 300).sum() == 300
    with pytest.raises(ValueError, match="not shown to be fair"):
        model.select(X[:1000], 300)
    assert model.fit(X, y).verdict_ is None


def render_texts(evaluation):
    """The summary and the page, each on one line."""
    return [" ".join(text.split()) for text in (evaluation.summary(), search_page(evaluation))]


@pytest.mark.parametrize(
    ("cross_validated", "held_out", "verdict"),
    [
        ((3000, 1500, 1450), (1000, 500, 490), "met"),
        ((3000, 1500, 1450), (100, 50, 39), "met"),  # few rows that miss by chance do not overturn many
        ((3000, 1500, 1450), (1000, 500, 390), "inconclusive"),  # less fair than cross-validated
        ((3000, 1500, 1450), (1000, 500, 300), "not met"),
        ((3000, 1500, 1450), (100, 0, 0), "not met"),
        ((100, 50, 48), (100, 50, 48), "inconclusive"),
        ((100, 50, 48), (1000, 500, 500), "met"),
        ((100, 50, 48), (1000, 500, 300), "not met"),
        ((3000, 1500, 900), (1000, 500, 500), "not met"),
    ],
)
def test_pooled_verdict(cross_validated, held_out, verdict):
    assert (
        pool_verdict(make_verdict(*cross_validated), make_verdict(*held_out).selection_counts).status
        == verdict
    )


@pytest.mark.parametrize(("before", "verdict"), [(4200, "met"), (4500, "inconclusive")])
def test_decline_in_latest_rows_is_extrapolated(before, verdict):
    cross_validated, latest = (
        make_verdict(*counts, with_outcomes=False) for counts in [(10_000, 5000, before), (4000, 2000, 1680)]
    )
    assert pool_verdict(cross_validated, latest.selection_counts, is_next_period=True).status == verdict


@pytest.mark.parametrize(("second", "verdict"), [(42, "met"), (33, "inconclusive"), (10, "not met")])
def test_pooled_verdict_on_gap_constraint(second, verdict):
    cross_validated, held_out = (
        make_verdict(*counts, constraint="equal_opportunity")
        for counts in [(3000, 1500, 1500), (100, 50, second)]
    )
    assert pool_verdict(cross_validated, held_out.selection_counts).status == verdict


@pytest.mark.parametrize(
    ("second", "constraint", "phrase", "end"),
    [
        (490, "disparate_impact", "is worse than", "low"),
        (200, "disparate_impact", "is no better than", "high"),
        (490, "equal_opportunity", "is worse than", "high"),
        (200, "equal_opportunity", "is no better than", "low"),
    ],
)
def test_headline_reports_deciding_bound(second, constraint, phrase, end):
    verdict = make_verdict(1000, 500, second, constraint=constraint)
    sentence = describe_deciding_result(verdict)
    assert f"{phrase} {getattr(verdict.deciding_result, end):.3f}" in sentence
    assert "With 99% confidence" in sentence and "interval" not in sentence


@pytest.mark.parametrize("n_columns", [5, 300])
def test_reliance_ranks_deciding_column_first(n_columns):
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(500, n_columns))).add_prefix("c")
    deciding = X.columns[-2]
    shares = compute_reliance(
        SimpleNamespace(features_=list(X.columns), predict=lambda rows: rows[deciding].to_numpy() > 0), X
    )
    assert shares.index[0] == deciding and shares.iloc[0] == pytest.approx(0.5, abs=0.1)
    assert not shares.iloc[1:].any()


def test_results_are_strict_json(evaluation):
    results = json.loads(json.dumps(evaluation.to_dict(), allow_nan=False))
    assert results["verdict"] == evaluation.verdict and results["joined"]["rows"] == 2000
    assert sum(size["old"] for size in results["sizes"]) == 1500
    assert all(results[name] for name in ("cutoffs", "calibration", "reasons", "drivers"))


def test_headline_reports_selection_rate_loss_and_rows_needed(evaluation):
    search, (X, y) = evaluation.search, evaluation.test
    before, after = (
        balanced_accuracy_score(y, m.predict(X)) for m in (search.unmitigated_estimator_, search)
    )
    headline = evaluation.to_dict()["headline"]
    assert f"selects {np.mean(search.predict(X) == 'approved'):.1%}" in headline
    assert f"gives up {max(before - after, 0):.3f} of balanced accuracy" in headline
    group, row_count = next(iter(evaluation.joined.rows_needed.items()))
    assert evaluation.verdict == "inconclusive" and f"about {row_count:,} of “{group}”" in headline


def test_frequent_reasons_match_model_reasons(evaluation):
    X, _ = evaluation.test
    older = X[X.age >= 25]
    refused = older[evaluation.search.predict(older) != "approved"]
    shares = evaluation.search.reasons(refused).reason_1.value_counts() / len(refused)
    listed = evaluation.explanations.reasons.query("group == 'age=25 or more'")
    assert (
        listed.share.tolist() == pytest.approx(shares[:3].tolist())
        and listed.column.iloc[0] == shares.index[0]
    )


def test_training_rows_are_rejected_as_test_rows(evaluation):
    (X, y), (X_new, y_new) = evaluation.train, evaluation.test
    with pytest.raises(ValueError, match="75% of the test rows"):
        evaluate(evaluation.search, X, y, pd.concat([X, X_new], ignore_index=True), [*y, *y_new])
    renumbered = (part.reset_index(drop=True) for part in (X, y, X_new, y_new))
    assert evaluate(evaluation.search, *renumbered).verdict == evaluation.verdict


def test_duplicates_of_training_rows_are_excluded(evaluation):
    (X, y), (X_new, y_new) = evaluation.train, evaluation.test
    padded = evaluate(evaluation.search, X, y, pd.concat([X[:200], X_new]), pd.concat([y[:200], y_new]))
    assert padded.performance == evaluation.performance and padded.joined.results == evaluation.joined.results
    assert "200 test rows" in " ".join(padded.summary().split())
    assert padded.to_dict()["copies_of_training_rows"] == 200


def test_duplicate_test_rows_do_not_narrow_intervals(evaluation):
    tripled = evaluate(
        evaluation.search, *evaluation.train, *(pd.concat([part] * 3) for part in evaluation.test)
    )
    once, thrice = (each.audits["winner"].comparisons.low.tolist() for each in (evaluation, tripled))
    assert thrice == pytest.approx(once) and tripled.to_dict()["held_out_copies"] == 1000


def test_duplicate_records_must_not_cross_the_split():
    X, y, info = make_loans(400)
    X, y = (pd.concat([part] * 5, ignore_index=True) for part in (X, y))
    with pytest.raises(ValueError, match="fair_stratified_train_test_split"):
        search_and_evaluate(X, y, info, 1600)
    X_train, X_test, y_train, y_test = fair_stratified_train_test_split(X, y, **info, random_state=0)
    evaluation = search_and_evaluate(
        pd.concat([X_train, X_test]), pd.concat([y_train, y_test]), info, len(X_train)
    )
    assert evaluation.audits["winner"].overall["effective_rows"] == pytest.approx(len(X_test) / 5)


def test_proxies_are_reported_without_checks(evaluation):
    for text in render_texts(evaluate(evaluation.search, *evaluation.train, *evaluation.test)):
        assert "years_of_credit (AUC 0.9" in text.partition("reads no protected column, but")[2][:300]


def test_unlabeled_test_rows_count_for_fairness(evaluation):
    X, y = evaluation.test
    unlabeled = evaluate(evaluation.search, *evaluation.train, X, [None] * len(y))
    assert unlabeled.audits["winner"].comparisons.equals(evaluation.audits["winner"].comparisons)
    assert unlabeled.to_dict()["held_out"]["winner"]["auc"] is None
    assert unlabeled.given_up == max(evaluation.search.best_.given_up, 0)
    assert all("missing in 500 rows" in text and "AUC; KS" not in text for text in render_texts(unlabeled))


def test_ensemble_is_named_by_its_members():
    trials = pd.DataFrame({"trial": [2], "hyperparameters": [{"members": "Logistic + Boosting"}]})
    candidate = pd.Series({"trial": 2, "learner": "Average", "repair": "none"})
    name = describe_model(SimpleNamespace(trials_=trials), candidate)
    assert name == "average of logistic regression and gradient boosting, no repair"


@pytest.fixture(scope="module")
def loan_evaluation():
    """An incumbent, time, weights, missing outcomes, a monotone column, and two attribute leaks."""
    X, y, info = make_loans(4000)
    rng = np.random.default_rng(0)
    X = X.assign(sex_code=(X.sex == "Male") * 1, title=np.where(X.sex == "Male", "Mr", "Ms"))
    row_arguments = {
        "time": np.arange(4000) // 500,
        "incumbent": (X.credit_score > X.credit_score.quantile(0.7)).to_numpy(),
        "sample_weight": rng.gamma(3, size=4000),
    }
    settings = {"objective": "least_disparity", "monotonic_cst": {"income": 1}, "keep_features": ["sex_code"]}
    return search_and_evaluate(X, y.where(rng.random(4000) < 0.7), info, 3000, row_arguments, **settings)


def test_incumbent_comparison_matches_scikit_learn(loan_evaluation):
    (X, y), incumbent_decisions, weights = (
        loan_evaluation.test,
        loan_evaluation.held_out.incumbent,
        loan_evaluation.held_out.population.weights,
    )
    winner_decisions, known = loan_evaluation.search.predict(X) == "approved", y.notna().to_numpy()
    favorable, women = y[known] == "approved", (X.sex == "Female").to_numpy()
    for name, decisions in ("incumbent", incumbent_decisions), ("model", winner_decisions):
        expected = balanced_accuracy_score(favorable, decisions[known], sample_weight=weights[known])
        assert loan_evaluation.beside.measures[name]["performance"] == pytest.approx(expected)
    gain = np.average((winner_decisions & ~incumbent_decisions)[women], weights=weights[women])
    assert loan_evaluation.beside.by_group.set_index("group").gain["sex=Female"] == pytest.approx(gain)
    auc = roc_auc_score(
        favorable, loan_evaluation.search.predict_score(X)[known], sample_weight=weights[known]
    )
    assert loan_evaluation.ranking["winner"]["auc"] == pytest.approx(auc)

    finding = (
        "fairest alternative" if loan_evaluation.search.alternative_found_ else "No alternative was found"
    )
    for text in render_texts(loan_evaluation):
        assert "incumbent on the held-out rows" in text and f"{gain:.1%}" in text and finding in text


def test_incumbent_comparison_falls_back_to_cross_validation(loan_evaluation):
    weights = loan_evaluation.held_out.population.weights
    evaluation = evaluate(
        loan_evaluation.search, *loan_evaluation.train, *loan_evaluation.test, sample_weight=weights
    )
    assert evaluation.beside.measures.equals(loan_evaluation.search.beside_incumbent_.measures)
    assert "incumbent on the cross-validated rows" in " ".join(evaluation.summary().split())
    with pytest.raises(ValueError, match="sample_weight to both"):
        evaluate(loan_evaluation.search, *loan_evaluation.train, *loan_evaluation.test)


def test_gains_of_under_five_persons_are_suppressed(evaluation):
    X, y = evaluation.test
    incumbent_decisions = evaluation.search.predict(X) == "approved"
    incumbent_decisions[
        np.flatnonzero(incumbent_decisions & (X["<script>alert(1)</script>"] == "Female"))[:2]
    ] = False
    with_incumbent = evaluate(evaluation.search, *evaluation.train, X, y, incumbent=incumbent_decisions)
    gains = {row["group"]: row["gain"] for row in with_incumbent.to_dict()["beside"]["by_group"]}
    assert [gain for group, gain in gains.items() if group.endswith(">=Female")] == [None]
    assert [gain for group, gain in gains.items() if group.endswith(">=Male")] == [0]


def test_periods_include_held_out_rows(loan_evaluation):
    periods = loan_evaluation.by_period
    assert periods.period[~periods.held_out].tolist() == loan_evaluation.search.by_period_.period.tolist()
    assert periods.period[periods.held_out].tolist() == ["6", "7"]
    selected, weights = (
        loan_evaluation.search.predict(loan_evaluation.test[0]) == "approved",
        loan_evaluation.held_out.population.weights,
    )
    assert periods.favorable_rate.iloc[-1] == pytest.approx(np.average(selected[500:], weights=weights[500:]))
    assert all(f"{periods.estimate.iloc[-1]:.3f}" in text for text in render_texts(loan_evaluation))


def test_hidden_kept_and_monotone_columns_and_weights_are_reported(loan_evaluation):
    weights = loan_evaluation.held_out.population.weights
    for text in render_texts(loan_evaluation):
        assert "reads protected information, through sex_code" in text and "reads no protected" not in text
        assert "title" in text.partition("hidden")[0][-80:] and "title (AUC" not in text
        assert "higher value of income never lowers" in text and "The outcome is missing in" in text
        assert f"{weights.sum() ** 2 / (weights**2).sum():,.0f} effective rows" in text


def test_estimated_groups_are_reported_with_both_estimators():
    X, y, info = make_loans(3000)
    probability = 0.6 * (X.sex == "Female") + 0.4 * np.random.default_rng(0).random(3000)
    info["protected_attributes"] = [{"feature": "sex", "probabilities": {"F": "p_f", "M": "p_m"}}]
    X = X.drop(columns="sex").assign(p_f=probability, p_m=1 - probability)
    evaluation = search_and_evaluate(X, y, info, 2200, constraint="equalized_odds")
    assert "The groups are estimated" in evaluation.to_dict()["headline"]
    for text in render_texts(evaluation):
        assert all(f"false positive rate, {name} estimate" in text for name in ("weighted", "regression"))


def test_precision_is_not_compared_under_selective_labels(loan_evaluation):
    X, y, info = make_loans(3000)
    approved = (X.credit_score > X.credit_score.median()).to_numpy()
    row_arguments = {"incumbent": approved, "time": np.arange(3000) // 500}
    selective_labels = search_and_evaluate(X, y.where(approved), info, 2000, row_arguments)
    assert (
        loan_evaluation.precision_is_comparable
        and not selective_labels.to_dict()["beside"]["precision_is_comparable"]
    )
    for text in render_texts(selective_labels):
        assert "more accurate cannot be told" in text and "; precision" not in text
        assert "rows that were cross-validated or held out" in text
    assert "Precision" not in format_reference_table(selective_labels)[""].tolist()


@pytest.mark.parametrize(("auc", "warns"), [(0.56, True), (0.75, False), (np.nan, False)])
def test_large_auc_loss_is_reported(auc, warns):
    results = SimpleNamespace(ranking={"unmitigated": {"auc": 0.79}, "winner": {"auc": auc}})
    assert bool(describe_ranking_loss(results)) == warns
