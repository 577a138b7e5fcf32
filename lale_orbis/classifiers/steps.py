"""Inspect a learner's capabilities, and configure unfitted copies of its steps for one table."""

from collections.abc import Collection
from inspect import signature
from itertools import pairwise
from typing import Any

import cloudpickle
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

from ..learners import TablePreparation, convert_to_sklearn_steps
from ..learners.averages import AverageClassifier
from ..utils.errors import Parameter, ParameterError
from .context import TrainingContext
from .redaction import MONOTONE_PARAMETERS, ColumnMasker, needs_all_columns, remap_column_parameters

type Steps = list[tuple[str, Any]]


def has_capability(learner: Any, capability: str) -> bool:
    """Return whether the learner accepts "sample_weight", or has a method such as "predict_proba"."""
    return _accepts_weights(learner) if capability == "sample_weight" else hasattr(learner, capability)


def _accepts_weights(learner: Any) -> bool:
    if isinstance(learner, AverageClassifier):
        return all(map(_accepts_weights, list_members(learner)))
    if has_fit_parameter(learner, "sample_weight"):
        return True
    # A meta-estimator such as VotingClassifier or GridSearchCV forwards keyword arguments to its members.
    has_keywords = any(item.kind is item.VAR_KEYWORD for item in signature(learner.fit).parameters.values())
    if not has_keywords or isinstance(learner, Pipeline):
        return False
    members = [member for _, member in getattr(learner, "estimators", ()) if member != "drop"]
    members += [getattr(learner, name, None) for name in ("estimator", "final_estimator")]
    members = [member for member in members if member is not None]
    return bool(members) and all(map(_accepts_weights, members))


def list_members(learner: Any) -> list:
    """Return the last step of each member of an average, or else the learner itself."""
    if not isinstance(learner, AverageClassifier):
        return [learner]
    return [convert_to_sklearn_steps(member)[-1][1] for member in learner.estimators]


def has_own_monotone_constraints(estimator: Any) -> bool:
    """Return whether a step constrains its prepared features, which a group model cannot respect."""
    for _, step in estimator.steps if isinstance(estimator, Pipeline) else [("", estimator)]:
        if isinstance(step, TablePreparation) or not hasattr(step, "get_params"):
            continue
        for name, value in step.get_params().items():
            if name.rpartition("__")[2] in MONOTONE_PARAMETERS and _has_nonzero_constraint(value):
                return True
    return False


def _has_nonzero_constraint(constraints: Any) -> bool:
    if isinstance(constraints, str):
        return "1" in constraints
    if isinstance(constraints, dict):
        return any(constraints.values())
    return constraints is not None and bool(np.any(constraints))


def assemble_estimator(steps: Steps) -> Any:
    return Pipeline(steps) if len(steps) > 1 else steps[0][1]


def compute_step_key(step: Any) -> bytes:
    """Return a cache key that is equal for two unfitted steps only if they would fit identically."""
    if isinstance(step, TablePreparation):
        return repr(sorted(vars(step).items())).encode()
    return cloudpickle.dumps(step)


def seed_step(step: Any, seed: int) -> Any:
    """Set each unset `random_state` in place, or scikit-learn would use NumPy's global state."""
    if isinstance(step, AverageClassifier):
        step.estimators = [seed_step(member, seed) for member in step.estimators]
    elif isinstance(step, BaseEstimator):
        keys = [
            key for key, value in step.get_params().items() if key.endswith("random_state") and value is None
        ]
        if keys:
            step.set_params(**dict.fromkeys(keys, seed))
    return step


