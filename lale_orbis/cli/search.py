"""The `search` command."""

from argparse import ArgumentParser, Namespace
from functools import partial
from typing import TYPE_CHECKING, Any

from ..utils.schemas import get_parameter_schemas, list_execution_parameters
from ..workflow import DEFAULT_LEARNERS, DEFAULT_TEST_SIZE, LEARNER_OPERATORS
from . import options
from .console import EXIT_INTERRUPTED, EXIT_NOT_MET, print_note, print_result

if TYPE_CHECKING:
    from .inputs import CommandInput

_GOAL_OPTIONS = ["objective", "max_loss", *get_parameter_schemas("goal")]
_SPACE_OPTIONS = ["repairs", "redact", "cv", "screening_rows", "random_state"]
_EXECUTION_OPTIONS = [name for name in list_execution_parameters() if name != "journal"]
_COLUMN_OPTIONS = ["time", "incumbent", "favorable_incumbent", "incumbent_labels", "increasing", "decreasing"]
_POLICY_OPTIONS = ["eligibility", "one_sided", "sample_costs", "text_features", "drop_unlabelled"]


def _add_search_arguments(parser: ArgumentParser) -> None:
    options.add_table_options(parser)
    options.add_probabilities_option(parser)
    group = parser.add_argument_group("results")
    options.add_option(group, "--out DIR", "where to save the model, the report and the journal")
    options.add_overwrite_option(group)
    options.add_gate_option(group)

    add = partial(options.add_option, parser.add_argument_group("how decisions are made"))
    rule_help = "a condition for a favorable decision, written as for --protected: 'dti<=0.5'; repeatable"
    add("--require RULE", rule_help, dest="eligibility", action="append")
    cost_help = "each row's cost of a wrong favorable decision, then of a wrong unfavorable one"
    add("--cost-columns COLUMN", cost_help, dest="sample_costs", nargs=2)
    add("--text COLUMN...", "columns of free text, whose words the model may use", dest="text_features")
    add("--increasing COLUMN...", "columns in which a rise must never lower anyone's score")
    add("--decreasing COLUMN...", "columns in which a rise must never raise anyone's score")

    add = partial(options.add_option, parser.add_argument_group("the incumbent model"))
    add("--incumbent COLUMN", "its decisions; or its scores, best highest, with --selection-rate")
    add("--favorable-incumbent VALUE", "its favorable decision, if ambiguous; for scores, a range: 660..")
    parser.set_defaults(incumbent_labels=None)  # what a resumed run parsed from that option

    group = parser.add_argument_group("the held-out rows")
    add = partial(options.add_option, group.add_mutually_exclusive_group())
    size_help = f"the share of rows held out (default: {DEFAULT_TEST_SIZE})"
    add("--test-size X", size_help, type=options.parse_fraction, default=DEFAULT_TEST_SIZE)
    add("--test FILE", "a file with the rows to hold out; all of DATA then trains")
    options.add_option(
        group, "--time COLUMN", "each row's time; the latest are held out, and folds run forward"
    )

    group = parser.add_argument_group("what counts as fair and as accurate")
    options.add_schema_options(group, "search", _GOAL_OPTIONS)
    group = parser.add_argument_group("the search space")
    learners = {"action": options.ChoiceListAction, "allowed": LEARNER_OPERATORS, "default": DEFAULT_LEARNERS}
    learners_help = f"Some of {', '.join(LEARNER_OPERATORS)}. Default: {' '.join(DEFAULT_LEARNERS)}."
    options.add_option(group, "--learners NAME", learners_help, **learners)
    options.add_schema_options(group, "search", _SPACE_OPTIONS)
    group = parser.add_argument_group("execution (may change when a run is resumed)")
    options.add_schema_options(group, "search", _EXECUTION_OPTIONS)
    options.add_row_options(parser)


def _run_search(arguments: Namespace) -> int:
    from ..workflow.run_directory import SEARCH_FILES, check_run_directory

    arguments.screening_rows = arguments.screening_rows or None
    names = _GOAL_OPTIONS + _SPACE_OPTIONS + _EXECUTION_OPTIONS
    parameters = options.get_option_values(arguments, names, "search")
    if arguments.test and arguments.dataset:
        raise ValueError("--test requires a file of training rows, not --dataset.")
    check_run_directory(arguments.out, SEARCH_FILES, arguments.overwrite)

    from .inputs import read_input

    table = read_input(arguments)
    parameters |= table.get_dataset_arguments() | _parse_column_parameters(table, arguments)
    parameters |= options.get_option_values(arguments, ["overwrite", "learners", "test_size"])

    from ..workflow.search import run_search

    result = run_search(
        **parameters, output_directory=arguments.out, source=table.source, formats=table.formats
    )
    print_result(result.summary())
    if result.search.hidden_features_:
        print_note("To let the model read a hidden column, name it in --keep.")
    if (directory := result.output_directory) is None:
        print_note("Nothing was saved. Add --out DIR to keep the model and its report.")
    else:
        print_result(f"\nReport: {directory / 'report.html'}\nModel:  {directory / 'model.skops'}")
    if result.search.stopped_ == "interrupted":
        return EXIT_INTERRUPTED
    return EXIT_NOT_MET if arguments.fail_if_not_met and result.verdict != "met" else 0


def _parse_column_parameters(table: CommandInput, arguments: Namespace) -> dict[str, Any]:
    """Parse the options that only `search` has. Those of a resumed run are parsed already."""
    from .values import parse_rule

    if conflicts := [name for name in table.lists["increasing"] if name in table.lists["decreasing"]]:
        raise ValueError(f"Column {conflicts[0]!r} is in --increasing and in --decreasing. Choose one.")
    signs = dict.fromkeys(table.lists["increasing"], 1) | dict.fromkeys(table.lists["decreasing"], -1)
    text = arguments.favorable_incumbent
    return {
        "monotonic_cst": {name: signs[name] for name in table.column_names if name in signs} or None,
        "favorable_incumbent": table.parse_values(text, "incumbent") if text else arguments.incumbent_labels,
        "text_features": table.lists["text_features"],
        "sample_costs": table.cost_columns or None,
        "eligibility": [
            parse_rule(rule, table.frame, table.formats) if isinstance(rule, str) else rule
            for rule in arguments.eligibility or ()
        ],
    }


SEARCH = options.Command(
    _add_search_arguments,
    _run_search,
    description="""\
Hold out test rows, search for the most accurate model whose decisions stay fair, and evaluate it on
the held-out rows. With --out, save the model, its report and the journal.""",
    examples="""examples:
  lale-orbis search --dataset loans
  lale-orbis search loans.xlsx --target decision --favorable approved \\
      --protected sex=Male --protected 'age>=25' --out run
  lale-orbis search patients.csv --target admitted --favorable yes --protected race --selection-rate 5%
  lale-orbis search loans.csv --target repaid --favorable yes --time applied --increasing income \\
      --probabilities race White=p_white Black=p_black --incumbent old_score --selection-rate 60%
  lale-orbis search loans.csv --target repaid --favorable yes --protected 'age<62' --one-sided age \\
      --require 'dti<=0.5' --cost-columns amount interest --text purpose
  lale-orbis search --dataset loans --learners logistic --repairs none weight --max-time 60

The same command resumes a run that was stopped. Ctrl-C keeps the best model so far.""",
    resumed_options=[
        *_GOAL_OPTIONS,
        *_SPACE_OPTIONS,
        *_COLUMN_OPTIONS,
        *_POLICY_OPTIONS,
        "test_size",
        "learners",
    ],
)
