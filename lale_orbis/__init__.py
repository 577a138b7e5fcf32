"""The most accurate classifier whose decisions stay fair on unseen people."""

import warnings
from importlib import import_module
from typing import Any

__version__ = "0.3.0"

# Each name is imported on first use, so that `--help` and a saved model do not import Lale.
_MODULE_BY_NAME = {
    "FairStratifiedKFold": "groups.splitters",
    "fair_stratified_train_test_split": "groups.splitters",
    "repair_sizes": "repair.sizes",
    "OrbisSampler": "repair.sampler",
    "OrbisClassifier": "classifiers.orbis",
    "ParityClassifier": "classifiers.parity",
    "FairDecisionClassifier": "classifiers.fair_decision",
    "FairnessWarning": "classifiers.base",
    "HiddenColumnWarning": "classifiers.columns",
    "PrivacyWarning": "persistence.privacy",
    "QuotaWarning": "decisions.policy",
    "RepairWarning": "repair.plan",
    "audit": "auditing.procedure",
    "disparate_impact": "metrics",
    "symmetric_disparate_impact": "metrics",
    "statistical_parity_difference": "metrics",
    "equal_opportunity_difference": "metrics",
    "average_odds_difference": "metrics",
    "theil_index": "metrics",
    "accuracy_and_disparate_impact": "metrics",
    "balanced_accuracy_and_disparate_impact": "metrics",
    "f1_and_disparate_impact": "metrics",
    "r2_and_disparate_impact": "metrics",
    "count_fairness_groups": "metrics",
    "Orbis": "operators",
    "BaggingOrbisClassifier": "operators",
    "Parity": "operators",
    "Prepare": "operators",
    "Logistic": "operators",
    "LinearSVM": "operators",
    "Boosting": "operators",
    "Average": "operators",
    "MLP": "operators",
    "default_estimators": "operators",
    "OrbisSearch": "search.estimator",
    "prepare_dataset": "workflow.preparation",
    "run_search": "workflow.search",
    "run_blend_study": "workflow.blend_study",
    "plot_blend_study": "report.plots",
    "compare": "baselines.comparison",
    "save": "persistence",
    "load": "persistence",
    "log_model": "persistence.mlflow_model",
    "export": "exporters",
}
_PACKAGES = ["baselines", "checks", "datasets", "metrics", "report"]

__all__ = [*_MODULE_BY_NAME, *_PACKAGES]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    errors = import_module(f"{__name__}.utils.errors")
    # Some dependencies add warning filters when they are imported.
    with errors.preserve_warning_filters(), warnings.catch_warnings():
        module = import_module(f"{__name__}.{_MODULE_BY_NAME.get(name, name)}")
    return globals().setdefault(name, getattr(module, name) if name in _MODULE_BY_NAME else module)


def __dir__() -> list[str]:
    return __all__
