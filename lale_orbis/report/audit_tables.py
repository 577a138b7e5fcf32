"""Build an audit's titled tables, with their formats, legends and charts."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import cycle
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from ..auditing.analyses import MEASURE_TITLES, create_gap_formatter
from ..auditing.drift import MIN_PSI_BY_SHIFT
from ..auditing.impact import get_impact_threshold
from ..auditing.result import Audit
from ..fairness.comparisons import ATTRIBUTE, CORNER
from .charts import BLACK, BLUE, GREY, MARKERS, RED, SERIES_COLORS, Axis, Chart, wrap_label
from .formatting import format_table

_MAX_ROWS, _MAX_SERIES = 16, 6


class CellFormat(NamedTuple):
    """The format of a value, as text and as an Excel number format."""

    format_value: Callable[[Any], str]
    number_format: str = "General"


TEXT, _COUNT = CellFormat(str), CellFormat("{:,.0f}".format, "#,##0")
_NUMBER = CellFormat(lambda value: format(value, ",.0f" if abs(value) >= 999.95 else "#.4g"))
_PERCENT, _RATIO = CellFormat("{:.1%}".format, "0.0%"), CellFormat("{:.3f}".format, "0.000")
_P_VALUE = CellFormat(lambda value: "<0.001" if value < 0.001 else f"{value:.3f}", "0.0000")
_POINTS = CellFormat(lambda value: f"{100 * value:+z.1f}", "+0.0%;-0.0%")
_PERCENT_CHANGE = CellFormat("{:+z.1f}%".format, '+0.0"%";-0.0"%"')


class TableColumn(NamedTuple):
    """A column of an `AuditTable`. Only the workbook shows a column that `is_detail`."""

    title: str
    cell_format: CellFormat = TEXT
    is_detail: bool = False


_COLUMNS = {
    "stage": TableColumn("Stage"),
    "group": TableColumn("Group"),
    "feature": TableColumn("Column"),
    "period": TableColumn("Period"),
    "segment": TableColumn("Segment"),
    "comparison": TableColumn("Comparison", is_detail=True),
    "estimator": TableColumn("Estimate"),
    "people": TableColumn("People", _COUNT),
    "rows": TableColumn("Rows", _COUNT),
    "selected": TableColumn("Selected", _COUNT),
    "selection_rate": TableColumn("Selection rate", _PERCENT),
    "impact_ratio": TableColumn("Impact ratio", _RATIO),
    "against": TableColumn("Compared with", is_detail=True),
    "z": TableColumn("Standard deviations", _RATIO, is_detail=True),
    "p_value": TableColumn("p-value", _P_VALUE),
    "to_parity": TableColumn("More for parity", _COUNT),
    "remark": TableColumn("Remark", is_detail=True),
    "true_positive_rate": TableColumn("True positive rate", _PERCENT),
    "false_positive_rate": TableColumn("False positive rate", _PERCENT),
    "above_median": TableColumn("Above median", _COUNT),
    "below_median": TableColumn("Below median", _COUNT),
    "scoring_rate": TableColumn("Scoring rate", _PERCENT),
    "mean_score": TableColumn("Mean score", _NUMBER),
    "smd": TableColumn("SMD", _RATIO),
    "smd_against": TableColumn("SMD compared with", is_detail=True),
    "smd_p_value": TableColumn("p-value of SMD", _P_VALUE, is_detail=True),
    "low": TableColumn("From", _RATIO),
    "high": TableColumn("To", _RATIO),
    "lowest": TableColumn("Lowest group"),
    "highest": TableColumn("Highest group", is_detail=True),
    "alarm": TableColumn("Alarm"),
    "reason": TableColumn("Reason"),
    "percent_unadjusted": TableColumn("Unadjusted, relative", _PERCENT_CHANGE, is_detail=True),
    "percent_estimate": TableColumn("Adjusted, relative", _PERCENT_CHANGE),
    "percent_low": TableColumn("From, relative", _PERCENT_CHANGE, is_detail=True),
    "percent_high": TableColumn("To, relative", _PERCENT_CHANGE, is_detail=True),
    "auc": TableColumn("AUC", _RATIO),
    "bin": TableColumn("Bin", _COUNT),
    "predicted": TableColumn("Mean score", _NUMBER),
    "psi": TableColumn("PSI", _RATIO),
    "shift": TableColumn("Shift"),
    "accuracy": TableColumn("Accuracy", _RATIO),
    "balanced_accuracy": TableColumn("Balanced accuracy", _RATIO),
    "lowest_rate_change": TableColumn("Lowest group's rate", _POINTS),
    "highest_rate_change": TableColumn("Highest group's rate", _POINTS),
}
_GROUP_COLUMNS = "group comparison estimator people rows"


@dataclass(frozen=True)
class AuditTable:
    """A table that `legend` explains. The text and the page omit its cells if it `is_detail`."""

    title: str
    values: pd.DataFrame
    columns: dict[str, TableColumn]
    legend: str = ""
    charts: list[Chart] = field(default_factory=list)
    is_detail: bool = False

    @classmethod
    def from_text(cls, title: str, values: pd.DataFrame, legend: str = "") -> Self:
        return cls(title, values, {str(name): TableColumn(str(name)) for name in values}, legend)

    def to_text(self) -> pd.DataFrame:
        """Format the cells, without detail columns. An asterisk marks groups that are too small to judge."""
        values = self.values
        if "judged" in values:
            values = values.assign(group=values.group.where(values.judged, values.group + "*"))
        columns = {
            title: ["-" if pd.isna(value) else cell_format.format_value(value) for value in values[name]]
            for name, (title, cell_format, is_detail) in self.columns.items()
            if not is_detail
        }
        return pd.DataFrame(columns)


def _build_table(
    title: str, values: pd.DataFrame, names: str, legend: str, *display: Any, **overrides: TableColumn
) -> AuditTable:
    """Select those of the space-separated `names` that `values` has. `display` are the remaining fields."""
    if "rows" in values and values.rows.equals(values.people):
        values = values.drop(columns="rows")
    if "judged" in values:
        values = values.assign(remark=values.judged.map({True: "", False: "too small to judge"}))
    columns = {name: (_COLUMNS | overrides)[name] for name in names.split() if name in values}
    return AuditTable(title, values, columns, legend, *display)


def _describe_weighting(result: Audit) -> str:
    is_weighted = result.evidence.selection_counts.rows is not None  # stored only if there are weights
    return " Rates and means are weighted; counts are not." if is_weighted else ""


def build_group_tables(result: Audit) -> list[AuditTable]:
    """Build the tables of selection rates, error rates and scoring rates that apply to `result`."""
    tables, threshold = [], f"{get_impact_threshold(result.goal):g}"
    if result.subject != "score":
        legend = (
            f"“Selected” means given the favorable {result.subject}. The impact ratio is a group's selection "
            "rate over the highest that it is compared with, among the groups with at least 2% of the rows, "
            "so a smaller group's can exceed 1. The p-value tests those two rates, with no allowance for the "
            "number of groups. “More” is how many more of the group would have to be selected for a ratio of "
            f"{threshold}, or of 1.{_describe_weighting(result)}"
        )
        names = f"{_GROUP_COLUMNS} selected selection_rate impact_ratio against z p_value"
        names += " to_threshold to_parity remark"
        to_threshold = TableColumn(f"More for {threshold}", _COUNT)
        tables += [_build_table("Selection rates", result.impact, names, legend, to_threshold=to_threshold)]
    if result.has_outcomes:
        legend = (
            "The true positive rate is the share of favorable decisions among people whose true outcome is "
            "favorable. The false positive rate is that share among the others."
        )
        groups = result.disclosed_groups[result.disclosed_groups.kind != CORNER]
        names = f"{_GROUP_COLUMNS} true_positive_rate false_positive_rate"
        tables += [_build_table("Error rates", groups, names, legend)]
    if (rows := result.scored_rows) is not None:
        legend = (
            f"The scoring rate is the share of a group that scores {rows.favorable_side} the overall median, "
            f"{rows.median:.6g}. The impact ratio is that rate over the highest. SMD, the standardized mean "
            "difference, is the group's mean score minus that of the reference group, or else the best, in "
            f"standard deviations of all scores.{_describe_weighting(result)}"
        )
        names = f"{_GROUP_COLUMNS} above_median below_median scoring_rate impact_ratio against p_value"
        names += " mean_score smd smd_against smd_p_value remark"
        tables += [_build_table("Scoring rates", result.scoring, names, legend)]
    return tables


def build_monitoring_tables(result: Audit) -> list[AuditTable]:
    if (monitoring := result.monitoring) is None:
        return []
    values = monitoring.table.assign(alarm=monitoring.table.alarm.map({True: "ALARM", False: ""}))
    is_scored = result.subject == "score"
    pooling = "Periods with too few rows are pooled, and an alarm also weighs the periods before. "
    cutoff = f"Scores are cut at the median of each {monitoring.unit}. " if is_scored else ""
    legend = (
        f"{cutoff}Each row has its worst pair of groups, with a {result.confidence:.0%} interval. "
        f"{pooling if monitoring.every else ''}Among many rows and groups, some miss the requirement by "
        "chance; an alarm allows for that."
    )
    columns = {
        "segment": TableColumn(monitoring.unit.capitalize()),
        "favorable_rate": _COLUMNS["scoring_rate" if is_scored else "selection_rate"],
        "estimate": TableColumn(result.goal.constraint.measure_name.capitalize(), _RATIO),
        "verdict": TableColumn("Verdict on its own", is_detail=monitoring.every is not None),
    }
    names = "segment people favorable_rate estimate low high lowest highest verdict alarm"
    return [_build_table(f"By {monitoring.unit}", values, names, legend, **columns)]


def build_sample_size_tables(result: Audit) -> list[AuditTable]:
    size = result.evidence.sample_size
    values = pd.DataFrame({"people": size.people, "rows": size.rows}).reset_index(names="group")
    legend = "How many more would make the verdict conclusive, if they have the same rates."
    return [_build_table("Further people needed", values, _GROUP_COLUMNS, legend)] if size.rows else []


def build_exclusion_table(result: Audit) -> AuditTable:
    person_counts = result.by_group.drop_duplicates("group").set_index("group").people
    rows = [(f"{name}=unknown", "unknown; counted in rows", count) for name, count in result.unknown.items()]
    if (undecided := result.evidence.undecided_counts) is not None:
        rows.append((f"no {result.subject}", "missing; counted in rows", round(undecided.rows.sum())))
    rows += [(name, "too small to judge", person_counts[name]) for name in result.evidence.small_group_names]
    legend = "Those whom the verdict does not cover. Groups of under five people are not named."
    values = pd.DataFrame(rows, columns=["group", "reason", "people"])
    return _build_table("Unknown and small groups", values, " ".join(values), legend)


def build_analysis_tables(result: Audit, name: str) -> list[AuditTable]:
    """Build the tables of one of `result.analyses`, except empty ones."""
    builders = {
        "adjusted": _build_adjusted_tables,
        "funnel": _build_funnel_tables,
        "outcomes": _build_outcome_tables,
        "drift": _build_drift_tables,
        "alarm": _build_alarm_tables,
    }
    return [table for table in builders[name](result) if len(table.values)]


def _create_gap_columns(gaps: pd.DataFrame, is_rate: bool, estimate_title: str) -> dict[str, TableColumn]:
    titles = {"unadjusted": "Unadjusted", "estimate": estimate_title, "low": "From", "high": "To"}
    cell_format = _POINTS if is_rate else CellFormat(create_gap_formatter(gaps, is_rate))
    return {name: TableColumn(title, cell_format) for name, title in titles.items()}


def _describe_gaps(gaps: pd.DataFrame, quantity: str, is_rate: bool) -> str:
    references = " or ".join(f"“{name}”" for name in gaps.against.dropna().unique())
    return f"{quantity} minus that of {references}{', in percentage points' * is_rate}"


def _build_adjusted_tables(result: Audit) -> list[AuditTable]:
    tables = []
    for measure, gaps in result.adjusted.groupby("measure", sort=False):
        is_rate, quantity = measure == "favorable_rate", MEASURE_TITLES[measure]
        gaps = gaps.drop(columns=[name for name in gaps.filter(like="percent") if gaps[name].isna().all()])
        parts = result.contributions[result.contributions.measure == measure]
        method = "an average marginal effect of logistic regression" if is_rate else "from least squares"
        legend = (
            f"Each group's {_describe_gaps(gaps, quantity, is_rate)}. The adjusted gap controls for "
            f"{', '.join(map(str, parts.control.unique()))}. It is {method}, with a robust "
            f"{result.confidence:.0%} interval that is clustered by person. A control may itself be unfair, "
            "so a gap that it accounts for is not thereby justified."
            + " Percentages are from a regression of the logarithms."
            * ("percent_low" in gaps)
        )
        names = "group comparison against people unadjusted estimate low high p_value percent_unadjusted"
        names += " percent_estimate percent_low percent_high"
        columns = _create_gap_columns(gaps, is_rate, "Adjusted")
        charts = [_build_gap_chart(gaps, quantity, is_rate)]
        tables += [_build_table(f"Adjusted {quantity}", gaps, names, legend, charts, **columns)]

        values = parts.pivot(index="control", columns="group", values="contribution").loc[
            parts.control.unique()
        ]
        formats = {group: columns["estimate"]._replace(title=group) for group in gaps.group}
        legend = (
            "Each control's part of the gap. The parts add up to the unadjusted gap minus the adjusted one."
        )
        title = f"Gap in {quantity.split()[-1]} by control"
        tables += [
            AuditTable(title, values.reset_index(), {"control": TableColumn("Control")} | formats, legend)
        ]
    return tables


def _build_funnel_tables(result: Audit) -> list[AuditTable]:
    funnel, keys = result.funnel, [name for name in ("group", "estimator") if name in result.funnel]
    legend = (
        "The pass rate among those who reached each stage, and in brackets its ratio to the highest that is "
        "shown. “Overall” covers all stages. † marks the stage that contributes most to a group's overall "
        f"gap.{_describe_weighting(result)}"
    )
    marked = funnel.assign(mark=funnel.contributes_most.map({True: "† ", False: ""}))
    cells = format_table(marked, {"cell": "{mark}{selection_rate:.1%} ({impact_ratio:.3f})"}, "-")
    cells["Group"] = funnel[keys].agg(", ".join, axis=1) if len(funnel) else ""
    values = cells.assign(stage=funnel.stage).pivot(index="Group", columns="stage", values="cell")
    values = values.loc[cells.Group.unique(), funnel.stage.unique()].rename(columns=str).reset_index()
    charts = _build_funnel_charts(funnel, get_impact_threshold(result.goal))
    summary = replace(AuditTable.from_text("Pass rates by stage", values, legend), charts=charts)
    legend = "The same with counts and tests. People are those with a result at the stage."
    names = f"stage {_GROUP_COLUMNS} selected selection_rate impact_ratio against p_value remark"
    columns = {
        "selected": TableColumn("Passed", _COUNT),
        "selection_rate": TableColumn("Pass rate", _PERCENT),
    }
    return [summary, _build_table("Funnel", funnel, names, legend, [], True, **columns)]


def _build_outcome_tables(result: Audit) -> list[AuditTable]:
    gaps, is_rate = result.outcomes_by_score, "outcome" not in set(result.outcomes_by_score.measure)
    mean = TableColumn("Favorable outcomes", _PERCENT) if is_rate else TableColumn("Mean outcome", _NUMBER)
    legend = (
        f"The differences are each group's {_describe_gaps(gaps, 'mean outcome', is_rate)}: unadjusted, and "
        f"at equal score with a {result.confidence:.0%} interval. If the score means the same in each group, "
        "the lines coincide and the difference at equal score is 0."
    )
    names = "group comparison against people mean_score mean_outcome auc unadjusted estimate low high p_value"
    charts = _build_outcome_charts(result.calibration, mean.title, is_rate)
    columns = _create_gap_columns(gaps, is_rate, "At equal score") | {"mean_outcome": mean}
    tables = [_build_table("Outcomes by score", gaps, names, legend, charts, **columns)]
    legend = "Bin 0 is the whole group. The others are quintiles of the score, merged where a group is small."
    columns = {"observed": mean, "low": mean._replace(title="From"), "high": mean._replace(title="To")}
    names = "group bin people predicted observed low high"
    return [*tables, _build_table("Calibration", result.calibration, names, legend, [], True, **columns)]


def _build_drift_tables(result: Audit) -> list[AuditTable]:
    column_count = result.drift.feature.nunique()
    overall, periods = result.drift[:column_count], result.drift[column_count:]
    unit = result.drift.columns[0]
    legend = (
        "PSI, the population stability index, measures how far a column's distribution is from the "
        "baseline's. A significant shift is moderate from 0.1 and major from 0.25."
    )
    charts = [_build_drift_chart(overall)]
    tables = [_build_table("Drift", overall, "feature psi p_value shift", legend, charts)]
    if len(periods):
        legend = f"Each {unit} is compared with the whole baseline."
        charts, names = [_build_period_drift_chart(periods)], f"{unit} feature people psi p_value shift"
        tables += [_build_table(f"Drift by {unit}", periods, names, legend, charts, True)]
    if (accuracy := result.accuracy_by_period) is not None:
        legend, names = "Only rows with an outcome count.", f"{unit} people accuracy balanced_accuracy auc"
        charts = [_build_accuracy_chart(accuracy)]
        tables += [_build_table(f"Accuracy by {unit}", accuracy, names, legend, charts)]
    return tables


def _build_alarm_tables(result: Audit) -> list[AuditTable]:
    legend = (
        "How much each feature's shift changes the rates of the two groups, in percentage points, and their "
        "fairness; negative is worse. These are estimates from the rows of the first alarm, or else from all "
        "rows."
    )
    title = f"Effect on the {result.goal.constraint.measure_name}"
    effect = TableColumn(title, CellFormat("{:+z.3f}".format, "0.000"))
    ranking, names = result.alarm_features, "feature psi lowest_rate_change highest_rate_change contribution"
    return [_build_table("Features behind the disparity", ranking, names, legend, contribution=effect)]


def _add_series(chart: Chart, series: Iterable[tuple], line: str = "-") -> Chart:
    """Add each (label, x, y) in its own color and marker."""
    for (label, x, y), color, marker in zip(series, cycle(SERIES_COLORS), cycle(MARKERS)):
        chart.add_line(x, y, color, wrap_label(label), line, marker, size=5)
    return chart


def _list_largest_groups(table: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    groups = table.groupby("group", sort=False)
    return [(name, groups.get_group(name)) for name in groups.people.sum().nlargest(_MAX_SERIES).index]


def _build_gap_chart(gaps: pd.DataFrame, quantity: str, is_rate: bool) -> Chart:
    gaps = gaps.nlargest(_MAX_ROWS, "people").sort_index()
    positions, scale = np.arange(len(gaps)), 100 if is_rate else 1
    title = f"Difference in {quantity} from the reference group{', in percentage points' * is_rate}"
    chart = Chart(Axis(title), Axis.from_labels(gaps.group), row_height=28)
    chart.add_reference(0, "x", BLACK)
    chart.add_line(scale * gaps.unadjusted, positions - 0.18, GREY, "Unadjusted", "", "s")
    chart.add_intervals(positions + 0.18, scale * gaps.low, scale * gaps.high, BLUE)
    chart.add_line(scale * gaps.estimate, positions + 0.18, BLUE, "Adjusted, with its interval", "", "o")
    return chart


def _build_funnel_charts(funnel: pd.DataFrame, threshold: float) -> list[Chart]:
    """Plot the impact ratios at each stage, in one chart for each attribute."""
    stages, charts = pd.Index(funnel.stage.unique()), []
    for _, table in funnel[funnel.kind == ATTRIBUTE].groupby("comparison", sort=False):
        groups = _list_largest_groups(table)
        chart = Chart(Axis("Impact ratio"), Axis.from_labels(stages), row_height=10 + 6 * len(groups))
        chart.add_reference(threshold, "x", RED, f"Ratio of {threshold:g}")
        for index, (name, rows) in enumerate(groups):
            positions = stages.get_indexer(rows.stage) + 0.7 * ((index + 0.5) / len(groups) - 0.5)
            chart.add_bars(
                positions, rows.impact_ratio, 0.6 / len(groups), SERIES_COLORS[index], wrap_label(name)
            )
        charts.append(chart)
    return charts


def _build_outcome_charts(calibration: pd.DataFrame, title: str, is_rate: bool) -> list[Chart]:
    """Plot each group's mean outcome against its mean score in each bin, in one chart for each attribute."""
    charts = []
    for _, table in calibration[calibration.bin > 0].groupby("attribute", sort=False):
        chart = Chart(Axis("Mean score in each quintile"), Axis(title, percent=is_rate), height=150)
        groups = _list_largest_groups(table)
        for (_, rows), color in zip(groups, SERIES_COLORS, strict=False):
            chart.add_intervals(rows.predicted, rows.low, rows.high, color, 1, is_vertical=True)
        charts.append(_add_series(chart, [(name, rows.predicted, rows.observed) for name, rows in groups]))
    return charts


