"""The commands of the Python API, each as one sequence of the steps in `lda_stage.steps`.

open the dataset -> read footers -> plan tasks                              driver
  -> accumulate: class counts, sums, cross-products -> merge in a tree      workers, pass 1
  -> B and W -> solve B a = lambda W a -> model                             driver
  -> transform: project, write parts                                        workers, pass 2
  -> check -> publish                                                       driver
"""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import replace
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import msgspec

from lda_stage.config import Config, ConfigSource, load_config
from lda_stage.executor import Executor, get_cpu_count, limit_blas_threads, open_executor
from lda_stage.executor.threads import ThreadExecutor
from lda_stage.filesystem.error_translation import translate_errors
from lda_stage.model import Model
from lda_stage.output.directory import (
    MARKER_FILE,
    OutputDirectory,
    lock_output,
    mark_output,
    require_owned_output,
    suppress_cleanup_errors,
)
from lda_stage.output.manifest import Manifest, RunMetrics
from lda_stage.report.row_notices import build_row_notices
from lda_stage.steps import checks, freshness, memory, recording
from lda_stage.steps import fit as fit_step
from lda_stage.steps import transform as transform_step
from lda_stage.steps.callbacks import NO_CALLBACKS, RunCallbacks, Stopwatch
from lda_stage.steps.class_settings import require_compatible_classes
from lda_stage.steps.paths import ModelSource, get_cache_directory, get_output_path, open_input, resolve_model
from lda_stage.steps.plan import JobPlan, plan_job, restrict_plan
from lda_stage.steps.plan_summary import Plan, summarize_plan
from lda_stage.steps.reference import compare_models, load_reference
from lda_stage.steps.rejection import CheckEnforcer
from lda_stage.steps.reuse import should_reuse
from lda_stage.steps.scan import DatasetScan, scan_dataset
from lda_stage.steps.spill import enable_spill
from lda_stage.steps.validation import continue_sampling, enable_sampling, validate_partitions
from lda_stage.tables.opening import open_dataset

if TYPE_CHECKING:
    from lda_stage.tuning.grid import GridValues
    from lda_stage.tuning.result import Tuning

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    """The result of `run`, `fit` or `transform`."""

    status: str  # "published" or "up_to_date"
    path: str  # the run directory
    model_id: str
    rows: dict[str, int]
    accuracy: dict[str, float | None]
    model: str  # "new" if this run fitted the model, otherwise "kept"
    metrics: dict[str, dict[str, float | None] | None]  # by split and name


def run(
    config: ConfigSource, *, force: bool = False, client: Any = None, observer: RunCallbacks = NO_CALLBACKS
) -> Result:
    """Fit a model, transform the input with it, and publish the model and the scores.

    `force` ignores cached and published results. `client` is a `distributed.Client` that runs the tasks.
    """
    config = load_config(config)
    stopwatch = Stopwatch()
    with _start_command(config, client, observer) as (scan, output, executor), ExitStack() as resources:
        if not force and (manifest := freshness.find_up_to_date_run(scan.input_summary, config, output)):
            output.clean_up()
            return _report_result("up_to_date", config, manifest)

        job = plan_job(scan, config, executor, None, writes_parts=True)
        memory_estimate = memory.limit_workers_to_memory(job, config, executor)
        transform_step.require_unique_column_names(job, config)
        reference = load_reference(config, output, warn_if_absent=True)
        stopwatch.record_lap("plan")

        job = resources.enter_context(enable_spill(job, config, executor, memory_estimate))
        job = enable_sampling(job, config, force, reference)
        pass_1, new_model = fit_step.fit_model(job, config, executor, memory_estimate, force, reference, stopwatch)
        comparison = compare_models(new_model, reference, config)
        metrics = recording.build_metrics("run", job, pass_1, comparison)
        enforcer = CheckEnforcer(config, executor, job, new_model, reference)
        enforcer.enforce_checks(checks.find_model_failures(config, metrics), metrics, new_model)
        model, job, metrics = _select_model(new_model, reference, job, metrics, config)
        job = continue_sampling(job, config, force, reference)

        with output.create_run(model.model_id) as run_directory:
            pass_2 = transform_step.score_rows(job, config, executor, model, run_directory, metrics.first_pass, force)
            metrics = recording.add_transform_metrics(metrics, pass_2, model)
            stopwatch.record_lap("transform")
            metrics, model = validate_partitions(job, config, executor, metrics, model, reference)
            enforcer.enforce_checks(checks.find_run_failures(config, metrics), metrics, model, pass_2.value)
            manifest = recording.record_run(run_directory, config, job, model, pass_2.value, metrics, stopwatch.laps)
            observer.before_commit()
            output.publish_run(run_directory, "run", config.output.keep_runs)
        _prune_cache(config, "statistics", pass_1.cache_keys)
        _prune_cache(config, "receipts", pass_2.cache_keys)
        return _report_result("published", config, manifest)


