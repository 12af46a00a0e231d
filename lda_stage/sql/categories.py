"""The comparison of a categorical column with its fitted categories, equivalent to `features.category_keys`."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from lda_stage.dataset.partitioning import get_null_markers
from lda_stage.features.categorical import CategoricalFeature
from lda_stage.sql.syntax import Syntax

_DECODE_TEMPLATES = {  # for the dialects in which a cast of bytes to a string would escape them
    "duckdb": "DECODE({})",
    "postgres": "CONVERT_FROM({}, 'UTF8')",
    "snowflake": "TO_VARCHAR({}, 'UTF-8')",
    "trino": "FROM_UTF8({})",
}
_TYPE_NAME_TEMPLATES = {
    "duckdb": "LOWER(TYPEOF({}))",
    "spark": "TYPEOF({})",
    "postgres": "CAST(PG_TYPEOF({}) AS TEXT)",
}
# The types whose cast to a string need not equal the fitted category, as 2.0 for '2' or 7 for '07'.
_NON_STRING_TYPES = (
    *("tinyint", "smallint", "int", "integer", "bigint", "hugeint", "utinyint", "usmallint", "uinteger", "ubigint"),
    *("float", "real", "double", "decimal", "numeric", "boolean", "blob", "bytea"),
    *("timestamp", "timestamp_ntz", "timestamp_ns"),
)
_MAX_KEY_DIGITS = 29  # before the decimal point of DECIMAL(38, 9)


@dataclass(frozen=True)
class CategoryMatch:
    """The SQL expressions that select a row of the lookup table of one categorical column."""

    is_present: str  # false or null for a missing value
    operand: str
    literals: dict[int, str]  # by index in `CategoricalFeature.values`
    is_invalid: str | None = None  # true for a value that the batch job rejects


def render_category_index(column: CategoricalFeature, match: CategoryMatch) -> str:
    """Return the index of a row's category in `column.values`, or `len(column.values)` for any other value."""
    other_index = len(column.values)
    null_index = column.values.index(None) if None in column.values else other_index
    cases = "".join(f" WHEN {literal} THEN {index}" for index, literal in match.literals.items())
    value_index = f"CASE {match.operand}{cases} ELSE {other_index} END" if cases else other_index
    return f"CASE WHEN {match.is_present} THEN {value_index} ELSE {null_index} END"


def match_category(syntax: Syntax, column: CategoricalFeature, reference: str) -> CategoryMatch:
    """Return the expressions that compare `reference`, the SQL of a value of `column`, with its categories."""
    is_not_null = f"{reference} IS NOT NULL"
    values = {index: value for index, value in enumerate(column.values) if value is not None}
    if column.is_all_null:
        return CategoryMatch(is_not_null, reference, {})
    if column.is_partition_key:
        return _match_partition_key(syntax, column, reference, values)
    match column.value_type:
        case "integer":
            double_expression = syntax.render_cast(reference, "DOUBLE")
            literals = {index: value for index, value in values.items() if re.fullmatch(r"-?[0-9]+", value)}
            return CategoryMatch(
                syntax.render_is_finite(double_expression),
                reference,
                literals,
                f"{double_expression} <> FLOOR({double_expression})",
            )
        case "bool":
            literals = {index: value.upper() for index, value in values.items()}
            is_present = is_not_null
            if syntax.dialect == "duckdb":  # the only dialect that compares a float, which may be NaN, with a bool
                is_present += f" AND ISFINITE(TRY_CAST({reference} AS DOUBLE)) IS NOT FALSE"
            return CategoryMatch(is_present, reference, literals, f"{reference} NOT IN (TRUE, FALSE)")
        case "date":
            day = syntax.render_cast(reference, "DATE")
            literals = {
                index: syntax.render_cast(syntax.render_string(value), "DATE") for index, value in values.items()
            }
            has_time = f"{syntax.render_cast(reference, 'TIMESTAMP')} <> {syntax.render_cast(day, 'TIMESTAMP')}"
            return CategoryMatch(is_not_null, day, literals, has_time)
        case "text":
            return _match_string(syntax, column, reference, values)


