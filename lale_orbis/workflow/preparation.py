"""`prepare_dataset`: detect persons, exclude unusable columns, and split off the held-out rows."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from ..checks import ColumnChecks, PersonDetection, find_copies, find_person, find_repair_mark, is_measurement
from ..checks.associations import drop_protected_columns, find_leaks, find_proxy_features
from ..checks.screening import (
    IDENTIFIER_REASON,
    OUTPUT_REASON,
    TEXT_REASON,
    ColumnScreening,
    describe_leak,
    find_output_columns,
    screen_columns,
)
from ..decisions.policy import check_sample_costs
from ..files.stacking import stack
from ..groups import MIN_GROUP_SIZE, Groups
from ..groups.folds import convert_to_times
from ..groups.matching import encode_outcomes
from ..groups.persons import encode_person_ids
from ..report.splitting import TrainTestSplit, hold_out
from ..utils.errors import AmbiguousInputError, Note, Parameter, ParameterError, raise_combined_error
from ..utils.schemas import check_parameters
from ..utils.validation import convert_to_frame, format_values, get_column_index
from . import DEFAULT_TEST_SIZE, SYNTHETIC_COLUMN
from .decision_columns import check_weights, select_rows

_KEEP, _DROP = Parameter("keep_features"), Parameter("drop")
# For each reason of the screening, what a note calls its columns, and the parameter that restores one.
_EXCLUSIONS = {
    IDENTIFIER_REASON: ("identifiers", _KEEP),
    OUTPUT_REASON: ("outputs of lale-orbis predict", _KEEP),
    TEXT_REASON: ("free text", Parameter("text_features")),
}
_MIN_EMPTY_PROBABILITY = 0.001
_MAX_REGRESSION_ROWS, _MAX_DUMMY_LEVELS, _MAX_UNEXPLAINED_VARIANCE = 2000, 20, 0.001


@dataclass
class PreparedDataset:
    """The result of `prepare_dataset`."""

    table: pd.DataFrame  # all columns of the retained rows
    unused_columns: list  # dropped, excluded by the checks, empty, or used only as costs
    roles: dict[str, str]  # the columns of "target" and, if given, "weights", "time" and "incumbent"
    info: dict[str, Any]  # the `fairness_info`
    parameters: dict[str, Any]  # for `OrbisSearch`
    row_filter: dict[str, Any]  # for `select_rows`
    split_options: dict[str, Any]  # for `hold_out`; empty if no rows are held out
    cost_columns: list
    people: pd.Series | None = None  # a person code for each row
    person_column: str | None = None
    checks: ColumnChecks | None = None  # the identifiers, leaks and proxies in the training rows
    split: TrainTestSplit | None = None
    notes: list[str] = field(default_factory=list)  # what was detected and left out

    @property
    def frame(self) -> pd.DataFrame:
        """The features, the protected columns and the columns in `roles`."""
        return self.table.drop(columns=self.unused_columns)

    @property
    def X(self) -> pd.DataFrame:
        """The features and the protected columns."""
        return self.frame.drop(columns=list(self.roles.values()))

    @property
    def y(self) -> pd.Series:
        return self.table[self.roles["target"]]

    @property
    def costs(self) -> pd.DataFrame | None:
        """The cost columns. A missing cost in a row without an outcome is replaced by the column's mean."""
        if not self.cost_columns:
            return None
        costs = self.table[self.cost_columns].apply(pd.to_numeric, errors="coerce").astype(float)
        return costs.apply(lambda column: column.mask(column.isna() & self.y.isna(), column.mean()))

    def get_column(self, role: str) -> pd.Series | None:
        return self.table[self.roles[role]] if role in self.roles else None


