"""Proposes the next batch of trials. A batch depends only on the seed and on the batches before it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
from hyperopt import Trials, tpe
from hyperopt.base import JOB_STATE_DONE, Domain, spec_from_misc

from ..decisions.config import CONFIG
from ..decisions.evaluator import CandidateEvaluator
from ..utils.validation import convert_to_builtin
from .problem import Objective
from .space import SearchSpace
from .trials import (
    DROP,
    FAILED,
    TIMEOUT,
    LearnerAverage,
    Point,
    Trial,
    find_best_unrepaired,
    is_resampling,
    list_resampling_repairs,
)

# These apply without max_evals.
_DEFAULT_MAX_TRIAL_COUNT = 20
_DEFAULT_TPE_BATCH_SIZE = 2

_BATCH_SIZE = 4
_MAX_AVERAGE_SIZE = 3
_TPE_RANDOM_TRIAL_COUNT = 3
# A learner without the protected attribute shifts its decisions by less than its training rows were shifted.
_INITIAL_LEVEL_PER_LOG_ODDS = 2.0
_MIN_LEVEL_STEP, _MAX_LEVEL_STEP = 0.03, 1.5


@dataclass
class TrialPlanner:
    """Proposes each learner's defaults, then their average, then repairs of the best, then TPE's points.

    Without `max_evals`, it stops once a batch from TPE brings no clear improvement.

    Attributes
    ----------
    proxies : list
        Columns to try the model without, one at a time.
    stop_reason : str
        Why it returned an empty batch: "max_evals", "nothing_left", "no_gain" or "already_fair".
    """

    space: SearchSpace
    evaluator: CandidateEvaluator
    objective: Objective
    stage: str
    max_evals: int | None
    seed: int
    proxies: list
    stop_reason: str = "max_evals"
    _last_batch_offset: int = 0

    @property
    def max_trial_count(self) -> int:
        min_count = 1 if "none" in self.space.repairs else 2
        return max(self.max_evals or _DEFAULT_MAX_TRIAL_COUNT, min_count)

    def propose_batch(self, finished: list[Trial]) -> list[Trial]:
        """Return the next trials, or an empty list if the search should stop."""
        first_number = len({trial.number for trial in finished})
        capacity = min(self.max_trial_count - first_number, _BATCH_SIZE)
        history = [trial for trial in finished if trial.members]
        known_keys = {trial.key for trial in history}
        batch: list[Trial] = []
        if capacity > 0 or not history:
            for trial in self._generate_proposals(history, batch, known_keys, capacity):
                if trial.key not in known_keys:
                    known_keys.add(trial.key)
                    batch.append(replace(trial, number=first_number + len(batch)))
                tpe_count = sum(pending.origin == "tpe" for pending in batch)
                if len(batch) >= capacity or (
                    self.max_evals is None and tpe_count >= _DEFAULT_TPE_BATCH_SIZE
                ):
                    break
        if not batch and capacity > 0 and self.stop_reason == "max_evals":
            self.stop_reason = "nothing_left"
        self._last_batch_offset = len(history)
        return batch

    def recreate_trial(self, migrated: Trial, history: list[Trial]) -> Trial | None:
        """Recreate a trial of an earlier journal, if its learner is at a start point."""
        for point in self.space.start_points:
            learner = self.space.decode_learner(point)
            if (
                learner.name == migrated.learner
                and migrated.hyperparameters.items() <= learner.hyperparameters.items()
                and migrated.repair in ["none", *self.space.list_supported_repairs(point)]
            ):
                point = self.space.replace_repair(point, migrated.repair, **migrated.levels)
                return replace(self._create_trial(point, migrated.origin, history), number=migrated.number)
        return None

    def _generate_proposals(
        self, history: list[Trial], batch: list[Trial], known_keys: set[str], capacity: int
    ) -> Iterator[Trial]:
        """Yield the trials of the first phase that has new ones. Each phase needs the previous results."""

        def has_new_trial(trials: list[Trial]) -> bool:
            return any(trial.key not in known_keys for trial in trials)

        stops_early = self.max_evals is None
        if stops_early and self._has_converged(history):
            self.stop_reason = "no_gain"
            return
        start_points = self.space.start_points[: min(max(self.max_trial_count // 2, 1), _BATCH_SIZE)]
        if has_new_trial(starts := [self._create_trial(point, "start", history) for point in start_points]):
            yield from starts
            return
        # An average is only worth a trial if another one remains to repair it.
        if capacity > 1 and has_new_trial(average := self._propose_average(history)):
            yield from average
            return

        best, repairs = find_best_unrepaired(history), []
        if best is not None and not self._is_fair_without_repair(best):
            repairs = [
                *self._propose_parity(history),
                *self._propose_relabeling(best, history, capacity),
                *self._propose_drops(best, history),
                *self._propose_resampling(best, history),
            ]
        elif best is not None and stops_early:
            self.stop_reason = "already_fair"
            return
        has_repaired_result = any(
            trial.repair not in ("none", DROP) and trial.is_eligible for trial in history
        )
        postpones_tpe = stops_early and has_new_trial(repairs) and not has_repaired_result
        yield from repairs
        if not postpones_tpe:
            yield from self._propose_with_tpe(history, batch)

    def _is_fair_without_repair(self, best: Trial) -> bool:
        if not self.objective.requires_fairness or "none" not in self.space.repairs:
            return False
        if self.evaluator.population.costs is not None:  # relabeling also teaches a learner the costs
            return False
        index = np.argmax(best.candidates["expected_performance"])
        return best.candidates["has_margin"][index] and best.candidates["is_satisfied"][index]

    def _has_converged(self, history: list[Trial]) -> bool:
        """Whether the last batch had trials from TPE, and found no clearly better candidate or learner."""
        before, last = history[: self._last_batch_offset], history[self._last_batch_offset :]
        if not any(trial.origin == "tpe" for trial in last):
            return False
        margin = CONFIG.min_batch_improvement * self.evaluator.estimate_standard_error()
        has_better_candidate = _find_max_objective(last) > _find_max_objective(before) + margin
        has_better_learner = _find_min_loss(last) < (1 - CONFIG.min_loss_improvement) * _find_min_loss(before)
        return not (has_better_candidate or has_better_learner)

    def _create_trial(self, point: Point, origin: str, history: list[Trial]) -> Trial:
        """Create the trial at a point of the space. `propose_batch` sets its number."""
        learner, members = self.space.decode_learner(point), [self.space.drop_repair(point)]
        trial = Trial(
            0,
            origin,
            point,
            learner.name,
            learner.hyperparameters,
            members,
            fixed_weights=[1.0],
            stage=self.stage,
        )
        return self._add_repair(trial, point, history)

    def _derive_trial(self, source: Trial, repair: str, history: list[Trial], **levels: float) -> Trial:
        """Create a trial of a finished trial's learner, or average, under another repair."""
        point = self.space.replace_repair(source.members[0], repair, **levels)
        trial = Trial(
            number=0,
            origin="steered",
            point=point if len(source.members) == 1 else None,
            learner=source.learner,
            hyperparameters=source.hyperparameters,
            members=list(compress(source.members, source.weights)),
            fixed_weights=list(filter(None, source.weights)),
            stage=self.stage,
        )
        return self._add_repair(trial, point, history)

    def _add_repair(self, trial: Trial, point: Point, history: list[Trial]) -> Trial:
        """Set the repair at `point` on a new trial, with the further fields that it requires."""
        trial.repair, trial.levels = self.space.decode_repair(point)
        best = find_best_unrepaired(history)
        if trial.repair == "parity":  # the first learner with probabilities, by default the linear one
            starts = map(self.space.drop_repair, self.space.start_points)
            supported = (start for start in starts if "parity" in self.space.list_supported_repairs(start))
            trial.group_learner = next(supported, trial.members[0])
        elif trial.repair == "relabel":
            members, weights = (trial.members, [1.0]) if best is None else (best.members, best.weights)
            trial.teacher = LearnerAverage(
                members=list(compress(members, weights)),
                weights=list(filter(None, weights)),
                parameter_overrides=[],
            )
        elif best is not None and is_resampling(trial.repair) and trial.levels["bias_repair_level"] > 1:
            trial.group_shift = self._compute_group_shift(best)
        return trial

    def _compute_group_shift(self, unrepaired: Trial) -> dict[str, float] | None:
        """Scale the groups' deficits to a maximum of 1."""
        deficits, counts = np.array(unrepaired.log_odds_deficits), self.evaluator.counts
        if not deficits.any():
            return None
        shifts = zip(counts.groups.names, (deficits / deficits.max()).round(3).tolist(), strict=True)
        undisclosable = counts.list_undisclosable_groups()
        return {name: shift for name, shift in shifts if shift and name not in undisclosable}

    def _propose_average(self, history: list[Trial]) -> list[Trial]:
        """Propose the average of each learner's best trial. With one learner, propose that one unrepaired."""
        singles = sorted(_filter_single_learners(history), key=lambda trial: trial.log_loss or 0)
        best_by_learner = {trial.learner: trial for trial in reversed(singles) if trial.learner != "Average"}
        with_probabilities = [
            trial
            for trial in best_by_learner.values()
            if self.space.decode_learner(trial.members[0]).supports_repair("parity")
        ]
        sources = sorted(with_probabilities, key=lambda trial: trial.log_loss or 0)[:_MAX_AVERAGE_SIZE]
        if len(sources) < 2:
            return [self._derive_trial(trial, "none", history) for trial in singles[:1]]
        sources.sort(key=lambda trial: trial.number)
        hyperparameters = {"members": " + ".join(trial.learner for trial in sources)}
        members = [trial.members[0] for trial in sources]
        return [Trial(0, "average", None, "Average", hyperparameters, members, stage=self.stage)]

    def _propose_parity(self, history: list[Trial]) -> list[Trial]:
        """Propose a parity rule on the best learner that supports one."""
        if "parity" not in self.space.repairs:
            return []
        eligible = [trial for trial in history if trial.is_eligible]
        source = find_best_unrepaired(
            [trial for trial in eligible if "parity" in self.space.list_supported_repairs(*trial.members)]
        )
        return [] if source is None else [self._derive_trial(source, "parity", history)]

    def _propose_relabeling(self, best: Trial, history: list[Trial], capacity: int) -> list[Trial]:
        """Propose a student of `best`, with benefits that are solved for the objective.

        The student is the first learner, by default the linear one. If that was pruned or failed, it is the
        teacher's other member with the largest weight.
        """
        if "relabel" not in self.space.repairs:
            return []
        unrepaired = [trial for trial in history if trial.is_eligible and trial.repair == "none"]
        singles = [trial for trial in unrepaired if trial.point is not None]
        by_weight = sorted(zip(best.weights, best.members, strict=True), key=lambda entry: -entry[0])
        members = [trial for _, member in by_weight for trial in singles if trial.members == [member]]
        fallback = next((trial for trial in members if trial.learner != singles[0].learner), None)

        def create_student(source: Trial, has_fallback: bool) -> Trial:
            return replace(
                self._derive_trial(source, "relabel", history), levels={}, has_fallback=has_fallback
            )

        first = create_student(singles[0], has_fallback=fallback is not None and capacity > 1)
        has_failed = any(trial.key == first.key and not trial.is_eligible for trial in history)
        return [create_student(fallback, has_fallback=False) if has_failed and fallback else first]

    def _propose_drops(self, best: Trial, history: list[Trial]) -> list[Trial]:
        """Propose one learner without each proxy: the first, by default the fastest, unless it is worse."""
        singles = [trial for trial in _filter_single_learners(history) if trial.origin == "start"]
        min_performance = (
            max(best.candidates["expected_performance"]) - self.evaluator.estimate_standard_error()
        )
        adequate = (
            trial for trial in singles if max(trial.candidates["expected_performance"]) >= min_performance
        )
        source = self._derive_trial(next(adequate, find_best_unrepaired(singles) or best), "none", history)
        return [replace(source, point=None, repair=DROP, drop_features=[name]) for name in self.proxies]

    def _should_resample(self, history: list[Trial]) -> bool:
        """Resampling is slower and less accurate than relabeling, so by default it is only the fallback."""
        has_failed = any(trial.repair == "relabel" and trial.status in (FAILED, TIMEOUT) for trial in history)
        return self.max_evals is not None or "relabel" not in self.space.repairs or has_failed

    def _propose_resampling(self, best: Trial, history: list[Trial]) -> list[Trial]:
        """Propose a resampling repair of the best learner at the next bias level, if one is worth trying.

        Next to a parity rule it is only an alternative, so without `max_evals` it then uses the first
        learner, by default the fastest.
        """
        if not self._should_resample(history):
            return []
        source = best
        if self.max_evals is None and "parity" in self.space.list_supported_repairs(*best.members):
            source = next(trial for trial in history if trial.is_eligible and trial.repair == "none")
        supported = self.space.list_supported_repairs(*source.members)
        repair = next((name for name in list_resampling_repairs() if name in supported), None)
        configuration = "steered", repair, list(compress(source.members, source.weights))
        previous = [
            trial for trial in history if (trial.origin, trial.repair, trial.members) == configuration
        ]
        if repair is None or not all(trial.is_eligible for trial in previous):
            return []
        if (level := self._find_next_bias_level(source, previous)) is None:
            return []
        levels = {"imbalance_repair_level": 1, "bias_repair_level": round(level, 2)}
        return [self._derive_trial(source, repair, history, **levels)]

    def _find_next_bias_level(self, unrepaired: Trial, repaired: list[Trial]) -> float | None:
        """Take one step of the secant method, since TPE would miss the narrow range of fair levels."""
        deficits, min_fairness = np.array(unrepaired.log_odds_deficits), self.evaluator.goal.min_fairness

        def compute_slack(trial: Trial) -> float:
            fairness, bound = trial.unconstrained_fairness
            # Without a constraint, the target is three quarters of the way to perfect fairness.
            slack = (
                bound - min_fairness
                if self.objective.requires_fairness
                else fairness - (3 + min_fairness) / 4
            )
            # If other groups have the deficits now, the level was too high.
            current = np.array(trial.log_odds_deficits)
            norms = np.linalg.norm(deficits) * np.linalg.norm(current)
            return slack + 2 * (1 - fairness) if current.any() and deficits @ current < 0.5 * norms else slack

        if compute_slack(unrepaired) >= 0:
            return None
        if not repaired:
            return 1 + _INITIAL_LEVEL_PER_LOG_ODDS * float(deficits.max())
        samples = [(trial.levels["bias_repair_level"], compute_slack(trial)) for trial in repaired]
        samples = sorted([(0, compute_slack(unrepaired)), *samples])
        # The secant passes through the first sufficient level, or else the highest, and the one before it.
        index = next((index for index, (_, slack) in enumerate(samples) if slack >= 0), len(samples) - 1)
        (low, low_slack), (high, high_slack) = samples[index - 1], samples[index]
        if high_slack <= low_slack:
            return None
        level = min(low + (high - low) * low_slack / (low_slack - high_slack), high + _MAX_LEVEL_STEP)
        return None if min(abs(level - tried) for tried, _ in samples) < _MIN_LEVEL_STEP else float(level)

    def _propose_with_tpe(self, history: list[Trial], batch: list[Trial]) -> Iterator[Trial]:
        space = self.space
        observed = [
            replace(trial, point=space.replace_repair(trial.point, trial.repair, **trial.solved_levels))
            if trial.point is not None and trial.solved_levels
            else trial
            for trial in history
        ]
        for attempt in range(2 * _BATCH_SIZE):
            rng = np.random.default_rng([self.seed, len(history), attempt])
            # The pending batch counts as failed, so that TPE does not propose one point repeatedly.
            point = _suggest_point(space.domain, observed + batch, rng)
            supported = space.list_supported_repairs(point)
            if not self._should_resample(history):
                supported = [repair for repair in supported if not is_resampling(repair)]
            if not supported:
                continue
            if space.decode_repair(point)[0] not in supported:
                max_bias_level = 3 if any(map(is_resampling, supported)) else 1
                levels = {
                    "imbalance_repair_level": rng.uniform(),
                    "bias_repair_level": rng.uniform(0, max_bias_level),
                }
                point = space.replace_repair(point, supported[rng.integers(len(supported))], **levels)
            yield self._create_trial(point, "tpe", history)


