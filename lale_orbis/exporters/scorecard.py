"""Convert a linear model to a scorecard: a table of points that add up to the score."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression, RidgeClassifier, SGDClassifier
from sklearn.svm import LinearSVC

from ..classifiers.base import FairClassifier
from ..classifiers.score_models import OutcomeModel, get_steps
from ..decisions.rules import Threshold
from ..learners import LogisticClassifier, TablePreparation
from ..learners.averages import AverageClassifier
from ..learners.categorical_columns import CategoricalSummary
from ..learners.coded_table import compute_code_offsets
from ..learners.numeric_columns import NumericSummary
from ..learners.parsing import parse_band
from ..learners.preparation import list_onehot_features
from .inputs import list_input_kinds

_MISSING, _OTHER, _RULE, _CUT_OFF = "(missing)", "(any other)", "(eligibility)", "(cut-off)"
_HEADER = ["column", "value", "above", "up_to", "points", "points_per_unit"]
_SECONDS_PER_DAY = 86_400

type _Entry = dict[str, Any]


def build_scorecard(model: FairClassifier) -> pd.DataFrame:
    """List the eligibility rules, the points and the cut-off. An eligible row scores points - cut-off."""
    preparation, weights, cut_off = _get_linear_model(model)
    if preparation.form == "onehot":
        weights_by_column = _split_one_hot_weights(preparation.summaries_, weights)
    else:
        weights_by_column = np.split(weights, compute_code_offsets(preparation.codings_)[1:-1])
    entries: list[_Entry] = [
        {"column": _RULE, "value": rule.describe()} for rule in model.policy_.eligibility
    ]
    kinds = list_input_kinds(preparation)
    columns = zip(model.learner_features_, kinds, preparation.summaries_, weights_by_column, strict=True)
    for name, kind, summary, column_weights in columns:
        if kind == "category":
            column_entries = _iterate_category_entries(summary, column_weights)
        elif preparation.form == "onehot":
            column_entries = _iterate_slope_entries(summary, column_weights, kind)
        else:
            column_entries = _iterate_bin_entries(summary, column_weights, kind)
        entries += [{"column": str(name), **entry} for entry in column_entries]
    table = pd.DataFrame([*entries, {"column": _CUT_OFF, "points": cut_off}], columns=_HEADER)
    return table if table.points_per_unit.notna().any() else table.drop(columns="points_per_unit")


def get_coefficients(learner: Any) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the weights, of shape (n_features, n_outputs), and intercepts, or None for a nonlinear score."""
    is_logistic = isinstance(learner, LogisticRegression | LinearDiscriminantAnalysis)
    is_margin_based = isinstance(learner, LinearSVC | RidgeClassifier | SGDClassifier)
    if not (
        isinstance(learner, LogisticClassifier)
        or (is_logistic and len(learner.classes_) == 2)
        or (is_margin_based and not hasattr(learner, "predict_proba"))
    ):
        return None
    weights = np.atleast_2d(learner.coef_).T.astype(float)
    return weights, np.broadcast_to(learner.intercept_, weights.shape[1]).astype(float)


def _get_linear_model(model: FairClassifier) -> tuple[TablePreparation, np.ndarray, float]:
    """Return the preparation, a weight for each of its codes or features, and the cut-off."""
    rule, score_model = model.decision_rule_, model.score_model_
    if not isinstance(rule, Threshold):
        raise _make_nonlinear_error(f"its {rule.name} rule is not a threshold on the learner's score")
    if len(model.classes_) > 2:
        raise _make_nonlinear_error("it has more than two labels, which must be merged into two")
    steps = get_steps(score_model.estimator)
    if not (
        isinstance(score_model, OutcomeModel) and len(steps) == 2 and isinstance(steps[0], TablePreparation)
    ):
        raise _make_nonlinear_error("it is not one learner after Prepare, fitted by this package")
    preparation, learner = steps
    members = [(1.0, learner)]
    if isinstance(learner, AverageClassifier):
        members = [pair for pair in zip(learner.weights_, learner.estimators_, strict=True) if pair[0]]
    weights, intercept = np.zeros(1), 0.0
    for member_weight, member in members:
        coefficients = get_coefficients(member)
        if coefficients is None or not (
            preparation.form == "onehot" or isinstance(member, LogisticClassifier)
        ):
            raise _make_nonlinear_error(f"it has a {type(get_steps(member)[-1]).__name__}")
        weights = weights + member_weight * coefficients[0][:, 0]
        intercept += member_weight * coefficients[1][0]
    sign = 1 if score_model.favorable[1] else -1
    return preparation, sign * weights, rule.threshold - sign * intercept


