"""Read the table that a command's options name, and resolve its columns, labels and protected attributes."""

from argparse import Namespace
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd

from ..auditing.inputs import infer_favorable_labels
from ..files.conversion import ColumnFormat
from ..files.parsing import is_missing_label, normalize_label
from ..files.stacking import get_column_kinds, stack
from ..files.tables import RawTable, TableSource, read_raw
from ..groups import compute_favorable_mask
from ..utils.columns import normalize_category
from ..utils.errors import AmbiguousInputError, ParameterError
from ..utils.validation import find_name, format_values
from ..workflow.decision_columns import select_audited_rows
from . import values
from .console import print_note
from .options import READER_OPTIONS

_ROLE_OPTIONS = ("predictions", "weights", "time", "incumbent", "scores", "by")
_LIST_OPTIONS = (
    "drop",
    "keep",
    "categorical",
    "text_features",
    "increasing",
    "decreasing",
    "controls",
    "stages",
)
_DATE_PREFIX_PATTERN = r"\s*(\d{1,4}[-/. ]\w{1,9}[-/. ]\d|[A-Za-z]{3,9}\.? \d\d?, \d{4})"
_MAX_LISTED_LABELS = 12
_UNFAVORABLE_REMEDY = "List the unfavorable ones after --unfavorable, with commas; other rows are left out."


def read_input(arguments: Namespace, *, features: bool = True) -> CommandInput:
    """Read and validate the table. Without `features`, only the columns that the options name are parsed."""
    options = vars(arguments)
    if (arguments.data is None) == (arguments.dataset is None):
        raise ValueError("Give either a file or --dataset NAME. To try it out, use --dataset loans.")
    if arguments.dataset and arguments.target:
        raise ValueError("A named dataset has its own target. Leave out --target.")
    needs_labels = arguments.target or not any(map(options.get, ("predictions", "scores", "stages")))
    required = ["target", "favorable"] if needs_labels and not _has_amounts(options) else []
    required += [] if options.get("probabilities") else ["protected"]
    if arguments.data and (missing := [f"--{name}" for name in required if not options[name]]):
        example = "--target decision --favorable approved --protected sex=Male"
        raise ValueError(f"A file needs {' and '.join(missing)}, as in: {example}")
    return CommandInput(options, features)


def _has_amounts(options: dict[str, Any]) -> bool:
    """Whether an audit has scores or controls, and an outcome without a favorable value, such as a cost."""
    has_analysis = options.get("scores") or options.get("controls")
    return bool(has_analysis and options["target"] and not options["favorable"])


