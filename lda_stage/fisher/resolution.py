"""Estimation, from a sample of rows, of each column's range without outliers and of whether it has float32 precision.

Sums of squares determine neither property: one outlier can dominate them, and a float64 column may contain values that
were once rounded to float32.
"""

from dataclasses import dataclass

import numpy as np

FLOAT32_EPS = 2.0**-23
FLOAT64_EPS = 2.0**-52
_MAX_SAMPLE_ROWS = 64
_GOLDEN_RATIO_CONJUGATE = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Resolution:
    """Mergeable estimates of each feature's precision. All arrays are (n_features,) sums over rows."""

    float32_rows: np.ndarray  # the number of rows whose values were rounded to float32, in any stored type
    varying_rows: np.ndarray  # the number of rows whose sample has distinct values
    log_spreads: np.ndarray  # the log of the sample's robust range, summed over `varying_rows`
    rounding_errors: np.ndarray  # the error of float32 products on the diagonal of W; 0 with float64 products

    def __add__(self, other: Resolution) -> Resolution:
        return Resolution(**{name: sums + getattr(other, name) for name, sums in vars(self).items()})

    @property
    def robust_range(self) -> np.ndarray:
        """The (n_features,) approximate range without outliers, or infinity if all sampled values were equal."""
        mean_log_ranges = np.full(len(self.log_spreads), np.inf)
        np.divide(self.log_spreads, self.varying_rows, out=mean_log_ranges, where=self.varying_rows > 0)
        return np.exp(mean_log_ranges)


class ResolutionSampler:
    """Retains a systematic sample of up to `_MAX_SAMPLE_ROWS` rows, from which it estimates a Resolution."""

    def __init__(self, n_features: int) -> None:
        self._sample = np.empty((0, n_features))
        self._row_count = 0
        self._stride = 1

    def add(self, x: np.ndarray) -> None:
        """Sample from the block `x` (n_rows, n_features)."""
        while self._row_count + len(x) > _MAX_SAMPLE_ROWS * self._stride:
            self._sample = self._sample[::2]
            self._stride *= 2
        row_indices = np.arange(-self._row_count % self._stride, len(x), self._stride)
        if len(row_indices):
            # Without jitter, only one class would be sampled from rows whose classes alternate periodically.
            sample_indices = (self._row_count + row_indices) // self._stride
            jitter_fractions = sample_indices * _GOLDEN_RATIO_CONJUGATE % 1
            jitter = jitter_fractions * np.minimum(self._stride, len(x) - row_indices)
            self._sample = np.concatenate([self._sample, x[row_indices + jitter.astype(np.intp)]])
        self._row_count += len(x)

    @np.errstate(over="ignore", invalid="ignore")
    def estimate_resolution(self) -> Resolution:
        """Return the estimates. A robust range is the median spacing of the values times the number of spacings."""
        n_features = self._sample.shape[1]
        values = np.sort(self._sample.T) if self._row_count else np.zeros((n_features, 1))
        float32_values = values.astype(np.float32)
        fits_float32 = (float32_values == values).all(axis=1)
        # Integers and short binary fractions also fit, but are exact. A rounded value usually sets a low-order bit.
        has_low_bits = float32_values.view(np.uint32) & 7 > 0
        is_rounded = fits_float32 & (has_low_bits & (values != np.floor(values))).any(axis=1)

        spacings = np.diff(values, append=values[:, -1:])
        eps = np.where(fits_float32, FLOAT32_EPS, FLOAT64_EPS)[:, None]
        is_significant = spacings > 8 * eps * np.abs(values)
        spacing_counts = is_significant.sum(axis=1)
        sorted_spacings = np.sort(np.where(is_significant, spacings, np.inf))
        median_spacings = sorted_spacings[np.arange(n_features), np.maximum(spacing_counts - 1, 0) // 2]
        is_varying = spacing_counts > 0
        log_ranges = np.log(median_spacings * spacing_counts, out=np.zeros(n_features), where=is_varying)
        return Resolution(
            float32_rows=is_rounded * self._row_count,
            varying_rows=is_varying * self._row_count,
            log_spreads=log_ranges * self._row_count,
            rounding_errors=np.zeros(n_features),
        )