def prepare_dataset(
    table: Any,
    *,
    target: str,
    favorable_labels: list,
    protected_attributes: list[dict],
    unfavorable_labels: list | None = None,
    sample_weight: str | None = None,
    time: str | None = None,
    incumbent: str | None = None,
    sample_costs: Sequence[str] | None = None,
    people: str | pd.Series | Literal[False] | None = None,
    drop: Collection[str] = (),
    keep_features: Collection[str] | None = None,
    categorical_features: Collection[str] | None = None,
    text_features: Collection[str] | None = None,
    eligibility: list[dict] | None = None,
    drop_unlabelled: bool = False,
    test_size: float | None = DEFAULT_TEST_SIZE,
    test_table: Any = None,
    first_test_row: int | None = None,
    random_state: Any = 0,
    for_evaluation: bool = True,
    on_note: Callable[[str], None] | None = None,
    read_text: Callable[[list[str]], pd.DataFrame] | None = None,
    ambiguities: Iterable[AmbiguousInputError] = (),
) -> PreparedDataset:
    """Detect persons, exclude the columns that a model must not read, and hold out test rows.

    Parameters
    ----------
    table : DataFrame or other table with column names
        All columns, including the label.
    target : str
        The label's column.
    favorable_labels, protected_attributes
        As in Lale's `fairness_info`.
    unfavorable_labels : list, optional
        If given, rows whose label is neither favorable nor unfavorable are left out.
    sample_weight, time, incumbent : str, optional
        The columns for these arguments of `OrbisSearch.fit`. With `time`, the latest rows are held out.
    sample_costs : pair of str, optional
        The columns with the cost of a wrong favorable and of a wrong unfavorable decision. Each stays a
        feature, unless it leaks the outcome or the other features determine it.
    people : str, Series, False or None, default=None
        The column that identifies the person, or its values. None detects it, and False takes none.
    drop : collection of str, default=()
        Columns that are not features. They can still identify the person or date the rows.
    keep_features : collection of str, optional
        Columns that are features although a check would exclude them.
    categorical_features, text_features : collection of str, optional
        Columns of category codes, and of free text. They are not excluded as identifiers.
    eligibility : list of dict, optional
        As in `OrbisSearch`. The columns of its rules stay in the table.
    drop_unlabelled : bool, default=False
        Whether to leave out rows without a label, which otherwise count in selection rates.
    test_size : float or None, default=0.25
        The share of rows to hold out. None holds out no rows.
    test_table : table, optional
        The rows to hold out, in place of `test_size`. The result is then indexed by position.
    first_test_row : int, optional
        The index label from which the rows of `table` are held out, in place of `test_size`.
    random_state : int, default=0
        The seed of the split.
    for_evaluation : bool, default=True
        Whether a model is to be tested on these rows. If not, synthetic rows and leaks are allowed.
    on_note : callable, optional
        Called with each note as it arises.
    read_text : callable, optional
        Gives columns exactly as the file spells them, so that parsing cannot merge two person identifiers.
    ambiguities : iterable of AmbiguousInputError, default=()
        Ambiguities from reading the file, to be raised together with those about the columns.

    Returns
    -------
    PreparedDataset
        With `X`, `y`, `people`, `checks`, `notes`, and the index labels `split.train` and `split.test`.

    Raises
    ------
    ParameterError
        If a column leaks the outcome or may be an identifier, and is in neither `keep_features` nor `drop`.

    Examples
    --------
    >>> from lale_orbis.datasets import make_loans
    >>> X, y, info = make_loans(400)
    >>> dataset = prepare_dataset(X.join(y).reset_index(), target="decision", **info)
    >>> dataset.checks.identifiers, len(dataset.split.test)
    (['index'], 100)
    """
    frame, keep_features = convert_to_frame(table), list(keep_features or ())
    categorical = list(categorical_features or ())
    cost_columns = [] if sample_costs is None else list(sample_costs)
    if sample_costs is not None and (len(cost_columns) != 2 or np.ndim(sample_costs) != 1):
        raise ParameterError(Parameter("sample_costs"), " must be the names of two columns of the table.")
    if not frame.index.is_unique or test_table is not None:
        frame = frame.reset_index(drop=True)
    if not (people is None or people is False or isinstance(people, str)):
        if test_table is not None:
            raise ParameterError("With test_table, ", Parameter("people"), " must be a column name.")
        people = pd.Series(encode_person_ids(people, table), frame.index, name=getattr(people, "name", None))
    if for_evaluation:
        training_table = frame if first_test_row is None else frame[frame.index < first_test_row]
        reject_synthetic_rows(training_table, [*keep_features, *categorical])
    if test_table is not None:
        test_frame = convert_to_frame(test_table).reset_index(drop=True)
        reject_synthetic_rows(test_frame, keep_features)
        first_test_row = len(frame)
        frame = stack(frame, test_frame[test_frame.columns.intersection(frame.columns)])

    columns = {"target": target, "weights": sample_weight, "time": time, "incumbent": incumbent}
    roles = {role: name for role, name in columns.items() if name is not None}
    check_parameters("search", {"eligibility": eligibility})
    needed = [*(text_features or ()), *(rule["feature"] for rule in eligibility or ())]
    prefixes = tuple(f"{name}:" for name in text_features or ())  # of the terms in `keep_features`
    kept_columns = [name for name in keep_features if not str(name).startswith(prefixes)]
    named = [*roles.values(), *drop, *kept_columns, *categorical, *cost_columns, *needed]
    for name in [*named, people] if isinstance(people, str) else named:
        get_column_index(frame, name)  # raises for an unknown name, with suggestions
    if conflicts := [name for name in needed if name in [*roles.values(), *drop]]:
        raise ParameterError(
            *(Parameter("eligibility"), " and ", Parameter("text_features"), " need feature columns, but "),
            f"{format_values(conflicts)} is dropped, or is the target, weight, time or incumbent.",
        )

    split_options = {"test_size": test_size, "first_test_row": first_test_row, "random_state": random_state}
    dataset = PreparedDataset(
        table=frame.astype(dict.fromkeys(categorical, "category")),
        unused_columns=list(drop),
        roles=roles,
        info={"favorable_labels": favorable_labels, "protected_attributes": protected_attributes},
        parameters={
            "keep_features": keep_features,
            "text_features": list(text_features or ()) or None,
            "eligibility": eligibility or None,
        },
        row_filter={"unfavorable_labels": unfavorable_labels, "drop_unlabelled": drop_unlabelled},
        split_options={} if test_size is None and first_test_row is None else split_options,
        cost_columns=cost_columns,
    )
    _DatasetPreparer(dataset, categorical, needed, for_evaluation, on_note, read_text).prepare(
        people, ambiguities
    )
    return dataset


