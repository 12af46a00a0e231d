"""checks.validate_partitions and checks.max_unseen, through the commands."""

import shlex
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import lda_stage
from lda_stage.cli.main import main
from lda_stage.steps.profiling import Profiler
from tests import helpers
from tests.helpers import LOOPBACK, make_blobs, make_table, read_manifest, replace_column, write_parquet

make_config = partial(helpers.make_config, checks__validate_partitions=True)
assert_rejected = partial(helpers.assert_rejected, 4, checks__validate_partitions=True)
DERIVED_SETTINGS = {"input__derived": {"square": "x1 * x1"}, "input__features": ["x0", "square"]}


def make_day(day, scale=1, row_count=300):
    x, y = make_blobs(row_count, seed=day)
    x[:, 1] *= scale
    return make_table(x, y)


def write_days(days, scale=1, row_count=300, directory="in"):
    for day in days:
        write_parquet(make_day(day, scale, row_count), f"{directory}/day={day}/part.parquet")


def read_statuses(path="out/current"):
    return {result["partition"]: result["status"] for result in read_manifest(path)["validation"]["partitions"]}


def read_rejected_names():
    return [name for name, status in read_statuses("out/rejected").items() if status == "rejected"]


@pytest.mark.parametrize("command", [lda_stage.run, lda_stage.fit])
def test_new_corrupt_partition_is_rejected_with_its_measurements(command):
    write_days(range(5))
    command(make_config())
    write_days([5])
    published_result = command(make_config())
    assert read_statuses("out/fitted") == {"day=5": "passed"}
    write_days([6], scale=10)
    assert_rejected("checks.validate_partitions", "'day=6'", "the standard deviation of 'x1'", command=command)
    record = read_manifest("out/rejected")["validation"]
    (result,) = record["partitions"]
    figures = {deviation["statistic"]: deviation for deviation in result["deviations"]}["standard_deviation"]
    assert (record["baseline"], result["sample_size"], figures["column"]) == ("accepted", 300, "x1")
    assert figures["value"] == pytest.approx(make_day(6, scale=10)["x1"].to_numpy().std(), rel=0.02)
    assert read_manifest("out/fitted")["run"] == Path(published_result.path).name


def test_partition_is_named_when_an_earlier_check_also_fails():
    write_days(range(5))
    lda_stage.run(make_config())
    write_days([5], scale=-1000)
    assert_rejected("checks.max_drift failed", "'day=5'", checks__max_drift=0.01)


def test_enabling_the_check_validates_an_up_to_date_output_without_rewriting_it():
    write_days(range(6))
    unchecked_result = helpers.run_job()
    checked_result = lda_stage.run(make_config())
    assert (checked_result.status, checked_result.model_id) == ("published", unchecked_result.model_id)
    assert read_manifest()["tasks"] == {"total": 6, "accumulated": 0, "transformed": 0}
    assert lda_stage.run(make_config()).status == "up_to_date"
    write_days([2], scale=10)
    helpers.run_job()
    assert_rejected("'day=2'")
    assert read_rejected_names() == ["day=2"]


def test_measurements_are_independent_of_cache_and_sampling_pass(monkeypatch):
    monkeypatch.setattr("lda_stage.dataset.tasks.TASK_VALUE_COUNT", 60_000)
    write_days(range(4), row_count=6000)
    for name in "ab":  # a partition of two tasks
        write_parquet(make_day(ord(name), 10, 5000), f"in/day=4/{name}.parquet", row_group_size=700)
    settings = {"input__where": "id % 7 != 0 OR day = 0"}

    def read_figures(command=lda_stage.run, **other_settings):
        assert_rejected("'day=4'", command=command, **settings, **other_settings)
        assert read_manifest("out/rejected")["tasks"]["total"] == 6
        return read_manifest("out/rejected")["validation"]

    expected = read_figures()
    assert read_figures() == expected
    for entry in Path("out/cache/profiles").iterdir():
        entry.write_bytes(b"corrupt")
    assert read_figures() == expected
    shutil.rmtree("out/cache/profiles")
    assert read_figures(command=lda_stage.fit) == expected
    assert read_figures(command=partial(lda_stage.run, force=True), fit__where="day < 2") == expected


@pytest.mark.parametrize(
    "settings", [{}, {"fit__where": "day < 3"}, {"fit__select": 2}, {"fit__basis": "spline"}, DERIVED_SETTINGS]
)
def test_run_reads_no_task_only_for_validation(monkeypatch, settings):
    monkeypatch.setattr(Profiler, "read_sample", lambda *_: pytest.fail("a task was read only to be sampled"))
    write_days(range(5))
    lda_stage.run(make_config(**settings))
    write_days([5])
    lda_stage.run(make_config(**settings))
    assert read_statuses() == {"day=5": "passed"}


