"""The random sample of a task's rows from which its partition is profiled. It does not depend on the batch sizes."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np

from lda_stage.dataset.rows import RowBatch
from lda_stage.dataset.tasks import Task
from lda_stage.features.arrays import InvalidValueError, combine_chunks, to_float_array
from lda_stage.features.batches import encode_category_column
from lda_stage.features.categorical import CategoricalFeature
from lda_stage.features.labels import LabelEncoder, build_label_array, get_label_values
from lda_stage.features.numeric import FeatureMatrix, NumericFeature
from lda_stage.features.read_spec import KeyColumn, ReadSpec
from lda_stage.features.schema import FeatureSchema
from lda_stage.validation.profile import PartitionSample, concatenate_samples, select_spaced_indices

MAX_NUMERIC_FEATURES = 1024
MAX_CATEGORICAL_COLUMNS = 128
_SAMPLE_VALUE_COUNT = 1 << 17
_MIN_SAMPLE_ROWS = 512
_MAX_SAMPLE_ROWS = 2048


@dataclass(frozen=True)
class SampledColumns:
    """The columns of a profile. They are the same before and after a fit, and in any order of the features."""

    schema: FeatureSchema
    label: KeyColumn | None
    weight: str | None

    @classmethod
    def from_read_spec(cls, read_spec: ReadSpec) -> SampledColumns:
        categorical_columns = sorted(read_spec.categorical, key=attrgetter("name"))
        selected_categorical = tuple(
            _drop_categories(categorical_columns[index])
            for index in select_spaced_indices(len(categorical_columns), MAX_CATEGORICAL_COLUMNS)
        )
        schema = FeatureSchema(_select_numeric_features(read_spec.features), selected_categorical)
        return cls(schema, read_spec.label, read_spec.weight)

    @property
    def key_names(self) -> list[str]:
        """The names of the label and the weight, if there are any."""
        return list(filter(None, [self.label.name if self.label else None, self.weight]))

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.schema.column_names, *self.key_names]))

    @property
    def width(self) -> int:
        return self.schema.n_numeric + len(self.schema.categorical)

    @property
    def max_row_count(self) -> int:
        """The size of the sample of one partition."""
        return min(max(_SAMPLE_VALUE_COUNT // self.width, _MIN_SAMPLE_ROWS), _MAX_SAMPLE_ROWS)

    @property
    def max_value_count(self) -> int:
        """An upper bound on the values that a profile is computed from. Each category becomes several codes."""
        return self.max_row_count * (self.width + 8 * len(self.schema.categorical) + 8)

    def create_empty_sample(self) -> PartitionSample:
        return PartitionSample(
            values=np.empty((0, self.schema.n_numeric), np.float32),
            category_hashes=np.empty((0, len(self.schema.categorical)), np.uint64),
            label_hashes=np.empty(0, np.uint64),
            weights=np.empty(0),
        )


class TaskSampler:
    """Retains a uniform random sample of `max_row_count` of the selected rows of a task."""

    def __init__(self, task: Task, columns: SampledColumns, max_row_count: int) -> None:
        self._columns = columns
        self._max_row_count = max_row_count
        self._rng = np.random.default_rng(task.seed)
        self._sample = columns.create_empty_sample()
        self._priorities = np.empty(0, np.float32)
        self._seen_count = 0
        self._sampled_indices = None
        if task.where is True:  # the row count is known, so no random number is required for each row
            sample_size = min(max_row_count, task.n_live_rows)
            self._sampled_indices = np.sort(self._rng.choice(task.n_live_rows, sample_size, replace=False))

    def add_rows(self, rows: RowBatch) -> None:
        indices, priorities = self._draw_rows(len(rows))
        self._seen_count += len(rows)
        if not len(indices):
            return
        is_selected = np.zeros(len(rows), bool)
        is_selected[indices] = True
        present_names = set(rows.table.column_names)
        table = rows.table.select([name for name in self._columns.names if name in present_names])
        new_sample = _convert_rows(replace(rows, table=table).filter_rows(is_selected), self._columns)
        self._sample = concatenate_samples([self._sample, new_sample])
        self._priorities = np.append(self._priorities, priorities)
        if len(self._priorities) > self._max_row_count:
            retained_indices = self._select_lowest_indices(self._priorities)
            self._sample = self._sample.select_rows(retained_indices)
            self._priorities = self._priorities[retained_indices]

    def _draw_rows(self, row_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the sorted indices and the priorities of the next `row_count` rows that may be in the sample."""
        if self._sampled_indices is not None:
            start, stop = self._sampled_indices.searchsorted([self._seen_count, self._seen_count + row_count])
            return self._sampled_indices[start:stop] - self._seen_count, np.zeros(stop - start, np.float32)
        priorities = self._rng.random(row_count, np.float32)
        is_full = len(self._priorities) == self._max_row_count
        indices = np.flatnonzero(priorities < (self._priorities.max() if is_full else 1))
        indices = indices[self._select_lowest_indices(priorities[indices])]
        return indices, priorities[indices]

    def _select_lowest_indices(self, priorities: np.ndarray) -> np.ndarray:
        """Return the sorted indices of the `max_row_count` lowest `priorities`. Of equal ones, the first is lower."""
        if len(priorities) <= self._max_row_count:
            return np.arange(len(priorities))
        threshold = np.partition(priorities, self._max_row_count - 1)[self._max_row_count - 1]
        indices = np.flatnonzero(priorities <= threshold)
        return np.sort(indices[np.argsort(priorities[indices], kind="stable")[: self._max_row_count]])

    def build_sample(self) -> PartitionSample:
        """Return the sample, with weights that also count the rows that were not sampled."""
        rows_per_sampled_row = self._seen_count / max(len(self._priorities), 1)
        return replace(self._sample, weights=self._sample.weights * rows_per_sampled_row)


