"""Conversion of in-memory arrays and data frames to NumPy or Arrow, without importing polars or pandas."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from lda_stage.arrow.structs import StructField, get_struct_fields
from lda_stage.errors import DataError, suggest_name
from lda_stage.features.categorical import CategoricalFeature
from lda_stage.features.derived import derive_table_columns, get_derivations, get_stored_columns
from lda_stage.features.numeric import NumericFeature
from lda_stage.predicates.derivation import SourceColumn

InputColumn = NumericFeature | CategoricalFeature | SourceColumn

# polars copies a frame to convert it to an array. Above this size, converting one block at a time is faster.
_MAX_COPY_VALUE_COUNT = 1 << 20


def is_table(x: Any) -> bool:
    return hasattr(type(x), "columns")


def get_column_types(x: Any) -> list[Any]:
    """Return the column types of `x` as its library represents them, or an empty list for an array."""
    return x.schema.types if isinstance(x, pa.Table | pa.RecordBatch) else list(getattr(x, "dtypes", ()))


def to_matrix(x: Any) -> Any:
    """Return `x` as a numeric NumPy array, or as a CSR matrix if it is sparse."""
    if hasattr(x, "tocsr"):
        return x.tocsr()
    try:
        array = np.asarray(x.astype(np.float64).filled(np.nan) if hasattr(x, "filled") else x)
        if array.dtype == object and not array.ndim:
            raise TypeError(f"it is a {type(x).__name__}")
        if array.dtype == object:  # None, decimals, or a column of vectors
            return np.array(array.tolist(), np.float64)
        return array if array.dtype.kind in "fiub" else array.astype(np.float64, casting="same_kind")
    except (TypeError, ValueError) as error:
        raise DataError(f"The input is not a table or an array of numbers: {str(error).rstrip('.')}.") from None


def get_dense_rows(matrix: Any, start: int, n_rows: int) -> np.ndarray:
    rows = matrix[start : start + n_rows]
    return rows if isinstance(rows, np.ndarray) else rows.toarray()


def select_input_columns(
    frame: Any, features: Sequence[NumericFeature], categorical_columns: Sequence[CategoricalFeature]
) -> pa.Table | np.ndarray:
    """Return only the columns of `frame` that a model reads, since other columns may not be convertible to Arrow.

    Scalar float columns require no conversion by `FeatureMatrix`, so they may be returned as a (n_rows, n_features)
    array.
    """
    model_columns: list[NumericFeature | CategoricalFeature] = [*features, *categorical_columns]
    derivations = get_derivations(model_columns)
    input_columns: Sequence[InputColumn] = get_stored_columns(model_columns) if derivations else model_columns
    names = [column.name for column in input_columns]
    are_scalars = not (categorical_columns or derivations) and all(feature.length is None for feature in features)
    if isinstance(frame, pa.Table | pa.RecordBatch):
        table = pa.table(frame).select(find_column_indices(frame.column_names, input_columns))
    elif hasattr(frame, "iloc"):
        column_names = get_column_names(frame, input_columns)
        column_indices = find_column_indices(column_names, input_columns)
        selected_names = [column_names[index] for index in column_indices]
        if column_indices != list(range(frame.shape[1])):
            frame = frame.take(column_indices, axis=1)
        if are_scalars and set(frame.dtypes) <= {np.dtype("f4"), np.dtype("f8")} and selected_names == names:
            return frame.to_numpy()
        named_columns = zip(selected_names, frame.items(), strict=True)
        table = pa.table({name: _from_pandas(series, name) for name, (_, series) in named_columns})
    elif type(frame).__module__.startswith("polars") and hasattr(frame, "get_columns"):
        column_indices = find_column_indices(frame.columns, input_columns)
        if column_indices != list(range(frame.width)):
            # `select` would interpret some names as regular expressions.
            frame = type(frame)([frame.to_series(index) for index in column_indices])
        is_small = frame.height * frame.width <= _MAX_COPY_VALUE_COUNT
        if is_small and are_scalars and all(dtype.is_float() for dtype in frame.dtypes) and frame.columns == names:
            return frame.to_numpy()
        table = frame.to_arrow()
    else:
        raise DataError(
            f"The input is a {type(frame).__name__}. Pass an array, a dict, or a polars, pandas, Arrow or Dask table."
        )
    table = _append_struct_fields(table, input_columns)
    return derive_table_columns(table, derivations) if derivations else table


def get_column_names(frame: Any, features: Sequence[InputColumn]) -> list[str]:
    """Return the names by which the columns of a pandas or Dask `frame` are matched with `features`.

    scikit-learn ignores column names that are not strings, so `FisherLDA` names such features x0, x1 and so on. A frame
    with the same column count and without string names matches them by position.
    """
    labels = frame.columns.tolist()
    if len(labels) == len(features) and not any(isinstance(label, str) for label in labels):
        default_names = [f"x{index}" for index in range(len(labels))]
        if default_names == [feature.name for feature in features]:
            return default_names
    return list(map(str, labels))


def find_column_indices(column_names: list[str], input_columns: Sequence[InputColumn]) -> list[int]:
    """Return the distinct indices in `column_names` of `input_columns`.

    A struct field resolves to the column of its struct, unless a column has the field's dotted name.
    """
    index_by_name = {name: index for index, name in enumerate(column_names)}
    selected_indices = {}
    for column in input_columns:
        name = column.name
        if name not in index_by_name:
            has_root_column = column.path and column.path[0] in index_by_name
            name = column.path[0] if has_root_column else _find_parent_column(name, column_names)
        if name not in index_by_name:
            raise DataError(f"The table does not contain the feature {name!r}. {suggest_name(name, column_names)}")
        if len(index_by_name) < len(column_names) and column_names.count(name) > 1:
            raise DataError(f"The table has two columns named {name!r}. Drop or rename one column.")
        selected_indices[name] = index_by_name[name]
    return list(selected_indices.values())


def _find_parent_column(name: str, column_names: list[str]) -> str:
    """Return the longest of `column_names` that is a dotted prefix of `name`, or `name` if there is none."""
    return max((column for column in column_names if name.startswith(f"{column}.")), key=len, default=name)


def _append_struct_fields(table: pa.Table, input_columns: Sequence[InputColumn]) -> pa.Table:
    """Return `table` with a top-level column for each of `input_columns` that is a struct field."""
    column_names = set(table.column_names)
    field_names = [column.name for column in input_columns if column.name not in column_names]
    if not field_names:
        return table
    fields = get_struct_fields(table.schema)
    available_names = [*column_names, *fields]
    field_columns = []
    for name in field_names:
        if name in fields:
            field_columns.append(fields[name].extract_values(table))
        elif any(name.startswith(f"{parent}.") and _has_null_type(table, parent, fields) for parent in available_names):
            field_columns.append(pa.nulls(len(table)))  # An all-null struct column from pandas has no fields.
        else:
            raise DataError(f"The table does not contain the feature {name!r}. {suggest_name(name, available_names)}")
    return pa.Table.from_arrays(table.columns + field_columns, table.column_names + field_names)


def _has_null_type(table: pa.Table, name: str, fields: dict[str, StructField]) -> bool:
    return pa.types.is_null((fields[name] if name in fields else table[name]).type)


def _from_pandas(series: Any, name: str) -> pa.Array:
    if hasattr(series.array, "sp_values"):  # Arrow does not convert a SparseArray
        series = series.sparse.to_dense()
    try:
        return pa.array(series)
    except (pa.ArrowException, OverflowError) as error:
        raise DataError(f"The feature {name!r} does not contain values of one type: {error}.") from None