def reject_synthetic_rows(table: pd.DataFrame, keep_features: Collection[str]) -> None:
    """Reject the output of `repair`, which would put near-duplicates of training rows among the test rows."""
    candidates = (name for name in table.columns if str(name).casefold() == SYNTHETIC_COLUMN)
    markers = [name for name in candidates if table[name].astype("str").str.lower().eq("true").any()]
    name = markers[0] if markers else find_repair_mark(table)
    if name is not None and name not in keep_features:
        raise ParameterError(
            f"Column {name!r} marks synthetic rows, and a test on those would overrate the model. Give "
            "the table from before the repair. If the column means something else, add ",
            Parameter("keep_features", [name]),
            ".",
        )


@dataclass
class _DatasetPreparer:
    """The steps of `prepare_dataset`, which complete `dataset`. None excludes a `needed` column."""

    dataset: PreparedDataset
    categorical: list
    needed: list
    for_evaluation: bool
    on_note: Callable[[str], None] | None
    read_text: Callable[[list[str]], pd.DataFrame] | None

    def prepare(
        self, people: str | pd.Series | Literal[False] | None, ambiguities: Iterable[AmbiguousInputError]
    ) -> None:
        dataset, detects_person = self.dataset, people is None and self.for_evaluation
        self.select_rows()
        if detects_person:
            self.detect_person()
        elif people is not None and people is not False:
            self.set_person(self.read_column(people) if isinstance(people, str) else people[dataset.y.index])

        # The checks see training rows only, but duplicate records show only once the identifiers are gone.
        self.split_rows()
        unused_count = len(dataset.unused_columns)
        self.classify_cost_columns()
        screening = self.screen_training_rows()
        if detects_person and dataset.people is None and screening.person is not None:
            self.set_person(self.read_column(screening.person.column), is_detected=True)
            self.split_rows()
            screening = self.screen_training_rows()
        self.exclude_columns(screening, people is None, ambiguities)
        if len(dataset.unused_columns) > unused_count:
            self.split_rows()
        if (first_test_row := dataset.split_options.get("first_test_row")) is not None:
            self.check_test_columns(first_test_row)
        if dataset.split is not None:
            self.check_split(dataset.split)
        elif dataset.people is None and self.for_evaluation:
            X, _, is_favorable, _ = self.get_training_data()
            if (codes := find_copies(X, is_favorable)) is not None:
                dataset.people = pd.Series(codes, X.index)
                self.add_note(*PersonDetection(None, codes).note.parts)
        has_person_feature = screening.person is not None and screening.person.column in dataset.frame
        if (
            people is False and has_person_feature and dataset.people is None
        ):  # else estimators would detect it
            dataset.people = pd.Series(np.arange(len(dataset.y)), dataset.y.index)

    def add_note(self, *parts: str | Parameter) -> None:
        self.dataset.notes.append(note := Note(*parts))
        if self.on_note is not None:
            self.on_note(note)

    def read_column(self, name: Any) -> pd.Series:
        table = self.dataset.table
        return table[name] if self.read_text is None else self.read_text([name])[name].loc[table.index]

    def get_training_data(self) -> tuple[pd.DataFrame, Groups, np.ndarray, np.ndarray]:
        """Return `X`, its groups, and masks of the favorable and the labeled rows."""
        dataset = self.dataset
        rows = dataset.y.index if dataset.split is None else dataset.split.train
        X, outcomes = (
            dataset.X.loc[rows],
            encode_outcomes(dataset.y.loc[rows], dataset.info["favorable_labels"]),
        )
        return X, Groups.of(X, dataset.info["protected_attributes"]), *outcomes

    def select_rows(self) -> None:
        dataset, target = self.dataset, self.dataset.roles["target"]
        if missing_count := dataset.y.isna().sum():
            effect = "count in selection rates and ratios, but not in training or accuracy"
            self.add_note(
                f"{missing_count:,} of {len(dataset.y):,} rows have no value in {target!r}. "
                f"They {'are left out' if dataset.row_filter['drop_unlabelled'] else effect}."
            )
        labels = dataset.info["favorable_labels"]
        dataset.table = select_rows(
            dataset.table, target, labels, **dataset.row_filter, on_note=self.add_note
        )
        check_weights(dataset.get_column("weights"))
        if (times := dataset.get_column("time")) is not None:
            _check_times(times)
        check_sample_costs(dataset.costs, dataset.table)

    def detect_person(self) -> None:
        X, groups, is_favorable, _ = self.get_training_data()
        candidates = drop_protected_columns(X, groups).join(self.dataset.table[self.dataset.unused_columns])
        others = [*find_output_columns(candidates.columns), *(self.dataset.parameters["text_features"] or ())]
        name = find_person(candidates.drop(columns=others, errors="ignore"), groups.codes, is_favorable)
        if name is not None:
            self.set_person(self.read_column(name), is_detected=True)

    def set_person(self, person_ids: pd.Series, is_detected: bool = False) -> None:
        dataset, name = self.dataset, person_ids.name
        detection = PersonDetection(
            name or "people", np.asarray(encode_person_ids(person_ids, dataset.table))
        )
        dataset.people, dataset.person_column = pd.Series(detection.codes, dataset.y.index), name
        remedy = " To change that, use ", Parameter("people"), " or ", Parameter("people", False), "."
        self.add_note(*detection.note.parts, *(remedy if is_detected else ()))

    def split_rows(self) -> None:
        if (dataset := self.dataset).split_options:
            columns: dict[str, Any] = {"people": dataset.people, "time": dataset.get_column("time")}
            dataset.split = hold_out(dataset.X, dataset.y, **dataset.info, **columns, **dataset.split_options)

    def classify_cost_columns(self) -> None:
        """Use a column only as a cost if it is incomplete, leaks the outcome or is redundant."""
        for name in dict.fromkeys(reversed(self.dataset.cost_columns)):
            X, groups, is_favorable, has_outcome = self.get_training_data()
            features = drop_protected_columns(X, groups)
            if name not in features or name in [*self.dataset.parameters["keep_features"], *self.needed]:
                continue
            if X[name].hasnans:
                reason = "rows without an outcome lack it"
            elif find_leaks(X.loc[has_outcome, [name]], is_favorable[has_outcome]):
                reason = "it leaks the outcome"
            elif _is_determined(X[name], features.drop(columns=name)):
                reason = "the other features determine it"
            else:
                self.add_note(
                    f"Cost column {name!r} stays a feature, so new rows need it, unless in ", _DROP, "."
                )
                continue
            self.dataset.unused_columns.append(name)
            self.add_note(
                f"Cost column {name!r} is not a feature, because {reason}. New rows do not need it."
            )

    def screen_training_rows(self) -> ColumnScreening:
        amounts = [name for name in self.dataset.cost_columns if name not in self.needed]  # they do not leak
        return screen_columns(
            *self.get_training_data(),
            keep_features=[*self.dataset.parameters["keep_features"], *amounts],
            categorical_features=self.categorical,
            text_features=self.dataset.parameters["text_features"] or (),
            has_person_ids=self.dataset.people is not None,
        )

    def exclude_columns(
        self, screening: ColumnScreening, is_person_detected: bool, ambiguities: Iterable[AmbiguousInputError]
    ) -> None:
        dataset, (X, groups, is_favorable, _) = self.dataset, self.get_training_data()
        person, keep_features = dataset.person_column, dataset.parameters["keep_features"]
        excluded = {reason: screening.get_excluded(reason) for reason in _EXCLUSIONS}
        identifiers = excluded[IDENTIFIER_REASON]
        if person in X and person not in [*screening.excluded, *keep_features, *self.categorical]:
            if is_person_detected and is_measurement(X[person], is_favorable):
                self.add_note(f"The column stays in the model, because {person!r} is a measurement.")
            else:
                identifiers.append(person)
        leaks = [leak for leak in screening.leaks if leak.column not in identifiers]
        doubtful = [name for name in screening.doubtful if name not in identifiers]
        blocking = replace(screening, doubtful=doubtful, leaks=leaks if self.for_evaluation else [])
        raise_combined_error([*ambiguities, *blocking.ambiguities])

        names = [name for names in excluded.values() for name in names]
        if empty := [name for name in X.columns[X.isna().all()] if name not in names]:
            self.add_note(f"Left out as empty: {format_values(empty)}.")
        for reason, (kind, remedy) in _EXCLUSIONS.items():
            if excluded[reason]:
                listed = format_values(excluded[reason])
                self.add_note(f"Left out as {kind}: {listed}. To use one, name it in ", remedy, ".")
        for leak in leaks:
            if leak.column not in screening.kept:
                remedy_text = " If it is not known when the decision is made, name it in "
                self.add_note(describe_leak(leak), remedy_text, _DROP, ".")

        dataset.unused_columns += [name for name in [*names, *empty] if name not in self.needed]
        kept_columns = [name for name in X if name in [*keep_features, *screening.kept]]
        dataset.parameters["keep_features"] = kept_columns + [
            term for term in keep_features if term not in dataset.table
        ]
        features = drop_protected_columns(X, groups).drop(columns=[*names, *empty], errors="ignore")
        dataset.checks = ColumnChecks(identifiers, leaks, find_proxy_features(features, groups))

    def check_test_columns(self, first_test_row: int) -> None:
        """Reject a test table in which a needed column is absent, or empty beyond chance."""
        is_missing, person = self.dataset.X.isna(), self.dataset.person_column
        if person is not None and person in self.dataset.unused_columns:
            is_missing[person] = self.read_column(person).isna()
        is_test = is_missing.index >= first_test_row
        chance = is_missing[~is_test].mean() ** is_test.sum()
        if len(absent := is_missing.columns[is_missing[is_test].all() & (chance < _MIN_EMPTY_PROBABILITY)]):
            raise ValueError(f"The test table lacks column {format_values(absent)}, or has no value in it.")

    def check_split(self, split: TrainTestSplit) -> None:
        """Reject a split that cannot test a model, and note what it left out."""
        labels, times = self.dataset.y, self.dataset.get_column("time")
        if split.excluded_count and len(split.test) < MIN_GROUP_SIZE:
            raise ValueError(
                f"Of the rows to hold out, {split.excluded_count:,} duplicate a training row or its person, "
                f"and {len(split.test)} are new. A test on them would overrate the model. Hold out others."
            )
        for rows, side in (split.train, "training"), (split.test, "held-out"):
            if labels.loc[rows].isna().all():
                raise ParameterError(
                    f"None of the {len(rows):,} {side} rows has an outcome in {labels.name!r}. "
                    "Give rows whose outcome is known by now. With ",
                    *(Parameter("time"), ", try ", Parameter("drop_unlabelled", True), "."),
                )
        self.dataset.people = split.people
        if split.excluded_count:
            row_count = split.excluded_count + len(split.test)
            self.add_note(
                f"Left out {split.excluded_count:,} of the {row_count:,} held-out rows: they "
                "duplicate a training row or its person."
            )
        if split.has_duplicates and split.people is not None:
            people = split.people.loc[split.train.union(split.test)]
            if not people.is_unique:
                self.add_note(*PersonDetection(None, people.to_numpy()).note.parts)
        if split.returning_count:
            self.add_note(f"{split.returning_count:,} held-out rows are later rows of persons in training.")
        if times is not None and times[split.test].min() < times[split.train].max():
            self.add_note("The test rows start before the last training row, so they show no next period.")


