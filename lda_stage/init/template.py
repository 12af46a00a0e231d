"""The `init` command: generates a commented YAML config that runs on the input without edits."""

import json
import re
from collections.abc import Iterable, Mapping
from itertools import takewhile

import numpy as np

from lda_stage.arrow import types
from lda_stage.config import Config
from lda_stage.config.schema import FitConfig, InputConfig
from lda_stage.errors import DataError, format_count
from lda_stage.executor import Executor
from lda_stage.features.labels import build_label_array, get_label_values
from lda_stage.features.positive_class import resolve_positive_index
from lda_stage.features.read_spec import ReadSpec
from lda_stage.filesystem import parse_path
from lda_stage.init.roles import ColumnRoles, assign_roles
from lda_stage.init.settings import Settings, select_settings
from lda_stage.init.trial import apply_roles
from lda_stage.redaction import escape_control_characters
from lda_stage.schema.dataset_schema import DatasetSchema
from lda_stage.steps.plan import align_scan, plan_job
from lda_stage.steps.scan import DatasetScan

_DEFAULT_OUTPUT_PATH = "build/lda"
_MAX_LISTED_FEATURES = 2000  # more columns are selected by pattern to limit the config's size
_MAX_LISTED_EXCLUSIONS = 500
_MAX_LISTED_COLUMNS = 8
# Other YAML loaders do not parse these values as strings.
_YAML_KEYWORDS = ("null", "true", "false", "yes", "no", "on", "off")
_PARTITION_CHECK = """
checks:
  # Fails the run, and publishes nothing, if a new or changed partition differs too much from the others.
  validate_partitions: true"""


def generate_config(scan: DatasetScan, config: Config, executor: Executor) -> str:
    """Return the YAML of a config for the input and the label in `config.input`."""
    scan = align_scan(scan, config, None)
    schema = scan.schema
    label = config.input.label or ""
    n_rows = sum(partition.n_live_rows for partition in scan.partitions)
    roles = assign_roles(scan, label, executor)
    n_classes = len(roles.sample.classes)
    settings = select_settings(scan, config, roles, executor)
    roles = settings.roles
    fit_config = settings.fit
    plan = plan_job(scan, apply_roles(config, roles), executor, None, writes_parts=False)

    feature_names = roles.column_names
    passthrough_names = [name for name in schema.names if name not in feature_names]
    profiled_rows = "all rows" if roles.is_full_sample else f"a sample of {roles.sample.n_rows:,} rows"
    is_float32 = len(plan.feature_epsilons) and plan.feature_epsilons.min() > 2 * types.FLOAT64_EPSILON
    return f"""\
# {n_rows:,} rows. The column statistics are from {profiled_rows}, with {n_classes:,} classes.
# `lda-stage plan` estimates the resources of this job, and `lda-stage run` runs it.
input:
  {_format_source(config.input)}
  label: {_quote_string(label)}{_format_positive_key(roles, plan.read_spec)}{_format_derived_key(roles)}
  {_format_features_key(roles, schema)}
  # One indicator feature per value, including null. Beyond max_categories, the infrequent values share one.
  categorical:{_format_feature_list(roles, roles.categorical)}
  max_categories: {InputConfig.max_categories}
  # Excluded from the fit:{_format_exclusions(roles)}
  # For a null, NaN or infinite feature value: mean imputes it, skip gives the row null scores, and error stops the run.
  missing: {"mean" if roles.may_have_missing_values else "error  # the input currently has no missing values"}
fit:
  # linear, spline (a curve for each feature) or rbf (also interactions). `lda-stage tune --basis` compares them.
  basis: {_format_basis(settings)}
  # null keeps all components: min(classes - 1, features). A number fixes the count of output columns.
  components: null
  # 0 to 1, or auto.
  shrinkage: {_format_shrinkage(fit_config, roles.separating_columns)}
  # true aligns the components with those of the previous run.
  align: false
  # Held-out rows are not fitted and measure the accuracy. They are scored too, and marked in the column held_out.
  holdout: {_format_holdout(fit_config, passthrough_names)}
output:
  path: {_select_output_path(config.input)}{_format_keep_key(schema, passthrough_names)}
  prefix: {_select_prefix(passthrough_names)}
  dtype: {"float32" if is_float32 else "float64"}
  # true writes report.html, with plots of sampled rows.
  report: false{_PARTITION_CHECK if schema.partition_keys else ""}
"""


