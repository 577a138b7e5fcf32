"""The base class of the fair classifiers: fitting, prediction in the user's labels, and explanations."""

import warnings
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils.metaestimators import available_if

from ..checks.terms import remove_terms
from ..decisions.calibration import apply_calibration, has_knots
from ..decisions.evaluator import CandidateEvaluator
from ..decisions.policy import DecisionPolicy, select_top_k
from ..decisions.rules import RULES, Rule
from ..decisions.scores import Scores
from ..decisions.selection import select_rule
from ..explanations.background import BackgroundDistribution
from ..fairness.goal import Goal
from ..fairness.verdict import NOT_MET
from ..groups.matching import compute_favorable_mask, is_range
from ..learners import TablePreparation, UnfamiliarValuesWarning
from ..learners.steps import PermissiveCloneMixin
from ..utils.columns import infer_column_kind
from ..utils.errors import Parameter, ParameterError, preserve_warning_filters, suppress_warnings
from ..utils.reproducibility import use_one_blas_thread
from ..utils.schemas import check_parameters, get_parameter_defaults
from ..utils.validation import (
    convert_to_frame,
    convert_to_series,
    format_values,
    get_column_index,
    select_fitted_columns,
)
from .columns import HiddenColumnWarning, describe_hidden_columns
from .context import TrainingContext
from .score_models import ModelInput, ModelOutput, ScoreModel, convert_features, get_steps, rank_classes

if TYPE_CHECKING:
    from .explainer import Explainer

_GOAL_DEFAULTS = get_parameter_defaults("goal")


class FairnessWarning(UserWarning):
    """No useful model meets the constraint, so the verdict is "not met".

    Examples
    --------
    To make such a fit raise:

    >>> import warnings
    >>> import numpy as np
    >>> from lale_orbis import ParityClassifier
    >>> from lale_orbis.datasets import make_loans
    >>> X, y, info = make_loans(500)
    >>> noise = np.random.default_rng(0).permutation(y)
    >>> with warnings.catch_warnings(action="error", category=FairnessWarning):
    ...     ParityClassifier(**info, random_state=0).fit(X, noise)  # doctest: +ELLIPSIS
    Traceback (most recent call last):
        ...
    lale_orbis.classifiers.base.FairnessWarning: No useful rule meets the constraint...
    """


def _has_probabilities(classifier: Any) -> bool:
    if not hasattr(classifier, "score_model_"):
        return classifier.estimator is None or hasattr(classifier.estimator, "predict_proba")
    return classifier.calibration_ is not None or hasattr(classifier.estimator_, "predict_proba")


def _get_segments(X: Any, by: Any) -> pd.Series | None:
    if by is None or np.ndim(by):
        return None if by is None else convert_to_series(by, X, "by", require_complete=False)
    frame = convert_to_frame(X)
    return frame.iloc[:, get_column_index(frame, by)]


def parse_decision_rule(decision_rule: Any) -> Rule:
    """Return the rule for a `decision_rule` parameter, which is a dict or its pairs."""
    fields = dict(decision_rule)
    if fields.get("name") not in RULES:
        raise ParameterError(
            Parameter("decision_rule"),
            f" has the name {fields.get('name')!r}, but the registered rules are {format_values(RULES)}. "
            "Import the module that defines the rule.",
        )
    return Rule.from_json(fields)


