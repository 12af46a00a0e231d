"""The plan of a job: the columns that the passes read, the passthrough columns, and the tasks."""

import logging
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

import numpy as np
import pyarrow as pa

from lda_stage.arrow import types
from lda_stage.arrow.column_metadata import EMPTY_METADATA, ColumnMetadata
from lda_stage.config import Config
from lda_stage.dataset.fragments import DeclaredColumn, FileSchema, Operand
from lda_stage.dataset.tasks import Task, plan_tasks
from lda_stage.errors import ConfigError, DataError
from lda_stage.executor import Executor
from lda_stage.features.numeric import NumericFeature
from lda_stage.features.read_spec import KeyColumn, ReadSpec
from lda_stage.features.schema import FeatureSchema
from lda_stage.model import Model
from lda_stage.parquet.reader import ParquetReader
from lda_stage.predicates.evaluator import BoundPredicate
from lda_stage.schema.alignment import align_class_codes, align_column_case
from lda_stage.schema.dataset_schema import DatasetSchema
from lda_stage.steps.derived_columns import get_source_names
from lda_stage.steps.feature_resolution import require_model_columns, resolve_features, resolve_hashed_schema
from lda_stage.steps.scan import DatasetScan
from lda_stage.steps.solver_selection import count_row_space_rows

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class JobPlan:
    scan: DatasetScan  # with aligned column names and class codes
    read_spec: ReadSpec
    tasks: list[Task]  # the same in both passes
    writes_parts: bool  # if false, pass 2 only evaluates the model
    passthrough_schema: pa.Schema
    passthrough_columns: tuple[DeclaredColumn, ...]
    column_metadata: dict[str, ColumnMetadata]  # of the passthrough columns that have metadata
    reader: ParquetReader = field(default_factory=ParquetReader)  # shared by both passes, with its spill cache
    row_space_rows: int | None = None  # an upper bound on the fitted rows; None if the job has dense statistics

    @property
    def solver(self) -> str:
        return "dense" if self.row_space_rows is None else "row_space"

    @property
    def fit_tasks(self) -> list[Task]:
        return [task for task in self.tasks if task.fit_where]

    @property
    def partition_keys(self) -> list[str]:
        return list(self.scan.schema.partition_keys)

    @cached_property
    def feature_epsilons(self) -> np.ndarray:
        """(n_numeric,) The machine epsilon of each feature's stored types, as a root mean square over fitted rows."""
        return _compute_epsilons([task for task in self.scan.partitions if task.fit_where], self.read_spec.features)


def plan_job(scan: DatasetScan, config: Config, executor: Executor, model: Model | None, writes_parts: bool) -> JobPlan:
    """Plan the passes over `scan`. With a `model`, its features are read, and the label and the weight are optional."""
    scan = align_scan(scan, config, model)
    schema = scan.schema
    if model:
        label = _resolve_optional_label(schema, config, model)
        if label is None:  # accuracy is not measured, so fit.where has no effect
            scan = replace(scan, partitions=[replace(task, fit_where=True) for task in scan.partitions])
    else:
        label = resolve_key_column(schema, config.input.label or "", "input.label")
    predicate_spec = _build_predicate_spec(scan)
    if model:
        require_model_columns(schema, model.feature_schema)
        feature_schema = model.feature_schema
    else:
        feature_schema = resolve_features(scan, predicate_spec, config, executor)
    read_spec = _build_read_spec(predicate_spec, schema, config, label, feature_schema, model)
    row_space_rows = count_row_space_rows(scan.partitions, read_spec, config.fit, model)

    candidate_schema = (model and model.candidate_schema) or feature_schema
    passthrough_schema = pa.schema([])
    if writes_parts:
        passthrough_schema = _resolve_passthrough_schema(schema, config, set(candidate_schema.column_names), model)
    passthrough_names = passthrough_schema.names
    _require_known_class_codes(schema, read_spec, passthrough_names, model)
    column_metadata = {name: schema.get_column_metadata(name) for name in passthrough_names}
    return JobPlan(
        scan=scan,
        read_spec=read_spec,
        tasks=plan_tasks(scan.partitions, candidate_schema.row_width),
        writes_parts=writes_parts,
        passthrough_schema=passthrough_schema,
        passthrough_columns=schema.get_declared_columns(passthrough_names),
        column_metadata={name: metadata for name, metadata in column_metadata.items() if metadata != EMPTY_METADATA},
        row_space_rows=row_space_rows,
    )


def restrict_plan(job: JobPlan, config: Config, model: Model) -> JobPlan:
    """Return `job` reading the features of `model`, which are a subset or a permutation of the planned features."""
    schema = job.scan.schema
    label = _resolve_optional_label(schema, config, model)
    require_model_columns(schema, model.feature_schema)
    return replace(job, read_spec=_build_read_spec(job.read_spec, schema, config, label, model.feature_schema, model))


