"""Trial fits on the sample of `init`, which adjust the column roles and the fit settings until a fit succeeds."""

from collections.abc import Iterable
from dataclasses import replace

from lda_stage.config import Config
from lda_stage.config.schema import FitConfig, HoldoutConfig
from lda_stage.errors import DataError, format_names
from lda_stage.executor import Executor
from lda_stage.features.categorical import get_indicator_slices
from lda_stage.features.read_spec import ReadSpec
from lda_stage.fisher.duplicates import has_few_distinct_rows
from lda_stage.fisher.rank import UnusableFeatureError
from lda_stage.fisher.row_statistics import SolverStatistics
from lda_stage.init.roles import ColumnRoles
from lda_stage.steps import fit, memory
from lda_stage.steps.accumulate import AccumulateResult, StatisticsPass
from lda_stage.steps.plan import plan_job
from lda_stage.steps.runner import PassResult, run_uncached_pass
from lda_stage.steps.scan import DatasetScan

HOLDOUT_FRACTION = 0.2
_MAX_TRIAL_FEATURES = 2000  # above this limit, the trial fit is too slow and is skipped
_MIN_ROWS_PER_CATEGORY = 5  # on average; with fewer, each category can have a single class by chance


class _UnusableColumnsError(DataError):
    """The columns `names` must be excluded from the features."""

    def __init__(self, names: set[str], reason: str) -> None:
        super().__init__(f"Cannot use {format_names(sorted(names))}: {reason}.")
        self.names = names
        self.reason = reason


class _PerfectSeparationError(DataError):
    """The columns `names` separate a class perfectly, so the fit requires shrinkage."""

    def __init__(self, names: set[str]) -> None:
        super().__init__(f"Cannot fit {format_names(sorted(names))} with fit.shrinkage 0. Set it to auto.")
        self.names = names


def find_valid_settings(
    scan: DatasetScan, config: Config, roles: ColumnRoles, executor: Executor
) -> tuple[ColumnRoles, FitConfig]:
    """Return `roles` and `config.fit`, adjusted so that the sample can be fitted, with a hold-out if possible."""

    def can_evaluate(candidate: FitConfig) -> bool:
        try:
            return _fit_sample(scan, replace(config, fit=candidate), roles, executor)
        except DataError:
            return False

    fit_config = config.fit
    while True:
        _require_features(roles)
        holdout_config = add_holdout(fit_config, roles)
        if can_evaluate(holdout_config):
            return roles, holdout_config
        try:
            _fit_sample(scan, replace(config, fit=fit_config), roles, executor)
        except _UnusableColumnsError as error:
            roles = roles.exclude_columns(error.names, error.reason)
        except _PerfectSeparationError as error:
            roles = replace(roles, separating_columns=tuple(sorted(error.names)))
            fit_config = replace(fit_config, shrinkage="auto")
        except DataError:
            if roles.is_full_sample:
                raise
            return roles, holdout_config  # an error such as too few rows in the sample need not apply to the input
        else:
            # The hold-out may have failed only because it leaves too few rows, for which shrinkage compensates.
            shrinkage_config = replace(holdout_config, shrinkage="auto")
            return roles, shrinkage_config if can_evaluate(shrinkage_config) else fit_config


def apply_roles(config: Config, roles: ColumnRoles) -> Config:
    """Return `config` with the features of `roles`, and with mean imputation."""
    derived_expressions = {column.name: column.sql for column in roles.derived}
    input_config = replace(
        config.input,
        derived=derived_expressions,
        features=roles.features,
        categorical=roles.categorical,
        missing="mean",
    )
    return replace(config, input=input_config)


def _require_features(roles: ColumnRoles) -> None:
    if not roles.features and not roles.categorical:
        reasons = format_names(f"{name}: {reason}" for name, reason in roles.exclusion_reasons.items())
        raise DataError(f"No column can be a feature: {reasons or 'the label is the only column'}.")


def add_holdout(fit_config: FitConfig, roles: ColumnRoles) -> FitConfig:
    """Return `fit_config` with a hold-out, unless that would hash a single categorical feature, which `run` rejects."""
    if not roles.id_column and not roles.features and len(roles.categorical) == 1:
        return fit_config
    return replace(fit_config, holdout=HoldoutConfig(HOLDOUT_FRACTION, roles.id_column))


def _fit_sample(scan: DatasetScan, config: Config, roles: ColumnRoles, executor: Executor) -> bool:
    """Fit the sampled tasks, and return whether the hold-out can measure the accuracy. Raise DataError on failure."""
    config = apply_roles(config, roles)
    plan = plan_job(scan, config, executor, None, writes_parts=False)
    if plan.read_spec.n_features > _MAX_TRIAL_FEATURES:
        return True
    plan = replace(plan, tasks=roles.sampled_tasks)
    estimate = memory.estimate_memory(plan, config, True)

    def run_statistics_pass(statistics_pass: StatisticsPass) -> PassResult[AccumulateResult]:
        return PassResult(run_uncached_pass(statistics_pass, plan.tasks, executor), 0, set())

    read_spec = plan.read_spec
    try:
        first_pass = fit.build_fit_statistics(
            *fit.accumulate_statistics(plan, config, executor, estimate, run_statistics_pass)
        )
        read_spec = first_pass.read_spec
        leaking_names = find_leaking_columns(first_pass.statistics, read_spec)
        if leaking_names and len(leaking_names) < len(roles.features) + len(roles.categorical):
            raise _UnusableColumnsError(
                leaking_names, "each of its values occurs in only one class, so it leaks the label"
            )
        fit.solve_fit_statistics(first_pass, plan, config, executor)
    except UnusableFeatureError as error:
        names = _get_column_names(read_spec, error.columns)
        raise (_UnusableColumnsError(names, error.reason) if error.reason else _PerfectSeparationError(names)) from None
    if not first_pass.rows.held_out:
        return False
    if roles.id_column:
        return True
    return not has_few_distinct_rows(list(fit.sample_fitted_rows(first_pass, plan, executor).T))


def _get_column_names(read_spec: ReadSpec, feature_indices: Iterable[int]) -> set[str]:
    """Return the input columns from which the features at `feature_indices` are derived."""
    column_names = [feature.name for feature in read_spec.features for _ in range(feature.width)]
    column_names += [feature.name for feature in read_spec.categorical for _ in range(feature.n_indicators)]
    return {column_names[index] for index in feature_indices}


def find_leaking_columns(statistics: SolverStatistics, read_spec: ReadSpec) -> set[str]:
    """Return the categorical columns whose values determine the class, because they rename or subdivide the label."""
    leaking_names = set()
    indicator_slices = get_indicator_slices(read_spec.categorical, read_spec.n_numeric)
    for column, indicator_slice in zip(read_spec.categorical, indicator_slices, strict=True):
        n_categories = len(column.values)
        occurs_in_class = statistics.means[:, indicator_slice][:, :n_categories] > 0  # (n_classes, n_categories)
        determines_class = (occurs_in_class.sum(axis=0) == 1).all() and occurs_in_class.any(axis=1).sum() > 1
        if determines_class and statistics.row_counts.sum() >= _MIN_ROWS_PER_CATEGORY * n_categories:
            leaking_names.add(column.name)
    return leaking_names
