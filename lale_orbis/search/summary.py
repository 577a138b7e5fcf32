"""Describes a fitted search in a few sentences."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from html import escape

import pandas as pd

from ..classifiers.columns import describe_hidden_columns
from ..decisions.incumbent import PairedComparison
from ..fairness.verdict import INCONCLUSIVE, MET, Verdict
from ..utils.validation import format_values
from .trials import OK

_MAX_LISTED_GROUP_COUNT, _MIN_REPORTED_LOSS = 12, 0.01
_HTML_ROLES = ["winner", "unmitigated", "without_parity"]
_HTML_COLUMNS = ["learner", "repair", "performance", "fairness", "bound", "favorable_rate", "verdict"]
_STATUS_PHRASES = {
    MET: "shown for every group that is large enough",
    INCONCLUSIVE: "neither shown nor refuted",
}
_STOP_PHRASES = {
    "no_gain": "; ended when Hyperopt's last trials gained nothing",
    "already_fair": "; ended since the model is fair without repair",
    "nothing_left": "; ended with nothing left to try",
    "max_time": "; stopped early (max_time)",
    "interrupted": "; stopped early (interrupted)",
}


@dataclass(frozen=True)
class MonotoneConflict:
    """Monotone `columns` that the rows contradict, and a learner's performance with and without them."""

    columns: list[Hashable]
    learner: str
    constrained_performance: float
    unconstrained_performance: float | None


@dataclass(frozen=True, eq=False)
class SearchSummary:
    """The facts that `OrbisSearch.summary` and the report describe.

    Attributes
    ----------
    best : Series
        The winner's row of the frontier.
    comparison : PairedComparison or None
        The winner against the reference model: the incumbent, or else the unmitigated model.
    is_reference_measurable : bool
        Whether enough rows that the reference model rejects have an outcome to measure its performance.
    """

    verdict: Verdict
    best: pd.Series
    repair_description: str
    by_group: pd.DataFrame | None
    trials: pd.DataFrame
    stop_reason: str
    hidden_features: dict
    kept_features: dict
    duplicate_count: int
    person_note: str
    comparison: PairedComparison | None
    reference_name: str
    is_reference_measurable: bool
    alternative_found: bool | None
    max_loss: float
    is_weighted: bool
    reads_protected: bool
    monotone_conflict: MonotoneConflict | None

    def list_sentences(self) -> list[str]:
        return [
            self.describe_verdict(),
            *self._describe_winner(),
            *self._describe_group_rates(),
            *self.describe_reference(),
            *describe_hidden_columns(self.hidden_features, self.kept_features),
            *self.describe_monotone_conflict(),
            *self._list_caveats(),
            *self.verdict.list_notes(),
        ]

    def render_html(self, frontier: pd.DataFrame) -> str:
        """Render the sentences, and the candidates that have a role, for a notebook."""
        rows = {role: frontier.loc[frontier[role], _HTML_COLUMNS] for role in _HTML_ROLES}
        table = pd.concat(rows).to_html(float_format="{:.3f}".format)
        paragraphs = "".join(f"<p>{escape(sentence)}</p>" for sentence in self.list_sentences())
        return f'<div class="tex2jax_ignore mathjax_ignore">{paragraphs}{table}</div>'

    def describe_verdict(self) -> str:
        verdict, best, goal = self.verdict, self.best, self.verdict.goal
        phrase = _STATUS_PHRASES.get(verdict.status, "not reached by a useful model")
        opening = (
            f"Verdict: {verdict.status}; {goal.requirement} is {phrase}. "
            f"The winner selects {best.favorable_rate:.1%} of the rows, and gives up "
            f"{max(best.given_up, 0):.3f} of {goal.performance.inline_title} against the unmitigated model."
        )
        evidence = [] if verdict.status == MET else [verdict.describe_evidence()]
        return " ".join([opening, *evidence, *verdict.list_limitations()])

    def _describe_winner(self) -> list[str]:
        best, goal = self.best, self.verdict.goal
        status_counts = self.trials.status.value_counts().drop(OK, errors="ignore")
        unfinished = "".join(f", {count} {status}" for status, count in status_counts.items())
        return [
            f"Winner: {best.learner} with {self.repair_description}.",
            f"Out of fold: {goal.performance.inline_title} {best.performance:.3f}; "
            f"{goal.constraint.format_estimate(best.fairness, best.bound)} with "
            f"{goal.confidence * 100:g}% confidence; favorable rate {best.favorable_rate:.1%}.",
            f"Trials: {len(self.trials)}{unfinished}{_STOP_PHRASES.get(self.stop_reason, '')}.",
        ]

    def _describe_group_rates(self) -> list[str]:
        if self.by_group is None:
            return []
        rates = self.by_group.assign(change=self.by_group.model_rate - self.by_group.unmitigated_rate)
        largest = rates.nlargest(_MAX_LISTED_GROUP_COUNT, "rows").sort_index()
        listed = "; ".join(
            f"{row.group} {row.unmitigated_rate:.1%} to {row.model_rate:.1%}" for row in largest.itertuples()
        )
        remainder = " (by_group_ has the smaller groups)" if len(largest) < len(rates) else ""
        sentences = [f"Favorable rates, from the unmitigated model to the winner: {listed}{remainder}."]
        if len(losses := rates[rates.change < -_MIN_REPORTED_LOSS].sort_values("change")):
            sentences.append(
                f"These groups lose: {format_values(losses.group, _MAX_LISTED_GROUP_COUNT)}. "
                f"The largest loss is {-100 * losses.change.iloc[0]:.1f} points."
            )
        return sentences

    def describe_reference(self) -> list[str]:
        """Say whether an alternative was found, if one was sought, and compare with the reference model."""
        if self.comparison is None:
            return []
        name, is_measurable = self.reference_name, self.is_reference_measurable
        sentences = describe_paired_comparison(self.verdict, self.comparison, name, is_measurable)
        if self.alternative_found is None:
            return sentences
        tolerance = (
            f"within {self.max_loss:g} of the {name if is_measurable else 'unmitigated model'}'s "
            f"{self.verdict.goal.performance.inline_title}"
        )
        if self.alternative_found:
            return [f"This is the fairest alternative that was found {tolerance}.", *sentences]
        learners, repairs = (", ".join(self.trials[column].unique()) for column in ("learner", "repair"))
        return [
            f"No alternative was found that is clearly fairer than the {name} and {tolerance}. Tried: "
            f"{len(self.trials)} trials of {learners}, with the repairs {repairs}, each at many thresholds.",
            *sentences,
        ]

    def describe_monotone_conflict(self) -> list[str]:
        if (conflict := self.monotone_conflict) is None:
            return []
        sentences = [
            f"The rows contradict the monotone direction of {', '.join(map(repr, conflict.columns))}."
        ]
        constrained, unconstrained = conflict.constrained_performance, conflict.unconstrained_performance
        if unconstrained is not None:
            sentences.append(
                f"That constraint costs {max(unconstrained - constrained, 0):.3f} of "
                f"{self.verdict.goal.performance.inline_title}: without repair, {conflict.learner} reaches "
                f"{constrained:.3f} with it and {unconstrained:.3f} without it."
            )
        return sentences

    def _list_caveats(self) -> list[str]:
        sentences = [self.person_note]
        if self.is_weighted:
            sentences.append("All rates and scores are weighted by sample_weight.")
        if self.verdict.selection_counts.costs is not None and self.best.repair == "relabel":
            sentences.append(
                "The unmitigated model has one threshold for all rows, while the winner also learned each "
                "row's costs. So their difference understates what fairness costs."
            )
        if self.duplicate_count:
            sentences.append(
                f"{self.duplicate_count:,} rows are duplicates, and count as no further evidence."
            )
        if self.best.repair == "relabel":
            columns = "the protected columns" if self.reads_protected else "no protected column"
            sentences.append(f"The model is one learner, which reads {columns}.")
        return list(filter(None, [*sentences, describe_repair_caveat(self.best.repair)]))


