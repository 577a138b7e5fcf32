"""Solve for the size of each group-and-class intersection at given repair levels.

With two classes, the favorable rate of the leading group and the bias level determine every other group's
rate. Each group then changes just enough to reach its rate. A higher leading rate means more favorable and
fewer unfavorable rows, so exactly one rate meets the imbalance level: the root of a monotone function.

With more classes, that problem is solved for the two *sides*, unfavorable and favorable. Each side is then
distributed over its classes by iterative proportional fitting.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..groups import MIN_GROUP_SIZE
from ..utils.errors import Parameter, ParameterError
from ..utils.schemas import check_parameters

# A bias level above 1 grows or shrinks the table by at most this factor.
_MAX_GROWTH_FACTOR = 4
# When rows are dropped, the leading group's odds reach at most this multiple of its own or the target odds.
_MAX_ODDS_FACTOR = 10
_MAX_ABS_LOG_ODDS = 30
_MAX_RAKING_ITERATIONS = 1000


def repair_sizes(
    counts: Any,
    imbalance_repair_level: float,
    bias_repair_level: float,
    sampling_strategy: str = "over",
    *,
    favorable_classes: Any = (-1,),
    group_shift: Any = None,
    compared: Any = None,
    replacement: bool = False,
    n_jobs: int | None = None,
) -> np.ndarray:
    """Compute the size of each group-and-class intersection after a repair.

    Parameters
    ----------
    counts : array-like of shape (n_groups, n_classes)
        The row count of each intersection.
    imbalance_repair_level : float
        The fraction of the way to 1 that each class's ratio to the next more frequent class moves.
    bias_repair_level : float
        The fraction of the way to 1 that each group's favorable rate over the leading group's moves.
        Each unit above 1 adds `group_shift` to the groups' log-odds.
    sampling_strategy : {"over", "under", "mixed", "minimum", "maximum"}, default="over"
        "over" adds rows, "under" drops rows, and "mixed" does both and keeps the total. "minimum" and
        "maximum" give every intersection the smallest or the largest size, and require both levels to be 1.
    favorable_classes : sequence of int, default=(-1,)
        The indices of the favorable columns of `counts`.
    group_shift : array-like of shape (n_groups,), default=None
        By default, 1 for the group with the lowest rate, 0 for the leading one, and proportional in between.
    compared : array-like of bool of shape (n_groups,), default=None
        A group that is not compared keeps its ratio to the leading group. By default, all are compared.
    replacement, n_jobs
        They have no effect, and are accepted so that the parameters of `OrbisSampler` can be passed.

    Returns
    -------
    ndarray of shape (n_groups, n_classes)
        The new sizes. Exactly the intersections that were empty are empty.

    Examples
    --------
    >>> repair_sizes([[200, 100], [200, 500]], 1, 1).tolist()
    [[200, 200], [500, 500]]
    >>> repair_sizes([[200, 100], [200, 500]], 1, 1, sampling_strategy="under").tolist()
    [[100, 100], [200, 200]]
    """
    sizes = np.array(counts, dtype=float)
    is_count = np.isfinite(sizes) & (sizes >= 0) & (sizes == np.rint(sizes))
    if sizes.ndim != 2 or sizes.shape[1] < 2 or not is_count.all():
        raise ValueError(
            "counts must be non-negative integers of shape (n_groups, n_classes), such as "
            "[unfavorable, favorable] for each group."
        )
    levels = {"imbalance_repair_level": imbalance_repair_level, "bias_repair_level": bias_repair_level}
    options = {"sampling_strategy": sampling_strategy, "replacement": replacement, "n_jobs": n_jobs}
    check_parameters("orbis", levels | options)
    classes = np.arange(sizes.shape[1])
    is_favorable = np.isin(classes, favorable_classes) | np.isin(classes - len(classes), favorable_classes)
    if not 0 < is_favorable.sum() == np.size(favorable_classes) < len(classes):
        raise ValueError(
            f"favorable_classes must be the indices of some, but not all, of the {len(classes)} columns of "
            f"counts, got {favorable_classes!r}."
        )
    is_compared = np.ones(len(sizes), dtype=bool) if compared is None else np.asarray(compared, dtype=bool)
    problem = SizeProblem(sizes, is_favorable, is_compared, sizes.sum(axis=1), np.zeros(len(sizes), int))
    new_sizes = problem.solve_sizes(imbalance_repair_level, bias_repair_level, sampling_strategy, group_shift)
    return round_sizes(new_sizes)


def round_sizes(sizes: np.ndarray) -> np.ndarray:
    """Round to integers, but keep at least one row in each non-empty cell."""
    return np.maximum(np.rint(sizes), sizes > 0).astype(np.int64)


@dataclass(frozen=True)
class SizeProblem:
    """Cell sizes to repair. They may be total weights, scaled to a mean of about 1 per row.

    `reference_bits` has a bit for each one-sided attribute, which is set for its reference groups. A group
    may stay below those that lack one of its bits.
    """

    old_sizes: np.ndarray  # (n_groups, n_classes)
    is_favorable: np.ndarray  # (n_classes,)
    is_compared: np.ndarray  # (n_groups,)
    group_row_counts: np.ndarray
    reference_bits: np.ndarray

    def solve_sizes(
        self, imbalance_level: float, bias_level: float, strategy: str, group_shift: Any
    ) -> np.ndarray:
        """Return the new sizes, before rounding."""
        if strategy in ("minimum", "maximum"):
            return self._compute_equal_sizes(imbalance_level, bias_level, strategy)
        sizes = self.old_sizes.astype(float)
        sides = _sum_by_side(sizes, self.is_favorable)
        if not sides.any(axis=0).all():
            return sizes
        class_shares = _compute_class_shares(sizes.sum(axis=0), imbalance_level)
        target_odds = class_shares[self.is_favorable].sum() / class_shares[~self.is_favorable].sum()
        if sides.all(axis=1).any():
            rates, shifts = self._compute_target_rates(sides, bias_level, group_shift)
            new_sides = _solve_sides(sides, target_odds, rates, shifts, strategy)
        else:
            totals = sides.sum(axis=0)
            new_sides = sides * _resize_to_odds(totals[None], np.array([target_odds]), strategy) / totals
        return _distribute_over_classes(sizes, self.is_favorable, new_sides, class_shares, strategy)

    def _compute_equal_sizes(self, imbalance_level: float, bias_level: float, strategy: str) -> np.ndarray:
        """A group that is not compared, such as a few rows of unknown sex, affects only its own size."""
        if imbalance_level != 1 or bias_level != 1 or self.reference_bits.any():
            raise ParameterError(
                Parameter("sampling_strategy", strategy),
                " makes all intersections equal, which requires ",
                Parameter("imbalance_repair_level", 1),
                ", ",
                Parameter("bias_repair_level", 1),
                " and no one-sided attribute. Otherwise use 'over', 'under' or 'mixed'.",
            )
        is_occupied = self.old_sizes > 0
        if strategy == "maximum":
            sizes = self.old_sizes.max(axis=1).astype(float)
            sizes[self.is_compared] = sizes[self.is_compared].max(initial=0)
        else:
            sizes = np.where(is_occupied, self.old_sizes, np.inf).min(axis=1)
            sizes = np.minimum(sizes, sizes[self.is_compared].min(initial=np.inf))
        return np.where(is_occupied, sizes[:, None], 0)

    def _compute_target_rates(
        self, sides: np.ndarray, bias_level: float, group_shift: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """For the groups with rows on both sides, return each rate over the highest, and a log-odds shift."""
        has_both = sides.all(axis=1)
        rates, bits = sides[has_both, 1] / sides[has_both].sum(axis=1), self.reference_bits[has_both]
        is_compared, is_large = self.is_compared[has_both], self.group_row_counts[has_both] >= MIN_GROUP_SIZE
        # A leader has the highest rate among the large compared groups, if there are any.
        leaders = _find_leaders(np.lexsort((rates, is_large, is_compared)), bits)
        ratios = rates / rates[leaders]
        is_moved = is_compared & ((ratios <= 1) | (bits == bits[leaders]))
        new_rates = rates[leaders] * _move_toward_one(ratios, min(bias_level, 1) * is_moved)
        if group_shift is None:
            deficits = (_compute_log_odds(rates[leaders]) - _compute_log_odds(rates)).clip(min=0) * is_moved
            unit_shifts = deficits / deficits.max() if deficits.max() > 1e-9 else np.zeros_like(deficits)
        else:
            unit_shifts = np.asarray(group_shift, dtype=float)[has_both]
        return new_rates / new_rates.max(), max(bias_level - 1, 0) * unit_shifts

    def measure_levels(self, new_sizes: np.ndarray) -> dict[str, float]:
        """Return the levels that `new_sizes` reach, each for the ratio that started furthest from 1."""
        levels, totals = {"imbalance": np.nan, "bias": np.nan}, self.old_sizes.sum(axis=0)
        order = np.argsort(totals, kind="stable")[np.count_nonzero(totals == 0) :]
        if len(order) > 1:
            old, new = (sizes[order[:-1]] / sizes[order[1:]] for sizes in (totals, new_sizes.sum(axis=0)))
            levels["imbalance"] = _infer_level(old.min(), new[old.argmin()])

        is_measured = self.is_compared & self.old_sizes.any(axis=1)
        if is_measured.sum() < 2 or not self.old_sizes[is_measured][:, self.is_favorable].any():
            return levels
        old, new = (
            sizes[:, self.is_favorable].sum(axis=1) / sizes.sum(axis=1)
            for sizes in (self.old_sizes[is_measured], new_sizes[is_measured])
        )
        leaders = _find_leaders(np.argsort(-old, kind="stable")[::-1], self.reference_bits[is_measured])
        ratios = np.divide(old, old[leaders], out=np.ones(len(old)), where=old[leaders] > 0)
        lowest_rate, leading_rate = new[ratios.argmin()], new[leaders[ratios.argmin()]]
        if lowest_rate > leading_rate and new.max() < 1:
            levels["bias"] = float(1 + _compute_log_odds(lowest_rate) - _compute_log_odds(leading_rate))
        else:
            levels["bias"] = _infer_level(ratios.min(), lowest_rate / (leading_rate or 1))
        return levels


def _find_leaders(order: np.ndarray, reference_bits: np.ndarray) -> np.ndarray:
    """For each group, return the last group in `order` that it must not stay below, which may be itself."""
    leaders = np.empty_like(order)
    for bits in set(reference_bits.tolist()):
        leaders[reference_bits == bits] = order[reference_bits[order] & bits == bits][-1]
    return leaders


def _move_toward_one(ratio: Any, level: Any) -> Any:
    """Apply the paper's Equation 2 to `ratio` or its inverse, whichever is at most 1."""
    lower_ratio = np.minimum(ratio, 1 / ratio)
    moved_ratio = lower_ratio + level * (1 - lower_ratio)
    return np.where(ratio <= 1, moved_ratio, 1 / moved_ratio)


