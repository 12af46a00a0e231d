"""Reductions over the partitions of a caller's Dask DataFrame or array, on the caller's scheduler."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import dask
import numpy as np

from lda_stage.errors import DataError
from lda_stage.executor.dask_compat import RowOrder, analyze_array, analyze_frame
from lda_stage.executor.graph import reduce_tree

_UNORDERED_ROWS = "Dask returns rows in no fixed order after an operation such as merge, shuffle, set_index or sample"


class _PartitionLengthError(DataError):
    """Corresponding partitions of the inputs have different row counts."""


def create_empty_like(x: Any) -> Any:
    """Return a pandas DataFrame or NumPy array with the columns of the Dask collection `x` and no rows."""
    if x.ndim != 2:
        raise DataError(f"X has {x.ndim} dimensions; expected 2, with the shape (n_rows, n_features).")
    if _is_array(x):
        return np.empty((0, x.shape[1]))
    from dask.dataframe.utils import make_meta

    return make_meta(x)


def reduce_partitions[Value](
    process: Callable[..., Value], merge: Callable[[Value, Value], Value], x: Any, targets: Sequence[Any] = ()
) -> Value:
    """Call `process` on each partition of `x` and the same rows of `targets`, and merge the results in row order.

    `targets` are y and sample_weight, each lazy, in memory or None. `x` may be in memory too. Raises DataError unless
    the rows can be paired by position or, without `targets`, unless the row order is reproducible.
    """
    inputs = [_Input(collection) for collection in (x, *targets) if collection is not None]
    _check_row_order(inputs)
    x_partitions, *target_partitions = (
        current_input.split_partitions(_is_independent(current_input, inputs)) for current_input in inputs
    )

    def compute_reduction(paired_targets: Sequence[list[Any]]) -> Value:
        target_iterator = iter(paired_targets)
        columns = [[None] * len(x_partitions.values) if target is None else next(target_iterator) for target in targets]
        arguments = list(zip(x_partitions.values, *columns, strict=True))
        create_task = dask.delayed(partial(_process_partition, process))
        return reduce_tree(arguments, lambda leaf: create_task(*leaf[0]), dask.delayed(merge)).compute()

    # Partitions of equal lengths hold the same row positions. Trying them first avoids a pass to count the rows.
    if all(partitions.may_align_with(x_partitions) for partitions in target_partitions):
        with suppress(_PartitionLengthError):
            return compute_reduction([partitions.values for partitions in target_partitions])
    return compute_reduction([partitions.align_partitions(x_partitions) for partitions in target_partitions])


def _process_partition[Value](process: Callable[..., Value], x: Any, *targets: Any) -> Value:
    row_count = _count_rows(x)
    for target in targets:
        if target is not None and len(target) != row_count:
            raise _PartitionLengthError(
                f"A partition of X has {row_count:,} rows, but the corresponding partition of y or sample_weight has "
                f"{len(target):,}. Pass X, y and sample_weight as columns of one Dask DataFrame."
            )
    return process(x, *targets)


def _count_rows(partition: Any) -> int:
    return np.shape(partition)[0]


def _is_array(collection: Any) -> bool:
    return hasattr(type(collection), "chunks")


class _Input:
    """X, y or sample_weight, as a Dask collection or in memory."""

    def __init__(self, collection: Any) -> None:
        self.collection = collection
        self.is_lazy = dask.is_dask_collection(collection)
        self.graph_keys = set(collection.__dask_graph__()) if self.is_lazy else set()
        self.row_order = RowOrder()
        if self.is_lazy:
            self.row_order = analyze_array(collection) if _is_array(collection) else analyze_frame(collection)

    def split_partitions(self, is_independent: bool) -> _Partitions:
        """Return the partitions, from a graph in which their rows correspond to those of the other inputs.

        Inputs that share tasks are not optimized, because the optimizer would duplicate those tasks for each input.
        An independent input must have the rows that its `compute()` returns, which come from the optimized graph.
        """
        collection = self.collection
        if not self.is_lazy:
            return _Partitions([collection], (_count_rows(collection),), is_lazy=False)
        if _is_array(collection):
            array = collection.rechunk(dict.fromkeys(range(1, collection.ndim), -1))
            blocks = array.to_delayed(optimize_graph=False).ravel().tolist()
            return _Partitions(blocks, None if np.isnan(array.shape[0]) else array.chunks[0])
        optimize_graph = is_independent and self.row_order.depends_on_partitioning
        return _Partitions(collection.to_delayed(optimize_graph=optimize_graph), None)


def _is_independent(current_input: _Input, inputs: Sequence[_Input]) -> bool:
    """Return whether `current_input` shares no task with any other of `inputs`."""
    return all(current_input.graph_keys.isdisjoint(other.graph_keys) for other in inputs if other is not current_input)


def _check_row_order(inputs: Sequence[_Input]) -> None:
    """Raise unless every unordered operation is common to all `inputs`, so that they share one execution of it."""
    if len(inputs) == 1 and inputs[0].row_order.unordered_operations:
        raise DataError(
            f"{_UNORDERED_ROWS}, so the result could not be matched to the rows of X. Call persist() or compute() on "
            "the DataFrame before selecting X, or call to_model().transform inside the DataFrame's map_partitions."
        )
    operation_sets = set()
    for current_input in inputs:
        operations = current_input.row_order.unordered_operations
        if not _is_independent(current_input, inputs):  # not optimized, so its sample may differ from that of compute()
            operations |= current_input.row_order.sampling_operations
        operation_sets.add(operations)
    if len(operation_sets) > 1:
        raise DataError(
            f"{_UNORDERED_ROWS}, so X, y and sample_weight cannot be paired by position. Pass X, y and sample_weight "
            "as columns of one Dask DataFrame, without compute(), values or to_dask_array()."
        )


class _Partitions:
    """Consecutive row ranges of one input: `Delayed` objects, or a single array in memory."""

    def __init__(self, values: list[Any], row_counts: tuple[int, ...] | None, is_lazy: bool = True) -> None:
        self.values = values
        self.row_counts = row_counts  # None if Dask does not know them
        self.is_lazy = is_lazy

    def may_align_with(self, other: _Partitions) -> bool:
        """Return False if the partition boundaries are known to differ."""
        if self.row_counts is not None and other.row_counts is not None:
            return self.row_counts == other.row_counts
        return len(self.values) == len(other.values)

    @cached_property
    def offsets(self) -> np.ndarray:
        """(n_partitions + 1,) the first row of each partition, then the total. Unknown row counts require one pass."""
        row_counts = self.row_counts or dask.compute(*map(dask.delayed(_count_rows), self.values))
        return np.cumsum([0, *row_counts])

    def align_partitions(self, x: _Partitions) -> list[Any]:
        """Return the rows, split at the partition boundaries of `x`."""
        if self.offsets[-1] != x.offsets[-1]:
            raise DataError(f"X has {x.offsets[-1]:,} rows, but y or sample_weight has {self.offsets[-1]:,}.")
        return [self._slice_rows(start, stop) for start, stop in pairwise(x.offsets)]

    def _slice_rows(self, start: int, stop: int) -> Any:
        if not self.is_lazy:
            return self.values[0][start:stop]
        first_index = min(int(np.searchsorted(self.offsets, start, "right")), len(self.values)) - 1
        stop_index = max(int(np.searchsorted(self.offsets, stop)), first_index + 1)
        offset = self.offsets[first_index]
        return dask.delayed(_concatenate_rows)(self.values[first_index:stop_index], start - offset, stop - offset)


def _concatenate_rows(partitions: list[Any], start: int, stop: int) -> np.ndarray:
    return np.concatenate(partitions)[start:stop]
