"""Eligibility rules, row costs, quotas by segment and continuous outcomes, through the search."""

import re
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import KNeighborsClassifier

from lale_orbis import FairDecisionClassifier, FairnessWarning, OrbisClassifier, OrbisSearch, audit
from lale_orbis.decisions.policy import EligibilityRule, QuotaWarning, select_top_k
from lale_orbis.decisions.selection import has_signal
from lale_orbis.fairness.counts import INELIGIBLE_SCORE, Population
from lale_orbis.groups import Groups

INFO = {"favorable_labels": [1], "protected_attributes": [{"feature": "sex"}]}
RULES = [{"feature": "dti", "values": [[0, 0.5]]}, {"feature": "state", "values": ["ny", "NJ"]}]
ALL_SHARES = [[0, 1]]


def make_applicants(row_count, seed=0):
    rng = np.random.default_rng(seed)
    is_female = rng.random(row_count) < 0.45
    X = pd.DataFrame(
        {
            "sex": np.where(is_female, "F", "M"),
            "income": rng.normal(-0.6 * is_female),
            "history": rng.normal(size=row_count),
            "tenure": rng.normal(1.0 * is_female),
            "dti": rng.beta(2 + 0.5 * is_female, 4),
            "state": rng.choice(["NY", "NJ", "CT"], row_count, p=[0.6, 0.3, 0.1]),
            "amount": 1000 * 10 ** rng.random(row_count),
        }
    )
    y = (rng.random(row_count) < expit(1.2 * X.income + X.history - 2 * X.dti + 0.8)).astype(int)
    return X, y.to_numpy()


def find_eligible_rows(X):
    return ((X.dti <= 0.5) & (X.state != "CT")).to_numpy()


def compute_ratio(X, decisions):
    rates = pd.Series(decisions, index=X.index).groupby(X.sex).mean()
    return rates.min() / rates.max()


@pytest.fixture(scope="module")
def search_with_rules():
    return OrbisSearch(**INFO, eligibility=RULES, n_jobs=1, random_state=0).fit(*make_applicants(8000))


def test_the_whole_process_is_fair_and_ineligible_rows_are_unfavorable(search_with_rules):
    X, _ = make_applicants(60_000, seed=1)
    decisions = search_with_rules.predict(X.drop(columns="sex"))
    assert not decisions[~find_eligible_rows(X)].any()
    assert search_with_rules.verdict_ == "met"
    assert compute_ratio(X, decisions) >= 0.8
    assert decisions.mean() == pytest.approx(search_with_rules.best_.favorable_rate, abs=0.02)
    assert np.array_equal(search_with_rules.predict_score(X) > 0, decisions == 1)


def test_a_selection_rate_counts_the_ineligible_rows():
    search = OrbisSearch(**INFO, eligibility=RULES, selection_rate=0.3, max_evals=2, random_state=0)
    X, _ = make_applicants(20_000, seed=1)
    assert search.fit(*make_applicants(4000)).predict(X).mean() == pytest.approx(0.3, abs=0.02)
    with pytest.raises(ValueError, match="eligibility"):
        search.set_params(selection_rate=0.9).fit(*make_applicants(1000))


def test_a_rule_may_use_a_column_that_the_learner_does_not_read():
    X, y = make_applicants(600)
    model = OrbisClassifier(**INFO, method="weight", eligibility=RULES, drop_features=["dti"]).fit(X, y)
    assert "dti" in model.features_ and "dti" not in model.learner_features_
    assert np.array_equal(model.predict_score(X[model.features_]) != INELIGIBLE_SCORE, find_eligible_rows(X))
    assert np.array_equal(model.predict_proba(X), model.predict_proba(X.assign(dti=0.9)))
    assert list(model.unfamiliar(X)) == model.features_


