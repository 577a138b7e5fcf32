"""Confidence intervals and significance tests for rates and means, given effective sample sizes.

SciPy is imported inside the functions, because most audits need none of it and it loads slowly.
"""

import math
from functools import lru_cache
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from .counts import compute_ratio

# Below this expected count in any cell, Fisher's exact test replaces the normal approximation.
_MIN_EXPECTED_COUNT = 5


class RateInterval(NamedTuple):
    """Estimated rates and their confidence bounds."""

    estimate: np.ndarray
    low: np.ndarray
    high: np.ndarray


def compute_z_score(confidence: float) -> float:
    """Return the standard normal quantile of a one-sided `confidence`."""
    return NormalDist().inv_cdf(confidence)


def compute_wilson_interval(rate: Any, sample_size: Any, z: np.ndarray | float) -> RateInterval:
    """Compute Wilson's interval at the critical value `z`. The bounds are NaN where `sample_size` is 0."""
    with np.errstate(divide="ignore", invalid="ignore"):
        shrinkage = z**2 / sample_size
        center = (rate + shrinkage / 2) / (1 + shrinkage)
        half_width = np.sqrt(shrinkage * (rate * (1 - rate) + shrinkage / 4)) / (1 + shrinkage)
    low = np.minimum(np.maximum(center - half_width, 0), rate)
    return RateInterval(rate, low, np.clip(center + half_width, rate, 1))


@lru_cache(maxsize=4096)  # small groups often have identical counts
def run_fisher_test(
    first_selected: int, first_size: int, second_selected: int, second_size: int, alternative: str
) -> float:
    """Return the p-value of Fisher's exact test for equal selection rates, "two-sided" or "greater"."""
    from scipy.special import gammaln, softmax  # scipy.stats takes longer to import than a small audit

    total = first_selected + second_selected
    counts = np.arange(max(total - second_size, 0), min(total, first_size) + 1)
    cells = np.array([counts, first_size - counts, total - counts, second_size - total + counts])
    probabilities = softmax(-gammaln(cells + 1).sum(axis=0))  # hypergeometric
    is_as_unlikely = probabilities <= probabilities[first_selected - counts[0]] * (1 + 1e-7)
    return min(
        float(probabilities[counts >= first_selected if alternative == "greater" else is_as_unlikely].sum()),
        1,
    )


def compare_rates(
    rates: np.ndarray, sizes: np.ndarray, reference: int | np.ndarray, correlation: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Test each rate against the one at `reference`, which may differ by rate. Return z-scores and p-values.

    The p-values are two-sided, from the chi-squared test with Yates's correction or from Fisher's exact test.
    """
    reference = np.broadcast_to(reference, len(rates))
    is_reference = reference == np.arange(len(rates))
    pooled = compute_ratio(rates * sizes + rates[reference] * sizes[reference], sizes + sizes[reference])
    inverse_sizes, differences = compute_ratio(1, sizes), rates - rates[reference]
    with np.errstate(invalid="ignore"):
        errors = np.sqrt(pooled * (1 - pooled) * _combine_variances(inverse_sizes, reference, correlation))
    z = np.where(differences == 0, 0, compute_ratio(differences, errors))
    continuity_correction = (inverse_sizes + inverse_sizes[reference]) / 2
    corrected_z = compute_ratio(np.abs(differences) - continuity_correction, errors).clip(min=0)
    p_values = np.array([math.erfc(value / math.sqrt(2)) for value in corrected_z])

    expected_counts = np.minimum(sizes, sizes[reference]) * np.minimum(pooled, 1 - pooled)
    needs_exact_test = (expected_counts < _MIN_EXPECTED_COUNT) & (correlation == 0) & ~is_reference
    selected, totals = np.nan_to_num([rates * sizes, sizes]).round().astype(int).tolist()
    for index in np.flatnonzero(needs_exact_test):
        other = reference[index]
        p_values[index] = run_fisher_test(
            selected[index], totals[index], selected[other], totals[other], "two-sided"
        )
    z[is_reference] = p_values[is_reference] = np.nan
    return z, p_values


def compare_means(
    means: np.ndarray, variances: np.ndarray, sizes: np.ndarray, reference: int, correlation: np.ndarray
) -> np.ndarray:
    """Return the p-values of Welch's t-test against index `reference`. `variances` have ddof=0."""
    from scipy.special import stdtr

    sample_dof = np.where(sizes > 1, sizes - 1, np.nan)
    mean_variances = variances / sample_dof
    errors = np.sqrt(_combine_variances(mean_variances, reference, correlation))
    terms = mean_variances**2 / sample_dof
    welch_dof = compute_ratio((mean_variances + mean_variances[reference]) ** 2, terms + terms[reference])
    p_values = 2 * stdtr(welch_dof, -np.abs(compute_ratio(means - means[reference], errors)))
    p_values[reference] = np.nan
    return p_values


def _combine_variances(variances: np.ndarray, reference: Any, correlation: np.ndarray) -> np.ndarray:
    """Compute the variance of each estimate's difference from the one at index `reference`."""
    with np.errstate(invalid="ignore"):
        covariance_term = 2 * correlation * np.sqrt(variances * variances[reference])
        return (variances + variances[reference] - covariance_term).clip(min=0)
