"""Penalized discriminant analysis (Hastie, Buja and Tibshirani 1995): LDA with a ridge on the diagonal of W."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from lda_stage.fisher.rank import OutlierDominatedError, RowSampler, estimate_rounding_noise, find_rank
from lda_stage.fisher.resolution import FLOAT64_EPS, Resolution
from lda_stage.fisher.ridge import RELATIVE_RIDGE
from lda_stage.fisher.solver import Solution, SolverOptions, compute_scatter, require_classes, solve_discriminant
from lda_stage.fisher.statistics import Statistics, compute_deviations, compute_weighted_mean


def reject_label_leakage(
    statistics: Statistics,
    options: SolverOptions,
    feature_names: Sequence[str],
    eps: np.ndarray,
    sample_rows: RowSampler,
) -> None:
    """Raise the errors of the linear solver for leaking or constant features, which a ridge would hide.

    An insufficient row count and dominant outliers are accepted.
    """
    require_classes(statistics, options)
    has_too_few_rows = statistics.row_counts.sum() - len(statistics.labels) < len(feature_names)
    allows_dependence = options.shrinkage != 0 or bool(has_too_few_rows)
    within_scatter = statistics.within
    noise = estimate_rounding_noise(statistics, within_scatter, eps, feature_names)
    with suppress(OutlierDominatedError):
        find_rank(
            statistics,
            within_scatter,
            noise,
            feature_names,
            allows_dependence,
            sample_rows,
            options.indicator_slices,
        )


def solve_penalized_discriminant(
    statistics: Statistics,
    options: SolverOptions,
    feature_names: Sequence[str],
    penalties: np.ndarray,
    temperature: float,
) -> Solution:
    """Return the solution with `penalties` (n_features,) added to W. An infinite penalty yields the coefficient 0.

    The penalties are multiplied by the mean row weight, so the scale of the weights does not affect the components.
    The classifier assumes `temperature` times the within-class variance.
    """
    total_weight = statistics.counts.sum()
    priors = statistics.counts / total_weight if options.priors is None else options.priors / options.priors.sum()
    scatter = compute_scatter(statistics, compute_deviations(statistics.means, total_weight * priors), options)
    retained_indices = np.flatnonzero(np.isfinite(penalties) & (scatter.total.diagonal() > 0))
    ridge = penalties * (total_weight / statistics.row_counts.sum()) + RELATIVE_RIDGE * scatter.within.diagonal()
    assert isinstance(scatter.within, np.ndarray)
    within_scatter = scatter.within[np.ix_(retained_indices, retained_indices)]
    within_scatter[np.diag_indices_from(within_scatter)] += ridge[retained_indices]
    penalized_statistics = replace(
        statistics,
        means=statistics.means[:, retained_indices],
        within=within_scatter,
        class_scatters=None,
        resolution=Resolution(*np.zeros((4, len(within_scatter)))),  # The ridge exceeds all rounding errors.
    )
    solution = solve_discriminant(
        penalized_statistics,
        replace(options, pooling="by_size", indicator_slices=()),
        [feature_names[index] for index in retained_indices.tolist()],
        np.full(len(within_scatter), FLOAT64_EPS),
        lambda: np.empty((0, len(within_scatter))),
    )
    projection = np.zeros((len(penalties), solution.discriminant.n_components))
    projection[retained_indices] = solution.discriminant.projection
    center = compute_weighted_mean(statistics.means, priors) if options.center else np.zeros(len(penalties))
    within_sd = solution.discriminant.within_sd * np.sqrt(temperature)
    return replace(
        solution,
        statistics=statistics,
        discriminant=replace(solution.discriminant, center=center, projection=projection, within_sd=within_sd),
        scatter=scatter,
        retained_indices=retained_indices[solution.retained_indices],
        is_penalized=True,
    )
