"""Regress a response on groups and controls with statsmodels, which is slow to import.

statsmodels accepts only a dense design matrix, which a million rows with a few hundred categories make too
large. So the categories stay sparse here, and only the products with the design matrix are replaced.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from statsmodels.base.model import LikelihoodModel
from statsmodels.genmod.families import Binomial, Gaussian
from statsmodels.genmod.generalized_linear_model import GLM
from statsmodels.stats.contrast import ContrastResults
from statsmodels.stats.sandwich_covariance import cov_cluster, cov_white_simple

from ..utils.columns import sample_row_indices

# A direction with a smaller eigenvalue, in columns of unit length, is a linear dependency between them.
_MIN_EIGENVALUE = 1e-10
# After convergence, a Newton step moves separated log odds by about 1 and all others by almost 0.
_MIN_SEPARATION_STEP = 0.2
# Up to this number of indicators, dense products of row chunks are faster than one sparse product.
_MAX_DENSE_WIDTH, _CHUNK_ROW_COUNT = 150, 16_384
_START_SAMPLE_SIZE = 20_000
# Unlike Newton's method, a trust region converges under separation and from poor start values.
_OPTIMIZER = {"method": "minimize", "min_method": "trust-exact", "gtol": 1e-8, "disp": False}
_OPTIMIZER |= {
    "initial_trust_radius": 10,
    "max_trust_radius": 1e9,
    "skip_hessian": True,
    "warn_convergence": False,
}
GROUP_TERM = -1


@dataclass(frozen=True, eq=False)
class Design:
    """A design matrix: the columns of `indicators`, which start with those of the groups, then `numbers`.

    `terms` has each column's control index, or GROUP_TERM. No category is dropped, so the results do not
    depend on the order of controls or categories. The mean of `weights` is 1.
    """

    indicators: sparse.csr_array
    numbers: np.ndarray
    terms: np.ndarray
    weights: np.ndarray

    def multiply(self, coefficients: np.ndarray) -> np.ndarray:
        indicator_count = self.indicators.shape[1]
        return (
            self.indicators @ coefficients[:indicator_count] + self.numbers @ coefficients[indicator_count:]
        )

    def sum_rows(self, factors: np.ndarray) -> np.ndarray:
        return np.concatenate([factors @ self.indicators, factors @ self.numbers])

    def sum_outer_products(self, factors: np.ndarray) -> np.ndarray:
        roots, indicators = np.sqrt(factors), self.indicators.copy()
        indicators.data *= roots.repeat(np.diff(indicators.indptr))
        if indicators.shape[1] > _MAX_DENSE_WIDTH:
            products = (indicators.T @ indicators).toarray()
        else:
            starts = range(0, len(roots), _CHUNK_ROW_COUNT)
            chunks = (indicators[start : start + _CHUNK_ROW_COUNT].toarray() for start in starts)
            products = sum(chunk.T @ chunk for chunk in chunks)
        numbers = self.numbers * roots[:, None]
        cross_products = indicators.T @ numbers
        return np.block([[products, cross_products], [cross_products.T, numbers.T @ numbers]])

    def take(self, rows: np.ndarray) -> Design:
        return Design(self.indicators[rows], self.numbers[rows], self.terms, self.weights[rows])

    @cached_property
    def gram(self) -> np.ndarray:
        """The weighted mean of the products of each pair of columns."""
        return self.sum_outer_products(self.weights / len(self.weights))

    @cached_property
    def basis(self) -> np.ndarray:
        """The matrix that maps the columns to orthonormal ones, without their linear dependencies."""
        eigenvalues, vectors = _decompose_gram(self.gram)
        is_independent = eigenvalues > _MIN_EIGENVALUE
        return vectors[:, is_independent] / np.sqrt(eigenvalues[is_independent])

    def compute_variance_inflation(self, contrasts: np.ndarray, control_indices: Any) -> np.ndarray:
        """Return the factor by which some controls inflate the variance of each contrast of the groups."""
        variances = []
        for terms in [GROUP_TERM, *control_indices], [GROUP_TERM]:
            columns = np.flatnonzero(np.isin(self.terms, terms))
            eigenvalues, vectors = _decompose_gram(self.gram[np.ix_(columns, columns)])
            projections = contrasts @ vectors[: contrasts.shape[1]]
            variances.append(projections**2 @ (1 / eigenvalues.clip(min=_MIN_EIGENVALUE)))
        return variances[0] / variances[1]

    def decompose_gaps(self, response: np.ndarray, contrasts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the unadjusted gaps, and each control's part of them, with shape (contrast, control).

        This is Gelbach's decomposition: a control's least-squares coefficients times its difference in means.
        """
        moments, group_count = self.sum_rows(self.weights * response) / len(response), contrasts.shape[1]
        coefficients = self.basis @ (moments @ self.basis)
        mean_differences = contrasts @ np.linalg.pinv(self.gram[:group_count, :group_count])
        by_column = mean_differences @ self.gram[:group_count] * coefficients
        is_in_control = self.terms[:, None] == np.arange(self.terms.max() + 1)
        return mean_differences @ moments[:group_count], by_column @ is_in_control


