"""Test the holdout without an id column, which hashes each row's values."""

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import lda_stage
from tests.features.business import MIXED_SETTINGS, compute_sklearn_scores, make_business_table
from tests.helpers import (
    assert_equal_up_to_sign,
    make_config,
    make_table,
    read_output,
    read_scores,
    replace_column,
    run_job,
    write_files,
    write_parquet,
)

HOLDOUT = {"fit__holdout": {"share": 0.25}}


def read_holdout_mask(path="out/current"):
    return pl.from_arrow(read_output(path)).sort("id")["held_out"].to_numpy()


def test_holdout_is_independent_of_files_and_column_order():
    rows = make_business_table()
    write_parquet(rows)
    assert run_job(**MIXED_SETTINGS, **HOLDOUT).accuracy["held_out"] > 0.8
    is_held_out = read_holdout_mask()
    assert is_held_out[:20].nonzero()[0].tolist() == [5, 9, 14, 19]  # These must not change between releases.
    assert_equal_up_to_sign(read_scores(), compute_sklearn_scores(rows.filter(~is_held_out), rows), 1e-9)
    reordered_rows = replace_column(rows, "x0", pa.array(rows["x0"].to_numpy(), from_pandas=True))[::-1]
    reordered_rows = replace_column(reordered_rows, "plan", reordered_rows["plan"].cast(pa.float32())).select(
        rows.column_names[::-1]
    )
    write_parquet(reordered_rows[:100], "other/a.parquet")
    write_parquet(reordered_rows[100:], "other/b.parquet")
    run_job(
        **MIXED_SETTINGS | HOLDOUT | {"input__categorical": ["plan", "city"]}, input__path="other", output__path="again"
    )
    assert (read_holdout_mask("again/current") == is_held_out).all()
    lda_stage.transform(make_config(**HOLDOUT), force=True)
    assert (read_holdout_mask() == is_held_out).all()


@pytest.mark.parametrize("dtype", [np.int8, np.float32, bool])
def test_holdout_fraction_holds_for_binary_features_and_duplicates_share_split(dtype):
    x = np.random.default_rng(0).integers(0, 2, (10_000, 24)).astype(dtype)
    rows = make_table(np.vstack([x, x]), np.arange(20_000) % 3)
    write_files(rows[:10_000], rows[10_000:])
    run_job(**HOLDOUT)
    first_mask, second_mask = read_holdout_mask().reshape(2, -1)
    assert (first_mask == second_mask).all()
    assert first_mask.mean() == pytest.approx(0.25, abs=0.015)
    assert np.abs(x[first_mask].mean(axis=0) - 0.5).max() < 0.04
