"""The allowlist of types in a model file, and how each type is converted to and from its stored state.

The allowlist contains no function or method, so a file can choose only among these classes and their data.
Entries may be added but never removed. Most objects are stored as their attributes; the exceptions have
native parts or contain code.
"""

import re
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from ..classifiers.steps import assemble_estimator
from ..learners.steps import convert_to_sklearn_steps
from ..utils import sklearn_private
from ..utils.sklearn_private import State, create_instance, get_attributes
from . import privacy

PACKAGE_CLASSES = {
    "lale_orbis.classifiers.bagging.OrbisEnsemble",
    "lale_orbis.classifiers.fair_decision.FairDecisionClassifier",
    "lale_orbis.classifiers.orbis.OrbisClassifier",
    "lale_orbis.classifiers.parity.ParityClassifier",
    "lale_orbis.classifiers.redaction.ColumnMasker",
    "lale_orbis.classifiers.score_models.JointModel",
    "lale_orbis.classifiers.score_models.OutcomeAndGroupModel",
    "lale_orbis.classifiers.score_models.OutcomeModel",
    "lale_orbis.classifiers.score_models.PrefitModel",
    "lale_orbis.decisions.policy.DecisionPolicy",
    "lale_orbis.decisions.policy.EligibilityRule",
    "lale_orbis.decisions.rules.ParityRule",
    "lale_orbis.decisions.rules.Threshold",
    "lale_orbis.explanations.background.BackgroundDistribution",
    "lale_orbis.learners.averages.AverageClassifier",
    "lale_orbis.learners.boosting.BoostingClassifier",
    "lale_orbis.learners.categorical_columns.CategoricalSummary",
    "lale_orbis.learners.coded_table.ColumnEncoding",
    "lale_orbis.learners.forest.Forest",
    "lale_orbis.learners.logistic.LogisticClassifier",
    "lale_orbis.learners.numeric_columns.NumericSummary",
    "lale_orbis.learners.preparation.TablePreparation",
    "lale_orbis.learners.text_columns.TextSummary",
}

_FEATURE_INFOS_PATTERN = re.compile(r"^feature_infos=.*", flags=re.MULTILINE)
_RANGE_PATTERN = re.compile(r"\[[^]]*\]")


def get_state(class_path: str, instance: Any) -> State:
    """Return what a model file stores of `instance`, whose entry in the allowlist is `class_path`."""
    state = _STATE_GETTERS.get(class_path, get_attributes)(instance)
    excluded_names = {*privacy.ROW_ATTRIBUTES, *sklearn_private.TRAINING_ATTRIBUTES}
    if class_path in PACKAGE_CLASSES:
        excluded_names.update(getattr(instance, "NOT_STORED", ()))
        state = privacy.drop_small_groups(state) | _copy_learner_parameters(instance)
    return {name: value for name, value in state.items() if name not in excluded_names}


def restore_object(class_path: str, cls: Any, state: State) -> Any:
    """Invert `get_state`."""
    return _RESTORERS.get(class_path, create_instance)(cls, state)


def _copy_learner_parameters(classifier: Any) -> State:
    """Return unfitted copies without Lale, because the user's learners may have been fitted on other rows."""
    if not hasattr(classifier, "get_params"):
        return {}
    learners = {
        name: getattr(classifier, name, None)
        for name in ("estimator", "group_estimator", "outcome_estimator")
    }
    parameters = {}
    if getattr(classifier, "is_prefit", False):
        del learners["estimator"]
        parameters = {"estimator": classifier.estimator_, "cv": "prefit"}
    return parameters | {
        name: assemble_estimator(convert_to_sklearn_steps(learner))
        for name, learner in learners.items()
        if learner is not None
    }


def _get_lightgbm_state(booster: Any) -> State:
    """Erase each column's minimum and maximum, which describe one person and do not affect predictions."""
    state = get_attributes(booster)
    state["_handle"] = _FEATURE_INFOS_PATTERN.sub(
        lambda line: _RANGE_PATTERN.sub("[0:0]", line[0]), state["_handle"], count=1
    )
    return state


def _restore_xgboost_classifier(cls: Any, state: State) -> Any:
    classifier = cls()  # The constructor sets parameters that were added after the model was saved.
    vars(classifier).update(state)
    if "_Booster" in state and classifier.n_jobs is not None:
        classifier.get_booster().set_param("nthread", classifier.n_jobs)  # XGBoost's format omits it.
    return classifier


def _get_catboost_state(classifier: Any) -> State:
    state = {"parameters": classifier.get_params()}
    if classifier.is_fitted():
        with TemporaryDirectory() as directory:
            path = Path(directory, "model.cbm")
            classifier.save_model(str(path))
            state["model"] = path.read_bytes()
    return state


def _restore_catboost(cls: Any, state: State) -> Any:
    classifier = cls(**state["parameters"])
    if "model" in state:
        classifier.load_model(blob=_get_model_bytes(state))
    return classifier


def _get_model_bytes(state: State) -> bytes:
    if not isinstance(state["model"], bytes):
        raise ValueError("a booster's model is not bytes")
    return state["model"]


_STATE_GETTERS: dict[str, Callable[[Any], State]] = {
    **sklearn_private.STATE_GETTERS,
    sklearn_private.ONE_HOT_ENCODER: privacy.get_one_hot_state,
    "catboost.core.CatBoostClassifier": _get_catboost_state,
    "lightgbm.basic.Booster": _get_lightgbm_state,
    "pandas.Index": lambda index: {"values": index.to_numpy(), "name": index.name},
    "xgboost.core.Booster": lambda booster: {"model": bytes(booster.save_raw("ubj"))},
}
_RESTORERS: dict[str, Callable[[Any, State], Any]] = {
    **sklearn_private.RESTORERS,
    "catboost.core.CatBoostClassifier": _restore_catboost,
    "pandas.Index": lambda _, state: pd.Index(state["values"], name=state["name"]),
    "xgboost.core.Booster": lambda cls, state: cls(model_file=bytearray(_get_model_bytes(state))),
    "xgboost.sklearn.XGBClassifier": _restore_xgboost_classifier,
}

_SCALAR_TYPES = {
    *(f"numpy.{prefix}{bit_count}" for prefix in ("int", "uint") for bit_count in (8, 16, 32, 64)),
    *(f"numpy.{name}" for name in ("bool", "str_", "float16", "float32", "float64")),
}
KEY_TYPES = {"builtins.str", "builtins.int", "builtins.float", "builtins.bool", *_SCALAR_TYPES}

# Class paths by skops loader.
ALLOWLIST = {
    "ObjectNode": {
        *PACKAGE_CLASSES,
        *sklearn_private.CLASSES,
        *_STATE_GETTERS,
        *_RESTORERS,
        "lightgbm.sklearn.LGBMClassifier",
    },
    "JsonNode": {"builtins.str"},
    "ListNode": {"builtins.list"},
    "TupleNode": {"builtins.tuple"},
    "SetNode": {"builtins.set"},
    "BytesNode": {"builtins.bytes"},
    "SliceNode": {"builtins.slice"},
    "DictNode": {"builtins.dict", "collections.OrderedDict"},
    "DefaultDictNode": {"collections.defaultdict"},
    "NdArrayNode": {"numpy.ndarray", *_SCALAR_TYPES},
    "DTypeNode": {"numpy.dtype"},
    "RandomStateNode": {"numpy.random.mtrand.RandomState"},
    # The type of a dict's key, the factory of a defaultdict, or the `dtype` parameter of a step.
    "TypeNode": {*KEY_TYPES, "collections.OrderedDict", "builtins.object", "numpy.number"},
}
