"""The cross-validated value of a metric, and its standard error.

A metric is computed once, from the out-of-fold predictions of all rows. Its standard error treats the folds as
clusters, so it reflects differences between groups. A few folds may agree by chance, so the standard error of
independent rows is its lower bound.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import add

import numpy as np

from lda_stage.config.metric_names import LOSS_METRICS, MetricName
from lda_stage.features.basis_estimation import BasisSample
from lda_stage.fisher.discriminant import Discriminant
from lda_stage.fisher.metrics import TWO_CLASS_METRICS
from lda_stage.fisher.nested import evaluate_nested_predictions
from lda_stage.fisher.ranking import ScoreHistogram
from lda_stage.fisher.uncertainty import compute_auc_error, compute_binomial_error
from lda_stage.tuning.folds import merge_training_folds


@dataclass(frozen=True)
class PredictionTotals:
    """Sums of row weights w, for each component count. The fields that the metric does not use are empty or zero."""

    actual_weights: np.ndarray  # (n_classes,)
    correct_weights: np.ndarray  # (n_counts, n_classes)
    predicted_weights: np.ndarray  # (n_counts, n_classes) for macro_f1
    loss_sums: np.ndarray  # (n_counts, 3) of w * loss, w^2 * loss and (w * loss)^2
    histogram: ScoreHistogram  # of the log-odds. Two classes have one component.

    def __add__(self, other: PredictionTotals) -> PredictionTotals:
        return PredictionTotals(**{name: value + getattr(other, name) for name, value in vars(self).items()})


@dataclass(frozen=True)
class Estimate:
    """The results of one basis and shrinkage, for each component count."""

    scores: np.ndarray  # (n_counts,)
    standard_errors: np.ndarray  # (n_counts,) of `scores`
    accuracies: np.ndarray  # (n_counts,)
    recalls: np.ndarray  # (n_counts, n_classes) NaN for a class without sampled rows


@dataclass(frozen=True)
class MetricEvaluator:
    metric: MetricName
    n_classes: int
    positive_index: int | None  # set if there are two classes
    class_indices: np.ndarray  # (n_rows,) of all rows that are evaluated
    weights: np.ndarray  # (n_rows,)

    def evaluate_rows(
        self,
        discriminant: Discriminant,
        training_classes: np.ndarray,
        scores: np.ndarray,
        rows: BasisSample,
        component_counts: Sequence[int],
    ) -> PredictionTotals:
        """Return the totals of `rows`, whose `scores` are (n_rows, n_components).

        `training_classes` are the class indices of `discriminant`. A row of another class is misclassified.
        A count above n_components is evaluated with all components.
        """
        clipped_counts = [min(count, discriminant.n_components) for count in component_counts]
        counts, count_indices = np.unique(clipped_counts, return_inverse=True)
        class_codes = np.full(self.n_classes, len(training_classes))
        class_codes[training_classes] = np.arange(len(training_classes))
        actual_codes = class_codes[rows.class_indices]
        weights = rows.weights / self._mean_weight

        is_known = actual_codes < len(training_classes)
        is_correct = np.zeros((len(scores), len(counts)), bool, "F")
        if is_known.any():
            is_correct[is_known] = evaluate_nested_predictions(
                discriminant, scores[is_known], actual_codes[is_known], counts.tolist()
            )
        correct_weights = np.array([self._sum_by_class(rows.class_indices, weights * mask) for mask in is_correct.T])

        predicted_weights = np.zeros((len(counts), self.n_classes if self.metric == "macro_f1" else 0))
        loss_sums = np.zeros((len(counts), 3))
        for index, count in enumerate(counts if self.metric in ("macro_f1", "log_loss") else ()):
            truncated_discriminant = discriminant.truncate_components(count)
            if self.metric == "macro_f1":
                predicted_classes = training_classes[truncated_discriminant.classify(scores[:, :count])]
                predicted_weights[index] = self._sum_by_class(predicted_classes, weights)
            else:
                inverse_probabilities = np.empty(len(scores))
                truncated_discriminant.classify(scores[:, :count], None, actual_codes, inverse_probabilities)
                losses = weights * np.log(inverse_probabilities)
                loss_sums[index] = losses.sum(), losses @ weights, losses @ losses

        histogram = ScoreHistogram()
        if self.metric in TWO_CLASS_METRICS:
            assert self.positive_index is not None
            log_odds = discriminant.compute_log_odds(scores, self.positive_index)
            histogram = ScoreHistogram.from_rows(log_odds, rows.class_indices == self.positive_index, weights)
        return PredictionTotals(
            self._sum_by_class(rows.class_indices, weights),
            correct_weights[count_indices],
            predicted_weights[count_indices],
            loss_sums[count_indices],
            histogram,
        )

    def estimate_metric(self, clusters: Sequence[PredictionTotals]) -> Estimate:
        """Return the estimate from the totals of `clusters`, each of which has the rows of one or more folds."""
        actual_weights = np.array([cluster.actual_weights for cluster in clusters])[:, None]
        correct_weights = np.array([cluster.correct_weights for cluster in clusters])
        cluster_weights = actual_weights.sum(axis=2, keepdims=True)
        accuracies, accuracy_errors, _ = _average_ratios(correct_weights.sum(axis=2, keepdims=True), cluster_weights)
        accuracies = np.minimum(accuracies, 1)
        balanced_accuracies, balanced_errors, recalls = _average_ratios(correct_weights, actual_weights)
        if self.metric == "accuracy":
            scores, errors = accuracies, accuracy_errors
            min_errors = compute_binomial_error(accuracies, self._class_weights.sum() ** 2 / self._squares.sum())
        elif self.metric == "balanced_accuracy":
            scores, errors = balanced_accuracies, balanced_errors
            min_errors = self._compute_macro_error(recalls)
        elif self.metric == "macro_f1":
            predicted_weights = np.array([cluster.predicted_weights for cluster in clusters])
            scores, errors, f1_scores = _average_ratios(2 * correct_weights, actual_weights + predicted_weights)
            min_errors = self._compute_macro_error(f1_scores)
        elif self.metric == "log_loss":
            loss_sums = np.array([cluster.loss_sums for cluster in clusters])
            scores, errors, _ = _average_ratios(loss_sums[:, :, :1], cluster_weights)
            _, cross_sums, square_sums = loss_sums.sum(axis=0).T
            squared_residuals = square_sums - 2 * scores * cross_sums + scores**2 * self._squares.sum()
            min_errors = np.sqrt(np.maximum(squared_residuals, 0)) / self._class_weights.sum()
        else:
            score, error = self._jackknife_ranking([cluster.histogram for cluster in clusters])
            scores, errors = np.full_like(accuracies, score), np.full_like(accuracies, error)
            min_errors = self._compute_ranking_error(score)
        return Estimate(scores, np.maximum(errors, min_errors), accuracies, recalls)

    def compute_baseline(self, class_weights: np.ndarray) -> float:
        """Return the metric of a classifier that uses only `class_weights` (n_classes,)."""
        fractions = class_weights / class_weights.sum()
        baselines = {
            "accuracy": fractions.max(),
            "balanced_accuracy": 1 / len(fractions),
            "macro_f1": 2 * fractions.max() / (1 + fractions.max()) / len(fractions),
            "log_loss": -fractions @ np.log(fractions),
            "roc_auc": 0.5,
            "average_precision": fractions[self.positive_index or 0],
        }
        return float(baselines[self.metric])

    def _sum_by_class(self, class_indices: np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.bincount(class_indices, values, self.n_classes)

    @cached_property
    def _mean_weight(self) -> float:
        """The divisor of all weights, whose squares could otherwise overflow."""
        return float(self.weights.mean())

    @cached_property
    def _class_weights(self) -> np.ndarray:
        return self._sum_by_class(self.class_indices, self.weights / self._mean_weight)

    @cached_property
    def _squares(self) -> np.ndarray:
        """The (n_classes,) sums of squared weights."""
        return self._sum_by_class(self.class_indices, (self.weights / self._mean_weight) ** 2)

    @cached_property
    def _effective_counts(self) -> np.ndarray:
        """The (n_classes,) numbers of unweighted rows with the same variance, and 1 for a class without rows."""
        return np.divide(self._class_weights**2, self._squares, out=np.ones(self.n_classes), where=self._squares > 0)

    def _compute_macro_error(self, class_scores: np.ndarray) -> np.ndarray:
        """Return the (n_counts,) binomial standard errors of the means of `class_scores` (n_counts, n_classes)."""
        variances = np.square(compute_binomial_error(class_scores, self._effective_counts))
        return np.sqrt(np.nansum(variances, axis=1)) / np.isfinite(class_scores).sum(axis=1)

    def _jackknife_ranking(self, histograms: list[ScoreHistogram]) -> tuple[float, float]:
        """Return the metric of all `histograms`, and its standard error from omitting each histogram."""

        def compute_score(histogram: ScoreHistogram) -> float:
            return getattr(histogram.compute_curves(), self.metric)

        remainders = merge_training_folds(histograms) if len(histograms) > 1 else ()
        replicates = [compute_score(histogram) for histogram in remainders if histogram.has_both_classes]
        error = float(np.sqrt((len(replicates) - 1) * np.var(replicates))) if replicates else 0.0
        return compute_score(reduce(add, histograms)), error

    def _compute_ranking_error(self, score: float) -> float:
        """Return the standard error of a two-class `score` on independent rows."""
        assert self.positive_index is not None
        n_positive = self._effective_counts[self.positive_index]
        n_negative = self._effective_counts[1 - self.positive_index]
        if self.metric == "average_precision":  # a mean over the positive rows
            return float(compute_binomial_error(score, n_positive))
        pair_count = n_positive * n_negative
        smoothed_auc = (score * pair_count + 1) / (pair_count + 2)
        return compute_auc_error(smoothed_auc, n_positive, n_negative)


def orient_score(score: float | None, metric: MetricName) -> float:
    """Return `score`, negated for a loss, and rounded so that rounding errors in sums do not break ties."""
    return round(score or 0, 12) * (-1 if metric in LOSS_METRICS else 1)


@np.errstate(invalid="ignore")
def _average_ratios(numerators: np.ndarray, denominators: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the (n_counts,) means of ratios of sums, their standard errors, and the (n_counts, n_ratios) ratios.

    The arguments broadcast to (n_clusters, n_counts, n_ratios). A ratio with the denominator 0 is NaN and is ignored.
    """
    n_clusters = len(numerators)
    total_denominators = denominators.sum(axis=0)
    ratios = numerators.sum(axis=0) / total_denominators
    residuals = np.nanmean((numerators - ratios * denominators) / total_denominators, axis=2)
    variances = (residuals**2).sum(axis=0) * n_clusters / max(n_clusters - 1, 1)
    return np.nanmean(ratios, axis=1), np.sqrt(variances), ratios
