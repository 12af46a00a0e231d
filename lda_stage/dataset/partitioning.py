"""Hive partitions: `key=value` directories below an input's root, and the parser of their values."""

import re
from collections.abc import Mapping, Sequence
from datetime import time
from decimal import Decimal
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from lda_stage.arrow import types
from lda_stage.dataset.fragments import Partition

HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"

NULL_MARKERS = frozenset({HIVE_NULL, "NULL"})  # DuckDB writes "NULL"

# How writers print a missing number or date. In a string key, "None" is an ordinary value.
_AMBIGUOUS_NULL_MARKERS = frozenset({"", "null", "None", "nan", "NaN", "NaT", "<NA>"})
_TYPED_NULL_MARKERS = NULL_MARKERS | _AMBIGUOUS_NULL_MARKERS
_INTEGER = re.compile(r"([-+]?\d{1,38})(\.0+)?", re.ASCII)  # pandas writes 7.0 where an integer key has nulls
_FLOAT = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)", re.ASCII | re.IGNORECASE)
_UNPADDED_DATE = re.compile(r"^(\d{4})-(\d\d?)-(\d\d?)", re.ASCII)
_DATE = r"\d{4}-(0?[1-9]|1[0-2])-(0?[1-9]|[12]\d|3[01])"
_TIME = r"([01]\d|2[0-3]):[0-5]\d(:[0-5]\d(\.\d+)?)?"
# A string key is inferred to have the first SQL type whose pattern matches all its values.
_SQL_TYPE_PATTERNS = {
    sql_type: re.compile(pattern, re.ASCII)
    for sql_type, pattern in {
        "BIGINT": r"[-+]?\d{1,18}",
        "HUGEINT": r"[-+]?\d{1,38}",
        "DOUBLE": r"[-+]?\d{1,17}(\.\d+)?([eE][-+]\d{1,3})?",
        "BOOLEAN": "(?i)true|false",
        "DATE": _DATE,
        "TIMESTAMP": rf"{_DATE}([ T]{_TIME})?",
        "TIMESTAMPTZ": rf"{_DATE}[ T]{_TIME}(Z|[-+]\d\d(:?\d\d)?)",
        "TIME": _TIME,
    }.items()
}
_ESCAPED_CHARACTER = re.compile(r"""[\0-\x1f\x7f"#%'*/:=?\\{}\[\]^]""")
_ARROW_TYPES = {
    "BIGINT": pa.int64(),
    "HUGEINT": pa.int64(),
    "DOUBLE": pa.float64(),
    "DECIMAL": pa.float64(),
    "BOOLEAN": pa.bool_(),
    "DATE": pa.timestamp("us"),  # a reader may return a date as a midnight timestamp
    "TIMESTAMP": pa.timestamp("us"),
    "TIMESTAMPTZ": pa.timestamp("us", "UTC"),
    "TIME": pa.time64("us"),
}


class _InferredKey(NamedTuple):
    data_type: pa.DataType
    sql_type: str | None  # for a string key, the SQL type that all its values parse as
    values: dict[str, Any]  # the Python value of each directory value that is not null


def get_null_markers(data_type: pa.DataType) -> frozenset[str]:
    """Return the directory values that mean null in a partition key of `data_type`."""
    return NULL_MARKERS if types.is_string_or_binary(data_type) else _TYPED_NULL_MARKERS


def parse_partition_value(raw_value: str, data_type: pa.DataType) -> Any:
    """Return the Python value of the percent-decoded `raw_value` in a key of `data_type`, or None for null.

    Raises ValueError if `raw_value` is not a value of that type. Integers are not limited to the range of `data_type`.
    """
    if raw_value in get_null_markers(data_type):
        return None
    if pa.types.is_string(data_type):
        return raw_value
    if pa.types.is_integer(data_type):
        match = _INTEGER.fullmatch(raw_value)
        value: Any = int(match[1]) if match else None
    elif pa.types.is_floating(data_type):
        value = pa.scalar(float(raw_value), data_type).as_py() if _FLOAT.fullmatch(raw_value) else None
    elif pa.types.is_boolean(data_type):
        value = {"true": True, "false": False}.get(raw_value.lower())
    elif pa.types.is_time(data_type):
        value = time.fromisoformat(raw_value)
    else:
        value = _cast_string(raw_value, data_type)
    if value is None:
        raise ValueError(f"the partition value {raw_value!r} is not of type {data_type}")
    return value


def _cast_string(raw_value: str, data_type: pa.DataType) -> Any:
    """Return `raw_value` cast by Arrow, or None if Arrow has no cast from a string to `data_type`."""
    if pa.types.is_temporal(data_type):
        raw_value = _UNPADDED_DATE.sub(lambda match: f"{match[1]}-{match[2]:0>2}-{match[3]:0>2}", raw_value)
    try:
        return pa.scalar(raw_value).cast(data_type).as_py()
    except pa.ArrowNotImplementedError:
        return None


