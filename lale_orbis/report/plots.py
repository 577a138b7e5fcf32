"""The charts of an audit, a search, its evaluation, `compare` and the blend study, and their plots."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ..auditing.result import Audit
from ..fairness.goal import Goal
from ..groups import MIN_DISCLOSURE_COUNT
from .charts import (
    BLACK,
    BLUE,
    GREY,
    MARKERS,
    RED,
    SERIES_COLORS,
    YELLOW,
    Axis,
    Chart,
    create_plot,
    wrap_label,
)
from .formatting import BLEND_METRIC_TITLES, MODEL_TITLES, get_unfair_bounds, rank_methods

if TYPE_CHECKING:
    from ..search.estimator import OrbisSearch
    from .results import SearchResults

MAX_RATE_GROUPS, MAX_CALIBRATION_GROUPS = 16, 8
_MAX_SEGMENTS, _MAX_FULL_SIZE_MARKERS = 30, 60

type Audits = Audit | Mapping[str, Audit]


def build_fairness_chart(audits: Audits) -> Chart:
    """Plot the estimate and interval of each comparison that the verdict covers, against the requirement.

    Parameters
    ----------
    audits : Audit or mapping of str to Audit
        One audit, or several of the same rows by name, such as `{"Before": ..., "After": ...}`.
    """
    series = list(_iterate_series(audits))
    titles = [comparison.title for comparison in series[-1][1].evidence.guarded_results]
    chart = Chart(Axis(), Axis.from_labels(titles), row_height=16 + 6 * len(series))
    for name, result, offset, color in series:
        by_title = {row.title: (row.low, row.estimate, row.high) for row in result.evidence.results}
        low, estimate, high = np.array([by_title[title] for title in titles]).T
        chart.add_intervals(np.arange(len(titles)) + offset, low, high, color)
        chart.add_line(estimate, np.arange(len(titles)) + offset, color, name, line="", marker="o")
    chart.add_requirement(result.goal, np.concatenate([line.x for line in chart.lines]))
    return chart


def build_rates_chart(audits: Audits, *, kind: str = "attribute", max_groups: int = MAX_RATE_GROUPS) -> Chart:
    """Plot each group's favorable rate with its interval.

    Parameters
    ----------
    audits : Audit or mapping of str to Audit
        One audit, or several of the same rows by name.
    kind : {"attribute", "intersection"}, default="attribute"
        Whether to plot the groups of each attribute, or their intersections.
    max_groups : int, default=16
        If there are more groups, those with the lowest and the highest rates are plotted.
    """
    series = list(_iterate_series(audits))
    groups = series[-1][1].disclosed_groups.query("kind == @kind")
    if len(groups) > max_groups and groups.judged.any():
        groups = groups[groups.judged]
    rates = groups.groupby("comparison", sort=False).favorable_rate
    ranks_from_end = np.minimum(rates.rank(method="first"), rates.rank(method="first", ascending=False))
    groups = groups.assign(comparison_index=rates.ngroup()).loc[ranks_from_end.nsmallest(max_groups).index]
    groups = groups.sort_values(["comparison_index", "favorable_rate"], ascending=[True, False])

    chart = Chart(Axis("Favorable rate", percent=True), Axis.from_labels(groups.group))
    chart.row_height = 16 + 6 * len(series)
    for name, result, offset, color in series:
        rows, positions = result.by_group.loc[groups.index], np.arange(len(groups)) + offset
        chart.add_bars(
            positions, rows.favorable_rate, 0.66 / len(series), color, name if series[1:] else None
        )
        chart.add_intervals(positions, rows.rate_low, rows.rate_high, BLACK, width=1)
    return chart


def _iterate_series(audits: Audits) -> Iterator[tuple[str, Audit, float, str]]:
    """Yield each audit's name, the audit, its vertical offset and its color. The last is highlighted."""
    by_name = {"Estimate and interval": audits} if isinstance(audits, Audit) else audits
    colors = [*np.resize([GREY, *SERIES_COLORS[1:]], len(by_name) - 1).tolist(), BLUE]
    for index, (name, result) in enumerate(by_name.items()):
        yield name, result, (index - (len(by_name) - 1) / 2) * 0.7 / len(by_name), colors[index]


