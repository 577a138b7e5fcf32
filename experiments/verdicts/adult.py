"""Adult by its five races, and the README's demo under many seeds."""

import contextlib
import io

import numpy as np
import pandas as pd

from lale_orbis import OrbisSearch, cli, datasets

LARGE_RACES = ["White", "Black", "Asian-Pac-Islander"]


def run_races(search_options, job):
    X, y, info = datasets.load("adult")
    info["protected_attributes"] = [{"feature": "race", "reference_group": ["White"]}]
    train, test = np.split(np.random.default_rng(job["run"]).permutation(len(X)), [job["rows"]])
    search = OrbisSearch(**info, **search_options, n_jobs=1, random_state=job["run"]).fit(
        X.iloc[train], y.iloc[train]
    )
    selected = pd.Series(search.predict(X.iloc[test]) == ">50K")
    rates, rates_by_outcome = (
        selected.groupby(keys.iloc[test].to_numpy()).mean() for keys in (X.race, y == ">50K")
    )
    return [
        {
            "verdict": search.verdict_,
            "balanced_accuracy": (rates_by_outcome[True] + 1 - rates_by_outcome[False]) / 2,
            "selected": selected.mean(),
            "large_groups": rates[LARGE_RACES].min() / rates[LARGE_RACES].max(),
            "large_against_any": rates[LARGE_RACES].min() / rates.max(),
            "small_groups": (rates.drop(LARGE_RACES) / rates.max()).mean(),
        }
    ]


def run_demo(_, job):
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(io.StringIO()):
        cli.main(["search", "--dataset", "loans", "--seed", str(job["run"]), "--n-jobs", "1"])
    return [{"verdict": output.getvalue().splitlines()[0].removeprefix("Verdict: ")}]
