"""Evaluation of the classifiers that use the first k components, for many values of k in one pass.

In whitened coordinates, component i adds s_i c_i - c_i^2 / 2 to the logit of a class with the centroid c, where s is
the row's score. The logits are therefore accumulated once, one segment of components at a time, and their argmax is
taken after each segment. With a thousand classes, the argmax dominates the cost. So for values of k inside a segment,
logits are computed only for the few classes that could exceed the row's actual class.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from lda_stage.fisher.discriminant import SMALL_LOGIT_COUNT, Discriminant, argmax_logits
from lda_stage.fisher.statistics import iterate_tiles

_MAX_SEGMENT_COMPONENTS = 32


@dataclass(frozen=True)
class _Segment:
    """The components from `start` to `stop`, whose contributions to the logits are added in one matrix product."""

    start: int
    stop: int
    coefficients: np.ndarray  # (stop - start + 1, n_classes) the centroids, followed by a row of intercepts
    absolute_coefficients: np.ndarray | None  # set if a requested component count is inside the segment


def evaluate_nested_predictions(
    discriminant: Discriminant, scores: np.ndarray, actual_codes: np.ndarray, component_counts: Sequence[int]
) -> np.ndarray:
    """Return a (n_rows, len(component_counts)) mask of the correct predictions with each number of components.

    `scores` is (n_rows, n_components), and `actual_codes` (n_rows,) are class codes of `discriminant`.
    `component_counts` must be ascending and at most n_components.
    """
    centroids = np.ascontiguousarray(discriminant.whiten_scores(discriminant.centroids))
    n_classes = len(centroids)
    segments = _build_segments(centroids, component_counts)
    is_correct = np.empty((len(scores), component_counts[-1] + 1), bool, "F")
    # The width is capped, because operations on small tiles would make threads contend for the GIL.
    for tile in iterate_tiles(len(scores), min(n_classes, 256)):
        tile_codes = actual_codes[tile]
        predicted_codes = tile_codes
        whitened_scores = discriminant.whiten_scores(scores[tile])
        start_logits = np.empty((len(tile_codes), n_classes), order="F" if n_classes <= SMALL_LOGIT_COUNT else "C")
        start_logits[:] = np.log(discriminant.priors)
        end_logits = np.empty_like(start_logits)
        for segment in segments:
            padded_scores = np.column_stack(
                [whitened_scores[:, segment.start : segment.stop], np.ones(len(tile_codes))]
            )
            np.matmul(padded_scores, segment.coefficients, out=end_logits)
            end_logits += start_logits
            if segment.absolute_coefficients is not None:
                is_correct[tile, segment.start + 1 : segment.stop] = _evaluate_inside_segment(
                    segment, centroids, padded_scores, start_logits, end_logits, tile_codes, predicted_codes
                )
            predicted_codes = argmax_logits(end_logits)
            is_correct[tile, segment.stop] = predicted_codes == tile_codes
            start_logits, end_logits = end_logits, start_logits
    return is_correct[:, component_counts]


def _build_segments(centroids: np.ndarray, component_counts: Sequence[int]) -> list[_Segment]:
    """Split the components of `centroids` (n_classes, n_components) into segments that end at `component_counts`.

    Later segments are longer, because the logits of the classes diverge as components are added.
    """
    boundaries = [0]
    starts_with_inner_counts = set()
    for count, next_count in zip(component_counts, [*component_counts[1:], None], strict=True):
        start = boundaries[-1]
        if next_count is None or next_count - start > min(start // 4, _MAX_SEGMENT_COMPONENTS):
            boundaries.append(count)
        else:
            starts_with_inner_counts.add(start)
    segments = []
    for start, stop in pairwise(boundaries):
        segment_centroids = centroids[:, start:stop]
        coefficients = np.vstack([segment_centroids.T, -0.5 * (segment_centroids**2).sum(axis=1)])
        absolute_coefficients = np.abs(coefficients) if start in starts_with_inner_counts else None
        segments.append(_Segment(start, stop, coefficients, absolute_coefficients))
    return segments


def _evaluate_inside_segment(
    segment: _Segment,
    centroids: np.ndarray,
    padded_scores: np.ndarray,
    start_logits: np.ndarray,
    end_logits: np.ndarray,
    actual_codes: np.ndarray,
    start_predictions: np.ndarray,
) -> np.ndarray:
    """Return a (n_rows, length - 1) mask of the correct predictions after each component of `segment` but the last.

    `padded_scores` (n_rows, length + 1) are the scores in `segment`, followed by a column of ones. `start_logits` and
    `end_logits` are (n_rows, n_classes). `actual_codes` and `start_predictions` are (n_rows,) class codes.
    """
    scores = padded_scores[:, :-2]
    centroids = np.ascontiguousarray(centroids[:, segment.start : segment.stop - 1])

    def compute_cumulative_logits(rows: np.ndarray, class_codes: np.ndarray) -> np.ndarray:
        class_centroids = centroids[class_codes]
        increments = class_centroids * (scores[rows] - 0.5 * class_centroids)
        return start_logits[rows, class_codes, None] + increments.cumsum(axis=1)

    def exceeds_actual_class(rows: np.ndarray, class_codes: np.ndarray) -> np.ndarray:
        logits = compute_cumulative_logits(rows, class_codes)
        thresholds = actual_logits[rows]
        wins_ties = (class_codes < actual_codes[rows])[:, None]
        return np.where(wins_ties, logits >= thresholds, logits > thresholds)

    all_rows = np.arange(len(actual_codes))
    actual_logits = compute_cumulative_logits(all_rows, actual_codes)
    is_incorrect = exceeds_actual_class(all_rows, start_predictions)

    # First bound: relative to the actual class, no class gains more than one whose centroid equals the row's scores.
    max_gains = 0.5 * ((scores - centroids[actual_codes]) ** 2).sum(axis=1)
    is_candidate = start_logits >= (start_logits[all_rows, actual_codes] - max_gains)[:, None]
    is_candidate[all_rows, actual_codes] = False
    undecided_rows = np.flatnonzero(is_candidate.any(axis=1) & ~is_incorrect.all(axis=1))

    # Second bound: a logit is at most its start value plus its positive increments, whose sum is half of the net
    # change plus half of the sum of the absolute increments.
    doubled_upper_bounds = np.abs(padded_scores[undecided_rows]) @ segment.absolute_coefficients
    doubled_upper_bounds += start_logits[undecided_rows]
    doubled_upper_bounds += end_logits[undecided_rows]
    undecided_logits = np.where(is_incorrect[undecided_rows], np.inf, actual_logits[undecided_rows])
    min_actual_logits = undecided_logits.min(axis=1, keepdims=True)
    may_exceed = is_candidate[undecided_rows] & (doubled_upper_bounds >= 2 * min_actual_logits)

    row_indices, candidate_codes = np.divmod(np.flatnonzero(may_exceed), start_logits.shape[1])
    candidate_rows = undecided_rows[row_indices]
    pair_indices, component_indices = np.nonzero(exceeds_actual_class(candidate_rows, candidate_codes))
    is_incorrect[candidate_rows[pair_indices], component_indices] = True
    return ~is_incorrect
