"""The result of `audit`, and its text, HTML and JSON forms."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from html import escape
from typing import Any

import numpy as np
import pandas as pd

from ..checks.person_detection import PersonDetection
from ..fairness.counts import KNOWN_OUTCOMES, compute_ratio
from ..fairness.goal import ACCURACY, BALANCED_ACCURACY, Goal
from ..fairness.inference import compute_wilson_interval, compute_z_score
from ..fairness.results import MET, NOT_MET, ComparisonResult
from ..fairness.verdict import Verdict, compute_verdict
from ..groups import MIN_DISCLOSURE_COUNT, REFERENCE
from ..utils.validation import format_values
from .disclosure import Disclosure
from .impact import (
    Analysis,
    ScoredRows,
    build_group_table,
    build_impact_table,
    build_score_table,
    reword_for_scores,
)
from .monitoring import MonitoringResult

_TABLE_FORMAT = {"index": False, "float_format": "{:.3f}".format, "na_rep": "undefined"}


def _create_table_property(analysis_name: str, table_name: str) -> Any:
    def get_table(result: Audit) -> pd.DataFrame | None:
        analysis = result.get_analysis(analysis_name)
        return analysis and analysis.tables.get(table_name)

    return property(get_table)


@dataclass(frozen=True, repr=False, eq=False)
class Audit:
    """The result of `audit`.

    Attributes
    ----------
    verdict : {"met", "inconclusive", "not met"}
        Whether the decisions meet the constraint.
    impact : DataFrame
        The table to publish. For each group and intersection: persons, selections, selection rate, impact
        ratio, a significance test, and the additional selections that would close the gap.
    scoring : DataFrame or None
        With `scores`, the same for the share on the better side of the median, and the standardized mean
        difference.
    monitoring : MonitoringResult or None
        With `by`, a `table` of the segments or periods. `alarms` has a sentence for each alarm.
    adjusted, contributions : DataFrame or None
        With `controls`, each group's gap before and after them, and each control's part of the difference.
    funnel : DataFrame or None
        With `stages`, selection rates and impact ratios at each stage, and then "overall".
    outcomes_by_score, calibration : DataFrame or None
        With `scores` and `y_true`, each group's AUC and its difference in outcome at equal score, and its
        mean outcome in each quintile of the score.
    drift, accuracy_by_period, alarm_features : DataFrame or None
        With `baseline`, each feature's population stability index. With `by` and `y_true`, also each period's
        accuracy. After an alarm or "not met", the features whose shift accounts for it, the worst first.
    comparisons : DataFrame
        For each comparison: its worst pair, the ratio or gap as `estimate` from `low` to `high`, its
        verdict, and whether it is `guarded`, which means that it counts toward `verdict`. With `by`, those
        of kind "stratified" are Mantel-Haenszel estimates within its segments.
    by_group : DataFrame
        For every group however small: counts, rates, and the ratio to the highest rate.
    overall : dict
        The row count and the favorable rate. With labels and decisions, also accuracy, and balanced accuracy
        with its interval.
    unknown : dict
        For each attribute and for their intersection, the number of rows whose value is missing.
    small_groups : dict
        Under "left_out", the groups that are too small to judge. Under "pooled", those that are also
        compared as one group because they are many.
    evidence : Verdict
        The counts and test results from which the other attributes are computed.
    """

    evidence: Verdict
    has_outcomes: bool
    subject: str = "decision"  # what is audited: "decision", "outcome" or "score"
    scored_rows: ScoredRows | None = None
    monitoring: MonitoringResult | None = None
    assumed_favorable: list | None = None  # the favorable labels, if they were inferred
    detected_persons: PersonDetection | None = None
    _analyses: dict[str, Analysis | Callable[[], Analysis]] = field(default_factory=dict)

    adjusted = _create_table_property("adjusted", "adjusted")
    contributions = _create_table_property("adjusted", "contributions")
    funnel = _create_table_property("funnel", "funnel")
    outcomes_by_score = _create_table_property("outcomes", "outcomes_by_score")
    calibration = _create_table_property("outcomes", "calibration")
    drift = _create_table_property("drift", "drift")
    accuracy_by_period = _create_table_property("drift", "accuracy_by_period")
    alarm_features = _create_table_property("alarm", "alarm_features")

    def add_analysis(self, name: str, analysis: Analysis | Callable[[], Analysis]) -> None:
        """Add an analysis, or a function that computes it on first use."""
        self._analyses[name] = analysis

    def get_analysis(self, name: str) -> Analysis | None:
        if callable(analysis := self._analyses.get(name)):
            analysis = self._analyses[name] = analysis()
        return analysis

    @property
    def analyses(self) -> dict[str, Analysis]:
        return {name: analysis for name in self._analyses if (analysis := self.get_analysis(name))}

    @property
    def goal(self) -> Goal:
        return self.evidence.goal

    @property
    def confidence(self) -> float:
        """The two-sided confidence of the intervals."""
        return round(2 * self.goal.confidence - 1, 12)

    @property
    def verdict(self) -> str:
        return self.evidence.status

    @property
    def alarms(self) -> list[str]:
        return self.monitoring.alarms if self.monitoring else []

    @property
    def passes(self) -> bool:
        """Whether the verdict is "met" or, with `by`, is inconclusive only because of the sample size."""
        if self.monitoring is None:
            return self.verdict == MET
        results = self.evidence.guarded_results
        is_violated = self.verdict == NOT_MET or any(result.verdict == NOT_MET for result in results)
        has_estimate = any(not np.isnan(result.estimate) for result in results)
        return has_estimate and not is_violated and not self.evidence.blocking_reasons

    @property
    def unknown(self) -> dict[str, int]:
        return self.evidence.selection_counts.counts.count_unknown_rows(with_intersection=True)

    @property
    def small_groups(self) -> dict[str, list[str]]:
        names = self.evidence.small_group_names
        partitions = [comparison.partition for comparison in self.evidence.comparisons]
        pooled_sides = {side for partition in partitions if partition.has_pool for side in partition.sides}
        return {"pooled": [name for name in names if name in pooled_sides], "left_out": names}

    @cached_property
    def comparisons(self) -> pd.DataFrame:
        table = pd.DataFrame(map(asdict, self.evidence.results)).drop(columns="rows_needed")
        return table if table.estimator.any() else table.drop(columns="estimator")

    @property
    def worst_pair(self) -> pd.Series:
        """The row of `comparisons` with the lowest fairness, guarded or not."""
        return self._get_worst_row(self.evidence.results)

    @property
    def worst_guarded(self) -> pd.Series:
        """The guarded row of `comparisons` with the lowest fairness."""
        return self._get_worst_row(self.evidence.guarded_results)

    def _get_worst_row(self, results: list[ComparisonResult]) -> pd.Series:
        return self.comparisons.iloc[self.evidence.results.index(self.evidence.find_worst_result(results))]

    @cached_property
    def overall(self) -> dict[str, float]:
        selection_counts, counts = self.evidence.selection_counts, self.evidence.selection_counts.counts
        overall = {
            "rows": round(counts.rows.sum()),
            "effective_rows": counts.effective_rows,
            "favorable_rate": float(selection_counts.favorable_rate),
        }
        if not self.has_outcomes:
            return overall
        rates = compute_ratio(selection_counts.by_outcome, counts.weight_by_outcome).clip(0, 1)
        sizes, z = counts.effective_rows_by_outcome[KNOWN_OUTCOMES], compute_z_score(self.goal.confidence)
        recalls = compute_wilson_interval(np.array([1 - rates[0], rates[1]]), sizes, z)
        balanced = float(BALANCED_ACCURACY.compute_score(selection_counts))
        return overall | {
            "accuracy": float(ACCURACY.compute_score(selection_counts)),
            "balanced_accuracy": balanced,
            "balanced_accuracy_low": balanced - float(np.hypot(*(recalls.estimate - recalls.low))) / 2,
            "balanced_accuracy_high": balanced + float(np.hypot(*(recalls.high - recalls.estimate))) / 2,
        }

    @cached_property
    def disclosure(self) -> Disclosure:
        return Disclosure.from_verdict(self.evidence)

    @cached_property
    def by_group(self) -> pd.DataFrame:
        counts = self.evidence.selection_counts
        return build_group_table(self.goal, counts, self.has_outcomes, self.disclosure.withheld)

    @property
    def disclosed_groups(self) -> pd.DataFrame:
        """`by_group` without the groups whose figures would describe individuals."""
        return _suppress_groups(self.by_group, self.disclosure.withheld)

    @cached_property
    def impact(self) -> pd.DataFrame:
        table = build_impact_table(self.goal, self.evidence.selection_counts, self.disclosure.withheld)
        return _suppress_groups(table, self.disclosure.withheld).reset_index(drop=True)

    @cached_property
    def scoring(self) -> pd.DataFrame | None:
        if (scored_rows := self.scored_rows) is None:
            return None
        better_half = scored_rows.population.count_selected(scored_rows.select_better_half())
        withheld = Disclosure.from_verdict(compute_verdict(self.goal, better_half)).withheld
        withheld += self.disclosure.withheld
        table = build_score_table(self.goal, scored_rows, better_half, withheld)
        return _suppress_groups(table, withheld).reset_index(drop=True)

    def describe_evidence(self) -> str:
        """Describe the deciding comparison in a sentence."""
        return reword_for_scores(self.evidence.describe_evidence(self.subject), self.scored_rows)

    def list_notes(self) -> list[str]:
        """List sentences on what was assumed, and on the rows and groups that some figures omit."""
        sentences, scored_rows = [], self.scored_rows
        if self.assumed_favorable is not None:
            sentences.append(f"Took {format_values(self.assumed_favorable)} as the favorable decision.")
        sentences += [
            f"Protection by {item.name} is one-sided: “{item.format_level(REFERENCE)}” may be behind."
            for item in self.evidence.selection_counts.counts.groups.attributes
            if item.is_one_sided
        ]
        if scored_rows is not None and scored_rows.lower_is_better is None:
            sentences.append(
                "Took higher scores as better. If lower ones are, as with a price or a risk, give "
                "--lower-is-better (in Python, lower_is_better=True)."
            )
        if scored_rows is not None and (row_count := np.count_nonzero(~scored_rows.has_score)):
            sentences.append(f"Rows without a score, left out of the figures on scores: {row_count:,}.")
        if self.monitoring is not None and (undated_count := self.monitoring.undated_row_count):
            sentences.append(f"Rows without a date, which are in no period: {undated_count:,}.")
        if withheld := self.disclosure.withheld:
            sentences.append(
                f"No figures are given for {format_values(withheld, 6)}, or subtraction would reveal those "
                f"of fewer than {MIN_DISCLOSURE_COUNT} people."
            )
        return sentences

    def summary(self) -> str:
        """Return the verdict, its evidence and its limitations as a few lines of text."""
        evidence = self.evidence
        headline = [f"Verdict: {self.verdict} ({self.goal.requirement}).", *evidence.list_limitations()]
        person_notes = [self.detected_persons.note] if self.detected_persons else []
        notes = [*evidence.list_notes(), *self.list_notes(), *person_notes]
        notes += [text for analysis in self.analyses.values() for text in analysis.findings + analysis.notes]
        return "\n".join([" ".join(headline), self.describe_evidence(), *notes])

    def to_dict(self) -> dict[str, Any]:
        """Return the audit as JSON data, with None for NaN, and without groups of under five persons."""
        constraint, overall, optional = self.goal.constraint, self.overall, dict[str, Any]()
        if self.disclosure.hides_total:
            overall = overall | {"favorable_rate": round(overall["favorable_rate"], 2)}
        if self.scored_rows is not None:
            optional["median_score"] = self.scored_rows.median
            optional["scoring"] = _convert_to_json(self.scoring)
            optional["lower_is_better"] = bool(self.scored_rows.lower_is_better)
        if (undecided := self.evidence.undecided_counts) is not None:
            shares = self.evidence.compute_undecided_shares(undecided)
            optional["missing_decisions"] = {"rows": round(undecided.rows.sum()), "shares": shares}
        if self.monitoring is not None:
            table = _convert_to_json(self.monitoring.table)
            optional |= {"every": self.monitoring.every, "by": table, "alarms": self.alarms}
        for name, analysis in self.analyses.items():
            optional |= {key: _convert_to_json(table) for key, table in analysis.tables.items()}
            optional.setdefault("findings", {})[name] = analysis.findings + analysis.notes
        return {
            "verdict": self.verdict,
            "constraint": constraint.name,
            constraint.parameter: constraint.limit,
            "confidence": self.confidence,
            "overall": _convert_to_json(pd.Series(overall, dtype=object)),
            "worst_pair": _convert_to_json(self.worst_pair),
            "comparisons": _convert_to_json(self.comparisons),
            "by_group": _convert_to_json(self.disclosed_groups),
            "unknown": self.unknown,
            "unknown_rates": self.evidence.compute_unknown_rates(),
            "small_groups": self.small_groups,
            "limits": self.evidence.list_limitations(),
            "rows_needed": self.evidence.rows_needed,
            "sample_size": self.evidence.sample_size._asdict(),
            "impact": _convert_to_json(self.impact),
            **optional,
        }

    def _list_tables(self) -> list[pd.DataFrame]:
        tables = [
            self.comparisons.drop(columns=["kind", "rate", "note"]),
            self.disclosed_groups.drop(columns=["kind", "people", "effective_rows", "rate_low", "rate_high"]),
        ]
        if self.scoring is not None:
            tables += [self.scoring[["group", "people", "scoring_rate", "impact_ratio", "mean_score", "smd"]]]
        tables += [self.monitoring.table] if self.monitoring else []
        return tables + [next(iter(analysis.tables.values())) for analysis in self.analyses.values()]

    def __repr__(self) -> str:
        tables = [table.to_string(**_TABLE_FORMAT) for table in self._list_tables()]
        return "\n\n".join([self.summary(), *tables])

    def _repr_html_(self) -> str:
        paragraphs = "".join(f"<p>{escape(line)}</p>" for line in self.summary().splitlines())
        tables = "".join(table.to_html(**_TABLE_FORMAT) for table in self._list_tables())
        # The CSS classes stop a notebook from rendering dollar signs as MathJax.
        return f'<div class="tex2jax_ignore mathjax_ignore">{paragraphs}{tables}</div>'


def _suppress_groups(table: pd.DataFrame, withheld: list[str]) -> pd.DataFrame:
    return table[(table.people >= MIN_DISCLOSURE_COUNT) & ~table.group.isin(withheld)]


def _convert_to_json(table: pd.DataFrame | pd.Series) -> Any:
    orient = "index" if isinstance(table, pd.Series) else "records"
    return json.loads(table.to_json(orient=orient, double_precision=15))
