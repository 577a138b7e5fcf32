"""The `audit` command."""

import json
import re
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import options
from .console import EXIT_NOT_MET, print_note, print_result

if TYPE_CHECKING:
    from .inputs import CommandInput

_GOAL_OPTIONS = ["constraint", "threshold", "tolerance", "confidence", "intersectional", "min_group_size"]
_ROLE_TITLES = {
    "target": "Outcome column",
    "amounts": "Outcome column",
    "predictions": "Decision column",
    "scores": "Score column",
    "weights": "Weight column",
    "by": "Column of segments or dates",
}


def _add_audit_arguments(parser: ArgumentParser) -> None:
    options.add_table_options(parser, features=False)
    options.add_probabilities_option(parser)
    add = parser.add_argument_group("a model's decisions").add_argument
    add("--predictions", metavar="COLUMN", help="audit this column; --target then adds error rates")
    add(
        "--favorable-prediction",
        metavar="VALUE",
        help="the favorable decision, if it is not spelled like the label; for scores, a range such as 0.5..",
    )
    add("--scores", metavar="COLUMN", help="also or only audit these scores, or amounts such as pay")
    add(
        "--lower-is-better",
        action=BooleanOptionalAction,
        help="a lower score is better (default: higher is; asks if scores run against the outcome)",
    )
    add = parser.add_argument_group("monitoring (--fail-if-not-met then tolerates few rows)").add_argument
    add("--by", metavar="COLUMN", help="audit each segment, or each period of a column of dates")
    add("--every", choices=["day", "week", "month", "quarter", "year"], help="a period (default: month)")
    add = parser.add_argument_group("further analyses, which do not change the verdict").add_argument
    add("--controls", **options.COLUMN_LIST, help="estimate each gap among people who are equal in these")
    add(
        "--stages",
        **options.COLUMN_LIST,
        help="the result of each stage of a process, from first to last; or one column with the furthest "
        "stage reached, and its values in order: status=applied,interviewed,hired",
    )
    add("--baseline", metavar="FILE", help="measure the drift from this earlier table")
    results = parser.add_argument_group("results")
    results.add_argument("--json", action="store_true", help="print JSON in place of the tables")
    results.add_argument("--html", metavar="FILE", help="also write a page")
    results.add_argument("--out", metavar="FILE", help="also write the tables as an .xlsx workbook")
    options.add_overwrite_option(results)
    options.add_gate_option(results)
    options.add_schema_options(
        parser.add_argument_group("what counts as fair"),
        "goal",
        _GOAL_OPTIONS,
        confidence={"default": 0.95, "help": "Two-sided confidence of the intervals."},
    )
    options.add_person_options(parser)
    options.add_reader_options(parser)


def _run_audit(arguments: Namespace) -> int:
    from ..auditing.procedure import audit
    from ..report.audit_summary import check_workbook_path, format_audit_summary, write_audit_workbook
    from ..utils.errors import ParameterError, raise_combined_error
    from .inputs import read_input

    if arguments.out:
        check_workbook_path(arguments.out)
        if arguments.html and Path(arguments.html).resolve() == Path(arguments.out).resolve():
            raise ValueError("--out and --html name the same file. Give each its own.")
    stage_values = None
    if len(arguments.stages or ()) == 1 and (match := re.fullmatch("(.+?)=(.+,.+)", arguments.stages[0])):
        arguments.stages[0], stage_values = match.groups()
    table = read_input(arguments, features=False)
    raise_combined_error(table.ambiguities)
    X, person_ids = table.frame.join(table.read_other_columns()), table.read_person_ids()
    favorable_labels = table.info.get("favorable_labels", arguments.favorable and [arguments.favorable])
    stages: Any = table.lists["stages"] or None
    if stages and stage_values is not None:
        stages = {stages[0]: [value.strip() for value in stage_values.split(",")]}
    try:
        baseline = table.read_file(arguments.baseline)[0] if arguments.baseline else None
    except ValueError as error:
        raise ParameterError(f"Cannot read --baseline {arguments.baseline}. ", *error.args) from error
    result = audit(
        X,
        X.get(table.roles.get("target", table.roles.get("amounts"))),
        X.get(table.roles.get("predictions")),
        favorable_labels=None if "amounts" in table.roles else favorable_labels,
        favorable_prediction=_parse_favorable_prediction(table, arguments.favorable_prediction),
        protected_attributes=table.info["protected_attributes"],
        sample_weight=table.get_column("weights"),
        people=range(len(X)) if arguments.no_person else person_ids,
        scores=table.get_column("scores"),
        by=table.get_column("by"),
        controls=table.lists["controls"] or None,
        stages=stages,
        baseline=baseline,
        **options.get_option_values(arguments, ["lower_is_better", "every", *_GOAL_OPTIONS]),
    )
    facts = _describe_input(table, arguments)
    if (detection := result.detected_persons) is not None:
        print_note(detection.note)
        print_note("To change that, use --person COLUMN or --no-person.")
    person_column = detection and detection.column if person_ids is None else person_ids.name
    if person_column is not None:
        facts["Person column (intervals count people)"] = str(person_column)
    if arguments.out:
        write_audit_workbook(result, arguments.out, facts, overwrite=True)
        print_note(f"Wrote {arguments.out}.")
    if arguments.html:
        from ..report.pages import audit_page
        from ..workflow.run_directory import write_text

        write_text(Path(arguments.html).expanduser(), audit_page(result, facts))
        print_note(f"Wrote {arguments.html}.")
    print_result(json.dumps(result.to_dict(), indent=2) if arguments.json else format_audit_summary(result))
    return EXIT_NOT_MET if arguments.fail_if_not_met and not result.passes else 0


