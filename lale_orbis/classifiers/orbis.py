"""`OrbisClassifier`: ORBIS as a scikit-learn meta-estimator."""

from dataclasses import dataclass, field
from typing import Any

from ..decisions.rules import Rule, Threshold
from ..repair.plan import RepairSizesMixin
from ..utils.errors import Parameter, ParameterError
from ..utils.reproducibility import draw_integer_seed
from ..utils.schemas import add_parameters_docstring, get_parameter_defaults
from .base import FairClassifier, parse_decision_rule
from .context import TrainingContext
from .fitting import OutcomeFit, fit_outcome_model
from .relabeling import RelabeledFit, fit_relabeled

_DEFAULT = get_parameter_defaults("orbis")


@add_parameters_docstring("orbis")
@dataclass(eq=False, repr=False, kw_only=True)
class OrbisClassifier(RepairSizesMixin, FairClassifier):
    """Repair imbalance and bias in the training rows, then fit the learner on them.

    The learner's preparation steps are fitted on the original rows only, and nothing is resampled at
    prediction time. A synthetic row has its first parent's `sample_weight`.

    With `method="relabel"`, the levels apply to the decisions. Models of the outcome and of the group relabel
    the training rows and are then discarded, so the fitted classifier holds one learner.

    Attributes
    ----------
    estimator_ : estimator
        The fitted learner. Its targets are 0 and 1, with 1 favorable (with more labels: unfavorable first).
    features_ : list
        The columns that predictions need.
    sizes_, levels_reached_, sample_indices_, parents_, fractions_
        As in `OrbisSampler`. With `method="weight"`, the new sizes are total weights.

    Examples
    --------
    >>> from lale_orbis.datasets import make_loans
    >>> X, y, info = make_loans(500)
    >>> model = OrbisClassifier(**info, method="weight", bias_repair_level=2).fit(X, y)
    >>> sorted(set(model.predict(X.drop(columns=["sex", "age"]))))
    ['approved', 'denied']
    """

    schema = "orbis"
    gives_verdict = False
    # Relabeling solves these. With other methods they are 0 and None.
    threshold_offset_: float = field(init=False)
    solved_calibration_: list[float] | None = field(init=False)

    imbalance_repair_level: float = _DEFAULT["imbalance_repair_level"]
    bias_repair_level: float = _DEFAULT["bias_repair_level"]
    sampling_strategy: str = _DEFAULT["sampling_strategy"]
    replacement: bool = _DEFAULT["replacement"]
    method: str = _DEFAULT["method"]
    combine: str = _DEFAULT["combine"]
    k_neighbors: int = _DEFAULT["k_neighbors"]
    neighbors: str = _DEFAULT["neighbors"]
    group_shift: dict[str, float] | None = None
    decision_threshold: float = _DEFAULT["decision_threshold"]
    calibration: list[float] | None = None
    pool_others: bool = _DEFAULT["pool_others"]
    time_feature: str | int | None = None
    drop_features: list | None = None
    n_jobs: int | None = None
    constraint: str = _DEFAULT["constraint"]
    selection_rate: float | None = None
    outcome_estimator: Any = None
    group_benefits: dict[str, list[float]] | None = None
    decision_rule: dict | None = None

    def _should_pool_others(self, X: Any) -> bool:
        return self.pool_others

    def _fit(self, context: TrainingContext) -> None:
        if self.decision_rule is not None and self.decision_rule_.estimates_groups:
            raise ParameterError(
                Parameter("decision_rule"),
                f" {self.decision_rule_.name!r} needs a model of the group. Use ParityClassifier.",
            )
        seed = draw_integer_seed(self.random_state)
        fit: OutcomeFit | RelabeledFit
        if self.method == "relabel":
            fit = fit_relabeled(self, context, seed)
            self.threshold_offset_, self.solved_calibration_ = fit.threshold, fit.calibration
        else:
            self._check_relabel_parameters_unused()
            fit = fit_outcome_model(self.estimator, context, context.full_split, seed, self)
            self.threshold_offset_, self.solved_calibration_ = 0.0, None
        assert fit.repaired is not None
        fit.repaired.set_fitted_attributes(self)
        self.score_model_ = fit.model
        self.small_groups_ = context.population.counts.list_undisclosable_groups()

    def _check_relabel_parameters_unused(self) -> None:
        for name in "constraint", "selection_rate", "outcome_estimator", "group_benefits":
            if getattr(self, name) != _DEFAULT[name]:
                raise ParameterError(
                    Parameter(name),
                    " applies only to ",
                    Parameter("method", "relabel"),
                    f", got {self.method!r}. Use that method, or omit {name}.",
                )

    @property
    def decision_rule_(self) -> Rule:
        if self.decision_rule is not None:
            return parse_decision_rule(self.decision_rule)
        return Threshold(self.decision_threshold + self.threshold_offset_)

    @property
    def calibration_(self) -> list | None:
        return self.solved_calibration_ if self.calibration is None else self.calibration
