"""Split a table into training and held-out rows, and validate the held-out rows of an evaluation."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from ..checks import find_copies
from ..decisions.policy import check_sample_costs
from ..fairness.counts import FAVORABLE, Population
from ..groups import Groups
from ..groups.folds import MIN_PERIOD_COUNT, convert_to_times, encode_times, select_latest_rows
from ..groups.matching import encode_outcomes
from ..groups.persons import encode_person_ids, find_training_duplicates, measure_row_overlap
from ..groups.splitters import fair_stratified_train_test_split
from ..utils.validation import check_sample_weight, convert_to_frame, convert_to_series, select_fitted_columns

if TYPE_CHECKING:
    from ..search.estimator import OrbisSearch

# If a larger fraction of the test rows are training rows, the test rows were not held out.
_MAX_OVERLAP = 0.5


class TrainTestSplit(NamedTuple):
    """The index labels of the training and the held-out rows, and a person code for each row of the table."""

    train: pd.Index
    test: pd.Index
    people: pd.Series | None  # None if the rows are independent
    has_duplicates: bool  # whether `people` groups duplicate records, because no persons were given
    excluded_count: int  # the rows not in `test`, because they duplicate a training row or share its person
    returning_count: int  # the rows of `test`, from a later time, whose person also has training rows


def hold_out(
    X: pd.DataFrame,
    y: pd.Series,
    *,
    favorable_labels: list,
    protected_attributes: list[dict],
    people: pd.Series | None = None,
    time: pd.Series | None = None,
    first_test_row: int | None = None,
    test_size: float = 0.25,
    random_state: Any = None,
) -> TrainTestSplit:
    """Select the held-out rows: by `first_test_row`, or else by `time`, or else as a stratified sample.

    No duplicate of a training row is held out, nor a row of a person with training rows unless it is later
    than all training rows. `X` must have no identifier, which would mask duplicate records. Each pipeline.py
    calls this function, so its signature and its results must not change.
    """
    is_favorable = encode_outcomes(y, favorable_labels)[0]
    times = None if time is None else encode_times(convert_to_times(time, X))
    duplicate_codes = find_copies(X, is_favorable)
    person_codes = duplicate_codes if people is None else encode_person_ids(people, X)
    if first_test_row is not None:
        is_test = np.asarray(X.index >= first_test_row)
    elif times is not None:
        is_test = select_latest_rows(times, test_size) if np.ptp(times) else np.zeros(len(X), dtype=bool)
    else:
        info: dict = {"favorable_labels": favorable_labels, "protected_attributes": protected_attributes}
        options = {"test_size": test_size, "people": person_codes, "random_state": random_state}
        is_test = X.index.isin(fair_stratified_train_test_split(X, y, **info, **options)[1].index)
    if times is not None and (period_count := len(np.unique(times[~is_test]))) < MIN_PERIOD_COUNT:
        raise ValueError(
            f"Time-series cross-validation requires at least {MIN_PERIOD_COUNT} training periods in time "
            f"column {getattr(time, 'name', 'time')!r}, got {period_count}. "
            "Use a finer resolution or omit time."
        )

    is_returning = is_test & (person_codes is not None and np.isin(person_codes, person_codes[~is_test]))
    is_excluded = is_returning & (times is None or times <= times[~is_test].max())
    if first_test_row is not None or times is not None:
        is_excluded |= find_training_duplicates(X, is_test, duplicate_codes)
    # The search detects duplicates within the training rows, so a refit must be given the same codes.
    if person_codes is None and (codes := find_copies(X[~is_test], is_favorable[~is_test])) is not None:
        person_codes = len(X) + np.arange(len(X))
        person_codes[~is_test] = codes
    return TrainTestSplit(
        train=X.index[~is_test],
        test=X.index[is_test & ~is_excluded],
        people=None if person_codes is None else pd.Series(person_codes, X.index),
        has_duplicates=people is None and person_codes is not None,
        excluded_count=int(is_excluded.sum()),
        returning_count=int((is_returning & ~is_excluded).sum()),
    )


class HeldOutRows(NamedTuple):
    """The test rows of an evaluation, without duplicates of training rows."""

    X: pd.DataFrame
    y: pd.Series
    population: Population  # duplicate records count as one person
    times: pd.Series | None
    incumbent: np.ndarray | None  # its decisions; None if it was not given or no row has an outcome
    duplicate_count: int  # the rows that duplicate an earlier test row, if no persons were given
    excluded_count: int  # the rows that were removed as duplicates of training rows


def build_population(
    search: OrbisSearch, X: Any, y: pd.Series, sample_weight: Any, people: Any, sample_costs: Any = None
) -> Population:
    """Encode rows for counting the decisions of `search`, with the eligibility rules that each fails."""
    frame, model = convert_to_frame(X), search.best_estimator_
    groups, weights = Groups.of(frame, search.protected_attributes), check_sample_weight(sample_weight, X)
    population = Population.from_outcomes(
        groups, *_encode_labels(search, y), weights, encode_person_ids(people, X)
    )
    failures = (
        model.policy_.find_failures(_select_features(search, frame)) if model.policy_.eligibility else None
    )
    return replace(population, costs=check_sample_costs(sample_costs, X), rule_failures=failures)


def validate_held_out_rows(
    search: OrbisSearch,
    train: tuple[pd.DataFrame, pd.Series],
    X: Any,
    y: Any,
    time: Any,
    incumbent: Any,
    **columns: Any,
) -> HeldOutRows:
    """Convert the test arguments of `evaluate`, and remove the rows that duplicate a training row."""
    from ..search.problem import parse_incumbent_decisions

    counts = search.cross_validated_.selection_counts
    for name, totals in ("sample_weight", counts.rows), ("sample_costs", counts.costs):
        if (columns[name] is None) != (totals is None):
            raise ValueError(
                "The verdict pools the cross-validated and the test rows, so they must be counted alike. "
                f"Pass {name} to both fit and evaluate, or to neither."
            )
    frame, labels = convert_to_frame(X), convert_to_series(y, X, "y_test", require_complete=False)
    population, duplicate_count = build_population(search, X, labels, **columns), 0
    rows, duplicate_codes = _find_new_rows(search, train, frame, population.outcomes == FAVORABLE)
    if population.people is None and duplicate_codes is not None:
        population = replace(population, people=duplicate_codes)
        duplicate_count = len(rows) - len(np.unique(duplicate_codes[rows]))
    if incumbent is not None:
        rate = search.cross_validated_.goal.selection_rate
        incumbent = parse_incumbent_decisions(
            incumbent, X, search.classes_, search.favorable_labels, rate, population
        )
    return HeldOutRows(
        X=frame.iloc[rows],
        y=labels.iloc[rows],
        population=population.take(rows),
        times=None if time is None else convert_to_times(time, X).iloc[rows],
        incumbent=incumbent[rows] if incumbent is not None and labels.iloc[rows].notna().any() else None,
        duplicate_count=duplicate_count,
        excluded_count=len(frame) - len(rows),
    )


def _select_features(search: OrbisSearch, frame: pd.DataFrame) -> pd.DataFrame:
    model = search.best_estimator_
    return select_fitted_columns(frame, model.features_, model, model.feature_positions_)


def _encode_labels(search: OrbisSearch, labels: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Call `encode_outcomes`, but allow that all labels are missing, as those of recent rows can be."""
    if labels.isna().all():
        return np.zeros(len(labels), dtype=bool), np.zeros(len(labels), dtype=bool)
    return encode_outcomes(labels, search.favorable_labels, search.unfavorable_labels)


def _find_new_rows(
    search: OrbisSearch, train: tuple[pd.DataFrame, pd.Series], X: pd.DataFrame, is_favorable: np.ndarray
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the indices of the test rows that duplicate no training row, and any duplicate codes."""
    X_train, y_train = train
    # Distinct persons can have identical feature vectors, but then also within the training rows.
    _check_overlap(*measure_row_overlap(_select_features(search, X_train), _select_features(search, X)))
    all_rows = pd.concat([X_train, X], join="inner", ignore_index=True)
    codes = find_copies(all_rows, np.concatenate([_encode_labels(search, y_train)[0], is_favorable]))
    if codes is None:
        return np.arange(len(X)), None
    train_codes, test_codes = np.split(codes, [len(X_train)])
    is_duplicate = np.isin(test_codes, train_codes)
    _check_overlap(is_duplicate.mean())
    return np.flatnonzero(~is_duplicate), test_codes


def _check_overlap(overlap: float, chance_overlap: float = 0) -> None:
    if overlap > chance_overlap + _MAX_OVERLAP:
        raise ValueError(
            f"{overlap:.0%} of the test rows are training rows, so the report would overrate the model. "
            "Split with fair_stratified_train_test_split, which keeps duplicate records together."
        )