def _make_nonlinear_error(reason: str) -> ValueError:
    return ValueError(
        f"This model is not a sum of points: {reason}. To get one, search with --learners logistic and the "
        "default repairs; in Python, OrbisSearch(Prepare(form='linear') >> Logistic, ...). "
        "Or export this one to a file that ends in .onnx."
    )


def _split_one_hot_weights(summaries: list, weights: np.ndarray) -> list[np.ndarray]:
    """Return each column's weights: one per code if categorical, else the slope and then its indicators."""
    by_column = [[0.0] if isinstance(summary, CategoricalSummary) else [] for summary in summaries]
    for (index, _), weight in zip(list_onehot_features(summaries), weights, strict=False):
        by_column[index].append(weight)
    return list(map(np.array, by_column))


def _iterate_category_entries(summary: CategoricalSummary, points: np.ndarray) -> Iterator[_Entry]:
    points_by_key = dict(zip(summary.keys, points[1:], strict=True))
    missing_points = points_by_key.pop("", points[0])
    yield from ({"value": key, "points": points_by_key[key]} for key in sorted(points_by_key))
    yield {"value": _OTHER, "points": points[0]}
    yield {"value": _MISSING, "points": missing_points}


def _iterate_bin_entries(summary: NumericSummary, points: np.ndarray, kind: str) -> Iterator[_Entry]:
    bounds = [None, *(_format_bound(edge, kind) for edge in summary.edges), None]
    bands_by_code: dict[int, list[str]] = defaultdict(list)
    for key in sorted(summary.band_keys):
        if np.isfinite(midpoint := parse_band(key)):
            bands_by_code[int(summary.encode_values(np.array([midpoint]))[0])].append(key)
    for code, (lower, upper) in enumerate(pairwise(bounds), 1):
        bands = "; ".join(bands_by_code[code]) or None
        yield {"value": bands, "above": lower, "up_to": upper, "points": points[code]}
    yield {"value": _MISSING, "points": points[summary.missing_code]}


def _iterate_slope_entries(summary: NumericSummary, weights: np.ndarray, kind: str) -> Iterator[_Entry]:
    """In the training range, a value gets `points` plus `points_per_unit` per unit or day over `above`."""
    slope, indicator_weights = weights[0] / summary.scale, list(weights[1:])
    low, high = _format_bound(summary.low, kind), _format_bound(summary.high, kind)
    low_points, high_points = slope * (summary.low - summary.center), slope * (summary.high - summary.center)
    points_per_unit = slope * _SECONDS_PER_DAY if kind == "date" else slope
    missing_points = indicator_weights.pop(0) if summary.has_missing_indicator else 0.0
    for code, points in zip(summary.special_codes, indicator_weights, strict=True):
        yield {"value": str(_format_bound(code, kind)), "points": points}
    yield {"up_to": low, "points": low_points}
    yield {"above": low, "up_to": high, "points": low_points, "points_per_unit": points_per_unit}
    yield {"above": high, "points": high_points}
    yield {"value": _MISSING, "points": missing_points}


def _format_bound(number: float, kind: str) -> float | str:
    return str(np.datetime64(int(np.floor(number)), "s")) if kind == "date" else float(number)
