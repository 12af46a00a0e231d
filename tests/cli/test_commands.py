"""The command line: output streams, exit codes, imports and `plan`."""

import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import lda_stage
from lda_stage import api
from lda_stage.cli.main import main
from lda_stage.fitting import MAX_ROW_SPACE_FEATURES
from tests.helpers import (
    CLI_COMMAND,
    assert_rejected,
    fit_job,
    make_blobs,
    make_config,
    make_iris_table,
    make_table,
    measure_peak_memory,
    read_manifest,
    read_output,
    replace_column,
    run_cli,
    run_job,
    snapshot_files,
    write_config,
    write_day,
    write_parquet,
)

LARGE_SHAPES = [(400_000, 32, 10), (20_000, 600, 1000)]  # (n_rows, n_features, n_classes)


def test_json_goes_to_stdout_and_timestamped_log_to_stderr(capsys):
    write_parquet(make_iris_table())
    arguments = ["run", write_config(), "--json", "--set", "fit.components=1"]
    completed_process = run_cli(*arguments)
    result = json.loads(completed_process.stdout)
    assert (completed_process.returncode, result["status"], completed_process.stdout.count("\n")) == (0, "published", 1)
    assert Path(result["path"]) == Path("out/current").resolve()
    assert main(arguments) == 0
    assert json.loads(capsys.readouterr().out) == result | {"status": "up_to_date"}
    assert all(re.match(r"\d{4}-\d\d-\d\dT", line) for line in completed_process.stderr.splitlines())
    assert read_output().column_names == ["id", "label", "ld1"]


def test_terminal_shows_progress_bars():
    write_parquet(make_iris_table())
    master_fd, slave_fd = pty.openpty()
    with subprocess.Popen(
        [*CLI_COMMAND, "run", write_config()], stderr=slave_fd, env=os.environ | {"TERM": "xterm"}
    ) as child:
        os.close(slave_fd)
        terminal_output = b""
        while b"Published" not in terminal_output:
            terminal_output += os.read(master_fd, 4096)
    os.close(master_fd)
    assert child.returncode == 0
    assert b"\x1b[" in terminal_output
    assert b"100%" in terminal_output


@pytest.mark.parametrize(
    ("override", "exit_code", "cause"),
    [
        ("input.path=nowhere", 3, "nowhere"),
        ("input.label=lable", 3, "'label'"),
        ("input.path=truncated.parquet", 3, "truncated.parquet"),
        ("input.path=nan.parquet", 3, "'x1'"),
        ("input.where=label = 1", 3, "one class"),
        ("fit.componnets=1", 2, "'components'"),
        ("checks.min_rows=151", 4, "150"),
    ],
)
def test_invalid_input_leaves_previous_output_unchanged(override, exit_code, cause, capsys):
    write_parquet(make_iris_table())
    write_parquet(replace_column(make_iris_table(), "x1", [np.nan] * 150), "nan.parquet")
    Path("truncated.parquet").write_bytes(Path("nan.parquet").read_bytes()[:999])
    run_job()
    snapshot_before = snapshot_files("out/runs"), Path("out/state.json").read_bytes()
    assert main(["run", write_config(), "--json", "--set", override]) == exit_code
    stdout, stderr = capsys.readouterr()
    failure = json.loads(stdout)
    assert failure == {"status": "failed", "exit": exit_code, "error": failure["error"]}
    assert cause in failure["error"]
    assert cause in stderr
    assert "Traceback" not in stderr
    assert (snapshot_files("out/runs"), Path("out/state.json").read_bytes()) == snapshot_before


def test_unexpected_exception_prints_traceback(monkeypatch, capsys):
    write_parquet(make_iris_table())
    monkeypatch.setattr(api, "plan_job", lambda *_: 1 / 0)
    assert main(["run", write_config()]) == 1
    assert "Traceback" in capsys.readouterr().err


