"""Describe an `Audit` in sentences, for the terminal, its page and its workbook."""

import io
import os
import warnings
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Any

import pandas as pd

from .. import __version__
from ..auditing.impact import reword_for_scores
from ..auditing.result import Audit
from ..fairness.comparisons import CORNER, INTERSECTION
from ..fairness.results import STRATIFIED
from ..fairness.verdict import INCONCLUSIVE, MET, NOT_MET
from ..files.filesystem import write_atomically
from .audit_tables import (
    TEXT,
    AuditTable,
    build_analysis_tables,
    build_exclusion_table,
    build_group_tables,
    build_monitoring_tables,
    build_sample_size_tables,
)
from .formatting import TextBlock, format_balanced_accuracy, format_blocks, format_interval

ANALYSIS_TITLES = {
    "adjusted": "Does the gap remain between comparable people?",
    "funnel": "At which stage does the gap arise?",
    "outcomes": "Does a score mean the same in each group?",
    "drift": "What has changed since the baseline?",
    "alarm": "Which change accounts for the disparity?",
}
_MAX_LISTED_ALARMS = 5
_MAX_COLUMN_WIDTH = 60  # characters in a worksheet column, beyond which text wraps


def format_audit_summary(result: Audit) -> str:
    """Format the text that the `audit` command prints."""
    verdict = [f"Verdict on the {result.subject}s: {result.verdict}", *describe_verdict(result)]
    footnote = "" if result.impact.judged.all() else "* Too small to judge."
    blocks: list[TextBlock] = [
        verdict,
        format_worst_pairs_table(result),
        *_format_tables(build_group_tables(result) + build_monitoring_tables(result)),
        list_further_alarms(result),
        [footnote, describe_accuracy(result), *list_audit_notes(result)],
    ]
    for name, analysis in result.analyses.items():
        blocks += [[ANALYSIS_TITLES[name], *analysis.findings, *analysis.notes]]
        blocks += _format_tables(build_analysis_tables(result, name))
    return format_blocks(*blocks)


def _format_tables(tables: list[AuditTable]) -> list[TextBlock]:
    listed = [table for table in tables if not table.is_detail]
    return [block for table in listed for block in ([f"{table.title}:"], table.to_text())]


def describe_verdict(result: Audit) -> list[str]:
    """Return paragraphs on any alarm, on the deciding comparison, and on the verdict's limitations."""
    evidence = result.evidence
    # Each reason follows the sentence that states the requirement, to which "it" refers.
    reasons = {
        MET: "Every interval that counts meets it.",
        NOT_MET: "" if result.alarms else "The whole interval misses it.",
        INCONCLUSIVE: "These rows are too few to settle it either way." if evidence.rows_needed else "",
    }
    scope = ""
    if result.monitoring is not None:
        is_stratified = evidence.deciding_result.kind == STRATIFIED
        scope = f"That is within {result.monitoring.unit}s." if is_stratified else "That is over all rows."
    requirement = f"The requirement is {result.goal.requirement}."
    sentences = [result.describe_evidence(), scope, requirement, reasons[result.verdict]]
    limitations = " ".join(text for text in evidence.list_limitations() if text != evidence.failure_reason)
    paragraphs = [_describe_alarm_status(result), " ".join(filter(None, sentences)), limitations]
    return list(filter(None, paragraphs))


def _describe_alarm_status(result: Audit) -> str:
    if result.monitoring is None:
        return ""
    if result.alarms:
        return f"Alarm: fairness is under the requirement beyond chance. {result.alarms[0]}"
    if result.verdict == NOT_MET or result.evidence.blocking_reasons:
        return f"No {result.monitoring.unit} raises an alarm on its own."
    if result.verdict == INCONCLUSIVE and not result.passes:
        return "There are too few rows to raise an alarm or to rule one out."
    return f"No alarm: no {result.monitoring.unit} misses the requirement by more than chance explains."


def list_further_alarms(result: Audit) -> list[str]:
    """List the alarms after the first, which `describe_verdict` reports."""
    alarms = result.alarms[1:]
    if len(alarms) <= _MAX_LISTED_ALARMS:
        return alarms
    return [*alarms[:_MAX_LISTED_ALARMS], f"The table marks {len(alarms) - _MAX_LISTED_ALARMS:,} more."]


def describe_requirement(result: Audit) -> str:
    requirement = result.goal.constraint.describe_requirement(result.subject)
    return reword_for_scores(f"The requirement is that {requirement}.", result.scored_rows)


def describe_accuracy(result: Audit) -> str:
    if "accuracy" not in result.overall:
        return ""
    accuracy = result.overall["accuracy"]
    return f"Balanced accuracy is {format_balanced_accuracy(result)}, and accuracy {accuracy:.3f}."


def describe_unguarded_violation(result: Audit) -> list[str]:
    """Report the worst intersection if it violates the constraint and the verdict does not cover it."""
    worst, constraint = result.evidence.find_worst_result(result.evidence.results), result.goal.constraint
    is_violated = constraint.to_fairness(worst.estimate) < constraint.min_fairness
    if worst.kind != INTERSECTION or worst.guarded or not is_violated:
        return []
    return [
        "Without the intersectional option, the verdict does not cover every combination of attributes. "
        f"Their worst {constraint.measure_name} is {format_interval(worst.estimate, worst.low, worst.high)}, "
        f"for “{worst.lowest}” against “{worst.highest}”."
    ]


