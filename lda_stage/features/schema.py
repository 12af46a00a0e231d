"""The mapping from input columns to a model's features."""

from dataclasses import dataclass, replace

import numpy as np

from lda_stage.features.categorical import CategoricalFeature, get_indicator_slices
from lda_stage.features.derived import get_derivations, get_stored_columns
from lda_stage.features.numeric import NumericFeature, get_element_names
from lda_stage.predicates.derivation import Derivation


@dataclass(frozen=True)
class FeatureSchema:
    """The input columns of a model. In feature order, numeric features precede indicators."""

    features: tuple[NumericFeature, ...]
    categorical: tuple[CategoricalFeature, ...] = ()

    @property
    def column_names(self) -> list[str]:
        return [column.name for columns in (self.features, self.categorical) for column in columns]

    @property
    def derivations(self) -> dict[str, Derivation]:
        return get_derivations(self.features + self.categorical)

    @property
    def stored_names(self) -> list[str]:
        """`column_names` with each derived column replaced by the columns that it reads."""
        return [column.name for column in get_stored_columns(self.features + self.categorical)]

    @property
    def feature_names(self) -> list[str]:
        return get_element_names(self.features) + [
            name for column in self.categorical for name in column.indicator_names
        ]

    @property
    def n_numeric(self) -> int:
        """The number of features that are not indicators."""
        return sum(feature.width for feature in self.features)

    @property
    def indicator_slices(self) -> list[slice]:
        return get_indicator_slices(self.categorical, self.n_numeric)

    @property
    def row_width(self) -> int:
        """The number of values read per row, including vector elements that are not selected."""
        return sum(feature.length or 1 for feature in self.features) + len(self.categorical)

    def select_features(self, feature_indices: np.ndarray) -> FeatureSchema:
        """Return the schema restricted to the sorted `feature_indices` (n_selected,)."""
        numeric_widths = [feature.width for feature in self.features]
        indicator_counts = [column.n_indicators for column in self.categorical]
        return FeatureSchema(
            _restrict_columns(self.features, numeric_widths, 0, feature_indices),
            _restrict_columns(self.categorical, indicator_counts, self.n_numeric, feature_indices),
        )

    def drop_categories(self) -> FeatureSchema:
        """Return the schema with the same columns and no selected categories."""
        categorical_columns = tuple(replace(column, values=(), has_infrequent=False) for column in self.categorical)
        return FeatureSchema(self.features, categorical_columns)


def _restrict_columns[Column: (NumericFeature, CategoricalFeature)](
    columns: tuple[Column, ...], feature_counts: list[int], start: int, feature_indices: np.ndarray
) -> tuple[Column, ...]:
    """Restrict `columns`, which have `feature_counts` features each from the index `start`, to `feature_indices`."""
    retained_columns = []
    for column, feature_count in zip(columns, feature_counts, strict=True):
        lower, upper = np.searchsorted(feature_indices, [start, start + feature_count])
        selected_indices = tuple((feature_indices[lower:upper] - start).tolist())
        if selected_indices:
            is_partial = len(selected_indices) < feature_count
            retained_columns.append(replace(column, selected_indices=selected_indices) if is_partial else column)
        start += feature_count
    return tuple(retained_columns)