def align_scan(scan: DatasetScan, config: Config, model: Model | None) -> DatasetScan:
    """Return `scan` with one letter case for each column name and one code for each Hugging Face class."""
    if scan.schema.is_table:  # its log defines the names and the types
        return scan
    input_config = config.input
    holdout_id = config.fit.holdout.by if config.fit.holdout else None
    selectors = [input_config.label, input_config.weight, holdout_id, *(config.output.keep or ())]
    if model:
        selectors += [input_config.label or model.label, *(model.candidate_schema or model.feature_schema).stored_names]
    else:
        selectors += [*input_config.features, *input_config.categorical, *input_config.exclude]
        selectors += get_source_names(input_config)
    selectors += _get_predicate_columns(scan)
    key_names = {name.lower() for name in scan.schema.partition_keys}
    column_names = [name for name in scan.schema.names if name.lower() not in key_names]
    renamed_schemas = align_column_case(scan.schema.file_schemas, column_names, list(filter(None, selectors)))
    scan = _replace_file_schemas(scan, renamed_schemas)
    recoded_schemas = align_class_codes(scan.schema.file_schemas, model.class_names if model else {})
    return _replace_file_schemas(scan, recoded_schemas)


def resolve_key_column(schema: DatasetSchema, name: str, config_key: str) -> KeyColumn:
    """Return the label or id column `name`, which the setting `config_key` names, with its unified type."""
    schema.require_column(name, config_key, in_all_files=True)
    if config_key == "input.label":
        has_class_names = name in schema.get_class_names([name])
        return KeyColumn(name, schema.unify_types(name, types.unify_label_types), has_class_names)
    return KeyColumn(name, schema.unify_types(name, types.unify_id_types))


def _get_predicate_columns(scan: DatasetScan) -> list[str]:
    predicates = {sql for task in scan.partitions for sql in (task.where, task.fit_where) if isinstance(sql, str)}
    if not predicates:
        return []
    from lda_stage.config import predicate_parser  # deferred: sqlglot is slow to import

    return [
        name
        for predicate in predicates
        for name in predicate_parser.get_column_names(predicate_parser.parse_formatted_sql(predicate))
    ]


def _replace_file_schemas(scan: DatasetScan, replacements: dict[FileSchema, FileSchema]) -> DatasetScan:
    if not replacements:
        return scan
    partitions = [
        replace(task, splits=tuple(split.replace_file_schema(replacements) for split in task.splits))
        for task in scan.partitions
    ]
    return replace(scan, partitions=partitions, schema=scan.schema.replace_file_schemas(replacements))


def _build_predicate_spec(scan: DatasetScan) -> ReadSpec:
    """Return a `ReadSpec` that reads only the columns of the row predicates."""
    operands, predicates = _bind_predicates(scan)
    return ReadSpec(
        features=(),
        label=None,
        weight=None,
        holdout=None,
        predicate_columns=operands,
        predicates=predicates,
        missing="error",
        declared_columns=scan.schema.get_declared_columns(operands),
    )


def _bind_predicates(scan: DatasetScan) -> tuple[dict[str, Operand], dict[str, BoundPredicate]]:
    """Return the operands of the row predicates by column name, and the type-checked predicates by SQL."""
    schema = scan.schema
    config_keys = {task.fit_where: "fit.where" for task in scan.partitions}
    config_keys |= {task.where: "input.where" for task in scan.partitions}
    operands: dict[str, Operand] = {}
    predicates = {}
    for sql, config_key in config_keys.items():
        if not isinstance(sql, str):
            continue
        from lda_stage.config import predicate_parser  # deferred: sqlglot is slow to import
        from lda_stage.predicates.binder import bind_predicate

        expression = predicate_parser.parse_formatted_sql(sql)
        for name in predicate_parser.get_column_names(expression):
            if name not in operands:
                operands[name] = schema.get_operand(name, config_key)
        try:
            predicates[sql] = bind_predicate(expression, config_key, operands)
        except ConfigError:
            null_names = list(filter(schema.is_all_null, predicate_parser.get_column_names(expression)))
            if not null_names:
                raise
            operands |= dict.fromkeys(null_names, Operand(pa.null()))
            predicates[sql] = bind_predicate(predicate_parser.parse_formatted_sql(sql), config_key, operands)
    return operands, predicates


def _build_read_spec(
    predicate_spec: ReadSpec,
    schema: DatasetSchema,
    config: Config,
    label: KeyColumn | None,
    feature_schema: FeatureSchema,
    model: Model | None,
) -> ReadSpec:
    """Return a `ReadSpec` with the predicates of `predicate_spec`, `label`, the features, weight and hold-out."""
    weight = _resolve_weight(schema, config.input.weight, is_optional=model is not None, is_labelled=label is not None)
    holdout = config.fit.holdout
    id_column = resolve_key_column(schema, holdout.by, "fit.holdout.by") if holdout and holdout.by else None
    hashed_schema = None
    if model and model.candidate_schema and holdout and not id_column:
        hashed_schema = resolve_hashed_schema(schema, model.candidate_schema, is_labelled=label is not None)
    read_spec = replace(
        predicate_spec,
        features=feature_schema.features,
        categorical=feature_schema.categorical,
        hashed_schema=hashed_schema,
        label=label,
        weight=weight,
        holdout=(id_column, holdout.share) if holdout else None,
        missing=config.input.missing or (model.missing if model else "error"),
    )
    feature_columns = (hashed_schema or feature_schema).stored_names
    other_columns = [label and label.name, weight, holdout and holdout.by, *read_spec.predicate_columns]
    return replace(
        read_spec,
        declared_columns=schema.get_declared_columns([*feature_columns, *other_columns]),
        class_names=schema.get_class_names(_get_model_columns(read_spec)),
    )