def _select_numeric_features(features: Iterable[NumericFeature]) -> tuple[NumericFeature, ...]:
    """Return `features` by name, restricted to `MAX_NUMERIC_FEATURES` evenly spaced scalars and vector elements."""
    features = sorted(features, key=attrgetter("name"))
    offsets = np.cumsum([0, *(feature.width for feature in features)])
    indices = select_spaced_indices(offsets[-1], MAX_NUMERIC_FEATURES)
    feature_indices = offsets.searchsorted(indices, side="right") - 1
    selected_features = []
    for feature_index, group in groupby(zip(feature_indices.tolist(), indices.tolist(), strict=True), itemgetter(0)):
        feature = features[feature_index]
        element_indices = tuple(feature.element_indices[index - offsets[feature_index]] for _, index in group)
        is_partial = len(element_indices) < feature.width
        selected_features.append(replace(feature, selected_indices=element_indices) if is_partial else feature)
    return tuple(selected_features)


def _drop_categories(column: CategoricalFeature) -> CategoricalFeature:
    """Return `column` as before a fit. If the fit found only nulls, it retains that, and so accepts any type."""
    values = column.values if column.is_all_null else ()
    return replace(column, values=values, has_infrequent=False, selected_indices=None)


def _convert_rows(rows: RowBatch, columns: SampledColumns) -> PartitionSample:
    try:
        values = FeatureMatrix(rows.table, columns.schema.features).get_block(0, len(rows))
    except InvalidValueError as error:
        raise rows.build_row_error(error.row, error.reason) from None
    category_hashes = np.empty((len(rows), len(columns.schema.categorical)), np.uint64)
    for column_index, column in enumerate(columns.schema.categorical):
        categories = encode_category_column(rows, column)
        category_hashes[:, column_index] = hash_keys(categories.category_keys.to_pylist())[categories.indices]
    weights = np.ones(len(rows))
    if columns.weight:  # only an unlabelled row can have an invalid weight, which then counts as 1
        stored_weights = to_float_array(combine_chunks(rows.table.column(columns.weight)))
        weights = np.where((stored_weights >= 0) & (stored_weights < np.inf), stored_weights, weights)
    return PartitionSample(values, category_hashes, _hash_labels(rows, columns.label), weights)


def _hash_labels(rows: RowBatch, label: KeyColumn | None) -> np.ndarray:
    if label is None:
        return np.zeros(len(rows), np.uint64)
    encoder = LabelEncoder(label)
    class_codes = rows.convert_column(label.name, lambda column: encoder.encode(combine_chunks(column)))
    classes = get_label_values(build_label_array(encoder.labels, label.type))
    return np.append(hash_keys(map(_format_class_key, classes)), np.uint64(0))[class_codes]  # NO_LABEL is -1


def _format_class_key(value: Any) -> bytes:
    """Return a key that is equal for equal labels of any type, since `transform` may read another type than `fit`."""
    if isinstance(value, bytes):
        return value
    is_integral = isinstance(value, bool) or (isinstance(value, float) and value.is_integer())
    return str(int(value) if is_integral else value).encode()


def hash_keys(keys: Iterable[bytes]) -> np.ndarray:
    """Return a uint64 hash of each of `keys`. Stored baselines depend on this function."""
    return np.frombuffer(b"".join(hashlib.blake2b(key, digest_size=8).digest() for key in keys), "<u8")
