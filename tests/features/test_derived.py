"""`input.derived` in the job and in `Model.transform`."""

from datetime import UTC, date, datetime, timedelta

import dask.dataframe as dd
import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from sklearn.metrics import roc_auc_score

import lda_stage
from lda_stage.parquet.reader import ParquetReader
from tests import helpers

SETTINGS = {
    "input__derived": {"account_age": "epoch(purchase) - epoch(signup)", "purchase_hour": "hour(purchase)"},
    "input__features": ["amount", "account_age"],
    "input__categorical": ["purchase_hour"],
}


def make_purchases(n_rows=600, seed=0):
    """Return a table in which fraud follows the signup quickly. Neither timestamp alone predicts it."""
    generator = np.random.default_rng(seed)
    is_fraud = generator.random(n_rows) < 0.3
    signup = 1_767_225_600 + generator.integers(0, 300 * 86400, n_rows)
    purchase = signup + np.where(is_fraud, 1, 20) * generator.integers(1, 20_000, n_rows)
    return pa.table(
        {
            "id": np.arange(n_rows) + seed * n_rows,
            "label": is_fraud,
            "amount": generator.lognormal(size=n_rows),
            "signup": pa.array(signup, pa.timestamp("s", "Asia/Tokyo")),
            "purchase": pa.array(purchase, pa.timestamp("s", "Europe/Berlin")),
        }
    )


def add_expected_columns(rows):
    return pl.from_arrow(rows).with_columns(
        account_age=pl.col("purchase").dt.epoch("s") - pl.col("signup").dt.epoch("s"),
        purchase_hour=pl.col("purchase").dt.hour(),
    )


@pytest.mark.parametrize("basis", ["linear", "spline"])
def test_derived_column_scores_match_stored_column_scores(basis):
    rows = make_purchases()
    helpers.write_parquet(rows)
    helpers.run_job(**SETTINGS, fit__basis=basis, input__positive="true")
    helpers.write_parquet(add_expected_columns(rows).to_arrow(), "stored/part.parquet")
    stored_settings = SETTINGS | {"input__derived": None, "input__path": "stored", "output__path": "expected"}
    helpers.run_job(**stored_settings, fit__basis=basis, input__positive="true")

    np.testing.assert_allclose(helpers.read_scores(), helpers.read_scores("expected/current"), atol=1e-9)
    assert helpers.read_output().column_names == ["id", "label", "signup", "purchase", "ld1"]
    assert roc_auc_score(rows["label"], helpers.read_scores()[:, 0]) > 0.9


def test_saved_model_accepts_source_columns_in_every_named_input():
    rows = make_purchases(200)
    helpers.write_parquet(rows)
    helpers.run_job(**SETTINGS)
    lda_stage.save(lda_stage.load("out"), "saved")
    model = lda_stage.load("saved")
    expected = helpers.read_scores()
    in_utc = helpers.replace_column(rows, "purchase", rows["purchase"].cast(pa.timestamp("ns", "UTC")))
    json_records = [record | {"purchase": record["purchase"].isoformat()} for record in rows.to_pylist()]
    stale_columns = rows.append_column("account_age", pa.array(np.zeros(len(rows))))

    for x in (rows, in_utc, rows.to_pandas(), pl.from_arrow(rows), rows.to_pylist(), json_records, stale_columns):
        np.testing.assert_allclose(model.transform(x), expected, atol=1e-12)
    np.testing.assert_allclose(model.transform(pl.from_arrow(rows).lazy()).collect(), expected, atol=1e-12)
    np.testing.assert_allclose(model.transform(dd.from_pandas(rows.to_pandas(), 2)).compute(), expected, atol=1e-12)
    assert model.transform(rows[:0]).shape == (0, 1)
    lda_stage.transform(helpers.make_config(output__path="scored"), model="saved")
    np.testing.assert_array_equal(helpers.read_scores("scored/current"), expected)


def test_local_timestamps_are_rejected_for_a_source_with_a_zone():
    rows = make_purchases(200)
    model = helpers.fit_model(rows, **SETTINGS)
    local_rows = helpers.replace_column(rows, "purchase", rows["purchase"].cast(pa.timestamp("s")))
    with pytest.raises(lda_stage.DataError, match=r"'purchase'.*Europe/Berlin"):
        model.transform(local_rows)
    with pytest.raises(lda_stage.DataError, match="does not contain the feature 'signup'"):
        model.transform(rows.drop_columns("signup"))
    helpers.write_parquet(local_rows)
    helpers.assert_rejected(3, "'purchase'", "Europe/Berlin", command=lda_stage.transform)


def test_model_fitted_on_integer_source_accepts_floats():
    rows = make_purchases(200).append_column("count", pa.array(np.arange(200) % 5 + 1))
    model = helpers.fit_model(rows, input__derived={"ratio": "amount / count"}, input__features="ratio")
    np.testing.assert_allclose(model.transform({"amount": 5, "count": 2.5}), model.transform([[2.0]]))


