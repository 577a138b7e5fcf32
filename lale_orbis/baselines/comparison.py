"""Cross-validate the search and the baselines on one table, with the same folds and the same learner."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pandas as pd
from sklearn.pipeline import Pipeline
from tqdm import tqdm

from ..classifiers.context import TrainingContext
from ..classifiers.orbis import OrbisClassifier
from ..decisions.evaluator import CandidateEvaluator
from ..execution import Executor, open_executor
from ..fairness.goal import ACCURACY, Goal
from ..fairness.verdict import LOW_GAIN_REASON, compute_verdict, is_better_than_chance
from ..groups import compute_favorable_mask
from ..learners import convert_to_sklearn_steps
from ..learners.steps import clone_estimator
from ..search.estimator import OrbisSearch
from ..utils.reproducibility import create_generator, draw_integer_seed
from ..utils.schemas import check_parameters, get_parameter_defaults
from . import Baseline
from .mitigators import METHODS, Mitigator

_DEFAULTS = get_parameter_defaults("search")
# This package's two entries are described like baselines, though Baseline does not build them.
_ALL_METHODS = {"search": Mitigator("OrbisSearch"), "orbis": Mitigator("ORBIS, untuned")} | METHODS
_MEASURE_COLUMNS = [
    *("balanced_accuracy", "balanced_accuracy_sd", "disparate_impact", "disparate_impact_sd", "bound"),
    *("verdict", "accuracy", "favorable_rate", "seconds"),
]


def compare(
    X: Any,
    y: Any,
    *,
    favorable_labels: list,
    protected_attributes: list[dict],
    unfavorable_labels: list | None = None,
    sample_weight: Any = None,
    people: Any = None,
    estimator: Any = None,
    methods: Sequence[str] | None = None,
    threshold: float = _DEFAULTS["threshold"],
    cv: int = 3,
    max_evals: int | None = _DEFAULTS["max_evals"],
    time_limit: float | None = 120,
    n_jobs: int | None = -1,
    scheduler: Any = None,
    progress: bool | None = None,
    random_state: Any = None,
) -> pd.DataFrame:
    """Cross-validate the search, untuned ORBIS and the baselines. The search tunes inside each training fold.

    Parameters
    ----------
    X, y : DataFrame or array, and array-like
        The rows, with the protected columns, and their outcomes.
    favorable_labels, protected_attributes, unfavorable_labels
        Lale's `fairness_info`.
    sample_weight : column or None
        Applies to every measure, and to fitting the search and ORBIS. The baselines are fitted unweighted.
    people : column or None
        Each row's person identifier. As in `OrbisSearch.fit`.
    estimator : estimator or None
        The learner for all: a classifier or a pipeline, not tuned. None is the default boosting pipeline.
    methods : list of str or None
        Any of "search", "orbis" and the keys of `baselines.METHODS`. None is all of them.
    threshold : float
        The disparate impact that the search targets and that verdicts require.
    cv : int
        The number of folds, stratified by group and class.
    max_evals : int or None
        The search's trials in each fold. With None, it stops when they no longer improve.
    time_limit : float or None
        Seconds for one method on one fold. After a timeout or an error, its other folds are not run.
    n_jobs, scheduler, progress, random_state
        As in `OrbisSearch`.

    Returns
    -------
    DataFrame
        A row per method, in the order of `methods`. `status` is "ok", "failed", "timed out" or "not
        installed", and `reason` explains the last three. Measures pool the held-out decisions of all folds,
        and `_sd` is their standard deviation. `disparate_impact` is the worst ratio between groups large
        enough to test, with its lower `bound` and the `verdict`. `seconds` is the mean time for a fold.
        `reads_protected`, `randomized` and `uses_learner` describe the method.

    Examples
    --------
    >>> from lale_orbis.datasets import make_loans
    >>> X, y, info = make_loans(2000)
    >>> compare(X, y, **info, methods=["unmitigated"], n_jobs=1, time_limit=None).verdict.tolist()
    ['not met']
    """
    names = list(dict.fromkeys(_ALL_METHODS if methods is None else methods))
    if not names or not set(names) <= set(_ALL_METHODS):
        raise ValueError(f"methods must list some of {', '.join(_ALL_METHODS)}; got {methods!r}.")
    if time_limit is not None and not time_limit > 0:
        raise ValueError(f"time_limit must be a positive number of seconds, or None, not {time_limit!r}.")
    rng = create_generator(random_state)
    shared_parameters = {
        "estimator": Pipeline(convert_to_sklearn_steps(estimator)),
        "favorable_labels": favorable_labels,
        "protected_attributes": protected_attributes,
        "unfavorable_labels": unfavorable_labels,
        "random_state": draw_integer_seed(rng),
    }
    search = OrbisSearch(
        **shared_parameters, threshold=threshold, max_evals=max_evals, n_jobs=1, progress=False
    )
    check_parameters("search", vars(search))
    own_models = {"search": search, "orbis": OrbisClassifier(**shared_parameters)}
    context = TrainingContext.from_data(X, y, search, sample_weight, people)
    table = context.table
    evaluator = CandidateEvaluator(Goal.from_parameters(vars(search)), context.population)
    evaluator.check_comparable()
    folds = table.make_folds(cv, rng)

    def evaluate_method(name: str) -> dict[str, Any]:
        if missing := _ALL_METHODS[name].missing:
            return {"status": "not installed", "reason": missing}
        model = own_models[name] if name in own_models else Baseline(name, **shared_parameters)
        return _cross_validate(executor, model, evaluator, folds, time_limit)

    with open_executor((table, folds), n_jobs, scheduler, killable=time_limit is not None) as executor:
        threads = ThreadPoolExecutor(executor.slots)
        try:
            results = threads.map(evaluate_method, names)
            is_hidden = None if progress is None else not progress
            rows = list(tqdm(results, "Methods", len(names), leave=False, disable=is_hidden))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)  # Closing the executor cancels running calls.
    return _build_comparison_table(names, rows, evaluator)


def _predict_fold(shared: tuple, model: Any, fold: int) -> tuple[np.ndarray, float]:
    table, folds = shared
    train_rows, test_rows = folds[fold]
    is_baseline = isinstance(model, Baseline)
    train = table.take(train_rows[table.has_outcome[train_rows]] if is_baseline else train_rows)
    row_arguments = {} if is_baseline else {"sample_weight": train.weights, "people": train.people}
    test, start_time = table.take(test_rows), time.perf_counter()
    decisions = clone_estimator(model).fit(train.frame, train.labels, **row_arguments).predict(test.frame)
    seconds = time.perf_counter() - start_time
    return compute_favorable_mask(decisions, model.favorable_labels, require_match=False), seconds


def _cross_validate(
    executor: Executor, model: Any, evaluator: CandidateEvaluator, folds: list, timeout: float | None
) -> dict:
    decisions, by_fold, seconds = np.zeros(len(evaluator.population), dtype=bool), [], []
    for fold, (_, test) in enumerate(folds):
        try:
            decisions[test], fold_seconds = executor.call(_predict_fold, model, fold, timeout=timeout)
        except TimeoutError as error:
            return {"status": "timed out", "reason": f"Fold {fold + 1}: {error}. Raise the time limit."}
        except Exception as error:  # any error in a third-party method is its result
            return {"status": "failed", "reason": f"Fold {fold + 1}: {type(error).__name__}: {error}"}
        by_fold.append(_compute_measures(evaluator.restrict_to_point_estimates(test), decisions[test]))
        seconds.append(fold_seconds)
    measures, deviations = _compute_measures(evaluator, decisions), pd.DataFrame(by_fold).std()
    counts = evaluator.population.count_selected(decisions)
    return measures | {
        "status": "ok",
        "reason": "",
        "counts": counts,
        "disparate_impact": measures["fairness"],
        "disparate_impact_sd": deviations["fairness"],
        "balanced_accuracy_sd": deviations["balanced_accuracy"],
        "accuracy": float(ACCURACY.compute_score(counts)),
        "seconds": np.mean(seconds),
    }


def _compute_measures(evaluator: CandidateEvaluator, decisions: np.ndarray) -> dict[str, float]:
    measures = evaluator.measure_candidates(evaluator.population.count_selected(decisions[:, None]))
    return {name: float(values[0]) for name, values in measures.items()}


def _build_comparison_table(
    names: list[str], rows: list[dict], evaluator: CandidateEvaluator
) -> pd.DataFrame:
    finished = [row for row in rows if row["status"] == "ok"]
    best = max((row["performance"] for row in finished), default=0)
    min_performance = evaluator.compute_min_useful_performance(best)
    for row in finished:
        is_useful = row["performance"] >= min_performance and is_better_than_chance(row["counts"])
        reason = "" if is_useful else LOW_GAIN_REASON
        row["verdict"] = compute_verdict(evaluator.goal, row["counts"], reason).status
    traits = ["reads_protected", "randomized", "uses_learner"]
    table = pd.DataFrame(rows).assign(method=names)
    for trait in "title", *traits:
        table[trait] = [getattr(_ALL_METHODS[name], trait) for name in names]
    return table.reindex(columns=["method", "title", "status", *_MEASURE_COLUMNS, *traits, "reason"])
