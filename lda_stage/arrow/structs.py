"""Access to struct fields as columns, by dotted name. A column with exactly that name takes precedence."""

from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from lda_stage.arrow.types import is_spark_vector
from lda_stage.arrow.visitor import FieldPath, visit_type


class StructField(NamedTuple):
    path: FieldPath  # The column name, followed by the nested field names.
    type: pa.DataType

    def extract_values(self, table: pa.Table) -> pa.ChunkedArray:
        """Return the values of this field in `table`. A value is null if any enclosing struct is null."""
        return pc.struct_field(table.column(self.path[0]), list(self.path[1:]))


def get_struct_fields(schema: pa.Schema) -> dict[str, StructField]:
    """Return the fields, at any depth, that are reached through structs alone and are not structs themselves."""
    columns = [column for column in schema if _is_expandable(column.type)]
    fields = [field for column in columns for field in visit_type(column.type, _collect_fields, (column.name,))]
    fields_by_name = {".".join(field.path): field for field in fields}
    return {name: field for name, field in fields_by_name.items() if not schema.get_all_field_indices(name)}


def _is_expandable(data_type: pa.DataType) -> bool:
    return pa.types.is_struct(data_type) and not is_spark_vector(data_type)


def _collect_fields(path: FieldPath, data_type: pa.DataType, children: list[list[StructField]]) -> list[StructField]:
    if _is_expandable(data_type):
        return [field for child_fields in children for field in child_fields]
    return [StructField(path, data_type)]
