"""The inputs of an exported model, and verification of the export on probe values of those inputs."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from ..classifiers.base import FairClassifier
from ..classifiers.score_models import OutcomeAndGroupModel, PrefitModel, get_steps
from ..decisions.policy import EligibilityRule
from ..explanations.reasons import convert_ranges
from ..fairness.counts import INELIGIBLE_SCORE
from ..learners import TablePreparation, UnfamiliarValuesWarning
from ..learners.averages import AverageClassifier
from ..learners.numeric_columns import NumericSummary
from ..learners.text_columns import TextSummary
from ..utils.columns import convert_to_floats
from ..utils.errors import suppress_warnings
from ..utils.validation import MIN_DISCLOSURE_COUNT, format_values

OUTPUT_NAMES = ("score", "favorable")
CONVENTIONS = {
    "number": "A double. NaN is missing.",
    "category": 'Text, also for codes and truth values: "rent", "12", "true". Empty text is missing.',
    "band": 'Text, such as "20-29", "<20%" or "60+". Empty text is missing.',
    "date": 'Text in ISO 8601: "2024-05-31" or "2024-05-31T14:30:00+02:00", in UTC unless it says otherwise. '
    'A duration is its seconds with a decimal point: "3600.0". Empty text is missing.',
}

_MIN_PROBE_COUNT, _MAX_PROBE_COUNT = 2000, 20_000
_TIMESTAMP_BOUNDS = -9e9, 9e9  # The seconds that pandas can represent in nanoseconds.
_BATCH_SIZE = 10_000
_MIN_AGREEMENT = 0.999
_SCORE_TOLERANCE = 1e-3  # Applies to tanh(score / 2), because large log-odds are imprecise in float32.


@dataclass
class InputColumn:
    """One input of the graph."""

    input: str  # Its name in the graph.
    kinds: list[str] = field(default_factory=list)  # A key of `CONVENTIONS` per step or rule that reads it.
    summaries: list = field(default_factory=list)  # Its summary in each preparation.
    rules: list[EligibilityRule] = field(default_factory=list)
    spellings: list[str] = field(default_factory=list)  # Frequent spellings in the user's rows.

    @property
    def kind(self) -> str:
        return next((kind for kind in self.kinds if kind != "number"), "number")  # Text can encode a number.

    def convert_values(self, values: pd.Series) -> np.ndarray:
        """Convert values to the input's tensor, of shape (n_samples, 1)."""
        if self.kind == "number":
            return convert_to_floats(values).reshape(-1, 1)
        if values.dtype.kind == "m":
            values = values.dt.total_seconds()
        return values.astype("str").fillna("").to_numpy(dtype=object).reshape(-1, 1)


type InputColumns = dict[Hashable, InputColumn]


def build_input_columns(model: FairClassifier, rows: pd.DataFrame | None) -> InputColumns:
    """Return an input for each of `model.features_`, in that order."""
    columns = dict(zip(model.features_, map(InputColumn, _make_input_names(model.features_)), strict=True))
    for rule in model.policy_.eligibility:
        columns[rule.feature].rules.append(rule)
        kind, ranges = convert_ranges(rule.values)
        if len(ranges):
            columns[rule.feature].kinds.append(kind)
    for preparation, names in _iterate_preparations(model.score_model_, model.learner_features_):
        kinds = list_input_kinds(preparation)
        for name, kind, summary in zip(names, kinds, preparation.summaries_, strict=True):
            if name in columns:  # Otherwise it is a constant of a prefit model.
                columns[name].kinds.append(kind)
                columns[name].summaries.append(summary)
    for name, column in columns.items():
        column.kinds = column.kinds or [model.kinds_[name]]
        if rows is not None and column.kind == "category":
            counts = pd.Series(column.convert_values(rows[name]).ravel()).value_counts()
            column.spellings = counts.index[counts >= MIN_DISCLOSURE_COUNT].tolist()
    return columns


def list_input_kinds(preparation: TablePreparation) -> list[str]:
    """Return a key of `CONVENTIONS` for each of the preparation's columns. Text cannot be exported."""
    summaries = zip(preparation.columns_, preparation.summaries_, strict=True)
    if names := [name for name, summary in summaries if isinstance(summary, TextSummary)]:
        raise ValueError(
            f"An export cannot hold the text column {format_values(names)}. Use the saved model, or fit one "
            "without that column."
        )
    return [
        "band" if kind == "category" and isinstance(summary, NumericSummary) else kind
        for kind, summary in zip(preparation.kinds_, preparation.summaries_, strict=True)
    ]


def _iterate_preparations(model: Any, names: list) -> Iterator[tuple[TablePreparation, list]]:
    """Yield each preparation of raw columns in a score model, with the names of those columns."""
    if isinstance(model, OutcomeAndGroupModel):
        yield from _iterate_preparations(model.outcome, names)
        yield from _iterate_first_steps(model.all_group_steps[0], model.select_group_columns(names))
    else:
        names = model.input_columns if isinstance(model, PrefitModel) else names
        yield from _iterate_first_steps(model.estimator, names)


def _iterate_first_steps(estimator: Any, names: list) -> Iterator[tuple[TablePreparation, list]]:
    first_step = get_steps(estimator)[0]
    if isinstance(first_step, TablePreparation):
        yield first_step, names
    elif isinstance(first_step, AverageClassifier):
        for member in first_step.estimators_:
            yield from _iterate_first_steps(member, names)
    else:
        steps = " >> ".join(type(step).__name__ for step in get_steps(estimator))
        raise ValueError(
            f"{steps} cannot be exported, because it does not begin with Prepare. Fit the learner with "
            "Prepare as its first step."
        )


