"""Run one case through `run_search` or `audit`, and record its verdict with the true ratio."""

import numpy as np
import pandas as pd

from lale_orbis import audit, run_search
from lale_orbis.fairness.counts import INELIGIBLE_SCORE

from ..runner import derive_seed
from ..samples import MIN_GROUP_SHARE
from .cases import FAMILIES, AuditCase

_ROLE_COLUMN_NAMES = {"sample_weight": "weight", "people": "person_id", "time": "month"}


def run_case(search_options, job):
    family, seed = FAMILIES[job["family"]], derive_seed(job["family"], job["run"])
    row_count = family.row_counts[job["run"] % len(family.row_counts)]
    case = family.generate_case(np.random.default_rng(seed), row_count)
    result = audit_case(case) if isinstance(case, AuditCase) else search_case(case, search_options, seed)
    return [{"rows": len(case.X)} | result]


def audit_case(case):
    decisions = case.decisions.astype(int)
    result = audit(case.X, y_pred=decisions, protected_attributes=[{"feature": "g"}], by=case.by)
    return {"verdict": result.verdict, "true_ratio": case.true_ratio, "selected": decisions.mean()}


def search_case(case, search_options, seed):
    column_names = {role: _ROLE_COLUMN_NAMES[role] for role in case.role_columns}
    role_columns = {column_names[role]: values for role, values in case.role_columns.items()}
    run = run_search(
        case.X.assign(label=case.y, **role_columns),
        target="label",
        favorable_labels=case.favorable_labels,
        protected_attributes=case.protected_attributes,
        **column_names,
        **case.goal,
        **search_options,
        n_jobs=1,
        progress=False,
        random_state=seed,
    )
    if case.quota is None:
        is_selected = run.model.predict_score(case.population_sample) > 0
    else:
        scores = pd.Series(run.model.predict_score(case.population_sample))
        ranks = scores.groupby(case.population_sample.segment).rank(ascending=False, method="first")
        is_selected = ((ranks <= case.quota) & (scores != INELIGIBLE_SCORE)).to_numpy()
    return {
        "verdict": run.verdict,
        "search_verdict": run.search.verdict_,
        "true_ratio": compute_true_ratio(case, is_selected, run.joined.small_group_names),
        "selected": is_selected.mean(),
    }


def compute_true_ratio(case, is_selected, excluded_group_names):
    """The lowest ratio of selection rates in the population sample, computed without the library.

    It covers every group with at least 2% of the rows, of each attribute and of their intersections, except
    `excluded_group_names`: those that the verdict reported as too small to assess. A one-sided
    attribute's reference group is compared only with itself.
    """
    features = [attribute["feature"] for attribute in case.protected_attributes]
    ratios = []
    for columns in [[feature] for feature in features] + [features] * (len(features) > 1):
        keys = [case.population_sample[column].to_numpy() for column in columns]
        groups = pd.Series(is_selected).groupby(keys).agg(["mean", "size"])
        names = [
            ", ".join(f"{column}={value}" for column, value in zip(columns, np.atleast_1d(key), strict=True))
            for key in groups.index
        ]
        is_large = groups["size"] >= MIN_GROUP_SHARE * len(is_selected)
        rates = groups["mean"][is_large & ~np.isin(names, excluded_group_names)]
        is_reference = np.zeros(len(rates), dtype=bool)
        for entry in case.protected_attributes:
            if entry.get("one_sided") and entry["feature"] in columns:
                values = rates.index.get_level_values(columns.index(entry["feature"]))
                is_reference = values.isin(entry["reference_group"])
        for rate, may_be_behind in zip(rates, is_reference, strict=True):
            highest_rate = rates[is_reference | (not may_be_behind)].max()
            ratios += [rate / highest_rate] if len(rates) > 1 and highest_rate > 0 else []
    return min(ratios, default=np.nan)