def _parse_favorable_prediction(table: CommandInput, text: str | None) -> list | None:
    from ..auditing.inputs import is_continuous
    from ..workflow.decision_columns import infer_prediction_mask

    if text is not None:
        return table.parse_values(text, "predictions")
    if "predictions" not in table.roles:
        return None
    decisions, labels = table.get_column("predictions").dropna(), table.get_column("target")
    if labels is None:
        return table.info["favorable_labels"]
    if is_continuous(labels, favorable_labels := table.info["favorable_labels"]):
        return None
    return decisions[infer_prediction_mask(decisions, labels, favorable_labels, print_note)].unique().tolist()


def _describe_input(table: CommandInput, arguments: Namespace) -> dict[str, str]:
    """Return the facts that a reader needs to repeat the audit."""
    from ..report.formatting import format_labels

    facts = {"Data": table.source.name} | {_ROLE_TITLES[role]: name for role, name in table.roles.items()}
    if "favorable_labels" in table.info:
        subject = "outcome" if "target" in table.roles else "decision"
        facts[f"Favorable {subject}"] = format_labels(table.info["favorable_labels"])
    if arguments.favorable_prediction is not None:
        facts["Favorable decision"] = arguments.favorable_prediction
    facts |= {
        name.capitalize(): ", ".join(table.lists[name])
        for name in ("controls", "stages")
        if table.lists[name]
    }
    if arguments.baseline:
        facts["Baseline"] = Path(arguments.baseline).name
    if "scores" in table.roles:
        facts["Better scores"] = "lower" if arguments.lower_is_better else "higher"
    for role in "scores", "amounts":
        if unit := table.formats.get(table.roles.get(role, ""), {}).get("unit"):
            facts[f"Unit of {table.roles[role]}"] = "fraction (12% is 0.12)" if unit == "%" else str(unit)
    return facts


AUDIT = options.Command(
    _add_audit_arguments,
    _run_audit,
    description="""\
Compare how often groups get the favorable outcome, in a table's labels or in a column of any
model's decisions or scores, with intervals and a verdict; and monitor them period by period.""",
    examples="""examples:
  lale-orbis audit --dataset loans
  lale-orbis audit loans.csv --target decision --favorable approved --protected sex=Male --protected race
  lale-orbis audit decisions.csv --predictions prediction --favorable approved --protected 'age>=25' \\
      --html audit.html --fail-if-not-met
  lale-orbis audit hiring.xlsx --predictions hired --scores score --protected sex --protected race \\
      --out tables.xlsx
  lale-orbis audit hiring.xlsx --stages screened interviewed hired --protected sex
  lale-orbis audit hiring.xlsx --stages status=applied,interviewed,hired --protected sex
  lale-orbis audit payroll.csv --scores pay --protected sex=Male --controls grade tenure
  lale-orbis audit log.csv --predictions approved --protected sex --by date --every month \\
      --baseline last_year.csv --fail-if-not-met""",
)