@dataclass(eq=False, repr=False)
class FairEstimator(PermissiveCloneMixin, ClassifierMixin, BaseEstimator):
    """The parameters of schemas/classifier.json, which the classifiers and the search share."""

    estimator: Any = None
    _: KW_ONLY
    favorable_labels: list
    protected_attributes: list[dict]
    unfavorable_labels: list | None = None
    eligibility: list[dict] | None = None
    monotonic_cst: dict | None = None
    keep_features: list | None = None
    redact: bool = get_parameter_defaults("classifier")["redact"]
    categorical_features: list | None = None
    text_features: list | None = None
    random_state: Any = None

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute the accuracy. With a range in `favorable_labels`, only whether a label is in it counts.

        Parameters
        ----------
        X, y, sample_weight
            As in `fit`.

        Returns
        -------
        float
        """
        if not any(map(is_range, self.favorable_labels)) or len(self.classes_) > 2:
            return super().score(X, y, sample_weight)
        is_favorable = compute_favorable_mask(y, self.favorable_labels, require_match=False)
        return float(np.average((self.predict_score(X) > 0) == is_favorable, weights=sample_weight))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = self.estimator is None
        return tags


@dataclass(eq=False, repr=False, kw_only=True)
class GoalParameters:
    """The parameters of schemas/goal.json."""

    constraint: str = _GOAL_DEFAULTS["constraint"]
    threshold: float = _GOAL_DEFAULTS["threshold"]
    tolerance: float = _GOAL_DEFAULTS["tolerance"]
    selection_rate: float | None = None
    confidence: float = _GOAL_DEFAULTS["confidence"]
    performance: str = _GOAL_DEFAULTS["performance"]
    costs: list[float] | None = None
    intersectional: bool = _GOAL_DEFAULTS["intersectional"]
    min_group_size: int = _GOAL_DEFAULTS["min_group_size"]
    min_gain: float = _GOAL_DEFAULTS["min_gain"]


class FairClassifier(FairEstimator):
    """A score model, `score_model_`, and the rule that turns its scores into decisions, `decision_rule_`.

    A subclass implements `_fit`, `decision_rule_` and `calibration_`.

    Attributes
    ----------
    features_ : list
        The columns that predictions need: `learner_features_`, then the `rule_features_` that only an
        eligibility rule reads.
    policy_ : DecisionPolicy
        The eligibility rules, which every decision applies.
    hidden_features_, kept_features_ : dict
        Columns that screening flagged, such as leaks of a protected attribute, each with its reason: those
        that the model does not read, and those that it reads because of `keep_features`.
    verdict_ : str or None
        "met", "inconclusive" or "not met". None unless `fit` or a search evaluated the rule.
    searched_share_ : float or None
        The fixed selection rate for which a search chose the rule.
    fair_shares_ : list
        Ranges of the selection rate in which the rule meets the constraint. `select` enforces them.
    reference_score_ : float
        The score of the background distribution, to which a row's `contributions` are added.
    """

    schema: ClassVar[str]
    gives_verdict: ClassVar[bool] = True

    score_model_: ScoreModel
    hidden_terms_: dict | None = None  # The terms that are removed from each text column.
    policy_: DecisionPolicy
    verdict_: str | None
    searched_share_: float | None
    fair_shares_: list[list[float]]
    reference_: BackgroundDistribution | None  # None if the preparation provides it, and in format 1.

    @property
    def decision_rule_(self) -> Rule:
        raise NotImplementedError

    @property
    def calibration_(self) -> list | None:
        raise NotImplementedError

    @property
    def is_prefit(self) -> bool:
        """Whether the user fitted the learner, on other rows."""
        return False

    @property
    def estimator_(self) -> Any:
        """The fitted learner of the outcome."""
        return self.score_model_.estimator

    @property
    def learner_features_(self) -> list:
        return self.features_[: len(self.features_) - len(self.rule_features_)]

    @property
    def steps_(self) -> list:
        """The fitted transformers of `estimator_`, followed by its last step."""
        return get_steps(self.estimator_)

    @property
    @preserve_warning_filters()
    def reference_score_(self) -> float:
        return self._create_explainer().compute_base_value()

    @preserve_warning_filters()
    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, people: Any = None, sample_costs: Any = None
    ) -> Self:
        """Fit the score model and the decision rule.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_samples, n_features)
            The training rows, including the protected columns.
        y : array-like of shape (n_samples,)
            The labels. Rows with a missing label do not train the model of the outcome.
        sample_weight : array-like of shape (n_samples,), optional
            The weight of each row.
        people : array-like of shape (n_samples,), optional
            The person ID of each row, if a person can have several.
        sample_costs : array-like of shape (n_samples, 2), optional
            Each row's cost of a wrong favorable decision, then of a wrong unfavorable one.

        Returns
        -------
        self
        """
        check_parameters(self.schema, vars(self))
        options = {"pool_others": self._should_pool_others(X), "gives_verdict": self.gives_verdict}
        context = TrainingContext.from_data(X, y, self, sample_weight, people, sample_costs, **options)
        # One BLAS thread makes sums reproducible. Synthetic rows would trigger UnfamiliarValuesWarning.
        with use_one_blas_thread(), suppress_warnings(UnfamiliarValuesWarning):
            self.fit_context(context)
        if self.hidden_features_:
            sentences = " ".join(describe_hidden_columns(self.hidden_features_, {}))
            warnings.warn(f"{sentences} To use one, name it in keep_features.", HiddenColumnWarning, 2)
        if missing_count := np.count_nonzero(~context.table.has_outcome):
            warnings.warn(
                f"y is missing in {missing_count:,} rows, so no model of the outcome learns from them.",
                stacklevel=2,
            )
        return self

    def fit_context(self, context: TrainingContext) -> Self:
        """Fit on data that is already validated, as a search does."""
        context = context.drop_columns(getattr(self, "drop_features", None))
        columns, labels, frame = context.columns, context.labels, context.table.frame
        context.table.set_feature_attributes(self)
        self.policy_ = context.policy
        self.features_ = list(
            dict.fromkeys([*columns.names, *(rule.feature for rule in self.policy_.eligibility)])
        )
        self.rule_features_ = self.features_[len(columns.names) :]
        self.feature_positions_ = frame.columns.get_indexer(self.features_).tolist()
        self.coded_features_ = columns.categorical
        self.kinds_ = columns.kinds | {name: infer_column_kind(frame[name]) for name in self.rule_features_}
        self.hidden_features_, self.kept_features_ = columns.hidden, columns.kept
        self.hidden_terms_ = columns.hidden_terms
        self.classes_, self.favorable_classes_ = labels.classes, labels.favorable
        self.verdict_, self.searched_share_, self.fair_shares_ = None, None, []
        self._fit(context)
        self.reference_ = None
        if self._get_preparation() is None or self.is_prefit:
            frame, kinds = frame.take(columns.indices, axis=1), list(columns.kinds.values())
            self.reference_ = BackgroundDistribution.from_frame(frame, kinds, context.table.people)
        return self

    def set_decision_params(self, **hyperparameters: Any) -> Self:
        """Change the threshold or rule, and its calibration, without fitting the learners again."""
        return self.set_params(**hyperparameters)

    def predict(self, X: Any) -> np.ndarray:
        """Decide on each row.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_samples, n_features)
            Rows with the columns in `features_`.

        Returns
        -------
        ndarray of shape (n_samples,)
            The decisions, as labels from `classes_`.
        """
        return self._decide_labels(*self._score_rows(X))

    def predict_score(self, X: Any) -> np.ndarray:
        """Compute the score that is above 0 where the decision is favorable.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_samples, n_features)
            Rows with the columns in `features_`.

        Returns
        -------
        ndarray of shape (n_samples,)
            The probability of a favorable label increases with it, whatever the order of `classes_`.
            An ineligible row has the score -1000.

        Examples
        --------
        >>> from lale_orbis.classifiers import OrbisClassifier
        >>> from lale_orbis.datasets import make_loans
        >>> X, y, info = make_loans(500)
        >>> model = OrbisClassifier(**info, method="weight").fit(X, y)
        >>> np.array_equal(model.predict_score(X) > 0, model.predict(X) == "approved")
        True
        """
        return self._score_rows(X)[0]

    favorable_score = predict_score

    def decision_function(self, X: Any) -> np.ndarray:
        """Compute scores in the order of `classes_`, as scikit-learn's scorers and calibrators require.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_samples, n_features)
            Rows with the columns in `features_`.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_classes)
            With two classes, above 0 where the decision is `classes_[1]`. With more, largest at the decision.
        """
        score, output = self._score_rows(X)
        if len(self.classes_) > 2:
            return self._score_classes(score, output)
        if self.favorable_classes_[1]:
            return score
        return np.where(score == 0, np.finfo(float).tiny, -score)  # A score of exactly 0 is unfavorable.

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> np.ndarray:
        """Estimate class probabilities. Decisions come from the rule, not from a threshold of 0.5 on these.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_samples, n_features)
            Rows with the columns in `features_`.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The probability of each of `classes_`.
        """
        return self._compute_probabilities(self._score_rows(X)[1])

    def predict_with_proba(self, X: Any) -> tuple[np.ndarray, np.ndarray | None]:
        """Compute `predict` and `predict_proba` in one pass.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_samples, n_features)
            Rows with the columns in `features_`.

        Returns
        -------
        decisions : ndarray of shape (n_samples,)
        probabilities : ndarray of shape (n_samples, n_classes), or None if the model has none
        """
        return self.predict_all(X)[:2]

    def predict_all(
        self, X: Any, top: Any = None, by: Any = None
    ) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
        """Compute `predict`, `predict_proba` and `predict_score` in one pass.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_samples, n_features)
            Rows with the columns in `features_`.
        top, by : optional
            If set, the favorable decisions are the rows that `select` returns.

        Returns
        -------
        decisions : ndarray of shape (n_samples,)
        probabilities : ndarray of shape (n_samples, n_classes), or None if the model has none
        scores : ndarray of shape (n_samples,)
        """
        if top is None and by is not None:
            raise ParameterError(Parameter("by"), " needs the quota of each segment, ", Parameter("top"), ".")
        score, output = self._score_rows(X)
        probabilities = self._compute_probabilities(output) if _has_probabilities(self) else None
        selection = (
            score if top is None else select_top_k(score, top, self.fair_shares_, _get_segments(X, by))
        )
        return self._decide_labels(selection, output), probabilities, score

    def select(self, X: Any, top: Any, by: Any = None) -> np.ndarray:
        """Select the eligible rows with the highest scores. Ties are broken by a fixed random order.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_samples, n_features)
            Rows with the columns in `features_`.
        top : int or dict
            The quota, or one for each value of `by`. An overall selection rate outside `fair_shares_` raises
            ValueError. Too few eligible rows are all selected, with a `QuotaWarning`.
        by : column of X or array-like, optional
            The segment of each row, such as its requisition. Each segment fills its own quota. The model's
            verdict does not cover that selection, so `audit` it with the same `by`.

        Returns
        -------
        ndarray of shape (n_samples,)
            A mask of the selected rows.
        """
        return select_top_k(self.predict_score(X), top, self.fair_shares_, _get_segments(X, by))

    @preserve_warning_filters()
    def unfamiliar(self, X: Any) -> pd.DataFrame:
        """Flag the values that are unlike those of the training rows.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_samples, n_features)
            Rows with the columns in `features_`.

        Returns
        -------
        DataFrame
            A boolean column for each of `features_`. All false unless the learner begins with `Prepare`.
        """
        features = self._make_input(self._select_columns(X)).features
        if (preparation := self._get_preparation()) is not None:
            flags = preparation.unfamiliar(features)
            return flags.reindex(columns=[*flags, *self.rule_features_], fill_value=False)
        return pd.DataFrame(False, index=pd.DataFrame(features).index, columns=self.features_)

    @preserve_warning_filters()
    def contributions(self, X: Any) -> pd.DataFrame:
        """Attribute each row's `predict_score` to its columns, relative to the training distribution.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_samples, n_features)
            Rows with the columns in `features_`.

        Returns
        -------
        DataFrame
            A column for each of `features_`; negative values are adverse. A row's sum plus
            `reference_score_`, which is also in `attrs["reference_score"]`, is its score.

        Examples
        --------
        >>> from lale_orbis.classifiers import OrbisClassifier
        >>> from lale_orbis.datasets import make_loans
        >>> X, y, info = make_loans(500)
        >>> model = OrbisClassifier(**info, method="weight").fit(X, y)
        >>> np.allclose(model.contributions(X).sum(axis=1) + model.reference_score_, model.predict_score(X))
        True
        """
        return self._create_explainer().compute_contributions(self._select_columns(X))

    @preserve_warning_filters()
    def reasons(
        self, X: Any, top: int = 4, unfavorable: Any = None, directions: bool = False, codes: Any = None
    ) -> pd.DataFrame:
        """Name the most adverse columns of each unfavorable decision, strongest first.

        The columns of failed eligibility rules come first. If no contribution is negative, the reasons are
        the columns furthest below those of favorable rows.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_samples, n_features)
            Rows with the columns in `features_`.
        top : int, default=4
            The maximum number of reasons for a row.
        unfavorable : array-like of bool, optional
            The rows to explain instead, such as those that `select` leaves out.
        directions : bool, default=False
            Whether to add `reason_<k>_direction`: "too high", "too low", "too recent", "too early" or
            "missing". It is "unfavorable" for categories and text, and if no other value raises the score.
        codes : DataFrame or path-like, optional
            A table of `column`, `code`, and optionally `direction` (blank for any) and `wording`. It adds
            `reason_<k>_code` and `reason_<k>_wording`. Columns that share a code are summed before ranking,
            and named by the most adverse. Each of `features_` needs a code.

        Returns
        -------
        DataFrame
            The columns `reason_1` to `reason_<top>`, with None for a favorable row or after its last reason.

        Examples
        --------
        >>> from lale_orbis.classifiers import OrbisClassifier
        >>> from lale_orbis.datasets import make_loans
        >>> X, y, info = make_loans(500)
        >>> list(OrbisClassifier(**info, method="weight").fit(X, y).reasons(X, top=2))
        ['reason_1', 'reason_2']
        """
        if isinstance(top, bool) or not isinstance(top, Integral) or top < 1:
            raise ValueError(f"top is the number of reasons and must be a positive integer, got {top!r}.")
        frame = self._select_columns(X)
        if unfavorable is not None:
            unfavorable = np.asarray(unfavorable)
            if unfavorable.dtype != bool or unfavorable.shape != (len(frame),):
                raise ValueError("unfavorable must have True or False for each row of X.")
        return self._create_explainer().compute_reasons(frame, top, unfavorable, directions, codes)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "score_model_")

    def _fit(self, context: TrainingContext) -> None:
        raise NotImplementedError

    def _should_pool_others(self, X: Any) -> bool:
        return False

    def _select_rule(
        self, context: TrainingContext, model: ScoreModel, scores: Scores, rule_types: list, is_monotone: bool
    ) -> tuple[Any, list]:
        """Select a rule for `model` on out-of-fold `scores` and record its verdict. Add its calibration."""
        evaluator = CandidateEvaluator(
            Goal.from_parameters(vars(self), context.policy.has_row_costs), context.population
        )
        evaluator.check_comparable()
        if (rows := context.frequent_rows) is not None:
            scores = scores.replace_rows(rows, model.predict_output(context.get_input(rows)).scores)
        selection = select_rule(evaluator, scores, rule_types, is_monotone, context.policy)
        self.verdict_, self.fair_shares_ = selection.verdict.status, selection.fair_shares
        if self.verdict_ == NOT_MET:
            cause = selection.verdict.failure_reason or selection.verdict.describe_evidence()
            message = f"No useful rule meets the constraint, so the verdict is 'not met'. {cause}"
            warnings.warn(f"{message} {selection.verdict.rule_note}".rstrip(), FairnessWarning, stacklevel=5)
        return selection.rule, selection.rule.fit_calibration(scores, context.population)

    def _check_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")

    def _get_preparation(self) -> TablePreparation | None:
        step = self.steps_[0]
        return step if isinstance(step, TablePreparation) and hasattr(step, "kinds_") else None

    def _select_columns(self, X: Any) -> pd.DataFrame:
        self._check_fitted()
        return select_fitted_columns(X, self.features_, self, self.feature_positions_)

    def _make_input(self, frame: pd.DataFrame) -> ModelInput:
        """`frame` begins with `learner_features_`."""
        if self.hidden_terms_ and (self.is_prefit or self._get_preparation() is None):
            frame = remove_terms(frame, self.hidden_terms_)  # A preparation's vocabulary lacks them already.
        if self.rule_features_:
            frame = frame.iloc[:, : len(self.learner_features_)]
        return ModelInput(
            lambda: convert_features(frame, self.coded_features_, hasattr(self, "feature_names_in_"))
        )

    @preserve_warning_filters()
    def _score_rows(self, X: Any) -> tuple[np.ndarray, ModelOutput]:
        frame = self._select_columns(X)
        output = self.score_model_.predict_output(self._make_input(frame))
        return self.policy_.apply_eligibility(self.decision_rule_.score(output.scores), frame), output

    def _create_explainer(self) -> Explainer:
        from .explainer import Explainer  # Predictions do not need its imports.

        self._check_fitted()
        background = self.reference_
        if background is None and (preparation := self._get_preparation()) is not None:
            background = BackgroundDistribution.from_preparation(preparation)
        kinds = {name: self.kinds_[name] for name in self.learner_features_}
        return Explainer(
            self.score_model_, self.decision_rule_, kinds, self._make_input, background, self.policy_
        )

    def _compute_conditional_probabilities(self, output: ModelOutput) -> np.ndarray:
        """Return each class's probability, conditional on whether the outcome is favorable."""
        assert output.by_target is not None
        by_class = output.by_target[:, rank_classes(self.favorable_classes_)] + np.finfo(float).tiny
        has_same_outcome = self.favorable_classes_[:, None] == self.favorable_classes_
        return by_class / (by_class @ has_same_outcome)

    def _score_classes(self, score: np.ndarray, output: ModelOutput) -> np.ndarray:
        matches_decision = (score > 0)[:, None] == self.favorable_classes_
        return self._compute_conditional_probabilities(output) + 2 * matches_decision  # 2 exceeds them all

    def _decide_labels(self, score: np.ndarray, output: ModelOutput) -> np.ndarray:
        if len(self.classes_) > 2:
            return self.classes_[self._score_classes(score, output).argmax(axis=1)]
        is_second_class = (score > 0) == self.favorable_classes_[1]
        return self.classes_[is_second_class.astype(np.intp)]

    def _compute_probabilities(self, output: ModelOutput) -> np.ndarray:
        scores = output.scores
        uncalibrated = self.decision_rule_.score(scores) if has_knots(self.calibration_) else scores.log_odds
        favorable = apply_calibration(uncalibrated, self.calibration_)[:, None]
        by_outcome = np.where(self.favorable_classes_, favorable, 1 - favorable)
        if len(self.classes_) == 2:
            return by_outcome
        return by_outcome * self._compute_conditional_probabilities(output)
