"""The scoring function that pass 2, `Model.transform` and `tune` share. `sql` and `onnx` translate it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lda_stage.features.basis import TILE_ROW_COUNT, Basis
from lda_stage.features.categorical import add_lookups
from lda_stage.fisher.discriminant import Discriminant


@dataclass(frozen=True)
class Scorer:
    """A projection of the numeric features, plus one lookup table for each categorical column and any basis."""

    discriminant: Discriminant  # restricted to the numeric features
    lookups: tuple[np.ndarray, ...] = ()  # each (n_values + 1, n_components); the last row is for any other value
    basis: Basis | None = None
    term_discriminant: Discriminant | None = None  # restricted to the terms of `basis`

    def allocate_scores(self, row_count: int) -> np.ndarray:
        """Return an uninitialized (row_count, n_components) array, column-major for the Parquet writer."""
        return np.empty((self.discriminant.n_components, row_count)).T

    def score_block(self, values: np.ndarray, category_indices: Sequence[np.ndarray], out: np.ndarray) -> None:
        """Write the scores of one block of rows to `out`, a row slice of the result of `allocate_scores`.

        `values` (n_rows, n_numeric_features) is the result of `apply_missing_policy`, without fill values if there is
        a basis. `category_indices` is the result of `FeatureEncoder.get_category_indices`.
        """
        self.discriminant.transform(self.basis.impute_values(values) if self.basis else values, out)
        add_lookups(out, self.lookups, category_indices[: len(self.lookups)])
        if self.basis and self.term_discriminant:
            for start in range(0, len(values), TILE_ROW_COUNT):
                tile = slice(start, start + TILE_ROW_COUNT)
                basis_indices = [indices[tile] for indices in category_indices[len(self.lookups) :]]
                out[tile] += self.term_discriminant.transform(self.basis.compute_terms(values[tile], basis_indices))
