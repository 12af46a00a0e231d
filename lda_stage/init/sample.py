"""The bounded in-memory sample on which `init` compares derived features and bases. The sample is read once."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lda_stage.executor import Executor
from lda_stage.features.basis_estimation import BasisSample, get_sample_row_limit, weight_by_class
from lda_stage.features.categorical import CategoricalFeature
from lda_stage.features.hashing import RowHasher, compute_fold_indices
from lda_stage.features.read_spec import ReadSpec
from lda_stage.features.schema import FeatureSchema
from lda_stage.fisher.duplicates import has_few_distinct_rows
from lda_stage.init.roles import ColumnRoles
from lda_stage.steps.basis_sample import SamplePass
from lda_stage.steps.plan import JobPlan
from lda_stage.steps.runner import run_uncached_pass
from lda_stage.tuning.sample import encode_row_keys

FOLD_COUNT = 3
_MIN_ROWS = 200
_MIN_ROWS_PER_CLASS = 20  # on average
_MAX_INPUT_FEATURES = 1100  # above this limit, a comparison is slower than a run


@dataclass(frozen=True)
class TrialSample:
    rows: BasisSample  # weighted to represent the sampled tasks
    labels: list[Any]  # (n_classes,) as stored, sorted
    fold_indices: np.ndarray  # (n_rows,) equal for rows with one id or, without an id, for duplicates
    read_spec: ReadSpec  # whose columns `rows` has
    eps: np.ndarray  # (n_numeric,) the machine epsilon of each numeric feature's stored type

    def select_columns(self, names: set[str]) -> TrialSample:
        """Return the sample of the input or derived columns `names`."""
        features = self.read_spec.features
        is_selected = np.array([column.name in names for column in features for _ in range(column.width)], bool)
        categorical_columns = self.read_spec.categorical
        indices = [index for index, column in enumerate(categorical_columns) if column.name in names]
        categories = tuple(self.rows.categories[index] for index in indices)
        read_spec = replace(
            self.read_spec,
            features=tuple(column for column in features if column.name in names),
            categorical=tuple(categorical_columns[index] for index in indices),
        )
        rows = replace(self.rows, values=self.rows.values[:, is_selected], categories=categories)
        return replace(self, rows=rows, read_spec=read_spec, eps=self.eps[is_selected])

    def has_few_distinct_rows(self) -> bool:
        return has_few_distinct_rows([*self.rows.values.T, *(column.indices for column in self.rows.categories)])


def supports_comparison(roles: ColumnRoles, n_features: float) -> bool:
    """Return whether the row count and the feature count of the input permit a comparison of bases."""
    class_row_counts = roles.sample.classes
    min_row_count = max(_MIN_ROWS, _MIN_ROWS_PER_CLASS * len(class_row_counts))
    return len(class_row_counts) > 1 and class_row_counts.total() >= min_row_count and n_features <= _MAX_INPUT_FEATURES


def read_trial_sample(plan: JobPlan, roles: ColumnRoles, executor: Executor) -> TrialSample | None:
    """Return a sample of the features of `plan`, stratified by class, or None if there are too few rows per class."""
    read_spec = plan.read_spec
    schema = read_spec.feature_schema
    row_limit = get_sample_row_limit(schema)
    if row_limit < _MIN_ROWS_PER_CLASS * len(roles.sample.classes):
        return None
    id_names = [roles.id_column] if roles.id_column else []
    id_columns = tuple(CategoricalFeature(name, plan.scan.schema.get_category_type(name, "")) for name in id_names)
    sample_spec = replace(
        read_spec,
        categorical=read_spec.categorical + id_columns,
        sample_fraction=min(row_limit / min(roles.sample.classes.values()), 1),
    )
    sampled_results = run_uncached_pass(SamplePass(sample_spec, plan.reader), roles.sampled_tasks, executor)
    assert sampled_results
    categories = [encode_row_keys(keys) for keys in sampled_results.category_keys]
    rows = BasisSample(
        sampled_results.values,
        tuple(categories[: len(schema.categorical)]),
        sampled_results.class_indices,
        sampled_results.weights,
    )
    rows = weight_by_class(rows, np.array(list(sampled_results.row_count_by_label.values())))
    row_count = len(rows.weights)
    sample = TrialSample(
        rows,
        list(sampled_results.row_count_by_label),
        np.arange(row_count) % FOLD_COUNT,
        read_spec,
        plan.feature_epsilons,
    )
    if not id_columns and sample.has_few_distinct_rows():
        return sample
    hasher = RowHasher(FeatureSchema((), id_columns) if id_columns else schema)
    hashes = hasher.hash_categories(categories[-1:] if id_columns else categories, row_count)
    hashes = hasher.hash_rows(rows.values[:, :0] if id_columns else rows.values, hashes)
    return replace(sample, fold_indices=compute_fold_indices(hashes, FOLD_COUNT))
