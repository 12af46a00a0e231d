"""A fixed set of nonlinear functions of the input columns, called terms, which extend the features of a model.

LDA on such an expansion is flexible discriminant analysis (Hastie, Tibshirani and Buja 1994). In order, the terms are:

    ramps               clip((x - lower) / (upper - lower), 0, 1), whose weighted sum is a piecewise-linear spline
    missing indicators  1 if x is null, NaN or infinite, otherwise 0
    kernels             exp(-sum(precision * (coordinate - center) ** 2))

The ramps and the coordinates use x after imputation.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Literal

import numpy as np

from lda_stage.features.categorical import CategoricalFeature, EncodedCategories, add_lookups

BasisKind = Literal["spline", "rbf"]

INDICATOR_PENALTY = 1.0  # the ridge of a category indicator, for rows of mean weight 1
TILE_ROW_COUNT = 250  # The terms of this many rows fit in the CPU cache.
MIN_EXPONENT = -36.0  # Smaller kernel values are negligible, and their float32 products would be subnormal.


@dataclass(frozen=True, eq=False)
class Basis:
    """The parameters of the terms. A feature index refers to the numeric features of the model's `FeatureSchema`."""

    kind: BasisKind
    fill_values: np.ndarray  # (n_numeric,) the values that replace missing values
    linear_features: np.ndarray  # (n_linear,) the indices of vector elements, which have a coefficient and no ramps
    ramp_features: np.ndarray  # (n_ramps,) sorted feature indices
    ramp_lower: np.ndarray  # (n_ramps,)
    ramp_upper: np.ndarray  # (n_ramps,)
    missing_features: np.ndarray  # (n_missing,) the indices of the features that have a missing indicator
    # (n_linear + n_ramps + n_missing, n_coordinates) applied to the linear features minus their fill values, the ramps
    # and the missing indicators
    coordinate_weights: np.ndarray
    categorical: tuple[CategoricalFeature, ...]  # the categories of the sample, which can differ from the model's
    coordinate_lookups: tuple[np.ndarray, ...]  # each (n_values + 1, n_coordinates); the last row is for other values
    centers: np.ndarray  # (n_centers, n_coordinates)
    precisions: np.ndarray  # (n_centers, n_coordinates)
    penalties: np.ndarray  # (n_linear + n_terms,) the ridge on the diagonal of W, for rows of mean weight 1
    # The factor on the within-class variance that calibrates probabilities: without kernels, then with them, if any.
    temperatures: np.ndarray

    @property
    def n_additive_terms(self) -> int:
        """The number of ramps and missing indicators."""
        return len(self.ramp_features) + len(self.missing_features)

    @property
    def n_terms(self) -> int:
        return self.n_additive_terms + len(self.centers)

    @cached_property
    def digest(self) -> str:
        """A hash of all parameters."""
        categories = [(column.name, column.value_type, column.values) for column in self.categorical]
        digest = hashlib.sha256(json.dumps([self.kind, categories]).encode())
        values = [*(getattr(self, field.name) for field in fields(self)), *self.coordinate_lookups]
        for array in values:
            if isinstance(array, np.ndarray):
                digest.update(str(array.shape).encode())
                digest.update(np.asarray(array, "<f8").tobytes())
        return digest.hexdigest()

    def get_term_names(self, feature_names: Sequence[str]) -> list[str]:
        """Return names such as `ramp(x, 0)`, `missing(x)` and `kernel(0)`."""
        ramp_numbers = np.arange(len(self.ramp_features)) - np.searchsorted(self.ramp_features, self.ramp_features)
        ramps = zip(self.ramp_features.tolist(), ramp_numbers.tolist(), strict=True)
        names = [f"ramp({feature_names[feature_index]}, {number})" for feature_index, number in ramps]
        names += [f"missing({feature_names[feature_index]})" for feature_index in self.missing_features.tolist()]
        return names + [f"kernel({number})" for number in range(len(self.centers))]

    def get_feature_penalties(self, n_indicators: int) -> np.ndarray:
        """Return the (n_features,) ridge of a model's features.

        A scalar, which ramps replace, has an infinite ridge.
        """
        linear_penalties, term_penalties = np.split(self.penalties, [len(self.linear_features)])
        numeric_penalties = np.full(len(self.fill_values), np.inf)
        numeric_penalties[self.linear_features] = linear_penalties
        return np.concatenate([numeric_penalties, np.full(n_indicators, INDICATOR_PENALTY), term_penalties])

    def get_category_indices(self, categories: Sequence[EncodedCategories]) -> list[np.ndarray]:
        """Return the (n_rows,) row indices into each of `coordinate_lookups`, of which a spline basis has none."""
        return [categories[index].get_category_indices(column) for index, column in enumerate(self.categorical)]

    def impute_values(self, values: np.ndarray) -> np.ndarray:
        """Return `values` (n_rows, n_numeric) as float64, with non-finite values replaced by `fill_values`."""
        return np.where(np.isfinite(values), values, self.fill_values)

    def compute_terms(
        self, values: np.ndarray, category_indices: Sequence[np.ndarray], out: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the (n_rows, n_terms) terms of `values` (n_rows, n_numeric), in which missing values are not imputed.

        `category_indices` is the result of `get_category_indices`.
        """
        if out is None:
            out = np.empty((len(values), self.n_terms))
        for start in range(0, len(values), TILE_ROW_COUNT):
            tile = slice(start, start + TILE_ROW_COUNT)
            self._compute_tile(values[tile], [indices[tile] for indices in category_indices], out[tile])
        return out

    @np.errstate(over="ignore", invalid="ignore")  # Extreme values saturate a ramp, and are far from every center.
    def _compute_tile(self, values: np.ndarray, category_indices: Sequence[np.ndarray], out: np.ndarray) -> None:
        imputed_values = self.impute_values(values)
        ramps = imputed_values.repeat(self._ramp_counts, axis=1)
        ramps -= self.ramp_lower
        ramps /= self.ramp_upper - self.ramp_lower
        np.clip(ramps, 0, 1, out=out[:, : ramps.shape[1]])
        additive_terms = out[:, : self.n_additive_terms]
        additive_terms[:, ramps.shape[1] :] = ~np.isfinite(values[:, self.missing_features])
        if not len(self.centers):
            return
        n_linear = len(self.linear_features)
        coordinates = additive_terms @ self.coordinate_weights[n_linear:]
        if n_linear:
            coordinates += (imputed_values - self.fill_values)[:, self.linear_features] @ self.coordinate_weights[
                :n_linear
            ]
        add_lookups(coordinates, self.coordinate_lookups, category_indices)
        exponents = np.hstack([coordinates**2, coordinates, np.ones((len(values), 1))]) @ self.exponent_weights
        np.fmax(exponents, MIN_EXPONENT, out=exponents)
        np.exp(exponents, out=out[:, self.n_additive_terms :])

    @cached_property
    def _ramp_counts(self) -> np.ndarray:
        return np.bincount(self.ramp_features, minlength=len(self.fill_values))

    @cached_property
    def exponent_weights(self) -> np.ndarray:
        """The (2 n_coordinates + 1, n_centers) map from [coordinates ** 2, coordinates, 1] to the kernel exponents."""
        weighted_centers = self.precisions * self.centers
        return np.vstack([-self.precisions.T, 2 * weighted_centers.T, -(weighted_centers * self.centers).sum(axis=1)])
