"""After signals, full disks, concurrent runs and changing input, a reader always observes one complete run."""

import errno
import itertools
import json
import os
import random
import resource
import shutil
import signal
import subprocess
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import lda_stage
from lda_stage.features import batches
from lda_stage.filesystem import parse_path
from lda_stage.output.directory import lock_output
from lda_stage.parquet import column_groups
from lda_stage.steps import fit
from lda_stage.steps.transform import TransformPass
from tests import faults
from tests.faults import intercept_calls, kill_at_step
from tests.helpers import (
    CLI_COMMAND,
    assert_rejected,
    make_config,
    make_iris_table,
    read_manifest,
    read_output,
    read_state,
    replace_column,
    run_job,
    snapshot_files,
    write_config,
    write_day,
    write_parquet,
)


def assert_output_complete():
    """Assert that the runs that `out/current` and state.json refer to are complete and match their models."""
    source = pq.read_table("in").sort_by("id")
    for run_path in {Path("out/current").resolve(), Path("out/runs", read_state()["current"]).resolve()}:
        data = read_output(run_path).sort_by("id")
        model = lda_stage.load(run_path)
        assert len(data) == read_manifest(run_path)["rows"]["written"] == model.scatter.counts.sum()
        assert data.schema.metadata[b"lda_stage.model_id"].decode() == model.model_id
        np.testing.assert_allclose(data["ld1"], model.transform(source[: len(data)])[:, 0], atol=1e-12)


def assert_no_orphan_files():
    assert set(os.listdir("out/runs")) == {record["run"] for record in read_state()["history"]}
    assert sorted(os.listdir("out")) == [".lda-stage", "cache", "current", "fitted", "runs", "state.json"]


def restore_output():
    shutil.rmtree("out")
    shutil.copytree("saved", "out", symlinks=True)


@pytest.fixture
def incremental_run():
    """Publish day 1, copy the output to `saved` and add day 2. Return the next run's config and its model id."""
    write_day(1)
    run_job()
    shutil.copytree("out", "saved", symlinks=True)
    write_day(2)
    return make_config(output__keep_runs=1, compute__workers=1), run_job(output__path="cold").model_id


@pytest.mark.parametrize("stride", [13, pytest.param(1, marks=pytest.mark.slow)])
def test_kill_at_each_file_system_call_leaves_complete_output(incremental_run, stride):
    config, model_id = incremental_run
    for step in itertools.count(0, stride):
        restore_output()
        if not kill_at_step(step, config):
            break
        assert_output_complete()
        assert lda_stage.run(config).model_id == model_id
        assert_output_complete()
        assert_no_orphan_files()
    assert step > 100


@pytest.mark.slow
def test_kill_during_first_run_is_recoverable():
    write_day(1)
    for step in range(0, 60, 3):
        shutil.rmtree("out", ignore_errors=True)
        assert kill_at_step(step, make_config())
        run_job()
        assert_output_complete()


def start_cli_run(config_path):
    """Start `lda-stage run` in a subprocess, and return it once it has logged its first step."""
    child = subprocess.Popen([*CLI_COMMAND, "run", config_path], stderr=subprocess.PIPE, text=True)
    assert "footers" in child.stderr.readline()
    return child


@pytest.mark.slow
def test_kill_at_random_times_leaves_complete_output(incremental_run):
    for day in range(3, 9):
        write_day(day)
    model_id = run_job(output__path="cold").model_id
    config_path = write_config(output__keep_runs=1)
    for _ in range(2):  # The first iteration may include the start of the fork server.
        restore_output()
        start_time = time.perf_counter()
        faults.start_process(faults.run_in_directory, os.getcwd(), config_path).join()
    duration = time.perf_counter() - start_time
    generator = random.Random(0)
    statuses = set()
    for _ in range(40):
        restore_output()
        child = faults.start_process(faults.run_in_directory, os.getcwd(), config_path)
        time.sleep(generator.uniform(0, duration))
        child.kill()
        child.join()
        assert_output_complete()
        result = lda_stage.run(config_path)
        assert result.model_id == model_id
        assert_no_orphan_files()
        statuses.add(result.status)
    assert "published" in statuses


def test_interrupted_run_resumes_from_cached_task_results(monkeypatch):
    for day in range(1, 6):
        write_day(day)
    original_function = TransformPass.process_task
    call_counter = itertools.count(1)

    def fail_fourth_task(*arguments):
        if next(call_counter) == 4:
            raise lda_stage.RetryError("gone")
        return original_function(*arguments)

    monkeypatch.setattr(TransformPass, "process_task", fail_fourth_task)
    assert_rejected(5, "gone", compute__workers=1)
    run_job()
    assert read_manifest()["tasks"] == {"total": 5, "accumulated": 0, "transformed": 2}
    assert_output_complete()
    assert_no_orphan_files()


@pytest.mark.parametrize(
    ("signal_number", "exit_code"), [(signal.SIGTERM, 5), pytest.param(signal.SIGINT, 130, marks=pytest.mark.slow)]
)
def test_signal_stops_run_without_publishing(signal_number, exit_code):
    write_day(1)
    run_job()
    state_before = read_state()
    for day in range(2, 150):
        shutil.copytree("in/day=1", f"in/day={day}")
    # The children of a background job inherit an ignored SIGINT.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with start_cli_run(write_config()) as child:
        signal.signal(signal.SIGINT, previous_handler)
        child.send_signal(signal_number)
        assert "Traceback" not in child.stderr.read()
    assert child.returncode == exit_code
    assert read_state() == state_before
    assert run_job().rows["written"] == 149 * 120


