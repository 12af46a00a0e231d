"""The memory model: an upper bound on the peak memory of a job, and the number of workers that it allows."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from lda_stage.config import Config
from lda_stage.config.schema import FitConfig
from lda_stage.errors import ConfigError, DataError, StageError, format_size
from lda_stage.executor import Executor
from lda_stage.features.basis_estimation import MAX_SAMPLE_CATEGORIES, get_sample_row_limit
from lda_stage.features.batches import BATCH_VALUE_COUNT, get_batch_row_count, get_rows_per_block
from lda_stage.features.folds import BUFFERED_VALUE_COUNT
from lda_stage.features.read_spec import ReadSpec
from lda_stage.fisher.accumulator import get_block_row_count
from lda_stage.fisher.diagnostics import MAX_COEFFICIENT_COMPONENTS
from lda_stage.fitting import MAX_FEATURES
from lda_stage.parquet.estimates import estimate_read_memory
from lda_stage.parquet.large_pages import estimate_large_page_bytes
from lda_stage.steps.accumulate import MIN_PARALLEL_FEATURES
from lda_stage.steps.expansion import EXPANDED_BLOCK_ROW_COUNT
from lda_stage.steps.plan import JobPlan
from lda_stage.steps.solver_selection import estimate_term_count

MAX_CLASSES = 100_000
MAX_FOLDS = 2000
_MIB = 1 << 20
_INTERPRETER_BYTES = 190 * _MIB  # Python and the libraries that are always imported
_TABLE_LIBRARY_BYTES = 70 * _MIB
_SQL_LIBRARY_BYTES = 80 * _MIB
_BYTES_PER_SPLIT = 1536  # its FileInfo, footer summary and FileSplit
_BYTES_PER_TASK = 2048
_BYTES_PER_FEATURE = 1024  # its name and its tests in a model, as Python objects and as JSON
_BYTES_PER_COEFFICIENT = 192  # the same for its diagnostics on one component
_BYTES_PER_SAMPLED_VALUE = 96  # the temporary arrays of a partition's profile
_BYTES_PER_PROFILED_COLUMN = 64 << 10  # in the profiles that the driver stores at one time
_LONG_STRING_BYTES = 160 * _MIB  # Arrow's allocator retains buffers of long strings, because their sizes never repeat


@dataclass(frozen=True)
class TuningMemory:
    """The parameters of the additional memory that `tune` requires."""

    n_folds: int  # a lower bound until the rows are read
    tasks_span_folds: bool  # if false, each task belongs to one fold
    max_concurrent_trials: int
    sample_bytes: int


@dataclass(frozen=True)
class RowSpaceMemory:
    """The parameters of the memory of a job without dense statistics."""

    n_rows: int  # an upper bound on the fitted rows; 0 for `transform`
    solver_rows: int  # the rows of length n_features that a solve allocates in addition to the residuals

    def compute_bytes(self, n_features: int, n_classes: int, concurrent_solve_count: int) -> int:
        n_classes = min(n_classes, self.n_rows) or n_classes
        row_bytes = 8 * n_features
        kernel_bytes = 8 * (self.n_rows + n_classes) ** 2
        solve_bytes = (self.solver_rows + 16 * n_classes) * row_bytes + 6 * kernel_bytes
        coefficient_count = min(n_classes, MAX_COEFFICIENT_COMPONENTS)
        model_bytes = n_features * (_BYTES_PER_FEATURE + _BYTES_PER_COEFFICIENT * coefficient_count)
        return 2 * self.n_rows * row_bytes + concurrent_solve_count * solve_bytes + model_bytes


@dataclass(frozen=True)
class MemoryEstimate:
    driver_bytes: int
    table_log_bytes: int  # the peak while a table's log is read; it is released before the passes
    worker_bytes: int  # for each running task
    idle_worker_bytes: int  # for each worker that has no task and computes cross-products for another
    n_columns: int  # of the statistics; a lower bound until the rows are read
    has_class_scatter: bool
    statistics_per_worker: int  # copies of the statistics
    merge_depth: int  # the merge tree stores one result at each level
    n_tasks: int
    has_local_workers: bool
    large_page_bytes: dict[str, int]  # by column, for columns with very large pages
    tuning: TuningMemory | None = None
    row_space: RowSpaceMemory | None = None

    def compute_peak_bytes(self, worker_count: int, n_classes: int) -> int:
        """Return an upper bound on memory.

        Memory that the passes free is not always returned to the OS before the solve.
        """
        active_count = min(worker_count, self.n_tasks) if self.has_local_workers else 0
        if self.row_space:
            solve_count = min(worker_count, self.tuning.max_concurrent_trials) if self.tuning else 1
            row_space_bytes = self.row_space.compute_bytes(self.n_columns, n_classes, solve_count)
            return max(self.table_log_bytes, self.driver_bytes + active_count * self.worker_bytes + row_space_bytes)
        idle_count = max(worker_count - self.n_tasks, 0) if self.has_local_workers else 0
        scatter_bytes = 8 * self.n_columns**2
        class_bytes = 8 * self.n_columns + 200 + (scatter_bytes if self.has_class_scatter else 0)
        statistics_bytes = scatter_bytes + n_classes * class_bytes
        pass_copies = active_count * self.statistics_per_worker + (self.merge_depth if active_count else 0)
        solve_copies = 9
        if tuning_memory := self.tuning:
            # The driver stores each fold's statistics, and a serialized copy for the cache.
            pass_copies = (
                pass_copies * tuning_memory.n_folds
                if tuning_memory.tasks_span_folds
                else pass_copies + 2 * tuning_memory.n_folds
            )
            sample_copies = -(-3 * tuning_memory.sample_bytes // statistics_bytes)
            solve_copies = (
                2 * tuning_memory.n_folds + 12 * min(worker_count, tuning_memory.max_concurrent_trials) + sample_copies
            )
        pass_bytes = pass_copies * statistics_bytes + idle_count * self.idle_worker_bytes
        solve_bytes = solve_copies * statistics_bytes
        job_bytes = self.driver_bytes + active_count * self.worker_bytes + max(pass_bytes, solve_bytes)
        return max(self.table_log_bytes, job_bytes)

    def resize(self, n_columns: int, n_folds: int) -> MemoryEstimate:
        """Return this estimate for statistics of `n_columns` columns and at least `n_folds` folds."""
        tuning_memory = self.tuning and replace(self.tuning, n_folds=max(self.tuning.n_folds, n_folds))
        return replace(self, n_columns=n_columns, tuning=tuning_memory)

    def is_within_limits(self, worker_count: int, max_bytes: int, n_classes: int, n_columns: int, n_folds: int) -> bool:
        return (
            n_classes <= MAX_CLASSES
            and n_columns <= 2 * MAX_FEATURES  # each feature may have a missing-value indicator
            and n_folds <= MAX_FOLDS
            and self.resize(n_columns, n_folds).compute_peak_bytes(worker_count, n_classes) <= max_bytes
        )


def limit_workers_to_memory(job: JobPlan, config: Config, executor: Executor, n_classes: int = 2) -> MemoryEstimate:
    """Limit `executor` to the number of workers for which `job` fits in memory, and return the estimate."""
    estimate = estimate_memory(job, config, executor.is_local)
    executor.limit_workers(get_max_workers(estimate, config, executor.worker_count, n_classes))
    return estimate


def estimate_memory(job: JobPlan, config: Config, has_local_workers: bool) -> MemoryEstimate:
    read_spec = job.read_spec
    tasks = job.tasks
    row_width = read_spec.row_width
    max_task_rows = max(task.n_rows for task in tasks)

    interpreter_bytes = _INTERPRETER_BYTES
    if config.input.where or config.fit.where or read_spec.feature_schema.derivations:
        interpreter_bytes += _SQL_LIBRARY_BYTES
    base_bytes = interpreter_bytes + (_TABLE_LIBRARY_BYTES if job.scan.log_bytes else 0)
    split_count = sum(len(task.splits) for task in tasks)

    read_bytes, large_page_bytes = _estimate_read_bytes(job)
    worker_bytes = read_bytes + _estimate_compute_bytes(read_spec, max_task_rows)
    if job.writes_parts:
        output_bytes = 24 * max_task_rows * (row_width + len(job.passthrough_schema))
        worker_bytes += min(80 * _MIB, output_bytes + 2 * max(task.n_bytes for task in tasks))
    if config.checks.validate_partitions:
        from lda_stage.features.partition_sample import MAX_NUMERIC_FEATURES, SampledColumns

        worker_bytes += _BYTES_PER_SAMPLED_VALUE * SampledColumns.from_read_spec(read_spec).max_value_count
        base_bytes += _BYTES_PER_PROFILED_COLUMN * min(row_width, MAX_NUMERIC_FEATURES) + _BYTES_PER_TASK * len(tasks)
    if config.compute.scheduler == "processes":
        worker_bytes += interpreter_bytes

    idle_worker_bytes = 0
    if row_width >= MIN_PARALLEL_FEATURES and config.compute.scheduler == "threads":
        idle_worker_bytes = 16 * row_width * (row_width + min(max_task_rows, get_block_row_count(row_width)))

    n_terms = estimate_term_count(tasks, read_spec, config.fit)
    if config.fit.basis != "linear":
        sample_row_count = min(sum(task.n_live_rows for task in tasks), get_sample_row_limit(read_spec.feature_schema))
        sample_bytes = sample_row_count * (8 * row_width + 32 * len(read_spec.categorical) + 64)
        expanded_width = read_spec.n_numeric + n_terms
        block_bytes = 8 * expanded_width * min(max_task_rows, EXPANDED_BLOCK_ROW_COUNT)
        worker_bytes += 5 * block_bytes + 5 * sample_bytes
        if config.compute.scheduler == "threads":
            idle_worker_bytes = 3 * block_bytes + 24 * expanded_width**2
        # The estimation allocates three float32 copies of the expanded sample, which the allocator may retain.
        design_width = expanded_width + (MAX_SAMPLE_CATEGORIES + 1) * len(read_spec.categorical)
        base_bytes += (8 + len(tasks).bit_length()) * sample_bytes + 12 * sample_row_count * design_width

    has_indicators = read_spec.missing == "mean" or bool(read_spec.categorical)
    return MemoryEstimate(
        driver_bytes=base_bytes + _BYTES_PER_SPLIT * split_count + _BYTES_PER_TASK * len(tasks),
        table_log_bytes=base_bytes + job.scan.log_bytes,
        worker_bytes=worker_bytes,
        idle_worker_bytes=idle_worker_bytes,
        n_columns=read_spec.n_features + n_terms,
        has_class_scatter=config.fit.pooling == "equal",
        statistics_per_worker=8 if has_indicators else 4,  # a merge first copies both operands to common indicators
        merge_depth=(len(tasks) - 1).bit_length(),
        n_tasks=len(tasks),
        has_local_workers=has_local_workers,
        large_page_bytes={name: n_bytes for name, n_bytes in large_page_bytes.items() if n_bytes > 64 * _MIB},
        row_space=None if job.row_space_rows is None else _estimate_row_space(job.row_space_rows, config.fit),
    )


def _estimate_row_space(n_rows: int, settings: FitConfig) -> RowSpaceMemory:
    if settings.select:  # two partial Cholesky factors
        return RowSpaceMemory(n_rows, 2 * min(settings.select, n_rows))
    copy_count = 1 if settings.pooling == "equal" else 0
    if settings.shrinkage == 0:  # a basis of the residuals, and its QR decomposition
        copy_count += 4
    return RowSpaceMemory(n_rows, copy_count * n_rows)


def _estimate_read_bytes(job: JobPlan) -> tuple[int, dict[str, int]]:
    """Return the bytes required to read one task, and the bytes of large pages by column."""
    read_spec = job.read_spec
    passthrough_names = job.passthrough_schema.names
    longest_task = max(job.tasks, key=lambda task: task.n_rows)
    largest_task = max(job.tasks, key=lambda task: task.n_bytes)
    candidate_tasks = [longest_task] if longest_task is largest_task else [longest_task, largest_task]
    batch_row_count = get_batch_row_count(read_spec.row_width)
    read_bytes = max(
        estimate_read_memory(task, [*read_spec.get_column_names(task), *passthrough_names], batch_row_count)
        for task in candidate_tasks
    )
    column_names = [*read_spec.get_column_names(largest_task), *read_spec.predicate_columns]
    top_level_names = {*largest_task.splits[0].file_schema.get_top_level_columns(column_names), *passthrough_names}
    large_page_bytes, has_long_strings = estimate_large_page_bytes(job.tasks, top_level_names)
    read_bytes += sum(large_page_bytes.values())
    if has_long_strings:
        read_bytes += _LONG_STRING_BYTES
    return read_bytes, large_page_bytes


def _estimate_compute_bytes(read_spec: ReadSpec, n_rows: int) -> int:
    """Return the bytes of the intermediate arrays of a task with `n_rows` rows."""
    row_width = read_spec.row_width
    bytes_per_block_value = 56 if read_spec.missing == "mean" else 28
    compute_bytes = bytes_per_block_value * row_width * min(n_rows, get_rows_per_block(read_spec))
    compute_bytes += (64 + 32 * len(read_spec.categorical)) * min(n_rows, get_batch_row_count(row_width))
    if read_spec.missing != "error" or read_spec.holdout or read_spec.n_folds:
        compute_bytes += 16 * min(row_width * n_rows, BATCH_VALUE_COUNT)
    if read_spec.n_folds or read_spec.leave_out:
        compute_bytes += 24 * min(row_width * n_rows, BUFFERED_VALUE_COUNT)
    return compute_bytes


def get_memory_limit(config: Config) -> int:
    return config.compute.memory_bytes or read_machine_memory()


def read_machine_memory() -> int:
    """Return the physical memory in bytes, or the lower limit of a control group (version 1 or 2) of this process."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    cgroups = [Path("/")]
    with suppress(OSError):
        cgroups += [Path(line.split(":", 2)[2]) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    for cgroup in {ancestor for leaf in cgroups for ancestor in (leaf, *leaf.parents)}:
        for path in (f"/sys/fs/cgroup{cgroup}/memory.max", f"/sys/fs/cgroup/memory{cgroup}/memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # the file is absent, or contains "max"
                limits.append(int(Path(path).read_text()))
    return min(limits)


def require_class_limit(n_classes: int) -> None:
    if n_classes > MAX_CLASSES:
        raise DataError(
            f"input.label has over {MAX_CLASSES:,} distinct values, which is the limit. Choose a label that groups "
            "rows, not an id or a measurement."
        )


def get_max_workers(estimate: MemoryEstimate, config: Config, requested_count: int, n_classes: int = 2) -> int:
    """Return the largest worker count up to `requested_count` that fits in memory. Raise if the count would be 0."""
    require_class_limit(n_classes)
    if estimate.tuning and estimate.tuning.n_folds > MAX_FOLDS:
        raise DataError(
            f"--leave-out: the column has over {MAX_FOLDS:,} distinct values, which is the limit. To assign all rows "
            "of a value to one fold, name the column in fit.holdout.by and use --folds."
        )
    max_bytes = get_memory_limit(config)
    for worker_count in range(requested_count, 0, -1):
        if estimate.compute_peak_bytes(worker_count, n_classes) <= max_bytes:
            return worker_count
    raise _build_memory_error(estimate, config, n_classes, max_bytes)


def _build_memory_error(estimate: MemoryEstimate, config: Config, n_classes: int, max_bytes: int) -> StageError:
    if page_bytes := estimate.large_page_bytes:
        name = max(page_bytes, key=page_bytes.__getitem__)
        remedy = (
            f"rewrite the input in smaller row groups, as the pages of {name!r} require "
            f"{format_size(page_bytes[name])}. If that is a passthrough column, you can instead list the other "
            "columns in output.keep"
        )
    else:
        folds_clause = "folds, " if estimate.tuning else ""
        categories_clause = "categories, " if config.input.categorical else ""
        rows_clause = "fitted rows, " if estimate.row_space and estimate.row_space.n_rows else ""
        remedy = f"use fewer {folds_clause}{categories_clause}{rows_clause}features or classes"
        if config.fit.basis != "linear":
            remedy = f"lower fit.knots or fit.centers, or {remedy}"
    error_type = ConfigError if config.compute.memory else DataError
    limit_source = "compute.memory allows" if config.compute.memory else "this machine or container has"
    classes_clause = f" with {n_classes:,} classes or more" if n_classes > 2 else ""
    return error_type(
        f"The job requires {format_size(estimate.compute_peak_bytes(1, n_classes))} of memory{classes_clause}, "
        f"but {limit_source} {format_size(max_bytes)}. Increase the memory limit, or {remedy}."
    )
