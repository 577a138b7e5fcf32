"""Measure what row costs save, and whether a one-sided group that is ahead keeps its rate."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from lale_orbis import OrbisSearch

from .markdown import publish_tables
from .runner import create_argument_parser, derive_seed, get_output_directory, get_run_options, run_jobs
from .samples import THRESHOLD
from .verdicts.populations import Population

# The cost of a wrong favorable and of a wrong unfavorable decision. Amounts run from 1 to 10.
COST_MODELS = {
    "the first varies": lambda X: np.column_stack([X.amount, np.full(len(X), 4)]),
    "both vary, independently": lambda X: np.column_stack([X.amount, X.other_amount]),
    "both vary, in proportion": lambda X: np.column_stack([X.amount, X.amount]),
}
ONE_SIDED_CASES = ["alone", "beside a second attribute"]


def sample_table(rng, population, row_count):
    X, probabilities = population.sample_rows(rng, population.sample_groups(rng, row_count))
    X[["amount", "other_amount"]] = 10 ** rng.random((row_count, 2))
    return X, (rng.random(row_count) < probabilities).astype(int)


def run_job(row_count, job):
    rng = np.random.default_rng(derive_seed(job["case"], job["run"]))
    has_two_attributes = job["case"] == ONE_SIDED_CASES[1]
    population = Population.draw_random(rng, [2] * (1 + has_two_attributes), rng.uniform(0.3, 0.7), 0.25)
    train, test = sample_table(rng, population, row_count), sample_table(rng, population, 10 * row_count)
    options = {"favorable_labels": [1], "n_jobs": 1, "random_state": job["run"]}
    with warnings.catch_warnings(action="ignore"):
        if job["case"] in COST_MODELS:
            return [compare_costs(train, test, COST_MODELS[job["case"]], options)]
        return [measure_one_sided(train, test, "AB"[population.disadvantages[0].argmax()], options)]


def compare_costs(train, test, compute_costs, options):
    costs, (X, y), row = compute_costs(train[0]), test, {}
    options = options | {"protected_attributes": [{"feature": "g"}]}
    searches = {
        "row": OrbisSearch(**options).fit(*train, sample_costs=costs),
        "constant": OrbisSearch(**options, performance="cost", costs=costs.mean(axis=0).tolist()).fit(*train),
    }
    for name, search in searches.items():
        decisions = search.predict(X)
        rates = pd.Series(decisions).groupby(X.g, observed=True).mean()
        row[f"{name}_cost"] = compute_costs(X)[np.arange(len(X)), y][decisions != y].sum()
        row[f"{name}_ratio"] = rates.min() / rates.max()
    return row


def measure_one_sided(train, test, reference_group, options):
    attributes = [{"feature": "g", "reference_group": [reference_group], "one_sided": True}]
    attributes += [{"feature": "h"}] if "h" in train[0] else []
    search = OrbisSearch(**options, protected_attributes=attributes).fit(*train)
    ahead = test[0][test[0].g != reference_group]
    return {"rate_change": search.predict(ahead).mean() - search.unmitigated_estimator_.predict(ahead).mean()}


def build_tables(results):
    results = results.assign(
        saving=100 * (1 - results.row_cost / results.constant_cost),
        row_passes=results.row_ratio >= THRESHOLD,
        constant_passes=results.constant_ratio >= THRESHOLD,
        change=100 * results.rate_change,
    )
    has_costs = results.case.isin(list(COST_MODELS))
    cost_columns = {
        "runs": ("run", "size"),
        "mean saving, %": ("saving", "mean"),
        "least": ("saving", "min"),
        "passes with row costs": ("row_passes", "sum"),
        "with constant costs": ("constant_passes", "sum"),
    }
    one_sided_columns = {
        "runs": ("run", "size"),
        "mean change, points": ("change", "mean"),
        "lowest": ("change", "min"),
        "runs that lose over a point": ("change", lambda changes: (changes < -1).sum()),
    }
    return {
        "row_costs": results[has_costs].groupby("case").agg(**cost_columns).round(1),
        "one_sided": results[~has_costs].groupby("case").agg(**one_sided_columns).round(1),
    }


def main(arguments=None):
    parser = create_argument_parser(__doc__)
    parser.add_argument("--runs", type=int, default=20, help="the number of populations for each case")
    parser.add_argument("--first-run", type=int, default=1000, help="another number gives other populations")
    options = parser.parse_args(arguments)
    runs = range(options.first_run, options.first_run + (1 if options.quick else options.runs))
    cases = (
        [next(iter(COST_MODELS)), ONE_SIDED_CASES[0]] if options.quick else [*COST_MODELS, *ONE_SIDED_CASES]
    )
    jobs = [{"case": case, "run": run} for case in cases for run in runs]
    path = get_output_directory(options, Path(__file__).parent) / "policies.csv"
    results = run_jobs(
        path, jobs, run_job, shared=600 if options.quick else 10_000, **get_run_options(options)
    )
    publish_tables(build_tables(results), path.with_suffix(".md"))


if __name__ == "__main__":
    main()
