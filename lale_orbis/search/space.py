"""The search space: a learner with its hyperparameters, and a repair with its levels.

Lale compiles the schemas into a Hyperopt expression, which maps a point to a value. The search also needs
the inverse, to start at the learners' defaults and to set the levels: see `find_nearest_point`.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from numbers import Real
from typing import Any, NamedTuple, Self

from hyperopt import hp, pyll, space_eval
from hyperopt.base import Domain
from lale.operators import BasePipeline, IndividualOp, Operator, OperatorChoice

from ..classifiers.steps import assemble_estimator, has_capability, has_own_monotone_constraints
from ..learners import convert_to_sklearn_steps
from ..operators import Orbis, default_estimators, lale_private
from .trials import LEVEL_NAMES, Point, is_resampling

DEFAULT_REPAIRS = ("none", "relabel", "weight", "smote")
_REQUIRED_CAPABILITIES = {"weight": "sample_weight", "parity": "predict_proba"}
# Defaults may lie outside the space. A point with this key stands for them, and gives TPE the nearest values.
_DEFAULTS_KEY = "defaults"
_WILDCARD = object()


@dataclass(frozen=True)
class ConfiguredLearner:
    """The learner at a point: a trainable Lale operator, or the user's scikit-learn estimator."""

    operator: Any

    @cached_property
    def steps(self) -> list:
        """Its named scikit-learn steps."""
        return convert_to_sklearn_steps(self.operator)

    @cached_property
    def estimator(self) -> Any:
        return assemble_estimator(self.steps)

    @cached_property
    def name(self) -> str:
        """The name of the last step."""
        if isinstance(self.operator, Operator):
            return _list_individual_operators(self.operator)[-1].name()
        return type(self.steps[-1][1]).__name__

    @cached_property
    def hyperparameters(self) -> dict[str, Any]:
        """The values that are set on its Lale operators, by "Operator.parameter"."""
        return {
            f"{operator.name()}.{name}": value if isinstance(value, int | float | str | None) else repr(value)
            for operator in _list_individual_operators(self.operator)
            for name, value in operator.hyperparams().items()
        }

    def supports_repair(self, repair: str) -> bool:
        capability = _REQUIRED_CAPABILITIES.get(repair)
        return capability is None or has_capability(self.steps[-1][1], capability)


class SearchSpace:
    """The space of `learner` under each of `repairs`. For either, None is the default.

    Examples
    --------
    >>> space = SearchSpace(None, ["weight"])
    >>> levels = {"imbalance_repair_level": 1, "bias_repair_level": 2}
    >>> space.decode_repair(space.replace_repair(space.start_points[0], "weight", **levels))
    ('weight', {'bias_repair_level': 2.0, 'imbalance_repair_level': 1.0})
    """

    def __init__(self, learner: Any, repairs: list[str] | None) -> None:
        self._learner_space = (
            _compile_default_learners() if learner is None else _LearnerSpace.compile(learner)
        )
        self._learners: dict[tuple, ConfiguredLearner] = {}
        self.repairs = list(DEFAULT_REPAIRS if repairs is None else repairs)
        # The unmitigated model is the reference, so it is tried even where it may not win.
        self._repair_choice = _compile_repairs(tuple(dict.fromkeys(["none", *self.repairs])))
        self._repair_labels = list_labels(self._repair_choice)

    @property
    def domain(self) -> Domain:
        """The whole space, as Hyperopt's algorithms take it."""
        return _create_domain(self._learner_space.expression, self._repair_choice)

    @cached_property
    def start_points(self) -> list[Point]:
        """Unrepaired points at the schemas' defaults, which together cover every option of every choice."""
        return [self.replace_repair(point, "none") for point in self._learner_space.start_points]

    def drop_repair(self, point: Point) -> Point:
        """Return the part of a point that determines the learner."""
        return {label: value for label, value in sorted(point.items()) if label not in self._repair_labels}

    def replace_repair(self, point: Point, repair: str, **levels: float) -> Point:
        return self.drop_repair(point) | find_nearest_point(self._repair_choice, {repair: levels})

    def decode_repair(self, point: Point) -> tuple[str, dict[str, float]]:
        """Return the repair at a point, and its levels."""
        ((repair, levels),) = space_eval(self._repair_choice, point).items()
        return repair, levels

    def decode_learner(self, point: Point) -> ConfiguredLearner:
        point = self.drop_repair(point)
        if (key := tuple(point.items())) not in self._learners:
            self._learners[key] = ConfiguredLearner(self._learner_space.instantiate_learner(point))
        return self._learners[key]

    def list_supported_repairs(self, *points: Point) -> list[str]:
        """List the allowed repairs that the learners at all of `points` can use."""
        repairs = self.repairs
        for learner in map(self.decode_learner, points):
            repairs = list(filter(learner.supports_repair, repairs))
            if "parity" in repairs and has_own_monotone_constraints(learner.estimator):
                repairs.remove("parity")  # it would undo them
        return repairs


