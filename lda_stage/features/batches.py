"""Reading of a task's rows as batches with class codes, weights, holdout masks and feature blocks."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from lda_stage.dataset.partitioning import is_int64, parse_partition_directory, parse_partition_value
from lda_stage.dataset.rows import RowBatch
from lda_stage.dataset.tasks import Task
from lda_stage.errors import DataError, format_names
from lda_stage.features.arrays import InvalidValueError, combine_chunks, has_values, to_float_array
from lda_stage.features.categorical import CategoricalFeature, EncodedCategories
from lda_stage.features.category_keys import encode_categories, encode_partition_category
from lda_stage.features.derived import derive_batch_columns
from lda_stage.features.hashing import RowHasher, hash_ids, hash_row_positions, is_below_fraction
from lda_stage.features.labels import NO_LABEL, LabelEncoder
from lda_stage.features.numeric import FeatureMatrix, apply_missing_policy, count_missing_rows
from lda_stage.features.read_spec import KeyColumn, ReadSpec
from lda_stage.features.schema import FeatureSchema
from lda_stage.fisher.accumulator import get_block_row_count
from lda_stage.parquet.reader import ParquetReader
from lda_stage.predicates.evaluator import SqlError

if TYPE_CHECKING:
    from lda_stage.executor import TaskContext

BATCH_VALUE_COUNT = 1 << 21  # The values of a batch that is converted eagerly should fit in the CPU cache.


@dataclass(frozen=True)
class RowCounts:
    read: int = 0  # the rows that input.where selects
    fitted: int = 0
    held_out: int = 0
    unlabelled: int = 0
    incomplete: int = 0
    written: int = 0

    def __add__(self, other: RowCounts) -> RowCounts:
        return RowCounts(**{name: count + getattr(other, name) for name, count in vars(self).items()})


@dataclass(frozen=True)
class Batch:
    """Consecutive selected rows of a task, with the class codes, weights, masks and feature blocks that a pass uses."""

    rows: RowBatch  # includes the passthrough columns
    get_block: Callable[[slice], np.ndarray]  # returns the (n_block_rows, n_numeric) matrix of one of `block_slices`
    block_slices: tuple[slice, ...]
    categories: tuple[EncodedCategories, ...]
    class_codes: np.ndarray  # (n_rows,) NO_LABEL for a missing label
    weights: np.ndarray | None  # (n_rows,)
    hashes: np.ndarray | None  # (n_rows,) hashes of the id or the feature values, if the holdout or folds use them
    is_held_out: np.ndarray  # (n_rows,)
    is_counted: np.ndarray  # (n_rows,) labelled, with positive weight and not skipped: used to fit or to evaluate
    is_fitted: np.ndarray  # (n_rows,) counted and not held out
    is_skipped: np.ndarray | None  # (n_rows,) skipped for a missing value; None if no row is skipped
    row_counts: RowCounts
    missing_counts: Counter[str]  # the number of rows with a missing value, by column name

    def iterate_blocks(self) -> Iterator[tuple[slice, np.ndarray]]:
        return ((row_slice, self.get_block(row_slice)) for row_slice in self.block_slices)

    def get_score_weights(self) -> np.ndarray | None:
        """Return the (n_rows,) weights for score statistics, or None if all are 1.

        A skipped row has the weight 0. An invalid weight, which only an unlabelled row can have, is replaced by 1.
        """
        weights = self.weights
        if weights is not None:
            weights = np.where((weights >= 0) & (weights < np.inf), weights, 1)
        return weights if self.is_skipped is None else np.where(self.is_skipped, 0, 1.0 if weights is None else weights)


def get_batch_row_count(n_features: int, value_count: int = 1 << 23) -> int:
    """Return the row count of a batch of about `value_count` values, as a multiple of the block row count."""
    block_row_count = get_block_row_count(n_features)
    return block_row_count * max(1, min(1 << 18, value_count // n_features) // block_row_count)


def get_rows_per_block(read_spec: ReadSpec) -> int:
    """Return the block row count for `read_spec`.

    Categorical columns double the number of NumPy calls per block, each of which contends for the GIL, so blocks of
    few columns are doubled too.
    """
    row_width = read_spec.row_width
    return get_block_row_count(row_width) * (2 if read_spec.categorical and row_width < 64 else 1)


def read_selected_rows(
    task: Task,
    read_spec: ReadSpec,
    extra_columns: Sequence[str],
    batch_row_count: int,
    has_idle_workers: bool = False,
    reader: ParquetReader | None = None,
) -> Iterator[RowBatch]:
    """Yield the sampled rows that input.where selects, with the columns of `read_spec` and `extra_columns`."""
    column_names = [*read_spec.get_column_names(task), *extra_columns]
    derivations = (read_spec.hashed_schema or read_spec.feature_schema).derivations
    reader = reader or ParquetReader()
    for rows in reader.read_task(task, column_names, batch_row_count, has_idle_workers):
        if read_spec.sample_fraction < 1:
            position_hashes = hash_row_positions(rows.positions, task.seed)
            rows = rows.filter_rows(is_below_fraction(position_hashes, read_spec.sample_fraction))
        if isinstance(task.where, str):
            rows = rows.filter_rows(_evaluate_predicate(rows, task.where, read_spec))
        yield derive_batch_columns(rows, derivations) if derivations else rows


def read_batches(
    task: Task,
    read_spec: ReadSpec,
    label_encoder: LabelEncoder | None,
    context: TaskContext,
    reader: ParquetReader | None = None,
    passthrough_columns: Sequence[str] = (),
    n_scores: int = 0,
) -> Iterator[Batch]:
    """Yield the selected rows of `task` in batches.

    `n_scores` is the number of values that the caller computes per row. It limits the batch size, because with
    categorical columns it can exceed the number of values read.
    """
    row_width = max(read_spec.row_width, n_scores)
    row_hasher = RowHasher(read_spec.hashed_schema or read_spec.feature_schema) if read_spec.hashes_values else None
    # Each table has a Python overhead per column, so wide inputs use larger ones. That is safe if no rows are
    # filtered: pyarrow limits the size of the tables that it decodes, and all other tables are views.
    is_wide = row_width >= max(256, 8 * n_scores) and not task.drops_rows and read_spec.sample_fraction == 1
    read_row_count = get_batch_row_count(row_width, 1 << 25) if is_wide else get_batch_row_count(row_width)
    converts_lazily = read_spec.missing == "error" and not row_hasher
    has_idle_workers = context.count_idle_workers() > 0
    row_batches = read_selected_rows(task, read_spec, passthrough_columns, read_row_count, has_idle_workers, reader)
    for rows in read_spec.row_observer(task, read_spec, row_batches) if read_spec.row_observer else row_batches:
        context.raise_if_cancelled()
        if not len(rows):
            continue
        class_codes = _encode_labels(rows, read_spec.label, label_encoder)
        is_excluded = _evaluate_fit_exclusion(rows, read_spec)
        matrix = FeatureMatrix(rows.table, read_spec.features)
        hashes = None
        if read_spec.id_column:
            hashes = _hash_id_column(rows, read_spec.id_column, bool(read_spec.declared_columns))
        if row_hasher and read_spec.hashed_schema:
            hashes = _hash_feature_values(rows, read_spec.hashed_schema, row_hasher)
        batch_row_count = len(rows) if converts_lazily else get_batch_row_count(row_width, BATCH_VALUE_COUNT)
        for start in range(0, len(rows), batch_row_count):
            row_slice = slice(start, start + batch_row_count)
            hash_source = row_hasher if hashes is None else hashes[row_slice]
            yield _build_batch(
                rows[row_slice], class_codes[row_slice], is_excluded[row_slice], hash_source, matrix, start, read_spec
            )


def _encode_labels(rows: RowBatch, label: KeyColumn | None, label_encoder: LabelEncoder | None) -> np.ndarray:
    """Return the (n_rows,) class codes of `rows`. Without `label` or `label_encoder`, all are NO_LABEL."""
    if label_encoder is None or not label:
        return np.full(len(rows), NO_LABEL, np.int32)
    return rows.convert_column(label.name, lambda column: label_encoder.encode(combine_chunks(column)))


def _build_batch(
    rows: RowBatch,
    class_codes: np.ndarray,
    is_held_out: np.ndarray,
    hash_source: np.ndarray | RowHasher | None,
    matrix: FeatureMatrix,
    matrix_offset: int,
    read_spec: ReadSpec,
) -> Batch:
    """Build the batch of `rows`, which start at the row `matrix_offset` of `matrix`. All arrays are (n_rows,).

    `hash_source` is either the row hashes, or a RowHasher that computes them as the blocks are converted.
    """
    n_rows = len(rows)
    # The blocks have equal sizes, because a short block costs almost as much as a full one.
    n_blocks = max(math.ceil(n_rows / get_rows_per_block(read_spec) - 0.25), 1)
    block_row_count = math.ceil(n_rows / n_blocks)
    block_slices = tuple(slice(start, start + block_row_count) for start in range(0, n_rows, block_row_count))
    is_labelled = class_codes != NO_LABEL
    weights = _read_weights(rows, read_spec.weight, is_labelled) if read_spec.weight else None
    categories = tuple(encode_category_column(rows, column) for column in read_spec.categorical)
    row_hasher = hash_source if isinstance(hash_source, RowHasher) else None
    hashes = hash_source.hash_categories(categories, n_rows) if isinstance(hash_source, RowHasher) else hash_source
    converted_blocks: dict[int, np.ndarray] = {}

    def convert_block(row_slice: slice) -> tuple[np.ndarray, np.ndarray | None]:
        try:
            x = matrix.get_block(matrix_offset + row_slice.start, min(block_row_count, n_rows - row_slice.start))
            if row_hasher and hashes is not None:
                hashes[row_slice] = row_hasher.hash_rows(x, hashes[row_slice])
            return apply_missing_policy(x, read_spec.missing, read_spec.fill_values, read_spec.features)
        except InvalidValueError as error:
            raise rows.build_row_error(row_slice.start + error.row, error.reason) from None

    def get_block(row_slice: slice) -> np.ndarray:
        return converted_blocks[row_slice.start] if converted_blocks else convert_block(row_slice)[0]

    is_incomplete = np.zeros(n_rows, bool)
    missing_counts = np.zeros(len(read_spec.features), np.int64)
    # Converting a block on demand is faster, but is possible only if no mask or count depends on its values.
    if read_spec.missing != "error" or row_hasher:
        for row_slice in block_slices:
            converted_blocks[row_slice.start], is_missing = convert_block(row_slice)
            if is_missing is not None:
                is_incomplete[row_slice] = is_missing.any(axis=1)
                missing_counts += count_missing_rows(is_missing, read_spec.features)

    is_skipped = is_incomplete if read_spec.missing == "skip" and is_incomplete.any() else None
    is_counted = is_labelled if weights is None else is_labelled & (weights > 0)
    if is_skipped is not None:
        is_counted = is_counted & ~is_skipped
    if read_spec.holdout and hashes is not None:
        is_held_out = is_held_out | is_below_fraction(hashes, read_spec.holdout[1])
    is_fitted = is_counted & ~is_held_out
    n_fitted = int(np.count_nonzero(is_fitted))
    return Batch(
        rows=rows,
        get_block=get_block,
        block_slices=block_slices,
        categories=categories,
        class_codes=class_codes,
        weights=weights,
        hashes=hashes,
        is_held_out=is_held_out,
        is_counted=is_counted,
        is_fitted=is_fitted,
        is_skipped=is_skipped,
        row_counts=RowCounts(
            read=n_rows,
            fitted=n_fitted,
            held_out=int(np.count_nonzero(is_counted)) - n_fitted,
            unlabelled=n_rows - int(np.count_nonzero(is_labelled)),
            incomplete=int(np.count_nonzero(is_incomplete)),
        ),
        missing_counts=Counter(
            {read_spec.features[i].name: int(missing_counts[i]) for i in np.flatnonzero(missing_counts)}
        ),
    )


def encode_category_column(rows: RowBatch, column: CategoricalFeature) -> EncodedCategories:
    """Return the categories of `column` in `rows`, from the Hive directory name if it is a partition key."""
    fragment = rows.task.splits[0].fragment
    if column.name in fragment.partition.values and not fragment.columns:
        directory_value = parse_partition_directory(fragment.partition.directory)[column.name]
        is_null = fragment.partition.values[column.name] is None
        return encode_partition_category(directory_value, is_null, column, len(rows))
    try:
        return rows.convert_column(column.name, lambda values: encode_categories(combine_chunks(values), column))
    except InvalidValueError as error:
        raise rows.build_row_error(error.row, error.reason) from None


def _read_weights(rows: RowBatch, name: str, is_labelled: np.ndarray) -> np.ndarray:
    """Return the column `name` as (n_rows,) float64 weights, validated in the rows where `is_labelled`."""
    weights = to_float_array(combine_chunks(rows.table.column(name))).astype(np.float64, copy=False)
    is_valid = (weights >= 0) & (weights < np.inf)
    is_invalid = is_labelled & ~is_valid
    if is_invalid.any():
        row_index = is_invalid.argmax()
        description = "null or NaN" if np.isnan(weights[row_index]) else weights[row_index]
        raise rows.build_row_error(
            row_index, f"the weight {name!r} is {description}. A weight must be finite and at least 0"
        )
    return weights


def _evaluate_fit_exclusion(rows: RowBatch, read_spec: ReadSpec) -> np.ndarray:
    """Return a (n_rows,) mask of the `rows` that fit.where excludes from the fit."""
    fit_where = rows.task.fit_where
    return (
        ~_evaluate_predicate(rows, fit_where, read_spec)
        if isinstance(fit_where, str)
        else np.full(len(rows), not fit_where)
    )


def _hash_id_column(rows: RowBatch, id_column: KeyColumn, has_declared_type: bool) -> np.ndarray:
    """Return the (n_rows,) uint64 hashes of `id_column`, which may be a partition key."""
    partition = rows.task.partition
    if has_declared_type or partition.values.get(id_column.name) is None:
        return rows.convert_column(id_column.name, lambda column: hash_ids(combine_chunks(column), id_column.type))
    # Only this directory's value is used. Another directory can change the key's inferred type, but not this hash.
    directory_value = parse_partition_directory(partition.directory)[id_column.name]
    ids = pa.array(
        [parse_partition_value(directory_value, pa.int64()) if is_int64(directory_value) else directory_value.encode()]
    )
    return hash_ids(ids, ids.type).repeat(len(rows))


def _hash_feature_values(rows: RowBatch, feature_schema: FeatureSchema, row_hasher: RowHasher) -> np.ndarray:
    """Return the (n_rows,) uint64 hashes of the columns of `feature_schema` in `rows`."""
    categories = [encode_category_column(rows, column) for column in feature_schema.categorical]
    hashes = row_hasher.hash_categories(categories, len(rows))
    matrix = FeatureMatrix(rows.table, feature_schema.features)
    block_row_count = get_block_row_count(feature_schema.row_width)
    for start in range(0, len(rows), block_row_count):
        row_slice = slice(start, start + block_row_count)
        try:
            hashes[row_slice] = row_hasher.hash_rows(matrix.get_block(start, block_row_count), hashes[row_slice])
        except InvalidValueError as error:
            raise rows.build_row_error(start + error.row, error.reason) from None
    return hashes


def _evaluate_predicate(rows: RowBatch, predicate_sql: str, read_spec: ReadSpec) -> np.ndarray:
    """Return a (n_rows,) mask of the `rows` that satisfy `predicate_sql`."""

    def cast_operand(column: pa.ChunkedArray, data_type: pa.DataType) -> pa.ChunkedArray:
        if not has_values(column):
            return pa.chunked_array([pa.nulls(len(column), data_type)])
        # Without a declared type, float32 is not cast: as float64, its 0.1 would not equal the literal 0.1.
        if column.type == data_type or (column.type == pa.float32() and not read_spec.declared_columns):
            return column
        is_string_dictionary = pa.types.is_dictionary(column.type) and data_type == pa.string()
        return column.cast(pa.dictionary(pa.int32(), data_type) if is_string_dictionary else data_type)

    predicate = read_spec.predicates[predicate_sql]
    columns = {
        name: rows.convert_column(name, partial(cast_operand, data_type=read_spec.predicate_columns[name].type))
        for name in predicate.column_names
    }
    try:
        return predicate.evaluate(columns, len(rows))
    except SqlError as error:
        paths = format_names(dict.fromkeys(str(split.file_info.path) for split in rows.task.splits), 1)
        raise DataError(f"The predicate {predicate_sql} fails on a row of {paths}: {error}. {error.remedy}.") from None
