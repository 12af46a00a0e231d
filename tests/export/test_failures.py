"""`save` and `export` with process termination, full disks, and concurrent writers and readers, locally and on S3."""

import errno
import io
import itertools
import json
import os
import re
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import unquote

import pyarrow.parquet as pq
import pytest

import lda_stage
from lda_stage.cli.main import main
from lda_stage.export import journal
from lda_stage.filesystem import error_translation, lease, parse_path
from lda_stage.filesystem import path as storage_path
from lda_stage.output.runs import MODEL_FILES
from tests.export.exported_table import assert_table_ids, get_day_ids
from tests.faults import (
    export_and_exit,
    intercept_calls,
    kill_at_request,
    kill_at_step,
    poll_concurrently,
    start_process,
)
from tests.helpers import fit_model, make_config, make_iris_table, run_job, snapshot_files, write_day


class LocalDestination:
    path = "target"
    stride = 1

    def kill_at_step(self, step, call, *arguments):
        return kill_at_step(step, *arguments, call=call)

    def reset(self, directory):
        shutil.rmtree(self.path, ignore_errors=True)
        if directory:
            shutil.copytree(directory, self.path)

    def list_files(self):
        return sorted(
            os.path.relpath(f"{parent}/{name}", self.path) for parent, _, names in os.walk(self.path) for name in names
        )

    def read(self, name):
        return Path(self.path, name).read_bytes()

    def get_file_version(self, name):
        return parse_path(f"{self.path}/{name}").stat()

    def get_local_path(self):
        return self.path


class S3Destination:
    """A destination that reads moto's backend directly, which is faster than HTTP and shows intermediate states."""

    # Each kill takes a second on S3, so only every third step is used. An odd stride covers both sides of requests.
    stride = 3

    def __init__(self, bucket):
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.s3.models import s3_backends

        self.bucket = bucket
        self.path = f"s3://{bucket.name}/target"
        self.backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        self.keys = self.backend.get_bucket(bucket.name).keys

    def kill_at_step(self, step, call, *arguments):
        return kill_at_request(self.bucket.server, step, *arguments, call=call)

    def reset(self, directory):
        for name in self.list_files():
            self.backend.delete_object(self.bucket.name, f"target/{name}")
        if not directory:
            return
        for file in filter(Path.is_file, Path(directory).rglob("*")):
            self.backend.put_object(self.bucket.name, f"target/{file.relative_to(directory)}", file.read_bytes())

    def list_files(self):
        with self.bucket.server.lock:
            return sorted(key.removeprefix("target/") for key in self.keys)

    def read(self, name):
        with self.bucket.server.lock:
            if f"target/{name}" not in self.keys:
                raise FileNotFoundError(name)
            return self.keys[f"target/{name}"].value

    def get_file_version(self, name):
        with self.bucket.server.lock:
            return self.keys.get(f"target/{name}")

    def get_local_path(self):
        shutil.rmtree("copy", ignore_errors=True)
        for name in self.list_files():
            Path("copy", name).parent.mkdir(parents=True, exist_ok=True)
            Path("copy", name).write_bytes(self.read(name))
        return "copy"


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.slow)])
def destination(request, monkeypatch):
    for module in (error_translation, storage_path):  # A new client for each call would dominate the test time.
        monkeypatch.setattr(module, "clear_clients", lambda: None)
    yield LocalDestination() if request.param == "disk" else S3Destination(request.getfixturevalue("bucket"))
    storage_path.CLIENTS.clear()


def fill_disk_at_each_write(prepare, run_command):
    """Yield after each failed `run_command`. In attempt n, every write from the nth on fails, but deletes succeed."""
    for step in itertools.count():
        prepare()
        write_counter = itertools.count()
        original = os.fsync

        def fsync_or_fail(descriptor, step=step, write_counter=write_counter, original=original):
            if os.path.isfile(descriptor) and os.fstat(descriptor).st_size and next(write_counter) >= step:
                raise OSError(errno.ENOSPC, "No space left on device")
            original(descriptor)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "fsync", fsync_or_fail)
            exit_code = run_command()
        if not exit_code:
            assert step > 3
            return
        assert exit_code == 5
        yield


@pytest.fixture
def models():
    """Return two models with equal class counts and means, so these statistics cannot identify a mix of their files."""
    old_model = fit_model(make_iris_table()[20:])
    new_model = fit_model(fit__pooling="equal")
    lda_stage.save(old_model, "old")
    return old_model, new_model