def infer_comparison_type(raw_values: set[str]) -> pa.DataType:
    """Return the `data_type` for `parse_partition_value` in which the non-null `raw_values` of a key compare."""
    if raw_values & _AMBIGUOUS_NULL_MARKERS:
        return pa.string()
    key = _infer_key(raw_values)
    return _ARROW_TYPES[key.sql_type.partition("(")[0]] if key.sql_type else key.data_type


def get_partition_directory(relative_path: str) -> str:
    """Return the `key=value` directories in the `relative_path` of a file, joined by slashes."""
    return "/".join(name for name in relative_path.split("/")[:-1] if "=" in name[1:])


def format_partition_directory(values: Mapping[str, str | None]) -> str:
    """Return the `key=value` directories for `values`, joined by slashes."""
    return "/".join(
        f"{_escape_segment(key)}={HIVE_NULL if value is None else _escape_segment(value)}"
        for key, value in values.items()
    )


def _escape_segment(segment: str) -> str:
    """Percent-encode the characters of `segment` that Hive encodes. Spark would decode other escapes as Latin-1."""
    return _ESCAPED_CHARACTER.sub(lambda match: f"%{ord(match[0]):02X}", segment)


def parse_partition_directory(directory: str) -> dict[str, str]:
    """Return the percent-decoded keys and values of the `key=value` segments in `directory`."""
    segments = (name.partition("=") for name in directory.split("/") if name)
    return {unquote(key): unquote(value) for key, _, value in segments}


def infer_partition_types(directories: Sequence[str]) -> tuple[dict[str, pa.DataType], dict[str, str], list[Partition]]:
    """Return the Arrow type of each key, the inferred SQL types of string keys, and a Partition for each directory."""
    parsed_directories = [parse_partition_directory(directory) for directory in directories]
    keys = {
        name: _infer_key({raw_values[name] for raw_values in parsed_directories} - NULL_MARKERS)
        for name in parsed_directories[0]
    }
    key_types = {name: key.data_type for name, key in keys.items()}
    sql_types = {name: key.sql_type for name, key in keys.items() if key.sql_type}
    partitions = [
        Partition(directory, {name: keys[name].values.get(raw_value) for name, raw_value in raw_values.items()})
        for directory, raw_values in zip(directories, parsed_directories, strict=True)
    ]
    return key_types, sql_types, partitions


def _infer_key(raw_values: set[str]) -> _InferredKey:
    """Infer a key's type from its `raw_values`. It is numeric only if every number round-trips to its raw value."""
    non_null_values = raw_values - _AMBIGUOUS_NULL_MARKERS
    if not non_null_values:
        return _InferredKey(pa.string(), None, {value: value for value in raw_values})
    for data_type, is_of_type in ((pa.int64(), is_int64), (pa.float64(), _is_float64)):
        if all(map(is_of_type, non_null_values)):
            parsed_values = {value: parse_partition_value(value, data_type) for value in non_null_values}
            return _InferredKey(data_type, None, parsed_values)
    sql_type = _infer_sql_type(non_null_values)
    string_values = non_null_values if sql_type else raw_values
    return _InferredKey(pa.string(), sql_type, {value: value for value in string_values})


def _infer_sql_type(raw_values: set[str]) -> str | None:
    """Return the SQL type that all `raw_values` parse as, or None if there is none or two values collide in it."""
    sql_type = next(
        (name for name, pattern in _SQL_TYPE_PATTERNS.items() if all(map(pattern.fullmatch, raw_values))), None
    )
    is_numeric = sql_type in ("BIGINT", "HUGEINT", "DOUBLE")
    if is_numeric and len(set(map(Decimal, raw_values))) < len(raw_values):  # such as the versions 1.1 and 1.10
        return None
    if sql_type == "DOUBLE" and not any("e" in value.lower() for value in raw_values):  # only DECIMAL prints 0.50
        scale = max(len(value.partition(".")[2]) for value in raw_values)
        precision = scale + max(len(value.lstrip("+-").partition(".")[0]) for value in raw_values)
        if precision <= 38:
            return f"DECIMAL({max(precision, 18)}, {scale})"
    return sql_type


def _is_float64(raw_value: str) -> bool:
    """Return whether `raw_value` is a float64 in Python's or Java's format, or an integer that is exact in float64."""
    if is_int64(raw_value):
        return abs(int(raw_value)) <= 2**53
    if re.fullmatch(r"-?(\d\.\d+E-?\d+|inf|Infinity)", raw_value):
        return True
    return bool(_SQL_TYPE_PATTERNS["DOUBLE"].fullmatch(raw_value)) and repr(float(raw_value)) == raw_value


def is_int64(raw_value: str) -> bool:
    """Return whether `raw_value` is the canonical decimal representation of an int64."""
    return bool(re.fullmatch("0|-?[1-9][0-9]{0,18}", raw_value)) and -(2**63) <= int(raw_value) < 2**63
