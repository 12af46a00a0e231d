"""The passes of `init`, which compute summary statistics of each column."""

from collections import Counter
from dataclasses import dataclass, replace
from math import inf

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lda_stage.arrow import types
from lda_stage.dataset.rows import RowBatch
from lda_stage.dataset.tasks import Task
from lda_stage.errors import DataError
from lda_stage.executor import TaskContext
from lda_stage.features.arrays import combine_chunks, get_vector_lengths, to_float_array
from lda_stage.features.batches import encode_category_column, get_batch_row_count
from lda_stage.features.categorical import NULL_KEY, CategoricalFeature
from lda_stage.features.frequency_sketch import FrequencySketch
from lda_stage.features.labels import NO_LABEL, LabelEncoder
from lda_stage.features.read_spec import KeyColumn
from lda_stage.parquet.reader import ParquetReader
from lda_stage.steps.runner import Pass

type TasksByContent = dict[tuple[str, object], Task]  # by ("class", label) or ("column", name)

_EMPTY_SKETCH = FrequencySketch()  # shared, because creating an instance per column is slow


@dataclass(frozen=True)
class ColumnProfile:
    missing_count: int = 0  # rows whose value is null, non-finite or an empty vector
    minimum: float = inf  # of the values, or of the lengths in a vector column
    maximum: float = -inf
    sketch: FrequencySketch = _EMPTY_SKETCH  # of non-null values; empty unless counted
    is_unreadable: bool = False  # the values cannot be encoded as categories
    # Rows whose value exceeds the previous row's, or -inf unless every batch has strictly increasing integers.
    increase_count: float = 0

    @property
    def distinct_count(self) -> float:
        """The number of distinct counted values, or infinity if the sketch overflowed."""
        return inf if self.sketch.max_error else len(self.sketch.weights)

    def __add__(self, other: ColumnProfile) -> ColumnProfile:
        return ColumnProfile(
            missing_count=self.missing_count + other.missing_count,
            minimum=min(self.minimum, other.minimum),
            maximum=max(self.maximum, other.maximum),
            sketch=(self.sketch + other.sketch).prune() if other.sketch.total_weight else self.sketch,
            is_unreadable=self.is_unreadable or other.is_unreadable,
            increase_count=self.increase_count + other.increase_count,
        )


@dataclass(frozen=True)
class SampleProfile:
    n_rows: int
    classes: Counter[object]  # the row count of each stored label
    columns: dict[str, ColumnProfile]


@dataclass(frozen=True)
class ProfilePass(Pass[SampleProfile]):
    label: KeyColumn
    numeric_names: tuple[str, ...]  # the scalar and vector columns whose range is measured
    counted_columns: tuple[CategoricalFeature, ...]  # the columns whose distinct values are counted

    title = "sample"
    result_type = SampleProfile

    def process_task(self, task: Task, context: TaskContext) -> SampleProfile:
        names = [*self.numeric_names, *(column.name for column in self.counted_columns)]
        label_encoder = LabelEncoder(self.label)
        task_profile = SampleProfile(0, Counter(), dict.fromkeys(names, ColumnProfile()))
        code_counts = Counter[int]()
        for rows in ParquetReader().read_task(task, [self.label.name, *names], get_batch_row_count(len(names) + 1)):
            codes = rows.convert_column(self.label.name, lambda column: label_encoder.encode(combine_chunks(column)))
            code_counts.update(dict(enumerate(np.bincount(codes[codes != NO_LABEL]).tolist())))
            task_profile = self.merge(task_profile, self._profile_batch(rows))
        classes = Counter({label: code_counts[code] for code, label in enumerate(label_encoder.labels)})
        return replace(task_profile, classes=+classes)

    def _profile_batch(self, rows: RowBatch) -> SampleProfile:
        profiles = {name: _profile_numeric_column(combine_chunks(rows.table[name])) for name in self.numeric_names}
        for column in self.counted_columns:
            category_profile = _profile_categorical_column(rows, column)
            if column.name in profiles:
                profiles[column.name] = replace(profiles[column.name], sketch=category_profile.sketch)
            else:
                profiles[column.name] = category_profile
        return SampleProfile(len(rows), Counter(), profiles)

    def merge(self, left: SampleProfile, right: SampleProfile) -> SampleProfile:
        columns = {name: profile + right.columns[name] for name, profile in left.columns.items()}
        return SampleProfile(left.n_rows + right.n_rows, left.classes + right.classes, columns)


@dataclass(frozen=True)
class LocatePass(Pass[TasksByContent]):
    """Find the first task with each class that is not in `known_classes`, and with a value in each profiled column."""

    profile_pass: ProfilePass
    known_classes: frozenset[object]

    title = "classes"
    result_type = dict

    def process_task(self, task: Task, context: TaskContext) -> TasksByContent:
        sample = self.profile_pass.process_task(task, context)
        tasks: TasksByContent = {("class", label): task for label in sample.classes.keys() - self.known_classes}
        populated_names = [name for name, profile in sample.columns.items() if profile.missing_count < sample.n_rows]
        return tasks | {("column", name): task for name in populated_names}

    def merge(self, left: TasksByContent, right: TasksByContent) -> TasksByContent:
        return right | left


def _profile_numeric_column(column: pa.Array) -> ColumnProfile:
    """Return the profile of the values of a scalar `column`, or of the lengths of a vector `column`."""
    if types.is_numeric(column.type):
        values = to_float_array(column)
        is_valid = np.isfinite(values)
    else:
        values = get_vector_lengths(column)
        is_valid = values > 0
    valid_values = values[is_valid]
    if types.is_vector(column.type):  # a vector with a non-finite element counts as missing
        list_column = column.field("values") if types.is_spark_vector(column.type) else column
        element_rows = np.arange(len(list_column)).repeat(get_vector_lengths(list_column).clip(0))
        is_valid[element_rows[~np.isfinite(to_float_array(list_column.flatten()))]] = False
    is_increasing = pa.types.is_integer(column.type) and bool((values[1:] > values[:-1]).all())
    return ColumnProfile(
        missing_count=len(values) - int(is_valid.sum()),
        minimum=float(valid_values.min()) if len(valid_values) else inf,
        maximum=float(valid_values.max()) if len(valid_values) else -inf,
        increase_count=len(values) - 1 if is_increasing else -inf,
    )


def _profile_categorical_column(rows: RowBatch, column: CategoricalFeature) -> ColumnProfile:
    try:
        categories = encode_category_column(rows, column)
    except DataError:
        return ColumnProfile(is_unreadable=True)
    counts = np.bincount(categories.indices, minlength=len(categories.category_keys))
    is_null = pc.equal(categories.category_keys, NULL_KEY).to_numpy(zero_copy_only=False)
    sketch, _ = FrequencySketch().add_counts(categories.category_keys, np.where(is_null, 0, counts))
    return ColumnProfile(missing_count=int(counts[is_null].sum()), sketch=sketch)
