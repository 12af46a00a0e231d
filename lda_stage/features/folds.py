"""Assignment of a task's fitted rows to cross-validation folds."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from lda_stage.features.arrays import combine_chunks
from lda_stage.features.batches import Batch
from lda_stage.features.hashing import compute_fold_indices, hash_row_positions
from lda_stage.features.labels import LabelEncoder
from lda_stage.features.read_spec import ReadSpec
from lda_stage.fisher.class_index import group_rows_by_code

BUFFERED_VALUE_COUNT = 1 << 22
_MAX_UNBUFFERED_FOLDS = 10  # With more folds in a block, per-call overhead dominates unless blocks are combined.


class Block(NamedTuple):
    """The arguments of `Accumulator.center_rows` for one block of rows."""

    x: np.ndarray  # (n_rows, n_numeric)
    class_codes: np.ndarray  # (n_rows,)
    weights: np.ndarray | None  # (n_rows,)
    row_mask: np.ndarray  # (n_rows,) the rows to accumulate
    category_indices: np.ndarray | None  # (n_categorical, n_rows)


class FoldAssigner:
    """Assigns a fold code to each row. If `read_spec` specifies no folds, all rows are in fold 0."""

    def __init__(self, read_spec: ReadSpec) -> None:
        self._n_folds = read_spec.n_folds
        self._group_column = read_spec.leave_out
        self._by_position = read_spec.folds_by_position
        self._group_encoder = LabelEncoder(self._group_column) if self._group_column else None

    @property
    def fold_keys(self) -> list[Any]:
        """The task-independent key of each fold code: a fold index, or a group column value (None if missing)."""
        if self._group_encoder is None:
            return list(range(self._n_folds or 1))
        return [None, *self._group_encoder.labels]

    def assign_folds(self, batch: Batch) -> np.ndarray | None:
        """Return the (n_rows,) fold codes of `batch`, or None if there is only one fold."""
        encoder = self._group_encoder
        if self._group_column and encoder is not None:
            group_codes = batch.rows.convert_column(
                self._group_column.name, lambda column: encoder.encode(combine_chunks(column))
            )
            return group_codes + 1  # NO_LABEL becomes fold 0.
        if self._by_position:
            return compute_fold_indices(hash_row_positions(batch.rows.positions, batch.rows.task.seed), self._n_folds)
        return compute_fold_indices(batch.hashes, self._n_folds) if self._n_folds and batch.hashes is not None else None


def split_by_fold(blocks: Iterable[tuple[np.ndarray | None, Block]]) -> Iterator[tuple[int, Block]]:
    """Split `blocks`, each with its (n_rows,) fold codes, into blocks whose `row_mask` selects rows of one fold."""
    buffered_blocks: list[tuple[np.ndarray, Block]] = []
    for fold_codes, block in blocks:
        if fold_codes is None:
            yield 0, block
            continue
        present_folds = np.flatnonzero(np.bincount(fold_codes[block.row_mask]))
        if len(present_folds) <= _MAX_UNBUFFERED_FOLDS:
            for fold in present_folds.tolist():
                yield fold, block._replace(row_mask=block.row_mask & (fold_codes == fold))
            continue
        buffered_blocks.append((fold_codes, block))
        buffered_row_count = sum(len(buffered_block.x) for _, buffered_block in buffered_blocks)
        if buffered_row_count * (block.x.shape[1] + 8) >= BUFFERED_VALUE_COUNT:
            yield from _regroup_by_fold(buffered_blocks)
            buffered_blocks = []
    if buffered_blocks:
        yield from _regroup_by_fold(buffered_blocks)


def _regroup_by_fold(buffered_blocks: list[tuple[np.ndarray, Block]]) -> Iterator[tuple[int, Block]]:
    """Concatenate `buffered_blocks` and yield one block for each fold."""
    fold_codes, blocks = zip(*buffered_blocks, strict=True)
    matrices, code_arrays, weight_arrays, row_masks, category_arrays = zip(*blocks, strict=True)
    shape = (sum(map(len, matrices)), matrices[0].shape[1])
    x = np.concatenate(matrices, out=np.empty(shape, np.result_type(*matrices)))  # `out` forces row-major order.
    class_codes = np.concatenate(code_arrays)
    weights = None if weight_arrays[0] is None else np.concatenate(weight_arrays)
    category_indices = None if category_arrays[0] is None else np.hstack(category_arrays)
    rows_by_fold = group_rows_by_code(np.concatenate(fold_codes), np.flatnonzero(np.concatenate(row_masks)))
    for fold, rows in rows_by_fold.items():
        fold_weights = None if weights is None else weights[rows]
        fold_categories = None if category_indices is None else category_indices[:, rows]
        yield fold, Block(x[rows], class_codes[rows], fold_weights, np.ones(len(rows), bool), fold_categories)