def test_suggested_option_accepts_a_partition_permanently():
    write_days(range(5))
    lda_stage.run(make_config())
    write_days([5], scale=10)
    suggestion = assert_rejected("run once with ").split("run once with ")[1].split(". Nothing")[0]
    config_path = helpers.write_config(checks__validate_partitions=True)
    assert main(["run", config_path, *shlex.split(suggestion)]) == 0
    assert read_statuses() == {"day=5": "overridden"}
    write_days([6], scale=10)
    lda_stage.run(make_config(), force=True)
    assert read_statuses() == {"day=6": "passed"}


def test_rejected_partitions_never_become_the_baseline():
    write_days(range(5))
    lda_stage.run(make_config())
    write_days(range(10, 20), scale=10)
    assert_rejected("Also rejected: 'day=13'")
    assert len(read_rejected_names()) == 10
    assert_rejected(input__where="day >= 10")  # the window has no accepted partition left
    assert len(read_rejected_names()) == 10
    lda_stage.run(make_config(input__where="day >= 10", checks__accept_partitions="day=1?"))


def test_transform_compares_unlabelled_partitions_with_the_saved_baseline():
    write_days(range(5), directory="train")
    lda_stage.fit(make_config(input__path="train", output__path="fit"))
    lda_stage.save(lda_stage.load("fit"), "saved")
    transform = partial(lda_stage.transform, model="saved")
    write_parquet(make_day(7, row_count=40).drop_columns("label"))  # not partitioned, so its size is not compared
    transform(make_config())
    assert (read_manifest()["validation"]["baseline"], read_statuses()) == ("model", {".": "passed"})
    assert transform(make_config()).status == "up_to_date"
    write_parquet(make_day(7, scale=10).drop_columns("label"))
    assert_rejected("'x1'", command=transform)


def test_transform_is_validated_once_the_model_has_a_baseline(caplog):
    write_days(range(5), directory="train")
    write_days([7], scale=10)
    helpers.fit_job(input__path="train")
    lda_stage.transform(make_config())
    assert "The model has no baseline" in caplog.text
    lda_stage.fit(make_config(input__path="train"))
    assert_rejected("'day=7'", command=lda_stage.transform)


def test_reused_model_stores_current_baseline():
    write_days(range(5))
    lda_stage.run(make_config(fit__keep_within=0.5))
    write_days([5])
    assert lda_stage.run(make_config(fit__keep_within=0.5)).model == "kept"
    assert lda_stage.load("out").partition_baseline.partition_count == 6


def test_partitions_are_validated_from_minimum_partition_count(caplog):
    write_days(range(3))
    write_days([3], scale=10)
    lda_stage.run(make_config())
    assert "it requires 5 partitions, and the input has 4" in caplog.text
    write_days([4])
    assert_rejected("'day=3'")
    assert read_rejected_names() == ["day=3"]


def test_empty_partition_is_rejected_unless_emptied_by_filter():
    write_days(range(5))
    write_parquet(replace_column(make_day(5, row_count=3), "id", [-1] * 3), "in/day=5/part.parquet")
    lda_stage.run(make_config(input__where="id >= 0"))
    write_parquet(make_day(6)[:0], "in/day=6/part.parquet")
    assert_rejected("'day=6', the row count is 0 (baseline: 300 to 300)", input__where="id >= 0")


def test_partitions_that_differ_only_in_the_label_are_validated_together():
    for day in range(6):
        rows = make_day(day, scale=10 if day == 5 else 1)
        for label in range(3):
            class_rows = rows.filter(pa.array(rows["label"].to_numpy() == label)).drop_columns("label")
            write_parquet(class_rows, f"in/label={label}/day={day}/part.parquet")
    assert_rejected("'day=5'")
    assert read_statuses("out/rejected") == {f"day={day}": "passed" for day in range(5)} | {"day=5": "rejected"}


def test_validation_applies_row_weights():
    def write_weighted_day(day, corrupt_weight):
        rows = pa.concat_tables([make_day(day), make_day(day, scale=10)])
        weights = np.repeat([2.0, corrupt_weight], 300)
        write_parquet(rows.append_column("w", pa.array(weights)), f"in/day={day}/part.parquet")

    for day in range(5):
        write_weighted_day(day, 0)
    lda_stage.run(make_config(input__weight="w"))
    write_weighted_day(5, 2)
    assert_rejected("'day=5'", input__weight="w")


