"""`OrbisSearch`: the search as a scikit-learn estimator."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import wraps
from time import monotonic
from typing import TYPE_CHECKING, Any, Concatenate, Self

import pandas as pd
from sklearn.utils.validation import check_is_fitted

from ..classifiers.base import FairClassifier, FairEstimator, FairnessWarning, GoalParameters
from ..execution import count_workers, limit_threads_and_warnings, start_workers
from ..fairness.verdict import NOT_MET
from ..utils.errors import preserve_warning_filters
from ..utils.reproducibility import draw_integer_seed
from ..utils.schemas import (
    add_parameters_docstring,
    check_parameters,
    get_parameter_defaults,
    list_execution_parameters,
)
from .journal import Journal
from .problem import SearchProblem
from .summary import SearchSummary

if TYPE_CHECKING:
    from .results import CandidateConfiguration, SearchResult

_DEFAULTS = get_parameter_defaults("search")


def _delegate_to_winner[**Parameters, Result](
    method: Callable[Concatenate[FairClassifier, Parameters], Result],
) -> Callable[Concatenate[OrbisSearch, Parameters], Result]:
    """Make a method of the search that has the signature and docstring of the winner's `method`."""

    @wraps(method)
    def call_winner(self: OrbisSearch, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        return method(self._winner, *args, **kwargs)

    return call_winner


@add_parameters_docstring("search")
@dataclass(eq=False, repr=False, kw_only=True)
class OrbisSearch(GoalParameters, FairEstimator):
    """Find the most accurate model whose decisions stay fair on unseen rows.

    Each trial scores every row out of fold, with one learner or an average of learners, under one repair.
    Those scores give many candidates, one for each rule and threshold, without further fits.

    Attributes
    ----------
    best_estimator_ : OrbisClassifier or ParityClassifier
        The winner, fitted on all rows. It holds no Lale object.
    best_params_ : dict
        The winner's parameters: `OrbisClassifier(**info, **best_params_)`, fitted on the same rows, decides
        as it does. For a "parity" winner they are those of `ParityClassifier`.
    best_score_ : float
        The winner's `performance` on the pooled out-of-fold rows.
    best_index_ : int
        The winner's index in `cv_results_`.
    cv_results_ : dict of arrays
        One entry for each row of `trials_`, about the candidate that the objective selects in that trial:
        "params", "param_<name>", "mean_test_score", "mean_test_<measure>", "mean_fit_time" and
        "rank_test_score". The winner has rank 1, and the others rank by the objective. A trial that did not
        finish has NaN scores.
    features_ : list
        The columns that predictions need.
    hidden_features_, kept_features_ : dict
        Columns that leak a group, the outcome or the time: those hidden, and those in `keep_features`.
    verdict_ : str
        "met" if the winner is shown to be fair to every group that is large enough to judge, "not met" if
        the rows are decisive against it or it is of no use, and otherwise "inconclusive".
    cross_validated_ : Verdict
        The evidence for that: each comparison's worst pair, and the groups that need more rows.
    best_ : Series
        The winner's row of `frontier_`.
    frontier_ : DataFrame
        The useful candidates on the Pareto front of performance and fairness, with the `winner`, the
        best `unmitigated` one and the best `without_parity` marked. `refit` takes its index.
    trials_ : DataFrame
        Every trial, with its status and the measures of the candidate that the objective selects in it.
    unmitigated_estimator_ : OrbisClassifier or None
        The most accurate model without repair, fitted on all rows. None if no such trial finished.
    beats_chance_ : bool
        Whether any learner did clearly better than a constant decision. If not, the verdict is "not met".
    beside_incumbent_ : PairedComparison or None
        The winner and the incumbent on the same rows. Under "least_disparity" without an incumbent, the
        unmitigated model replaces it.
    alternative_found_ : bool or None
        Under "least_disparity", whether the winner is within `max_loss` and fairer beyond chance.
    alternatives_ : DataFrame or None
        Under "least_disparity", the incumbent, the unmitigated model and each repaired one, also those with
        a proxy `dropped`: `fairness`, `performance`, `roc_auc`, and the `changed_share` of decisions against
        the first row.
    by_group_ : DataFrame or None
        Each group's out-of-fold favorable rate under the unmitigated model and under the winner.
    policy_ : DecisionPolicy
        The eligibility rules, and whether the search had row costs.
    by_period_ : DataFrame or None
        With `time`, the winner's fairness in each period, with models fitted on the periods before.
    unknown_ : dict
        Per attribute, the rows whose value is missing or is no answer.
    small_groups_ : dict
        Under "left_out", the groups that are too small to judge. None is ever "pooled".
    ended_ : str
        Why it ended: "max_evals", "no_gain", "already_fair", "nothing_left", "max_time" or "interrupted".
    stopped_ : str or None
        "max_time" or "interrupted", if the search was stopped early.

    Examples
    --------
    >>> from lale_orbis.datasets import make_loans
    >>> X, y, info = make_loans(6000)
    >>> search = OrbisSearch(**info, selection_rate=0.2, random_state=0).fit(X, y)
    >>> round(float(search.best_.favorable_rate), 2)
    0.2
    """

    objective: Any = _DEFAULTS["objective"]
    max_loss: float = _DEFAULTS["max_loss"]
    repairs: list[str] | None = None
    max_evals: int | None = _DEFAULTS["max_evals"]
    max_time: float | None = None
    max_fit_time: float | None = None
    cv: Any = _DEFAULTS["cv"]
    screening_rows: int | None = _DEFAULTS["screening_rows"]
    n_jobs: int | None = _DEFAULTS["n_jobs"]
    scheduler: Any = None
    journal: Any = None
    progress: bool | None = None

    @preserve_warning_filters()
    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        people: Any = None,
        time: Any = None,
        incumbent: Any = None,
        sample_costs: Any = None,
    ) -> Self:
        """Run the trials, then fit the winner on all rows.

        Parameters
        ----------
        X : DataFrame or array
            The training rows, with the protected columns.
        y : array-like
            The outcomes. A row without one does not train, but it counts in selection rates and ratios.
        sample_weight : array-like or None
            Row weights, which count in every fit, rate, bound and score.
        people : array-like or None
            Each row's person identifier. Folds keep a person's rows together, and bounds count persons.
        time : array-like or None
            Each row's date or number. Folds then run forward, and the verdict rests on the latest rows.
        incumbent : array-like or None
            The decisions of the incumbent model; or its scores, with `selection_rate`. The search selects
            the same share of the rows.
        sample_costs : array-like of shape (n_samples, 2) or None
            Each row's cost of a wrong favorable decision, then of a wrong unfavorable one. The search then
            minimizes their total.

        Returns
        -------
        self : OrbisSearch
        """
        start_time, parameters = monotonic(), self.get_params(deep=False)
        check_parameters("search", parameters)
        problem = SearchProblem.from_data(self, X, y, sample_weight, people, time, incumbent, sample_costs)
        is_killable = self.max_time is not None or self.max_fit_time is not None
        uses_threads = self.estimator is None  # the default learners release the GIL
        if self.scheduler is None and (is_killable or (count_workers(self.n_jobs) > 1 and not uses_threads)):
            start_workers(self.n_jobs, f"{__package__}.folds")
        with warnings.catch_warnings():  # Lale loads while the workers start, and adds warning filters
            from .factory import TrialFactory
            from .runner import ExecutionConfig, execute_search

        # The factory validates its parameters, so it is created before a journal is written.
        factory = TrialFactory.from_parameters(parameters, problem.time_feature)
        identity = {
            name: value for name, value in parameters.items() if name not in list_execution_parameters()
        }
        journal = Journal(self.journal, problem.hash_rows, identity, draw_integer_seed(self.random_state))
        if pinned := {name: parameters[name] or value for name, value in journal.pinned_defaults.items()}:
            factory = TrialFactory.from_parameters(parameters | pinned, problem.time_feature)
        self._factory = replace(factory, seed=journal.seed)
        limits = self.max_evals, self.max_time, self.max_fit_time
        config = ExecutionConfig(
            start_time, *limits, self.n_jobs, self.scheduler, self.progress, is_killable, uses_threads
        )
        self._set_fitted_attributes(problem, execute_search(problem, config, self._factory, journal))
        self._row_argument_names = _list_passed_arguments(
            sample_weight=sample_weight, people=people, sample_costs=sample_costs
        )
        if self.verdict_ == NOT_MET and problem.objective.requires_fairness:
            warnings.warn(self.summary_.describe_verdict(), FairnessWarning, stacklevel=2)
        return self

    def _set_fitted_attributes(self, problem: SearchProblem, result: SearchResult) -> None:
        """None of them holds data about single rows."""
        context, final, verdict = problem.context, result.final, result.final.evaluation.verdict
        context.table.set_feature_attributes(self)
        self.classes_, self.features_ = context.labels.classes, final.winner.classifier.features_
        self.policy_ = context.policy
        self.hidden_features_, self.kept_features_ = context.columns.hidden, context.columns.kept
        self.alternatives_, self.by_group_ = result.alternatives, result.by_group
        self.unknown_ = context.population.counts.count_unknown_rows()

        self.best_estimator_ = final.winner.classifier
        self.unmitigated_estimator_ = None if final.unmitigated is None else final.unmitigated.classifier
        self.cross_validated_, self.verdict_, self.beats_chance_ = verdict, verdict.status, final.beats_chance
        self.small_groups_ = {"pooled": [], "left_out": verdict.small_group_names}
        self.beside_incumbent_, self.alternative_found_ = result.comparison, result.alternative_found

        self.trials_, self.frontier_, self.by_period_ = result.trials, result.frontier, result.by_period
        self.ended_ = result.stop_reason
        self.stopped_ = self.ended_ if self.ended_ in ("max_time", "interrupted") else None
        self._configurations, self._outcomes = result.configurations, result.outcomes
        self.best_ = self.frontier_.loc[final.winner_index]
        self.best_index_ = next(index for index, outcome in enumerate(result.outcomes) if outcome.is_winner)
        self.best_score_ = float(self.best_.performance)
        self.summary_ = SearchSummary(
            verdict=verdict,
            best=self.best_,
            repair_description=final.pool.get_trial(final.winner_index).describe_repair(),
            by_group=self.by_group_,
            trials=self.trials_,
            stop_reason=self.ended_,
            hidden_features=self.hidden_features_,
            kept_features=self.kept_features_,
            duplicate_count=problem.count_duplicates(),
            person_note=context.person_note,
            comparison=result.comparison,
            reference_name="unmitigated model" if problem.incumbent is None else "incumbent",
            is_reference_measurable=problem.incumbent is None
            or final.pool.assessor.incumbent_performance is not None,
            alternative_found=self.alternative_found_,
            max_loss=self.max_loss,
            is_weighted=context.table.weights is not None,
            reads_protected=not self.redact,
            monotone_conflict=result.monotone_conflict,
        )

    @property
    def best_params_(self) -> dict[str, Any]:
        check_is_fitted(self, "best_index_")
        return self._factory.describe_parameters(*self._outcomes[self.best_index_].configuration)

    @property
    def cv_results_(self) -> dict[str, Any]:
        check_is_fitted(self, "best_index_")
        from .results import build_cv_results  # it imports Lale

        return build_cv_results(self._outcomes, self._factory)

    @property
    def reference_score_(self) -> float:
        return self._winner.reference_score_

    @property
    def _winner(self) -> FairClassifier:
        check_is_fitted(self, "best_estimator_")
        return self.best_estimator_

    def _get_configuration(self, candidate: Any) -> CandidateConfiguration:
        check_is_fitted(self, "frontier_")
        label = candidate.name if isinstance(candidate, pd.Series) else candidate
        if label not in self._configurations:
            raise ValueError(f"candidate must be a row of frontier_ or its label, got {label!r}.")
        return self._configurations[label]

    def refit(
        self,
        candidate: Any,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        people: Any = None,
        sample_costs: Any = None,
    ) -> FairClassifier:
        """Fit another candidate of `frontier_`.

        Its measures hold for the search's rows. After a fit on other rows, audit the model again.

        Parameters
        ----------
        candidate : Series or int
            A row of `frontier_`, or its label.
        X, y, sample_weight, people, sample_costs
            As in `fit`. The last three are required if the search had them.

        Returns
        -------
        OrbisClassifier or ParityClassifier
        """
        configuration = self._get_configuration(candidate)
        passed_names = _list_passed_arguments(
            sample_weight=sample_weight, people=people, sample_costs=sample_costs
        )
        if missing := [name for name in self._row_argument_names if name not in passed_names]:
            raise ValueError(
                f"The search was fitted with {' and '.join(missing)}, so the measures of its candidates "
                "depend on those values. Pass them to refit too."
            )
        with limit_threads_and_warnings():
            return self._factory.create_classifier(*configuration).fit(
                X, y, sample_weight, people, sample_costs
            )

    def get_pipeline(self, candidate: Any = None) -> Any:
        """Return the winner, or another candidate, as a Lale operator.

        Parameters
        ----------
        candidate : Series, int or None
            A row of `frontier_`, or its label. None is the winner.

        Returns
        -------
        Operator
            Trained with None, and otherwise trainable.
        """
        fitted = self._winner if candidate is None else None
        configuration = self._get_configuration(self.best_ if candidate is None else candidate)
        return self._factory.create_operator(*configuration, fitted)

    def summary(self) -> str:
        """Describe the verdict, the winner and its cost in a few sentences."""
        check_is_fitted(self, "frontier_")
        return "\n".join(self.summary_.list_sentences())

    predict = _delegate_to_winner(FairClassifier.predict)
    predict_proba = _delegate_to_winner(FairClassifier.predict_proba)
    predict_with_proba = _delegate_to_winner(FairClassifier.predict_with_proba)
    predict_score = _delegate_to_winner(FairClassifier.predict_score)
    decision_function = _delegate_to_winner(FairClassifier.decision_function)
    contributions = _delegate_to_winner(FairClassifier.contributions)
    reasons = _delegate_to_winner(FairClassifier.reasons)
    select = _delegate_to_winner(FairClassifier.select)

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        if not hasattr(self, "frontier_"):
            return super()._repr_mimebundle_(**options)
        return {"text/plain": self.summary(), "text/html": self._repr_html_inner()}

    def _repr_html_inner(self) -> str:
        if not hasattr(self, "frontier_"):
            return super()._repr_html_inner()
        return self.summary_.render_html(self.frontier_)


def _list_passed_arguments(**arguments: Any) -> list[str]:
    return [name for name, value in arguments.items() if value is not None]
