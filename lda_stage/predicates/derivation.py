"""The definition of a derived column (`input.derived`) and its evaluation on Arrow columns."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc

from lda_stage.arrow import types
from lda_stage.dataset.fragments import Operand
from lda_stage.predicates.evaluator import build_operand_table, create_relation

if TYPE_CHECKING:
    from lda_stage.predicates.expression_binder import BoundExpression

_TYPE_ALIASES = {
    "int64": pa.types.is_integer,
    "double": lambda data_type: pa.types.is_floating(data_type) or pa.types.is_decimal(data_type),
    "bool": pa.types.is_boolean,
    "string": types.is_string_or_binary,
    "date32": pa.types.is_date,
    "timestamp[us]": pa.types.is_timestamp,
    "time64[us]": pa.types.is_time,
    "duration[us]": pa.types.is_duration,
}
_NUMERIC_ALIASES = ("int64", "double", "bool")
_DATE_ALIASES = ("date32", "timestamp[us]")


def get_type_alias(data_type: pa.DataType) -> str | None:
    """Return the alias of the Arrow type in which an expression reads `data_type`, or None if it is unsupported."""
    value_type = types.get_value_type(data_type)
    return next((alias for alias, matches in _TYPE_ALIASES.items() if matches(value_type)), None)


@dataclass(frozen=True)
class SourceColumn:
    """A column that an expression reads, with its type in the fit. Later input is converted to that type."""

    name: str
    type_alias: str
    time_zone: str | None = None
    is_partition_key: bool = False
    inferred_sql_type: str | None = None  # as in `Operand`
    path: types.FieldPath = field(default=(), compare=False)  # set if the column is a struct field

    @property
    def operand(self) -> Operand:
        data_type = pa.timestamp("us", self.time_zone) if self.time_zone else pa.type_for_alias(self.type_alias)
        return Operand(data_type, self.is_partition_key, self.inferred_sql_type)

    def accepts_type(self, data_type: pa.DataType) -> bool:
        """Return whether values of `data_type` have one meaning in the fitted type. A string is parsed."""
        alias = get_type_alias(data_type)
        if alias == "string" or (alias and self.is_partition_key and self.type_alias == "string"):
            return True
        has_zone = bool(getattr(types.get_value_type(data_type), "tz", None))
        families = (_NUMERIC_ALIASES, _DATE_ALIASES, (self.type_alias,))
        is_same_family = any(alias in family and self.type_alias in family for family in families)
        return is_same_family and has_zone == bool(self.time_zone)

    def convert_values(self, values: pa.ChunkedArray) -> pa.ChunkedArray:
        """Return `values` in the fitted type. Numbers that the fitted int64 cannot represent are returned as double."""
        data_type = self.operand.type
        if values.null_count == len(values):
            return pa.chunked_array([pa.nulls(len(values), data_type)])
        if not self.accepts_type(values.type):
            raise pa.ArrowTypeError(f"found {values.type}, expected {self.operand} as in the fit")
        values = values.cast(types.get_value_type(values.type))
        if self.type_alias == "int64":
            with suppress(pa.ArrowInvalid):
                return values.cast(data_type)
            data_type = pa.float64()
        return values.cast(options=pc.CastOptions(data_type, allow_time_truncate=True, allow_float_truncate=True))


@dataclass(frozen=True)
class Derivation:
    sql: str  # as `format_sql` returns it
    sources: tuple[SourceColumn, ...]

    def bind_expression(self) -> BoundExpression:
        """Return the type-checked expression, which is cached. Raise ValueError on a type error."""
        from lda_stage.predicates.expression_binder import bind_expression  # deferred: sqlglot is slow to import

        return bind_expression(self.sql, tuple((source.name, source.operand) for source in self.sources))

    def evaluate(self, columns: Sequence[pa.ChunkedArray], n_rows: int) -> pa.ChunkedArray:
        """Return the derived values. `columns` has the result of `convert_values` for each source."""
        sources = tuple(
            replace(source, type_alias="double") if column.type == pa.float64() else source
            for source, column in zip(self.sources, columns, strict=True)
        )
        expression = replace(self, sources=sources).bind_expression()
        names = [source.name for source in sources]
        with create_relation(build_operand_table(columns, n_rows), names, "UTC") as relation:
            return relation.project(expression.sql).to_arrow_table().column(0)
