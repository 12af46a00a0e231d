"""A scatter matrix that is represented by a factor with fewer rows than columns, and is never formed."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

_TILE_VALUE_COUNT = 1 << 19
_MIN_TILE_COLUMNS = 1024  # BLAS is slower on narrower tiles.


@dataclass(frozen=True, eq=False)
class GramMatrix:
    """The (n_features, n_features) matrix F' F. The factor F (n_factor_rows, n_features) is the stack of `blocks`.

    It supports these operations of an array: `len`, `diagonal`, a row by index, `+` and `@`. The methods that take
    `indices` and `scales`, both (n_used,), operate on the standardized factor Z = F[:, indices] / scales.
    """

    blocks: tuple[np.ndarray, ...]  # A sum shares the blocks of its operands.

    __array_ufunc__ = None  # NumPy then delegates `array @ self` to `__rmatmul__`.

    def __len__(self) -> int:
        return self.blocks[0].shape[1]

    @property
    def n_factor_rows(self) -> int:
        return sum(map(len, self.blocks))

    @cached_property
    @np.errstate(over="ignore", invalid="ignore")  # The solver reports a column that overflowed.
    def _diagonal(self) -> np.ndarray:
        return np.sum([np.einsum("ij,ij->j", block, block) for block in self.blocks], axis=0)

    def diagonal(self) -> np.ndarray:
        return self._diagonal

    def __getitem__(self, index: int) -> np.ndarray:
        return self._multiply_transposed_factor(self.take_factor_columns(np.array([index])))[:, 0]

    def __add__(self, other: GramMatrix) -> GramMatrix:
        return GramMatrix(self.blocks + other.blocks)

    def __matmul__(self, vectors: np.ndarray) -> np.ndarray:
        return self._multiply_transposed_factor(self._multiply_factor(vectors))

    def __rmatmul__(self, vectors: np.ndarray) -> np.ndarray:
        return (self @ vectors.T).T

    def _multiply_factor(self, vectors: np.ndarray) -> np.ndarray:
        return np.concatenate([block @ vectors for block in self.blocks])

    def _multiply_transposed_factor(self, vectors: np.ndarray) -> np.ndarray:
        first_block, *other_blocks = self.blocks
        product = vectors[: len(first_block)].T @ first_block
        start = len(first_block)
        for block in other_blocks:
            product += vectors[start : start + len(block)].T @ block
            start += len(block)
        return product.T

    def take_factor_columns(self, indices: np.ndarray | slice) -> np.ndarray:
        """Return a copy of the columns `indices` of F."""
        return np.concatenate([block[:, indices] for block in self.blocks])

    def scale_factor_rows(self, multipliers: np.ndarray) -> GramMatrix:
        """Return the matrix whose factor is F with each row multiplied by `multipliers` (n_factor_rows,)."""
        factor = np.concatenate(self.blocks)
        factor *= multipliers[:, None]
        return GramMatrix((factor,))

    def multiply_standardized(self, indices: np.ndarray, scales: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """Return Z @ `vectors`, for `vectors` (n_used, n_vectors)."""
        expanded_vectors = np.zeros((len(self), vectors.shape[1]))
        expanded_vectors[indices] = vectors / scales[:, None]
        return self._multiply_factor(expanded_vectors)

    def multiply_transposed(self, indices: np.ndarray, scales: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """Return Z' @ `vectors`, for `vectors` (n_factor_rows, n_vectors)."""
        product = self._multiply_transposed_factor(vectors)
        if len(indices) < len(self):
            product = product[indices]
        product /= scales[:, None]
        return product

    def compute_kernel(self, indices: np.ndarray, scales: np.ndarray) -> np.ndarray:
        """Return the (n_factor_rows, n_factor_rows) matrix Z Z', which has the non-zero eigenvalues of Z' Z."""
        kernel = np.zeros((self.n_factor_rows, self.n_factor_rows))
        for tile in iterate_column_tiles(self.n_factor_rows, len(indices)):
            columns = self.take_factor_columns(tile if len(indices) == len(self) else indices[tile])
            columns /= scales[tile]
            kernel += columns @ columns.T
        return kernel

    def compute_leading_eigenvectors(
        self, indices: np.ndarray, scales: np.ndarray, max_count: int, projection: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return up to `max_count` non-zero eigenvalues of Z' Z, descending, and their (n_used, n) unit eigenvectors.

        With `projection` (n_features, n_components), the scores F @ `projection` are first regressed out of Z.
        """
        kernel = self.compute_kernel(indices, scales)
        tolerance = 32 * np.finfo(float).eps * kernel.trace()
        if projection is not None:
            score_basis = np.linalg.qr(self._multiply_factor(projection)).Q
            kernel -= score_basis @ (score_basis.T @ kernel)
            kernel -= (kernel @ score_basis) @ score_basis.T
        eigenvalues, eigenvectors = np.linalg.eigh(kernel)
        leading_indices = np.flatnonzero(eigenvalues > tolerance)[::-1][:max_count]
        eigenvalues = eigenvalues[leading_indices]
        coefficients = eigenvectors[:, leading_indices] / np.sqrt(eigenvalues)
        return eigenvalues, self.multiply_transposed(indices, scales, coefficients)


def iterate_column_tiles(n_rows: int, n_columns: int) -> Iterator[slice]:
    """Return column slices of a (n_rows, n_columns) array, each small enough to be copied."""
    tile_width = max(_TILE_VALUE_COUNT // max(n_rows, 1), _MIN_TILE_COLUMNS)
    return (slice(start, start + tile_width) for start in range(0, n_columns, tile_width))
