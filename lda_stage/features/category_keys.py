"""Conversion of a categorical column of any supported type to category keys."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lda_stage.arrow import types
from lda_stage.arrow.dictionaries import compact_dictionary
from lda_stage.features.arrays import InvalidValueError, to_float_array
from lda_stage.features.categorical import INFREQUENT_KEY, NULL_KEY, CategoricalFeature, EncodedCategories

_VALUE_TYPE_DESCRIPTIONS = {
    "text": "strings",
    "integer": "exactly represented integers",
    "bool": "true and false",
    "date": "dates",
}


def encode_categories(values: pa.Array, column: CategoricalFeature) -> EncodedCategories:
    """Return `values` dictionary-encoded by category key. Raise InvalidValueError for a value of the wrong type."""
    if values.null_count == len(values) or column.is_all_null:  # an all-null column is valid in any type
        is_null = values.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
        return EncodedCategories(pa.array([INFREQUENT_KEY, NULL_KEY]), is_null.astype(np.intp))
    may_be_dates = column.value_type == "date" and pa.types.is_timestamp(types.get_value_type(values.type))
    is_partition_value = _is_partition_value_type(types.get_value_type(values.type), column)
    if not (types.infer_category_type([values.type]) or may_be_dates or is_partition_value):
        raise InvalidValueError(
            0,
            f"the category {column.name!r} is {values.type}, "
            f"but must hold {_VALUE_TYPE_DESCRIPTIONS[column.value_type]}",
        )
    if not pa.types.is_dictionary(values.type):
        values = pc.dictionary_encode(values.cast(pa.float32()) if values.type == pa.float16() else values)
    elif len(values.dictionary) > 256:  # A row group's dictionary may have far more entries than the batch.
        values = compact_dictionary(values)
    indices = values.indices.cast(pa.int32()).fill_null(len(values.dictionary)) if values.null_count else values.indices
    if is_partition_value:
        category_keys, is_invalid = _parse_categories(values.dictionary, column)
    else:
        category_keys, is_invalid = _format_category_keys(values.dictionary, column.value_type)
    category_keys = pa.concat_arrays([category_keys.fill_null(NULL_KEY), pa.array([NULL_KEY])])
    encoded_column = EncodedCategories(category_keys, indices.to_numpy().astype(np.intp))
    if is_invalid.any():
        is_invalid_row = np.append(is_invalid, False)[encoded_column.indices]
        if is_invalid_row.any():
            row_index = is_invalid_row.argmax()
            raise InvalidValueError(
                row_index,
                f"the category {column.name!r} is {values[row_index].as_py()!r:.60}, but its values must be "
                f"{_VALUE_TYPE_DESCRIPTIONS[column.value_type]}. Use that type in every file or, if the column is a "
                "measurement, list it in input.features",
            )
    return encoded_column


def _is_partition_value_type(data_type: pa.DataType, column: CategoricalFeature) -> bool:
    """Return whether `data_type` is a type in which a Parquet reader returns partition values of `column`."""
    if types.is_string_or_binary(data_type):
        return column.is_partition_key or column.value_type != "text"
    if not column.is_partition_key or column.value_type != "text":
        return False
    key_type = column.partition_type
    if pa.types.is_timestamp(key_type):
        has_same_zone = bool(getattr(data_type, "tz", None)) == bool(key_type.tz)
        return has_same_zone and (pa.types.is_date(data_type) or pa.types.is_timestamp(data_type))
    if pa.types.is_time(key_type):
        return pa.types.is_time(data_type)
    return types.is_numeric(key_type) and types.is_numeric(data_type)


def _parse_categories(values: pa.Array, column: CategoricalFeature) -> tuple[pa.Array, np.ndarray]:
    """Return the category of each partition value (null for a missing value), and a mask of the invalid values.

    A partition key has no invalid values: a directory value of another type is a separate category.
    """
    if pa.types.is_timestamp(values.type):
        values = values.cast(pa.timestamp("us", values.type.tz), safe=False)
    categories = []
    is_invalid = np.zeros(len(values), bool)
    for index, value_string in enumerate(values.cast(pa.string()).to_pylist()):
        try:
            categories.append(None if value_string is None else column.parse_category(value_string))
        except ValueError:
            categories.append(value_string)
            is_invalid[index] = not column.is_partition_key
    return pa.array(categories, pa.binary()), is_invalid


def _format_category_keys(values: pa.Array, value_type: types.CategoryType) -> tuple[pa.Array, np.ndarray]:
    """Return the key of each value (null if missing), and a (n_values,) mask of the values not of `value_type`."""
    is_invalid = np.zeros(len(values), bool)
    if pa.types.is_decimal(values.type) and values.type.scale > 0:
        truncated_values = values.cast(pa.decimal256(76, values.type.scale)).cast(pa.decimal256(76, 0), safe=False)
        is_invalid = _to_numpy_mask(pc.not_equal(truncated_values.cast(values.type), values))
        values = truncated_values
    elif pa.types.is_floating(values.type):
        floats = to_float_array(values)
        # From 2 / eps, one float represents several integers.
        is_integer = (np.abs(floats) < 2 / np.finfo(floats.dtype).eps) & (floats == np.floor(floats))
        is_invalid = np.isfinite(floats) & ~is_integer
        values = pa.array(np.where(is_integer, floats, 0).astype(np.int64), mask=~is_integer)
    elif pa.types.is_timestamp(values.type):  # pandas stores dates as timestamps.
        is_invalid = _to_numpy_mask(pc.not_equal(pc.floor_temporal(values, unit="day"), values))
        values = values.cast(pa.date32())
    if types.is_numeric(values.type) != (value_type in ("integer", "bool")):
        return pa.nulls(len(values), pa.binary()), is_invalid | _to_numpy_mask(values.is_valid())
    if value_type == "bool" and not pa.types.is_boolean(values.type):
        is_invalid |= ~np.isin(np.nan_to_num(to_float_array(values)), (0, 1))
        values = values.cast(pa.float64(), safe=False).cast(pa.bool_())
    elif value_type == "integer" and pa.types.is_boolean(values.type):
        values = values.cast(pa.int8())
    return values.cast(pa.string()).cast(pa.binary()), is_invalid


def _to_numpy_mask(mask: pa.Array) -> np.ndarray:
    return mask.fill_null(False).to_numpy(zero_copy_only=False)


def encode_partition_category(
    value_string: str, is_null: bool, column: CategoricalFeature, n_rows: int
) -> EncodedCategories:
    """Encode `n_rows` rows of a Hive partition whose directory value is `value_string`.

    `is_null` depends on the other directories of the input, so it applies only until a fit has selected the categories.
    """
    try:
        category = None if is_null and not column.n_indicators else column.parse_category(value_string)
    except ValueError:
        category = value_string
    key = NULL_KEY if category is None else category.encode(errors="replace")
    return EncodedCategories(pa.array([key]), np.zeros(n_rows, np.intp))
