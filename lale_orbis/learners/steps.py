"""Create the built-in learners, and convert any learner to a flat list of unfitted scikit-learn steps.

Lale operators are recognized by duck typing, without importing Lale. After conversion, sample weights can be
passed to the last step, and a fitted model predicts without Lale.
"""

from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from functools import cache
from pkgutil import resolve_name
from typing import Any

from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.pipeline import FeatureUnion, Pipeline, make_pipeline

from ..utils.schemas import get_parameter_defaults

# The estimator class for each schema name. Each is imported on first use.
LEARNER_CLASSES = {
    "prepare": "lale_orbis.learners.preparation:TablePreparation",
    "logistic": "lale_orbis.learners.logistic:LogisticClassifier",
    "linear_svm": "sklearn.svm:LinearSVC",
    "boosting": "lale_orbis.learners.boosting:BoostingClassifier",
    "mlp": "sklearn.neural_network:MLPClassifier",
}


def make_learner(name: str, **hyperparameters: Any) -> Any:
    """Create a built-in learner, or the preparation, with the defaults of its schema.

    Parameters
    ----------
    name : {"logistic", "boosting", "linear_svm", "mlp", "prepare"}
        The name of the schema.
    **hyperparameters
        Values that override the defaults.

    Returns
    -------
    estimator
        An unfitted scikit-learn estimator.

    Examples
    --------
    >>> make_learner("logistic", C=1.0)
    LogisticClassifier(C=1.0)
    """
    return resolve_name(LEARNER_CLASSES[name])(**get_parameter_defaults(name) | hyperparameters)


def is_estimator(instance: Any) -> bool:
    """Return whether `instance` is an estimator object of scikit-learn, Lale or any other library."""
    return hasattr(instance, "get_params") and not isinstance(instance, type)


def is_lale(instance: Any) -> bool:
    """Return whether `instance` is a Lale object, such as an operator or a pipeline."""
    cls: type = type(instance)
    return _is_lale_class(cls)


@cache
def _is_lale_class(cls: type) -> bool:
    return any(base.__module__.startswith("lale.") for base in cls.__mro__)


def iter_estimators(value: Any) -> Iterator[Any]:
    """Yield the estimators and Lale operators in `value`, at any depth."""
    children: Any = value if isinstance(value, list | tuple) else ()
    if is_lale(value) and hasattr(type(value), "steps_list"):
        yield value
        children = value.steps_list()
    elif is_lale(value) or is_estimator(value):
        yield value
        children = _get_parameters(value).values()
    for child in children:
        yield from iter_estimators(child)


def _get_parameters(estimator: Any) -> dict[str, Any]:
    if is_lale(estimator):
        return (hasattr(type(estimator), "hyperparams") and estimator.hyperparams()) or {}
    return estimator.get_params(deep=False)


def _contains_lale(value: Any) -> bool:
    return any(map(is_lale, iter_estimators(value)))


def has_text_vectorizer(estimator: Any) -> bool:
    """Return whether some step of `estimator` is one of scikit-learn's text vectorizers."""
    steps = iter_estimators(estimator)
    return any(
        hasattr(getattr(step, "impl_class", step), "build_analyzer")
        or _is_lale_builtin(step, "tfidf_vectorizer")
        for step in steps
    )


def list_text_features(estimator: Any) -> list:
    """Return the columns in the `text_features` of any step, such as `TablePreparation` or CatBoost."""
    selections = (_get_parameters(step).get("text_features") for step in iter_estimators(estimator))
    return [key for selection in selections if selection is not None for key in selection]


def clone_estimator(estimator: Any) -> Any:
    """Clone even an estimator that scikit-learn's `clone` rejects, such as CatBoost with `cat_features`."""
    try:
        return clone(estimator)
    except RuntimeError:  # `get_params` returned a copy of a parameter, and `clone` requires the same object.
        return type(estimator)(**_clone_parameters(estimator))