def build_monitoring_chart(result: Audit) -> Chart:
    """Plot the worst ratio or gap of each period or segment, with alarms in red.

    Parameters
    ----------
    result : Audit
        The result of `audit` with `by`. Of more than 30 segments, those with an alarm and the least fair
        are plotted.
    """
    if result.monitoring is None:
        raise ValueError("This audit has no segments or periods. Pass `by` to audit.")
    table, is_time_series = result.monitoring.table, result.monitoring.every is not None
    if not is_time_series:
        order = np.lexsort([result.goal.constraint.to_fairness(table.estimate), ~table.alarm])
        table = table.iloc[np.sort(order[:_MAX_SEGMENTS])]
    segments, is_dense = Axis.from_labels(table.segment), len(table) > _MAX_FULL_SIZE_MARKERS
    chart = Chart(segments, Axis()) if is_time_series else Chart(Axis(), segments)
    for is_alarm, rows in table.reset_index(drop=True).groupby("alarm"):
        color, marker, label = (RED, "D", "Alarm") if is_alarm else (BLUE, "o", "No alarm")
        chart.add_intervals(rows.index, rows.low, rows.high, color, 0.5 if is_dense else 2, is_time_series)
        x, y = (rows.index, rows.estimate) if is_time_series else (rows.estimate, rows.index)
        chart.add_line(x, y, color, label, line="", marker=marker, size=2 if is_dense else 6)
    chart.add_requirement(result.goal, [*table.low, *table.high], "y" if is_time_series else "x")
    return chart


def build_calibration_chart(calibration: pd.DataFrame, *, max_groups: int = MAX_CALIBRATION_GROUPS) -> Chart:
    """Plot each group's observed rate of the favorable outcome against the predicted probability.

    Parameters
    ----------
    calibration : DataFrame
        The `calibration` of an `Evaluation`.
    max_groups : int, default=8
        How many of the largest groups to plot.
    """
    bins = calibration[calibration.bin > 0].dropna(subset=["predicted", "observed"])
    limits = 0, min(1.05 * bins[["predicted", "observed"]].to_numpy().max(initial=0.01), 1)
    x_title = "Predicted probability of the favorable outcome"
    chart = Chart(Axis(x_title, limits, percent=True), Axis("Observed", limits, percent=True))
    chart.add_line(limits, limits, GREY, line="--", width=1)
    for index, group in enumerate(bins.groupby("group", sort=False).people.sum().nlargest(max_groups).index):
        rows, color = bins[bins.group == group], SERIES_COLORS[index % len(SERIES_COLORS)]
        marker = MARKERS[index % len(MARKERS)]
        chart.add_line(rows.predicted, rows.observed, color, wrap_label(group), marker=marker, size=4)
    return chart


def build_frontier_chart(search: OrbisSearch) -> Chart:
    """Plot performance against fairness: the trials, the Pareto front, its confidence bounds and the winner.

    Parameters
    ----------
    search : OrbisSearch
        A fitted search.
    """
    from ..decisions.candidates import find_pareto_front  # an audit does not need that package

    goal, frontier, best = search.cross_validated_.goal, search.frontier_, search.best_
    chart, to_measure = Chart(Axis(), Axis(goal.performance.title), height=215), goal.constraint.to_measure
    trials = search.trials_.dropna(subset="performance").drop_duplicates("trial", keep="last")
    chart.add_line(to_measure(trials.fairness), trials.performance, GREY, "Trials", line="", marker="o")
    for column, line, label in ("fairness", "-", "Best trade-offs"), ("bound", ":", "Their bounds"):
        front = frontier.iloc[find_pareto_front(frontier.performance.to_numpy(), frontier[column].to_numpy())]
        chart.add_line(to_measure(front[column]), front.performance, BLUE, label, line)
    chart.add_intervals([best.performance], [to_measure(best.bound)], [to_measure(best.fairness)], BLUE)
    for role, marker, size, color in ("unmitigated", "s", 8, BLACK), ("winner", "*", 16, BLUE):
        if len(rows := frontier[frontier[role]]):
            chart.add_line(
                to_measure(rows.fairness), rows.performance, color, MODEL_TITLES[role], "", marker, size
            )
    chart.add_requirement(goal, np.concatenate([line.x for line in chart.lines]))

    # Clip the trials with very low performance, which would compress the range around the winner.
    highest = max(trials.performance.max(), frontier.performance.max())
    clip_level = best.performance - max(2 * (highest - best.performance), 0.03)
    lowest = min(max(trials.performance.min(), clip_level), best.performance)
    margin = max(0.12 * (highest - lowest), 0.01)
    chart.y.limits = lowest - margin, highest + margin
    return chart


