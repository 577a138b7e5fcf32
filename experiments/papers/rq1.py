"""RQ1 (Figures 4 and 7 to 9, Table 3): imbalance mitigators before logistic regression."""

import pandas as pd

from . import plots
from .cells import FOLDS, NAMES, ORBIS, compute_cells
from .study import Study, main
from .tables import compare_with_paper, format_number, summarize_results

METHODS = ["DU", "LR", ORBIS, "SM", "FO", "FS", "US", "RW"]


def compute(study: Study) -> None:
    compute_cells(study, "rq1", METHODS)


def is_within_tolerance(summary: pd.DataFrame) -> pd.Series:
    """Whether BA is within 0.02 of the paper's, and DI within 0.05 or two of its standard deviations."""
    ba_gap, di_gap = (abs(summary[metric] - summary[f"{metric}_paper"]) for metric in ("ba", "di"))
    return (ba_gap <= 0.02) & (di_gap <= (2 * summary["di_sd_paper"]).clip(lower=0.05))


def _build_tolerance_table(summary: pd.DataFrame, datasets: list[str]) -> pd.DataFrame:
    table = pd.DataFrame(index=pd.Index(datasets, name="Dataset"))
    close = pd.Series(True, table.index)
    for method in "LR", ORBIS:
        cells = summary.xs(method, level="method").reindex(datasets)
        close &= is_within_tolerance(cells)
        for metric in "ba", "di":
            columns = [metric, f"{metric}_sd", f"{metric}_paper", f"{metric}_sd_paper"]
            texts = cells[columns].map(format_number).itertuples(index=False)
            table[f"{method} {metric.upper()}"] = ["{} ± {}<br>({} ± {})".format(*text) for text in texts]
    table[f"Within tolerance: {close.sum()} of {len(close)}"] = close.map({True: "yes", False: "**no**"})
    return table


def report(study: Study) -> None:
    summary = summarize_results(study.read_results("rq1"))
    study.publish_table("rq1_check", _build_tolerance_table(summary, study.datasets))
    study.publish_table("rq1", compare_with_paper(summary, study.datasets, METHODS[3:], FOLDS))
    for metric in plots.AXIS_NAMES:
        figure = plots.plot_by_dataset(summary, study.datasets, plots.assign_styles(METHODS), metric, NAMES)
        plots.save_figure(study, f"rq1_{metric}", figure)


if __name__ == "__main__":
    main(__doc__, compute, report)
