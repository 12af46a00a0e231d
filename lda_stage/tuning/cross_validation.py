"""The `tune` command: cross-validation of a grid of settings.

1. Pass 1, on the workers, accumulates and caches the statistics of each fold.
2. Pass 2, on the workers, collects the fitted rows, subsampled to a row limit.
3. For each fold, basis and shrinkage, the driver solves a model from the other folds and evaluates it on the fold's
   sampled rows.

The row-space solver requires only the rows, so it has one pass.
"""

from dataclasses import replace

from lda_stage.arrow import types
from lda_stage.config import Config
from lda_stage.config.metric_names import MetricName
from lda_stage.executor import Executor, ProgressCallback, get_cpu_count
from lda_stage.executor.threads import ThreadExecutor
from lda_stage.features.positive_class import find_positive_index, resolve_positive_index
from lda_stage.features.read_spec import KeyColumn
from lda_stage.fisher.metrics import require_defined_metrics, select_default_metric
from lda_stage.fitting import resolve_priors
from lda_stage.steps import memory
from lda_stage.steps.callbacks import NO_CALLBACKS
from lda_stage.steps.paths import get_cache_directory
from lda_stage.steps.plan import JobPlan, plan_job
from lda_stage.steps.scan import DatasetScan
from lda_stage.steps.solver_selection import count_row_space_rows
from lda_stage.tuning.fold_data import FoldData, read_dense_folds, read_row_space_folds
from lda_stage.tuning.folds import Folds, build_fold_notes, require_several_folds
from lda_stage.tuning.grid import BasisName, Grid
from lda_stage.tuning.result import (
    Tuning,
    build_baseline_notes,
    build_recall_notes,
    format_config_lines,
    select_best_setting,
    summarize_trials,
)
from lda_stage.tuning.scoring import MetricEvaluator
from lda_stage.tuning.trials import Candidate, TrialRunner

MIN_SAMPLE_ROWS = 5_000  # takes precedence over the maximums below
MAX_SAMPLE_ROWS = 1_000_000
_MAX_SAMPLE_VALUES = 1 << 23  # rows times values per row
_MAX_SAMPLE_MULTIPLICATIONS = 1 << 33  # to classify the sample with all components
# With a spline or rbf basis, the sample is also expanded and fitted for each fold.
_MAX_EXPANDED_ROWS = 100_000
_MAX_EXPANDED_INPUT_VALUES = 1 << 25
_COPIES_PER_TRIAL = 12  # of the statistics


def cross_validate(
    scan: DatasetScan, config: Config, grid: Grid, executor: Executor, force: bool, progress: ProgressCallback
) -> Tuning:
    """Return the cross-validated score of each setting in `grid`. With `force`, cached statistics are ignored."""
    linear_config = _set_basis(config, "linear")
    plan = _plan_folds(scan, linear_config, grid, executor)
    estimate = _estimate_memory(plan, config, grid, scan, executor)
    config_with_basis = _set_basis(config, grid.bases[-1])
    executor.limit_workers(memory.get_max_workers(estimate, config_with_basis, executor.worker_count))

    def get_sample_size(folds: Folds, n_features: int) -> int:
        _resolve_metric(grid, folds, config, plan)  # An invalid option fails before pass 2.
        n_components = _count_components(grid, folds, n_features, config)
        return _compute_sample_size(plan, grid, n_components * (plan.read_spec.row_width + len(folds.class_names)))

    def read_folds() -> FoldData:
        if plan.row_space_rows is not None:
            return read_row_space_folds(plan, linear_config, executor, estimate)
        return read_dense_folds(plan, linear_config, executor, estimate, force, get_sample_size)

    fold_data = read_folds()
    cache_keys = fold_data.cache_keys
    if plan.read_spec.n_folds and not plan.read_spec.id_column and fold_data.sample.has_few_distinct_rows():
        plan = replace(plan, read_spec=replace(plan.read_spec, folds_by_position=True))
        del fold_data  # the memory estimate allows for only one instance
        fold_data = read_folds()
    get_cache_directory(config, "folds").evict_unused_entries(cache_keys | fold_data.cache_keys)
    require_several_folds(fold_data.folds)
    return _evaluate_grid(grid, fold_data, plan, config, progress)


def _set_basis(config: Config, basis: BasisName) -> Config:
    return replace(config, fit=replace(config.fit, basis=basis))


def _plan_folds(scan: DatasetScan, config: Config, grid: Grid, executor: Executor) -> JobPlan:
    """Return the job's plan, with a ReadSpec that assigns the rows to the folds of `grid`."""
    plan = plan_job(scan, config, executor, None, writes_parts=False)
    leave_out = None
    if grid.leave_out is not None:
        scan.schema.require_column(grid.leave_out, "--leave-out", in_all_files=True)
        leave_out = KeyColumn(grid.leave_out, scan.schema.unify_types(grid.leave_out, types.unify_label_types))
    declared_columns = plan.read_spec.declared_columns + scan.schema.get_declared_columns([grid.leave_out])
    read_spec = replace(plan.read_spec, n_folds=grid.n_folds, leave_out=leave_out, declared_columns=declared_columns)
    return replace(plan, read_spec=read_spec)