def fit(
    config: ConfigSource, *, force: bool = False, client: Any = None, observer: RunCallbacks = NO_CALLBACKS
) -> Result:
    """Fit and publish a model, without writing scores. The options are those of `run`."""
    config = load_config(config)
    stopwatch = Stopwatch()
    needs_evaluation = config.output.report or bool(checks.get_metric_limits(config.checks))
    with _start_command(config, client, observer) as (scan, output, executor), ExitStack() as resources:
        if not force and (manifest := freshness.find_up_to_date_fit(scan.input_summary, config, output)):
            output.clean_up()
            return _report_result("up_to_date", config, manifest)

        job = plan_job(scan, config, executor, None, writes_parts=False)
        memory_estimate = memory.limit_workers_to_memory(job, config, executor)
        reference = load_reference(config, output, warn_if_absent=True)
        stopwatch.record_lap("plan")

        if needs_evaluation:
            job = resources.enter_context(enable_spill(job, config, executor, memory_estimate))
        job = enable_sampling(job, config, force, reference)
        pass_1, new_model = fit_step.fit_model(job, config, executor, memory_estimate, force, reference, stopwatch)
        comparison = compare_models(new_model, reference, config)
        metrics = recording.build_metrics("fit", job, pass_1, comparison)
        enforcer = CheckEnforcer(config, executor, job, new_model, reference)
        enforcer.enforce_checks(checks.find_model_failures(config, metrics), metrics, new_model)
        model, job, metrics = _select_model(new_model, reference, job, metrics, config)
        job = continue_sampling(job, config, force, reference)

        with output.create_run(model.model_id) as run_directory:
            pass_2 = None
            if needs_evaluation:
                pass_2 = transform_step.score_rows(
                    job, config, executor, model, run_directory, metrics.first_pass, force
                )
                metrics = recording.add_transform_metrics(metrics, pass_2, model)
                stopwatch.record_lap("transform")
            transform_result = pass_2.value if pass_2 else None
            metrics, model = validate_partitions(job, config, executor, metrics, model, reference)
            enforcer.enforce_checks(checks.find_fit_failures(config, metrics), metrics, model, transform_result)
            manifest = recording.record_run(
                run_directory, config, job, model, transform_result, metrics, stopwatch.laps
            )
            observer.before_commit()
            output.publish_run(run_directory, "fit", config.output.keep_runs)
        _prune_cache(config, "statistics", pass_1.cache_keys)
        if pass_2:
            _prune_cache(config, "receipts", pass_2.cache_keys)
        return _report_result("published", config, manifest)


def transform(
    config: ConfigSource,
    *,
    model: ModelSource = None,
    force: bool = False,
    client: Any = None,
    observer: RunCallbacks = NO_CALLBACKS,
) -> Result:
    """Transform the input with `model`, by default the `fitted` model of the output, and publish the scores.

    The other options are those of `run`.
    """
    config = load_config(config, is_fitting=False)
    stopwatch = Stopwatch()
    with _start_command(config, client, observer) as (scan, output, executor):
        model = resolve_model(model, config, output)
        require_compatible_classes(model, config)
        if not force and (manifest := freshness.find_up_to_date_transform(scan.input_summary, config, output, model)):
            output.clean_up()
            return _report_result("up_to_date", config, manifest)

        job = plan_job(scan, config, executor, model, writes_parts=True)
        memory.limit_workers_to_memory(job, config, executor, n_classes=len(model.labels))
        transform_step.require_unique_column_names(job, config)
        reference = load_reference(config, output)
        stopwatch.record_lap("plan")

        job = enable_sampling(job, config, force, model)
        comparison = compare_models(model, reference, config)
        metrics = recording.build_metrics("transform", job, None, comparison)
        enforcer = CheckEnforcer(config, executor, job, model, reference)
        enforcer.enforce_checks(checks.find_input_failures(config, metrics), metrics, model)

        with output.create_run(model.model_id) as run_directory:
            pass_2 = transform_step.score_rows(job, config, executor, model, run_directory, None, force)
            metrics = recording.add_transform_metrics(metrics, pass_2, model)
            stopwatch.record_lap("transform")
            checks.warn_if_accuracy_unmeasurable(config, metrics)
            metrics, model = validate_partitions(job, config, executor, metrics, model, model)
            enforcer.enforce_checks(checks.find_transform_failures(config, metrics), metrics, model, pass_2.value)
            manifest = recording.record_run(run_directory, config, job, model, pass_2.value, metrics, stopwatch.laps)
            observer.before_commit()
            output.publish_run(run_directory, "transform", config.output.keep_runs)
        _prune_cache(config, "receipts", pass_2.cache_keys)
        return _report_result("published", config, manifest)