@pytest.mark.parametrize(
    ("rule", "name"),
    [
        ({"feature": "sex", "values": ["M"]}, "sex"),
        ({"feature": "debt", "values": [1]}, "debt"),
        ({"feature": "dti", "values": [[40, 50]]}, "dti"),
        ({"feature": "dti", "values": [[1, 0]]}, "dti"),
        ({"feature": "state", "values": [[0, 1]]}, "state"),
        ({"feature": "dti"}, "eligibility"),
    ],
)
def test_an_invalid_rule_is_named(rule, name):
    with pytest.raises(ValueError, match=name):
        OrbisSearch(**INFO, eligibility=[rule]).fit(*make_applicants(300))


@pytest.mark.parametrize(
    ("values", "column", "expected"),
    [
        ([[0, 0.3]], pd.Series([0.3, 0.31, None], dtype="float32"), [True, False, False]),
        ([[np.nextafter(25, 26), 99]], pd.Series([26, 25, None], dtype="float32"), [True, False, False]),
        ([[0, 3]], pd.Series([3, 4, None], dtype="Int64"), [True, False, False]),
        ([[0, 3]], pd.Series(["3", "4", ""]), [True, False, False]),
        ([True], pd.Series([1, 0, None]), [True, False, False]),
        ([1, "a"], pd.Series(["1", " A", "b"]), [True, True, False]),
        (
            [["2020-01-01", None]],
            pd.to_datetime(pd.Series(["2020-01-01", "2019-05-05", None])),
            [True, False, False],
        ),
    ],
)
def test_a_rule_reads_any_dtype(values, column, expected):
    assert EligibilityRule("x", values).find_passing_rows(pd.DataFrame({"x": column})).tolist() == expected


def compute_costs(X):
    return np.column_stack([0.5 * X.amount, np.full(len(X), 1500)])


def compute_total_cost(X, y, decisions):
    return compute_costs(X)[np.arange(len(X)), y][decisions != y].sum()


def test_row_costs_lower_the_total_cost_on_new_rows():
    (X, y), (X_new, y_new) = make_applicants(8000), make_applicants(60_000, seed=1)
    costs, options = compute_costs(X), {**INFO, "n_jobs": 1, "random_state": 0}
    by_row = OrbisSearch(**options).fit(X, y, sample_costs=costs)
    constant = OrbisSearch(**options, performance="cost", costs=costs.mean(axis=0).tolist()).fit(X, y)
    decisions = by_row.predict(X_new)
    total = compute_total_cost(X_new, y_new, decisions)
    assert total < 0.95 * compute_total_cost(X_new, y_new, constant.predict(X_new))
    assert compute_ratio(X_new, decisions) >= 0.8
    assert by_row.best_score_ == pytest.approx(
        1 - total / compute_total_cost(X_new, y_new, 1 - y_new), abs=0.02
    )

    refitted = OrbisClassifier(**INFO, **by_row.best_params_)
    assert np.array_equal(refitted.fit(X, y, sample_costs=costs).predict(X_new), decisions)
    with pytest.raises(ValueError, match="sample_costs"):
        refitted.fit(X, y)


@pytest.mark.parametrize(
    "model",
    [
        OrbisClassifier(**INFO, method="relabel", random_state=0),
        OrbisClassifier(**INFO, method="weight", random_state=0),
        FairDecisionClassifier(**INFO, random_state=0),
    ],
)
def test_each_classifier_selects_fewer_rows_where_that_error_costs_more(model):
    X, y = make_applicants(1000)
    rates = [
        model.fit(X, y, sample_costs=np.tile(costs, (len(X), 1))).predict(X).mean()
        for costs in ([3, 1], [1, 3])
    ]
    assert rates[0] < rates[1] - 0.1


@pytest.mark.parametrize("value", [-1, np.nan, np.inf, 1e39])
def test_invalid_costs_are_refused(value):
    X, y = make_applicants(300)
    costs = compute_costs(X)
    for invalid in costs[:, 0], costs[1:], np.vstack([costs[1:], [1, value]]), 0 * costs:
        with pytest.raises(ValueError, match="sample_costs"):
            OrbisSearch(**INFO).fit(X, y, sample_costs=invalid)


