"""Tables of misclassifications: confusion matrices for few classes, and ranked lists for many."""

from collections.abc import Iterator

import numpy as np

from lda_stage.report.artifacts import EvaluationSplit, RunArtifacts
from lda_stage.report.formatting import Table, format_number, format_percent

MAX_TEXT_MATRIX_CLASSES = 12  # a larger matrix is too wide for a terminal, and less informative than the rankings
_MAX_RANKING_ROWS = 12


def build_confusion_matrices(artifacts: RunArtifacts) -> Iterator[tuple[Table, np.ndarray]]:
    """Yield the confusion matrix of each split, as a table and as counts. The stored matrix must cover all classes."""
    class_names = artifacts.class_names
    for split in artifacts.splits:
        matrix = np.array(split.counts["matrix"], float)
        rows = [
            [class_name, *map(format_number, counts[:-1])]
            for class_name, counts in zip([*class_names, "(unknown)"], matrix.tolist(), strict=True)
        ]
        has_unknown_labels = matrix[-1].any()
        row_count = len(class_names) + 1 if has_unknown_labels else len(class_names)
        note = "Rows are true classes, and columns are predicted classes."
        table = Table(f"Confusion matrix, {split.display_name}", ["", *class_names], rows[:row_count], note)
        yield table, matrix[:row_count, :-1]


def build_rankings(artifacts: RunArtifacts) -> list[Table]:
    """Return the non-empty tables of lowest recall and most confused pairs, for the held-out rows if there are any."""
    if not artifacts.splits:
        return []
    split = artifacts.splits[-1]
    tables = [_build_recall_table(artifacts, split), _build_pair_table(artifacts, split)]
    return [table for table in tables if table.rows]


def _build_recall_table(artifacts: RunArtifacts, split: EvaluationSplit) -> Table:
    class_weights = split.class_weights[:-1]
    correct_weights = split.correct_weights[:-1]
    classes_with_errors = np.flatnonzero(correct_weights < class_weights * (1 - 1e-9))
    # Laplace smoothing ranks a recall of 1/40 below one of 0/1.
    smoothed_recall = (correct_weights + split.mean_weight) / (class_weights + 2 * split.mean_weight)
    order = np.argsort(smoothed_recall[classes_with_errors], kind="stable")
    class_indices = classes_with_errors[order[:_MAX_RANKING_ROWS]]
    recalls = correct_weights[class_indices] / class_weights[class_indices]
    rows = [
        [
            artifacts.class_names[index],
            format_number(class_weights[index]),
            format_number(correct_weights[index]),
            format_percent(correct_weights[index] / class_weights[index]),
        ]
        for index in class_indices[np.argsort(recalls, kind="stable")]
    ]
    zero_recall_count = np.count_nonzero((correct_weights == 0) & (class_weights > 0))
    note = (
        f"Of the {np.count_nonzero(class_weights):,} classes among these rows, {len(classes_with_errors):,} have "
        f"misclassified rows, and {zero_recall_count:,} have zero recall. "
        "The listed classes have the lowest recall after Laplace smoothing; evaluation.json lists all classes."
    )
    return Table(f"Lowest recall, {split.display_name}", ["class", "rows", "correct", "recall"], rows, note)


def _build_pair_table(artifacts: RunArtifacts, split: EvaluationSplit) -> Table:
    class_names = artifacts.class_names
    note = ""
    if "pairs" in split.counts:
        pairs = split.counts["pairs"][:_MAX_RANKING_ROWS]
        if not split.counts["pairs_are_exact"]:
            note = "There were too many distinct pairs to count exactly, so a count may be too low."
    else:
        assert artifacts.evaluation
        matrix_classes = artifacts.evaluation["matrix_classes"]
        pairs = _find_most_confused_pairs(np.array(split.counts["matrix"], float), matrix_classes)
        if len(matrix_classes) < len(class_names):
            note = f"Among the {len(matrix_classes)} largest classes."
    rows = [
        [
            class_names[true_index],
            class_names[predicted_index],
            format_number(weight),
            format_percent(weight / split.class_weights[true_index]),
        ]
        for true_index, predicted_index, weight in pairs
    ]
    header = ["true class", "predicted class", "rows", "fraction of true class"]
    return Table(f"Most confused pairs, {split.display_name}", header, rows, note, n_text_columns=2)


def _find_most_confused_pairs(matrix: np.ndarray, class_indices: list[int]) -> list[tuple[int, int, float]]:
    """Return (true class, predicted class, weight) for the largest off-diagonal elements of the confusion `matrix`."""
    off_diagonal = matrix[:-1, :-1] * (1 - np.eye(len(class_indices)))
    flat_indices = np.argsort(-off_diagonal, axis=None, kind="stable")[:_MAX_RANKING_ROWS]
    positions = zip(*np.unravel_index(flat_indices, off_diagonal.shape), strict=True)
    return [(class_indices[i], class_indices[j], off_diagonal[i, j]) for i, j in positions if off_diagonal[i, j]]
