"""Parsing of a SQL predicate or expression, and rejection of syntax that is not a function of one row."""

import re
from functools import lru_cache
from itertools import accumulate

from sqlglot import Dialect, exp
from sqlglot.errors import ErrorLevel, ParseError, SqlglotError
from sqlglot.tokens import Token, TokenType

from lda_stage.config.sqlglot_compat import MAX_DEPTH, MAX_OPERATORS, raise_recursion_limit
from lda_stage.errors import ConfigError

DATE_PART_FUNCTIONS = re.findall(
    r"\w+",
    "day dayofmonth dayofweek dayofyear epoch hour isodow minute month quarter second week weekday weekofyear year",
)
FUNCTIONS = re.findall(
    r"\w+",
    """abs cast ceil char_length coalesce concat date date_part ends_with exp extract floor greatest ifnull least left
    length ln log log10 log2 lower ltrim mod nullif pow power regexp_like replace right round rtrim sign split_part sqrt
    starts_with strftime strpos substr substring trim try_cast upper""",
)
FUNCTIONS = sorted([*FUNCTIONS, *DATE_PART_FUNCTIONS, "date_diff", "datediff"])
# Any other word is an identifier, so that a column may be named `order` or `group`.
_KEYWORDS = re.findall(
    r"\w+", "and or not is null true false in between like ilike case when then else end as distinct from"
)
_FORBIDDEN_KEYWORD = re.compile("select|over|exists|union|with|current_(date|time|timestamp)|localtime(stamp)?")
_SYMBOL = re.compile(r"<=>|<=|>=|<>|!=|==|::|\|\||[-+*/%=<>(),]")
_UNQUOTED_DATE = re.compile(r"\d{4}-\d\d?-\d\d?")
_LITERAL_START = re.compile(r"['\d]")
_OPERAND_START = re.compile(r"""[\w.'"`]""")
_SYNTAX_HINT = """Expected SQL without comments, such as day >= '2026-12-01' AND "my column" IN (1, 2)"""


@lru_cache(16)
@raise_recursion_limit()
def parse_predicate(sql: str, config_key: str, description: str = "predicate") -> exp.Expr:
    """Parse `sql`, the value of `config_key`. The tree is cached, so callers must copy it before modifying it."""
    sql = re.sub(r"(?i)^where\s+(?=[\w\"(])", "", sql.strip()).removesuffix(";").rstrip()
    try:
        tokens = Dialect.get_or_raise("sqlite").tokenize(sql)  # this dialect also accepts Spark's `name` and <=>
        _validate_tokens(tokens, sql)
        for index in reversed(range(len(tokens))):
            if tokens[index].token_type == TokenType.LT_EQ_GT:  # in DuckDB, <=> is a distance
                tokens[index : index + 1] = Dialect().tokenize("IS NOT DISTINCT FROM")
        (tree,) = Dialect.get_or_raise("duckdb").parser().parse_into(exp.Condition, tokens, sql)
        assert tree
        _validate_tree(tree)
        _rewrite_date_calls(tree)
        return tree
    except SqlglotError as error:
        highlight = error.errors[0].get("highlight") if isinstance(error, ParseError) and error.errors else None
        syntax_error = f"syntax error at {highlight[:30]!r}" if highlight else "a quote is not closed"
        reason = f"{syntax_error}. {_SYNTAX_HINT}"
    except ValueError as error:
        reason = str(error)
    raise ConfigError(f"{config_key} is not a valid {description}: {reason}.")


def parse_derived_column(name: str, sql: str) -> exp.Expr:
    return parse_predicate(sql, f"input.derived.{name}", "expression")


def _validate_tokens(tokens: list[Token], sql: str) -> None:
    """Raise ValueError for forbidden syntax, and change the type of each token that is a column name to identifier."""
    words = [sql[token.start : token.end + 1].lower() for token in tokens]
    depths = accumulate((word in ("(", "case")) - (word in (")", "end")) for word in words)
    if max(depths, default=0) > MAX_DEPTH:
        raise ValueError(f"the nesting depth exceeds {MAX_DEPTH} levels")
    operator_count = 0
    for index, (token, word) in enumerate(zip(tokens, words, strict=True)):
        previous_word = words[index - 1] if index else ""
        next_word = words[index + 1] if index + 1 < len(words) else ""
        is_reserved = word in _KEYWORDS or bool(_SYMBOL.fullmatch(word))
        if token.comments or _UNQUOTED_DATE.match(sql, token.start) or not (is_reserved or _OPERAND_START.match(word)):
            raise ValueError(f"cannot parse {sql[token.start :][:30]!r}. {_SYNTAX_HINT}")

        is_type_name = previous_word in ("as", "::")
        is_function = word.isidentifier() and next_word == "(" and not is_reserved and not is_type_name
        is_subquery = previous_word == "(" and word == "from"
        if _FORBIDDEN_KEYWORD.fullmatch(word) or (is_function and word not in FUNCTIONS) or is_subquery:
            raise ValueError(
                f"{word!r} is not allowed, as an expression must depend only on its own row: no subqueries, "
                "aggregates, window functions, current time or random numbers. "
                f"The functions are {', '.join(FUNCTIONS)}"
            )

        is_unary_minus = word == "-" and previous_word in ("(", ",")
        if is_reserved and word != "," and not is_unary_minus:
            operator_count += 1
        if operator_count > MAX_OPERATORS:
            raise ValueError(
                f"the expression exceeds the limit of {MAX_OPERATORS:,} operators. Use IN for a list of values"
            )

        is_literal_prefix = bool(_LITERAL_START.match(next_word))  # as in DATE '2026-12-01'
        is_function_option = words[max(index - 2, 0) : index] in (["extract", "("], ["trim", "("])
        is_syntax = is_reserved or is_function or is_type_name or is_literal_prefix or is_function_option
        if word.isidentifier() and not is_syntax:
            is_unit = bool(_LITERAL_START.match(previous_word))  # as in INTERVAL 7 DAY
            token.token_type = TokenType.VAR if is_unit else TokenType.IDENTIFIER
            token.text = sql[token.start : token.end + 1]


def _validate_tree(tree: exp.Expr) -> None:
    for node in tree.walk():
        if isinstance(node, exp.Star | exp.Tuple | exp.Dot | exp.Alias | exp.Distinct):
            raise ValueError(f"cannot parse {format_sql(node)[:30]!r}. {_SYNTAX_HINT}")
        if isinstance(node, exp.Column) and node.table:
            name = ".".join(part.name for part in node.parts)
            raise ValueError(f'a column name with a dot must be in double quotes, as "{name}"')
        if isinstance(node, exp.In) and not node.expressions:
            raise ValueError("IN requires a list of values in parentheses, such as IN (1, 2)")


def _rewrite_date_calls(tree: exp.Expr) -> None:
    """Rewrite `date(string, '%d/%m/%Y')` with `strptime`. sqlglot parses the second argument as a time zone."""
    for node in list(tree.find_all(exp.Date)):
        if date_format := node.args.pop("zone", None):
            node.set("this", exp.Anonymous(this="strptime", expressions=[node.this, date_format]))


@raise_recursion_limit()
def parse_formatted_sql(sql: str) -> exp.Expr:
    """Parse a string that `format_sql` returned, without validation."""
    return exp.condition(sql, dialect="duckdb")


@raise_recursion_limit()
def format_sql(node: exp.Expr) -> str:
    return node.sql("duckdb", identify=True, unsupported_level=ErrorLevel.IGNORE)


def get_column_names(node: exp.Expr) -> list[str]:
    return list(dict.fromkeys(column.name for column in node.find_all(exp.Column, bfs=False)))
