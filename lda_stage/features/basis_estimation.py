"""Estimation of a Basis from a sample of labelled rows. The result depends only on the rows and their order.

An additive model of ramps and category indicators is fitted first. That model defines the kernels' coordinates
and initial importances, and the kernels are then trained on its residuals.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lda_stage.features.basis import INDICATOR_PENALTY, TILE_ROW_COUNT, Basis, BasisKind
from lda_stage.features.categorical import CategoricalFeature, EncodedCategories
from lda_stage.features.frequency_sketch import FrequencySketch
from lda_stage.features.schema import FeatureSchema
from lda_stage.fisher.calibration import estimate_temperature
from lda_stage.fisher.kernels import compute_kernels, train_kernels
from lda_stage.fisher.ridge import RidgeProblem

MAX_SAMPLE_CATEGORIES = 128  # for each categorical column

_MAX_SAMPLE_ROWS = 20_000
_MIN_SAMPLE_ROWS = 2_000
_MAX_SAMPLE_VALUES = 4_000_000
_MAX_AUTO_RAMPS = 640
_ROWS_PER_CENTER = 8
_MAX_TARGETS = 32
_MAX_INPUT_COORDINATES = 56
_MAX_SCORE_COORDINATES = 8
_MAX_VECTOR_COORDINATES = 32
_SCORE_IMPORTANCE = 0.2  # the fraction of the initial precision assigned to the additive model's predictions
_TARGET_POWER = 0.25  # At 0, a class weighs as its prior does; at 0.5, all classes weigh the same.
# A weaker penalty must be better by this many standard errors, so that small samples yield a linear fit.
_TOLERANCE = 1.0
# The candidate penalties, strongest first. That of a linear function is relative to its variance.
_LINEAR_PENALTIES = (1000.0, 100.0, 10.0, 1.0)
_RAMP_PENALTIES = (1e4, 300.0, 30.0, 3.0)
_KERNEL_PENALTIES = (1e4, 200.0, 30.0, 3.0, 0.3, 0.03)


@dataclass(frozen=True)
class BasisSample:
    """The labelled rows from which a basis is estimated."""

    values: np.ndarray  # (n_rows, n_numeric) with missing values not imputed
    categories: tuple[EncodedCategories, ...]
    class_indices: np.ndarray  # (n_rows,) non-negative
    weights: np.ndarray  # (n_rows,) positive; only their ratios matter

    def take_rows(self, row_indices: np.ndarray) -> BasisSample:
        categories = tuple(
            replace(encoded_column, indices=encoded_column.indices[row_indices]) for encoded_column in self.categories
        )
        return BasisSample(
            self.values[row_indices], categories, self.class_indices[row_indices], self.weights[row_indices]
        )


@dataclass(frozen=True)
class AdditiveModel:
    """A ridge regression on the linear features, the additive terms of `basis` and the indicators of `categorical`."""

    basis: Basis  # without kernels
    categorical: tuple[CategoricalFeature, ...]
    columns: np.ndarray  # (n_rows, n_columns) float32, with the linear features divided by `linear_scales`
    linear_scales: np.ndarray  # (n_linear,)
    targets: np.ndarray  # (n_rows, n_targets)
    penalties: np.ndarray  # (n_columns,)
    coefficients: np.ndarray  # (n_columns, n_targets) fitted without the validation rows

    @property
    def n_numeric_columns(self) -> int:
        return len(self.basis.linear_features) + self.basis.n_additive_terms

    @property
    def category_columns(self) -> list[np.ndarray]:
        """The indices in `columns` of each categorical column's indicators, of which the last is for other values."""
        stops = np.cumsum([self.n_numeric_columns, *(len(column.values) + 1 for column in self.categorical)])
        return list(map(np.arange, stops[:-1], stops[1:], strict=True))