@dataclass(frozen=True)
class _LearnerSpace:
    """A planned learner with its compiled expression. It is immutable, so searches can share it."""

    planned: Any
    expression: pyll.Apply
    start_points: list[Point]

    @classmethod
    def compile(cls, learner: Any) -> Self:
        for part in _walk_operators(learner):
            implementation = part.impl_class if isinstance(part, IndividualOp) else type(part)
            if getattr(implementation, "schema", None) in ("orbis", "parity", "bagging"):
                raise ValueError("The search adds the repair itself. Pass only the learner as estimator.")
        if not isinstance(learner, Operator):
            return cls(learner, pyll.as_apply({}), [{}])
        planned = lale_private.freeze_sklearn_steps(learner)
        expression = pyll.as_apply(lale_private.build_hyperopt_space(planned))
        start_points = [
            find_nearest_point(expression, _get_variant_values(planned, index, True)) | {_DEFAULTS_KEY: index}
            for index in range(_count_variants(planned))
        ]
        return cls(planned, expression, start_points if list_labels(expression) else [{}])

    def instantiate_learner(self, point: Point) -> Any:
        if not isinstance(self.planned, Operator):
            return self.planned
        if _DEFAULTS_KEY in point:
            values = _get_variant_values(self.planned, int(point[_DEFAULTS_KEY]), include_defaults=False)
        else:
            values = space_eval(self.expression, point)
        return lale_private.instantiate_operator(self.planned, values)


@cache
def _compile_default_learners() -> _LearnerSpace:
    return _LearnerSpace.compile(default_estimators())


@cache
def _compile_repairs(repairs: tuple[str, ...]) -> pyll.Apply:
    """Build a choice among `{repair: levels}`. The repairs share their levels, so TPE learns from all."""
    # The ranges of the levels do not depend on the fairness information.
    orbis = Orbis(favorable_labels=[1], protected_attributes=[{"feature": 0}])
    expression = lale_private.build_hyperopt_space(orbis)
    levels = {name: expression[name] for name in LEVEL_NAMES}
    levels_by_repair = dict.fromkeys(filter(is_resampling, repairs), levels)
    # Relabeling repairs the decisions, where bias level 1 is parity already.
    levels_by_repair["relabel"] = levels | {"bias_repair_level": hp.uniform("relabel_bias_level", 0, 1)}
    return hp.choice("repair", [{name: levels_by_repair.get(name, {})} for name in repairs])


@lru_cache(maxsize=4)
def _create_domain(learner_expression: pyll.Apply, repair_choice: pyll.Apply) -> Domain:
    return Domain(lambda _: 0, pyll.as_apply({"learner": learner_expression, "repair": repair_choice}))


def _walk_operators(planned: Any) -> Iterator[Any]:
    """Yield an operator, and recursively the steps of a pipeline or the options of a choice."""
    yield planned
    if isinstance(planned, OperatorChoice | BasePipeline):
        for step in planned.steps_list():
            yield from _walk_operators(step)


def _list_individual_operators(planned: Any) -> list[IndividualOp]:
    return [part for part in _walk_operators(planned) if isinstance(part, IndividualOp)]


def _get_nested_operators(operator: IndividualOp) -> dict[str, Operator]:
    return {name: value for name, value in operator.hyperparams().items() if isinstance(value, Operator)}


def _count_variants(planned: Any) -> int:
    """Count the trainable learners that it takes to cover every option of every choice."""
    if isinstance(planned, OperatorChoice):
        return sum(map(_count_variants, planned.steps_list()))
    if isinstance(planned, BasePipeline):
        return max(map(_count_variants, planned.steps_list()), default=1)
    return max(map(_count_variants, _get_nested_operators(planned).values()), default=1)