def get_imported_modules(*arguments):
    completed_process = subprocess.run([sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True)
    return completed_process.returncode, {
        line.rpartition("|")[2].strip().split(".")[0] for line in completed_process.stderr.splitlines()
    }


def test_run_that_reuses_small_model_does_not_import_scipy():
    for day in (1, 2):
        write_day(day)
        exit_code, modules = get_imported_modules(
            "-m", "lda_stage", "run", write_config(fit__align=True, fit__keep_within=1)
        )
        assert (exit_code, "scipy" in modules) == (0, day == 1)


@pytest.mark.parametrize(("arguments", "exit_code"), [(["--help"], 0), (["run", "job.yaml"], 2), (["frobnicate"], 2)])
def test_help_and_config_errors_import_no_heavy_library(arguments, exit_code):
    write_config(input__where="x > avg(x)")
    actual_exit_code, modules = get_imported_modules("-m", "lda_stage", *arguments)
    assert actual_exit_code == exit_code
    assert "lda_stage" in modules
    assert not modules & {"dask", "pyarrow", "polars", "numpy"}


def test_run_and_load_import_only_required_libraries():
    write_parquet(make_iris_table())
    exit_code, modules = get_imported_modules("-m", "lda_stage", "run", write_config())
    assert (exit_code, modules & {"distributed", "sklearn", "scipy", "polars", "dask"}) == (0, {"dask", "scipy"})
    exit_code, modules = get_imported_modules("-c", "import lda_stage; lda_stage.load('out').predict([[1, 2, 3, 4]])")
    assert (exit_code, modules & {"dask", "sklearn", "scipy"}) == (0, set())


def test_control_characters_are_escaped_in_errors(capsys):
    write_parquet(make_iris_table(), "in/part.parquet")
    Path("in/\x1b[2Jgone.parquet").write_text("junk")
    assert main(["run", write_config()]) == 3
    assert r"\x1b[2Jgone" in capsys.readouterr().err


def test_plan_writes_nothing_and_reports_cached_tasks(capsys):
    for day in (1, 2, 3):
        write_day(day)
    plan = lda_stage.plan(make_config())
    assert (plan.files, plan.rows, plan.features, plan.tasks, plan.cached_tasks, plan.classes) == (
        3,
        360,
        4,
        3,
        0,
        None,
    )
    assert not Path("out").exists()
    fit_job()
    assert (lda_stage.plan(make_config()).cached_tasks, lda_stage.plan(make_config()).classes) == (3, 3)
    write_day(4)
    snapshot_before = snapshot_files()
    assert main(["plan", write_config()]) == 0
    assert "3 of the 4 tasks" in capsys.readouterr().out
    assert snapshot_files() == snapshot_before


@pytest.mark.parametrize(
    "shape", [(150, 4, 3), *(pytest.param(shape, marks=pytest.mark.slow) for shape in LARGE_SHAPES)]
)
def test_plan_predicts_peak_memory_and_output_size(shape):
    write_parquet(make_table(*make_blobs(*shape)), row_group_size=max(shape[0] // 2, 1))
    settings = {"fit__components": 2, "compute__workers": 2}
    plan = lda_stage.plan(make_config(**settings))
    exit_code, _, peak_bytes = measure_peak_memory("run", write_config(**settings))
    assert exit_code == 0
    assert peak_bytes <= plan.peak_memory <= 2 * peak_bytes
    assert sum(part["bytes"] for part in read_manifest()["parts"]) == pytest.approx(
        plan.output_bytes, rel=0.3, abs=2000
    )


def test_job_above_memory_limit_is_rejected_with_required_memory():
    write_parquet(make_iris_table())
    assert re.search(r"requires \d+ MiB", assert_rejected(2, "50 MiB", compute__memory="50MiB"))
    write_parquet(make_table(*make_blobs(6000, 300, 3000)))
    assert_rejected(2, "3,000 classes", compute__memory="1GiB", fit__pooling="equal")


@pytest.mark.parametrize("exceeded_limit", ["features", "classes"])
@pytest.mark.slow
def test_input_above_size_limit_is_rejected_in_bounded_memory(exceeded_limit):
    if exceeded_limit == "features":
        n_features = MAX_ROW_SPACE_FEATURES + 1
        vectors = pa.FixedSizeListArray.from_arrays(np.ones(2 * n_features), n_features)
        write_parquet(pa.table({"label": [0, 1], "x": vectors}))
    else:
        write_parquet(make_table(np.ones((3_000_000, 2), "float32"), np.arange(3_000_000)))
    exit_code, message, peak_bytes = measure_peak_memory("run", write_config())  # This times out after two minutes.
    assert exit_code == 3
    assert "limit" in message
    assert peak_bytes < 400 << 20
