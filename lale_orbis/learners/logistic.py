"""Logistic regression with L2 penalties that are estimated from the data, solved by preconditioned L-BFGS."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.linalg import lapack
from scipy.special import softmax

from ..utils.schemas import add_parameters_docstring, check_parameters, get_parameter_defaults
from .base import (
    BLOCK_ROW_COUNT,
    PREPARATION_MISMATCH_MESSAGE,
    BaseLogOddsClassifier,
    compute_prior_log_odds,
    quantize_terms,
    sample_by_class,
)
from .coded_table import CodedTable, SplineBasis, build_spline_basis, compute_code_offsets, count_columns

_DEFAULTS = get_parameter_defaults("logistic")
# A large table's penalties and warm start come from a sample, which is smaller if there are many classes.
_MAX_WARM_START_ROWS, _MIN_WARM_START_ROWS = 100_000, 10_000
_MAX_SMALL_BATCH_ROWS = 100
_BLOCK_CELL_COUNT, _MAX_CACHED_BLOCK_COUNT = 2**21, 2
_MAX_DENSE_CODE_COUNT = 10_000
_MAX_DECORRELATED_FEATURES = 120
_COVARIANCE_SAMPLE_SIZE = 600
_PENALTY_UPDATE_COUNT = 3
_PENALTY_UPDATE_TOL_FACTOR = 10
_CURVATURE_FACTOR = 0.7  # The loss's approximate curvature at the solution, relative to that at the prior.
_INTERCEPT_PENALTY = 1e-3  # Keeps the intercept of an absent class finite.


@add_parameters_docstring("logistic")
@dataclass(eq=False, repr=False)
class LogisticClassifier(BaseLogOddsClassifier):
    """Logistic regression with an L2 penalty.

    On a `CodedTable`, each numeric column gets a spline, and `C` is only the initial value from which each
    column's penalty is estimated.

    Attributes
    ----------
    coef_ : ndarray
        One row for two classes, otherwise one per class. On a matrix, the score is `intercept_ + coef_ @ x`.
        On a `CodedTable`, it is `intercept_` plus `coef_[:, starts_[column] + code]` for each column.
    starts_ : ndarray or None
        The offset of each column in `coef_`, followed by their total width. None on a matrix.
    term_coef_ : ndarray or None
        The coefficients of a `CodedTable`'s `terms`, whose products are added to the score.

    Examples
    --------
    >>> LogisticClassifier().fit([[-1], [1]] * 9, ["no", "yes"] * 9).predict([[2]]).tolist()
    ['yes']
    """

    C: float = _DEFAULTS["C"]
    max_iter: int = _DEFAULTS["max_iter"]
    tol: float = _DEFAULTS["tol"]

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None, target_probabilities: Any = None
    ) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : CodedTable or array-like of shape (n_samples, n_features)
            The prepared rows.
        y : array-like of shape (n_samples,)
            The labels.
        sample_weight : array-like of shape (n_samples,), default=None
            Only the ratios of the weights matter.
        classes : array-like, default=None
            All labels, if `y` may lack some.
        target_probabilities : array-like of shape (n_samples,), default=None
            For two classes, probabilities of the second that replace `y` in the loss.

        Returns
        -------
        self
        """
        check_parameters("logistic", vars(self))
        table, labels, weights = self._validate_training_data(X, y, sample_weight, classes)
        targets = labels if target_probabilities is None else np.asarray(target_probabilities, dtype=float)
        design, class_count = _DesignMatrix(table), len(self.classes_)
        problem = warm_start_problem = _LogisticProblem(design, targets, weights, class_count)
        sample_size = max(_MAX_WARM_START_ROWS // (class_count - 1), _MIN_WARM_START_ROWS)
        if isinstance(table, CodedTable) and len(table) > 2 * sample_size:
            rows, weights = sample_by_class(labels, weights, sample_size)
            warm_start_problem = _LogisticProblem(
                _DesignMatrix(table[rows]), targets[rows], weights, class_count
            )
        variances, start = warm_start_problem.estimate_prior_variances(self.C, self.tol, self.max_iter)
        result = problem.minimize_loss(
            problem.build_preconditioner(variances), start, self.tol, self.max_iter
        )

        self.intercept_ = problem.compute_intercept(result.coefficients, result.shift)
        self.n_iter_ = result.iteration_count
        self.starts_ = compute_code_offsets(table.codings) if isinstance(table, CodedTable) else None
        coefficients = (design.basis @ result.coefficients).T
        self.coef_ = (
            coefficients if self.starts_ is None else quantize_terms(coefficients[:, : self.starts_[-1]])
        )
        if self.starts_ is not None and table.terms is not None:
            self.term_coef_ = coefficients[:, self.starts_[-1] :]
        return self

    def _compute_log_odds(self, X: Any) -> np.ndarray:
        offsets = X.compute_once(compute_code_offsets) if isinstance(X, CodedTable) else None
        if not np.array_equal(offsets, self.starts_):  # type: ignore[arg-type]  # None equals only None.
            raise ValueError(PREPARATION_MISMATCH_MESSAGE)
        if offsets is not None:
            return self._sum_coefficients(X.codes, offsets) + self.intercept_
        scores = np.empty((X.shape[0], len(self.coef_)))
        for start in range(0, len(scores), BLOCK_ROW_COUNT):
            rows = slice(start, start + BLOCK_ROW_COUNT)
            scores[rows] = X[rows] @ self.coef_.T
        return scores + self.intercept_

    def _sum_coefficients(self, codes: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """The coefficients are quantized, so both branches give identical sums."""
        if len(codes) <= _MAX_SMALL_BATCH_ROWS:
            return self.coef_[:, codes + offsets[:-1]].sum(axis=2).T
        coefficients_by_column = np.split(np.ascontiguousarray(self.coef_.T), offsets[1:-1])
        sums = np.zeros((len(codes), len(self.coef_)))
        for start in range(0, len(sums), BLOCK_ROW_COUNT):
            rows = slice(start, start + BLOCK_ROW_COUNT)
            for coefficients, column_codes in zip(coefficients_by_column, codes[rows].T, strict=True):
                sums[rows] += coefficients.take(column_codes, axis=0)
        return sums


class _DesignMatrix:
    """The feature matrix, never materialized: each block of rows is `block @ basis`.

    For a CodedTable, a block has indicators of codes. For a matrix, `basis` is the identity.
    """

    def __init__(self, table: Any) -> None:
        self._table, self._row_count = table, table.shape[0]
        self.splines: SplineBasis | None = None
        if isinstance(table, CodedTable):
            self.splines = table.compute_once(build_spline_basis)
            self.basis, self.signs = self.splines.matrix, self.splines.signs
        else:
            self.basis, self.signs = sparse.eye_array(table.shape[1], format="csr"), np.zeros(table.shape[1])
        self.transposed_basis = self.basis.T
        cells_per_row = table.nnz / self._row_count if sparse.issparse(table) else count_columns(table)
        step = max(int(_BLOCK_CELL_COUNT / max(cells_per_row, 1)), 1)
        self._slices = [slice(start, start + step) for start in range(0, self._row_count, step)]
        self._has_terms = getattr(table, "terms", None) is not None
        is_cached = len(self._slices) <= _MAX_CACHED_BLOCK_COUNT
        self._blocks = list(map(self._build_block, self._slices)) if is_cached else None

    def _build_block(self, rows: slice) -> tuple[Any, Any]:
        if self.splines is None:
            block = self._table[rows].astype(float, copy=False)
        else:
            block = self._table[rows].build_indicators()
        return block, block.T

    def iter_blocks(self) -> Iterator[tuple[slice, Any, Any]]:
        """Yield a slice of rows, their block, and its transpose."""
        for rows, blocks in zip(
            self._slices, self._blocks or map(self._build_block, self._slices), strict=True
        ):
            yield rows, *blocks

    def compute_effective_size(self, weights: np.ndarray) -> float:
        """Return the sample size that scales the penalty: for a CodedTable, Kish's, counting persons."""
        if self.splines is None:
            return weights.sum()
        person_weights = weights if self._table.people is None else np.bincount(self._table.people, weights)
        return float(person_weights.sum() ** 2 / (person_weights @ person_weights))

    def compute_moments(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each feature's weighted mean and variance."""
        shares = weights / weights.sum()
        sums = squares = sum(transposed @ shares[rows] for rows, _, transposed in self.iter_blocks())
        if (
            self.splines is None or self._has_terms
        ):  # Otherwise the blocks are indicators, and equal their squares.
            squares = sum(
                (transposed.power(2) if sparse.issparse(transposed) else transposed**2) @ shares[rows]
                for rows, _, transposed in self.iter_blocks()
            )
        means = sums @ self.basis
        return means, (squares @ self.basis.power(2) - means**2).clip(0)

    def estimate_covariance(self, features: np.ndarray, variances: np.ndarray) -> np.ndarray:
        """Estimate the covariance of `features` from evenly spaced rows, given their exact `variances`."""
        block, _ = self._build_block(slice(None, None, -(-self._row_count // _COVARIANCE_SAMPLE_SIZE)))
        basis = self.basis[:, features]
        is_small = self.splines is not None and basis.shape[0] <= _MAX_DENSE_CODE_COUNT
        sample = block @ (basis.toarray() if is_small else basis)
        sample = sample.toarray() if sparse.issparse(sample) else sample
        sample = sample - sample.mean(axis=0)
        covariance = sample.T @ sample / len(sample)
        # The sample may miss the few rows in which a feature varies.
        missed_variances = (variances - covariance.diagonal()).clip(0) + 1e-9 * covariance.diagonal()
        return covariance + np.diag(missed_variances)


class _Preconditioner:
    """A linear change of coordinates under which the Hessian of the loss is close to the identity.

    The features in `joint_features` are decorrelated by Cholesky factors. The others are only rescaled.
    """

    def __init__(
        self,
        variances: np.ndarray,
        joint_features: np.ndarray,
        covariance: np.ndarray,
        penalties: np.ndarray,
        curvatures: np.ndarray,
    ) -> None:
        self.penalties, self._joint_features = penalties, joint_features
        self._scales = 1 / np.sqrt(variances[:, None] * curvatures + penalties[:, None])
        self._factors = curvatures[:, None, None] * covariance + np.diag(penalties[joint_features])
        self._inverses = np.empty_like(self._factors)
        for output in range(len(curvatures) if len(joint_features) else 0):
            self._factors[output] = lapack.dpotrf(self._factors[output])[0]
            self._inverses[output] = lapack.dtrtri(self._factors[output])[0]

    def map_to_coefficients(self, point: np.ndarray) -> np.ndarray:
        return self._apply_map(point, self._scales, self._inverses)

    def map_to_point(self, coefficients: np.ndarray) -> np.ndarray:
        return self._apply_map(coefficients, 1 / self._scales, self._factors)

    def map_gradient(self, coefficient_gradient: np.ndarray) -> np.ndarray:
        return self._apply_map(coefficient_gradient, self._scales, self._inverses.transpose(0, 2, 1))

    def compute_degrees_of_freedom(self) -> np.ndarray:
        """Return how far, from 0 to 1, the data rather than the penalty determines each coefficient."""
        posterior_variances = self._scales**2
        posterior_variances[self._joint_features] = np.einsum("sij,sij->is", self._inverses, self._inverses)
        return 1 - self.penalties[:, None] * posterior_variances

    def _apply_map(self, values: np.ndarray, scales: np.ndarray, matrices: np.ndarray) -> np.ndarray:
        result = values * scales
        joint_values = np.ascontiguousarray(values[self._joint_features].T)
        result[self._joint_features] = (matrices @ joint_values[:, :, None])[:, :, 0].T
        return result


class _SolverResult(NamedTuple):
    coefficients: np.ndarray  # (n_features, n_outputs)
    shift: np.ndarray  # The mean row's score minus the prior log-odds.
    iteration_count: int


class _LogisticProblem:
    """The penalized, weighted log loss. It has one output for two classes, and otherwise one per class."""

    def __init__(
        self, design: _DesignMatrix, targets: np.ndarray, weights: np.ndarray, class_count: int
    ) -> None:
        self._design, self._targets = design, targets.astype(float) if class_count == 2 else targets
        self._shares = weights / weights.sum()
        self._effective_size = design.compute_effective_size(weights)
        self._prior = compute_prior_log_odds(targets, weights, class_count)
        rates = softmax(np.append(0, self._prior))[1:] if class_count == 2 else softmax(self._prior)
        self._curvatures = _CURVATURE_FACTOR * rates * (1 - rates)
        self._means, self._variances = design.compute_moments(weights)
        self._signs = design.signs if class_count == 2 else np.zeros(len(self._means))
        # Decorrelating a feature with a sign constraint would turn its bound into a linear constraint.
        unbounded = np.flatnonzero(self._signs == 0)
        joint = unbounded[np.argsort(-self._variances[unbounded], kind="stable")[:_MAX_DECORRELATED_FEATURES]]
        self._joint_features = joint
        self._covariance = design.estimate_covariance(joint, self._variances[joint])

    def estimate_prior_variances(
        self, C: float, tol: float, max_iter: int
    ) -> tuple[np.ndarray, _SolverResult]:
        """Return each coefficient's prior variance, which is its own C, and an approximate solution."""
        variances = np.full(len(self._means), float(C))
        result = _SolverResult(np.zeros((len(variances), len(self._prior))), np.zeros(len(self._prior)), 0)
        if (splines := self._design.splines) is not None:
            for _ in range(_PENALTY_UPDATE_COUNT):
                preconditioner = self.build_preconditioner(variances)
                result = self.minimize_loss(
                    preconditioner, result, _PENALTY_UPDATE_TOL_FACTOR * tol, max_iter
                )
                degrees_of_freedom = preconditioner.compute_degrees_of_freedom()
                variances = _update_prior_variances(C, splines, result.coefficients, degrees_of_freedom)
        return variances, result

    def build_preconditioner(self, prior_variances: np.ndarray) -> _Preconditioner:
        penalties = 1 / (prior_variances * self._effective_size)
        return _Preconditioner(
            self._variances, self._joint_features, self._covariance, penalties, self._curvatures
        )

    def compute_intercept(self, coefficients: np.ndarray, shift: np.ndarray) -> np.ndarray:
        return self._prior + shift - self._means @ coefficients

    def minimize_loss(
        self, preconditioner: _Preconditioner, start: _SolverResult, tol: float, max_iter: int
    ) -> _SolverResult:
        from scipy.optimize import Bounds, minimize

        shift_scales = 1 / np.sqrt(self._curvatures + _INTERCEPT_PENALTY / self._effective_size)

        def unpack_point(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            point = point.reshape(-1, len(self._prior))
            coefficients = preconditioner.map_to_coefficients(point[1:])
            return _remove_class_mean(coefficients), _remove_class_mean(point[0] * shift_scales)

        def compute_objective(point: np.ndarray) -> tuple[float, np.ndarray]:
            loss, gradient, shift_gradient = self._compute_loss(
                *unpack_point(point), preconditioner.penalties
            )
            gradient = preconditioner.map_gradient(_remove_class_mean(gradient))
            return loss, np.append(_remove_class_mean(shift_gradient) * shift_scales, gradient)

        bounds = None
        if self._signs.any():
            signs = np.append(0, self._signs)
            bounds = Bounds(np.where(signs > 0, 0, -np.inf), np.where(signs < 0, 0, np.inf))
        point = np.append(start.shift / shift_scales, preconditioner.map_to_point(start.coefficients))
        # With very many small categories, a gradient tolerance would be met at the first iteration.
        options = {"ftol": tol / 10, "gtol": 1e-10, "maxiter": max_iter}
        result = minimize(
            compute_objective, point, jac=True, method="L-BFGS-B", bounds=bounds, options=options
        )
        return _SolverResult(*unpack_point(result.x), start.iteration_count + result.nit)

    def _compute_loss(
        self, coefficients: np.ndarray, shift: np.ndarray, penalties: np.ndarray
    ) -> tuple[float, np.ndarray, np.ndarray]:
        """Return the penalized loss, and its gradients with respect to `coefficients` and `shift`."""
        code_values = self._design.basis @ coefficients
        intercept = self.compute_intercept(coefficients, shift)
        penalty_gradient = penalties[:, None] * coefficients
        shift_penalty_gradient = _INTERCEPT_PENALTY / self._effective_size * shift
        loss = float(np.vdot(penalty_gradient, coefficients) + shift_penalty_gradient @ shift) / 2
        code_gradient, shift_gradient = np.zeros(code_values.shape), np.zeros(len(shift))
        for rows, block, transposed in self._design.iter_blocks():
            scores = np.ascontiguousarray((block @ code_values).T)  # NumPy is slow along a short last axis.
            scores += intercept[:, None]
            block_loss, residuals = _compute_log_loss(scores, self._targets[rows], self._shares[rows])
            loss += block_loss
            code_gradient += transposed @ residuals
            shift_gradient += residuals.sum(axis=0)
        gradient = self._design.transposed_basis @ code_gradient - self._means[:, None] * shift_gradient
        return loss, gradient + penalty_gradient, shift_gradient + shift_penalty_gradient


def _update_prior_variances(
    C: float, splines: SplineBasis, coefficients: np.ndarray, degrees_of_freedom: np.ndarray
) -> np.ndarray:
    """Estimate each family's prior variance from the size of its coefficients (MacKay's evidence update)."""
    families, kinds = splines.families, splines.kinds
    squares = np.bincount(families, (coefficients**2).sum(axis=1), len(kinds))
    counts = np.bincount(families, degrees_of_freedom.sum(axis=1), len(kinds))
    # With the weight of one coefficient, each family is shrunk toward its kind, and each kind toward C.
    kind_variances = (np.bincount(kinds, squares) + C) / (np.bincount(kinds, counts) + 1)
    return ((squares + np.minimum(kind_variances, C)[kinds]) / (counts + 1))[families]


def _remove_class_mean(values: np.ndarray) -> np.ndarray:
    """A term common to all classes changes no probability, and the solver would be slow to remove it."""
    count = values.shape[-1]
    return values if count == 1 else values - (values @ np.full(count, 1 / count))[..., None]


def _compute_log_loss(
    scores: np.ndarray, targets: np.ndarray, shares: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the weighted loss, and its derivative with respect to each score."""
    if len(scores) == 1:
        scores = scores[0]
        lower_odds = np.exp(-np.abs(scores))
        losses = np.log1p(lower_odds) + np.maximum(scores, 0) - scores * targets
        probabilities = np.maximum(scores > 0, lower_odds) / (1 + lower_odds)
        return shares @ losses, ((probabilities - targets) * shares)[:, None]
    scores -= scores.max(axis=0)
    cells = targets * len(targets) + np.arange(len(targets))
    residuals = np.exp(scores)
    sums = residuals.sum(axis=0)
    residuals *= shares / sums
    residuals.ravel()[cells] -= shares
    return shares @ (np.log(sums) - scores.take(cells)), residuals.T
