"""The held-out results of a fitted search, from which its summary, page and JSON are made."""

from copy import copy
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from importlib.metadata import version
from platform import python_version
from typing import Any

import numpy as np
import pandas as pd

from .. import __version__
from ..auditing.result import Audit
from ..auditing.score_outcomes import compute_bin_edges, compute_calibration_table
from ..checks import ColumnAssociation, ColumnChecks
from ..checks.associations import drop_protected_columns, find_proxy_features
from ..classifiers.base import FairClassifier
from ..decisions.evaluator import CandidateEvaluator
from ..decisions.incumbent import PairedComparison, compare_with_incumbent
from ..decisions.policy import revise_fair_shares
from ..fairness.counts import KNOWN_OUTCOMES
from ..fairness.eligibility import build_rule_table
from ..fairness.goal import Goal
from ..fairness.validation import build_period_table, check_latest_rows, pool_verdict
from ..fairness.verdict import MET, Verdict, compute_verdict
from ..groups import MIN_DISCLOSURE_COUNT, Groups
from ..groups.folds import encode_times, format_time_range
from ..search.estimator import OrbisSearch
from ..utils.columns import hash_table
from . import score_metrics
from .splitting import HeldOutRows

_LIBRARIES = ["lale", "hyperopt", "scikit-learn", "lightgbm", "numpy", "pandas"]
_ONE_SIDED_CONFIDENCE = 0.975
# If the incumbent selected more than this fraction of the labeled rows, its errors are unobserved.
_MAX_LABELED_SELECTION_RATE = 0.98
_MAX_PERIODS, _MIN_PERIOD_SIZE = 6, 500
_MIN_EXPLAINED_ROWS, _MAX_EXPLAINED_CELLS = 300, 100_000
_MIN_RATE_LOSS = 0.01


