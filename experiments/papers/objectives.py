"""Compare search objectives by the held-out scores of their winners."""

import numpy as np
import pandas as pd
from scipy.stats import friedmanchisquare

from lale_orbis.metrics.blends import BLENDS

from . import plots
from .study import Study
from .tables import compare_with_paper, format_number, summarize_results

OBJECTIVES = {
    "arithmetic": "AM",
    "geometric": "GM",
    "harmonic": "HM",
    "hard_threshold": "HT",
    "soft_threshold": "ST",
    "constrained": "CO",
}
NAMES = {code: f"{code}: {name.replace('_', ' ')}" for name, code in OBJECTIVES.items()}
NEAR_CHANCE = 0.55
RESAMPLE_COUNT = 10_000


def format_interval(by_dataset: pd.Series) -> str:
    """The mean and its 95% bootstrap interval. It resamples datasets: runs on one are not independent."""
    means = (
        np.random.default_rng(0).choice(by_dataset.to_numpy(), (RESAMPLE_COUNT, len(by_dataset))).mean(axis=1)
    )
    low, high = np.quantile(means, [0.025, 0.975])
    return f"{format_number(by_dataset.mean())} ({format_number(low)} to {format_number(high)})"


def compute_ranks(runs: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Rank of each method on each dataset, by its mean over runs; 1 is best.

    Ranking by one blend would favor the search that maximized it, so "all five" averages over the blends.
    """

    def rank_methods(scores: pd.Series) -> pd.DataFrame:
        means = scores.groupby([runs["dataset"], runs["method"]]).mean().unstack()
        return means.round(9).rank(axis=1, ascending=False)

    by_blend = {
        name: rank_methods(pd.Series(blend(runs["ba"], runs["di"]), runs.index))
        for name, blend in BLENDS.items()
    }
    overall = sum(by_blend.values()) / len(by_blend)
    return {
        "BA": rank_methods(runs["ba"]),
        "DI": rank_methods(runs["di"]),
        "GM": by_blend["geometric"],
        "all five": overall,
    }


def _summarize_ranks(runs: pd.DataFrame, methods: list[str]) -> pd.DataFrame:
    ranked, grouped = compute_ranks(runs), runs.groupby("method")

    def format_counts(flags: pd.Series) -> pd.Series:
        return flags.groupby(runs["method"]).agg(lambda values: f"{values.sum()} of {len(values)}")

    columns = {
        "Mean BA": grouped["ba"].mean().map(lambda mean: format_number(mean, 3)),
        "Mean DI": grouped["di"].mean().map(lambda mean: format_number(mean, 3)),
        f"Runs with DI ≥ .8 and BA > {format_number(NEAR_CHANCE)}": format_counts(
            (runs["di"] >= 0.8) & (runs["ba"] > NEAR_CHANCE)
        ),
        f"Runs with BA ≤ {format_number(NEAR_CHANCE)}": format_counts(runs["ba"] <= NEAR_CHANCE),
        **{f"Rank by {name}": table.apply(format_interval) for name, table in ranked.items()},
        "That rank minus GM's": ranked["all five"]
        .sub(ranked["all five"]["GM"], axis=0)
        .apply(format_interval),
    }
    table = pd.DataFrame(columns).reindex(methods)
    table.loc["GM", "That rank minus GM's"] = ""
    with np.errstate(invalid="ignore", divide="ignore"):  # every rank may be tied
        tests = {
            f"Rank by {name}": friedmanchisquare(*ranks.to_numpy().T).pvalue for name, ranks in ranked.items()
        }
    table.loc["Friedman p"] = pd.Series(tests).map(lambda p: format_number(p, 3))
    return table.fillna("").rename_axis("Objective")


def report_objectives(study: Study, name: str, runs: pd.DataFrame, with_paper: bool) -> None:
    """`runs` has a row per dataset, run and objective, with the winner's test `ba` and `di`."""
    runs = runs.assign(method=runs["objective"].map(OBJECTIVES))
    methods = [code for code in OBJECTIVES.values() if code in set(runs["method"])]
    summary = summarize_results(runs)
    if not with_paper:
        summary[["ba_paper", "di_paper"]] = np.nan
    study.publish_table(name, compare_with_paper(summary, study.datasets, methods, runs["run"].nunique()))
    plots.save_figure(
        study, name, plots.plot_by_dataset(summary, study.datasets, plots.assign_styles(methods), names=NAMES)
    )
    complete = runs[runs.groupby(["dataset", "run"])["method"].transform("size") == len(methods)]
    study.publish_table(f"{name}_ranks", _summarize_ranks(complete, methods))
