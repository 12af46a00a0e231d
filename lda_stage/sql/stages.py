"""A SELECT with named intermediate values, so that a value which many terms use is written and computed once."""

import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from lda_stage.sql.syntax import TABLE_ALIAS, Syntax, format_double, render_sum

# These dialects can exclude the intermediate values from `*`.
_EXCLUDE_KEYWORDS = {"duckdb": "EXCLUDE", "snowflake": "EXCLUDE", "bigquery": "EXCEPT"}
_NAN = "CAST('nan' AS DOUBLE)"


class StagedQuery:
    """A sequence of stages. Each defines values from the columns of the table and the values of earlier stages."""

    def __init__(self, syntax: Syntax, table: str, name_prefix: str) -> None:
        self.syntax = syntax
        self._table = table
        self._name_prefix = name_prefix  # of the intermediate values; no column of the table may start with this prefix
        self._stages: list[dict[str, str]] = []
        self._value_count = 0

    def define_values(self, expressions: Iterable[str]) -> list[str]:
        """Compute `expressions`, which have one type, and return references to their values."""
        expressions = list(expressions)
        if self.syntax.dialect != "postgres" or len(expressions) < 2:
            return self.define_columns(expressions)
        # PostgreSQL limits every row, including intermediate rows, to 1,664 columns.
        (array,) = self.define_columns([f"ARRAY{_render_list(expressions)}"])
        return [f"{array}[{index + 1}]" for index in range(len(expressions))]

    def define_columns(self, expressions: Iterable[str]) -> list[str]:
        """Compute `expressions`, of any types, and return the names of their columns."""
        columns = {f"{self._name_prefix}{index}": sql for index, sql in enumerate(expressions, self._value_count)}
        self._value_count += len(columns)
        # Each stage adds passes to Spark's analyzer, so independent values share a stage.
        references = re.findall(rf"{self._name_prefix}\d+", " ".join(columns.values()))
        if self._stages and self._stages[-1].keys().isdisjoint(references):
            self._stages[-1].update(columns)
        elif columns:
            self._stages.append(dict(columns))
        return list(columns)

    def render_product(self, expressions: Sequence[str], matrix: np.ndarray) -> list[str]:
        """Return the (n_columns,) product of the doubles `expressions` (n_values,) and `matrix` (n_values, n_columns).

        Each of `expressions` is written once. If any expression is null, all results are null.
        """
        if not expressions:
            return [format_double(0)] * matrix.shape[1]
        if self.syntax.dialect != "duckdb":
            names = self.define_values(expressions)
            return [_render_linear_combination(names, column) for column in matrix.T]
        # DuckDB plans a list product five times as fast as its terms, but rejects null elements.
        elements = [f"COALESCE({expression}, {_NAN})" for expression in expressions]
        (vector,) = self.define_values([_render_list(elements)])
        return [f"NULLIF({_render_list_product(vector, column)}, {_NAN})" for column in matrix.T]

    def render_sparse_product(self, names: Sequence[str], coefficients: np.ndarray) -> str:
        """Return the dot product of the non-null values `names` and `coefficients` (n_values,), without zero terms."""
        indices = np.flatnonzero(coefficients)
        used_names = [names[index] for index in indices]
        if not used_names:
            return format_double(0)
        if self.syntax.dialect == "duckdb":
            return _render_list_product(f"[{', '.join(used_names)}]", coefficients[indices])
        return _render_linear_combination(used_names, coefficients[indices])

    def render_select(self, outputs: Mapping[str, str]) -> str:
        """Return the query for the columns of the table, followed by the expressions `outputs`, by column name."""
        syntax = self.syntax
        quoted_outputs = {syntax.render_identifier(name): expression for name, expression in outputs.items()}
        query = f"SELECT\n  {self._render_input_columns(outputs)},\n  {_render_aliases(quoted_outputs)}"
        query += f"\nFROM {self._render_source()}"
        if syntax.dialect == "duckdb":
            return query
        # These dialects cannot exclude a column that may not exist. A reference to a duplicate name is an error.
        references = "".join(f" OR {name} IS NULL" for name in quoted_outputs)
        return f"SELECT * FROM ({query}) AS scored\nWHERE TRUE{references}"

    def _render_input_columns(self, output_names: Iterable[str]) -> str:
        syntax = self.syntax
        if syntax.dialect == "duckdb":
            excluded_names = ", ".join(f"LOWER({syntax.render_string(name)})" for name in output_names)
            is_intermediate = f"STARTS_WITH(column_name, '{self._name_prefix}')"
            return (
                f"COLUMNS(LAMBDA column_name: LOWER(column_name) NOT IN ({excluded_names}) AND NOT {is_intermediate})"
            )
        if keyword := _EXCLUDE_KEYWORDS.get(syntax.dialect):
            return f"{TABLE_ALIAS}.* {keyword} ({', '.join(name for stage in self._stages for name in stage)})"
        return f"({TABLE_ALIAS}).*" if syntax.dialect == "postgres" else f"{TABLE_ALIAS}.*"

    def _render_source(self) -> str:
        source = f"{self.syntax.render_table(self._table)} AS {TABLE_ALIAS}"
        if self.syntax.dialect == "postgres":  # The table's row is one composite column, which the result expands.
            source = f"(SELECT {TABLE_ALIAS} FROM {source}) AS _input"
        for index, stage in enumerate(self._stages):
            values = _render_aliases(stage)
            if self.syntax.dialect == "postgres":
                # A volatile column stops the planner from copying each expression into all its uses, and unlike
                # OFFSET 0 allows filter pushdown. PostgreSQL 15 fails on a lateral join with many references.
                source = f"(SELECT *, RANDOM() AS _barrier{index},\n  {values}\nFROM {source}) AS _stage{index}"
            elif self.syntax.dialect in _EXCLUDE_KEYWORDS:
                source = f"(SELECT *,\n  {values}\nFROM {source}) AS {TABLE_ALIAS}"
            elif self.syntax.dialect == "spark":
                # Spark copies a column's expression into a filter at every stage, except that of a generator.
                source += f"\nLATERAL VIEW INLINE(ARRAY(STRUCT(\n  {values}))) _stage{index}"
            else:
                source += f"\nCROSS JOIN LATERAL (SELECT\n  {values}) AS _stage{index}"
        return source


def _render_aliases(expressions: Mapping[str, str]) -> str:
    return ",\n  ".join(f"{expression} AS {name}" for name, expression in expressions.items())


def _render_list(expressions: Iterable[str]) -> str:
    return "[" + ",\n    ".join(expressions) + "]"


def _render_list_product(vector: str, coefficients: np.ndarray) -> str:
    return f"LIST_DOT_PRODUCT({vector}, [{', '.join(map(format_double, coefficients))}])"


def _render_linear_combination(names: Sequence[str], coefficients: np.ndarray) -> str:
    terms = [f"{format_double(coefficient)} * {name}" for coefficient, name in zip(coefficients, names, strict=True)]
    return render_sum(terms)
