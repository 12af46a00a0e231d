"""The unified schema of a dataset: the type of each column across its files, and the selection of feature columns."""

import logging
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from copy import copy
from fnmatch import translate
from functools import cached_property, partial

import pyarrow as pa

from lda_stage.arrow import types
from lda_stage.arrow.class_labels import ClassNames, format_leaf_name
from lda_stage.arrow.column_metadata import (
    EMPTY_METADATA,
    EXTENSION_KEY_PREFIX,
    INT96,
    ColumnMetadata,
    MetadataConflictError,
    merge_column_metadata,
)
from lda_stage.dataset.fragments import UNNAMED_INDEX, Dataset, DeclaredColumn, FileSchema, FileSplit, Operand
from lda_stage.errors import ConfigError, DataError, format_names, suggest_name
from lda_stage.filesystem import StoragePath
from lda_stage.schema.value_types import ValueTypes

log = logging.getLogger(__name__)

_WILDCARD = re.compile(r"[*?\[]")


class DatasetSchema:
    """The columns of all non-empty files of a dataset, and its partition keys."""

    def __init__(self, splits: Sequence[FileSplit], dataset: Dataset) -> None:
        self.partition_keys = dataset.partition_keys
        self._splits = splits
        self._dataset = dataset
        self._operands = dataset.operands
        self._declared_columns = {column.name: column for column in dataset.columns}
        self._example_paths = {split.file_schema: split.file_info.path for split in reversed(splits)}
        # Each column, in order of first occurrence, maps each of its types to a file that has that type.
        self._types: dict[str, dict[pa.DataType, StoragePath | str]] = {}
        self._file_schemas: dict[str, list[FileSchema]] = {}
        self._field_paths: dict[str, types.FieldPath] = {}  # By the dotted name of a struct field.
        self._derived_names: Collection[str] = ()
        self._index_columns()
        # This includes columns that partition only some files of a table. Otherwise, rewriting the other files would
        # change the set of features.
        self._partition_columns = {*dataset.partition_keys, *dataset.partition_columns}
        index_names = {name for file_schema in self._example_paths for name in file_schema.index_columns}
        self._non_data_names = self._partition_columns | index_names
        self._column_errors = {
            name: f"{file_path} {message}"
            for file_schema, file_path in self._example_paths.items()
            for name, message in file_schema.column_errors.items()
        }
        self._value_types = ValueTypes(splits)

    def _index_columns(self) -> None:
        """Record the types of all stored columns, struct fields and partition keys."""
        for file_schema in self.file_schemas:
            for name, data_type in zip(file_schema.schema.names, file_schema.schema.types, strict=True):
                self._types.setdefault(name, {}).setdefault(data_type, self._example_paths[file_schema])
                self._file_schemas.setdefault(name, []).append(file_schema)
        for file_schema, file_path in reversed(self._example_paths.items()):
            for name, field in file_schema.fields.items():
                self._types.setdefault(name, {}).setdefault(field.type, file_path)
                if name not in self._file_schemas:
                    self._field_paths[name] = field.path
        # An unnamed pandas index that no file stores is only a row number.
        if not any(UNNAMED_INDEX in file_schema.leaf_indices for file_schema in self._example_paths):
            self._types.pop(UNNAMED_INDEX, None)
        for name, data_type in self.partition_keys.items():
            self._types[name] = {data_type: self._splits[0].file_info.path}

    def replace_file_schemas(self, replacements: dict[FileSchema, FileSchema]) -> DatasetSchema:
        """Return the schema of the same splits after applying `replacements`."""
        return DatasetSchema([split.replace_file_schema(replacements) for split in self._splits], self._dataset)

    def add_derived_columns(self, data_types: Mapping[str, pa.DataType]) -> DatasetSchema:
        """Return a copy that also has the columns `data_types`, for the selection of features."""
        schema = copy(self)
        schema._types = self._types | {name: {data_type: "input.derived"} for name, data_type in data_types.items()}
        schema._derived_names = set(data_types)
        return schema

    @property
    def file_schemas(self) -> list[FileSchema]:
        """The distinct file schemas, in input order."""
        return list(dict.fromkeys(split.file_schema for split in self._splits))

    @property
    def is_table(self) -> bool:
        return bool(self._declared_columns)

    @property
    def names(self) -> list[str]:
        return [name for name in self._types if name not in self._field_paths]

    @property
    def fields(self) -> list[str]:
        return list(self._field_paths)

    def get_field_path(self, name: str) -> types.FieldPath:
        """Return the path of the struct field `name`, or an empty tuple if `name` is not a struct field."""
        return self._field_paths.get(name, ())

    def __contains__(self, name: str | None) -> bool:
        return name in self._types

    def get_types(self, name: str) -> list[pa.DataType]:
        """Return the column's types. If they cannot be unified as one feature, an all-null file has the null type."""
        stored_types = list(self._types[name])
        if (
            len(stored_types) == 1
            or all(map(types.is_numeric, stored_types))
            or all(map(types.is_vector, stored_types))
        ):
            return stored_types
        return self._infer_value_types(name)

    def is_all_null(self, name: str) -> bool:
        """Return whether the column has no value in any file. This reads footers: call it on a type mismatch."""
        if name not in self._types:
            return not self.is_table and all(
                self._value_types.has_null_parent(file_schema, name) for file_schema in self._example_paths
            )
        return all(map(types.is_null_type, self._infer_value_types(name)))

    def _infer_value_types(self, name: str) -> list[pa.DataType]:
        if not self._is_inspectable(name):
            return list(self._types[name])
        value_types = self._value_types.infer_types(name)
        return list(dict.fromkeys(value_types[stored_type] for stored_type in self._types[name]))

    def _is_inspectable(self, name: str) -> bool:
        """Return whether the values of `name` can affect its type.

        Table columns and partition keys have fixed types.
        """
        has_fixed_type = self.is_table or name in self.partition_keys or name in self._derived_names
        return not (has_fixed_type or name in self._column_errors)

    def _require_readable_column(self, name: str) -> None:
        if message := self._column_errors.get(name):
            raise DataError(
                f"{message}. To omit the column, list the other columns in output.keep, and add this column to "
                "input.exclude."
            )

    def get_declared_columns(self, names: Iterable[object]) -> tuple[DeclaredColumn, ...]:
        """Return the declarations in the table's log of the top-level columns of `names`."""
        top_level_names = (self._field_paths.get(name, [name])[0] for name in names if isinstance(name, str))
        return tuple(self._declared_columns[name] for name in top_level_names if name in self._declared_columns)

    def require_column(self, name: str, key: str, in_all_files: bool = False) -> None:
        """Raise `DataError`, naming the config key `key`, unless `name` is in any file, or in all if `everywhere`."""
        if name not in self._types:
            hint = " A list is written [a, b]." if "," in name else ""
            hint = " A string literal requires single quotes." if key.endswith("where") or ".derived." in key else hint
            raise DataError(f"{key}: the input has no column {name!r}. {suggest_name(name, self._types)}{hint}")
        is_always_present = name in self.partition_keys or name in self._declared_columns or name in self._derived_names
        if in_all_files and not is_always_present:
            self._require_readable_column(name)
            for file_schema, path in self._example_paths.items():
                if not file_schema.has_column(name) and (
                    self.is_table or not self._value_types.has_null_parent(file_schema, name)
                ):
                    raise DataError(
                        f"{path} does not contain the column {name!r} ({key}), which other files have. Rewrite the "
                        "file with the column, exclude the file, or stop using the column."
                    )

    def unify_types(
        self, name: str, unify: Callable[[list[pa.DataType]], pa.DataType | None] = types.unify_types
    ) -> pa.DataType:
        """Return the type that `unify` returns for the column `name` across the files.

        All-null files have no effect.
        """
        self._require_readable_column(name)
        stored_types = list(self._types[name])
        if name in self._declared_columns:
            data_type = unify([self._declared_columns[name].type])
        elif len(stored_types) == 1 or self.is_all_null(name):
            data_type = unify(stored_types) or unify(stored_types[:1])
        else:
            data_type = unify(self._resolve_int96_zone(name))
        if data_type is None and self.is_all_null(name):
            data_type = unify([pa.null()])
        if data_type is None:
            raise self.build_type_error(
                name,
                "these types are incompatible" if len(stored_types) > 1 else "this type cannot be used to group rows",
            )
        if len(stored_types) == 1 or not self._is_inspectable(name):
            return data_type
        # SQL engines would read only one of two fields that differ in case.
        if collision := types.find_case_collision(data_type, stored_types):
            field_names = " and ".join(repr(format_leaf_name(name, path)) for path in collision)
            raise self.build_type_error(name, f"the fields {field_names} differ only in case")
        return types.map_leaves(data_type, partial(self._value_types.fit_timestamp_unit, name))

    def _resolve_int96_zone(self, name: str) -> list[pa.DataType]:
        """Return the value types, with INT96 in the other files' time zone, because Spark stores instants in it."""
        value_types = self._infer_value_types(name)
        zones = [data_type.tz for data_type in value_types if getattr(data_type, "tz", None)]
        if not zones or not (typed_metadata := self._get_typed_metadata(name)):
            return value_types
        instant_type = pa.timestamp("us", zones[0])
        return [
            instant_type if metadata.parquet.get(()) == INT96 else data_type for data_type, metadata in typed_metadata
        ]

    def _get_typed_metadata(self, name: str) -> list[tuple[pa.DataType, ColumnMetadata]]:
        """Return the type and metadata of `name` in each file schema, except schemas whose files are all null."""
        file_schemas: Sequence[FileSchema] = () if name in self.partition_keys else self._file_schemas.get(name, ())
        if self._is_inspectable(name):
            file_schemas = self._value_types.get_populated_schemas(file_schemas, name)
        typed_metadata = (
            (file_schema.get_type(name), file_schema.column_metadata.get(name, EMPTY_METADATA))
            for file_schema in file_schemas
        )
        return [(data_type, metadata) for data_type, metadata in typed_metadata if not types.is_null_type(data_type)]

    def get_column_metadata(self, name: str) -> ColumnMetadata:
        try:
            return merge_column_metadata(self._get_typed_metadata(name))
        except MetadataConflictError as conflict:
            distinct_schemas = {
                repr((file_schema.schema.field(name).type, file_schema.column_metadata.get(name))): file_schema
                for file_schema in self._file_schemas[name]
            }
            file_paths = format_names(
                (str(self._example_paths[file_schema]) for file_schema in distinct_schemas.values()), 3
            )
            raise DataError(
                f"The column {name!r} is stored inconsistently, because {conflict}: compare {file_paths}. "
                "Rewrite the files consistently, or stop using the column. "
                "To pass through only some columns, list them in output.keep."
            ) from None

    def get_class_names(self, names: Iterable[str]) -> ClassNames:
        """Return the class names of each Hugging Face ClassLabel that is one of these columns or is nested in one."""
        if not self._class_names:
            return {}
        prefixes = tuple(f"{name}." for name in names)
        return {leaf: class_names for leaf, class_names in self._class_names.items() if f"{leaf}.".startswith(prefixes)}

    @cached_property
    def _class_names(self) -> ClassNames:
        return {leaf: names for file_schema in self._example_paths for leaf, names in file_schema.class_names.items()}

    def find_recoded_file(self, leaf_name: str) -> StoragePath | None:
        """Return a file whose class codes in `leaf_name` are converted to another numbering, if there is one."""
        for file_schema, file_path in self._example_paths.items():
            if leaf_name in (
                format_leaf_name(name, path)
                for name, column_code_maps in file_schema.code_maps.items()
                for path in column_code_maps
            ):
                return file_path
        return None

    def find_file_without_class_names(self, leaf_name: str) -> StoragePath | None:
        """Return a file that has values in `leaf_name` but no class names for them, if there is one."""
        for file_schema, file_path in self._example_paths.items():
            name = leaf_name if file_schema.has_column(leaf_name) else file_schema.find_parent(leaf_name)
            if name and leaf_name not in file_schema.class_names and self._value_types.has_values([file_schema], name):
                return file_path
        return None

    def get_operand(self, name: str, key: str) -> Operand:
        """Return the column `name` as an operand of the predicate in the config key `key`."""
        self.require_column(name, key, in_all_files=True)
        if name in self.partition_keys:
            return self._operands[name]
        data_type = self.unify_types(name)
        if types.is_string_or_binary(data_type):
            return Operand(pa.string())
        return Operand(data_type if data_type == pa.uuid() else types.get_value_type(data_type))

    def build_type_error(self, name: str, reason: str) -> DataError:
        stored_types = " and ".join(f"{data_type} in {path}" for data_type, path in list(self._types[name].items())[:4])
        return DataError(
            f"The column {name!r} is {stored_types}: {reason}. Rewrite it in one supported type, or stop using it."
        )

    def is_numeric(self, name: str) -> bool:
        """Return whether a pattern in input.features may match the column `name`."""
        if name in self._column_errors:  # A pattern must report this column, not skip it.
            return self._is_data_column(name)
        has_numeric_type = any(
            types.is_numeric(data_type) or types.is_vector(data_type) for data_type in self.get_types(name)
        )
        return has_numeric_type and self._is_data_column(name) and not self._is_period(name)

    def is_partitioned_by(self, name: str) -> bool:
        return name in self._partition_columns

    def is_partition_key(self, name: str) -> bool:
        """Return whether `name` is a Hive key of plain files, whose values are parsed from directory names."""
        return name in self.partition_keys and self._operands[name].is_partition_key

    def is_categorical(self, name: str) -> bool:
        """Return whether a pattern in input.categorical may match the column `name`."""
        data_types = map(types.get_value_type, self.get_types(name))
        is_discrete = any(
            types.is_string_or_binary(data_type) or pa.types.is_integer(data_type) or pa.types.is_boolean(data_type)
            for data_type in data_types
        )
        return is_discrete and self._is_data_column(name) and not self._is_period(name)

    def _is_data_column(self, name: str) -> bool:
        return name not in self._non_data_names and not name.startswith("__index_level_")

    def _is_period(self, name: str) -> bool:
        """Return whether `name` is a pandas period. Until pandas registers the type, only its metadata indicates it."""
        field_metadata_list = (
            file_schema.column_metadata[name].arrow
            for file_schema in self._file_schemas.get(name, ())
            if name in file_schema.column_metadata
        )
        extensions = [getattr(data_type, "extension_name", "").encode() for data_type in self._types[name]]
        return b"pandas.period" in [
            *extensions,
            *(field_metadata.get(EXTENSION_KEY_PREFIX + b"name") for field_metadata in field_metadata_list),
        ]

    def _find_skipped_columns(self, features: Sequence[str], used_names: Collection[str]) -> dict[str, str]:
        """Map each column that a pattern in `features` matches by name but not by type to that pattern.

        A bare * is reported only if no other pattern matches.
        """
        unused_names = [name for name in self._types if name not in used_names and self._is_data_column(name)]
        patterns = sorted(
            (selector for selector in features if selector not in self._types), key=lambda selector: selector != "*"
        )
        return {name: selector for selector in patterns for name in self._match_pattern(selector, unused_names)}

    def _match_pattern(self, pattern: str, candidates: Sequence[str]) -> list[str]:
        """Return the `candidates` that match `pattern`. A struct field requires its column as a prefix: `weather.*`."""
        matching_names = filter(re.compile(translate(pattern)).match, candidates)
        return [
            name
            for name in matching_names
            if name not in self._field_paths or pattern.startswith(f"{self._field_paths[name][0]}.")
        ]

    def match_columns(
        self, selectors: Iterable[str], key: str, candidates: Sequence[str], allow_no_match: bool = False
    ) -> list[str]:
        """Return the columns that the names and patterns in `selectors` select. An exact name takes precedence."""
        selected_names = []
        for selector in selectors:
            if selector in self._types or not _WILDCARD.search(selector):
                self.require_column(selector, key)
                selected_names.append(selector)
            elif matches := self._match_pattern(selector, candidates):
                selected_names += matches
            elif (element := re.fullmatch(r"(.*)\[[\d*]+\]", selector)) and element[1] in self._types:
                raise DataError(
                    f"{key}: {selector!r} is an element of a vector. Select the entire column {element[1]!r}."
                )
            elif allow_no_match:
                log.warning("%s: the pattern %r matches no column.", key, selector)
            else:
                hint = suggest_name(selector, candidates) if candidates else self._format_no_candidates_hint(key)
                raise DataError(f"{key}: the pattern {selector!r} matches no usable column. {hint}")
        return list(dict.fromkeys(selected_names))

    def _format_no_candidates_hint(self, key: str) -> str:
        column_types = format_names(f"{name}: {self.get_types(name)[0]}" for name in self._types)
        expected_types = (
            "strings, integers or booleans" if key == "input.categorical" else "numbers or flat lists of them"
        )
        return (
            f"The pattern requires {expected_types}, in columns that have no other role. The input has {column_types}."
        )

    def select_features(
        self,
        features: Sequence[str],
        categorical_columns: Sequence[str],
        exclude: Sequence[str],
        label: str,
        reserved_names: Collection[str],
    ) -> tuple[list[str], list[str], dict[str, str]]:
        """Return the numeric columns, the categorical columns, and the skipped columns with their patterns.

        No pattern matches `label` or `reserved_names`.
        """
        candidates = [name for name in self._types if name != label and name not in reserved_names]
        excluded_names = set(self.match_columns(exclude, "input.exclude", list(self._types), allow_no_match=True))
        feature_selectors = set(features)
        discrete_candidates = []
        if categorical_columns:
            discrete_candidates = [
                name for name in candidates if name not in feature_selectors and self.is_categorical(name)
            ]
        # An integer column can have either role. A pattern in input.categorical takes precedence, except a bare *.
        specific_selectors = (selector for selector in categorical_columns if selector != "*")
        specific_categorical = set(self.match_columns(specific_selectors, "input.categorical", discrete_candidates))
        numeric_candidates = [name for name in candidates if name not in specific_categorical and self.is_numeric(name)]
        numeric_matches = dict.fromkeys(self.match_columns(features, "input.features", numeric_candidates))
        for name in numeric_matches:
            if name in specific_categorical:
                raise ConfigError(
                    f"{name!r} is listed in both input.features and input.categorical. Remove it from one list."
                )
        remaining_candidates = [name for name in discrete_candidates if name not in numeric_matches]
        categorical_matches = self.match_columns(categorical_columns, "input.categorical", remaining_candidates)
        numeric_names = [name for name in numeric_matches if name not in excluded_names]
        categorical_names = [name for name in categorical_matches if name not in excluded_names]
        if not (numeric_names or categorical_names):
            raise ConfigError("input.exclude leaves no features. Exclude fewer columns.")
        for key, names in (("input.features", numeric_names), ("input.categorical", categorical_names)):
            if label in names:
                raise DataError(f"The label {label!r} is among the features. Remove it from {key}.")
        used_names = {*numeric_names, *categorical_names, *excluded_names, *reserved_names, label}
        return numeric_names, categorical_names, self._find_skipped_columns(features, used_names)

    def get_category_type(
        self, name: str, key: str, model_category_type: types.CategoryType | None = None
    ) -> types.CategoryType:
        """Return the category type of the column `name`. Raise `DataError` if it is missing or has an invalid type."""
        self.require_column(name, key, in_all_files=True)
        if self.is_partition_key(name):
            operand = self._operands[name]
            values = {split.fragment.partition.values[name] for split in self._splits} - {None}
            if operand.inferred_sql_type == "BIGINT" or (
                values and all(not isinstance(value, str) and value % 1 == 0 for value in values)
            ):
                return "integer"
            return "bool" if operand.inferred_sql_type == "BOOLEAN" else "text"
        model_types = [pa.date32()] if model_category_type == "date" else []  # This accepts timestamps at midnight.
        data_types = self._infer_value_types(name) if len(self._types[name]) > 1 else self.get_types(name)
        category_type = types.infer_category_type(data_types) or types.infer_category_type([*model_types, *data_types])
        if category_type is None and not self.is_all_null(name):
            raise self.build_type_error(name, "a category must be a string, an integer, a boolean or a date")
        return category_type or "text"

    def is_vector(self, name: str, key: str) -> bool:
        """Return whether the feature `name` is a vector. Raise `DataError` if it is missing or not numeric."""
        self.require_column(name, key, in_all_files=True)
        data_types = [data_type for data_type in self.get_types(name) if not types.is_null_type(data_type)]
        is_numeric = all(map(types.is_numeric, data_types)) or all(map(types.is_vector, data_types))
        if not is_numeric and self.is_all_null(name):
            return False
        if data_types and key == "input.features" and all(map(types.is_string_or_binary, data_types)):
            raise DataError(
                f"input.features: {name!r} is a string column ({data_types[0]} in {self._types[name][data_types[0]]}), "
                "but a feature must be numeric. If its values are categories, move it to input.categorical. "
                "Otherwise store it as numbers."
            )
        if not is_numeric:
            raise self.build_type_error(
                name, "a feature must be numeric in every file, or flat lists of numbers in every file"
            )
        return bool(data_types) and types.is_vector(data_types[0])
