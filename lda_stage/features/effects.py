"""The importance and the fitted curve of each input column of a model with a basis, as JSON-compatible data.

The scores are split into one function of each column and a remainder, the interactions. Under a spline basis there is
no remainder. With kernels, the scores are regressed on the other terms: the closest additive model of the fitted rows.
"""

from typing import Any

import numpy as np

from lda_stage.features.basis import Basis
from lda_stage.features.encoder import FeatureEncoder
from lda_stage.fisher.ridge import RELATIVE_RIDGE
from lda_stage.fisher.solver import Solution

MAX_CURVE_COMPONENTS = 3  # This limits the size of model.json.
_MIN_RIDGE = 1.0  # for rows of mean weight 1; the penalty splits an effect evenly between dependent terms


def compute_feature_effects(solution: Solution, encoder: FeatureEncoder) -> list[dict[str, Any]]:
    """Return a record for each input column, by descending importance. The importances sum to 1."""
    basis = encoder.basis
    total = solution.scatter.total
    assert basis and isinstance(total, np.ndarray)
    projection = solution.discriminant.projection[:, : solution.discriminant.n_discriminants]
    # Each component counts in proportion to its eigenvalue, regardless of its scaling.
    component_weights = solution.eigenvalues[: projection.shape[1]] / (projection * (total @ projection)).sum(axis=0)

    def compute_variance(indices: np.ndarray, coefficients: np.ndarray) -> float:
        return float(((total[np.ix_(indices, indices)] @ coefficients) * coefficients).sum(axis=0) @ component_weights)

    column_indices = _assign_columns(encoder, basis)
    coefficients = _fit_additive_scores(solution, projection, column_indices)
    groups = [np.flatnonzero(column_indices == index) for index in range(len(encoder.schema.column_names))]
    main_variances = np.array([compute_variance(indices, coefficients[indices]) for indices in groups])
    interaction_variance = compute_variance(np.arange(len(total)), projection - coefficients)
    kernels = slice(len(total) - len(basis.centers), None)
    kernel_variances = total.diagonal()[kernels] * (projection[kernels] ** 2 @ component_weights)
    interactions = interaction_variance * _attribute_kernels(encoder, basis, column_indices, kernel_variances)
    variances = (main_variances + interactions).clip(0)
    total_variance = variances.sum() or 1.0

    curves = _describe_curves(encoder, basis, coefficients[:, :MAX_CURVE_COMPONENTS], solution.scatter.mean, groups)
    return [
        {
            "feature": encoder.schema.column_names[index],
            "importance": float(variances[index] / total_variance),
            "interactions": float(max(interactions[index], 0) / total_variance),
            **curves[index],
        }
        for index in np.argsort(-variances, kind="stable").tolist()
    ]


def _assign_columns(encoder: FeatureEncoder, basis: Basis) -> np.ndarray:
    """Return the (n_features,) index of each feature's input column, or -1 for a kernel or a replaced scalar."""
    schema = encoder.schema
    widths = [column.width for column in schema.features] + [column.n_indicators for column in schema.categorical]
    input_columns = np.arange(len(widths)).repeat(widths)
    term_columns = input_columns[np.append(basis.ramp_features, basis.missing_features)]
    input_columns[np.setdiff1d(np.arange(schema.n_numeric), basis.linear_features)] = -1
    return np.concatenate([input_columns, term_columns, np.full(len(basis.centers), -1)])


def _fit_additive_scores(solution: Solution, projection: np.ndarray, column_indices: np.ndarray) -> np.ndarray:
    """Return the (n_features, n_components) coefficients of the additive function closest to `projection`."""
    total = solution.scatter.total
    assert isinstance(total, np.ndarray)
    is_additive = (column_indices >= 0) & (total.diagonal() > 0)
    coefficients = projection * is_additive[:, None]
    if np.array_equal(coefficients, projection):
        return coefficients
    gram = total[np.ix_(is_additive, is_additive)]
    mean_weight = solution.scatter.counts.sum() / solution.statistics.row_counts.sum()
    gram[np.diag_indices_from(gram)] += np.minimum(_MIN_RIDGE * mean_weight, gram.diagonal())
    gram[np.diag_indices_from(gram)] *= 1 + RELATIVE_RIDGE
    coefficients[is_additive] = np.linalg.solve(gram, (total @ projection)[is_additive])
    return coefficients


def _attribute_kernels(
    encoder: FeatureEncoder, basis: Basis, column_indices: np.ndarray, kernel_variances: np.ndarray
) -> np.ndarray:
    """Return (n_columns,) fractions of the interactions, by the precisions of the kernels along each column.

    Coordinates that combine several columns are ignored.
    """
    n_input_features = encoder.n_input_features
    input_indices = np.append(basis.linear_features, n_input_features + np.arange(basis.n_additive_terms))
    is_used = np.zeros((len(encoder.schema.column_names), basis.precisions.shape[1]), bool)
    np.logical_or.at(is_used, column_indices[input_indices], basis.coordinate_weights != 0)
    for index, lookup in enumerate(basis.coordinate_lookups, len(encoder.schema.features)):
        is_used[index] = lookup.any(axis=0)
    if np.any(is_single := is_used.sum(axis=0) == 1):
        is_used &= is_single
    reliances = is_used @ (kernel_variances @ basis.precisions)
    return reliances / (reliances.sum() or 1.0)


def _describe_curves(
    encoder: FeatureEncoder, basis: Basis, coefficients: np.ndarray, means: np.ndarray, groups: list[np.ndarray]
) -> list[dict[str, Any]]:
    """Return each column's contribution to the scores, with a mean of zero, at its knots or for its categories.

    `coefficients` is (n_features, n_components), `means` is (n_features,), and `groups` has each column's features.
    """
    schema = encoder.schema
    first_ramp = encoder.n_input_features
    curves: list[dict[str, Any]] = []
    feature_index = 0
    for column, indices in zip(schema.features, groups, strict=False):
        is_own_ramp = basis.ramp_features == feature_index
        curve: dict[str, Any] = {}
        if not column.length and is_own_ramp.any():
            lower_knots, upper_knots = basis.ramp_lower[is_own_ramp], basis.ramp_upper[is_own_ramp]
            knots = np.union1d(lower_knots, upper_knots)
            ramps = (
                (np.append(knots, basis.fill_values[feature_index])[:, None] - lower_knots)
                / (upper_knots - lower_knots)
            ).clip(0, 1)
            ramp_indices = first_ramp + np.flatnonzero(is_own_ramp)
            effects = ramps @ coefficients[ramp_indices] - means[indices] @ coefficients[indices]
            curve = {"knots": knots.tolist(), "effects": effects[:-1].tolist()}
            if feature_index in basis.missing_features:
                curve["missing_effect"] = (effects[-1] + coefficients[indices[-1]]).tolist()
        curves.append(curve)
        feature_index += column.width
    for categorical_column, indices in zip(schema.categorical, groups[len(curves) :], strict=True):
        effects = coefficients[indices] - means[indices] @ coefficients[indices]
        categories = [name.removeprefix(f"{categorical_column.name}=") for name in categorical_column.indicator_names]
        curves.append({"categories": categories, "effects": effects.tolist()})
    return curves
