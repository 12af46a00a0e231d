"""Assignment of each column to a role, by its type and a sample: numeric feature, categorical feature or excluded."""

import re
from dataclasses import dataclass, replace

from lda_stage.arrow import types
from lda_stage.config.schema import InputConfig
from lda_stage.dataset.tasks import Task, plan_tasks, sample_tasks
from lda_stage.executor import Executor
from lda_stage.features.categorical import CategoricalFeature
from lda_stage.init import exclusions
from lda_stage.init.profile import ColumnProfile, LocatePass, ProfilePass, SampleProfile
from lda_stage.schema.dataset_schema import DatasetSchema
from lda_stage.steps.memory import MAX_CLASSES
from lda_stage.steps.plan import resolve_key_column
from lda_stage.steps.runner import run_uncached_pass
from lda_stage.steps.scan import DatasetScan

# A column with such a name is an id only if its values are unique.
_SERIAL_NUMBER_NAME = re.compile(r"(?i:(^|[\W_])(no|nr|num|number|code)$)|[a-z](No|Number|Code)$")
_MAX_SAMPLED_VALUES = 1 << 26  # rows times columns; exceeded if _MIN_SAMPLED_TASKS tasks have more
_MIN_SAMPLED_TASKS = 16
_MAX_SAMPLED_TASKS = 512
_ASSUMED_VECTOR_LENGTH = 500  # the actual lengths are known only after profiling


@dataclass(frozen=True)
class DerivedColumn:
    name: str
    sql: str
    sources: tuple[str, ...]
    min_category_count: int  # the distinct values that a sample must have; 0 for a numeric feature

    @property
    def is_categorical(self) -> bool:
        return self.min_category_count > 0


@dataclass(frozen=True)
class ColumnRoles:
    features: tuple[str, ...]
    categorical: tuple[str, ...]
    exclusion_reasons: dict[str, str]  # by column name
    id_column: str | None  # for fit.holdout.by
    sample: SampleProfile
    sampled_tasks: list[Task]
    is_full_sample: bool  # the sample contains every row of the input
    separating_columns: tuple[str, ...] = ()  # together they separate a class perfectly, which may be label leakage
    derived: tuple[DerivedColumn, ...] = ()  # Each is also in `features` or `categorical`, and has no profile.

    @property
    def column_names(self) -> set[str]:
        return {*self.features, *self.categorical}

    @property
    def may_have_missing_values(self) -> bool:
        profiles = self.sample.columns
        has_missing_values = any(name not in profiles or profiles[name].missing_count for name in self.features)
        return has_missing_values or not self.is_full_sample

    def estimate_feature_count(self, schema: DatasetSchema) -> float:
        """Return the approximate number of features after vectors and categorical columns are expanded."""
        profiles = self.sample.columns
        numeric_count = sum(profiles[name].minimum if schema.is_vector(name, "") else 1 for name in self.features)
        category_counts = (len(profiles[name].sketch.weights) for name in self.categorical)
        return numeric_count + sum(min(count, InputConfig.max_categories) for count in category_counts)

    def add_derived_columns(self, columns: list[DerivedColumn]) -> ColumnRoles:
        return replace(
            self,
            features=self.features + tuple(column.name for column in columns if not column.is_categorical),
            categorical=self.categorical + tuple(column.name for column in columns if column.is_categorical),
            derived=self.derived + tuple(columns),
        )

    def exclude_columns(self, names: set[str], reason: str) -> ColumnRoles:
        return replace(
            self,
            features=tuple(name for name in self.features if name not in names),
            categorical=tuple(name for name in self.categorical if name not in names),
            derived=tuple(column for column in self.derived if column.name not in names),
            exclusion_reasons=self.exclusion_reasons | dict.fromkeys(sorted(names), reason),
        )


