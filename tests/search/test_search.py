import json
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from lale.json_operator import from_json
from lale.lib.sklearn import PCA, DecisionTreeClassifier, LogisticRegression
from sklearn import linear_model, tree
from sklearn.base import clone
from sklearn.metrics import accuracy_score, f1_score, get_scorer
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from lale_orbis import (
    FairnessWarning,
    FairStratifiedKFold,
    LinearSVM,
    Logistic,
    Orbis,
    Prepare,
    audit,
    datasets,
    metrics,
)
from lale_orbis.classifiers import relabeling
from lale_orbis.classifiers.context import TrainingContext
from lale_orbis.learners import TablePreparation
from lale_orbis.repair import resampler
from lale_orbis.repair.relabel import compose_benefits

LOGISTIC = Prepare >> Logistic


def test_winner_is_fair_on_unseen_rows_unlike_unmitigated_model(default_search, loan_table, unseen_loans):
    (X, y), info = unseen_loans, loan_table[2]
    after, before = (
        audit(X, y, m.predict(X), **info) for m in (default_search, default_search.unmitigated_estimator_)
    )
    assert default_search.verdict_ == "met"
    assert before.worst_pair.estimate < 0.8 <= after.worst_pair.estimate
    assert after.overall["balanced_accuracy"] > before.overall["balanced_accuracy"] - 0.04
    assert f"favorable rate {default_search.best_.favorable_rate:.1%}" in default_search.summary()
    assert "<table" in default_search._repr_html_()


def test_probabilities_are_calibrated_on_real_rows(search_loans, unseen_loans):
    X, y = unseen_loans
    search = search_loans(LOGISTIC, repairs=["smote"])
    approved = search.predict_proba(X)[:, search.classes_.tolist().index("approved")]
    bins = (
        pd.DataFrame({"predicted": approved, "observed": y == "approved"})
        .groupby(pd.qcut(approved, 5))
        .mean()
    )
    assert bins.predicted.to_numpy() == pytest.approx(bins.observed.to_numpy(), abs=0.05)


def test_trial_order_is_defaults_average_repairs_then_tpe(default_search):
    trials = default_search.trials_
    assert trials.trial.tolist() == list(range(20))
    assert trials.learner[:3].tolist() == ["Logistic", "Boosting", "Average"]
    assert trials.origin[:5].tolist() == ["start", "start", "average", "steered", "steered"]
    assert trials.repair[:5].tolist() == ["none", "none", "none", "relabel", "weight"]
    assert (trials.origin == "tpe").sum() >= 6
    assert set(trials.status) <= {"ok", "pruned"}


def test_frontier_is_pareto_optimal_and_winner_meets_the_bound(default_search):
    frontier = default_search.frontier_
    curve = frontier[~(frontier.winner | frontier.unmitigated | frontier.without_parity)]
    assert len(curve) > 3
    assert curve.performance.is_monotonic_decreasing
    assert curve.fairness.is_monotonic_increasing
    # The winner goes by the performance to expect, and others must lead by more than noise.
    met, best = frontier[frontier.verdict == "met"], default_search.best_
    assert best.expected_performance == met.expected_performance[met.trial == best.trial].max()
    assert best.expected_performance > met.expected_performance.max() - 0.01
    assert default_search.best_.bound >= 0.8
    assert frontier.repair[frontier.unmitigated].item() == "none"
    assert frontier.repair[frontier.without_parity].item() != "parity"


@pytest.mark.parametrize("repair", ["none", "smote", "crossover", "weight", "relabel", "parity"])
def test_cached_trials_equal_independent_fits(repair, search_loans, loan_table, monkeypatch):
    X, y, info = loan_table
    X = X.select_dtypes("number").fillna(0).assign(sex=X.sex)
    folds = list(FairStratifiedKFold(**info).split(X, y))
    learner = make_pipeline(StandardScaler(), linear_model.LogisticRegression())
    search = search_loans(learner, X, repairs=[repair], cv=folds, threshold=0.7)
    assert search.best_.repair == repair
    # The search derives relabeling's class weights from the class sizes of the whole table, not of each fold.
    population = TrainingContext.from_data(X, y, search).population
    monkeypatch.setattr(relabeling, "compose_benefits", lambda _, *args: compose_benefits(population, *args))
    decisions = np.empty(len(y), dtype=object)
    for train, test in folds:
        decisions[test] = (
            clone(search.best_estimator_).fit(X.iloc[train], y.iloc[train]).predict(X.iloc[test])
        )
    plain = audit(X, y, decisions, **info)
    assert plain.overall["balanced_accuracy"] == pytest.approx(search.best_.performance)
    assert plain.worst_pair.estimate == pytest.approx(search.best_.fairness)