def assert_loads_one_of(path, *models):
    loaded_model = lda_stage.load(path)
    (model,) = (candidate for candidate in models if candidate.model_id == loaded_model.model_id)
    assert (loaded_model.scatter.within.diagonal() == model.scatter.within.diagonal()).all()
    return loaded_model.model_id


def try_save_model(model, path):
    try:
        return lda_stage.save(model, path) or 0
    except lda_stage.StageError as error:
        return error.exit_code


@pytest.mark.parametrize("initial_directory", [pytest.param("old", marks=pytest.mark.slow), None])
def test_killed_save_leaves_loadable_model(destination, models, initial_directory):
    loaded_model_ids = set()
    for step in itertools.count(0, destination.stride if initial_directory else 3):
        destination.reset(initial_directory)
        with poll_concurrently(lambda: initial_directory and assert_loads_one_of(destination.path, *models)):
            if not destination.kill_at_step(step, lda_stage.save, models[1], destination.path):
                break
        if initial_directory or "model.json" in destination.list_files():
            loaded_model_ids.add(assert_loads_one_of(destination.path, *models))
        if initial_directory and step % 5 == 0:  # Kill the retry too.
            destination.kill_at_step(step // 2, lda_stage.save, models[0], destination.path)
            assert_loads_one_of(destination.path, *models)
        lda_stage.save(models[1], destination.path)
        assert_loads_one_of(destination.path, models[1])
        assert destination.list_files() == sorted(MODEL_FILES)
    assert step > 14
    assert len(loaded_model_ids) == (2 if initial_directory else 1)


def test_save_on_full_disk_leaves_loadable_model(models):
    for _ in fill_disk_at_each_write(
        lambda: LocalDestination().reset("old"), lambda: try_save_model(models[1], "target")
    ):
        assert_loads_one_of("target", *models)
        assert try_save_model(models[1], "target") == 0
        assert LocalDestination().list_files() == sorted(MODEL_FILES)


def test_concurrent_saves_leave_loadable_model(destination, models):
    destination.reset("old")
    with (
        poll_concurrently(lambda: assert_loads_one_of(destination.path, *models)) as loaded_model_ids,
        ThreadPoolExecutor(2) as pool,
    ):
        exit_codes = list(pool.map(lambda model: [try_save_model(model, destination.path) for _ in range(8)], models))
    assert 0 in {*exit_codes[0], *exit_codes[1]} <= {0, 5}
    assert loaded_model_ids
    assert_loads_one_of(destination.path, *models)
    assert destination.list_files() == sorted(MODEL_FILES)


def test_save_between_reads_of_load_gives_consistent_model(models, monkeypatch):
    original_function = type(parse_path("old")).read
    for step in range(4):
        lda_stage.save(models[0], "target")
        read_counter = itertools.count(1)

        def read_after_save(file_path, step=step, read_counter=read_counter):
            if next(read_counter) == step:
                lda_stage.save(models[1], "target")
            return original_function(file_path)

        with monkeypatch.context() as patch:
            patch.setattr(type(parse_path("old")), "read", read_after_save)
            assert_loads_one_of("target", *models)


def run_export(*arguments):
    return main(["export", *arguments])


def assert_export_succeeds(*arguments):
    assert run_export(*arguments) == 0


@pytest.fixture(params=["parquet", "delta"])
def published_runs(request, one_task_per_row_group):
    """Publish two runs with different models and two parts a day, and export the first (days 1 and 2) to `old`.

    Return the table format, the second run (days 2 and 3), and by model id a run of day 4 and the expected row ids.
    """
    for day in (1, 2, 3, 4):
        write_day(day, row_group_size=60)
    first_run = run_job(input__where="day < 3", output__keep_runs=9)
    assert_export_succeeds(first_run.path, "old", "--format", request.param)
    second_run = run_job(input__where="day IN (2, 3)", output__keep_runs=9)
    day_4_runs = {
        result.model_id: lda_stage.transform(
            make_config(input__where="day = 4", output__keep_runs=9), model=result.path
        ).path
        for result in (first_run, second_run)
    }
    ids_by_model = {first_run.model_id: get_day_ids(1, 2), second_run.model_id: get_day_ids(2, 3)}
    return request.param, second_run, day_4_runs, ids_by_model


def read_committed_state(destination):
    """Return the model id and row ids that a reader observes, or None if `_SUCCESS` is absent or changed meanwhile."""
    try:
        marker_version = destination.get_file_version("_SUCCESS")
        names = destination.list_files()
        if commits := [name for name in names if name.startswith("_delta_log/") and name.endswith(".json")]:
            active_paths = set()
            for action in (json.loads(line) for name in commits for line in destination.read(name).splitlines()):
                for action_type in action.keys() & {"add", "remove"}:
                    active_paths ^= {unquote(action[action_type]["path"])}
        else:
            active_paths = [name for name in names if name.endswith(".parquet")]
        parts = [pq.ParquetFile(io.BytesIO(destination.read(name))).read() for name in active_paths]
    except FileNotFoundError:
        assert not commits
        assert destination.get_file_version("_SUCCESS") != marker_version or not marker_version
        return None
    if not commits and (not marker_version or destination.get_file_version("_SUCCESS") != marker_version):
        return None
    (model_id,) = {part.schema.metadata[b"lda_stage.model_id"].decode() for part in parts}
    return model_id, sorted(i for part in parts for i in part["id"].to_pylist())


@pytest.mark.parametrize("initial_directory", ["old", None])
@pytest.mark.slow
def test_killed_export_leaves_consistent_table(destination, published_runs, initial_directory):
    table_format, second_run, day_4_runs, ids_by_model = published_runs
    outcomes = set()
    recovered_states = set()
    for step in itertools.count(0, destination.stride if initial_directory else 3):
        destination.reset(initial_directory)
        with poll_concurrently(lambda: read_committed_state(destination)) as observed_states:
            if not destination.kill_at_step(
                step, export_and_exit, second_run.path, destination.path, "--replace", "--format", table_format
            ):
                break
        final_state = read_committed_state(destination)
        assert all(state in ids_by_model.items() for state in filter(None, [*observed_states, final_state]))
        journals = [
            destination.read(name).partition(b"writer")[0]
            for name in destination.list_files()
            if name == "_lda-stage-export"
        ]
        remaining_files = (re.sub(r"-[0-9a-f]{16,}\.", "", str(destination.list_files())), *journals)
        if remaining_files in recovered_states:
            continue  # Most kills leave the same files as the previous kill.
        recovered_states.add(remaining_files)
        if final_state:
            assert_table_ids(final_state[1], destination.get_local_path(), day_4_runs[final_state[0]], is_clean=False)

        # Export day 4, which the killed export did not write. The table must accept one of the two models.
        model_id = next(
            candidate_id
            for candidate_id, path in day_4_runs.items()
            if run_export(path, destination.path, "--format", table_format) == 0
        )
        ids = read_committed_state(destination)[1]
        assert ids == ids_by_model[model_id] + get_day_ids(4) or (ids == get_day_ids(4) and not initial_directory)
        assert_table_ids(ids, destination.get_local_path(), day_4_runs[model_id])
        n_parts = sum(name.endswith(".parquet") for name in destination.list_files())
        assert n_parts == len(ids) // 60 + 4 * bool(
            table_format == "delta" and initial_directory and model_id == second_run.model_id
        )
        outcomes.add(tuple(ids))
    assert step > 16
    assert len(outcomes) == 2


