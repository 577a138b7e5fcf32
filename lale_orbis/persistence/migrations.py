"""Migrations of model files, from each earlier format version to the next.

Class paths and attribute names in this module are those that a file of that version contains. They do not
change when the code is renamed: add an entry to `CLASS_PATHS`, `ATTRIBUTES` or `DEFAULTS` instead.
"""

import json
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any

import numpy as np
from sklearn.base import clone

from ..decisions.policy import DecisionPolicy
from ..utils.sklearn_private import State, create_instance, get_default_parameters

VERSION = 3

# Classes that format 3 renamed or moved, by class path in format 2.
CLASS_PATHS: dict[str, str] = {
    "lale_orbis.classifiers.held_columns.HeldColumns": "lale_orbis.classifiers.redaction.ColumnMasker",
    "lale_orbis.classifiers.prefit.PrefitModel": "lale_orbis.classifiers.score_models.PrefitModel",
    "lale_orbis.explanations.reference.Reference": (
        "lale_orbis.explanations.background.BackgroundDistribution"
    ),
    "lale_orbis.learners.category_columns.CategoryColumn": (
        "lale_orbis.learners.categorical_columns.CategoricalSummary"
    ),
    "lale_orbis.learners.codings.Coding": "lale_orbis.learners.coded_table.ColumnEncoding",
    "lale_orbis.learners.number_columns.NumberColumn": "lale_orbis.learners.numeric_columns.NumericSummary",
}
# Attributes that format 3 renamed, by class path in format 2.
ATTRIBUTES: dict[str, dict[str, str]] = {
    "lale_orbis.classifiers.held_columns.HeldColumns": {"held": "constants"},
    "lale_orbis.classifiers.prefit.PrefitModel": {
        "asked": "input_columns",
        "held": "constants",
        "target_of_class": "class_targets",
    },
    "lale_orbis.classifiers.score_models.OutcomeAndGroupModel": {"unread": "excluded_column_indices"},
    "lale_orbis.learners.category_columns.CategoryColumn": {"rare": "rare_fraction"},
    "lale_orbis.learners.number_columns.NumberColumn": {
        "marks_missing": "has_missing_indicator",
        "outside": "out_of_range_fraction",
        "fences": "outlier_bounds",
    },
}

_PREPARATION = "lale_orbis.learners.preparation.TablePreparation"
_ORBIS = "lale_orbis.classifiers.orbis.OrbisClassifier"
_PARITY = "lale_orbis.classifiers.parity.ParityClassifier"
_POLICY_DEFAULTS = {"policy_": DecisionPolicy(), "rule_features_": []}
_ORBIS_DEFAULTS = {
    "threshold_offset_": 0.0,
    "solved_calibration_": None,
    "class_names_": ["unfavorable", "favorable"],  # Absent from a model that was first saved in format 1.
}

# Fitted attributes that format 3 added, with their values for an older model, by class path in format 2.
DEFAULTS: dict[str, State] = {
    _ORBIS: _POLICY_DEFAULTS | _ORBIS_DEFAULTS,
    _PARITY: _POLICY_DEFAULTS,
    "lale_orbis.classifiers.fair_decision.FairDecisionClassifier": _POLICY_DEFAULTS,
}


@dataclass(frozen=True)
class Migration:
    """The changes from one format version to the next, each keyed by class path in the earlier version."""

    class_paths: Mapping[str, str] = field(default_factory=dict)
    attributes: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    defaults: Mapping[str, State] = field(default_factory=dict)
    converters: Mapping[str, Callable[[State], State]] = field(default_factory=dict)


def migrate_class_path(class_path: str, version: int) -> str:
    """Return the current path of the class that a file of format `version` calls `class_path`."""
    for migration in _list_migrations(version):
        class_path = migration.class_paths.get(class_path, class_path)
    return class_path


def migrate_state(class_path: str, state: State, version: int) -> State:
    """Return the current attributes of an object in a file of format `version`.

    Objects inside `state` are migrated already. A parameter that was added later gets its default.
    """
    for migration in _list_migrations(version):
        if class_path in migration.converters:
            state = migration.converters[class_path](state)
        state = deepcopy(migration.defaults.get(class_path, {})) | state
        new_names = migration.attributes.get(class_path, {})
        state = {new_names.get(name, name): value for name, value in state.items()}
        class_path = migration.class_paths.get(class_path, class_path)
    if version < VERSION and class_path.startswith("lale_orbis."):
        return get_default_parameters(resolve_name(class_path)) | state
    return state


def _list_migrations(version: int) -> list[Migration]:
    return [MIGRATIONS[earlier_version] for earlier_version in range(version, VERSION)]


def _create_from_format_2(class_path: str, state: State) -> Any:
    return create_instance(
        resolve_name(migrate_class_path(class_path, 2)), migrate_state(class_path, state, 2)
    )


