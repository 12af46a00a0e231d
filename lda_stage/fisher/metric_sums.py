"""The mergeable sums that the metrics and their standard errors require in addition to the confusion counts."""

from dataclasses import dataclass

import numpy as np

from lda_stage.fisher.confusion import ConfusionCounts
from lda_stage.fisher.metrics import compute_balanced_accuracy, compute_macro_f1, sum_log_losses
from lda_stage.fisher.ranking import HistogramAccumulator, ScoreHistogram

_GROUP_BUCKETS = 1 << 11  # The relative standard error of an effective group count is sqrt(2 / buckets), or 3%.
_MAX_CLASS_BUCKETS = 1 << 16  # for all classes together


@dataclass(frozen=True)
class GroupSketch:
    """Signed sums of row weights by a hash of the group id.

    The sum of their squares estimates the sum of squared group weights (Alon, Matias and Szegedy 1996).
    """

    total: np.ndarray  # (n_buckets,)
    by_class: np.ndarray  # (n_classes + 1, n_class_buckets)

    @staticmethod
    def from_rows(hashes: np.ndarray, codes: np.ndarray, weights: np.ndarray | None, n_classes: int) -> GroupSketch:
        """Return the sketch of (n_rows,) arrays. It uses the low bits of `hashes`; the hold-out uses the high bits."""
        low_bits = hashes.astype(np.uint32)
        signed_weights = np.where(low_bits & _GROUP_BUCKETS, 1.0, -1.0) * (1 if weights is None else weights)
        buckets = (low_bits % _GROUP_BUCKETS).astype(np.intp)
        shape = (n_classes + 1, int(np.clip(_MAX_CLASS_BUCKETS // n_classes, 4, _GROUP_BUCKETS)))
        class_sums = np.bincount(codes * shape[1] + buckets % shape[1], signed_weights, shape[0] * shape[1])
        return GroupSketch(np.bincount(buckets, signed_weights, _GROUP_BUCKETS), class_sums.reshape(shape))

    def __add__(self, other: GroupSketch) -> GroupSketch:
        return GroupSketch(self.total + other.total, self.by_class + other.by_class)


@dataclass(frozen=True)
class MetricSums:
    """The sums over the rows of one split. A field is None if no row contributed to it."""

    log_loss: float = 0.0  # the weighted sum
    squared_weights: np.ndarray | None = None  # (n_classes + 1,) of weighted rows
    groups: GroupSketch | None = None  # of grouped rows
    histogram: ScoreHistogram | None = None  # of two classes

    def __add__(self, other: MetricSums) -> MetricSums:
        sums = vars(self).copy()
        for name, value in vars(other).items():
            if value is not None:
                sums[name] = value if sums[name] is None else sums[name] + value
        return MetricSums(**sums)


class MetricAccumulator:
    """Accumulates the MetricSums of one split. `positive_index` is None unless there are two classes."""

    def __init__(self, n_classes: int, positive_index: int | None) -> None:
        self._n_classes = n_classes
        self._positive_index = positive_index
        self._sums = MetricSums()
        self._histogram = HistogramAccumulator()

    def add(
        self,
        actual_codes: np.ndarray,
        inverse_probabilities: np.ndarray,
        ranking_scores: np.ndarray | None,
        weights: np.ndarray | None,
        group_hashes: np.ndarray | None,
    ) -> None:
        """Add rows. All arrays are (n_rows,). In `actual_codes`, the code n_classes is an unknown label."""
        n_classes = self._n_classes
        self._sums += MetricSums(
            sum_log_losses(inverse_probabilities, weights),
            None if weights is None else np.bincount(actual_codes, weights**2, n_classes + 1),
            None if group_hashes is None else GroupSketch.from_rows(group_hashes, actual_codes, weights, n_classes),
        )
        if ranking_scores is not None:
            self._histogram.add(ranking_scores, actual_codes == self._positive_index, weights)

    def finalize(self) -> MetricSums:
        return self._sums + MetricSums(histogram=None if self._positive_index is None else self._histogram.flush())


def compute_metrics(counts: ConfusionCounts, sums: MetricSums) -> dict[str, float | None]:
    """Return the metrics of a split that has rows, by name. Unknown labels count as one more class.

    roc_auc and average_precision are absent unless the model has two classes, and None unless the rows have both.
    """
    metrics = {
        "accuracy": counts.accuracy,
        "balanced_accuracy": compute_balanced_accuracy(counts.rows, counts.correct),
        "macro_f1": compute_macro_f1(counts.rows, counts.predicted, counts.correct),
        "log_loss": sums.log_loss / float(counts.rows.sum()),
    }
    if sums.histogram is not None:
        curves = sums.histogram.compute_curves() if sums.histogram.has_both_classes else None
        metrics["roc_auc"] = curves.roc_auc if curves else None
        metrics["average_precision"] = curves.average_precision if curves else None
    return metrics


def estimate_group_count(class_weights: np.ndarray, groups: GroupSketch) -> float:
    """Return the effective number of groups: the group count if all weights are equal, and otherwise less."""
    return float(_compute_effective_count(class_weights.sum(), (groups.total**2).sum()))


def estimate_class_sizes(class_weights: np.ndarray, sums: MetricSums) -> np.ndarray:
    """Return the (n_classes + 1,) effective number of independent rows or groups in each class."""
    squared_weights = class_weights if sums.squared_weights is None else sums.squared_weights
    if sums.groups is not None:  # There are no more groups than rows.
        squared_weights = np.maximum(squared_weights, (sums.groups.by_class**2).sum(axis=1))
    return np.where(class_weights > 0, _compute_effective_count(class_weights, squared_weights), 0)


@np.errstate(all="ignore")
def _compute_effective_count(weight_sum: np.ndarray, squared_weight_sum: np.ndarray) -> np.ndarray:
    """Return sum(w)^2 / sum(w^2) (Kish 1965), as a finite number of at least 1."""
    return np.maximum(np.nan_to_num((weight_sum / np.sqrt(squared_weight_sum)) ** 2), 1)
