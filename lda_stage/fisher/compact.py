"""Conversion between a Scatter and the arrays of statistics.npz, which are either dense or compact.

The size of the compact arrays is linear in the number of features, and they contain no residual rows.
"""

from collections.abc import Mapping

import numpy as np

from lda_stage.fisher.compact_matrix import CompactMatrix
from lda_stage.fisher.comparison import compute_principal_components
from lda_stage.fisher.gram_matrix import GramMatrix
from lda_stage.fisher.statistics import Scatter, ScatterMatrix, compute_deviations

_DENSE_KEYS = ("counts", "means", "within", "between", "total")
_PRINCIPAL_COMPONENT_COUNT = 2  # for the report


def get_stored_arrays(scatter: Scatter, projection: np.ndarray, compact: bool) -> dict[str, np.ndarray]:
    """Return the arrays of statistics.npz for a model with `projection` (n_features, n_components).

    They are dense only if `scatter` is dense and `compact` is false.
    """
    if scatter.is_dense and not compact:
        return {key: getattr(scatter, key) for key in _DENSE_KEYS}

    def multiply_projection(matrix: ScatterMatrix) -> np.ndarray:
        return matrix.products if isinstance(matrix, CompactMatrix) else matrix @ projection

    retained_indices = np.flatnonzero(projection.any(axis=1))
    component_count = min(_PRINCIPAL_COMPONENT_COUNT, len(retained_indices))
    return {
        "counts": scatter.counts,
        "means": scatter.means,
        "within_diagonal": scatter.within.diagonal().copy(),  # A view would reference the matrix.
        "total_diagonal": scatter.total.diagonal().copy(),
        "within_products": multiply_projection(scatter.within),
        "total_products": multiply_projection(scatter.total),
        "principal_components": compute_principal_components(scatter, retained_indices, component_count),
    }


def restore_scatter(arrays: Mapping[str, np.ndarray], projection: np.ndarray, priors: np.ndarray) -> Scatter:
    """Invert `get_stored_arrays`. `priors` (n_classes,) are those of the model."""
    if "total" in arrays:
        return Scatter(**{key: arrays[key] for key in _DENSE_KEYS})
    counts = arrays["counts"]
    means = arrays["means"]
    return Scatter(
        counts=counts,
        means=means,
        within=CompactMatrix(arrays["within_diagonal"], projection, arrays["within_products"]),
        between=GramMatrix((compute_deviations(means, counts.sum() * priors),)),
        total=CompactMatrix(arrays["total_diagonal"], projection, arrays["total_products"]),
        principal_components=arrays["principal_components"],
    )


def compress_scatter(scatter: Scatter, projection: np.ndarray, priors: np.ndarray) -> Scatter:
    """Return `scatter` after a round trip through the compact form, for a model with `projection` and `priors`."""
    return restore_scatter(get_stored_arrays(scatter, projection, compact=True), projection, priors)


def has_equal_statistics(first_scatter: Scatter, second_scatter: Scatter) -> bool:
    """Return whether the arrays common to all forms of a Scatter are bit-identical."""
    return (
        np.array_equal(first_scatter.counts, second_scatter.counts)
        and np.array_equal(first_scatter.means, second_scatter.means)
        and np.array_equal(first_scatter.within.diagonal(), second_scatter.within.diagonal())
        and np.array_equal(first_scatter.total.diagonal(), second_scatter.total.diagonal())
    )
