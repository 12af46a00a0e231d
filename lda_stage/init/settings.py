"""The choice of the features and the fit settings that `init` writes."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from lda_stage.config import Config
from lda_stage.config.schema import FitConfig
from lda_stage.errors import DataError
from lda_stage.executor import Executor, limit_blas_threads
from lda_stage.features.positive_class import resolve_positive_index
from lda_stage.fisher.metrics import select_default_metric
from lda_stage.init import timestamps
from lda_stage.init.roles import ColumnRoles, DerivedColumn
from lda_stage.init.sample import TrialSample, read_trial_sample, supports_comparison
from lda_stage.init.trial import HOLDOUT_FRACTION, add_holdout, apply_roles, find_leaking_columns, find_valid_settings
from lda_stage.steps.plan import plan_job
from lda_stage.steps.scan import DatasetScan
from lda_stage.tuning.folds import build_folds, count_classes
from lda_stage.tuning.grid import BASIS_NAMES, BasisName
from lda_stage.tuning.result import Setting, select_best_setting
from lda_stage.tuning.sample import FoldSample
from lda_stage.tuning.scoring import MetricEvaluator, PredictionTotals
from lda_stage.tuning.training import TrainingSet
from lda_stage.tuning.trials import Candidate, TrialResult, TrialRunner

_MIN_ROWS_PER_FEATURE = 4  # with fewer, the config uses shrinkage
# The bases of the comparison are smaller than those of a run, which is faster and underestimates their gain.
_TRIAL_CENTERS = 128
_TRIAL_RAMPS = 256
_TRIAL_KNOT_RANGE = (4, 20)
_MIN_STANDARD_ERRORS = 2  # by which a basis must be better than the linear model, because a basis slows a run
_MAX_RANGE_RATIO = 1000  # of a column's range in the profile to its range in the trial sample
_MAX_RANGE = 1e15  # The float32 columns of a trial could overflow beyond this.


@dataclass(frozen=True)
class Settings:
    roles: ColumnRoles
    fit: FitConfig
    has_compared_bases: bool


def select_settings(scan: DatasetScan, config: Config, roles: ColumnRoles, executor: Executor) -> Settings:
    """Return `roles` with the derived features that help and without unusable columns, and the settings of the fit."""
    n_rows = sum(partition.n_live_rows for partition in scan.partitions)
    n_features = roles.estimate_feature_count(scan.schema)
    has_few_rows = (1 - HOLDOUT_FRACTION) * n_rows < len(roles.sample.classes) + _MIN_ROWS_PER_FEATURE * n_features
    config = replace(config, fit=FitConfig(shrinkage="auto" if has_few_rows else 0.0))
    sample = None
    candidates: list[DerivedColumn] = []
    if supports_comparison(roles, n_features):
        candidates = timestamps.list_candidates(scan.schema, roles, config.input)
        sample = _read_sample(scan, config, roles.add_derived_columns(candidates), executor)
    if sample is None:
        return Settings(*find_valid_settings(scan, config, roles, executor), has_compared_bases=False)

    # A sample without a problem saves the trial fits that read rows. They confirm a problem, which may be chance.
    if 2 * len(sample.fold_indices) < roles.sample.n_rows and not has_few_rows and _covers_ranges(sample, roles):
        extended_roles = _add_helpful_columns(sample, roles, candidates)
        selected_sample = sample.select_columns(extended_roles.column_names)
        can_hold_out = extended_roles.column_names and (roles.id_column or not selected_sample.has_few_distinct_rows())
        if can_hold_out and (basis := _select_basis(selected_sample, config, executor)):
            return Settings(extended_roles, replace(add_holdout(config.fit, extended_roles), basis=basis), True)

    fit_config = config.fit
    if roles.column_names:
        roles, fit_config = find_valid_settings(scan, config, roles, executor)
    roles = _add_helpful_columns(sample, roles, candidates)
    if roles.derived or not roles.column_names:
        config = replace(config, fit=replace(fit_config, holdout=None))
        roles, fit_config = find_valid_settings(scan, config, roles, executor)
    basis = _select_basis(sample.select_columns(roles.column_names), replace(config, fit=fit_config), executor)
    return Settings(roles, replace(fit_config, basis=basis or "linear"), has_compared_bases=basis is not None)


def _read_sample(scan: DatasetScan, config: Config, roles: ColumnRoles, executor: Executor) -> TrialSample | None:
    """Return the trial sample, or None if there is none. `find_valid_settings` reports an error in the input."""
    with suppress(DataError):
        if roles.column_names:
            plan = plan_job(scan, apply_roles(config, roles), executor, None, writes_parts=False)
            return read_trial_sample(plan, roles, executor)
    return None


@np.errstate(over="ignore", invalid="ignore")
def _covers_ranges(sample: TrialSample, roles: ColumnRoles) -> bool:
    """Return whether the scalar features have no outliers, inside or outside `sample`, that could fail a fit."""
    column_index = 0
    for column in sample.read_spec.features:
        if column.length is None and (profile := roles.sample.columns.get(column.name)):
            values = sample.rows.values[:, column_index]
            values = values[np.isfinite(values)]
            profile_range = profile.maximum - profile.minimum
            if not len(values) or not profile_range <= _MAX_RANGE_RATIO * min(np.ptp(values), _MAX_RANGE):
                return False
        column_index += column.width
    return True


def _add_helpful_columns(sample: TrialSample, roles: ColumnRoles, candidates: list[DerivedColumn]) -> ColumnRoles:
    with limit_blas_threads(with_scipy=True):
        return roles.add_derived_columns(timestamps.select_candidates(sample, roles, candidates))


def _select_basis(sample: TrialSample, config: Config, executor: Executor) -> BasisName | None:
    """Return the basis that wins on the first fold.

    Return None if the linear model cannot be fitted on the other folds, or if a column leaks the label.
    """
    rows = sample.rows
    is_tested = sample.fold_indices == 0
    tested_classes = rows.class_indices[is_tested]
    if len(np.unique(tested_classes)) < 2:
        return None
    folds = build_folds({0: count_classes(sample.labels, rows.class_indices, rows.weights)}, sample.read_spec)
    metric = select_default_metric(folds.class_weights)
    n_classes = len(sample.labels)
    positive_index = resolve_positive_index(None, folds.class_weights)
    evaluator = MetricEvaluator(metric, n_classes, positive_index, tested_classes, rows.weights[is_tested])
    knot_count = int(np.clip(_TRIAL_RAMPS // max(len(sample.read_spec.features), 1), *_TRIAL_KNOT_RANGE))
    runner = TrialRunner(
        config=replace(config, fit=replace(config.fit, knots=knot_count, centers=_TRIAL_CENTERS)),
        read_spec=sample.read_spec,
        eps=sample.eps,
        folds=folds,
        priors=None,
        sample=FoldSample(rows, sample.fold_indices, np.zeros(len(is_tested), np.uint64)),
        evaluator=evaluator,
        component_counts=[n_classes - 1],
    )
    training_sets = runner.summarize_fold(is_tested, set(BASIS_NAMES), None)
    linear_set = training_sets["linear"]
    if not isinstance(linear_set, TrainingSet) or find_leaking_columns(linear_set.statistics, linear_set.read_spec):
        return None
    candidates = [Candidate(basis, config.fit.shrinkage) for basis in BASIS_NAMES]
    results = runner.run_fold(is_tested, candidates, training_sets, executor)
    totals = {
        candidate.basis: result.totals for candidate, result in results.items() if isinstance(result, TrialResult)
    }
    return _compare_bases(totals, evaluator) if "linear" in totals else None


def _compare_bases(totals: dict[BasisName, PredictionTotals], evaluator: MetricEvaluator) -> BasisName:
    """Return the basis that `tune` would select if its score is significantly above linear's, otherwise linear.

    A rare class makes the metric of `evaluator` noisy, so accuracy selects among the bases that are no worse by that
    metric.
    """
    bases = list(totals)
    for metric in dict.fromkeys([evaluator.metric, "accuracy"]):
        estimates = {basis: replace(evaluator, metric=metric).estimate_metric([totals[basis]]) for basis in bases}
        scores = {basis: float(estimate.scores[0]) for basis, estimate in estimates.items()}
        errors = {basis: float(estimate.standard_errors[0]) for basis, estimate in estimates.items()}
        if max(scores.values()) > scores["linear"] + _MIN_STANDARD_ERRORS * errors["linear"]:
            settings = [
                Setting(0, 1, standard_error=errors[basis], score=scores[basis], basis=basis) for basis in bases
            ]
            return select_best_setting(settings, metric).basis
        bases = [basis for basis in bases if scores[basis] >= scores["linear"] - errors["linear"]]
    return "linear"