def _estimate_memory(
    plan: JobPlan, config: Config, grid: Grid, scan: DatasetScan, executor: Executor
) -> memory.MemoryEstimate:
    sample_row_count = min(_compute_sample_size(plan, grid, 1), sum(task.n_live_rows for task in plan.fit_tasks))
    sample_bytes = 8 * (plan.read_spec.row_width + 3) * sample_row_count
    concurrent_trial_count = min(len(grid.shrinkages) * len(grid.bases), get_cpu_count())
    tasks_span_folds = grid.leave_out not in scan.schema.partition_keys
    tuning_memory = memory.TuningMemory(grid.n_folds or 2, tasks_span_folds, concurrent_trial_count, sample_bytes)
    estimate = memory.estimate_memory(plan, _set_basis(config, "linear"), executor.is_local)
    if grid.has_expansion:  # The driver estimates the basis, and stores and solves the expanded statistics.
        expanded_config = _set_basis(config, grid.bases[-1])
        count_row_space_rows(plan.tasks, plan.read_spec, expanded_config.fit, None)  # rejects too many terms
        expanded_estimate = memory.estimate_memory(plan, expanded_config, executor.is_local)
        copy_count = len(grid.bases) + _COPIES_PER_TRIAL * min(concurrent_trial_count, executor.worker_count)
        expansion_bytes = sample_bytes + copy_count * 8 * expanded_estimate.n_columns**2
        estimate = replace(estimate, driver_bytes=expanded_estimate.driver_bytes + expansion_bytes)
    return replace(estimate, tuning=tuning_memory)


def _compute_sample_size(plan: JobPlan, grid: Grid, multiplications_per_row: int) -> int:
    """Return the number of rows to sample, which is independent of the metric, shrinkages and component counts."""
    max_rows = min(
        _MAX_EXPANDED_ROWS if grid.has_expansion else MAX_SAMPLE_ROWS,
        (_MAX_EXPANDED_INPUT_VALUES if grid.has_expansion else _MAX_SAMPLE_VALUES) // plan.read_spec.row_width,
        _MAX_SAMPLE_MULTIPLICATIONS // multiplications_per_row,
    )
    return max(max_rows, MIN_SAMPLE_ROWS)


def _count_components(grid: Grid, folds: Folds, n_features: int, config: Config) -> int:
    """Return an upper bound on the components of any setting."""
    max_components = len(folds.class_names) - 1
    if not grid.has_expansion:
        max_components = min(max_components, n_features, config.fit.select or n_features)
    return max(max_components, 1)


def _resolve_metric(grid: Grid, folds: Folds, config: Config, plan: JobPlan) -> tuple[MetricName, int | None]:
    """Return the metric to rank by, and the index of the positive class if there are two classes."""
    metric = select_default_metric(folds.class_weights) if grid.metric == "auto" else grid.metric
    require_defined_metrics([metric], len(folds.class_names), "--metric")
    code_names = plan.read_spec.class_names.get(config.input.label or "", ())
    positive_index = find_positive_index(config.input.positive, folds.class_names, code_names)
    return metric, resolve_positive_index(positive_index, folds.class_weights)


def _evaluate_grid(
    grid: Grid, fold_data: FoldData, plan: JobPlan, config: Config, progress: ProgressCallback
) -> Tuning:
    """Run a trial for each fold, basis and shrinkage of `grid`, and summarize the results."""
    folds = fold_data.folds
    rows = fold_data.sample.rows
    metric, positive_index = _resolve_metric(grid, folds, config, plan)
    evaluator = MetricEvaluator(metric, len(folds.class_names), positive_index, rows.class_indices, rows.weights)
    component_counts = grid.list_component_counts(_count_components(grid, folds, fold_data.n_features, config))
    runner = TrialRunner(
        config=config,
        read_spec=plan.read_spec,
        eps=plan.feature_epsilons,
        folds=folds,
        priors=resolve_priors(config.fit.priors, folds.class_names),
        sample=fold_data.sample,
        evaluator=evaluator,
        component_counts=component_counts,
    )
    candidates = [Candidate(basis, shrinkage) for basis in grid.bases for shrinkage in grid.shrinkages]
    trial_executor = ThreadExecutor(fold_data.thread_count, NO_CALLBACKS.progress)
    results = runner.run_trials(candidates, fold_data.iterate_summarizers(), trial_executor, progress)
    settings, recalls = summarize_trials(grid, component_counts, results, evaluator)
    best_setting = select_best_setting(settings, metric)
    baseline_score = evaluator.compute_baseline(folds.class_weights)

    notes = build_fold_notes(folds, fold_data.row_counts, plan.read_spec, fold_data.sample)
    if grid.has_expansion and len(rows.weights) < fold_data.row_counts.fitted:
        notes.append(
            f"Models with a spline or rbf basis were fitted on the {len(rows.weights):,} sampled rows only. "
            "A run fits all rows, so it may score better."
        )
    notes += build_recall_notes(best_setting, recalls, folds)
    notes += build_baseline_notes(settings, metric, baseline_score)
    return Tuning(
        baseline=float(folds.class_weights.max() / folds.class_weights.sum()),
        grid=settings,
        best=best_setting,
        lines=format_config_lines(best_setting, bool(config.fit.explained), grid.bases != (config.fit.basis,)),
        label=config.input.label or "",
        folds=len(folds.fold_indices),
        folds_by=folds.split_description,
        rows=fold_data.row_counts.fitted,
        classified=len(rows.weights),
        notes=notes,
        metric=metric,
        baseline_score=baseline_score,
    )
