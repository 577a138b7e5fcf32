"""Compare a table with a baseline: population stability, accuracy by period, and the cause of an alarm."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ..checks.screening import find_output_columns
from ..fairness.comparisons import list_partitions
from ..fairness.constraints import RATE_OUTCOMES
from ..fairness.counts import FAVORABLE, KNOWN_OUTCOMES, NO_OUTCOME, Population, compute_ratio
from ..groups import MIN_DISCLOSURE_COUNT
from ..utils.columns import convert_to_floats, infer_column_kind, sample_row_indices
from ..utils.errors import Parameter, ParameterError
from ..utils.validation import convert_to_frame, format_values
from .adjusted import encode_categories
from .disclosure import select_disclosable
from .inputs import Segments
from .score_outcomes import compute_auc, compute_membership

if TYPE_CHECKING:
    from .monitoring import Alarm

_BASELINE = Parameter("baseline")
_BIN_COUNT = 10
_MAX_CATEGORY_COUNT = 200  # A bin index must fit in a uint8.
# The customary thresholds of the population stability index. They apply only to a significant shift.
MIN_PSI_BY_SHIFT = {"major": 0.25, "moderate": 0.1}
_SIGNIFICANCE_LEVEL = 0.01
_MAX_REGRESSION_ROWS = 50_000
_RANKING_COLUMNS = ["feature", "psi", "lowest_rate_change", "highest_rate_change", "contribution"]


def select_drift_columns(
    frame: pd.DataFrame, baseline: Any, optional: Iterable = ()
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return both tables without the `optional` columns and those that `predict` wrote. Others must agree."""
    try:
        baseline = convert_to_frame(baseline)
    except ValueError as error:
        raise ParameterError("Invalid ", _BASELINE, f". {error}") from None
    optional = [*optional, *find_output_columns(frame.columns), *find_output_columns(baseline.columns)]
    frame, baseline = (table.loc[:, ~table.columns.isin(optional)] for table in (frame, baseline))
    differences = {
        "lacks the columns": frame.columns.difference(baseline.columns, sort=False),
        "has the extra columns": baseline.columns.difference(frame.columns, sort=False),
    }
    if problems := [f"{label} {format_values(names)}" for label, names in differences.items() if len(names)]:
        raise ParameterError(_BASELINE, f" {' and '.join(problems)}. Give both tables the same columns.")
    if len(baseline) < MIN_DISCLOSURE_COUNT:
        raise ParameterError(_BASELINE, f" needs at least {MIN_DISCLOSURE_COUNT} rows, got {len(baseline)}.")
    return frame, baseline[frame.columns]


