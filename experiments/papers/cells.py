"""One method on one of a dataset's six folds: the unit of RQ1, RQ2 and the study of repair levels."""

import re
import time
from collections.abc import Iterable
from importlib import import_module

import pandas as pd
from sklearn.linear_model import LogisticRegression

from experiments.runner import Job, Rows, derive_seed, limit_cpu_time
from lale_orbis.baselines import METHODS, Baseline, isolate_global_state

from .protocol import LEARNERS, evaluate_learner, split_fold
from .study import Study

FOLDS = 6
CPU_SECONDS = 30
IMBALANCE_LEVEL = 0.8
ORBIS = "OR100(LR)"

# The paper's abbreviations, then ours for Fairlearn's methods.
BASELINES = {
    "DU": "dummy",
    "SM": "smote",
    "FO": "fos",
    "FS": "fair_smote",
    "US": "undersampling",
    "RW": "reweighing",
    "AD": "adversarial_debiasing",
    "CE": "calibrated_equalized_odds",
    "DI": "disparate_impact_remover",
    "EO": "equalized_odds",
    "GF": "gerryfair",
    "LF": "lfr",
    "MF": "meta_fair",
    "PR": "prejudice_remover",
    "RO": "reject_option",
    "EG-DP": "exponentiated_gradient_dp",
    "EG-EO": "exponentiated_gradient_eo",
    "TO-DP": "threshold_optimizer_dp",
    "TO-EO": "threshold_optimizer_eo",
}
NAMES = {
    abbreviation: f"{abbreviation}: {METHODS[name].title}" for abbreviation, name in BASELINES.items()
} | {
    "LR": "LR: Logistic regression",
    ORBIS: "OR100: ORBIS(0.8, 1)",
}
# Where the paper's models saw the protected columns as features. Lale hides them elsewhere.
_UNREDACTED = {"SM", "FO", "FS", "US", "AD", "LF"}


def compute_cells(study: Study, name: str, methods: Iterable[str], *, by_fold: bool = False) -> None:
    """With `by_fold`, every dataset gets its first fold before any gets its second."""
    runnable = []
    for method in methods:
        if method in BASELINES and (missing := METHODS[BASELINES[method]].missing):
            print(f"Not run: {missing}")
        else:
            runnable.append(method)
    jobs: list[Job] = [
        {"dataset": dataset, "method": method, "fold": fold}
        for dataset in study.chosen_datasets
        for fold in range(2 if study.quick else FOLDS)
        for method in runnable
    ]
    if by_fold:
        jobs.sort(key=lambda job: job["fold"])
    study.run_jobs(name, jobs, fit_cell, shortcut=skip_after_timeout)


def skip_after_timeout(job: Job, results: pd.DataFrame) -> Rows | None:
    if results.empty:
        return None
    same = results[(results["dataset"] == job["dataset"]) & (results["method"] == job["method"])]
    if same["status"].eq("timed out").any():
        return [{"status": "timed out", "reason": "not tried: another fold timed out"}]
    return None


def fit_cell(_: None, job: Job) -> Rows:
    """`method` is a baseline, an estimator such as "GB", or ORBIS before one, such as "OR75(GB)"."""
    train, test = split_fold(job["dataset"], job["fold"])
    method, seed = str(job["method"]), derive_seed(*job.values())
    if method in LEARNERS:
        return [{"status": "ok"} | evaluate_learner(train, test, method, None, seed)]
    if orbis := re.fullmatch(r"OR(\d+)\((\w+)\)", method):
        levels = IMBALANCE_LEVEL, int(orbis[1]) / 100
        return [{"status": "ok"} | evaluate_learner(train, test, orbis[2], levels, seed)]

    combine = "keep_separate" if method == "US" else "and"  # "multivariate": it balances every intersection
    settings = {"combine": combine, "redact": method not in _UNREDACTED, "random_state": seed}
    baseline = Baseline(BASELINES[method], LogisticRegression(), **train.info, **settings)
    if "aif360" in METHODS[baseline.method].needs:
        with isolate_global_state(seed):
            import_module("aif360.algorithms.inprocessing")  # with TensorFlow, seconds that are not the fit's
    start = time.process_time()
    try:
        with limit_cpu_time(CPU_SECONDS):
            decisions = baseline.fit(train.X, train.y).predict(test.X)
    except TimeoutError as error:
        return [{"status": "timed out", "reason": str(error)}]
    except (ValueError, ArithmeticError, TypeError, IndexError) as error:
        return [{"status": "failed", "reason": f"{type(error).__name__}: {str(error).splitlines()[0]}"}]
    return [
        {"status": "ok", "cpu_seconds": round(time.process_time() - start, 1)}
        | test.compute_scores(decisions)
    ]
