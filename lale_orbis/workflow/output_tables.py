"""The tables that `predict` and `repair` write: a file's own rows, with decisions or synthetic rows added."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from ..decisions.policy import select_top_k
from ..fairness.constraints import SelectionRate
from ..fairness.counts import INELIGIBLE_SCORE
from ..fairness.verdict import INCONCLUSIVE, MET, NOT_MET
from ..files.conversion import ColumnFormat
from ..files.filesystem import get_format_suffix
from ..files.parsing import FactorizedText, convert_to_text
from ..files.tables import RawTable
from ..groups.matching import describe_entries, is_range
from ..groups.persons import encode_person_ids
from ..utils.errors import Parameter, ParameterError
from ..utils.validation import find_name, format_values
from . import DECISION_COLUMN

if TYPE_CHECKING:
    from ..auditing.result import Audit
    from .preparation import PreparedDataset

_DEFAULT_REASON_COUNT, _MAX_REASON_COUNT = 4, 100
_GOAL_PARAMETERS = "threshold", "intersectional", "min_group_size"
# The POSIX rule for two-digit years, for a model that does not store the formats of its columns.
_DEFAULT_FORMAT = {"last_year": 2068}


type _NoteHandler = Callable[[str], None]


@dataclass(frozen=True)
class PredictOptions:
    """The options of the `predict` command. `column` is the prefix of the new columns."""

    column: str = DECISION_COLUMN
    top: int | None = None
    by: str | None = None
    override_verdict: bool = False
    people: str | Literal[False] | None = None
    reasons: int | None = None
    reason_codes: str | None = None

    def __post_init__(self) -> None:
        if (self.reasons or 0) > _MAX_REASON_COUNT:
            problem = f" must be at most {_MAX_REASON_COUNT}, got {self.reasons}."
            raise ParameterError(Parameter("reasons"), problem)
        for name in "by", "override_verdict":
            if getattr(self, name) and self.top is None:
                raise ParameterError(Parameter(name), " applies only to ", Parameter("top"), ". Give both.")


def build_decision_table(
    model: Any, raw: RawTable, path: Path, options: PredictOptions, unknown_cells: dict, on_note: _NoteHandler
) -> tuple[pd.DataFrame, Audit | None]:
    """Append decisions, scores and reasons to the rows of `raw`. With `options.by`, audit the selection."""
    column, audit = options.column, None
    person_column = _resolve_person_column(model, raw, options.people, options.top)
    features = _read_features(model, raw, unknown_cells, on_note)
    decisions, probabilities, scores = model.predict_all(features)
    outputs = {column: decisions}
    # Not rounded, because rounding would tie rows that get different decisions.
    if probabilities is not None:
        outputs[f"{column}_probability"] = probabilities[:, model.favorable_classes_].sum(axis=1)
    outputs[f"{column}_score"] = scores
    is_selected = scores > 0
    if person_column is not None or options.top is not None:
        candidates, indices = _list_candidates(raw, scores, person_column, options.by)
        if person_column is not None:
            outputs[f"{column}_person_score"] = candidates.score.to_numpy()[indices]
            on_note(
                f"Each of the {candidates.person.nunique():,} persons in column {person_column!r} gets one "
                f"decision{' in each of their segments' if options.by else ''}, by the mean score of their "
                "eligible rows. The model's verdict is about rows: audit this output too."
            )
        candidates["is_selected"] = candidates.score > 0
        if options.top is not None:
            candidates["is_selected"], verdict = _select_top(model, candidates, options, on_note)
            outputs |= {f"{column}_verdict": verdict} if options.override_verdict else {}
        is_selected = candidates.is_selected.to_numpy()[indices] & (scores != INELIGIBLE_SCORE)
        outputs[column] = _assign_labels(model, features, is_selected)
        if options.by is not None:
            audit = _audit_selection(model, raw, candidates, unknown_cells, on_note)
    if len(model.classes_) == 2 and any(map(is_range, model.favorable_labels)):
        inside, outside = describe_entries(model.favorable_labels)
        outputs[f"{column}_range"] = np.where(is_selected, inside, outside)
        unfavorable, favorable = model.classes_[np.argsort(model.favorable_classes_)].tolist()
        on_note(
            f"Column {column!r} holds decisions, not estimates of the outcome: {favorable} stands for "
            f"“{inside}”, and {unfavorable} for “{outside}”, as column '{column}_range' says."
        )
    if rules := model.policy_.eligibility:
        failures = pd.DataFrame(model.policy_.find_failures(features), columns=[r.describe() for r in rules])
        outputs[f"{column}_failed_rules"] = _join_flagged_names(failures)
    is_unfamiliar = model.unfamiliar(features)
    outputs[f"{column}_unfamiliar"] = _join_flagged_names(is_unfamiliar)
    if options.reasons or options.reason_codes:
        top = options.reasons or _DEFAULT_REASON_COUNT
        reasons = model.reasons(features, top, ~is_selected, directions=True, codes=options.reason_codes)
        outputs |= dict(reasons.add_prefix("" if column == DECISION_COLUMN else f"{column}_").astype("str"))
    check_new_columns(list(outputs), raw.columns)
    if unfamiliar_count := is_unfamiliar.any(axis=1).sum():
        counts = is_unfamiliar.sum().sort_values(ascending=False)
        on_note(
            f"{unfamiliar_count:,} of {len(features):,} rows were decided on a value unlike the training "
            f"rows, in {format_values(counts.index[counts > 0], 5)}. Column '{column}_unfamiliar' says which."
        )

    # Numbers and dates are written as parsed, because the output file has other conventions than the input.
    parsed = {
        find_name(key, raw.columns): item for key, item in features.items() if item.dtype.kind in "iufM"
    }
    inputs = {name: parsed[name] if name in parsed else _copy_column(raw, name, path) for name in raw.columns}
    return pd.DataFrame(inputs | outputs), audit


def _list_candidates(
    raw: RawTable, scores: np.ndarray, person_column: str | None, by: str | None
) -> tuple[pd.DataFrame, np.ndarray]:
    """Return each person in each segment, with their first row and mean score, and each row's index."""

    def read_keys(name: str) -> pd.Series:
        return raw.text([name])[name].str.strip().replace("", None)

    rows = pd.DataFrame({"person": range(len(scores)), "segment": "", "row": range(len(scores))})
    if person_column is not None:
        rows["person"] = encode_person_ids(read_keys(person_column), rows)
    if by is not None:
        rows["segment"] = raw.typed({by: "category"}, [by])[by]  # This merges spellings.
    indices = rows.groupby(["person", "segment"], sort=False, dropna=False).ngroup().to_numpy()
    mean_scores = pd.Series(scores).mask(scores == INELIGIBLE_SCORE).groupby(indices).mean()
    candidates = rows.drop_duplicates(["person", "segment"], ignore_index=True)
    return candidates.assign(score=mean_scores.fillna(INELIGIBLE_SCORE)), indices


