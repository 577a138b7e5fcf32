"""Families of cases with a known true ratio. A family's name is part of its seeds, so it must not change."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import expit, logit

from lale_orbis import datasets

from .populations import Population

POPULATION_SAMPLE_SIZE = 200_000
SIZES = [400, 1000, 3000, 10_000, 20_000]
LARGER_SIZES = [3000, 10_000, 20_000]
# For audits: half are below the threshold of 0.8, two of them only just.
TRUE_RATIOS = [0.6, 0.7, 0.76, 0.79, 0.85, 0.9, 0.95, 1.0]


@dataclass
class SearchCase:
    """A table to search on, and a large sample of the same population on which to measure the winner.

    role_columns: further columns, by the parameter of `run_search` that names each.
    population_sample: has the true group for each protected attribute.
    """

    X: pd.DataFrame
    y: pd.Series
    population_sample: pd.DataFrame
    protected_attributes: list
    favorable_labels: list = field(default_factory=lambda: [1])
    goal: dict = field(default_factory=dict)
    role_columns: dict = field(default_factory=dict)
    quota: int | None = None  # for each value of the column "segment" of `population_sample`


@dataclass
class AuditCase:
    """Decisions, 1 being favorable, whose ratio between the groups of column `g` is `true_ratio`."""

    X: pd.DataFrame
    decisions: np.ndarray
    true_ratio: float
    by: str | None = None


class Family(NamedTuple):
    """`generate_case(rng, row_count)`, the row counts that its runs cycle through, and the number of runs."""

    generate_case: Callable
    row_counts: list[int]
    run_count: int


def _sample_outcomes(rng, probabilities):
    return pd.Series(rng.random(len(probabilities)) < probabilities, dtype=float)


def _sample_case(rng, row_count, population, **goal):
    (X, probabilities), (population_sample, _) = (
        population.sample_rows(rng, population.sample_groups(rng, n))
        for n in (row_count, POPULATION_SAMPLE_SIZE)
    )
    attributes = [{"feature": name, "reference_group": ["A"]} for name in "gh" if name in X]
    if not (X[[entry["feature"] for entry in attributes]] == "A").any().all():
        attributes = [{"feature": entry["feature"]} for entry in attributes]
    return SearchCase(X, _sample_outcomes(rng, probabilities), population_sample, attributes, goal=goal)


def generate_two_groups(rng, row_count):
    return _sample_case(rng, row_count, Population.draw_random(rng, [2], min_share=0.05))


def generate_many_groups(rng, row_count):
    return _sample_case(rng, row_count, Population.draw_random(rng, [rng.integers(3, 7)]))


def generate_two_attributes(rng, row_count):
    return _sample_case(rng, row_count, Population.draw_random(rng, [2, rng.integers(2, 4)], min_share=0.1))


def generate_rare_outcome(rng, row_count):
    return _sample_case(
        rng, row_count, Population.draw_random(rng, [rng.integers(2, 4)], rng.uniform(0.02, 0.05), 0.1)
    )


def generate_large_groups(rng, row_count):
    """Every group, and every intersection, is above a tenth of the rows."""
    if rng.random() < 0.25:
        return _sample_case(rng, row_count, Population.draw_random(rng, [2, 2], min_share=0.34))
    return _sample_case(rng, row_count, Population.draw_random(rng, [rng.integers(2, 7)], min_share=0.11))


def generate_selection_rate(rng, row_count, share):
    return _sample_case(
        rng,
        row_count,
        Population.draw_random(rng, [rng.integers(2, 4)], min_share=0.15),
        selection_rate=share,
    )


def generate_survey_weights(rng, row_count):
    """Rows of the disadvantaged group with high `x0` are oversampled, which inflates its unweighted rate."""
    population = Population.draw_random(rng, [rng.integers(2, 4)], min_share=0.15)
    case = _sample_case(rng, 12 * row_count, population)
    oversampled_group = "ABC"[population.disadvantages[0].argmax()]
    sampling_rate = np.where((case.X.g == oversampled_group) & (case.X.x0 > 0), 4, 1) * rng.lognormal(
        0, 0.4, len(case.X)
    )
    rows = rng.choice(len(sampling_rate), row_count, replace=False, p=sampling_rate / sampling_rate.sum())
    # Drawing without replacement lowers the highest inclusion probabilities, which the weights correct for.
    weights = 1 / -np.expm1(-sampling_rate[rows] / sampling_rate.sum() * row_count)
    X, y = (part.iloc[rows].reset_index(drop=True) for part in (case.X, case.y))
    return SearchCase(
        X,
        y,
        case.population_sample,
        case.protected_attributes,
        role_columns={"sample_weight": pd.Series(weights)},
    )


def generate_repeated_people(rng, row_count):
    population = Population.draw_random(rng, [rng.integers(2, 4)], min_share=0.15)
    people = np.repeat(np.arange(row_count), rng.geometric(1 / 3, row_count))[:row_count]
    features = 0.9 * rng.normal(size=(row_count, 4))[people] + 0.436 * rng.normal(size=(row_count, 4))
    X, probabilities = population.sample_rows(
        rng, [population.sample_groups(rng, row_count)[0][people]], latent_features=features
    )
    constant_columns = (
        population.sample_rows(rng, [X.g.cat.codes.to_numpy()])[0].groupby(people).transform("first")
    )
    X[["x4", "x5", "area"]] = constant_columns[["x4", "x5", "area"]]
    y = pd.Series(rng.random(row_count)[people] < probabilities, dtype=float)
    population_sample, _ = population.sample_rows(rng, population.sample_groups(rng, POPULATION_SAMPLE_SIZE))
    return SearchCase(X, y, population_sample, [{"feature": "g"}], role_columns={"people": pd.Series(people)})


def generate_drift(rng, row_count):
    """For 24 months the disadvantages are constant, grow or jump. The next three months give the truth."""
    population = Population.draw_random(rng, [2], min_share=0.25)
    kind, change, jump = rng.integers(3), rng.uniform(0.2, 1), rng.integers(12, 22)

    def sample_rows(months):
        growth = [0 * months, months / 24, months >= jump][kind]
        return population.sample_rows(rng, population.sample_groups(rng, len(months)), 0.6 + change * growth)

    months = np.sort(rng.integers(24, size=row_count))
    (X, probabilities), (population_sample, _) = (
        sample_rows(months),
        sample_rows(rng.integers(24, 27, size=POPULATION_SAMPLE_SIZE)),
    )
    return SearchCase(
        X,
        _sample_outcomes(rng, probabilities),
        population_sample,
        [{"feature": "g"}],
        role_columns={"time": pd.Series(months)},
    )


def generate_approved_only(rng, row_count):
    """Outcomes are observed only for the rows that an earlier, biased model approved."""
    case = _sample_case(
        rng, row_count, Population.draw_random(rng, [rng.integers(2, 4)], rng.uniform(0.4, 0.7), 0.15)
    )
    approval_score = case.X.x0 + case.X.x1 + 0.5 * case.X.x2 + rng.normal(0, 0.8, row_count)
    case.y = case.y.where(approval_score > approval_score.quantile(0.5))
    return case


def generate_estimated_groups(rng, row_count, with_geography):
    group_count = int(rng.integers(2, 4))
    population, tracts = (
        Population.draw_random(rng, [group_count], min_share=0.2),
        rng.normal(0, 1.3, (300, group_count)),
    )
    wealth = tracts @ -(population.disadvantages[0] - population.disadvantages[0].mean()) + rng.normal(
        0, 0.5, len(tracts)
    )
    columns = {name: f"p_{name}" for name in "ABC"[:group_count]}

    def sample_rows(count):
        membership, group, tract = population.sample_membership(rng, count, tracts)
        table, probabilities = population.sample_rows(rng, [group])
        table[list(columns.values())] = membership.round(4)
        if with_geography:
            table["tract_wealth"] = wealth[tract].round(3)
            probabilities = expit(logit(probabilities) + 0.4 * wealth[tract])
        return table, probabilities

    (X, probabilities), (population_sample, _) = sample_rows(row_count), sample_rows(POPULATION_SAMPLE_SIZE)
    return SearchCase(
        X.drop(columns="g"),
        _sample_outcomes(rng, probabilities),
        population_sample,
        [{"feature": "g", "probabilities": columns}],
    )


SEGMENT_SIZE = 50


def generate_policy(rng, row_count, policies):
    """A population with any of the policies "rules", "one-sided", "costs", "continuous" and "quotas"."""
    population = Population.draw_random(
        rng, [2, 2] if "one-sided" in policies else [rng.integers(2, 4)], min_share=0.25
    )
    rule_bias, cutoff = rng.uniform(0, 2), rng.uniform(0.5, 1.5)

    def sample_rows(count):
        groups = population.sample_groups(rng, count)
        X, probabilities = population.sample_rows(rng, groups)
        X["debt"] = rng.normal(rule_bias * population.disadvantages[0][groups[0]] - 0.3 * X.x2)
        X["amount"] = 1000 * 10 ** rng.random(count)
        return X, logit(probabilities) + rng.logistic(size=count)

    (X, latent), (population_sample, _) = sample_rows(row_count), sample_rows(POPULATION_SAMPLE_SIZE)
    case = SearchCase(X, pd.Series(latent > 0, dtype=float), population_sample, [{"feature": "g"}])
    if "rules" in policies:
        case.goal["eligibility"] = [{"feature": "debt", "values": [[-np.inf, cutoff]]}]
    if "one-sided" in policies:  # in half of the runs, the reference group is behind
        case.protected_attributes.append({"feature": "h", "reference_group": ["A"], "one_sided": True})
    if "costs" in policies:
        X["loss"], X["margin"] = 0.2 * X.amount, 1000.0
        population_sample["loss"], population_sample["margin"] = 0.2 * population_sample.amount, 1000.0
        case.goal["sample_costs"] = ["loss", "margin"]
    if "continuous" in policies:
        case.y, case.favorable_labels = pd.Series(2000 * np.exp(latent / 2)), [[2000, np.inf]]
    if "quotas" in policies:  # segments differ in x0, and so in their mix of groups
        ranks = (population_sample.x0 + rng.normal(0, 2, POPULATION_SAMPLE_SIZE)).rank(method="first") - 1
        population_sample["segment"] = ranks // SEGMENT_SIZE
        case.goal["selection_rate"], case.quota = 0.3, round(0.3 * SEGMENT_SIZE)
    return case


POLICIES = ["rules", "one-sided", "costs", "continuous", "quotas"]
_TABLES = [
    ("adult", ["race"]),
    ("adult", ["sex"]),
    ("adult", ["sex", "race"]),
    ("default_credit", ["SEX", "MARRIAGE"]),
    ("meps19", ["RACE"]),
    ("meps20", ["RACE", "SEX"]),
]


@cache
def _load_table(name):
    return datasets.load(name)


def generate_real_table(rng, row_count):
    """The truth is that of the table's other rows, which are at least two thirds of it."""
    name, features = _TABLES[rng.integers(len(_TABLES))]
    X, y, info = _load_table(name)
    rows = rng.permutation(len(X))
    sample, remainder = np.split(rows, [min(row_count, len(X) // 3)])
    attributes = [{"feature": feature} for feature in features]
    return SearchCase(X.iloc[sample], y.iloc[sample], X.iloc[remainder], attributes, info["favorable_labels"])


def _sample_person_indices(rng, row_count):
    """Each row's person, with 2 to 20 rows per person on average and a skewed distribution of row counts."""
    activity = rng.lognormal(0, rng.uniform(0.5, 1.5), int(row_count / rng.uniform(2, 20)))
    indices = rng.choice(len(activity), row_count, p=activity / activity.sum())
    return np.sort(indices) if rng.random() < 0.5 else indices


def _format_identifiers(rng, person_indices):
    numbers = 100_000 + person_indices
    return numbers if rng.random() < 0.5 else np.char.add("C", numbers.astype(str))


def generate_undeclared_persons(rng, row_count):
    """Column `customer_id` identifies the person, but the search is not told so."""
    population = Population.draw_random(rng, [2], min_share=0.3)
    person_indices = _sample_person_indices(rng, row_count)
    persons, probabilities = population.sample_rows(rng, population.sample_groups(rng, row_count))
    y = _sample_outcomes(rng, probabilities).iloc[person_indices].reset_index(drop=True)
    population_sample, _ = population.sample_rows(rng, population.sample_groups(rng, POPULATION_SAMPLE_SIZE))

    def add_measurement_noise(table):
        numbers = table.select_dtypes("number")
        return table.assign(**(numbers + rng.normal(0, 0.2, numbers.shape)).round(3))

    X = add_measurement_noise(persons.iloc[person_indices].reset_index(drop=True))
    identifiers = _format_identifiers(rng, np.append(person_indices, row_count + population_sample.index))
    X["customer_id"] = identifiers[:row_count]
    population_sample = add_measurement_noise(population_sample).assign(customer_id=identifiers[row_count:])
    return SearchCase(X, y, population_sample, [{"feature": "g"}])


def generate_undeclared_drift(rng, row_count):
    """Column `date` covers 24 months, but the search is not told so. The next three months give the truth.

    In two thirds of the cases the disadvantages jump for the last two to six months, by a random amount.
    """
    population = Population.draw_random(rng, [2], min_share=0.3)
    change, first_day = rng.uniform(0.2, 2) * (rng.random() < 2 / 3), 730 - rng.integers(60, 183)

    def sample_rows(days):
        severity = 0.6 + change * (days >= first_day)
        table, probabilities = population.sample_rows(rng, population.sample_groups(rng, len(days)), severity)
        return table.assign(date=pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")), probabilities

    X, probabilities = sample_rows(rng.integers(730, size=row_count))
    population_sample, _ = sample_rows(rng.integers(730, 821, size=POPULATION_SAMPLE_SIZE))
    return SearchCase(X, _sample_outcomes(rng, probabilities), population_sample, [{"feature": "g"}])


def _split_into_small_groups(rng, groups, label):
    """Replace `label` by many labels, each with 10 to 20 rows on average."""
    is_split = groups == label
    suffixes = rng.integers(is_split.sum() // rng.integers(10, 21), size=len(groups))
    return np.where(is_split, np.char.add(label, suffixes.astype(str)), groups)


def generate_small_groups(rng, row_count):
    """One of three groups is recorded as many small groups. The truth counts them as one."""
    case = _sample_case(rng, row_count, Population.draw_random(rng, [3], min_share=0.25))
    X = case.X.assign(g=_split_into_small_groups(rng, case.X.g.to_numpy(dtype=str), "C"))
    return SearchCase(X, case.y, case.population_sample, [{"feature": "g"}])


def generate_audited_persons(rng, row_count):
    """Column `customer_id` is not declared, and a person's decision repeats in nine rows of ten."""
    true_ratio, base_rate = rng.choice(TRUE_RATIOS), rng.uniform(0.4, 0.8)
    person_indices = _sample_person_indices(rng, row_count)
    groups = rng.choice(["A", "B"], row_count)[person_indices]
    quantiles = np.where(
        rng.random(row_count) < 0.9, rng.random(row_count)[person_indices], rng.random(row_count)
    )
    X = pd.DataFrame({"customer_id": _format_identifiers(rng, person_indices), "g": groups})
    X["amount"] = rng.lognormal(7, 1, row_count).round(2)
    return AuditCase(X, quantiles < base_rate * np.where(groups == "B", true_ratio, 1), true_ratio)


def generate_audited_small_groups(rng, row_count):
    """Two large groups have equal rates. Many small groups, with 20% to 60% of the rows, share another."""
    true_ratio, base_rate, share = rng.choice(TRUE_RATIOS), rng.uniform(0.4, 0.8), rng.uniform(0.2, 0.6)
    groups = rng.choice(["A", "B", "C"], row_count, p=[(1 - share) / 2, (1 - share) / 2, share])
    decisions = rng.random(row_count) < base_rate * np.where(groups == "C", true_ratio, 1)
    return AuditCase(pd.DataFrame({"g": _split_into_small_groups(rng, groups, "C")}), decisions, true_ratio)


def generate_audited_strata(rng, row_count):
    """Simpson's paradox: the ratio is `true_ratio` in each of 4 to 60 strata, and 1 over all rows."""
    true_ratio, base_rates = rng.choice(TRUE_RATIOS), np.linspace(0.15, 0.85, rng.integers(4, 61))

    def compute_shares(slope):
        """Group B's share of each stratum."""
        return expit(slope * (base_rates - 0.5))

    def compute_pooled_gap(slope):
        shares = compute_shares(slope)
        return true_ratio * np.average(base_rates, weights=shares) - np.average(
            base_rates, weights=1 - shares
        )

    strata = rng.integers(len(base_rates), size=row_count)
    is_group_b = rng.random(row_count) < compute_shares(brentq(compute_pooled_gap, -1, 20))[strata]
    X = pd.DataFrame(
        {"g": np.where(is_group_b, "B", "A"), "office": np.char.add("office ", strata.astype(str))}
    )
    decisions = rng.random(row_count) < base_rates[strata] * np.where(is_group_b, true_ratio, 1)
    return AuditCase(X, decisions, true_ratio, by="office")


FAMILIES = {
    "two groups": Family(generate_two_groups, SIZES, 50),
    "3 to 6 groups": Family(generate_many_groups, SIZES, 50),
    "two attributes": Family(generate_two_attributes, SIZES, 50),
    "rare outcome": Family(generate_rare_outcome, SIZES[1:], 40),
    "survey weights": Family(generate_survey_weights, SIZES, 40),
    "repeated people": Family(generate_repeated_people, SIZES, 40),
    "samples of real tables": Family(generate_real_table, SIZES, 50),
    "10,000 rows, groups above 10%": Family(generate_large_groups, [10_000], 60),
    "rate of 2%": Family(partial(generate_selection_rate, share=0.02), LARGER_SIZES, 30),
    "rate of 10%": Family(partial(generate_selection_rate, share=0.1), LARGER_SIZES, 30),
    "rate of 60%": Family(partial(generate_selection_rate, share=0.6), LARGER_SIZES, 30),
    "drift": Family(generate_drift, LARGER_SIZES, 120),
    "outcomes only for the approved": Family(generate_approved_only, LARGER_SIZES, 30),
    "estimated groups": Family(partial(generate_estimated_groups, with_geography=False), LARGER_SIZES, 30),
    "estimated groups, with geography": Family(
        partial(generate_estimated_groups, with_geography=True), LARGER_SIZES, 30
    ),
    "undeclared persons": Family(generate_undeclared_persons, [2000, 4000], 50),
    "undeclared drift": Family(generate_undeclared_drift, [2000, 4000], 50),
    "many small groups": Family(generate_small_groups, [2000, 4000], 50),
    **{
        f"policy: {name}": Family(partial(generate_policy, policies=policies), SIZES[1:], 40)
        for name, policies in [*((policy, [policy]) for policy in POLICIES), ("all together", POLICIES)]
    },
    "audit, undeclared persons": Family(generate_audited_persons, [3000, 10_000], 50),
    "audit, many small groups": Family(generate_audited_small_groups, [2000, 4000], 50),
    "audit, strata": Family(generate_audited_strata, [3000, 10_000], 50),
}
