"""Estimation of the rate at which two models predict different classes, from the statistics of the newer fit.

No input row is read. Scores are simulated, with a fixed seed, from the distribution that LDA assumes: one Gaussian per
class, with the class means and the pooled covariance of the new fit.
"""

from dataclasses import dataclass

import numpy as np

from lda_stage.fisher.discriminant import Discriminant
from lda_stage.fisher.statistics import Scatter

_SAMPLE_ROWS = 4096  # over all classes, in proportion to their weights
_SAMPLE_ROWS_PER_CLASS = 256
_MAX_SAMPLED_CLASSES = 32


@dataclass(frozen=True)
class Disagreement:
    """Fractions of rows for which the two models predict different classes."""

    overall_fraction: float
    max_class_fraction: float
    class_index: int  # of the class with `max_class_fraction`


def estimate_disagreement(new_discriminant: Discriminant, reference: Discriminant, scatter: Scatter) -> Disagreement:
    """Compare the predictions of two discriminants with equal features, classes and component counts."""
    generator = np.random.default_rng(0)
    total_weight = scatter.counts.sum()
    new_means = new_discriminant.transform(scatter.means)
    reference_means = reference.transform(scatter.means)
    joint_means = np.hstack([new_means, reference_means])  # (n_classes, 2 * n_components)
    joint_projection = np.hstack([new_discriminant.projection, reference.projection])
    joint_scatter = joint_projection.T @ scatter.within @ joint_projection
    # A Cholesky factorization would fail, because the covariance is singular for equal projections.
    variances, directions = np.linalg.eigh(joint_scatter / total_weight)
    factor = directions * np.sqrt(variances.clip(0))

    def simulate_disagreement(class_indices: np.ndarray) -> float:
        noise = generator.standard_normal((len(class_indices), len(factor)))
        new_scores, reference_scores = np.hsplit(joint_means[class_indices] + noise @ factor.T, 2)
        return float(np.mean(new_discriminant.classify(new_scores) != reference.classify(reference_scores)))

    proportional_sample = generator.choice(len(joint_means), _SAMPLE_ROWS, p=scatter.counts / total_weight)
    overall_fraction = simulate_disagreement(proportional_sample)

    # A rare class hardly affects the overall fraction, so the classes whose means moved most are sampled separately.
    displacements = np.linalg.norm((reference_means - reference.centroids) / reference.within_sd, axis=1)
    candidates = np.argsort(-displacements, kind="stable")[:_MAX_SAMPLED_CLASSES]
    class_fractions = [simulate_disagreement(np.full(_SAMPLE_ROWS_PER_CLASS, index)) for index in candidates]
    return Disagreement(overall_fraction, max(class_fractions), int(candidates[np.argmax(class_fractions)]))