def _audit_selection(
    model: Any, raw: RawTable, candidates: pd.DataFrame, unknown_cells: dict, on_note: _NoteHandler
) -> Audit | None:
    """Compare the groups' selection rates within segments, or say why the file does not allow that."""
    from ..auditing.procedure import audit

    attributes, names = [], []
    for attribute in model.protected_attributes:
        needed = list(dict(attribute.get("probabilities") or {}).values()) or [attribute["feature"]]
        try:
            names += [(name, find_name(name, raw.columns)) for name in needed]
            attributes.append(attribute)
        except ValueError:
            on_note(f"The selection could not be audited by {format_values(needed)}, which the file lacks.")
    if not attributes:
        return None
    formats = {name: {"unknown": unknown_cells[key]} for name, key in names if key in unknown_cells}
    # Without outcomes, only selection rates can be compared.
    goal = {name: getattr(model, name) for name in _GOAL_PARAMETERS if hasattr(model, name)}
    try:
        return audit(
            raw.typed(dict.fromkeys(dict(names), "label"), dict(names), formats).take(candidates.row),
            y_pred=candidates.is_selected.to_numpy(),
            favorable_labels=[True],
            protected_attributes=attributes,
            people=candidates.person.to_numpy(),
            by=candidates.segment.astype(str).to_numpy(),
            **goal,
        )
    except ValueError as error:
        on_note(f"The selection could not be audited. {error}")
        return None


