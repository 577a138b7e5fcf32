"""The Lale operators. Each wraps a scikit-learn estimator and is described by a file in schemas/."""

from copy import deepcopy
from typing import Any

from ..classifiers import OrbisClassifier, ParityClassifier
from ..classifiers.bagging import OrbisEnsemble
from ..learners.averages import AverageClassifier
from ..utils.schemas import load_schema
from .lale_private import PlannedIndividualOp, create_trained_operator, register_operator
from .learners import make_learner_implementation

__all__ = [
    "MLP",
    "Average",
    "BaggingOrbisClassifier",
    "Boosting",
    "LinearSVM",
    "Logistic",
    "Orbis",
    "Parity",
    "Prepare",
    "create_learner_operator",
    "create_trained_operator",
    "default_estimators",
]

# Methods that a trained operator forwards to its classifier, in addition to Lale's standard ones.
_FORWARDED_METHODS = ["contributions", "reasons", "select", "predict_score", "favorable_score", "unfamiliar"]


# Lale derives an operator's printed import from the name of its implementation class.
class _OrbisImpl(OrbisClassifier):
    pass


class _BaggingOrbisClassifierImpl(OrbisEnsemble):
    pass


class _AverageImpl(AverageClassifier):
    schema = "average"


class _ParityImpl(ParityClassifier):
    pass


def _make_operator(implementation: Any) -> PlannedIndividualOp:
    """Make the operator `X` for a class `_XImpl`, whose attribute `schema` names its file in schemas/."""
    schema = deepcopy(load_schema(implementation.schema))
    constraints = [schema.pop("constraint")] if "constraint" in schema else []
    is_classifier = hasattr(implementation, "predict")
    methods = ["predict", "predict_proba", "decision_function"] if is_classifier else ["transform"]
    any_schema = {"laleType": "Any"}
    input_schema = {"type": "object", "required": ["X"], "properties": {"X": any_schema, "y": any_schema}}
    schemas = {
        "$schema": schema.pop("$schema"),
        "description": schema["description"],
        "import_from": "lale_orbis",
        "type": "object",
        "forwards": [name for name in _FORWARDED_METHODS if hasattr(implementation, name)],
        "tags": {
            "pre": [],
            "op": ["estimator", "classifier"] if is_classifier else ["transformer"],
            "post": [],
        },
        "properties": {
            "hyperparams": {"allOf": [schema, *constraints]},
            "input_fit": input_schema | {"required": ["X", "y"]} if is_classifier else input_schema,
            **{f"input_{method}": input_schema for method in methods},
            **{f"output_{method}": any_schema for method in methods},
        },
    }
    name = implementation.__name__.removeprefix("_").removesuffix("Impl")
    return register_operator(implementation, schemas, name)


def create_learner_operator(schema_name: str, operator_name: str | None = None) -> PlannedIndividualOp:
    """Create the Lale operator of a learner in the catalog of `make_learner`.

    Parameters
    ----------
    schema_name : str
        The learner's name in the catalog, which is also that of its file in schemas/.
    operator_name : str, optional
        The operator's name. The default is `schema_name` in CamelCase.

    Returns
    -------
    PlannedIndividualOp
        An operator with the hyperparameters and search space of the schema.

    Examples
    --------
    >>> create_learner_operator("logistic")(C=2.0).impl
    LogisticClassifier(C=2.0)
    """
    operator_name = operator_name or schema_name.title().replace("_", "")
    return _make_operator(make_learner_implementation(schema_name, f"_{operator_name}Impl"))


Orbis = _make_operator(_OrbisImpl)
BaggingOrbisClassifier = _make_operator(_BaggingOrbisClassifierImpl)
Parity = _make_operator(_ParityImpl)
Average = _make_operator(_AverageImpl)
Prepare = create_learner_operator("prepare")
Logistic = create_learner_operator("logistic")
LinearSVM = create_learner_operator("linear_svm", "LinearSVM")
Boosting = create_learner_operator("boosting")
MLP = create_learner_operator("mlp", "MLP")


def default_estimators() -> Any:
    """Return the default search space of learners.

    Returns
    -------
    lale.operators.OperatorChoice
        A choice between two planned pipelines, each of which takes a raw table.

    Examples
    --------
    >>> [pipeline.steps_list()[-1].name() for pipeline in default_estimators().steps_list()]
    ['Logistic', 'Boosting']
    """
    return (Prepare(form="linear") >> Logistic) | (Prepare(form="trees") >> Boosting)
