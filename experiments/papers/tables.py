"""Results as Markdown tables, beside the published figures."""

import re

import numpy as np
import pandas as pd

from .study import PAPERS_DIRECTORY

METRICS = ["ba", "di", "spd", "eod", "aod"]
# A clear difference is larger than this, and than two standard deviations (ours or the paper's).
MIN_CLEAR_DIFFERENCE = {"ba": 0.03, "di": 0.05}


def read_published(name: str) -> pd.DataFrame:
    return pd.read_csv(PAPERS_DIRECTORY / "published" / f"{name}.csv")


def summarize_results(rows: pd.DataFrame) -> pd.DataFrame:
    """Per dataset and method: means, standard deviations (`_sd`), the paper's (`_paper`), and failures."""
    keys, metrics = ["dataset", "method"], rows.columns.intersection(METRICS)
    grouped = rows.groupby(keys)
    ours = grouped[metrics].mean().join(grouped[metrics].std().add_suffix("_sd"))
    ours["n"] = grouped["ba"].count()
    ours["problem"] = (
        rows[rows["status"] != "ok"].groupby(keys)["status"].first() if "status" in rows else None
    )
    return ours.join(read_published("orbis").set_index(keys).add_suffix("_paper"))


def format_number(value: float, digits: int = 2) -> str:
    return "?" if np.isnan(value) else re.sub(r"^(-?)0\.", r"\1.", f"{value:z.{digits}f}")


def differs_clearly(cell: pd.Series, metric: str) -> bool:
    noise = 2 * np.nanmax([cell[f"{metric}_sd"], cell[f"{metric}_sd_paper"], 0])
    return abs(cell[metric] - cell[f"{metric}_paper"]) > max(MIN_CLEAR_DIFFERENCE[metric], noise)


def compare_with_paper(
    summary: pd.DataFrame, datasets: list[str], methods: list[str], fold_count: int
) -> pd.DataFrame:
    """Format "BA / DI" above the paper's, with clear differences in bold; `fold_count` is the total."""

    def format_cell(dataset: str, method: str) -> str:
        if (dataset, method) not in summary.index:
            return "not run"
        cell = summary.loc[dataset, method]
        ours = " / ".join(
            f"**{format_number(cell[m])}**" if differs_clearly(cell, m) else format_number(cell[m])
            for m in MIN_CLEAR_DIFFERENCE
        )
        if cell["n"] == 0:
            ours = cell["problem"]
        elif cell["n"] < fold_count:
            ours += f" [{cell['n']}]"
        if cell[["ba_paper", "di_paper"]].isna().all():
            return ours
        return f"{ours}<br>({format_number(cell['ba_paper'])} / {format_number(cell['di_paper'])})"

    cells = [[format_cell(dataset, method) for method in methods] for dataset in datasets]
    return pd.DataFrame(cells, index=pd.Index(datasets, name="Dataset"), columns=methods)
