"""Type checking of a predicate, and rewriting of the expressions whose documented semantics differ from DuckDB's."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from decimal import Decimal

import pyarrow as pa
from sqlglot import exp

from lda_stage.config import predicate_parser
from lda_stage.config.sqlglot_compat import raise_recursion_limit
from lda_stage.dataset.fragments import Operand
from lda_stage.errors import ConfigError
from lda_stage.predicates import literals
from lda_stage.predicates.evaluator import MAX_DIGITS, BoundPredicate, build_operand_table, create_relation
from lda_stage.predicates.literals import build_cast, get_string_literal, get_type_family

COMPARISONS = (exp.EQ, exp.NEQ, exp.LT, exp.LTE, exp.GT, exp.GTE, exp.NullSafeEQ, exp.NullSafeNEQ, exp.Between, exp.In)

_LOGICAL_OPERATORS = (exp.And, exp.Or, exp.Not, exp.Paren)
SELECTION_FUNCTIONS = (exp.Coalesce, exp.Nullif, exp.Greatest, exp.Least)
_STRING_FUNCTIONS = (
    exp.Like,
    exp.ILike,
    exp.RegexpLike,
    exp.DPipe,
    exp.Concat,
    exp.Length,
    exp.Lower,
    exp.Upper,
    exp.Trim,
)
_STRING_FUNCTIONS += (exp.Replace, exp.StartsWith, exp.EndsWith, exp.StrPosition)  # type: ignore[assignment]
# Only the first argument of these functions is a string.
_STRING_SUBJECT_FUNCTIONS = (
    exp.Left,
    exp.Right,
    exp.Substring,
    exp.SplitPart,
    exp.StrToTime,
)
_NAN_PROPAGATING = (
    exp.Add,
    exp.Sub,
    exp.Mul,
    exp.Div,
    exp.Mod,
    exp.Neg,
    exp.Paren,
    exp.Abs,
    exp.Floor,
    exp.Ceil,
    exp.Round,
)
_NAN_PROPAGATING += (exp.Sqrt, exp.Ln, exp.Log, exp.Exp)  # type: ignore[assignment]
_MAX_NULLIF_DEPTH = 10  # DuckDB expands the argument of NULLIF twice, so nesting is exponential.


@raise_recursion_limit()
def bind_predicate(tree: exp.Expr, key: str, columns: Mapping[str, Operand]) -> BoundPredicate:
    """Bind `tree` to the types of `columns`. Raise `ConfigError`, naming the config key `key`, on a type error."""
    try:
        return _bind_tree(tree, columns)
    except ValueError as error:
        operand_types = (
            ", ".join(f"{name!r} is {columns[name]}" for name in predicate_parser.get_column_names(tree))
            or "it names no column"
        )
        raise ConfigError(
            f"{key} cannot be evaluated: {error}. Use operands of compatible types: {operand_types}."
        ) from None


def _bind_tree(tree: exp.Expr, columns: Mapping[str, Operand]) -> BoundPredicate:
    names = tuple(predicate_parser.get_column_names(tree))
    root = exp.paren(tree)
    inner_predicates = []
    zone = next(iter(_get_time_zones(root, columns)), "UTC")
    for atom in list(_iterate_atoms(root)):
        zones = _get_time_zones(atom, columns)
        if len(zones) > 1 and atom.find(exp.Func, exp.Literal):
            raise ValueError(
                f"{predicate_parser.format_sql(atom)} mixes the time zones {' and '.join(zones)}. "
                "Compare each column separately"
            )
        if zones and zone not in zones:
            inner_predicates.append(_bind_tree(atom, columns))
            atom.replace(exp.var(f"t{len(inner_predicates) - 1}"))
        else:
            atom.replace(_bind_atom(atom, names, columns, zone))
    return BoundPredicate(predicate_parser.format_sql(root), names, zone, tuple(inner_predicates))


def _iterate_atoms(root: exp.Expr) -> Iterator[exp.Expr]:
    """Yield the operands of the AND, OR and NOT operators in `root`."""
    nodes = root.dfs(prune=lambda node: not isinstance(node, _LOGICAL_OPERATORS))
    return (node for node in nodes if not isinstance(node, _LOGICAL_OPERATORS))


def _get_time_zones(node: exp.Expr, columns: Mapping[str, Operand]) -> list[str]:
    """Return the distinct time zones of the columns in `node`."""
    zones = (getattr(columns[name].type, "tz", None) for name in predicate_parser.get_column_names(node))
    return list(dict.fromkeys(filter(None, zones)))


def _bind_atom(atom: exp.Expr, names: tuple[str, ...], columns: Mapping[str, Operand], zone: str) -> exp.Expr:
    """Return `atom` rewritten for DuckDB.

    A partition key has its inferred numeric or date type. It is a string only if `atom` is invalid for that type.
    """
    null_table = build_operand_table([pa.nulls(1, columns[name].type) for name in names], 1)

    def bind_operands(columns: Mapping[str, Operand]) -> exp.Expr:
        root = exp.paren(atom)
        with create_relation(null_table, names, zone) as relation:
            rewrite_nodes(
                root, names, columns, lambda node: str(relation.project(predicate_parser.format_sql(node)).types[0])
            )
            projection = relation.project(predicate_parser.format_sql(root))
            result_type = str(projection.types[0])
            if result_type not in ("BOOLEAN", '"NULL"'):
                raise ValueError(f"{predicate_parser.format_sql(atom)} evaluates to {result_type}, not true or false")
            projection.fetchall()  # An invalid constant raises an error only on execution.
        return root

    try:
        return bind_operands(columns)
    except literals.InvalidDateError:
        raise
    except ValueError:
        with suppress(ValueError):
            return bind_operands({name: Operand(operand.type) for name, operand in columns.items()})
        raise


def rewrite_nodes(
    root: exp.Expr, names: tuple[str, ...], columns: Mapping[str, Operand], get_sql_type: Callable[[exp.Expr], str]
) -> None:
    """Rewrite the descendants of `root` in place, with the alias c0 for the first of `names`, and so on."""
    string_literals = [node.name for node in root.find_all(exp.Literal) if node.is_string]
    uses_local_time = len(predicate_parser.get_column_names(root)) == 1 and not any(
        map(literals.has_offset, string_literals)
    )
    for node in reversed(list(root.dfs())):  # Visit each node after its operands.
        if isinstance(node, exp.Column):
            node = node.replace(
                _build_column_expression(node, f"c{names.index(node.name)}", columns[node.name], uses_local_time)
            )
        elif isinstance(node, (*COMPARISONS, *SELECTION_FUNCTIONS)):
            _coerce_operands(list(node.iter_expressions()), get_sql_type)
        elif isinstance(node, exp.Case) and node.this:
            _coerce_operands([node.this, *(branch.this for branch in node.args["ifs"])], get_sql_type)
        elif isinstance(node, exp.Div | exp.Mod) and not (node.expression.is_number and node.expression.to_py()):
            _wrap_in_nullif(node.expression, exp.Literal.number(0))
        # The product could overflow 32 bits.
        elif isinstance(node, exp.Mul) and node.this.is_int and not node.find(exp.Column):
            node.set("this", build_cast(node.this, "HUGEINT" if abs(node.this.to_py()) >> 63 else "BIGINT"))
        elif isinstance(node, exp.Log) and node.expression and node.this.name in ("2", "10"):
            # log2 and log10 are exact at powers of their base.
            node = node.replace(exp.Anonymous(this=f"log{node.this.name}", expressions=[node.expression]))
        may_be_nan = isinstance(node, (exp.Column, exp.Cast, exp.Pow, exp.Anonymous, *_NAN_PROPAGATING)) and node.parent
        if may_be_nan and not isinstance(node.parent, _NAN_PROPAGATING) and get_sql_type(node) in ("FLOAT", "DOUBLE"):
            _wrap_in_nullif(node, exp.Literal.string("NaN"))


def _wrap_in_nullif(node: exp.Expr, value: exp.Expr) -> None:
    guard = node.replace(exp.Nullif(expression=value))
    guard.set("this", node)
    depths = {id(node): 1}
    for descendant in node.dfs():
        depths[id(descendant)] = depths.get(id(descendant.parent), 1) + isinstance(descendant, exp.Nullif)
    if max(depths.values()) > _MAX_NULLIF_DEPTH:
        raise ValueError("it nests too many divisions or functions of floats. Reduce the nesting depth")


def _build_column_expression(node: exp.Expr, alias: str, operand: Operand, uses_local_time: bool) -> exp.Expr:
    column = exp.column(alias)
    data_type = operand.type
    if _is_used_as_string(node):
        return (
            build_cast(column, "VARCHAR")
            if operand.is_partition_key or data_type == pa.uuid()
            else _build_stored_expression(column, data_type)
        )
    # This matches a stored column, which uses its own zone.
    if operand.inferred_sql_type == "TIMESTAMPTZ" and uses_local_time:
        return build_cast(column, "TIMESTAMP")
    return (
        build_cast(column, operand.inferred_sql_type)
        if operand.inferred_sql_type
        else _build_stored_expression(column, data_type)
    )


def _build_stored_expression(column: exp.Expr, data_type: pa.DataType) -> exp.Expr:
    if not (pa.types.is_decimal(data_type) and data_type.precision > MAX_DIGITS):
        # uint64 is widened so that a difference can be negative.
        return build_cast(column, "HUGEINT") if data_type == pa.uint64() else column
    double_value = build_cast(exp.DPipe(this=column, expression=exp.Literal.string(f"e{-data_type.scale}")), "DOUBLE")
    double_value.meta["scale"] = data_type.scale
    return double_value


def _is_used_as_string(node: exp.Expr) -> bool:
    while isinstance(node.parent, (exp.Paren, *SELECTION_FUNCTIONS)):
        node = node.parent
    parent = node.parent
    if isinstance(parent, exp.Cast):
        return parent.to.is_type(*exp.DataType.TEXT_TYPES)
    return isinstance(parent, _STRING_FUNCTIONS) or (
        isinstance(parent, _STRING_SUBJECT_FUNCTIONS) and node.arg_key == "this"
    )


def _coerce_operands(values: list[exp.Expr], get_sql_type: Callable[[exp.Expr], str]) -> None:
    """Convert the string literals among the compared `values` to the type of the others. Reject mixed families."""
    string_literals = list(map(get_string_literal, values))
    typed_values = [
        value for value, string_literal in zip(values, string_literals, strict=True) if string_literal is None
    ]
    operand_types = ["DOUBLE" if value.is_number else get_sql_type(value) for value in typed_values]
    sql_types = [sql_type for sql_type in operand_types if sql_type != '"NULL"']
    families = dict.fromkeys(map(get_type_family, sql_types))
    if len(families) > 1 and families.keys() != {"number", "boolean"}:
        raise ValueError(f"it compares {' with '.join(f'a {family}' for family in families)}")
    if sql_types:
        coerced_values = [
            value if string_literal is None else literals.coerce_literal(string_literal, sql_types[0])
            for value, string_literal in zip(values, string_literals, strict=True)
        ]
        _replace_operands(values, coerced_values)
        _rewrite_decimal_comparison(coerced_values)


def _replace_operands(old_nodes: list[exp.Expr], new_nodes: list[exp.Expr]) -> None:
    """Replace `old_nodes` with `new_nodes`.

    An IN list is replaced in one operation, as sqlglot scans it for each replacement.
    """
    parent = old_nodes[0].parent
    if isinstance(parent, exp.In):
        parent.set("this", new_nodes[0])
        parent.set("expressions", new_nodes[1:])
        return
    for old_node, new_node in zip(old_nodes, new_nodes, strict=True):
        old_node.replace(new_node)


def _rewrite_decimal_comparison(values: list[exp.Expr]) -> None:
    """Make the comparison of a decimal above `MAX_DIGITS` with numeric literals exact. Arithmetic uses DOUBLE."""
    decimal_node, *other_nodes = [value for value in values if not value.is_number] or [exp.Null()]
    if other_nodes or not (
        isinstance(decimal_node, exp.Nullif)
        and "scale" in decimal_node.this.meta
        and isinstance(decimal_node.parent, COMPARISONS)
    ):
        return
    literal_values = {id(value): Decimal(predicate_parser.format_sql(value)) for value in values if value.is_number}
    scale = max(
        [decimal_node.this.meta["scale"], *(-int(number.as_tuple().exponent) for number in literal_values.values())]
    )

    def build_unscaled_value(value: exp.Expr) -> exp.Expr:
        if value is decimal_node:
            zeros = exp.Literal.string("0" * (scale - decimal_node.this.meta["scale"]))
            return exp.DPipe(this=decimal_node.find(exp.Column), expression=zeros)
        numerator, denominator = literal_values[id(value)].as_integer_ratio()
        return exp.Literal.string(numerator * 10**scale // denominator)

    _replace_operands(values, [build_cast(build_unscaled_value(value), "BIGNUM") for value in values])
