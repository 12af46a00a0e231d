"""The passes of `tune`, for the dense solver and for the row-space solver."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from lda_stage.config import Config
from lda_stage.executor import Executor, get_cpu_count
from lda_stage.features.basis_estimation import BasisSample
from lda_stage.features.batches import RowCounts
from lda_stage.features.frequency_sketch import FrequencySketch
from lda_stage.fisher.augmented import AugmentedStatistics, compute_merged_width
from lda_stage.fitting import require_feature_limit
from lda_stage.steps import fit, memory, row_space
from lda_stage.steps.accumulate import AccumulateResult, StatisticsPass
from lda_stage.steps.paths import get_cache_directory
from lda_stage.steps.plan import JobPlan
from lda_stage.steps.runner import PassResult, run_pass
from lda_stage.tuning.folds import ClassTotals, Folds, build_folds, count_classes, merge_training_folds
from lda_stage.tuning.sample import FoldSample, compute_class_fractions, encode_row_keys, read_sample
from lda_stage.tuning.training import TrainingSet
from lda_stage.tuning.trials import LinearSummarizer


@dataclass(frozen=True)
class FoldData:
    """The results of the passes, for one assignment of rows to folds."""

    folds: Folds
    row_counts: RowCounts
    sample: FoldSample
    iterate_summarizers: Callable[[], Iterator[LinearSummarizer]]  # indexed by fold
    n_features: int
    thread_count: int  # the number of concurrent trials that fit in memory
    cache_keys: set[str]


def read_dense_folds(
    plan: JobPlan,
    config: Config,
    executor: Executor,
    estimate: memory.MemoryEstimate,
    force: bool,
    get_sample_size: Callable[[Folds, int], int],
) -> FoldData:
    """Accumulate the statistics of each fold, and then sample `get_sample_size(folds, n_features)` rows."""
    cache_directory = get_cache_directory(config, "folds")

    def run_cached_pass(statistics_pass: StatisticsPass) -> PassResult[AccumulateResult]:
        return run_pass(statistics_pass, plan.fit_tasks, executor, cache_directory, force)

    statistics_pass, pass_result = fit.accumulate_statistics(plan, config, executor, estimate, run_cached_pass)
    result = pass_result.value
    fit.require_feature_values(result, plan.read_spec)
    totals = {
        key: ClassTotals(fold.statistics.labels, fold.statistics.row_counts, fold.statistics.counts)
        for key, fold in result.folds.items()
    }
    folds = build_folds(totals, plan.read_spec)
    statistics = [result.folds[key] for key in folds.fold_indices]
    n_features = statistics_pass.count_features(result.sketches)
    require_feature_limit(n_features)
    thread_count = _count_threads(estimate, compute_merged_width(statistics), folds, config, executor)

    # The sample has every category that any fold's model may use.
    categorical_columns = tuple(
        sketch.select_categories(feature, sys.maxsize, False)
        for sketch, feature in zip(result.sketches, plan.read_spec.categorical, strict=True)
    )
    class_fractions = compute_class_fractions(folds.class_row_counts, get_sample_size(folds, n_features))
    sample_spec = replace(plan.read_spec, categorical=categorical_columns)
    sample = read_sample(
        sample_spec, plan.fit_tasks, folds.class_indices, folds.fold_indices, class_fractions, executor
    )

    def iterate_summarizers() -> Iterator[LinearSummarizer]:
        return (
            partial(_finalize_fold, statistics_pass, merged_result)
            for merged_result in merge_training_folds(statistics)
        )

    return FoldData(folds, result.rows, sample, iterate_summarizers, n_features, thread_count, pass_result.cache_keys)


def _finalize_fold(statistics_pass: StatisticsPass, statistics: AugmentedStatistics) -> TrainingSet:
    sketches = [
        FrequencySketch(pa.array(list(weights), pa.binary()), np.array(list(weights.values())), sum(weights.values()))
        for weights in statistics.get_category_weights()
    ]
    return TrainingSet(*fit.finalize_statistics(statistics_pass, statistics, sketches))


def read_row_space_folds(
    plan: JobPlan, config: Config, executor: Executor, estimate: memory.MemoryEstimate
) -> FoldData:
    """Read all fitted rows, which are both the training rows and the sample."""
    rows = row_space.read_fitted_rows(plan, executor)
    row_space.require_observed_values(rows, plan.read_spec)
    row_count = len(rows.x)
    weights = np.ones(row_count) if rows.weights is None else rows.weights
    rows_by_key: dict[object, list[int]] = {}
    for row_index, key in enumerate(rows.fold_keys):
        rows_by_key.setdefault(key, []).append(row_index)
    totals = {
        key: count_classes(rows.labels, rows.class_indices[indices], weights[indices])
        for key, indices in rows_by_key.items()
    }
    folds = build_folds(totals, plan.read_spec)
    categories = tuple(encode_row_keys(column.category_keys.take(column.indices)) for column in rows.categories)
    sample = FoldSample(
        rows=BasisSample(rows.x, categories, rows.class_indices, weights),
        fold_indices=np.array([folds.fold_indices[key] for key in rows.fold_keys]),
        hashes=np.zeros(row_count, np.uint64) if rows.hashes is None else rows.hashes,
    )
    max_categories = config.input.max_categories
    n_features = rows.x.shape[1] + sum(min(len(column.category_keys), max_categories) for column in categories)
    thread_count = _count_threads(estimate, n_features, folds, config, executor)

    def summarize_fold(fold_index: int) -> TrainingSet:
        training_rows = np.flatnonzero(sample.fold_indices != fold_index)
        return TrainingSet(*row_space.compute_row_statistics(rows, plan.read_spec, max_categories, training_rows))

    def iterate_summarizers() -> Iterator[LinearSummarizer]:
        return (partial(summarize_fold, fold_index) for fold_index in folds.fold_indices.values())

    return FoldData(folds, rows.row_counts, sample, iterate_summarizers, n_features, thread_count, set())


def _count_threads(
    estimate: memory.MemoryEstimate, n_columns: int, folds: Folds, config: Config, executor: Executor
) -> int:
    resized_estimate = estimate.resize(n_columns, len(folds.fold_indices))
    requested_count = min(executor.worker_count, get_cpu_count())
    return memory.get_max_workers(resized_estimate, config, requested_count, len(folds.class_indices))
