"""The names of the statistics and columns of a profile.

Every command imports this module, so it has no dependencies.
"""

from dataclasses import dataclass
from enum import StrEnum


class Statistic(StrEnum):
    ROW_COUNT = "row_count"
    OBSERVED_FRACTION = "observed_fraction"
    MEAN = "mean"
    STANDARD_DEVIATION = "standard_deviation"
    CATEGORY_DISTANCE = "category_distance"
    FEATURE_CORRELATION = "feature_correlation"
    LABEL_CORRELATION = "label_correlation"


@dataclass(frozen=True)
class ProfileLayout:
    """The columns and the partitioning that profiles describe. model.json stores these field names."""

    numeric_names: tuple[str, ...]
    categorical_names: tuple[str, ...]
    partition_keys: tuple[str, ...]

    def has_same_columns(self, other: ProfileLayout) -> bool:
        return self.numeric_names == other.numeric_names and self.categorical_names == other.categorical_names

    def get_column_names(self, statistic: Statistic, label_name: str | None) -> tuple[str | None, ...]:
        """Return the name of each column that has `statistic`."""
        if statistic is Statistic.ROW_COUNT:
            return (None,)
        if statistic is Statistic.CATEGORY_DISTANCE:
            return self.categorical_names
        return *self.numeric_names, *self.categorical_names, label_name