def describe_repair_caveat(repair: str) -> str:
    """Return how a winner with this `repair` uses the groups, or "" if that needs no caveat."""
    return {
        "parity": "The parity rule estimates group membership from the other columns. "
        "If that is not allowed, leave 'parity' out of the repairs.",
        "relabel": "The model was trained on labels that were relabeled with knowledge of the groups. "
        "It holds no model of the group, but it still leans on columns that correlate with the groups.",
    }.get(repair, "")


def describe_paired_comparison(
    verdict: Verdict, comparison: PairedComparison, reference_name: str, is_reference_measurable: bool
) -> list[str]:
    """Describe the winner's fairness and performance against those of a reference model."""
    goal = verdict.goal

    def format_difference(name: str, title: str, convert: Callable[[float], float] = float) -> str:
        row = comparison.measures.loc[name]
        low, high = sorted(convert(limit) - convert(0) for limit in (row.low, row.high))
        values = f"{convert(row.model):.3f} against {convert(row.incumbent):.3f}"
        return f"{title} {values} (difference {low:+.3f} to {high:+.3f})"

    fairness = format_difference(
        "fairness", f"worst {goal.constraint.measure_name}", goal.constraint.to_measure
    )
    unlabeled = (
        f"those whom only the new model selects, {comparison.unlabeled_share:.0%} have no known outcome"
    )
    if is_reference_measurable:
        accuracy = format_difference("performance", goal.performance.inline_title)
    elif comparison.is_precision_comparable:
        accuracy = format_difference("precision", "precision")
    else:
        return [
            f"Beside the {reference_name}, with a paired 95% interval: {fairness}.",
            f"Which of the two is more accurate cannot be told: of {unlabeled}. Every figure of accuracy "
            "here is about people who were selected before, so expect a lower precision in use.",
        ]
    sentences = [f"Beside the {reference_name}, with paired 95% intervals: {fairness}; {accuracy}."]
    if not comparison.is_precision_comparable:
        sentences.append(f"Of {unlabeled}, so the comparison of accuracy says little about them.")
    return sentences
