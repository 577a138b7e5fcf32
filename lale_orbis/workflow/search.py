"""`run_search`: prepare a table, search, evaluate on held-out rows, and write the run directory."""

import hashlib
import inspect
import json
import os
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from functools import reduce
from operator import or_
from pathlib import Path
from pprint import pformat
from typing import Any

from ..checks import find_calendar_columns
from ..classifiers.base import FairnessWarning
from ..fairness.validation import check_latest_evidence, check_latest_rows
from ..files.conversion import ColumnFormat
from ..files.tables import TableSource
from ..files.writing import write_table
from ..learners import UnfamiliarValuesWarning
from ..report.evaluation import Evaluation, evaluate
from ..report.splitting import build_population
from ..search.estimator import OrbisSearch
from ..utils.columns import hash_table
from ..utils.errors import Parameter, ParameterError, preserve_warning_filters, suppress_warnings
from ..utils.schemas import convert_to_json, get_parameter_defaults, list_execution_parameters
from ..utils.validation import format_values
from . import DEFAULT_LEARNERS, LEARNER_FORMS, LEARNER_OPERATORS
from .decision_columns import resolve_incumbent
from .preparation import PreparedDataset, prepare_dataset
from .run_directory import JOURNAL_FILE, SEARCH_FILES, check_run_directory, open_run_directory, write_text

# The parameters that `OrbisSearch` and `audit` share.
_AUDIT_PARAMETERS = ["constraint", "threshold", "tolerance", "intersectional", "min_group_size"]
# The parameters that run.json stores in another form, or that may change when a run is resumed.
_UNRECORDED_PARAMETERS = ["estimator", "monotonic_cst", *list_execution_parameters()]


@dataclass(frozen=True, repr=False, eq=False)
class SearchRun(Evaluation):
    """The result of `run_search`: an `Evaluation`, with its data and its directory.

    Attributes
    ----------
    verdict : str
        "met", "not met" or "inconclusive", from the cross-validated and the held-out rows together.
    model : classifier
        The winner, which carries that verdict.
    search : OrbisSearch
        The fitted search.
    dataset : PreparedDataset
        The columns, the persons, the split and the notes.
    output_directory : Path or None
        Where the files were written.
    """

    dataset: PreparedDataset
    output_directory: Path | None

    def _check_latest_rows(self) -> str:
        """Test the training and held-out rows together. A dropped date can only refute the verdict."""
        dataset, X = self.dataset, self.dataset.X
        X_with_dates = X.join(dataset.table[find_calendar_columns(dataset.table[dataset.unused_columns])])
        if not find_calendar_columns(X_with_dates):
            return ""
        population = build_population(
            self.search, X, dataset.y, dataset.get_column("weights"), dataset.people
        )
        with suppress_warnings(UnfamiliarValuesWarning):  # already emitted for the held-out rows
            arguments = self.goal, population, self.search.predict_score(X) > 0
        return check_latest_rows(*arguments, X_with_dates) or check_latest_evidence(*arguments, X)

    def __repr__(self) -> str:
        return "\n".join([*self.dataset.notes, self.summary()])


