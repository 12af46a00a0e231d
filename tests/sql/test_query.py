"""The query that `lda-stage sql` prints: its scores in DuckDB, its syntax in other dialects, and its size warning."""

import duckdb
import numpy as np
import pyarrow as pa
import pytest
import sqlglot

import lda_stage
from lda_stage.cli.main import main
from tests.features.business import make_business_table
from tests.helpers import (
    fit_job,
    make_blobs,
    make_iris_table,
    make_table,
    read_output,
    read_scores,
    replace_column,
    run_job,
    write_parquet,
)
from tests.sql.edge_case_table import (
    SPECIAL_COLUMN_NAME,
    SPECIAL_STRINGS,
    build_query_and_batch_scores,
    make_edge_case_table,
)

DIALECTS = ["duckdb", "spark", "postgres", "PostgreSQL", "bigquery", "snowflake", "trino"]


def execute_in_duckdb(query, rows, name="events"):
    with duckdb.connect() as connection:
        connection.register(name, rows)
        return connection.sql(query).to_arrow_table().sort_by("id")


def run_sql_command(capsys, *options):
    assert main(["sql", "out", *options]) == 0
    return capsys.readouterr().out


def extract_scores(rows):
    return np.column_stack([rows[name].to_numpy() for name in rows.column_names if name.startswith("ld")])


@pytest.mark.parametrize("missing", ["mean", "skip"])
def test_duckdb_returns_batch_scores(missing):
    query, batch_scores = build_query_and_batch_scores(missing, "duckdb")
    result = execute_in_duckdb(query, make_edge_case_table())
    assert result.column_names == [*make_edge_case_table().column_names, "ld1", "ld2"]
    np.testing.assert_allclose(extract_scores(result), batch_scores, atol=1e-9, rtol=0)
    assert result["ld1"].null_count == np.isnan(batch_scores[:, 0]).sum()
    assert (result["ld1"].null_count > 100) == (missing == "skip")


def test_other_dialects_parse_with_names_and_values_intact(capsys):
    build_query_and_batch_scores("mean", "duckdb")
    for dialect in DIALECTS:
        query = run_sql_command(capsys, "--table", "lake.events", "--dialect", dialect, "--predict")
        (tree,) = sqlglot.parse(query, dialect.lower().removesuffix("ql"))
        scoring_select = tree if dialect == "duckdb" else tree.find(sqlglot.exp.Subquery).this
        assert [item.alias for item in scoring_select.selects] == ["", "ld1", "ld2", "prediction", "probability"]
        if dialect != "bigquery":  # whose names cannot contain a dot
            assert SPECIAL_COLUMN_NAME in {node.name for node in tree.find_all(sqlglot.exp.Identifier)}
        assert {*SPECIAL_STRINGS[:3], SPECIAL_STRINGS[5]} < {
            literal.name for literal in tree.find_all(sqlglot.exp.Literal)
        }
        assert "\x1b" not in query and "${" not in query


@pytest.mark.parametrize("missing_value", [None, np.nan, np.inf])
def test_missing_value_fails_query_under_missing_error(missing_value, capsys):
    write_parquet(make_iris_table())
    run_job()
    query = run_sql_command(capsys, "--table", "events")
    np.testing.assert_allclose(extract_scores(execute_in_duckdb(query, make_iris_table())), read_scores(), atol=1e-9)
    with pytest.raises(duckdb.Error, match="a feature is null, NaN or infinite"):
        execute_in_duckdb(query, replace_column(make_iris_table(), "x2", [1.0] * 149 + [missing_value]))
    for dialect in DIALECTS[1:]:
        query = run_sql_command(capsys, "--table", "events", "--dialect", dialect)
        assert "a feature is null" in sqlglot.parse_one(query, dialect.lower().removesuffix("ql")).sql()


