"""Summary tables of the recorded results."""

import numpy as np
import pandas as pd

from ..margins import compute_pass_mask, format_count, format_difference, pair_runs, select_nearest_margin
from ..samples import MULTI_GROUP_TABLES

SMALL, LARGE = 3_000, 20_000
RUN = ["dataset", "size", "sample"]
PEERS = ["oxonfair", "oxonfair_3_folds", "gradient_logistic", "gradient_lightgbm"]
ABLATIONS = ["threshold_only", "only_smote", "only_weight", "only_parity", "2_trials", "search", "20_trials"]


def _pair_methods(results, method, peer, size):
    """Both methods' rows for the runs that they share. A peer has the margin nearest to our pass rate."""
    ours, theirs = (results[(results.method == name) & (results["size"] == size)] for name in (method, peer))
    if not (ours.empty or theirs.empty):
        theirs = select_nearest_margin(theirs, ours, "balanced_accuracy")
    return pair_runs(ours, theirs, RUN)


def _compute_time_ratio(ours, theirs):
    return float(np.exp(np.log(theirs.cpu_seconds / ours.cpu_seconds).mean()))


def _summarize_pair(ours, theirs):
    return {
        "margin": "" if theirs.margin.isna().all() else f"{theirs.margin.iloc[0]:g}",
        "ratio at least 0.8": format_count(compute_pass_mask(theirs)),
        "balanced accuracy": theirs.balanced_accuracy.mean(),
        "CPU s": f"{theirs.cpu_seconds.mean():.2f}",
        "the search's lead": ""
        if ours.equals(theirs)
        else format_difference(ours.balanced_accuracy, theirs.balanced_accuracy),
        "its time over the search's": f"{_compute_time_ratio(ours, theirs):.2f}",
    }


def _compare_methods(results, methods):
    pairs = {
        (size, name): _pair_methods(results, "search", name, size)
        for size in (SMALL, LARGE)
        for name in methods
    }
    summaries = {key: _summarize_pair(*pair) for key, pair in pairs.items() if len(pair[0])}
    table = pd.DataFrame.from_dict(summaries, orient="index").rename_axis(["rows", "method"])
    return table if table.margin.any() else table.drop(columns="margin")


def _count_winners(results):
    rows = results[results.method.isin(["search", "20_trials"])]
    proposer = np.where(rows.origin == "tpe", "Hyperopt", "the planner")
    counts = (
        rows.assign(**{"proposed by": proposer})
        .groupby(["repair", "learner", "proposed by", "method"])
        .size()
    )
    return counts.unstack(fill_value=0).iloc[:, ::-1]


def _format_cell(rows):
    passed = f"{compute_pass_mask(rows).sum()}/{len(rows)}"
    return f"{rows.balanced_accuracy.mean():.3f} ({passed}), {rows.cpu_seconds.mean():.2f} s"


def _build_dataset_table(results):
    rows = results[results.method.isin(["search", "release", "release_without_parity"])]
    return rows.groupby(["size", "dataset", "method"]).apply(_format_cell).unstack().iloc[:, ::-1]


def _build_margin_table(results):
    return results[results.method.isin(PEERS)].groupby(["margin", "method"]).apply(_format_cell).unstack()


def build_tables(results):
    """Return the tables that have results, keyed by marker name."""
    if results.empty or "search" not in set(results.method):
        return {}
    results = results if "margin" in results else results.assign(margin=np.nan)
    has_many_groups = results.dataset.isin(MULTI_GROUP_TABLES)
    tables = {"accuracy_by_dataset": _build_dataset_table(results), "winners": _count_winners(results)}
    for name, rows, methods in [
        ("accuracy", ~has_many_groups, ["search", "release", *PEERS, "mljar"]),
        ("ablation", ~has_many_groups & (results["size"] == SMALL), ABLATIONS),
        ("many_groups", has_many_groups, ["search", "release", "release_without_parity"]),
    ]:
        if (results[rows].method == "search").any():
            tables[name] = _compare_methods(results[rows], methods)
    return tables | (
        {"accuracy_by_margin": _build_margin_table(results)} if results.margin.notna().any() else {}
    )