def test_wide_vector_is_validated_in_a_bounded_number_of_elements():
    for day in range(5):
        x, y = make_blobs(40, 2100, seed=day)
        vectors = pa.FixedSizeListArray.from_arrays((x * (10 if day == 4 else 1)).astype(np.float32).ravel(), 2100)
        write_parquet(pa.table({"label": y, "x": vectors}), f"in/day={day}/part.parquet")
    assert_rejected("'day=4'", "'x[", command=lda_stage.fit, fit__shrinkage=0.5)
    lda_stage.fit(make_config(fit__shrinkage=0.5, input__where="day < 5", checks__accept_partitions="day=4"))
    assert len(lda_stage.load("out").partition_baseline.layout.numeric_names) == 1024
    assert not Path("out/cache/profiles").exists()  # the row-space solver stores no rows


def test_derived_column_is_validated():
    write_days(range(5))
    write_days([5], scale=10)
    assert_rejected("'day=5'", "'square'", **DERIVED_SETTINGS)
    lda_stage.run(make_config(**DERIVED_SETTINGS | {"input__derived": {"square": "x2 * x2"}}))


def test_hidden_time_partitions_of_an_iceberg_table_are_validated():
    from pyiceberg.transforms import DayTransform

    from tests.tables.writers import Iceberg

    days = [make_day(day, scale=10 if day == 5 else 1) for day in range(6)]
    times = np.datetime64("2026-12-01T06", "us") + np.arange(6).repeat(300) * np.timedelta64(1, "D")
    table = Iceberg(pa.concat_tables(days).append_column("at", pa.array(times)), [("at", DayTransform())])
    assert_rejected("'at=2026-12-06 00:00:00", **table.settings)


@pytest.mark.slow
def test_cluster_and_thread_executors_return_equal_measurements():
    from distributed import Client, LocalCluster

    write_days(range(5))
    lda_stage.run(make_config(output__path="threads"))
    with LocalCluster(n_workers=1, threads_per_worker=2, **LOOPBACK) as cluster, Client(cluster) as client:
        lda_stage.run(make_config(), client=client)
    assert read_manifest()["validation"] == read_manifest("threads/current")["validation"]


def write_categories(path, categories, **extra_columns):
    write_parquet(make_table(*make_blobs(len(categories)), c=categories, **extra_columns), path)


def test_unseen_categories_fail_by_default_from_100_rows():
    write_categories("train/part.parquet", ["a", "b"] * 100)
    helpers.fit_job(input__path="train", input__categorical="c")
    write_categories("in/part.parquet", ["A"] * 99)
    lda_stage.transform(helpers.make_config())
    write_categories("in/part.parquet", ["A", "a"] * 50)
    lda_stage.transform(helpers.make_config())
    assert read_manifest()["unseen_fractions"] == {"c": {"scored": 0.5, "fitted": 0}}
    helpers.assert_rejected(4, "checks.max_unseen", "0.5 in 'c'", command=lda_stage.transform, checks__max_unseen=0.4)
    write_categories("in/part.parquet", ["A"] * 100)
    helpers.assert_rejected(4, "checks.max_unseen", "1 in 'c' (0 in the fitted rows)", command=lda_stage.transform)
    assert lda_stage.transform(helpers.make_config(checks__max_unseen=1)).status == "published"


def test_column_without_values_in_the_fit_passes_both_checks_with_any_values():
    for day in range(5):
        write_categories(f"train/day={day}/part.parquet", pa.nulls(200, pa.string()))
    lda_stage.fit(make_config(input__path="train", input__categorical="c"))
    write_categories("in/day=5/part.parquet", [1, 2] * 100)
    lda_stage.transform(make_config())
    assert (read_manifest()["unseen_fractions"], read_statuses()) == ({}, {"day=5": "passed"})


@pytest.mark.parametrize("settings", [{}, {"fit__basis": "spline"}])
def test_unseen_fraction_is_weighted_and_relative_to_the_fitted_rows(settings):
    categories = ["a", "b"] * 20 + [f"rare{index}" for index in range(160)]
    write_categories("in/part.parquet", categories, w=[12.0] * 40 + [1.0] * 160)
    settings = settings | {"input__categorical": "c", "input__max_categories": 3, "input__weight": "w"}
    helpers.run_job(checks__max_unseen=0, **settings)
    assert read_manifest()["unseen_fractions"] == {"c": pytest.approx({"scored": 0.25, "fitted": 0.25})}
