"""Loading of a validated `Config` from a YAML file or a dict, with overrides and environment variables."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, fields
from functools import partial
from typing import Any

from lda_stage.config.document import FILE_INPUT_HINT, MAX_BYTES, MAX_DEPTH, YAML_NULLS, Node, build_node, parse_yaml
from lda_stage.config.metric_names import LOSS_METRICS
from lda_stage.config.schema import Config, FitConfig, InputConfig, get_section_type, iterate_keys
from lda_stage.config.values import parse_value
from lda_stage.errors import ConfigError, describe_encoding_remedy, is_valid_unicode, suggest_name
from lda_stage.redaction import redact_url

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config

_VARIABLE_REFERENCE = re.compile(r"\$\$\{|\$\{([A-Za-z_]\w*)(?::-([^}]*))?\}")  # or the escape $${
_YAML_COLLECTION_OR_QUOTED = re.compile(r"""[\[{].*|'[^']*'|"[^"]*\"""", re.DOTALL)


def load_config(source: ConfigSource, overrides: Iterable[str] = (), *, is_fitting: bool = True) -> Config:
    """Load and validate `source`. Each of `overrides` has the form `fit.components=3`.

    The label and the features are required only for a command that fits a model.
    """
    if isinstance(source, Config):
        return source
    if not isinstance(source, Mapping | str | os.PathLike):
        raise ConfigError(
            f"A config is a dict or the path of a YAML file, not a {type(source).__name__}. {FILE_INPUT_HINT}"
        )
    root = build_node(source) if isinstance(source, Mapping) else _read_file(os.fspath(source))
    for override in overrides:
        root = _apply_override(root, override)
    config = _parse_section(Config, root, "")
    _validate_input(config.input, is_fitting, root.value.get("input", root).location)
    if "@" in config.compute.scheduler:
        raise ConfigError("compute.scheduler has a user name or password, which Dask does not support. Remove it.")
    _validate_predicate(config.input.where, "input.where")
    _validate_predicate(config.fit.where, "fit.where")
    _validate_derived_columns(config.input)
    _validate_fit(config.fit, config.input.label)
    _validate_metric_limits(config.checks.min_metrics or {})
    return config


def _read_file(path: str) -> Node:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return parse_yaml(file.read(MAX_BYTES + 1), path)
    except OSError as error:
        raise ConfigError(
            f"Cannot read the config {redact_url(path)}: {error.strerror}. `lda-stage init` writes one."
        ) from None


def _apply_override(root: Node, override: str) -> Node:
    dotted_key, separator, raw_value = (part.strip() for part in override.partition("="))
    key_path = dotted_key.split(".")
    if not separator or not all(key_path) or len(key_path) > MAX_DEPTH:
        raise ConfigError("--set requires KEY=VALUE, such as --set fit.components=3.")
    location = f"--set {dotted_key}"
    if _YAML_COLLECTION_OR_QUOTED.fullmatch(raw_value):
        value = parse_yaml(os.fsencode(raw_value), location).value
    else:  # taken literally, so that a predicate may contain quotes, colons and #
        value = None if raw_value in YAML_NULLS else raw_value
    return _replace_node(root, key_path, Node(value, location))


def _replace_node(parent: Node | None, key_path: list[str], replacement: Node) -> Node:
    """Return a copy of `parent` with `replacement` at `key_path`, creating any missing mapping along that path."""
    if not key_path:
        return replacement
    if parent is None or not isinstance(parent.value, dict):
        parent = Node({}, replacement.location)
    key, *remaining_path = key_path
    child = _replace_node(parent.value.get(key), remaining_path, replacement)
    return Node(parent.value | {key: child}, parent.location)


def _parse_section(section_type: Any, node: Node, prefix: str) -> Any:
    """Convert `node` to the dataclass `section_type`. `prefix` is the section's dotted name, with a trailing dot."""
    fields_by_name = {field.name: field for field in fields(section_type)}
    if not isinstance(node.value, dict):
        first_name = next(iter(fields_by_name))
        raise ConfigError(
            f"{node.location}: {prefix[:-1] or 'a config'} must be a mapping with keys from "
            f"{', '.join(fields_by_name)}. "
            f"Write each as `key: value` with a space after the colon, indented or as {{{first_name}: ...}}."
        )
    for name, child in node.value.items():
        if name not in fields_by_name:
            suggestion = _suggest_key(name, fields_by_name)
            raise ConfigError(f"{child.location}: unknown key {prefix + redact_url(name)!r}. {suggestion}")
    values = {}
    for name, field in fields_by_name.items():
        child = node.value.get(name, Node(None, node.location))
        subsection_type = get_section_type(field)
        if section_type is Config and child.value is None:  # an omitted top-level section is an empty section
            child = Node({}, child.location)
        if subsection_type and child.value is not None:
            values[name] = _parse_section(subsection_type, child, f"{prefix}{name}.")
        else:
            raw_value = _resolve_value(child)
            if raw_value not in (None, ""):
                values[name] = parse_value(field, raw_value, f"{child.location}: {prefix}{name}")
        is_required = field.default is MISSING and field.default_factory is MISSING
        if is_required and not values.get(name):
            raise ConfigError(f"{child.location}: {prefix}{name} is required. Add it.")
    return section_type(**values)


def _suggest_key(name: str, valid_names: Iterable[str]) -> str:
    matching_keys = [dotted_key for dotted_key, _ in iterate_keys() if f".{dotted_key}".endswith(f".{name}")]
    if matching_keys:
        return f"It belongs at {' or '.join(matching_keys)}: indent it under that section."
    return suggest_name(name, valid_names)


def _resolve_value(node: Node) -> Any:
    """Return `node` as Python data with its variables expanded. A variable's value is never parsed as YAML."""
    if isinstance(node.value, dict):
        return {name: _resolve_value(child) for name, child in node.value.items()}
    if isinstance(node.value, list):
        return [_resolve_value(child) for child in node.value]
    if not isinstance(node.value, str):
        return node.value
    expanded_value = _VARIABLE_REFERENCE.sub(partial(_expand_variable, location=node.location), node.value)
    if not is_valid_unicode(expanded_value):
        raise ConfigError(f"{node.location}: the value is not valid text. {describe_encoding_remedy()}")
    return expanded_value


def _expand_variable(match: re.Match[str], location: str) -> str:
    name, default = match.groups()
    if name is None:
        return "${"
    if default is None and name not in os.environ:
        raise ConfigError(
            f"{location}: the environment variable {name} is not set. Set it, or write ${{{name}:-default}}."
        )
    return os.environ.get(name) or default or ""


def _validate_input(settings: InputConfig, is_fitting: bool, location: str) -> None:
    if not (settings.path or settings.table):
        raise ConfigError(
            f"{location}: input.path is required, or input.table for a table in an Iceberg catalog. Add one."
        )
    if settings.path and settings.table:
        raise ConfigError(
            "input.path and input.table both specify the input. Set only one: to use the path, set input.table and "
            "input.catalog to null."
        )
    if settings.catalog and not settings.table:
        raise ConfigError("input.catalog requires input.table, the table's namespace.name, instead of input.path.")
    remedy = "Add it; `lda-stage init` writes a starter config."
    if is_fitting and not settings.label:
        raise ConfigError(f"input.label is required. {remedy}")
    if is_fitting and not (settings.features or settings.categorical):
        raise ConfigError(f"input.features is required, or input.categorical. {remedy}")
    if not all(settings.path):
        raise ConfigError("input.path contains an empty path. Remove it.")


def _validate_metric_limits(limits: Mapping[Any, float]) -> None:
    for name, limit in limits.items():
        if limit > 1 and name not in LOSS_METRICS:
            raise ConfigError(f"checks.min_metrics.{name} must be a number from 0 up to 1; found {limit:g}.")


def _validate_predicate(sql: str | None, config_key: str) -> None:
    if sql is not None:
        from lda_stage.config.predicate_parser import parse_predicate  # deferred: sqlglot is slow to import

        parse_predicate(sql, config_key)


def _validate_derived_columns(settings: InputConfig) -> None:
    for name, sql in settings.derived.items():
        from lda_stage.config.predicate_parser import get_column_names, parse_derived_column  # deferred, as above

        if name in (settings.label, settings.weight):
            raise ConfigError(
                f"input.derived.{name} is the label or the weight, but only a feature can be derived. Store it instead."
            )
        source_names = get_column_names(parse_derived_column(name, sql))
        if not source_names:
            raise ConfigError(f"input.derived.{name} is a constant, expected an expression of the input's columns.")
        if settings.label in source_names:
            raise ConfigError(f"input.derived.{name} reads the label {settings.label!r}, which leaks it. Remove it.")
        if derived_names := [source for source in source_names if source != name and source in settings.derived]:
            raise ConfigError(
                f"input.derived.{name} reads {derived_names[0]!r}, which is also derived. Repeat its expression."
            )


def _validate_fit(settings: FitConfig, label: str | None) -> None:
    if settings.holdout and label and settings.holdout.by == label:
        raise ConfigError(
            f"fit.holdout.by is the label, {label!r}, which would hold out whole classes. Set it to an id column."
        )
    if settings.components and settings.explained:
        raise ConfigError("fit.components and fit.explained both set the number of components. Set only one.")
    if settings.select and settings.components and settings.components > settings.select and settings.basis == "linear":
        raise ConfigError(
            f"fit.components exceeds fit.select ({settings.components} > {settings.select}), but a model cannot "
            "have more components than features. Lower fit.components, or raise fit.select."
        )
    if settings.align and settings.scaling.startswith("unit"):
        raise ConfigError(
            f"fit.align rotates whitened components, but fit.scaling is {settings.scaling}. "
            "Set fit.scaling to whiten or unbiased, or remove fit.align."
        )