class PermissiveCloneMixin:
    """Lets scikit-learn's `clone` copy a meta-estimator even if it would reject the estimator inside."""

    def __sklearn_clone__(self) -> Any:
        parameters, shell = _clone_parameters(self), copy(self)
        vars(shell).update(dict.fromkeys(parameters))
        result = BaseEstimator.__sklearn_clone__(shell)  # It copies metadata requests and `set_output`.
        vars(result).update(parameters)
        return result


def _clone_parameters(estimator: Any) -> dict[str, Any]:
    return {name: _clone_parameter(value) for name, value in estimator.get_params(deep=False).items()}


def _clone_parameter(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_clone_parameter, value))
    return clone_estimator(value) if is_estimator(value) else clone(value, safe=False)


def get_fixed_estimator(operator: Any) -> Any:
    """Return the scikit-learn estimator in a Lale operator if nothing is left to tune, or else None."""
    estimator_class, names = operator.impl_class, operator.frozen_hyperparams()
    if names is None or operator.is_frozen_trained():
        return None
    if _is_lale_class(estimator_class) or not hasattr(estimator_class, "get_params"):
        return None
    fixed_parameters = {name: operator.hyperparams_all()[name] for name in names}
    if _contains_lale(list(fixed_parameters.values())):
        return None
    if operator.impl.get_params(deep=False).keys() <= fixed_parameters.keys():
        return operator.impl
    # A cloned operator creates a new estimator, to which it adds the defaults of Lale's schema.
    with suppress(TypeError):
        estimator = estimator_class(**fixed_parameters)
        if estimator.get_params(deep=False).keys() <= fixed_parameters.keys():
            return estimator
    return operator.impl if operator.is_frozen_trainable() else None


def convert_to_sklearn_steps(estimator: Any) -> list[tuple[str, Any]]:
    """Convert a learner to unfitted copies of its steps.

    Parameters
    ----------
    estimator : estimator or None
        A classifier or pipeline of scikit-learn or Lale. None means the preparation followed by boosting.

    Returns
    -------
    list of (str, estimator)
        The named transformers, followed by the classifier.

    Examples
    --------
    >>> [name for name, _ in convert_to_sklearn_steps(None)]
    ['prepare', 'boosting']
    """
    if estimator is None:
        return [("prepare", make_learner("prepare", form="trees")), ("boosting", make_learner("boosting"))]
    converted = _convert_value(estimator)
    if not hasattr(converted, "fit"):
        raise TypeError(f"estimator must be a classifier or a pipeline that ends in one, not {estimator!r}.")
    steps = _flatten_pipeline("learner", converted)
    last_step = steps[-1][1]
    if isinstance(last_step, RegressorMixin) or type(last_step).__name__ == "FrozenEstimator":
        raise TypeError(
            f"estimator must end in a classifier that can be fitted anew, not {type(last_step).__name__}."
        )
    return steps


def _flatten_pipeline(name: str, estimator: Any) -> list[tuple[str, Any]]:
    if not isinstance(estimator, Pipeline):
        return [(name, estimator)]
    *transformers, (last_name, last_step) = [
        item for item in estimator.steps if item[1] not in (None, "passthrough")
    ]
    if not all(hasattr(step, "transform") for _, step in transformers):
        return [(name, estimator)]  # imbalanced-learn's samplers work only inside their own pipeline.
    last_steps = _flatten_pipeline(last_name, last_step)
    if len(last_steps) > 1:
        last_steps = [(f"{last_name}-{inner_name}", step) for inner_name, step in last_steps]
    return [*transformers, *last_steps]


def _convert_value(value: Any) -> Any:
    """Return an unfitted copy, with Lale operators replaced at any depth."""
    if isinstance(value, list | tuple):
        return type(value)(map(_convert_value, value))
    if is_lale(value):
        return _convert_pipeline(value) if hasattr(type(value), "steps_list") else _convert_operator(value)
    if not is_estimator(value):
        return value
    parameters = value.get_params(deep=False)
    converted = {name: _convert_value(inner) for name, inner in parameters.items() if _contains_lale(inner)}
    return clone_estimator(copy(value).set_params(**converted) if converted else value)


