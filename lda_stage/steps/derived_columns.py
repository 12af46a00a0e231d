"""Resolution of `input.derived` against the schema of a dataset, before any row is read."""

from collections.abc import Mapping

from lda_stage.config.schema import InputConfig
from lda_stage.errors import ConfigError, DataError
from lda_stage.predicates.derivation import Derivation, SourceColumn, get_type_alias
from lda_stage.schema.dataset_schema import DatasetSchema


def get_source_names(input_config: InputConfig) -> list[str]:
    """Return the names of the columns that the expressions of input.derived read."""
    return [name for _, source_names in _parse_expressions(input_config).values() for name in source_names]


def resolve_derivations(schema: DatasetSchema, input_config: InputConfig) -> dict[str, Derivation]:
    """Return the type-checked derivation of each column in input.derived."""
    derivations = {}
    for name, (sql, source_names) in _parse_expressions(input_config).items():
        config_key = f"input.derived.{name}"
        if name in schema:
            raise ConfigError(f"{config_key}: {name!r} is already a column of the input. Choose another name.")
        derivation = Derivation(sql, tuple(_resolve_source(schema, source, config_key) for source in source_names))
        try:
            derivation.bind_expression()
        except ValueError as error:
            operand_types = ", ".join(f"{source.name!r} is {source.operand}" for source in derivation.sources)
            raise ConfigError(f"{config_key} cannot be evaluated: {error}. Its operands: {operand_types}.") from None
        derivations[name] = derivation
    return derivations


def require_source_columns(schema: DatasetSchema, derivations: Mapping[str, Derivation]) -> None:
    """Raise `DataError` unless `schema` has the sources of a model's `derivations`, with compatible types."""
    for name, derivation in derivations.items():
        if name in schema:
            raise DataError(
                f"The model derives the feature {name!r}, which is already a column of the input. "
                "Rename that column, or fit again with another name in input.derived."
            )
        for source in derivation.sources:
            if source.name not in schema and schema.is_all_null(source.name):
                continue
            operand = schema.get_operand(source.name, f"the model's derived feature {name!r}")
            if not source.accepts_type(operand.type) and not schema.is_all_null(source.name):
                reason = f"the model derives {name!r} from a column of the type {source.operand}"
                raise schema.build_type_error(source.name, reason)


def _parse_expressions(input_config: InputConfig) -> dict[str, tuple[str, list[str]]]:
    """Return the formatted SQL and the source names of each derived column."""
    if not input_config.derived:
        return {}
    from lda_stage.config import predicate_parser  # deferred: sqlglot is slow to import

    trees = {name: predicate_parser.parse_derived_column(name, sql) for name, sql in input_config.derived.items()}
    return {
        name: (predicate_parser.format_sql(tree), predicate_parser.get_column_names(tree))
        for name, tree in trees.items()
    }


def _resolve_source(schema: DatasetSchema, name: str, config_key: str) -> SourceColumn:
    operand = schema.get_operand(name, config_key)
    type_alias = get_type_alias(operand.type)
    if type_alias is None:
        raise schema.build_type_error(name, f"{config_key} reads only numbers, booleans, strings, dates and times")
    return SourceColumn(
        name,
        type_alias,
        time_zone=getattr(operand.type, "tz", None),
        is_partition_key=operand.is_partition_key,
        inferred_sql_type=operand.inferred_sql_type,
        path=schema.get_field_path(name),
    )
