"""Statistics of category indicators, computed from counts instead of a dense and mostly zero indicator matrix."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lda_stage.fisher.statistics import Statistics, select_columns


class IndicatorSums:
    """The sums that an Accumulator requires for indicators. Categories are numbered over all categorical columns.

    With `by_class`, there is one group of sums for each class. Otherwise all classes form one group.
    """

    def __init__(self, n_categories: int, n_features: int, by_class: bool) -> None:
        self._by_class = by_class
        self._category_weights = np.zeros((0, n_categories))  # (n_classes, n_categories)
        # (n_groups, n_categories, n_categories) co-occurrence weights; the earlier column's category is the row index
        self._pair_weights = np.zeros((1, n_categories, n_categories))
        self._residual_sums = np.zeros((1, n_categories, n_features))  # (n_groups, n_categories, n_features)

    def resize_classes(self, n_classes: int) -> None:
        arrays = [self._category_weights]
        if self._by_class:
            arrays += [self._pair_weights, self._residual_sums]
        for array in arrays:
            array.resize((n_classes, *array.shape[1:]), refcheck=False)

    def add(
        self, residuals: np.ndarray, class_codes: np.ndarray, category_indices: np.ndarray, weights: np.ndarray | None
    ) -> None:
        """Add rows with `class_codes` (n_rows,) and `category_indices` (n_columns, n_rows).

        `residuals` (n_rows, n_features) are already multiplied by the square roots of `weights` (n_rows,).
        """
        from scipy.sparse import csc_array

        n_columns, n_rows = category_indices.shape
        n_categories = self._category_weights.shape[1]

        def add_weights(totals: np.ndarray, flat_indices: np.ndarray) -> None:
            increments = 1.0 if weights is None else np.tile(weights, len(flat_indices))
            np.add.at(totals.reshape(-1), flat_indices.ravel(), increments)

        class_category_indices = class_codes * n_categories + category_indices
        add_weights(self._category_weights, class_category_indices)
        group_category_indices = class_category_indices if self._by_class else category_indices
        for column in range(n_columns - 1):
            pair_indices = group_category_indices[column] * n_categories + category_indices[column + 1 :]
            add_weights(self._pair_weights, pair_indices)
        if residuals.size:
            sqrt_weights = np.ones(category_indices.size) if weights is None else np.sqrt(weights).repeat(n_columns)
            index_pointers = np.arange(0, category_indices.size + 1, n_columns)
            shape = (len(self._residual_sums) * n_categories, n_rows)
            indicators = csc_array((sqrt_weights, group_category_indices.T.ravel(), index_pointers), shape=shape)
            self._residual_sums += (indicators @ residuals).reshape(self._residual_sums.shape)

    def append_to_statistics(
        self, numeric_statistics: Statistics, class_codes: list[int], offsets: np.ndarray
    ) -> Statistics:
        """Return `numeric_statistics`, whose classes are `class_codes`, with the indicator columns appended.

        `offsets` (n_classes, n_features) are the class means of the residuals, in the same order.
        """
        category_weights = self._category_weights[class_codes]
        n_numeric = offsets.shape[1]
        frequencies = category_weights / numeric_statistics.counts[:, None]
        column_indices = np.concatenate([np.arange(n_numeric), np.full(category_weights.shape[1], -1)])
        statistics = select_columns(numeric_statistics, column_indices)
        statistics.means[:, n_numeric:] = frequencies

        def fill_scatter(
            scatter: np.ndarray, pair_weights: np.ndarray, residual_sums: np.ndarray, class_slice: slice
        ) -> None:
            weights = category_weights[class_slice]
            raw_products = pair_weights + pair_weights.T + np.diag(weights.sum(axis=0))
            scatter[n_numeric:, n_numeric:] = raw_products - weights.T @ frequencies[class_slice]
            scatter[n_numeric:, :n_numeric] = residual_sums - weights.T @ offsets[class_slice]
            scatter[:n_numeric, n_numeric:] = scatter[n_numeric:, :n_numeric].T

        fill_scatter(statistics.within, self._pair_weights.sum(axis=0), self._residual_sums.sum(axis=0), slice(None))
        if statistics.class_scatters is not None:
            for index, code in enumerate(class_codes):
                class_scatter = statistics.class_scatters[index]
                fill_scatter(
                    class_scatter, self._pair_weights[code], self._residual_sums[code], slice(index, index + 1)
                )
        return statistics


def pool_columns(statistics: Statistics, column_groups: Sequence[Sequence[int]]) -> Statistics:
    """Return the statistics of new columns, each the sum of the columns in one of `column_groups`."""
    reordered_statistics = select_columns(statistics, np.concatenate(column_groups))
    group_starts = np.cumsum([0, *map(len, column_groups[:-1])])

    def sum_groups(scatter: np.ndarray) -> np.ndarray:
        return np.add.reduceat(np.add.reduceat(scatter, group_starts, axis=-1), group_starts, axis=-2)

    return replace(
        select_columns(reordered_statistics, group_starts),
        means=np.add.reduceat(reordered_statistics.means, group_starts, axis=1),
        within=sum_groups(reordered_statistics.within),
        class_scatters=None
        if reordered_statistics.class_scatters is None
        else sum_groups(reordered_statistics.class_scatters),
    )


def correct_indicator_scatter(statistics: Statistics, indicator_slice: slice) -> None:
    """Remove, in place, the cancellation error from the scatter of one column's indicators, `indicator_slice`.

    An indicator that is constant in a class gets exactly zero scatter there, which label leakage detection relies on.
    The scatter of the most frequent indicator is derived from the others, since the indicators of a row sum to 1.
    """
    frequencies = statistics.means[:, indicator_slice]
    frequencies /= frequencies.sum(axis=1, keepdims=True)
    is_constant_by_class = (frequencies == 0) | (frequencies == 1)
    corrections = [(statistics.within, is_constant_by_class.all(axis=0), statistics.counts @ frequencies)]
    if statistics.class_scatters is not None:
        corrections += zip(statistics.class_scatters, is_constant_by_class, frequencies, strict=True)
    for scatter, is_constant, category_weights in corrections:
        most_frequent_index = indicator_slice.start + np.where(is_constant, -1, category_weights).argmax()
        for view in (scatter, scatter.T):
            view[indicator_slice][is_constant] = 0
            view[most_frequent_index] = 0
            view[most_frequent_index] = -view[indicator_slice].sum(axis=0)
