"""The statistics of fewer rows than features, in which W is represented by the within-class residuals.

The residuals and the class means determine the input rows, so these statistics must never be stored.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lda_stage.fisher.gram_matrix import GramMatrix, iterate_column_tiles
from lda_stage.fisher.resolution import Resolution, ResolutionSampler
from lda_stage.fisher.statistics import Statistics, compute_gram, merge_class_means, select_columns

MIN_ROW_SPACE_FEATURES = 2001


@dataclass(frozen=True)
class RowStatistics:
    """The counterpart of `Statistics` for the row-space solver."""

    labels: tuple[Any, ...]  # (n_classes,) sorted
    row_counts: np.ndarray  # (n_classes,)
    counts: np.ndarray  # (n_classes,)
    means: np.ndarray  # (n_classes, n_features)
    within: GramMatrix  # Its factor is the residuals times the square roots of the row weights.
    factor_classes: np.ndarray  # (n_factor_rows,) the class index of each row of the factor
    resolution: Resolution

    @property
    def has_residuals(self) -> bool:
        return len(self.factor_classes) > 0

    def drop_residuals(self) -> RowStatistics:
        """Return the class statistics only, which may be stored, but can no longer be merged or solved."""
        empty_factor = np.empty((0, self.means.shape[1]))
        return replace(self, within=GramMatrix((empty_factor,)), factor_classes=np.empty(0, np.intp))


type SolverStatistics = Statistics | RowStatistics


def prefers_row_space(n_rows: int, n_features: int) -> bool:
    return n_features >= MIN_ROW_SPACE_FEATURES and n_rows < n_features


@np.errstate(over="ignore", invalid="ignore")  # The solver reports a column that overflowed.
def summarize_matrix(
    x: np.ndarray, class_codes: np.ndarray, weights: np.ndarray | None, labels: Sequence[Any]
) -> RowStatistics:
    """Return the statistics of `x` (n_rows, n_features), which must be float64 and is overwritten with the residuals.

    `class_codes` (n_rows,) are indices into the sorted `labels`. `weights` (n_rows,) must be positive.
    """
    present_codes, first_rows, class_indices, row_counts = np.unique_all(class_codes)
    row_weights = np.ones(len(x)) if weights is None else weights
    class_weights = np.bincount(class_indices, row_weights)
    averaging = np.zeros((len(present_codes), len(x)))
    averaging[class_indices, np.arange(len(x))] = row_weights / class_weights[class_indices]
    means = np.empty((len(present_codes), x.shape[1]))
    resolutions = []
    for tile in iterate_column_tiles(*x.shape):
        residuals = x[:, tile]
        sampler = ResolutionSampler(residuals.shape[1])
        sampler.add(residuals)
        resolutions.append(vars(sampler.estimate_resolution()).values())
        # The means are computed relative to a row of the class, so that they are exact for a constant column.
        origins = residuals[first_rows]
        residuals -= origins[class_indices]
        offsets = averaging @ residuals
        residuals -= offsets[class_indices]
        means[:, tile] = origins + offsets
        if weights is not None:
            residuals *= np.sqrt(weights)[:, None]
    resolution = Resolution(*map(np.concatenate, zip(*resolutions, strict=True)))
    present_labels = tuple(labels[code] for code in present_codes)
    return RowStatistics(present_labels, row_counts, class_weights, means, GramMatrix((x,)), class_indices, resolution)


def merge_row_statistics(first_statistics: RowStatistics, second_statistics: RowStatistics) -> RowStatistics:
    """Return the statistics of both sets of rows. The factor gains one row for each class that both contain."""
    merged_classes = merge_class_means(first_statistics, second_statistics)
    is_common = np.isin(merged_classes.second_indices, merged_classes.first_indices)
    within = first_statistics.within + second_statistics.within + GramMatrix((merged_classes.corrections[is_common],))
    factor_classes = np.concatenate(
        [
            merged_classes.first_indices[first_statistics.factor_classes],
            merged_classes.second_indices[second_statistics.factor_classes],
            merged_classes.second_indices[is_common],
        ]
    )
    resolution = first_statistics.resolution + second_statistics.resolution
    return RowStatistics(
        merged_classes.labels,
        merged_classes.row_counts,
        merged_classes.counts,
        merged_classes.means,
        within,
        factor_classes,
        resolution,
    )


def select_dense_statistics(statistics: SolverStatistics, column_indices: np.ndarray, by_class: bool) -> Statistics:
    """Return the dense statistics of `column_indices` (n_selected,). `by_class` requests class scatters."""
    if isinstance(statistics, Statistics):
        return select_columns(statistics, column_indices)
    factor = statistics.within.take_factor_columns(column_indices)
    class_scatters = None
    if by_class:
        class_indices = range(len(statistics.labels))
        class_scatters = np.array([compute_gram(factor[statistics.factor_classes == k]) for k in class_indices])
    return Statistics(
        labels=statistics.labels,
        row_counts=statistics.row_counts,
        counts=statistics.counts,
        means=statistics.means[:, column_indices],
        within=compute_gram(factor),
        class_scatters=class_scatters,
        resolution=Resolution(*(sums[column_indices] for sums in vars(statistics.resolution).values())),
    )
