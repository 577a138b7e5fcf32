"""Summary tables of the recorded results."""

from pathlib import Path

import numpy as np
import pandas as pd

from lale_orbis.metrics.blends import geometric

BLIND = ["unmitigated", "exponentiated_gradient", "oxonfair", "oxonfair_soft", "search"]
PAPER_BLENDS = ["AM", "GM", "HM", "HT", "ST"]


def _format_cell(rows):
    return f"{rows.balanced_accuracy.mean():.3f} ({(rows.disparate_impact >= 0.8).sum()}/{len(rows)})"


def _build_dataset_table(results, models):
    """Mean balanced accuracy, and on how many splits the test ratio was at least 0.8."""
    rows = results[results.model.isin(models)]
    # Only splits that every model has, in case a run is not finished.
    rows = rows[rows.groupby(["dataset", "split"]).model.transform("size") == rows.model.nunique()]
    rows = pd.concat([rows, rows.assign(dataset="**all**")])
    table = rows.groupby(["dataset", "model"], sort=False).apply(_format_cell).unstack(sort=False)
    return table[[model for model in models if model in table]]


def _compare_with_paper(rows):
    paper = pd.read_csv(Path(__file__).parents[1] / "papers" / "published" / "orbis.csv")
    paper = paper[paper.method.isin(PAPER_BLENDS)]
    rows = rows.assign(geometric=geometric(rows.balanced_accuracy, rows.disparate_impact))
    table = rows.groupby("dataset")[["balanced_accuracy", "disparate_impact", "geometric"]].mean()
    table["paper's best"] = geometric(paper.ba, paper.di).groupby(paper.dataset).max()
    return table.assign(beaten=np.where(table.geometric > table["paper's best"], "yes", "no"))


def _build_already_fair_table(results):
    """Splits on which the unmitigated model's own out-of-fold bound meets the threshold."""
    by_model = results.pivot_table(["balanced_accuracy", "bound"], ["dataset", "split"], "model")
    accuracy = by_model.balanced_accuracy[by_model.bound.unmitigated >= 0.8]
    accuracy_loss = (accuracy.unmitigated - accuracy.search).rename("given up")
    return accuracy_loss.groupby("dataset").agg(**{"splits": "size", "mean given up": "mean", "most": "max"})


def _build_verdict_table(rows):
    passed = (rows.disparate_impact >= 0.8).groupby(rows.verdict)
    return passed.agg(**{"splits": "size", "test ratio at least 0.8": "sum"})


def build_tables(results):
    """Return the tables that have results, keyed by marker name."""

    def select_model(model):
        return results[results.model == model]

    measures = ["balanced_accuracy", "disparate_impact", "worst_ratio"]
    sections = {
        "blind": (BLIND, lambda: _build_dataset_table(results, BLIND)),
        "ceiling": (["group_thresholds"], lambda: _build_dataset_table(results, ["group_thresholds"])),
        "verdicts": (["search"], lambda: _build_verdict_table(select_model("search"))),
        "already_fair": (["search"], lambda: _build_already_fair_table(results)),
        "all_attributes": (
            ["all_attributes"],
            lambda: select_model("all_attributes").groupby("dataset")[measures].agg(["mean", "min"]),
        ),
        "geometric": (["geometric"], lambda: _compare_with_paper(select_model("geometric"))),
    }
    return {
        name: table()
        for name, (required_models, table) in sections.items()
        if results.model.isin(required_models).any()
    }
