"""`lda-stage init` generates a config that runs unedited."""

import datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import yaml

import lda_stage
from lda_stage.cli.main import main
from lda_stage.init import roles
from tests.features.business import make_business_table
from tests.helpers import (
    load_dataset,
    make_blobs,
    make_iris_table,
    make_table,
    read_output,
    replace_column,
    write_files,
    write_parquet,
)


@pytest.fixture
def run_init(capsys):
    """Return a function that generates a config, asserts that it scores every row, and returns it as YAML and dict."""

    def generate_and_run_config(path="in", label="label"):
        assert main(["init", path, "--label", label]) == 0
        document = capsys.readouterr().out
        Path("job.yaml").write_text(document)
        config = yaml.safe_load(document)
        assert read_output(lda_stage.run("job.yaml").path)[f"{config['output']['prefix']}1"].null_count == 0
        return document, config

    return generate_and_run_config


def get_exclusion_reason(document, name):
    (line,) = [line for line in document.splitlines() if line.startswith(f"  #   {name}: ")]
    return line


def test_columns_of_business_table_are_assigned_expected_roles(run_init):
    row_indices = np.arange(600)
    generator = np.random.default_rng(0)
    rows = replace_column(make_business_table(), "x3", pa.array(generator.normal(size=600), mask=row_indices < 150))
    excluded_columns = {
        "email": ([f"user{i}@example.org" for i in row_indices], "600 distinct values"),
        "basket": ([[1.0] * (1 + i % 4) for i in row_indices], "a ragged list, of 1 to 4 elements"),
        "tags": ([["a"]] * 600, "neither numeric nor categorical"),
        "seen": ([datetime.date(2026, 1, 1 + i % 28) for i in row_indices], "a date"),
        "year": ([2026] * 600, "constant"),
        "country": (["DE"] * 600, "constant"),
        "nothing": (pa.nulls(600, pa.float64()), "no values"),
        "photo": ([b"\xff\xd8" + bytes([i % 3]) for i in row_indices], "binary"),
        "amount": ([f"{i / 7:.2f}" for i in row_indices], "numbers stored as strings"),
        "label_name": ([f"class {y}" for y in rows["label"].to_pylist()], "leaks the label"),
        "target": (rows["label"], "leaks the label"),
        "sub_label": ([f"{y}{i % 3}" for i, y in enumerate(rows["label"].to_pylist())], "leaks the label"),
        "rownames": (row_indices + 1, "an id"),
        "customer_number": (generator.permutation(600) + 10**6, "an id"),
        "millis": (10**12 + 1000 * row_indices + row_indices % 7, "increases with every row"),
        "user_id": (generator.integers(0, 200, 600), "an id"),
        "day_text": ([f"2026-01-{1 + i % 28:02}" for i in row_indices], "a date"),
        "huge": (1e200 * generator.normal(size=600), "overflow"),
    }
    for name, (values, _) in excluded_columns.items():
        rows = rows.append_column(name, values if isinstance(values, pa.ChunkedArray) else [values])
    rows = rows.append_column(
        "w", [[{"wind": wind_speed, "sky": "ab"[wind_speed > 0]} for wind_speed in generator.normal(size=600).tolist()]]
    )
    rows = rows.append_column("opted_in", [[True if i % 7 < 3 else None for i in row_indices]])
    rows = rows.append_column("room_number", [generator.integers(1, 9, 600)])
    write_parquet(rows[:300], "in/day=1/part.parquet")
    write_parquet(rows[300:].append_column("late", [np.ones(300)]), "in/day=2/part.parquet")
    document, config = run_init()
    assert config["input"]["features"] == ["x0", "x1", "x2", "x3", "plan", "room_number", "w.wind"]
    assert config["input"]["categorical"] == ["city", "opted_in", "w.sky"]
    assert "- x3  # 25.0% null" in document and "- city  # 6 values, " in document
    assert (config["input"]["missing"], config["fit"]["holdout"]) == ("mean", {"share": 0.2, "by": "user_id"})
    assert config["fit"]["components"] is None
    other_reasons = {"id": "an id", "day": "a partition key", "late": "missing from some files"}
    for name, expected_reason in (
        {name: expected_reason for name, (_, expected_reason) in excluded_columns.items()} | other_reasons
    ).items():
        assert expected_reason in get_exclusion_reason(document, name)

    write_parquet(rows[:300].append_column("brand_new", [np.ones(300)]), "in/day=3/part.parquet")
    assert lda_stage.run("job.yaml").rows["written"] == 900


def test_special_characters_in_names_round_trip(run_init):
    rows = make_iris_table(
        userId=np.arange(150), valid=np.arange(150) % 7, ld1=[[]] * 150, **{"no: #x\n_id": np.arange(150)}
    )
    rows = replace_column(rows, "x0", [None, *load_dataset()[0][1:, 0]])
    write_parquet(
        rows.rename_columns({"label": "${the} label", "x1": "*", "x2": "null", "x3": "a\n: [b]"}),
        "my data/part.parquet",
    )
    assert run_init("my data", "${the} label")[1]["output"]["prefix"] == "ld_"
    assert lda_stage.load("build/lda").features == ["x0", "*", "null", "a\n: [b]", "valid"]
    assert main(["init", "my data", "--label", "the label"]) == 3


def test_many_classes_retain_all_components_and_complete_table_uses_missing_error(run_init):
    write_parquet(make_table(*make_blobs(1000, 45, 40)).drop_columns("id"))
    config = run_init()[1]
    assert (config["input"]["missing"], config["fit"]["holdout"]) == ("error", {"share": 0.2})
    assert lda_stage.load("build/lda").n_components == 39


def test_missing_value_outside_sample_does_not_fail_run(run_init, monkeypatch, one_task_per_row_group):
    monkeypatch.setattr(roles, "_MAX_SAMPLED_TASKS", 2)
    x, y = make_blobs(900)
    x[400, 0] = np.nan
    write_parquet(make_table(x, y), row_group_size=100)
    assert "a sample of" in run_init()[0]


def test_sample_of_one_class_selects_all_features(run_init, monkeypatch, one_task_per_row_group):
    monkeypatch.setattr(roles, "_MAX_SAMPLED_TASKS", 2)
    rows = make_iris_table()
    write_files(rows[:25], rows[50:], rows[25:50])
    assert run_init()[1]["input"]["features"] == ["x0", "x1", "x2", "x3"]


@pytest.mark.parametrize(
    "columns",
    [
        {"x": [0.0, 1, 3, 5], "label": [0, 0, 1, 1]},
        {"x": np.arange(200) % 5 == 0, "label": np.arange(200) % 10 < 3},
        {"x": list("abcab") * 20, "label": np.arange(100) % 7 < 3},
        {"x": list("abcd") * 50, "label": np.arange(200) % 2},
        {"x": list(make_blobs(12, 30)[0]), "label": make_blobs(12)[1]},
        {"x": make_blobs()[0][:, 0], "held_out": ["yes"] * 300, "label": make_blobs()[1]},
    ],
    ids=["four rows", "one bool", "one string", "label leakage", "fewer rows than features", "reserved name"],
)
def test_config_runs_on_any_table_that_can_be_fitted(run_init, columns):
    write_parquet(pa.table({"note": [["passthrough"]] * len(columns["x"])} | columns))
    config = run_init()[1]
    assert "x" in config["input"]["features"] + config["input"]["categorical"]


def test_table_without_features_is_rejected_with_reasons(capsys):
    write_parquet(make_iris_table().select(["id", "label"]))
    assert main(["init", "in", "--label", "label"]) == 3
    assert "id: it looks like an id" in capsys.readouterr().err