def _get_variant_values(planned: Any, variant: int, include_defaults: bool) -> Any:
    """Return one variant in the form that the expression evaluates to.

    That is a list for a pipeline, `{option: ...}` for a choice and a dict of hyperparameters for an operator.
    """
    if isinstance(planned, BasePipeline):
        return [_get_variant_values(step, variant, include_defaults) for step in planned.steps_list()]
    if isinstance(planned, OperatorChoice):
        options = planned.steps_list()
        variants = [
            (index, inner) for index, option in enumerate(options) for inner in range(_count_variants(option))
        ]
        index, inner = variants[variant % len(variants)]
        values = _get_variant_values(options[index], inner, include_defaults)
        return {str(index): values} if len(options) > 1 else values
    nested = {
        name: _get_variant_values(operator, variant, include_defaults)
        for name, operator in _get_nested_operators(planned).items()
    }
    if include_defaults:
        return {**planned.get_defaults(), **planned.hyperparams(), **nested}
    return {name: lale_private.wrap_nested_values(values) for name, values in nested.items()}


class _PointMatch(NamedTuple):
    point: Point
    mismatch_count: float  # the parts of the point's value that differ in kind from the target's


def list_labels(expression: pyll.Apply) -> set[str]:
    """List the names of the numbers and choices in an expression."""
    return {node.pos_args[0].obj for node in pyll.dfs(expression) if node.name == "hyperopt_param"}


def find_nearest_point(expression: pyll.Apply, target: Any) -> Point:
    """Find the point whose value is nearest to `target`. An omitted number gets the middle of its range.

    Examples
    --------
    >>> expression = pyll.as_apply({"a": hp.uniform("x", 0, 1), "b": hp.choice("y", "pq")})
    >>> find_nearest_point(expression, {"a": 3, "b": "q"})
    {'x': 1.0, 'y': 1}
    """
    return _match_node(expression, target).point


def _match_node(node: pyll.Apply, target: Any) -> _PointMatch:
    """Traverse the expression graph and the target value together."""
    match node.name:
        case "literal":
            differs = target is not _WILDCARD and repr(lale_private.unwrap_constant(node.obj)) != repr(target)
            return _PointMatch({}, float(differs))
        case "hyperopt_param":  # a labeled number with a distribution
            return _match_number(node, target)
        case "switch":  # a labeled choice
            selector, *options = node.pos_args
            matches = [_match_node(option, target) for option in options]
            index, best = min(enumerate(matches), key=lambda entry: entry[1].mismatch_count)
            return _PointMatch({selector.pos_args[0].obj: index} | best.point, best.mismatch_count)
        case "pos_args":  # a list
            if not isinstance(target, list | tuple) or len(target) != len(node.pos_args):
                target = [_WILDCARD] * len(node.pos_args)
            return _merge_matches(map(_match_node, node.pos_args, target, strict=True))
        case "dict":
            return _match_dict(node, target if isinstance(target, dict) else {})
    return _merge_matches(_match_node(child, target) for child in node.pos_args)  # a conversion, as to int


def _merge_matches(matches: Iterable[_PointMatch]) -> _PointMatch:
    matches = list(matches)
    point = {label: value for match in matches for label, value in match.point.items()}
    return _PointMatch(point, sum(match.mismatch_count for match in matches))


def _match_number(node: pyll.Apply, target: Any) -> _PointMatch:
    label, distribution = node.pos_args
    limits = [float(limit.obj) for limit in distribution.pos_args[:2]]
    low, high = (0, limits[0] - 1) if distribution.name == "randint" else limits
    middle = (low + high) / 2
    if "log" in distribution.name:
        low, middle, high = map(math.exp, (low, middle, high))
    is_number = isinstance(target, Real)
    value = min(max(target, low), high) if is_number else middle
    is_integer = distribution.name.startswith(("q", "randint"))
    differs = not is_number and target is not _WILDCARD
    return _PointMatch({label.obj: round(value) if is_integer else float(value)}, float(differs))


def _match_dict(node: pyll.Apply, target: dict) -> _PointMatch:
    children = dict(node.named_args)
    # An option of a choice is a dict whose one key identifies it. An operator has a "name".
    is_option = len(children) == 1 and "name" not in children
    if is_option and target and not children.keys() <= target.keys():
        return _PointMatch({}, math.inf)

    # Lale compiles an operator to "getitem" nodes on one choice among its hyperparameter combinations.
    items = {key: child for key, child in children.items() if child.name == "getitem"}
    matches = [_match_node(children[key], target.get(key, _WILDCARD)) for key in children if key not in items]
    if items:
        combinations = next(iter(items.values())).pos_args[0]
        target_combination = [_WILDCARD] * len(combinations.pos_args[1].pos_args)
        for key, item in items.items():
            target_combination[item.pos_args[1].obj] = target.get(key, _WILDCARD)
        matches.append(_match_node(combinations, target_combination))
    return _merge_matches(matches)
