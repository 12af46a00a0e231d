"""The choice between the dense solver and the row-space solver, before pass 1."""

from collections.abc import Sequence
from dataclasses import replace

from lda_stage.config.schema import FitConfig
from lda_stage.dataset.tasks import Task
from lda_stage.errors import ConfigError
from lda_stage.executor import TaskContext
from lda_stage.features.basis_estimation import count_max_terms
from lda_stage.features.batches import read_batches
from lda_stage.features.labels import LabelEncoder
from lda_stage.features.read_spec import ReadSpec
from lda_stage.fisher.row_statistics import MIN_ROW_SPACE_FEATURES
from lda_stage.fitting import MAX_FEATURES, require_feature_limit
from lda_stage.model import Model


def estimate_term_count(tasks: Sequence[Task], read_spec: ReadSpec, settings: FitConfig) -> int:
    """Return an upper bound on the terms of a basis that is estimated from `tasks`."""
    row_count = sum(task.n_live_rows for task in tasks if task.fit_where)
    return count_max_terms(read_spec.feature_schema, settings.basis, settings.knots, settings.centers, row_count)


def count_row_space_rows(
    tasks: Sequence[Task], read_spec: ReadSpec, settings: FitConfig, model: Model | None
) -> int | None:
    """Return an upper bound on the row count of the row-space solver, or None if the job requires dense statistics.

    With a `model`, nothing is fitted. Raise DataError if neither solver supports the number of features.
    """
    n_features = read_spec.n_features
    if settings.basis != "linear" and not model:
        n_features += estimate_term_count(tasks, read_spec, settings)
        if n_features > MAX_FEATURES:
            raise ConfigError(
                f"fit.basis: {settings.basis} produces up to {n_features:,} features, and the limit is "
                f"{MAX_FEATURES:,}. Lower fit.knots or fit.centers, list fewer features, or set fit.basis to linear."
            )
        return None
    if n_features < MIN_ROW_SPACE_FEATURES:
        return None
    if model:
        return None if model.scatter.is_dense else 0
    require_feature_limit(n_features, uses_row_space=True)
    fit_tasks = [task for task in tasks if task.fit_where]
    row_count = sum(task.n_live_rows for task in fit_tasks)
    has_row_predicates = any(task.where is not True or task.fit_where is not True for task in fit_tasks)
    if row_count >= n_features and (has_row_predicates or n_features > MAX_FEATURES):
        row_count = _count_fitted_rows(fit_tasks, read_spec, n_features)
    if row_count < n_features:
        return row_count
    require_feature_limit(n_features)
    return None


def _count_fitted_rows(tasks: Sequence[Task], read_spec: ReadSpec, max_count: int) -> int:
    """Return an upper bound on the fitted rows without reading the features. Reading stops at `max_count` rows."""
    assert read_spec.label
    count_spec = replace(
        read_spec,
        features=(),
        categorical=(),
        holdout=read_spec.holdout if read_spec.id_column else None,
        missing="error",
    )
    row_count = 0
    for task in tasks:
        for batch in read_batches(task, count_spec, LabelEncoder(read_spec.label), TaskContext(), n_scores=1):
            row_count += batch.row_counts.fitted
            if row_count >= max_count:
                return row_count
    return row_count
