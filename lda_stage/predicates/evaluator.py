"""Evaluation of a bound predicate on Arrow columns. Workers require no other module of this package."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lda_stage.arrow import types

MAX_DIGITS = 38  # The maximum precision of a DuckDB decimal.

_DUCKDB_SETTINGS = {
    "threads": 1,  # Queries run on the calling thread.
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "max_expression_depth": 5000,
}

type Values = pa.Array | pa.ChunkedArray


class SqlError(ValueError):
    """A DuckDB error, with the aliases replaced by the user's column names."""

    @property
    def remedy(self) -> str:
        if "overflow" in str(self).lower():
            return "Compute in floats, with CAST(x AS DOUBLE)"
        return "TRY_CAST(x AS type) returns null for a value that cannot be converted"


@dataclass(frozen=True)
class BoundPredicate:
    """A type-checked predicate in DuckDB's SQL."""

    sql: str  # The columns are aliased c0, c1 and so on, because DuckDB identifiers are case-insensitive.
    column_names: tuple[str, ...]
    time_zone: str  # The zone for parsing timestamp literals and extracting their fields.
    inner_predicates: tuple[BoundPredicate, ...] = ()  # Subexpressions in other time zones, aliased t0, t1 and so on.

    def evaluate(self, columns: Mapping[str, Values], n_rows: int) -> np.ndarray:
        """Return a mask of shape (n_rows,) of the rows that match. As in SQL, a null result does not match."""
        return self._evaluate_nullable_mask(columns, n_rows).fill_null(False).to_numpy(zero_copy_only=False)

    def _evaluate_nullable_mask(self, columns: Mapping[str, Values], n_rows: int) -> Values:
        table = build_operand_table([columns[name] for name in self.column_names], n_rows)
        for i, predicate in enumerate(self.inner_predicates):
            table = table.append_column(f"t{i}", predicate._evaluate_nullable_mask(columns, n_rows))
        with create_relation(table, self.column_names, self.time_zone) as relation:
            return relation.project(f"CAST(({self.sql}) AS BOOLEAN)").to_arrow_table().column(0)


def build_operand_table(columns: Sequence[Values], n_rows: int) -> pa.Table:
    return pa.table(
        {f"c{i}": _cast_for_duckdb(column) for i, column in enumerate(columns)} or {"none": pa.nulls(n_rows)}
    )


def _cast_for_duckdb(column: Values) -> Values:
    """Return `column` in a type that DuckDB supports and in which DuckDB does not round a compared literal."""
    data_type = types.get_value_type(column.type)
    if column.type == pa.uuid() or types.is_string_or_binary(data_type):  # Decoding a dictionary could be very large.
        return column.cast(data_type) if column.type == pa.json_() else column
    if pa.types.is_decimal(data_type) and data_type.precision > MAX_DIGITS:  # Pass the unscaled digits as a string.
        decimals = (
            pa.chunked_array([column] if isinstance(column, pa.Array) else column).cast(data_type).combine_chunks()
        )
        return pc.cast(decimals.view(pa.decimal256(data_type.precision)), pa.string())
    if pa.types.is_decimal(data_type):
        return column.cast(pa.decimal128(data_type.precision, data_type.scale))
    if pa.types.is_timestamp(data_type) and data_type.unit != "ns":
        return column.cast(pa.timestamp("us", data_type.tz))
    if pa.types.is_integer(data_type) and data_type != pa.uint64():  # Narrower types would overflow in arithmetic.
        return column.cast(pa.int64())
    return column.cast(pa.float32() if pa.types.is_float16(data_type) else data_type)


@cache
def _get_database() -> Any:
    import duckdb

    return duckdb.connect(config=dict(_DUCKDB_SETTINGS))


@contextmanager
def create_relation(table: pa.Table, names: Sequence[str], zone: str) -> Iterator[Any]:
    """Yield `table` as a relation in a new session with the time zone `zone`, and raise errors as `SqlError`.

    `names` are the column names for error messages. DuckDB bundles its time zone database.
    """
    import duckdb

    zone = f"GMT{zone}" if zone[0] in "+-" else zone
    try:
        with _get_database().cursor() as session:
            session.execute(f"SET TimeZone = {duckdb.ConstantExpression(zone)}; SET Calendar = 'gregorian'")
            yield session.from_arrow(table)
    except duckdb.Error as error:
        cause = re.sub(r"^[\w ]+ Error: |\. You might require.*| - an explicit cast.*", "", str(error).splitlines()[0])
        message = re.sub(r"(?<=column )c(\d+)\b", lambda alias: repr(names[int(alias[1])]), cause)
        raise SqlError(message.rstrip(".!")) from None