def _resolve_person_column(
    model: Any, raw: RawTable, people: str | Literal[False] | None, top: int | None
) -> str | None:
    """Return the column `people`, or with `top` the person column that the model was trained with."""
    if isinstance(people, str):
        return find_name(people, raw.columns)
    training_column = getattr(model, "person_column_", None)
    if training_column is None or top is None or people is False:
        return None
    try:
        return find_name(training_column, raw.columns)
    except ValueError:
        raise ParameterError(
            f"The model was trained with person column {training_column!r}, which the file lacks. Give ",
            *(Parameter("people"), " to select persons, or ", Parameter("people", False), " to select rows."),
        ) from None


def _read_features(model: Any, raw: RawTable, unknown_cells: dict, on_note: _NoteHandler) -> pd.DataFrame:
    """Parse the model's features with the kinds and formats that they had in training."""
    if not all(isinstance(name, str) for name in model.features_):
        raise ValueError(
            "This model was fitted without column names, so it cannot read a file. Use it from Python."
        )
    try:
        file_names = {name: find_name(name, raw.columns) for name in model.features_}
    except ValueError as error:
        raise ValueError(f"The file lacks a column that the model needs. {error}") from error
    formats = dict(getattr(model, "written_as_", dict.fromkeys(model.features_, _DEFAULT_FORMAT)))
    for name, file_name in file_names.items():
        if cells := unknown_cells.get(file_name):
            column_format = formats.get(name, {})
            formats[name] = column_format | {"unknown": [*column_format.get("unknown", []), *cells]}
    # The kind of a Boolean column is inferred, so that "NA" in it is missing and not a category.
    kinds = {
        name: kind
        for name, kind in model.kinds_.items()
        if kind != "category" or not _is_boolean_column(raw, name, formats.get(name, {}))
    }
    features = raw.typed(kinds, model.features_, formats)
    missing_fractions = features.isna().mean(axis=1).to_numpy()
    is_sparse = (missing_fractions == 1) | (missing_fractions > max(0.5, missing_fractions.mean() + 0.25))
    if is_sparse.any():
        on_note(
            f"Row {format_values(raw.cells.index[is_sparse], 5)} has no value in most columns that the model "
            "uses, so its decision is unreliable. If it is a subtotal or a row of units, delete it."
        )
    return features


def _is_boolean_column(raw: RawTable, name: str, column_format: ColumnFormat) -> bool:
    if "truth" in column_format:
        return column_format["truth"]
    factorized = FactorizedText.from_column(raw.text([name])[name])
    values = factorized.values[~factorized.is_placeholder]
    return len(values) > 0 and values.str.lower().isin(["true", "false"]).all()


def _select_top(
    model: Any, candidates: pd.DataFrame, options: PredictOptions, on_note: _NoteHandler
) -> tuple[np.ndarray, str]:
    """Return a mask of the candidates that fill the quotas, and the model's verdict at that share."""
    assert options.top is not None
    segments = None if options.by is None else candidates.segment.rename(options.by)
    select = partial(select_top_k, candidates.score.to_numpy(), options.top, segments=segments)
    try:
        return select(model.fair_shares_), MET
    except ParameterError as error:
        is_selected = select([[0, 1]])  # This raises again unless the share was the cause.
        rate, searched_rate, parts = is_selected.mean(), getattr(model, "searched_share_", None), error.args
        if options.override_verdict:
            on_note(f"The model was not shown to be fair at a selection rate of {rate:.1%}.")
            return is_selected, NOT_MET if getattr(model, "verdict_", None) == NOT_MET else INCONCLUSIVE
        if searched_rate is not None and SelectionRate(searched_rate).is_met_by(rate):
            # The original message advises a search at this rate, which has been done.
            reason = (
                f" selects {rate:.1%}. The model was made for about that share, but was not shown to be fair "
                "there; its report says what is lacking, which is often more rows."
            )
            parts = Parameter("top", options.top), reason
        raise ParameterError(
            *parts, " To select regardless, add ", Parameter("override_verdict"), "."
        ) from None


