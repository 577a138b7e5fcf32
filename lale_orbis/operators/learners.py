"""Implementation classes of the learner operators, generated from the catalog of learners.

Journals and Lale's `to_json` store their paths, such as `lale_orbis.operators.learners._LogisticImpl`.
"""

from collections.abc import Callable
from typing import Any

from ..learners import make_learner
from .lale_private import LearnerWrapper

_OPTIONAL_METHODS = ("transform", "predict", "predict_proba", "decision_function")


def make_learner_implementation(schema_name: str, class_name: str) -> type:
    """Return a class that delegates the learner's methods, defined in this module so that pickle finds it."""
    if class_name not in globals():
        learner = make_learner(schema_name)
        methods = {name: _make_delegate(name) for name in _OPTIONAL_METHODS if hasattr(learner, name)}
        globals()[class_name] = type(class_name, (LearnerWrapper,), {"schema": schema_name, **methods})
    return globals()[class_name]


def _make_delegate(method_name: str) -> Callable[[LearnerWrapper, Any], Any]:
    def call_method(self: LearnerWrapper, X: Any) -> Any:
        return getattr(self.learner, method_name)(X)

    return call_method
