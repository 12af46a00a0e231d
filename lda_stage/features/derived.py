"""Computation of the derived columns of a batch of the job, or of a table in memory."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import pyarrow as pa

from lda_stage.dataset.rows import RowBatch
from lda_stage.errors import DataError, format_names
from lda_stage.features.categorical import CategoricalFeature
from lda_stage.features.numeric import NumericFeature
from lda_stage.predicates.derivation import Derivation, SourceColumn

_CONVERSION_PROBLEM = "cannot be converted to the type that input.derived reads ({error}). Store it in that type"


def get_derivations(columns: Iterable[NumericFeature | CategoricalFeature]) -> dict[str, Derivation]:
    return {column.name: column.derivation for column in columns if column.derivation}


def get_stored_columns(
    columns: Iterable[NumericFeature | CategoricalFeature],
) -> list[NumericFeature | CategoricalFeature | SourceColumn]:
    """Return the distinct columns that the input must have: a derived column is replaced by its sources."""
    stored_columns: dict[str, NumericFeature | CategoricalFeature | SourceColumn] = {}
    for column in columns:
        for stored_column in column.derivation.sources if column.derivation else (column,):
            stored_columns.setdefault(stored_column.name, stored_column)
    return list(stored_columns.values())


def derive_batch_columns(rows: RowBatch, derivations: dict[str, Derivation]) -> RowBatch:
    """Return `rows` with a column for each of `derivations`."""

    def read_source(source: SourceColumn) -> pa.ChunkedArray:
        return rows.convert_column(source.name, source.convert_values, _CONVERSION_PROBLEM)

    paths = format_names(dict.fromkeys(str(split.file_info.path) for split in rows.task.splits), 1)
    return replace(rows, table=_append_columns(rows.table, derivations, read_source, paths))


def derive_table_columns(table: pa.Table, derivations: dict[str, Derivation]) -> pa.Table:
    """Return `table` with a column for each of `derivations`."""

    def read_source(source: SourceColumn) -> pa.ChunkedArray:
        try:
            return source.convert_values(table[source.name])
        except pa.ArrowException as error:
            raise DataError(f"The column {source.name!r} {_CONVERSION_PROBLEM.format(error=error)}.") from None

    return _append_columns(table, derivations, read_source, "the input")


def _append_columns(
    table: pa.Table,
    derivations: dict[str, Derivation],
    read_source: Callable[[SourceColumn], pa.ChunkedArray],
    input_name: str,
) -> pa.Table:
    sources = dict.fromkeys(source for derivation in derivations.values() for source in derivation.sources)
    source_values = {source: read_source(source) for source in sources}
    for name, derivation in derivations.items():
        columns: Sequence[pa.ChunkedArray] = [source_values[source] for source in derivation.sources]
        try:
            table = table.append_column(name, derivation.evaluate(columns, len(table)))
        except ValueError as error:
            raise DataError(
                f"input.derived.{name} fails on a row of {input_name}: {error}. "
                "Return null for such values, with TRY_CAST, NULLIF or CASE."
            ) from None
    return table
