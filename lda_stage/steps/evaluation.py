"""The evaluation of scores during pass 2: confusion counts, metric sums, and a sample of rows for the report."""

import math
from dataclasses import dataclass, replace

import numpy as np

from lda_stage.dataset.tasks import Task
from lda_stage.features.batches import Batch
from lda_stage.features.positive_class import resolve_positive_index
from lda_stage.features.scoring import Scorer
from lda_stage.fisher.confusion import ConfusionCounter, ConfusionCounts
from lda_stage.fisher.discriminant import Discriminant
from lda_stage.fisher.metric_sums import MetricAccumulator, MetricSums
from lda_stage.fisher.sample import RowSample, compute_priority_thresholds, merge_samples, select_lowest_priorities

# Classifying the fitted rows may take the larger of two budgets of multiplications: in total, or on average per row.
_MAX_TOTAL_MULTIPLICATIONS = 1 << 30
_MAX_ROW_MULTIPLICATIONS = 2048
_INITIAL_SAMPLE_ROWS = 1 << 15  # They are sampled first, which lowers the priority thresholds for the other rows.


@dataclass(frozen=True)
class EvaluationSpec:
    scorer: Scorer
    class_counts: np.ndarray  # (n_classes,) of the fitted rows
    positive_index: int | None  # that of the model
    sample_quotas: np.ndarray  # (n_classes,) rows of each class in the sample
    fitted_fraction: float  # the fraction of fitted rows that are classified; all held-out rows are
    plot_column_names: tuple[str, ...]  # the columns of the sample that follow the scores
    plot_projection: np.ndarray  # (n_numeric, n_plot_columns); the plot columns are x @ plot_projection
    plot_lookups: tuple[np.ndarray, ...]  # for each categorical column, what each category adds to the plot columns

    @property
    def discriminant(self) -> Discriminant:
        return self.scorer.discriminant

    @property
    def n_sampled_components(self) -> int:
        return min(self.discriminant.n_components, 2)


@dataclass(frozen=True)
class EvaluationResult:
    fitted: ConfusionCounts
    held_out: ConfusionCounts
    fitted_sums: MetricSums
    held_out_sums: MetricSums
    sample: RowSample
    fitted_fraction: float  # the fraction of fitted rows that `fitted` counts
    plot_column_names: tuple[str, ...]  # the columns of `sample` that follow the scores


def compute_classified_fraction(discriminant: Discriminant, n_rows: int, fitted_weight: float) -> float:
    """Return the fraction of fitted rows to classify.

    With thousands of classes, classifying all rows would dominate the run time.

    A change of the fraction invalidates every cached part. Therefore `n_rows` is rounded to `fitted_weight` times a
    power of 32, and counts as `fitted_weight` from half of it to 16 times it.
    """
    row_multiplications = discriminant.centroids.size
    rounded_row_count = fitted_weight * 32.0 ** math.floor(math.log(2 * n_rows / fitted_weight, 32))
    total_multiplications = row_multiplications * rounded_row_count
    return min(
        1.0, max(_MAX_ROW_MULTIPLICATIONS / row_multiplications, _MAX_TOTAL_MULTIPLICATIONS / total_multiplications)
    )


@dataclass(frozen=True)
class Predictions:
    """The classification of a block of rows. All arrays are (n_rows,)."""

    codes: np.ndarray
    inverse_probabilities: np.ndarray  # of the actual classes; undefined for an unlabelled row
    probabilities: np.ndarray | None  # of `codes`


def classify_rows(
    discriminant: Discriminant, scores: np.ndarray, actual_codes: np.ndarray, with_probabilities: bool = False
) -> Predictions:
    inverse_probabilities = np.empty(len(scores), np.float32)
    probabilities = np.empty(len(scores)) if with_probabilities else None
    codes = discriminant.classify(scores, probabilities, actual_codes, inverse_probabilities)
    return Predictions(codes, inverse_probabilities, probabilities)


