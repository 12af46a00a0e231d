"""A mergeable histogram of a two-class score, and its ROC and precision-recall curves.

A bin is a float32 value without its lowest bits, so its width is proportional to its distance from 0. The fewest bits
are dropped that keep the bin count within MAX_BINS. The EXACT_BINS highest values lose no bits, because the order of
single rows there determines the average precision of a rare class. Both rules depend only on the set of values, so any
chunking and any merge order produce the same bins.
"""

from dataclasses import dataclass, field

import numpy as np

MAX_BINS = 1 << 16
EXACT_BINS = 1 << 12
_BUFFER_ROWS = 1 << 18  # Each merge takes time proportional to MAX_BINS, so small batches are combined.


@dataclass(frozen=True)
class ScoreHistogram:
    keys: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))  # (n_bins,) ascending with the score
    weights: np.ndarray = field(default_factory=lambda: np.zeros((2, 0)))  # (2, n_bins) negative and positive rows
    dropped_bits: int = 0

    @staticmethod
    def from_rows(scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray | None = None) -> ScoreHistogram:
        """Return the histogram of `scores`, which increase toward the positive class. All arrays are (n_rows,).

        The resolution is highest near 0, so `scores` should be centered on the majority of the rows.
        """
        keys = _encode_scores(scores)
        if weights is None:  # Sorting values is several times faster than sorting indices.
            keys |= is_positive
            keys.sort()
            positive_counts = keys & 1
            return _build_histogram(keys >> 1, np.stack([1 - positive_counts, positive_counts]), 0)
        order = np.argsort(keys)
        class_weights = np.stack([~is_positive[order], is_positive[order]]) * weights[order]
        return _build_histogram(keys[order] >> 1, class_weights, 0)

    def __add__(self, other: ScoreHistogram) -> ScoreHistogram:
        if not len(self.keys) or not len(other.keys):
            return self if len(self.keys) else other
        keys = np.concatenate([self.keys, other.keys])
        order = np.argsort(keys, kind="stable")  # linear for two sorted runs
        weights = np.hstack([self.weights, other.weights]).take(order, axis=1)
        return _build_histogram(keys[order], weights, max(self.dropped_bits, other.dropped_bits))

    @property
    def has_both_classes(self) -> bool:
        return bool(self.weights.any(axis=1).all())

    def compute_curves(self) -> Curves:
        """Return the curves, with one point for each bin. The histogram must have both classes."""
        false_positives, true_positives = self.weights[:, self.weights.any(axis=0)][:, ::-1].cumsum(axis=1)
        return Curves(
            false_positive_rate=false_positives / false_positives[-1],
            recall=true_positives / true_positives[-1],
            precision=true_positives / (true_positives + false_positives),
        )


@dataclass(frozen=True)
class Curves:
    """The points of the ROC and precision-recall curves, by descending threshold. All arrays are (n_points,)."""

    false_positive_rate: np.ndarray
    recall: np.ndarray
    precision: np.ndarray

    @property
    def roc_auc(self) -> float:
        return min(float(np.trapezoid(np.append(0, self.recall), np.append(0, self.false_positive_rate))), 1.0)

    @property
    def average_precision(self) -> float:
        return min(float(np.diff(self.recall, prepend=0) @ self.precision), 1.0)

    def downsample(self, max_points: int) -> Curves:
        """Return at most `max_points` points, evenly spaced in the sum of the two rates, with the first and last."""
        if len(self.recall) <= max_points:
            return self
        distances = self.false_positive_rate + self.recall
        indices = np.unique(np.searchsorted(distances, np.linspace(distances[0], distances[-1], max_points)))
        return Curves(self.false_positive_rate[indices], self.recall[indices], self.precision[indices])


class HistogramAccumulator:
    """Accumulates a ScoreHistogram from batches of any size."""

    def __init__(self) -> None:
        self._histogram = ScoreHistogram()
        self._batches: list[tuple[np.ndarray, ...]] = []
        self._buffered_row_count = 0

    def add(self, scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray | None) -> None:
        """Add (n_rows,) arrays. `weights` must be None in all calls or in none."""
        self._batches.append((scores, is_positive) if weights is None else (scores, is_positive, weights))
        self._buffered_row_count += len(scores)
        if self._buffered_row_count >= _BUFFER_ROWS:
            self.flush()

    def flush(self) -> ScoreHistogram:
        """Return the histogram of all accumulated rows."""
        if self._buffered_row_count:
            self._histogram += ScoreHistogram.from_rows(*map(np.concatenate, zip(*self._batches, strict=True)))
        self._batches = []
        self._buffered_row_count = 0
        return self._histogram


@np.errstate(over="ignore")
def _encode_scores(scores: np.ndarray) -> np.ndarray:
    """Return (n_rows,) even int32 keys in the order of `scores`.

    Rounding to float32 restores the ties between equal rows, whose float64 scores can differ in the last bit.
    """
    values = scores.astype(np.float32)
    values += 0  # converts -0.0 to 0.0
    keys = values.view(np.int32)
    keys ^= (keys >> 31) & 0x7FFFFFFF
    keys &= ~1
    return keys


def _build_histogram(keys: np.ndarray, weights: np.ndarray, min_dropped_bits: int) -> ScoreHistogram:
    """Return the histogram of the sorted `keys` (n,), which may repeat, and their `weights` (2, n)."""
    if not len(keys):
        return ScoreHistogram()
    # Two adjacent keys share a bin if all bits in which they differ are dropped.
    differing_bits = (keys[1:] ^ keys[:-1]).view(np.uint32)
    distinct_starts = np.flatnonzero(differing_bits) + 1
    exact_start = distinct_starts[-EXACT_BINS] if len(distinct_starts) >= EXACT_BINS else 0
    coarse_differences = differing_bits[: max(exact_start - 1, 0)]
    dropped_bits = min_dropped_bits
    while np.count_nonzero(coarse_differences >= 1 << dropped_bits) >= MAX_BINS - EXACT_BINS:
        dropped_bits += 1
    coarse_starts = np.flatnonzero(coarse_differences >= 1 << dropped_bits) + 1
    starts = np.concatenate([[0], coarse_starts, distinct_starts[-EXACT_BINS:]])
    bin_keys = keys[starts]
    bin_keys[:-EXACT_BINS] &= -1 << dropped_bits
    return ScoreHistogram(bin_keys, np.add.reduceat(weights, starts, axis=1).astype(np.float64), dropped_bits)