def _decompose_gram(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenvalues at unit column length, and the eigenvectors in the original units."""
    lengths = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
    eigenvalues, vectors = np.linalg.eigh(gram / np.outer(lengths, lengths))
    return eigenvalues, vectors / lengths[:, None]


class GroupRegression(GLM):
    """A fitted logistic regression of a Boolean `response`, or else least squares, in `design.basis`."""

    def __init__(self, design: Design, response: np.ndarray, max_iterations: int = 100) -> None:
        self.design, self.is_logistic = design, response.dtype == bool
        family = Binomial() if self.is_logistic else Gaussian()
        super().__init__(response.astype(float), np.ones(len(response)), family, var_weights=design.weights)
        start = np.zeros(design.basis.shape[1])
        if not self.is_logistic:  # On orthonormal columns, least squares is one gradient step from zero.
            self.parameters, self.information = self.score(start) / self.nobs, self.nobs * np.eye(len(start))
            return
        if len(response) > 2 * _START_SAMPLE_SIZE:
            # Few iterations, because rare categories are often separated in the sample alone.
            rows = np.sort(sample_row_indices(len(response), _START_SAMPLE_SIZE))
            pilot = GroupRegression(design.take(rows), response[rows], max_iterations=5)
            start = pilot.design.basis @ pilot.parameters @ design.gram @ design.basis
        self._hessians: dict[bytes, np.ndarray] = {}
        self.parameters = LikelihoodModel.fit(self, start, maxiter=max_iterations, **_OPTIMIZER).params
        self.information = -self.hessian(self.parameters)

    def predict(self, params: np.ndarray) -> np.ndarray:
        return self._compute_mean(self.design.multiply(self.design.basis @ params))

    def loglike(self, params: np.ndarray) -> float:
        return -self.family.deviance(self.endog, self.predict(params), self.var_weights) / 2

    def score(self, params: np.ndarray) -> np.ndarray:
        return self.design.sum_rows(self.score_factor(params, scale=1)) @ self.design.basis

    def hessian(self, params: np.ndarray) -> np.ndarray:
        if (key := params.tobytes()) not in self._hessians:  # The optimizer's last one is needed again.
            products = self.design.sum_outer_products(self.hessian_factor(params, scale=1, observed=False))
            self._hessians = {key: -self.design.basis.T @ products @ self.design.basis}
        return self._hessians[key]

    def _compute_mean(self, linear_predictor: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return self.family.fitted(linear_predictor)

    @cached_property
    def _inverse_information(self) -> np.ndarray:
        return self.design.basis @ np.linalg.pinv(self.information, hermitian=True) @ self.design.basis.T

    def find_separation(self, contrasts: np.ndarray) -> tuple[list[int], np.ndarray]:
        """Return the terms whose coefficients diverge, and a mask of the contrasts that this affects."""
        design, residuals = self.design, self.score_factor(self.parameters, scale=1)
        step = self._inverse_information @ design.sum_rows(residuals)
        terms, is_complete = [], (np.abs(residuals) < design.weights / 2).all()
        if np.abs(design.multiply(step)).max() > _MIN_SEPARATION_STEP:
            # If every decision is fitted, all coefficients diverge, so only the dominant terms count.
            direction, measure = (design.basis @ self.parameters, np.std) if is_complete else (step, np.ptp)
            all_terms = np.unique(design.terms)
            sizes = np.array(
                [measure(design.multiply(direction * (design.terms == term))) for term in all_terms]
            )
            terms = all_terms[sizes > (sizes.max() / 10 if is_complete else _MIN_SEPARATION_STEP)].tolist()
        return terms, is_complete | (np.abs(contrasts @ step[: contrasts.shape[1]]) > _MIN_SEPARATION_STEP)

    def test_average_effects(
        self, contrasts: np.ndarray, people: np.ndarray | None, degrees_of_freedom: np.ndarray
    ) -> ContrastResults:
        """Test each contrast of the mean predictions that result from assigning all rows to one group.

        The standard errors are the delta method's, from the HC1 or the cluster-robust covariance.
        """
        design, group_count = self.design, contrasts.shape[1]
        coefficients, is_control = design.basis @ self.parameters, design.terms != GROUP_TERM
        offsets, shares = design.multiply(coefficients * is_control), design.weights / self.nobs
        means, gradients = np.empty(group_count), np.empty((group_count, len(coefficients)))
        for group in range(group_count):
            predictions = self._compute_mean(offsets + coefficients[group])
            slopes = shares * self.family.variance(predictions)  # The derivative under a canonical link.
            means[group], gradients[group] = shares @ predictions, design.sum_rows(slopes) * is_control
            gradients[group, group] = slopes.sum()

        # Projecting the scores on each gradient first avoids a dense matrix of rows by parameters.
        residuals, variances = self.score_factor(self.parameters, scale=1), []
        for direction in contrasts @ gradients @ self._inverse_information:
            sandwich = (residuals * design.multiply(direction))[:, None], np.eye(1)
            covariance = cov_white_simple(sandwich) if people is None else cov_cluster(sandwich, people)
            # statsmodels' correction for the degrees of freedom counted one parameter.
            variances.append(covariance.item() * (self.nobs - 1) / max(self.nobs - len(self.parameters), 1))
        # After an exact fit, rounding error must not count as a significant effect.
        effects, errors = contrasts @ means, np.sqrt(variances).clip(min=1e-9 * np.abs(self.endog).mean())
        with np.errstate(divide="ignore", invalid="ignore"):
            return ContrastResults(effects / errors, sd=errors, effect=effects, df_denom=degrees_of_freedom)
