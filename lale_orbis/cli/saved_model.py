"""The `predict` and `export` commands, which use a saved model."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from ..workflow import DECISION_COLUMN
from . import options
from .console import print_note, print_result


def _add_predict_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model file, such as run/model.skops")
    parser.add_argument("data", metavar="DATA", help=options.TABLE_FILE_HELP)
    options.add_output_options(parser, column=DECISION_COLUMN, meaning="the decisions")
    add = parser.add_argument_group("the decisions").add_argument
    add(
        "--top",
        type=options.parse_count,
        metavar="N",
        help="select exactly N rows or persons, if the model was shown to be fair at that share; "
        "ties are broken at random",
    )
    add("--by", metavar="COLUMN", help="select N for each value of this column, and audit that selection")
    add(
        "--override-verdict",
        action="store_true",
        help="allow --top where the model was not shown to be fair, and record that in a column",
    )
    add(
        "--reasons",
        type=options.parse_count,
        metavar="K",
        help="add the K columns that counted most against each unfavorable decision, with directions",
    )
    description = "your codes for the reasons: a table with column, direction, code and wording"
    add("--reason-codes", metavar="FILE", help=description)
    group = parser.add_argument_group("persons with several rows (--top uses the model's person column)")
    add = group.add_mutually_exclusive_group().add_argument
    add("--person", metavar="COLUMN", help="make one decision for each person, by the mean of their scores")
    add("--no-person", action="store_true", help="decide each row separately")
    options.add_unknown_option(parser.add_argument_group("missing values"))
    options.add_reader_options(parser)


def _run_predict(arguments: Namespace) -> None:
    from ..files.tables import read_raw
    from ..files.writing import check_format, write_table
    from ..persistence import load
    from ..workflow.output_tables import PredictOptions, build_decision_table
    from .values import parse_unknown_values

    check_format(arguments.out)
    names = ["column", "top", "by", "override_verdict", "reasons", "reason_codes"]
    people: Any = False if arguments.no_person else arguments.person
    predict_options = PredictOptions(people=people, **{name: getattr(arguments, name) for name in names})
    model, path, column = load(arguments.model), Path(arguments.out), arguments.column
    reader_options = options.get_option_values(arguments, options.READER_OPTIONS)
    raw = read_raw(arguments.data, **reader_options, tell=print_note)
    unknown_cells = parse_unknown_values(arguments.unknown, raw.cells, [])
    table, audit = build_decision_table(model, raw, path, predict_options, unknown_cells, print_note)
    write_table(table, path)
    print_verdict_note(model)
    rate = table[column].isin(model.classes_[model.favorable_classes_]).mean()
    print_result(f"Wrote {len(table):,} decisions, {rate:.1%} favorable, to column {column!r} of {path}.")
    if audit is not None:
        from ..report.audit_summary import format_audit_summary

        print_result(f"\nAudit of this selection, stratified by {arguments.by!r}.")
        print_result(format_audit_summary(audit))


def _add_export_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model file, such as run/model.skops")
    group = parser.add_argument_group("the output")
    description = "an .onnx file or, for points, a .csv, .tsv or .xlsx file"
    group.add_argument("--out", required=True, metavar="FILE", help=description)
    options.add_overwrite_option(group)


def _run_export(arguments: Namespace) -> None:
    from ..exporters import write_export
    from ..persistence import load

    model, path = load(arguments.model), Path(arguments.out).expanduser()
    print_verdict_note(model)
    print_result(f"Wrote {path}. {write_export(model, path, None, print_note)}")


def print_verdict_note(model: Any) -> None:
    """Print the model's verdict unless it is "met", because the user may not have seen its report."""
    verdict = getattr(model, "verdict_", None)  # a bagging ensemble has none
    if verdict not in (None, "met"):
        print_note(f"This model's verdict is “{verdict}”: it was not shown to meet its fairness requirement.")


PREDICT = options.Command(
    _add_predict_arguments,
    _run_predict,
    description="""\
Decide each row of a file with a saved model. The output has the file's rows and columns, in their
order, then the decision, the probability of the favorable outcome, the score, and the columns in
which the row is unlike the training rows. Protected columns are not needed.""",
    examples="""examples:
  lale-orbis predict run/model.skops applicants.xlsx --out decisions.xlsx
  lale-orbis predict run/model.skops applicants.xlsx --top 50 --reasons 4 --out selected.xlsx
  lale-orbis predict run/model.skops applicants.xlsx --top 5 --by requisition --out shortlist.xlsx
  lale-orbis audit decisions.xlsx --predictions prediction --favorable approved --protected sex=Male""",
)

EXPORT = options.Command(
    _add_export_arguments,
    _run_export,
    description="""\
Write a saved model for use without this package: as one ONNX file that goes from raw columns to
score and decision or, if the model is linear, as a table of points.""",
    examples="""examples:
  lale-orbis export run/model.skops --out model.onnx
  lale-orbis export run/model.skops --out points.xlsx""",
)
