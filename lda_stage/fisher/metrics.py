"""Weighted classification metrics, as `sklearn.metrics` defines them. Two-class metrics are in `ranking.py`."""

from collections.abc import Iterable
from typing import Literal

import numpy as np

from lda_stage.errors import DataError

TWO_CLASS_METRICS = ("roc_auc", "average_precision")
_MAX_INVERSE_PROBABILITY = 2.0**52  # scikit-learn clips probabilities at the machine epsilon
MAX_LOG_LOSS = float(np.log(_MAX_INVERSE_PROBABILITY))
_PRODUCT_FACTORS = 16  # A product of this many inverse probabilities cannot overflow float64.
_MAX_BALANCED_RATIO = 3  # of the weights of the largest and the smallest class


def select_default_metric(class_weights: np.ndarray) -> Literal["accuracy", "average_precision", "balanced_accuracy"]:
    """Return the metric appropriate for classes with `class_weights` (n_classes,)."""
    if class_weights.max() <= _MAX_BALANCED_RATIO * class_weights.min():
        return "accuracy"
    return "average_precision" if len(class_weights) == 2 else "balanced_accuracy"


def require_defined_metrics(metric_names: Iterable[str], n_classes: int, parameter: str) -> None:
    """Raise DataError if one of `metric_names`, the value of `parameter`, is undefined for `n_classes` classes."""
    for name in metric_names:
        if name in TWO_CLASS_METRICS and n_classes != 2:
            raise DataError(
                f"{parameter} specifies {name}, which requires 2 classes, but the label has {n_classes:,}. "
                "Use balanced_accuracy, macro_f1 or log_loss."
            )


def compute_balanced_accuracy(actual_weights: np.ndarray, correct_weights: np.ndarray) -> float:
    """Return the mean recall of the classes that have rows. The arrays are (n_classes,) sums of row weights."""
    has_rows = actual_weights > 0
    return float((correct_weights[has_rows] / actual_weights[has_rows]).mean())


def compute_macro_f1(actual_weights: np.ndarray, predicted_weights: np.ndarray, correct_weights: np.ndarray) -> float:
    """Return the mean F1 of the classes that have rows or predictions. The arrays are (n_classes,) sums of weights."""
    denominators = actual_weights + predicted_weights
    is_present = denominators > 0
    return float((2 * correct_weights[is_present] / denominators[is_present]).mean())


def compute_ratios(correct_weights: np.ndarray, total_weights: np.ndarray) -> list[float | None]:
    """Return each class's precision or recall from (n_classes,) arrays, or None where `total_weights` is 0."""
    pairs = zip(correct_weights.tolist(), total_weights.tolist(), strict=True)
    return [min(correct_weight / total_weight, 1.0) if total_weight else None for correct_weight, total_weight in pairs]


def sum_log_losses(inverse_probabilities: np.ndarray, weights: np.ndarray | None) -> float:
    """Return the weighted sum of the logarithms of `inverse_probabilities`. Both arrays are (n_rows,)."""
    if weights is not None:
        return float(np.log(inverse_probabilities) @ weights)
    # The logarithm of a product is cheaper than that of each factor.
    remainder, factors = np.split(inverse_probabilities, [len(inverse_probabilities) % _PRODUCT_FACTORS])
    products = factors.reshape(_PRODUCT_FACTORS, -1).prod(axis=0, dtype=np.float64)
    return float(np.log(products).sum() + np.log(remainder, dtype=np.float64).sum())


@np.errstate(all="ignore")
def compute_inverse_probabilities(logits: np.ndarray, actual_codes: np.ndarray) -> np.ndarray:
    """Return 1 / the probability, as (n_rows,) float32, of `actual_codes` under `logits` (n_rows, n_classes).

    A value is sum(exp(logit - actual logit)), so it overflows only above _MAX_INVERSE_PROBABILITY, at which it is
    clipped. The code n_classes, an unknown label, has that maximum too.
    """
    n_rows, n_classes = logits.shape
    if logits.flags.c_contiguous:
        flat_indices = np.arange(0, logits.size, n_classes) + actual_codes
        actual_logits = logits.ravel().take(flat_indices, mode="clip")
    else:
        flat_indices = np.multiply(actual_codes, n_rows, dtype=np.intp)
        flat_indices += np.arange(n_rows)
        actual_logits = logits.ravel("F").take(flat_indices, mode="clip")
    odds = np.subtract(logits, actual_logits[:, None], out=np.empty_like(logits, np.float32), casting="same_kind")
    sums = np.exp(odds, out=odds).sum(axis=1)
    sums[~(sums <= _MAX_INVERSE_PROBABILITY) | (actual_codes == n_classes)] = _MAX_INVERSE_PROBABILITY
    return sums
