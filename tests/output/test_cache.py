"""A run that uses cached or reused results produces the same output as a run with an empty cache."""

import os
import shutil
from pathlib import Path
from typing import ClassVar

import numpy as np
import polars as pl
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

import lda_stage
from lda_stage.cli.main import main
from lda_stage.dataset import tasks
from lda_stage.output import cache
from lda_stage.steps import runner
from tests.helpers import (
    fit_job,
    make_blobs,
    make_config,
    make_table,
    read_manifest,
    read_output,
    read_state,
    run_job,
    snapshot_files,
    write_day,
    write_parquet,
)


def count_executed_tasks(result):
    """Return the number of tasks of `result` that read their rows in pass 1 and in pass 2."""
    counts = read_manifest(result.path)["tasks"]
    return counts["accumulated"], counts["transformed"]


@pytest.fixture
def four_input_days():
    for day in range(1, 5):
        write_day(day)


@pytest.mark.parametrize(
    "extra_settings", [{}, {"fit__align": True}, {"fit__align": True, "fit__reference": "out/fitted"}]
)
def test_unchanged_input_writes_no_files(four_input_days, extra_settings):
    run_job(**extra_settings)
    write_day(5)
    first_result = run_job(**extra_settings)
    snapshot_before = snapshot_files()
    for repeated_result in (
        run_job(**extra_settings),
        fit_job(**extra_settings),
        lda_stage.transform(make_config(**extra_settings)),
        run_job(compute__workers=1, **extra_settings),
    ):
        assert (repeated_result.status, repeated_result.path) == ("up_to_date", first_result.path)
    assert snapshot_files() == snapshot_before


def test_new_day_or_sliding_window_reads_only_changed_tasks(four_input_days):
    assert count_executed_tasks(fit_job()) == (4, 0)
    write_day(5)
    assert count_executed_tasks(fit_job(input__where="day >= 2")) == (1, 0)
    cached_result = fit_job(input__where="day between 3 and 5")
    assert count_executed_tasks(cached_result) == (0, 0)
    assert cached_result.model_id == fit_job(input__where="day > 2", output__path="cold").model_id


@pytest.mark.parametrize("change", [{"fit__components": 1}, {"fit__shrinkage": "auto"}, {"fit__priors": "equal"}])
def test_changed_solver_setting_reads_no_rows_without_task_cache(change, monkeypatch):
    monkeypatch.setattr(runner, "_CACHE_BUDGET_BYTES", 0)
    for day in (1, 2):
        write_day(day, n_rows=61, n_features=40)
    fit_job()
    assert len(os.listdir("out/cache/statistics")) == 1
    assert count_executed_tasks(fit_job(**change)) == (0, 0)


def test_added_file_does_not_move_later_task_boundaries(monkeypatch):
    monkeypatch.setattr(tasks, "TASK_VALUE_COUNT", 80_000)
    for i in range(0, 200, 2):
        write_parquet(make_table(*make_blobs(9, seed=i)), f"in/part-{i:03}.parquet")
    assert count_executed_tasks(fit_job())[0] > 12
    write_parquet(make_table(*make_blobs(9, seed=1)), "in/part-007.parquet")
    assert count_executed_tasks(fit_job())[0] <= 2


