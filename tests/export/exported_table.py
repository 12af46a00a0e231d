"""Helpers that export a run and read the exported table with third-party readers."""

import os

import deltalake
import numpy as np
import polars as pl
import pyarrow as pa

import lda_stage
from lda_stage.cli.main import main


def run_export(*options, destination="table"):
    return main(["export", "out", destination, *options])


def get_day_ids(*days):
    return [100_000 * day + i for day in days for i in range(120)]


def read_exported_rows(path):
    """Read a Delta table with deltalake, or a Hive table with polars, which is strictest about directory contents."""
    if not os.path.isdir(f"{path}/_delta_log"):
        assert os.path.exists(f"{path}/_SUCCESS")
        return pl.read_parquet(path).sort("id").to_arrow()
    rows = deltalake.QueryBuilder().register("t", deltalake.DeltaTable(path)).execute("SELECT * FROM t ORDER BY id")
    rows = pa.table(rows.read_all())
    assert pl.read_delta(path).sort("id").to_dicts() == pl.from_arrow(rows).to_dicts()
    return rows


def assert_table_ids(expected_ids, path="table", model="out/current", is_clean=True):
    """Assert that the table has each of `expected_ids` once, with the scores of `model` for rows still in the input.

    With `is_clean`, also assert that no journal, lease or temporary file remains.
    """
    rows = pl.from_arrow(read_exported_rows(path))
    assert rows["id"].to_list() == sorted(expected_ids)
    matched_rows = rows.join(pl.read_parquet("in/**/*.parquet", hive_partitioning=False), "id")
    np.testing.assert_allclose(matched_rows["ld1"], lda_stage.load(model).transform(matched_rows)[:, 0], atol=1e-12)
    assert not (is_clean and [name for name in os.listdir(path) if "lda-stage" in name])
