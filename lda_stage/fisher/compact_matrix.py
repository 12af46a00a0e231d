"""A scatter matrix of which only the diagonal and the product with a model's projection are known."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class CompactMatrix:
    """A symmetric (n_features, n_features) matrix M that supports `len`, `diagonal` and `@`.

    a' M b is exact if a or b is in the span of `projection`. The remainders of a and b, which are uncorrelated with the
    scores, are multiplied by the diagonal of M only.
    """

    diagonal_values: np.ndarray  # (n_features,)
    projection: np.ndarray  # (n_features, n_components)
    products: np.ndarray  # (n_features, n_components) M @ projection

    __array_ufunc__ = None  # NumPy then delegates `array @ self` to `__rmatmul__`.

    def __len__(self) -> int:
        return len(self.diagonal_values)

    def diagonal(self) -> np.ndarray:
        return self.diagonal_values

    def __matmul__(self, vectors: np.ndarray) -> np.ndarray:
        score_scatter = self.projection.T @ self.products
        score_scales = np.sqrt(np.abs(score_scatter.diagonal()))
        scale_products = np.outer(score_scales, score_scales) + np.finfo(float).tiny
        inverse = np.linalg.pinv(score_scatter / scale_products, hermitian=True) / scale_products
        coefficients = inverse @ (self.products.T @ vectors)
        remainders = vectors - self.projection @ coefficients
        diagonal_products = (self.diagonal_values * remainders.T).T
        coefficients -= inverse @ (self.projection.T @ diagonal_products)
        return self.products @ coefficients + diagonal_products

    def __rmatmul__(self, vectors: np.ndarray) -> np.ndarray:
        return (self @ vectors.T).T
