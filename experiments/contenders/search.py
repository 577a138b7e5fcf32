"""The search of whichever version of lale-orbis is installed."""

import resource
import statistics
import warnings
from functools import cache

from lale_orbis import OrbisSearch, datasets

from .timing import time_call

_MEMORY_CAP = 16 * 10**9
_PREDICTED_ROWS = 1_000_000


def _generate_loans(n_rows, seed):
    X, y, info = datasets.make_loans(n_rows, random_state=seed)
    sex = {"feature": "sex", "reference_group": ["Male"], "monitored_group": ["Female"]}
    return X, y, info | {"protected_attributes": [sex]}


@cache
def warm_up(n_jobs=1):
    """Load the libraries, compile and start the workers, so that none of it is timed."""
    X, y, info = _generate_loans(1000, 0)
    OrbisSearch(**info, max_evals=10, n_jobs=n_jobs, progress=False, random_state=0).fit(X, y).predict(X)


def time_search(X, y, settings, **fit_parameters):
    """Return the fitted search and its times. `n_jobs` defaults to 1."""
    search = OrbisSearch(**{"n_jobs": 1, "progress": False} | settings)
    with warnings.catch_warnings(action="ignore"):
        warm_up(search.n_jobs)
        return time_call(lambda: search.fit(X, y, **fit_parameters))


def describe_search(search):
    winner = {"learner": search.best_.learner, "repair": search.best_.repair}
    winner["origin"] = search.trials_.origin[search.trials_.trial == search.best_.trial].iloc[0]
    return {"verdict": search.verdict_, "trials": len(search.trials_)} | winner


def fit_and_predict(X, y, people, X_test, settings):
    """Return the decisions on `X_test`, and the search's times and metadata."""
    search, times = time_search(X, y, settings, people=people)
    return search.predict(X_test).tolist(), times | describe_search(search)


def measure_at_scale(n_rows):
    """Search on a large loan table and predict on another. The peak memory includes the table."""
    limits = [limit for limit in resource.getrlimit(resource.RLIMIT_DATA) if limit != resource.RLIM_INFINITY]
    resource.setrlimit(resource.RLIMIT_DATA, (min([_MEMORY_CAP, *limits]),) * 2)
    X, y, info = _generate_loans(n_rows, 0)
    search, times = time_search(X, y, info | {"random_state": 0})
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    del X, y
    X_test = _generate_loans(min(n_rows, _PREDICTED_ROWS), 1)[0]

    def measure_predict_ms(rows, repeats):
        calls = [time_call(lambda: search.predict(rows))[1] for _ in range(repeats)]
        return 1000 * statistics.median(call["cpu_seconds"] for call in calls)

    predict_times = {
        "one_row_ms": measure_predict_ms(X_test[:1], 51),
        "all_rows_ms": measure_predict_ms(X_test, 3),
    }
    return times | describe_search(search) | {"peak_gb": peak_gb} | predict_times
