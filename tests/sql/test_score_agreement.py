"""The batch job, `Model.transform`, the ONNX graph and the SQL query agree. test_spark.py covers Spark."""

from functools import partial

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import lda_stage
from lda_stage.sql import build_query
from tests.helpers import fit_model, make_blobs, make_iris_table, read_scores, replace_column, run_job, write_parquet
from tests.serving.onnx_runtime import run_graph
from tests.sql import postgres
from tests.sql.scenarios import QUERY_COLUMNS, SEEDS, build_scenario


@pytest.fixture(scope="module")
def postgres_connection():
    with postgres.start_server() as connection:
        yield connection


@pytest.fixture(scope="module", params=SEEDS)
def scenario(request, tmp_path_factory):
    return build_scenario(request.param, tmp_path_factory.mktemp("scenario"))


def fetch_scores(connection, query):
    rows = connection.execute(f"SELECT ld1, ld2 FROM ({query}) AS result ORDER BY id").fetchall()
    return np.array(rows, float)


def score_with_arrow(scenario):
    return scenario.model.transform(scenario.table)


def score_with_pandas(scenario):
    return scenario.model.transform(scenario.table.to_pandas(integer_object_nulls=True))


def score_with_polars(scenario):
    return scenario.model.transform(pl.read_parquet(scenario.directory).sort("id"))


def score_with_lazy_polars(scenario):
    return scenario.model.transform(pl.scan_parquet(scenario.directory).sort("id")).collect().to_numpy()


def score_with_dicts(scenario):
    return scenario.model.transform(scenario.table.to_pylist())


def score_with_single_dicts(scenario):
    return np.vstack([scenario.model.transform(record) for record in scenario.table.to_pylist()])


@pytest.mark.parametrize(
    "compute_scores",
    [
        score_with_arrow,
        score_with_pandas,
        score_with_polars,
        score_with_lazy_polars,
        score_with_dicts,
        score_with_single_dicts,
    ],
)
def test_interface_returns_batch_scores(scenario, compute_scores):
    scenario.assert_scores(compute_scores(scenario))


def test_onnx_returns_batch_scores_and_predictions(scenario):
    scores, probabilities, labels = run_graph(scenario.model, scenario.table)
    scenario.assert_scores(scores)
    predictions = [None if label == -(2**63) else label for label in labels.tolist()]
    scenario.assert_predictions(predictions, probabilities.max(axis=1))
    np.testing.assert_allclose(probabilities, scenario.model.predict_proba(scenario.table), atol=1e-9, rtol=0)


def assert_query_result(connection, scenario, dialect):
    query = f"SELECT {', '.join(QUERY_COLUMNS)} FROM ({scenario.build_query(dialect)}) AS result ORDER BY id"
    scenario.assert_query_rows(connection.execute(query).fetchall())


def test_duckdb_returns_batch_scores_and_predictions(scenario):
    with duckdb.connect(config={"threads": 1}) as connection:
        connection.read_parquet(f"{scenario.directory}/**/*.parquet", hive_partitioning=True).create_view("events")
        assert_query_result(connection, scenario, "duckdb")


def test_postgres_returns_batch_scores_and_predictions(scenario, postgres_connection):
    postgres.load_table(postgres_connection, scenario.table)
    assert_query_result(postgres_connection, scenario, "postgres")


