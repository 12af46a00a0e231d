"""A bounded sample of rows for plots, stratified so that rare and common classes have equal quotas.

Each row has a random priority, and each group (a class, either fitted or held out) retains its rows of lowest priority.
The sample is therefore independent of the order in which partial samples are merged.
"""

from dataclasses import dataclass

import numpy as np

from lda_stage.fisher.discriminant import Discriminant

SAMPLE_ROWS = 2000  # the sample size for fitted rows, and separately for held-out rows
_MAX_CLASSES_ALL_HIGHLIGHTED = 16
_HIGHLIGHTED_CLASS_COUNT = 8  # applies above `_MAX_CLASSES_ALL_HIGHLIGHTED` classes
_MAX_HIGHLIGHT_CANDIDATES = 1000


@dataclass(frozen=True)
class RowSample:
    groups: np.ndarray  # (n_rows,) 2 * class_code + is_held_out
    priorities: np.ndarray  # (n_rows,)
    values: np.ndarray  # (n_rows, n_values)


def select_highlighted_classes(discriminant: Discriminant, class_weights: np.ndarray) -> np.ndarray:
    """Return the sorted codes of the classes that plots show in color. `class_weights` is (n_classes,).

    If there are many classes, those that the first two components separate best are selected.
    """
    if len(class_weights) <= _MAX_CLASSES_ALL_HIGHLIGHTED:
        return np.arange(len(class_weights))
    candidate_codes = np.argsort(-class_weights, kind="stable")[:_MAX_HIGHLIGHT_CANDIDATES]
    truncated_discriminant = discriminant.truncate_components(2)
    centroids = truncated_discriminant.whiten_scores(truncated_discriminant.centroids[candidate_codes])
    squared_distances = sum((coordinates - coordinates[:, None]) ** 2 for coordinates in centroids.T)
    overlaps = np.exp(-0.25 * squared_distances)
    # Small classes are penalized, because the mean of a few rows is often isolated by chance.
    penalties = overlaps.sum(axis=1) * (1 + 5 / class_weights[candidate_codes])
    selected_indices = []
    for _ in range(_HIGHLIGHTED_CLASS_COUNT):
        index = penalties.argmin()
        selected_indices.append(index)
        penalties *= 1 + 20 * overlaps[index] ** 4  # This avoids selecting classes that occlude each other.
        penalties[index] = np.inf
    return np.sort(candidate_codes[selected_indices])


def compute_class_quotas(class_weights: np.ndarray, highlighted_codes: np.ndarray) -> np.ndarray:
    """Return the (n_classes,) number of rows to sample per class, given `class_weights` (n_classes,).

    With more than SAMPLE_ROWS classes, only the smallest, the largest and `highlighted_codes` are sampled.
    """
    quotas = np.full(len(class_weights), min(max(SAMPLE_ROWS // len(class_weights), 1), 400))
    quotas[np.argsort(class_weights, kind="stable")[SAMPLE_ROWS // 2 : -SAMPLE_ROWS // 2]] = 0
    quotas[highlighted_codes] = max(quotas.max(), 40)
    return quotas


def select_lowest_priorities(groups: np.ndarray, priorities: np.ndarray, quotas: np.ndarray) -> np.ndarray:
    """Return the indices of the rows within `quotas` (n_classes,), sorted by `groups` and `priorities` (n_rows,)."""
    # Sorting dominates the cost, so a threshold first reduces each group to somewhat more than twice its quota.
    thresholds = (2 * quotas.max() + 60) / np.maximum(np.bincount(groups), 1)
    candidate_rows = np.flatnonzero(priorities < thresholds[groups])
    sorted_rows = candidate_rows[
        np.argsort(groups[candidate_rows] + priorities[candidate_rows].astype(np.float64), kind="stable")
    ]
    sorted_groups = groups[sorted_rows]
    ranks_in_group = np.arange(len(sorted_rows)) - np.searchsorted(sorted_groups, sorted_groups)
    return sorted_rows[ranks_in_group < quotas[sorted_groups // 2]]


def merge_samples(first_sample: RowSample, second_sample: RowSample, quotas: np.ndarray) -> RowSample:
    """Return the union of two samples, reduced to `quotas` (n_classes,)."""
    groups = np.concatenate([first_sample.groups, second_sample.groups])
    priorities = np.concatenate([first_sample.priorities, second_sample.priorities])
    values = np.concatenate([first_sample.values, second_sample.values])
    retained_rows = select_lowest_priorities(groups, priorities, quotas)
    return RowSample(groups[retained_rows], priorities[retained_rows], values[retained_rows])


def compute_priority_thresholds(sample: RowSample, quotas: np.ndarray) -> np.ndarray:
    """Return the (2 * n_classes,) priority below which a row of each group enters `sample`.

    `sample` must be in the order of `select_lowest_priorities`, and `quotas` is (n_classes,).
    """
    group_sizes = np.bincount(sample.groups, minlength=2 * len(quotas))
    group_quotas = quotas.repeat(2)
    thresholds = (group_quotas > 0).astype(np.float32)
    is_full = (group_sizes == group_quotas) & (group_quotas > 0)
    thresholds[is_full] = sample.priorities[np.cumsum(group_sizes)[is_full] - 1]
    return thresholds
