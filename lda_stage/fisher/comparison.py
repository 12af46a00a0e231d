"""Comparison of two projections of the same rows, using only the mean and the total scatter T of those rows."""

from dataclasses import replace

import numpy as np

from lda_stage.fisher.discriminant import Discriminant
from lda_stage.fisher.gram_matrix import GramMatrix
from lda_stage.fisher.moments import Moments
from lda_stage.fisher.rank import extract_scaled_submatrix
from lda_stage.fisher.statistics import Scatter


def align_components(
    discriminant: Discriminant, reference: Discriminant, scatter: Scatter, match_means: bool
) -> Discriminant:
    """Rotate the whitened components of `discriminant` so that its scores are closest to the scores of `reference`.

    The discriminants and the extra components are rotated separately. With `match_means`, the center is moved so that
    the mean scores are equal too.
    """
    blocks = np.hsplit(discriminant.projection, [discriminant.n_discriminants])
    reference_blocks = np.hsplit(reference.projection, [reference.n_discriminants])
    rotated_blocks = []
    target_means = []
    for block, reference_block in zip(blocks, reference_blocks, strict=True):
        matched_block = reference_block[:, : block.shape[1]]
        rotated = _rotate_components(block, matched_block, scatter)
        rotated_blocks.append(rotated)
        target_means.append((scatter.mean - reference.center) @ matched_block)
        target_means.append((scatter.mean - discriminant.center) @ rotated[:, matched_block.shape[1] :])
    projection = np.hstack(rotated_blocks)
    center = discriminant.center
    if match_means:
        # Of all centers that give the target means, select the closest to the mean row in Mahalanobis distance.
        cross_scatter = scatter.total @ projection
        shift = np.linalg.lstsq(projection.T @ cross_scatter, np.concatenate(target_means))[0]
        center = scatter.mean - cross_scatter @ shift
    centroids = (scatter.means - center) @ projection
    return replace(discriminant, center=center, projection=projection, centroids=centroids)


def _rotate_components(projection: np.ndarray, reference: np.ndarray, scatter: Scatter) -> np.ndarray:
    """Return `projection` (n_features, n_components) rotated toward `reference` (n_features, n_common).

    This is the orthogonal Procrustes problem for the leading n_common components.
    """
    common_count = reference.shape[1]
    if not common_count:
        return projection
    left_vectors, _, right_vectors = np.linalg.svd(projection.T @ scatter.total @ reference)
    # The orthogonal complement holds the additional components, each as close as possible to its unrotated direction.
    complement = left_vectors[:, common_count:]
    complement_left, _, complement_right = np.linalg.svd(complement[common_count:].T)
    rotation = np.hstack(
        [left_vectors[:, :common_count] @ right_vectors, complement @ complement_left @ complement_right]
    )
    return projection @ rotation


def compute_feature_moments(scatter: Scatter) -> Moments:
    total_weight = float(scatter.counts.sum())
    return Moments(total_weight, scatter.mean, np.abs(scatter.total.diagonal()) / total_weight)


def compute_score_moments(discriminant: Discriminant, scatter: Scatter) -> Moments:
    means = (scatter.mean - discriminant.center) @ discriminant.projection
    return Moments(
        float(scatter.counts.sum()), means, np.abs(_compute_score_covariances(discriminant, discriminant, scatter))
    )


def _compute_score_covariances(
    first_discriminant: Discriminant, second_discriminant: Discriminant, scatter: Scatter
) -> np.ndarray:
    """Return the (n_components,) covariances between corresponding scores of the two discriminants."""
    return (first_discriminant.projection * (scatter.total @ second_discriminant.projection)).sum(
        axis=0
    ) / scatter.counts.sum()


def compute_drifts(discriminant: Discriminant, reference: Discriminant, scatter: Scatter) -> np.ndarray:
    """Return the (n_components,) discordance between the scores of the same rows under two discriminants."""
    return compute_discordance(
        compute_score_moments(discriminant, scatter),
        compute_score_moments(reference, scatter),
        _compute_score_covariances(discriminant, reference, scatter),
    )


@np.errstate(over="ignore", invalid="ignore", divide="ignore")
def compute_discordance(
    first_moments: Moments, second_moments: Moments, covariances: np.ndarray | None = None
) -> np.ndarray:
    """Return (n_columns,) 1 minus the concordance correlation coefficient (Lin 1989), capped at 1.

    Without `covariances` (n_columns,), as for moments of different rows, the correlation is assumed to be 1.
    """
    if covariances is None:
        covariances = np.sqrt(first_moments.variances) * np.sqrt(second_moments.variances)
    squared_mean_difference = (first_moments.means - second_moments.means) ** 2
    denominator = first_moments.variances + second_moments.variances + squared_mean_difference
    concordance = 2 * covariances / denominator
    discordance = np.clip(np.nan_to_num(1 - concordance, nan=1), 0, 1)
    return np.where(denominator == 0, 0, discordance)


def compute_principal_components(scatter: Scatter, feature_indices: np.ndarray, n_components: int) -> np.ndarray:
    """Return the (n_features, n_components) projection onto the leading principal components.

    Only `feature_indices` (n_used,) are used, each standardized to unit variance. A compact `scatter` returns the
    components that were stored with it.
    """
    if scatter.principal_components is not None:
        return scatter.principal_components[:, :n_components]
    scales = np.sqrt(scatter.total.diagonal()[feature_indices])
    if isinstance(scatter.total, GramMatrix):
        _, components = scatter.total.compute_leading_eigenvectors(feature_indices, scales, n_components)
    else:
        correlation = extract_scaled_submatrix(scatter.total, feature_indices, scales)
        components = _approximate_leading_eigenvectors(correlation, n_components)
    components *= np.sign(components[np.abs(components).argmax(axis=0), np.arange(components.shape[1])])
    projection = np.zeros((len(scatter.total), components.shape[1]))
    projection[feature_indices] = components / scales[:, None] * np.sqrt(scatter.counts.sum())
    return projection


def _approximate_leading_eigenvectors(correlation: np.ndarray, count: int) -> np.ndarray:
    """Return (n_used, count) eigenvectors of `correlation` by subspace iteration, which is accurate enough to plot."""
    components = np.random.default_rng(0).standard_normal((len(correlation), min(len(correlation), 32)))
    for _ in range(12):
        components = np.linalg.qr(correlation @ components).Q
    ritz_vectors = np.linalg.eigh(components.T @ correlation @ components).eigenvectors
    return components @ ritz_vectors[:, ::-1][:, :count]
