"""Lale's Hyperopt over Lale's Orbis, as in the paper: 20 trials that maximize the geometric mean."""

from sklearn.ensemble import GradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.svm import LinearSVC

from lale_orbis import metrics

from ..contenders.timing import time_call
from .peers import create_plain_preparation, create_untunable_operator, import_lale_fairness


def search_with_lale(X, y, info, max_evals):
    """The best pipeline, which is None if its last fit fails; and the time and the failed trials."""
    from lale.lib.lale import Hyperopt
    from lale.operators import make_choice

    learners = [LogisticRegression(), LinearSVC(dual=True), GradientBoostingClassifier(), MLPClassifier()]
    preparation = create_untunable_operator(create_plain_preparation(X, scaled=False))
    learner = preparation >> make_choice(*map(create_untunable_operator, learners))
    optimizer = Hyperopt(
        estimator=import_lale_fairness().Orbis(
            estimator=learner, **info, sampling_strategy="over", combine="and"
        ),
        cv=import_lale_fairness().FairStratifiedKFold(**info, n_splits=3),
        scoring=metrics.geometric(**info),
        max_evals=max_evals,
        show_progressbar=False,
    )
    fitted_optimizer, times = time_call(lambda: optimizer.fit(X, y))
    return fitted_optimizer.get_pipeline(), times | {
        "failed_trials": int((fitted_optimizer.summary().status != "ok").sum())
    }
