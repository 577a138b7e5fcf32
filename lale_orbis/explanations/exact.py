"""Exact Shapley values of the log-odds of linear models, boosted trees, and their averages.

The values are computed for the prepared features, and summed by the input column that each is derived from.
Third-party classes are recognized by name, so that no library has to be imported.
"""

from collections.abc import Callable
from functools import partial, reduce
from operator import add
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import OneToOneFeatureMixin
from sklearn.pipeline import Pipeline

from ..learners import BoostingClassifier, CodedTable, LogisticClassifier, TablePreparation
from ..learners.averages import AverageClassifier
from ..learners.preparation import list_onehot_features
from .attributions import Attributions
from .trees import explain_forest, explain_histogram_boosting

# Returns `BackgroundDistribution.enumerate_values`, with the values prepared as the explained rows are.
type _BackgroundGetter = Callable[[], tuple[Any, np.ndarray]]


class NoExactMethodError(Exception):
    """A step combines columns, or a step or learner has an unsupported type."""


def explain_steps(
    steps: list, rows: Any, sources: np.ndarray, get_background: _BackgroundGetter, column_count: int
) -> Attributions:
    """Return one output for two classes, otherwise one for each class. Raises NoExactMethodError.

    `sources` has the input column from which each feature of `rows` is derived, or -1 for a constant.
    """
    *transformers, learner = (step for step in steps if step not in (None, "passthrough"))
    transform = partial(reduce, lambda table, step: step.transform(table), transformers)

    def prepare_background() -> tuple[Any, np.ndarray]:
        values, shares = get_background()
        return transform(values), shares

    sources, rows = reduce(_trace_step, transformers, sources), transform(rows)
    explain_next = partial(
        explain_steps,
        rows=rows,
        sources=sources,
        get_background=prepare_background,
        column_count=column_count,
    )
    if isinstance(learner, Pipeline):
        return explain_next([step for _, step in learner.steps])
    if isinstance(learner, AverageClassifier):
        members = zip(learner.estimators_, learner.weights_, strict=True)
        return reduce(add, (explain_next([member]).scale_outputs(weight) for member, weight in members))
    attributions = _explain_features(learner, rows, sources, prepare_background)
    if attributions.contributions.shape[1] != len(sources):
        raise NoExactMethodError
    if getattr(rows, "terms", None) is not None and hasattr(learner, "explain_terms"):
        attributions += Attributions(*learner.explain_terms(rows))
    return attributions.sum_by_source(sources, column_count)


def _explain_features(
    learner: Any, rows: Any, sources: np.ndarray, get_background: _BackgroundGetter
) -> Attributions:
    if isinstance(learner, BoostingClassifier):
        return explain_forest(learner.forest_, learner.encode_rows(rows), learner.intercept_)
    if isinstance(learner, LogisticClassifier) and isinstance(rows, CodedTable):
        return _explain_coded_logistic(learner, rows)
    class_names = {cls.__name__ for cls in type(learner).__mro__}
    if class_names & {"LogisticClassifier", "LinearClassifierMixin"}:
        coefficients, matrix = np.atleast_2d(_convert_to_dense(learner.coef_)), _convert_to_dense(rows)
        if matrix.shape[1] != len(sources):
            raise NoExactMethodError
        values, shares = get_background()
        means = (_convert_to_dense(values) * shares[:, sources]).sum(axis=0)
        base_values = learner.intercept_ + coefficients @ means
        return Attributions(base_values, coefficients[:, :, None] * (matrix - means).T)
    # With categorical features, this learner reorders and recodes the columns internally.
    if "HistGradientBoostingClassifier" in class_names and learner.is_categorical_ is None:
        return explain_histogram_boosting(learner, _convert_to_dense(rows))
    values = _compute_native_values(
        learner, class_names, np.asarray(rows) if isinstance(rows, CodedTable) else rows
    )
    # For each row and output, these libraries list the contributions and then the base value.
    values = np.asarray(values, dtype=float).reshape(len(values), -1, rows.shape[1] + 1)
    return Attributions(values[0, :, -1], values[:, :, :-1].transpose(1, 2, 0))