def get_sample_row_limit(schema: FeatureSchema) -> int:
    """Return the maximum number of rows from which the basis of `schema` is estimated."""
    return int(np.clip(_MAX_SAMPLE_VALUES // schema.row_width, _MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS))


def select_sample_rows(class_indices: np.ndarray, priorities: np.ndarray, max_rows: int) -> np.ndarray:
    """Return the indices of the rows of lowest `priorities` in each class, ordered by class and priority.

    All classes have one quota: the largest that selects at most `max_rows` rows, and at least 1. More rows can only
    lower the quota, so selecting from the union of two selections equals selecting from all their rows.
    """
    order = np.lexsort((priorities, class_indices))
    sorted_classes = class_indices[order]
    ranks = np.arange(len(order)) - np.searchsorted(sorted_classes, sorted_classes)
    quota = np.searchsorted(np.bincount(ranks).cumsum(), max_rows, side="right")
    return order[ranks < max(quota, 1)]


def weight_by_class(sample: BasisSample, class_row_counts: np.ndarray) -> BasisSample:
    """Return `sample` weighted to represent the `class_row_counts` (n_classes,) rows from which it was selected."""
    sampled_counts = np.bincount(sample.class_indices)[sample.class_indices]
    return replace(sample, weights=sample.weights * class_row_counts[sample.class_indices] / sampled_counts)


def count_max_terms(schema: FeatureSchema, basis_type: str, knots: int | str, centers: int, n_rows: int) -> int:
    """Return an upper bound on the number of terms that `estimate_basis` produces for `n_rows` rows."""
    if basis_type == "linear":
        return 0
    n_rows = min(n_rows, get_sample_row_limit(schema))
    n_scalars = sum(feature.length is None for feature in schema.features)
    n_additive_terms = n_scalars * (min(_resolve_knot_count(knots, n_scalars, n_rows), n_rows) + 1)
    return n_additive_terms + (min(centers, n_rows // _ROWS_PER_CENTER) if basis_type == "rbf" else 0)


def estimate_basis(
    sample: BasisSample, schema: FeatureSchema, basis_type: BasisKind, knots: int | str = "auto", centers: int = 512
) -> Basis:
    """Return the basis of `sample`, whose columns are those of `schema`. A sample above the row limit is subsampled.

    The `spline` basis of a sample equals its `rbf` basis without the kernels.
    """
    sample = prepare_sample(sample, schema)
    additive_model = fit_additive_model(sample, schema, knots)
    n_centers = min(centers, len(sample.weights) // _ROWS_PER_CENTER) if basis_type == "rbf" else 0
    return replace(
        _add_kernels(additive_model, sample, n_centers) if n_centers else additive_model.basis, kind=basis_type
    )


def remove_kernels(basis: Basis) -> Basis:
    """Return the `spline` basis that `basis` contains. Its terms are the first terms of `basis`."""
    n_inputs = len(basis.coordinate_weights)
    return replace(
        basis,
        kind="spline",
        coordinate_weights=np.zeros((n_inputs, 0)),
        categorical=(),
        coordinate_lookups=(),
        centers=np.zeros((0, 0)),
        precisions=np.zeros((0, 0)),
        penalties=basis.penalties[:n_inputs],
        temperatures=basis.temperatures[:1],
    )


def prepare_sample(sample: BasisSample, schema: FeatureSchema) -> BasisSample:
    """Return `sample` truncated to the row limit, shuffled, with a mean weight of 1."""
    generator = np.random.default_rng(0)
    priorities = generator.random(len(sample.weights))
    row_indices = select_sample_rows(sample.class_indices, priorities, get_sample_row_limit(schema))
    sample = weight_by_class(sample.take_rows(generator.permutation(row_indices)), np.bincount(sample.class_indices))
    return replace(sample, values=sample.values.astype(np.float64), weights=sample.weights / sample.weights.mean())


def _count_validation_rows(n_rows: int) -> int:
    return min(n_rows // 4, 3000)


def _resolve_knot_count(knots: int | str, n_scalars: int, n_rows: int) -> int:
    if isinstance(knots, int):
        return knots
    n_scalars = max(n_scalars, 1)
    return min(int(np.clip(n_rows // (20 * n_scalars), 10, 32)), max(_MAX_AUTO_RAMPS // n_scalars, 4))


def _compute_knots(values: np.ndarray, knot_count: int) -> np.ndarray:
    """Return up to `knot_count` sorted quantiles of the finite `values` (n_rows,), with the minimum and the maximum.

    No distinct value weighs more than one knot, or a feature that is mostly zero would have few distinct knots.
    """
    distinct_values, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    if len(distinct_values) <= knot_count:
        return distinct_values
    capped_counts = counts
    for _ in range(8):
        capped_counts = np.minimum(counts, capped_counts.sum() / knot_count)
    positions = capped_counts.cumsum() - capped_counts / 2
    return np.unique(distinct_values[np.searchsorted(positions, np.linspace(positions[0], positions[-1], knot_count))])


def _build_spline_basis(sample: BasisSample, schema: FeatureSchema, knots: int | str) -> tuple[Basis, np.ndarray]:
    """Return a basis without penalties, and the (n_ramps,) mask of the ramps that span all knots of their feature.

    Such a ramp is redundant, but has a separate penalty, so that a strongly penalized spline is a line, not a constant.
    """
    is_scalar = np.array([feature.length is None for feature in schema.features for _ in range(feature.width)], bool)
    knot_count = _resolve_knot_count(knots, int(is_scalar.sum()), len(sample.weights))
    ramps: list[tuple[int, float, float, bool]] = []
    for index in np.flatnonzero(is_scalar).tolist():
        positions = _compute_knots(sample.values[:, index], knot_count)
        if len(positions) > 1:
            ramps.append((index, positions[0], positions[-1], True))
        if len(positions) > 2:
            ramps += [(index, positions[number - 1], positions[number], False) for number in range(1, len(positions))]
    ramp_features, ramp_lower, ramp_upper, is_full_range = np.array(ramps).reshape(-1, 4).T
    is_finite = np.isfinite(sample.values)
    observed_weights = sample.weights[:, None] * is_finite
    fractions = observed_weights / np.maximum(observed_weights.sum(axis=0), np.finfo(float).tiny)
    linear_features = np.flatnonzero(~is_scalar)
    missing_features = np.flatnonzero(is_scalar & ~is_finite.all(axis=0))
    # The means are relative to an observed value, so that they are exact for a constant feature.
    origins = np.where(is_finite.any(axis=0), sample.values[is_finite.argmax(axis=0), np.arange(len(is_scalar))], 0)
    basis = Basis(
        kind="spline",
        fill_values=origins + (fractions * np.where(is_finite, sample.values - origins, 0)).sum(axis=0),
        linear_features=linear_features,
        ramp_features=ramp_features.astype(np.int64),
        ramp_lower=ramp_lower.copy(),
        ramp_upper=ramp_upper.copy(),
        missing_features=missing_features,
        coordinate_weights=np.zeros((len(linear_features) + len(ramps) + len(missing_features), 0)),
        categorical=(),
        coordinate_lookups=(),
        centers=np.zeros((0, 0)),
        precisions=np.zeros((0, 0)),
        penalties=np.zeros(0),
        temperatures=np.ones(1),
    )
    return basis, is_full_range.astype(bool)


def _select_categories(column: CategoricalFeature, encoded_column: EncodedCategories) -> CategoricalFeature:
    counts = np.bincount(encoded_column.indices, minlength=len(encoded_column.category_keys)).astype(np.float64)
    sketch, _ = FrequencySketch().add_counts(encoded_column.category_keys, counts)
    return sketch.select_categories(column, MAX_SAMPLE_CATEGORIES, was_pruned=False)


def _build_targets(sample: BasisSample) -> np.ndarray:
    """Return the (n_rows, n_targets) centered class indicators, randomly projected if there are many classes."""
    _, class_indices = np.unique(sample.class_indices, return_inverse=True)
    priors = np.bincount(class_indices, sample.weights) / sample.weights.sum()
    if len(priors) <= _MAX_TARGETS:
        class_targets = np.eye(len(priors))
    else:
        class_targets = np.random.default_rng(0).standard_normal((len(priors), _MAX_TARGETS))
    class_targets /= priors[:, None] ** _TARGET_POWER
    return (class_targets - priors @ class_targets)[class_indices].astype(np.float32)


def fit_additive_model(sample: BasisSample, schema: FeatureSchema, knots: int | str) -> AdditiveModel:
    basis, is_full_range = _build_spline_basis(sample, schema, knots)
    categorical_columns = tuple(map(_select_categories, schema.categorical, sample.categories, strict=True))
    linear_values = (basis.impute_values(sample.values) - basis.fill_values)[:, basis.linear_features]
    linear_scales = linear_values.std(axis=0)
    linear_scales[linear_scales == 0] = 1
    n_rows = len(sample.weights)
    terms = np.empty((n_rows, basis.n_terms), np.float32)
    for start in range(0, n_rows, TILE_ROW_COUNT):
        terms[start : start + TILE_ROW_COUNT] = basis.compute_terms(sample.values[start : start + TILE_ROW_COUNT], ())
    indicators = [
        encoded_column.get_category_indices(column)[:, None] == np.arange(len(column.values) + 1)
        for encoded_column, column in zip(sample.categories, categorical_columns, strict=True)
    ]
    columns = np.hstack([linear_values / linear_scales, terms, *indicators], dtype=np.float32)
    targets = _build_targets(sample)
    problem = RidgeProblem.from_rows(columns.copy(), targets, sample.weights)

    n_linear = len(linear_scales)
    line_indices = np.append(np.arange(n_linear), n_linear + np.flatnonzero(is_full_range))
    segment_indices = n_linear + np.flatnonzero(~is_full_range)
    line_variances = np.maximum(problem.gram.diagonal()[line_indices] / n_rows, 1e-12)
    penalties = np.full(columns.shape[1], INDICATOR_PENALTY)
    candidates = _vary_penalties(penalties, line_indices, [scale * line_variances for scale in _LINEAR_PENALTIES])
    # The penalty of the lines is selected first, in a model without the segments.
    other_indices = np.delete(np.arange(len(penalties)), segment_indices)
    candidates = [candidate[other_indices] for candidate in candidates]
    penalties[other_indices] = problem.select_columns(other_indices).select_penalties(candidates, n_rows, tolerance=0)
    candidates = _vary_penalties(penalties, segment_indices, _RAMP_PENALTIES)
    penalties = problem.select_penalties(candidates, n_rows, _TOLERANCE)

    basis_penalties = np.append(penalties[:n_linear] * linear_scales**2, penalties[n_linear : n_linear + basis.n_terms])
    coefficients = problem.solve(penalties, _count_validation_rows(n_rows)).astype(np.float32)
    temperature = estimate_temperature(problem, penalties, sample.class_indices, sample.weights, n_rows)
    basis = replace(basis, penalties=basis_penalties, temperatures=np.array([temperature]))
    return AdditiveModel(basis, categorical_columns, columns, linear_scales, targets, penalties, coefficients)


def _vary_penalties(
    penalties: np.ndarray, column_indices: np.ndarray, alternatives: Sequence[float | np.ndarray]
) -> list[np.ndarray]:
    """Return a copy of `penalties` for each of `alternatives`, which replaces the elements at `column_indices`."""
    candidates = np.tile(penalties, (len(alternatives), 1))
    for candidate, alternative in zip(candidates, alternatives, strict=True):
        candidate[column_indices] = alternative
    return list(candidates)


def _compute_principal_axes(x: np.ndarray, max_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the leading standard deviations of `x` (n_rows, n_columns), and their (n_columns, n_axes) directions."""
    centered_rows = x - x.mean(axis=0)
    variances, directions = np.linalg.eigh((centered_rows.T @ centered_rows).astype(np.float64) / len(x))
    order = np.flatnonzero(variances > 1e-5 * variances[-1])[::-1][:max_count]
    return np.sqrt(variances[order]), directions[:, order]


def _build_coordinates(additive_model: AdditiveModel) -> tuple[np.ndarray, np.ndarray]:
    """Return the (n_columns, n_coordinates) map from `additive.columns` to coordinates, and their importances.

    A scalar contributes its approximate rank, a categorical column its effects on the predictions, and the vector
    elements their principal components. The predictions themselves are coordinates too.
    """
    basis = additive_model.basis
    columns = additive_model.columns[:4000]
    coefficients = additive_model.coefficients
    n_linear = len(basis.linear_features)
    n_ramps = len(basis.ramp_features)
    candidates: list[tuple[float, np.ndarray, np.ndarray]] = []  # importance, column indices and their weights

    def compute_effects(column_indices: np.ndarray) -> np.ndarray:
        return columns[:, column_indices] @ coefficients[column_indices]

    def compute_importance(column_indices: np.ndarray) -> float:
        return float(np.linalg.norm(compute_effects(column_indices).std(axis=0)))

    for feature_index in np.unique(basis.ramp_features):
        indices = n_linear + np.flatnonzero(basis.ramp_features == feature_index)
        candidates.append((compute_importance(indices), indices, np.ones(len(indices))))
    for indices in np.arange(n_linear + n_ramps, additive_model.n_numeric_columns)[:, None]:
        candidates.append((compute_importance(indices) / 3, indices, np.ones(1)))
    for indices in additive_model.category_columns:
        deviations, directions = _compute_principal_axes(compute_effects(indices), 2)
        for deviation, direction in zip(deviations, directions.T, strict=True):
            candidates.append((deviation, indices, coefficients[indices] @ direction))
    if n_linear:
        indices = np.arange(n_linear)
        deviations, directions = _compute_principal_axes(columns[:, :n_linear], _MAX_VECTOR_COORDINATES)
        importances = compute_importance(indices) * deviations / np.linalg.norm(deviations)
        candidates += [(importance, indices, axis) for importance, axis in zip(importances, directions.T, strict=True)]

    candidates = sorted(candidates, key=lambda candidate: -candidate[0])[:_MAX_INPUT_COORDINATES]
    input_weights = np.zeros((len(coefficients), len(candidates)))
    for coordinate_weights, (_, indices, weights) in zip(input_weights.T, candidates, strict=True):
        coordinate_weights[indices] = weights
    importances = np.array([candidate[0] for candidate in candidates]) + 1e-12
    importances += 0.05 * importances.sum() / max(len(importances), 1)  # An interaction can have no additive effect.
    _, score_directions = _compute_principal_axes(columns @ coefficients, _MAX_SCORE_COORDINATES)
    n_scores = score_directions.shape[1]
    importances = np.append(
        (1 - _SCORE_IMPORTANCE) * importances / importances.sum(), np.full(n_scores, _SCORE_IMPORTANCE) / n_scores
    )
    return np.hstack([input_weights, coefficients @ score_directions]), importances


def _add_kernels(additive_model: AdditiveModel, sample: BasisSample, n_centers: int) -> Basis:
    if not np.ptp(additive_model.columns, axis=0).any():
        return additive_model.basis
    coordinate_weights, importances = _build_coordinates(additive_model)
    coordinates = additive_model.columns @ coordinate_weights.astype(np.float32)
    means = coordinates.mean(axis=0, dtype=np.float64)
    scales = coordinates.std(axis=0, dtype=np.float64)
    scales[scales == 0] = 1
    coordinates = ((coordinates - means) / scales).astype(np.float32)
    coordinate_weights /= scales

    residuals = additive_model.targets - additive_model.columns @ additive_model.coefficients
    residuals -= np.average(residuals, axis=0, weights=sample.weights)
    validation_row_count = _count_validation_rows(len(residuals))
    centers, precisions = train_kernels(
        coordinates, importances, residuals, sample.weights, n_centers, validation_row_count
    )
    columns = np.hstack([additive_model.columns, compute_kernels(coordinates, centers, precisions)])
    problem = RidgeProblem.from_rows(columns, additive_model.targets, sample.weights)
    candidates = [np.append(additive_model.penalties, np.full(n_centers, penalty)) for penalty in _KERNEL_PENALTIES]
    # Kernels lower the squared error even of Gaussian classes, by saturating the scores, which harms their order.
    penalties = problem.select_penalties(candidates, validation_row_count, _TOLERANCE, by_ranking=True)
    temperature = estimate_temperature(problem, penalties, sample.class_indices, sample.weights, validation_row_count)

    lookups = []
    for indices in additive_model.category_columns:
        lookup = coordinate_weights[indices]
        if not additive_model.columns[:, indices[-1]].any():  # An unseen value maps to the mean effect.
            lookup[-1] = np.average(additive_model.columns[:, indices], axis=0, weights=sample.weights) @ lookup
        lookups.append(lookup)
    coordinate_weights[: len(additive_model.linear_scales)] /= additive_model.linear_scales[:, None]
    return replace(
        additive_model.basis,
        coordinate_weights=coordinate_weights[: additive_model.n_numeric_columns],
        categorical=additive_model.categorical,
        coordinate_lookups=tuple(lookups),
        centers=centers + means / scales,
        precisions=precisions.astype(np.float64),
        penalties=np.append(additive_model.basis.penalties, penalties[-n_centers:]),
        temperatures=np.append(additive_model.basis.temperatures, temperature),
    )