@pytest.mark.parametrize(
    "classes",
    [
        pa.array(["O'Hare", "\x1b雪"]),
        pa.array([False, True]),
        pa.array([-0.5, np.inf]),
        pa.array([-1, 2**62]),
        pa.array([0, 1], pa.date32()),
        pa.array([0, 1], pa.timestamp("us")),
        pa.array([1, 10**25 + 1], pa.decimal128(30, 0)),
        pa.array([b"\0\xff", b"a'"], pa.binary(2)),
        pa.array([b"a" * 16, b"b" * 16], pa.uuid()),
    ],
    ids=lambda classes: str(classes.type),
)
@pytest.mark.parametrize("dialect", ["duckdb", "postgres"])
def test_prediction_has_type_of_label(request, classes, dialect):
    rows = make_iris_table()[:100]
    model = fit_model(replace_column(rows, "label", classes.take(rows["label"])), output__report=False)
    scored_rows = replace_column(rows.take([0, 99]), "x2", [1.4, 1e6])  # the other class's probability underflows
    query = build_query(model, "events", dialect, "ld", predict=True)
    query = f"SELECT prediction, probability FROM ({query}) AS result ORDER BY id"
    if dialect == "duckdb":
        with duckdb.connect() as connection:
            connection.register("events", scored_rows)
            actual_rows = connection.execute(query).fetchall()
    else:
        connection = request.getfixturevalue("postgres_connection")
        postgres.load_table(connection, scored_rows)
        actual_rows = connection.execute(query).fetchall()
    assert actual_rows == [(label, 1.0) for label in classes.to_pylist()]
    assert type(actual_rows[0][0]) is type(classes[0].as_py())


def query_duckdb(rows):
    write_parquet(rows, "events.parquet")
    with duckdb.connect(config={"threads": 1}) as connection:
        connection.read_parquet("events.parquet").create_view("events")
        return fetch_scores(connection, build_query(lda_stage.load("out"), "events", "duckdb", "ld"))


def query_postgres(connection, rows, **sql_types):
    postgres.load_table(connection, rows, sql_types)
    return fetch_scores(connection, build_query(lda_stage.load("out"), "events", "postgres", "ld"))


@pytest.fixture(params=["duckdb", "postgres"])
def execute_query(request):
    """A function that scores an Arrow table with the query of the model in `out`."""
    if request.param == "duckdb":
        return query_duckdb
    return partial(query_postgres, request.getfixturevalue("postgres_connection"))


@pytest.mark.parametrize("value", [None, np.nan, np.inf, -np.inf])
def test_missing_feature_fails_query_under_missing_error(execute_query, value):
    write_parquet(make_iris_table())
    run_job()
    with pytest.raises(Exception, match="a feature is null, NaN or infinite"):
        execute_query(replace_column(make_iris_table(), "x2", [1.0] * 149 + [value]))


@pytest.mark.parametrize(
    ("fitted_values", "invalid_values"),
    [
        (pa.array(["02", "3"]), pa.array([2, 3])),
        (pa.array(["2", "3"]), pa.array([2.0, 3.0])),
        (pa.array(["é", "e"]), pa.array(["é".encode(), b"e"])),
        (pa.array([2, 3]), pa.array([2.0, 2.5])),
        (pa.array([0, 1], pa.date32()), pa.array([0, 1], pa.timestamp("us"))),
    ],
)
def test_category_of_other_type_fails_query(execute_query, fitted_values, invalid_values):
    indices = np.arange(150) % 2
    write_parquet(make_iris_table(c=fitted_values.take(indices)))
    run_job(input__categorical="c")
    with pytest.raises(Exception, match=r"the category .*c.* has a value that is not"):
        execute_query(make_iris_table(c=invalid_values.take(indices)))


def test_date_category_accepts_midnight_timestamps(execute_query):
    dates = pa.array([0, 1, None], pa.date32()).take(np.arange(150) % 3)
    write_parquet(make_iris_table(c=dates))
    run_job(input__categorical="c")
    np.testing.assert_allclose(
        execute_query(make_iris_table(c=dates.cast(pa.timestamp("us")))), read_scores(), atol=1e-9
    )


def test_duckdb_treats_nan_in_bool_category_as_null():
    write_parquet(make_iris_table(c=[True, False, None] * 50))
    run_job(input__categorical="c")
    rows = make_iris_table(c=[1.0, np.nan] * 75)  # the footer's min and max are both 1
    np.testing.assert_allclose(query_duckdb(rows), lda_stage.load("out").transform(rows), atol=1e-9)


def test_string_partition_key_read_as_number_fails_query(execute_query):
    write_parquet(make_iris_table()[::2], "in/c=01/part.parquet")
    write_parquet(make_iris_table()[1::2], "in/c=a/part.parquet")
    run_job(input__categorical="c")
    with pytest.raises(Exception, match="has a value that is not text"):
        execute_query(make_iris_table(c=[1] * 150))