class CommandInput:
    """A table and the options that describe it. Column names are spelled as in the table.

    Attributes
    ----------
    frame : DataFrame
        The parsed columns, indexed by row position in the file. The rows of --test follow the others.
    roles, lists : dict
        The column of "target" and of each given `_ROLE_OPTIONS`, and the columns of each `_LIST_OPTIONS`.
    info : dict
        The `favorable_labels` and `protected_attributes`.
    raw, raw_test : RawTable or None
        The unparsed cells of the file and of the --test file. None for a named dataset.
    ambiguities : list of AmbiguousInputError
        Deferred errors, to be raised together with those about the features.
    """

    frame: pd.DataFrame

    def __init__(self, options: dict[str, Any], features: bool) -> None:
        self._options, self.info, target = options, dict[str, Any](), options["target"]
        self.raw: RawTable | None = None
        self.raw_test: RawTable | None = None
        self.ambiguities: list[AmbiguousInputError] = []
        self._unfavorable_labels: list | None = None
        self._reader_options = {name: options[name] for name in READER_OPTIONS if options[name] is not None}
        if options["dataset"]:
            from ..datasets import load

            X, y, self.info = load(options["dataset"])
            cells, target = pd.concat([X, y], axis=1), y.name
        else:
            self.raw = read_raw(options["data"], **self._reader_options, tell=print_note)
            cells = self.raw.cells
        self.column_names = list(cells.columns)
        self._resolve_columns(target)
        self._parse_cells(cells, features or bool(options.get("baseline")))
        if options.get("test"):
            self._append_test_file(options["test"])
        if empty := [name for name in self._required if self.frame[name].isna().all()]:
            raise ValueError(
                f"Column {format_values(empty)} is empty. Check the export, or name another one."
            )
        if label_roles := [role for role in ("target", "predictions") if role in self.roles]:
            self._parse_favorable_labels(label_roles[0])
            self._parse_unfavorable_labels(label_roles[0])
        if not features:
            labels = self.info.get("favorable_labels"), self._unfavorable_labels
            self.frame = select_audited_rows(self.frame, self.roles, labels, on_note=print_note)
        self._parse_protected_attributes()

    @property
    def X(self) -> pd.DataFrame:
        group_columns = self._protected + self._probabilities
        return self.frame.drop(columns=[name for name in self.roles.values() if name not in group_columns])

    def get_column(self, role: str) -> Any:
        return self.frame[self.roles[role]] if role in self.roles else None

    def parse_values(self, text: str, role: str) -> list[Any]:
        """Parse the values and ranges that `text` lists for the column of `role`, if there is one."""
        if (column := self.get_column(role)) is None:
            return [text]
        return values.ValueParser(column, self.formats.get(column.name, {})).parse_values(text)

    def read_text(self, names: Iterable[str]) -> pd.DataFrame:
        """Read columns of both files without parsing them."""
        assert self.raw is not None
        text = self.raw.text(names)
        if self.raw_test is None:
            return text
        return stack(text, self.raw_test.text(_filter_present_columns(text.columns, self.raw_test)))

    def read_other_columns(self) -> pd.DataFrame:
        """Read the columns that `frame` lacks, to detect persons and dates. All but clear dates stay text."""
        if self.raw is None:
            return pd.DataFrame(index=self.frame.index)
        others = self.read_text(name for name in self.raw.columns if name not in self.frame)
        silent_raw = replace(self.raw, tell=lambda note: None)
        for name, column in others.items():
            if self.raw_test is None and column.dropna().head(5).str.match(_DATE_PREFIX_PATTERN).all():
                with suppress(ValueError):
                    others[name] = silent_raw.typed({str(name): "date"}, [str(name)])[name]
        return others.loc[self.frame.index]

    def read_person_ids(self) -> pd.Series | None:
        """Read the unparsed column of --person, or else the persons of a named dataset."""
        if self._options.get("person") is not None:
            if (name := find_name(self._options["person"], self.column_names)) in self._required:
                raise ValueError(
                    f"Column {name!r} has another purpose. Give --person a column of identifiers."
                )
            return (self.frame if self.raw is None else self.read_text([name]))[name].loc[self.frame.index]
        if self.raw is not None or self._options.get("no_person", True):
            return None
        from ..datasets import people

        person_ids = people(self._options["dataset"])
        return None if person_ids is None else person_ids.loc[self.frame.index]

    def read_file(self, path: str) -> tuple[pd.DataFrame, RawTable, TableSource]:
        """Read the columns of `frame` that a second file has, with the same kinds and formats."""
        raw = read_raw(path, **self._reader_options, tell=print_note)
        present = _filter_present_columns(self.frame.columns, raw)
        kinds = get_column_kinds(self.frame) | self.source.kinds
        kinds = {name: kind for name, kind in kinds.items() if name in present}
        source = TableSource(None, Path(path), self._reader_options, kinds, self.formats)
        return raw.typed(kinds, present, self.formats), raw, source

    def get_dataset_arguments(self) -> dict[str, Any]:
        """Return the arguments of `prepare_dataset`, with all columns of the file."""
        from ..workflow.preparation import reject_synthetic_rows

        if self.raw_test is not None:
            reject_synthetic_rows(self.raw_test.text(), self.lists["keep"])
        others = self.read_other_columns()
        return self.info | {
            "table": self.frame.join(others),
            **{name: self.roles.get(name) for name in ("target", "time", "incumbent")},
            "unfavorable_labels": self._unfavorable_labels,
            "drop_unlabelled": self._options.get("drop_unlabelled", True),
            "sample_weight": self.roles.get("weights"),
            "people": False if self._options.get("no_person") else self.read_person_ids(),
            "drop": [name for name in self.column_names if name in self.lists["drop"]],
            "keep_features": [name for name in self.lists["keep"] if name in self.frame] + self._terms,
            "categorical_features": [name for name in self.lists["categorical"] if name in self.frame],
            "first_test_row": self.raw_test and self.raw and len(self.raw.cells),
            "on_note": print_note,
            "read_text": self.raw and self.read_text,
            "ambiguities": self.ambiguities,
        }

    def _resolve_columns(self, target: str | None) -> None:
        options, names = self._options, self.column_names
        role_texts = {"amounts" if _has_amounts(options) else "target": target}
        role_texts |= {role: options.get(role) for role in _ROLE_OPTIONS}
        self.roles = {role: find_name(text, names) for role, text in role_texts.items() if text is not None}
        texts = {name: options.get(name) or [] for name in _LIST_OPTIONS}
        # With --text, --keep also takes a term of such a column, as in "note:she".
        self._terms = [
            text for text in texts["keep"] if texts["text_features"] and ":" in text and text not in names
        ]
        texts["keep"] = [text for text in texts["keep"] if text not in self._terms]
        self.lists = {name: values.parse_column_list(texts[name], names) for name in _LIST_OPTIONS}
        self.cost_columns = [find_name(text, names) for text in options.get("sample_costs") or ()]
        self._estimated = [
            values.parse_probabilities(text, names) for text in options.get("probabilities") or ()
        ]
        self._probabilities = [name for entry in self._estimated for name in entry["probabilities"].values()]
        protected = [values.split_condition(text, names)[0] for text in options["protected"]]
        self._protected = list(dict.fromkeys(protected))
        if not self._protected and not self._estimated:
            self._protected = [entry["feature"] for entry in self.info["protected_attributes"]]
        self._outcome_columns = [self.roles[role] for role in ("target", "predictions") if role in self.roles]
        self._required = [*self.roles.values(), *self._protected, *self._probabilities]

        if conflicts := sorted({entry["feature"] for entry in self._estimated} & set(self._protected)):
            raise ValueError(f"{conflicts[0]!r} is given by --protected and by --probabilities. Choose one.")
        non_features = [name for role, name in self.roles.items() if role != "by"] + self._probabilities
        for named in non_features + self._protected + self.lists["drop"], non_features + self.lists["keep"]:
            if conflicts := [name for name in dict.fromkeys(named) if named.count(name) > 1]:
                raise ValueError(
                    f"Column {format_values(conflicts)} is named for two purposes, such as --target, "
                    "--protected and --drop. Give it one. Protected columns are hidden without --drop."
                )

    def _parse_cells(self, cells: pd.DataFrame, features: bool) -> None:
        options, roles, all_names = self._options, self.roles, self.column_names
        rules = [text for text in options.get("eligibility") or () if isinstance(text, str)]
        needed = [values.split_condition(text, all_names)[0] for text in rules]
        needed += self._required + self.cost_columns + self.lists["controls"] + self.lists["stages"]
        is_parsed = cells.columns.isin(needed) | (features & ~cells.columns.isin(self.lists["drop"]))
        names = list(cells.columns[is_parsed | (self.raw is None and features)])
        unknown_cells = values.parse_unknown_values(options["unknown"], cells, self._protected)
        written_as = {name: {"unknown": unknown} for name, unknown in unknown_cells.items()}
        kinds = {name: "category" for name in self.lists["categorical"] if name in names}
        self.formats: dict[str, ColumnFormat] = {}
        if self.raw is None:
            self.frame = cells[names].mask(cells[names].isin(unknown_cells)).astype(kinds)
        else:
            # In an outcome or protected column "NA" is missing, unless an option names it as a value.
            conditions, labels = options["protected"] + options["monitored"], [options["favorable"] or ""]
            pairs = [values.split_condition(text, all_names)[::2] for text in conditions]
            pairs += product(self._outcome_columns, labels + options["unfavorable"])
            literal = {name for name, text in pairs if any(map(is_missing_label, text.split(",")))}
            kinds = {name: "label" for name, _ in pairs if name not in literal} | kinds
            numbers = [roles.get("weights"), roles.get("scores"), *self._probabilities, *self.cost_columns]
            kinds |= {name: "number" for name in names if name in numbers}
            kinds |= {name: "time" for name in names if name == roles.get("time")}
            kinds |= {name: "text" for name in names if name in self.lists["text_features"]}
            self.frame, self.formats = self.raw.convert_with_formats(kinds, names, written_as)
        path = options["data"] and Path(options["data"])
        self.source = TableSource(
            options["dataset"], path, self._reader_options, kinds, written_as, self.lists["drop"]
        )

    def _append_test_file(self, path: str) -> None:
        rows, self.raw_test, test_source = self.read_file(path)
        if missing := [name for name in self._required + self.cost_columns if name not in rows]:
            raise ValueError(
                f"The --test file lacks column {format_values(missing)}. It needs the training columns."
            )
        self.frame, self.source = stack(self.frame, rows), replace(self.source, test=test_source)

    def _parse_favorable_labels(self, role: str) -> None:
        text = self._options["favorable"] or self._options.get("favorable_prediction")
        for _, column in self.frame[self._outcome_columns].items():
            distinct_values = column.dropna().unique()
            if column.hasnans and set(map(normalize_category, distinct_values)) == {normalize_category(text)}:
                raise ValueError(
                    f"Column {column.name!r} has only {format_values(distinct_values)} and empty cells. If "
                    "empty means the other outcome, fill those cells in, for example with 'no'."
                )
        if self.raw is None and self._options["favorable"] is None:
            return
        if text is not None:
            self.info["favorable_labels"] = self.parse_values(text, role)
            return
        labels = self.get_column(role).dropna()
        try:
            favorable = self.info["favorable_labels"] = infer_favorable_labels(labels)
        except ParameterError as error:
            if self._options["unfavorable"] or labels.nunique() <= 2:
                raise
            if labels.dtype.kind in "iuf" and labels.nunique() > _MAX_LISTED_LABELS:
                raise ParameterError(*error.args, " Give amounts, such as pay, as --scores.") from None
            # Report the next ambiguity too, so that one correction of the command suffices.
            raise ParameterError(
                *error.args, " That may leave several outcomes. ", _UNFAVORABLE_REMEDY
            ) from None
        print_note(
            f"Took {format_values(favorable)} in {labels.name!r} as favorable. If not, give --favorable."
        )

    def _parse_unfavorable_labels(self, role: str) -> None:
        """Parse --unfavorable, or record that it is needed."""
        labels, favorable = self.get_column(role).dropna(), self.info["favorable_labels"]
        name, others = labels.name, labels[~compute_favorable_mask(labels, favorable)]
        # A model may select every row, which its audit then reports.
        if others.empty and not (role == "predictions" and labels.nunique() == 1):
            hint = " Write percentages as in 0..12%." if self.formats.get(name, {}).get("unit") == "%" else ""
            raise ValueError(
                f"Every outcome in column {name!r} is favorable, so there is nothing to compare. "
                f"Check --favorable.{hint}"
            )
        has_range = any(isinstance(entry, list) for entry in favorable)  # all others are then unfavorable
        if texts := self._options["unfavorable"]:
            self._unfavorable_labels = [value for text in texts for value in self.parse_values(text, role)]
        elif self.raw is not None and not has_range and len(set(map(normalize_label, others.unique()))) > 1:
            counts = values.count_frequent_values(others).head(_MAX_LISTED_LABELS)
            items = [f"{label!r} ({count:,} rows)" for label, count in counts.items()]
            if rare_count := len(others) - counts.sum():
                items.append(f"rarer values ({rare_count:,} rows)")
            finding = f"Column {name!r} has several outcomes that are not favorable: {', '.join(items)}."
            self.ambiguities.append(AmbiguousInputError(finding, _UNFAVORABLE_REMEDY))

    def _parse_protected_attributes(self) -> None:
        """Parse --protected, --monitored and --one-sided. A named dataset has default attributes."""
        attributes = [
            values.parse_protected(text, self.frame, self.formats) for text in self._options["protected"]
        ]
        for attribute in attributes:
            values.print_similar_spellings(attribute, self.frame[attribute["feature"]])
        attributes = attributes + self._estimated or list(map(dict, self.info["protected_attributes"]))
        self.info["protected_attributes"] = attributes
        by_name = {entry["feature"]: entry for entry in attributes}
        for text in self._options["monitored"]:
            monitored = values.parse_protected(text, self.frame, self.formats)
            attribute = by_name.get(monitored["feature"], {})
            if "reference_group" not in attribute or "reference_group" not in monitored:
                raise ValueError(
                    f"--monitored {text!r} needs values, and a reference group for the same column, "
                    "as in: --protected race=White --monitored race=Black"
                )
            attribute["monitored_group"] = monitored["reference_group"]
        for name in values.parse_column_list(
            self._options["one_sided"] or [], list({*by_name, *self.column_names})
        ):
            attribute = by_name.get(name, {})
            if "probabilities" in attribute:
                attribute["reference_group"] = list(attribute["probabilities"])[:1]
            if "reference_group" not in attribute:
                raise ValueError(
                    f"--one-sided {name!r} needs a reference group for that column, which may then have the "
                    "lower rate, as in: --protected 'age<62' --one-sided age"
                )
            attribute["one_sided"] = True


def _filter_present_columns(names: Iterable[str], raw: RawTable) -> list[str]:
    """Return the `names` that match a column of `raw`, in any letter case."""
    present = []
    for name in names:
        with suppress(ValueError):
            find_name(name, raw.columns)
            present.append(name)
    return present
