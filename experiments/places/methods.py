"""One method on one sample of one table, at every selection rate."""

import warnings

import numpy as np
from sklearn.metrics import log_loss
from threadpoolctl import threadpool_limits

from ..contenders.search import describe_search, time_search
from ..samples import THRESHOLD, draw_sample

RATES = [0.02, 0.1, 0.6]
MARGINS = [0.8, 0.9, 0.99]
TRAINING_ROWS = 20_000


def select_with_group_thresholds(scores, group, rate):
    """Select the top `rate` of the rows, with the smallest change of group quotas that meets the ratio."""
    sizes, selected_count = np.bincount(group), round(rate * len(scores))
    unconstrained_quota = (group[np.argsort(-scores, kind="stable")[:selected_count]] == 0).sum()
    quotas = np.arange(
        max(selected_count - sizes[1], 0), min(selected_count, sizes[0]) + 1
    )  # possible quotas of group 0
    rates = np.array([quotas / sizes[0], (selected_count - quotas) / sizes[1]])
    fair_quotas = quotas[rates.min(axis=0) / rates.max(axis=0) >= THRESHOLD]
    first_quota = fair_quotas[np.abs(fair_quotas - unconstrained_quota).argmin()]
    selected = np.zeros(len(scores), dtype=bool)
    for code, quota in enumerate([first_quota, selected_count - first_quota]):
        members = np.flatnonzero(group == code)
        selected[members[np.argsort(-scores[members], kind="stable")[:quota]]] = True
    return selected


def _fit_search(sample, rate, **settings):
    settings |= sample.info | {"selection_rate": rate, "random_state": sample.seed}
    return time_search(sample.train.X, sample.train.y, settings, people=sample.train.people)[0]


def _run_search(sample):
    test = sample.test
    for rate in RATES:
        search = _fit_search(sample, rate)
        yield "search", rate, search.predict(test.X), describe_search(search)
        yield "unmitigated", rate, search.unmitigated_estimator_.predict(test.X), {}
        scores = search.unmitigated_estimator_.predict_score(test.X)
        yield "group_thresholds", rate, select_with_group_thresholds(scores, test.group, rate), {}


def _run_weighted(sample):
    for rate in RATES:
        search = _fit_search(sample, rate, repairs=["none", "weight"])
        yield "weighted", rate, search.predict(sample.test.X), describe_search(search)


def _run_oxonfair(sample):
    from ..peers import OxonFair

    oxonfair = OxonFair(sample, n_folds=3)
    test_inputs = oxonfair.build_inputs(sample.test)
    for rate in RATES:
        for margin in MARGINS:
            learner, rule = oxonfair.fit_best_rule(margin, rate=rate)
            yield "oxonfair", rate, rule.predict(test_inputs[learner]), {"margin": margin, "learner": learner}


def _run_reweighing(sample):
    """Kamiran and Calders' weights, which make group and outcome independent. Uses the better learner."""
    from ..peers import LEARNERS, FoldModels, create_folds, fit_preparation, get_held_out_indices

    train, folds = sample.train, create_folds(sample)
    prepare, matrix = fit_preparation(sample)
    cells = 2 * train.group + train.y
    expected = np.bincount(train.group)[train.group] * np.bincount(train.y)[train.y] / len(cells)
    weights = expected / np.bincount(cells)[cells]
    fitted = [FoldModels.fit(learner, matrix, train.y, folds, weights) for learner in LEARNERS.values()]
    best = min(fitted, key=lambda models: log_loss(train.y[get_held_out_indices(folds)], models.out_of_fold))
    scores = best.predict_proba(prepare.transform(sample.test.X))[:, 1]
    for rate in RATES:
        yield "reweighing", rate, scores > np.quantile(best.out_of_fold[:, 1], 1 - rate), {}


# Each yields a model's name, the requested rate, its decisions on the test rows, and metadata.
METHODS = {
    "search": _run_search,
    "weighted": _run_weighted,
    "oxonfair": _run_oxonfair,
    "reweighing": _run_reweighing,
}


def run_method(_, job):
    sample = draw_sample(job["dataset"], TRAINING_ROWS, job["sample"])
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        results = list(METHODS[job["method"]](sample))
    return [
        {"model": model, "rate": rate, "margin": np.nan} | sample.test.compute_scores(predictions) | metadata
        for model, rate, predictions, metadata in results
    ]
