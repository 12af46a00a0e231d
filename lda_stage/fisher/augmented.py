"""Statistics of the numeric features, augmented with indicators of missing values and of categories.

The set of indicators depends on the rows. An indicator that one set of rows does not contain is exactly zero in those
rows, so any two AugmentedStatistics can be merged.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np

from lda_stage.fisher.imputation import NO_INDICATOR, MissingPattern, update_fill_values
from lda_stage.fisher.indicators import correct_indicator_scatter, pool_columns
from lda_stage.fisher.statistics import Statistics, merge_statistics, select_columns

CategoryKeys = tuple[tuple[bytes, ...], ...]  # the keys of each categorical column


@dataclass(frozen=True)
class AugmentedStatistics:
    """Statistics whose columns are the numeric features, the missing-value indicators and the category indicators."""

    statistics: Statistics
    missing_pattern: MissingPattern | None  # set if missing values are imputed with the mean
    category_keys: CategoryKeys

    @property
    def n_numeric(self) -> int:
        return len(self.statistics.within) - count_indicators(self.missing_pattern, self.category_keys)

    def __add__(self, other: AugmentedStatistics) -> AugmentedStatistics:
        missing_pattern, category_keys = self.merge_columns(other)
        statistics = merge_statistics(
            self._align_columns(missing_pattern, category_keys), other._align_columns(missing_pattern, category_keys)
        )
        return AugmentedStatistics(statistics, missing_pattern, category_keys)

    def merge_columns(self, other: AugmentedStatistics) -> tuple[MissingPattern | None, CategoryKeys]:
        """Return the missing pattern and the category keys of `self + other`."""
        key_pairs = zip(self.category_keys, other.category_keys, strict=True)
        category_keys = tuple(tuple(dict.fromkeys(keys + other_keys)) for keys, other_keys in key_pairs)
        if self.missing_pattern and other.missing_pattern:
            return self.missing_pattern + other.missing_pattern, category_keys
        return None, category_keys

    def _align_columns(self, missing_pattern: MissingPattern | None, category_keys: CategoryKeys) -> Statistics:
        """Return the statistics with the columns and fill values of `missing_pattern` and `category_keys`."""
        n_numeric = self.n_numeric
        column_indices = list(range(n_numeric))
        if missing_pattern and self.missing_pattern:
            indicators = self.missing_pattern.indicators[missing_pattern.representative_columns].tolist()
            column_indices += [NO_INDICATOR if index == NO_INDICATOR else n_numeric + index for index in indicators]
        for index_by_key, keys in zip(self._get_category_columns(), category_keys, strict=True):
            column_indices += [index_by_key.get(key, NO_INDICATOR) for key in keys]
        statistics = select_columns(self.statistics, np.array(column_indices, np.intp))
        if missing_pattern and self.missing_pattern:
            return update_fill_values(statistics, missing_pattern, self.missing_pattern.fill_values)
        return statistics

    def _get_category_columns(self) -> list[dict[bytes, int]]:
        """Return, for each categorical column, the column index in `statistics` of each key."""
        first_index = self.n_numeric + count_indicators(self.missing_pattern, ())
        column_indices = iter(range(first_index, len(self.statistics.within)))
        return [{key: next(column_indices) for key in keys} for keys in self.category_keys]

    def get_category_weights(self) -> list[dict[bytes, float]]:
        """Return, for each categorical column, the total row weight of each key that occurs."""
        weights = (self.statistics.counts @ self.statistics.means).tolist()
        return [
            {key: weights[index] for key, index in index_by_key.items() if weights[index] > 0}
            for index_by_key in self._get_category_columns()
        ]

    def finalize_statistics(self, selected_keys: Sequence[Sequence[bytes]]) -> Statistics:
        """Return the statistics of a model's features.

        These are the numeric features and, for each categorical column, the indicators of its `selected_keys`. If other
        keys occur, they are pooled into one more indicator.
        """
        if not self.category_keys:
            return select_columns(self.statistics, np.arange(self.n_numeric))
        column_groups = [[index] for index in range(self.n_numeric)]
        indicator_slices = []
        columns = zip(self._get_category_columns(), self.get_category_weights(), selected_keys, strict=True)
        for index_by_key, weight_by_key, keys in columns:
            start = len(column_groups)
            remaining_indices = {key: index_by_key[key] for key in weight_by_key}
            for key in keys:
                column_groups.append([remaining_indices.pop(key)])
            if remaining_indices:
                column_groups.append(list(remaining_indices.values()))
            indicator_slices.append(slice(start, len(column_groups)))
        statistics = pool_columns(self.statistics, column_groups)
        for indicator_slice in indicator_slices:
            correct_indicator_scatter(statistics, indicator_slice)
        return statistics


def compute_merged_width(summands: Sequence[AugmentedStatistics]) -> int:
    """Return the column count of the sum of `summands`, without computing that sum."""
    patterns = [summand.missing_pattern for summand in summands if summand.missing_pattern]
    keys_by_column = zip(*(summand.category_keys for summand in summands), strict=True)
    category_keys = tuple(tuple(set().union(*key_sets)) for key_sets in keys_by_column)
    return summands[0].n_numeric + count_indicators(reduce(add, patterns) if patterns else None, category_keys)


def count_indicators(missing_pattern: MissingPattern | None, category_keys: CategoryKeys) -> int:
    n_missing_indicators = len(missing_pattern.representative_columns) if missing_pattern else 0
    return n_missing_indicators + sum(map(len, category_keys))
