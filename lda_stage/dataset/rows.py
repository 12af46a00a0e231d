"""Batches of decoded rows with their stored positions, so that an error can name the file and the row."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from lda_stage.arrow.types import erase_null_types, get_value_type, replace_view_types
from lda_stage.dataset.tasks import Task
from lda_stage.errors import DataError

_CAST_ERRORS = (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError)
_TYPE_MISMATCH = "cannot be cast to its unified type across the files ({error}). Rewrite the column with one type"


@dataclass(frozen=True)
class RowBatch:
    task: Task
    table: pa.Table
    positions: range | np.ndarray  # indices into the task's stored rows; a range unless rows were filtered out

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, row_slice: slice) -> RowBatch:
        positions = self.positions[row_slice]
        if len(positions) == len(self):
            return self
        return RowBatch(self.task, self.table[row_slice], positions)

    def filter_rows(self, mask: np.ndarray) -> RowBatch:
        """Return the rows for which the boolean `mask`, of shape (n_rows,), is true."""
        if mask.all():
            return self
        table = self.table
        if any(replace_view_types(data_type) != data_type for data_type in set(table.schema.types)):
            table = table.cast(pa.schema([field.with_type(replace_view_types(field.type)) for field in table.schema]))
        indices = np.flatnonzero(mask)
        positions = indices + self.positions.start if isinstance(self.positions, range) else self.positions[indices]
        return RowBatch(self.task, table.filter(mask), positions)

    def convert_column[T](
        self, name: str, convert: Callable[[pa.ChunkedArray], T], message_template: str = _TYPE_MISMATCH
    ) -> T:
        """Apply `convert` to the column `name`, or to nulls if it is absent. All-null values convert from any type.

        Raises DataError with the file and row of the first value that fails, followed by `message_template`, in which
        `{error}` is replaced by Arrow's message.
        """
        has_column = self.table.schema.get_field_index(name) >= 0
        column = self.table.column(name) if has_column else pa.chunked_array([pa.nulls(len(self))])
        with suppress(*_CAST_ERRORS):
            return convert(column)
        column = erase_null_types(column)
        try:
            return convert(column)
        except _CAST_ERRORS as error:
            row_index = _find_failing_row(column.cast(get_value_type(column.type)), convert)
            raise self.build_row_error(row_index, f"{name!r} {message_template.format(error=error)}") from None

    def format_row_location(self, row_index: int | np.integer) -> str:
        return self.task.format_row_location(int(self.positions[row_index]))

    def build_row_error(self, row_index: int | np.integer, message: str) -> DataError:
        return DataError(f"{self.format_row_location(row_index)}: {message}.")


def _find_failing_row(column: pa.ChunkedArray, convert: Callable[[pa.ChunkedArray], object]) -> int:
    """Return the index of the first value of `column` for which `convert` raises a cast error, by bisection."""
    start = 0
    stop = len(column)
    while stop - start > 1:
        middle_index = (start + stop) // 2
        try:
            convert(column.slice(start, middle_index - start))
            start = middle_index
        except _CAST_ERRORS:
            stop = middle_index
    return start