def test_rewrite_with_restored_mtime_is_detected():
    x, y = make_blobs()
    write_parquet(make_table(x, y), compression="none", write_statistics=False, use_dictionary=False)
    first_result = fit_job()
    original_stat = os.stat("in/part.parquet")
    write_parquet(make_table(x[::-1] * 2, y), compression="none", write_statistics=False, use_dictionary=False)
    os.utime("in/part.parquet", ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert os.stat("in/part.parquet").st_size == original_stat.st_size
    assert fit_job().model_id != first_result.model_id


def test_unchanged_parts_are_hard_linked_under_new_names(four_input_days):
    first_result = run_job()
    write_day(5)
    second_result = lda_stage.transform(make_config())
    assert count_executed_tasks(second_result) == (0, 1)
    (old_part,), (new_part,) = (
        list(Path(result.path, "data/day=2").iterdir()) for result in (first_result, second_result)
    )
    assert old_part.samefile(new_part)
    assert old_part.name != new_part.name
    assert count_executed_tasks(lda_stage.transform(make_config(output__dtype="float32"))) == (0, 5)


def test_deleted_or_modified_part_is_rewritten(four_input_days):
    run_job()
    expected_rows = read_output()
    next(Path("out/current/data/day=1").iterdir()).unlink()
    part = next(Path("out/current/data/day=2").iterdir())
    part.write_bytes(bytes(part.stat().st_size))
    assert count_executed_tasks(run_job()) == (0, 2)
    assert read_output() == expected_rows


def test_force_ignores_cache(four_input_days):
    first_result = run_job()
    forced_result = lda_stage.run(make_config(), force=True)
    assert (forced_result.status, forced_result.model_id, count_executed_tasks(forced_result)) == (
        "published",
        first_result.model_id,
        (4, 4),
    )


def test_outputs_can_share_cache(four_input_days):
    fit_job(output__path="monday", output__cache="shared", input__where="day < 4")
    assert count_executed_tasks(fit_job(output__path="tuesday", output__cache="shared", input__where="day > 1")) == (
        1,
        0,
    )
    assert not Path("tuesday/cache").exists()


def test_cache_is_pruned_but_transform_retains_statistics(four_input_days, monkeypatch):
    monkeypatch.setattr(cache, "_MIN_UNUSED_BUDGET_BYTES", 0)
    for seed in range(12):
        write_day(1, seed=seed)
        run_job()
    assert len(os.listdir("out/cache/statistics")) == 3 * 5
    assert len(os.listdir("out/cache/receipts")) == 3 * 4
    snapshot_before = snapshot_files("out/cache/statistics")
    lda_stage.transform(make_config(input__where="day = 1"))
    assert snapshot_files("out/cache/statistics") == snapshot_before


SETTING_VALUES = {
    "fit__components": [None, 1],
    "fit__align": [False, True],
    "fit__shrinkage": [0, "auto"],
    "fit__pooling": ["by_size", "equal"],
    "fit__where": [None, "day != 2", "day = 0 or x0 > 0"],
    "fit__holdout": [None, {"share": 0.3, "by": "id"}, {"share": 0.5, "by": "id"}],
    "input__where": [None, "day < 3", "id % 5 > 0"],
    "input__features": ["x*", ["x2", "x0"]],
    "input__missing": ["error", "mean"],
    "input__weight": [None, "id"],
    "output__predict": [False, True],
    "output__keep": [None, "id"],
    "output__keep_runs": [3, 1],
}
CHECK_VALUES = {
    "checks__max_drift": [0.003, 0.1, None],
    "checks__max_incomplete": [0, None],
    "checks__min_accuracy": [0.9, None],
    "checks__min_partitions": [2, None],
    "checks__min_rows": [200, None],
}


class IncrementalRuns(RuleBasedStateMachine):
    observed_outcomes: ClassVar = set()

    def __init__(self):
        super().__init__()
        self.tables = {"parquet": {}, "delta": {}}
        for directory in ("in", "out", *self.tables):
            shutil.rmtree(directory, ignore_errors=True)
        write_day(0)
        self.settings = {}
        lda_stage.run(make_config())

    @rule(day=st.integers(1, 3), name=st.sampled_from("ab"), seed=st.integers(0, 2))
    def write_file(self, day, name, seed):
        write_day(day, seed=seed, name=name)

    @rule(day=st.integers(1, 3))
    def add_missing_value(self, day):
        x, y = make_blobs(30)
        x[0, 0] = np.nan
        write_parquet(make_table(x, y), f"in/day={day}/b.parquet")
        self.settings["input__missing"] = "skip"

    @rule(
        key=st.sampled_from(list(CHECK_VALUES)),
        choice=st.integers(0, 5),
        keep_within=st.sampled_from([0.01, 0.3, None]),
    )
    def change_check(self, key, choice, keep_within):
        self.settings |= {key: CHECK_VALUES[key][choice % len(CHECK_VALUES[key])], "fit__keep_within": keep_within}

    @rule(day=st.integers(1, 3), name=st.sampled_from("ab"))
    def delete_file(self, day, name):
        Path(f"in/day={day}/{name}.parquet").unlink(missing_ok=True)

    @rule(key=st.sampled_from(list(SETTING_VALUES)), choice=st.integers(0, 5))
    def change_setting(self, key, choice):
        self.settings[key] = SETTING_VALUES[key][choice % len(SETTING_VALUES[key])]

    @rule(offset=st.integers(0, 99), corruption=st.sampled_from(["flip", "truncate", "swap", "delete"]))
    def corrupt_cache(self, offset, corruption):
        cache_files = sorted(Path("out/cache").rglob("*.entry"), key=lambda path: path.stat().st_mtime_ns)
        for cache_file in cache_files[offset % 3 :: 3]:
            data = cache_file.read_bytes() or b"x"
            corrupt_data = data[: len(data) // 2] + b"\x55\xaa" + data[len(data) // 2 + 2 :]
            cache_file.write_bytes(
                {"flip": corrupt_data, "truncate": data[:offset]}.get(corruption, cache_files[0].read_bytes())
            )
        if corruption == "delete":
            shutil.rmtree("out/cache", ignore_errors=True)

    @precondition(lambda self: sum(not record["undone"] for record in read_state()["history"]) > 1)
    @rule()
    def roll_back(self):
        assert main(["rollback", "out"]) == 0

    @rule(commands=st.lists(st.sampled_from(["fit", "run", "transform"]), min_size=1, max_size=2))
    def execute_commands(self, commands):
        for command in commands:
            shutil.rmtree("cold", ignore_errors=True)
            model = {"model": "out/fitted"} if command == "transform" else {}
            state_before = read_state()
            settings = self.settings | {"output__path": "cold", "fit__reference": "out/fitted"}
            uncached_result = call_or_get_error(command, make_config(**settings), **model)
            cached_result = call_or_get_error(command, make_config(**self.settings))
            self.observed_outcomes.add(type(cached_result))
            if isinstance(uncached_result, lda_stage.StageError) or isinstance(cached_result, lda_stage.StageError):
                assert (
                    len(
                        {
                            str(error).partition("`lda-stage show`")[0].strip()
                            for error in (cached_result, uncached_result)
                        }
                    )
                    == 1
                )
                assert read_state() == state_before
                continue
            link = "fitted" if command == "fit" else "current"
            self.observed_outcomes.add((command, cached_result.model))
            assert cached_result.model_id == uncached_result.model_id == lda_stage.load(f"out/{link}").model_id
            if command != "fit":
                assert read_output().equals(read_output("cold/current"), check_metadata=True)
                assert cached_result.accuracy == uncached_result.accuracy
                assert (
                    Path("out/current/sample.parquet").read_bytes() == Path("cold/current/sample.parquet").read_bytes()
                )

    @rule(day=st.integers(1, 3), table_format=st.sampled_from(["parquet", "delta"]))
    def run_and_export_day(self, day, table_format):
        self.export_table(table_format, replace=False)
        write_day(day, name="a")
        self.settings |= {"input__where": f"day = {day}", "fit__where": None}
        self.execute_commands(["run"])
        self.export_table(table_format, replace=False)

    @rule(table_format=st.sampled_from(["parquet", "delta"]), replace=st.booleans())
    def export_table(self, table_format, replace):
        """Export the current run, and compare with `self.tables`, which has the expected model and rows by day."""
        snapshot_before = snapshot_files(table_format)
        previous_days = self.tables[table_format]
        model_id = read_manifest()["model_id"]
        rows_by_date = group_rows_by_day(pl.read_parquet("out/current/data"))
        replace_options = ["--replace"] if replace else []
        exit_code = main(["export", "out", table_format, "--format", table_format, *replace_options])
        self.observed_outcomes.add(("export", exit_code))
        if exit_code:
            assert (exit_code, replace, snapshot_files(table_format)) == (2, False, snapshot_before)
            return
        retained_days = (
            {} if replace else {day: partition for day, partition in previous_days.items() if day not in rows_by_date}
        )
        assert {model for model, _ in retained_days.values()} <= {model_id}
        self.tables[table_format] = retained_days | {day: (model_id, rows) for day, rows in rows_by_date.items()}
        names = ["day", "id", "ld1"]
        actual_rows = group_rows_by_day(
            pl.read_delta(table_format)
            if table_format == "delta"
            else scan_hive_table(table_format).select(names).collect()
        )
        assert actual_rows == {day: rows for day, (_, rows) in self.tables[table_format].items()}


def scan_hive_table(path):
    assert Path(path, "_SUCCESS").exists()
    return pl.scan_parquet(path, extra_columns="ignore", missing_columns="insert")


def group_rows_by_day(frame):
    return {day: sorted(rows.select("id", "ld1").rows()) for (day,), rows in frame.group_by("day")}


def call_or_get_error(command, *arguments, **options):
    try:
        return getattr(lda_stage, command)(*arguments, **options)
    except lda_stage.StageError as error:
        return error


@pytest.mark.slow
def test_random_history_matches_uncached_run():
    run_state_machine_as_test(
        IncrementalRuns, settings=settings(max_examples=20, stateful_step_count=40, phases=[Phase.generate])
    )
    assert IncrementalRuns.observed_outcomes >= {
        lda_stage.CheckError,
        ("run", "kept"),
        ("run", "new"),
        ("export", 0),
        ("export", 2),
    }
