"""The `compare` and `study` commands, which compare mitigation methods and search objectives."""

from argparse import ArgumentParser, Namespace
from functools import partial
from typing import Any

from ..workflow import LEARNER_OPERATORS
from . import options
from .console import print_note, print_result

_COMPARE_OPTIONS = ["threshold", "cv", "max_evals", "random_state"]
_STUDY_OPTIONS = ["threshold", "random_state"]
_EXECUTION_OPTIONS = ["n_jobs", "progress"]


def _add_compare_arguments(parser: ArgumentParser) -> None:
    options.add_table_options(parser, policy=False)
    add = partial(options.add_option, group := parser.add_argument_group("the comparison"))
    add("--out DIR", "Where to save the table and the page.")
    options.add_overwrite_option(group)
    add("--methods NAME", "Search, orbis or any baselines. Default: all.", action=options.ChoiceListAction)
    learner_help = f"One of {', '.join(LEARNER_OPERATORS)}, for all methods. Default: boosting."
    add("--learner NAME", learner_help, choices=LEARNER_OPERATORS, default="boosting")
    add(
        "--time-limit X",
        "Seconds for a method on a fold; 0 is no limit. Default: 120.",
        type=float,
        default=120,
    )
    options.add_schema_options(group, "search", [*_COMPARE_OPTIONS, *_EXECUTION_OPTIONS, "scheduler"])
    options.add_row_options(parser)


def _add_study_arguments(parser: ArgumentParser) -> None:
    options.add_table_options(parser, policy=False)
    add = partial(options.add_option, group := parser.add_argument_group("the study"))
    add("--out DIR", "The directory for the table, the figure and the journal.")
    options.add_overwrite_option(group)
    add("--n-repeats N", "Searches for each blend. Default: 3.", type=options.parse_count, default=3)
    add("--max-evals N", "Trials in each search. Default: 20.", type=options.parse_count, default=20)
    options.add_schema_options(group, "orbis", ["method"], method={"default": "smote"})
    overrides = {
        "n_jobs": {"help": "The number of worker processes; -1 is one per core."},
        "threshold": {"help": "The disparate impact at which the two threshold blends switch to accuracy."},
    }
    options.add_schema_options(group, "search", _STUDY_OPTIONS + _EXECUTION_OPTIONS, **overrides)
    options.add_row_options(parser)


def _run_compare(arguments: Namespace) -> None:
    from ..report.formatting import format_comparison_summary
    from ..workflow.comparison import COMPARISON_FILES, compare_methods

    settings = options.get_option_values(
        arguments, [*_COMPARE_OPTIONS, *_EXECUTION_OPTIONS, "scheduler"], "search"
    )
    settings |= {"methods": arguments.methods, "time_limit": arguments.time_limit or None}
    dataset, source, run_options = _prepare_run(arguments, COMPARISON_FILES)
    comparison = compare_methods(dataset, source, arguments.learner, settings, **run_options)
    print_result(format_comparison_summary(comparison))
    if arguments.out is not None:
        print_result(f"\nPage:  {arguments.out}/comparison.html\nTable: {arguments.out}/comparison.csv")


def _run_study(arguments: Namespace) -> None:
    from ..report.formatting import format_blend_summary
    from ..workflow.comparison import STUDY_FILES, compare_blends

    settings = options.get_option_values(arguments, _STUDY_OPTIONS + _EXECUTION_OPTIONS, "search")
    settings |= options.get_option_values(arguments, ["n_repeats", "max_evals"])
    dataset, _, run_options = _prepare_run(arguments, STUDY_FILES)
    print_result(format_blend_summary(compare_blends(dataset, arguments.method, settings, **run_options)))
    if arguments.out is not None:
        print_result(f"\nTable:  {arguments.out}/study.csv\nFigure: {arguments.out}/study.png")


def _prepare_run(arguments: Namespace, file_names: tuple[str, ...]) -> tuple[Any, Any, dict[str, Any]]:
    """Return the prepared dataset, its source, and the options of the run directory."""
    from ..workflow.preparation import prepare_dataset
    from ..workflow.run_directory import check_run_directory
    from .inputs import read_input

    check_run_directory(arguments.out, file_names, arguments.overwrite)
    table = read_input(arguments)
    run_options = {"output_directory": arguments.out, "overwrite": arguments.overwrite, "on_note": print_note}
    return prepare_dataset(**table.get_dataset_arguments(), test_size=None), table.source, run_options


COMPARE = options.Command(
    _add_compare_arguments,
    _run_compare,
    description="""\
Cross-validate the search, untuned ORBIS and the installed baselines on one table, with the same
folds and the same learner. With --out, save the table and a page.""",
    examples="""examples:
  lale-orbis compare --dataset loans --learner logistic --methods search unmitigated smote reweighing
  lale-orbis compare loans.xlsx --target decision --favorable approved --protected sex=Male --out comparison

Most baselines need the 'baselines' extra. One that is missing, fails or times out is listed as such.""",
    resumed_options=[*_COMPARE_OPTIONS, "learner"],
)

STUDY = options.Command(
    _add_study_arguments,
    _run_study,
    description="""\
Run the ORBIS paper's blending study on a table: tune Orbis with Hyperopt for each of five blends of
balanced accuracy and disparate impact, and score the winners on held-out rows. With --out, save the
table and the figure.""",
    examples="""examples:
  lale-orbis study --dataset loans --n-repeats 1
  lale-orbis study loans.xlsx --target decision --favorable approved --protected sex=Male --out study

With --out, the same command resumes a study that was stopped.""",
    resumed_options=[*_STUDY_OPTIONS, "method"],
)