def _explain_coded_logistic(learner: LogisticClassifier, table: CodedTable) -> Attributions:
    """A column's contribution is the coefficient of its code, minus the column's mean coefficient."""
    assert learner.starts_ is not None
    base_values = learner.intercept_.copy()
    contributions = np.empty((len(base_values), *table.codes.T.shape))
    for column, (offset, encoding) in enumerate(zip(learner.starts_, table.codings, strict=False)):
        coefficients = learner.coef_[:, offset : offset + encoding.n_codes]
        means = coefficients @ encoding.shares / (encoding.shares.sum() or 1)
        contributions[:, column] = (coefficients - means[:, None]).take(table.codes[:, column], axis=1)
        base_values += means
    return Attributions(base_values, contributions)


def _compute_native_values(learner: Any, class_names: set[str], rows: Any) -> np.ndarray:
    """Return a boosting library's own SHAP values. LightGBM has none for linear trees."""
    if "LGBMClassifier" in class_names and "is_linear=1" not in learner.booster_.model_to_string():
        values = learner.booster_.predict(rows, pred_contrib=True)
        return np.hstack(list(map(_convert_to_dense, values if isinstance(values, list) else [values])))
    if "XGBClassifier" in class_names:
        from xgboost import DMatrix

        matrix = DMatrix(rows, missing=learner.missing, enable_categorical=True)
        iterations = 0, getattr(learner, "best_iteration", -1) + 1  # (0, 0) selects all.
        return learner.get_booster().predict(matrix, pred_contribs=True, iteration_range=iterations)
    if "CatBoostClassifier" in class_names and not (
        learner.get_text_feature_indices() or learner.get_embedding_feature_indices()
    ):
        from catboost import Pool

        pool = Pool(rows, cat_features=learner.get_cat_feature_indices())
        return learner.get_feature_importance(pool, type="ShapValues")
    raise NoExactMethodError


def _convert_to_dense(matrix: Any) -> np.ndarray:
    return np.asarray(matrix.toarray() if sparse.issparse(matrix) else matrix, dtype=float)


def _trace_step(sources: np.ndarray, step: Any) -> np.ndarray:
    """Map the source columns of a fitted step's input features to those of its output features."""
    class_name = type(step).__name__
    if step in (None, "passthrough") or (class_name == "FunctionTransformer" and step.func is None):
        return sources
    if isinstance(step, Pipeline):
        return reduce(_trace_step, (inner_step for _, inner_step in step.steps), sources)
    if class_name == "ColumnMasker":
        output_sources = np.full(len(step.columns), -1)
        output_sources[[name not in step.constants for name in step.columns]] = sources
        return output_sources
    if getattr(step, "n_features_in_", None) != len(sources):
        raise NoExactMethodError
    if isinstance(step, TablePreparation):
        if step.form != "onehot":
            return sources
        return sources[[index for index, _ in list_onehot_features(step.summaries_)] or [0]]
    if isinstance(step, OneToOneFeatureMixin) and class_name != "Normalizer":
        return sources
    if hasattr(step, "get_support"):
        return sources[step.get_support()]
    if class_name == "OneHotEncoder":
        return sources.repeat(_count_one_hot_features(step))
    if class_name == "SimpleImputer":
        indicator_features = step.indicator_.features_ if step.add_indicator else []
        return np.concatenate([sources[~pd.isna(step.statistics_)], sources[indicator_features]])
    if class_name == "ColumnTransformer":
        return np.concatenate(
            [
                _trace_step(_select_sources(step, columns, sources), transformer)
                for name, transformer, columns in step.transformers_
                if step.output_indices_[name].stop > step.output_indices_[name].start
            ]
        )
    raise NoExactMethodError


def _count_one_hot_features(encoder: Any) -> list[int]:
    counts = [len(categories) for categories in encoder.categories_]
    for index, infrequent in enumerate(getattr(encoder, "infrequent_categories_", ())):
        counts[index] -= 0 if infrequent is None else len(infrequent) - 1
    for index, dropped in enumerate(() if encoder.drop_idx_ is None else encoder.drop_idx_):
        counts[index] -= dropped is not None
    return counts


def _select_sources(transformer: Any, columns: Any, sources: np.ndarray) -> np.ndarray:
    """Return the sources of the `columns` that a ColumnTransformer selects by name or by index."""
    keys = [columns.start, columns.stop] if isinstance(columns, slice) else np.atleast_1d(columns)
    if any(isinstance(key, str) for key in keys):
        return np.atleast_1d(pd.Series(sources, index=transformer.feature_names_in_).loc[columns])
    return np.atleast_1d(sources[columns])
