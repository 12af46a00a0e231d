"""Measures and significance tests of class separation, as JSON-compatible data for model.json.

The F approximations are from Rencher, Methods of Multivariate Analysis, chapter 6. R's `manova` uses the same ones.
"""

from typing import Any

import numpy as np

from lda_stage.fisher.forward_selection import SelectionStep
from lda_stage.fisher.row_statistics import SolverStatistics
from lda_stage.fisher.solver import Solution
from lda_stage.fisher.statistics import compute_degrees_of_freedom, compute_deviations

MAX_COEFFICIENT_COMPONENTS = 50  # This limits the size of model.json for models with many components.


@np.errstate(divide="ignore", invalid="ignore", over="ignore")  # Undefined values become null.
def compute_diagnostics(solution: Solution) -> dict[str, Any]:
    """Return the `diagnostics` section of model.json for `solution`."""
    statistics = solution.statistics
    eigenvalues = solution.eigenvalues
    counts = statistics.counts
    df_error = float(compute_degrees_of_freedom(counts.sum(), len(counts)))
    df_classes = len(counts) - 1
    rank = len(solution.retained_indices)
    within_change_reason = _explain_modified_scatter(solution, statistics, df_error)
    has_proportional_priors = np.allclose(solution.discriminant.priors, counts / counts.sum(), rtol=1e-9, atol=0)
    invalid_reason = within_change_reason or (
        None if has_proportional_priors else "the priors differ from the class sizes"
    )
    component_tests = _compute_component_tests(eigenvalues, rank, df_classes, df_error, invalid_reason)
    diagnostics = {
        "eigenvalues": eigenvalues.tolist(),
        "share": (eigenvalues / eigenvalues.sum()).tolist(),
        "cumulative_share": (np.cumsum(eigenvalues) / eigenvalues.sum()).tolist(),
        "canonical_correlations": np.sqrt(eigenvalues / (1 + eigenvalues)).tolist(),
        "rank": rank,
        "shrinkage": solution.shrinkage,
        "tests_do_not_hold": invalid_reason,
        "tests": {
            "wilks": component_tests[0],
            **_compute_overall_tests(eigenvalues, rank, df_classes, df_error, invalid_reason),
        },
        "axis_tests": component_tests,
        **_compute_coefficients(solution),
        "feature_tests": _compute_feature_tests(solution, statistics, df_error),
    }
    if len(counts) == 2 and df_error > 0:
        diagnostics["two_classes"] = _compute_two_class_tests(
            solution, diagnostics["feature_tests"], df_error, within_change_reason
        )
    if solution.steps:
        diagnostics["steps"] = _compute_step_tests(solution.steps, df_classes)
    return diagnostics | {"warnings": list(solution.warnings)}


def _explain_modified_scatter(solution: Solution, statistics: SolverStatistics, df_error: float) -> str | None:
    """Return why the solver's W is not the full-rank sample scatter that the tests assume, or None if it is."""
    if solution.is_penalized:
        return "the basis is estimated from the labels, and has a ridge"
    if solution.shrinkage:
        return "the fit uses shrinkage"
    if solution.scatter.within is not statistics.within and np.ptp(statistics.counts):
        return "the classes are pooled equally but differ in size"
    return "the total weight is too small" if df_error < len(solution.retained_indices) else None


def _to_json_floats(values: Any) -> list[float | None]:
    return [value if np.isfinite(value) else None for value in np.asarray(values, float).tolist()]


def _compute_p_values(f_statistics: np.ndarray, df1: np.ndarray | float, df2: np.ndarray | float) -> list[float | None]:
    from scipy.special import fdtrc  # the survival function of the F distribution; NaN where undefined

    return _to_json_floats(np.where(np.isfinite(f_statistics), fdtrc(df1, df2, f_statistics), np.nan))


def _build_test_records(
    values: Any, f_statistics: Any, df1: Any, df2: Any, invalid_reason: str | None
) -> list[dict[str, float | None]]:
    """Return one record per test from (n_tests,) sequences. With `invalid_reason`, F and p are None."""
    f_statistics, df1, df2 = (np.asarray(array, float) for array in (f_statistics, df1, df2))
    f_statistics = np.where((df2 > 0) & (invalid_reason is None), f_statistics, np.nan)
    columns = (
        _to_json_floats(values),
        _to_json_floats(f_statistics),
        _to_json_floats(df1),
        _to_json_floats(df2),
        _compute_p_values(f_statistics, df1, df2),
    )
    return [dict(zip(("value", "F", "df1", "df2", "p"), row, strict=True)) for row in zip(*columns, strict=True)]


def _compute_component_tests(
    eigenvalues: np.ndarray, rank: int, df_classes: int, df_error: float, invalid_reason: str | None
) -> list[dict[str, Any]]:
    """Return Wilks' lambda of each of `eigenvalues` (n_eigenvalues,) with all later ones, and Rao's F approximation.

    With p features and q hypothesis degrees of freedom remaining, t = sqrt((p^2 q^2 - 4) / (p^2 + q^2 - 5)) and
    F = (lambda^(-1/t) - 1) df2 / df1.
    """
    negative_log_wilks = np.cumsum(np.log1p(eigenvalues)[::-1])[::-1]
    component_indices = np.arange(len(eigenvalues), dtype=float)
    p = rank - component_indices
    q = df_classes - component_indices
    df1 = p * q
    denominator = p**2 + q**2 - 5
    t = np.where(denominator > 0, np.sqrt((df1**2 - 4) / denominator), 1)
    adjusted_df = df_error - (rank - df_classes + 1) / 2
    df2 = adjusted_df * t - df1 / 2 + 1
    f_statistics = np.expm1(negative_log_wilks / t) * df2 / df1
    return _build_test_records(np.exp(-negative_log_wilks), f_statistics, df1, df2, invalid_reason)


