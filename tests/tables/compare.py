"""Compare the output for a table with the output for the same rows in one plain Parquet file."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lda_stage.dataset.partitioning import HIVE_NULL, parse_partition_directory
from tests.helpers import read_output, read_scores, run_job, write_parquet


def read_records(path="out/current", schema=None):
    """Return the output rows sorted by `id`, without scores and with partition keys cast to their `schema` types."""
    records = []
    for part in Path(path, "data").rglob("*.parquet"):
        partition_values = parse_partition_directory(str(part.parent).partition("/data")[2])
        partition_values = {key: None if value == HIVE_NULL else value for key, value in partition_values.items()}
        keys = {
            key: pa.scalar(value, pa.string()).cast(schema.field(key).type).as_py()
            for key, value in partition_values.items()
        }
        rows = pq.ParquetFile(part).read()
        records += [
            row | keys for row in rows.select([name for name in rows.column_names if name[:2] != "ld"]).to_pylist()
        ]
    return sorted(records, key=lambda row: row["id"])


def assert_matches_plain_parquet(source_table, rows=None, **settings):
    """Assert that `source_table` produces the same output as `rows`, which default to those that its library reads."""
    rows = source_table.read_rows() if rows is None else rows
    result = source_table.run(**settings)
    shutil.rmtree("plain-out", ignore_errors=True)
    write_parquet(rows, "plain.parquet")
    plain_result = run_job(
        **settings | {"input__path": "plain.parquet", "input__version": None, "output__path": "plain-out"}
    )
    assert (result.rows, result.accuracy) == (plain_result.rows, plain_result.accuracy)
    np.testing.assert_allclose(read_scores(), read_scores("plain-out/current"), atol=1e-8, rtol=0)
    assert read_records(schema=rows.schema) == read_records("plain-out/current")
    assert len(read_output()) == result.rows["written"]
    return result