def list_audit_notes(result: Audit) -> list[str]:
    return [*describe_unguarded_violation(result), *result.evidence.list_notes(), *result.list_notes()]


def warn_about_disclosure(result: Audit) -> None:
    """Warn if the published totals reveal a suppressed group by subtraction."""
    if result.disclosure.is_exposed:
        warnings.warn(
            "Subtracting some totals from others reveals the rate of a group of under five people. Before "
            "you publish, merge the rare values or leave those rows out.",
            stacklevel=1,
        )


def format_worst_pairs_table(result: Audit) -> pd.DataFrame:
    """Format each comparison's worst pair of groups as a row of text."""
    measure = f"{result.goal.constraint.measure_name.capitalize()} ({result.confidence:.0%} interval)"
    return pd.DataFrame(
        {
            "Comparison": row.title,
            measure: format_interval(row.estimate, row.low, row.high),
            "Verdict": row.verdict if row.guarded else f"({row.verdict}; not counted)",
            "Lowest group": row.lowest or row.note,
        }
        for row in result.evidence.results
        if row.guarded or row.kind != CORNER
    )


def write_audit_workbook(
    result: Audit,
    path: str | os.PathLike[str],
    facts: Mapping[str, str] | None = None,
    *,
    overwrite: bool = False,
) -> None:
    """Write the tables of an audit to an Excel workbook.

    Parameters
    ----------
    result : Audit
        The result of `audit`.
    path : path-like
        The file to write. It must end in ".xlsx".
    facts : mapping of str to str, optional
        Additional rows for the sheet "About", such as `{"Data": "hiring.csv"}`.
    overwrite : bool, default=False
        Whether to replace an existing file.

    Examples
    --------
    >>> from tempfile import TemporaryDirectory
    >>> from lale_orbis import audit, datasets
    >>> X, y, info = datasets.make_loans(400)
    >>> with TemporaryDirectory() as directory:
    ...     write_audit_workbook(audit(X, y, **info), f"{directory}/tables.xlsx")
    """
    import xlsxwriter

    path = Path(path).expanduser()
    check_workbook_path(path)
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists. Choose another name, or pass overwrite=True.")
    warn_about_disclosure(result)
    comparisons_legend = "The worst pair of groups in each comparison that the verdict rests on."
    tables = [
        *build_group_tables(result),
        *build_monitoring_tables(result),
        *(table for name in result.analyses for table in build_analysis_tables(result, name)),
        build_exclusion_table(result),
        *build_sample_size_tables(result),
        AuditTable.from_text("Comparisons", format_worst_pairs_table(result), comparisons_legend),
    ]
    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer, {"in_memory": True, "nan_inf_to_errors": True}) as workbook:
        for table in [*tables, _build_about_table(result, tables, facts or {})]:
            _write_worksheet(workbook, table)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(buffer.getvalue())


def check_workbook_path(path: str | os.PathLike[str]) -> None:
    if Path(path).suffix.lower() != ".xlsx":
        raise ValueError(f"An audit's tables are written as a workbook, so {path} must end in .xlsx.")


def _build_about_table(result: Audit, tables: list[AuditTable], facts: Mapping[str, str]) -> AuditTable:
    rows = [
        (f"Verdict on the {result.subject}s", result.verdict),
        *(("Grounds", paragraph) for paragraph in describe_verdict(result)),
        ("Requirement", describe_requirement(result)),
        *(("Later alarm", alarm) for alarm in list_further_alarms(result)),
        *(("Note", note) for note in [describe_accuracy(result), *list_audit_notes(result)]),
        *(("Finding", text) for item in result.analyses.values() for text in item.findings + item.notes),
        *facts.items(),
        ("Rows", f"{result.overall['rows']:,}"),
        ("Date", date.today().isoformat()),
        ("Version", f"lale-orbis {__version__}"),
        *((table.title, table.legend) for table in tables),
        ("Scope", "These figures state what was measured on one table. They are not a legal judgment."),
    ]
    return AuditTable.from_text(
        "About", pd.DataFrame([row for row in rows if row[1]], columns=["Item", "Text"])
    )


def _write_worksheet(workbook: Any, table: AuditTable) -> None:
    sheet = workbook.add_worksheet(table.title)
    sheet.freeze_panes(1, 1)
    sheet.repeat_rows(0)
    sheet.set_landscape()
    sheet.fit_to_pages(1, 0)
    for column_index, (name, column) in enumerate(table.columns.items()):
        cells, is_text = table.values[name].tolist(), column.cell_format is TEXT
        alignment = {"text_wrap": True, "valign": "top", "align": "left" if is_text else "right"}
        header_format = workbook.add_format(alignment | {"bold": True, "bottom": 1})
        cell_format = workbook.add_format(alignment | {"num_format": column.cell_format.number_format})
        max_length = max((len(str(cell)) for cell in cells), default=0) if is_text else 0
        sheet.set_column(column_index, column_index, min(max(max_length + 2, 12), _MAX_COLUMN_WIDTH))
        sheet.write_string(0, column_index, column.title, header_format)
        # Unlike `write`, `write_string` never turns text into a formula or a link.
        write_cell = sheet.write_string if is_text else sheet.write_number
        for row_index, cell in enumerate(cells, start=1):
            if pd.notna(cell) and cell != "":
                write_cell(row_index, column_index, str(cell) if is_text else cell, cell_format)
