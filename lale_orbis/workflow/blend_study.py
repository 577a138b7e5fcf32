"""The ORBIS paper's RQ3: which blend of accuracy and fairness should a search maximize?"""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import joblib
import numpy as np
import pandas as pd
from hyperopt import STATUS_OK, Trials, hp, rand, space_eval, tpe
from hyperopt.base import JOB_STATE_DONE, Domain, spec_from_misc
from lale.operators import Operator
from tqdm import trange

from .. import __version__
from ..checks import detect_persons
from ..execution import Executor, open_executor
from ..files.filesystem import wrap_write_errors
from ..groups import Groups, compute_favorable_mask
from ..groups.matching import encode_outcomes
from ..groups.persons import encode_person_ids
from ..groups.splitters import FairStratifiedKFold
from ..learners import convert_to_sklearn_steps
from ..metrics import balanced_accuracy_score, symmetric_disparate_impact_score
from ..metrics.blends import BLENDS
from ..operators import MLP, Boosting, LinearSVM, Logistic, Orbis, Prepare, lale_private
from ..utils.columns import hash_table
from ..utils.errors import Parameter, ParameterError
from ..utils.reproducibility import draw_integer_seed
from ..utils.schemas import check_parameters
from ..utils.validation import check_sample_weight, convert_to_frame, convert_to_series

_LEVELS = ("imbalance_repair_level", "bias_repair_level")
_METRICS = ("balanced_accuracy", "disparate_impact")
_INFO_NAMES = ("favorable_labels", "protected_attributes", "unfavorable_labels")
# As in the paper, both the held-out rows and each validation fold are a third of their table.
_FOLD_COUNT = 3
# Hyperopt's default: TPE samples this many trials at random before it uses their scores. Calling the random
# sampler directly gives the same trials, without compiling TPE's posterior for each.
_STARTUP_TRIAL_COUNT = 20
_JOURNAL_HEADER = b'{"format": "lale-orbis blend study"}\n'

type _Split = tuple[np.ndarray, np.ndarray]


