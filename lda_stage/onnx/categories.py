"""The conversion of a string input to category indices. ONNX has no null, so a reserved string represents null."""

from contextlib import suppress

import numpy as np
import pyarrow as pa

from lda_stage.dataset.partitioning import get_null_markers
from lda_stage.features.categorical import CategoricalFeature
from lda_stage.model import Model
from lda_stage.onnx.graph import GraphBuilder


def choose_null_string(model: Model) -> str:
    """Return `(null)`, nested in parentheses until it differs from every category and label of `model`."""
    columns = model.categorical + (model.basis.categorical if model.basis else ())
    used_strings = {value for column in columns for value in column.values}
    if pa.types.is_string(model.labels.type):
        used_strings.update(model.labels.to_pylist())
    null_string = "(null)"
    while null_string in used_strings:
        null_string = f"({null_string})"
    return null_string


def add_lookup(graph: GraphBuilder, column: CategoricalFeature, lookup: np.ndarray, null_string: str) -> str:
    """Return the (N, width) rows of `lookup` (n_values + 1, width) that the input of `column` selects."""
    index_by_string = _map_strings_to_indices(column, null_string)
    indices = graph.add_node(
        "LabelEncoder",
        column.name,
        domain="ai.onnx.ml",
        keys_strings=list(index_by_string),
        values_int64s=list(index_by_string.values()),
        default_int64=len(column.values),
    )
    return graph.add_node("Gather", lookup, graph.add_node("Squeeze", indices, np.array([1])))


def _map_strings_to_indices(column: CategoricalFeature, null_string: str) -> dict[str, int]:
    """Return the category index of each string that denotes a fitted category or null.

    Unlike `Model.transform`, the graph cannot parse strings, so it lists the common string formats of each value.
    """
    index_by_value = {value: index for index, value in enumerate(column.values)}
    other_index = len(column.values)
    strings = {value: index for value, index in index_by_value.items() if value is not None}
    if column.is_partition_key or column.value_type != "text":
        alternatives = list(get_null_markers(column.partition_type))
        for parsed_value, value in column.parsed_values.items():
            alternatives += [str(parsed_value), f"{value}.0", f"0{value}", value.upper(), f"{value} 00:00:00"]
        for alternative in sorted(alternatives):
            with suppress(ValueError):  # the string is not a value of the column's type
                strings[alternative] = index_by_value.get(column.parse_category(alternative), other_index)
    strings[null_string] = index_by_value.get(None, other_index)
    return {string: index for string, index in strings.items() if index != other_index or string == null_string}
