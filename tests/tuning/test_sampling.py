"""The samples of `init` and the folds of `tune` must represent the whole input."""

import numpy as np
import pyarrow as pa
import pytest
import yaml

import lda_stage
from lda_stage import api
from lda_stage.init import roles
from lda_stage.sklearn import FisherLDA
from lda_stage.steps.accumulate import StatisticsPass
from tests.helpers import assert_rejected, make_blobs, make_config, make_table, run_job, write_parquet

CATEGORY_ONLY = {"input__features": None, "input__categorical": "category"}


def make_discrete_table(row_count, value_count, make_columns):
    """Return rows whose label depends on one of `value_count` codes, from which `make_columns` derives features."""
    generator = np.random.default_rng(0)
    codes = generator.integers(value_count, size=row_count)
    labels = np.where(generator.random(row_count) < 0.9, codes % 3, generator.integers(3, size=row_count))
    return pa.table({"label": labels} | make_columns(codes))


def make_category(codes):
    return {"category": [f"value {code}" for code in codes]}


def make_indicators(codes):
    return {f"x{code}": codes == code for code in range(codes.max())}


def make_attributes(codes):
    attributes = np.random.default_rng(1).normal(size=(codes.max(), codes.max() + 1))
    return {f"x{index}": values[codes] for index, values in enumerate(attributes)}


@pytest.mark.parametrize(
    ("row_count", "value_count", "make_columns", "settings"),
    [
        (900, 12, make_category, CATEGORY_ONLY),
        (900, 90, make_category, CATEGORY_ONLY),
        (900, 2, make_category, CATEGORY_ONLY),
        (900, 12, make_indicators, {}),
        (900, 12, make_attributes, {}),
    ],
)
def test_tune_distributes_few_distinct_rows_over_folds(row_count, value_count, make_columns, settings):
    write_parquet(make_discrete_table(row_count, value_count, make_columns))
    tuning_result = lda_stage.tune(make_config(**settings), shrinkage=0)
    assert (tuning_result.folds, tuning_result.folds_by) == (5, "row position")
    assert tuning_result.highest.accuracy == pytest.approx(run_job(**settings).accuracy["fitted"], abs=0.03)


def test_folds_by_position_are_cached(monkeypatch):
    write_parquet(make_discrete_table(900, 12, make_category))
    expected = lda_stage.tune(make_config(**CATEGORY_ONLY), shrinkage=0)
    monkeypatch.setattr(StatisticsPass, "process_task", None)
    assert lda_stage.tune(make_config(**CATEGORY_ONLY), shrinkage=0) == expected


def test_tune_ignores_feature_absent_from_training_folds():
    x, y = make_blobs(600)
    x += 2 * np.random.default_rng(1).normal(size=x.shape)
    site = np.arange(600) % 2
    write_parquet(
        make_table(x, y, site=site, x4=np.where(site == 0, np.random.default_rng(2).normal(size=600), np.nan))
    )
    tuning_result = lda_stage.tune(make_config(input__missing="mean"), leave_out="site", shrinkage=0, components=2)
    first_site_accuracy = FisherLDA().fit(x[site == 1], y[site == 1]).score(x[site == 0], y[site == 0])
    second_site_accuracy = run_job(input__missing="mean", fit__where="site = 0").accuracy["held_out"]
    assert tuning_result.best.accuracy == pytest.approx((first_site_accuracy + second_site_accuracy) / 2)

    write_parquet(make_table(x, y, x4=np.full(600, np.nan)))
    assert_rejected(3, "No fitted row has a value of 'x4'", command=lda_stage.tune, input__missing="mean")


def test_holdout_by_values_of_single_category_is_rejected():
    write_parquet(make_discrete_table(900, 12, make_category).append_column("id", [np.arange(900)]))
    assert_rejected(2, "fit.holdout.by", "'category'", fit__holdout={"share": 0.2}, **CATEGORY_ONLY)
    assert run_job(fit__holdout={"share": 0.2, "by": "id"}, **CATEGORY_ONLY).accuracy["held_out"] > 0.85


@pytest.mark.parametrize("make_columns", [make_category, make_indicators, make_attributes])
def test_init_writes_no_holdout_by_values_for_few_distinct_rows(make_columns):
    write_parquet(make_discrete_table(900, 12, make_columns))
    generated_config = yaml.safe_load(api.init("in", "label"))
    assert generated_config["fit"]["holdout"] is None
    assert lda_stage.run(generated_config).accuracy["fitted"] > 0.85


def test_init_sample_has_every_class_and_populated_column(monkeypatch):
    monkeypatch.setattr(roles, "_MAX_SAMPLED_TASKS", 2)
    for day in range(6):
        x, y = make_blobs(200, seed=day)
        if day == 2:
            y[-3:] = 7
        columns = {
            "risk": pa.array(x[:, 0] ** 2, mask=np.full(200, day != 3)),
            "channel": pa.array(["web", "shop"] * 100, mask=np.full(200, day != 4)),
            "empty": pa.nulls(200, pa.float64()),
        }
        write_parquet(make_table(x, y, **columns), f"in/day={day}/part.parquet")
    document = api.init("in", "label")
    generated_config = yaml.safe_load(document)["input"]
    assert "a sample of 1,000 rows, with 4 classes" in document
    assert (generated_config["features"], generated_config["categorical"]) == (
        ["x0", "x1", "x2", "x3", "risk"],
        ["channel"],
    )
    assert "empty: it has no values" in document


def test_init_reads_sampled_tasks_to_their_last_row(monkeypatch):
    monkeypatch.setattr(roles, "_MAX_SAMPLED_VALUES", 1000)
    monkeypatch.setattr("lda_stage.init.profile.get_batch_row_count", lambda column_count: 100)
    x, y = make_blobs(900)
    write_parquet(make_table(x, y, risk=pa.array(x[:, 0] ** 2, mask=np.arange(900) < 800)).sort_by("label"))
    document = api.init("in", "label")
    assert "all rows, with 3 classes" in document
    assert "risk" in yaml.safe_load(document)["input"]["features"]
