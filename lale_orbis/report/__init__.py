"""Evaluate a fitted search on held-out rows, and present results as text, plots, HTML pages and workbooks."""

from importlib import import_module
from typing import Any

# Exports are imported on first use, so that a text summary does not import Jinja, nor an audit scikit-learn.
_EXPORT_MODULES = {
    **dict.fromkeys(["Evaluation", "evaluate"], "evaluation"),
    **dict.fromkeys(["audit_page", "comparison_page", "search_page"], "pages"),
    "write_audit_workbook": "audit_summary",
    **dict.fromkeys(["plot_calibration", "plot_fairness", "plot_monitoring", "plot_rates"], "plots"),
    **dict.fromkeys(["plot_comparison", "plot_cutoffs", "plot_frontier"], "plots"),
    **dict.fromkeys(["plot_blend_study", "plot_periods", "plot_reliance", "plot_sizes"], "plots"),
}

__all__ = list(_EXPORT_MODULES)


def __getattr__(name: str) -> Any:
    if name in _EXPORT_MODULES:
        return getattr(import_module(f"{__name__}.{_EXPORT_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
