"""Temperature scaling (Guo et al. 2017) of the posterior probabilities of a penalized discriminant.

The scores of a flexible model cluster at the centroids and have heavy tails, so the Gaussian rule is overconfident.
"""

import numpy as np

from lda_stage.fisher.ridge import RidgeProblem

_TEMPERATURES = np.geomspace(1, 1000, 61)
_MAX_LOGIT_COUNT = 1 << 18


def estimate_temperature(
    problem: RidgeProblem, penalties: np.ndarray, class_indices: np.ndarray, weights: np.ndarray, row_count: int
) -> float:
    """Return the factor on the within-class variance that minimizes the log loss of leave-one-out scores.

    `class_indices` and `weights` are (n_rows,). The loss is computed on the first `row_count` rows of `problem`.
    """
    from scipy.special import log_softmax

    _, class_indices = np.unique(class_indices, return_inverse=True)
    priors = np.bincount(class_indices, weights) / weights.sum()
    row_count = min(row_count, _MAX_LOGIT_COUNT // len(priors))
    if not row_count:
        return 1.0
    sqrt_weights = np.sqrt(weights)[:, None]
    coefficients = problem.solve(penalties, excluded_row_count=0)
    centroids = np.zeros((len(priors), coefficients.shape[1]))
    np.add.at(centroids, class_indices, problem.design @ coefficients.astype(np.float32) * sqrt_weights)
    centroids /= priors[:, None] * weights.sum()
    # The penalized total covariance of the predictions, minus the part between classes.
    covariance = coefficients.T @ problem.moments / weights.sum() - centroids.T * priors @ centroids
    slopes = centroids @ np.linalg.pinv(covariance, rtol=1e-5, hermitian=True)

    residuals = problem.compute_leave_one_out_residuals(penalties, row_count)
    rows = np.arange(len(residuals))
    logits = (problem.targets[rows] - residuals) / sqrt_weights[rows] @ slopes.T - (slopes * centroids).sum(axis=1) / 2
    losses = [
        -weights[rows] @ log_softmax(logits / temperature + np.log(priors), axis=1)[rows, class_indices[rows]]
        for temperature in _TEMPERATURES
    ]
    return float(_TEMPERATURES[np.argmin(losses)])