def _convert_operator(operator: Any) -> Any:
    if operator.frozen_hyperparams() is None:  # A planned operator takes its defaults.
        operator = operator()
    estimator = get_fixed_estimator(operator)
    if estimator is None:
        estimator = operator.impl
    if type(estimator).__module__.startswith("lale_orbis.operators") and not operator.is_frozen_trained():
        base_class: Any = type(estimator).__base__  # A wrapper only renames its base class.
        estimator = base_class(**estimator.get_params(deep=False))
    if not is_lale(estimator) and hasattr(estimator, "get_params"):
        if operator.is_frozen_trained():
            from sklearn.frozen import FrozenEstimator

            return FrozenEstimator(estimator)
        return _convert_value(estimator)
    if _is_lale_builtin(operator, "no_op"):
        return "passthrough"
    if _is_lale_builtin(operator, "project"):
        return _convert_project(operator)
    return operator  # It has no equivalent outside Lale.


def _is_lale_builtin(operator: Any, module_name: str) -> bool:
    """Compare by module, because importing Lale's library of operators is slow."""
    module_path = getattr(operator, "impl_class", object).__module__
    return module_path.startswith("lale.lib.") and module_path.endswith(f".{module_name}")


def _convert_project(operator: Any) -> Any:
    from sklearn.compose import ColumnTransformer, make_column_selector

    def convert_selector(columns: Any) -> Any:
        if columns == {"type": "number"}:
            return make_column_selector(dtype_include="number")
        if columns == {"type": "string"}:
            return make_column_selector(dtype_include=["object", "string", "category"])
        return columns if isinstance(columns, list) else None

    parameters = {name: value for name, value in (operator.hyperparams() or {}).items() if value is not None}
    if len(parameters) != 1 or (selector := convert_selector(*parameters.values())) is None:
        return operator
    action, remainder = ("passthrough", "drop") if "columns" in parameters else ("drop", "passthrough")
    transformer = ColumnTransformer(
        [("chosen", action, selector)], remainder=remainder, verbose_feature_names_out=False
    )
    return transformer.set_output(transform="pandas")


class _UnsupportedGraphError(Exception):
    """A Lale pipeline has a structure that scikit-learn's lack, such as a classifier in the middle."""


def _convert_pipeline(pipeline: Any) -> Any:
    if type(pipeline).__name__ == "OperatorChoice":
        raise ValueError("estimator still contains a choice (|). Pick one side, or search with OrbisSearch.")
    steps, edges = pipeline.steps_list(), pipeline.edges()

    def convert_path_to(step: Any) -> list:
        predecessors = [source for source, target in edges if target is step]
        if _is_lale_builtin(step, "concat_features"):
            branches = [make_pipeline(*convert_path_to(source)) for source in predecessors]
            return [FeatureUnion([(f"branch{index}", branch) for index, branch in enumerate(branches)])]
        if len(predecessors) > 1:
            raise _UnsupportedGraphError
        converted = _convert_value(step)
        if _is_lale_builtin(step, "tfidf_vectorizer") and any(
            _is_lale_builtin(source, "project") for source in predecessors
        ):
            from sklearn.compose import ColumnTransformer

            # Unlike scikit-learn's vectorizer, Lale's takes a table of one column.
            converted = ColumnTransformer([("text", converted, 0)], sparse_threshold=1)
        if step is not steps[-1] and converted != "passthrough" and not hasattr(converted, "transform"):
            raise _UnsupportedGraphError
        return [*(convert_path_to(predecessors[0]) if predecessors else []), converted]

    try:
        return make_pipeline(*convert_path_to(steps[-1]))
    except _UnsupportedGraphError:
        if sum(target is steps[-1] for _, target in edges) != 1:
            return pipeline
        return make_pipeline(pipeline.remove_last(), _convert_value(steps[-1]))