def _format_source(input_config: InputConfig) -> str:
    if input_config.table:
        catalog_name = _quote_string(str(input_config.catalog["name"]))
        return f"table: {_quote_string(input_config.table)}\n  catalog: {{name: {catalog_name}}}"
    return f"path: {_quote_string(input_config.path[0])}"


def _format_positive_key(roles: ColumnRoles, read_spec: ReadSpec) -> str:
    """Return an `input.positive` key with the rarer of two classes, or an empty string for more classes."""
    assert read_spec.label
    labels, row_counts = zip(*sorted(roles.sample.classes.items()), strict=True)
    index = resolve_positive_index(None, np.array(row_counts))
    if index is None:
        return ""
    positive = get_label_values(build_label_array(labels, read_spec.label.type))[index]
    if code_names := read_spec.class_names.get(read_spec.label.name):
        positive = code_names[positive]
    comment = "The class that ld1, roc_auc and average_precision rank highest."
    row_fraction = row_counts[index] / sum(row_counts)
    return f"\n  # {comment}\n  positive: {_quote_string(str(positive))}  # {100 * row_fraction:.3g}% of the rows"


def _format_derived_key(roles: ColumnRoles) -> str:
    if not roles.derived:
        return ""
    lines = [f"\n    {_quote_string(column.name)}: {_quote_sql(column.sql)}" for column in roles.derived]
    comment = "SQL expressions that improved a fit on held-out rows. A difference is in seconds."
    return f"\n  # {comment}\n  derived:{''.join(lines)}"


def _format_features_key(roles: ColumnRoles, schema: DatasetSchema) -> str:
    """Return the `input.features` key with its comment and, if it is a pattern, the `input.exclude` key."""
    if len(roles.features) <= _MAX_LISTED_FEATURES:
        comment = (
            'Listed by name, so that a new input column becomes a passthrough column. Patterns such as "x*" also work.'
        )
        return f"# {comment}\n  features:{_format_feature_list(roles, roles.features)}"
    # A pattern matches a field only if the pattern names the field's struct.
    names_by_struct: dict[tuple[str, ...], list[str]] = {}
    for name in roles.features:
        names_by_struct.setdefault(schema.get_field_path(name)[:1], []).append(name)
    prefixes = tuple(map(_find_literal_prefix, names_by_struct.values()))
    patterns = ", ".join(_quote_string(prefix + "*") for prefix in prefixes)
    excluded_names = [name for name in roles.exclusion_reasons if name.startswith(prefixes)]
    comment = f"A pattern for {len(roles.features):,} columns. A new numeric column that matches becomes a feature."
    return f"# {comment}\n  features: [{patterns}]\n  exclude:{_format_list(dict.fromkeys(excluded_names, ''))}"


def _find_literal_prefix(names: list[str]) -> str:
    """Return the common prefix of `names`, without wildcards or trailing digits, such as the 000 of x00012."""
    pairs = takewhile(
        lambda pair: pair[0] == pair[1] and pair[0] not in "*?[", zip(min(names), max(names), strict=False)
    )
    return "".join(character for character, _ in pairs).rstrip("0123456789")


def _format_basis(settings: Settings) -> str:
    comment = "  # selected by a comparison on held-out rows" if settings.has_compared_bases else ""
    return settings.fit.basis + comment


def _format_feature_list(roles: ColumnRoles, names: Iterable[str]) -> str:
    return _format_list({name: _describe_column(roles, name) for name in names})


def _format_list(comments_by_name: Mapping[str, str]) -> str:
    """Return a YAML sequence of the names in `comments_by_name`, each followed by its comment unless that is empty."""
    items = []
    for name, comment in comments_by_name.items():
        item = f"\n    - {_quote_string(name)}"
        items.append(f"{item}  # {comment}" if comment else item)
    return "".join(items) or " []"