def assign_roles(scan: DatasetScan, label: str, executor: Executor) -> ColumnRoles:
    """Profile a sample of the input, and return the role of every column and struct field other than `label`."""
    schema = scan.schema
    schema.require_column(label, "--label")
    struct_names = {schema.get_field_path(name)[0] for name in schema.fields}
    names = [name for name in (*schema.names, *schema.fields) if name != label and name not in struct_names]
    reasons = {name: exclusions.find_type_exclusion(schema, name) for name in names}
    candidate_names = [name for name in names if not reasons[name]]
    numeric_names = dict.fromkeys(name for name in candidate_names if _has_numeric_values(schema, name))
    vector_names = {name for name in numeric_names if schema.is_vector(name, "")}
    id_names = [name for name in candidate_names if name not in vector_names and _is_id_name(name)]
    counted_columns = tuple(
        CategoricalFeature(name, schema.get_category_type(name, ""))
        for name in candidate_names
        if name not in numeric_names or name in id_names
    )

    row_width = len(candidate_names) + 1 + _ASSUMED_VECTOR_LENGTH * len(vector_names)
    profile_pass = ProfilePass(resolve_key_column(schema, label, "input.label"), tuple(numeric_names), counted_columns)
    sample, sampled_tasks = _profile_sample(profile_pass, plan_tasks(scan.partitions, row_width), row_width, executor)
    is_full_sample = sample.n_rows == sum(partition.n_live_rows for partition in scan.partitions)

    flag_names = set()  # numeric or not, these become categorical features
    for name, profile in sample.columns.items():
        is_numeric = name in numeric_names
        if profile.missing_count == sample.n_rows:
            reasons[name] = exclusions.NO_VALUES_REASON
        elif name in vector_names:
            reasons[name] = exclusions.find_vector_exclusion(profile)
        elif is_numeric:
            reasons[name] = exclusions.find_numeric_exclusion(name, profile, sample.n_rows)
        else:
            reasons[name] = exclusions.find_string_exclusion(name, profile)
        has_one_value = profile.minimum == profile.maximum if is_numeric else profile.distinct_count == 1
        if reasons[name] or name in vector_names or not (is_full_sample and has_one_value):
            continue
        if not profile.missing_count:
            reasons[name] = "it is constant"
        elif is_numeric and profile.minimum % 1 != 0:
            reasons[name] = "it is constant where it is not null"
        else:
            flag_names.add(name)  # such as true or null, which mean imputation would make constant

    usable_names = [name for name in candidate_names if not reasons[name]]
    return ColumnRoles(
        features=tuple(name for name in usable_names if name in numeric_names and name not in flag_names),
        categorical=tuple(name for name in usable_names if name not in numeric_names or name in flag_names),
        exclusion_reasons={name: reason for name, reason in reasons.items() if reason},
        id_column=_select_id_column([name for name in id_names if reasons[name]], sample),
        sample=sample,
        sampled_tasks=sampled_tasks,
        is_full_sample=is_full_sample,
    )


def _has_numeric_values(schema: DatasetSchema, name: str) -> bool:
    return not any(map(types.is_string_or_binary, schema.get_types(name)))


def _is_id_name(name: str) -> bool:
    return bool(exclusions.ID_NAME.search(name) or _SERIAL_NUMBER_NAME.search(name))


def _profile_sample(
    profile_pass: ProfilePass, all_tasks: list[Task], row_width: int, executor: Executor
) -> tuple[SampleProfile, list[Task]]:
    """Profile evenly spaced tasks of `all_tasks`. Return the profile and the sampled tasks.

    The other tasks are searched for classes that the sample does not contain and for values of columns that are empty
    in the sample, reading only those columns and the label. One task for each such class or column is added to the
    sample.
    """
    value_count = sum(task.n_rows for task in all_tasks) * row_width
    task_count = max(_MAX_SAMPLED_VALUES * len(all_tasks) // value_count, _MIN_SAMPLED_TASKS)
    sampled_tasks = sample_tasks(all_tasks, min(task_count, _MAX_SAMPLED_TASKS))
    sample = run_uncached_pass(profile_pass, sampled_tasks, executor)
    if len(sampled_tasks) == len(all_tasks) or len(sample.classes) > MAX_CLASSES:
        return sample, sampled_tasks

    sampled_ids = set(map(_get_task_id, sampled_tasks))
    other_tasks = [task for task in all_tasks if _get_task_id(task) not in sampled_ids]
    empty_names = {name for name, profile in sample.columns.items() if profile.missing_count == sample.n_rows}
    empty_columns_pass = replace(
        profile_pass,
        numeric_names=tuple(name for name in profile_pass.numeric_names if name in empty_names),
        counted_columns=tuple(column for column in profile_pass.counted_columns if column.name in empty_names),
    )
    located_tasks = run_uncached_pass(LocatePass(empty_columns_pass, frozenset(sample.classes)), other_tasks, executor)
    added_ids = set(map(_get_task_id, located_tasks.values()))
    added_tasks = [task for task in other_tasks if _get_task_id(task) in added_ids]
    if added_tasks:
        sample = profile_pass.merge(sample, run_uncached_pass(profile_pass, added_tasks, executor))
    return sample, sampled_tasks + added_tasks


def _get_task_id(task: Task) -> tuple[str, int]:
    return task.partition.directory, task.index


def _select_id_column(id_names: list[str], sample: SampleProfile) -> str | None:
    """Return the column of `id_names` that best defines a hold-out, or None if none is suitable."""
    suitable_names = [
        name
        for name in id_names
        if not exclusions.ROW_INDEX_NAME.search(name) and _has_balanced_groups(sample.columns[name], sample.n_rows)
    ]
    # The id with the fewest distinct values keeps the most related rows together.
    return min(suitable_names, key=lambda name: sample.columns[name].distinct_count, default=None)


def _has_balanced_groups(profile: ColumnProfile, n_rows: int) -> bool:
    """Return whether a column has no nulls, enough distinct values, and no value in over 4% of `n_rows`."""
    largest_group = profile.sketch.weights.max(initial=0)
    return (
        profile.sketch.total_weight == n_rows
        and profile.distinct_count >= exclusions.MIN_DISTINCT_IDS
        and largest_group * exclusions.MIN_DISTINCT_IDS <= 4 * n_rows
    )
