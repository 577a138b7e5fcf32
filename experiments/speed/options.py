"""How much longer a search and `predict` take with each option than without, on up to 20,000 rows."""

import statistics
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit
from threadpoolctl import threadpool_limits

from lale_orbis.utils.errors import ParameterError

from ..contenders.search import describe_search, time_search
from ..contenders.timing import time_call
from ..markdown import publish_tables
from ..runner import create_argument_parser, get_output_directory, get_run_options, run_jobs
from ..samples import LARGE_TABLES, QUICK_TABLE, draw_sample

TRAINING_ROWS = PREDICTED_ROWS = 20_000
_SEGMENT_COUNT = 20
METHODS = [
    *("plain", "selection_rate", "incumbent", "least_disparity", "monotonic_cst"),
    *("time", "missing_outcomes", "probabilities", "eligibility", "one_sided", "sample_costs"),
    *("continuous_outcome", "select_by_segment", "text_features"),
]


def _simulate_probabilities(sample, rng):
    """Calibrated probabilities of membership, from a noisy signal, replacing the protected column."""
    group = sample.train.group
    signal = rng.normal(2 * group - 1)
    reference = expit(2 * signal + np.log(group.mean() / (1 - group.mean())))
    X = sample.train.X.drop(columns=sample.protected).assign(p_reference=reference, p_other=1 - reference)
    return X, [{"feature": "group", "probabilities": {"reference": "p_reference", "other": "p_other"}}]


def _simulate_notes(rows, rng):
    """Twelve words a row from a Zipf distribution, of which one depends on the outcome."""
    words = rng.zipf(1.3, size=(len(rows.y), 12)) % 2000
    words[:, 0] = 2000 + rng.binomial(9, 0.4 + 0.2 * rows.y)
    return rows.X.assign(notes=[" ".join(f"word{word}" for word in row) for row in words])


def _measure_predictions(search, X, method, rng):
    """Return the median CPU time of deciding on `X`, after one untimed call, or NaN if `select` refuses."""
    decide = partial(search.predict, X)
    if method == "select_by_segment":
        X = X.assign(segment=rng.permutation(len(X)) % _SEGMENT_COUNT)
        quota = round((search.predict_score(X) > 0).sum() / _SEGMENT_COUNT)  # The model's own rate.
        decide = partial(search.select, X, quota, by="segment")
    with warnings.catch_warnings(action="ignore"):
        try:
            decide()
        except ParameterError:
            if method != "select_by_segment":
                raise
            return np.nan  # The model was not shown to be fair at that share.
        return statistics.median(time_call(decide)[1]["cpu_seconds"] for _ in range(7))


def run_option(_, job):
    sample = draw_sample(
        job["dataset"], 1000 if job["dataset"] == QUICK_TABLE else TRAINING_ROWS, job["sample"]
    )
    X, y, rng = sample.train.X, sample.train.y, np.random.default_rng(sample.seed)
    settings, fit_parameters = sample.info | {"random_state": sample.seed}, {"people": sample.train.people}
    X_test, numbers = sample.test.X, X.drop(columns=sample.protected).select_dtypes("number")
    match job["method"]:
        case "selection_rate":
            settings["selection_rate"] = 0.1
        case "incumbent":
            fit_parameters["incumbent"] = np.where(rng.random(len(y)) < 0.6, rng.permutation(y), y)
        case "least_disparity":
            settings["objective"] = "least_disparity"
        case "monotonic_cst":
            strongest = numbers.corrwith(pd.Series(y)).dropna().sort_values(key=abs).tail(2)
            settings["monotonic_cst"] = {name: int(np.sign(slope)) for name, slope in strongest.items()}
        case "time":
            fit_parameters["time"] = rng.integers(12, size=len(y))
        case "missing_outcomes":
            y = pd.Series(y).mask(rng.random(len(y)) < 0.3)
        case "probabilities":
            X, settings["protected_attributes"] = _simulate_probabilities(sample, rng)
        case "eligibility":
            column = numbers[numbers.nunique().idxmax()]
            bounds = [float(column.min()), float(column.quantile(0.9))]
            settings["eligibility"] = [{"feature": column.name, "values": [bounds]}]
        case "one_sided":
            settings["protected_attributes"] = [sample.info["protected_attributes"][0] | {"one_sided": True}]
        case "sample_costs":
            fit_parameters["sample_costs"] = 10 ** rng.random((len(y), 2))
        case "continuous_outcome":
            y, settings["favorable_labels"] = 2000 * (y + rng.random(len(y))), [[2000, 4000]]
        case "text_features":
            X, X_test = _simulate_notes(sample.train, rng), _simulate_notes(sample.test, rng)
            settings["text_features"] = ["notes"]
    with threadpool_limits(1):
        search, times = time_search(X, y, settings, **fit_parameters)
        times["predict_seconds"] = _measure_predictions(search, X_test[:PREDICTED_ROWS], job["method"], rng)
    return [times | describe_search(search)]


def build_tables(results):
    if "plain" not in set(results.method):
        return {}
    tables = {}
    for name, column in {"options": "cpu_seconds", "options_predict": "predict_seconds"}.items():
        seconds = results.pivot(index=["dataset", "sample"], columns="method", values=column)
        logarithms = np.log(seconds.div(seconds.plain, axis=0))
        logarithms = logarithms[[method for method in METHODS[1:] if method in seconds]]
        table = np.exp(logarithms.groupby("dataset").mean()).T.assign(all=np.exp(logarithms.mean()))
        tables[name] = table.map("{:.2f}".format).rename_axis("option")
    return tables


def main(arguments=None):
    parser = create_argument_parser(__doc__, n_jobs=1)
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=METHODS)
    parser.add_argument("--datasets", nargs="+", choices=LARGE_TABLES, default=LARGE_TABLES)
    parser.add_argument("--samples", nargs="+", type=int, default=range(2))
    options = parser.parse_args(arguments)
    jobs = [
        {"method": method, "dataset": name, "sample": sample_index}
        for sample_index in ([0] if options.quick else options.samples)
        for name in ([QUICK_TABLE] if options.quick else options.datasets)
        for method in options.methods
    ]
    path = get_output_directory(options, Path(__file__).parent) / "options.csv"
    publish_tables(
        build_tables(run_jobs(path, jobs, run_option, **get_run_options(options))),
        path.with_name("results.md"),
    )


if __name__ == "__main__":
    main()