def assign_bins(frame: pd.DataFrame, baseline: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Replace each value of both tables by the index of its bin. Bin 0 holds the missing values.

    Numbers and dates are split at the baseline's deciles. Rare and unseen categories share one bin.
    """
    bins, baseline_bins = {}, {}
    for name, column in frame.items():
        bins[name], baseline_bins[name] = _assign_column_bins(column, baseline[name])
    return pd.DataFrame(bins, range(len(frame))), pd.DataFrame(baseline_bins, range(len(baseline)))


def _assign_column_bins(column: pd.Series, baseline: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    filled_columns = [values for values in (column, baseline) if values.iloc[:100].count() or values.count()]
    kinds = set(map(infer_column_kind, filled_columns)) - {"category"}
    if not kinds:
        (codes, categories), (baseline_codes, known) = encode_categories(column), encode_categories(baseline)
        counts = pd.Series(np.bincount(baseline_codes)).iloc[1:].nlargest(_MAX_CATEGORY_COUNT)
        bins = known[[0, *counts.index[counts >= MIN_DISCLOSURE_COUNT]]]
        bin_count = len(bins) + 1  # The index -1, of a category without its own bin, wraps to the last.
        new_codes, new_baseline_codes = (
            (bins.get_indexer(keys) % bin_count).astype(np.uint8) for keys in (categories, known)
        )
        return new_codes[codes], new_baseline_codes[baseline_codes]
    try:
        floats, baseline_floats = (convert_to_floats(values, min(kinds)) for values in (column, baseline))
    except ValueError:
        dtypes = f" has dtype {baseline.dtype} in column {column.name!r}, and the table has {column.dtype}"
        raise ParameterError(_BASELINE, f"{dtypes}. Convert them to one type.") from None
    finite = baseline_floats[np.isfinite(baseline_floats)]
    finite.sort()
    deciles = finite[(np.arange(_BIN_COUNT + 1) * (len(finite) - 1)) // _BIN_COUNT] if len(finite) else finite
    # A value that fills a decile gets its own bin. Otherwise a mostly constant column would have one bin.
    edges = np.union1d(deciles[1:-1], np.nextafter(deciles[1:][np.diff(deciles) == 0], -np.inf))

    def count_edges_below(values: np.ndarray) -> np.ndarray:
        codes = (~np.isnan(values)).view(np.uint8)
        for edge in edges:  # For few edges, this is several times as fast as a binary search.
            codes += values > edge
        return codes

    return count_edges_below(floats), count_edges_below(baseline_floats)


def _iterate_bins(frame: pd.DataFrame, baseline: pd.DataFrame) -> Iterator[tuple[Any, Any, int]]:
    """Yield each column of both results of `assign_bins`, and its number of bins."""
    for name in frame:
        codes, baseline_codes = frame[name].to_numpy(), baseline[name].to_numpy()
        yield codes, baseline_codes, int(max(codes.max(), baseline_codes.max())) + 1


def _compute_shares(totals: np.ndarray) -> np.ndarray:
    return compute_ratio(totals, totals.sum(axis=-1, keepdims=True))


def _compute_psi(shares: np.ndarray, sizes: Any, baseline_shares: np.ndarray, baseline_size: int) -> Any:
    """Return the population stability index. A bin that is empty in one table counts as half a row."""
    floored = np.where(shares > 0, shares, np.minimum(0.5 / sizes, baseline_shares))
    baseline_floored = np.where(baseline_shares > 0, baseline_shares, np.minimum(0.5 / baseline_size, shares))
    return np.nansum((floored - baseline_floored) * np.log(compute_ratio(floored, baseline_floored)), axis=-1)


def _get_segment_label(segments: Segments) -> str:
    return "period" if segments.every else "segment"


def compute_drift(
    frame: pd.DataFrame,
    baseline: pd.DataFrame,
    population: Population,
    segments: Segments | None = None,
    baseline_weights: np.ndarray | None = None,
) -> pd.DataFrame:
    """Return the population stability index of each column: over all rows, and then in each segment.

    `frame` and `baseline` are the results of `assign_bins`. `p_value` tests for equal distributions, under
    which the scaled index has a chi-square distribution.
    """
    from scipy.special import chdtrc

    names, weights = ["all", *(segments.names if segments else [])], population.weights
    slots = segments.codes + 1 if segments else np.zeros(len(frame), dtype=np.intp)

    def sum_by_segment(keys: np.ndarray, values: np.ndarray | None, bin_count: int = 1) -> np.ndarray:
        totals = np.bincount(keys, values, len(names) * bin_count).reshape(len(names), bin_count)
        totals[0] = totals.sum(axis=0)  # Slot 0 held the rows that are in no segment.
        return totals

    person_counts = sum_by_segment(slots, None if weights is None else weights > 0)
    if population.people is not None:
        rows = population.row_weights > 0
        pairs = pd.unique(population.people[rows].astype(np.int64) * len(names) + slots[rows])
        person_counts = sum_by_segment(pairs % len(names), None)
        person_counts[0] = len(pd.unique(pairs // len(names)))
    sizes = person_counts.clip(min=1)
    if weights is not None:  # Kish's effective sample size
        totals, squares = sum_by_segment(slots, weights), sum_by_segment(slots, weights**2)
        sizes = np.fmin(sizes, compute_ratio(totals**2, squares))
    # The baseline is assumed to have as many rows for each effective observation as the table.
    statistic_factors = 1 / (1 / sizes[:, 0] + len(frame) / sizes[0, 0] / len(baseline))

    psi, p_values = np.empty((2, len(names), frame.shape[1]))
    for index, (codes, baseline_codes, bin_count) in enumerate(_iterate_bins(frame, baseline)):
        totals = sum_by_segment(slots * bin_count + codes if segments else codes, weights, bin_count)
        shares = _compute_shares(totals)
        baseline_shares = _compute_shares(np.bincount(baseline_codes, baseline_weights, bin_count))
        psi[:, index] = _compute_psi(shares, sizes, baseline_shares, len(baseline))
        degrees_of_freedom = np.count_nonzero(shares + baseline_shares, axis=1) - 1
        p_values[:, index] = chdtrc(degrees_of_freedom.clip(min=1), psi[:, index] * statistic_factors)

    slot_indices, column_indices = np.indices(psi.shape).reshape(2, -1)
    columns = {_get_segment_label(segments): np.take(names, slot_indices)} if segments else {}
    columns |= {
        "feature": frame.columns[column_indices],
        "people": person_counts[slot_indices, 0].astype(int),
    }
    table = pd.DataFrame(columns | {"psi": psi.ravel(), "p_value": p_values.ravel()})
    significant_psi = table.psi.where(table.p_value < _SIGNIFICANCE_LEVEL)
    conditions = [significant_psi >= min_psi for min_psi in MIN_PSI_BY_SHIFT.values()]
    table["shift"] = np.select(conditions, list(MIN_PSI_BY_SHIFT), "none")
    table = table.iloc[np.lexsort([-table.psi, slot_indices])]
    return table[table.people >= MIN_DISCLOSURE_COUNT].reset_index(drop=True)


def compute_accuracy_by_segment(
    population: Population, decisions: np.ndarray | None, segments: Segments, scores: np.ndarray | None = None
) -> pd.DataFrame:
    """Return the accuracy of `decisions` and the AUC of `scores` in each segment that can be disclosed."""
    label, table, person_counts = _get_segment_label(segments), [], []
    labeled_rows = np.flatnonzero((population.outcomes != NO_OUTCOME) & (population.row_weights > 0))
    for code, indices in pd.Series(labeled_rows).groupby(segments.codes[labeled_rows]).indices.items():
        segment = population.take(rows := labeled_rows[indices])
        people = rows if segment.people is None else segment.people
        person_counts.append([len(pd.unique(people[segment.outcomes == value])) for value in KNOWN_OUTCOMES])
        row = {label: segments.names[code] if code >= 0 else None, "people": len(pd.unique(people))}
        if decisions is not None:
            correct = segment.count_selected(decisions[rows] == (segment.outcomes == FAVORABLE)).by_outcome
            totals = segment.counts.weight_by_outcome
            row["accuracy"] = correct.sum() / totals.sum()
            row["balanced_accuracy"] = compute_ratio(correct, totals)[KNOWN_OUTCOMES].mean()
        table.append(row if scores is None else row | {"auc": compute_auc(segment, scores[rows])})
    if not table:
        return pd.DataFrame(columns=[label, "people"])

    # The audit publishes the same figures over all rows, including those in no segment.
    frame = pd.DataFrame(table)
    masks = np.eye(len(frame), dtype=bool)[has_name := frame[label].notna()]
    is_shown, *has_rates = (
        select_disclosable(masks, counts, np.ones((1, len(frame)), dtype=bool))
        for counts in (frame.people.to_numpy(), *np.transpose(person_counts))
    )
    frame = frame[has_name]
    if decisions is not None:
        frame["balanced_accuracy"] = frame.balanced_accuracy.where(np.all(has_rates, axis=0))
    return frame[is_shown].reset_index(drop=True)


def rank_alarm_features(
    alarm: Alarm,
    frame: pd.DataFrame,
    population: Population,
    decisions: np.ndarray,
    baseline: pd.DataFrame,
    baseline_population: Population,
    is_ratio: bool,
) -> pd.DataFrame:
    """Rank the features by the change in the alarm's ratio, or difference, that their shift accounts for.

    `frame` and `baseline` are the results of `assign_bins`. The decisions are regressed on the bins of all
    features together, so a feature gets no credit for a correlated one. Its effect on a group's rate is its
    coefficients times the change in that group's bins.
    """
    from scipy import sparse
    from sklearn.linear_model import Ridge

    # A baseline without outcomes has no error rates, so all rows of the two groups are then compared.
    rate = alarm.rate if (baseline_population.outcomes != NO_OUTCOME).any() else "favorable_rate"
    weights, baseline_weights = (
        _weight_sides(alarm, rate, rows) for rows in (population, baseline_population)
    )
    if len(weights) < 2 or len(baseline_weights) < 2 or frame.empty:
        return pd.DataFrame(columns=_RANKING_COLUMNS)

    rows = np.flatnonzero(weights.any(axis=0))
    rows = rows[sample_row_indices(len(rows), _MAX_REGRESSION_ROWS)]
    row_weights = weights[:, rows].sum(axis=0)
    blocks, share_changes, psi = [sparse.csr_array((weights[:, rows] / row_weights).T)], [], []
    for codes, baseline_codes, bin_count in _iterate_bins(frame, baseline):
        blocks.append(sparse.eye_array(bin_count, format="csr")[codes[rows]])
        totals = np.array(
            [
                [np.bincount(bins, side, bin_count) for side in sides]
                for bins, sides in [(codes, weights), (baseline_codes, baseline_weights)]
            ]
        )
        # The shares are those of the lowest side, of the highest, and of both.
        shares, baseline_shares = _compute_shares(np.hstack([totals, totals.sum(axis=1, keepdims=True)]))
        share_changes.append((shares - baseline_shares)[:2])
        psi.append(_compute_psi(shares[2], len(frame), baseline_shares[2], len(baseline)))
    model = Ridge(solver="lsqr", tol=1e-6)
    model.fit(sparse.hstack(blocks, "csr"), decisions[rows].astype(float), row_weights / row_weights.mean())
    coefficients = np.split(model.coef_, np.cumsum([block.shape[1] for block in blocks]))[1:-1]
    changes = np.transpose(list(map(np.matmul, share_changes, coefficients, strict=True)))

    rates = _weight_sides(alarm, alarm.rate, population)
    rates = (rates @ decisions / rates.sum(axis=1))[:, None]
    previous_rates = (rates - changes).clip(1e-6, 1)
    compare = compute_ratio if is_ratio else np.subtract
    columns = [frame.columns, psi, *changes, compare(*rates) - compare(*previous_rates)]
    table = pd.DataFrame(dict(zip(_RANKING_COLUMNS, columns, strict=True)))
    return table.sort_values("contribution", kind="stable", ignore_index=True)


def _weight_sides(alarm: Alarm, rate: str, population: Population) -> np.ndarray:
    """Return each row's weight in `rate` on the alarm's two sides. A side of too few persons is omitted."""
    members = {
        side: side_members
        for partition in list_partitions(population.groups)
        for side, side_members in zip(partition.sides, partition.members, strict=True)
    }
    weights = population.row_weights * RATE_OUTCOMES[rate][population.outcomes]
    person_counts = population.counts.people_by_outcome @ RATE_OUTCOMES[rate]
    sides = [members[side] for side in (alarm.lowest, alarm.highest) if side in members]
    sides = [side for side in sides if round(side @ person_counts, 6) >= MIN_DISCLOSURE_COUNT]
    return np.array([weights * compute_membership(population, side) for side in sides])
