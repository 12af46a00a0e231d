"""Coercion of a string literal to the type of the value that it is compared with.

DuckDB's implicit cast would round '1.5' for an integer, drop the time for a date, and drop the offset for a timestamp
without a zone.
"""

import re
from datetime import UTC, date, datetime, time
from uuid import UUID

from sqlglot import exp

_NUMBER = re.compile(r"\s*([-+]?)((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*", re.IGNORECASE)
_TYPE_FAMILY_PATTERNS = {
    "number": r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL.*|BIGNUM",
    "date or timestamp": r"DATE|TIMESTAMP.*",
    "string": r"VARCHAR|BLOB",
    "time of day": r"TIME.*",
}


class InvalidDateError(ValueError):
    """A literal that is compared with a date or timestamp is not in ISO 8601 format."""


def get_type_family(sql_type: str) -> str:
    """Return the family of `sql_type`. Only types of the same family can be compared."""
    return next(
        (name for name, pattern in _TYPE_FAMILY_PATTERNS.items() if re.fullmatch(pattern, sql_type)), sql_type.lower()
    )


def get_string_literal(node: exp.Expr) -> str | None:
    """Return the string in `node` if it is '...', DATE '...' or TIMESTAMP '...', and otherwise None."""
    node = node.unnest()
    if isinstance(node, exp.Cast) and node.to.is_type("date", "timestamp", "timestampntz") and node.this.is_string:
        return node.this.name[:10] if node.to.is_type("date") else node.this.name
    return node.name if node.is_string else None


def coerce_literal(literal: str, sql_type: str) -> exp.Expr:
    """Return the expression for the string `literal` when it is compared with a value of DuckDB's `sql_type`."""
    family = get_type_family(sql_type)
    if family == "date or timestamp":
        return _coerce_timestamp(literal, sql_type)
    if family == "number":
        if not (number := _NUMBER.fullmatch(literal)):
            raise ValueError(f"{literal!r} is not a number")
        return exp.Neg(this=exp.Literal.number(number[2])) if number[1] == "-" else exp.Literal.number(number[2])
    if family == "uuid":
        try:
            return exp.Literal.string(UUID(literal))
        except ValueError:
            raise ValueError(f"{literal!r} is not a UUID") from None
    return exp.Literal.string(literal)


def build_cast(node: exp.Expr, sql_type: str) -> exp.Expr:
    """Return a cast of `node` to `sql_type`, a DuckDB type name that sqlglot does not have to support."""
    return exp.Cast(this=node, to=exp.DataType(this=exp.DataType.Type.USERDEFINED, kind=sql_type))


def has_offset(literal: str) -> bool:
    return bool(re.search(r":\d\d(\.\d+)? ?(Z|[-+]\d\d(:?\d\d)?)$", literal))


def _coerce_timestamp(literal: str, sql_type: str) -> exp.Expr:
    padded_literal = re.sub(
        r"^(\d{4})-(\d\d?)-(\d\d?)", lambda match: f"{match[1]}-{match[2]:0>2}-{match[3]:0>2}", literal.strip()
    )
    try:
        timestamp = datetime.fromisoformat(padded_literal)
    except ValueError:
        raise InvalidDateError(
            f"{literal!r} is not a date or timestamp like '2026-12-01' or '2026-12-01 08:30:00'"
        ) from None
    nanosecond_digits = "".join(re.findall(r"\.\d{6}(\d{1,3})", literal)).rstrip("0")
    has_zone = "ZONE" in sql_type or "TZ" in sql_type
    has_nanoseconds = sql_type.endswith("_NS") or bool(nanosecond_digits)
    target_type = "TIMESTAMPTZ" if has_zone else "TIMESTAMP"
    if has_nanoseconds:
        target_type += "_NS"
    min_date, max_date = (
        (date(1677, 9, 23), date(2262, 4, 10)) if has_nanoseconds else (date(1, 1, 2), date(9999, 12, 30))
    )
    if not min_date <= timestamp.date() <= max_date and (has_nanoseconds or timestamp.tzinfo):
        # A value outside the range of the type compares as an infinite one.
        return build_cast(exp.Literal.string("infinity" if timestamp.year > 2000 else "-infinity"), target_type)
    offset = "+00:00" if timestamp.tzinfo and has_zone else ""
    timestamp = timestamp.astimezone(UTC).replace(tzinfo=None) if timestamp.tzinfo else timestamp
    if sql_type == "DATE" and timestamp.time() == time() and not nanosecond_digits:
        return build_cast(exp.Literal.string(timestamp.date()), "DATE")
    return build_cast(
        exp.Literal.string(timestamp.isoformat(" ", "microseconds") + nanosecond_digits + offset), target_type
    )
