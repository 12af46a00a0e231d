"""The fitted Model, which transforms and classifies in-memory data."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from lda_stage.arrow.class_labels import ClassNames, recode_table
from lda_stage.errors import DataError
from lda_stage.features.arrays import InvalidValueError, combine_chunks
from lda_stage.features.basis import Basis
from lda_stage.features.categorical import CategoricalFeature, get_indicator_slices
from lda_stage.features.category_keys import encode_categories
from lda_stage.features.dataframes import get_dense_rows, is_table, select_input_columns, to_matrix
from lda_stage.features.derived import derive_table_columns, get_stored_columns
from lda_stage.features.encoder import FeatureEncoder
from lda_stage.features.labels import get_label_values
from lda_stage.features.lazy import is_lazy, map_lazy_input
from lda_stage.features.numeric import FeatureMatrix, NumericFeature, apply_missing_policy
from lda_stage.features.records import RecordEncoder, Records, get_values, to_arrow_array, to_records
from lda_stage.features.schema import FeatureSchema
from lda_stage.features.scoring import Scorer
from lda_stage.fisher.accumulator import get_block_row_count
from lda_stage.fisher.discriminant import Discriminant
from lda_stage.fisher.statistics import Scatter
from lda_stage.predicates.derivation import Derivation

if TYPE_CHECKING:
    from lda_stage.validation.baseline import Baseline

ReadBlock = Callable[[int, int], np.ndarray]  # maps a start index and a row count to a feature matrix


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A fitted LDA model. It matches the columns of an array by position, and those of a table or a dict by name."""

    columns: tuple[NumericFeature, ...]  # the numeric input columns
    label: str
    labels: pa.Array  # (n_classes,) sorted
    discriminant: Discriminant
    scatter: Scatter
    eigenvalues: np.ndarray  # (n_discriminants,)
    explained_variance_ratio: np.ndarray  # (n_discriminants,)
    missing: str  # error, skip or mean
    fill_values: np.ndarray | None  # (n_features,) the values that the fit imputed
    settings: dict[str, Any]  # the settings of the fit
    compute_diagnostics: Callable[[], dict[str, Any]]  # lazy, because they are unused if the previous model is reused
    categorical: tuple[CategoricalFeature, ...] = ()
    candidate_schema: FeatureSchema | None = None  # the candidate columns of fit.select
    class_names: ClassNames = field(default_factory=dict)  # for ClassLabel columns; not part of model_id
    partition_baseline: Baseline | None = None  # for checks.validate_partitions; not part of model_id
    positive_index: int | None = None  # of input.positive in `labels`
    basis: Basis | None = None  # Its terms are the last of `features`.

    def __repr__(self) -> str:
        sizes = f"{len(self.features)} features, {len(self.labels)} classes, {self.n_components} components"
        return f"<lda_stage.Model {self.model_id}: {sizes}>"

    @cached_property
    def diagnostics(self) -> dict[str, Any]:
        return self.compute_diagnostics()

    @property
    def feature_schema(self) -> FeatureSchema:
        return FeatureSchema(self.columns, self.categorical)

    @cached_property
    def derivations(self) -> dict[str, Derivation]:
        return self.feature_schema.derivations

    @cached_property
    def encoder(self) -> FeatureEncoder:
        return FeatureEncoder(self.feature_schema, self.basis)

    @cached_property
    def features(self) -> list[str]:
        return self.encoder.feature_names

    @property
    def retained_indices(self) -> np.ndarray:
        """The (rank,) indices of the features that were not dropped."""
        return np.flatnonzero(self.projection.any(axis=1))

    @property
    def feature_ranking(self) -> np.ndarray:
        """The indices of the input features, by descending one-way ANOVA F statistic."""
        f_statistics = np.array(self.diagnostics["feature_tests"]["F"][: self.encoder.n_input_features], float)
        return np.argsort(-np.nan_to_num(f_statistics), kind="stable")

    @cached_property
    def numeric_discriminant(self) -> Discriminant:
        """The discriminant restricted to the numeric features."""
        return self._restrict_discriminant(slice(self.feature_schema.n_numeric))

    def _restrict_discriminant(self, features: slice) -> Discriminant:
        return replace(self.discriminant, center=self.center[features], projection=self.projection[features])

    @cached_property
    def lookups(self) -> tuple[np.ndarray, ...]:
        """The (n_values + 1, n_components) score terms of each categorical column. The last row is for other values."""
        return self.build_lookups(self.projection, self.center)

    @cached_property
    def scorer(self) -> Scorer:
        term_discriminant = (
            self._restrict_discriminant(slice(self.encoder.n_input_features, None)) if self.basis else None
        )
        return Scorer(self.numeric_discriminant, self.lookups, self.basis, term_discriminant)

    def build_lookups(self, projection: np.ndarray, center: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return `lookups` for the given `projection` (n_features, n_components) and `center` (n_features,)."""
        feature_means = self.scatter.mean
        indicator_slices = get_indicator_slices(self.categorical, len(self.numeric_discriminant.center))
        lookups = []
        for column, indicator_slice in zip(self.categorical, indicator_slices, strict=True):
            coefficients = projection[indicator_slice]
            table = column.build_lookup_table(coefficients, feature_means[indicator_slice])
            lookups.append(np.ascontiguousarray(table - center[indicator_slice] @ coefficients))
        return tuple(lookups)

    @cached_property
    def classes(self) -> np.ndarray:
        is_uuid = self.labels.type == pa.uuid()
        return np.array(self.labels.to_pylist()) if is_uuid else self.labels.to_numpy(zero_copy_only=False)

    @property
    def n_components(self) -> int:
        """The number of score columns: the discriminants, followed by those of fit.extra_components."""
        return self.discriminant.n_components

    @property
    def n_discriminants(self) -> int:
        return self.discriminant.n_discriminants

    @property
    def center(self) -> np.ndarray:
        return self.discriminant.center

    @property
    def projection(self) -> np.ndarray:
        return self.discriminant.projection

    @cached_property
    def model_id(self) -> str:
        """A hash of all parameters that determine the model's output.

        It is stored with the model and verified on load.
        """
        numeric_columns = [(column.name, column.length) for column in self.columns]
        metadata: list[Any] = [numeric_columns, get_label_values(self.labels), self.missing]
        for feature in self.categorical:
            metadata.append([feature.name, feature.value_type, feature.values, feature.has_infrequent])
        for column in self.columns + self.categorical:
            if column.selected_indices:
                metadata.append([column.name, column.selected_indices])
        for name, derivation in self.derivations.items():
            source_types = [
                (source.type_alias, source.time_zone, source.inferred_sql_type) for source in derivation.sources
            ]
            metadata.append([name, derivation.sql, source_types])
        if self.candidate_schema:  # The candidates determine the passthrough columns and the holdout split.
            metadata.append(self.candidate_schema.column_names)
        if self.positive_index is not None:
            metadata.append({"positive_index": self.positive_index})
        if self.basis:
            metadata.append(self.basis.digest)
        if self.discriminant.n_extra_components:
            metadata.append({"extra_components": self.discriminant.n_extra_components})
        digest = hashlib.sha256(json.dumps(metadata, default=str).encode())
        arrays = (
            self.center,
            self.projection,
            self.discriminant.centroids,
            self.discriminant.priors,
            self.discriminant.within_sd,
            self.scatter.counts,
            self.scatter.means,
            self.fill_values,
        )
        for array in arrays:
            digest.update(np.ascontiguousarray(() if array is None else array, "<f8").data)
        return digest.hexdigest()[:16]

    def transform(self, x: Any) -> Any:
        """Return the (n_rows, n_components) float64 scores of `x`.

        `x` is a table, a (n_rows, n_features) array, a dict of one row, or a list of such dicts. Under `missing: skip`,
        a row with a missing value has NaN scores. A Dask collection or a polars LazyFrame yields a lazy result of the
        same type.
        """
        if is_lazy(x):
            return map_lazy_input(
                x, self._compute_scores, get_stored_columns(self.columns + self.categorical), self.n_components
            )
        return self._compute_scores(x)

    def _compute_scores(self, x: Any) -> np.ndarray:
        if is_lazy(x):
            raise DataError(f"Only `transform` accepts a lazy {type(x).__name__}. Collect or compute it first.")
        try:
            if self.class_names and isinstance(x, pa.Table | pa.RecordBatch):
                x = recode_table(pa.table(x), self.class_names)
            if (records := to_records(x)) is not None:
                return self._score_records(records)
            if is_table(x):
                return self._score_table(select_input_columns(x, self.columns, self.categorical))
            if self.basis and self.categorical:
                raise DataError(
                    "A model with a basis and categorical columns requires a table or a dict, not an array."
                )
            matrix = to_matrix(x)
            n_input_features = self.encoder.n_input_features
            if matrix.ndim != 2 or matrix.shape[1] != n_input_features:
                hint = " Pass categorical columns in a table, by name." if self.categorical else ""
                raise DataError(
                    f"The input has shape {matrix.shape}; the model takes (n_rows, {n_input_features}).{hint}"
                )
            return self._score_matrix(matrix)
        except InvalidValueError as error:
            raise DataError(f"Row {error.row + 1:,}: {error.reason}.") from None
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise DataError(
                f"A feature's column cannot be read: {error}. Cast it to a numeric or string type."
            ) from None

    @cached_property
    def _record_encoder(self) -> RecordEncoder:
        return RecordEncoder(self.columns, self.encoder.lookup_columns)

    def _score_records(self, records: Records) -> np.ndarray:
        if not records:
            return self.scorer.allocate_scores(0)
        if self.derivations:
            records = self._add_derived_values(records)
        x = self._record_encoder.encode_numeric_features(records)
        return self.score_encoded_rows(x, self._record_encoder.encode_categorical_features(records))

    def _add_derived_values(self, records: Records) -> Records:
        source_names = {source.name for derivation in self.derivations.values() for source in derivation.sources}
        sources = pa.table({name: to_arrow_array(get_values(records, name), name) for name in sorted(source_names)})
        derived_records = derive_table_columns(sources, self.derivations).select(list(self.derivations)).to_pylist()
        return [{**record, **values} for record, values in zip(records, derived_records, strict=True)]

    def _score_table(self, table: pa.Table | np.ndarray) -> np.ndarray:
        if isinstance(table, np.ndarray):
            return self._score_matrix(table)
        if not len(table):
            return self.scorer.allocate_scores(0)
        category_indices = [
            encode_categories(combine_chunks(table[column.name]), column).get_category_indices(column)
            for column in self.encoder.lookup_columns
        ]
        return self._score_rows(self.scorer, len(table), FeatureMatrix(table, self.columns).get_block, category_indices)

    def _score_matrix(self, matrix: Any) -> np.ndarray:
        """Score a dense or sparse (n_rows, n_features) matrix, in which indicators are numeric columns."""
        scorer = self.scorer if self.basis else Scorer(self.discriminant)
        return self._score_rows(scorer, matrix.shape[0], partial(get_dense_rows, matrix), [])

    def score_encoded_rows(self, x: np.ndarray, category_indices: list[np.ndarray]) -> np.ndarray:
        """Return the scores of `x` (n_rows, n_numeric), with (n_rows,) `category_indices` per lookup column."""
        return self._score_rows(self.scorer, len(x), partial(get_dense_rows, x), category_indices)

    def _score_rows(
        self, scorer: Scorer, row_count: int, read_block: ReadBlock, category_indices: list[np.ndarray]
    ) -> np.ndarray:
        """Apply the missing-value policy and `scorer` to one block of rows at a time."""
        scores = scorer.allocate_scores(row_count)
        block_size = get_block_row_count(self.encoder.n_input_features)
        indicator_names = self.features[len(self.numeric_discriminant.center) : self.encoder.n_input_features]
        features = self.columns + tuple(map(NumericFeature, indicator_names))
        fill_values = None if self.basis else self.fill_values  # A basis needs to know which values are missing.
        for start in range(0, row_count, block_size):
            try:
                values, is_missing = apply_missing_policy(
                    read_block(start, block_size), self.missing, fill_values, features
                )
            except InvalidValueError as error:
                raise InvalidValueError(start + error.row, error.reason) from None
            if is_missing is not None and self.missing == "skip":
                values = np.where(is_missing, 0, values)
            row_slice = slice(start, start + block_size)
            scorer.score_block(values, [indices[row_slice] for indices in category_indices], scores[row_slice])
            if is_missing is not None and self.missing == "skip":
                scores[row_slice][is_missing.any(axis=1)] = np.nan
        return scores

    def predict_proba(self, x: Any) -> np.ndarray:
        """Return the (n_rows, n_classes) posterior probabilities of `x`, in the order of `classes`."""
        return self.discriminant.compute_probabilities(self._compute_scores(x))

    def predict(self, x: Any) -> np.ndarray:
        """Return the (n_rows,) predicted labels of `x`.

        If rows are skipped for missing values, the result is an object array with None for those rows.
        """
        scores = self._compute_scores(x)
        labels = self.classes[self.discriminant.classify(scores)]
        is_skipped = np.isnan(scores[:, 0])
        if is_skipped.any():
            labels = labels.astype(object)
            labels[is_skipped] = None
        return labels
