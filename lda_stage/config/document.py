"""A config from YAML or a dict, as a tree in which each value records its source location.

The tree is built from the YAML parser's events, because a YAML loader converts `no` to False, discards line numbers,
and accepts duplicate keys.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import yaml

from lda_stage.errors import ConfigError

MAX_BYTES = 1 << 20
MAX_DEPTH = 20
YAML_NULLS = ("", "~", "null", "Null", "NULL")
FILE_INPUT_HINT = "Write data as Parquet and give its path as input.path, or fit it in memory with FisherLDA."

_DEFAULT_SYNTAX_HINT = "Check the indentation, and quote any value that contains : # * [ ] { } or starts with a quote."
_SYNTAX_HINTS = {  # by a pattern that matches a line with a common syntax error
    rb"^```": "Remove the Markdown fence (```).",
    rb"^ *\t": "A line here is indented with a tab: use spaces.",
    rb"\xc2\xa0": "A line here contains a no-break space (U+00A0): replace it by a space.",
    rb"^\s*\w+:[^\s/]": "This line or the one before is missing a space after its colon.",
    rb"[:\[,] *\*": "YAML reads a leading * as an alias: put the value in quotes.",
}
_TABLE_ATTRIBUTES = ("columns", "column_names", "schema", "dask", "npartitions")


@dataclass(frozen=True)
class Node:
    value: Any  # None, a scalar, list[Node] or dict[str, Node]
    location: str  # such as "job.yaml, line 3"; for a value in a mapping, the line of its key


def build_node(value: Any, location: str = "config", depth: int = 0) -> Node:
    """Convert the Python object `value` to a tree of nodes."""
    _check_depth(depth, location)
    if isinstance(value, Mapping):
        return Node({str(key): build_node(child, location, depth + 1) for key, child in value.items()}, location)
    if _is_table(value):
        raise ConfigError(
            f"{location}: found a {type(value).__name__}, but a config accepts file paths, not in-memory tables. "
            f"{FILE_INPUT_HINT}"
        )
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return Node([build_node(child, location, depth + 1) for child in value], location)
    return Node(value, location)


def _check_depth(depth: int, location: str) -> None:
    if depth > MAX_DEPTH:
        raise ConfigError(f"{location}: the nesting depth exceeds the maximum of {MAX_DEPTH}. Reduce the nesting.")


def _is_table(value: Any) -> bool:
    """Return whether `value` is a table or matrix of any library. A 1-D array is not, as it may list names or paths."""
    return any(hasattr(type(value), name) for name in _TABLE_ATTRIBUTES) or getattr(value, "ndim", 0) > 1


def parse_yaml(source: bytes, source_name: str) -> Node:
    """Parse the YAML document `source`, in which all scalars are strings or None. Locations use `source_name`."""
    if len(source) > MAX_BYTES:
        raise ConfigError(
            f"{source_name} is over 1 MiB, the limit for a config. Select columns by patterns such as 'x*'."
        )
    try:
        return _Composer(source, source_name).compose_document()
    except yaml.MarkedYAMLError as error:
        raise _build_syntax_error(error, source, source_name) from None
    except yaml.reader.ReaderError as error:
        line_number = source[: error.position].count(b"\n") + 1
        raise ConfigError(
            f"{source_name}, line {line_number}: not UTF-8 text ({error.reason}). Save it as UTF-8."
        ) from None


def _build_syntax_error(error: yaml.MarkedYAMLError, source: bytes, source_name: str) -> ConfigError:
    """Return `error` with a hint. The message quotes no line of `source`, which may contain a secret."""
    line_index = error.problem_mark.line if error.problem_mark else 0
    context_index = error.context_mark.line if error.context_mark else line_index
    context = f" ({error.context} from line {context_index + 1})" if context_index != line_index else ""
    lines = source.splitlines()
    candidate_lines = lines[max(line_index - 1, 0) : line_index + 1] + lines[:1]
    matching_hints = (
        hint for pattern, hint in _SYNTAX_HINTS.items() if any(re.search(pattern, line) for line in candidate_lines)
    )
    hint = next(matching_hints, _DEFAULT_SYNTAX_HINT)
    return ConfigError(f"{source_name}, line {line_index + 1}: not valid YAML: {error.problem}{context}. {hint}")


class _Composer:
    """Builds nodes from the events of the YAML parser."""

    def __init__(self, source: bytes, source_name: str) -> None:
        self._events = yaml.parse(source, Loader=yaml.CSafeLoader)
        self._source_name = source_name
        self._anchors: dict[str, tuple[Node, int]] = {}  # each anchor's node and its expanded size
        self._expanded_size = 0  # in characters, of the nodes composed so far with their aliases expanded

    def compose_document(self) -> Node:
        roots = [self._compose_node(event, 0) for event in self._events if isinstance(event, yaml.NodeEvent)]
        roots = [root for root in roots if root.value is not None]
        if len(roots) > 1:
            raise ConfigError(f"{roots[1].location}: a second YAML document begins here. Use one document per file.")
        return roots[0] if roots else Node({}, self._source_name)

    def _compose_node(self, event: Any, depth: int) -> Node:
        location = f"{self._source_name}, line {event.start_mark.line + 1}"
        _check_depth(depth, location)
        if isinstance(event, yaml.AliasEvent):
            return self._resolve_alias(event.anchor, location)
        if event.tag and not event.tag.startswith("tag:yaml.org"):
            raise ConfigError(f"{location}: YAML reads a leading ! as a tag. Put the value in quotes.")
        initial_size = self._expanded_size
        if isinstance(event, yaml.ScalarEvent):
            self._expanded_size += len(event.value)
            is_null = not event.style and event.value in YAML_NULLS
            node = Node(None if is_null else event.value, location)
        else:
            children = self._compose_children(depth + 1)
            node = Node(children if isinstance(event, yaml.SequenceStartEvent) else _build_mapping(children), location)
        self._expanded_size += 1
        if event.anchor:
            self._anchors[event.anchor] = node, self._expanded_size - initial_size
        return node

    def _compose_children(self, depth: int) -> list[Node]:
        children = []
        for event in self._events:
            if isinstance(event, yaml.CollectionEndEvent):
                break
            children.append(self._compose_node(event, depth))
        return children

    def _resolve_alias(self, anchor: Any, location: str) -> Node:
        if anchor not in self._anchors:
            raise ConfigError(f"{location}: YAML reads a leading * as an alias. Put the value in quotes.")
        node, size = self._anchors[anchor]
        self._expanded_size += size
        if self._expanded_size > MAX_BYTES:
            raise ConfigError(f"{location}: aliases expand the config beyond the limit of 1 MiB. Use fewer aliases.")
        return node


def _build_mapping(children: list[Node]) -> dict[str, Node]:
    """Pair the alternating keys and values in `children`, and apply YAML's merge key `<<`."""
    mapping: dict[str, Node] = {}
    for key_node, value_node in zip(children[::2], children[1::2], strict=True):
        key = key_node.value
        location = key_node.location
        if not isinstance(key, str):
            raise ConfigError(f"{location}: a key must be a string. Put the key, or a value with braces, in quotes.")
        if key in mapping:
            first_line = mapping[key].location.rpartition(", ")[2]
            raise ConfigError(f"{location}: the key {key!r} is repeated (first on {first_line}). Remove one.")
        mapping[key] = Node(value_node.value, location)
    if "<<" in mapping and isinstance(mapping["<<"].value, dict):
        return mapping.pop("<<").value | mapping
    return mapping