def tune(
    config: ConfigSource,
    *,
    folds: int | None = None,
    leave_out: str | None = None,
    shrinkage: GridValues = None,
    components: GridValues = None,
    basis: GridValues = None,
    metric: str = "auto",
    force: bool = False,
    client: Any = None,
    observer: RunCallbacks = NO_CALLBACKS,
) -> Tuning:
    """Cross-validate each combination of `basis`, `shrinkage` and `components`. Only the cache is written."""
    from lda_stage.tuning.cross_validation import cross_validate
    from lda_stage.tuning.grid import parse_grid

    config = load_config(config)
    grid = parse_grid(config, folds, leave_out, shrinkage, components, basis, metric)
    output_path = get_output_path(config)
    with translate_errors(output_path, config.secrets), limit_blas_threads():
        dataset = open_input(config)
        mark_output(output_path)
        with _start_executor(config, client, observer) as executor:
            scan = scan_dataset(dataset, config, executor)
            return cross_validate(scan, config, grid, executor, force, observer.progress)


def plan(config: ConfigSource) -> Plan:
    """Estimate the input size, memory and output size of `run` from footers. It writes nothing and uses no cluster."""
    config = load_config(config)
    executor = ThreadExecutor(config.compute.workers or get_cpu_count(), NO_CALLBACKS.progress)
    with translate_errors(config.output.path, config.secrets):
        dataset = open_input(config)
        require_owned_output(get_output_path(config))
        scan = scan_dataset(dataset, config, executor)
        job = plan_job(scan, config, executor, None, writes_parts=True)
        return summarize_plan(job, config, executor.worker_count)


def init(name: str, label: str, catalog: str | None = None) -> str:
    """Return a commented starter config for the input path `name`, or for the table `name` in `catalog`."""
    from lda_stage.init.template import generate_config

    name = _escape_variables(name)
    input_section: dict[str, Any] = {"label": _escape_variables(label), "features": "*"}
    if catalog:
        input_section |= {"table": name, "catalog": {"name": _escape_variables(catalog)}}
    else:
        input_section["path"] = name
    config = load_config({"input": input_section, "output": {"path": "unused"}})
    executor = ThreadExecutor(get_cpu_count(), NO_CALLBACKS.progress)
    with translate_errors(name):
        scan = scan_dataset(open_dataset(config.input), config, executor)
        return generate_config(scan, config, executor)


@contextmanager
def _start_command(
    config: Config, client: Any, callbacks: RunCallbacks
) -> Iterator[tuple[DatasetScan, OutputDirectory, Executor]]:
    """Yield the scanned input, the locked output and the executor. Library errors become `StageError`."""
    output_path = get_output_path(config)
    with translate_errors(output_path, config.secrets), limit_blas_threads():
        dataset = open_input(config)
        with lock_output(output_path) as output, _start_executor(config, client, callbacks) as executor:
            yield scan_dataset(dataset, config, executor), output, executor


@contextmanager
def _start_executor(config: Config, client: Any, callbacks: RunCallbacks) -> Iterator[Executor]:
    output_path = get_output_path(config)
    worker_count = config.compute.workers or get_cpu_count()
    with open_executor(config.compute.scheduler, worker_count, callbacks.progress, client) as executor:
        executor.require_worker_access((output_path / MARKER_FILE).stat, f"the output {output_path}")
        yield executor


def _select_model(
    new_model: Model, reference: Model | None, job: JobPlan, metrics: RunMetrics, config: Config
) -> tuple[Model, JobPlan, RunMetrics]:
    """Return the model to publish, `new_model` or `reference`, with `job` and `metrics` updated for it."""
    comparison = metrics.reference
    if reference and comparison and should_reuse(reference, new_model, comparison, config.fit.keep_within):
        return reference, restrict_plan(job, config, reference), replace(metrics, model="kept")
    if new_model.candidate_schema or new_model.basis:  # fit.select drops features, and a reused basis orders them
        job = restrict_plan(job, config, new_model)
    return new_model, job, metrics


def _prune_cache(config: Config, cache_name: str, used_keys: set[str]) -> None:
    """Prune the cache of an executed pass. A daily `transform` must retain the statistics of a weekly `fit`."""
    with suppress_cleanup_errors():
        get_cache_directory(config, cache_name).evict_unused_entries(used_keys)


def _report_result(status: str, config: Config, manifest: Manifest) -> Result:
    """Log the notices on the rows of `manifest`, and return `manifest` as a `Result`."""
    for notice in build_row_notices(manifest):
        log.log(logging.WARNING if notice.is_warning else logging.INFO, "%s: %s.", notice.title, notice.description)
    return Result(
        status=status,
        path=str(get_output_path(config) / "runs" / manifest.run),
        model_id=manifest.model_id,
        rows=asdict(manifest.rows),
        accuracy=msgspec.structs.asdict(manifest.accuracy),
        model=manifest.model,
        metrics=msgspec.structs.asdict(manifest.classification),
    )


def _escape_variables(value: str) -> str:
    """Escape `${` in `value`, so that `load_config` does not expand it as an environment variable."""
    return value and value.replace("${", "$${")