@pytest.mark.parametrize(
    "repair", ["none", "smote", "crossover", "weight", "undersample", "relabel", "parity"]
)
def test_pipeline_refits_to_the_winner(repair, search_loans, applicants, by_group):
    # Many small effects suit the linear model and an interaction the trees, so their average is best.
    X, _ = applicants(2000)
    small = pd.DataFrame(np.random.default_rng(1).normal(size=(2000, 12))).add_prefix("x")
    interaction = 2.5 * np.sign(X.debt) * np.where(X.job == "cook", 1, -0.5)
    y = (
        X.income + 0.6 * small.sum(axis=1) + interaction + np.random.default_rng(2).logistic(size=2000) > 1
    ) * 1
    X = X.join(small)
    search = search_loans(None, X, y, **by_group, repairs=[repair], max_evals=5, threshold=0.6)
    assert search.best_.repair == repair
    assert search.best_.learner == "Average" or repair not in ("none", "parity")
    pipeline, printed = search.get_pipeline(), {}
    exec(pipeline.pretty_print(), printed)
    restored = from_json(json.loads(json.dumps(clone(pipeline).to_json())))
    for model in pipeline, *(each.fit(X, y) for each in (pipeline, printed["pipeline"], restored)):
        assert (model.predict_score(X) == search.predict_score(X)).all()
    assert b"lale." not in pickle.dumps(search.best_estimator_)


def test_search_and_trained_pipeline_delegate_reasons_to_winner(default_search, loan_table):
    X, winner = loan_table[0][:20], default_search.best_estimator_
    for model in default_search, default_search.get_pipeline():
        assert model.reasons(X, top=2).equals(winner.reasons(X, top=2))
        total = model.contributions(X).sum(axis=1) + model.reference_score_
        assert total.to_numpy() == pytest.approx(winner.predict_score(X), abs=1e-5)


def test_table_is_prepared_once_and_neighbors_are_found_once_per_fold(search_loans, monkeypatch):
    prepared, queried = [], []
    prepare, find = TablePreparation.fit_transform, resampler.find_exact_neighbors
    monkeypatch.setattr(
        TablePreparation,
        "fit_transform",
        lambda self, X, *args, **kwargs: prepared.append(len(X)) or prepare(self, X, *args, **kwargs),
    )
    monkeypatch.setattr(
        resampler, "find_exact_neighbors", lambda *args: queried.append(len(args[2])) or find(*args)
    )
    search = search_loans(LOGISTIC, repairs=["smote"], max_evals=14)
    assert (search.trials_.repair == "smote").sum() > 6
    assert prepared == [1500]
    # At most each training row of each fold, and of the final fit.
    assert 0 < sum(queried) <= search.cv * 1500


def test_any_row_of_the_frontier_can_be_refitted(default_search, loan_table):
    X, y, _ = loan_table
    search = pickle.loads(pickle.dumps(default_search))
    row = search.frontier_.iloc[-1]
    assert (search.refit(row, X, y).predict(X) == search.get_pipeline(row.name).fit(X, y).predict(X)).all()
    assert (search.refit(search.best_, X, y).predict(X) == search.predict(X)).all()
    with pytest.raises(ValueError, match="frontier_"):
        search.refit(-1, X, y)


def test_result_does_not_depend_on_the_number_of_workers(default_search, search_loans, assert_same_search):
    assert_same_search(default_search, search_loans(max_evals=20, n_jobs=2))


def test_result_does_not_depend_on_label_encoding(search_loans, loan_table):
    zero_is_favorable = search_loans(LOGISTIC, y=(loan_table[1] != "approved") * 1, favorable_labels=[0])
    assert zero_is_favorable.frontier_.equals(search_loans(LOGISTIC).frontier_)


