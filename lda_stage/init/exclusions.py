"""The rules by which `init` excludes a column from the features.

Each `find_*_exclusion` function returns the reason that the config's comment states, or None if the column is usable.
"""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lda_stage.arrow import types
from lda_stage.config.schema import InputConfig
from lda_stage.errors import DataError
from lda_stage.init.profile import ColumnProfile
from lda_stage.schema.dataset_schema import DatasetSchema
from lda_stage.steps.feature_resolution import compute_numeric_majority

ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|guid|key)$|^id[\W_])|[a-z](Id|ID)$")
ROW_INDEX_NAME = re.compile(r"(?i)(^|[\W_])(idx|index|row_?(id|no|num|number|names?))$|^unnamed: \d+$")
MIN_DISTINCT_IDS = 100  # with fewer ids, a hold-out by id can be far from its requested fraction
NO_VALUES_REASON = "it has no values"
TEMPORAL_REASON = "a date or time. To use it, define a feature such as its weekday in input.derived"

_ID_REASON = "it looks like an id"
_ISO_DATE_PATTERN = r"^\d{4}-\d\d-\d\d([ T]\d\d:|$)"
_MAX_INSPECTED_VALUES = 1024


def find_type_exclusion(schema: DatasetSchema, name: str) -> str | None:
    """Return why the column `name` is excluded on the basis of `schema` alone, or None."""
    if schema.is_partitioned_by(name):
        return "a partition key. To use it as a feature, list it under categorical"
    try:
        schema.require_column(name, "", in_all_files=True)
    except DataError:
        return "it is missing from some files"
    data_types = [data_type for data_type in schema.get_types(name) if not types.is_null_type(data_type)]
    if not data_types:
        return NO_VALUES_REASON
    is_string = any(map(types.is_string_or_binary, data_types)) and types.infer_category_type(data_types) == "text"
    if is_string or all(map(types.is_numeric, data_types)) or all(map(types.is_vector, data_types)):
        if schema.is_numeric(name) or schema.is_categorical(name):
            return None
        return "a pandas index or period. To use it, list it above"
    if all(pa.types.is_duration(data_type) or pa.types.is_interval(data_type) for data_type in data_types):
        return "a duration. To use it, define a number such as its epoch() in input.derived"
    value_types = [types.get_value_type(data_type) for data_type in data_types]
    if all(map(pa.types.is_temporal, value_types)):
        return TEMPORAL_REASON
    if all(value_type == pa.binary(16) for value_type in value_types):  # a UUID
        return _ID_REASON
    if len(data_types) > 1 and types.unify_types(data_types) is None:
        return "its type differs between files"
    return f"its type, {value_types[0]!s:.60}, is neither numeric nor categorical"


def find_vector_exclusion(profile: ColumnProfile) -> str | None:
    if profile.minimum < profile.maximum:
        return f"a ragged list, of {profile.minimum:,.0f} to {profile.maximum:,.0f} elements"
    return None


def find_numeric_exclusion(name: str, profile: ColumnProfile, n_rows: int) -> str | None:
    is_unique = (
        n_rows >= MIN_DISTINCT_IDS and profile.distinct_count >= n_rows and profile.sketch.weights.max(initial=0) <= 1
    )
    if ID_NAME.search(name) or ROW_INDEX_NAME.search(name) or is_unique:
        return _ID_REASON
    if profile.increase_count >= max(n_rows / 2, MIN_DISTINCT_IDS):
        return "it increases with every row, like an id or a timestamp"
    return None


def find_string_exclusion(name: str, profile: ColumnProfile) -> str | None:
    if profile.is_unreadable:
        return "it is binary, or is not a string in every file"
    sketch = profile.sketch
    max_categories = InputConfig.max_categories
    exceeds_max_categories = profile.distinct_count > max_categories
    if ID_NAME.search(name) and exceeds_max_categories:
        return _ID_REASON
    inspected_values = sketch.category_keys[:_MAX_INSPECTED_VALUES]
    if pc.all(pc.match_substring_regex(inspected_values, _ISO_DATE_PATTERN)).as_py():
        return TEMPORAL_REASON
    is_mostly_unique = 2 * profile.distinct_count > max(sketch.total_weight, 4)
    if (is_mostly_unique or exceeds_max_categories) and compute_numeric_majority(inspected_values) > 0:
        return "numbers stored as strings. Store them as numbers or, if they are codes, list it under categorical"
    frequent_weight = np.sort(sketch.weights)[1 - max_categories :].sum()  # one category is for the infrequent values
    is_known_mostly_unique = is_mostly_unique and not sketch.max_error
    if 2 * frequent_weight >= sketch.total_weight and not is_known_mostly_unique:
        return None
    distinct_count = "very many" if sketch.max_error else f"{len(sketch.weights):,}"
    return f"{distinct_count} distinct values in {sketch.total_weight:,.0f} rows, like an id or free text"
