"""`FairDecisionClassifier`: a fair decision rule on the scores of any classifier, also a prefit one."""

import warnings
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.utils.validation import check_is_fitted

from ..decisions.calibration import fit_platt_scaling
from ..decisions.rules import RULES, Rule
from ..decisions.scores import GroupClasses, Scores
from ..fairness.verdict import INCONCLUSIVE, MET
from ..learners import convert_to_sklearn_steps, make_learner
from ..learners.parsing import FactorizedColumn, parse_bands
from ..learners.steps import is_lale
from ..utils.columns import sample_row_indices
from ..utils.reproducibility import create_generator, draw_integer_seed
from ..utils.schemas import add_parameters_docstring, get_parameter_defaults
from ..utils.validation import format_values
from .base import FairClassifier, FairnessWarning, GoalParameters
from .context import RowSplit, TrainingContext
from .fitting import cross_validate_outcome, fit_outcome_model
from .group_models import GroupModelFitter, list_monotone_columns
from .redaction import choose_constant
from .score_models import ModelInput, PrefitModel, ScoreModel, get_steps, rank_classes
from .steps import assemble_estimator, has_own_monotone_constraints

_DEFAULT = get_parameter_defaults("fair_decision")
_PREFIT_FOLD_COUNT = 3  # Folds for the group model, when the outcome's classifier is prefit.
_PROBE_ROW_COUNT, _PROBE_VALUE_COUNT = 200, 20
_MONOTONICITY_TOLERANCE = 1e-5
# A prefit classifier may close half of the baseline's distance to an AUC of 1, within these bounds.
_AUC_GAP_BOUNDS = 0.01, 0.05


@add_parameters_docstring("fair_decision")
@dataclass(eq=False, repr=False, kw_only=True)
class FairDecisionClassifier(GoalParameters, FairClassifier):
    """Put the most accurate fair rule on a classifier's scores.

    The rule is one threshold for all rows if that is sufficient. Otherwise it is a parity rule, which also
    weighs the group as estimated from the other columns. The classifier needs `predict_proba` or
    `decision_function`.

    With `cv="prefit"`, the classifier is fitted already and is never fitted again. Give `fit` rows that it
    has not seen: where it appears to have memorized them, the verdict is at best "inconclusive".
    Protected columns among its inputs are set to one constant for all rows.

    Attributes
    ----------
    verdict_ : str
        "met", "inconclusive" or "not met", on rows that the models were not fitted on.
    estimates_groups_ : bool
        Whether the rule is a parity rule.
    features_ : list
        The columns that predictions need.

    Examples
    --------
    >>> from sklearn.linear_model import LogisticRegression
    >>> from sklearn.pipeline import make_pipeline
    >>> from lale_orbis.datasets import make_loans
    >>> from lale_orbis.learners import TablePreparation
    >>> X, y, info = make_loans(8000)
    >>> incumbent = make_pipeline(TablePreparation(), LogisticRegression()).fit(X[:2000], y[:2000])
    >>> by_sex = info | {"protected_attributes": [{"feature": "sex"}]}
    >>> fair = FairDecisionClassifier(incumbent, **by_sex, cv="prefit", random_state=0)
    >>> fair.fit(X[2000:], y[2000:]).verdict_
    'met'
    """

    schema = "fair_decision"

    cv: int | str = _DEFAULT["cv"]
    estimate_groups: bool = _DEFAULT["estimate_groups"]
    group_estimator: Any = None

    @property
    def is_prefit(self) -> bool:
        return self.cv == "prefit" or _unwrap_frozen(self.estimator) is not self.estimator

    @property
    def decision_rule_(self) -> Rule:
        return self.chosen_rule_

    @property
    def calibration_(self) -> list | None:
        return self.chosen_calibration_

    def _fit(self, context: TrainingContext) -> None:
        seed = draw_integer_seed(self.random_state)
        fold_count = _PREFIT_FOLD_COUNT if self.cv == "prefit" else int(self.cv)
        splits = context.make_folds(fold_count, create_generator(seed))
        outcome_model, log_odds = self._fit_outcome(context, splits, seed)

        model, scores = outcome_model, Scores(log_odds)
        monotone = list_monotone_columns(outcome_model.estimator, context)
        has_own_constraints = has_own_monotone_constraints(outcome_model.estimator)
        classes = GroupClasses.from_population(context.population)
        can_estimate_groups = len(classes.names) > 1 and not set(context.columns.names) <= set(monotone)
        # A group model would undo the classifier's own monotone constraints, unless their columns are known.
        if self.estimate_groups and can_estimate_groups and (monotone or not has_own_constraints):
            groups = GroupModelFitter(self.group_estimator, context, classes, seed, monotone)
            platt = list(fit_platt_scaling(log_odds, context.population))
            scores = groups.cross_validate(log_odds, splits, platt)
            model = groups.fit_score_model(outcome_model, platt)

        rule_types = [cls for cls in RULES.values() if scores.joint is not None or not cls.estimates_groups]
        self.chosen_rule_, self.chosen_calibration_ = self._select_rule(
            context, model, scores, rule_types, bool(monotone) or has_own_constraints
        )
        self.estimates_groups_ = self.chosen_rule_.estimates_groups
        self.score_model_ = model if self.estimates_groups_ else outcome_model
        needs_unseen_rows = self.is_prefit and (self.verdict_ == MET or self.fair_shares_)
        if needs_unseen_rows and (message := _describe_memorization(log_odds, context, splits, seed)):
            warnings.warn(message, FairnessWarning, stacklevel=5)
            self.verdict_, self.fair_shares_ = INCONCLUSIVE if self.verdict_ == MET else self.verdict_, []

    def _fit_outcome(
        self, context: TrainingContext, splits: list[RowSplit], seed: int
    ) -> tuple[ScoreModel, np.ndarray]:
        """Return the final model of the outcome, and out-of-sample log-odds for all rows."""
        if self.is_prefit:
            model = _wrap_prefit(_unwrap_frozen(self.estimator), context)
            return model, _compute_prefit_log_odds(model, context)
        estimator = assemble_estimator(convert_to_sklearn_steps(self.estimator))
        log_odds = cross_validate_outcome(estimator, context, splits, seed)
        return fit_outcome_model(estimator, context, context.full_split, seed).model, log_odds


