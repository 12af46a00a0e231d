"""Categorical features and their indicators (one-hot encoding).

An indicator is a feature that is 1 in the rows that have a given value, and 0 in all other rows. Values are compared by
category key, which is their string form as UTF-8 bytes, so the type or dictionary that a file stores them in is
irrelevant.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lda_stage.arrow import types
from lda_stage.dataset.partitioning import infer_comparison_type, parse_partition_value
from lda_stage.predicates.derivation import Derivation

# These bytes are invalid UTF-8, so they differ from every other key and sort after it.
NULL_KEY = b"\xfe"
INFREQUENT_KEY = b"\xff"
_PARTITION_TYPES = {"integer": pa.int64(), "bool": pa.bool_(), "date": pa.date32()}


@dataclass(frozen=True)
class CategoricalFeature:
    """A categorical input column and, after a fit, the categories that have an indicator."""

    name: str
    value_type: types.CategoryType
    path: types.FieldPath = ()  # set if the feature is a struct field
    values: tuple[str | None, ...] = ()  # the categories selected by the fit, with one indicator each
    has_infrequent: bool = False  # whether a last indicator represents all other values
    is_bytes: bool = field(default=False, compare=False)  # whether generated SQL must decode the column
    selected_indices: tuple[int, ...] | None = None  # the indicators retained by fit.select, if not all
    # The fit read the column from Hive directory names, which other readers return as strings or in an inferred type.
    is_partition_key: bool = field(default=False, compare=False)
    derivation: Derivation | None = None  # set if input.derived defines the column

    @property
    def is_all_null(self) -> bool:
        """Whether every fitted row was null, in which case `value_type` does not constrain other rows."""
        return self.values == (None,) and not self.has_infrequent

    @cached_property
    def partition_type(self) -> pa.DataType:
        """The type in which a partition value is parsed and compared with `values`."""
        if self.value_type in _PARTITION_TYPES:
            return _PARTITION_TYPES[self.value_type]
        return infer_comparison_type({value for value in self.values if value is not None})

    @cached_property
    def parsed_values(self) -> dict[Any, str]:
        """The non-null `values`, keyed by their parsed value in `partition_type`."""
        parsed_values: dict[Any, str] = {}
        for value_string in self.values:
            if value_string is not None:
                with suppress(ValueError):  # such as the date 2026-02-31
                    parsed_values.setdefault(parse_partition_value(value_string, self.partition_type), value_string)
        return parsed_values

    def parse_category(self, value_string: str) -> str | None:
        """Return the category that the partition value `value_string` denotes, or None for null.

        Raises ValueError if `value_string` is neither one of `values` nor a value of `partition_type`.
        """
        if value_string in self._value_set:
            return value_string
        value = parse_partition_value(value_string, self.partition_type)
        if value is None:
            return None
        return self.parsed_values.get(value, value_string) if self.value_type == "text" else str(value).lower()

    @cached_property
    def _value_set(self) -> frozenset[str | None]:
        return frozenset(self.values)

    @property
    def indicator_indices(self) -> Sequence[int]:
        """The category indices whose indicators are features of the model."""
        return self.selected_indices or range(len(self.values) + self.has_infrequent)

    @property
    def n_indicators(self) -> int:
        return len(self.indicator_indices)

    @property
    def indicator_names(self) -> list[str]:
        category_names = [*map(_format_category, self.values), "(other)"]
        return [f"{self.name}={category_names[index]}" for index in self.indicator_indices]

    @cached_property
    def category_keys(self) -> pa.Array:
        return pa.array([NULL_KEY if value is None else value.encode() for value in self.values], pa.binary())

    def get_category_indices(self, category_keys: pa.Array) -> np.ndarray:
        """Return the (n_keys,) indices of `category_keys` in `values`, with `len(values)` for any other key."""
        return pc.index_in(category_keys, self.category_keys).fill_null(len(self.values)).to_numpy()

    def build_lookup_table(self, coefficients: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
        """Return `coefficients` (n_indicators, n_components) as a (n_values + 1, n_components) table by category index.

        The last row is for any other value. Without an infrequent category, it is the mean of `coefficients` weighted
        by `frequencies` (n_indicators,).
        """
        table = np.zeros((len(self.values) + 1, coefficients.shape[1]))
        table[-1] = 0 if self.has_infrequent else frequencies @ coefficients
        table[list(self.indicator_indices)] = coefficients
        return table


def _format_category(value: str | None) -> str:
    """Return `value` for an indicator name, quoted if it could be confused with a reserved or quoted name."""
    if value in ("(null)", "(other)") or (value and value[0] == '"'):
        return json.dumps(value, ensure_ascii=False)
    return "(null)" if value is None else value


@dataclass(frozen=True)
class EncodedCategories:
    """A dictionary-encoded categorical column. `category_keys` may contain duplicate and unused keys."""

    category_keys: pa.Array
    indices: np.ndarray  # (n_rows,)

    def get_category_indices(self, column: CategoricalFeature) -> np.ndarray:
        return column.get_category_indices(self.category_keys).take(self.indices)


def get_indicator_slices(columns: Sequence[CategoricalFeature], n_numeric: int) -> list[slice]:
    """Return the feature indices of each column's indicators, which follow the `n_numeric` numeric features."""
    offsets = accumulate((column.n_indicators for column in columns), initial=n_numeric)
    return [slice(start, stop) for start, stop in pairwise(offsets)]


def append_indicators(
    x: np.ndarray,
    categories: Sequence[EncodedCategories],
    columns: Sequence[CategoricalFeature],
    row_indices: np.ndarray,
) -> np.ndarray:
    """Return a (n_rows, n_features) matrix of `x` (n_rows, n_numeric) and the indicators of `row_indices` (n_rows,)."""
    indicators = [
        encoded_column.get_category_indices(column)[row_indices, None] == np.array(column.indicator_indices)
        for encoded_column, column in zip(categories, columns, strict=True)
    ]
    return np.hstack([x, *indicators])


def add_lookups(out: np.ndarray, tables: Sequence[np.ndarray], category_indices: Sequence[np.ndarray]) -> None:
    """Add to `out` (n_rows, n_outputs) the rows of each table that its `category_indices` (n_rows,) select.

    This equals a product with the indicator matrix, which is never materialized.
    """
    if tables and out.size:
        total = tables[0].take(category_indices[0], axis=0)
        for table, indices in zip(tables[1:], category_indices[1:], strict=True):
            total += table.take(indices, axis=0)
        out += total