def _convert_format_1_preparation(state: State) -> State:
    """Replace the parallel arrays by one summary for each column, which gives the same matrix."""
    state = state | {"form": "onehot", "monotonic_cst": None}
    if "kinds_" not in state:  # Not fitted.
        return state
    arrays = *state.pop("ranges_"), state.pop("centers_"), state.pop("scales_"), state.pop("marks_missing_")
    numbers = zip(*(array.tolist() for array in arrays), strict=True)
    categories = iter(state.pop("categories_"))
    summaries = []
    for kind, missing_fraction in zip(state["kinds_"], state.pop("gaps_").tolist(), strict=True):
        if kind == "category":
            class_path = "lale_orbis.learners.category_columns.CategoryColumn"
            # Format 1 counted missing and rare values together.
            summary = dict.fromkeys(["gaps", "rare"], missing_fraction / 2)
            summary |= {"keys": next(categories), "merges_numerals": True}
        else:
            class_path = "lale_orbis.learners.number_columns.NumberColumn"
            summary = dict(
                zip(["low", "high", "center", "scale", "marks_missing"], next(numbers), strict=True)
            )
            low, high = summary["low"], summary["high"]
            summary |= {
                "gaps": missing_fraction,
                "fences": np.array([2 * low - high, np.inf if kind == "date" else 2 * high - low]),
            }
        summaries.append(_create_from_format_2(class_path, summary))
    return state | {"summaries_": summaries, "codings_": []}


def _convert_format_1_orbis(state: State) -> State:
    model_state = {"favorable": np.sort(state["favorable_classes_"])}
    return _convert_format_1_classifier(
        state, "lale_orbis.classifiers.score_models.OutcomeModel", model_state
    )


def _convert_format_1_parity(state: State) -> State:
    model_state = {"cell_shares": state.pop("cell_shares_"), "target_shares": state.pop("target_shares_")}
    # Format 1 has a weight for each of the learner's classes, not for each group and outcome.
    weights = np.linalg.lstsq(model_state["cell_shares"], state.pop("class_weights_"))[0]
    state |= {"weights_": weights.reshape(-1, 2).tolist(), "knots_": state["calibration"]}
    return _convert_format_1_classifier(state, "lale_orbis.classifiers.score_models.JointModel", model_state)


def _convert_format_1_classifier(state: State, model_class_path: str, model_state: State) -> State:
    learner = state.pop("estimator_")
    first_step = learner.steps[0][1] if hasattr(learner, "steps") else learner
    is_prepared = isinstance(first_step, resolve_name(migrate_class_path(_PREPARATION, 2)))
    return state | {
        # In format 1, None meant LightGBM on one-hot columns. Refitting must not switch to today's default.
        "estimator": clone(learner) if state["estimator"] is None else state["estimator"],
        "score_model_": _create_from_format_2(model_class_path, model_state | {"estimator": learner}),
        "kinds_": dict(zip(first_step.columns_, first_step.kinds_, strict=True)) if is_prepared else {},
        "hidden_features_": {},
        "kept_features_": {},
        "verdict_": state.get("verdict_"),
        "searched_share_": None,
        "fair_shares_": [],
        "reference_": None,
    }


MIGRATIONS = {
    1: Migration(
        converters={
            _PREPARATION: _convert_format_1_preparation,
            _ORBIS: _convert_format_1_orbis,
            _PARITY: _convert_format_1_parity,
        }
    ),
    2: Migration(CLASS_PATHS, ATTRIBUTES, DEFAULTS),
}

_CLASSIFIER_ATTRIBUTES = (
    "estimator estimator_ favorable_labels protected_attributes calibration redact classes_ "
    "favorable_classes_ features_ feature_positions_ coded_features_ n_features_in_"
)
_LINEAR_ATTRIBUTES = "coef_ intercept_ classes_ n_features_in_"
_FORMAT_1_ATTRIBUTES = {
    "OrbisClassifier": f"{_CLASSIFIER_ATTRIBUTES} decision_threshold group_names_ old_sizes_ new_sizes_",
    "ParityClassifier": f"{_CLASSIFIER_ATTRIBUTES} rule_ cell_shares_ target_shares_ class_weights_",
    "TablePreparation": "columns_ kinds_ gaps_ centers_ scales_ ranges_ marks_missing_ categories_",
    "LogisticRegression": _LINEAR_ATTRIBUTES,
    "LinearSVC": _LINEAR_ATTRIBUTES,
    "MLPClassifier": "coefs_ intercepts_ classes_ n_layers_ n_outputs_ out_activation_",
}


def is_complete_format_1(schema: bytes) -> bool:
    """Check that each fitted object has the attributes of format 1, which has no checksum."""
    incomplete_nodes = []

    def check_node(node: dict) -> dict:
        if node.get("__loader__") == "ObjectNode":
            expected = set(_FORMAT_1_ATTRIBUTES.get(node["__class__"], "").split())
            actual = set(node["content"]["content"])
            if expected & actual and not expected <= actual:  # An unfitted step has none of them.
                incomplete_nodes.append(node)
        return node

    try:
        json.loads(schema, object_hook=check_node)
    except KeyError, TypeError:
        return False
    return not incomplete_nodes
