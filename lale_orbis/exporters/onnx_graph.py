"""Builders for an ONNX graph and for its tree ensemble nodes. Tensors are identified by name."""

from collections import defaultdict
from collections.abc import Iterable
from copy import copy
from itertools import count
from typing import Any, Self

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

ML_DOMAIN = "ai.onnx.ml"
OPSETS = {"": 20, ML_DOMAIN: 4}  # The first versions with string operators.
FLOAT, DOUBLE, INT64, STRING = TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.INT64, TensorProto.STRING
_IR_VERSION = 9
_ML_OPERATORS = {"LabelEncoder", "TreeEnsembleRegressor"}

type Comparison = tuple[str, float]  # An ONNX node mode, such as "BRANCH_LEQ", and the value to compare with.


class GraphBuilder:
    """Collect nodes and constants, under generated names that differ from `reserved_names`.

    Single-row latency grows with the node count, so callers process all columns of a kind in one node.
    """

    def __init__(self, reserved_names: Iterable[str]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self.has_converted_steps = False
        self._counter = count()
        self._prefix = "_" * (1 + max(len(name) - len(name.lstrip("_")) for name in reserved_names))

    def make_name(self, hint: str) -> str:
        return f"{self._prefix}{next(self._counter)}_{hint}"

    def add_constant(self, value: Any) -> str:
        array = np.asarray(value)
        array = array.astype(object) if array.dtype.kind == "U" else array
        self.constants.append(numpy_helper.from_array(array, self.make_name("constant")))
        return self.constants[-1].name

    def add_node(self, operator: str, inputs: Iterable[Any], outputs: list[str], **attributes: Any) -> None:
        """Add a node. A string input is a tensor's name, and any other input becomes a constant."""
        names = [value if isinstance(value, str) else self.add_constant(value) for value in inputs]
        domain = ML_DOMAIN if operator in _ML_OPERATORS else ""
        self.nodes.append(helper.make_node(operator, names, outputs, domain=domain, **attributes))

    def add_op(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node with one output, and return that output's name."""
        output = self.make_name(operator)
        self.add_node(operator, inputs, [output], **attributes)
        return output

    def cast_to(self, tensor: str, element_type: int) -> str:
        return self.add_op("Cast", tensor, to=element_type)

    def add_affine(self, tensor: str, scale: float, shift: float) -> str:
        scaled = tensor if scale == 1 else self.add_op("Mul", tensor, float(scale))
        return scaled if shift == 0 else self.add_op("Add", scaled, float(shift))

    def stack_columns(self, matrices: list[str]) -> str:
        return matrices[0] if len(matrices) == 1 else self.add_op("Concat", *matrices, axis=1)

    def take_columns(self, tensor: str, indices: Any) -> str:
        """Compute `tensor[..., indices]`."""
        return self.add_op("Gather", tensor, np.asarray(indices, dtype=np.int64), axis=-1)

    def map_strings(
        self, texts: str, table: dict[str, float], default: float, dtype: type = np.float64
    ) -> str:
        return self.add_op(
            "LabelEncoder",
            texts,
            keys_strings=list(table),
            values_tensor=numpy_helper.from_array(np.array(list(table.values()), dtype)),
            default_tensor=numpy_helper.from_array(np.array([default], dtype)),
        )

    def create_branch(self) -> Self:
        """Return a builder for one branch of an `If` node. It can read this graph's tensors."""
        branch = copy(self)
        branch.nodes, branch.constants = [], []
        return branch

    def build_branch(self, output_name: str) -> onnx.GraphProto:
        output = helper.make_tensor_value_info(output_name, DOUBLE, None)
        return helper.make_graph(self.nodes, self.make_name("branch"), [], [output], self.constants)

    def build_model(self, inputs: list, outputs: list) -> onnx.ModelProto:
        return helper.make_model(
            helper.make_graph(self.nodes, "decision", inputs, outputs, self.constants),
            opset_imports=[helper.make_opsetid(*opset) for opset in OPSETS.items()],
            ir_version=_IR_VERSION,
        )


class TreeEnsembleBuilder:
    """Collect the attributes of a TreeEnsembleRegressor. Add each node before its children."""

    def __init__(self) -> None:
        self._attributes: dict[str, list] = defaultdict(list)
        self._tree_id = -1

    def start_tree(self) -> None:
        self._tree_id += 1
        self._node_ids = count()

    def add_split(self, column_index: int, comparison: Comparison) -> int:
        """Add a node, and return its index for `link_children`."""
        self._append_attributes(
            nodes_treeids=self._tree_id,
            nodes_nodeids=next(self._node_ids),
            nodes_featureids=int(column_index),
            nodes_modes=comparison[0],
            nodes_values=float(comparison[1]),
            nodes_truenodeids=0,
            nodes_falsenodeids=0,
        )
        return len(self._attributes["nodes_nodeids"]) - 1

    def add_leaf(self, output_index: int, value: float) -> int:
        index = self.add_split(0, ("LEAF", 0))
        self._append_attributes(
            target_treeids=self._tree_id,
            target_nodeids=self._attributes["nodes_nodeids"][index],
            target_ids=int(output_index),
            target_weights=float(value),
        )
        return index

    def link_children(self, index: int, true_index: int, false_index: int) -> int:
        node_ids = self._attributes["nodes_nodeids"]
        self._attributes["nodes_truenodeids"][index] = node_ids[true_index]
        self._attributes["nodes_falsenodeids"][index] = node_ids[false_index]
        return index

    def add_to_graph(self, graph: GraphBuilder, matrix: str, output_count: int, use_doubles: bool) -> str:
        attributes: dict = dict(self._attributes)
        for name in ("nodes_values", "target_weights") if use_doubles else ():
            attributes[f"{name}_as_tensor"] = numpy_helper.from_array(np.array(attributes.pop(name)))
        return graph.add_op("TreeEnsembleRegressor", matrix, n_targets=output_count, **attributes)

    def _append_attributes(self, **values: float | str) -> None:
        for name, value in values.items():
            self._attributes[name].append(value)
