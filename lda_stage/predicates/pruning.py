"""Partial evaluation of a predicate on partition values, before any data file is opened."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from sqlglot import exp

from lda_stage.config import predicate_parser
from lda_stage.dataset.fragments import Dataset, Operand, Partition
from lda_stage.errors import ConfigError
from lda_stage.predicates.binder import COMPARISONS, bind_predicate
from lda_stage.predicates.evaluator import SqlError
from lda_stage.predicates.literals import get_string_literal


@dataclass(frozen=True)
class _Junction:
    operator: str  # AND or OR
    terms: tuple[_Junction | str, ...]  # A string is the SQL of a clause, which is neither an AND nor an OR.


def prune_partitions(predicate: str, key: str, dataset: Dataset, partitions: Sequence[Partition]) -> list[bool | str]:
    """Return, for each of `partitions`, the value of `predicate` if it is constant there, or the residual SQL."""
    clauses: dict[str, exp.Expr] = {}
    root = _build_clause_tree(predicate_parser.parse_predicate(predicate, key), clauses)
    operands = dataset.operands
    clause_results: list[dict[str, bool]] = [{} for _ in partitions]
    for clause_sql, clause in clauses.items():
        if set(predicate_parser.get_column_names(clause)) <= operands.keys():
            for index, matches in (
                *_evaluate_on_values(clause, key, operands, partitions),
                *_evaluate_on_time_ranges(clause, key, operands, partitions),
            ):
                clause_results[index][clause_sql] = matches
    return [_build_residual(root, results) for results in clause_results]


def _build_clause_tree(node: exp.Expr, clauses: dict[str, exp.Expr]) -> _Junction | str:
    node = node.unnest()
    if isinstance(node, exp.And | exp.Or):
        return _Junction(node.key.upper(), tuple(_build_clause_tree(term, clauses) for term in node.flatten()))
    clause_sql = predicate_parser.format_sql(node)
    clauses[clause_sql] = node
    return clause_sql


def _build_residual(node: _Junction | str, clause_results: Mapping[str, bool]) -> bool | str:
    if isinstance(node, str):
        return clause_results.get(node, node)
    terms = [_build_residual(term, clause_results) for term in node.terms]
    short_circuit_value = node.operator == "OR"
    if short_circuit_value in terms:
        return short_circuit_value
    residual_terms = [term for term in terms if isinstance(term, str)]
    if len(residual_terms) > 1:
        return f" {node.operator} ".join(f"({term})" for term in residual_terms)
    return residual_terms[0] if residual_terms else not short_circuit_value


def _evaluate_clause(
    clause: exp.Expr, key: str, operands: Mapping[str, Operand], values: Mapping[str, Sequence], n_partitions: int
) -> np.ndarray:
    columns = {name: pa.array(column_values, operands[name].type) for name, column_values in values.items()}
    try:
        return bind_predicate(clause, key, operands).evaluate(columns, n_partitions)
    except SqlError as error:
        raise ConfigError(f"{key} fails on a partition: {error}. {error.remedy}.") from None


def _evaluate_on_values(
    clause: exp.Expr, key: str, operands: Mapping[str, Operand], partitions: Sequence[Partition]
) -> Iterator[tuple[int, bool]]:
    """Yield the index and the value of `clause` for each partition in which all its columns are constant."""
    names = predicate_parser.get_column_names(clause)
    if indices := [
        index for index, partition in enumerate(partitions) if all(name in partition.values for name in names)
    ]:
        values = {name: [partitions[index].values[name] for index in indices] for name in names}
        yield from zip(indices, _evaluate_clause(clause, key, operands, values, len(indices)).tolist(), strict=True)


def _evaluate_on_time_ranges(
    clause: exp.Expr, key: str, operands: Mapping[str, Operand], partitions: Sequence[Partition]
) -> Iterator[tuple[int, bool]]:
    """Yield the index and the value of `clause` for each partition in whose time range it is constant.

    A comparison with time literals changes its value only at those times, so it is constant in a range that contains
    none.
    """
    comparison = clause.this.unnest() if isinstance(clause, exp.Not) else clause
    if not isinstance(comparison, COMPARISONS) or isinstance(comparison, exp.In):
        return
    time_literals = [side for side in comparison.iter_expressions() if get_string_literal(side) is not None]
    subjects = [side for side in comparison.iter_expressions() if get_string_literal(side) is None]
    if len(subjects) != 1 or (name := _get_monotonic_column(subjects[0])) is None:
        return
    time_ranges = [
        (index, *bounds)
        for index, partition in enumerate(partitions)
        for column_name, *bounds in partition.time_ranges
        if column_name == name
    ]
    if not time_ranges:
        return
    indices, lower_bounds, upper_bounds = zip(*time_ranges, strict=True)

    def evaluate_bounds(bounds: Sequence, expression: exp.Expr) -> np.ndarray:
        return _evaluate_clause(expression, key, operands, {name: bounds}, len(time_ranges))

    matches = evaluate_bounds(lower_bounds, clause)
    is_constant = matches == evaluate_bounds(upper_bounds, clause)
    for time_literal in time_literals:
        is_constant &= ~(
            evaluate_bounds(lower_bounds, subjects[0] < time_literal)
            & evaluate_bounds(upper_bounds, subjects[0] > time_literal)
        )
    yield from ((indices[j], bool(matches[j])) for j in np.flatnonzero(is_constant))


def _get_monotonic_column(node: exp.Expr) -> str | None:
    """Return the column name if `node` is a column or the date of a column, and otherwise None."""
    if isinstance(node, exp.Date) or (isinstance(node, exp.Cast) and node.to.is_type("date")):
        node = node.this
    return node.name if isinstance(node, exp.Column) else None
