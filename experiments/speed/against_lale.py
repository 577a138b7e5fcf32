"""The search beside Lale's Hyperopt over Lale's Orbis, on four of the paper's tables."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from lale_orbis import datasets, fair_stratified_train_test_split, metrics

from ..contenders.search import time_search
from ..markdown import publish_tables
from ..runner import create_argument_parser, get_output_directory, get_run_options, run_jobs
from .inputs import generate_table
from .lale_side import search_with_lale

TABLES = ["creditg", "compas", "meps19", "adult"]
TRIALS = 20
SEARCHES = {
    "default": {"n_jobs": 1},
    "20_trials": {"n_jobs": 1, "max_evals": TRIALS},
    "two_cores": {"n_jobs": 2},
}
METHODS = [*SEARCHES, "lale"]


def run_search(quick, job):
    X, y, info = generate_table("mixed", 900) if quick else datasets.load(job["dataset"], variant="paper")
    X, X_test, y, y_test = fair_stratified_train_test_split(X, y, **info, test_size=1 / 3, random_state=0)
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        if job["method"] == "lale":
            model, row = search_with_lale(X, y, info, 2 if quick else TRIALS)
        else:
            model, row = time_search(X, y, info | SEARCHES[job["method"]] | {"random_state": 0})
        if model is not None:
            row["balanced_accuracy"] = metrics.balanced_accuracy(**info)(model, X_test, y_test)
            row["disparate_impact"] = metrics.symmetric_disparate_impact(**info)(model, X_test, y_test)
    return [{"rows": len(X)} | row]


def build_tables(results):
    """Compare CPU times, except for `two_cores`, whose wall time is compared with Lale's CPU time."""
    seconds = results.cpu_seconds.where(results.method != "two_cores", results.wall_seconds)
    seconds = results.assign(seconds=seconds).pivot(index="dataset", columns="method", values="seconds")
    ours = [method for method in SEARCHES if method in seconds]
    times = seconds.add_suffix(", s")
    if "lale" in seconds:
        ratios = seconds[ours].rdiv(seconds.lale, axis=0).add_suffix(", times as fast")
        times = times.join(ratios)
        times.loc["**geometric mean**"] = np.exp(np.log(ratios).mean(skipna=False))
    one_core = results[results.method != "two_cores"].set_index(["dataset", "method"])
    scores = one_core.reindex(columns=["rows", "balanced_accuracy", "disparate_impact"])
    return {"against_lale": times.map(_format_seconds), "against_lale_scores": scores}


def _format_seconds(value):
    return "" if pd.isna(value) else f"{value:,.{2 if value < 10 else 0}f}"


def main(arguments=None):
    parser = create_argument_parser(__doc__, n_jobs=1)
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=METHODS)
    parser.add_argument("--datasets", nargs="+", choices=TABLES, default=TABLES)
    options = parser.parse_args(arguments)
    names = ["loans"] if options.quick else options.datasets
    jobs = [{"method": method, "dataset": name} for method in options.methods for name in names]
    path = get_output_directory(options, Path(__file__).parent) / "against_lale.csv"
    results = run_jobs(path, jobs, run_search, shared=options.quick, **get_run_options(options))
    publish_tables(build_tables(results), path.with_name("results.md"))


if __name__ == "__main__":
    main()