def run_blend_study(
    X: Any,
    y: Any,
    *,
    favorable_labels: list,
    protected_attributes: list[dict],
    unfavorable_labels: list | None = None,
    sample_weight: Any = None,
    people: Any = None,
    estimator: Any = None,
    orbis_parameters: dict[str, Any] | None = None,
    n_repeats: int = 3,
    max_evals: int = 20,
    threshold: float = 0.8,
    journal: str | os.PathLike[str] | None = None,
    n_jobs: int | None = -1,
    progress: bool | None = None,
    random_state: Any = 0,
) -> pd.DataFrame:
    """Tune `Orbis` with Hyperopt for each of the paper's five blends, and score the winners on held-out rows.

    Each repeat holds out a third of the rows. On the rest, Hyperopt's TPE proposes a learner and both repair
    levels, from 0 to 1, and maximizes the blend's mean over three folds of `FairStratifiedKFold`. The best
    trial is refitted and scored on the held-out rows. A trial that several blends propose is evaluated once.

    Parameters
    ----------
    X, y : table and column
        The features, including the protected columns, and the labels.
    favorable_labels, protected_attributes, unfavorable_labels : list
        The `fairness_info`, as in `Orbis`.
    sample_weight : column or None
        Row weights, for fitting and for scoring.
    people : column, False or None
        A person identifier for each row. No split separates a person's rows. None detects a
        repeating identifier or duplicate records, and False treats the rows as independent.
    estimator : Lale operator, estimator or None
        The planned learner. None is `Prepare >> (Logistic | LinearSVM | Boosting | MLP)`.
    orbis_parameters : dict or None
        Fixed parameters of `Orbis`, other than the repair levels. `method` defaults to the paper's "smote".
    n_repeats : int
        The number of searches for each blend. Three consecutive repeats hold out disjoint rows.
    max_evals : int
        The number of trials in each search. The first 20 are random, so all blends share them.
    threshold : float
        The disparate impact at which the two threshold blends switch to accuracy.
    journal : path or None
        A file that records the scores of each fit. A later study on the same data and seed reuses them.
    n_jobs : int or None
        The number of worker processes; -1 is one per core. It does not change the results.
    progress : bool or None
        Whether to show a progress bar. None shows one on a terminal.
    random_state : int, RandomState or None
        The seed of the splits, the proposals and the fits.

    Returns
    -------
    DataFrame
        A row for each `blend` and `repeat`. `balanced_accuracy` and `disparate_impact` are the winner's on
        the held-out rows; the latter is `symmetric_disparate_impact`, and 1 if no decision is favorable.
        `trial`, `learner` and the two repair levels identify the winner, and the `cv_` columns are its means
        over the validation folds.

    Examples
    --------
    >>> from lale_orbis.datasets import make_loans
    >>> X, y, info = make_loans(900)
    >>> run_blend_study(X, y, **info, n_repeats=1, max_evals=2, n_jobs=1).blend.tolist()
    ['arithmetic', 'geometric', 'harmonic', 'hard_threshold', 'soft_threshold']
    """
    for name, count in {"n_repeats": n_repeats, "max_evals": max_evals}.items():
        if not isinstance(count, Integral) or count < 1:
            raise ParameterError(Parameter(name), f" must be an integer of at least 1, got {count!r}.")
    check_parameters("goal", {"threshold": threshold})
    values = favorable_labels, protected_attributes, unfavorable_labels
    info: dict = dict(zip(_INFO_NAMES, values, strict=True))
    seed = int(random_state) if isinstance(random_state, Integral) else draw_integer_seed(random_state)
    fixed_parameters = {"method": "smote"} | (orbis_parameters or {})
    if reserved := sorted(fixed_parameters.keys() & {*_LEVELS, *info, "estimator", "random_state"}):
        raise ValueError(f"orbis_parameters must not contain {reserved}, which the study sets itself.")
    fixed_parameters |= info | {"random_state": seed}
    check_parameters("orbis", fixed_parameters)

    frame, labels = convert_to_frame(X), convert_to_series(y, X, require_complete=False)
    is_favorable, _ = encode_outcomes(labels, favorable_labels, unfavorable_labels)
    if people is None:
        detection = detect_persons(frame, Groups.of(frame, protected_attributes), is_favorable)
        people = False if detection is None else detection.codes
    person_ids = None if people is False else encode_person_ids(people, X)
    rows = _StudyRows(frame, labels.set_axis(frame.index), check_sample_weight(sample_weight, X), person_ids)
    held_out_splits = _split_rows(rows, np.arange(len(frame)), info, n_repeats, seed)
    folds = [
        _split_rows(rows, training_rows, info, _FOLD_COUNT, seed + 1 + repeat)
        for repeat, (training_rows, _) in enumerate(held_out_splits)
    ]
    space = _StudySpace(estimator)
    histories = {_SearchKey(repeat, blend): Trials() for repeat in range(n_repeats) for blend in BLENDS}
    results: dict[_SearchKey, list[tuple[_StudyTrial, np.ndarray]]] = {key: [] for key in histories}

    study_key = joblib.hash((__version__, hash_table(*rows), fixed_parameters))
    with open_executor((rows, fixed_parameters), n_jobs, killable=False) as executor:
        evaluator = _TrialEvaluator(executor, journal and Path(journal).expanduser(), study_key)
        is_hidden = None if progress is None else not progress
        for index in trange(max_evals, desc="Trials", leave=False, disable=is_hidden):
            # The seed does not depend on the blend, so all blends propose the same start-up trials.
            suggest = (rand if index < _STARTUP_TRIAL_COUNT else tpe).suggest
            proposals = {
                key: suggest([index], space.domain, history, draw_integer_seed([seed, key.repeat, index]))[0]
                for key, history in histories.items()
            }
            tasks = {key: (space.get_trial(proposals[key]), folds[key.repeat]) for key in histories}
            for key, scores in evaluator.evaluate_trials(tasks).items():
                # As in Lale's `Hyperopt`, the blend is computed in each fold.
                result = {"status": STATUS_OK, "loss": -BLENDS[key.blend](*scores.T, threshold).mean()}
                histories[key].insert_trial_doc(proposals[key] | {"state": JOB_STATE_DONE, "result": result})
                histories[key].refresh()
                results[key].append((tasks[key][0], scores.mean(axis=0)))
        best = {key: int(np.argmin(history.losses())) for key, history in histories.items()}
        tasks = {key: (results[key][best[key]][0], [held_out_splits[key.repeat]]) for key in histories}
        held_out_scores = evaluator.evaluate_trials(tasks)

    records = []
    for key, index in best.items():
        (winner, cv_scores), cv_score = results[key][index], -min(histories[key].losses())
        learner = type(convert_to_sklearn_steps(winner.learner)[-1][1]).__name__
        description = [key.blend, key.repeat, *held_out_scores[key][0], index, learner]
        records.append([*description, *winner.levels.values(), cv_score, *cv_scores])
    columns = ["blend", "repeat", *_METRICS, "trial", "learner", *_LEVELS, "cv_score"]
    return pd.DataFrame(records, columns=[*columns, *(f"cv_{name}" for name in _METRICS)])


