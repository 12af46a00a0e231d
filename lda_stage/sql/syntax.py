"""The names, literals and functions that differ by dialect. Most are rendered by sqlglot."""

import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import batched

import numpy as np
from sqlglot import Dialect, exp
from sqlglot.errors import ErrorLevel, SqlglotError

from lda_stage.errors import ConfigError
from lda_stage.features.dataframes import InputColumn

TABLE_ALIAS = "_lda_row"

_ERROR_FUNCTIONS = {"duckdb": "ERROR", "bigquery": "ERROR", "spark": "RAISE_ERROR"}
# A terminal interprets control characters, and Spark substitutes ${name} anywhere in a query.
_UNSAFE_IN_LITERAL = re.compile(r"([\x00-\x1f\x7f-\x9f]|\$(?=\{))")
_UNSAFE_IN_NAME = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # tab and line feed are valid in a quoted name
_MIN_EXPONENT = -200
_MAX_OPERANDS = 16  # of one sum or call; engines limit the depth of an expression and the number of arguments


@dataclass(frozen=True)
class Syntax:
    dialect: str
    derived_values: Mapping[str, str] = field(default_factory=dict)  # the SQL name of each derived column

    def render_node(self, node: exp.Expr) -> str:
        return node.sql(self.dialect, unsupported_level=ErrorLevel.RAISE)

    def render_cast(self, value: str, sql_type: str, *, null_on_error: bool = False) -> str:
        """PostgreSQL has no TRY_CAST, so in that dialect a failed cast fails the query."""
        cast = exp.TryCast if null_on_error and self.dialect != "postgres" else exp.Cast
        return self.render_node(cast(this=exp.var(value), to=exp.DataType.build(sql_type)))

    def render_string(self, value: str) -> str:
        fragments = []
        for index, fragment in enumerate(_UNSAFE_IN_LITERAL.split(value)):
            if index % 2 == 0:
                fragments.append(self.render_node(exp.Literal.string(fragment)))
            elif self.dialect == "bigquery":  # its CHR(0) is an empty string
                fragments.append(f"'\\u{ord(fragment):04x}'")
            else:
                fragments.append(self.render_node(exp.Chr(expressions=[exp.Literal.number(ord(fragment))])))
        return " || ".join(fragments)

    def render_strings(self, values: Iterable[str]) -> str:
        return ", ".join(map(self.render_string, values))

    def render_identifier(self, name: str) -> str:
        if not _UNSAFE_IN_NAME.search(name) and not (self.dialect == "spark" and "${" in name):
            return self.render_node(exp.to_identifier(name, quoted=True))
        if self.dialect == "postgres":
            quoted_name = self.render_node(exp.to_identifier(name.replace("\\", "\\\\"), quoted=True))
            return "U&" + _UNSAFE_IN_NAME.sub(lambda match: f"\\{ord(match[0]):04X}", quoted_name)
        raise ConfigError(
            f"The name {name!r} has a control character or '${{', which --dialect {self.dialect} cannot escape in a "
            "name. Rename it, and if it is a column of the model, fit again."
        )

    def render_table(self, table_name: str) -> str:
        """Quote each part of a qualified name such as `lake.events`. Any other `table_name` is quoted as one name."""
        try:
            table = exp.to_table(table_name, dialect=self.dialect)
            has_clauses = any(value for key, value in table.args.items() if key not in ("this", "db", "catalog"))
            parts = [] if has_clauses or re.search(r";|--|/\*", table_name) else table.parts
        except SqlglotError:
            parts = []
        if not parts or not all(isinstance(part, exp.Identifier) for part in parts):
            return self.render_identifier(table_name)
        dialect = Dialect.get_or_raise(self.dialect)
        return ".".join(self.render_identifier(dialect.normalize_identifier(part).name) for part in parts)

    def render_column(self, column: InputColumn) -> str:
        if column.name in self.derived_values:
            return self.derived_values[column.name]
        reference = TABLE_ALIAS
        for depth, name in enumerate(column.path or (column.name,)):
            if self.dialect == "duckdb" and _UNSAFE_IN_NAME.search(name):
                reference = f"STRUCT_EXTRACT({reference}, {self.render_string(name)})"
            elif self.dialect == "snowflake" and depth:
                reference = f"{reference}[{self.render_string(name)}]"
            elif self.dialect == "postgres":
                reference = f"({reference}).{self.render_identifier(name)}"
            else:
                reference = f"{reference}.{self.render_identifier(name)}"
        return reference

    def render_element(self, vector: str, index: int) -> str:
        """Return the element of `vector` at the zero-based `index`, or null if the vector is empty."""
        if self.dialect == "postgres":  # an array can have any lower bound
            return f"{vector}[ARRAY_LOWER({vector}, 1) + {index}]"
        subscript = exp.Literal.number(index + 1)
        return self.render_node(exp.Bracket(this=exp.var(vector), expressions=[subscript], offset=1, safe=True))

    def render_is_finite(self, double_expression: str) -> str:
        # DuckDB folds a comparison by Parquet's min and max statistics, which ignore NaN.
        if self.dialect == "duckdb":
            return f"ISFINITE({double_expression})"
        # False for NaN, whether an engine sorts it last or follows IEEE 754.
        return f"ABS({double_expression}) <= {format_double(sys.float_info.max)}"

    def render_imputation(self, double_expression: str, fill_value: float | None) -> str:
        """Return `double_expression` if it is finite, and otherwise `fill_value`, or null if `fill_value` is None."""
        alternative = "" if fill_value is None else f" ELSE {format_double(fill_value)}"
        return f"CASE WHEN {self.render_is_finite(double_expression)} THEN {double_expression}{alternative} END"

    def render_lookup(self, index: str, lookup: np.ndarray) -> str:
        """Return the element of `lookup` (n_elements,) at the zero-based `index`."""
        cases = "".join(f" WHEN {position} THEN {format_double(value)}" for position, value in enumerate(lookup))
        return self.render_cast(f"CASE {index}{cases} END", "DOUBLE")

    def render_exp(self, exponent: str) -> str:
        """Return the exponential of `exponent`, with 0 for a negligible result, on which PostgreSQL would underflow."""
        if self.dialect != "postgres":
            return f"EXP({exponent})"
        return f"CASE WHEN {exponent} < {_MIN_EXPONENT} THEN 0 ELSE EXP({exponent}) END"

    def render_error(self, problem: str) -> str:
        message = self.render_string(f"lda-stage: {problem}")
        if self.dialect in _ERROR_FUNCTIONS:
            return f"{_ERROR_FUNCTIONS[self.dialect]}({message})"
        # A cast that fails. RANDOM prevents the planner from evaluating it as a constant.
        return self.render_cast(f"{message} || CASE WHEN RANDOM() < 0 THEN '!' ELSE '.' END", "DOUBLE")


def render_sum(terms: Sequence[str]) -> str:
    while len(terms) > _MAX_OPERANDS:
        terms = [f"({render_sum(group)})" for group in batched(terms, _MAX_OPERANDS)]
    return "\n    + ".join(terms)


def render_maximum(values: Sequence[str]) -> str:
    while len(values) > _MAX_OPERANDS:
        values = [render_maximum(group) for group in batched(values, _MAX_OPERANDS)]
    return f"GREATEST({', '.join(values)})" if len(values) > 1 else values[0]


def format_double(value: float) -> str:
    """Return a literal that round-trips. With an exponent, SQL parses the literal as a double, not a decimal."""
    return np.format_float_scientific(value, trim="0")