def _is_determined(column: pd.Series, features: pd.DataFrame) -> bool:
    """Whether `column` is, up to rounding, a sum, a product or a monotonic function of `features`."""
    rows = np.random.default_rng(0).permutation(len(column))[:_MAX_REGRESSION_ROWS]
    column, features = pd.to_numeric(column.iloc[rows].astype(object)), features.iloc[rows]
    levels = features.loc[:, features.nunique() <= _MAX_DUMMY_LEVELS]
    dummies = [pd.get_dummies(values, dummy_na=True) for _, values in levels.items()]
    numbers = pd.concat([column, features.select_dtypes("number")], axis=1).astype(float)
    for values in numbers, np.log(numbers.where(numbers > 0)), numbers.rank():
        matrix = np.column_stack([np.nan_to_num(values, posinf=0, neginf=0), np.ones(len(rows)), *dummies])
        target, design = matrix[:, 0], matrix[:, 1:] / np.abs(matrix[:, 1:]).max(axis=0).clip(min=1e-300)
        coefficients, _, rank, _ = np.linalg.lstsq(design, target)
        unexplained = (target - design @ coefficients).var()
        if 2 * rank < len(rows) and unexplained < _MAX_UNEXPLAINED_VARIANCE * target.var():
            return True
    return column.nunique() == 1


def _check_times(times: pd.Series) -> None:
    if missing_count := times.isna().sum():
        raise ValueError(
            f"Column {times.name!r} has no time in {missing_count:,} of {len(times):,} rows. "
            "Fill those in, or delete the rows."
        )
    try:
        convert_to_times(times, None)
    except ValueError as error:
        raise ParameterError(
            f"Column {times.name!r} is not valid for ", Parameter("time"), f": {error}"
        ) from error
