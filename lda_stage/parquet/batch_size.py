"""Selection of the number of rows to decode per batch, so that a batch has a bounded size for any values.

The average row size is not sufficient: dictionary indices can refer to long strings, and large values such as images
can all be in the last rows of a file.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lda_stage.arrow.types import get_leaf_arrays, supports_dictionaries
from lda_stage.parquet.metadata import open_parquet
from lda_stage.parquet.pages import Page, read_pages

BATCH_BYTES = 32 << 20  # The maximum decoded size of a batch that pyarrow streams.
BUFFER_BYTES = 16 << 10  # Without a buffer size, pyarrow reads an entire column chunk at once.
_VALUE_BYTES = 12  # The memory per value during decoding, including its definition and repetition levels.
_CACHED_VALUES = 400_000  # The number of values of one leaf that fit in the CPU cache.
_STRING_COPIES = 4  # Arrow doubles its string buffers as they grow, and its allocator is slow to reuse them.
_SMALL_CHUNK_BYTES = 1 << 20  # The page headers of a smaller string chunk are not read.
_ASSUMED_VALUE_BYTES = 32 << 10  # The assumed size of a repeated value or shared prefix that is too costly to measure.
_MAX_SKEW = 64  # The assumed ratio of maximum to average row size where no header records the distribution.


@dataclass(frozen=True)
class DecodeCost:
    """The bytes required to decode the rows before each of `row_offsets`. It is linear between the offsets."""

    row_offsets: Sequence[float]
    cumulative_bytes: Sequence[float]


@dataclass(frozen=True)
class RowGroupRun:
    """Consecutive row groups that are read with the same reader options."""

    row_groups: list[int]
    dictionary_leaves: tuple[int, ...]  # The string leaves that are read as dictionary arrays.
    decode_cost: DecodeCost
    cached_rows: int  # The number of rows whose lists decode within the CPU cache, which is almost twice as fast.

    def get_batch_size(self, row: int, max_rows: int) -> int:
        """Return the row count of the batch that starts at `row`, at most `max_rows`."""
        max_rows = min(max_rows, self.cached_rows)
        cost = self.decode_cost
        if cost.cumulative_bytes[-1] <= BATCH_BYTES:
            return max_rows
        start_bytes = np.interp(row, cost.row_offsets, cost.cumulative_bytes)
        stop_row = np.interp(start_bytes + BATCH_BYTES, cost.cumulative_bytes, cost.row_offsets, right=np.inf)
        return int(min(max(stop_row - row, 1), max_rows))

    def get_min_batch_size(self, max_rows: int) -> int:
        return min(self.get_batch_size(int(row), max_rows) for row in self.decode_cost.row_offsets)


def plan_row_group_runs(
    file: pa.NativeFile,
    metadata: Any,
    row_groups: range,
    row_bytes: int,
    variable_size_leaves: Mapping[int, pa.DataType],
) -> Iterator[RowGroupRun]:
    """Divide `row_groups` into runs.

    `row_bytes` is the size per row of the primitive columns. `variable_size_leaves` maps each other leaf to the type of
    its column.
    """

    def plan_row_group(group_index: int) -> RowGroupRun:
        row_group = metadata.row_group(group_index)
        n_rows = row_group.num_rows
        estimates = {
            leaf: _estimate_leaf_cost(file, metadata, group_index, leaf, data_type)
            for leaf, data_type in variable_size_leaves.items()
            if n_rows
        }
        costs = [DecodeCost((0, n_rows), (0, row_bytes * n_rows)), *(cost for cost, _ in estimates.values())]
        dictionary_leaves = tuple(leaf for leaf, (_, is_dictionary) in estimates.items() if is_dictionary)
        n_values = max((row_group.column(leaf).num_values for leaf in estimates), default=0)
        cached_rows = max(_CACHED_VALUES * (n_rows + 1) // (n_values + 1), 16)
        return RowGroupRun([group_index], dictionary_leaves, _sum_costs(costs), cached_rows)

    for dictionary_leaves, runs in groupby(map(plan_row_group, row_groups), key=lambda run: run.dictionary_leaves):
        # pyarrow cannot read a batch across row groups from a dictionary that is nested in a list or a struct.
        if any(pa.types.is_nested(variable_size_leaves[leaf]) for leaf in dictionary_leaves):
            yield from list(runs)
        else:
            yield _concatenate_runs(list(runs))


def _sum_costs(costs: list[DecodeCost]) -> DecodeCost:
    if all(len(cost.row_offsets) == 2 for cost in costs):
        return DecodeCost(costs[0].row_offsets, (0, sum(cost.cumulative_bytes[1] for cost in costs)))
    row_offsets = np.unique(np.concatenate([cost.row_offsets for cost in costs]))
    return DecodeCost(
        row_offsets.tolist(),
        np.sum([np.interp(row_offsets, cost.row_offsets, cost.cumulative_bytes) for cost in costs], axis=0).tolist(),
    )


def _concatenate_runs(runs: list[RowGroupRun]) -> RowGroupRun:
    row_offsets = [0.0]
    cumulative_bytes = [0.0]
    for run in runs:
        row_offsets += [row_offsets[-1] + increment for increment in run.decode_cost.row_offsets[1:]]
        cumulative_bytes += [cumulative_bytes[-1] + increment for increment in run.decode_cost.cumulative_bytes[1:]]
    return RowGroupRun(
        [run.row_groups[0] for run in runs],
        runs[0].dictionary_leaves,
        DecodeCost(row_offsets, cumulative_bytes),
        min(run.cached_rows for run in runs),
    )


def _estimate_leaf_cost(
    file: pa.NativeFile, metadata: Any, group_index: int, leaf: int, data_type: pa.DataType
) -> tuple[DecodeCost, bool]:
    """Return the cost of one column chunk, and whether to read it as a dictionary. `data_type` is the column type."""
    row_group = metadata.row_group(group_index)
    chunk = row_group.column(leaf)
    n_rows = row_group.num_rows
    size = chunk.total_uncompressed_size
    n_values = chunk.num_values
    skew = _estimate_skew(chunk, n_rows)
    byte_width = data_type.byte_width if pa.types.is_fixed_size_binary(data_type) else 0
    uniform_cost = DecodeCost((0, n_rows), (0, skew * max(size, (_VALUE_BYTES + byte_width) * n_values)))
    if chunk.physical_type != "BYTE_ARRAY" or pa.types.is_dictionary(data_type):
        return uniform_cost, False
    has_deltas = any(encoding.startswith("DELTA") for encoding in chunk.encodings)
    has_dictionary = chunk.has_dictionary_page or any("DICTIONARY" in encoding for encoding in chunk.encodings)
    allows_dictionary = has_dictionary and not has_deltas and supports_dictionaries(data_type)
    if size <= _SMALL_CHUNK_BYTES + 3 * n_values and (allows_dictionary or not (has_dictionary or has_deltas)):
        return uniform_cost, allows_dictionary

    pages = list(read_pages(chunk, lambda start, stop: file.read_at(stop - start, start)))
    dictionary = pages.pop(0) if pages and pages[0].page_type == "dictionary" else Page("dictionary", 0, 0)
    repeat_count = (
        min(sum(page.n_values for page in pages if page.page_type == "codes"), n_values - _get_null_count(chunk))
        - dictionary.n_values
    )
    if allows_dictionary and should_read_as_dictionary(chunk, dictionary, pages):
        return uniform_cost, True
    max_value_bytes = dictionary.n_bytes / max(dictionary.n_values, 1)
    if repeat_count * dictionary.n_bytes > BATCH_BYTES:
        can_read_dictionary = allows_dictionary and dictionary.n_bytes <= BATCH_BYTES
        assumed_bytes = max(max_value_bytes, min(_MAX_SKEW * max_value_bytes, _ASSUMED_VALUE_BYTES))
        max_value_bytes = (
            _read_max_value_bytes(file, metadata, group_index, leaf) if can_read_dictionary else assumed_bytes
        )

    def estimate_decoded_bytes(page: Page) -> float:
        if page.page_type == "codes":
            return min(page.n_values * max_value_bytes, dictionary.n_bytes + max(repeat_count, 0) * max_value_bytes)
        if page.page_type == "prefixes":
            return max(page.n_bytes, page.n_values * min(page.n_bytes, _ASSUMED_VALUE_BYTES))
        return page.n_bytes

    cumulative_values = np.cumsum([0, *(page.n_values for page in pages)])
    n_bytes = _STRING_COPIES * np.cumsum([0, *map(estimate_decoded_bytes, pages)]) + _VALUE_BYTES * cumulative_values
    return DecodeCost(
        (cumulative_values * n_rows / max(cumulative_values[-1], 1)).tolist(), (skew * n_bytes).tolist()
    ), False


def should_read_as_dictionary(chunk: Any, dictionary: Page, pages: Sequence[Page]) -> bool:
    """Return whether reading `chunk` as a dictionary array has a bounded memory cost.

    Arrow stores several copies of such a dictionary, and adds the values of every plain page to it.
    """
    is_repeated = chunk.num_values - _get_null_count(chunk) >= 2 * dictionary.n_values
    is_dictionary_encoded = sum(page.n_bytes for page in pages if page.page_type != "codes") <= _SMALL_CHUNK_BYTES
    return is_dictionary_encoded and dictionary.n_bytes <= (4 * BATCH_BYTES if is_repeated else 4 * _SMALL_CHUNK_BYTES)


def _get_null_count(chunk: Any) -> int:
    return (chunk.statistics.null_count or 0) if chunk.is_stats_set else 0


def _estimate_skew(chunk: Any, n_rows: int) -> int:
    """Return 1 if all non-null rows appear to have the same value count, and otherwise `_MAX_SKEW`.

    Page headers count values, not rows, so the row sizes of variable-length lists are unknown.
    """
    if chunk.num_values % n_rows == 0:
        return 1
    null_count = _get_null_count(chunk)
    return 1 if 2 * null_count < n_rows and (chunk.num_values - null_count) % (n_rows - null_count) == 0 else _MAX_SKEW


def _read_max_value_bytes(file: pa.NativeFile, metadata: Any, group_index: int, leaf: int) -> int:
    """Return the size of the longest value in a chunk's dictionary, which is read in full with the first row."""
    reader = open_parquet(file, buffer_size=BUFFER_BYTES, metadata=metadata, read_dictionary=[leaf])
    (column,) = get_leaf_arrays(next(reader.iter_batches(1, [group_index], [leaf], False)).column(0)).values()
    dictionary = column.dictionary if pa.types.is_dictionary(column.type) else pa.array([], pa.binary())
    return pc.max(pc.binary_length(dictionary)).as_py() or 0