def test_each_segment_fills_its_own_quota(search_with_rules):
    X, _ = make_applicants(2000, seed=2)
    X["office"] = np.arange(len(X)) % 20
    top = round(100 * search_with_rules.best_.favorable_rate)
    ranks = pd.Series(search_with_rules.predict_score(X)).groupby(X.office).rank(ascending=False)
    assert np.array_equal(search_with_rules.select(X, top, by="office"), ranks <= top)
    with pytest.raises(ValueError, match="top"):
        search_with_rules.best_estimator_.predict_all(X, by="office")


def test_a_segment_smaller_than_its_quota_gets_only_its_eligible_rows():
    scores, segments = np.array([1, INELIGIBLE_SCORE, -2, 5, 3, 4]), pd.Series(list("aabbbb"), name="office")
    with pytest.warns(QuotaWarning, match="'a'"):
        assert np.flatnonzero(select_top_k(scores, 2, ALL_SHARES, segments)).tolist() == [0, 3, 5]
    assert np.flatnonzero(select_top_k(scores, {"a": 0, "b": 3}, ALL_SHARES, segments)).tolist() == [3, 4, 5]
    assert select_top_k(scores, pd.Series({"a": 0, "b": 3}), ALL_SHARES, segments).sum() == 3
    with pytest.raises(ValueError, match="by"):
        select_top_k(scores, {"a": 1}, ALL_SHARES)
    with pytest.raises(ValueError, match="'b'"):
        select_top_k(scores, {"a": 1}, ALL_SHARES, segments)
    with pytest.raises(ValueError, match="office"):
        select_top_k(scores, 1, ALL_SHARES, segments.where(scores != 5))


@pytest.mark.parametrize("favorable_range", [[2000, np.inf], [0, 1500], [1000, 3000]])
def test_a_continuous_outcome_decides_as_its_binary_form(favorable_range):
    X, _ = make_applicants(1500)
    spending = 1500 * np.exp(0.5 * X.history + 0.3 * np.random.default_rng(1).normal(size=len(X)))
    info, options = INFO | {"favorable_labels": [favorable_range]}, {"max_evals": 2, "random_state": 0}
    search = OrbisSearch(**info, **options).fit(X, spending)
    decisions = search.predict(X)
    expected = (
        OrbisSearch(**INFO, **options).fit(X, spending.between(*favorable_range).astype(int)).predict(X)
    )
    assert np.array_equal(pd.Series(decisions).between(*favorable_range), expected)
    assert search.score(X, spending) == np.mean(spending.between(*favorable_range) == expected)
    assert audit(X, spending, decisions, **info).verdict == audit(X, None, expected, **INFO).verdict


def test_a_one_sided_group_that_is_ahead_keeps_its_rate():
    X, y = make_applicants(6000)
    attribute = {"feature": "sex", "reference_group": ["F"], "one_sided": True}
    search = OrbisSearch(**INFO | {"protected_attributes": [attribute]}, random_state=0).fit(X, y)
    ahead = X[X.sex == "M"]
    assert search.verdict_ == "met" and compute_ratio(X, search.predict(X)) < 0.8
    assert search.predict(ahead).mean() == pytest.approx(
        search.unmitigated_estimator_.predict(ahead).mean(), abs=0.01
    )


@pytest.mark.parametrize("screening_rows", [None, 1000])
def test_least_disparity_tries_the_model_without_each_proxy(screening_rows):
    X, y = make_applicants(4000)
    incumbent = (X.income > 0).to_numpy()
    search = OrbisSearch(**INFO, objective="least_disparity", screening_rows=screening_rows, random_state=0)
    table = search.fit(X, y, incumbent=incumbent).alternatives_
    assert {"tenure", "income"} <= set(table.dropped) and "history" not in set(table.dropped)
    assert table.model[:2].tolist() == ["incumbent", "unmitigated"] and table.is_selected.sum() == 1
    assert table.fairness[0] == pytest.approx(compute_ratio(X, incumbent))
    winner = table[table.is_selected].iloc[0]
    assert winner.changed_share == pytest.approx(np.mean(search.predict(X) != incumbent), abs=0.03)
    assert winner.roc_auc == pytest.approx(roc_auc_score(y, search.predict_score(X)), abs=0.03)
    without_income = table[table.dropped == "income"].iloc[0]
    assert without_income.roc_auc < table.roc_auc[1] - 0.05 and without_income.fairness > table.fairness[1]