def build_comparison_chart(table: pd.DataFrame, *, threshold: float = 0.8) -> Chart:
    """Plot each method's balanced accuracy against its disparate impact.

    Parameters
    ----------
    table : DataFrame
        The result of `compare`. The points are numbered by verdict, then by balanced accuracy.
    threshold : float, default=0.8
        The required disparate impact.
    """
    chart, methods = Chart(Axis(), Axis("Balanced accuracy"), height=270), rank_methods(table)
    x, y, is_search = methods.disparate_impact, methods.balanced_accuracy, methods.method == "search"
    is_restricted = (methods.reads_protected | methods.randomized) & ~is_search
    chart.add_intervals(y, methods.bound, x, GREY, width=0.8)
    for mask, marker, color, label in [
        (is_restricted, "s", GREY, "Reads protected columns, or random"),
        (~is_restricted & ~is_search, "o", BLACK, "Other methods"),
        (is_search, "o", BLUE, "OrbisSearch"),
    ]:
        if mask.any():
            chart.add_line(x[mask], y[mask], color, label, line="", marker=marker, size=7)
    chart.add_requirement(Goal.from_parameters({"threshold": threshold}), [*methods.bound, *x])
    chart.resolve_limits()

    # Number each point at the offset that is furthest from the other points and numbers. Points are complex.
    centers = 2 * chart.height * chart.x.convert_to_fractions(
        x
    ) + 1j * chart.height * chart.y.convert_to_fractions(y)
    offsets, occupied = 12 * np.exp(2j * np.pi * np.arange(8) / 8), centers
    for index, center in enumerate(centers):
        offset = offsets[abs((center + offsets)[:, None] - occupied).min(axis=1).round(3).argmax()]
        occupied = np.append(occupied, center + offset)
        chart.texts.append((x.iloc[index], y.iloc[index], str(index + 1), (offset.real, offset.imag)))
    return chart


def build_cutoffs_chart(evaluation: SearchResults) -> Chart:
    """Plot the worst held-out ratio or gap against the selection rate, for every cut-off of the score.

    Parameters
    ----------
    evaluation : Evaluation
        The result of `evaluate`.
    """
    table = evaluation.cutoffs
    chart = Chart(Axis("Share selected, from the highest score down", (0, 1), percent=True), Axis(), 160)
    chart.add_line(table.favorable_rate, table.estimate, BLUE, "Estimate")
    chart.add_line(table.favorable_rate, table.bound, BLUE, "No worse than", ":")
    chart.add_reference(evaluation.selection_rate, "x", BLACK, "The model's own cut-off")
    chart.add_requirement(evaluation.goal, table.bound, "y")
    return chart


def build_periods_chart(evaluation: SearchResults) -> Chart:
    """Plot the worst ratio or gap of each period, with a line to its confidence bound.

    Parameters
    ----------
    evaluation : Evaluation
        The result of `evaluate`, for a search with `time`.
    """
    if evaluation.by_period is None:
        raise ValueError("This evaluation has no periods. Pass time to the search and to evaluate.")
    periods = evaluation.by_period.reset_index(drop=True)
    bounds = get_unfair_bounds(evaluation.goal, periods)
    chart = Chart(Axis(), Axis.from_labels(periods.period), row_height=19)
    for is_held_out, rows in periods.groupby("held_out"):
        color, label = (BLUE, "Held out") if is_held_out else (GREY, "Cross-validated")
        chart.add_intervals(rows.index, bounds[rows.index], rows.estimate, color)
        chart.add_line(rows.estimate, rows.index, color, label, line="", marker="o")
    chart.add_requirement(evaluation.goal, bounds)
    return chart