def test_pure_noise_scores_near_chance(search_loans, loan_table):
    X = (
        pd.DataFrame(np.random.default_rng(0).normal(size=(1500, 8)))
        .add_prefix("x")
        .assign(sex=loan_table[0].sex)
    )
    search = search_loans(X=X, repairs=["smote", "crossover"], max_evals=10)
    assert search.frontier_.performance.max() < 0.57
    assert "may have learned nothing" in search.summary()


def test_small_gain_over_a_cheap_constant_decision_still_counts_as_learning(search_loans):
    search = search_loans(performance="cost", costs=[5, 1], max_evals=2)
    assert search.best_.performance + search.best_.given_up < 0.98 and search.beats_chance_


def test_fair_model_is_not_repaired():
    from lale_orbis import OrbisSearch

    X, y, info = datasets.make_loans(n_rows=4000, random_state=0)
    info["protected_attributes"] = [{"feature": "coin"}]
    search = OrbisSearch(LOGISTIC, **info, max_evals=8, n_jobs=1, random_state=0).fit(
        X.assign(coin=X.index % 2), y
    )
    assert (search.best_.repair, search.best_.given_up, search.verdict_) == ("none", 0, "met")


def test_few_rows_are_inconclusive(search_loans, loan_table):
    search = search_loans(LOGISTIC, threshold=0.97)
    assert search.verdict_ == "inconclusive"
    assert search.best_.bound < 0.97 <= search.best_.fairness


def test_nearly_constant_decisions_are_not_met(search_loans, loan_table):
    X, y, _ = loan_table
    rng = np.random.default_rng(0)
    y = pd.Series(np.where(rng.random(1500) < np.where(X.sex == "Male", 0.8, 0.05), "approved", "denied"))
    with pytest.warns(FairnessWarning, match="not met"):
        search = search_loans(
            LOGISTIC,
            X=X[["sex"]].assign(proxy=(X.sex == "Male") + rng.normal(0, 0.1, 1500)),
            y=y,
            keep_features=["proxy"],
        )
    unmitigated = search.best_.performance + search.best_.given_up
    assert search.verdict_ == "not met"
    assert search.best_.performance - 0.5 >= (unmitigated - 0.5) / 4


def test_identical_feature_vectors_are_evaluated_with_final_model_scores(search_loans):
    rng = np.random.default_rng(3)
    for _ in range(4):
        kind = rng.integers(0, 12, 6000)
        male, approved = (
            rng.random(6000) < probability[kind]
            for probability in (np.linspace(0.1, 0.9, 12), rng.uniform(0.1, 0.4, 12) + np.arange(12) / 40)
        )
        X = pd.DataFrame({"sex": np.where(male, "Male", "Female"), "kind": kind.astype(str)})
        search = search_loans(LOGISTIC, X=X, y=np.where(approved, "approved", "denied"), max_evals=4)
        rates = pd.Series(search.predict(X) == "approved").groupby(male).mean()
        assert rates.min() / rates.max() >= search.best_.fairness - 1e-9


@pytest.mark.parametrize("constraint", ["equal_opportunity", "equalized_odds"])
def test_gaps_in_error_rates_hold_on_unseen_rows(constraint, search_loans, loan_table):
    X, y, _ = datasets.make_loans(n_rows=40_000, random_state=2)
    goal = {"constraint": constraint, "tolerance": 0.06}
    search = search_loans(LOGISTIC, X[:15_000], y[:15_000], **goal, max_evals=3)
    assert search.verdict_ == "met"
    assert (
        audit(X[15_000:], y[15_000:], search.predict(X[15_000:]), **loan_table[2], **goal).worst_pair.estimate
        <= 0.06
    )


def test_each_performance_measure_is_maximized(search_loans, unseen_loans):
    X, y = unseen_loans
    goals = [{"performance": "accuracy"}, {"performance": "f1"}, {"performance": "cost", "costs": [1, 30]}]
    decisions = [search_loans(LOGISTIC, **goal, threshold=0.5, max_evals=3).predict(X) for goal in goals]
    assert np.argmax([accuracy_score(y, each) for each in decisions]) == 0
    assert np.argmax([f1_score(y, each, pos_label="approved") for each in decisions]) == 1
    assert np.argmin([np.where(y == "approved", 30, 1)[each != y].sum() for each in decisions]) == 2


