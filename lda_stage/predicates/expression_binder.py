"""Type checking of the expression of a derived column."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

import pyarrow as pa
from sqlglot import exp

from lda_stage.config.predicate_parser import format_sql, parse_formatted_sql
from lda_stage.config.sqlglot_compat import raise_recursion_limit
from lda_stage.dataset.fragments import Operand
from lda_stage.predicates.binder import rewrite_nodes
from lda_stage.predicates.evaluator import build_operand_table, create_relation
from lda_stage.predicates.literals import InvalidDateError, build_cast, get_type_family
from lda_stage.predicates.temporal import TemporalRewriter

_RESULT_TYPES = {
    "BIGINT": pa.int64(),
    "DOUBLE": pa.float64(),
    "BOOLEAN": pa.bool_(),
    "VARCHAR": pa.string(),
    "DATE": pa.date32(),
}


@dataclass(frozen=True)
class BoundExpression:
    """An expression in DuckDB's SQL that is independent of the session's time zone. Its columns are c0, c1, ..."""

    # It is cached, so callers must copy it before modifying it. Nodes whose translation to another dialect depends on
    # the type of their operands have it in meta["operand_type"].
    tree: exp.Expr
    sql: str
    result_type: pa.DataType


@lru_cache(1024)
@raise_recursion_limit()
def bind_expression(sql: str, operands: tuple[tuple[str, Operand], ...]) -> BoundExpression:
    """Bind `sql` to the names and types of `operands`. Raise ValueError on a type error.

    As in a predicate, a partition key is a string only if `sql` is invalid for its inferred type.
    """
    try:
        return _bind_operands(sql, dict(operands))
    except InvalidDateError:
        raise
    except ValueError:
        with suppress(ValueError):
            return _bind_operands(sql, {name: Operand(operand.type) for name, operand in operands})
        raise


def _bind_operands(sql: str, operands: Mapping[str, Operand]) -> BoundExpression:
    names = tuple(operands)
    null_table = build_operand_table([pa.nulls(1, operand.type) for operand in operands.values()], 1)
    zones = {f"c{index}": getattr(operand.type, "tz", None) for index, operand in enumerate(operands.values())}
    root = exp.paren(parse_formatted_sql(sql))
    with create_relation(null_table, names, "UTC") as relation:

        def get_sql_type(node: exp.Expr) -> str:
            return str(relation.project(format_sql(node)).types[0])

        rewrite_nodes(root, names, operands, get_sql_type)
        get_sql_type(root)  # DuckDB's error should name the functions that the user wrote.
        TemporalRewriter(zones, get_sql_type).rewrite_tree(root)
        result_type = _select_result_type(get_sql_type(root))
        tree = build_cast(root, result_type)
        relation.project(format_sql(tree)).fetchall()  # An invalid constant raises an error only on execution.
        for node in tree.find_all(exp.Extract, exp.Cast, exp.Round, exp.Mod):
            operand = node.expression if isinstance(node, exp.Extract) else node.this
            node.meta["operand_type"] = get_sql_type(node if isinstance(node, exp.Mod) else operand)
    return BoundExpression(tree, format_sql(tree), _RESULT_TYPES[result_type])


def _select_result_type(sql_type: str) -> str:
    if get_type_family(sql_type) == "number":
        return "BIGINT" if "INT" in sql_type else "DOUBLE"
    if sql_type not in _RESULT_TYPES:
        raise ValueError(
            f"its type is {sql_type}, expected a number, a boolean, a string or a date. "
            "epoch(x) converts a timestamp or an interval to seconds"
        )
    return sql_type