def test_control_characters_in_names_and_values_are_escaped(execute_query):
    struct = pa.array([{"\x9b\\field": ("\x9b31m", "\r")[index % 2]} for index in range(150)])
    rows = make_iris_table(s=struct).rename_columns({"x0": 'x\x1b[2J"'})
    write_parquet(rows)
    run_job(input__categorical="s.*")
    np.testing.assert_allclose(execute_query(rows), read_scores(), atol=1e-9)
    model = lda_stage.load("out")
    for dialect in ("duckdb", "postgres"):
        assert not set("\x1b\x9b\r") & set(build_query(model, "events", dialect, "ld"))
    with pytest.raises(lda_stage.ConfigError, match="control character"):
        build_query(model, "events", "trino", "ld")


@pytest.mark.parametrize("values", [["A  ", "AB ", "ABC"], ["A", "AB", "ABC"]], ids=["padded", "stripped"])
def test_postgres_matches_char_column(postgres_connection, values):
    rows = make_iris_table(c=[*values, None, values[0]] * 30)
    write_parquet(rows)
    run_job(input__categorical="c")
    np.testing.assert_allclose(query_postgres(postgres_connection, rows, c="CHAR(3)"), read_scores(), atol=1e-9)


def test_postgres_reads_array_with_any_lower_bound(postgres_connection):
    features, labels = make_blobs()
    rows = pa.table({"id": range(len(labels)), "label": labels, "x": list(features)})
    write_parquet(rows)
    run_job(input__missing="mean")
    arrays = [f"[0:3]={{{','.join(map(repr, row))}}}" for row in features.tolist()]
    actual_scores = query_postgres(postgres_connection, replace_column(rows, "x", arrays), x="double precision[]")
    np.testing.assert_allclose(actual_scores, read_scores(), atol=1e-9)


def test_postgres_scores_more_features_than_its_column_limit(postgres_connection):
    features, labels = make_blobs(30, 2001)
    rows = pa.table({"id": range(30), "label": labels, "x": list(features)})
    write_parquet(rows)
    run_job(fit__shrinkage=0.5, output__report=False)
    np.testing.assert_allclose(query_postgres(postgres_connection, rows[:3]), read_scores()[:3], atol=1e-9)


def test_postgres_pushes_filter_down_and_computes_each_feature_once(postgres_connection):
    model = fit_model(make_iris_table())
    postgres.load_table(postgres_connection, make_iris_table())
    query = build_query(model, "events", "postgres", "ld", predict=True)
    plan_rows = postgres_connection.execute(f"EXPLAIN VERBOSE SELECT * FROM ({query}) AS result WHERE id = 7")
    plan_lines = [line.strip() for (line,) in plan_rows]
    assert "Seq Scan" in plan_lines[-3]
    assert plan_lines[-1] == "Filter: (_lda_row.id = 7)"
    assert sum(line.count("abs(") for line in plan_lines) == 4


def test_postgres_rejects_table_with_score_column(postgres_connection):
    write_parquet(make_iris_table())
    run_job()
    postgres.load_table(postgres_connection, make_iris_table(ld2=np.zeros(150)))
    with pytest.raises(Exception, match='"ld2" is ambiguous'):
        postgres_connection.execute(build_query(lda_stage.load("out"), "events", "postgres", "ld"))


def test_duckdb_replaces_score_columns_and_ignores_collation():
    rows = make_iris_table(c=["a", "A"] * 75)
    write_parquet(rows)
    run_job(input__categorical="c")
    with duckdb.connect() as connection:
        connection.register("source", rows)
        connection.execute("CREATE TABLE events AS SELECT * REPLACE (c COLLATE NOCASE AS c), 0 AS LD1 FROM source")
        query = build_query(lda_stage.load("out"), "events", "duckdb", "ld")
        assert connection.sql(query).columns == [*rows.column_names, "ld1", "ld2"]
        np.testing.assert_allclose(fetch_scores(connection, query), read_scores(), atol=1e-9)
