"""Translate a classifier's learners and decision rule to one ONNX model.

Scores and probabilities are matrices of doubles, with one row for each input row.
"""

import json
from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper
from sklearn.base import is_classifier

from .. import __version__
from ..classifiers.base import FairClassifier
from ..classifiers.score_models import JointModel, OutcomeAndGroupModel, OutcomeModel, PrefitModel, get_steps
from ..decisions.rules import ParityRule, Threshold
from ..fairness.counts import INELIGIBLE_SCORE
from ..learners import BoostingClassifier, LogisticClassifier, TablePreparation
from ..learners.averages import AverageClassifier, has_log_odds_output
from ..learners.forest import Forest
from .inputs import CONVENTIONS, OUTPUT_NAMES, InputColumns
from .onnx_graph import DOUBLE, ML_DOMAIN, OPSETS, STRING, Comparison, GraphBuilder, TreeEnsembleBuilder
from .onnx_preparation import CodeTensor, InputTable, bin_numbers, build_rule_mask
from .scorecard import get_coefficients

_FLOAT32_TOLERANCE = 1e-5
_MIN_PROBABILITY = 1e-7
_ONNXMLTOOLS_OPSET = 15  # The newest that onnxmltools writes.

type _Features = InputTable | CodeTensor | str  # A string names a float matrix.


def build_onnx_model(model: FairClassifier, columns: InputColumns) -> onnx.ModelProto:
    """Return a checked ONNX model from the raw `columns` to the score and the decision."""
    graph = GraphBuilder([*OUTPUT_NAMES, *(column.input for column in columns.values())])
    scores = _build_scores(model, InputTable(graph, columns, model.learner_features_))
    if graph.has_converted_steps:
        # A forest's tied vote scores exactly 0, and rounding errors must not make it favorable.
        is_tie = graph.add_op("Less", graph.add_op("Abs", scores), _FLOAT32_TOLERANCE)
        scores = graph.add_op("Where", is_tie, 0.0, scores)
    for rule in model.policy_.eligibility:
        is_passing = build_rule_mask(graph, rule, columns[rule.feature])
        scores = graph.add_op("Where", is_passing, scores, INELIGIBLE_SCORE)
    score_name, favorable_name = OUTPUT_NAMES
    graph.add_node("Reshape", [scores, [-1]], [score_name])
    graph.add_node("Greater", [score_name, 0.0], [favorable_name])

    declare = helper.make_tensor_value_info
    inputs = [
        declare(item.input, DOUBLE if item.kind == "number" else STRING, [None, 1], CONVENTIONS[item.kind])
        for item in columns.values()
    ]
    outputs = [declare(score_name, DOUBLE, [None]), declare(favorable_name, TensorProto.BOOL, [None])]
    exported = graph.build_model(inputs, outputs)
    exported.producer_name, exported.producer_version = "lale-orbis", __version__
    exported.doc_string = "From raw columns to a score and a decision, which is favorable above 0."
    helper.set_model_props(exported, _build_metadata(model, columns))
    onnx.checker.check_model(exported)
    return exported


def _build_metadata(model: FairClassifier, columns: InputColumns) -> dict[str, str]:
    entries = {
        "columns": [
            {"name": str(key), "input": item.input, "kind": item.kind} for key, item in columns.items()
        ],
        "eligibility": [rule.describe() for rule in model.policy_.eligibility],
        "conventions": CONVENTIONS,
        "favorable_labels": model.classes_[model.favorable_classes_].tolist(),
        "unfavorable_labels": model.classes_[~model.favorable_classes_].tolist(),
        "estimates_groups": model.decision_rule_.estimates_groups,
    }
    return {key: json.dumps(value, ensure_ascii=False, default=str) for key, value in entries.items()}


