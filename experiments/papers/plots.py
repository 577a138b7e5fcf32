"""The paper's scatter plots, and how every figure is saved."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure
from PIL import Image

from .study import Study
from .tables import read_published

AXIS_NAMES = {
    "di": "Symmetric disparate impact",
    "spd": "Statistical parity difference",
    "eod": "Equal opportunity difference",
    "aod": "Average odds difference",
}
_COLORS = [
    *("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#8c564b", "#7b52ab"),
    *("#a6a600", "#004d40", "#ff9896", "#1a237e", "#66c2a5", "#b15928"),
]
_MARKERS = "os^Dv<>phPXd8"
_FIXED = {"DU": ("0.6", "x"), "LR": ("black", "+"), "RF": ("0.5", "x"), "OR100(LR)": ("#d62728", "*")}
_FIXED["ORBIS"] = _FIXED["CO"] = _FIXED["OR100(LR)"]

# Blends often pick the same trial, so their markers are hollow and fit inside one another.
_HOLLOW_MARKERS = {
    blend: {"markersize": size, "markerfacecolor": "none", "markeredgewidth": 1.3}
    for blend, size in {"AM": 17, "GM": 11, "HM": 9, "HT": 6, "ST": 4}.items()
}


def assign_styles(methods: Sequence[str]) -> dict[str, tuple[Any, str]]:
    """A color and a marker for each method."""
    others = iter(zip(_COLORS, _MARKERS, strict=True))
    return {method: _FIXED.get(method) or next(others) for method in methods}


def assign_level_styles(learner: str, levels: Sequence[int]) -> dict[str, tuple[Any, str]]:
    shades = {f"OR{level}({learner})": (colormaps["plasma_r"](0.15 + level / 125), "o") for level in levels}
    return {"DU": _FIXED["DU"], learner: _FIXED["LR"]} | shades


def create_grid(n_panels: int, columns: int = 4) -> tuple[Figure, list[Any]]:
    columns = min(columns, n_panels)
    rows = -(-n_panels // columns)
    figure = Figure(figsize=(max(2.9 * columns, 7), 2.5 * rows + 1), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False).ravel()
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
        axis.tick_params(labelsize=8)
    return figure, list(axes)


def draw_scatter(axis: Any, summary: pd.DataFrame, dataset: str, style: dict, metric: str = "di") -> None:
    """Means with bars of one standard deviation. Dashed is the target, and dotted the labels' own ratio."""
    axis.axvline(0.8 if metric == "di" else 0, color="0.4", linestyle="--", linewidth=0.8)
    if metric == "di":
        axis.set_xlim(-0.03, 1.05)
        for ratio in read_published("datasets").query("dataset == @dataset")["di"]:
            axis.axvline(min(ratio, 1 / ratio), color="0.4", linestyle=":", linewidth=0.8)
    drawn = False
    for method, (color, marker) in style.items():
        if (dataset, method) in summary.index and (cell := summary.loc[dataset, method])["n"]:
            x, y, bars = cell[metric], cell["ba"], (cell["ba_sd"], cell[f"{metric}_sd"])
            axis.errorbar(x, y, *np.nan_to_num(bars), fmt="none", color=color, linewidth=0.8, alpha=0.5)
            marker_style = _HOLLOW_MARKERS.get(method, {"markersize": 11 if marker == "*" else 6})
            axis.plot(x, y, marker, color=color, alpha=0.85, label=method, **marker_style)
            drawn = drawn or method != "DU"
    low, high = axis.get_ylim()
    if high - low < 0.1:  # a narrower range would magnify noise
        axis.set_ylim((low + high) / 2 - 0.05, (low + high) / 2 + 0.05)
    if not drawn:
        axis.text(
            0.4, 0.7, "not run", transform=axis.transAxes, ha="center", color="0.4", backgroundcolor="white"
        )


def label_figure(figure: Figure, x: str, y: str, names: dict[str, str] | None = None) -> None:
    """Name the axes once, and put one legend above all panels."""
    handles = {}
    for axis in figure.axes:
        lines, methods = axis.get_legend_handles_labels()
        handles |= dict(zip(methods, lines, strict=True))
    texts = [(names or {}).get(method, method) for method in handles]
    columns = len(handles) if sum(map(len, texts)) < 90 else 4
    figure.legend(
        handles.values(), texts, loc="outside upper center", ncols=columns, frameon=False, fontsize=9
    )
    figure.supxlabel(x, fontsize=11)
    figure.supylabel(y, fontsize=11)


def plot_by_dataset(
    summary: pd.DataFrame, datasets: list[str], style: dict, metric: str = "di", names: dict | None = None
) -> Figure:
    figure, axes = create_grid(len(datasets))
    for axis, dataset in zip(axes, datasets, strict=False):
        draw_scatter(axis, summary, dataset, style, metric)
        axis.set_title(dataset, fontsize=10)
    label_figure(figure, AXIS_NAMES[metric], "Balanced accuracy", names)
    return figure


def save_figure(study: Study, name: str, figure: Figure) -> None:
    """A PNG with a palette, which is a third of the size."""
    drawn = io.BytesIO()
    figure.savefig(drawn, dpi=90)
    Image.open(drawn).convert("RGB").quantize(255).save(
        study.get_path("figures", f"{name}.png"), optimize=True
    )
