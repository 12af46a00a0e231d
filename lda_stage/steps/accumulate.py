"""Pass 1 on a worker: accumulate the statistics of a task's rows.

Every value of a categorical column has an indicator, and infrequent values are pooled after the merge, so the tasks
are independent. If there are too many values, the pass only counts them, and is repeated after `restrict_categories`.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lda_stage.dataset.tasks import Task
from lda_stage.executor import TaskContext, limit_blas_threads, map_on_idle_workers
from lda_stage.features.batches import Batch, RowCounts, read_batches
from lda_stage.features.categorical import INFREQUENT_KEY, CategoricalFeature
from lda_stage.features.folds import Block, FoldAssigner, split_by_fold
from lda_stage.features.frequency_sketch import FrequencySketch
from lda_stage.features.labels import LabelEncoder
from lda_stage.features.read_spec import ReadSpec
from lda_stage.fisher import mixed_precision
from lda_stage.fisher.accumulator import Accumulator, ScratchBuffer
from lda_stage.fisher.augmented import AugmentedStatistics, CategoryKeys, count_indicators
from lda_stage.fisher.imputation import MissingPattern, update_fill_values
from lda_stage.fisher.statistics import compute_gram
from lda_stage.parquet.reader import ParquetReader
from lda_stage.steps.expansion import compute_mixed_gram, iterate_expanded_blocks
from lda_stage.steps.runner import Pass

# From this many features, the cross-product dominates a task, so idle workers compute it.
MIN_PARALLEL_FEATURES = 128
# The number of values beyond input.max_categories, over all columns, that may have an indicator before pooling.
MAX_INFREQUENT_INDICATORS = 500


class MemoryLimitError(Exception):
    """Raised before allocation, with the (n_classes, n_columns, n_folds) that `is_within_limits` rejected."""


@dataclass(frozen=True)
class AccumulateResult:
    """The mergeable result of pass 1 over one task or several."""

    # By fold key; a fit has the single fold 0. It is empty if there are too many categories or no fitted rows.
    folds: dict[Any, AugmentedStatistics]
    sketches: tuple[FrequencySketch, ...]  # one for each categorical column
    rows: RowCounts
    missing_counts: dict[str, int]  # rows with a missing value, by column


class _EncodedBlock(NamedTuple):
    indicators: tuple[MissingPattern | None, CategoryKeys]  # the indicator columns that `block` requires
    fold_codes: np.ndarray | None
    block: Block


@dataclass(frozen=True)
class StatisticsPass(Pass[AccumulateResult]):
    read_spec: ReadSpec
    by_class: bool  # accumulate a separate scatter matrix for each class
    max_categories: int
    allow_float32: bool = False  # for the cross-products
    # By index of a categorical column, the only keys that get an indicator. All other values are pooled.
    allowed_keys: dict[int, tuple[bytes, ...]] = field(default_factory=dict)
    # The indices of the categorical columns that have too many values to count exactly.
    pruned_columns: frozenset[int] = field(default=frozenset(), compare=False)
    is_within_limits: Callable[[int, int, int], bool] = field(
        default=lambda n_classes, n_columns, n_folds: True, compare=False
    )
    reuses_basis: bool = field(default=False, compare=False)  # whether a run with more tasks has the same basis
    reader: ParquetReader = field(default_factory=ParquetReader, compare=False)

    title = "accumulate"
    result_type = AccumulateResult

    @property
    def cache_budget_bytes(self) -> int:
        """The budget is larger with categorical columns, which are small in a file and large in the statistics.

        The same applies to the terms of a basis.
        """
        if self.read_spec.basis:
            return super().cache_budget_bytes * (128 if self.reuses_basis else 1)
        return super().cache_budget_bytes * (16 if self.read_spec.categorical else 1)

    @cached_property
    def _n_numeric(self) -> int:
        """The number of dense columns: the numeric features and the terms of a basis."""
        return self.read_spec.n_numeric + self.read_spec.n_terms

    def process_task(self, task: Task, context: TaskContext) -> AccumulateResult:
        rows_per_fold = task.n_live_rows // (self.read_spec.n_folds or 1)
        accumulate_task = partial(self._accumulate_task, task, context)
        with limit_blas_threads(with_scipy=self.allow_float32):
            if self.read_spec.basis:  # `compute_mixed_gram` requires no precision guard
                return accumulate_task(False)
            return mixed_precision.accumulate_with_fallback(
                accumulate_task, rows_per_fold if self.allow_float32 else 0, self._n_numeric
            )

    def _accumulate_task(self, task: Task, context: TaskContext, allow_float32: bool) -> AccumulateResult:
        read_spec = self.read_spec
        basis = read_spec.basis
        assert read_spec.label
        label_encoder = LabelEncoder(read_spec.label)
        fold_assigner = FoldAssigner(read_spec)
        sketches = [FrequencySketch()] * len(read_spec.categorical)
        batch_row_counts = []
        missing_counts = Counter[str]()

        def encode_blocks() -> Iterator[_EncodedBlock]:
            computes_means = read_spec.missing == "mean" and not basis
            missing_pattern = MissingPattern.create_empty(self._n_numeric) if computes_means else None
            checked_dimensions = None
            seen_folds = set[int]()
            for batch in read_batches(task, read_spec, label_encoder, context, self.reader):
                fold_codes = fold_assigner.assign_folds(batch)
                if fold_codes is not None:
                    seen_folds.update(np.flatnonzero(np.bincount(fold_codes[batch.is_fitted])).tolist())
                self._require_memory(len(label_encoder), None, (), len(seen_folds))
                batch_row_counts.append(batch.row_counts)
                missing_counts.update(batch.missing_counts)
                indicator_indices = self._count_categories(batch, sketches)
                if self.has_too_many_categories(sketches):
                    continue
                category_keys = tuple(tuple(sketch.category_keys.to_pylist()) for sketch in sketches)
                for row_slice, x in iterate_expanded_blocks(batch, basis) if basis else batch.iterate_blocks():
                    is_fitted = batch.is_fitted[row_slice]
                    if not is_fitted.any():
                        continue
                    if missing_pattern:
                        is_finite = np.isfinite(x)
                        missing_pattern = missing_pattern.adapt_to_block(x, is_finite, is_fitted)
                        x = missing_pattern.append_indicators(x, is_finite)
                    dimensions = (len(label_encoder), missing_pattern, category_keys, len(seen_folds))
                    if dimensions != checked_dimensions:
                        self._require_memory(*dimensions)
                        checked_dimensions = dimensions
                    weights = None if batch.weights is None else batch.weights[row_slice]
                    block_indicators = None if indicator_indices is None else indicator_indices[:, row_slice]
                    block_folds = None if fold_codes is None else fold_codes[row_slice]
                    yield _EncodedBlock(
                        (missing_pattern, category_keys),
                        block_folds,
                        Block(x, batch.class_codes[row_slice], weights, is_fitted, block_indicators),
                    )

        statistics_by_code: dict[int, AugmentedStatistics] = {}
        # The indicator columns seldom change, so there are few groups.
        for (pattern, category_keys), blocks in groupby(
            encode_blocks(), key=lambda encoded_block: encoded_block.indicators
        ):
            # The operand is not named, so that its memory is released before the next group is accumulated.
            statistics_by_code = _merge_folds(
                statistics_by_code,
                self._accumulate_blocks(pattern, category_keys, blocks, label_encoder, context, allow_float32),
            )
        folds = {}
        if not self.has_too_many_categories(sketches):
            fold_keys = fold_assigner.fold_keys
            folds = {fold_keys[code]: statistics for code, statistics in statistics_by_code.items()}
        return AccumulateResult(folds, tuple(sketches), sum(batch_row_counts, RowCounts()), missing_counts)

    def _count_categories(self, batch: Batch, sketches: list[FrequencySketch]) -> np.ndarray | None:
        """Add the fitted rows of `batch` to `sketches`, in place.

        Return the index of each value among the indicators of all columns, with shape (n_categorical, n_rows).
        """
        if not sketches:
            return None
        weights = batch.is_fitted * 1.0 if batch.weights is None else np.where(batch.is_fitted, batch.weights, 0)
        indicator_indices = np.empty((len(sketches), len(weights)), np.intp)
        offset = 0
        for column_index, categories in enumerate(batch.categories):
            keys = categories.category_keys
            if column_index in self.allowed_keys:
                is_allowed = pc.is_in(keys, pa.array(self.allowed_keys[column_index], pa.binary()))
                keys = pc.if_else(is_allowed, keys, INFREQUENT_KEY)
            key_weights = np.bincount(categories.indices, weights, len(keys))
            sketch, key_indices = sketches[column_index].add_counts(keys, key_weights)
            (key_indices + offset).take(categories.indices, out=indicator_indices[column_index], mode="clip")
            sketches[column_index] = self._prune_sketch(column_index, sketch)
            offset += len(sketch.weights)
        return indicator_indices

    def _accumulate_blocks(
        self,
        missing_pattern: MissingPattern | None,
        category_keys: CategoryKeys,
        blocks: Iterable[_EncodedBlock],
        label_encoder: LabelEncoder,
        context: TaskContext,
        allow_float32: bool,
    ) -> dict[int, AugmentedStatistics]:
        """Return the statistics of `blocks`, which have the same indicator columns, by fold code."""
        n_dense = self._n_numeric + count_indicators(missing_pattern, ())
        n_indicators = count_indicators(None, category_keys)
        scratch = ScratchBuffer()
        accumulators: dict[int, Accumulator] = {}
        pending_accumulators: deque[Accumulator] = deque()  # one for each cross-product in progress, in order

        def center_blocks() -> Iterator[np.ndarray]:
            for fold_code, block in split_by_fold(
                (encoded_block.fold_codes, encoded_block.block) for encoded_block in blocks
            ):
                if fold_code not in accumulators:
                    accumulators[fold_code] = Accumulator(n_dense, self.by_class, n_indicators, scratch, allow_float32)
                residuals = accumulators[fold_code].center_rows(*block)
                if residuals is not None:
                    pending_accumulators.append(accumulators[fold_code])
                    yield residuals

        def finalize_fold(accumulator: Accumulator) -> AugmentedStatistics:
            statistics = accumulator.finalize(label_encoder.labels)
            if not missing_pattern:
                return AugmentedStatistics(statistics, None, category_keys)
            sums = accumulator.compute_sums_about(missing_pattern.origin)
            measured_pattern = missing_pattern.compute_means(sums, statistics.counts.sum())
            statistics = update_fill_values(statistics, measured_pattern, missing_pattern.fill_values)
            return AugmentedStatistics(statistics, measured_pattern, category_keys)

        compute_products: Callable[[np.ndarray], np.ndarray] = compute_gram
        if self.read_spec.basis and self.allow_float32:
            compute_products = partial(compute_mixed_gram, n_numeric=self.read_spec.n_numeric)
        gram_matrices: Iterable[np.ndarray]
        if n_dense >= MIN_PARALLEL_FEATURES:
            gram_matrices = map_on_idle_workers(compute_products, center_blocks(), context)
        else:
            gram_matrices = map(compute_products, center_blocks())
        for gram_matrix in gram_matrices:
            pending_accumulators.popleft().add_products(gram_matrix)
        return {fold_code: finalize_fold(accumulators.pop(fold_code)) for fold_code in sorted(accumulators)}

    def merge(self, left: AccumulateResult, right: AccumulateResult) -> AccumulateResult:
        sketches = tuple(
            self._prune_sketch(column_index, left_sketch + right_sketch)
            for column_index, (left_sketch, right_sketch) in enumerate(zip(left.sketches, right.sketches, strict=True))
        )
        folds = {}
        if not self.has_too_many_categories(sketches):
            n_folds = len(left.folds | right.folds)
            self._require_memory(2, None, (), n_folds)
            for fold_key, left_fold in left.folds.items():
                if right_fold := right.folds.get(fold_key):
                    n_classes = len({*left_fold.statistics.labels, *right_fold.statistics.labels})
                    self._require_memory(n_classes, *left_fold.merge_columns(right_fold), n_folds)
            folds = _merge_folds(left.folds, right.folds)
        missing_counts = Counter(left.missing_counts) + Counter(right.missing_counts)
        return AccumulateResult(folds, sketches, left.rows + right.rows, missing_counts)

    def _require_memory(
        self, n_classes: int, missing_pattern: MissingPattern | None, category_keys: CategoryKeys, n_folds: int
    ) -> None:
        n_columns = self._n_numeric + count_indicators(missing_pattern, category_keys)
        if not self.is_within_limits(n_classes, n_columns, n_folds):
            raise MemoryLimitError(n_classes, n_columns, n_folds)

    def _prune_sketch(self, column_index: int, sketch: FrequencySketch) -> FrequencySketch:
        return sketch if column_index in self.allowed_keys else sketch.prune()

    def _count_excess_categories(self, sketch: FrequencySketch) -> int:
        return max(len(sketch.weights) - self.max_categories, 0)

    def has_too_many_categories(self, sketches: Sequence[FrequencySketch]) -> bool:
        """Return whether a sketch is approximate, or the values require over `MAX_INFREQUENT_INDICATORS` indicators."""
        if any(sketch.max_error for sketch in sketches):
            return True
        return sum(map(self._count_excess_categories, sketches)) > MAX_INFREQUENT_INDICATORS

    def restrict_categories(self, sketches: Sequence[FrequencySketch]) -> StatisticsPass:
        """Return the pass to run after `sketches` had too many categories.

        A column with an approximate sketch is restricted to its candidates, which must first be counted exactly.
        """
        approximate_columns = {j for j, sketch in enumerate(sketches) if sketch.max_error}
        allowed_keys = self.allowed_keys | {j: sketches[j].get_candidates() for j in approximate_columns}
        excess_counts = {
            column_index: self._count_excess_categories(sketch)
            for column_index, sketch in enumerate(sketches)
            if column_index not in approximate_columns
        }
        # The model of each fold selects its own categories, so with folds the next most frequent are retained too.
        has_folds = self.read_spec.n_folds or self.read_spec.leave_out
        extra_count = MAX_INFREQUENT_INDICATORS // len(sketches) if has_folds else 0
        while sum(excess_counts.values()) > MAX_INFREQUENT_INDICATORS:
            column_index = max(excess_counts, key=excess_counts.__getitem__)
            excess_counts[column_index] = extra_count
            column = self.select_categories(column_index, sketches[column_index], extra_count)
            allowed_keys[column_index] = tuple(column.category_keys.to_pylist())
        pruned_columns = self.pruned_columns | approximate_columns
        return replace(self, allowed_keys=dict(sorted(allowed_keys.items())), pruned_columns=pruned_columns)

    def count_features(self, sketches: Sequence[FrequencySketch]) -> int:
        """Return the number of features of a model whose categories are selected from `sketches`."""
        n_indicators = sum(self.select_categories(j, sketch).n_indicators for j, sketch in enumerate(sketches))
        return self._n_numeric + n_indicators

    def select_categories(self, column_index: int, sketch: FrequencySketch, extra_count: int = 0) -> CategoricalFeature:
        """Return the column `column_index` with at most `max_categories + extra_count` categories from `sketch`."""
        column = self.read_spec.categorical[column_index]
        return sketch.select_categories(column, self.max_categories + extra_count, column_index in self.pruned_columns)


def _merge_folds(
    left: dict[Any, AugmentedStatistics], right: dict[Any, AugmentedStatistics]
) -> dict[Any, AugmentedStatistics]:
    return left | {key: left[key] + statistics if key in left else statistics for key, statistics in right.items()}
