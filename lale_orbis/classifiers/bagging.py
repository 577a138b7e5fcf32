"""Bagging over ORBIS: the scikit-learn estimator behind the `BaggingOrbisClassifier` operator."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.pipeline import Pipeline
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import check_is_fitted

from ..groups.labelled import LabelledTable
from ..learners import convert_to_sklearn_steps, make_learner
from ..learners.steps import PermissiveCloneMixin
from ..repair.plan import RepairWarning
from ..utils.errors import preserve_warning_filters, suppress_warnings
from ..utils.reproducibility import create_generator
from ..utils.schemas import (
    add_parameters_docstring,
    check_parameters,
    get_parameter_defaults,
    get_parameter_schemas,
)
from .context import EncodedLabels
from .orbis import OrbisClassifier

_DEFAULT = get_parameter_defaults("bagging")
_ENSEMBLE_PARAMETERS = {"estimator", "preparation", "n_estimators", "n_jobs", "random_state"}


@add_parameters_docstring("bagging")
@dataclass(eq=False, repr=False)
class OrbisEnsemble(PermissiveCloneMixin, ClassifierMixin, BaseEstimator):
    """Fit `OrbisClassifier` on several bootstrap samples, and average the members' probabilities.

    Each sample is bootstrap within the group-and-class intersections, so no member misses a rare one.
    A member whose learner has no probabilities votes with its decision.

    Attributes
    ----------
    estimators_ : list of OrbisClassifier
        The fitted members.
    features_ : list
        The columns that predictions need.

    Examples
    --------
    >>> from lale_orbis.datasets import make_loans
    >>> X, y, info = make_loans(300)
    >>> model = OrbisEnsemble(**info, n_estimators=3, sampling_strategy="under").fit(X, y)
    >>> model.predict_proba(X).shape
    (300, 2)
    """

    schema = "bagging"

    estimator: Any = None
    _: KW_ONLY
    favorable_labels: list
    protected_attributes: list[dict]
    unfavorable_labels: list | None = None
    preparation: Any = None
    n_estimators: int = _DEFAULT["n_estimators"]
    imbalance_repair_level: float = _DEFAULT["imbalance_repair_level"]
    bias_repair_level: float = _DEFAULT["bias_repair_level"]
    sampling_strategy: str = _DEFAULT["sampling_strategy"]
    replacement: bool = _DEFAULT["replacement"]
    method: str = _DEFAULT["method"]
    combine: str = _DEFAULT["combine"]
    redact: bool = _DEFAULT["redact"]
    categorical_features: list | None = None
    text_features: list | None = None
    n_jobs: int | None = None
    random_state: Any = None

    @preserve_warning_filters()
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the members.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_samples, n_features)
            The training rows, including the protected columns.
        y : array-like of shape (n_samples,)
            The labels.
        sample_weight : array-like of shape (n_samples,), optional
            The weight of each row.

        Returns
        -------
        self
        """
        check_parameters(self.schema, vars(self))
        table = LabelledTable.from_data(X, y, self, sample_weight)
        shared = {
            name: getattr(self, name)
            for name in get_parameter_schemas(self.schema).keys() - _ENSEMBLE_PARAMETERS
        }
        learner = self._build_learner()
        seeds = create_generator(self.random_state).integers(2**31 - 1, size=self.n_estimators)
        members = [OrbisClassifier(learner, **shared, random_state=seed) for seed in seeds.tolist()]
        self.estimators_ = [_fit_on_sample(members[0], table)]
        # All samples have the same sizes, so only the first member needs to warn.
        self.estimators_ += Parallel(self.n_jobs)(
            delayed(_fit_silently)(member, table) for member in members[1:]
        )
        table.set_feature_attributes(self)
        self.classes_ = self.estimators_[0].classes_
        self.features_ = self.estimators_[0].features_
        return self

    def _build_learner(self) -> Pipeline:
        """Join the preparation and the estimator in one scikit-learn pipeline."""
        from sklearn.tree import DecisionTreeClassifier

        preparation, estimator = self.preparation, self.estimator
        if estimator is None:
            estimator = DecisionTreeClassifier()
            preparation = make_learner("prepare") if preparation is None else preparation
        return Pipeline(
            convert_to_sklearn_steps(Pipeline([("preparation", preparation), ("learner", estimator)]))
        )

    def predict_proba(self, X: Any) -> np.ndarray:
        """Average the members' probabilities.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_samples, n_features)
            Rows with the columns in `features_`.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The probability of each of `classes_`.
        """
        check_is_fitted(self, "estimators_")
        total = sum(_predict_votes(member, X) for member in self.estimators_)
        return np.asarray(total) / len(self.estimators_)

    def predict(self, X: Any) -> np.ndarray:
        """Predict the most probable label.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_samples, n_features)
            Rows with the columns in `features_`.

        Returns
        -------
        ndarray of shape (n_samples,)
            Labels from `classes_`.
        """
        class_indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[class_indices]

    def predict_score(self, X: Any) -> np.ndarray:
        """Compute the score that is above 0 where the decision is favorable.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_samples, n_features)
            Rows with the columns in `features_`.

        Returns
        -------
        ndarray of shape (n_samples,)
            The highest probability of a favorable label minus the highest of an unfavorable one.
        """
        probabilities, favorable = self.predict_proba(X), self.estimators_[0].favorable_classes_
        margin = probabilities[:, favorable].max(axis=1) - probabilities[:, ~favorable].max(axis=1)
        is_favorable = favorable[probabilities.argmax(axis=1)]
        return np.where(is_favorable, np.maximum(margin, np.finfo(float).tiny), margin)  # Ties follow predict


def _fit_on_sample(member: OrbisClassifier, table: LabelledTable) -> OrbisClassifier:
    rng = np.random.default_rng(member.random_state)
    targets = EncodedLabels.from_table(table, member.favorable_labels).targets
    intersections = pd.DataFrame({"group": table.groups.codes, "label": pd.factorize(targets)[0]})
    bootstrap = intersections.groupby(["group", "label"]).sample(frac=1, replace=True, random_state=rng)
    sample = table.take(bootstrap.index.to_numpy())
    X = sample.frame if table.has_column_names else sample.frame.to_numpy()
    return member.fit(X, sample.labels.to_numpy(), sample.weights)


def _fit_silently(member: OrbisClassifier, table: LabelledTable) -> OrbisClassifier:
    with suppress_warnings(RepairWarning):
        return _fit_on_sample(member, table)


def _predict_votes(member: OrbisClassifier, X: Any) -> np.ndarray:
    if hasattr(member, "predict_proba"):
        return member.predict_proba(X)
    return member.predict(X)[:, None] == member.classes_
