"""`ParityClassifier`: estimate group and outcome, and decide by a rule that meets a constraint."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from ..decisions.rules import ParityRule, Rule
from ..decisions.scores import OTHER_GROUPS, GroupClasses, Scores
from ..groups import Groups
from ..learners import convert_to_sklearn_steps
from ..utils.reproducibility import create_generator, draw_integer_seed
from ..utils.schemas import add_parameters_docstring, get_parameter_defaults
from ..utils.validation import format_values
from .base import FairClassifier, GoalParameters, parse_decision_rule
from .context import RowSplit, TrainingContext
from .fitting import cross_validate_outcome, fit_outcome_model
from .group_models import GroupModelFitter, fit_joint_model, list_monotone_columns
from .score_models import ModelInput
from .steps import assemble_estimator, has_own_monotone_constraints

_DEFAULT = get_parameter_defaults("parity")


@add_parameters_docstring("parity")
@dataclass(eq=False, repr=False, kw_only=True)
class ParityClassifier(GoalParameters, FairClassifier):
    """Estimate each row's group and outcome, then solve for the decision rule.

    The learner is fitted on the intersections of group and class. With a `group_estimator` or
    monotone columns, it learns the outcome alone, and a second learner the group.

    Decisions are deterministic and read no protected column, but they depend on an estimate of
    group membership from the other columns. The learner needs `predict_proba`.

    Attributes
    ----------
    rule_ : dict
        For each group, the weights of its [unfavorable, favorable] probabilities. A row is decided
        favorable where the weighted sum is positive. Groups that are too small to learn share one entry.
    verdict_ : str or None
        "met", "inconclusive" or "not met", on out-of-fold rows. None if a rule was passed.
    features_ : list
        The columns that predictions need.

    Examples
    --------
    >>> from lale_orbis.datasets import make_loans
    >>> X, y, info = make_loans(3000)
    >>> by_sex = info | {"protected_attributes": [{"feature": "sex"}]}
    >>> list(ParityClassifier(**by_sex, random_state=0).fit(X, y).rule_)
    ['sex=Female', 'sex=Male']
    """

    schema = "parity"
    knots_: list | None = field(init=False)

    group_estimator: Any = None
    cv: int = _DEFAULT["cv"]
    rule: dict[str, list[float]] | None = None
    calibration: list | None = None
    time_feature: str | int | None = None
    decision_rule: dict | None = None

    @property
    def decision_rule_(self) -> Rule:
        if self.decision_rule is not None:
            return parse_decision_rule(self.decision_rule)
        return ParityRule(self.weights_)

    @property
    def calibration_(self) -> list | None:
        return self.knots_

    def set_decision_params(self, **hyperparameters: Any) -> Self:
        """Change the decision rule and its calibration, without fitting the learners again.

        Parameters
        ----------
        **hyperparameters
            `rule` or `decision_rule`, and `calibration`.

        Returns
        -------
        self
        """
        self.set_params(**hyperparameters)
        self._set_rule(dict(hyperparameters.get("rule") or self.rule_), self.calibration)
        return self

    def _should_pool_others(self, X: Any) -> bool:
        """Infer from the group names in `rule` whether it was solved with non-reference values pooled."""
        names = set(dict(self.rule or {}))
        if not names or names <= {*Groups.of(X, self.protected_attributes).names, OTHER_GROUPS}:
            return False
        return names >= set(Groups.of(X, self.protected_attributes, pool_others=True).names)

    def _fit(self, context: TrainingContext) -> None:
        estimator = assemble_estimator(convert_to_sklearn_steps(self.estimator))
        if has_own_monotone_constraints(estimator):
            raise ValueError(
                "A parity rule would undo this learner's own monotone constraints. Use OrbisClassifier, or "
                "pass the constraints as monotonic_cst, with a default learner."
            )
        monotone = list_monotone_columns(estimator, context)
        classes, seed = self._resolve_group_classes(context), draw_integer_seed(self.random_state)
        groups = GroupModelFitter(self.group_estimator, context, classes, seed, monotone)
        is_joint = self.group_estimator is None and not monotone
        if is_joint:
            self.score_model_ = fit_joint_model(estimator, context, context.full_split, classes, seed)
        else:
            outcome_model = fit_outcome_model(estimator, context, context.full_split, seed).model
            self.score_model_ = groups.fit_score_model(outcome_model)
        self.small_groups_ = context.population.counts.list_undisclosable_groups()
        if self.rule is not None or self.decision_rule is not None:
            self._adopt_rule(context, classes)
            return

        def predict_joint(split: RowSplit, rows: ModelInput) -> np.ndarray:
            return (
                fit_joint_model(estimator, context, split, classes, seed)
                .predict_output(rows)
                .scores.get_joint()
            )

        splits = context.make_folds(self.cv, create_generator(seed))
        if is_joint:
            joint = context.predict_out_of_fold(predict_joint, splits)
        else:
            joint = groups.cross_validate(
                cross_validate_outcome(estimator, context, splits, seed), splits
            ).get_joint()
        scores = Scores.from_joint(joint, classes)
        rule, calibration = self._select_rule(
            context, self.score_model_, scores, [ParityRule], bool(monotone)
        )
        self._set_rule(dict(zip(classes.names, rule.weights, strict=True)), calibration)

    def _resolve_group_classes(self, context: TrainingContext) -> GroupClasses:
        if self.rule is None:
            return GroupClasses.from_population(context.population)
        group_names, weights = context.table.groups.names, dict(self.rule)
        if OTHER_GROUPS not in weights and (missing := [name for name in group_names if name not in weights]):
            raise ValueError(
                f"rule has no weights for {format_values(missing)}. Pass rule=None to solve for this table."
            )
        return GroupClasses.from_names(list(weights), group_names)

    def _adopt_rule(self, context: TrainingContext, classes: GroupClasses) -> None:
        """Use the rule in the parameters, and fit its calibration on the training rows if none was passed."""
        weights = dict(self.rule or {})
        self._set_rule({name: list(weights[name]) for name in classes.names if weights}, None)
        if self.calibration is None:
            scores = self.score_model_.predict_output(context.get_input(context.full_split.test)).scores
            self.knots_ = self.decision_rule_.fit_calibration(scores, context.population)

    def _set_rule(self, weights_by_group: dict[str, list[float]], calibration: list | None) -> None:
        self.rule_, self.weights_ = weights_by_group, list(weights_by_group.values())
        self.knots_ = calibration if self.calibration is None else self.calibration
