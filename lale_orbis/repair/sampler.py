"""ORBIS as an imbalanced-learn sampler."""

from typing import Any, Self

from sklearn import get_config
from sklearn.base import BaseEstimator

from ..groups.labelled import LabelledTable
from ..utils.schemas import add_parameters_docstring, get_parameter_defaults
from .methods import repair_table, resolve_sampler_settings
from .plan import RepairPlan, RepairSizesMixin

_DEFAULTS = get_parameter_defaults("orbis")


@add_parameters_docstring("orbis")
class OrbisSampler(RepairSizesMixin, BaseEstimator):
    """Resample each group-and-class intersection to repair imbalance and bias together.

    The output has the container type and dtypes of the input. The kept original rows come first, unchanged
    and with their pandas index, followed by the synthetic rows. Those continue an integer index from its
    maximum, are "synthetic-0" and so on in a string index, and have their first parent's label in any other.

    Attributes
    ----------
    sizes_ : DataFrame
        Old and new size of each intersection. With `sample_weight`, these are total weights.
    levels_reached_ : dict
        The "imbalance" and "bias" levels that the new sizes reach.
    sample_indices_ : ndarray of shape (n_kept,)
        Indices of the kept original rows. With `replacement`, an index may repeat.
    parents_ : ndarray of shape (n_synthetic, 2)
        Indices of each synthetic row's parents. It has the label and the groups of the first.
    fractions_ : ndarray of shape (n_synthetic,)
        How far each synthetic row lies toward its second parent.

    Examples
    --------
    >>> from lale_orbis.datasets import make_loans
    >>> X, y, info = make_loans(2000)
    >>> sampler = OrbisSampler(**info, sampling_strategy="under", random_state=0)
    >>> X_new, y_new = sampler.fit_resample(X, y)
    >>> X_new.equals(X.iloc[sampler.sample_indices_])
    True

    References
    ----------
    Hirzel and Ram, "Oversampling to Repair Bias and Imbalance Simultaneously".
    """

    _estimator_type = "sampler"

    def __init__(
        self,
        *,
        favorable_labels: list,
        protected_attributes: list[dict],
        unfavorable_labels: list | None = None,
        imbalance_repair_level: float = _DEFAULTS["imbalance_repair_level"],
        bias_repair_level: float = _DEFAULTS["bias_repair_level"],
        sampling_strategy: str = _DEFAULTS["sampling_strategy"],
        replacement: bool = _DEFAULTS["replacement"],
        method: str = _DEFAULTS["method"],
        combine: str = _DEFAULTS["combine"],
        k_neighbors: int = _DEFAULTS["k_neighbors"],
        neighbors: str = _DEFAULTS["neighbors"],
        group_shift: dict[str, float] | None = None,
        categorical_features: list | None = None,
        n_jobs: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.favorable_labels = favorable_labels
        self.protected_attributes = protected_attributes
        self.unfavorable_labels = unfavorable_labels
        self.imbalance_repair_level = imbalance_repair_level
        self.bias_repair_level = bias_repair_level
        self.sampling_strategy = sampling_strategy
        self.replacement = replacement
        self.method = method
        self.combine = combine
        self.k_neighbors = k_neighbors
        self.neighbors = neighbors
        self.group_shift = group_shift
        self.categorical_features = categorical_features
        self.n_jobs = n_jobs
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Compute the new sizes, without resampling.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_samples, n_features)
            The rows, including the protected columns.
        y : array-like of shape (n_samples,)
            The labels.
        sample_weight : array-like of shape (n_samples,), default=None
            With weights, the repair applies to the total weight of each intersection.

        Returns
        -------
        self
        """
        settings = resolve_sampler_settings(self.get_params())
        table = LabelledTable.from_data(X, y, settings, sample_weight)
        RepairPlan.from_table(table, settings, uses_neighbors=True).set_fitted_attributes(self)
        table.set_feature_attributes(self)
        return self

    def fit_resample(self, X: Any, y: Any, sample_weight: Any = None) -> tuple:
        """Resample the rows.

        Parameters
        ----------
        X, y, sample_weight
            As in `fit`.

        Returns
        -------
        X_resampled, y_resampled
            The repaired rows and labels.
        sample_weight_resampled : ndarray
            Only with `sample_weight`. A synthetic row has its first parent's weight. Weights that are routed
            by `set_fit_request(sample_weight=True)` are not returned, as a pipeline expects two values.
        """
        repaired = repair_table(X, y, self.get_params(), sample_weight)
        repaired.rows.set_fitted_attributes(self)
        repaired.original.set_feature_attributes(self)
        if sample_weight is None or self._has_routed_weights():
            return repaired.X, repaired.y
        return repaired.X, repaired.y, repaired.rows.weights

    def get_metadata_routing(self) -> Any:
        """Ignore weights that were not requested, and extend a request for `fit` to `fit_resample`."""
        routing = super().get_metadata_routing()
        alias = routing.fit.requests["sample_weight"] or False
        routing.fit.add_request(param="sample_weight", alias=alias)
        # scikit-learn routes to `fit_resample` only after imbalanced-learn is imported.
        if hasattr(routing, "fit_resample") and routing.fit_resample.requests.get("sample_weight") is None:
            routing.fit_resample.add_request(param="sample_weight", alias=alias)
        return routing

    def _has_routed_weights(self) -> bool:
        if not get_config()["enable_metadata_routing"]:
            return False
        request = getattr(self.get_metadata_routing(), "fit_resample", None)
        return request is not None and bool(request.requests["sample_weight"])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.target_tags.required = True
        return tags
