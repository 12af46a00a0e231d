"""Classification of equal rows as independent observations of few distinct values, or as duplicates.

A split by feature values assigns equal rows to the same subset. That prevents leakage if they are duplicates. If they
are independent observations, each value is evaluated on a model that was not fitted on it, and the accuracy is
underestimated.
"""

from collections.abc import Sequence

import numpy as np

_MIN_REPEATED_FRACTION = 0.1  # With a lower fraction of repeated rows, both splits give about the same accuracy.
_MAX_COPIES = 20  # From this mean count per distinct row, equal rows are not considered duplicates.
_CHANCE_FACTOR = 4  # allows for correlation between the features


def has_few_distinct_rows(columns: Sequence[np.ndarray]) -> bool:
    """Return whether the rows of a sample repeat because its `columns`, each (n_rows,), have few values.

    This is true if rows repeat very often, or about as often as they would with independent columns.
    """
    row_count = len(columns[0])
    if row_count < 2:
        return False
    row_codes = np.zeros(row_count, np.int64)  # equal for rows that are equal in all columns so far
    expected_collision_probability = 1.0
    for column in columns:
        _, value_codes, value_counts = np.unique(column, return_inverse=True, return_counts=True)
        expected_collision_probability *= _compute_collision_probability(value_counts)
        combined_codes = row_codes * len(value_counts) + value_codes
        _, row_codes, row_counts = np.unique(combined_codes, return_inverse=True, return_counts=True)
        if len(row_counts) > (1 - _MIN_REPEATED_FRACTION) * row_count:
            return False
    if row_count >= _MAX_COPIES * len(row_counts):
        return True
    return _compute_collision_probability(row_counts) <= _CHANCE_FACTOR * expected_collision_probability


def _compute_collision_probability(counts: np.ndarray) -> float:
    """Return the probability that two rows, drawn without replacement, have the same value."""
    total = int(counts.sum())
    return int(counts @ (counts - 1)) / (total * (total - 1))