def _infer_level(old_ratio: float, new_ratio: float) -> float:
    return 1.0 if old_ratio == 1 else float((new_ratio - old_ratio) / (1 - old_ratio))


def _compute_log_odds(rate: Any) -> Any:
    return np.log(rate / (1 - rate))


def _compute_class_shares(totals: np.ndarray, imbalance_level: float) -> np.ndarray:
    """Return each class's share after its ratio to the next more frequent class has moved toward 1."""
    order = np.argsort(-totals, kind="stable")[: np.count_nonzero(totals)]
    sizes = np.zeros(len(totals))
    sizes[order] = np.cumprod([1, *_move_toward_one(totals[order[1:]] / totals[order[:-1]], imbalance_level)])
    return sizes / sizes.sum()


# Two sides: arrays of [unfavorable, favorable] sizes, with one row for each group


def _sum_by_side(sizes: np.ndarray, is_favorable: np.ndarray) -> np.ndarray:
    return np.column_stack([sizes[:, ~is_favorable].sum(axis=1), sizes[:, is_favorable].sum(axis=1)])


def _solve_sides(
    sides: np.ndarray, target_odds: float, rates: np.ndarray, shifts: np.ndarray, strategy: str
) -> np.ndarray:
    """Return sizes with relative `rates` and overall `target_odds`. `shifts` shrink to bound the total."""

    def solve_with_shifts(fraction: float) -> np.ndarray:
        return _balance_sides(sides, target_odds, rates, fraction * shifts, strategy)

    new_sides = solve_with_shifts(1)
    if not shifts.any() or strategy == "mixed":
        return new_sides
    if strategy == "over":
        limit, sign = _MAX_GROWTH_FACTOR * sides.sum() - sides.size / 2, 1  # Rounding may add rows.
    else:
        limit, sign = solve_with_shifts(0).sum() / _MAX_GROWTH_FACTOR, -1
    if sign * (new_sides.sum() - limit) <= 0:
        return new_sides
    fraction = _find_root(lambda fraction: sign * np.log(solve_with_shifts(fraction).sum() / limit), 0, 1)
    return solve_with_shifts(fraction)