def test_blend_may_be_a_name_a_function_or_a_scorer(search_loans, loan_table):
    named = search_loans(LOGISTIC, objective="geometric", max_evals=3).best_
    assert named.objective < np.sqrt(named.balanced_accuracy * named.disparate_impact)  # it allows for noise
    paper = search_loans(LOGISTIC, objective="geometric", max_evals=3, confidence=0.5).best_
    assert paper.objective == pytest.approx(np.sqrt(paper.balanced_accuracy * paper.disparate_impact))
    assert search_loans(
        LOGISTIC, objective=lambda ba, di: (ba * di) ** 0.5, max_evals=3
    ).best_.objective == pytest.approx(named.objective)
    scored = search_loans(LOGISTIC, objective=metrics.geometric(**loan_table[2]), max_evals=3).best_
    assert scored.objective == pytest.approx(np.sqrt(scored.balanced_accuracy * scored.disparate_impact))
    accurate = search_loans(LOGISTIC, objective=get_scorer("balanced_accuracy"), max_evals=3).best_
    assert accurate.objective == pytest.approx(accurate.balanced_accuracy)


def test_any_planned_lale_pipeline_is_searched(search_loans):
    search = search_loans(Prepare >> PCA >> (LogisticRegression | DecisionTreeClassifier), max_evals=9)
    assert search.trials_.status[:2].tolist() == ["ok", "ok"]
    assert search.best_.performance > 0.7


def test_repairs_that_a_learner_cannot_use_are_skipped(search_loans):
    neighbors = search_loans(make_pipeline(TablePreparation(), KNeighborsClassifier(25)), max_evals=8).trials_
    margins = search_loans(Prepare >> LinearSVM, max_evals=8, repairs=["none", "relabel", "weight", "parity"])
    assert set(neighbors.repair) == {"none", "relabel", "smote"}
    assert "parity" not in set(margins.trials_.repair)
    assert "failed" not in {*neighbors.status, *margins.trials_.status}
    with pytest.raises(ValueError, match="predict_proba"):
        search_loans(Prepare >> LinearSVM, repairs=["parity"])


def test_many_groups_an_empty_intersection_and_unknowns(search_loans, loan_table):
    X, y, _ = loan_table
    site = pd.Series(np.arange(1500) % 3).astype(str).mask(X.index % 50 == 0)
    site[y.index[y == "denied"][:12]] = "tiny"
    search = search_loans(
        LOGISTIC, X=X.assign(site=site), protected_attributes=[{"feature": "site"}], threshold=0.95
    )
    assert search.small_groups_ == {"pooled": [], "left_out": ["site=tiny"]}
    assert "failed" not in set(search.trials_.status)


def test_large_table_is_screened_on_a_sample_and_evaluated_on_all_rows(search_loans):
    X, y, _ = datasets.load("loans")
    search = search_loans(LOGISTIC, X, y, screening_rows=2000, max_evals=8)
    stages = search.trials_.groupby("stage").trial.agg(set)
    assert len(stages["sample"]) == 8
    assert set(search.frontier_.trial) <= stages["full"]
    assert 2 <= len(stages["full"]) <= 3
    assert search.verdict_ == "met"


def test_repeated_folds_do_not_narrow_the_bound(search_loans, loan_table):
    folds = list(FairStratifiedKFold(**loan_table[2]).split(*loan_table[:2]))
    once, thrice = (search_loans(LOGISTIC, cv=folds * times, max_evals=1).best_ for times in (1, 3))
    assert thrice.fairness - thrice.bound == pytest.approx(once.fairness - once.bound, abs=0.01)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"objective": "median"}, "objective='median'"),
        ({"objective": 3}, "objective=3"),
        ({"repairs": ["smoke"]}, r"repairs=\['smoke'\].*'smote'"),
        ({"performance": "cost"}, "costs"),
        ({"cv": 1}, "cv=1"),
        ({"n_jobs": 0}, "n_jobs=0"),
        ({"estimator": linear_model.LogisticRegression()}, "most frequent error.*'ethnicity'.*Prepare"),
    ],
)
def test_invalid_parameters_are_named(parameters, message, search_loans):
    with pytest.raises(ValueError, match=message):
        search_loans(**parameters)


def test_learner_that_is_already_repaired_is_rejected(search_loans, loan_table):
    with pytest.raises(ValueError, match="estimator"):
        search_loans(Orbis(**loan_table[2]))


