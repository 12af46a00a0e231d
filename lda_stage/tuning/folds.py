"""The folds of a cross-validation: their classes and names, their training sets, and notes on their quality."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np

from lda_stage.errors import DataError, format_count, format_names
from lda_stage.features.batches import RowCounts
from lda_stage.features.labels import build_label_array, get_label_values
from lda_stage.features.read_spec import ReadSpec
from lda_stage.tuning.sample import FoldSample


class ClassTotals(NamedTuple):
    """The classes that occur in one fold."""

    labels: Sequence[Any]  # as stored
    row_counts: np.ndarray  # (n_labels,)
    weights: np.ndarray  # (n_labels,)


@dataclass(frozen=True)
class Folds:
    fold_indices: dict[Any, int]  # by fold key, in ascending order
    names: list[str]  # by fold index, for messages
    split_description: str  # the fold assignment key, for messages
    class_indices: dict[Any, int]  # by stored label, in ascending order
    class_names: list[Any]  # by class index
    class_row_counts: np.ndarray  # (n_classes,)
    class_weights: np.ndarray  # (n_classes,)
    class_fold_counts: np.ndarray  # (n_classes,) the number of folds in which each class occurs


def count_classes(labels: Sequence[Any], class_indices: np.ndarray, weights: np.ndarray) -> ClassTotals:
    """Return the totals of rows with (n_rows,) `class_indices` into `labels`, and (n_rows,) `weights`."""
    present_indices, row_counts = np.unique_counts(class_indices)
    class_weights = np.bincount(class_indices, weights)[present_indices]
    return ClassTotals([labels[index] for index in present_indices], row_counts, class_weights)


def build_folds(totals_by_key: Mapping[Any, ClassTotals], read_spec: ReadSpec) -> Folds:
    """Return the folds of `totals_by_key`, sorted by key, with the null key last."""
    assert read_spec.label
    fold_keys = sorted(totals_by_key, key=lambda key: (key is None, key))
    labels = sorted({label for totals in totals_by_key.values() for label in totals.labels})
    class_indices = {label: index for index, label in enumerate(labels)}
    row_counts, weights, fold_counts = np.zeros((3, len(labels)))
    for totals in map(totals_by_key.__getitem__, fold_keys):
        indices = [class_indices[label] for label in totals.labels]
        row_counts[indices] += totals.row_counts
        weights[indices] += totals.weights
        fold_counts[indices] += 1
    return Folds(
        fold_indices={key: index for index, key in enumerate(fold_keys)},
        names=_format_fold_names(fold_keys, read_spec),
        split_description=_describe_split(read_spec),
        class_indices=class_indices,
        class_names=get_label_values(build_label_array(labels, read_spec.label.type)),
        class_row_counts=row_counts,
        class_weights=weights,
        class_fold_counts=fold_counts,
    )


def _format_fold_names(fold_keys: list[Any], read_spec: ReadSpec) -> list[str]:
    column = read_spec.leave_out
    if not column:
        return [f"fold {index + 1}" for index in range(len(fold_keys))]
    values = get_label_values(build_label_array([key for key in fold_keys if key is not None], column.type))
    return [*(f"{column.name}={value}" for value in values), f"the rows that have no {column.name}"]


def _describe_split(read_spec: ReadSpec) -> str:
    if read_spec.folds_by_position:
        return "row position"
    column = read_spec.leave_out or read_spec.id_column
    return repr(column.name) if column else "the features' values"


def require_several_folds(folds: Folds) -> None:
    if len(folds.fold_indices) < 2:
        raise DataError(
            f"Splitting by {folds.split_description} assigns all fitted rows to one fold, but at least 2 are required. "
            "Set --leave-out to a column with several values, or set fit.holdout.by to an id column."
        )


def merge_training_folds[Totals](folds: Sequence[Totals], other_folds: Totals | None = None) -> Iterator[Totals]:
    """Yield, for each of `folds` in order, the merged statistics of the remaining `folds` and of `other_folds`.

    Recursive halving takes O(n log n) merges. Subtracting each fold from the total would be faster, but would leave
    rounding errors where a feature or a class should be absent.
    """
    if len(folds) == 1:
        assert other_folds
        yield other_folds
        return
    middle_index = len(folds) // 2
    for test_folds, training_folds in (
        (folds[:middle_index], folds[middle_index:]),
        (folds[middle_index:], folds[:middle_index]),
    ):
        operands = [other_folds, *training_folds] if other_folds else training_folds
        yield from merge_training_folds(test_folds, reduce(add, operands))


def build_fold_notes(folds: Folds, row_counts: RowCounts, read_spec: ReadSpec, sample: FoldSample) -> list[str]:
    """Return notes on the properties of `folds` that affect how the scores should be interpreted."""
    notes = []
    if len(folds.fold_indices) < read_spec.n_folds:
        notes.append(f"Only {len(folds.fold_indices):,} of the {read_spec.n_folds:,} folds contain rows.")
    if duplicate_note := _describe_duplicate_rows(folds, read_spec, sample):
        notes.append(duplicate_note)
    if class_note := _describe_single_fold_classes(folds):
        notes.append(class_note)
    if read_spec.missing == "skip" and row_counts.incomplete:
        notes.append(f"Skipped because of missing values: {format_count(row_counts.incomplete, 'row')}.")
    return notes


def _describe_duplicate_rows(folds: Folds, read_spec: ReadSpec, sample: FoldSample) -> str | None:
    group_sizes = np.unique_counts(sample.hashes).counts
    row_count = len(sample.hashes)
    distinct_summary = f"Only {len(group_sizes):,} of the {row_count:,} rows are distinct"
    if read_spec.folds_by_position:
        return (
            f"{distinct_summary}, because the features have few values. Equal rows are therefore treated as separate "
            "observations and distributed over the folds. If they are duplicates, set fit.holdout.by to their id."
        )
    if read_spec.n_folds and not read_spec.id_column and 2 * len(group_sizes) < row_count:
        return (
            f"{distinct_summary}, which the features' cardinality does not explain. Equal rows are therefore treated "
            "as duplicates and assigned to the same fold. If they are separate observations, set fit.holdout.by to an "
            "id column."
        )
    if read_spec.n_folds and group_sizes.max() > max(row_count / 3, 1):
        return (
            f"{group_sizes.max() / row_count:.0%} of the rows are equal in {folds.split_description}, so the model "
            "for their fold is fitted on the remaining rows only."
        )
    return None


def _describe_single_fold_classes(folds: Folds) -> str | None:
    class_indices = np.flatnonzero(folds.class_fold_counts == 1)
    if not len(class_indices):
        return None
    class_names = [folds.class_names[index] for index in class_indices]
    total_row_count = int(folds.class_row_counts[class_indices].sum())
    return (
        f"Classes that occur in only one fold: {format_names(class_names)}. The model for that fold is fitted without "
        f"them, so it may have fewer components, and misclassifies their {format_count(total_row_count, 'row')}."
    )
