"""The expressions of derived columns in each dialect.

sqlglot translates the syntax. This module replaces the operations whose results would differ from DuckDB's.
"""

from collections.abc import Mapping
from dataclasses import replace

from sqlglot import exp
from sqlglot.errors import UnsupportedError

from lda_stage.config.sqlglot_compat import raise_recursion_limit
from lda_stage.predicates.derivation import Derivation, SourceColumn
from lda_stage.predicates.temporal import ZONED_TYPE
from lda_stage.sql.stages import StagedQuery
from lda_stage.sql.syntax import Syntax

_LOCAL_TIME_TEMPLATES = {
    "postgres": "{value} AT TIME ZONE {zone}",
    "spark": "CONVERT_TIMEZONE({zone}, {value})",
    "bigquery": "DATETIME({value}, {zone})",
    "snowflake": "CAST(CONVERT_TIMEZONE({zone}, {value}) AS TIMESTAMP_NTZ)",
    "trino": "CAST(AT_TIMEZONE({value}, {zone}) AS TIMESTAMP(6))",
}
_INSTANT_TEMPLATES = {
    "postgres": "{value} AT TIME ZONE {zone}",
    "spark": "TIMESTAMP_MICROS(TIMESTAMPDIFF(MICROSECOND, TIMESTAMP_NTZ '1970-01-01', "
    "CONVERT_TIMEZONE({zone}, 'UTC', {value})))",
    "bigquery": "TIMESTAMP({value}, {zone})",
    "snowflake": "TO_TIMESTAMP_TZ(DATE_PART(EPOCH_MICROSECOND, CONVERT_TIMEZONE({zone}, 'UTC', {value})), 6)",
    "trino": "WITH_TIMEZONE({value}, {zone})",
}
_EPOCH_TEMPLATES = {
    "postgres": "EXTRACT(EPOCH FROM {})",
    "spark": "UNIX_MICROS({}) / 1e6",
    "bigquery": "UNIX_MICROS(CAST({} AS TIMESTAMP)) / 1e6",
    "snowflake": "DATE_PART(EPOCH_MICROSECOND, {}) / 1e6",
    "trino": "TO_UNIXTIME({})",
}
_LOCAL_EPOCH_TEMPLATES = _EPOCH_TEMPLATES | {  # A date or a local time counts as UTC, regardless of the session's zone.
    "spark": "TIMESTAMPDIFF(MICROSECOND, TIMESTAMP_NTZ '1970-01-01', CAST({} AS TIMESTAMP_NTZ)) / 1e6",
    "trino": "TO_UNIXTIME(WITH_TIMEZONE(CAST({} AS TIMESTAMP(6)), 'UTC'))",
}
_ISO_WEEKDAY_TEMPLATES = {
    "postgres": "EXTRACT(ISODOW FROM {})",
    "spark": "WEEKDAY({}) + 1",
    "bigquery": "MOD(EXTRACT(DAYOFWEEK FROM {}) + 5, 7) + 1",
    "snowflake": "DAYOFWEEKISO({})",
    "trino": "DAY_OF_WEEK({})",
}
_PART_NAMES = {
    ("bigquery", "WEEK"): "ISOWEEK",
    ("snowflake", "WEEK"): "WEEKISO",
    ("postgres", "DAYOFYEAR"): "DOY",
    ("spark", "DAYOFYEAR"): "DOY",
    ("trino", "DAYOFYEAR"): "DOY",
}
_FLOAT_TYPES = ("FLOAT", "DOUBLE")


def define_derived_columns(query: StagedQuery, derivations: Mapping[str, Derivation]) -> None:
    """Add a stage that computes `derivations`. Later references to those columns use its values."""
    value_names = query.define_columns(
        render_derivation(query.syntax, derivation) for derivation in derivations.values()
    )
    query.syntax = replace(query.syntax, derived_values=dict(zip(derivations, value_names, strict=True)))


