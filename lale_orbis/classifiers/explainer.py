"""Attribute a classifier's score, including its decision rule, to the columns that it reads."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.exceptions import NotFittedError

from ..decisions.policy import DecisionPolicy
from ..decisions.rules import ParityRule, Rule, Threshold
from ..explanations.attributions import (
    Attributions,
    estimate_combined_attributions,
    estimate_permutation_attributions,
    sum_sequentially,
    zero_rounding_errors,
)
from ..explanations.background import BackgroundDistribution
from ..explanations.exact import NoExactMethodError, explain_steps
from ..explanations.reasons import DIRECTIONS, UNORDERED, DirectionFinder, ReasonCodes, find_rule_directions
from ..fairness.counts import INELIGIBLE_SCORE
from ..groups.matching import is_range
from ..learners import UnfamiliarValuesWarning
from ..utils.errors import suppress_warnings
from .score_models import (
    JointModel,
    ModelInput,
    OutcomeAndGroupModel,
    OutcomeModel,
    PrefitModel,
    ScoreModel,
    drop_columns,
    get_steps,
)

_BACKGROUND_ROW_COUNT = 24
_BENCHMARK_CANDIDATE_COUNT, _BENCHMARK_ROW_COUNT = 2048, 64
_BATCH_CELL_COUNT, _MIN_BATCH_SIZE = 2**18, 4096
# An exact method whose attributions miss the score by more than this does not apply to the learner.
_MAX_ADDITIVITY_ERROR = 1e-3

type _Link = Callable[[np.ndarray], np.ndarray]


@dataclass
class Explainer:
    """Compute contributions by an exact method where one applies, and otherwise by permutation sampling.

    `make_input` converts a frame of the columns in `kinds` to the model's input. The frames of the public
    methods have those columns, followed by the ones that only the eligibility rules read.
    """

    model: ScoreModel
    rule: Rule
    kinds: dict
    make_input: Callable[[pd.DataFrame], ModelInput]
    background: BackgroundDistribution | None
    policy: DecisionPolicy

    def __post_init__(self) -> None:
        self.names = list(self.kinds)

    def compute_contributions(self, frame: pd.DataFrame) -> pd.DataFrame:
        """The columns of a row's failed rules share the difference between its score and the learner's."""
        scores, values = self._compute_scores(frame), np.zeros(frame.shape)
        for rows in self._split_batches(np.arange(len(frame))):
            attributions = self._compute_attributions(frame[self.names].take(rows))
            values[rows, : len(self.names)] = attributions.adjust_to_scores(scores[rows])
        failures = self._list_failures(frame)
        shares = (INELIGIBLE_SCORE - scores[failures.row]) / np.bincount(failures.row)[failures.row]
        values[failures.row, failures.column] += shares
        result = pd.DataFrame(values, index=frame.index, columns=frame.columns, copy=False)
        result.attrs["reference_score"] = float(attributions.base_values[0])
        return result

    def compute_reasons(
        self, frame: pd.DataFrame, top: int, unfavorable: np.ndarray | None, directions: bool, codes: Any
    ) -> pd.DataFrame:
        """Rank the cells that count against each row: its failed rules, then the learner's columns."""
        reason_codes = None if codes is None else ReasonCodes(codes, list(frame.columns))
        scores, cells = self._compute_scores(frame), self._list_failures(frame)
        is_explained = scores <= 0
        if unfavorable is not None:
            # The learner gives no reason against an ineligible row that it scores favorably.
            is_explained = unfavorable & (is_explained | ~np.isin(np.arange(len(frame)), cells.row))
            cells = cells[unfavorable[cells.row]]
        parts = [cells]
        for rows in self._split_batches(np.flatnonzero(is_explained)):
            batch = frame[self.names].take(rows)
            cells = self._list_effects(batch, scores[rows], top if codes is None else None)
            cells = cells if reason_codes is None else reason_codes.drop_irrelevant_cells(cells)
            if self.background is not None and (directions or codes is not None):
                cells["direction"] = self._finder.find_directions(batch, scores[rows], cells)
            parts.append(cells.assign(row=rows[cells.row]))
        cells = pd.concat(parts, ignore_index=True)
        cells = cells.drop_duplicates(["row", "column"]) if len(parts[0]) else cells
        cells = cells if reason_codes is None else reason_codes.merge_cells(cells)
        cells = cells.assign(rank=cells.groupby("row").cumcount())
        cells = cells[cells["rank"] < top]

        fields = {"": np.fromiter(frame.columns, dtype=object)[cells.column]}
        fields |= {"_direction": DIRECTIONS[cells.direction]} if directions else {}
        fields |= {} if reason_codes is None else reason_codes.get_fields(cells)
        table = np.full((len(frame), top, len(fields)), None)
        table[cells.row, cells["rank"]] = np.column_stack(list(fields.values()))
        header = [f"reason_{rank}{suffix}" for rank in range(1, top + 1) for suffix in fields]
        return pd.DataFrame(table.reshape(len(frame), -1), index=frame.index, columns=header, dtype=object)

    def compute_base_value(self) -> float:
        return float(self._compute_attributions(self._background_rows[:1]).base_values[0])

    def _list_failures(self, frame: pd.DataFrame) -> pd.DataFrame:
        """List the cells that fail an eligibility rule, in the format of `_list_effects`."""
        rows, rule_indices = np.nonzero(self.policy.find_failures(frame))
        columns, directions = np.empty((2, len(rows)), dtype=int)
        for index, rule in enumerate(self.policy.eligibility):
            is_rule = rule_indices == index
            columns[is_rule] = frame.columns.get_loc(rule.feature)
            directions[is_rule] = find_rule_directions(frame[rule.feature].take(rows[is_rule]), rule.values)
        cells = pd.DataFrame({"row": rows, "column": columns, "effect": -np.inf, "direction": directions})
        return cells.drop_duplicates(["row", "column"])

    def _list_effects(self, frame: pd.DataFrame, scores: np.ndarray, top: int | None) -> pd.DataFrame:
        """List each row's `top` negative effects in ascending order or, if `top` is None, all nonzero ones.

        If no contribution is negative, the effects are the shortfalls from the mean of favorable rows. A row
        that a quota rejected may have none, and is compared with each column's maximum.
        """
        contributions = self._compute_attributions(frame).adjust_to_scores(scores)
        # If a rule admits one value, any other makes the row ineligible, so that value is never a reason.
        rules = self.policy.eligibility
        constants = {rule.feature for rule in rules if len(rule.values) == 1 and not is_range(rule.values[0])}
        is_variable = np.array([name not in constants for name in self.names])
        effects = zero_rounding_errors(contributions) * is_variable
        for summarize in (np.mean, np.max) if self.background is not None else ():
            if (lacks_reason := effects.min(axis=1) >= 0).any():
                shortfalls = contributions[lacks_reason] - summarize(self._benchmark, axis=0)
                effects[lacks_reason] = zero_rounding_errors(shortfalls) * is_variable
        order = np.argsort(effects, axis=1, kind="stable")[:, :top]
        effects = np.take_along_axis(effects, order, axis=1)
        rows, ranks = np.nonzero(effects if top is None else effects < 0)
        cells = {"row": rows, "column": order[rows, ranks], "effect": effects[rows, ranks]}
        return pd.DataFrame(cells | {"direction": UNORDERED})

    def _get_background(self) -> BackgroundDistribution:
        if self.background is None:
            raise NotFittedError(
                "This model has no background distribution: its file has format 1, and its learner does "
                "not begin with Prepare. Fit it again to get contributions and reasons."
            )
        return self.background

    @cached_property
    def _background_rows(self) -> pd.DataFrame:
        return self._get_background().sample_rows(_BACKGROUND_ROW_COUNT, self.names)

    @cached_property
    def _background_values(self) -> tuple[pd.DataFrame, np.ndarray]:
        return self._get_background().enumerate_values(self.names)

    @cached_property
    def _finder(self) -> DirectionFinder:
        values, kinds = self._background_values[0], list(self.kinds.values())
        return DirectionFinder(self._compute_scores_silently, kinds, values, self._background_rows)

    @cached_property
    def _background_outputs(self) -> np.ndarray:
        return self._attribute_outputs(self.make_input(self._background_rows))[0].contributions

    @cached_property
    def _benchmark(self) -> np.ndarray:
        """Contributions of fixed background rows with a favorable decision, or else the highest scores."""
        candidates = self._get_background().sample_rows(_BENCHMARK_CANDIDATE_COUNT, self.names)
        scores = self._compute_scores_silently(candidates)
        best = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores > 0) or _BENCHMARK_ROW_COUNT]
        rows = best[:: 1 + (len(best) - 1) // _BENCHMARK_ROW_COUNT]
        return self._compute_attributions(candidates.take(rows)).adjust_to_scores(scores[rows])

    @cached_property
    def _is_exact_method_valid(self) -> bool:
        """A supported learner may have an unusual loss. Fixed rows make this check independent of X."""
        if self.background is None:
            return True
        attributions = self._attribute_exactly(self._background_rows)
        totals = attributions.base_values[0] + sum_sequentially(attributions.contributions[0])
        errors = np.abs(totals - self._compute_scores(self._background_rows))
        return bool(np.median(errors) < _MAX_ADDITIVITY_ERROR)  # The median ignores clipped extreme scores.

    def _compute_scores(self, frame: pd.DataFrame) -> np.ndarray:
        return self.rule.score(self.model.predict_output(self.make_input(frame[self.names])).scores)

    # The explained rows have already had their warning, and background rows need none.
    _compute_scores_silently = suppress_warnings(UnfamiliarValuesWarning)(_compute_scores)

    def _split_batches(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        batch_size = max(_BATCH_CELL_COUNT // len(self.names), _MIN_BATCH_SIZE)
        return (rows[start : start + batch_size] for start in range(0, len(rows), batch_size))

    @suppress_warnings(UnfamiliarValuesWarning)
    def _compute_attributions(self, frame: pd.DataFrame) -> Attributions:
        with suppress(NoExactMethodError):
            if self._is_exact_method_valid:
                return self._attribute_exactly(frame)
        return estimate_permutation_attributions(self._compute_scores, frame, self._background_rows)

    def _attribute_exactly(self, frame: pd.DataFrame) -> Attributions:
        outputs, link = self._attribute_outputs(self.make_input(frame))
        if link is None:
            return outputs
        return estimate_combined_attributions(link, outputs, self._background_outputs)

    def _attribute_outputs(self, rows: ModelInput) -> tuple[Attributions, _Link | None]:
        """Attribute the learners' raw outputs. Also return the function from those to the score, if any."""
        model, rule = self.model, self.rule
        if isinstance(rule, Threshold):
            outcome = self._attribute_outcome(model, rows)
            if len(outcome.base_values) == 1:
                return outcome.scale_outputs(1, -rule.threshold), None
            return outcome, lambda outputs: _pool_log_odds(outputs, model) - rule.threshold
        if isinstance(rule, ParityRule) and isinstance(model, JointModel):
            weights = model.cell_shares @ np.ravel(rule.weights)
            by_class = self._attribute_learner(get_steps(model.estimator), rows).expand_classes()
            return by_class, lambda outputs: _average_weights(outputs, weights)[0]
        if isinstance(rule, ParityRule) and isinstance(model, OutcomeAndGroupModel):
            outcome = self._attribute_outcome(model.outcome, rows)
            groups = self._attribute_learner(model.all_group_steps, rows, model.excluded_column_indices)
            link = partial(_compute_parity_score, model, rule)
            return outcome.append_outputs(groups.expand_classes()), link
        raise NoExactMethodError

    def _attribute_outcome(self, model: ScoreModel, rows: ModelInput) -> Attributions:
        """Attribute the favorable class's log-odds or, with more than two classes, one output per class."""
        if isinstance(model, OutcomeModel):
            attributions = self._attribute_learner(get_steps(model.estimator), rows)
        elif isinstance(model, PrefitModel):
            sources = pd.Index(self.names).get_indexer(model.input_columns)
            attributions = self._attribute_steps([model.estimator], model.build_input, sources, rows)
        else:
            raise NoExactMethodError
        is_reversed = len(attributions.base_values) == 1 and not model.favorable[1]
        return attributions.scale_outputs(-1) if is_reversed else attributions

    def _attribute_learner(self, steps: list, rows: ModelInput, excluded: list | None = None) -> Attributions:
        sources = np.delete(np.arange(len(self.names)), excluded or [])
        return self._attribute_steps(steps, lambda rows: drop_columns(rows.features, excluded), sources, rows)

    def _attribute_steps(
        self, steps: list, transform: Callable[[ModelInput], Any], sources: np.ndarray, rows: ModelInput
    ) -> Attributions:
        def get_background() -> tuple[Any, np.ndarray]:
            values, shares = self._background_values
            return transform(self.make_input(values)), shares

        return explain_steps(steps, transform(rows), sources, get_background, len(self.names))


def _compute_parity_score(model: OutcomeAndGroupModel, rule: ParityRule, outputs: np.ndarray) -> np.ndarray:
    """`outputs` has those of the outcome's learner, followed by one for each group class."""
    slope, intercept = map(float, model.platt or (1, 0))
    log_odds = slope * _pool_log_odds(outputs[: -len(rule.weights)], model.outcome) + intercept
    probability = (1 + np.tanh(log_odds / 2)) / 2  # Equals expit, and is several times as fast.
    unfavorable, favorable = _average_weights(outputs[-len(rule.weights) :], *np.transpose(rule.weights))
    return unfavorable + probability * (favorable - unfavorable)


def _average_weights(logits: np.ndarray, *weight_vectors: np.ndarray) -> list[np.ndarray]:
    """Return the expectation of each vector of class weights under the softmax of `logits`."""
    odds = np.exp(logits - logits.max(axis=0))
    total = sum_sequentially(odds)
    return [
        sum_sequentially(odds * weights.astype(odds.dtype)[:, None, None]) / total
        for weights in weight_vectors
    ]


def _pool_log_odds(logits: np.ndarray, outcome: Any) -> np.ndarray:
    """Return the log-odds of all favorable classes together."""
    if len(logits) == 1:
        return logits[0]
    return np.logaddexp.reduce(logits[outcome.favorable]) - np.logaddexp.reduce(logits[~outcome.favorable])