@preserve_warning_filters()
def run_search(
    table: Any,
    *,
    target: str,
    favorable_labels: list,
    protected_attributes: list[dict],
    output_directory: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    random_state: Any = 0,
    learners: Collection[str] = DEFAULT_LEARNERS,
    favorable_incumbent: list | None = None,
    source: TableSource | None = None,
    formats: dict[str, ColumnFormat] | None = None,
    **options: Any,
) -> SearchRun:
    """Do all that the `search` command does: prepare the table, search, evaluate and save.

    Parameters
    ----------
    table : DataFrame or other table with column names
        All columns, including the label.
    target : str
        The label's column.
    favorable_labels, protected_attributes
        As in Lale's `fairness_info`.
    output_directory : path-like, optional
        Where to write the model, the report and the journal. The same call resumes an unfinished run.
    overwrite : bool, default=False
        Whether to replace a finished or different run in `output_directory`.
    random_state : int, default=0
        The seed of the split and of the search.
    learners : collection of str, default=["logistic", "boosting"]
        Some of "logistic", "linear_svm", "boosting" and "mlp".
    favorable_incumbent : list, optional
        The incumbent's favorable decisions, if they are ambiguous.
    source, formats : TableSource and dict, optional
        How the table was read from a file, for pipeline.py and for `predict`.
    **options
        Any parameter of `prepare_dataset`, such as `people`, `time`, `sample_costs`, `drop` or `test_size`,
        and any of `OrbisSearch`, such as `eligibility`, `text_features`, `selection_rate` or `max_evals`.

    Returns
    -------
    SearchRun

    Examples
    --------
    >>> from lale_orbis.datasets import make_loans
    >>> X, y, info = make_loans(2000)
    >>> run = run_search(X.join(y).reset_index(), target="decision", **info, max_evals=3, n_jobs=1)
    >>> "index" in run.model.features_
    False
    """
    check_run_directory(output_directory, SEARCH_FILES, overwrite)
    if not learners or not set(learners) <= set(LEARNER_OPERATORS):
        names = format_values(LEARNER_OPERATORS)
        raise ParameterError(Parameter("learners"), f" must list some of {names}, got {learners!r}.")
    learners = [name for name in LEARNER_OPERATORS if name in learners]
    info: dict = {"favorable_labels": favorable_labels, "protected_attributes": protected_attributes}
    preparation_names = options.keys() & inspect.signature(prepare_dataset).parameters.keys()
    preparation = {name: options.pop(name) for name in preparation_names}
    dataset = prepare_dataset(table, target=target, **info, random_state=random_state, **preparation)
    if (split := dataset.split) is None:
        raise ParameterError("A search needs held-out rows. Omit ", Parameter("test_size", None), ".")
    X, y, on_note = dataset.X, dataset.y, preparation.get("on_note") or dataset.notes.append
    if unused := [
        name for name in options.get("monotonic_cst") or () if name in dataset.table and name not in X
    ]:
        raise ParameterError(
            f"The model does not use column {format_values(unused)}, so it cannot be monotonic in it. Remove "
            "the constraint or, if the column is not an identifier, name it in ",
            *(Parameter("keep_features"), "."),
        )
    options |= {name: value or None for name, value in dataset.parameters.items()}
    search = OrbisSearch(**info, **options, random_state=random_state)
    incumbent = dataset.get_column("incumbent")
    columns = {
        "sample_weight": dataset.get_column("weights"),
        "sample_costs": dataset.costs,
        "people": dataset.people,
        "time": dataset.get_column("time"),
        "incumbent": resolve_incumbent(incumbent, y, favorable_labels, favorable_incumbent, on_note),
    }
    train_columns, test_columns = (
        {name: column.loc[rows] for name, column in columns.items() if column is not None}
        for rows in (split.train, split.test)
    )
    train, test = ((X.loc[rows], y.loc[rows]) for rows in (split.train, split.test))

    settings = _collect_run_settings(dataset, search, learners=learners, incumbent_labels=favorable_incumbent)
    with open_run_directory(
        output_directory, SEARCH_FILES, dataset.frame, settings, overwrite, on_note
    ) as directory:
        if directory is not None:
            search.journal = directory.path / JOURNAL_FILE
        if search.estimator is None:
            search.estimator = _plan_learners(
                learners, directory is not None and directory.initial_version == 1
            )
        with warnings.catch_warnings(action="ignore", category=FairnessWarning):  # the verdict reports it
            search.fit(*train, **train_columns)
        held_out = evaluate(search, *train, *test, **test_columns).held_out
        run = SearchRun(search, train, held_out, dataset.checks, dataset, directory and directory.path)
        run.model.person_column_ = dataset.person_column
        if directory is not None:
            if formats is not None:
                run.model.written_as_ = {name: formats.get(str(name), {}) for name in search.features_}
            source = source or TableSource(
                kinds=dict.fromkeys(preparation.get("categorical_features") or (), "category"),
                dropped=list(preparation.get("drop", ())),
                test=None if dataset.split_options["first_test_row"] is None else TableSource(),
            )
            _write_search_files(directory.path, run, dataset, source)
    return run


def _collect_run_settings(dataset: PreparedDataset, search: OrbisSearch, **settings: Any) -> dict[str, Any]:
    """Collect the settings that identify a run. The journal compares those that JSON cannot represent."""
    parameters, directions = search.get_params(deep=False), search.monotonic_cst or {}
    settings |= {name: value for name, value in parameters.items() if name not in _UNRECORDED_PARAMETERS}
    settings |= dict.fromkeys(["weights", "time", "incumbent"]) | dataset.roles
    settings |= {
        "increasing": [name for name, sign in directions.items() if sign > 0],
        "decreasing": [name for name, sign in directions.items() if sign < 0],
        "one_sided": [entry["feature"] for entry in search.protected_attributes if entry.get("one_sided")],
        "sample_costs": dataset.cost_columns or None,
        "cost_data": hash_table(dataset.table[dataset.cost_columns]) if dataset.cost_columns else None,
        "person": dataset.person_column,
        "drop_unlabelled": dataset.row_filter["drop_unlabelled"],
        "test_size": dataset.split_options["test_size"],
        "test": dataset.split_options["first_test_row"],
        "copies": dataset.split is not None and dataset.split.has_duplicates,
    }
    return json.loads(json.dumps(convert_to_json(settings), default=lambda value: type(value).__name__))