def _build_scores(model: FairClassifier, table: InputTable) -> str:
    """Translate `predict_score`, as a matrix of one column."""
    rule, score_model, graph = model.decision_rule_, model.score_model_, table.graph
    if isinstance(rule, Threshold):
        return graph.add_affine(_build_log_odds(score_model, table), 1, -rule.threshold)
    if not isinstance(rule, ParityRule):
        raise _make_unsupported_error(rule, "this rule has no ONNX translation")
    weights = np.array(rule.weights, dtype=float)
    if isinstance(score_model, JointModel):
        by_class = _build_probabilities(graph, *_apply_transformers(graph, model.steps_, table))
        return graph.add_op("MatMul", by_class, score_model.cell_shares @ weights.reshape(-1, 1))
    assert isinstance(score_model, OutcomeAndGroupModel)
    log_odds = graph.add_affine(_build_log_odds(score_model.outcome, table), *score_model.platt or (1, 0))
    group_scores = graph.add_op("Gemm", graph.add_op("Sigmoid", log_odds), np.diff(weights).T, weights[:, 0])
    table = replace(table, names=score_model.select_group_columns(table.names))
    membership = _build_probabilities(graph, *_apply_transformers(graph, score_model.all_group_steps, table))
    return graph.add_op("ReduceSum", graph.add_op("Mul", membership, group_scores), [1])


def _build_log_odds(score_model: Any, table: InputTable) -> str:
    """Translate the outcome's score, as `score_models.compute_learner_output` defines it."""
    if isinstance(score_model, OutcomeAndGroupModel):
        return _build_log_odds(score_model.outcome, table)
    if not isinstance(score_model, OutcomeModel | PrefitModel):
        raise _make_unsupported_error(score_model, "this score model has no ONNX translation")
    if isinstance(score_model, PrefitModel):
        table = replace(table, names=score_model.input_columns, constants=score_model.constants)
    graph, favorable = table.graph, score_model.favorable
    learner, features = _apply_transformers(graph, get_steps(score_model.estimator), table)

    if len(favorable) == 2 and (has_log_odds_output(learner) or get_coefficients(learner)):
        scores = _build_decision_function(graph, learner, features)
        if hasattr(learner, "predict_proba") and not has_log_odds_output(learner):
            limit = np.log(1 / _MIN_PROBABILITY - 1)
            scores = graph.add_op("Clip", scores, -limit, limit)
        return graph.add_affine(scores, 1 if favorable[1] else -1, 0)
    if hasattr(learner, "predict_proba"):
        class_to_outcome = np.column_stack([~favorable, favorable]).astype(float)
        by_outcome = graph.add_op("MatMul", _build_probabilities(graph, learner, features), class_to_outcome)
        logs = graph.add_op("Log", graph.add_op("Clip", by_outcome, _MIN_PROBABILITY, 1 - _MIN_PROBABILITY))
        return graph.add_op("MatMul", logs, [[-1.0], [1.0]])
    margins = _build_decision_function(graph, learner, features)
    sides = (graph.take_columns(margins, np.flatnonzero(mask)) for mask in (favorable, ~favorable))
    return graph.add_op("Sub", *(graph.add_op("ReduceMax", side, [1]) for side in sides))


def _apply_transformers(graph: GraphBuilder, steps: list, features: _Features) -> tuple[Any, _Features]:
    """Translate all steps but the last. Return the last step and its input."""
    *transformers, learner = steps
    for step in transformers:
        if isinstance(step, TablePreparation) and isinstance(features, InputTable):
            features = features.apply_preparation(step)
        else:
            features = _add_converted_step(graph, step, _get_matrix(step, features))
    return learner, features


def _get_matrix(step: Any, features: _Features) -> str:
    assert not isinstance(features, InputTable)  # `build_input_columns` rejects a learner without Prepare.
    if isinstance(features, str):
        return features
    if features.form == "linear":
        raise _make_unsupported_error(step, "only this package's learners can follow Prepare(form='linear')")
    return features.build_matrix()


