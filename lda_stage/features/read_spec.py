"""The specification of the columns and rows that the passes read, resolved before they start."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from lda_stage.arrow.class_labels import ClassNames
from lda_stage.dataset.fragments import DeclaredColumn, Operand
from lda_stage.dataset.rows import RowBatch
from lda_stage.dataset.tasks import Task
from lda_stage.features.basis import Basis
from lda_stage.features.categorical import CategoricalFeature
from lda_stage.features.encoder import FeatureEncoder
from lda_stage.features.numeric import NumericFeature
from lda_stage.features.schema import FeatureSchema
from lda_stage.predicates.evaluator import BoundPredicate

# Takes the selected rows of a task as a pass reads them, and returns the same rows.
type RowObserver = Callable[[Task, ReadSpec, Iterable[RowBatch]], Iterable[RowBatch]]


@dataclass(frozen=True)
class KeyColumn:
    """A label, id or group column, with its unified type over all files."""

    name: str
    type: pa.DataType
    has_class_names: bool = False  # whether it is a Hugging Face ClassLabel, in which -1 is a missing label


@dataclass(frozen=True)
class ReadSpec:
    """The columns that determine a row's class, weight and features, and whether it is fitted."""

    features: tuple[NumericFeature, ...]
    label: KeyColumn | None
    weight: str | None
    holdout: tuple[KeyColumn | None, float] | None  # the optional id column and the held-out fraction
    predicate_columns: dict[str, Operand]  # the columns that the predicates reference
    # Keyed by a task's SQL. The SQL and `predicate_columns` determine the values, so they are not compared.
    predicates: dict[str, BoundPredicate] = field(compare=False)
    missing: str
    # The Delta or Iceberg columns that the names resolve to. A rename can change them without changing any file.
    declared_columns: tuple[DeclaredColumn, ...] = ()
    fill_values: np.ndarray | None = None  # (n_features,) for `missing: mean`, once it is known
    categorical: tuple[CategoricalFeature, ...] = ()
    basis: Basis | None = None  # It imputes missing values itself, so `fill_values` must then be None.
    sample_fraction: float = 1.0  # the fraction of rows in the random sample
    hashed_schema: FeatureSchema | None = None  # the columns hashed for the holdout, if a superset of the features
    n_folds: int = 0  # the number of folds assigned by row hash
    folds_by_position: bool = False  # assign folds by row position instead of feature values
    leave_out: KeyColumn | None = None  # a group column with one fold per value, instead of `n_folds`
    # The names of Hugging Face ClassLabel columns. A FileSplit's identity covers their effect on the rows.
    class_names: ClassNames = field(default_factory=dict, compare=False)
    row_observer: RowObserver | None = field(default=None, compare=False)

    @property
    def feature_schema(self) -> FeatureSchema:
        return FeatureSchema(self.features, self.categorical)

    @property
    def encoder(self) -> FeatureEncoder:
        return FeatureEncoder(self.feature_schema, self.basis)

    @property
    def n_terms(self) -> int:
        return self.basis.n_terms if self.basis else 0

    @property
    def n_numeric(self) -> int:
        return self.feature_schema.n_numeric

    @property
    def n_features(self) -> int:
        """The feature count. A categorical column counts as one feature until its categories are selected."""
        return self.n_numeric + sum(column.n_indicators or 1 for column in self.categorical)

    @property
    def row_width(self) -> int:
        return (self.hashed_schema or self.feature_schema).row_width

    @property
    def id_column(self) -> KeyColumn | None:
        return self.holdout[0] if self.holdout else None

    @property
    def hashes_values(self) -> bool:
        """Whether the holdout split or the folds depend on a hash of the feature values."""
        return not self.id_column and bool(self.holdout or self.n_folds)

    def get_column_names(self, task: Task) -> list[str]:
        """Return the names of the columns that `task` must read."""
        column_names = (self.hashed_schema or self.feature_schema).stored_names
        column_names += [column.name for column in (self.label, self.id_column, self.leave_out) if column]
        if self.weight:
            column_names.append(self.weight)
        for predicate_sql in (task.where, task.fit_where):
            if isinstance(predicate_sql, str):
                column_names += self.predicates[predicate_sql].column_names
        return column_names
