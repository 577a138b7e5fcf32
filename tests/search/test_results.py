import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import NotFittedError

from lale_orbis import Logistic, OrbisClassifier, OrbisSearch, Prepare

pytestmark = pytest.mark.filterwarnings("ignore::lale_orbis.FairnessWarning")


@pytest.mark.parametrize("repair", ["none", "relabel", "weight"])
def test_best_params_rebuild_the_winner(repair, search_loans, loan_table):
    X, y, info = loan_table
    search = search_loans(Prepare >> Logistic, repairs=[repair], max_evals=2)
    assert {"estimator", "method", "imbalance_repair_level", "bias_repair_level"} <= set(search.best_params_)
    rebuilt = OrbisClassifier(**info, **search.best_params_).fit(X, y)
    np.testing.assert_allclose(rebuilt.predict_score(X), search.predict_score(X), atol=1e-9)


def test_cv_results_has_one_entry_for_each_trial(default_search):
    search, results = default_search, pd.DataFrame(default_search.cv_results_)
    assert results.mean_test_score.notna().tolist() == (search.trials_.status == "ok").tolist()
    assert np.flatnonzero(results.rank_test_score == 1).tolist() == [search.best_index_]
    winner = results.iloc[search.best_index_]
    assert winner.mean_test_score == search.best_score_ == search.best_.performance
    assert winner.mean_test_fairness == search.best_.fairness
    assert winner.param_bias_repair_level == winner.params["bias_repair_level"]
    assert winner.mean_fit_time == pytest.approx(search.trials_.seconds[search.best_index_] / 3)
    proposed = search.trials_.bias_repair_level.dropna()
    np.testing.assert_allclose(results.param_bias_repair_level[proposed.index].astype(float), proposed)


def test_results_require_fit(loan_table):
    search = OrbisSearch(**loan_table[2])
    assert not hasattr(search, "best_params_")
    with pytest.raises(NotFittedError):
        _ = search.cv_results_


@pytest.mark.parametrize("name", ["sample_weight", "people"])
def test_refit_requires_the_row_arguments_of_the_search(name, loan_table):
    X, y, info = loan_table
    arguments = {name: 1 + np.arange(len(X)) // 2}
    search = OrbisSearch(Prepare >> Logistic, **info, max_evals=2, n_jobs=1, random_state=0)
    search.fit(X, y, **arguments)
    assert ("sample_weight" in search.summary()) == (name == "sample_weight")
    with pytest.raises(ValueError, match=name):
        search.refit(search.best_, X, y)
    assert (search.refit(search.best_, X, y, **arguments).predict(X) == search.predict(X)).all()


@pytest.mark.parametrize("column", ["income", "band"])
def test_summary_reports_a_contradicted_monotone_direction(column):
    rng = np.random.default_rng(0)
    level = rng.integers(6, size=1200)
    values = level + rng.random(1200) if column == "income" else [f"{i}0-{i}9" for i in level + 1]
    X = pd.DataFrame({"sex": rng.choice(["F", "M"], 1200), column: values, "other": rng.normal(size=1200)})
    y = (level - 2.5 + X.other + rng.logistic(size=1200) > 0).astype(int)
    info = {"favorable_labels": [1], "protected_attributes": [{"feature": "sex"}]}
    right, wrong = (
        OrbisSearch(**info, monotonic_cst={column: sign, "other": 1}, max_evals=1, random_state=0).fit(X, y)
        for sign in (1, -1)
    )
    assert right.summary_.monotone_conflict is None
    conflict = wrong.summary_.monotone_conflict
    assert conflict.columns == [column]
    assert conflict.unconstrained_performance == pytest.approx(right.best_score_, abs=0.02)
    assert conflict.constrained_performance == pytest.approx(wrong.best_score_, abs=0.02)
    cost = conflict.unconstrained_performance - conflict.constrained_performance
    assert repr(column) in wrong.summary() and f"{cost:.3f}" in wrong.summary()
