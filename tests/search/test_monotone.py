import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lightgbm import LGBMClassifier
from sklearn.ensemble import HistGradientBoostingClassifier
from xgboost import XGBClassifier

from lale_orbis import MLP, Boosting, FairDecisionClassifier, Logistic, OrbisSearch, ParityClassifier, Prepare

pytestmark = pytest.mark.filterwarnings("ignore::lale_orbis.FairnessWarning")
DIRECTIONS = {"income": 1, "debt": -1}
LEARNERS = {"default": None, "Logistic": Prepare >> Logistic, "Boosting": Prepare(form="trees") >> Boosting}


@pytest.fixture(scope="module")
def non_monotone_data(applicants):
    """The outcome falls again at high incomes, and income tells the groups apart."""
    X, y = applicants(1500, gap=1.5)
    return X.assign(debt=X.debt.mask(X.index % 20 == 0)), y.mask(X.income > 1.2, 0)


@pytest.fixture(scope="module")
def models(non_monotone_data, by_group):
    shared = by_group | {"monotonic_cst": DIRECTIONS, "random_state": 0}
    fitted = [
        estimator_type(**shared).fit(*non_monotone_data)
        for estimator_type in (ParityClassifier, FairDecisionClassifier)
    ]
    for learner in LEARNERS.values():
        for repair in "none", "weight", "smote", "crossover", "undersample", "relabel", "parity":
            search = OrbisSearch(
                learner, **shared, repairs=[repair], max_evals=4 if learner is None else 2, n_jobs=1
            )
            assert search.fit(*non_monotone_data).best_.repair == repair
            fitted.append(search)
    return fitted


def compute_max_decrease(model, row, column, values):
    varied = pd.concat([row] * len(values)).assign(**{column: values})
    answers = model.predict_score(varied), model.predict_proba(varied)[:, 1]
    return max(-np.diff(answer).min() for answer in answers)


@settings(max_examples=8)
@given(st.integers(0, 1499), st.sampled_from(list(DIRECTIONS)), st.lists(st.floats(-1e6, 1e6), max_size=5))
def test_scores_are_monotone_for_every_repair(models, non_monotone_data, position, column, more_values):
    values = np.sort([*np.linspace(-5, 5, 101), *more_values])[:: DIRECTIONS[column]]
    for model in models:
        assert compute_max_decrease(model, non_monotone_data[0].iloc[[position]], column, values) <= 0


def test_unconstrained_scores_are_not_monotone(non_monotone_data, by_group):
    search = OrbisSearch(**by_group, random_state=0).fit(*non_monotone_data)
    assert compute_max_decrease(search, non_monotone_data[0][:1], "income", np.linspace(-5, 5, 11)) > 0.05


@pytest.mark.parametrize(
    "learner",
    [
        LGBMClassifier(n_estimators=20, monotone_constraints=[1, 0, 0], verbose=-1, n_jobs=1),
        XGBClassifier(n_estimators=20, monotone_constraints={"income": 1}, n_jobs=1),
        HistGradientBoostingClassifier(max_iter=20, monotonic_cst={"income": 1}),
    ],
    ids=lambda learner: type(learner).__name__,
)
def test_learners_own_constraints_are_never_undone(learner, non_monotone_data, by_group):
    X, y = non_monotone_data[0].drop(columns="job"), non_monotone_data[1]
    incumbent = type(learner)(**learner.get_params()).fit(X.drop(columns="group"), y)
    for model in (
        OrbisSearch(learner, **by_group, max_evals=3, n_jobs=1),
        FairDecisionClassifier(learner, **by_group),
        FairDecisionClassifier(incumbent, **by_group, cv="prefit"),
    ):
        model.set_params(random_state=0).fit(X, y)
        assert (
            max(
                compute_max_decrease(model, X.iloc[[at]], "income", np.linspace(-4, 4, 41)) for at in range(8)
            )
            <= 0
        )
    with pytest.raises(ValueError, match="monotonic_cst"):
        ParityClassifier(learner, **by_group).fit(X, y)


@pytest.mark.parametrize(
    ("learner", "directions", "message"),
    [
        (None, {"job": 1}, "'job'"),
        (None, {"wage": 1}, "wage"),
        (None, {"income": 2}, "monotonic_cst"),
        (Prepare >> MLP, {"income": 1}, "cannot be held to"),
    ],
)
def test_constraints_that_cannot_hold_are_rejected(learner, directions, message, non_monotone_data, by_group):
    with pytest.raises(ValueError, match=message):
        OrbisSearch(learner, **by_group, monotonic_cst=directions, n_jobs=1).fit(*non_monotone_data)
