import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from lale_orbis.learners import BoostingClassifier, LogisticClassifier, TablePreparation
from lale_orbis.learners.averages import AverageClassifier


def test_members_count_people_as_a_single_learner_does():
    rng = np.random.default_rng(0)
    people = np.arange(600) // 6
    X = pd.DataFrame({"x": rng.normal(size=600), "town": np.where(people < 2, "tiny", "large")})
    y = X["x"] + rng.normal(size=600) > 0
    members = [make_pipeline(TablePreparation(), BoostingClassifier(min_child_samples=5, random_state=0))]
    average = AverageClassifier(members).fit(X, y, people=people)
    single = members[0].fit(X, y, tablepreparation__people=people, boostingclassifier__people=people)
    assert average.estimators_[0][0].summaries_[1].keys == ["large"]
    assert np.array_equal(average.decision_function(X), single.decision_function(X))


def test_members_may_lack_a_class():
    X, y = [[-1.0], [1.0]] * 50, ["a", "c"] * 50
    average = AverageClassifier([LogisticClassifier(), LogisticRegression()]).fit(X, y, classes=list("abc"))
    assert average.classes_.tolist() == average.estimators_[0].classes_.tolist() == list("abc")
    assert average.predict([[-1], [1]]).tolist() == ["a", "c"]
    assert average.predict_proba(X)[:, 1].max() < 0.01
