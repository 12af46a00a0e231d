"""A builder of ONNX graphs that names their intermediate values and constants."""

import logging
from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

log = logging.getLogger(__name__)

type Operand = str | np.ndarray | float  # the name of a value, or a constant


class GraphBuilder:
    """The first axis of each input and output is the row, of any size N."""

    def __init__(self, input_names: Sequence[str]) -> None:
        self._input_names = frozenset(input_names)
        self._free_names = (name for index in count() if (name := f"value{index}") not in self._input_names)
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._nodes: list[onnx.NodeProto] = []

    def add_input(self, name: str, dtype: DTypeLike, column_count: int) -> str:
        self._inputs.append(_describe_tensor(name, dtype, [column_count]))
        return name

    def add_output(self, name: str, value: str, dtype: DTypeLike, row_shape: Sequence[int]) -> None:
        """Inputs and outputs share one namespace, so an underscore is appended to `name` if it equals a column name."""
        output_name = name
        while output_name in self._input_names:
            output_name += "_"
        if output_name != name:
            log.warning("The model has a column named %r, so that output is named %r.", name, output_name)
        self._nodes.append(helper.make_node("Identity", [value], [output_name]))
        self._outputs.append(_describe_tensor(output_name, dtype, row_shape))

    def add_node(self, operator: str, *operands: Operand, **attributes: Any) -> str:
        """Apply `operator`, and return the name of its result. `attributes` may include `name` and `domain`."""
        input_names = [operand if isinstance(operand, str) else self._add_constant(operand) for operand in operands]
        output_name = next(self._free_names)
        self._nodes.append(helper.make_node(operator, input_names, [output_name], **attributes))
        return output_name

    def add_is_finite(self, values: str) -> str:
        return self.add_node("Less", self.add_node("Abs", values), np.inf)

    def add_row_sums(self, matrix: str) -> str:
        """Return the (N, 1) sums of the rows of `matrix` (N, n_columns)."""
        return self.add_node("ReduceSum", matrix, np.array([1]), keepdims=1)

    def build_graph(self, name: str) -> onnx.GraphProto:
        return helper.make_graph(self._nodes, name, self._inputs, self._outputs, self._constants)

    def _add_constant(self, value: np.ndarray | float) -> str:
        name = next(self._free_names)
        self._constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name


def _describe_tensor(name: str, dtype: DTypeLike, row_shape: Sequence[int]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), ["N", *row_shape])
