"""Jobs on real `distributed` clusters that listen on loopback."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import distributed
import psutil
import pytest

import lda_stage
from lda_stage import api
from lda_stage.executor import TaskContext, cluster, distributed_compat
from lda_stage.steps import runner
from tests.helpers import (
    CLI_COMMAND,
    LOOPBACK,
    assert_rejected,
    make_config,
    read_manifest,
    read_output,
    run_cli,
    run_job,
    write_config,
    write_day,
)

SHORT_TIMEOUT_ENVIRONMENT = os.environ | {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "2s"}


@pytest.fixture(scope="module")
def client():
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **LOOPBACK) as local_cluster,
        distributed.Client(local_cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def expected_output():
    for day in range(1, 13):
        write_day(day, n_rows=400, n_features=40)
    return run_job(output__path="threads").model_id, read_output("threads/current")


def assert_matches_threaded_run(expected_output):
    assert (read_manifest()["model_id"], read_output()) == expected_output
    assert len(list(Path("out/current/data").rglob("*.*"))) == 12


def test_scheduler_address_and_client_give_identical_output(client, expected_output):
    run_job(compute__scheduler=client.scheduler.address)
    assert_matches_threaded_run(expected_output)
    lda_stage.run(make_config(), client=client, force=True)
    assert_matches_threaded_run(expected_output)
    assert client.status == "running"


def get_process_state():
    """Return the process state that a job could modify: the mmap threshold, BLAS threads and the environment."""
    import ctypes

    from threadpoolctl import threadpool_info

    class MallocInfo(ctypes.Structure):
        _fields_ = [("before", ctypes.c_int * 3), ("mapped_blocks", ctypes.c_int), ("after", ctypes.c_int * 6)]

    libc = ctypes.CDLL(None)
    libc.mallinfo.restype = MallocInfo
    initial_block_count = libc.mallinfo().mapped_blocks
    blocks = [bytearray(30 << 20) for _ in range(8)]
    thread_counts = [pool["num_threads"] for pool in threadpool_info() if "numpy" in pool["filepath"]]
    return libc.mallinfo().mapped_blocks - initial_block_count >= len(blocks) // 2, thread_counts, dict(os.environ)


@pytest.mark.skipif(sys.platform != "linux", reason="mallinfo requires glibc")
def test_job_does_not_modify_state_of_external_cluster(client, expected_output):
    def get_job_topics():
        return {topic for topic in client.get_events() if topic.startswith(("accumulate", "transform", "footers"))}

    state_before = client.run(get_process_state)
    assert all(is_mapped for is_mapped, _, _ in state_before.values())
    lda_stage.run(make_config(), client=client)
    assert client.run(get_process_state) == state_before
    assert not get_job_topics()


def test_running_task_detects_cancellation(client):
    """`is_task_cancelled` reads undocumented state of the Dask worker, so this test fails if that state changes."""

    def wait_for_cancellation(directory):
        Path(directory, f"began-{distributed_compat.is_task_cancelled(distributed.get_worker())}").touch()
        while not distributed_compat.is_task_cancelled(distributed.get_worker()):
            time.sleep(0.01)
        Path(directory, "stopped").touch()

    def wait_for_file(name):
        return any(os.path.exists(name) or time.sleep(0.01) for _ in range(3000))

    future = client.submit(wait_for_cancellation, os.getcwd())
    assert wait_for_file("began-False")
    future.release()
    assert wait_for_file("stopped")


def test_processes_give_identical_output_and_listen_only_on_loopback(expected_output):
    config_path = write_config(compute__scheduler="processes", compute__workers=2)
    addresses = set()
    with subprocess.Popen([*CLI_COMMAND, "run", config_path], stderr=subprocess.PIPE, text=True) as child:
        assert "footers" in child.stderr.readline()
        driver = psutil.Process(child.pid)
        for process in (driver, *driver.children(recursive=True)):
            addresses |= {
                connection.laddr.ip
                for connection in process.net_connections()
                if connection.status == psutil.CONN_LISTEN
            }
        assert all(line.startswith("20") and "warning" not in line for line in child.stderr)
    assert (child.returncode, addresses) == (0, {"127.0.0.1"})
    assert_matches_threaded_run(expected_output)


@pytest.mark.slow
def test_process_count_is_reduced_to_fit_memory_limit(expected_output):
    config_path = write_config(compute__scheduler="processes", compute__workers=3, compute__memory="450MiB")
    assert run_cli("run", config_path).returncode == 0
    assert_matches_threaded_run(expected_output)


def test_worker_error_keeps_exit_code(client, expected_output):
    Path("in/day=3/part.parquet").write_text("junk")
    assert_rejected(3, "day=3", compute__scheduler=client.scheduler.address)


def install_crash(step, marker_path):
    """Make the third task of `step` terminate this worker process, unless `marker_path` records an earlier crash."""
    import itertools

    from lda_stage.fisher.accumulator import Accumulator
    from lda_stage.parquet.writer import PartWriter

    owner, name = {"accumulate": (Accumulator, "finalize"), "transform": (PartWriter, "close")}[step]
    original_function = getattr(owner, name)
    call_counter = itertools.count(1)

    def call_or_crash(*arguments):
        if next(call_counter) == 3 and not os.path.exists(marker_path):
            open(marker_path, "w").close()
            os._exit(1)
        return original_function(*arguments)

    setattr(owner, name, call_or_crash)


@pytest.mark.parametrize("step", ["accumulate", "transform"])
def test_job_survives_worker_crash(client, expected_output, step):
    client.wait_for_workers(2)
    client.run(install_crash, step, os.path.abspath("crashed"))
    lda_stage.run(make_config(), client=client)
    assert os.path.exists("crashed")
    assert_matches_threaded_run(expected_output)


def test_repeated_or_late_task_does_not_change_output(expected_output, monkeypatch):
    calls = []
    run_task = runner._run_task

    def run_task_twice(*arguments):
        calls.append((*arguments[:2], TaskContext()))
        run_task(*arguments)
        return run_task(*arguments)

    monkeypatch.setattr(runner, "_run_task", run_task_twice)
    run_job()
    for late_arguments in calls:
        run_task(*late_arguments)
    assert_matches_threaded_run(expected_output)
    assert run_job().status == "up_to_date"


@pytest.mark.slow
def test_worker_with_other_version_or_without_package_is_rejected(client, expected_output, monkeypatch):
    monkeypatch.setattr(cluster, "VERSION", "9.9")
    assert_rejected(2, "has lda-stage", "9.9", compute__scheduler=client.scheduler.address)
    with (
        distributed.LocalCluster(n_workers=1, **LOOPBACK) as bare_cluster,
        distributed.Client(bare_cluster, set_as_default=False) as bare_client,
    ):
        bare_client.run(exec, "import sys; sys.path[:] = [p for p in sys.path if 'site-packages' not in p]", {})
        assert_rejected(2, "cannot import lda-stage", compute__scheduler=bare_cluster.scheduler_address)


@pytest.mark.parametrize("hidden_path", ["in", "out"])
def test_worker_without_access_to_path_is_rejected(client, expected_output, hidden_path):
    def hide_path(prefix):
        from lda_stage.filesystem import LocalPath

        original = LocalPath.stat
        LocalPath.stat = lambda self: None if self.location.startswith(prefix) else original(self)

    client.run(hide_path, os.path.abspath(hidden_path))
    assert_rejected(2, "cannot access", os.path.abspath(hidden_path), compute__scheduler=client.scheduler.address)
    assert not os.path.exists("out/cache")


@contextmanager
def start_dask_process(*arguments):
    command = [sys.executable, "-m", "dask", *arguments, "--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"]
    with subprocess.Popen([*command, "--no-dashboard"], stderr=subprocess.DEVNULL) as child:
        try:
            yield child
        finally:
            child.kill()


@contextmanager
def start_scheduler():
    Path("scheduler.json").unlink(missing_ok=True)
    with start_dask_process("scheduler", "--port", "0", "--scheduler-file", "scheduler.json") as child:
        while not (os.path.exists("scheduler.json") and Path("scheduler.json").read_text().endswith("}")):
            assert child.poll() is None
            time.sleep(0.05)
        yield child, json.loads(Path("scheduler.json").read_text())["address"]


@pytest.mark.slow
def test_missing_workers_or_scheduler_exits_5():
    write_day(1)
    with start_scheduler() as (_, address):
        completed_process = run_cli("run", write_config(compute__scheduler=address), env=SHORT_TIMEOUT_ENVIRONMENT)
        assert (completed_process.returncode, "no workers" in completed_process.stderr) == (5, True)
    completed_process = run_cli("run", "job.yaml", env=SHORT_TIMEOUT_ENVIRONMENT)
    assert (
        completed_process.returncode,
        "No Dask scheduler" in completed_process.stderr,
        "Traceback" in completed_process.stderr,
    ) == (
        5,
        True,
        False,
    )


@pytest.mark.parametrize("killed_role", ["scheduler", "worker"])
@pytest.mark.slow
def test_lost_cluster_exits_5_and_next_run_resumes(killed_role):
    write_day(1)
    for day in range(2, 151):
        shutil.copytree("in/day=1", f"in/day={day}")
    with (
        start_scheduler() as (scheduler_process, address),
        start_dask_process("worker", address, "--no-nanny", "--nthreads", "1") as worker,
    ):
        with distributed.Client(address, set_as_default=False) as monitoring_client:
            monitoring_client.wait_for_workers(1)
        command = [*CLI_COMMAND, "run", write_config(compute__scheduler=address)]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=SHORT_TIMEOUT_ENVIRONMENT) as driver:
            while len(list(Path("out/cache/receipts").glob("*.entry"))) < 5:
                assert driver.poll() is None
                time.sleep(0.01)
            (scheduler_process if killed_role == "scheduler" else worker).kill()
            assert "Traceback" not in driver.stderr.read()
    assert driver.returncode == 5
    assert api.run(make_config()).rows["written"] == len(read_output()) == 150 * 120
    assert read_manifest()["tasks"]["accumulated"] == 0
    assert read_manifest()["tasks"]["transformed"] <= 150 - 5


@pytest.mark.slow
def test_adaptive_cluster_scales_up_from_zero_workers(expected_output):
    with (
        distributed.LocalCluster(n_workers=0, threads_per_worker=1, **LOOPBACK) as local_cluster,
        distributed.Client(local_cluster, set_as_default=False) as client,
    ):
        local_cluster.adapt(minimum=0, maximum=1, interval="50ms", wait_count=1)
        lda_stage.run(make_config(), client=client)
        assert_matches_threaded_run(expected_output)
        deadline = time.monotonic() + 30
        while client.nthreads() and time.monotonic() < deadline:
            time.sleep(0.1)
        assert not client.nthreads()
