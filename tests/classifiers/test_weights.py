import numpy as np
import pytest
from sklearn import config_context
from sklearn.ensemble import StackingClassifier, VotingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_validate
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier

from lale_orbis import FairDecisionClassifier, FairStratifiedKFold, OrbisClassifier, OrbisSearch
from lale_orbis.learners import TablePreparation

MEMBERS = [("linear", LogisticRegression()), ("tree", DecisionTreeClassifier(max_depth=3))]
WRAPPERS = [
    VotingClassifier(MEMBERS, voting="soft"),
    StackingClassifier(MEMBERS, cv=2),
    GridSearchCV(LogisticRegression(), {"C": [0.1, 1]}, cv=2),
]


@pytest.mark.parametrize("is_routed", [False, True])
@pytest.mark.parametrize("wrapper", WRAPPERS, ids=lambda wrapper: type(wrapper).__name__)
def test_weights_reach_members_of_a_meta_estimator(wrapper, is_routed, applicants, by_group):
    X, y = applicants(600)
    model = OrbisClassifier(
        make_pipeline(TablePreparation(), wrapper), **by_group, imbalance_repair_level=0, bias_repair_level=0
    )
    with config_context(enable_metadata_routing=is_routed):
        unweighted, weighted = (model.fit(X, y, weights).predict(X).mean() for weights in (None, 1 + 9.0 * y))
    assert weighted > unweighted + 0.2


@pytest.mark.parametrize("wrapper", WRAPPERS, ids=lambda wrapper: type(wrapper).__name__)
def test_search_reweights_a_meta_estimator(wrapper, applicants, by_group):
    search = OrbisSearch(
        make_pipeline(TablePreparation(), wrapper), **by_group, repairs=["weight"], max_evals=2
    )
    assert search.set_params(n_jobs=1, random_state=0).fit(*applicants(600)).best_.repair == "weight"


def test_meta_estimator_with_unweighted_member_is_rejected(applicants, by_group):
    vote = VotingClassifier([*MEMBERS, ("near", KNeighborsClassifier())], voting="soft")
    with pytest.raises(ValueError, match=r"VotingClassifier.*sample_weight"):
        OrbisClassifier(make_pipeline(TablePreparation(), vote), **by_group, method="weight").fit(
            *applicants(300)
        )


def test_routed_groups_keep_a_person_in_one_fold(applicants, by_group):
    (X, y), people = applicants(300), np.arange(300) // 3
    with config_context(enable_metadata_routing=True):
        folds = cross_validate(
            OrbisClassifier(**by_group, method="weight"),
            X,
            y,
            cv=FairStratifiedKFold(**by_group),
            params={"groups": people},
            return_indices=True,
        )["indices"]
    for train, test in zip(folds["train"], folds["test"], strict=True):
        assert set(people[train]).isdisjoint(people[test])


@pytest.mark.parametrize("estimator_type", [OrbisClassifier, FairDecisionClassifier, OrbisSearch])
def test_weight_scale_does_not_affect_scores(estimator_type, applicants, by_group):
    X, y = applicants(1000)
    weights = np.random.default_rng(0).integers(1, 5, 1000)
    small, large = (
        estimator_type(**by_group, random_state=0).fit(X, y, weights * scale) for scale in (2.0**-10, 2.0**12)
    )
    assert small.decision_function(X) == pytest.approx(large.decision_function(X), abs=1e-4)