def _compute_overall_tests(
    eigenvalues: np.ndarray, rank: int, df_classes: int, df_error: float, invalid_reason: str | None
) -> dict[str, Any]:
    """Return the tests of Pillai, Hotelling-Lawley and Roy for `eigenvalues` (n_eigenvalues,).

    `s` and `r` are the minimum and the maximum of `rank` and `df_classes`.
    """
    s = min(rank, df_classes)
    r = max(rank, df_classes)
    pillai = (eigenvalues / (1 + eigenvalues)).sum()
    hotelling_lawley = eigenvalues.sum()
    roy = eigenvalues[0]
    pillai_complement = (1 / (1 + eigenvalues)).sum()  # This is s - pillai, without cancellation.
    df1 = np.array([s * r, s * r, r])
    df2 = np.array([s * (df_error - rank + s), s * (df_error - rank - 1) + 2, df_error - r + df_classes])
    f_statistics = np.array([pillai / pillai_complement, hotelling_lawley / s, roy]) * df2 / df1
    records = _build_test_records([pillai, hotelling_lawley, roy], f_statistics, df1, df2, invalid_reason)
    return dict(zip(("pillai", "hotelling_lawley", "roy"), records, strict=True))


def _multiply_shrunk_within(solution: Solution, components: np.ndarray) -> np.ndarray:
    """Return W, shrunk towards its diagonal, times `components` (n_features, n_components)."""
    within = solution.scatter.within
    full_term = (1 - solution.shrinkage) * (within @ components)
    diagonal_term = solution.shrinkage * within.diagonal()[:, None] * components
    return full_term + diagonal_term


def _compute_coefficients(solution: Solution) -> dict[str, Any]:
    """Return the (n_features, n_components) standardized coefficients and within-class structure correlations."""
    components = solution.discriminant.projection[:, :MAX_COEFFICIENT_COMPONENTS]
    covariances = _multiply_shrunk_within(solution, components)
    component_scales = np.sqrt((components * covariances).sum(axis=0))
    feature_scales = np.sqrt(np.abs(solution.scatter.within.diagonal()))[:, None]
    structure = np.divide(
        covariances, feature_scales * component_scales, out=np.zeros(components.shape), where=feature_scales > 0
    )
    return {"standardized": (components * feature_scales / component_scales).tolist(), "structure": structure.tolist()}


def _compute_feature_tests(solution: Solution, statistics: SolverStatistics, df_error: float) -> dict[str, Any]:
    """Return the one-way ANOVA of each feature, which does not depend on any option of the fit."""
    df_classes = len(statistics.labels) - 1
    between = (compute_deviations(statistics.means, statistics.counts) ** 2).sum(axis=0)
    f_statistics = between / df_classes / (statistics.within.diagonal() / df_error)
    f_statistics = np.where(df_error > 0, f_statistics, np.nan)
    return {
        "F": _to_json_floats(f_statistics),
        "df1": df_classes,
        "df2": df_error,
        "p": _compute_p_values(f_statistics, df_classes, df_error),
    }


def _compute_step_tests(steps: tuple[SelectionStep, ...], df_classes: int) -> list[dict[str, Any]]:
    """Return, for each of `steps`, the cumulative Wilks' lambda and the partial F test of the added feature."""
    gains, df_error = np.array([(step.gain, step.df_error) for step in steps]).T
    wilks = np.exp(-np.log1p(gains).cumsum())
    df1 = np.full(len(steps), df_classes)
    records = _build_test_records(wilks, gains * df_error / df_classes, df1, df_error, None)
    return [
        {"feature": step.name, "wilks": record.pop("value"), **record}
        for step, record in zip(steps, records, strict=True)
    ]


def _compute_two_class_tests(
    solution: Solution, feature_tests: dict[str, Any], df_error: float, invalid_reason: str | None
) -> dict[str, Any]:
    """Return Fisher's linear function, Hotelling's T^2 test and each feature's t statistic (Rencher, chapter 5)."""
    first_weight, second_weight = solution.scatter.counts
    rank = len(solution.retained_indices)
    mean_difference = solution.scatter.means[0] - solution.scatter.means[1]
    component = solution.discriminant.projection[:, 0]  # It is parallel to inv(W) @ mean_difference.
    score_scatter = component @ _multiply_shrunk_within(solution, component[:, None])[:, 0]
    scale = df_error * (component @ mean_difference) / score_scatter
    coefficients = component * scale
    effective_weight = first_weight * second_weight / (first_weight + second_weight)
    t_squared = effective_weight * (coefficients @ mean_difference)
    df2 = df_error - rank + 1
    f_statistic = t_squared * df2 / (df_error * rank)
    return {
        "fisher_function": coefficients.tolist(),
        "hotelling_t2": _build_test_records([t_squared], [f_statistic], [rank], [df2], invalid_reason)[0],
        "t": _to_json_floats(np.sign(mean_difference) * np.sqrt(np.array(feature_tests["F"], float))),
    }