class _SearchKey(NamedTuple):
    repeat: int
    blend: str


class _StudyRows(NamedTuple):
    X: pd.DataFrame
    y: pd.Series
    weights: np.ndarray | None
    person_ids: np.ndarray | None

    def take(self, indices: np.ndarray) -> _StudyRows:
        parts: list[Any] = [None if part is None else part.take(indices) for part in self]
        return _StudyRows(*parts)

    def score_predictions(self, predictions: np.ndarray, info: dict[str, Any]) -> list[float]:
        metrics: list[Any] = [balanced_accuracy_score, symmetric_disparate_impact_score]
        return [
            metric(self.X, self.y, **info, y_pred=predictions, sample_weight=self.weights)
            for metric in metrics
        ]


def _split_rows(
    rows: _StudyRows, indices: np.ndarray, info: dict, split_count: int, seed: int
) -> list[_Split]:
    """Split `indices` into training and test indices, and check that each test set can be scored."""
    X, y, _, person_ids = rows.take(indices)
    options: dict[str, Any] = {"n_splits": _FOLD_COUNT, "n_repeats": split_count, "shuffle": True}
    splits = FairStratifiedKFold(**info, **options, random_state=seed).split(X, y, person_ids)
    result = [(indices[train], indices[test]) for train, test in islice(splits, split_count)]
    for test in (rows.take(test_indices) for _, test_indices in result):
        labels = test.y.dropna().to_numpy()
        is_favorable = compute_favorable_mask(labels, info["favorable_labels"], require_match=False)
        if is_favorable.all() or not is_favorable.any():
            raise ValueError(
                f"A test fold of {len(test.y):,} rows has only one class, so its balanced accuracy is "
                "undefined. Check the favorable labels, or provide more rows of the rarer class."
            )
        if np.isnan(test.score_predictions(labels[is_favorable][:1].repeat(len(test.y)), info)).any():
            raise ValueError(
                f"A test fold of {len(test.y):,} rows lacks one of the compared groups, so its disparate "
                "impact is undefined. Provide more rows, larger groups or fewer protected attributes."
            )
    return result


class _StudyTrial(NamedTuple):
    learner: Any
    levels: dict[str, float]


def _fit_and_score(
    shared: tuple[_StudyRows, dict[str, Any]], trial: _StudyTrial, split: _Split
) -> list[float]:
    rows, parameters = shared
    train, test = map(rows.take, split)
    operator = Orbis(estimator=trial.learner, **trial.levels, **parameters)
    trained = operator.fit(train.X, train.y, sample_weight=train.weights, people=train.person_ids)
    predictions, info = np.asarray(trained.predict(test.X)), {name: parameters[name] for name in _INFO_NAMES}
    accuracy, impact = test.score_predictions(predictions, info)
    # The paper scores a model without favorable decisions, whose ratio is undefined, as fair.
    is_selected = compute_favorable_mask(predictions, info["favorable_labels"], require_match=False)
    return [accuracy, float(not is_selected.any()) if np.isnan(impact) else impact]


