"""The fit step: run pass 1, solve its statistics, and build the model."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from lda_stage.arrow.types import FLOAT64_EPSILON
from lda_stage.config import Config
from lda_stage.config.schema import FitConfig
from lda_stage.dataset.tasks import sample_tasks
from lda_stage.errors import ConfigError, DataError
from lda_stage.executor import Executor, limit_blas_threads
from lda_stage.features.batches import RowCounts
from lda_stage.features.encoder import FeatureEncoder
from lda_stage.features.frequency_sketch import FrequencySketch
from lda_stage.features.labels import build_label_array, get_label_values
from lda_stage.features.numeric import get_element_names
from lda_stage.features.read_spec import ReadSpec
from lda_stage.fisher.augmented import AugmentedStatistics
from lda_stage.fisher.extra_components import append_extra_components
from lda_stage.fisher.mixed_precision import MIN_FLOAT32_FEATURES
from lda_stage.fisher.rank import OutlierDominatedError, RowSampler
from lda_stage.fisher.row_statistics import SolverStatistics
from lda_stage.fisher.solver import NO_ROWS_MESSAGE, Solution
from lda_stage.fisher.statistics import SMALL_FEATURE_COUNT, Statistics, compute_weighted_mean, select_columns
from lda_stage.fitting import MAX_FEATURES, build_model, fit_statistics, get_input_settings, require_feature_limit
from lda_stage.model import Model
from lda_stage.steps import row_space
from lda_stage.steps.accumulate import AccumulateResult, MemoryLimitError, StatisticsPass
from lda_stage.steps.basis import resolve_basis
from lda_stage.steps.callbacks import Stopwatch
from lda_stage.steps.class_codes import recode_model
from lda_stage.steps.class_settings import orient_discriminant, resolve_class_settings
from lda_stage.steps.memory import MemoryEstimate, get_max_workers, get_memory_limit
from lda_stage.steps.outliers import ExtremesPass, read_row_sample
from lda_stage.steps.paths import get_cache_directory
from lda_stage.steps.plan import JobPlan
from lda_stage.steps.reference import align_to_reference
from lda_stage.steps.runner import PassResult, run_pass, run_uncached_pass

log = logging.getLogger(__name__)

_MAX_SAMPLED_TASKS = 8


@dataclass(frozen=True)
class FitStatistics:
    """The final result of pass 1, after the categories are selected and the missing values are imputed."""

    rows: RowCounts
    missing_counts: dict[str, int]  # rows with a missing value, by column
    statistics: SolverStatistics
    read_spec: ReadSpec  # includes the selected categories and the fill values


def fit_model(
    job: JobPlan,
    config: Config,
    executor: Executor,
    memory_estimate: MemoryEstimate,
    force: bool,
    reference: Model | None,
    stopwatch: Stopwatch,
) -> tuple[PassResult[FitStatistics], Model]:
    """Return the result of pass 1 and the fitted model. The pass is repeated in float64 if float32 is too imprecise."""
    _require_usable_holdout(job.read_spec)
    candidate_schema = job.read_spec.feature_schema
    job, basis_keys = resolve_basis(job, config, executor, reference, force)
    pass_1 = _run_pass_1(job, config, executor, memory_estimate, force)
    stopwatch.record_lap("accumulate")
    positive_index = resolve_class_settings(pass_1.value.statistics, pass_1.value.read_spec, config)
    solution = _solve_or_locate_outliers(pass_1.value, job, config, executor)
    stopwatch.record_lap("solve")
    if solution.needs_float64:
        log.info(
            "The components require float64, so the rows are read again. "
            "Set fit.precision: float64 to skip the float32 pass."
        )
        float64_config = replace(config, fit=replace(config.fit, precision="float64"))
        pass_1 = _run_pass_1(job, float64_config, executor, memory_estimate, force).include_attempt(pass_1)
        stopwatch.record_lap("accumulate")
        solution = _solve_or_locate_outliers(pass_1.value, job, config, executor)
    for warning in solution.warnings:
        log.warning("%s", warning)
    model = _build_aligned_model(solution, pass_1.value, config.fit, reference, positive_index)
    model = replace(model, settings=model.settings | {"input": get_input_settings(config.input)})
    if model.basis and config.fit.select:
        model = replace(model, candidate_schema=candidate_schema.drop_categories())
    stopwatch.record_lap("solve")
    return replace(pass_1, cache_keys=pass_1.cache_keys | basis_keys), model


def build_statistics_pass(job: JobPlan, config: Config) -> StatisticsPass:
    read_spec = job.read_spec
    is_wide = read_spec.n_numeric + read_spec.n_terms >= MIN_FLOAT32_FEATURES
    return StatisticsPass(
        read_spec,
        by_class=config.fit.pooling == "equal",
        max_categories=config.input.max_categories,
        allow_float32=config.fit.precision == "auto" and is_wide and not read_spec.leave_out,
        reuses_basis=config.reuses_reference_basis,
        reader=job.reader,
    )


def _require_usable_holdout(read_spec: ReadSpec) -> None:
    """Reject a hold-out in which every row would have a category that is absent from the fitted rows."""
    if read_spec.holdout and not read_spec.id_column and not read_spec.features and len(read_spec.categorical) == 1:
        raise ConfigError(
            f"fit.holdout has no `by`, so it hashes the only feature, {read_spec.categorical[0].name!r}. It would hold "
            "out entire categories, which the model then cannot score. Set fit.holdout.by to an id column, or remove "
            "fit.holdout and measure accuracy with `lda-stage tune`."
        )


def _run_pass_1(
    job: JobPlan, config: Config, executor: Executor, memory_estimate: MemoryEstimate, force: bool
) -> PassResult[FitStatistics]:
    if job.row_space_rows is not None:
        return PassResult(summarize_fitted_rows(job, config, executor, memory_estimate), len(job.fit_tasks), set())

    def run_cached_pass(statistics_pass: StatisticsPass) -> PassResult[AccumulateResult]:
        return run_pass(statistics_pass, job.fit_tasks, executor, get_cache_directory(config, "statistics"), force)

    statistics_pass, pass_result = accumulate_statistics(job, config, executor, memory_estimate, run_cached_pass)
    return PassResult(
        build_fit_statistics(statistics_pass, pass_result), pass_result.read_task_count, pass_result.cache_keys
    )


def summarize_fitted_rows(
    job: JobPlan, config: Config, executor: Executor, memory_estimate: MemoryEstimate
) -> FitStatistics:
    """Run pass 1 of the row-space solver."""
    rows = row_space.read_fitted_rows(job, executor)
    row_space.require_observed_values(rows, job.read_spec)

    def require_memory(n_features: int) -> None:
        estimate = memory_estimate.resize(n_features, n_folds=1)
        executor.limit_workers(get_max_workers(estimate, config, executor.worker_count, len(rows.labels)))

    statistics, read_spec = row_space.compute_row_statistics(
        rows, job.read_spec, config.input.max_categories, np.arange(len(rows.x)), require_memory
    )
    return FitStatistics(rows.row_counts, rows.missing_counts, statistics, read_spec)


def accumulate_statistics(
    job: JobPlan,
    config: Config,
    executor: Executor,
    memory_estimate: MemoryEstimate,
    execute_pass: Callable[[StatisticsPass], PassResult[AccumulateResult]],
) -> tuple[StatisticsPass, PassResult[AccumulateResult]]:
    """Call `execute_pass` until it returns statistics, and return the last pass and its result.

    The numbers of classes and categories are unknown until the rows are read. The pass is therefore repeated with fewer
    workers if it exceeds the memory limit, and with restricted categories if their count exceeds the limit.
    """
    row_space.require_fit_tasks(job)
    statistics_pass = build_statistics_pass(job, config)
    result: PassResult[AccumulateResult] | None = None
    while True:
        is_within_limits = partial(memory_estimate.is_within_limits, executor.worker_count, get_memory_limit(config))
        try:
            attempt = execute_pass(replace(statistics_pass, is_within_limits=is_within_limits))
        except MemoryLimitError as error:
            n_classes, n_columns, n_folds = error.args
            if n_columns > 2 * MAX_FEATURES:  # each feature may have a missing-value indicator
                require_feature_limit(n_columns)
            requested_count = max(executor.worker_count // 2, 1)
            resized_estimate = memory_estimate.resize(n_columns, n_folds)
            executor.limit_workers(get_max_workers(resized_estimate, config, requested_count, n_classes))
            continue
        result = attempt.include_attempt(result) if result else attempt
        if statistics_pass.has_too_many_categories(result.value.sketches):
            statistics_pass = statistics_pass.restrict_categories(result.value.sketches)
        elif result.value.folds:
            return statistics_pass, result
        else:
            raise DataError(NO_ROWS_MESSAGE)


def build_fit_statistics(statistics_pass: StatisticsPass, pass_result: PassResult[AccumulateResult]) -> FitStatistics:
    """Finalize `pass_result`, which must have the single fold 0."""
    result = pass_result.value
    require_feature_values(result, statistics_pass.read_spec)
    statistics, read_spec = finalize_statistics(statistics_pass, result.folds[0], result.sketches)
    return FitStatistics(result.rows, result.missing_counts, statistics, read_spec)


def require_feature_values(result: AccumulateResult, read_spec: ReadSpec) -> None:
    """Reject a feature that is missing in all folds. A feature missing in some folds is constant in their models."""
    observed_weights = [fold.missing_pattern.observed_weights for fold in result.folds.values() if fold.missing_pattern]
    if observed_weights:
        row_space.require_imputable_features(np.sum(observed_weights, axis=0) > 0, read_spec)


def finalize_statistics(
    statistics_pass: StatisticsPass, augmented_statistics: AugmentedStatistics, sketches: Sequence[FrequencySketch]
) -> tuple[Statistics, ReadSpec]:
    """Select the categories from `sketches` and impute missing values. Return the statistics and their `ReadSpec`."""
    categorical_columns = tuple(statistics_pass.select_categories(j, sketch) for j, sketch in enumerate(sketches))
    read_spec = replace(statistics_pass.read_spec, categorical=categorical_columns)
    require_feature_limit(read_spec.n_features + read_spec.n_terms)
    statistics = augmented_statistics.finalize_statistics(
        [column.category_keys.to_pylist() for column in categorical_columns]
    )
    if read_spec.basis:  # The terms were accumulated before the indicators.
        numeric_indices, term_indices, indicator_indices = np.split(
            np.arange(len(statistics.within)), [read_spec.n_numeric, augmented_statistics.n_numeric]
        )
        return select_columns(statistics, np.concatenate([numeric_indices, indicator_indices, term_indices])), read_spec
    if not augmented_statistics.missing_pattern:
        return statistics, read_spec
    category_fractions = compute_weighted_mean(statistics.means[:, augmented_statistics.n_numeric :], statistics.counts)
    fill_values = np.concatenate([augmented_statistics.missing_pattern.fill_values, category_fractions])
    return statistics, replace(read_spec, fill_values=fill_values)


def solve_statistics(
    statistics: SolverStatistics,
    read_spec: ReadSpec,
    settings: FitConfig,
    epsilons: np.ndarray,
    sample_rows: RowSampler,
) -> Solution:
    """Solve `statistics`. `epsilons` has shape (n_numeric,); the indicators are assigned the float64 epsilon."""
    assert read_spec.label
    feature_names = read_spec.feature_schema.feature_names
    indicator_slices = read_spec.feature_schema.indicator_slices
    classes = get_label_values(build_label_array(statistics.labels, read_spec.label.type))
    epsilons = np.append(epsilons, [FLOAT64_EPSILON] * (len(feature_names) - len(epsilons)))
    with limit_blas_threads(with_scipy=len(feature_names) + read_spec.n_terms > SMALL_FEATURE_COUNT):
        return fit_statistics(
            statistics,
            classes,
            settings,
            feature_names,
            epsilons,
            cache(sample_rows),
            indicator_slices,
            read_spec.basis,
        )


def sample_fitted_rows(result: FitStatistics, job: JobPlan, executor: Executor) -> np.ndarray:
    """Return a few hundred fitted rows from each of several tasks, with shape (n_rows, n_features)."""
    tasks = sample_tasks(job.fit_tasks, _MAX_SAMPLED_TASKS)
    read_spec = result.read_spec
    if read_spec.basis:
        read_spec = replace(read_spec, basis=None, fill_values=read_spec.basis.fill_values)
    return np.concatenate(executor.map("rows", partial(read_row_sample, read_spec), tasks))


def solve_fit_statistics(result: FitStatistics, job: JobPlan, config: Config, executor: Executor) -> Solution:
    """Solve the statistics of `result`. Rows are sampled from `job` only if the solver requests them."""
    sample_rows = partial(sample_fitted_rows, result, job, executor)
    return solve_statistics(result.statistics, result.read_spec, config.fit, job.feature_epsilons, sample_rows)


def _solve_or_locate_outliers(result: FitStatistics, job: JobPlan, config: Config, executor: Executor) -> Solution:
    try:
        return solve_fit_statistics(result, job, config, executor)
    except OutlierDominatedError as error:
        extremes = run_uncached_pass(ExtremesPass(result.read_spec, error.column), job.fit_tasks, executor)
        feature_names = get_element_names(result.read_spec.features)
        raise error.add_value_range(feature_names, extremes.minimum, extremes.maximum) from None


def _build_aligned_model(
    solution: Solution, result: FitStatistics, settings: FitConfig, reference: Model | None, positive_index: int | None
) -> Model:
    """Return the model of `solution`, aligned with `reference` if fit.align is set and alignment is possible."""
    read_spec = result.read_spec
    solution = replace(solution, discriminant=orient_discriminant(solution.discriminant, positive_index))
    if settings.extra_components:
        with limit_blas_threads(with_scipy=True):
            solution = append_extra_components(solution, settings.extra_components, read_spec.n_features)
    aligned_discriminant = None
    if settings.align and reference:
        feature_schema = read_spec.feature_schema.select_features(solution.selected_indices)
        encoder = FeatureEncoder(feature_schema, read_spec.basis)
        reference = recode_model(reference, read_spec.class_names)
        aligned_discriminant = align_to_reference(solution, encoder, reference, settings.center)
    if (
        aligned_discriminant
        and positive_index is not None
        and not aligned_discriminant.increases_toward(positive_index)
    ):
        log.warning("fit.align is skipped: the first component of the reference decreases toward input.positive.")
        aligned_discriminant = None
    solution = replace(solution, discriminant=aligned_discriminant or solution.discriminant)
    settings = replace(settings, align=aligned_discriminant is not None)
    model = build_model_from_solution(solution, result.statistics, read_spec, settings)
    return replace(model, positive_index=positive_index)


def build_model_from_solution(
    solution: Solution, statistics: SolverStatistics, read_spec: ReadSpec, settings: FitConfig
) -> Model:
    assert read_spec.label
    label_name = read_spec.label.name
    labels = build_label_array(statistics.labels, read_spec.label.type)
    model = build_model(
        solution,
        settings,
        read_spec.feature_schema,
        label_name,
        labels,
        read_spec.missing,
        read_spec.fill_values,
        read_spec.basis,
    )
    return replace(model, class_names=read_spec.class_names)