def _get_model_columns(read_spec: ReadSpec) -> list[str]:
    """Return the names of the label column and the feature columns of `read_spec`."""
    feature_columns = (read_spec.hashed_schema or read_spec.feature_schema).stored_names
    return [read_spec.label.name, *feature_columns] if read_spec.label else feature_columns


def _resolve_weight(schema: DatasetSchema, name: str | None, is_optional: bool, is_labelled: bool) -> str | None:
    """Return the weight column. An optional one is ignored if it is absent, or is not numeric in unlabelled input."""
    if not name:
        return name
    if is_optional and name not in schema:
        return None
    if is_optional and not is_labelled and not all(map(types.is_numeric, schema.get_types(name))):
        return None
    if schema.is_vector(name, "input.weight"):
        raise schema.build_type_error(name, "a weight must be one number")
    return name


def _resolve_optional_label(schema: DatasetSchema, config: Config, model: Model) -> KeyColumn | None:
    """Return the label column, or None if it is absent or its type is incompatible with the labels of `model`."""
    name = config.input.label or model.label
    if name not in schema:
        return None

    def unify_with_model(data_types: list[pa.DataType]) -> pa.DataType | None:
        return types.unify_label_types([model.labels.type, *data_types])

    if unify_with_model(schema.get_types(name)) is None and not schema.is_all_null(name):
        message = "The label %r is not of the model's type, %s, so accuracy is not measured."
        log.warning(message, name, model.labels.type)
        return None
    has_class_names = name in model.class_names or name in schema.get_class_names([name])
    return KeyColumn(name, schema.unify_types(name, unify_with_model), has_class_names)


def _resolve_passthrough_schema(
    schema: DatasetSchema, config: Config, feature_columns: set[str], model: Model | None
) -> pa.Schema:
    if config.output.keep is None:
        names = [name for name in schema.names if name not in feature_columns]
    else:
        # The same config both fits a model and scores new rows, which have no label yet.
        absent_names = {config.input.label, model.label, config.input.weight} - {*schema.names} if model else set()
        patterns = [pattern for pattern in config.output.keep if pattern not in absent_names]
        names = schema.match_columns(patterns, "output.keep", schema.names)
        if nested_name := next(filter(schema.get_field_path, names), None):
            struct_name = schema.get_field_path(nested_name)[0]
            raise DataError(f"output.keep: {nested_name!r} is a field of a struct. List {struct_name!r} instead.")
    return pa.schema([(name, schema.unify_types(name)) for name in names if name not in schema.partition_keys])


def _require_known_class_codes(
    schema: DatasetSchema, read_spec: ReadSpec, passthrough_names: list[str], model: Model | None
) -> None:
    """Reject a column whose files number its classes differently, if a file or `model` has no class names for it."""
    model_columns = _get_model_columns(read_spec)
    other_columns = [*passthrough_names, *read_spec.predicate_columns]
    if read_spec.id_column:
        other_columns.append(read_spec.id_column.name)
    for name in schema.get_class_names([*model_columns, *other_columns]):
        recoded_file = schema.find_recoded_file(name)
        if recoded_file is None or (model and name in model.class_names):
            continue
        conflict = f"{recoded_file} numbers the Hugging Face classes of {name!r} differently from other files"
        if model and name in schema.get_class_names(model_columns):
            raise DataError(f"{conflict}, and the model stores no class names for that column. Fit the model again.")
        if unnamed_file := schema.find_file_without_class_names(name):
            raise DataError(
                f"{conflict}, and {unnamed_file} has no class names. Rewrite that file with its ClassLabel names."
            )


def _compute_epsilons(tasks: list[Task], features: tuple[NumericFeature, ...]) -> np.ndarray:
    row_counts: Counter[FileSchema] = Counter()
    for task in tasks:
        for split in task.splits:
            row_counts[split.file_schema] += split.n_live_rows
    mean_squares = np.zeros(len(features))
    get_epsilon = cache(types.get_epsilon)
    for file_schema, n_rows in row_counts.items():
        stored_types = dict(zip(file_schema.schema.names, file_schema.schema.types, strict=True))
        stored_types |= {name: column.type for name, column in file_schema.fields.items()}
        epsilons = np.array([get_epsilon(stored_types.get(feature.name)) for feature in features])
        mean_squares += n_rows / row_counts.total() * epsilons**2
    return np.repeat(np.sqrt(mean_squares), np.array([feature.width for feature in features], int))
