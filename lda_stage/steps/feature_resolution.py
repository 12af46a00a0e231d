"""The resolution of feature columns. It reads rows to find vector lengths and numbers that are stored as strings."""

import logging
from dataclasses import replace
from functools import partial
from itertools import batched

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lda_stage.arrow import types
from lda_stage.config import Config
from lda_stage.dataset.tasks import Task, plan_tasks, sample_tasks
from lda_stage.errors import DataError, format_names
from lda_stage.executor import Executor
from lda_stage.features.arrays import combine_chunks, get_vector_lengths
from lda_stage.features.batches import read_selected_rows
from lda_stage.features.categorical import CategoricalFeature
from lda_stage.features.numeric import NumericFeature
from lda_stage.features.read_spec import ReadSpec
from lda_stage.features.schema import FeatureSchema
from lda_stage.parquet.estimates import infer_vector_length
from lda_stage.parquet.reader import ParquetReader
from lda_stage.predicates.derivation import Derivation
from lda_stage.schema.dataset_schema import DatasetSchema
from lda_stage.steps.derived_columns import require_source_columns, resolve_derivations
from lda_stage.steps.scan import DatasetScan

log = logging.getLogger(__name__)

_NUMERIC_PATTERN = r"^\s*[\[({]?\s*[-+$]?[.,]?\d([\d.,; \]})%]|[eE][-+]?\d|[ ,][-+])*\s*$"  # one number or a list
_MISSING_VALUE_PATTERN = r"(?i)^\s*(n/?a|nan|null|none|[-?.])?\s*$"
_SAMPLED_TASK_COUNT = 4
_SAMPLED_ROW_COUNT = 1024


def resolve_features(scan: DatasetScan, predicate_spec: ReadSpec, config: Config, executor: Executor) -> FeatureSchema:
    """Return the features that `config` selects. `predicate_spec` reads only the columns of the row predicates."""
    input_config = config.input
    derivations = resolve_derivations(scan.schema, input_config)
    derived_types = {name: derivation.bind_expression().result_type for name, derivation in derivations.items()}
    schema = scan.schema.add_derived_columns(derived_types)
    if input_config.weight:
        schema.require_column(input_config.weight, "input.weight")
    holdout_id = config.fit.holdout.by if config.fit.holdout else None
    # A pattern in output.keep may also match features. Only a column that it names exactly is reserved.
    reserved_names = {*(config.output.keep or ()), *filter(None, [input_config.weight, holdout_id])}
    numeric_names, categorical_names, ignored_columns = schema.select_features(
        input_config.features, input_config.categorical, input_config.exclude, input_config.label or "", reserved_names
    )
    categorical_columns = tuple(_build_categorical_feature(schema, name) for name in categorical_names)
    vector_names = [name for name in numeric_names if schema.is_vector(name, "input.features")]
    needs_rows = vector_names or set(ignored_columns.values()) - {"*"}
    tasks = plan_tasks(scan.partitions, len(numeric_names)) if needs_rows else []
    _report_ignored_columns(ignored_columns, schema, tasks, executor)
    vector_lengths = _find_vector_lengths(vector_names, tasks, predicate_spec, executor)
    if empty_names := [name for name in vector_names if name not in vector_lengths]:
        remedy = "Check input.where, or remove" if input_config.where else "Remove"
        raise DataError(f"The vector column {empty_names[0]!r} has no values. {remedy} it from input.features.")
    features = tuple(_build_numeric_feature(schema, name, vector_lengths.get(name)) for name in numeric_names)
    return _attach_derivations(FeatureSchema(features, categorical_columns), derivations)


def _attach_derivations(feature_schema: FeatureSchema, derivations: dict[str, Derivation]) -> FeatureSchema:
    if not derivations:
        return feature_schema
    if unused_names := sorted(derivations.keys() - feature_schema.column_names):
        message = "input.derived: unused columns: %s. Add them to input.features or input.categorical, or remove them."
        log.warning(message, format_names(unused_names))
    return FeatureSchema(
        tuple(replace(column, derivation=derivations.get(column.name)) for column in feature_schema.features),
        tuple(replace(column, derivation=derivations.get(column.name)) for column in feature_schema.categorical),
    )


def _build_numeric_feature(schema: DatasetSchema, name: str, vector_length: int | None) -> NumericFeature:
    is_boolean = any(map(types.is_bool, schema.get_types(name)))
    return NumericFeature(name, vector_length, schema.get_field_path(name), is_boolean)


def _build_categorical_feature(schema: DatasetSchema, name: str) -> CategoricalFeature:
    return CategoricalFeature(
        name,
        schema.get_category_type(name, "input.categorical"),
        schema.get_field_path(name),
        is_bytes=any(map(types.is_binary, schema.get_types(name))),
        is_partition_key=schema.is_partition_key(name),
    )


def require_model_columns(schema: DatasetSchema, feature_schema: FeatureSchema) -> None:
    """Raise `DataError` unless `schema` has every column of a model's `feature_schema`, with a compatible type."""
    subject = "the model's feature"
    require_source_columns(schema, feature_schema.derivations)
    for column in feature_schema.categorical:
        if column.derivation or (column.name not in schema and schema.is_all_null(column.name)):
            continue
        if column.values == (None,):  # it was all null in the fit, so every value of any type is unseen
            schema.require_column(column.name, subject, in_all_files=True)
        else:
            schema.get_category_type(column.name, subject, column.value_type)
    for feature in feature_schema.features:
        if feature.derivation or (feature.name not in schema and schema.is_all_null(feature.name)):
            continue
        if schema.is_vector(feature.name, subject) != bool(feature.length) and not schema.is_all_null(feature.name):
            expected_shape = f"a vector of {feature.length:,}" if feature.length else "one number"
            raise schema.build_type_error(feature.name, f"the model expects {expected_shape}")


