"""Reduction of the date and time functions to EXTRACT and explicit time zones.

SQL engines disagree on these functions, and apply the session's time zone. The reduced form has one meaning, so the job
and the generated queries agree.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime

from sqlglot import exp

from lda_stage.config.predicate_parser import DATE_PART_FUNCTIONS, format_sql, parse_formatted_sql
from lda_stage.predicates.binder import COMPARISONS, SELECTION_FUNCTIONS
from lda_stage.predicates.literals import build_cast, get_type_family, has_offset

ZONED_TYPE = "TIMESTAMP WITH TIME ZONE"

_CONVERSIONS = (exp.Cast, exp.Date, exp.TimeToStr)
_PART_ALIASES = {
    "dow": "dayofweek",
    "weekday": "dayofweek",
    "doy": "dayofyear",
    "dayofmonth": "day",
    "weekofyear": "week",
}
# Each counts the boundaries between a and b. The calendar units take local times.
_CALENDAR_DIFFERENCES = {
    "year": "YEAR(b) - YEAR(a)",
    "quarter": "4 * (YEAR(b) - YEAR(a)) + QUARTER(b) - QUARTER(a)",
    "month": "12 * (YEAR(b) - YEAR(a)) + MONTH(b) - MONTH(a)",
    "day": "(EPOCH(CAST(b AS DATE)) - EPOCH(CAST(a AS DATE))) / 86400",
}
_DIFFERENCES = _CALENDAR_DIFFERENCES | {
    unit: f"FLOOR(EPOCH(b) / {seconds}) - FLOOR(EPOCH(a) / {seconds})"
    for unit, seconds in {"hour": 3600, "minute": 60, "second": 1}.items()
}


@dataclass(frozen=True)
class TemporalRewriter:
    zones: Mapping[str, str | None]  # by column alias
    get_sql_type: Callable[[exp.Expr], str]

    def rewrite_tree(self, root: exp.Expr) -> None:
        """Rewrite the descendants of `root` in place. Raise ValueError for an unsupported date part."""
        for node in reversed(list(root.dfs())):  # Visit each node after its operands.
            if isinstance(node, (*COMPARISONS, *SELECTION_FUNCTIONS, exp.Sub, exp.DateDiff)):
                self._unify_zones(node)
            if date_part := _parse_date_part(node):
                node.replace(self._build_date_part(*date_part))
            elif isinstance(node, exp.DateDiff):
                node.replace(self._build_difference(node.text("unit"), node.expression, node.this))
            elif isinstance(node, exp.Sub) and set(map(self.get_sql_type, node.iter_expressions())) == {"DATE"}:
                node.replace(self._build_difference("day", node.expression, node.this))
            elif isinstance(node, _CONVERSIONS) and self._is_zoned(node.this) and not self._is_zoned(node):
                node.set("this", self._convert_to_local_time(node.this))

    def _is_zoned(self, node: exp.Expr) -> bool:
        return self.get_sql_type(node) == ZONED_TYPE

    def _get_zone(self, node: exp.Expr) -> str:
        column_zones = [self.zones[column.name] for column in node.find_all(exp.Column)]
        assumed_zones = [conversion.meta.get("assumed_zone") for conversion in node.find_all(exp.AtTimeZone)]
        zones = sorted(set(filter(None, column_zones + assumed_zones)))
        if len(zones) > 1:
            raise ValueError(f"one operand mixes the time zones {' and '.join(zones)}. Convert each column separately")
        return zones[0] if zones else "UTC"

    def _convert_to_local_time(self, instant: exp.Expr) -> exp.Expr:
        zone, offset = _split_zone(self._get_zone(instant))
        local_time = exp.paren(exp.AtTimeZone(this=exp.paren(instant), zone=exp.Literal.string(zone)))
        return exp.paren(local_time + offset) if offset else local_time

    def _unify_zones(self, node: exp.Expr) -> None:
        """Convert each local operand of `node` to an instant, if another operand is an instant."""
        operands = [operand for operand in node.iter_expressions() if operand.arg_key != "unit"]
        if not any(self.zones[column.name] for column in node.find_all(exp.Column)):
            return
        if not any(map(self._is_zoned, operands)):
            return
        for operand in operands:
            is_literal = isinstance(operand, exp.Cast) and operand.this.is_string
            is_local = not has_offset(operand.this.name) if is_literal else not self._is_zoned(operand)
            if is_local and get_type_family(self.get_sql_type(operand)) == "date or timestamp":
                zone, offset = _split_zone(self._get_zone(node))
                local_time = build_cast((operand.this if is_literal else operand).copy(), "TIMESTAMP")
                local_time = exp.paren(local_time - offset) if offset else local_time
                instant = exp.AtTimeZone(this=local_time, zone=exp.Literal.string(zone))
                instant.meta["assumed_zone"] = self._get_zone(node)
                operand.replace(exp.paren(instant))

    def _build_date_part(self, part: str, operand: exp.Expr) -> exp.Expr:
        part = _PART_ALIASES.get(part, part)
        if part not in DATE_PART_FUNCTIONS:
            raise ValueError(f"the date part is {part!r}, expected one of {', '.join(DATE_PART_FUNCTIONS)}")
        difference = operand.unnest()
        if part == "epoch" and isinstance(difference, exp.Sub) and self.get_sql_type(difference) == "INTERVAL":
            end, start = (self._build_date_part(part, side) for side in (difference.this, difference.expression))
            return exp.paren(end - start)
        if part != "epoch" and self._is_zoned(operand):
            operand = self._convert_to_local_time(operand)
        return exp.Extract(this=exp.var(part.upper()), expression=operand.copy())

    def _build_difference(self, unit: str, start: exp.Expr, end: exp.Expr) -> exp.Expr:
        template = _DIFFERENCES.get(unit.lower().removesuffix("s"))
        if template is None:
            raise ValueError(f"the unit of date_diff is {unit.lower()!r}, expected one of {', '.join(_DIFFERENCES)}")
        operands = {"a": start, "b": end}
        root = exp.paren(parse_formatted_sql(template))
        for column in list(root.find_all(exp.Column)):
            operand = operands[column.name].copy()
            operand = build_cast(operand, "TIMESTAMP") if operand.is_string else operand
            needs_local_time = template in _CALENDAR_DIFFERENCES.values() and self._is_zoned(operand)
            column.replace(self._convert_to_local_time(operand) if needs_local_time else operand)
        for node in reversed(list(root.dfs())):
            if not isinstance(node, exp.Extract) and (date_part := _parse_date_part(node)):
                node.replace(self._build_date_part(*date_part))
        return build_cast(root, "BIGINT")


def _parse_date_part(node: exp.Expr) -> tuple[str, exp.Expr] | None:
    """Return the name of the part and the operand if `node` extracts a part of a date, and otherwise None."""
    if isinstance(node, exp.Extract):
        return node.name.lower(), node.expression
    if not isinstance(node, exp.Func):
        return None
    function_name = format_sql(node).partition("(")[0].lower()  # sqlglot has a node type for only some functions
    if function_name == "date_part":
        return node.expressions[0].name.lower(), node.expressions[1]
    if function_name in DATE_PART_FUNCTIONS:
        return function_name, node.expressions[0] if isinstance(node, exp.Anonymous) else node.this
    return None


def _split_zone(zone: str) -> tuple[str, exp.Expr | None]:
    """Return a named zone and an interval to add to its time. Engines disagree on the sign of a zone like +02:00."""
    if zone[0] not in "+-":
        return zone, None
    offset = datetime.strptime(zone, "%z").utcoffset()
    assert offset is not None
    return "UTC", exp.Interval(this=exp.Literal.string(int(offset.total_seconds()) // 60), unit=exp.var("MINUTE"))