def _assign_labels(model: Any, features: pd.DataFrame, is_selected: np.ndarray) -> np.ndarray:
    """Return the most probable favorable label of each selected row, and unfavorable label of the others."""
    is_allowed = is_selected[:, None] == model.favorable_classes_
    label_scores = model.decision_function(features) if len(model.classes_) > 2 else 0
    return model.classes_[np.where(is_allowed, label_scores, -np.inf).argmax(axis=1)]


def _join_flagged_names(flags: pd.DataFrame) -> pd.Series:
    """Return the names of each row's true columns, joined by " + ". Missing if there are none."""
    flagged = flags[flags.any(axis=1)]
    patterns, pattern_indices = np.unique(flagged.to_numpy(), axis=0, return_inverse=True)
    texts = np.array([" + ".join(flags.columns[pattern]) for pattern in patterns], dtype=object)
    return pd.Series(texts[pattern_indices.ravel()], flagged.index, dtype="str").reindex(flags.index)


def build_repaired_table(
    dataset: PreparedDataset,
    table: pd.DataFrame,
    raw: RawTable | None,
    output_path: Path,
    column: str,
    parameters: dict[str, Any],
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the retained rows of `table` followed by synthetic rows, and the sizes of the intersections.

    `dataset` is the prepared `table`, and `parameters` are those of `OrbisSampler`. The new `column` marks
    the synthetic rows, which are empty in the columns that are not features, such as identifiers.
    """
    from ..repair.methods import repair_table

    frame = dataset.frame.reset_index(drop=True)
    weights = frame[dataset.roles["weights"]] if "weights" in dataset.roles else None
    X, y = frame[dataset.X.columns], frame[dataset.roles["target"]]
    repaired = repair_table(X, y, dataset.info | parameters, weights)
    resampled = repaired.X.join(repaired.y).reset_index(drop=True)
    if weights is not None:
        resampled[weights.name] = repaired.rows.weights

    original = table.copy()
    if raw is not None and dataset.checks is not None:
        for name in map(str, dataset.checks.identifiers):
            original[name] = _copy_column(raw, name, output_path)
    other_columns = original.iloc[repaired.rows.kept_indices].drop(columns=resampled.columns)
    nullable = {name: "Int64" for name, dtype in other_columns.dtypes.items() if dtype.kind in "iu"}
    result = resampled.join(other_columns.astype(nullable).reset_index(drop=True))[table.columns]
    return result.assign(**{column: result.index >= len(other_columns)}), repaired.rows.plan.get_sizes_frame()


def check_new_columns(new_names: list[str], existing_names: list[str]) -> None:
    if conflicts := [name for name in existing_names if name.casefold() in map(str.casefold, new_names)]:
        message = f"The table already has a column {conflicts[0]!r}. Give the new one another name with "
        raise ParameterError(message, Parameter("column"), ".")


def _copy_column(raw: RawTable, name: str, output_path: Path) -> pd.Series:
    """Return a column unchanged. For a typed output format, text becomes numbers if that is lossless."""
    cells = raw.cells[name].reset_index(drop=True)
    if cells.dtype == "str" and not raw.has_types and get_format_suffix(output_path) in (".xlsx", ".parquet"):
        numbers = pd.to_numeric(cells, errors="coerce")
        if convert_to_text(numbers).equals(cells) and not np.isinf(numbers).any():
            return numbers
    return cells