def _unwrap_frozen(estimator: Any) -> Any:
    return estimator.estimator if type(estimator).__name__ == "FrozenEstimator" else estimator


def _wrap_prefit(estimator: Any, context: TrainingContext) -> PrefitModel:
    _check_prefit(estimator)
    frame, columns, labels = context.table.frame, context.columns, context.labels
    input_columns, takes_frame = _resolve_input_columns(estimator, context)
    constants = {name: choose_constant(frame[name]) for name in input_columns if name not in columns.names}
    dtypes = {
        name: str(frame[name].dtype) for name in [*constants, *columns.categorical] if name in input_columns
    }

    fitted_classes, classes = list(getattr(estimator, "classes_", labels.classes)), labels.classes.tolist()
    if set(fitted_classes) != set(classes):
        raise ValueError(
            f"The prefit classifier has the classes {format_values(fitted_classes)}, but y has "
            f"{format_values(classes)}. Use the classifier's labels in y."
        )
    indices = [classes.index(label) for label in fitted_classes]
    favorable, targets = labels.favorable[indices], rank_classes(labels.favorable)[indices]
    return PrefitModel(
        estimator, input_columns, columns.names, constants, dtypes, takes_frame, favorable, targets
    )


def _check_prefit(estimator: Any) -> None:
    if not (hasattr(estimator, "predict_proba") or hasattr(estimator, "decision_function")):
        raise ValueError(
            f"cv='prefit' needs a classifier with predict_proba or decision_function, got {estimator!r}."
        )
    if not _is_fitted(estimator):
        raise NotFittedError(
            f"cv='prefit' needs a fitted classifier, and this {type(estimator).__name__} is not. Fit it "
            "first, or pass a number of folds. To keep it fitted through clone, wrap it in FrozenEstimator."
        )


def _is_fitted(estimator: Any) -> bool:
    """An object without scikit-learn's estimator interface is assumed to be fitted."""
    if is_lale(estimator):
        return type(estimator).__name__.startswith("Trained")
    if hasattr(estimator, "__sklearn_tags__") and hasattr(estimator, "fit"):
        try:
            check_is_fitted(estimator)
        except NotFittedError:
            return False
    return True


def _get_fitted_columns(estimator: Any) -> list | None:
    """Return the column names that the estimator, or its first step, recorded when it was fitted."""
    for attribute in "features_", "columns_", "feature_names_in_":
        for step in estimator, get_steps(estimator)[0]:
            if (names := getattr(step, attribute, None)) is not None:
                return list(names)
    return None


