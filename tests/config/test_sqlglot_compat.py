"""The recursion depth that sqlglot requires for the largest permitted predicates."""

import sys

import pytest

from lda_stage.config.predicate_parser import format_sql, parse_formatted_sql, parse_predicate
from lda_stage.config.sqlglot_compat import MAX_DEPTH, MAX_OPERATORS


@pytest.mark.parametrize(
    "sql",
    ["abs(" * MAX_DEPTH + "x" + ")" * MAX_DEPTH + " > 0", " + ".join(["x"] * MAX_OPERATORS) + " > 0"],
    ids=["max_depth", "max_operators"],
)
def test_predicate_at_limit_round_trips_and_recursion_limit_is_restored(sql):
    recursion_limit = sys.getrecursionlimit()
    formatted_sql = format_sql(parse_predicate(sql, "input.where"))
    assert format_sql(parse_formatted_sql(formatted_sql)) == formatted_sql
    assert formatted_sql.count('"x"') == sql.count("x")
    assert sys.getrecursionlimit() == recursion_limit
