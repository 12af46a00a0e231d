"""Standard errors of estimated metrics."""

import numpy as np


def compute_binomial_error(accuracy: np.ndarray | float, n_effective: np.ndarray | float) -> np.ndarray | float:
    """Return the standard error of `accuracy` over independent rows, in the shape of `accuracy`.

    For weighted rows, `n_effective` is sum(w)^2 / sum(w^2). One correct and one incorrect row are added
    (Laplace smoothing), so that a small sample without errors does not have a standard error of 0.
    """
    smoothed_accuracy = (accuracy * n_effective + 1) / (n_effective + 2)
    return np.sqrt(smoothed_accuracy * (1 - smoothed_accuracy) / n_effective)


def compute_balanced_accuracy_error(balanced_accuracy: float, class_sizes: np.ndarray) -> float:
    """Return the standard error of a mean of equal recalls, for positive effective `class_sizes` (n_classes,)."""
    return float(compute_binomial_error(balanced_accuracy, len(class_sizes) ** 2 / (1 / class_sizes).sum()))


def compute_auc_error(auc: float, n_positive: float, n_negative: float) -> float:
    """Return the standard error of the ROC AUC `auc`, for the effective sizes of the two classes.

    This is the formula of Hanley and McNeil (1982), made symmetric in the classes (Newcombe 2006).
    """
    pair_correlation = (1 - auc) / (2 - auc) + auc / (1 + auc)
    variance_inflation = 1 + ((n_positive + n_negative) / 2 - 1) * pair_correlation
    return float(np.sqrt(auc * (1 - auc) * variance_inflation / (n_positive * n_negative)))
