"""Summary tables of the recorded results."""

import pandas as pd

from ..margins import compute_pass_mask, format_count, format_difference, pair_runs, select_nearest_margin

MODELS = ["search", "weighted", "oxonfair", "reweighing", "unmitigated", "group_thresholds"]


def _is_rate_within_tolerance(rows):
    return (rows.favorable_rate / rows.rate - 1).abs() <= 0.1


def _build_overview_table(results):
    summaries = {}
    for rate, rows in results.groupby("rate"):
        by_model = dict(list(rows.groupby("model")))
        for model in filter(by_model.__contains__, MODELS):
            theirs = select_nearest_margin(by_model[model], by_model["search"], "precision")
            ours, theirs = pair_runs(by_model["search"], theirs, ["dataset", "sample"])
            summaries[f"{rate:.0%}", model] = {
                "margin": "" if theirs.margin.isna().all() else f"{theirs.margin.iloc[0]:g}",
                "rate within a tenth": format_count(_is_rate_within_tolerance(theirs)),
                "mean rate": theirs.favorable_rate.mean(),
                "ratio at least 0.8": format_count(compute_pass_mask(theirs)),
                "precision": theirs.precision.mean(),
                "the search's lead": ""
                if model == "search"
                else format_difference(ours.precision, theirs.precision),
            }
    return pd.DataFrame.from_dict(summaries, orient="index").rename_axis(["rate", "model"])


def _build_dataset_table(ours):
    def format_cell(rows):
        rates = f"{rows.favorable_rate.min():.1%} to {rows.favorable_rate.max():.1%}"
        return f"{rates}; {rows.precision.mean():.3f} ({compute_pass_mask(rows).sum()}/{len(rows)})"

    return ours.groupby(["dataset", "rate"]).apply(format_cell).unstack().rename(columns="{:.0%}".format)


def build_tables(results):
    """Return the tables, keyed by marker name."""
    if results.empty or "search" not in set(results.model):
        return {}
    return {
        "places": _build_overview_table(results),
        "places_by_dataset": _build_dataset_table(results[results.model == "search"]),
    }
