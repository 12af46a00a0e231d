import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from lda_stage.dataset.partitioning import HIVE_NULL, infer_comparison_type, parse_partition_value


@pytest.mark.parametrize(
    ("value", "data_type", "expected"),
    [
        (HIVE_NULL, pa.string(), None),
        ("NULL", pa.int64(), None),
        ("None", pa.date32(), None),
        ("None", pa.string(), "None"),
        ("None", pa.large_string(), "None"),
        ("+07", pa.int64(), 7),
        ("7.0", pa.int64(), 7),
        ("1.0E10", pa.float64(), 1e10),
        ("0.1", pa.float32(), float(np.float32(0.1))),
        ("0.50", pa.decimal128(9, 2), Decimal("0.5")),
        ("True", pa.bool_(), True),
        ("2026-1-2", pa.date32(), datetime.date(2026, 1, 2)),
        ("2026-01-02T08:30", pa.timestamp("us"), datetime.datetime(2026, 1, 2, 8, 30)),
        ("08:30", pa.time64("us"), datetime.time(8, 30)),
    ],
)
def test_parse_partition_value_returns_typed_value(value, data_type, expected):
    assert parse_partition_value(value, data_type) == expected


@pytest.mark.parametrize(
    ("value", "data_type"),
    [("7.5", pa.int64()), ("0x10", pa.int64()), ("1_0", pa.float64()), ("t", pa.bool_()), ("a", pa.list_(pa.int8()))],
)
def test_value_of_another_type_raises(value, data_type):
    with pytest.raises(ValueError, match="is not of type"):
        parse_partition_value(value, data_type)


@pytest.mark.parametrize("values", [set(), {"1.1", "1.10"}, {"1", "a"}, {"2026-01-01", "None"}])
def test_ambiguous_values_compare_as_strings(values):
    assert infer_comparison_type(values) == pa.string()
