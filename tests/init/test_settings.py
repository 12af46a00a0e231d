"""The positive class, checks, basis, derived features and feature patterns that `init` writes."""

import datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import yaml

import lda_stage
from lda_stage import api
from lda_stage.features import basis_estimation
from lda_stage.init import template
from lda_stage.steps.accumulate import StatisticsPass
from tests.helpers import make_blobs, make_table, write_parquet

DAY_SECONDS = 86_400
START_SECONDS = 1_767_225_600  # 2026-01-01


def generate_config():
    document = api.init("in", "label")
    Path("job.yaml").write_text(document)
    return yaml.safe_load(document)


def make_timestamps(seconds):
    return pa.array(START_SECONDS + seconds, pa.timestamp("s"))


def make_fraud_table(row_count=2000):
    """Return rows of which most frauds are purchases one second after the sign-up."""
    generator = np.random.default_rng(0)
    is_fraud = generator.random(row_count) < 0.1
    signup = generator.integers(200 * DAY_SECONDS, size=row_count)
    is_immediate = is_fraud & (generator.random(row_count) < 0.6)
    age = np.where(is_immediate, 1, generator.integers(60, 100 * DAY_SECONDS, row_count))
    columns = {"signup": make_timestamps(signup), "order": make_timestamps(signup + age)}
    return pa.table(
        columns | {"amount": generator.gamma(3, size=row_count), "label": np.where(is_fraud, "fraud", "ok")}
    )


@pytest.mark.parametrize(
    "labels",
    [
        (True, False),
        (3, 1),
        (0.5, 2.0),
        ("no: #", "yes"),
        ("null", "x"),
        (datetime.date(2026, 1, 2), datetime.date(2026, 1, 1)),
    ],
)
def test_rarer_of_two_classes_is_positive(labels):
    y = (np.arange(100) % 4 > 0).astype(int)
    write_parquet(pa.table({"x": np.random.default_rng(0).normal(size=100) + y, "label": [labels[code] for code in y]}))
    assert "checks" not in generate_config()
    model = lda_stage.load(lda_stage.run("job.yaml").path)
    assert model.labels[model.positive_index].as_py() == labels[0]


def test_partitions_are_validated_and_three_classes_have_no_positive():
    for day in range(2):
        write_parquet(make_table(*make_blobs(60, seed=day)), f"in/day={day}/part.parquet")
    config = generate_config()
    assert (config["checks"], "positive" in config["input"]) == ({"validate_partitions": True}, False)


@pytest.mark.parametrize(
    ("expected_basis", "compute_labels"),
    [
        ("linear", lambda x, noise: x[:, 0] + noise > 0),
        ("linear", lambda x, noise: noise > 0),
        ("spline", lambda x, noise: np.abs(x[:, 0]) + 0.2 * noise > 0.7),
        ("rbf", lambda x, noise: x[:, 0] * x[:, 1] > 0),
    ],
)
def test_best_basis_is_written_and_uninformative_timestamp_is_excluded(expected_basis, compute_labels):
    generator = np.random.default_rng(0)
    x = generator.normal(size=(900, 3))
    labels = compute_labels(x, generator.normal(size=900))
    write_parquet(make_table(x, labels, time=make_timestamps(generator.integers(365 * DAY_SECONDS, size=900))))
    config = generate_config()
    assert (config["fit"]["basis"], "derived" in config["input"]) == (expected_basis, False)


def test_accuracy_selects_basis_if_rare_class_makes_metric_noisy():
    generator = np.random.default_rng(0)
    x = generator.normal(size=(2400, 2))
    labels = np.where(np.arange(2400) < 15, 2, (x[:, 0] > 0) & (x[:, 0] < 2))
    write_parquet(make_table(x, labels))
    assert generate_config()["fit"]["basis"] != "linear"


@pytest.mark.parametrize("variant", ["timestamps", "strings", "no other features"])
def test_difference_of_timestamps_is_derived(variant):
    rows = make_fraud_table()
    if variant == "strings":
        rows = rows.cast(rows.schema.set(0, pa.field("signup", pa.string())).set(1, pa.field("order", pa.string())))
    write_parquet(rows.drop_columns("amount") if variant == "no other features" else rows)
    assert list(generate_config()["input"]["derived"]) == ["order_minus_signup"]
    assert lda_stage.run("job.yaml").metrics["fitted"]["roc_auc"] > 0.74


@pytest.mark.parametrize(
    ("day_count", "expected_parts"), [(365, ["hour", "weekday", "month"]), (150, ["hour", "weekday"])]
)
def test_parts_of_timestamp_are_derived_if_sample_covers_their_cycle(day_count, expected_parts):
    generator = np.random.default_rng(0)
    seconds = generator.integers(day_count * DAY_SECONDS, size=2500)
    days = seconds // DAY_SECONDS
    effects = 1.0 * (seconds % DAY_SECONDS < DAY_SECONDS / 3) + (days % 7 < 2) + (days < 59)
    labels = effects + 0.5 * generator.normal(size=2500) > 0.9
    write_parquet(pa.table({"x": generator.normal(size=2500), 'a "b"': make_timestamps(seconds), "label": labels}))
    assert generate_config()["input"]["categorical"] == [f"a__b__{part}" for part in expected_parts]
    assert lda_stage.run("job.yaml").accuracy["held_out"] > 0.7


def test_large_table_skips_trial_pass_unless_sample_has_problem(monkeypatch):
    monkeypatch.setattr(basis_estimation, "_MAX_SAMPLE_ROWS", 600)
    x, y = make_blobs(3000)
    write_parquet(make_table(x, y))
    with monkeypatch.context() as patch:
        patch.setattr(StatisticsPass, "process_task", None)
        assert generate_config()["fit"]["holdout"] == {"share": 0.2, "by": "id"}
    for name, values in {"leak": [f"class {code}" for code in y], "outlier": np.append(x[1:, 0] ** 2, 1e200)}.items():
        write_parquet(make_table(x, y, **{name: values}))
        config = generate_config()["input"]
        assert (config["features"], config["categorical"]) == (["x0", "x1", "x2", "x3"], [])


def test_many_columns_are_selected_by_patterns(monkeypatch):
    monkeypatch.setattr(template, "_MAX_LISTED_FEATURES", 3)
    x, y = make_blobs(100)
    fields = [
        {"a": a_value, "b": b_value} for a_value, b_value in np.random.default_rng(1).normal(size=(100, 2)).tolist()
    ]
    write_parquet(make_table(x, y, x_constant=np.ones(100), x_id=np.arange(100), s=fields))
    config = generate_config()["input"]
    assert (config["features"], config["exclude"]) == (["x*", "s.*"], ["x_constant", "x_id"])
    assert lda_stage.load(lda_stage.run("job.yaml").path).features == ["x0", "x1", "x2", "x3", "s.a", "s.b"]