def copy_steps(estimator: Any, monotone: dict) -> Steps:
    """Return unfitted steps. Leading steps that an average's members share are moved before it."""
    steps = _configure_preparation(convert_to_sklearn_steps(estimator))
    name, learner = steps[-1]
    if isinstance(learner, AverageClassifier):
        shared_steps, members = _extract_shared_steps(
            [_configure_preparation(convert_to_sklearn_steps(member)) for member in learner.estimators]
        )
        average = AverageClassifier(list(map(assemble_estimator, members)), learner.weights)
        steps = [*steps[:-1], *shared_steps, (name, average)]
    if monotone:
        _apply_monotone_constraints(steps, monotone)
    return steps


def adapt_to_redaction(steps: Steps, read_columns: list, context: TrainingContext) -> Steps:
    """Adapt steps that were written for all columns of the table to an input of only `read_columns`.

    Steps that select columns get the others back as constants. Otherwise column indices are remapped.
    """
    frame = context.table.frame
    _declare_text_features(steps, context.columns.corpora, read_columns)
    redacted = set(frame.columns) - set(read_columns)
    if redacted and not isinstance(steps[0][1], TablePreparation) and needs_all_columns(steps, redacted):
        return [("held_columns", ColumnMasker.from_frame(frame, read_columns)), *steps]
    remap_column_parameters([step for _, step in steps], frame.columns.tolist(), read_columns)
    return steps


def _declare_text_features(steps: Steps, text_columns: Collection, read_columns: list) -> None:
    """Name the text columns in a leading preparation, also in those of an average's members."""
    step = steps[0][1]
    if isinstance(step, TablePreparation):
        keys = [name if isinstance(name, str) else read_columns.index(name) for name in text_columns]
        step.text_features = keys or None
    elif isinstance(step, AverageClassifier):
        for member in step.estimators:
            _declare_text_features(getattr(member, "steps", [("", member)]), text_columns, read_columns)


def _extract_shared_steps(members: list[Steps]) -> tuple[Steps, list[Steps]]:
    """Return the leading transformers that all members share, and each member's remaining steps."""
    shared_steps: Steps = []
    while all(len(steps) > 1 for steps in members):
        first_steps = [steps[0][1] for steps in members]
        if len(set(map(compute_step_key, first_steps))) > 1:
            break
        shared_steps.append((f"shared{len(shared_steps)}", first_steps[0]))
        members = [steps[1:] for steps in members]
    return shared_steps, members


def _configure_preparation(steps: Steps) -> Steps:
    """Give this package's learners one shared coded form, and any other step a dense matrix."""
    for (_, step), (_, next_step) in pairwise(steps):
        if isinstance(step, TablePreparation) and step.form != "onehot" and not _accepts_codes(next_step):
            step._has_dense_output = True
    preparation, learner = steps[0][1], steps[-1][1]
    is_native = len(steps) == 2 and isinstance(preparation, TablePreparation) and _is_native_learner(learner)
    if is_native and preparation.form == "linear":
        preparation.form = "trees"
    return steps


def _accepts_codes(step: Any) -> bool:
    """Return whether `step` is, or wraps, a learner that takes a `CodedTable`."""
    nested = step.get_params().values() if isinstance(step, BaseEstimator) else ()
    return any(map(_is_native_learner, [step, *nested, *list_members(step)]))


def _is_native_learner(learner: Any) -> bool:
    return getattr(learner, "honors_monotonic_cst", False)


def _apply_monotone_constraints(steps: Steps, monotone: dict) -> None:
    preparation, learner = steps[0][1], steps[-1][1]
    members = learner.estimators if isinstance(learner, AverageClassifier) else [learner]
    if not (
        len(steps) == 2
        and isinstance(preparation, TablePreparation)
        and all(map(_is_native_learner, members))
    ):
        raise ParameterError(
            f"{type(list_members(learner)[0]).__name__} and its steps cannot be held to ",
            Parameter("monotonic_cst"),
            ". Use the default learners, Prepare >> Logistic or Prepare >> Boosting, or set "
            "the learner's own constraints.",
        )
    preparation.form = "trees"
    preparation.monotonic_cst = dict(preparation.monotonic_cst or {}) | monotone
