"""Encoding of labels as class codes. Labels are compared by value, regardless of a file's type or dictionary."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lda_stage.arrow.dictionaries import compact_dictionary
from lda_stage.arrow.types import get_value_type
from lda_stage.features.read_spec import KeyColumn

NO_LABEL = -1


def get_storage_type(data_type: pa.DataType) -> pa.DataType:
    """Return the type in which labels are stored. Temporal types map to integers, which have the same sort order."""
    if pa.types.is_date32(data_type):
        return pa.int32()
    return pa.int64() if pa.types.is_temporal(data_type) else get_value_type(data_type)


def to_stored_labels(labels: pa.Array) -> list[Any]:
    """Return `labels` as Python values that have the same sort order and that the cache can serialize."""
    if pa.types.is_decimal(labels.type):  # Big-endian two's complement with the sign bit flipped sorts bytewise.
        byte_strings = labels.view(pa.binary(labels.type.byte_width)).to_pylist()
        return [bytes([label_bytes[-1] ^ 0x80]) + label_bytes[-2::-1] for label_bytes in byte_strings]
    return labels.cast(get_storage_type(labels.type)).to_pylist()


def build_label_array(labels: Sequence[Any], data_type: pa.DataType) -> pa.Array:
    """Invert `to_stored_labels`. Decimals are converted to int64 or float64 if they remain distinct."""
    if not pa.types.is_decimal(data_type):
        return pa.array(labels, get_storage_type(data_type)).cast(data_type)
    decimals = pa.array(
        [label_bytes[:0:-1] + bytes([label_bytes[0] ^ 0x80]) for label_bytes in labels], pa.binary(data_type.byte_width)
    ).view(data_type)
    with suppress(pa.ArrowInvalid):
        converted_labels = decimals.cast(pa.float64() if data_type.scale > 0 else pa.int64())
        return converted_labels if len(pc.unique(converted_labels)) == len(decimals) else decimals
    return decimals


def get_label_values(labels: pa.Array) -> list[Any]:
    """Return `labels` as Python values for display.

    `datetime` has no nanoseconds, so a timestamp with nanoseconds becomes a string in the format of pandas.
    """
    if not pa.types.is_timestamp(labels.type) or labels.type.unit != "ns":
        try:
            return labels.to_pylist()
        except OverflowError:  # `datetime` does not support years after 9999.
            return labels.cast(pa.string()).to_pylist()
    microseconds, nanoseconds = np.divmod(labels.cast(pa.int64()).to_numpy(), 1000)
    times = pa.array(microseconds, pa.timestamp("us", labels.type.tz)).to_pylist()
    values = []
    for time, nanosecond in zip(times, nanoseconds, strict=True):
        iso_string = time.isoformat(" ", "microseconds")
        values.append(f"{iso_string[:26]}{nanosecond:03}{iso_string[26:]}" if nanosecond else time)
    return values


def normalize_values(values: pa.Array, data_type: pa.DataType) -> pa.Array:
    """Return `values` cast to `data_type`, with NaN replaced by null and -0.0 by 0.0."""
    values = values.cast(data_type)
    return pc.if_else(pc.is_nan(values), None, pc.add(values, 0.0)) if pa.types.is_floating(data_type) else values


class LabelEncoder:
    """Encodes labels as class codes, in order of first occurrence.

    If `classes` is given, a code is an index into it, and any other label gets the code `len(classes)`.
    """

    def __init__(self, label: KeyColumn, classes: pa.Array | None = None) -> None:
        self._value_type = get_value_type(label.type)
        self._adds_new_classes = classes is None
        self._is_minus_one_missing = label.has_class_names
        self._classes = pa.array([], self._value_type) if classes is None else classes.cast(self._value_type)

    def __len__(self) -> int:
        return len(self._classes)

    @property
    def labels(self) -> list[Any]:
        return to_stored_labels(self._classes)

    def encode(self, column: pa.Array) -> np.ndarray:
        """Return the (n_rows,) int32 class codes of `column`, with NO_LABEL for a missing label."""
        if pa.types.is_signed_integer(column.type) and len(column) > 1024 and not column.null_count:
            integers = column.to_numpy()
            if integers.min() >= 0 and integers.max() < len(integers):  # A lookup is 3x faster than hashing.
                value_counts = np.bincount(integers)
                lookup_table = np.zeros(len(value_counts), np.int32)
                lookup_table[value_counts > 0] = self._encode_values(pa.array(np.flatnonzero(value_counts)))
                return lookup_table.take(integers, mode="clip")
        if not pa.types.is_dictionary(column.type):
            return self._encode_values(column)
        if len(column.dictionary) > min(len(column), 256):  # Unused entries may be numerous, and are not classes.
            column = compact_dictionary(column)
        indices = column.indices
        indices = indices.cast(pa.int32()).fill_null(len(column.dictionary)) if indices.null_count else indices
        codes = np.append(self._encode_values(column.dictionary), np.int32(NO_LABEL))
        return codes.take(indices.to_numpy(), mode="clip")

    def _encode_values(self, column: pa.Array) -> np.ndarray:
        values = normalize_values(column, self._value_type)
        codes = pc.index_in(values, self._classes)
        if codes.null_count > values.null_count:
            new_labels = self._drop_missing_markers(pc.unique(values.filter(codes.is_null())).drop_null())
            if self._adds_new_classes:
                self._classes = pa.concat_arrays([self._classes, new_labels])
                codes = pc.index_in(values, self._classes)
            else:
                codes = pc.if_else(pc.is_in(values, new_labels), pa.scalar(len(self._classes), pa.int32()), codes)
        return (codes.fill_null(NO_LABEL) if codes.null_count else codes).to_numpy()

    def _drop_missing_markers(self, values: pa.Array) -> pa.Array:
        """Return `values` without the markers of a missing label: blank strings, and -1 in a ClassLabel column."""
        if pa.types.is_string(self._value_type):
            return values.filter(pc.not_equal(pc.utf8_trim_whitespace(values), ""))
        return values.filter(pc.not_equal(values, -1)) if self._is_minus_one_missing else values