def test_export_on_full_disk_leaves_old_table(published_runs):
    _, second_run, day_4_runs, ids_by_model = published_runs
    first_model_id = next(iter(ids_by_model))
    for _ in fill_disk_at_each_write(
        lambda: LocalDestination().reset("old"), lambda: run_export(second_run.path, "target", "--replace")
    ):
        assert_table_ids(ids_by_model[first_model_id], "target", day_4_runs[first_model_id])
        assert {*LocalDestination().list_files()} == {str(path.relative_to("old")) for path in snapshot_files("old")}


def test_next_export_recovers_from_io_error(published_runs):
    _, second_run, _, ids_by_model = published_runs

    def raise_io_error():
        injected_faults.append(True)
        raise OSError(errno.EIO, "Input/output error")

    for step in itertools.count(0, 3):
        LocalDestination().reset("old")
        injected_faults = []
        with pytest.MonkeyPatch.context() as patch:
            intercept_calls(step, raise_io_error, patch.setattr, ("replace", "link", "fsync"))
            exit_code = run_export(second_run.path, "target", "--replace")
        assert (
            read_committed_state(LocalDestination()) in (None, *ids_by_model.items())
            if exit_code
            else read_committed_state(LocalDestination())[0] == second_run.model_id
        )
        assert exit_code in (0, 5)
        assert_export_succeeds(second_run.path, "target", "--replace")
        assert_table_ids(get_day_ids(2, 3), "target", second_run.path)
        if not injected_faults:
            break


