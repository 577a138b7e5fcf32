"""All use of Lale's private API: operator subclasses, their validation and printing, and search spaces.

If a Lale release breaks an assumption, tests/operators/test_lale_private.py identifies it.
"""

import math
import reprlib
import sys
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from types import ModuleType
from typing import Any, ClassVar, Self

import lale.helpers
import lale.operators
from jsonschema import ValidationError
from lale.operators import BasePipeline, Operator, OperatorChoice
from lale.type_checking import validate_schema_directly
from sklearn.base import BaseEstimator

from ..learners import make_learner
from ..learners.steps import PermissiveCloneMixin, clone_estimator, get_fixed_estimator, is_estimator, is_lale
from ..utils.schemas import convert_to_json, describe_allowed_values, get_parameter_schemas
from ..utils.validation import suggest_choices

# `from_json` looks for schemas only under lale.lib.<package>.
_registry = sys.modules["lale.lib.lale_orbis"] = ModuleType("lale.lib.lale_orbis")

# Hyperopt would treat these dicts as nested search spaces, so they are passed as lists of pairs.
_DICT_PARAMETERS = ("rule", "decision_rule", "group_shift", "group_benefits", "monotonic_cst")
_EMPTY_SEARCH_SCHEMA = {"type": "object", "relevantToOptimizer": [], "properties": {}}


class HyperparameterError(ValidationError, ValueError):
    """An invalid hyperparameter. Lale's users catch ValidationError, and scikit-learn's ValueError."""


class LearnerWrapper:
    """The base of a learner operator's implementation. Lale finds the estimator in `_wrapped_model`."""

    schema: ClassVar[str]

    def __init__(self, **hyperparameters: Any) -> None:
        self._wrapped_model = make_learner(self.schema, **hyperparameters)

    @property
    def learner(self) -> Any:
        return self._wrapped_model

    def fit(self, X: Any, y: Any = None, **fit_parameters: Any) -> Self:
        self._wrapped_model.fit(X, y, **fit_parameters)
        return self


# Lale's visitors dispatch on the class name, so the next three classes have the names of their bases.
class PlannedIndividualOp(PermissiveCloneMixin, lale.operators.PlannedIndividualOp):
    """An operator that preserves list and dict hyperparameters and raises concise validation errors."""

    def _configure(self, *args: Any, **hyperparameters: Any) -> Any:
        encoded = {name: _encode_hyperparameter(name, value) for name, value in hyperparameters.items()}
        configured = super()._configure(*args, **encoded)
        configured.__class__ = TrainableIndividualOp
        return configured

    def _validate_hyperparams(
        self, explicit: dict, with_defaults: dict, schema: dict, _implementation: type
    ) -> None:
        # Lale accepts only subclasses of BaseEstimator as estimators, which excludes CatBoost.
        placeholders = {name: BaseEstimator() for name, value in explicit.items() if is_estimator(value)}
        try:
            validate_schema_directly(with_defaults | placeholders, schema)
        except ValidationError as error:
            raise HyperparameterError(_describe_error(error, self.name(), explicit, schema)) from None

    def _hyperparam_schema_with_hyperparams(self, data_schema: Any = None) -> Any:
        """Return the schema that an optimizer searches, in which explicit hyperparameters are constants."""
        schema = super()._hyperparam_schema_with_hyperparams(data_schema)
        if not (explicit := self.hyperparams()):
            return _drop_inactive_constraints(schema)
        base_schema, constants = schema["allOf"]
        # Lale would expand a list or dict into a search space that it cannot reassemble.
        names = [name for name, value in explicit.items() if not isinstance(value, list | dict)]
        properties = {name: constants["properties"][name] for name in names}
        constants = constants | {"properties": properties, "required": names, "relevantToOptimizer": names}
        return {"allOf": [_drop_inactive_constraints(base_schema), constants]}

    def _with_params(self, try_mutate: bool, **changes: Any) -> Any:
        """Also route nested parameters, such as `estimator__C`, to a scikit-learn estimator."""
        for name, learner in (self.hyperparams() | changes).items():
            nested_keys = [key for key in changes if key.startswith(f"{name}__")]
            if nested_keys and hasattr(learner, "set_params") and not is_lale(learner):
                nested = {key.removeprefix(f"{name}__"): changes.pop(key) for key in nested_keys}
                changes[name] = clone_estimator(learner).set_params(**nested)
        return super()._with_params(try_mutate, **changes)

    def _clone_impl(self) -> Any:
        instance = self._impl_instance()
        return clone_estimator(instance) if hasattr(instance, "get_params") else super()._clone_impl()

    def reduced_hyperparams(self) -> Any:
        """Return the hyperparameters that `to_json` and `pretty_print` show."""
        return _make_printable(super().reduced_hyperparams())

    def pretty_print(self, **options: Any) -> Any:
        """Return Lale's code for this operator, in which a scikit-learn classifier stays unwrapped."""
        code = super().pretty_print(**options)
        pipelines = [value for value in self.hyperparams().values() if isinstance(value, BasePipeline)]
        last_steps = [pipeline.steps_list()[-1] for pipeline in pipelines]
        names = [step.name() for step in last_steps if isinstance(step, _FixedOperator)]
        if names and isinstance(code, str):
            return code.replace(
                "wrap_imported_operators()", f"wrap_imported_operators(exclude_classes={names})", 1
            )
        return code


