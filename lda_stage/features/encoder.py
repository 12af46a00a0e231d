"""The complete mapping from input columns to the rows of a model's projection."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lda_stage.features.basis import Basis
from lda_stage.features.categorical import CategoricalFeature, EncodedCategories, append_indicators
from lda_stage.features.schema import FeatureSchema


@dataclass(frozen=True)
class FeatureEncoder:
    """The features of a model, in order: numeric features, category indicators and the terms of `basis`."""

    schema: FeatureSchema
    basis: Basis | None = None

    @property
    def feature_names(self) -> list[str]:
        input_names = self.schema.feature_names
        return input_names + self.basis.get_term_names(input_names) if self.basis else input_names

    @property
    def n_input_features(self) -> int:
        """The number of numeric features and category indicators."""
        return self.schema.n_numeric + sum(column.n_indicators for column in self.schema.categorical)

    @property
    def lookup_columns(self) -> tuple[CategoricalFeature, ...]:
        """The categorical columns with the categories of the model, and again with those of the basis."""
        return self.schema.categorical + (self.basis.categorical if self.basis else ())

    def get_category_indices(self, categories: Sequence[EncodedCategories]) -> list[np.ndarray]:
        """Return the (n_rows,) indices of `categories` for each of `lookup_columns`."""
        columns = zip(categories, self.schema.categorical, strict=True)
        indices = [encoded_column.get_category_indices(column) for encoded_column, column in columns]
        return indices + self.basis.get_category_indices(categories) if self.basis else indices

    def encode_rows(self, values: np.ndarray, categories: Sequence[EncodedCategories]) -> np.ndarray:
        """Return the (n_rows, n_features) matrix of `values` (n_rows, n_numeric) and `categories`.

        With a basis, missing `values` must not be imputed.
        """
        imputed_values = self.basis.impute_values(values) if self.basis else values
        features = append_indicators(imputed_values, categories, self.schema.categorical, np.arange(len(values)))
        if not self.basis:
            return features
        return np.hstack([features, self.basis.compute_terms(values, self.basis.get_category_indices(categories))])
