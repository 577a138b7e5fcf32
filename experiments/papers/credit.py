"""The credit study: five dataset and attribute pairs by eight models, with ORBIS and the search added."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from . import plots
from .credit_models import PAIRS, PUBLISHED_MODELS, fit_model
from .study import Study, main
from .tables import format_number, read_published

SPLITS = 5
MODELS = [*PUBLISHED_MODELS, "ORBIS", "search"]
TITLES = {
    "accuracy": "Accuracy",
    "auc": "AUC",
    "tpr_0": "TPR, group 0",
    "tpr_1": "TPR, group 1",
    "rate_0": "Positive rate, group 0",
    "rate_1": "Positive rate, group 1",
    "dp_diff": "Parity gap",
    "eo_diff": "TPR gap",
    "di": "Disparate impact",
    "ba": "Balanced accuracy",
}
STYLE = plots.assign_styles(MODELS)


def compute(study: Study) -> None:
    pairs, splits = (["synthetic"], 1) if study.quick else (list(PAIRS), SPLITS)
    for name, methods in [("credit", [*PUBLISHED_MODELS, "ORBIS"]), ("credit_search", ["search"])]:
        jobs = [
            {"pair": pair, "method": method, "split": split}
            for split in range(splits)
            for pair in pairs
            for method in methods
        ]
        study.run_jobs(name, jobs, fit_model, shared=study.quick)


def add_gaps(rows: pd.DataFrame) -> pd.DataFrame:
    """Gaps are absolute, as the study defines them; its appendix prints most of them signed."""
    return rows.assign(
        dp_diff=abs(rows["rate_0"] - rows["rate_1"]),
        eo_diff=abs(rows["tpr_0"] - rows["tpr_1"]),
        di=rows["rate_0"] / rows["rate_1"],
    )


def _compare_with_paper(ours: pd.DataFrame, paper: pd.DataFrame) -> pd.DataFrame:
    theirs = paper.reindex_like(ours).map(
        lambda value: "" if np.isnan(value) else f" ({format_number(value, 3)})"
    )
    return (ours.map(format_number, digits=3) + theirs).rename(columns=TITLES)


def _plot_bars(means: pd.DataFrame, spreads: pd.DataFrame, paper: pd.DataFrame, metrics: list[str]) -> Figure:
    """A row of panels for each metric, and a column for each pair. Diamonds are the study's own values."""
    pairs = means.index.unique("pair")
    figure = Figure(figsize=(max(2.4 * len(pairs), 6), 1.75 * len(metrics) + 1), layout="constrained")
    axes = figure.subplots(len(metrics), len(pairs), sharex=True, sharey="row", squeeze=False)
    for (row, column), axis in np.ndenumerate(axes):
        pair, metric = pairs[column], metrics[row]
        heights, models = means.loc[pair, metric], means.loc[pair].index
        axis.bar(
            models,
            heights,
            yerr=spreads.loc[pair, metric],
            color=[_get_bar_color(m) for m in models],
            ecolor="0.3",
        )
        axis.plot(
            models,
            paper.loc[pair, metric].reindex(models),
            "D",
            color="black",
            markersize=3.5,
            label="Published",
        )
        if metric == "di":
            axis.axhline(1, color="0.4", linestyle="--", linewidth=0.8)
        if metric in ("accuracy", "auc"):
            axis.set_ylim(0.5, 1)
        axis.set(title=pair if row == 0 else "", ylabel=TITLES[metric] if column == 0 else "")
        axis.tick_params("x", rotation=90)
        axis.spines[["top", "right"]].set_visible(False)
    plots.label_figure(figure, "", "")
    return figure


def _get_bar_color(model: str) -> str:
    return "0.7" if model in ("LR", "RF") else "#8ec4e6" if model in PUBLISHED_MODELS else "#ee8d8d"


def _plot_tradeoffs(means: pd.DataFrame) -> Figure:
    pairs = means.index.unique("pair")
    figure, axes = plots.create_grid(2 * len(pairs), columns=len(pairs))
    for axis, (gap, pair) in zip(axes, [(g, p) for g in ("dp_diff", "eo_diff") for p in pairs], strict=True):
        for model, row in means.loc[pair].iterrows():
            color, marker = STYLE[model]
            axis.plot(row["auc"], row[gap], marker, color=color, markersize=8, alpha=0.85, label=model)
        axis.set(title=pair if gap == "dp_diff" else "", ylabel=TITLES[gap] if pair == pairs[0] else "")
        axis.set_ylim(bottom=0)
    plots.label_figure(figure, "AUC", "")
    return figure


def _plot_heatmap(overall: pd.DataFrame) -> Figure:
    normalized_scores = (overall - overall.min()) / (overall.max() - overall.min())
    normalized_scores[["dp_diff", "eo_diff"]] = 1 - normalized_scores[["dp_diff", "eo_diff"]]
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axis = figure.subplots()
    axis.imshow(normalized_scores, cmap="Greens", vmin=0, vmax=1.7, aspect="auto")
    for (row, column), value in np.ndenumerate(overall.to_numpy()):
        axis.text(column, row, f"{value:.3f}", ha="center", va="center")
    axis.set_xticks(range(overall.shape[1]), [TITLES[metric] for metric in overall])
    axis.set_yticks(range(len(overall)), overall.index)
    axis.set_title("Means over the real pairs; darker is better within a column", fontsize=11)
    return figure


def report(study: Study) -> None:
    rows = add_gaps(study.read_results("credit", "credit_search"))
    grouped = rows.groupby(["pair", "method"])[list(TITLES)]
    order = [(pair, model) for pair in PAIRS for model in MODELS if (pair, model) in grouped.groups]
    means, spreads = grouped.mean().loc[order], grouped.std().loc[order].fillna(0)
    paper = add_gaps(read_published("credit")).set_index(["pair", "method"]).reindex_like(means)
    study.publish_table("credit_appendix", _compare_with_paper(means, paper).rename_axis(["Pair", "Model"]))

    # The study's synthetic table is not ours, so it stays out of the means and the plots.
    paper[paper.index.get_level_values("pair") == "synthetic"] = np.nan
    real = [pair for pair in PAIRS if pair != "synthetic" or study.quick]
    overall, paper_overall = (
        table.query("pair in @real", local_dict={"real": real})
        .groupby("method", sort=False)[["accuracy", "auc", "ba", "dp_diff", "eo_diff"]]
        .mean(skipna=False)
        for table in (means, paper)
    )
    splits = grouped.size().groupby("method").min()
    study.publish_table(
        "credit", _compare_with_paper(overall, paper_overall).assign(Splits=splits).rename_axis("Model")
    )
    plots.save_figure(study, "credit_summary", _plot_heatmap(overall))
    plots.save_figure(study, "credit_tradeoffs", _plot_tradeoffs(means))
    plots.save_figure(
        study, "credit_metrics", _plot_bars(means, spreads, paper, ["accuracy", "di", "dp_diff", "eo_diff"])
    )
    plots.save_figure(study, "credit_tpr", _plot_bars(means, spreads, paper, ["tpr_0", "tpr_1"]))


if __name__ == "__main__":
    main(__doc__, compute, report)