@pytest.fixture
def short_lease_timeout(monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.1)
    monkeypatch.setattr(lease, "LEASE_TIMEOUT_SECONDS", 2.5)  # S3 timestamps have a resolution of one second.


@pytest.mark.parametrize("n_hosts", [1, 2])
def test_concurrent_export_exits_5(destination, published_runs, n_hosts, short_lease_timeout, monkeypatch):
    _, second_run, day_4_runs, _ = published_runs
    destination.reset("old")
    if n_hosts == 2:
        monkeypatch.setattr(lease, "_check_liveness_lock", lambda token: None)
    original_function = journal.Journal.write
    exit_codes = []
    first_call_lock = threading.Lock()

    def write_after_concurrent_export(*arguments):
        if first_call_lock.acquire(blocking=False):
            exit_codes.append(run_export(next(iter(day_4_runs.values())), destination.path))
        original_function(*arguments)

    monkeypatch.setattr(journal.Journal, "write", write_after_concurrent_export)
    assert (run_export(second_run.path, destination.path, "--replace"), exit_codes) == (0, [5])
    assert_table_ids(get_day_ids(2, 3), destination.get_local_path(), second_run.path)


@pytest.mark.slow
def test_four_concurrent_exports_leave_consistent_table(published_runs):
    _, second_run, day_4_runs, ids_by_model = published_runs
    for _ in range(3):
        LocalDestination().reset("old")
        paths = [os.path.abspath(run_path) for run_path in (second_run.path, *day_4_runs.values(), second_run.path)]
        children = [start_process(export_and_exit, path, os.path.abspath("target"), "--replace") for path in paths]
        exit_codes = {child.join() or child.exitcode for child in children}
        assert 0 in exit_codes <= {0, 5}
        assert read_committed_state(LocalDestination()) in [
            *ids_by_model.items(),
            *((model_id, get_day_ids(4)) for model_id in day_4_runs),
        ]


def test_lease_from_other_host_expires(destination, models, short_lease_timeout):
    destination.reset("old")
    parse_path(f"{destination.path}/.lda-stage-{'0' * 32}.claim").touch()
    lda_stage.save(models[1], destination.path)
    assert destination.list_files() == sorted(MODEL_FILES)


@pytest.mark.parametrize("delayed_suffix", [".parquet", "_lda-stage-export"])
def test_export_with_expired_lease_removes_marker_only_after_a_late_part(published_runs, monkeypatch, delayed_suffix):
    table_format, second_run, day_4_runs, ids_by_model = published_runs
    LocalDestination().reset("old")
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 1)
    monkeypatch.setattr(lease, "LEASE_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(lease, "_check_liveness_lock", lambda token: None)
    first_model_id = next(iter(ids_by_model))
    first_call_lock = threading.Lock()
    original_function = os.replace

    def replace_after_delay(source, target):
        if target.endswith(delayed_suffix) and os.path.getsize(source) and first_call_lock.acquire(blocking=False):
            content = Path(source).read_bytes()
            assert_export_succeeds(day_4_runs[first_model_id], "target")
            time.sleep(0.1)
            Path(target).parent.mkdir(exist_ok=True)
            Path(source).write_bytes(content)  # This simulates a delayed request.
        original_function(source, target)

    monkeypatch.setattr(os, "replace", replace_after_delay)
    assert run_export(second_run.path, "target", "--replace") == 5
    assert read_committed_state(LocalDestination()) == (
        None if (table_format, delayed_suffix) == ("parquet", ".parquet") else (first_model_id, get_day_ids(1, 2, 4))
    )
    run_export(day_4_runs[second_run.model_id], "target")
    assert len(os.listdir("target/day=4")) == 2  # A stale journal must not delete the other export's parts.
    assert_export_succeeds(second_run.path, "target", "--replace")
    assert_table_ids(get_day_ids(2, 3), "target", second_run.path)
