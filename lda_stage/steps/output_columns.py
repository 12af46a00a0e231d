"""The columns of the output: their schema, and their Arrow arrays for a batch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa

from lda_stage.arrow.column_metadata import ColumnMetadata
from lda_stage.arrow.dictionaries import add_dictionary_types, get_dictionary_paths
from lda_stage.config import Config
from lda_stage.dataset.rows import RowBatch
from lda_stage.errors import ConfigError


@dataclass(frozen=True)
class PartFormat:
    passthrough_schema: pa.Schema
    schema: pa.Schema  # the passthrough columns, followed by the added columns
    layout: str  # the value of output.layout
    dtype: str
    compression: str
    predict: bool
    column_metadata: dict[str, ColumnMetadata] = field(default_factory=dict)

    @property
    def passthrough_types(self) -> dict[str, pa.DataType]:
        return dict(zip(self.passthrough_schema.names, self.passthrough_schema.types, strict=True))


def build_part_format(
    passthrough_schema: pa.Schema,
    partition_keys: list[str],
    config: Config,
    n_components: int,
    label_type: pa.DataType,
    has_positive_class: bool,
) -> PartFormat:
    """Return the format of the parts. Raise `ConfigError` if two columns would have the same name."""
    output = config.output
    score_type = pa.type_for_alias(output.dtype)
    if output.layout == "vector":
        added_fields = [(output.prefix, pa.list_(score_type, n_components))]
    else:
        added_fields = [(f"{output.prefix}{i + 1}", score_type) for i in range(n_components)]
    if config.fit.holdout:
        added_fields.append(("held_out", pa.bool_()))
    if output.predict:
        added_fields += [("prediction", label_type), ("probability", score_type)]
    if output.predict and has_positive_class:
        added_fields += [("log_odds", score_type), ("positive_probability", score_type)]
    _require_unique_names([*passthrough_schema.names, *partition_keys], [name for name, _ in added_fields])
    schema = pa.schema([*passthrough_schema, *added_fields])
    return PartFormat(passthrough_schema, schema, output.layout, output.dtype, output.compression, output.predict)


def _require_unique_names(input_names: list[str], added_names: list[str]) -> None:
    names_by_lowercase = {name.lower(): name for name in input_names}  # DuckDB, Spark and Delta ignore case
    for name in added_names:
        existing_name = names_by_lowercase.get(name.lower())
        if existing_name is not None:
            names = (
                repr(name) if existing_name == name else f"{existing_name!r} and {name!r}, which differ only in case"
            )
            raise ConfigError(
                f"The output would have two columns named {names}. Omit the input column from output.keep, rename it, "
                "or change the setting that adds the other column: output.prefix, output.predict or fit.holdout."
            )
        names_by_lowercase[name.lower()] = name


def build_passthrough_columns(rows: RowBatch, data_types: Mapping[str, pa.DataType]) -> dict[str, pa.ChunkedArray]:
    """Return the columns of `rows` that `data_types` names, cast to those types. Dictionary encoding is preserved."""

    def cast_column(column: pa.ChunkedArray, data_type: pa.DataType) -> pa.ChunkedArray:
        encoded_type = add_dictionary_types(data_type, get_dictionary_paths(column.type, data_type))
        return column if column.type == encoded_type else column.cast(encoded_type)

    names = [name for name in rows.table.column_names if name in data_types]
    return {name: rows.convert_column(name, partial(cast_column, data_type=data_types[name])) for name in names}


def build_score_columns(
    rows: RowBatch, scores: np.ndarray, is_skipped: np.ndarray | None, part_format: PartFormat
) -> list[pa.Array]:
    """Return `scores`, with shape (n_rows, n_components), as Arrow arrays that are null where `is_skipped`."""
    is_vector = part_format.layout == "vector"
    with np.errstate(over="ignore"):
        scores = scores.astype(part_format.dtype, order="C" if is_vector else "F", copy=False)
    if not np.isfinite(scores).all():
        row_index = np.isfinite(scores).all(axis=1).argmin()
        problem = f"its features are so large that its scores overflow {part_format.dtype}. Fix the row"
        raise rows.build_row_error(row_index, problem)
    if is_vector:
        null_mask = None if is_skipped is None else pa.array(is_skipped)
        return [pa.FixedSizeListArray.from_arrays(scores.ravel(), scores.shape[1], mask=null_mask)]
    validity = None if is_skipped is None else pa.py_buffer(np.packbits(~is_skipped, bitorder="little"))
    data_type = pa.type_for_alias(part_format.dtype)
    return [pa.Array.from_buffers(data_type, len(scores), [validity, pa.py_buffer(column)]) for column in scores.T]


@np.errstate(over="ignore")
def build_positive_columns(log_odds: np.ndarray, is_skipped: np.ndarray | None, dtype: str) -> list[pa.Array]:
    """Return the columns log_odds and positive_probability of `log_odds` (n_rows,), null where `is_skipped`."""
    probabilities = 1 / (1 + np.exp(-log_odds))
    return [pa.array(values.astype(dtype), mask=is_skipped) for values in (log_odds, probabilities)]


def build_prediction_column(class_codes: pa.Array, classes: pa.Array) -> pa.Array:
    if pa.types.is_string(classes.type):
        return pa.DictionaryArray.from_arrays(class_codes, classes, safe=False)
    return classes.take(class_codes)
