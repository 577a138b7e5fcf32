"""The `audit` function, which validates a user's data and runs all tests on it."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ..checks.person_detection import PersonDetection, detect_persons
from ..fairness.counts import Population
from ..fairness.goal import Goal
from ..fairness.results import INCONCLUSIVE, MET
from ..fairness.validation import check_latest_rows
from ..fairness.verdict import Verdict, compute_verdict
from ..groups import Groups
from ..groups.matching import encode_outcomes
from ..groups.persons import encode_person_ids
from ..utils.errors import Parameter, ParameterError
from ..utils.schemas import check_parameters, get_parameter_defaults
from ..utils.validation import check_sample_weight, convert_to_frame, convert_to_series, find_name
from .analyses import AuditedRows, analyze_controls, analyze_drift, analyze_outcomes
from .disclosure import Disclosure
from .funnel import Stages, analyze_funnel
from .impact import ScoredRows
from .inputs import Segments, assign_segments, convert_to_numbers, encode_predictions, is_continuous
from .monitoring import MonitoringResult, SegmentedDecisions
from .result import Audit

_GOAL_PARAMETERS = ["constraint", "threshold", "tolerance", "intersectional", "min_group_size"]
_DEFAULT_CONFIDENCE = 0.95
_DEFAULTS = get_parameter_defaults("goal")
_DEPENDENCIES = {"every": "by", "lower_is_better": "scores", "favorable_prediction": "y_pred"}
_Y_TRUE, _Y_PRED = Parameter("y_true"), Parameter("y_pred")


def audit(
    X: Any,
    y_true: Any = None,
    y_pred: Any = None,
    *,
    favorable_labels: list | None = None,
    protected_attributes: list[dict],
    unfavorable_labels: list | None = None,
    favorable_prediction: list | None = None,
    sample_weight: Any = None,
    people: Any = None,
    scores: Any = None,
    lower_is_better: bool | None = None,
    by: Any = None,
    every: str | None = None,
    controls: list | None = None,
    stages: list | dict | None = None,
    baseline: Any = None,
    constraint: str = _DEFAULTS["constraint"],
    threshold: float = _DEFAULTS["threshold"],
    tolerance: float = _DEFAULTS["tolerance"],
    confidence: float = _DEFAULT_CONFIDENCE,
    intersectional: bool = _DEFAULTS["intersectional"],
    min_group_size: int = _DEFAULTS["min_group_size"],
) -> Audit:
    """Audit the decisions `y_pred`, or else the labels `y_true`, the end of the `stages`, or the `scores`.

    A comparison is "met" if its whole confidence interval satisfies the constraint, "not met" if none of it
    does, and otherwise "inconclusive". The verdict is not "met" if the latest rows, by a date column of `X`,
    contradict it, or if missing values could reverse it. `controls`, `stages` and `baseline` never change it.

    Parameters
    ----------
    X : DataFrame or array-like
        The table with the protected columns. Its other columns serve to detect persons and dates.
    y_true, y_pred : array-like, optional
        The labels and the decisions. Either may have missing values. `y_true` may be continuous, such as a
        cost. With `scores`, it adds `outcomes_by_score`.
    favorable_labels : list, optional
        The favorable labels: values, or inclusive [low, high] ranges. Required with `y_true`, unless that is
        continuous and there are `scores`. It is inferred from decisions such as "hired" and "rejected".
    protected_attributes : list of dict
        Each protected `feature`, optionally with its `reference_group`.
    unfavorable_labels : list, optional
        The unfavorable labels. By default, all others.
    favorable_prediction : list, optional
        The favorable values of `y_pred`, if they differ from `favorable_labels`.
    sample_weight : array-like, optional
        A weight for each row.
    people : array-like, optional
        Each row's person. Intervals then count persons. By default, a repeating identifier in `X` is
        detected; pass `range(len(X))` to count every row as a person.
    scores : array-like, optional
        A score or an amount, such as pay, for each row. Adds `scoring`.
    lower_is_better : bool, optional
        Whether a lower score is better, as for a price or a risk. By default higher is better, and scores
        that are negatively associated with the outcomes or decisions raise a ValueError.
    by : array-like or str, optional
        Each row's segment or date, or the name of a column of `X`. Adds `monitoring` with its alarms, and
        the comparisons within segments. Scores are split at each segment's median.
    every : {"day", "week", "month", "quarter", "year"}, optional
        The length of the periods of `by`. For dates, the default is "month".
    controls : list, optional
        Columns of `X` that may explain a gap. Adds `adjusted`, for the decisions, the scores, and a
        continuous `y_true` that is audited. An amount such as pay, given alone as `y_true` or `y_pred` and
        without favorable values, is audited as `scores`.
    stages : list or dict, optional
        A column of `X` for each stage of a selection process, from first to last. Adds `funnel`. For one
        column with the furthest stage reached, pass `{"status": ["applied", "interviewed", "hired"]}`.
    baseline : DataFrame, optional
        An earlier table with the columns of `X`, and optionally one named like `scores`. Adds `drift`.
    constraint : {"disparate_impact", "equal_opportunity", "equalized_odds"}
        The fairness criterion. The last two require both `y_true` and `y_pred`.
    threshold, tolerance : float
        The minimum ratio under "disparate_impact", and the maximum gap under the other constraints.
    confidence : float, default=0.95
        The two-sided confidence of the intervals.
    intersectional : bool
        Whether the intersections of several attributes count toward the verdict.
    min_group_size : int
        The minimum number of persons in a group that is judged.

    Returns
    -------
    Audit
        The verdict and the tables.

    Examples
    --------
    >>> from lale_orbis.datasets import make_loans
    >>> X, y, info = make_loans(5000)
    >>> result = audit(X, y, **info)
    >>> result.verdict
    'not met'
    """
    arguments = dict(locals())
    if confidence != _DEFAULT_CONFIDENCE:  # validation imports jsonschema
        check_parameters("goal", {"confidence": confidence})
    passed_names = [
        name for name in ("y_true", "y_pred", "scores", "favorable_labels") if arguments[name] is not None
    ]
    if controls is not None and passed_names in (["y_true"], ["y_pred"]) and favorable_prediction is None:
        column = convert_to_series(arguments[passed_names[0]], X, passed_names[0], require_complete=False)
        if is_continuous(column, None):
            arguments["scores"] = arguments.pop(passed_names[0])
            return audit(**arguments)
    goal = Goal.from_parameters({name: arguments[name] for name in _GOAL_PARAMETERS})
    goal = goal.with_confidence((1 + confidence) / 2)
    for name, needed in _DEPENDENCIES.items():
        if arguments[name] is not None and arguments[needed] is None:
            raise ParameterError(Parameter(name), " needs ", Parameter(needed), ".")

    frame = convert_to_frame(X)
    by = arguments["by"] = frame[find_name(by, frame.columns)] if isinstance(by, str) else by
    roles = {role: value.name for role, value in arguments.items() if isinstance(value, pd.Series)}
    scores = None if scores is None else convert_to_numbers(scores, X, "scores")
    process = None if stages is None else Stages.from_columns(frame, stages, favorable_labels or [])
    roles |= {
        f"stages[{-index}]": name for index, name in enumerate(process.columns[::-1] if process else [], 1)
    }
    amounts = outcomes = assumed_favorable = None
    if y_true is not None:
        y_true = convert_to_series(y_true, X, "y_true", require_complete=False)
        amounts = (
            convert_to_numbers(y_true, None, "y_true") if is_continuous(y_true, favorable_labels) else None
        )
        if favorable_labels is not None:
            outcomes = encode_outcomes(y_true, favorable_labels, unfavorable_labels)
        elif amounts is None or scores is None:
            raise ParameterError(
                _Y_TRUE, " needs ", Parameter("favorable_labels"), ". Give decisions as ", _Y_PRED,
                ", and amounts such as pay as ", Parameter("scores"), ".",
            )  # fmt: skip
    has_outcomes = outcomes is not None and y_pred is not None
    if goal.constraint.needs_outcomes and not has_outcomes:
        raise ParameterError(f"{constraint!r} needs both ", _Y_TRUE, " and ", _Y_PRED, ", to compare them.")

    subject = "decision"
    if y_pred is not None:
        y_pred = convert_to_series(y_pred, X, "y_pred", require_complete=False)
        labels = favorable_prediction, favorable_labels, unfavorable_labels
        decisions, has_decision, assumed_favorable = encode_predictions(y_pred, y_true, *labels)
    elif outcomes is not None:
        subject, (decisions, has_decision) = "outcome", outcomes
        if decisions[has_decision].all():
            raise ValueError("Every outcome is favorable, so there is nothing to compare.")
    elif process is not None:
        decisions, has_decision = process.find_decisions()
    elif scores is not None:  # The decisions are placeholders until the median is known.
        subject, decisions, has_decision = "score", np.zeros(len(frame), dtype=bool), ~np.isnan(scores)
    else:
        raise ValueError("There is nothing to audit. Pass y_pred, y_true, stages or scores.")
    groups, weights = Groups.of(frame, protected_attributes), check_sample_weight(sample_weight, X)
    person_codes, detection = encode_person_ids(people, X), None
    if people is None:
        is_high = scores > np.nanmedian(scores) if subject == "score" else decisions
        if detection := _detect_persons(frame, list(roles.values()), groups, is_high):
            person_codes, roles["people"] = detection.codes, detection.column
    population = Population.from_outcomes(
        groups, *outcomes or (decisions, has_decision), weights, person_codes
    )
    scored_rows = None if scores is None else ScoredRows.from_scores(population, scores, lower_is_better)
    if scored_rows is not None and subject == "score":
        decisions[has_decision] = scored_rows.select_better_half()
    elif scored_rows is not None:
        scored_rows.check_direction("decision" if outcomes is None else "outcome")

    rows = AuditedRows(frame, population, decisions, has_decision, subject, roles, scores, amounts)
    segments = None if by is None else assign_segments(by, every, X)
    verdict, monitoring = _run_tests(goal, rows, scored_rows, segments)
    result = Audit(verdict, has_outcomes, subject, scored_rows, monitoring, assumed_favorable, detection)
    if controls is not None:
        result.add_analysis("adjusted", analyze_controls(result, rows, controls))
    if process is not None:
        sides = set(result.disclosed_groups.group)
        result.add_analysis("funnel", analyze_funnel(goal, population, process, decisions, sides))
    if scores is not None and y_true is not None:
        arrays = rows._replace(frame=pd.DataFrame())  # The result must not keep the user's table.
        result.add_analysis("outcomes", partial(analyze_outcomes, result, arrays, outcomes is not None))
    if baseline is not None:
        info = None if outcomes is None else favorable_labels, protected_attributes
        for name, analysis in analyze_drift(result, rows, baseline, *info).items():
            result.add_analysis(name, analysis)
    return result


def _run_tests(
    goal: Goal, rows: AuditedRows, scored_rows: ScoredRows | None, segments: Segments | None
) -> tuple[Verdict, MonitoringResult | None]:
    """Test the rows that have a decision: all of them, each segment, and the latest ones."""
    frame, population, decisions, has_decision, subject = rows[:5]
    undecided_counts, monitoring = None, None
    if not has_decision.all():
        undecided_counts = population.take(np.flatnonzero(~has_decision)).counts
        population = population.take(np.flatnonzero(has_decision))
        frame, decisions = frame[has_decision], decisions[has_decision]
    counts = population.count_selected(decisions)
    if segments is not None:
        segment_decisions, overall = rows.decisions, counts
        if scored_rows is not None and subject == "score":
            segment_decisions = np.zeros_like(has_decision)
            segment_decisions[has_decision] = scored_rows.select_better_half(segments.codes[has_decision])
            overall = population.count_selected(segment_decisions[has_decision])
        segmented = SegmentedDecisions(goal, rows.population, segment_decisions, has_decision, segments)
        monitoring = segmented.audit(overall, subject, scored_rows)
    verdict = compute_verdict(
        goal,
        counts,
        f"Alarm. {monitoring.alarms[0]} That is beyond chance." if monitoring and monitoring.alarms else "",
        undecided_counts=undecided_counts,
        stratified_results=monitoring.stratified_results if monitoring else (),
    )
    # An inconclusive audit by segment can still pass, and unlike periods, segments do not test recent rows.
    if verdict.status == MET or (verdict.status == INCONCLUSIVE and monitoring and not monitoring.every):
        verdict = replace(verdict, inconclusive_reason=check_latest_rows(goal, population, decisions, frame))
    if monitoring is not None and Disclosure.from_verdict(verdict).hides_total:
        table = monitoring.table.drop(columns="favorable_rate", errors="ignore")  # It adds up to the total.
        monitoring = replace(monitoring, table=table)
    return verdict, monitoring


def _detect_persons(
    frame: pd.DataFrame, role_names: list, groups: Groups, outcomes: np.ndarray
) -> PersonDetection | None:
    """Detect persons by the columns other than `role_names`, which hold decisions, scores or segments."""
    is_protected = np.isin(np.arange(frame.shape[1]), groups.column_indices)
    is_excluded = frame.columns.isin(role_names) & ~is_protected
    if (is_protected | is_excluded).all():
        return None
    # The excluded columns are zeroed instead of dropped, because `groups` refers to columns by index.
    frame = frame.copy(deep=False)
    for column_index in np.flatnonzero(is_excluded):
        frame.isetitem(column_index, np.zeros(len(frame)))
    return detect_persons(frame, groups, outcomes)