def _build_probabilities(graph: GraphBuilder, learner: Any, features: _Features) -> str:
    if not (has_log_odds_output(learner) or get_coefficients(learner)):
        return graph.cast_to(_add_converted_step(graph, learner, _get_matrix(learner, features)), DOUBLE)
    scores = _build_decision_function(graph, learner, features)
    if len(learner.classes_) == 2:
        scores = graph.add_op("Mul", scores, [0.0, 1.0])
    return graph.add_op("Softmax", scores, axis=1)


def _build_decision_function(
    graph: GraphBuilder, learner: Any, features: _Features, weight: float = 1
) -> str:
    """Return `weight` times the scores: one column for two classes, and otherwise one for each class."""
    if isinstance(learner, AverageClassifier):
        members = zip(learner.estimators_, weight * np.asarray(learner.weights_), strict=True)
        return graph.add_op("Sum", *(_build_member(graph, learner, features, *member) for member in members))
    if isinstance(learner, BoostingClassifier):
        if learner.bins_ is not None:
            offsets = np.cumsum([0, *learner.forest_.n_codes])
            numbers = graph.cast_to(_get_matrix(learner, features), DOUBLE)
            floats = bin_numbers(graph, numbers, learner.bins_, offsets)
            features = CodeTensor(graph, floats, np.arange(len(learner.bins_)), offsets, "trees")
        assert isinstance(features, CodeTensor)
        forest = replace(learner.forest_, leaf_values=weight * learner.forest_.leaf_values)
        return graph.cast_to(_sum_leaves(features, forest, weight * learner.intercept_), DOUBLE)
    if (coefficients := get_coefficients(learner)) is None:
        raise _make_unsupported_error(learner, "it has no probabilities and is not linear")
    weights, intercepts = weight * coefficients[0], weight * coefficients[1]
    if isinstance(learner, LogisticClassifier) and isinstance(features, CodeTensor):
        weights[: features.offsets[1]] += intercepts  # Every row has exactly one code of the first column.
        return graph.add_op("ReduceSum", graph.add_op("Gather", weights, features.integers), [1], keepdims=0)
    products = graph.add_op("MatMul", graph.cast_to(_get_matrix(learner, features), DOUBLE), weights)
    return graph.add_op("Add", products, intercepts)


def _build_member(graph: GraphBuilder, average: Any, features: _Features, member: Any, weight: float) -> str:
    learner, features = _apply_transformers(graph, get_steps(member), features)
    if has_log_odds_output(learner):
        return _build_decision_function(graph, learner, features, weight)
    identity = np.eye(len(average.classes_))
    to_all_classes = identity[np.isin(average.classes_, learner.classes_)]
    by_class = graph.add_op("MatMul", _build_probabilities(graph, learner, features), to_all_classes)
    logs = graph.add_op("Log", graph.add_op("Max", by_class, _MIN_PROBABILITY))
    return graph.add_op("MatMul", logs, weight * (np.diff(identity) if len(identity) == 2 else identity))


def _sum_leaves(codes: CodeTensor, forest: Forest, intercepts: np.ndarray) -> str:
    """Translate a forest. A split on a set of codes becomes a chain of comparisons."""
    ensemble = TreeEnsembleBuilder()

    def add_subtree(tree: int, split: int) -> int:
        if split < 0 or forest.columns[tree, split] < 0:
            return ensemble.add_leaf(forest.outputs[tree], forest.leaf_values[tree, max(~split, 0)])
        column = forest.columns[tree, split]
        bits = np.unpackbits(forest.left_codes[tree, split], count=forest.n_codes[column], bitorder="little")
        is_left = bits.astype(bool)
        if codes.offsets[column + 1] - codes.offsets[column] > len(is_left):
            is_left = np.append(is_left, is_left[0])  # All larger codes are treated as code 0.
        comparisons = [_list_comparisons(mask, codes.offsets[column]) for mask in (is_left, ~is_left)]
        side = int(len(comparisons[1]) < len(comparisons[0]))
        chain = [ensemble.add_split(codes.column_indices[column], item) for item in comparisons[side]]
        true_child = add_subtree(tree, forest.children[tree, split, side])
        false_child = add_subtree(tree, forest.children[tree, split, 1 - side])
        for node, next_node in zip(chain, [*chain[1:], false_child], strict=True):
            ensemble.link_children(node, true_child, next_node)
        return chain[0]

    for tree in range(len(forest.columns)):
        ensemble.start_tree()
        add_subtree(tree, 0)
    for output_index, intercept in enumerate(intercepts):
        ensemble.start_tree()
        ensemble.add_leaf(output_index, intercept)
    return ensemble.add_to_graph(codes.graph, codes.floats, len(intercepts), use_doubles=False)


