"""The SQL query computes derived columns as the job does."""

import duckdb
import numpy as np
import pyarrow as pa
import pytest
import sqlglot

import lda_stage
from lda_stage.features.derived import derive_table_columns
from lda_stage.sql import DIALECTS, build_query
from lda_stage.sql.derived import render_derivation
from lda_stage.sql.syntax import TABLE_ALIAS, Syntax
from tests import helpers
from tests.sql import postgres

SESSION_ZONE = "America/Los_Angeles"  # of no column
NUMERIC_EXPRESSIONS = """hour(berlin); weekday(berlin); isodow(naive); week(day); dayofyear(berlin); second(naive)
    month(berlin) + quarter(naive) + year(day) + hour(day); minute(kolkata); epoch(kolkata - berlin)
    epoch(naive) - epoch(day); date_diff('day', berlin, kolkata); date_diff('month', day, naive)
    date_diff('hour', naive, berlin); CAST(berlin AS DATE) - day; berlin > '2026-04-01 12:00'; naive < kolkata
    count / 4; count * 100000 * 100000; amount / count; count % 3; amount % 2; round(amount); round(amount / 3, 1)
    CAST(amount AS INTEGER); ln(abs(amount) + 1); log(abs(count) + 1); log2(abs(count) + 1); log(3, abs(amount) + 1)
    greatest(amount, count); coalesce(amount, -1); amount > 0; CAST(flag AS DOUBLE); length(name); strpos(name, 'b')
    pow(count, 2); "order.total" * 2; regexp_like(name, 'b+'); ends_with(name, 'b'); name ILIKE 'A%'"""
CATEGORICAL_EXPRESSIONS = """hour(berlin); lower(left(name, 1)) || '${x}'; concat(name, '''s'); strftime(berlin, '%m')
    CASE WHEN amount > 1 THEN 'high' ELSE name END; floor(amount / 4); count > 0; date(berlin)
    split_part(name, '-', 2)"""
SQL_TYPES = {"berlin": "timestamptz", "kolkata": "timestamptz"}


def make_events(n_rows=400):
    generator = np.random.default_rng(0)

    def make_column(values, data_type=None):
        return pa.array(values, data_type, mask=generator.random(n_rows) < 0.05)

    def make_timestamps(zone):  # from 2026-03-22 to 2026-04-11, across the start of summer time
        microseconds = generator.integers(1_774_137_600 * 10**6, 1_775_865_600 * 10**6, n_rows)
        return make_column(microseconds, pa.timestamp("us", zone))

    return pa.table(
        {
            "id": np.arange(n_rows),
            "label": np.arange(n_rows) % 2,
            "berlin": make_timestamps("Europe/Berlin"),
            "kolkata": make_timestamps("+05:30"),
            "naive": make_timestamps(None),
            "day": make_column(generator.integers(20_000, 20_500, n_rows, np.int32), pa.date32()),
            "count": make_column(generator.integers(-9, 9, n_rows, np.int16)),
            "amount": make_column(generator.choice([*np.arange(-9, 9) / 2, np.nan], n_rows)),
            "flag": make_column(generator.random(n_rows) < 0.5),
            "name": make_column(generator.choice(["a-b", "Abb", "c"], n_rows)),
            "order": pa.StructArray.from_arrays([make_column(generator.random(n_rows))], ["total"]),
        }
    )


def fit_derived_model():
    def name_expressions(prefix, expressions):
        expression_list = expressions.replace("\n", ";").replace("${", "$${").split(";")
        return {f"{prefix}{index}": sql for index, sql in enumerate(expression_list)}

    helpers.write_parquet(make_events())
    categorical_columns = name_expressions("c", CATEGORICAL_EXPRESSIONS)
    derived_expressions = name_expressions("x", NUMERIC_EXPRESSIONS) | categorical_columns
    helpers.run_job(
        input__derived=derived_expressions,
        input__categorical=list(categorical_columns),
        input__missing="mean",
        fit__shrinkage=0.1,
    )
    return lda_stage.load("out")


@pytest.fixture(params=["duckdb", pytest.param("postgres", marks=pytest.mark.slow)])
def engine(request):
    """The dialect, and a connection with the table `events`."""
    events = make_events()
    with duckdb.connect() if request.param == "duckdb" else postgres.start_server() as connection:
        if request.param == "duckdb":
            connection.from_arrow(events).create("events")
        else:
            postgres.load_table(connection, events, SQL_TYPES)
        connection.execute(f"SET TimeZone = '{SESSION_ZONE}'")
        yield request.param, connection


def test_query_agrees_with_the_job(engine):
    dialect, connection = engine
    model = fit_derived_model()
    events = make_events()
    expected = derive_table_columns(
        events.append_column("order.total", events["order"].flatten()[0]), model.derivations
    )
    for name, derivation in model.derivations.items():
        sql = render_derivation(Syntax(dialect), derivation)
        rows = connection.execute(f"SELECT {sql} FROM events AS {TABLE_ALIAS} ORDER BY id").fetchall()
        values = [value for (value,) in rows]
        if expected[name].type == pa.float64():
            atol = 1e-6 if "EPOCH" in derivation.sql else 0  # float64 resolves today's epoch to 2.4e-7 seconds
            np.testing.assert_allclose(np.array(values, float), expected[name], 1e-12, atol, err_msg=derivation.sql)
        else:
            assert values == expected[name].to_pylist(), derivation.sql

    query = f"SELECT ld1 FROM ({build_query(model, 'events', dialect, 'ld')}) AS result ORDER BY id"
    np.testing.assert_allclose(connection.execute(query).fetchall(), helpers.read_scores(), atol=1e-9)
    connection.execute("ALTER TABLE events ALTER berlin TYPE timestamp")
    with pytest.raises(Exception, match="'berlin' must be a timestamp with time zone"):
        connection.execute(query).fetchall()


def test_nan_is_missing_in_source_that_was_fitted_as_integer(engine):
    dialect, connection = engine
    helpers.write_parquet(helpers.make_iris_table(mass=np.arange(150) % 7))
    helpers.run_job(input__derived={"is_heavy": "mass > 4"}, input__categorical=["is_heavy"])
    sql = render_derivation(Syntax(dialect), lda_stage.load("out").derivations["is_heavy"])
    for mass, expected in ("NaN", None), ("4.25", True), ("4", False):
        source = f"(SELECT CAST('{mass}' AS DOUBLE PRECISION) AS mass) AS {TABLE_ALIAS}"
        assert connection.execute(f"SELECT {sql} FROM {source}").fetchall() == [(expected,)]


@pytest.mark.slow
def test_expressions_parse_in_every_dialect():
    for derivation in fit_derived_model().derivations.values():
        for dialect in DIALECTS:
            tree = sqlglot.condition(render_derivation(Syntax(dialect), derivation), dialect=dialect)
            assert tree.find(sqlglot.exp.Column)