def _resolve_input_columns(estimator: Any, context: TrainingContext) -> tuple[list, bool]:
    """Return the columns of the table that the estimator takes, and whether it takes them as a frame."""
    table, names = context.table, _get_fitted_columns(estimator)
    all_names = table.frame.columns.tolist()
    if table.has_column_names and names is not None and set(names) <= set(all_names):
        return names, True
    feature_count = getattr(estimator, "n_features_in_", None)
    if feature_count is None:
        return all_names, table.has_column_names
    # LightGBM generates names for the columns of an array.
    has_user_names = names is not None and isinstance(names[0], str) and names[0] != "Column_0"
    if not (table.has_column_names and has_user_names):
        unprotected = [name for index, name in enumerate(all_names) if index not in table.protected_indices]
        for columns in all_names, unprotected:
            if len(columns) == feature_count:
                return columns, False
    raise ValueError(
        f"The prefit classifier takes {format_values(names) if names else f'{feature_count} columns'}, and X "
        f"has {format_values(all_names)}. X needs the classifier's columns and the protected ones."
    )


def _compute_prefit_log_odds(model: PrefitModel, context: TrainingContext) -> np.ndarray:
    """Score all rows, and check that the scores are finite and respect `monotonic_cst`."""
    log_odds = model.predict_output(context.get_input(context.full_split.test)).scores.log_odds
    if invalid_count := np.count_nonzero(~np.isfinite(log_odds)):
        raise ValueError(
            f"The prefit classifier's score is NaN or infinite in {invalid_count:,} rows. "
            "Impute the missing values that it cannot take, or drop those rows."
        )
    for name, direction in context.columns.monotone.items():
        if (direction * _compute_score_increments(model, name, context) < -_MONOTONICITY_TOLERANCE).any():
            raise ValueError(
                f"The prefit classifier is not monotone in {name!r} as monotonic_cst requires. "
                "Fit it with that constraint, or pass a number of folds as cv."
            )
    return log_odds


def _compute_score_increments(model: PrefitModel, name: Hashable, context: TrainingContext) -> np.ndarray:
    """For a sample of rows, return the changes in score as column `name` steps through increasing values."""
    frame = context.table.frame
    values = frame[name].dropna().reset_index(drop=True)
    if context.columns.kinds[name] == "category":
        values = values.take(
            pd.Series(parse_bands(FactorizedColumn.from_series(values))).dropna().sort_values().index
        )
    else:
        values = values.sort_values()
    values = values.iloc[:: 1 + len(frame) // _PROBE_VALUE_COUNT]
    rows = sample_row_indices(len(frame), _PROBE_ROW_COUNT)
    probes = frame.take(rows.repeat(len(values)))
    probes[name] = values.array.take(np.tile(np.arange(len(values)), len(rows)))
    scores = model.predict_output(ModelInput(lambda: context.select_features(probes))).scores.log_odds
    return np.diff(scores.reshape(len(rows), len(values)))


def _describe_memorization(
    log_odds: np.ndarray, context: TrainingContext, splits: list[RowSplit], seed: int
) -> str:
    """Return a warning if a prefit classifier's `log_odds` look like scores of its training rows, else "".

    On such rows an overfitted classifier reproduces the labels, so its selection rates do not carry over to
    new rows. The evidence is an AUC far above what the default learners reach out of fold.
    """
    from sklearn.metrics import roc_auc_score

    table = context.table

    def compute_auc(scores: np.ndarray) -> float:
        return float(roc_auc_score(table.favorable[table.has_outcome], scores[table.has_outcome]))

    prefit_auc, baseline_auc = compute_auc(log_odds), 0.5
    for learner_name in "logistic", "boosting":
        baseline = make_pipeline(make_learner("prepare", form="trees"), make_learner(learner_name))
        baseline_auc = max(baseline_auc, compute_auc(cross_validate_outcome(baseline, context, splits, seed)))
        if prefit_auc - baseline_auc <= np.clip((1 - baseline_auc) / 2, *_AUC_GAP_BOUNDS):
            return ""
    return (
        f"The prefit classifier has an AUC of {prefit_auc:.3f} on X, where cross-validated learners reach "
        f"{baseline_auc:.3f}. X may contain its training rows, so the verdict cannot be 'met'. Pass rows "
        "that it has not seen, more of them if X is small, or a number of folds as cv."
    )
