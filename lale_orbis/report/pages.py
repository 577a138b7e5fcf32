"""Render self-contained HTML pages from `templates/`: no scripts, no requests, and every value escaped."""

from collections.abc import Mapping
from datetime import date
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from .. import __version__
from ..auditing.result import Audit
from ..fairness.goal import Goal
from ..fairness.verdict import NO_SIGNAL_REASON
from ..groups import MIN_DISCLOSURE_COUNT
from . import audit_summary, formatting, plots
from .charts import Chart, estimate_text_width

if TYPE_CHECKING:
    from .results import SearchResults

_ENVIRONMENT = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render_chart(title: str, chart: Chart) -> Markup:
    """Render `chart` as a legend and inline SVG. `title` describes it to a screen reader."""
    chart.resolve_limits()
    return Markup(_ENVIRONMENT.get_template("chart.html").render(title=title, chart=chart))


_ENVIRONMENT.filters["text_width"] = estimate_text_width
_ENVIRONMENT.globals.update(
    version=__version__,
    formatting=formatting,
    plots=plots,
    render_chart=render_chart,
    is_finite=np.isfinite,
    min_disclosure_count=MIN_DISCLOSURE_COUNT,
    no_signal_reason=NO_SIGNAL_REASON,
)


def audit_page(result: Audit, facts: Mapping[str, str] | None = None) -> str:
    """Render an audit as an HTML page.

    Parameters
    ----------
    result : Audit
        The result of `audit`.
    facts : mapping of str to str, optional
        Additional rows for the section "Data and method", such as `{"Data": "loans.csv"}`.

    Returns
    -------
    str

    Examples
    --------
    >>> from lale_orbis import audit, datasets
    >>> X, y, info = datasets.make_loans(400)
    >>> audit_page(audit(X, y, **info)).startswith("<!doctype html>")
    True
    """
    audit_summary.warn_about_disclosure(result)
    return _render_page("audit", facts, result=result, summary=audit_summary)


def search_page(evaluation: SearchResults, facts: Mapping[str, str] | None = None) -> str:
    """Render the report on a search as an HTML page.

    Parameters
    ----------
    evaluation : Evaluation
        The result of `evaluate`.
    facts : mapping of str to str, optional
        Additional rows for the section "Data and method", such as `{"Data": "loans.csv"}`.

    Returns
    -------
    str
    """
    from . import search_summary  # it imports scikit-learn, which an audit does not need

    audits = {formatting.MODEL_TITLES[role]: audit for role, audit in evaluation.audits.items()}
    return _render_page("search", facts, evaluation=evaluation, audits=audits, summary=search_summary)


def comparison_page(
    table: pd.DataFrame, facts: Mapping[str, str] | None = None, threshold: float = 0.8
) -> str:
    """Render a comparison of mitigation methods as an HTML page.

    Parameters
    ----------
    table : DataFrame
        The result of `compare`.
    facts : mapping of str to str, optional
        Additional rows for the section "Data and method", such as `{"Data": "loans.csv"}`.
    threshold : float, default=0.8
        The required disparate impact.

    Returns
    -------
    str
    """
    chart = render_chart(
        "Accuracy against fairness", plots.build_comparison_chart(table, threshold=threshold)
    )
    goal = Goal.from_parameters({"threshold": threshold})
    return _render_page("comparison", facts, comparison=table, goal=goal, chart=chart)


def _render_page(name: str, facts: Mapping[str, str] | None, **context: Any) -> str:
    template = _ENVIRONMENT.get_template(f"{name}.html")
    return template.render(context, page_name=name, facts=facts or {}, today=date.today().isoformat())
