import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import lda_stage
from tests.features.business import compute_sklearn_scores, make_business_table
from tests.helpers import (
    assert_equal_up_to_sign,
    assert_rejected,
    make_config,
    read_output,
    read_scores,
    replace_column,
    run_job,
    write_files,
    write_parquet,
)

STRUCT_SETTINGS = {
    "input__features": ["x0", "w.x1", "w.deep.*"],
    "input__categorical": ["w.city", "plan"],
    "input__missing": "mean",
}


def make_struct_tables(n_rows=600):
    """Return a table whose struct column is null in every 11th row, and the same values as flat columns."""
    rows = make_business_table(n_rows)
    is_null = np.arange(n_rows) % 11 == 0
    inner_struct = rows.select(["x2", "x3"]).to_struct_array().combine_chunks()
    fields = [rows["x1"].combine_chunks(), inner_struct, rows["city"].combine_chunks()]
    struct = pa.StructArray.from_arrays(fields, ["x1", "deep", "city"], mask=pa.array(is_null))
    flat_rows = rows
    for name in ("x1", "x2", "x3", "city"):
        flat_rows = replace_column(flat_rows, name, pa.array(rows[name].to_pylist(), mask=is_null))
    return rows.select(["id", "label", "x0", "plan"]).append_column("w", struct), flat_rows


def test_struct_fields_are_features_and_struct_passes_through():
    rows, flat_rows = make_struct_tables()
    write_files(rows[:250], rows[250:])
    run_job(**STRUCT_SETTINGS)
    assert_equal_up_to_sign(read_scores(), compute_sklearn_scores(flat_rows), 1e-9)
    assert repr(read_output()["w"].to_pylist()) == repr(rows["w"].to_pylist())
    model = lda_stage.load("out")
    assert model.features[:5] == ["x0", "w.x1", "w.deep.x2", "w.deep.x3", "w.city=c0"]
    names = {"x1": "w.x1", "x2": "w.deep.x2", "x3": "w.deep.x3", "city": "w.city"}
    for table in (rows, pl.from_arrow(rows), rows.to_pandas(), flat_rows.rename_columns(names)):
        np.testing.assert_allclose(model.transform(table), read_scores(), atol=1e-12)
    np.testing.assert_allclose(model.transform(rows.to_pandas()[:1]), read_scores()[:1], atol=1e-12)
    np.testing.assert_allclose(model.transform(pl.from_arrow(rows).lazy()).collect(), read_scores(), atol=1e-12)


def test_dotted_column_name_takes_precedence_over_struct_field():
    rows = make_struct_tables()[0].append_column("w.x1", make_business_table()["x3"])
    write_parquet(rows)
    run_job(input__features=["x0", "w.x1"], input__missing="mean")
    assert_equal_up_to_sign(
        read_scores(), compute_sklearn_scores(make_business_table(), numeric=("x0", "x3"), categorical_columns=()), 1e-9
    )
    np.testing.assert_allclose(lda_stage.load("out").transform(rows), read_scores(), atol=1e-12)


def test_bare_wildcard_does_not_match_struct_fields():
    write_parquet(make_struct_tables()[0])
    assert lda_stage.plan(make_config(input__features="*")).features == 3


def test_struct_fields_can_be_vector_feature_and_label():
    rows = make_business_table(missing_fraction=0)
    vectors = pa.array(list(np.column_stack([rows[f"x{j}"] for j in range(4)])))
    write_parquet(pa.table({"id": rows["id"], "s": pa.table({"v": vectors, "y": rows["label"]}).to_struct_array()}))
    run_job(input__features="s.v", input__label="s.y")
    assert_equal_up_to_sign(read_scores(), compute_sklearn_scores(rows, categorical_columns=()), 1e-9)


def test_struct_fields_of_delta_table_are_features():
    deltalake = pytest.importorskip("deltalake")
    rows, flat_rows = make_struct_tables()
    deltalake.write_deltalake("in", rows, partition_by=["plan"])
    run_job(**STRUCT_SETTINGS)
    assert_equal_up_to_sign(read_scores(), compute_sklearn_scores(flat_rows), 1e-9)


def test_invalid_struct_references_are_rejected():
    rows = make_struct_tables()[0]
    write_parquet(rows)
    assert_rejected(3, "'w.x2'", "Did you mean", input__features="w.x2")
    assert_rejected(3, "'w'", "a feature must be", input__features="w")
    assert_rejected(3, "List 'w' instead", output__keep="w.x1")
    write_parquet(replace_column(rows, "w", [{"other": 1}] * 600), "in/later.parquet")
    assert_rejected(3, "later.parquet", "'w.x1'", input__features="w.x1")
