"""Bounded-memory counts of a categorical column's values, and selection of the values that get an indicator."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lda_stage.features.categorical import INFREQUENT_KEY, NULL_KEY, CategoricalFeature

MAX_EXACT_VALUES = 50_000  # Counts are exact up to this number of distinct values.
_MAX_KEY_BYTES = 16 << 20
# The fraction of the total weight that a category requires after pruning. For keys up to 1.6 kB, `prune` loses less.
_MIN_WEIGHT_FRACTION = 1e-4


@dataclass(frozen=True)
class FrequencySketch:
    """A mergeable summary of the total row weight of each category key."""

    category_keys: pa.Array = field(default_factory=lambda: pa.array([], pa.binary()))  # in order of first occurrence
    weights: np.ndarray = field(default_factory=lambda: np.zeros(0))  # (n_keys,) all positive
    total_weight: float = 0.0
    max_error: float = 0.0  # the maximum weight that pruning has subtracted from any key

    def add_counts(self, category_keys: pa.Array, weights: np.ndarray) -> tuple[FrequencySketch, np.ndarray]:
        """Return the sketch with `weights` (n_keys,) added, and the index in it of each key with non-zero weight."""
        used_indices = np.flatnonzero(weights)
        encoded_keys = pc.dictionary_encode(pa.concat_arrays([self.category_keys, category_keys.take(used_indices)]))
        merged_indices = encoded_keys.indices.to_numpy()
        key_indices = np.zeros(len(weights), np.intp)
        key_indices[used_indices] = merged_indices[len(self.weights) :]
        all_weights = np.concatenate([self.weights, weights[used_indices]])
        merged_weights = np.bincount(merged_indices, all_weights).astype(np.float64)
        total_weight = self.total_weight + float(weights.sum())
        return FrequencySketch(encoded_keys.dictionary, merged_weights, total_weight, self.max_error), key_indices

    def __add__(self, other: FrequencySketch) -> FrequencySketch:
        merged_sketch = self.add_counts(other.category_keys, other.weights)[0]
        return replace(
            merged_sketch,
            total_weight=self.total_weight + other.total_weight,
            max_error=self.max_error + other.max_error,
        )

    def prune(self) -> FrequencySketch:
        """Return the Misra-Gries summary (1982), which retains every key with over 1 / `capacity` of the weight."""
        capacity = min(MAX_EXACT_VALUES, _MAX_KEY_BYTES * len(self.weights) // max(self.category_keys.nbytes, 1))
        if len(self.weights) <= capacity:
            return self
        threshold = float(np.partition(self.weights, -capacity - 1)[-capacity - 1])
        is_retained = self.weights > threshold
        weights = self.weights[is_retained] - threshold
        return FrequencySketch(
            self.category_keys.filter(is_retained), weights, self.total_weight, self.max_error + threshold
        )

    def get_candidates(self) -> tuple[bytes, ...]:
        """Return the sorted keys whose weight before pruning may reach `_LEAST_SHARE` of the total."""
        is_candidate = self.weights + self.max_error >= _MIN_WEIGHT_FRACTION * self.total_weight
        return tuple(sorted(self.category_keys.filter(is_candidate).to_pylist()))

    def select_categories(
        self, column: CategoricalFeature, max_categories: int, was_pruned: bool
    ) -> CategoricalFeature:
        """Return `column` with its most frequent values, sorted, for at most `max_categories` indicators.

        Among equally frequent values, the values that sort last are retained, as in scikit-learn.
        """

        def get_sort_key(key: bytes) -> Any:
            return (0, int(key)) if column.value_type == "integer" and key != NULL_KEY else (1, key)

        min_weight = _MIN_WEIGHT_FRACTION * self.total_weight if was_pruned else 0.0
        # Rounding prevents the order of summation from breaking ties.
        rounded_weights = (float(f"{weight:.11g}") for weight in self.weights.tolist())
        weight_by_key = dict(zip(self.category_keys.to_pylist(), rounded_weights, strict=True))
        keys = [key for key, weight in weight_by_key.items() if key != INFREQUENT_KEY and weight >= min_weight]
        keys.sort(key=get_sort_key)
        has_infrequent = len(keys) < len(weight_by_key) or len(keys) > max_categories
        if has_infrequent:
            most_frequent_keys = sorted(keys, key=weight_by_key.__getitem__)[1 - max_categories :]
            keys = sorted(most_frequent_keys, key=get_sort_key)
        values = tuple(None if key == NULL_KEY else key.decode() for key in keys)
        return replace(column, values=values, has_infrequent=has_infrequent)
