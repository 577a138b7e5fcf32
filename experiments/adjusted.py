"""Simulate the coverage of the adjusted gaps' 95% intervals, and the recovery of a known gap."""

from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

from lale_orbis.auditing.adjusted import compute_adjusted_gaps
from lale_orbis.fairness.counts import Population
from lale_orbis.groups import Groups

from .markdown import publish_tables

RUN_COUNT, ROW_COUNT = 1000, 1500
ATTRIBUTES = [{"feature": "group", "reference_group": [0]}]
# For each sampling design: the mean number of rows of a person, and whether persons are weighted.
DESIGNS = {"Plain": (1, False), "Repeated persons": (3, False), "Weights": (1, True), "Both": (3, True)}
# The direct effect of the group, in log odds for decisions and in units of the amount.
EFFECTS = {"Wholly explained": 0.0, "Gap remains": -0.5}
CASES = [*product(["Gap remains"], DESIGNS), ("Wholly explained", "Both")]


def draw_controls(generator: np.random.Generator, group: np.ndarray) -> tuple[pd.DataFrame, np.ndarray]:
    """Return controls that differ by group, and their linear predictor."""
    size = len(group)
    tenure, rating = generator.normal(-0.6 * group), generator.normal(size=size)
    job = generator.binomial(7, 0.55 - 0.1 * group)
    rating[generator.random(size) < 0.1] = np.nan
    predictor = 0.8 * tenure + 0.3 * (job - 4) + np.nan_to_num(0.4 * rating, nan=-0.5)
    return pd.DataFrame({"tenure": tenure, "job": pd.Categorical(job), "rating": rating}), predictor


def compute_true_gap(is_decision: bool, effect: float) -> float:
    if not is_decision:
        return effect
    generator = np.random.default_rng(0)
    _, predictor = draw_controls(generator, generator.binomial(1, 0.3, 2_000_000))
    return float(np.mean(expit(predictor + effect) - expit(predictor)))


def simulate_run(
    generator: np.random.Generator, is_decision: bool, effect: float, mean_rows: int, is_weighted: bool
) -> pd.Series:
    person_count = ROW_COUNT // mean_rows
    people = np.arange(person_count).repeat(1 + generator.poisson(mean_rows - 1, person_count))
    group = generator.binomial(1, 0.3, person_count)[people]
    controls, predictor = draw_controls(generator, group)
    # A row shares its person's noise with probability 0.7, which leaves the noise's distribution logistic.
    shared_noise, own_noise = (
        generator.logistic(size=person_count)[people],
        generator.logistic(size=len(people)),
    )
    noise = np.where(generator.random(len(people)) < 0.7, shared_noise, own_noise)
    values = predictor + effect * group + noise * (1 if is_decision else 0.4 + 0.3 * group)
    weights = generator.lognormal(0, 0.7, person_count)[people] if is_weighted else None
    groups = Groups.of(pd.DataFrame({"group": group}), ATTRIBUTES)
    population = Population.from_outcomes(
        groups, values > 0, None, weights, people if mean_rows > 1 else None
    )
    return compute_adjusted_gaps(
        population, values > 0 if is_decision else values, controls, 0.95
    ).table.iloc[0]


def build_coverage_table(run_count: int = RUN_COUNT) -> pd.DataFrame:
    rows = {}
    for seed, (subject, (gap, design)) in enumerate(product(["Decisions", "Amounts"], CASES), start=1):
        generator, model = np.random.default_rng(seed), (subject == "Decisions", EFFECTS[gap])
        runs = pd.DataFrame([simulate_run(generator, *model, *DESIGNS[design]) for _ in range(run_count)])
        truth = compute_true_gap(*model)
        rows[subject, gap, design] = {
            "True gap": truth,
            "Mean unadjusted": runs.unadjusted.mean(),
            "Mean adjusted": runs.estimate.mean(),
            "Coverage": f"{((runs.low <= truth) & (truth <= runs.high)).mean():.1%}",
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(["Subject", "Gap", "Sample"])


def main() -> None:
    publish_tables({"adjusted gaps": build_coverage_table()}, Path(__file__).with_suffix(".md"))


if __name__ == "__main__":
    main()