def _balance_sides(
    sides: np.ndarray, target_odds: float, rates: np.ndarray, shifts: np.ndarray, strategy: str
) -> np.ndarray:
    """Solve for the leading rate at which the whole table has `target_odds`."""
    has_both = sides.all(axis=1)
    repairable = sides[has_both]

    def compute_sides(leading_log_odds: float) -> np.ndarray:
        new_rates = rates / (1 + np.exp(-leading_log_odds))
        resized = _resize_to_odds(repairable, new_rates / (1 - new_rates) * np.exp(shifts), strategy)
        # A group with one side has no rate to repair. When rows are dropped, it scales with its side.
        result = sides.copy() if strategy == "over" else sides * resized.sum(axis=0) / repairable.sum(axis=0)
        result[has_both] = resized
        return result

    def compute_residual(leading_log_odds: float) -> float:
        unfavorable, favorable = compute_sides(leading_log_odds).sum(axis=0)
        return np.log(favorable / unfavorable / target_odds)

    if strategy == "over":
        return compute_sides(_find_root(compute_residual, -_MAX_ABS_LOG_ODDS, _MAX_ABS_LOG_ODDS))
    max_odds = _MAX_ODDS_FACTOR * max(target_odds, (repairable[:, 1] / repairable[:, 0]).max())
    max_log_odds = np.log(max_odds) - min(shifts.min(), 0)
    new_sides = compute_sides(_find_root(compute_residual, -_MAX_ABS_LOG_ODDS, max_log_odds))
    if compute_residual(max_log_odds) < 0:  # The leading group is too small to raise the overall odds.
        surplus = new_sides[:, 1] - target_odds * new_sides[:, 0]
        new_sides[surplus < 0] *= surplus[surplus >= 0].sum() / -surplus[surplus < 0].sum()
    return new_sides * sides.sum() / new_sides.sum() if strategy == "mixed" else new_sides


