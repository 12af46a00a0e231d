"""Forward feature selection: each step adds the feature that most reduces Wilks' lambda, det(W) / det(T).

A feature multiplies lambda by the ratio of its residual scatter in W to that in T, given the features selected before
it. W and T ignore the priors, the pooling and the shrinkage, so that the F test of that ratio is valid.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from lda_stage.fisher.gram_matrix import GramMatrix
from lda_stage.fisher.rank import (
    NoiseBounds,
    RowSampler,
    SingularScatterError,
    UnusableFeatureError,
    compute_noise_floor,
    estimate_rounding_noise,
    find_rank,
)
from lda_stage.fisher.row_statistics import SolverStatistics, select_dense_statistics
from lda_stage.fisher.statistics import compute_deviations


@dataclass(frozen=True)
class SelectionStep:
    """The addition of one feature."""

    column: int  # the index among the candidate features
    name: str
    gain: float  # The step divides Wilks' lambda by 1 + gain.
    df_error: float


class _PartialCholesky:
    """An incremental Cholesky factorization of `scatter` (n_features, n_features) minus a diagonal matrix."""

    def __init__(self, scatter: np.ndarray | GramMatrix, diagonal_offset: np.ndarray, max_pivots: int) -> None:
        self.residuals = scatter.diagonal() - diagonal_offset  # (n_features,) the scatter not explained by the pivots
        self._scatter = scatter
        self._factor = np.empty((max_pivots, len(scatter)))
        self._n_pivots = 0

    def add_pivot(self, index: int) -> np.ndarray:
        """Eliminate the feature `index`, and return the new (n_features,) row of the factor."""
        previous_rows = self._factor[: self._n_pivots]
        residual_products = self._scatter[index] - previous_rows[:, index] @ previous_rows
        factor_row = residual_products / np.sqrt(self.residuals[index])
        self._factor[self._n_pivots] = factor_row
        self.residuals = self.residuals - factor_row**2
        self._n_pivots += 1
        return factor_row


@np.errstate(invalid="ignore", divide="ignore")
def select_features_forward(
    statistics: SolverStatistics,
    max_features: int,
    feature_names: Sequence[str],
    eps: np.ndarray,
    sample_rows: RowSampler,
    indicator_slices: Sequence[slice],
    uses_shrinkage: bool,
) -> tuple[list[SelectionStep], list[str]]:
    """Return up to `max_features` steps, and the names of the skipped features. `eps` is (n_features,).

    There are fewer steps if the remaining features are linearly dependent on the selected ones, or if the degrees of
    freedom are exhausted. A feature that makes lambda zero would prevent ranking any other. It is skipped if
    `uses_shrinkage`, and otherwise raises SingularScatterError, as it would in the solver.
    """
    within = statistics.within
    n_classes, n_features = statistics.means.shape
    noise = estimate_rounding_noise(statistics, within, eps, feature_names)
    rank_result = find_rank(statistics, within, noise, feature_names, True, sample_rows, indicator_slices)
    is_candidate = np.zeros(n_features, bool)
    is_candidate[rank_result.retained_indices] = True
    row_count = int(statistics.row_counts.sum())
    degrees_of_freedom = row_count - n_classes
    max_features = min(max_features, n_features, degrees_of_freedom)
    noise_floor = compute_noise_floor(within, noise, max_features)
    within_factor = _PartialCholesky(within, np.zeros(n_features), max_features)
    denoised_factor = _PartialCholesky(within, noise_floor, max_features)
    # The Gram matrix of `between_factor` is the residual of T minus the residual of W. Subtracting the two directly
    # would lose features with a small gain to cancellation.
    between_factor = compute_deviations(statistics.means, statistics.counts)
    if n_classes > 2 * n_features:
        between_factor = np.asarray(np.linalg.qr(between_factor, mode="r"))
    steps: list[SelectionStep] = []
    skipped_names: list[str] = []
    while len(steps) < max_features and is_candidate.any():
        between_residuals = np.einsum("ij,ij->j", between_factor, between_factor)
        within_residuals = np.maximum(within_factor.residuals, noise_floor / 1e4)
        gains = np.where(is_candidate, between_residuals / within_residuals, -1)
        # Gains that differ only by rounding error are ties, which the lowest index wins.
        best_index = int((gains >= (1 - 1e-7) * gains.max()).argmax())
        is_candidate[best_index] = False
        column_indices = np.sort([*(step.column for step in steps), best_index])
        is_above_noise = denoised_factor.residuals[best_index] > 0
        try:
            if not is_above_noise and not _has_full_rank(statistics, column_indices, noise, feature_names, sample_rows):
                continue
        except SingularScatterError:
            # With more candidates than degrees of freedom, some large subset separates any labels perfectly.
            n_selected = len(column_indices)
            is_overfit = n_features > degrees_of_freedom and 2 * n_selected > degrees_of_freedom
            if is_overfit and uses_shrinkage:
                continue
            if is_overfit:
                raise SingularScatterError(
                    f"Too few rows for fit.select: with {row_count:,} rows in {n_classes:,} classes, {n_selected:,} "
                    f"of {n_features:,} features separate the classes perfectly by chance. Lower fit.select well below "
                    f"{n_selected:,}, or fit more rows."
                ) from None
            if not uses_shrinkage:
                raise
            skipped_names.append(feature_names[best_index])
            continue
        df_error = float(statistics.counts.sum() - n_classes - len(steps))
        steps.append(SelectionStep(best_index, feature_names[best_index], float(gains[best_index]), df_error))
        for indicator_slice in indicator_slices:
            # The last remaining indicator of a column is linearly dependent on the others.
            if indicator_slice.start <= best_index < indicator_slice.stop and is_candidate[indicator_slice].sum() == 1:
                is_candidate[indicator_slice] = False
        _eliminate_feature(between_factor, within_factor, best_index)
        denoised_factor.add_pivot(best_index)
    return steps, skipped_names


def _eliminate_feature(between_factor: np.ndarray, within_factor: _PartialCholesky, index: int) -> None:
    """Condition `between_factor` (n_factor_rows, n_features) and `within_factor` on the feature `index`, in place."""
    pivot_column = between_factor[:, index] / np.sqrt(within_factor.residuals[index])
    between_factor -= np.outer(pivot_column, within_factor.add_pivot(index))
    # Multiply by (I + v v')^(-1/2) = I - v v' / (r (r + 1)), where v is `pivot_column` and r = sqrt(1 + v' v).
    r = np.sqrt(1 + pivot_column @ pivot_column)
    between_factor -= np.outer(pivot_column / (r * (r + 1)), pivot_column @ between_factor)


def _has_full_rank(
    statistics: SolverStatistics,
    column_indices: np.ndarray,
    noise: NoiseBounds,
    feature_names: Sequence[str],
    sample_rows: RowSampler,
) -> bool:
    """Return whether the solver would retain all of the features `column_indices` (n_selected,)."""
    subset = select_dense_statistics(statistics, column_indices, by_class=False)
    subset_noise = NoiseBounds(*(bound[column_indices] for bound in vars(noise).values()))
    subset_names = [feature_names[index] for index in column_indices]
    with remap_error_columns(column_indices):
        rank_result = find_rank(
            subset, subset.within, subset_noise, subset_names, False, lambda: sample_rows()[:, column_indices], ()
        )
    return len(rank_result.retained_indices) == len(column_indices)


@contextmanager
def remap_error_columns(column_indices: np.ndarray) -> Iterator[None]:
    """Convert the `columns` of an UnusableFeatureError from indices into `column_indices` to feature indices."""
    try:
        yield
    except UnusableFeatureError as error:
        error.columns = column_indices[list(error.columns)].tolist()
        raise
