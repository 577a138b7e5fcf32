"""Format numbers, lists, text tables, and the results of `compare` and `run_blend_study`."""

import re
from textwrap import fill
from typing import Any

import pandas as pd

from ..auditing.result import Audit
from ..fairness.goal import Goal
from ..fairness.verdict import INCONCLUSIVE, MET, NOT_MET
from ..groups.matching import describe_entries

MODEL_TITLES = {"unmitigated": "Unmitigated", "winner": "Chosen model", "incumbent": "Incumbent"}
BLEND_METRIC_TITLES = {
    "balanced_accuracy": "Balanced accuracy",
    "disparate_impact": "Symmetric disparate impact",
}
_LINE_WIDTH = 100

type TextBlock = list[str] | pd.DataFrame  # paragraphs, or a table of text


def format_labels(entries: list) -> str:
    """Format labels or a reference group, such as "25 or more"."""
    return describe_entries(entries)[0]


def format_number(value: float, format_spec: str = ".3f", missing_text: str = "undefined") -> str:
    return missing_text if pd.isna(value) else format(value, format_spec)


def format_interval(estimate: float, low: float, high: float, format_spec: str = ".3f") -> str:
    if pd.isna(estimate):
        return "undefined"
    return f"{estimate:{format_spec}} ({low:{format_spec}} to {high:{format_spec}})"


def format_amount(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.2f}" if abs(value) >= 1 else f"{value:.3g}"


def format_count(count: int, noun: str) -> str:
    """Format a count as "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(names: list[str], conjunction: str = "and") -> str:
    """Format names as "a, b and c"."""
    return f" {conjunction} ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def format_balanced_accuracy(result: Audit) -> str:
    estimate, low, high = (result.overall[f"balanced_accuracy{suffix}"] for suffix in ("", "_low", "_high"))
    return format_interval(estimate, low, high)


def format_table(
    rows: pd.DataFrame, templates: dict[str, str], missing_text: str = "undefined"
) -> pd.DataFrame:
    """Make a table of text, with a column for each title and `str.format` template over a row's fields.

    A cell is `missing_text` if a field of its template is missing.
    """
    records, table = rows.to_dict("records"), {}
    for title, template in templates.items():
        is_missing = rows[re.findall(r"{(\w+)", template)].isna().any(axis=1)
        table[title] = [
            missing_text if missing else template.format_map(record)
            for record, missing in zip(records, is_missing, strict=True)
        ]
    return pd.DataFrame(table)


def get_unfair_bounds(goal: Goal, rows: Any) -> Any:
    """Return the less fair of `rows.low` and `rows.high`, for one row or for a table."""
    return rows.low if goal.constraint.to_fairness(0) < goal.constraint.to_fairness(1) else rows.high


def format_blocks(*blocks: TextBlock) -> str:
    """Wrap paragraphs and align tables, with a blank line between blocks."""
    texts = [
        _align_columns(block)
        if isinstance(block, pd.DataFrame)
        else "\n".join(fill(line, _LINE_WIDTH, break_on_hyphens=False) for line in block if line)
        for block in blocks
    ]
    return "\n\n".join(filter(None, texts))


def _align_columns(table: pd.DataFrame) -> str:
    rows = [list(map(str, row)) for row in [table.columns, *table.to_numpy()]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths, strict=False)).rstrip() for row in rows)


def rank_methods(comparison: pd.DataFrame) -> pd.DataFrame:
    """Sort the methods of `compare` that finished, by verdict and then by balanced accuracy."""
    finished = comparison[comparison.status == "ok"]
    by_accuracy = finished.sort_values("balanced_accuracy", ascending=False, kind="stable")
    ranks = {MET: 0, INCONCLUSIVE: 1, NOT_MET: 2}
    return by_accuracy.sort_values("verdict", key=lambda verdicts: verdicts.map(ranks), kind="stable")


def format_methods_table(comparison: pd.DataFrame) -> pd.DataFrame:
    """Format the methods of `compare` that finished as a table of text."""
    methods = rank_methods(comparison)
    traits = methods[["reads_protected", "randomized", "uses_learner"]].astype(bool) != [False, False, True]
    names = pd.Index(["reads protected columns", "random decisions", "own learner"])
    templates = {
        "Method": "{title}",
        "Balanced accuracy": "{balanced_accuracy:.3f}",
        "Ratio": "{disparate_impact:.3f}",
        "Bound": "{bound:.3f}",
        "Verdict": "{verdict}",
        "Seconds": "{seconds:.1f}",
    }
    return format_table(methods, templates).assign(
        Remarks=[", ".join(names[row]) for row in traits.to_numpy()]
    )


def describe_unfinished_methods(comparison: pd.DataFrame) -> list[str]:
    unfinished = comparison[comparison.status != "ok"]
    return [f"{row.title}: {row.status}. {row.reason}" for row in unfinished.itertuples()]


def format_comparison_summary(comparison: pd.DataFrame) -> str:
    return format_blocks(format_methods_table(comparison), describe_unfinished_methods(comparison))


def format_blend_summary(results: pd.DataFrame) -> str:
    """Format each blend's held-out scores from `run_blend_study`, averaged over the repeats."""
    repeat_count = results["repeat"].nunique()

    def format_scores(scores: pd.Series) -> str:
        return f"{scores.mean():.3f}" + (f" ({scores.std():.3f})" if repeat_count > 1 else "")

    table = results.groupby("blend", sort=False)[list(BLEND_METRIC_TITLES)].agg(format_scores)
    statistics = f": mean (standard deviation) of {repeat_count} repeats" if repeat_count > 1 else ""
    heading = f"Held-out scores of each blend's winner{statistics}."
    return format_blocks([heading], table.rename(columns=BLEND_METRIC_TITLES).reset_index(names="Blend"))