@pytest.mark.slow
def test_long_vector_is_scored_and_other_length_fails_query(capsys):
    x, y = make_blobs(1500, 1100, 2)
    rows = pa.table({"id": range(1500), "label": y, "x": list(x)})
    write_parquet(rows)
    run_job(fit__shrinkage=0.5)
    query = run_sql_command(capsys, "--table", "events")
    np.testing.assert_allclose(extract_scores(execute_in_duckdb(query, rows[:20])), read_scores()[:20], atol=1e-9)
    with pytest.raises(duckdb.Error, match="1100 elements"):
        execute_in_duckdb(query, replace_column(rows[:1], "x", [[1.0] * 1101]))


@pytest.mark.parametrize("name", ["order", "my table", "a; DROP TABLE b", 'x"y', "e AS f", "f(1)", "a--b"])
def test_table_name_is_quoted(name, capsys):
    write_parquet(make_business_table())
    run_job(input__features=None, input__categorical=["city", "plan"])
    np.testing.assert_allclose(
        extract_scores(execute_in_duckdb(run_sql_command(capsys, "--table", name), make_business_table(), name)),
        read_scores(),
        atol=1e-9,
    )


def test_score_columns_use_prefix_of_run(capsys):
    write_parquet(make_iris_table())
    run_job(output__prefix="axis ")
    assert execute_in_duckdb(run_sql_command(capsys, "--table", "events"), make_iris_table()).column_names[-2:] == [
        "axis 1",
        "axis 2",
    ]
    assert '"z2"' in run_sql_command(capsys, "--table", "events", "--prefix", "z")
    lda_stage.save(lda_stage.load("out"), "saved")
    assert main(["sql", "saved", "--table", "events"]) == 0
    assert '"ld2"' in capsys.readouterr().out
    assert main(["sql", "out", "--table", "events", "--dialect", "postgers"]) == 2
    assert "Did you mean 'postgres'" in capsys.readouterr().err


def test_predict_option_adds_two_columns_and_replaces_those_of_table(capsys):
    write_parquet(make_table(*make_blobs(900, 4, 40)))
    run_job(output__predict=True, output__report=False)
    rows = make_table(*make_blobs(900, 4, 40))
    query = run_sql_command(capsys, "--table", "events", "--predict")
    result = execute_in_duckdb(query, rows.append_column("Prediction", rows["id"]))
    assert result.column_names == [*rows.column_names, "ld1", "ld2", "ld3", "ld4", "prediction", "probability"]
    assert result["prediction"].to_pylist() == read_output()["prediction"].to_pylist()
    np.testing.assert_allclose(result["probability"], read_output()["probability"], atol=1e-9, rtol=0)


def test_query_of_384_features_and_32_components_is_under_1_mb(capsys):
    x, y = make_blobs(600, 384, 33)
    write_parquet(pa.table({"label": y, "x": list(x)}))
    fit_job(input__missing="mean", output__report=False)
    for dialect in ("duckdb", "postgres", "trino"):
        assert main(["sql", "out", "--table", "events", "--dialect", dialect, "--predict"]) == 0
        query, log_text = capsys.readouterr()
        assert len(query) < 1_000_000
        assert "The query has" not in log_text
        assert query.count(" THEN CAST(") == 384 + (dialect != "duckdb")  # one imputation for each, and one error
        assert ("LIST_DOT_PRODUCT" in query) == (dialect == "duckdb")


def test_query_over_1_mb_logs_warning(capsys):
    write_parquet(make_iris_table(c=["a" * 600_000, "b" * 600_000] * 75))
    assert main(["sql", fit_job(input__categorical="c").path, "--table", "t"]) == 0
    assert "The query has 1,20" in capsys.readouterr().err


@pytest.mark.parametrize("dialect", ["sqlite", "mysql", "databricks", ""])
def test_unsupported_dialect_exits_2(capsys, dialect):
    write_parquet(make_iris_table())
    assert main(["sql", fit_job().path, "--table", "t", "--dialect", dialect]) == 2
    captured_output = capsys.readouterr()
    assert "expected one of duckdb, spark, postgres, bigquery, snowflake, trino" in captured_output.err
    assert not captured_output.out
