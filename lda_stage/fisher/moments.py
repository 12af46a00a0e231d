"""Mergeable weighted means and variances of columns."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Moments:
    weight: float  # the total weight of the rows
    means: np.ndarray  # (n_columns,)
    variances: np.ndarray  # (n_columns,)

    @classmethod
    def create_empty(cls, n_columns: int) -> Moments:
        return cls(0.0, np.zeros(n_columns), np.zeros(n_columns))

    @classmethod
    @np.errstate(over="ignore", invalid="ignore")
    def from_rows(cls, x: np.ndarray, weights: np.ndarray | None) -> Moments:
        """Return the moments of `x` (n_rows, n_columns). Rows whose `weights` (n_rows,) are 0 may contain any value."""
        if weights is not None and not weights.all():
            has_weight = weights > 0
            x = x[has_weight]
            weights = weights[has_weight]
        total_weight = float(len(x) if weights is None else weights.sum())
        if not total_weight:
            return cls.create_empty(x.shape[1])

        def compute_mean_squares(values: np.ndarray) -> np.ndarray:
            if weights is None:
                return np.einsum("ij,ij->j", values, values) / total_weight
            return np.einsum("i,ij,ij->j", weights, values, values) / total_weight

        x = x.astype(np.float64, copy=False)
        means = (x.sum(axis=0) if weights is None else weights @ x) / total_weight
        # The one-pass formula requires no copy. It is accurate unless a mean is large, which is rare for scores.
        variances = compute_mean_squares(x) - means**2
        if not (variances > 1e-3 * means**2).all():
            variances = compute_mean_squares(x - means)
        return cls(total_weight, means, variances)

    @np.errstate(over="ignore", invalid="ignore")
    def __add__(self, other: Moments) -> Moments:
        """Merge by the pairwise update of Chan, Golub and LeVeque."""
        if not (self.weight and other.weight):
            return self if self.weight else other
        total_weight = self.weight + other.weight
        other_fraction = other.weight / total_weight
        mean_difference = other.means - self.means
        adjusted_variances = self.variances + other_fraction * mean_difference**2
        variances = (1 - other_fraction) * adjusted_variances + other_fraction * other.variances
        return Moments(total_weight, self.means + other_fraction * mean_difference, variances)