@raise_recursion_limit()
def render_derivation(syntax: Syntax, derivation: Derivation) -> str:
    """Return the expression of a derived column. Its value does not depend on the session's time zone."""
    root = exp.paren(derivation.bind_expression().tree)
    for node in reversed(list(root.dfs())):  # Visit each node after its operands.
        if isinstance(node, exp.Column):
            node.replace(_build_source(syntax, derivation.sources[int(node.name.removeprefix("c"))]))
        elif node.is_string and (literal := syntax.render_string(node.name)) != syntax.render_node(node):
            node.replace(exp.var(f"({literal})"))
        elif syntax.dialect != "duckdb" and (sql := _render_operation(syntax, node)):
            node.replace(exp.var(f"({sql})"))
    value = syntax.render_node(root.this)
    guards = " ".join(_render_zone_guard(syntax, source) for source in derivation.sources).strip()
    return f"CASE WHEN CASE {guards} ELSE 0 END = 0 THEN {value} END" if guards else value


def _build_source(syntax: Syntax, source: SourceColumn) -> exp.Expr:
    reference = syntax.render_column(source)
    # Comparisons and some functions, such as Spark's FLOOR, do not propagate NaN.
    nullable_double = _render_nan_as_null(syntax, syntax.render_cast(reference, "DOUBLE"))
    if source.type_alias == "int64":
        # The queried column may be floating-point. Adding 0 widens an integer, whereas a cast would round a fraction.
        widened_value = f"{reference} + {syntax.render_cast('0', 'BIGINT')}"
        return exp.var(f"(CASE WHEN {nullable_double} IS NOT NULL THEN {widened_value} END)")
    if source.type_alias == "double":
        return exp.var(nullable_double)
    return exp.var(syntax.render_cast(reference, "TEXT") if source.type_alias == "string" else reference)


def _render_nan_as_null(syntax: Syntax, value: str) -> str:
    if syntax.dialect in ("bigquery", "trino"):  # NaN does not equal itself there
        return f"IF(IS_NAN({value}), NULL, {value})"
    return f"NULLIF({value}, {syntax.render_cast(syntax.render_string('NaN'), 'DOUBLE')})"


def _render_zone_guard(syntax: Syntax, source: SourceColumn) -> str:
    """Return a WHEN clause that fails the query if only one of the column and the fitted column has a time zone."""
    if syntax.dialect not in ("duckdb", "postgres") or not source.type_alias.startswith("timestamp"):
        return ""
    operator, expected = ("<>", "with") if source.time_zone else ("=", "without")
    error = syntax.render_error(f"the column {source.name!r} must be a timestamp {expected} time zone")
    return (
        f"WHEN CAST(PG_TYPEOF({syntax.render_column(source)}) AS TEXT) {operator} '{ZONED_TYPE.lower()}' THEN {error}"
    )


def _render_operation(syntax: Syntax, node: exp.Expr) -> str | None:
    """Return the SQL of `node`, or None if sqlglot's translation has DuckDB's semantics."""
    render = syntax.render_node
    is_float = node.meta.get("operand_type") in _FLOAT_TYPES
    match node:
        case exp.Extract():
            return _render_date_part(syntax, node.name, render(node.expression), node.meta["operand_type"])
        case exp.AtTimeZone():
            templates = _INSTANT_TEMPLATES if "assumed_zone" in node.meta else _LOCAL_TIME_TEMPLATES
            return templates[syntax.dialect].format(value=render(node.this), zone=render(node.args["zone"]))
        case exp.Cast():
            return _render_cast(syntax, node)
        case exp.Nullif() if node.expression == exp.Literal.string("NaN"):
            return _render_nan_as_null(syntax, render(node.this))
        case exp.Round() if is_float:  # Engines round a tie to even, or require a decimal.
            scale = f"POWER(1e1, {render(node.args.get('decimals') or exp.Literal.number(0))})"
            value = f"({render(node.this)})"
            return f"SIGN({value}) * FLOOR(ABS({value}) * {scale} + 5e-1) / {scale}"
        case exp.Mod() if is_float and syntax.dialect in ("postgres", "bigquery"):
            dividend, divisor = (syntax.render_cast(render(operand), "DOUBLE") for operand in (node.this, node.right))
            return f"{dividend} - {divisor} * TRUNC({dividend} / {divisor})"
        case exp.EndsWith() if syntax.dialect in ("postgres", "trino"):
            return f"STARTS_WITH(REVERSE({render(node.this)}), REVERSE({render(node.expression)}))"
        case exp.Log() if node.expression:
            return _render_logarithm(syntax, render(node.this), render(node.expression))
        case exp.Log():
            return _render_logarithm(syntax, "10", render(node.this))
        case exp.Anonymous() if node.name.lower() in ("log2", "log10"):
            return _render_logarithm(syntax, node.name[3:], render(node.expressions[0]))
        case exp.Anonymous():
            raise UnsupportedError(f"input.derived calls {node.name.lower()}, which has no translation")
    return None