def test_importing_and_running_change_no_global_state():
    code = """
import logging, random, warnings, numpy, pandas, scipy.stats, sklearn.linear_model
def state():
    seeds = random.getstate(), repr(numpy.random.get_state())
    return list(warnings.filters), list(logging.root.handlers), logging.root.level, seeds
before = state()
import lale_orbis
X, y, info = lale_orbis.datasets.make_loans(n_rows=600, random_state=0)
lale_orbis.Orbis(**info).fit(X, y).predict(X)
lale_orbis.OrbisSearch(**info, max_evals=10, n_jobs=1).fit(X, y).get_pipeline()
assert state() == before
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_defaults_outside_lales_search_space_are_still_the_start(search_loans):
    plain = make_pipeline(TablePreparation(), tree.DecisionTreeClassifier(max_depth=4))
    planned = Prepare >> DecisionTreeClassifier(max_depth=4)
    assert search_loans(planned, max_evals=1).frontier_.equals(search_loans(plain, max_evals=1).frontier_)


def test_candidate_with_unfair_final_fit_is_replaced(search_loans, loan_table):
    class UnstableClassifier(linear_model.LogisticRegression):
        """Fitted on all rows to tell the groups apart, it takes women for men."""

        def fit(self, X, y, sample_weight=None):
            super().fit(X, y, sample_weight)
            if len(X) == 1500 and np.mean(y) > 0.3:  # the favorable outcome is rarer than that
                self.coef_, self.intercept_ = -self.coef_, -self.intercept_
            return self

    X, y, info = loan_table
    stable, unstable = (
        search_loans(make_pipeline(TablePreparation(), kind(C=0.1)), repairs=["none", "parity"])
        for kind in (linear_model.LogisticRegression, UnstableClassifier)
    )
    assert (stable.best_.repair, unstable.best_.repair) == ("parity", "none")
    assert unstable.verdict_ != "not met" != audit(X, y, unstable.predict(X), **info).verdict


def test_text_among_numbers_is_named_and_mixed_codes_are_categories(search_loans, loan_table):
    X = loan_table[0]
    with pytest.raises(ValueError, match=r"'income'.*'n/a'"):
        search_loans(LOGISTIC, X=X.assign(income=X.income.astype(object).mask(X.index == 5, "n/a")))
    codes = X.assign(term_months=X.term_months.astype(object).mask(X.index == 5, "open"))
    assert "failed" not in set(search_loans(LOGISTIC, X=codes).trials_.status)


def test_parity_winner_has_the_search_goal_parameters(search_loans, loan_table):
    search = search_loans(
        LOGISTIC, constraint="equal_opportunity", tolerance=0.2, repairs=["parity"], max_evals=2
    )
    for parameters in search.best_estimator_.get_params(), search.get_pipeline().hyperparams():
        assert (parameters["constraint"], parameters["tolerance"]) == ("equal_opportunity", 0.2)
    X = loan_table[0][search.features_]
    assert (search.predict_with_proba(X)[0] == search.predict(X)).all()


def test_scorer_of_probabilities_leaves_the_threshold_to_the_performance(search_loans):
    search = search_loans(LOGISTIC, objective=get_scorer("roc_auc"), max_evals=1)
    assert search.best_.performance == search.frontier_.performance.max() > 0.75


def test_summary_counts_rows_without_a_group(search_loans, loan_table):
    X = loan_table[0].assign(sex=lambda X: X.sex.mask(X.index < 200))
    assert "sex is unknown in 200 rows" in search_loans(LOGISTIC, X, max_evals=2).summary()


def test_leaked_target_unencoded_text_and_interval_groups_are_rejected(search_loans, loan_table):
    X, y, _ = loan_table
    with pytest.raises(ValueError, match="'decision'"):
        search_loans(X=X.join(y))
    with pytest.raises(ValueError, match=r"LogisticRegression failed.*has text.*Prepare"):
        search_loans(linear_model.LogisticRegression(), max_evals=1)
    bands = [{"feature": "age", "reference_group": [pd.Interval(25, 99)]}]
    with pytest.raises(ValueError, match=r"not by Interval.*astype\(str\)"):
        search_loans(X=X.assign(age=pd.cut(X.age, [0, 25, 99])), protected_attributes=bands)
