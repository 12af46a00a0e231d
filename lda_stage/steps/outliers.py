"""The reads that run only if the solver suspects outliers: a sample of rows, and the locations of extreme values."""

from dataclasses import dataclass
from math import inf

import numpy as np

from lda_stage.dataset.tasks import Task
from lda_stage.executor import TaskContext
from lda_stage.features.batches import read_batches
from lda_stage.features.categorical import append_indicators
from lda_stage.features.labels import LabelEncoder
from lda_stage.features.read_spec import ReadSpec
from lda_stage.fisher.rank import RANK_SAMPLE_ROWS
from lda_stage.steps.runner import Pass


def read_row_sample(read_spec: ReadSpec, task: Task) -> np.ndarray:
    """Return fitted rows from the first block of `task` that contains fitted rows, with shape (n_rows, n_features)."""
    assert read_spec.label
    for batch in read_batches(task, read_spec, LabelEncoder(read_spec.label), TaskContext()):
        for row_slice, x in batch.iterate_blocks():
            rows = np.flatnonzero(batch.is_fitted[row_slice])
            if len(rows):
                rows = rows[:: len(rows) // RANK_SAMPLE_ROWS + 1]
                return append_indicators(x[rows], batch.categories, read_spec.categorical, row_slice.start + rows)
    return np.empty((0, read_spec.n_features))


@dataclass(frozen=True)
class Extremes:
    """The minimum and the maximum of one feature, each with its file and row."""

    minimum: tuple[float, str] = inf, ""
    maximum: tuple[float, str] = -inf, ""


@dataclass(frozen=True)
class ExtremesPass(Pass[Extremes]):
    read_spec: ReadSpec
    feature_index: int

    title = "outliers"
    result_type = Extremes

    def process_task(self, task: Task, context: TaskContext) -> Extremes:
        assert self.read_spec.label
        extremes = Extremes()
        for batch in read_batches(task, self.read_spec, LabelEncoder(self.read_spec.label), context):
            rows = np.flatnonzero(batch.is_fitted)
            if not len(rows):
                continue
            values = np.concatenate([x[:, self.feature_index].copy() for _, x in batch.iterate_blocks()])[rows]
            minimum = float(values.min()), batch.rows.format_row_location(rows[values.argmin()])
            maximum = float(values.max()), batch.rows.format_row_location(rows[values.argmax()])
            extremes = self.merge(extremes, Extremes(minimum, maximum))
        return extremes

    def merge(self, left: Extremes, right: Extremes) -> Extremes:
        return Extremes(min(left.minimum, right.minimum), max(left.maximum, right.maximum))
