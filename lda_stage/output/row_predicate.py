"""The predicate that selected a part's rows from its partition, by which `export` tests whether a run replaces them.

Parts are distributed, and a predicate may contain personal data. Therefore only its numeric and time bounds are stored
in plain text, and all other terms are hashed.
"""

import hashlib
import operator
from collections.abc import Iterator
from contextlib import suppress
from copy import replace
from datetime import datetime
from decimal import Decimal, InvalidOperation
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from msgspec import Struct, field

from lda_stage.dataset.fragments import Partition
from lda_stage.dataset.partitioning import parse_partition_directory
from lda_stage.dataset.tasks import Task
from lda_stage.output.provenance import InputFile, describe_input_file

if TYPE_CHECKING:  # sqlglot is slow to import, so the functions that require it import it
    from sqlglot import exp

ROW_PREDICATE_KEY = b"lda_stage.scope"  # the key in the footer metadata of a part
_COMPARISON_OPERATORS = {"lt": "<", "lte": "<=", "gt": ">", "gte": ">="}  # by sqlglot's expression key


class PredicateTerm(Struct, frozen=True):
    """One operand of the top-level AND of a predicate."""

    expression_hash: str = field(name="test")  # for a bound, the hash excludes `value`
    comparison: str = field(default="", name="side")  # < or > for a bound, and otherwise empty
    value: str = ""
    is_time: bool = False

    def is_implied_by(self, other: PredicateTerm) -> bool:
        """Return whether every row that satisfies `other` is guaranteed to satisfy this term."""
        if (self.expression_hash, self.comparison) != (other.expression_hash, other.comparison) or not self.comparison:
            return self == other
        is_within_bound = operator.le if self.comparison == "<" else operator.ge
        # The column of a time bound may be a string or a timestamp, so the bound must hold in both orderings.
        parsers: Any = (str, datetime.fromisoformat) if self.is_time else (Decimal,)
        return all(is_within_bound(parse_value(other.value), parse_value(self.value)) for parse_value in parsers)


class RowPredicate(Struct, frozen=True):
    # A hash of the partition if its directory has several, as with Iceberg's day(time), and otherwise empty.
    partition: str
    terms: tuple[PredicateTerm, ...]
    input_files: tuple[InputFile, ...] = ()  # only in a part's footer; release 0.2.0 did not record them

    def includes(self, other: RowPredicate) -> bool:
        """Return whether every row that satisfies `other` is guaranteed to satisfy this predicate."""
        return all(any(map(term.is_implied_by, other.terms)) for term in self.terms)


def build_row_predicate(partition: Partition, where: bool | str) -> RowPredicate:
    """Return the stored form of `where`, the residual of input.where for the rows of `partition`."""
    if isinstance(where, str):
        terms = _parse_terms(where)
    elif where:
        terms = ()
    else:
        terms = (PredicateTerm("none"),)
    is_hidden = partition.time_ranges or len(partition.values) > len(parse_partition_directory(partition.directory))
    partition_hash = _hash_values(partition.values, partition.time_ranges) if is_hidden else ""
    return RowPredicate(partition_hash, terms)


def build_part_predicate(task: Task) -> RowPredicate:
    """Return the provenance of the part that `task` writes: its predicate and its input files."""
    input_files = tuple(dict.fromkeys(map(describe_input_file, task.splits)))
    return replace(build_row_predicate(task.partition, task.where), input_files=input_files)


def _hash_values(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:16]


@lru_cache(16)
def _parse_terms(predicate_sql: str) -> tuple[PredicateTerm, ...]:
    from lda_stage.config.predicate_parser import parse_formatted_sql
    from lda_stage.config.sqlglot_compat import raise_recursion_limit

    with raise_recursion_limit():
        return tuple(_split_conjunction(parse_formatted_sql(predicate_sql)))


def _split_conjunction(node: exp.Expr) -> Iterator[PredicateTerm]:
    """Yield a term for each AND operand of `node`. BETWEEN with literal bounds yields two terms."""
    from sqlglot import exp

    from lda_stage.config.predicate_parser import format_sql

    node = node.unnest()
    if isinstance(node, exp.And):
        for operand in node.flatten():
            yield from _split_conjunction(operand)
        return
    comparisons = []
    if isinstance(node, exp.Between):
        comparisons = [(">=", node.args["low"]), ("<=", node.args["high"])]
    elif node.key in _COMPARISON_OPERATORS:
        comparisons = [(_COMPARISON_OPERATORS[node.key], node.expression)]
    bound_terms = [_build_bound_term(node.this, comparison, bound) for comparison, bound in comparisons]
    if bound_terms and all(bound_terms):
        yield from filter(None, bound_terms)
    else:
        yield PredicateTerm(_hash_values(format_sql(node)))


def _build_bound_term(operand: exp.Expr, comparison: str, bound: exp.Expr) -> PredicateTerm | None:
    """Return the term for `operand comparison bound`, or None if `bound` is neither a number nor an ISO 8601 time."""
    from lda_stage.config.predicate_parser import format_sql
    from lda_stage.predicates.literals import get_string_literal

    direction = comparison[0]
    with suppress(ValueError, InvalidOperation):
        if bound.is_number:
            number = Decimal(format_sql(bound))
            return PredicateTerm(_hash_values(format_sql(operand), comparison), direction, str(number))
        literal = get_string_literal(bound) or ""
        is_naive = datetime.fromisoformat(literal).tzinfo is None
        return PredicateTerm(_hash_values(format_sql(operand), comparison, is_naive), direction, literal, is_time=True)
    return None
