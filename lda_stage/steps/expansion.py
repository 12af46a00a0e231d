"""The expansion of a batch into the terms of a basis for pass 1, and the cross-products of the expanded rows."""

from collections.abc import Iterator

import numpy as np

from lda_stage.features.basis import Basis
from lda_stage.features.batches import Batch
from lda_stage.fisher.statistics import compute_gram

EXPANDED_BLOCK_ROW_COUNT = 3000
_MIN_FLOAT32_ROW_COUNT = 1000


def iterate_expanded_blocks(batch: Batch, basis: Basis) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield row slices of `batch` that have fitted rows, each with its imputed numeric features and their terms."""
    category_indices = basis.get_category_indices(batch.categories)
    for block_slice, values in batch.iterate_blocks():
        n_rows, n_numeric = values.shape
        part_count = -(-n_rows // EXPANDED_BLOCK_ROW_COUNT)
        start = block_slice.start
        for part in np.array_split(values, part_count):
            row_slice = slice(start, start + len(part))
            start = row_slice.stop
            if batch.is_fitted[row_slice].any():
                expanded_rows = np.empty((len(part), n_numeric + basis.n_terms))
                expanded_rows[:, :n_numeric] = basis.impute_values(part)
                basis.compute_terms(
                    part, [indices[row_slice] for indices in category_indices], expanded_rows[:, n_numeric:]
                )
                yield row_slice, expanded_rows


@np.errstate(over="ignore", invalid="ignore")  # The solver reports a column that overflowed.
def compute_mixed_gram(residuals: np.ndarray, n_numeric: int) -> np.ndarray:
    """Return the Gram matrix of `residuals` (n_rows, n_columns), with products that involve a term in float32.

    The ridge of a basis exceeds their error. The first `n_numeric` columns require float64 to detect label leakage.
    """
    if len(residuals) < _MIN_FLOAT32_ROW_COUNT:
        return compute_gram(residuals)
    float32_gram = compute_gram(residuals.astype(np.float32))
    if not np.isfinite(float32_gram.diagonal()).all():
        return compute_gram(residuals)
    gram = float32_gram.astype(np.float64)
    gram[:n_numeric, :n_numeric] = compute_gram(np.ascontiguousarray(residuals[:, :n_numeric]))
    return gram
