"""Pass 2 of `tune`: collects the fitted rows, optionally subsampled, for classification on the driver.

No worker therefore has to store a model for each fold and setting. The result contains input rows and is never cached.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import pyarrow as pa

from lda_stage.dataset.tasks import Task
from lda_stage.executor import Executor, TaskContext
from lda_stage.features.basis_estimation import BasisSample
from lda_stage.features.batches import read_batches
from lda_stage.features.categorical import INFREQUENT_KEY, EncodedCategories
from lda_stage.features.folds import FoldAssigner
from lda_stage.features.hashing import hash_row_positions
from lda_stage.features.labels import LabelEncoder
from lda_stage.features.read_spec import ReadSpec
from lda_stage.fisher.duplicates import has_few_distinct_rows
from lda_stage.steps.runner import Pass, run_uncached_pass


@dataclass(frozen=True)
class FoldSample:
    rows: BasisSample  # weighted to represent all fitted rows
    fold_indices: np.ndarray  # (n_rows,)
    hashes: np.ndarray  # (n_rows,) the row hashes that determine the folds, or zeros if none were computed

    def has_few_distinct_rows(self) -> bool:
        return has_few_distinct_rows([*self.rows.values.T, *(column.indices for column in self.rows.categories)])


def encode_row_keys(row_keys: pa.Array) -> EncodedCategories:
    """Return the categories of `row_keys` (n_rows,), in which equal keys have equal indices."""
    encoded_keys = row_keys.dictionary_encode()
    return EncodedCategories(encoded_keys.dictionary, encoded_keys.indices.to_numpy())


def compute_class_fractions(class_row_counts: np.ndarray, sample_size: int) -> np.ndarray:
    """Return the (n_classes,) probabilities with which rows are sampled, for about `sample_size` rows in total.

    The probabilities are equal, except that a rare class is allocated half of `sample_size / n_classes`, or all its
    rows.
    """
    min_fractions = np.minimum(sample_size / (2 * len(class_row_counts) * class_row_counts), 1)
    common_fraction = sample_size / class_row_counts.sum()
    if common_fraction >= 1:
        return np.ones(len(class_row_counts))
    for _ in range(8):  # The rows that rare classes gain are taken from the others.
        common_fraction *= sample_size / (np.maximum(min_fractions, common_fraction) @ class_row_counts)
    return np.maximum(min_fractions, common_fraction)


def read_sample(
    read_spec: ReadSpec,
    tasks: list[Task],
    class_indices: dict[Any, int],
    fold_indices: dict[Any, int],
    class_fractions: np.ndarray,
    executor: Executor,
) -> FoldSample:
    """Return a deterministic sample of the fitted rows of `tasks`, with the categories of `read_spec`."""
    sample_spec = replace(read_spec, sample_fraction=float(class_fractions.max()))
    sample_pass = SamplePass(sample_spec, class_indices, fold_indices, class_fractions)
    sample = concatenate_samples(run_uncached_pass(sample_pass, tasks, executor))
    categories = tuple(
        EncodedCategories(pa.concat_arrays([feature.category_keys, pa.array([INFREQUENT_KEY])]), indices)
        for feature, indices in zip(read_spec.categorical, sample.category_indices.T, strict=True)
    )
    weights = sample.weights / class_fractions[sample.class_indices]
    rows = BasisSample(sample.x, categories, sample.class_indices, weights)
    return FoldSample(rows, sample.fold_indices, sample.hashes)


@dataclass(frozen=True)
class RowSample:
    x: np.ndarray  # (n_rows, n_numeric), before imputation
    category_indices: np.ndarray  # (n_rows, n_categorical), into the categories of the pass's ReadSpec
    class_indices: np.ndarray  # (n_rows,)
    fold_indices: np.ndarray  # (n_rows,)
    weights: np.ndarray  # (n_rows,)
    hashes: np.ndarray  # (n_rows,) the row hashes that determine the folds, or zeros if none were computed


def concatenate_samples(samples: Sequence[RowSample]) -> RowSample:
    arrays = (np.concatenate([getattr(sample, field.name) for sample in samples]) for field in fields(RowSample))
    return RowSample(*arrays)


@dataclass(frozen=True)
class SamplePass(Pass[list[RowSample]]):
    read_spec: ReadSpec
    class_indices: dict[Any, int]  # by stored label
    fold_indices: dict[Any, int]  # by fold key
    class_fractions: np.ndarray  # (n_classes,) the probability of sampling a row

    title = "sample"
    result_type = list

    def process_task(self, task: Task, context: TaskContext) -> list[RowSample]:
        assert self.read_spec.label
        label_encoder = LabelEncoder(self.read_spec.label)
        fold_assigner = FoldAssigner(self.read_spec)
        batch_samples = []
        for batch in read_batches(task, self.read_spec, label_encoder, context):
            # The codes of the encoder and the assigner are local to this task.
            class_lookup = np.array([*(self.class_indices.get(label, -1) for label in label_encoder.labels), -1])
            class_indices = class_lookup[batch.class_codes]
            priorities = hash_row_positions(batch.rows.positions, task.seed) / 2**64
            is_sampled = batch.is_fitted & (priorities <= self.class_fractions[class_indices])
            if not is_sampled.any():
                continue
            fold_codes = fold_assigner.assign_folds(batch)
            if fold_codes is None:
                continue
            x = np.concatenate([block[is_sampled[row_slice]] for row_slice, block in batch.iterate_blocks()])
            category_columns = [
                categories.get_category_indices(feature)[is_sampled]
                for categories, feature in zip(batch.categories, self.read_spec.categorical, strict=True)
            ]
            batch_sample = RowSample(
                x=x,
                category_indices=np.array(category_columns, np.int32).reshape(-1, len(x)).T,
                class_indices=class_indices[is_sampled],
                fold_indices=fold_codes[is_sampled],
                weights=np.ones(len(x)) if batch.weights is None else batch.weights[is_sampled],
                hashes=np.zeros(len(x), np.uint64) if batch.hashes is None else batch.hashes[is_sampled],
            )
            batch_samples.append(batch_sample)
        if not batch_samples:
            return []
        sample = concatenate_samples(batch_samples)
        fold_lookup = np.array([self.fold_indices.get(key, -1) for key in fold_assigner.fold_keys])
        sample.fold_indices[:] = fold_lookup[sample.fold_indices]
        return [sample]

    def merge(self, left: list[RowSample], right: list[RowSample]) -> list[RowSample]:
        return left + right  # the arrays are concatenated after the pass, when the readers have released their memory
