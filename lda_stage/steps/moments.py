"""The pass that explains score drift: it computes the mean and variance of each feature over all scored rows."""

from dataclasses import dataclass

import numpy as np

from lda_stage.dataset.tasks import Task
from lda_stage.executor import TaskContext
from lda_stage.features.batches import read_batches
from lda_stage.features.read_spec import ReadSpec
from lda_stage.fisher.moments import Moments
from lda_stage.steps.runner import Pass


@dataclass(frozen=True)
class MomentsPass(Pass[Moments]):
    read_spec: ReadSpec

    title = "features"
    result_type = Moments

    def process_task(self, task: Task, context: TaskContext) -> Moments:
        task_moments = Moments.create_empty(self.read_spec.n_features)
        for batch in read_batches(task, self.read_spec, None, context):
            weights = batch.get_score_weights()
            numeric_moments = Moments.create_empty(self.read_spec.n_numeric)
            for row_slice, x in batch.iterate_blocks():
                numeric_moments += Moments.from_rows(x, None if weights is None else weights[row_slice])
            if not numeric_moments.weight:
                continue
            indicator_weights = []
            for categories, column in zip(batch.categories, self.read_spec.categorical, strict=True):
                category_weights = np.bincount(categories.get_category_indices(column), weights, len(column.values) + 1)
                indicator_weights.append(category_weights.take(column.indicator_indices))
            fractions = np.concatenate([[], *indicator_weights]) / numeric_moments.weight
            means = np.append(numeric_moments.means, fractions)
            variances = np.append(numeric_moments.variances, np.abs(fractions * (1 - fractions)))
            task_moments += Moments(numeric_moments.weight, means, variances)
        return task_moments

    def merge(self, left: Moments, right: Moments) -> Moments:
        return left + right
