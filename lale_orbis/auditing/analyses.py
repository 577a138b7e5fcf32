"""Run the analyses that stand beside the verdict on an audit's rows, and state their findings."""

import math
from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..checks.calendar import find_calendar_columns
from ..checks.identifiers import classify_columns
from ..fairness.counts import NO_OUTCOME, Population
from ..fairness.results import NOT_MET
from ..groups import Groups
from ..groups.matching import encode_outcomes
from ..utils.errors import Parameter, ParameterError
from ..utils.validation import check_sample_weight, convert_to_frame, format_values
from .adjusted import compute_adjusted_gaps, select_controls
from .disclosure import list_side_masks, select_disclosable
from .drift import (
    assign_bins,
    compute_accuracy_by_segment,
    compute_drift,
    rank_alarm_features,
    select_drift_columns,
)
from .impact import Analysis
from .monitoring import Alarm
from .result import Audit
from .score_outcomes import compare_outcomes_at_equal_score, compute_calibration_table

MEASURE_TITLES = {"favorable_rate": "favorable rate", "score": "mean score", "outcome": "mean outcome"}
# A control with a smaller share of a gap is not named.
_MIN_NAMED_SHARE = 0.05
# A shift that changes the ratio or gap by less than this is not named as a cause of an alarm.
_MIN_CONTRIBUTION = 0.01


class AuditedRows(NamedTuple):
    """All rows of an audit. `roles` maps arguments, such as "y_pred" or "stages[-1]", to column names."""

    frame: pd.DataFrame
    population: Population
    decisions: np.ndarray
    has_decision: np.ndarray
    subject: str
    roles: dict[str, Any]
    scores: np.ndarray | None
    amounts: np.ndarray | None  # a continuous outcome


def _filter_groups(table: pd.DataFrame, published: pd.DataFrame) -> pd.DataFrame:
    """Keep the rows of the groups in `published`, unless they are compared with a suppressed group."""
    against = table.get("against", table.group).fillna(table.group)
    return table[table.group.isin(published.group) & against.isin(published.group)].reset_index(drop=True)


def _list_largest_gaps(result: Audit, table: pd.DataFrame, columns: list[str]) -> list[Any]:
    """Return, for each attribute, the row of the judged group with the largest magnitude in `columns`."""
    rows = table[table.group.isin(result.impact.group[result.impact.judged]) & table.estimate.notna()]
    magnitudes = rows[columns].abs().max(axis=1)
    return list(rows.loc[magnitudes.groupby(rows.comparison, sort=False).idxmax()].itertuples())


def create_gap_formatter(gaps: pd.DataFrame, is_rate: bool) -> Callable[[float], str]:
    """Format differences of rates in percentage points, and those of amounts to the largest one's digits."""
    if is_rate:
        return lambda value: f"{100 * value:+z.1f}"
    magnitude = np.nanmax(gaps[["unadjusted", "low", "high"]].abs().to_numpy(float), initial=1e-6)
    return lambda value: f"{value:+z,.{max(2 - math.floor(math.log10(magnitude)), 0)}f}"


def _describe_difference(row: Any, format_gap: Callable, roles: dict, confidence: float) -> tuple[str, ...]:
    """Return a clause that names the row's measure and groups, its unadjusted gap, and its estimate."""
    name = {"score": roles.get("scores"), "outcome": roles.get("y_true")}.get(row.measure)
    quantity = MEASURE_TITLES[row.measure] if name is None else f"mean {name!r}"
    unit = " points" if row.measure == "favorable_rate" else ""
    interval = f"{confidence:.0%} interval {format_gap(row.low)} to {format_gap(row.high)}"
    return (
        f"{quantity} of “{row.group}” differs from that of “{row.against}”",
        f"{format_gap(row.unadjusted)}{unit}",
        f"{format_gap(row.estimate)}{unit} ({'no interval' if np.isnan(row.low) else interval})",
    )