def test_a_winner_without_a_proxy_does_not_need_that_column():
    X, y = make_applicants(4000)
    search = OrbisSearch(
        **INFO, objective="least_disparity", max_loss=0.2, repairs=["none"], random_state=0
    ).fit(X, y)
    assert search.best_params_["drop_features"] == ["income"] and "income" not in search.features_
    decisions = search.predict(X.drop(columns="income"))
    assert np.array_equal(OrbisClassifier(**INFO, **search.best_params_).fit(X, y).predict(X), decisions)
    assert np.array_equal(search.get_pipeline().predict(X), decisions)


def test_each_groups_rate_is_given_before_and_after(search_with_rules):
    X, _ = make_applicants(60_000, seed=1)
    table = search_with_rules.by_group_.set_index("group")
    for column, model in (
        ("unmitigated_rate", search_with_rules.unmitigated_estimator_),
        ("model_rate", search_with_rules),
    ):
        expected = pd.Series(model.predict(X)).groupby("sex=" + X.sex).mean()
        assert table[column].to_dict() == pytest.approx(expected.to_dict(), abs=0.025)
    losses = table.unmitigated_rate - table.model_rate
    assert bool(re.search("lose.*sex=M", search_with_rules.summary())) == (losses["sex=M"] > 0.01)


def test_the_verdict_names_a_rule_that_makes_the_requirement_unreachable():
    X, y = make_applicants(3000)
    X["has_collateral"] = np.random.default_rng(1).random(len(X)) < np.where(X.sex == "F", 0.2, 0.9)
    rules = [RULES[1], {"feature": "has_collateral", "values": [True]}]
    with pytest.warns(FairnessWarning, match="has_collateral.*unreachable"):
        search = OrbisSearch(**INFO, eligibility=rules, selection_rate=0.4, max_evals=2, random_state=0).fit(
            X, y
        )
    assert search.verdict_ == "not met" and "state" not in search.cross_validated_.rule_note


def test_a_blank_field_of_a_record_fails_a_range_rule():
    frame = pd.DataFrame({"dti": ["", " ", "0.3", 0.4, None]})
    assert np.flatnonzero(EligibilityRule("dti", [[0, 0.5]]).find_passing_rows(frame)).tolist() == [2, 3]


def test_a_rule_on_a_text_column_is_counted_with_its_hidden_terms():
    X, y = make_applicants(1000)
    X["job"] = np.where(X.index % 2, "office clerk", X.sex.map({"F": "head nurse", "M": "truck driver"}))
    rules = [{"feature": "job", "values": ["office clerk", "truck driver"]}]
    search = OrbisSearch(**INFO, eligibility=rules, text_features=["job"], max_evals=2, random_state=0)
    decisions = search.fit(X, y).predict(X)
    assert "job:driver" in search.hidden_features_
    assert search.best_.favorable_rate == pytest.approx(decisions.mean(), abs=0.03)
    assert search.best_.fairness == pytest.approx(compute_ratio(X, decisions), abs=0.08)


def test_a_model_is_useful_although_the_rules_reject_many_favorable_rows():
    X, _ = make_applicants(3000)
    y = (X.history + 0.3 * np.random.default_rng(1).normal(size=len(X)) > -0.7).astype(int)
    rules = [{"feature": "state", "values": ["NY"]}]
    model = FairDecisionClassifier(**INFO, eligibility=rules, performance="accuracy", random_state=0).fit(
        X, y
    )
    assert np.mean((X.state == "NY") == y) < model.score(X, y) < y.mean()
    assert model.verdict_ == "met"


