"""Counts of correct and incorrect predictions, in memory that is not quadratic in the class count."""

from dataclasses import dataclass, field

import numpy as np

MATRIX_CLASSES = 100  # The confusion matrix contains the largest classes. All others share its last row and column.
MAX_PAIRS = 1 << 16


@dataclass(frozen=True)
class Misclassifications:
    """The weight of incorrect predictions by class pair, for models with more than MATRIX_CLASSES classes."""

    pair_codes: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # actual << 32 | predicted; sorted
    weights: np.ndarray = field(default_factory=lambda: np.zeros(0))  # (n_pairs,)
    is_exact: bool = True  # False if a merge dropped rare pairs, in which case `weights` are lower bounds

    def __add__(self, other: Misclassifications) -> Misclassifications:
        pair_codes, pair_indices = np.unique(np.concatenate([self.pair_codes, other.pair_codes]), return_inverse=True)
        weights = np.bincount(pair_indices, np.concatenate([self.weights, other.weights])).astype(np.float64)
        if len(pair_codes) <= MAX_PAIRS:
            return Misclassifications(pair_codes, weights, self.is_exact and other.is_exact)
        retained_indices = np.sort(np.argpartition(weights, -MAX_PAIRS)[-MAX_PAIRS:])
        return Misclassifications(pair_codes[retained_indices], weights[retained_indices], False)

    def get_most_frequent_pairs(self, max_pairs: int) -> list[tuple[int, int, float]]:
        """Return up to `max_pairs` tuples of actual class, predicted class and weight, by descending weight."""
        top_indices = np.argsort(-self.weights, kind="stable")[:max_pairs]
        return [
            (int(self.pair_codes[index] >> 32), int(self.pair_codes[index] & 0xFFFFFFFF), float(self.weights[index]))
            for index in top_indices
        ]


@dataclass(frozen=True)
class ConfusionCounts:
    rows: np.ndarray  # (n_classes + 1,) the row weight of each class; the last element is for unknown labels
    correct: np.ndarray  # (n_classes + 1,) the weight of the correctly predicted rows
    predicted: np.ndarray  # (n_classes + 1,) the weight of the rows predicted as each class; the last element is 0
    matrix: np.ndarray  # (n_matrix_classes + 1, n_matrix_classes + 1) indexed by actual and predicted class
    misclassifications: Misclassifications
    sizes: np.ndarray  # (2,) the row count, and the sum of the squared weights (0 for unweighted rows)

    def __add__(self, other: ConfusionCounts) -> ConfusionCounts:
        return ConfusionCounts(**{name: value + getattr(other, name) for name, value in vars(self).items()})

    @property
    def accuracy(self) -> float | None:
        return float(self.correct.sum() / self.rows.sum()) if self.rows.any() else None


def select_matrix_classes(class_weights: np.ndarray) -> np.ndarray:
    """Return the sorted indices of the classes in the confusion matrix, the largest by `class_weights` (n_classes,)."""
    return np.sort(np.argsort(-class_weights, kind="stable")[:MATRIX_CLASSES])


class ConfusionCounter:
    """Accumulates ConfusionCounts for two splits: the fitted rows at index 0, and the held-out rows at index 1."""

    def __init__(self, class_weights: np.ndarray) -> None:
        matrix_classes = select_matrix_classes(class_weights)
        matrix_size = len(matrix_classes) + 1
        self._n_classes = len(class_weights)
        self._matrix_indices = np.full(self._n_classes + 1, len(matrix_classes), np.int32)  # indexed by class code
        self._matrix_indices[matrix_classes] = np.arange(len(matrix_classes))
        self._is_matrix_complete = len(matrix_classes) == self._n_classes
        self._matrices = np.zeros((2, matrix_size, matrix_size))
        self._class_outcomes = np.zeros((2, self._n_classes + 1, 2))  # The last axis is incorrect, correct.
        self._predicted_weights = np.zeros((2, 1, self._n_classes + 1))
        self._sample_sizes = np.zeros((2, 2))
        self._misclassifications = [Misclassifications(), Misclassifications()]

    def add(
        self,
        actual_codes: np.ndarray,
        predicted_codes: np.ndarray,
        is_held_out: np.ndarray | None,
        weights: np.ndarray | None,
    ) -> None:
        """Count predictions. All arrays are (n_rows,). In `actual_codes`, the code n_classes is an unknown label."""

        def add_counts(counts: np.ndarray, row_indices: np.ndarray, column_indices: np.ndarray) -> None:
            flat_indices = row_indices * counts.shape[2] + column_indices
            if is_held_out is not None:
                flat_indices += is_held_out * np.int32(counts[0].size)
            counts += np.bincount(flat_indices, weights, counts.size).reshape(counts.shape)

        n_held_out = 0 if is_held_out is None else int(np.count_nonzero(is_held_out))
        self._sample_sizes[:, 0] += len(actual_codes) - n_held_out, n_held_out
        if weights is not None:
            split_indices = np.zeros(len(actual_codes), bool) if is_held_out is None else is_held_out
            self._sample_sizes[:, 1] += np.bincount(split_indices, weights**2, 2)
        if self._is_matrix_complete:
            add_counts(self._matrices, actual_codes, predicted_codes)
            return
        add_counts(self._matrices, self._matrix_indices[actual_codes], self._matrix_indices[predicted_codes])
        add_counts(self._class_outcomes, actual_codes, actual_codes == predicted_codes)
        add_counts(self._predicted_weights, np.zeros_like(actual_codes), predicted_codes)
        is_incorrect = (actual_codes != predicted_codes) & (actual_codes < self._n_classes)
        row_masks = [is_incorrect] if is_held_out is None else [is_incorrect & ~is_held_out, is_incorrect & is_held_out]
        for split_index, row_mask in enumerate(row_masks):
            pair_codes = actual_codes[row_mask].astype(np.int64) << 32 | predicted_codes[row_mask]
            pair_weights = np.ones(len(pair_codes)) if weights is None else weights[row_mask]
            self._misclassifications[split_index] += Misclassifications(pair_codes, pair_weights)

    def finalize(self) -> tuple[ConfusionCounts, ConfusionCounts]:
        """Return the counts of the fitted rows and of the held-out rows."""
        if self._is_matrix_complete:
            total_weights = self._matrices.sum(axis=2)
            correct_weights = self._matrices.diagonal(axis1=1, axis2=2)
            predicted_weights = self._matrices.sum(axis=1)
        else:
            total_weights = self._class_outcomes.sum(axis=2)
            correct_weights = self._class_outcomes[:, :, 1]
            predicted_weights = self._predicted_weights[:, 0]
        fitted_counts, held_out_counts = map(
            ConfusionCounts,
            total_weights,
            correct_weights,
            predicted_weights,
            self._matrices,
            self._misclassifications,
            self._sample_sizes,
            strict=True,
        )
        return fitted_counts, held_out_counts