@dataclass(frozen=True, repr=False, eq=False)
class SearchResults:
    """A fitted search with its training and held-out rows. Each result is computed on first access.

    Dictionaries by model have the key "winner" and, if the search has such a model, "unmitigated".
    """

    search: OrbisSearch
    train: tuple[pd.DataFrame, pd.Series]
    held_out: HeldOutRows
    checks: ColumnChecks | None

    @property
    def test(self) -> tuple[pd.DataFrame, pd.Series]:
        """The held-out features and labels."""
        return self.held_out.X, self.held_out.y

    @property
    def goal(self) -> Goal:
        """The search's constraint and performance measure."""
        return self.search.cross_validated_.goal

    @property
    def models(self) -> dict[str, Any]:
        """The fitted classifiers."""
        models = {"unmitigated": self.search.unmitigated_estimator_, "winner": self.search.best_estimator_}
        return {role: model for role, model in models.items() if model is not None}

    @cached_property
    def _predictions(self) -> dict[str, tuple[np.ndarray, np.ndarray | None, np.ndarray]]:
        return {role: model.predict_all(self.held_out.X) for role, model in self.models.items()}

    @property
    def _scores(self) -> dict[str, np.ndarray]:
        return {role: scores for role, (_, _, scores) in self._predictions.items()}

    @property
    def _decisions(self) -> np.ndarray:
        return self._scores["winner"] > 0

    @cached_property
    def audits(self) -> dict[str, Audit]:
        """Each model's audit on the held-out rows alone, with 95% intervals."""
        audits, has_outcomes = {}, bool(self.held_out.y.notna().any())
        for role, scores in self._scores.items():
            verdict = compute_verdict(self.goal, self.held_out.population.count_selected(scores > 0))
            audits[role] = Audit(verdict.with_confidence(_ONE_SIDED_CONFIDENCE), has_outcomes)
        return audits

    @cached_property
    def joined(self) -> Verdict:
        """The winner's verdict and its evidence, from the cross-validated and the held-out rows together."""
        is_next_period = self.search.by_period_ is not None or self.held_out.times is not None
        held_out_counts = self.audits["winner"].evidence.selection_counts
        pooled = pool_verdict(self.search.cross_validated_, held_out_counts, is_next_period=is_next_period)
        if pooled.status != MET or is_next_period:
            return pooled
        return replace(pooled, inconclusive_reason=self._check_latest_rows())

    def _check_latest_rows(self) -> str:
        return check_latest_rows(self.goal, self.held_out.population, self._decisions, self.held_out.X)

    @property
    def verdict(self) -> str:
        """The status of `joined`: "met", "not met" or "inconclusive"."""
        return self.joined.status

    @cached_property
    def model(self) -> FairClassifier:
        """A copy of the winner for deployment, whose `verdict_` is this `verdict`."""
        model = copy(self.search.best_estimator_)
        model.verdict_ = self.verdict
        model.fair_shares_ = revise_fair_shares(model.fair_shares_, self.search.cross_validated_, self.joined)
        return model

    @property
    def performance(self) -> dict[str, float]:
        """Each model's held-out value of the measure that the search maximized."""
        compute_score = self.goal.performance.compute_score
        return {
            role: float(compute_score(result.evidence.selection_counts)) if result.has_outcomes else np.nan
            for role, result in self.audits.items()
        }

    @cached_property
    def costs(self) -> dict[str, dict[str, float]]:
        """With row costs, the "total" cost of each model's wrong decisions, and the cost "per_row".

        The "incumbent" is included if its errors are observed. Its decisions count as given.
        """
        population = replace(self.held_out.population, rule_failures=None)
        decisions = {role: scores > 0 for role, scores in self._scores.items()}
        if self.held_out.incumbent is not None and self.is_reference_measurable:
            decisions["incumbent"] = self.held_out.incumbent
        if population.costs is None or not (weight := population.counts.weight[:, KNOWN_OUTCOMES].sum()):
            return {}
        totals = {role: float(population.count_selected(mask).total_cost) for role, mask in decisions.items()}
        return {role: {"total": total, "per_row": total / weight} for role, total in totals.items()}

    @cached_property
    def by_group(self) -> pd.DataFrame:
        """Each group's held-out `unmitigated_rate` and `model_rate`. It `loses` if that falls by a point."""
        groups = self.audits["winner"].disclosed_groups.query("kind != 'corner'")
        before = (
            self.audits["unmitigated"].by_group.favorable_rate if "unmitigated" in self.audits else np.nan
        )
        table = groups[["kind", "group", "rows"]].assign(
            unmitigated_rate=before, model_rate=groups.favorable_rate
        )
        table["change"] = table.model_rate - table.unmitigated_rate
        return table.assign(loses=table.change <= -_MIN_RATE_LOSS)

    @cached_property
    def rules(self) -> pd.DataFrame:
        """The held-out pass rate and impact ratio of each eligibility rule, and of all together."""
        descriptions = [rule.describe() for rule in self.search.policy_.eligibility]
        return build_rule_table(self.goal, self.held_out.population, descriptions)

    @property
    def selection_rate(self) -> float:
        """The fraction of held-out rows that the winner selects."""
        return self.audits["winner"].overall["favorable_rate"]

    @property
    def given_up(self) -> float:
        """The performance lost against the unmitigated model: held out if possible, else cross-validated."""
        loss = self.performance.get("unmitigated", np.nan) - self.performance["winner"]
        return max(float(self.search.best_.given_up if np.isnan(loss) else loss), 0.0)

    @property
    def estimates_group_membership(self) -> bool:
        """Whether the winner estimates a person's group when it decides."""
        return bool(self.search.best_.repair == "parity")

    @cached_property
    def ranking(self) -> dict[str, dict[str, float]]:
        """Each model's "auc" and "ks", and its "precision" and "lift" at its own selection rate."""
        population, scores = self.held_out.population, self._scores
        return {role: score_metrics.compute_ranking_metrics(population, scores[role]) for role in scores}

    @cached_property
    def cutoffs(self) -> pd.DataFrame:
        """The selection rate, the worst ratio or gap and the precision at each cut-off of the score."""
        goal = replace(self.goal, confidence=_ONE_SIDED_CONFIDENCE)
        return score_metrics.compute_cutoff_table(goal, self.held_out.population, self._scores["winner"])

    @cached_property
    def calibration(self) -> pd.DataFrame | None:
        """The predicted and observed rate of the favorable outcome by group. Bin 0 is the whole group."""
        if (class_probabilities := self._predictions["winner"][1]) is None:
            return None
        probabilities = class_probabilities[:, self.search.best_estimator_.favorable_classes_].sum(axis=1)
        population = replace(self.held_out.population, rule_failures=None)  # no rule changes a probability
        table = compute_calibration_table(population, probabilities, _ONE_SIDED_CONFIDENCE)
        return table[table.group.isin(self.audits["winner"].disclosed_groups.group)]

    @cached_property
    def wrong_decisions(self) -> dict[str, int | None]:
        """The winner's held-out confusion matrix. A cell of under five persons is None."""
        return score_metrics.compute_confusion_counts(self.held_out.population, self._decisions)

    @cached_property
    def beside(self) -> PairedComparison | None:
        """The winner against the incumbent: held out if it was given for those rows, else cross-validated.

        A fraction that gains or loses is NaN if it is under five persons.
        """
        comparison, evidence = self.search.beside_incumbent_, self.search.cross_validated_
        if self.held_out.incumbent is not None:
            evaluator = CandidateEvaluator(self.goal, self.held_out.population)
            comparison = compare_with_incumbent(evaluator, self.held_out.incumbent, self._decisions)
            evidence = self.audits["winner"].evidence
        if comparison is None:
            return None
        return replace(comparison, by_group=_suppress_small_counts(comparison.by_group, evidence))

    @property
    def reference_name(self) -> str:
        """The name of the model that `beside` compares the winner with."""
        return "incumbent" if self.held_out.incumbent is not None else self.search.summary_.reference_name

    @property
    def is_reference_measurable(self) -> bool:
        """False if only the rows that the reference model selected have an outcome."""
        if (decisions := self.held_out.incumbent) is None:
            return self.search.summary_.is_reference_measurable
        return bool(decisions[self.held_out.y.notna().to_numpy()].mean() <= _MAX_LABELED_SELECTION_RATE)

    @property
    def precision_is_comparable(self) -> bool:
        """Whether the observed outcomes permit comparing the precision of the two models in `beside`."""
        return self.beside is not None and (
            self.is_reference_measurable or self.beside.is_precision_comparable
        )

    @cached_property
    def by_period(self) -> pd.DataFrame | None:
        """The winner's results in each cross-validated period, then in each `held_out` period."""
        search_periods, times = self.search.by_period_, self.held_out.times
        if search_periods is None and times is None:
            return None
        population, decisions = self.held_out.population, self._decisions
        period_rows = {"held-out rows": np.arange(len(decisions))}
        if times is not None:
            codes = encode_times(times)
            edges = compute_bin_edges(codes, population.people, _MAX_PERIODS, _MIN_PERIOD_SIZE)
            bin_indices = np.searchsorted(edges, codes)
            bin_rows = [np.flatnonzero(bin_indices == index) for index in range(len(edges) + 1)]
            period_rows = {format_time_range(times.iloc[rows]): rows for rows in bin_rows}
        verdicts = {
            name: compute_verdict(self.goal, population.take(rows).count_selected(decisions[rows]))
            for name, rows in period_rows.items()
        }
        tables = [] if search_periods is None else [search_periods.assign(held_out=False)]
        table = pd.concat([*tables, build_period_table(verdicts).assign(held_out=True)], ignore_index=True)
        return table[table.rows >= MIN_DISCLOSURE_COUNT]

    @cached_property
    def explanations(self) -> score_metrics.GroupExplanations:
        """The most frequent adverse reasons by group, and the columns that drive the disparity."""
        search, population = self.search, self.held_out.population
        # Other learners need hundreds of predictions to explain one row.
        is_exact = search.estimator is None or search.best_.learner in ("Logistic", "LinearSVM", "Boosting")
        row_count = (
            min(_MAX_EXPLAINED_CELLS // len(search.features_), score_metrics.MAX_SAMPLE_ROWS)
            if is_exact
            else 0
        )
        rows = np.random.default_rng(0).permutation(np.flatnonzero(population.row_weights > 0))
        rows = np.sort(rows[: max(row_count, _MIN_EXPLAINED_ROWS)])
        contributions, evidence = (
            search.contributions(self.held_out.X.iloc[rows]),
            self.audits["winner"].evidence,
        )
        return score_metrics.explain_groups(
            contributions, population.take(rows), self._decisions[rows], evidence
        )

    @cached_property
    def reliance(self) -> pd.Series:
        """The fraction of held-out decisions that change when each column is permuted, largest first."""
        return score_metrics.compute_reliance(self.search.best_estimator_, self.held_out.X)

    @cached_property
    def proxies(self) -> dict[str, list[ColumnAssociation]]:
        """For each protected attribute, the model's features that best predict the group."""
        features, X = set(self.search.best_estimator_.learner_features_), self.train[0]
        if self.checks and all(
            proxy.column in features for proxies in self.checks.proxies.values() for proxy in proxies
        ):
            return self.checks.proxies
        groups = Groups.of(X, self.search.protected_attributes)
        unprotected = drop_protected_columns(X, groups)
        return find_proxy_features(unprotected.loc[:, unprotected.columns.isin(features)], groups)

    @property
    def monotone(self) -> dict[Any, int]:
        """The monotonic constraints by feature name: 1 for non-decreasing, -1 for non-increasing."""
        names, constraints = self.train[0].columns, self.search.monotonic_cst or {}
        signs = {key if key in names else names[key]: sign for key, sign in constraints.items()}
        return {name: int(sign) for name, sign in signs.items() if sign and name in self.search.features_}

    @cached_property
    def sizes(self) -> pd.DataFrame:
        """The training rows of each group and class before and after the repair, without tiny groups."""
        for model in reversed(self.models.values()):
            if hasattr(model, "sizes_"):
                return model.sizes_[~model.sizes_.index.get_level_values("group").isin(model.small_groups_)]
        return pd.DataFrame(columns=["group", "class", "old", "new"]).set_index(["group", "class"])

    @cached_property
    def provenance(self) -> dict[str, Any]:
        """The date, the row counts, a hash of the training rows, the seed and the library versions."""
        seed, (X, y) = self.search.random_state, self.train
        return {
            "date": date.today().isoformat(),
            "training_rows": len(y),
            "held_out_rows": len(self.held_out.y),
            "training_sha256": hash_table(X.assign(**{"": y.to_numpy()})),
            "seed": seed if isinstance(seed, int) else None,
            "versions": {"lale-orbis": __version__, "python": python_version()}
            | {name: version(name) for name in _LIBRARIES},
        }


def _suppress_small_counts(by_group: pd.DataFrame, evidence: Verdict) -> pd.DataFrame:
    """Drop the groups, and mask the gains and losses, that describe under five persons."""
    group_sizes = {
        group: person_count
        for comparison in evidence.comparisons
        for group, person_count in zip(comparison.partition.sides, comparison.people, strict=True)
    }
    person_counts, changes = by_group.group.map(group_sizes), by_group[["gain", "lose"]]
    is_small = (changes > 0) & (changes.mul(person_counts, axis=0).round(6) < MIN_DISCLOSURE_COUNT)
    return by_group.assign(**changes.mask(is_small))[person_counts >= MIN_DISCLOSURE_COUNT]