def _match_string(syntax: Syntax, column: CategoricalFeature, reference: str, values: dict[int, str]) -> CategoryMatch:
    is_invalid = None
    if column.is_bytes:
        template = _DECODE_TEMPLATES.get(syntax.dialect)
        operand = template.format(reference) if template else syntax.render_cast(reference, "TEXT")
    elif syntax.dialect in _TYPE_NAME_TEMPLATES:
        operand = _render_exact_string(syntax, reference, values.values())
        type_name = _TYPE_NAME_TEMPLATES[syntax.dialect].format(reference)
        base_name = f"SPLIT_PART(SPLIT_PART({type_name}, '(', 1), ' ', 1)"
        is_invalid = f"{base_name} IN ({syntax.render_strings(_NON_STRING_TYPES)})"
    else:  # without a cast, the engine checks the type
        operand = reference
    return CategoryMatch(f"{reference} IS NOT NULL", operand, _render_string_literals(syntax, values), is_invalid)


def _match_partition_key(
    syntax: Syntax, column: CategoricalFeature, reference: str, values: dict[int, str]
) -> CategoryMatch:
    """Translate `CategoricalFeature.parse_category`. A key can have any SQL type, so it is parsed as a string."""
    as_string = syntax.render_cast(reference, "TEXT")
    null_markers = sorted(get_null_markers(column.partition_type) - set(values.values()))
    is_present = f"{as_string} NOT IN ({syntax.render_strings(null_markers)})"
    if column.value_type == "bool":
        return CategoryMatch(is_present, f"LOWER({as_string})", _render_string_literals(syntax, values))
    sql_type = _get_key_sql_type(column, list(values.values()))
    literals = _render_string_literals(syntax, values)
    if sql_type is None and column.value_type == "integer":
        return CategoryMatch(is_present, as_string, literals)
    if sql_type is None:
        return replace(_match_string(syntax, column, reference, values), is_present=is_present)
    literals = {index: syntax.render_cast(value, sql_type, null_on_error=True) for index, value in literals.items()}
    return CategoryMatch(is_present, syntax.render_cast(as_string, sql_type, null_on_error=True), literals)


def _render_exact_string(syntax: Syntax, reference: str, values: Iterable[str]) -> str:
    """Return `reference` as a string that compares with `values` byte by byte, regardless of the column's collation."""
    as_string = syntax.render_cast(reference, "TEXT")
    padded_values = [value for value in values if value.endswith(" ") and "\0" not in value]
    if syntax.dialect == "postgres" and padded_values:
        # A cast of CHAR(n) strips the padding, which CONCAT and an export keep.
        padded_string = f'CONCAT({reference}) COLLATE "C"'
        as_string = (
            f"CASE WHEN {padded_string} IN ({syntax.render_strings(padded_values)}) THEN {padded_string} ELSE "
            f"{as_string} END"
        )
    return f'{as_string} COLLATE "C"' if syntax.dialect in ("duckdb", "postgres") else as_string


def _render_string_literals(syntax: Syntax, values: dict[int, str]) -> dict[int, str]:
    """A PostgreSQL string cannot contain NUL, so that dialect omits a category that contains NUL."""
    return {
        index: syntax.render_string(value)
        for index, value in values.items()
        if syntax.dialect != "postgres" or "\0" not in value
    }


def _get_key_sql_type(column: CategoricalFeature, values: Sequence[str]) -> str | None:
    """Return the SQL type in which the partition key `column` is compared with `values`, or None to compare strings."""
    data_type = column.partition_type
    if len(column.parsed_values) < len(values):  # some do not parse, or differ only as strings
        return None
    if pa.types.is_integer(data_type):  # a cast to an integer type would round 7.5, or reject 7.0
        return "DECIMAL(38, 9)" if all(len(value) <= _MAX_KEY_DIGITS for value in values) else None
    if pa.types.is_timestamp(data_type):
        return "TIMESTAMPTZ" if data_type.tz else "TIMESTAMP"
    return {pa.float64(): "DOUBLE", pa.time64("us"): "TIME"}.get(data_type)