class Evaluator:
    """The accumulator of the `EvaluationResult` of one task. `is_grouped` is whether fit.holdout.by is set."""

    def __init__(self, spec: EvaluationSpec, task: Task, is_grouped: bool) -> None:
        self._spec = spec
        self._is_grouped = is_grouped
        self._positive_index = resolve_positive_index(spec.positive_index, spec.class_counts)
        self._fitted_sums = MetricAccumulator(len(spec.class_counts), self._positive_index)
        self._held_out_sums = MetricAccumulator(len(spec.class_counts), self._positive_index)
        self._counter = ConfusionCounter(spec.class_counts)
        n_columns = spec.n_sampled_components + spec.plot_projection.shape[1]
        self._sample = RowSample(np.zeros(0, np.int32), np.zeros(0, np.float32), np.zeros((0, n_columns)))
        self._rng = np.random.default_rng(task.seed)

    def add_batch(
        self, batch: Batch, scores: np.ndarray, predictions: Predictions | None, plot_values: np.ndarray
    ) -> None:
        """Evaluate `batch`. The arrays have one row for each of its rows; `predictions` are computed if None."""
        priorities = self._rng.random(len(batch.rows), np.float32)
        self._count_predictions(batch, scores, predictions, priorities)
        offset = 0
        if not len(self._sample.groups) and len(priorities) > 2 * _INITIAL_SAMPLE_ROWS:
            self._update_sample(batch, scores, plot_values, priorities[:_INITIAL_SAMPLE_ROWS], offset)
            offset = _INITIAL_SAMPLE_ROWS
        self._update_sample(batch, scores, plot_values, priorities, offset)

    def _count_predictions(
        self, batch: Batch, scores: np.ndarray, predictions: Predictions | None, priorities: np.ndarray
    ) -> None:
        is_counted = batch.is_counted
        is_held_out = batch.is_held_out if batch.is_held_out.any() else None
        if self._spec.fitted_fraction < 1:
            is_sampled = priorities < self._spec.fitted_fraction
            is_counted = is_counted & (is_sampled if is_held_out is None else is_sampled | is_held_out)
        rows = slice(None) if is_counted.all() else np.flatnonzero(is_counted)
        scores = scores[rows]
        actual_codes = batch.class_codes[rows]
        weights = _select_rows(batch.weights, rows)
        is_held_out = _select_rows(is_held_out, rows)
        if predictions is None:
            predictions = classify_rows(self._spec.discriminant, scores, actual_codes)
        else:
            predictions = Predictions(predictions.codes[rows], predictions.inverse_probabilities[rows], None)
        self._counter.add(actual_codes, predictions.codes, is_held_out, weights)

        ranking_scores = self._compute_ranking_scores(scores)

        def add_split(sums: MetricAccumulator, split_rows: np.ndarray | slice, hashes: np.ndarray | None) -> None:
            sums.add(
                actual_codes[split_rows],
                predictions.inverse_probabilities[split_rows],
                _select_rows(ranking_scores, split_rows),
                _select_rows(weights, split_rows),
                _select_rows(hashes, split_rows),
            )

        add_split(self._fitted_sums, slice(None) if is_held_out is None else np.flatnonzero(~is_held_out), None)
        if is_held_out is not None:
            group_hashes = _select_rows(batch.hashes, rows) if self._is_grouped else None
            add_split(self._held_out_sums, np.flatnonzero(is_held_out), group_hashes)

    def _compute_ranking_scores(self, scores: np.ndarray) -> np.ndarray | None:
        """Return (n_rows,) values in the order of the positive class's log odds, or None unless there are two classes.

        The first component is the only discriminant. It is centered on the larger class, where most rows are.
        """
        if self._positive_index is None:
            return None
        discriminant = self._spec.discriminant
        center = discriminant.centroids[self._spec.class_counts.argmax(), 0]
        return scores[:, 0] - center if discriminant.increases_toward(self._positive_index) else center - scores[:, 0]

    def _update_sample(
        self, batch: Batch, scores: np.ndarray, plot_values: np.ndarray, priorities: np.ndarray, offset: int
    ) -> None:
        """Sample the rows of `batch` starting at `offset` that `priorities` covers."""
        quotas = self._spec.sample_quotas
        # The two zero thresholds exclude the rows of an unknown class.
        thresholds = np.append(compute_priority_thresholds(self._sample, quotas), np.zeros(2, np.float32))
        # Once the sample is full, this one comparison excludes nearly all rows.
        max_threshold = (thresholds if batch.is_held_out.any() else thresholds[::2]).max()
        rows = offset + np.flatnonzero(priorities[offset:] < max_threshold)
        groups = batch.class_codes[rows] * 2 + batch.is_held_out[rows]
        candidates = np.flatnonzero((priorities[rows] < thresholds.take(groups, mode="clip")) & batch.is_counted[rows])
        selected_indices = candidates[
            select_lowest_priorities(groups[candidates], priorities[rows[candidates]], quotas)
        ]
        rows = rows[selected_indices]
        values = np.hstack([scores[rows, : self._spec.n_sampled_components], plot_values[rows]])
        self._sample = merge_samples(
            self._sample, RowSample(groups[selected_indices], priorities[rows], values), quotas
        )

    def build_result(self) -> EvaluationResult:
        fitted_counts, held_out_counts = self._counter.finalize()
        return EvaluationResult(
            fitted=fitted_counts,
            held_out=held_out_counts,
            fitted_sums=self._fitted_sums.finalize(),
            held_out_sums=self._held_out_sums.finalize(),
            sample=self._sample,
            fitted_fraction=self._spec.fitted_fraction,
            plot_column_names=self._spec.plot_column_names,
        )


def _select_rows(values: np.ndarray | None, rows: np.ndarray | slice) -> np.ndarray | None:
    return None if values is None else values[rows]


def merge_evaluations(left: EvaluationResult, right: EvaluationResult, sample_quotas: np.ndarray) -> EvaluationResult:
    return replace(
        left,
        fitted=left.fitted + right.fitted,
        held_out=left.held_out + right.held_out,
        fitted_sums=left.fitted_sums + right.fitted_sums,
        held_out_sums=left.held_out_sums + right.held_out_sums,
        sample=merge_samples(left.sample, right.sample, sample_quotas),
    )