def _describe_column(roles: ColumnRoles, name: str) -> str:
    """Return the distinct value count and the null percentage of the column `name` in the sample."""
    profile = roles.sample.columns.get(name)
    if profile is None:
        return "derived"
    descriptions = []
    if profile.sketch.total_weight:
        value_count = format_count(len(profile.sketch.weights), "value")
        descriptions.append("very many values" if profile.sketch.max_error else value_count)
    missing_fraction = profile.missing_count / roles.sample.n_rows
    if missing_fraction >= 0.001:
        descriptions.append(f"{missing_fraction:.1%} null")
    elif missing_fraction:
        descriptions.append("under 0.1% null")
    else:
        descriptions.append("0% null")
    return ", ".join(descriptions)


def _format_exclusions(roles: ColumnRoles) -> str:
    source_names = {name for column in roles.derived for name in column.sources}
    lines = [
        f"\n  #   {_quote_string(name)}: {escape_control_characters(reason)}"
        for name, reason in roles.exclusion_reasons.items()
        if name not in source_names
    ]
    if len(lines) > _MAX_LISTED_EXCLUSIONS:
        lines[_MAX_LISTED_EXCLUSIONS:] = [f"\n  #   and {len(lines) - _MAX_LISTED_EXCLUSIONS:,} more"]
    return "".join(lines) or " none."


def _format_shrinkage(fit_config: FitConfig, separating_columns: tuple[str, ...]) -> str:
    if separating_columns:
        names = ", ".join(map(_quote_string, separating_columns[:_MAX_LISTED_COLUMNS]))
        return f"auto  # required, because {names} can separate a class perfectly. Check for label leakage."
    return "auto  # there are few rows relative to the number of features" if fit_config.shrinkage else "0"


def _format_holdout(fit_config: FitConfig, passthrough_names: list[str]) -> str:
    holdout = fit_config.holdout
    if "held_out" in passthrough_names:
        return "null  # the input already has a column named held_out"
    if holdout is None:
        return "null  # too few distinct rows for a hold-out"
    if holdout.by:
        return f"{{share: {holdout.share}, by: {_quote_string(holdout.by)}}}"
    return f"{{share: {holdout.share}}}  # by a hash of the features; add `by: COLUMN` to keep related rows together"


def _select_output_path(input_config: InputConfig) -> str:
    """Return the default output path, or a sibling of the working directory if the input contains the default."""
    default_path = parse_path(_DEFAULT_OUTPUT_PATH)
    is_inside_input = any(parse_path(path).contains(default_path) for path in input_config.path)
    return "../lda-output" if is_inside_input else _DEFAULT_OUTPUT_PATH


def _format_keep_key(schema: DatasetSchema, passthrough_names: list[str]) -> str:
    """Return an `output.keep` key without the columns of conflicting types, or an empty string if there are none."""
    conflicting_names = [name for name in passthrough_names if not _has_unified_type(schema, name)]
    if not conflicting_names:
        return ""
    retained_names = [
        name for name in passthrough_names if name not in conflicting_names and name not in schema.partition_keys
    ]
    comment = f"Omits {', '.join(map(_quote_string, conflicting_names))}, whose type differs between files."
    return f"\n  # {comment}\n  keep:{_format_list(dict.fromkeys(retained_names, ''))}"


def _has_unified_type(schema: DatasetSchema, name: str) -> bool:
    """Return whether the types and the metadata of the column `name` are compatible across the files."""
    try:
        schema.unify_types(name)
        schema.get_column_metadata(name)
    except DataError:
        return False
    return True


def _select_prefix(passthrough_names: list[str]) -> str:
    """Return `ld` with the fewest trailing underscores for which no score column collides with `passthrough_names`."""
    prefix = "ld"
    while any(re.fullmatch(rf"{prefix}\d+", name) for name in passthrough_names):
        prefix += "_"
    return prefix


def _quote_sql(sql: str) -> str:
    """Return a YAML scalar for the expression `sql`, which is a plain scalar if possible."""
    return sql if re.fullmatch(r'[a-z][\w"(). -]*\)', sql, re.ASCII) else _quote_string(sql)


def _quote_string(value: str) -> str:
    """Return a YAML scalar that the config loader parses as `value`."""
    if re.fullmatch(r"[A-Za-z_/][\w./=-]*", value, re.ASCII) and value.lower() not in _YAML_KEYWORDS:
        return value
    quoted_value = json.dumps(value.replace("${", "$${"), ensure_ascii=False)
    return "".join(character if character.isprintable() else f"\\U{ord(character):08x}" for character in quoted_value)