def build_sizes_chart(sizes: pd.DataFrame, *, max_groups: int = 8) -> Chart:
    """Plot the training rows of each group and class, before and after the repair.

    Parameters
    ----------
    sizes : DataFrame
        The `sizes_` of a fitted sampler or classifier.
    max_groups : int, default=8
        How many of the largest groups to plot.
    """
    classes, totals = sizes.index.unique("class"), sizes.old.groupby(level="group", sort=False).sum()
    largest_groups = totals[totals >= MIN_DISCLOSURE_COUNT].nlargest(max_groups).index
    groups, height = totals.index[totals.index.isin(largest_groups)], 0.76 / len(classes)
    x_axis = Axis("Training rows", (0, 1.35 * sizes.to_numpy().max(initial=1)))
    chart = Chart(x_axis, Axis.from_labels(groups), row_height=16 * len(classes))
    colors = [*np.resize([GREY, *SERIES_COLORS[2:]], len(classes) - 1).tolist(), BLUE]
    for index, label in enumerate(classes):
        counts = sizes.xs(label, level="class").loc[groups, ["old", "new"]]
        positions = np.arange(len(groups)) + (index + 0.5) * height - 0.38
        texts = [" → ".join(dict.fromkeys(map("{:,.0f}".format, pair))) for pair in counts.to_numpy()]
        added_label = "Added by repair" if not index and (sizes.new > sizes.old).any() else None
        chart.add_bars(positions, counts.new, 0.92 * height, YELLOW, added_label, texts)
        chart.add_bars(positions, counts.old, 0.92 * height, colors[index], f"Real rows, {label}")
    return chart


def build_reliance_chart(reliance: pd.Series, *, max_columns: int = 10) -> Chart:
    """Plot the fraction of decisions that change when each column is permuted.

    Parameters
    ----------
    reliance : Series
        The `reliance` of an `Evaluation`.
    max_columns : int, default=10
        How many of the most important columns to plot.
    """
    largest, title = reliance.nlargest(max_columns), "Decisions that change when the column is shuffled"
    chart = Chart(Axis(title, percent=True), Axis.from_labels(largest.index), row_height=16)
    chart.add_bars(range(len(largest)), largest, 0.66, BLUE, texts=map("{:.1%}".format, largest))
    return chart


def build_blend_study_chart(results: pd.DataFrame, *, threshold: float = 0.8) -> Chart:
    """Plot each blend's mean held-out scores, with error bars of one standard deviation.

    Parameters
    ----------
    results : DataFrame
        The result of `run_blend_study`.
    threshold : float, default=0.8
        The disparate impact to mark with a dashed line.
    """
    y_title, x_title = BLEND_METRIC_TITLES.values()
    y_limits = (
        min(0.5, results.balanced_accuracy.min()) - 0.03,
        min(results.balanced_accuracy.max() + 0.1, 1.03),
    )
    chart = Chart(Axis(x_title, (-0.03, 1.05)), Axis(y_title, y_limits))
    blends = results.groupby("blend", sort=False)[list(BLEND_METRIC_TITLES)]
    for index, (blend, scores) in enumerate(blends):
        (y, x), (y_error, x_error), color = scores.mean(), scores.std().fillna(0), SERIES_COLORS[index]
        # Blends often select the same trial, so each marker is smaller than the one beneath it.
        chart.add_line([x], [y], color, blend, line="", marker=MARKERS[index], size=18 * 0.68**index)
        chart.add_intervals([y], [x - x_error], [x + x_error], color, width=1)
        chart.add_intervals([x], [y - y_error], [y + y_error], color, width=1, is_vertical=True)
    chart.add_reference(threshold, "x", RED)
    return chart


plot_frontier = create_plot(build_frontier_chart)
plot_comparison = create_plot(build_comparison_chart)
plot_cutoffs = create_plot(build_cutoffs_chart)
plot_periods = create_plot(build_periods_chart)
plot_sizes = create_plot(build_sizes_chart)
plot_reliance = create_plot(build_reliance_chart)
plot_blend_study = create_plot(build_blend_study_chart)
plot_fairness = create_plot(build_fairness_chart)
plot_rates = create_plot(build_rates_chart)
plot_monitoring = create_plot(build_monitoring_chart)
plot_calibration = create_plot(build_calibration_chart)