def test_cache_depends_on_the_expression_but_not_on_its_format():
    for day in range(2):
        helpers.write_parquet(make_purchases(200, day), f"in/day=2026-01-0{day + 1}/part.parquet")

    def run_with_expression(sql, **settings):
        return helpers.run_job(input__derived={"x": sql}, input__features=["amount", "x"], **settings)

    first_result = run_with_expression("hour(purchase) + weekday(day)")
    assert run_with_expression("HOUR( purchase )+WEEKDAY(day)").model_id == first_result.model_id
    helpers.write_parquet(make_purchases(200, 2), "in/day=2026-01-03/part.parquet")
    run_with_expression("hour(purchase) + weekday(day)")
    incremental_scores = helpers.read_scores()
    run_with_expression("hour(purchase) + weekday(day)", output__path="fresh")
    np.testing.assert_allclose(incremental_scores, helpers.read_scores("fresh/current"), atol=1e-12)
    run_with_expression("hour(signup) + weekday(day)")
    assert not np.allclose(helpers.read_scores(), incremental_scores, atol=0.1)


def test_plan_tune_select_and_holdout_use_derived_columns():
    helpers.write_parquet(make_purchases())
    config = helpers.make_config(**SETTINGS, fit__select=1, fit__holdout={"share": 0.2})
    lda_stage.plan(config)
    lda_stage.tune(config)
    assert lda_stage.load(lda_stage.run(config).path).features == ["account_age"]


def test_rows_that_input_where_excludes_are_not_evaluated():
    rows = make_purchases(200).append_column("code", pa.array(["n/a", *map(str, range(199))]))
    helpers.write_parquet(rows)
    settings = {"input__derived": {"x": "CAST(code AS INTEGER)"}}
    helpers.assert_rejected(3, "input.derived.x", "part.parquet", "TRY_CAST", **settings)
    helpers.run_job(**settings, input__where="id > 0")
    assert len(helpers.read_output()) == 199


@pytest.mark.parametrize(
    ("derived", "exit_code", "message"),
    [
        ({"x": "amount +"}, 2, "input.derived.x is not a valid expression"),
        ({"x": "avg(amount)"}, 2, "'avg' is not allowed"),
        ({"x": "epoch(now())"}, 2, "'now' is not allowed"),
        ({"x": "1 + 1"}, 2, "is a constant"),
        ({"x": "amount * label"}, 2, "reads the label"),
        ({"x": "y + 1", "y": "amount"}, 2, "also derived"),
        ({"amount": "amount * 2"}, 2, "already a column"),
        ({"x": "amont * 2"}, 3, "has no column 'amont'"),
        ({"x": "hour(amount)"}, 2, "'amount' is double"),
        ({"x": "purchase - signup"}, 2, "epoch(x)"),
        ({"x": "hour(coalesce(purchase, signup))"}, 2, "mixes the time zones"),
        ({"x": "date_diff('century', signup, purchase)"}, 2, "expected one of year"),
    ],
)
def test_invalid_definition_is_rejected_before_rows_are_read(derived, exit_code, message, monkeypatch):
    helpers.write_parquet(make_purchases(50))
    monkeypatch.delattr(ParquetReader, "read_task")
    helpers.assert_rejected(exit_code, message, input__derived=derived)


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("hour(berlin)", 0),
        ("weekday(berlin)", 0),
        ("isodow(berlin)", 7),
        ("hour(kolkata) * 100 + minute(kolkata)", 500),
        ("epoch(kolkata - berlin)", 2 * 86400),
        ("date_diff('day', berlin, kolkata)", 2),
        ("date_diff('day', berlin, naive)", -1),
        ("date_diff('day', naive, berlin)", 1),
        ("date_diff('day', berlin, naive + INTERVAL 1 HOUR)", 0),
        ("date_diff('month', day, berlin)", 14),
        ("CAST(berlin AS DATE) - day", 422),
        ("berlin > '2026-03-29 00:15'", 1),
        ("berlin > '2026-03-29 00:15+00:00'", 0),
    ],
)
def test_date_functions_use_the_zone_of_their_column(sql, expected):
    instant = datetime(2026, 3, 28, 23, 30, tzinfo=UTC)  # Berlin changes to summer time 90 minutes later
    rows = helpers.make_iris_table(
        berlin=pa.array([instant] * 150, pa.timestamp("ms", "Europe/Berlin")),
        kolkata=pa.array([instant + timedelta(days=2)] * 150, pa.timestamp("ns", "+05:30")),
        naive=[instant.replace(tzinfo=None)] * 150,
        day=[date(2025, 1, 31)] * 150,
    )
    model = helpers.fit_model(rows, input__derived={"value": sql}, input__features=["value", "x0"])
    assert model.center[0] == pytest.approx(expected, abs=1e-9)
