"""The pass that samples the fitted rows of all tasks, stratified by class, for the estimation of a basis."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from lda_stage.dataset.tasks import Task
from lda_stage.errors import DataError
from lda_stage.executor import Executor, TaskContext
from lda_stage.features.basis_estimation import BasisSample, get_sample_row_limit, select_sample_rows, weight_by_class
from lda_stage.features.batches import Batch, read_batches
from lda_stage.features.categorical import EncodedCategories
from lda_stage.features.hashing import hash_row_positions
from lda_stage.features.labels import LabelEncoder
from lda_stage.features.read_spec import ReadSpec
from lda_stage.fisher.solver import NO_ROWS_MESSAGE
from lda_stage.parquet.reader import ParquetReader
from lda_stage.steps.memory import require_class_limit
from lda_stage.steps.runner import Pass, run_uncached_pass


@dataclass(frozen=True)
class SampledRows:
    """The rows of lowest priority in each class. The result is independent of the merge order."""

    values: np.ndarray  # (n_rows, n_numeric)
    category_keys: tuple[pa.Array, ...]  # each (n_rows,)
    class_indices: np.ndarray  # (n_rows,) into the keys of `row_count_by_label`
    weights: np.ndarray  # (n_rows,)
    priorities: np.ndarray  # (n_rows,) hashes of the row positions
    row_count_by_label: dict[Any, int]  # of all fitted rows


@dataclass(frozen=True)
class SamplePass(Pass[SampledRows | None]):
    read_spec: ReadSpec
    reader: ParquetReader

    title = "sample"
    result_type = SampledRows

    def process_task(self, task: Task, context: TaskContext) -> SampledRows | None:
        assert self.read_spec.label
        label_encoder = LabelEncoder(self.read_spec.label)
        result = None
        for batch in read_batches(task, self.read_spec, label_encoder, context, self.reader):
            if batch.is_fitted.any():
                result = self.merge(result, self._sample_batch(batch, task.seed, label_encoder))
        return result

    def _sample_batch(self, batch: Batch, seed: int, label_encoder: LabelEncoder) -> SampledRows:
        fitted_rows = np.flatnonzero(batch.is_fitted)
        priorities = hash_row_positions(batch.rows.positions, seed)
        max_rows = get_sample_row_limit(self.read_spec.feature_schema)
        is_sampled = np.zeros(len(priorities), bool)
        is_sampled[
            fitted_rows[select_sample_rows(batch.class_codes[fitted_rows], priorities[fitted_rows], max_rows)]
        ] = 1
        row_counts = np.bincount(batch.class_codes[fitted_rows])
        class_codes = np.flatnonzero(row_counts)
        labels = label_encoder.labels
        return SampledRows(
            values=np.concatenate([x[is_sampled[row_slice]] for row_slice, x in batch.iterate_blocks()]),
            category_keys=tuple(column.category_keys.take(column.indices[is_sampled]) for column in batch.categories),
            class_indices=np.searchsorted(class_codes, batch.class_codes[is_sampled]),
            weights=np.ones(np.count_nonzero(is_sampled)) if batch.weights is None else batch.weights[is_sampled],
            priorities=priorities[is_sampled],
            row_count_by_label={labels[code]: int(row_counts[code]) for code in class_codes.tolist()},
        )

    def merge(self, left: SampledRows | None, right: SampledRows | None) -> SampledRows | None:
        """Return the sample of both operands, ordered by label and priority."""
        operands = [operand for operand in (left, right) if operand]
        if not operands:
            return None
        labels = sorted({label for operand in operands for label in operand.row_count_by_label})
        require_class_limit(len(labels))
        index_by_label = {label: index for index, label in enumerate(labels)}
        class_indices = np.concatenate(
            [
                np.array([index_by_label[label] for label in operand.row_count_by_label])[operand.class_indices]
                for operand in operands
            ]
        )
        priorities = np.concatenate([operand.priorities for operand in operands])
        rows = select_sample_rows(class_indices, priorities, get_sample_row_limit(self.read_spec.feature_schema))
        keys_by_column = zip(*(operand.category_keys for operand in operands), strict=True)
        return SampledRows(
            values=np.concatenate([operand.values for operand in operands])[rows],
            category_keys=tuple(pa.concat_arrays(keys).take(rows) for keys in keys_by_column),
            class_indices=class_indices[rows],
            weights=np.concatenate([operand.weights for operand in operands])[rows],
            priorities=priorities[rows],
            row_count_by_label={
                label: sum(operand.row_count_by_label.get(label, 0) for operand in operands) for label in labels
            },
        )


def sample_rows(read_spec: ReadSpec, tasks: list[Task], executor: Executor, reader: ParquetReader) -> BasisSample:
    """Return a sample of the fitted rows of `tasks`, weighted to represent all fitted rows."""
    rows = (
        run_uncached_pass(SamplePass(replace(read_spec, fill_values=None), reader), tasks, executor) if tasks else None
    )
    if rows is None:
        raise DataError(NO_ROWS_MESSAGE)
    categories = tuple(EncodedCategories(keys, np.arange(len(keys))) for keys in rows.category_keys)
    sample = BasisSample(rows.values, categories, rows.class_indices, rows.weights)
    return weight_by_class(sample, np.array(list(rows.row_count_by_label.values())))