def _suggest_point(domain: Domain, trials: list[Trial], rng: np.random.Generator) -> Point:
    """Ask Hyperopt's TPE for a point. Trials without a result count as the worst."""
    observations = [(trial, trial.point) for trial in trials if trial.point is not None]
    worst = min((trial.best_objective for trial, _ in observations if trial.is_eligible), default=0) - 1
    history = Trials()
    for index, (trial, point) in enumerate(observations):
        values = {label: [point[label]] if label in point else [] for label in domain.params}
        indices = {label: [index] * len(value) for label, value in values.items()}
        misc = {"tid": index, "cmd": domain.cmd, "workdir": None, "idxs": indices, "vals": values}
        result = {"status": "ok", "loss": -(trial.best_objective if trial.is_eligible else worst)}
        (document,) = history.new_trial_docs([index], [None], [result], [misc])
        history.insert_trial_doc(document | {"state": JOB_STATE_DONE})
    history.refresh()
    seed = int(rng.integers(2**31 - 1))
    (document,) = tpe.suggest([len(history)], domain, history, seed, n_startup_jobs=_TPE_RANDOM_TRIAL_COUNT)
    return {label: convert_to_builtin(value) for label, value in spec_from_misc(document["misc"]).items()}


def _find_max_objective(trials: list[Trial]) -> float:
    return max((trial.best_objective for trial in trials if trial.is_eligible), default=-np.inf)


def _find_min_loss(trials: list[Trial]) -> float:
    """Averages are excluded, since they would mask a new learner that could improve them."""
    return min((trial.log_loss or 0 for trial in _filter_single_learners(trials)), default=np.inf)


def _filter_single_learners(trials: list[Trial]) -> list[Trial]:
    return [
        trial
        for trial in trials
        if trial.is_eligible and trial.uses_original_rows and len(trial.members) == 1
    ]
