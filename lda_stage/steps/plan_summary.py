"""The result of the `plan` command: the input size, memory and output size of a run."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from lda_stage.config import Config
from lda_stage.errors import DataError, format_count, format_size
from lda_stage.fitting import MAX_FEATURES, MAX_ROW_SPACE_FEATURES
from lda_stage.output.cache import compute_cache_key
from lda_stage.output.directory import OutputDirectory
from lda_stage.parquet.estimates import estimate_stored_row_bytes
from lda_stage.steps import memory
from lda_stage.steps.accumulate import MAX_INFREQUENT_INDICATORS, AccumulateResult
from lda_stage.steps.basis import find_known_basis
from lda_stage.steps.fit import build_statistics_pass
from lda_stage.steps.paths import get_cache_directory, get_output_path
from lda_stage.steps.plan import JobPlan
from lda_stage.steps.reference import load_reference
from lda_stage.steps.solver_selection import estimate_term_count
from lda_stage.steps.spill import estimate_spill_bytes, get_spill_limit


@dataclass(frozen=True)
class Plan:
    """The estimates of `plan`. The field names are the keys of `plan --json`."""

    files: int
    bytes: int
    partitions: int
    rows: int  # before row predicates are applied
    features: int  # an upper bound if the categories are not cached
    solver: str  # "dense" or "row_space"
    categorical: list[str]
    carried: list[str]  # the passthrough columns
    tasks: int
    fit_tasks: int
    cached_tasks: int  # those of `fit_tasks` whose statistics are cached
    classes: int | None  # known from cached statistics, or from the partition keys
    workers: int
    memory_allowed: int
    peak_memory: int  # bytes, with up to `assumed_classes` classes
    assumed_classes: int
    memory_per_class: int  # bytes for each additional class
    spill: int  # bytes that pass 1 would retain in TMPDIR for pass 2
    spill_allowed: int
    components: int  # an upper bound
    output_bytes_per_component: int
    output_bytes: int  # with `components` components

    def __str__(self) -> str:
        files = format_count(self.files, "file")
        features = f"{self.features:,}"
        if self.categorical:
            features += f" at most, with {format_count(len(self.categorical), 'categorical column')}"
        peak_memory = format_size(self.peak_memory)
        if not self.classes:
            peak_memory += (
                f" with up to {self.assumed_classes:,} classes, "
                f"and {format_size(self.memory_per_class)} for each additional class"
            )
        spill = f"{format_size(self.spill)} in TMPDIR, of {format_size(self.spill_allowed)} allowed"
        output = (
            f"{'about' if self.classes else 'up to'} {format_size(self.output_bytes)}, "
            f"with {format_count(self.components, 'component')} "
            f"and {format_count(len(self.carried), 'passthrough column')}; "
            f"each component is {format_size(self.output_bytes_per_component)}"
        )
        lines = {
            "read": f"{files} ({format_size(self.bytes)}) in {format_count(self.partitions, 'partition')}",
            "rows": f"{self.rows:,}",
            "features": features,
            "classes": f"{self.classes:,}" if self.classes else "unknown until the rows are read",
            "solver": "dense" if self.solver == "dense" else "row space, as there are fewer rows than features",
            "tasks": f"{self.tasks:,}, on {format_count(self.workers, 'worker')}",
            "cached": f"the statistics of {self.cached_tasks:,} of the {self.fit_tasks:,} tasks to fit",
            "peak memory": peak_memory,
            "memory limit": format_size(self.memory_allowed),
            "spill": spill if self.spill else "none",
            "output": output,
        }
        return "\n".join(f"{heading:12} {description}" for heading, description in lines.items())


class _CacheSummary(NamedTuple):
    """The dimensions of pass 1. Without a cached merged result, `n_features` and `n_columns` are upper bounds."""

    cached_task_count: int
    n_classes: int | None
    n_features: int
    n_columns: int  # of the statistics, including indicators that are pooled later


def summarize_plan(job: JobPlan, config: Config, max_workers: int) -> Plan:
    basis_job = None
    if config.fit.basis != "linear":
        output = OutputDirectory(get_output_path(config))
        basis_job = find_known_basis(
            job, config, load_reference(config, output) if config.reuses_reference_basis else None
        )
    cache_summary = _summarize_cache(basis_job or job, config)
    n_features = cache_summary.n_features
    n_classes = cache_summary.n_classes
    if n_classes is None and config.input.label in job.partition_keys:
        labels = {task.partition.values[config.input.label] for task in job.fit_tasks} - {None}
        n_classes = sum(bool(str(label).strip()) for label in labels)
    assumed_classes = n_classes or (10 if config.fit.pooling == "equal" or job.solver == "row_space" else 1000)

    has_local_workers = config.compute.scheduler in ("threads", "processes")
    estimate = memory.estimate_memory(job, config, has_local_workers)
    worker_count = memory.get_max_workers(estimate, config, max_workers, n_classes or 2)
    estimate = replace(estimate, n_columns=cache_summary.n_columns)
    peak_bytes = estimate.compute_peak_bytes(worker_count, assumed_classes)
    spill_limit = 0
    if config.compute.scheduler == "threads":
        spill_limit = get_spill_limit(config, estimate.compute_peak_bytes(worker_count, n_classes=2))

    selected_count = n_features if config.fit.basis != "linear" else min(n_features, config.fit.select or n_features)
    n_components = config.fit.components or max(min(assumed_classes - 1, selected_count), 1)
    max_components = max(min((n_classes or n_features + 1) - 1, selected_count), 1)
    if n_components > max_components:
        raise DataError(
            f"fit.components is {n_components}, but this input allows at most {max_components}. Lower fit.components."
        )
    if config.fit.extra_components and not job.read_spec.categorical:  # The number of categories is not known yet.
        min_discriminants = n_components if n_classes or config.fit.components else 1
        max_extra_components = n_features if config.fit.basis != "linear" else selected_count - min_discriminants
        if config.fit.extra_components > max_extra_components and not config.fit.explained:
            raise DataError(
                f"fit.extra_components is {config.fit.extra_components}, but this input allows at most "
                f"{max_extra_components}. Lower fit.extra_components."
            )
    n_components += config.fit.extra_components
    n_rows = sum(task.n_live_rows for task in job.tasks)
    component_bytes = n_rows * (4 if config.output.dtype == "float32" else 8)
    longest_task = max(job.tasks, key=lambda task: task.n_rows)
    passthrough_bytes = int(n_rows * estimate_stored_row_bytes(longest_task.splits[0], job.passthrough_schema.names))
    return Plan(
        files=job.scan.input_summary.files,
        bytes=job.scan.input_summary.bytes,
        partitions=job.scan.input_summary.partitions,
        rows=n_rows,
        features=n_features,
        solver=job.solver,
        categorical=[column.name for column in job.read_spec.categorical],
        carried=job.passthrough_schema.names,
        tasks=len(job.tasks),
        fit_tasks=len(job.fit_tasks),
        cached_tasks=cache_summary.cached_task_count,
        classes=n_classes,
        workers=worker_count,
        memory_allowed=memory.get_memory_limit(config),
        peak_memory=peak_bytes,
        assumed_classes=assumed_classes,
        memory_per_class=estimate.compute_peak_bytes(worker_count, assumed_classes + 1) - peak_bytes,
        spill=min(estimate_spill_bytes(job), spill_limit),
        spill_allowed=spill_limit,
        components=n_components,
        output_bytes_per_component=component_bytes,
        output_bytes=n_components * component_bytes + passthrough_bytes,
    )


def _summarize_cache(job: JobPlan, config: Config) -> _CacheSummary:
    if job.row_space_rows is not None:  # The rows are never cached.
        max_indicators = min(config.input.max_categories, job.row_space_rows)
        max_features = job.read_spec.n_numeric + len(job.read_spec.categorical) * max_indicators
        max_features = min(max_features, MAX_ROW_SPACE_FEATURES)
        return _CacheSummary(0, None, max_features, max_features)
    cache = get_cache_directory(config, "statistics")
    statistics_pass = build_statistics_pass(job, config)
    awaits_basis = config.fit.basis != "linear" and not job.read_spec.basis
    while True:
        task_keys = statistics_pass.compute_cache_keys(job.fit_tasks)
        merged_result = None if awaits_basis else cache.get(compute_cache_key(task_keys), AccumulateResult)
        if merged_result and (fold := merged_result.folds.get(0)):
            n_features = statistics_pass.count_features(merged_result.sketches)
            return _CacheSummary(len(task_keys), len(fold.statistics.labels), n_features, len(fold.statistics.within))
        if not merged_result or not statistics_pass.has_too_many_categories(merged_result.sketches):
            break
        statistics_pass = statistics_pass.restrict_categories(merged_result.sketches)
    read_spec = job.read_spec
    n_features = min(read_spec.n_numeric + len(read_spec.categorical) * config.input.max_categories, MAX_FEATURES)
    n_features += read_spec.n_terms or estimate_term_count(job.tasks, read_spec, config.fit)
    n_columns = n_features
    if read_spec.categorical:
        n_columns += MAX_INFREQUENT_INDICATORS
    if read_spec.missing == "mean":
        n_columns += len(read_spec.features)
    cached_task_count = 0 if awaits_basis else len(cache.list_keys().intersection(task_keys))
    return _CacheSummary(cached_task_count, None, n_features, n_columns)