class TrainableIndividualOp(PlannedIndividualOp, lale.operators.TrainableIndividualOp):
    def fit(self, X: Any, y: Any = None, **fit_params: Any) -> Any:
        trained = super().fit(X, y, **fit_params)
        trained.__class__ = TrainedIndividualOp
        return trained


class TrainedIndividualOp(TrainableIndividualOp, lale.operators.TrainedIndividualOp):
    def __new__(cls, *_: Any, **__: Any) -> Self:
        return object.__new__(cls)  # Lale's __new__ ignores `cls`.

    def __sklearn_clone__(self) -> Any:
        unfitted = super().__sklearn_clone__()
        unfitted.__class__ = TrainableIndividualOp
        return unfitted


class _FixedOperator(lale.operators.TrainableIndividualOp):
    """A scikit-learn estimator in a Lale pipeline, neither tuned nor validated against Lale's schema.

    That schema may describe another version of the estimator, and compiling XGBoost's exhausts the memory.
    """

    @classmethod
    def from_operator(cls, operator: Any, estimator: Any) -> Self:
        parameters = estimator.get_params(deep=False)
        return cls(operator.name(), estimator, operator._schemas, list(parameters), **parameters)

    def hyperparams(self) -> dict[str, Any]:
        """Expose no hyperparameters to an optimizer."""
        return {}

    def _hyperparam_schema_with_hyperparams(self, data_schema: Any = None) -> Any:
        return _EMPTY_SEARCH_SCHEMA

    def reduced_hyperparams(self) -> Any:
        """A classifier is printed unwrapped, so omit its own defaults rather than those of Lale's schema."""
        if not hasattr(self._impl, "predict"):
            return _make_printable(super().reduced_hyperparams())
        defaults = {}
        with suppress(TypeError):  # The constructor has a required parameter.
            defaults = {name: repr(value) for name, value in self.impl_class().get_params(deep=False).items()}
        parameters = self.hyperparams_all().items()
        return _make_printable(
            {name: value for name, value in parameters if repr(value) != defaults.get(name)}
        )

    def _configure(self, **changes: Any) -> Any:
        estimator = clone_estimator(self._impl)
        return self.from_operator(self, estimator.set_params(**changes) if changes else estimator)

    def _with_params(self, try_mutate: bool, **changes: Any) -> Any:
        changed = self._configure(**changes)
        if not try_mutate:
            return changed
        self.__dict__ = changed.__dict__
        return self

    def _clone_impl(self) -> Any:
        return clone_estimator(self._impl)

    def __sklearn_clone__(self) -> Any:
        return self._configure()


_FixedOperator._accept = TrainableIndividualOp._accept  # Visitors treat it as a trainable operator.


def _encode_hyperparameter(name: str, value: Any) -> Any:
    """Convert a value to a form that Lale's optimizers and serializers preserve."""
    value = unwrap_constant(value)
    if name == "eligibility" or name in get_parameter_schemas("fairness_info"):
        return convert_to_json(value)
    if name in _DICT_PARAMETERS and isinstance(value, dict):
        return convert_to_json(list(value.items()))
    return freeze_sklearn_steps(value)


def _drop_inactive_constraints(schema: dict) -> dict:
    """Drop constraints on untuned hyperparameters, which Lale would still turn into search branches."""
    base_schema, *constraints = schema["allOf"]
    tuned = base_schema.get("relevantToOptimizer", [])
    active = [item for item in constraints if "about" not in item or item["about"] in tuned]
    return schema | {"allOf": [base_schema, *active]}


