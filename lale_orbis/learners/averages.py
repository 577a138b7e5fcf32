"""An ensemble that averages the log-odds of several classifiers."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags
from sklearn.utils.validation import check_is_fitted, has_fit_parameter

from ..utils.schemas import add_parameters_docstring, check_parameters
from .base import BaseLogOddsClassifier, convert_to_probabilities
from .steps import PermissiveCloneMixin, convert_to_sklearn_steps

_MIN_PROBABILITY = 1e-7


@add_parameters_docstring("average")
@dataclass(eq=False, repr=False)
class AverageClassifier(PermissiveCloneMixin, ClassifierMixin, BaseEstimator):
    """Fit several classifiers, and take the weighted mean of their log-odds.

    Attributes
    ----------
    estimators_ : list
        The fitted members.
    weights_ : ndarray
        Their weights, which sum to 1.

    Examples
    --------
    >>> from lale_orbis.learners import make_learner
    >>> average = AverageClassifier([make_learner("logistic"), make_learner("boosting")], [0.7, 0.3])
    >>> average.fit([[-1], [1]] * 50, ["no", "yes"] * 50).predict([[2]]).tolist()
    ['yes']
    """

    estimators: list
    weights: list[float] | None = None

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        classes: Any = None,
        people: Any = None,
        target_probabilities: Any = None,
    ) -> Self:
        """Fit each member.

        Parameters
        ----------
        X, y, sample_weight
            The training data. With `sample_weight`, the last step of each member must accept it.
        classes, people, target_probabilities
            As in `BoostingClassifier.fit`. Each is passed to every step that accepts it.

        Returns
        -------
        self
        """
        check_parameters("average", {"weights": self.weights})
        weights = np.ones(len(self.estimators)) if self.weights is None else np.array(self.weights, float)
        if len(weights) != len(self.estimators) or not weights.sum() > 0:
            raise ValueError(
                f"weights must have one weight for each of the {len(self.estimators)} estimators, and a "
                f"positive sum, got {self.weights!r}."
            )
        metadata = {"classes": classes, "people": people, "target_probabilities": target_probabilities}
        self.estimators_ = [_fit_member(member, X, y, sample_weight, metadata) for member in self.estimators]
        self.weights_ = weights / weights.sum()
        self.classes_ = self.estimators_[0].classes_ if classes is None else np.unique(classes)
        if hasattr(self.estimators_[0], "n_features_in_"):
            self.n_features_in_ = self.estimators_[0].n_features_in_
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """Return the log-odds of `classes_[1]`, or each class's log-probability plus a constant."""
        check_is_fitted(self, "estimators_")
        members = zip(self.weights_, self.estimators_, strict=True)
        return np.asarray(
            sum(weight * _compute_log_scores(member, X, self.classes_) for weight, member in members)
        )

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probability of each of `classes_`."""
        return convert_to_probabilities(self.decision_function(X))

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable class."""
        class_indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[class_indices]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = all(
            isinstance(member, BaseEstimator) and get_tags(member).input_tags.sparse
            for member in self.estimators
        )
        return tags


def has_log_odds_output(learner: Any) -> bool:
    """Return whether `decision_function` is known to give the log-odds of `predict_proba`."""
    return isinstance(learner, BaseLogOddsClassifier | AverageClassifier)


def _fit_member(estimator: Any, X: Any, y: Any, sample_weight: Any, metadata: dict[str, Any]) -> Any:
    steps = convert_to_sklearn_steps(estimator)
    last_name, learner = steps[-1]
    fit_parameters = {
        (name, keyword): value
        for name, step in steps
        for keyword, value in metadata.items()
        if value is not None and has_fit_parameter(step, keyword)
    }
    if sample_weight is not None:
        if not has_fit_parameter(learner, "sample_weight"):
            raise ValueError(f"{type(learner).__name__} takes no sample_weight. Leave it out of the average.")
        fit_parameters[last_name, "sample_weight"] = sample_weight
    if len(steps) == 1:
        return learner.fit(X, y, **{keyword: value for (_, keyword), value in fit_parameters.items()})
    return Pipeline(steps).fit(X, y, **{"__".join(key): value for key, value in fit_parameters.items()})


def _compute_log_scores(estimator: Any, X: Any, classes: np.ndarray) -> np.ndarray:
    if has_log_odds_output(estimator[-1] if isinstance(estimator, Pipeline) else estimator):
        return estimator.decision_function(X)
    member_probabilities = estimator.predict_proba(X)
    probabilities = np.zeros((len(member_probabilities), len(classes)))
    is_known = np.isin(classes, estimator.classes_)  # Its training rows may lack a class.
    probabilities[:, is_known] = member_probabilities
    log_scores = np.log(probabilities.clip(_MIN_PROBABILITY, 1))
    return log_scores[:, 1] - log_scores[:, 0] if len(classes) == 2 else log_scores
