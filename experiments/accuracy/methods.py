"""Run one method on one sample of one table, on one core."""

import warnings
from functools import cache, partial

from threadpoolctl import threadpool_limits

from ..contenders import search
from ..contenders.timing import time_call
from ..environments import get_cached_environment
from ..samples import QUICK_TABLE, THRESHOLD, draw_sample

MARGINS = [0.8, 0.85, 0.9, 0.95, 0.99]


def _build_search_arguments(sample, **settings):
    train = sample.train
    return (
        train.X,
        train.y,
        train.people,
        sample.test.X,
        sample.info | settings | {"random_state": sample.seed},
    )


def _run_search(sample, _, **settings):
    yield search.fit_and_predict(*_build_search_arguments(sample, **settings))


def _run_release(sample, interpreters, **settings):
    yield get_cached_environment(interpreters["release"]).call(
        "search", "fit_and_predict", *_build_search_arguments(sample, **settings)
    )


def _run_mljar(sample, interpreters):
    def convert_to_lists(X):
        X = X.drop(columns=sample.protected)
        text_columns = X.select_dtypes(exclude="number").columns
        return X.assign(**{name: "is " + X[name].astype(str) for name in text_columns}).to_dict("list")

    train = sample.train
    groups = ["reference" if flag else "monitored" for flag in train.group]
    arguments = (
        convert_to_lists(train.X),
        train.y.tolist(),
        groups,
        convert_to_lists(sample.test.X),
        THRESHOLD,
        sample.seed,
    )
    yield get_cached_environment(interpreters["mljar"]).call("automl", "fit_and_predict", *arguments)


def _sum_times(*times):
    return {name: sum(part[name] for part in times) for name in times[0]}


@cache
def _load_peers():
    from .. import peers

    peers.OxonFair(draw_sample(QUICK_TABLE, 500, 0), 1).fit_best_rule(THRESHOLD)
    return peers


def _run_oxonfair(sample, _, n_folds):
    """Yield a result per margin, timed as the shared model fits plus that margin's rule."""
    oxonfair, fit_times = time_call(partial(_load_peers().OxonFair, sample, n_folds))
    test_inputs = oxonfair.build_inputs(sample.test)
    for margin in MARGINS:
        (learner, rule), rule_times = time_call(partial(oxonfair.fit_best_rule, margin))
        yield (
            rule.predict(test_inputs[learner]),
            {"margin": margin, "learner": learner} | _sum_times(fit_times, rule_times),
        )


def _run_gradient(sample, _, learner):
    peers, train = _load_peers(), sample.train
    (prepare, matrix), preparation_times = time_call(partial(peers.fit_preparation, sample))
    test_inputs = prepare.transform(sample.test.X)
    for margin in MARGINS:
        fit = partial(peers.fit_exponentiated_gradient, learner, matrix, train.y, train.group, margin)
        model, fit_times = time_call(fit)
        yield (
            model.predict(test_inputs, random_state=sample.seed),
            {"margin": margin} | _sum_times(preparation_times, fit_times),
        )


# Each yields its decisions on the test rows and its metadata, once for each margin that it tries.
METHODS = {
    "search": _run_search,
    "release": _run_release,
    "release_without_parity": partial(_run_release, repairs=["none", "weight"]),
    "threshold_only": partial(_run_search, repairs=["none"]),
    **{
        f"only_{repair}": partial(_run_search, repairs=["none", repair])
        for repair in ("smote", "weight", "parity")
    },
    "2_trials": partial(_run_search, max_evals=2),
    "20_trials": partial(_run_search, max_evals=20),
    "oxonfair": partial(_run_oxonfair, n_folds=1),
    "oxonfair_3_folds": partial(_run_oxonfair, n_folds=3),
    "gradient_logistic": partial(_run_gradient, learner="logistic"),
    "gradient_lightgbm": partial(_run_gradient, learner="lightgbm"),
    "mljar": _run_mljar,
}


def run_method(interpreters, job):
    sample = draw_sample(job["dataset"], job["size"], job["sample"])
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        results = list(METHODS[job["method"]](sample, interpreters))
    return [
        {"rows": len(sample.train.y)} | sample.test.compute_scores(predictions) | metadata
        for predictions, metadata in results
    ]
