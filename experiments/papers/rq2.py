"""RQ2 (Figure 5, Table 4): ORBIS beside AIF360's bias mitigators, and Fairlearn's as added rows."""

import pandas as pd

from . import plots
from .cells import FOLDS, NAMES, ORBIS, compute_cells
from .study import Study, main
from .tables import compare_with_paper, summarize_results

SHARED_WITH_RQ1 = ["DU", "LR", ORBIS]
AIF360 = ["AD", "CE", "DI", "EO", "GF", "LF", "MF", "PR", "RO"]
FAIRLEARN = ["EG-DP", "EG-EO", "TO-DP", "TO-EO"]


def compute(study: Study) -> None:
    compute_cells(study, "rq1", SHARED_WITH_RQ1)
    compute_cells(study, "rq2", ["EO", "TO-DP"] if study.quick else AIF360 + FAIRLEARN, by_fold=True)


def _count_pareto_fronts(summary: pd.DataFrame, methods: list[str]) -> pd.DataFrame:
    """How often each of the paper's methods is on a dataset's Pareto front, by means at two decimals."""
    counts = {}
    for title, columns in {"Here": ["ba", "di"], "Paper, same cells": ["ba_paper", "di_paper"]}.items():
        points = summary[summary["n"] > 0].query("method in @methods")[columns].dropna().round(2)
        on_front = points.groupby("dataset", group_keys=False).apply(find_undominated).sum(axis=1)
        counts[title] = on_front.groupby("method").agg(lambda flags: f"{flags.sum()} of {len(flags)}")
    return pd.DataFrame(counts).reindex(methods[1:]).fillna("not run").T.rename_axis("On the Pareto front")


def find_undominated(points: pd.DataFrame) -> pd.DataFrame:
    values = points.to_numpy()
    is_dominated = [((values >= point).all(axis=1) & (values > point).any(axis=1)).any() for point in values]
    return ~pd.DataFrame(is_dominated, points.index)


def report(study: Study) -> None:
    rows = study.read_results("rq1", "rq2")
    summary = summarize_results(rows)
    study.publish_table("rq2", compare_with_paper(summary, study.datasets, AIF360, FOLDS))
    study.publish_table("rq2_fairlearn", compare_with_paper(summary, study.datasets, FAIRLEARN, FOLDS))
    if not study.quick:
        study.publish_table("rq2_fronts", _count_pareto_fronts(summary, SHARED_WITH_RQ1 + AIF360))
    for name, methods in {"rq2": AIF360, "rq2_fairlearn": FAIRLEARN}.items():
        style = plots.assign_styles(SHARED_WITH_RQ1 + methods)
        plots.save_figure(study, name, plots.plot_by_dataset(summary, study.datasets, style, names=NAMES))


if __name__ == "__main__":
    main(__doc__, compute, report)