def _resize_to_odds(sides: np.ndarray, odds: np.ndarray, strategy: str) -> np.ndarray:
    """Give each group its `odds` by growing one side, by shrinking one side, or at a constant total."""
    unfavorable, favorable = sides.T
    if strategy == "mixed":
        new_unfavorable = (unfavorable + favorable) / (1 + odds)
    else:
        new_unfavorable = (np.maximum if strategy == "over" else np.minimum)(unfavorable, favorable / odds)
    return np.column_stack([new_unfavorable, new_unfavorable * odds])


def _find_root(function: Callable[[float], float], low: float, high: float) -> float:
    """Return the root of an increasing function, or the nearer bound, by the Illinois method.

    Importing SciPy's solvers takes longer than repairing a small table.
    """
    previous, previous_value = low, function(low)
    if previous_value >= 0:
        return low
    current, current_value = high, function(high)
    if current_value <= 0:
        return high
    for _ in range(200):
        estimate = current - current_value * (current - previous) / (current_value - previous_value)
        value = function(estimate)
        if abs(value) < 1e-14 or estimate == current:
            break
        if (value > 0) == (current_value > 0):
            previous_value /= 2  # Otherwise one bound would never move.
        else:
            previous, previous_value = current, current_value
        current, current_value = estimate, value
    return estimate