@pytest.mark.parametrize(
    ("error_number", "exit_code"), [(errno.ENOSPC, 5), pytest.param(errno.EROFS, 2, marks=pytest.mark.slow)]
)
def test_disk_error_at_each_write_leaves_complete_output(incremental_run, error_number, exit_code):
    config, model_id = incremental_run

    def raise_os_error():
        injected_faults.append(True)
        raise OSError(error_number, os.strerror(error_number))

    exit_codes = set()
    for step in itertools.count(0, 2):
        restore_output()
        state_before = read_state()
        injected_faults = []
        with pytest.MonkeyPatch.context() as patch:
            intercept_calls(step, raise_os_error, patch.setattr, ("replace", "symlink", "fsync"))
            try:
                assert lda_stage.run(config).model_id == model_id  # The fault came after the commit.
            except lda_stage.StageError as error:
                exit_codes.add(error.exit_code)
                assert read_state() == state_before
        assert_output_complete()
        if not injected_faults:
            break
    assert exit_codes == {exit_code}


def test_file_size_limit_exits_5_without_publishing(incremental_run):

    write_day(3, n_rows=20_000)
    snapshot_before = snapshot_files("out/runs")
    limit_file_size = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (100_000, 100_000))
    completed_process = subprocess.run(
        [*CLI_COMMAND, "run", write_config()], capture_output=True, text=True, preexec_fn=limit_file_size
    )
    assert completed_process.returncode == 5
    assert "Traceback" not in completed_process.stderr
    assert "disk is full" in completed_process.stderr
    assert snapshot_files("out/runs") == snapshot_before


FILE_CHANGES = {
    "other values": lambda: write_day(2, seed=9),
    "fewer rows": lambda: write_day(2, 7),
    "other columns": lambda: write_parquet(make_iris_table().rename_columns(list("abcdef")), "in/day=2/part.parquet"),
    "missing values": lambda: write_parquet(
        replace_column(make_iris_table(), "x0", [np.nan] * 150), "in/day=2/part.parquet"
    ),
    "deleted": lambda: shutil.rmtree("in/day=2"),
}


@pytest.mark.parametrize("modify_file", FILE_CHANGES.values(), ids=FILE_CHANGES)
@pytest.mark.parametrize("phase", ["between passes", "during read"])
def test_file_modified_during_run_exits_5(incremental_run, modify_file, phase, monkeypatch, each_decoder):
    module, attribute_name = (fit, "solve_fit_statistics") if phase == "between passes" else (batches, "FeatureMatrix")
    original_function = getattr(module, attribute_name)
    state_before = read_state()
    with monkeypatch.context() as patch:
        patch.setattr(module, attribute_name, lambda *arguments: (modify_file(), original_function(*arguments))[1])
        assert_rejected(5, "day=2", "changed")
    assert read_state() == state_before
    write_day(2, seed=5)
    assert run_job().model_id == run_job(output__path="cold").model_id


def test_locked_output_exits_5(incremental_run):
    with lock_output(parse_path("out")):
        assert_rejected(5, "Another run")
    assert run_job().status == "published"


@pytest.mark.slow
def test_concurrent_runs_publish_once():
    for day in range(1, 30):
        write_day(day)
    command = [*CLI_COMMAND, "run", write_config(), "--json"]
    children = [subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) for _ in range(4)]
    outputs = [child.communicate()[0] for child in children]
    assert {child.returncode for child in children} <= {0, 5}
    assert [json.loads(line)["status"] for line in outputs if line].count("published") == 1
    assert_output_complete()
    assert_no_orphan_files()


def test_full_temporary_directory_is_named_in_error(monkeypatch):
    def raise_os_error(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_parquet(make_iris_table())
    monkeypatch.setattr(column_groups, "COLUMN_GROUP_BYTES", 0)
    monkeypatch.setattr(column_groups.pa.ipc, "new_stream", raise_os_error)
    assert_rejected(5, "disk is full", "TMPDIR")


@pytest.mark.parametrize("is_disk_full", [False, True])
def test_part_is_synced_in_background_before_task_result_is_cached(monkeypatch, is_disk_full):
    write_parquet(make_iris_table())
    original_function = os.fsync
    sync_calls = []

    def record_fsync(descriptor):
        if "/part-" in os.path.realpath(f"/dev/fd/{descriptor}"):
            sync_calls.append((threading.current_thread() in task_threads, list(Path("out/cache").glob("receipts/*"))))
            if is_disk_full:
                raise OSError(errno.ENOSPC, "No space left on device")
        original_function(descriptor)

    task_threads = set()
    matrix_class = batches.FeatureMatrix
    monkeypatch.setattr(
        batches,
        "FeatureMatrix",
        lambda *arguments: (task_threads.add(threading.current_thread()), matrix_class(*arguments))[1],
    )
    monkeypatch.setattr(os, "fsync", record_fsync)
    if is_disk_full:
        assert_rejected(5, "No space")
    else:
        run_job()
    assert sync_calls == [(False, [])]
    assert len(list(Path("out/cache").glob("receipts/*"))) == Path("out/current").exists() == (not is_disk_full)