def test_realized_costs_in_the_wrong_order_are_refused():
    X, y = make_applicants(300)
    with pytest.raises(ValueError, match="sample_costs"):
        OrbisSearch(**INFO).fit(X, y, sample_costs=compute_costs(X) * np.column_stack([y, 1 - y]))


def test_one_extreme_cost_does_not_separate_the_final_model_from_its_folds():
    X, y = make_applicants(1500)
    costs = compute_costs(X)
    costs[np.flatnonzero(y == 0)[0]] *= 1e4
    search = OrbisSearch(**INFO, repairs=["relabel"], max_evals=2, n_jobs=1, random_state=0)
    with warnings.catch_warnings(action="ignore", category=FairnessWarning):
        search.fit(X, y, sample_costs=costs)
    assert search.predict(X).mean() == pytest.approx(search.best_.favorable_rate, abs=0.03)


def test_row_costs_do_not_require_a_learner_that_takes_weights():
    X, y = make_applicants(1000)
    X, costs = X[["sex", "income", "history"]], compute_costs(X)
    search = OrbisSearch(
        KNeighborsClassifier(25), **INFO, repairs=["smote"], max_evals=2, n_jobs=1, random_state=0
    )
    assert search.fit(X, y, sample_costs=costs).best_.repair == "smote"


def test_the_labels_of_a_continuous_outcome_lie_among_the_values_of_their_class():
    X, _ = make_applicants(500)
    model = OrbisClassifier(**INFO | {"favorable_labels": [[1700, 1999]]}, method="weight")
    low, high = model.fit(X, 1700 + 40 * X.history).classes_
    assert 1500 < low < 1700 <= high < 1900


def test_an_incumbent_may_have_other_labels_for_a_continuous_outcome():
    X, _ = make_applicants(800)
    search = OrbisSearch(**INFO | {"favorable_labels": [[0, np.inf]]}, max_evals=2, random_state=0)
    search.fit(X, X.income + X.history, incumbent=np.where(X.history > 0, 35, -20))
    assert search.beside_incumbent_.measures.incumbent.favorable_rate == pytest.approx((X.history > 0).mean())


@pytest.mark.parametrize("seed", range(2))
def test_costs_that_no_column_predicts_still_give_a_fair_model(seed):
    (X, y), (X_new, _) = make_applicants(3000, seed), make_applicants(20_000, seed=9)
    costs = np.random.default_rng(seed + 10).lognormal(size=(len(X), 1)) * [1.5, 1]
    search = OrbisSearch(**INFO, n_jobs=1, random_state=0).fit(X, y, sample_costs=costs)
    assert search.verdict_ == "met"
    assert compute_ratio(X_new, search.predict(X_new)) >= 0.8


def test_each_trial_is_described_by_its_selected_candidate(search_with_rules):
    trials, best = search_with_rules.trials_, search_with_rules.best_
    assert trials.favorable_rate[search_with_rules.best_index_] == best.favorable_rate
    is_finished = trials.status == "ok"
    assert np.array_equal(
        trials.fairness[is_finished], search_with_rules.cv_results_["mean_test_fairness"][is_finished]
    )


def test_an_extreme_threshold_does_not_hide_the_signal():
    X, y = make_applicants(1000)
    population = Population.from_outcomes(Groups.of(X, INFO["protected_attributes"]), y == 1)
    scores = (X.income - X.income.quantile(0.003)).to_numpy()
    assert has_signal(population, scores)
    assert not has_signal(population, np.random.default_rng(0).permutation(scores))


def test_costs_that_no_column_predicts_act_as_constant_costs():
    (X, y), (X_new, _) = make_applicants(3000), make_applicants(5000, seed=1)
    model = OrbisClassifier(**INFO, method="relabel", random_state=0)
    noise = np.random.default_rng(2).lognormal(size=(len(X), 2))
    noisy, constant = (
        model.fit(X, y, sample_costs=costs).predict(X_new) for costs in (noise, np.ones_like(noise))
    )
    assert np.mean(noisy == constant) > 0.93