def analyze_controls(result: Audit, rows: AuditedRows, controls: Any) -> Analysis:
    """Adjust the gaps in the decisions, in a continuous outcome that is audited, and in the scores."""
    frame = select_controls(rows.frame, controls, rows.population.groups)
    role = {"decision": "y_pred", "outcome": "y_true", "score": "scores"}[rows.subject]
    if audited := [name for name in map(rows.roles.get, [role, "stages[-1]"]) if name in frame.columns]:
        problem = " is the audited one, so it would explain any gap. Remove it."
        raise ParameterError(f"Column {audited[0]!r} in ", Parameter("controls"), problem)
    measures = {
        "favorable_rate": None if rows.subject == "score" else rows.decisions,
        "outcome": rows.amounts if rows.subject == "outcome" else None,
        "score": None if rows.roles.get("scores") in frame.columns else rows.scores,
    }
    tables, contributions, findings, notes = [], [], [], []
    for measure, values in measures.items():
        if values is None:
            continue
        is_rate, population, columns = measure == "favorable_rate", rows.population, frame
        if is_rate and not rows.has_decision.all():
            indices = np.flatnonzero(rows.has_decision)
            population, values, columns = population.take(indices), values[indices], frame.iloc[indices]
        gaps = compute_adjusted_gaps(population, values, columns, result.confidence)
        table = _filter_groups(gaps.table, result.scoring if measure == "score" else result.impact)
        table["measure"], format_gap = measure, create_gap_formatter(table, is_rate)
        tables.append(table)
        contributions.append(_filter_groups(gaps.contributions, table).assign(measure=measure))
        notes += [note for note in gaps.notes if note not in notes]
        for row in _list_largest_gaps(result, table, ["unadjusted", "estimate"]):
            clause, before, after = _describe_difference(row, format_gap, rows.roles, result.confidence)
            findings.append(f"The {clause} by {before} before the controls, and by {after} after them.")
            if np.isfinite(percent := getattr(row, "percent_estimate", np.nan)):
                findings[-1] += (
                    f" The relative gaps are {row.percent_unadjusted:+z.1f}% and {percent:+z.1f}%."
                )
            parts = gaps.contributions[gaps.contributions.group == row.group]
            part = parts.loc[parts.contribution.abs().idxmax()]
            if abs(part.share) >= _MIN_NAMED_SHARE:
                findings[-1] += (
                    f" The largest part is that of {part.control!r}: {format_gap(part.contribution)}."
                )
    adjusted, parts = (
        pd.concat(items, ignore_index=True).infer_objects() for items in (tables, contributions)
    )
    return Analysis({"adjusted": adjusted, "contributions": parts}, findings, notes)


def analyze_outcomes(result: Audit, rows: AuditedRows, has_labels: bool) -> Analysis:
    """Compare the groups' outcomes at equal score: the amounts, or else the rate of the favorable outcome."""
    scored = result.scored_rows
    assert scored is not None
    is_rate, amounts = rows.amounts is None, None if rows.amounts is None else rows.amounts[scored.has_score]
    data = scored.population, scored.scores
    table = compare_outcomes_at_equal_score(*data, result.confidence, amounts, scored.lower_is_better)
    table = _filter_groups(table if has_labels else table.drop(columns="auc"), result.scoring)
    table["measure"] = "favorable_rate" if is_rate else "outcome"
    calibration = _filter_groups(compute_calibration_table(*data, result.goal.confidence, amounts), table)
    if has_labels and (sides := _find_revealing_sides(result, rows.population, scored.has_score)):
        table.loc[table.group.isin(sides), "mean_outcome"] = np.nan
        table.loc[table.group.isin(sides) | table.against.isin(sides), "unadjusted"] = np.nan
        is_partial = (calibration.bin > 0) & calibration.duplicated("group", keep="last")
        calibration = calibration[is_partial | ~calibration.group.isin(sides)]
    findings, format_gap = [], create_gap_formatter(table, is_rate)
    for row in _list_largest_gaps(result, table, ["estimate"]):
        clause, _, estimate = _describe_difference(row, format_gap, rows.roles, result.confidence)
        findings.append(f"At equal score, the {'observed ' * is_rate}{clause} by {estimate}.")
        if row.low > 0 or row.high < 0:
            findings[-1] += " So the score is a biased measure of this outcome."
    return Analysis({"outcomes_by_score": table, "calibration": calibration}, findings, [])


def _find_revealing_sides(result: Audit, population: Population, has_score: np.ndarray) -> list[str]:
    """List the sides whose mean outcome among scored rows would reveal that of a few rows without a score."""
    cells = [np.flatnonzero((population.outcomes != NO_OUTCOME) & mask) for mask in (has_score, ~has_score)]
    if not all(map(len, cells)):
        return []
    side_masks = list_side_masks(population.counts)
    is_published = np.isin(list(side_masks), result.impact.group)
    sides, masks = compress(side_masks, is_published), np.array(list(side_masks.values()))[is_published]
    person_counts = np.concatenate([population.take(indices).counts.people for indices in cells])
    is_safe = select_disclosable(np.hstack([masks, np.zeros_like(masks)]), person_counts, np.tile(masks, 2))
    return list(compress(sides, ~is_safe))