def _plan_learners(learners: list[str], is_version_1: bool) -> Any:
    """Return a planned Lale pipeline, or None for the default, which in version 1 was all four learners."""
    if learners == (list(LEARNER_OPERATORS) if is_version_1 else DEFAULT_LEARNERS):
        return None
    with warnings.catch_warnings():  # importing Lale adds filters
        from .. import operators

    planned = {name: getattr(operators, LEARNER_OPERATORS[name]) for name in learners}
    if is_version_1:
        return operators.Prepare >> reduce(or_, planned.values())
    return reduce(or_, (operators.Prepare(form=LEARNER_FORMS[name]) >> planned[name] for name in learners))


def _write_search_files(
    directory: Path, evaluation: Evaluation, dataset: PreparedDataset, source: TableSource
) -> None:
    """Write the model and its reports. Old reports are removed first, so none describes another model."""
    from ..persistence import save
    from ..report import pages

    search, model_path = evaluation.search, directory / "model.skops"
    for name in ("report.html", "results.json", "pipeline.py", "trials.csv"):
        (directory / name).unlink(missing_ok=True)
    save(evaluation.model, model_path)
    digest = hashlib.sha256(model_path.read_bytes()).hexdigest()

    trials = search.trials_.assign(hyperparameters=search.trials_.hyperparameters.map(json.dumps))
    write_table(trials, directory / "trials.csv")
    write_text(directory / "pipeline.py", _generate_script(search, directory, dataset, source))
    metadata = {
        "data": _get_source_name(source),
        "test_data": source.test and _get_source_name(source.test),
        **{
            f"{role}_column" if role in ("time", "incumbent") else role: name
            for role, name in dataset.roles.items()
        },
        "cost_columns": dataset.cost_columns,
        "dropped": source.dropped,
        "person": dataset.person_column,
        "model_sha256": digest,
    }
    write_text(directory / "results.json", json.dumps(evaluation.to_dict() | metadata, indent=2) + "\n")
    facts = describe_source(dataset, source) | {"SHA-256 of model.skops": digest}
    write_text(directory / "report.html", pages.search_page(evaluation, facts))


def describe_source(dataset: PreparedDataset, source: TableSource) -> dict[str, str]:
    """Return the rows of a page's section "Data and method" that name the table and its columns."""
    facts = {
        "Data": _get_source_name(source),
        "Held-out data": source.test and _get_source_name(source.test),
        "Outcome column": dataset.roles["target"],
        "Weight column": dataset.roles.get("weights"),
        "Time column": dataset.roles.get("time"),
        "Column of the incumbent model": dataset.roles.get("incumbent"),
        "Cost of a wrong favorable, and unfavorable, decision": ", ".join(dataset.cost_columns),
        "Columns dropped": ", ".join(source.dropped),
        "Person column (intervals count people)": dataset.person_column,
    }
    return {title: text for title, text in facts.items() if text}


def _get_source_name(source: TableSource) -> str:
    return source.name if source.path or source.dataset else "a table in memory"


def _generate_script(
    search: OrbisSearch, directory: Path, dataset: PreparedDataset, source: TableSource
) -> str:
    """Generate a script for `directory` that reads the table, repeats the split and refits the winner."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    columns, defaults = search.feature_names_in_.tolist(), get_parameter_defaults("goal")
    others = [*(name for role, name in dataset.roles.items() if role != "incumbent"), *dataset.cost_columns]
    names = list(dict.fromkeys([*columns, *others]))

    def get_read_options(file: TableSource) -> dict[str, Any]:
        by_option: dict[str, dict] = {"kinds": file.kinds, "written_as": file.written_as}
        options = {
            key: {name: values[name] for name in names if name in values} for key, values in by_option.items()
        }
        return {key: values for key, values in options.items() if values} | file.options

    def get_relative_path(path: Path) -> str:
        path, start = path.expanduser().resolve(), directory.resolve()
        return Path(os.path.relpath(path, start) if path.drive == start.drive else path).as_posix()

    loader = PackageLoader(__package__)
    environment = Environment(
        loader=loader, undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters["repr"] = repr
    environment.globals.update(
        pformat=pformat, get_read_options=get_read_options, get_relative_path=get_relative_path
    )
    return environment.get_template("pipeline.py.jinja").render(
        pipeline=search.get_pipeline(search.best_).pretty_print(),
        dataset=dataset,
        source=source,
        columns=columns,
        extra_columns=names[len(columns) + 1 :],
        goal={
            name: value for name in _AUDIT_PARAMETERS if (value := getattr(search, name)) != defaults[name]
        },
    )