def _add_shift_references(chart: Chart, axis_name: str) -> Chart:
    for (shift, min_psi), color in zip(MIN_PSI_BY_SHIFT.items(), (RED, GREY), strict=True):
        chart.add_reference(min_psi, axis_name, color, f"{shift.capitalize()} shift")
    return chart


def _build_drift_chart(drift: pd.DataFrame) -> Chart:
    drift = drift[:_MAX_ROWS]
    chart = Chart(Axis("Population stability index"), Axis.from_labels(drift.feature))
    chart.add_bars(np.arange(len(drift)), drift.psi, 0.66, BLUE)
    return _add_shift_references(chart, "x")


def _build_period_drift_chart(drift: pd.DataFrame) -> Chart:
    """Plot the columns with the largest shifts in each period or segment, which `drift` has first."""
    positions, periods = drift.iloc[:, 0].factorize()
    features = drift.assign(position=positions).groupby("feature", sort=False)
    largest = [(name, features.get_group(name)) for name in features.psi.max().nlargest(_MAX_SERIES).index]
    chart = Chart(Axis.from_labels(periods), Axis("Population stability index"), height=150)
    series = [(name, rows.position, rows.psi) for name, rows in largest]
    return _add_series(_add_shift_references(chart, "y"), series, "-" if "period" in drift else "")


def _build_accuracy_chart(accuracy: pd.DataFrame) -> Chart:
    titles = {"accuracy": "Accuracy", "balanced_accuracy": "Balanced accuracy", "auc": "AUC"}
    series = [
        (title, range(len(accuracy)), accuracy[name]) for name, title in titles.items() if name in accuracy
    ]
    chart = Chart(Axis.from_labels(accuracy.iloc[:, 0]), Axis(), height=120)
    return _add_series(chart, series, "-" if "period" in accuracy else "")