def _render_date_part(syntax: Syntax, part: str, value: str, operand_type: str) -> str:
    dialect = syntax.dialect
    if dialect != "postgres" and operand_type in ("INTERVAL", "TIME"):
        raise UnsupportedError(f"input.derived extracts {part} from a value of the type {operand_type}")
    if part == "EPOCH":
        templates = _EPOCH_TEMPLATES if operand_type == ZONED_TYPE else _LOCAL_EPOCH_TEMPLATES
        return syntax.render_cast(templates[dialect].format(value), "DOUBLE")
    if operand_type == "DATE":  # Several engines have no hour of a date.
        value = syntax.render_cast(value, _get_local_timestamp_type(dialect))
    if part in ("ISODOW", "DAYOFWEEK"):
        iso_weekday = syntax.render_cast(_ISO_WEEKDAY_TEMPLATES[dialect].format(value), "BIGINT")
        return iso_weekday if part == "ISODOW" else f"MOD({iso_weekday}, 7)"
    return syntax.render_cast(f"FLOOR(EXTRACT({_PART_NAMES.get((dialect, part), part)} FROM {value}))", "BIGINT")


def _get_local_timestamp_type(dialect: str) -> str:
    return "TIMESTAMPNTZ" if dialect in ("spark", "snowflake") else "TIMESTAMP"


def _render_cast(syntax: Syntax, node: exp.Cast) -> str:
    data_type = exp.DataType.build(node.to.sql("duckdb").replace("HUGEINT", "DECIMAL(38)"), dialect="duckdb")
    if data_type.is_type("timestamp", "timestampntz"):
        data_type = exp.DataType.build(_get_local_timestamp_type(syntax.dialect))
    value = syntax.render_node(node.this)
    operand_type = node.meta.get("operand_type")
    if operand_type in _FLOAT_TYPES and data_type.is_type(*exp.DataType.TEXT_TYPES):
        raise UnsupportedError("input.derived casts a float to a string, whose format differs between engines")
    if operand_type in _FLOAT_TYPES and data_type.is_type(*exp.DataType.INTEGER_TYPES) and syntax.dialect == "spark":
        value = f"BROUND({value})"  # Spark truncates
    if operand_type == "BOOLEAN" and data_type.is_type(*exp.DataType.NUMERIC_TYPES):
        value = syntax.render_cast(value, "INT")  # the only numeric type to which PostgreSQL casts a boolean
    return syntax.render_cast(value, data_type.sql(), null_on_error=isinstance(node, exp.TryCast))


def _render_logarithm(syntax: Syntax, base: str, value: str) -> str:
    value = syntax.render_cast(value, "DOUBLE")
    if base == "10" and syntax.dialect != "snowflake":  # LOG10 is exact at powers of 10.
        return f"LOG10({value})"
    return f"LN({value}) / LN({syntax.render_cast(base, 'DOUBLE')})"