def analyze_drift(result: Audit, rows: AuditedRows, baseline: Any, labels: Any, attributes: list) -> dict:
    """Compare the features and the score with `baseline`. `labels` are the favorable outcomes, if any.

    Return the analysis "drift" and, after an alarm, a function that computes the analysis "alarm".
    """
    roles, notes, pools = rows.roles, [], result.monitoring.pools if result.monitoring else None
    if rows.scores is not None and roles.get("scores") is None and "score" not in rows.frame:
        roles = roles | {"scores": "score"}
    protected = rows.frame.columns[rows.population.groups.column_indices]
    features = select_drift_columns(rows.frame, baseline, set(roles.values()) - set(protected))[0]
    baseline = convert_to_frame(baseline)
    # Identifiers and the dates of the rows always differ from those of an earlier table.
    dates = find_calendar_columns(features)
    kinds = classify_columns(features.drop(columns=protected), rows.decisions)
    if omitted := [name for name, kind in kinds.items() if kind == "identifier" or name in dates]:
        notes.append(f"Not compared with the baseline, as identifiers or dates: {format_values(omitted)}.")
    compared = features.drop(columns=omitted)
    if rows.scores is not None and roles.get("scores") in baseline:
        compared[roles["scores"]] = rows.scores
    elif rows.scores is not None and roles.get("scores") is not None:
        notes.append(f"The baseline has no column {roles['scores']!r} to compare with the scores.")
    weights = check_sample_weight(baseline.get(roles.get("sample_weight")), baseline)
    bins, baseline_bins = assign_bins(compared, baseline)
    tables = {"drift": compute_drift(bins, baseline_bins, rows.population, pools, weights)}
    findings = _describe_shifts(tables["drift"], compared.shape[1])

    if pools and labels is not None and ((scored := result.scored_rows) or result.has_outcomes):
        tables["accuracy_by_period"] = compute_accuracy_by_segment(
            rows.population.take(indices := np.flatnonzero(rows.has_decision)),
            rows.decisions[indices] if result.has_outcomes else None,
            pools._replace(codes=pools.codes[indices]),
            None if scored is None or rows.scores is None else scored.sign * rows.scores[indices],
        )
    analyses: dict[str, Any] = {"drift": Analysis(tables, findings, notes)}
    if alarm_rows := _find_alarm(result, rows):
        (alarm, indices), outcomes = alarm_rows, (np.zeros(len(baseline), dtype=bool),) * 2
        if labels is not None and alarm.rate != "favorable_rate" and roles.get("y_true") in baseline:
            outcomes = encode_outcomes(baseline[roles["y_true"]], labels)
        earlier = baseline_bins, Population.from_outcomes(Groups.of(baseline, attributes), *outcomes, weights)
        score = roles["scores"] if rows.subject != "score" and roles.get("scores") in bins else None
        names = features.columns.drop([*protected, *omitted])
        arrays = rows._replace(frame=bins)  # The result must not keep the user's table.
        analyses["alarm"] = partial(_analyze_alarm, result, alarm, indices, arrays, earlier, names, score)
    return analyses


def _analyze_alarm(
    result: Audit, alarm: Alarm, indices: Any, rows: AuditedRows, baseline: tuple, features: Any, score: Any
) -> Analysis:
    """Rank the columns `features` and `score` of `rows.frame`, which holds bins, in the rows `indices`."""
    window = rows.population.take(indices), rows.decisions[indices]
    measure, findings = result.goal.constraint.measure_name, []

    def rank_columns(names: Any) -> pd.DataFrame:
        bins = rows.frame[names].iloc[indices]
        return rank_alarm_features(alarm, bins, *window, baseline[0], baseline[1], measure == "ratio")

    pair = f"the {measure} of “{alarm.lowest}” against “{alarm.highest}”"
    if causes := _describe_causes(ranking := rank_columns(features)):
        findings.append(f"Shifts in features worsen {pair}: {causes}.")
    # The score is ranked separately, because it would absorb the effects of the features that it uses.
    if score is not None and (cause := _describe_causes(rank_columns([score]))):
        findings.append(f"The shift in the score worsens {pair}: {cause}.")
    if len(ranking) and not findings:
        findings.append(f"No feature's shift accounts for {pair}.")
    note = "No features are ranked: there are none, or a group has too few people in one of the tables."
    return Analysis({"alarm_features": ranking}, findings, [] if len(ranking) else [note])


def _describe_causes(ranking: pd.DataFrame) -> str:
    causes = ranking[ranking.contribution <= -_MIN_CONTRIBUTION].head(3)
    return ", ".join(f"{row.feature!r} by {-row.contribution:.3f}" for row in causes.itertuples())


def _describe_shifts(drift: pd.DataFrame, column_count: int) -> list[str]:
    """Name each shifted column once: by its shift over all rows, which `drift` has first, if it has one."""
    shifted = drift[drift["shift"] != "none"]
    shifted = shifted.iloc[np.lexsort([-shifted.psi, shifted.index >= column_count])].drop_duplicates(
        "feature"
    )
    scopes = np.where(shifted.index < column_count, "", f" in some {drift.columns[0]}s")
    findings = [
        f"{shift.capitalize()} shift from the baseline{scope}: {format_values(names, 6)}."
        for (scope, shift), names in shifted.feature.groupby([scopes, shifted["shift"]])
    ]
    return findings or ["No column has shifted from the baseline."]


def _find_alarm(result: Audit, rows: AuditedRows) -> tuple[Alarm, np.ndarray] | None:
    """Return the first alarm and the indices of its rows. A verdict of "not met" is an alarm on all rows."""
    if result.monitoring and result.monitoring.first_alarm:
        return result.monitoring.first_alarm
    if (worst := result.evidence.deciding_result).verdict != NOT_MET:
        return None
    alarm = Alarm(range(0), worst.rate, worst.lowest, worst.highest, worst.estimate)
    return alarm, np.flatnonzero(rows.has_decision)