def _make_input_names(features: list) -> list[str]:
    """ONNX requires input names to be nonempty, unique and distinct from the output names."""
    used_names, feature_names, input_names = {"", *OUTPUT_NAMES}, set(map(str, features)), []
    for name in map(str, features):
        if name in used_names:
            while name in used_names | feature_names:
                name += "_input"
        used_names.add(name)
        input_names.append(name)
    return input_names


def verify_export(
    content: bytes, model: FairClassifier, columns: InputColumns, rows: pd.DataFrame | None
) -> int:
    """Raise unless `content` agrees with `model` on probe rows and on `rows`. Return the row count."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4  # Errors are raised, not logged.
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])

    dtypes = getattr(getattr(model.score_model_, "outcome", model.score_model_), "dtypes", {})
    probes = {name: _list_probe_values(column, dtypes.get(name)) for name, column in columns.items()}
    tables = {"probe rows": _combine_probe_values(probes)}
    if model.policy_.eligibility:  # Most of those rows fail a rule, and so do not test the learner.
        for rule in model.policy_.eligibility:
            is_passing = rule.find_passing_rows(probes[rule.feature].to_frame(rule.feature))
            probes[rule.feature] = probes[rule.feature][is_passing if is_passing.any() else slice(None)]
        tables["eligible probe rows"] = _combine_probe_values(probes)
    tables |= {} if rows is None else {"rows of X": rows}
    for description, table in tables.items():
        with suppress_warnings(UnfamiliarValuesWarning):
            expected = model.predict_score(table)
        actual = np.empty(len(table))
        for start in range(0, len(table), _BATCH_SIZE):
            batch = slice(start, start + _BATCH_SIZE)
            inputs = {
                item.input: item.convert_values(table[name].iloc[batch]) for name, item in columns.items()
            }
            (actual[batch],) = session.run(["score"], inputs)
        is_close = np.abs(np.tanh(actual / 2) - np.tanh(expected / 2)) <= _SCORE_TOLERANCE
        is_equal = is_close & ((actual > 0) == (expected > 0))
        is_rule_mismatch = (actual == INELIGIBLE_SCORE) != (expected == INELIGIBLE_SCORE)
        if is_equal.mean() < _MIN_AGREEMENT or is_rule_mismatch.any():
            raise ValueError(
                f"The export of this {type(model.steps_[-1]).__name__} differs from the model on "
                f"{(~is_equal | is_rule_mismatch).sum():,} of {len(table):,} {description}, so nothing was "
                "written. Use another learner, such as Logistic or Boosting, or spell each category "
                "consistently."
            )
    return sum(map(len, tables.values()))


def _combine_probe_values(probes: dict[Hashable, pd.Series]) -> pd.DataFrame:
    row_count = int(np.clip(max(map(len, probes.values())), _MIN_PROBE_COUNT, _MAX_PROBE_COUNT))
    rng, columns = np.random.default_rng(0), {}
    for name, values in probes.items():
        columns[name] = values.array[rng.permutation(max(row_count, len(values)))[:row_count] % len(values)]
    return pd.DataFrame(columns)


def _list_probe_values(column: InputColumn, dtype: str | None) -> pd.Series:
    """List every bin edge, bound and category, and unusual values, that a cast to `dtype` allows."""
    summaries = [summary for summary in column.summaries if isinstance(summary, NumericSummary)]
    bounds = np.array([bound for rule in column.rules for bound in convert_ranges(rule.values)[1].flat])
    bounds = bounds[np.isfinite(bounds)]
    numbers = np.concatenate([[0.0], *map(_list_boundary_values, summaries), bounds - 1, bounds, bounds + 1])
    keys = [key for rule in column.rules for key in sorted(rule.literal_keys)]
    keys += [key for summary in column.summaries for key in getattr(summary, "keys", []) if key]
    if column.kind == "date":
        return pd.Series(pd.to_datetime([*numbers.clip(*_TIMESTAMP_BOUNDS).round(), np.nan], unit="s"))
    if column.kind == "band":
        templates = ("{0}", "<{0}%", "{0}+", "[{0}-{0})", "Over ${0}")
        numerals = [f"{abs(number):,.1f}" for number in np.unique(numbers.round(1))]
        keys += [template.format(numeral) for numeral in numerals for template in templates]
        keys += [key for summary in summaries for key in summary.band_keys]
    dtype_kind = pd.api.types.pandas_dtype(dtype or "object").kind
    if dtype_kind == "b":
        return pd.Series([False, True])
    if dtype_kind not in "iuf" and "number" not in column.kinds:
        variants = [f" {key.upper()} " for key in keys[:50] if key.isascii()]
        return pd.Series([*keys, *variants, None, "never seen"], dtype=object)
    adjacent = np.nextafter(bounds[bounds != 0], [[-np.inf], [np.inf]]).flat
    values = pd.Series([*numbers, *adjacent, *pd.to_numeric(keys, errors="coerce"), np.nan, np.inf])
    if column.kind == "number" and dtype_kind == "O":
        return values
    return values[np.isfinite(values)].astype(dtype or float)


def _list_boundary_values(summary: NumericSummary) -> np.ndarray:
    margin = (summary.high - summary.low) / 10
    grid = np.linspace(summary.low - margin, summary.high + margin, 25)
    return np.concatenate([summary.edges, np.nextafter(summary.edges, np.inf), summary.special_codes, grid])
