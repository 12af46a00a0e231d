"""Conversion of records (one dict for each row) to the input of a scorer.

Arrow's overhead for each column would dominate the latency of one row. Therefore plain numbers and fitted categories
are converted directly, and only other values by the Arrow code that converts and validates tables.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa

from lda_stage.errors import DataError, suggest_name
from lda_stage.features.arrays import InvalidValueError
from lda_stage.features.categorical import CategoricalFeature
from lda_stage.features.category_keys import encode_categories
from lda_stage.features.numeric import FeatureMatrix, NumericFeature

Records = Sequence[Mapping[str, Any]]

_PLAIN_NUMBER_TYPES = frozenset({float, int, bool, NoneType, np.float64, np.float32})
_PLAIN_CATEGORY_TYPES = frozenset({str, int, bool, NoneType})


def to_records(x: Any) -> Records | None:
    """Return `x` as a sequence of records, or None if it is neither a record nor a list of records."""
    if isinstance(x, Mapping):
        return None if hasattr(x, "tocsr") else [x]  # SciPy's DOK matrix is a dict
    if not isinstance(x, list | tuple) or (x and not isinstance(x[0], Mapping)):
        return None
    for row_index, record in enumerate(x):
        if not isinstance(record, Mapping):
            raise InvalidValueError(row_index, f"it is a {type(record).__name__}, expected a dict as in the first row")
    return x


@dataclass(frozen=True)
class RecordEncoder:
    features: tuple[NumericFeature, ...]
    categorical: tuple[CategoricalFeature, ...]

    @cached_property
    def _feature_groups(self) -> list[list[NumericFeature]]:
        """Each group is a sequence of consecutive scalar columns, or one vector column."""
        groups = groupby(self.features, key=lambda feature: feature.name if feature.length else None)
        return [list(group) for _, group in groups]

    @cached_property
    def _category_maps(self) -> list[dict[tuple[type, Any], int]]:
        return list(map(_build_category_map, self.categorical))

    def encode_numeric_features(self, records: Records) -> np.ndarray:
        """Return the (n_rows, n_numeric) feature matrix of `records`, with NaN for a missing value."""
        blocks = [
            _encode_vectors(records, group[0]) if group[0].length else _encode_scalars(records, group)
            for group in self._feature_groups
        ]
        return blocks[0] if len(blocks) == 1 else np.hstack([np.empty((len(records), 0)), *blocks])

    def encode_categorical_features(self, records: Records) -> list[np.ndarray]:
        """Return the (n_rows,) category indices of `records` for each categorical column."""
        return [
            _encode_category_values(get_values(records, column.name), column, category_map)
            for column, category_map in zip(self.categorical, self._category_maps, strict=True)
        ]


def get_values(records: Records, name: str) -> list[Any]:
    """Return the value of the column or struct field `name` in each of `records`."""
    values = []
    for row_index, record in enumerate(records):
        try:
            values.append(_get_value(record, name))
        except KeyError:
            suggestion = suggest_name(name, list(map(str, record)))
            reason = f"the dict does not contain the feature {name!r}. {suggestion} Pass None for a missing value"
            raise InvalidValueError(row_index, reason) from None
    return values


def _get_value(record: Mapping[str, Any], name: str) -> Any:
    """Return `record[name]`, or else the value in a nested dict whose key is a dotted prefix of `name`."""
    if name in record:
        return record[name]
    for key, value in record.items():
        if name.startswith(f"{key}.") and (value is None or isinstance(value, Mapping)):
            with suppress(KeyError):
                return None if value is None else _get_value(value, name.removeprefix(f"{key}."))
    raise KeyError(name)


def to_arrow_array(values: list[Any], name: str) -> pa.Array:
    try:
        return pa.array(values, from_pandas=True)  # NaN and pandas.NA are null in a column of any type
    except (pa.ArrowException, OverflowError) as error:
        raise DataError(f"The feature {name!r} does not contain values of one supported type: {error}.") from None


def _encode_with_arrow(records: Records, features: list[NumericFeature]) -> np.ndarray:
    table = pa.table(
        {feature.name: to_arrow_array(get_values(records, feature.name), feature.name) for feature in features}
    )
    for feature, column in zip(features, table.columns, strict=True):
        if not feature.length and pa.types.is_list(column.type):
            raise DataError(
                f"The feature {feature.name!r} is a list, expected a number. A dict is one row; "
                "pass several rows as a list of dicts."
            )
    return FeatureMatrix(table, features).get_block(0, len(records))


def _encode_scalars(records: Records, features: list[NumericFeature]) -> np.ndarray:
    try:
        values = [_get_value(record, feature.name) for record in records for feature in features]
    except KeyError:  # `get_values` reports it
        return _encode_with_arrow(records, features)
    if _PLAIN_NUMBER_TYPES.issuperset(map(type, values)):
        with suppress(OverflowError):
            return np.array(values, np.float64).reshape(len(records), len(features))
    return _encode_with_arrow(records, features)


def _encode_vectors(records: Records, feature: NumericFeature) -> np.ndarray:
    vectors = get_values(records, feature.name)
    if {list, tuple, np.ndarray}.issuperset(map(type, vectors)):
        with suppress(ValueError):  # the vectors differ in length
            matrix = np.array(vectors)
            if matrix.dtype.kind in "fiub" and matrix.shape[1:] == (feature.length,):
                selected_elements = (
                    matrix.take(feature.selected_indices, axis=1) if feature.selected_indices else matrix
                )
                return selected_elements.astype(np.float64, copy=False)
    return _encode_with_arrow(records, [feature])


def _build_category_map(column: CategoricalFeature) -> dict[tuple[type, Any], int]:
    """Return the index of each fitted category, by the type and value that represent it in Python."""
    category_map: dict[tuple[type, Any], int] = {(NoneType, None): len(column.values)}
    for index, value in enumerate(column.values):
        category_map[type(value), value] = index
        if value is not None and column.value_type == "bool":
            category_map[bool, value == "true"] = index
        elif value is not None and column.value_type == "integer":
            with suppress(ValueError):  # a partition key may have a directory value of another type
                category_map[int, int(value)] = index
    return category_map


def _encode_category_values(
    values: list[Any], column: CategoricalFeature, category_map: dict[tuple[type, Any], int]
) -> np.ndarray:
    indices = [
        category_map.get((type(value), value), -1) if type(value) in _PLAIN_CATEGORY_TYPES else -1 for value in values
    ]
    index_array = np.array(indices, np.intp)
    if -1 in indices:
        other_rows = np.flatnonzero(index_array < 0)
        other_values = to_arrow_array([values[row_index] for row_index in other_rows], column.name)
        try:
            index_array[other_rows] = encode_categories(other_values, column).get_category_indices(column)
        except InvalidValueError as error:
            raise InvalidValueError(other_rows[error.row], error.reason) from None
    return index_array