# More than two classes


def _distribute_over_classes(
    sizes: np.ndarray, is_favorable: np.ndarray, new_sides: np.ndarray, shares: np.ndarray, strategy: str
) -> np.ndarray:
    """Return sizes at which groups have the rates of `new_sides`, and classes have their `shares`."""
    if len(is_favorable) == 2:
        return new_sides[:, is_favorable.astype(np.intp)]
    proportions = _fit_proportions(sizes, is_favorable, new_sides, shares)
    if strategy == "mixed":
        return proportions * sizes.sum() / proportions.sum()
    scales = sizes[sizes > 0] / proportions[sizes > 0]
    feasible_sizes = proportions * (scales.max() if strategy == "over" else scales.min())
    return _minimize_change(feasible_sizes, sizes, is_favorable, strategy)


def _fit_proportions(
    old_sizes: np.ndarray, is_favorable: np.ndarray, new_sides: np.ndarray, shares: np.ndarray
) -> np.ndarray:
    """Scale the classes to their shares and the groups to their rates, in turn.

    Empty cells can make the two incompatible. Then the first iteration is returned, which meets the rates.
    """
    side_shares = _divide_safely(new_sides, new_sides.sum(axis=1, keepdims=True))

    def scale_to_sides(sizes: np.ndarray, sides: np.ndarray) -> np.ndarray:
        factors = _divide_safely(sides, _sum_by_side(sizes, is_favorable))
        return sizes * factors[:, is_favorable.astype(np.intp)]

    def run_iteration(sizes: np.ndarray) -> np.ndarray:
        sizes = sizes * _divide_safely(shares, sizes.sum(axis=0))
        return scale_to_sides(sizes, side_shares * sizes.sum(axis=1, keepdims=True))

    first_sizes = run_iteration(scale_to_sides(old_sizes, new_sides))
    # Fixed group sizes converge quickly, but a group that alone has some class may need to grow.
    for fixes_group_sizes in True, False:
        sizes = first_sizes
        for _ in range(_MAX_RAKING_ITERATIONS):
            sizes = run_iteration(sizes)
            if fixes_group_sizes:
                sizes = scale_to_sides(sizes, new_sides)
            if (np.abs(sizes.sum(axis=0) / sizes.sum() - shares) <= 1e-9 * shares).all():
                return sizes
    return first_sizes


def _minimize_change(
    feasible_sizes: np.ndarray, old_sizes: np.ndarray, is_favorable: np.ndarray, strategy: str
) -> np.ndarray:
    """Move each cell toward its old size, as far as the groups' rates and the classes' shares allow.

    The variables of this linear program are the cell sizes and one factor that scales all their totals.
    """
    from scipy import sparse
    from scipy.optimize import linprog

    group_count, class_count = old_sizes.shape
    side_totals = sparse.kron(sparse.eye(group_count), np.array([~is_favorable, is_favorable], dtype=float))
    class_totals = sparse.kron(np.ones((1, group_count)), sparse.eye(class_count))
    totals = sparse.vstack([side_totals, class_totals])
    equations = sparse.hstack([totals, -(totals @ feasible_sizes.ravel())[:, None]])
    cell_bounds = np.sort([old_sizes.ravel(), feasible_sizes.ravel()], axis=0).T
    cost = np.append(np.zeros(old_sizes.size), 1 if strategy == "over" else -1)
    result = linprog(
        cost, A_eq=equations, b_eq=np.zeros(equations.shape[0]), bounds=[*cell_bounds, (0, None)]
    )
    return result.x[:-1].reshape(old_sizes.shape) if result.success else feasible_sizes


def _divide_safely(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Divide, with 0 for the 0 / 0 of an empty cell."""
    return numerator / np.where(denominator > 0, denominator, 1)
