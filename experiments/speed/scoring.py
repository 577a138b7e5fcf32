"""The scorers, `audit` and `predict`."""

from functools import partial

import numpy as np
from fairlearn import metrics as fairlearn
from sklearn.pipeline import make_pipeline

from lale_orbis import OrbisClassifier, audit, metrics
from lale_orbis.learners import make_learner

from .inputs import generate_table
from .measuring import Contender
from .peers import create_plain_pipeline, import_lale_fairness

# Each scorer's nearest counterparts: Lale's name, and Fairlearn's function.
COUNTERPARTS = {
    "disparate_impact": ("disparate_impact", fairlearn.demographic_parity_ratio),
    "symmetric_disparate_impact": ("symmetric_disparate_impact", fairlearn.demographic_parity_ratio),
    "statistical_parity_difference": (
        "statistical_parity_difference",
        fairlearn.demographic_parity_difference,
    ),
    "equal_opportunity_difference": ("equal_opportunity_difference", fairlearn.equal_opportunity_difference),
    "average_odds_difference": (
        "average_odds_difference",
        partial(fairlearn.equalized_odds_difference, agg="mean"),
    ),
    **dict.fromkeys(metrics.blends.BLENDS, ("balanced_accuracy_and_disparate_impact", None)),
}
PLAIN_LEARNERS = {"boosting": "lightgbm", "logistic": "logistic"}


def create_warm_contender(name, call, timeout=40):
    return Contender(name, lambda: (call(), call)[1], timeout)


def _simulate_decisions(kind, n_rows):
    X, y, info = generate_table(kind, n_rows)
    return X, y, y.mask(np.arange(n_rows) % 7 == 0, 1 - y), info


def benchmark_scorers(quick):
    for n_rows in [1000] if quick else [1_000, 100_000, 1_000_000]:
        X, y, predictions, info = _simulate_decisions("mixed", n_rows)
        import_lale_fairness()
        for name, (lale_name, function) in list(COUNTERPARTS.items())[
            : 1 if quick or n_rows > 100_000 else None
        ]:
            contenders = [
                create_warm_contender(
                    name, partial(getattr(metrics, name)(**info).score_data, y, predictions, X)
                ),
                create_warm_contender(
                    "Lale",
                    partial(getattr(import_lale_fairness(), lale_name)(**info).score_data, y, predictions, X),
                ),
            ]
            if function:
                contenders.append(
                    create_warm_contender(
                        "Fairlearn", partial(function, y, predictions, sensitive_features=X["group"])
                    )
                )
            yield (name, n_rows), contenders


def benchmark_audits(quick):
    cases = [
        ("mixed", 1_000),
        ("many groups", 1_000),
        ("mixed", 10_000),
        ("mixed", 1_000_000),
        ("many groups", 1_000_000),
    ]
    for kind, n_rows in cases[:1] if quick else cases:
        X, y, predictions, info = _simulate_decisions(kind, n_rows)
        bootstrap = partial(
            fairlearn.MetricFrame,
            metrics=fairlearn.selection_rate,
            y_true=y,
            y_pred=predictions,
            sensitive_features=X["group"],
            n_boot=10 if quick else 1000,
            ci_quantiles=[0.025, 0.975],
        )
        peers = [Contender("MetricFrame", lambda call=bootstrap: call)] if n_rows <= 10_000 else []
        yield (
            (kind, n_rows),
            [create_warm_contender("audit", partial(audit, X, y, predictions, **info)), *peers],
        )


def benchmark_predictions(quick):
    cases = [
        ("mixed", "boosting"),
        ("mixed", "logistic"),
        ("numeric", "logistic"),
        ("categorical", "logistic"),
    ]
    for kind, learner in cases[:1] if quick else cases:
        X, y, info = generate_table(kind, 1000 if quick else 1_000_000)
        steps = make_pipeline(make_learner("prepare"), make_learner(learner))
        ours = OrbisClassifier(steps, **info, imbalance_repair_level=0, bias_repair_level=0)

        def create_contender(name, model, rows, X=X, y=y):
            def prepare():
                model.fit(X[:20_000], y[:20_000]).predict(X[:10])
                return partial(model.predict, X[:rows])

            return Contender(name, prepare)

        for rows in 1, len(X):
            pair = [
                create_contender("predict", ours, rows),
                create_contender("plain pipeline", create_plain_pipeline(X, PLAIN_LEARNERS[learner]), rows),
            ]
            yield (f"{kind}, {learner}", rows), pair