def resolve_hashed_schema(
    schema: DatasetSchema, candidate_schema: FeatureSchema, is_labelled: bool
) -> FeatureSchema | None:
    """Return `candidate_schema` if the input has its columns, otherwise None.

    A hold-out without an id must hash all candidates of fit.select, as the fit did, or it would include fitted rows.
    """
    try:
        require_model_columns(schema, candidate_schema)
    except DataError:
        log.log(
            logging.WARNING if is_labelled else logging.DEBUG,
            "The input does not contain columns that fit.select dropped, and fit.holdout also hashed those columns. "
            "If the model was fitted on this input, `held_out` does not identify the rows that were held out.",
        )
        return None
    return candidate_schema


def _find_vector_lengths(
    names: list[str], tasks: list[Task], predicate_spec: ReadSpec, executor: Executor
) -> dict[str, int]:
    """Return the length of each vector column in `names` that has a value."""
    vector_lengths: dict[str, int] = {}
    for task_batch in batched(tasks, 64):  # the first file is nearly always sufficient
        unresolved_names = [name for name in names if name not in vector_lengths]
        lengths = executor.map("vectors", partial(_read_vector_length, task_batch, predicate_spec), unresolved_names)
        vector_lengths |= {name: length for name, length in zip(unresolved_names, lengths, strict=True) if length}
    return vector_lengths


def _read_vector_length(tasks: tuple[Task, ...], predicate_spec: ReadSpec, name: str) -> int | None:
    """Return the length of the vector column `name` from a footer, or else from its first selected value."""
    for task in tasks:
        if task.where is True and (length := infer_vector_length(task.splits[0], name)):
            return length
        for rows in read_selected_rows(task, predicate_spec, [name], 4096):
            lengths = get_vector_lengths(combine_chunks(rows.table.column(name)))
            positive_lengths = lengths[lengths > 0]
            if len(positive_lengths):
                return int(positive_lengths[0])
    return None


def _report_ignored_columns(
    patterns_by_column: dict[str, str], schema: DatasetSchema, tasks: list[Task], executor: Executor
) -> None:
    """Log the non-numeric columns that a pattern of input.features matches, and reject numbers stored as strings.

    One `n/a` makes a CSV reader store a numeric column as strings, and the model would then silently omit it.
    """
    if wildcard_names := [name for name, pattern in patterns_by_column.items() if pattern == "*"]:
        log.info(
            "input.features: * ignores non-numeric columns: %s. List categorical columns in input.categorical.",
            format_names(wildcard_names, 20),
        )
    requested_names = [name for name, pattern in patterns_by_column.items() if pattern != "*"]
    if not requested_names:
        return
    string_names = [name for name in requested_names if any(map(types.is_string_or_binary, schema.get_types(name)))]
    sampled_tasks = sample_tasks(tasks, _SAMPLED_TASK_COUNT) if string_names else []
    task_majorities = executor.map("strings", partial(_sample_numeric_majorities, string_names), sampled_tasks)
    majorities = sum(task_majorities, np.zeros(len(string_names)))
    if numeric_names := [name for name, majority in zip(string_names, majorities, strict=True) if majority > 0]:
        raise DataError(
            f"input.features: {patterns_by_column[numeric_names[0]]!r} matches {format_names(numeric_names)}, whose "
            "numbers are stored as strings. Store them as numbers or, to omit the columns, add them to input.exclude."
        )
    categorical_names = [name for name in requested_names if types.infer_category_type(schema.get_types(name))]
    if categorical_names:
        message = "input.features: ignored non-numeric columns: %s. Add to input.categorical or input.exclude."
        log.warning(message, format_names(categorical_names))
    if other_names := [name for name in requested_names if name not in categorical_names]:
        message = "input.features: ignored non-numeric columns: %s. Store as numbers, or add to input.exclude."
        log.warning(message, format_names(other_names))


def _sample_numeric_majorities(names: list[str], task: Task) -> np.ndarray:
    """Return `compute_numeric_majority` of each column in `names` over the first rows of `task`."""
    table = next(ParquetReader().read_task(task, names, _SAMPLED_ROW_COUNT)).table
    majorities = np.zeros(len(names), int)
    for index, name in enumerate(names):
        if name in table.column_names and types.is_string_or_binary(table[name].type):
            strings = table[name].slice(0, _SAMPLED_ROW_COUNT).cast(pa.large_binary()).drop_null()
            majorities[index] = compute_numeric_majority(strings)
    return majorities


def compute_numeric_majority(strings: pa.Array) -> int:
    """Return the number of `strings` that are numeric, minus the number that are neither numeric nor missing."""
    numeric_count = _count_matches(strings, _NUMERIC_PATTERN)
    other_count = len(strings) - _count_matches(strings, _MISSING_VALUE_PATTERN) - numeric_count
    return numeric_count - other_count


def _count_matches(strings: pa.Array, pattern: str) -> int:
    return pc.sum(pc.match_substring_regex(strings, pattern), min_count=0).as_py()