class _StudySpace:
    """The Hyperopt domain of a planned learner and both repair levels."""

    def __init__(self, estimator: Any) -> None:
        default = Prepare >> (Logistic | LinearSVM | Boosting | MLP)
        self._planned = lale_private.freeze_sklearn_steps(default if estimator is None else estimator)
        self._is_operator = estimator is None or isinstance(estimator, Operator)
        self._trials: dict[tuple, _StudyTrial] = {}
        learner = lale_private.build_hyperopt_space(self._planned) if self._is_operator else {}
        levels = {name: hp.uniform(name, 0, 1) for name in _LEVELS}
        self.domain = Domain(lambda _: 0, {"learner": learner, "levels": levels})

    def get_trial(self, proposal: dict[str, Any]) -> _StudyTrial:
        """Decode a proposal of Hyperopt. Equal proposals give the same object."""
        point = spec_from_misc(proposal["misc"])
        if (key := tuple(sorted(point.items()))) not in self._trials:
            values, learner = space_eval(self.domain.expr, point), self._planned
            if self._is_operator:
                learner = lale_private.instantiate_operator(learner, values["learner"])
            self._trials[key] = _StudyTrial(
                learner, {name: float(values["levels"][name]) for name in _LEVELS}
            )
        return self._trials[key]


class _TrialEvaluator:
    """Runs fits in parallel, and appends their scores to a JSON Lines journal, from which it reuses them."""

    def __init__(self, executor: Executor, path: Any, study_key: str) -> None:
        self._executor, self._path, self._study_key = executor, path, study_key
        content = path.read_bytes() if path and path.exists() else b""
        if content and not content.startswith(_JOURNAL_HEADER):
            raise FileExistsError(
                f"{path} is not the journal of a blend study. Move it, or choose another path."
            )
        *lines, partial_line = content.split(b"\n")  # a killed process can leave an incomplete last line
        self._scores = {key: scores for key, *scores in map(json.loads, lines[1:])}
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            with wrap_write_errors(path), path.open("ab") as file:
                file.truncate(len(content) - len(partial_line))
                file.write(b"" if content else _JOURNAL_HEADER)

    def evaluate_trials(
        self, tasks: dict[_SearchKey, tuple[_StudyTrial, list[_Split]]]
    ) -> dict[_SearchKey, np.ndarray]:
        """Return each task's scores by split and metric. Tasks share trials and splits by identity."""
        fits = {
            (id(trial), id(split)): (trial, split) for trial, splits in tasks.values() for split in splits
        }
        threads = ThreadPoolExecutor(self._executor.slots)
        try:
            # With one slot the fits run in this thread, where Ctrl-C interrupts them.
            map_fits = threads.map if self._executor.slots > 1 else map
            scores = dict(zip(fits, map_fits(self._evaluate_fit, fits.values()), strict=True))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)  # closing the executor ends the running fits
        return {
            key: np.array([scores[id(trial), id(split)] for split in splits])
            for key, (trial, splits) in tasks.items()
        }

    def _evaluate_fit(self, fit: tuple[_StudyTrial, _Split]) -> list[float]:
        trial, split = fit
        if not self._path:
            return self._executor.call(_fit_and_score, trial, split)
        key = joblib.hash((self._study_key, convert_to_sklearn_steps(trial.learner), trial.levels, split))
        if key not in self._scores:
            self._scores[key] = self._executor.call(_fit_and_score, trial, split)
            with wrap_write_errors(self._path), self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps([key, *self._scores[key]]) + "\n")
        return self._scores[key]