def _list_comparisons(is_member: np.ndarray, offset: int) -> list[Comparison]:
    """Return comparisons whose disjunction is true exactly for the members. A run at either end takes one."""
    nonmembers = np.flatnonzero(~is_member)
    if not len(nonmembers):
        return [("BRANCH_GTE", offset)]
    first, last = nonmembers[0], nonmembers[-1]
    comparisons: list[Comparison] = [("BRANCH_LT", offset + first)] * bool(first > 0)
    comparisons += [("BRANCH_GT", offset + last)] * bool(last < len(is_member) - 1)
    comparisons += [("BRANCH_EQ", offset + first + code) for code in np.flatnonzero(is_member[first:last])]
    return comparisons or [("BRANCH_LT", offset)]


def _add_converted_step(graph: GraphBuilder, step: Any, matrix: str) -> str:
    """Inline a third-party step. Return a transformer's output or a classifier's probabilities."""
    try:
        model = _convert_step(step)
    except ImportError:
        raise
    except Exception as error:  # Each converter raises its own exception types.
        cause = (str(error).strip() or type(error).__name__).splitlines()[0][:200]
        raise _make_unsupported_error(step, f"the standard converters cannot handle it ({cause})") from error
    if domains := {node.domain for node in model.graph.node} - {*OPSETS, "ai.onnx"}:
        raise _make_unsupported_error(step, f"it would need operators of {', '.join(sorted(domains))}")

    subgraph = onnx.compose.add_prefix_graph(model.graph, graph.make_name("converted_"))
    output = subgraph.output[-1].name
    graph.add_node("Identity", [matrix], [subgraph.input[0].name])
    for node in subgraph.node:
        if node.op_type == "ZipMap":  # It would convert the probabilities to dictionaries.
            output = node.input[0]
        else:
            graph.nodes.append(node)
    graph.constants += subgraph.initializer
    graph.has_converted_steps = True
    return output


def _convert_step(step: Any) -> onnx.ModelProto:
    library = type(step).__module__.partition(".")[0]
    if library == "catboost":  # Its built-in converter writes only to files.
        with TemporaryDirectory() as directory:
            step.save_model(f"{directory}/model.onnx", format="onnx")
            return onnx.load(f"{directory}/model.onnx")
    if library not in ("lightgbm", "xgboost"):
        from skl2onnx import convert_sklearn
        from skl2onnx.common.data_types import FloatTensorType

        return convert_sklearn(
            step,
            initial_types=[("X", FloatTensorType([None, step.n_features_in_]))],
            options={id(step): {"zipmap": False}} if is_classifier(step) else None,
            target_opset=OPSETS | {ML_DOMAIN: 3},
        )

    import onnxmltools
    from onnxmltools.convert.common import data_types

    types = [("X", data_types.FloatTensorType([None, step.n_features_in_]))]
    options = {"initial_types": types, "target_opset": _ONNXMLTOOLS_OPSET}
    if library == "lightgbm":
        return onnxmltools.convert_lightgbm(step, zipmap=False, **options)
    return onnxmltools.convert_xgboost(step, **options)


def _make_unsupported_error(step: Any, reason: str) -> ValueError:
    return ValueError(
        f"{type(step).__name__} cannot be exported: {reason}. Use Logistic or Boosting instead."
    )