def _describe_error(error: ValidationError, operator_name: str, explicit: dict, schema: dict) -> str:
    """Describe a validation error briefly. Lale's message would print the operator and its whole schema."""
    base_schema, *constraints = schema["allOf"]
    properties = base_schema["properties"]
    if unknown := [name for name in explicit if name not in properties]:
        hint = suggest_choices(unknown[0], properties, "hyperparameter")
        return f"{operator_name} has no hyperparameter {unknown[0]!r}. {hint}"
    if missing := [name for name in base_schema.get("required", ()) if name not in explicit]:
        return f"{operator_name} needs {' and '.join(missing)}."
    _, subschema_index, *path = error.absolute_schema_path
    if subschema_index > 0:
        return f"{operator_name}: {constraints[subschema_index - 1].get('description', error.message)}"
    name = path[1]
    remedy = f"Use: {describe_allowed_values(properties[name])}."
    if properties[name].get("type") == "array":  # Only the description says what the items are.
        remedy = properties[name].get("description", remedy)
    return f"{operator_name}: {name}={reprlib.repr(explicit.get(name))} is not allowed. {remedy}"


class _PrintableInfinity(float):
    """Lale would print the undefined name `inf`."""

    def __repr__(self) -> str:
        return "1e999" if self > 0 else "-1e999"


class _EscapedKey(str):
    """Lale formats a dict key between single quotes without escaping it, and keys contain the user's text."""

    def __format__(self, specification: str) -> str:
        return self.encode("unicode_escape").decode().replace("'", "\\'")


def _make_printable(value: Any) -> Any:
    """Return an equal value whose infinities and dict keys print as valid Python."""
    if isinstance(value, list):
        return [_make_printable(item) for item in value]
    if isinstance(value, dict):
        return {_escape_key(key): _make_printable(item) for key, item in value.items()}
    return _PrintableInfinity(value) if isinstance(value, float) and math.isinf(value) else value


def _escape_key(key: Any) -> Any:
    return _EscapedKey(key) if isinstance(key, str) and not key.isidentifier() else key


def freeze_sklearn_steps(planned: Any) -> Any:
    """Return `planned` with each scikit-learn estimator in it excluded from tuning and validation."""
    if isinstance(planned, list):
        return [freeze_sklearn_steps(item) for item in planned]
    if isinstance(planned, OperatorChoice | BasePipeline):
        frozen = {step: freeze_sklearn_steps(step) for step in planned.steps_list()}
        if all(step is frozen[step] for step in frozen):
            return planned
        if isinstance(planned, OperatorChoice):
            return OperatorChoice(list(frozen.values()), planned.name())
        edges = [(frozen[source], frozen[target]) for source, target in planned.edges()]
        return lale.operators.make_pipeline_graph(list(frozen.values()), edges, ordered=True)
    if isinstance(planned, Operator) and not isinstance(planned, PlannedIndividualOp | _FixedOperator):
        estimator = get_fixed_estimator(planned)
        return planned if estimator is None else _FixedOperator.from_operator(planned, estimator)
    return planned


def register_operator(implementation: type, schemas: dict, name: str) -> PlannedIndividualOp:
    """Make a planned operator that `from_json` can find."""
    operator = lale.operators.make_operator(implementation, schemas, name)
    operator.__class__ = PlannedIndividualOp
    setattr(_registry, implementation.__name__, operator)
    return operator


def create_trained_operator(operator: Any, fitted: Any) -> TrainedIndividualOp:
    """Create a trained operator without fitting it again.

    Parameters
    ----------
    operator : Orbis or Parity
        A trainable operator.
    fitted : OrbisClassifier or ParityClassifier
        The equivalent fitted classifier, whose fitted attributes are copied.

    Returns
    -------
    TrainedIndividualOp
        An operator with the hyperparameters of `operator` and the predictions of `fitted`.
    """
    hyperparameters = operator.hyperparams()
    instance = operator.impl_class(**hyperparameters)
    vars(instance).update(
        deepcopy({name: value for name, value in vars(fitted).items() if name.endswith("_")})
    )
    return TrainedIndividualOp(
        operator.name(),
        instance,
        operator._schemas,
        _lale_trained=True,
        _lale_frozen_hyperparameters=list(hyperparameters),
        **hyperparameters,
    )


def build_hyperopt_space(planned: Operator) -> Any:
    """Compile an operator's schemas to a search space of nested lists, dicts and Hyperopt nodes."""
    from lale.search.op2hp import hyperopt_search_space  # This imports Hyperopt.

    return hyperopt_search_space(planned)


def instantiate_operator(planned: Operator, values: Any) -> Operator:
    """Return the trainable operator for `values`, one point of `build_hyperopt_space(planned)`."""
    return lale.helpers.create_instance_from_hyperopt_search_space(planned, values)


def wrap_nested_values(values: Any) -> Mapping[str, Any]:
    """Mark `values` as the search point of a hyperparameter that is itself an operator."""
    return {lale.helpers.LALE_NESTED_SPACE_KEY: values}


def unwrap_constant(constant: Any) -> Any:
    """Remove the wrapper with which Lale hides a constant list from Hyperopt."""
    return lale.helpers.val_wrapper.unwrap(constant)
