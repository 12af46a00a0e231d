"""Unattended operation: closed or full streams, signals, and file systems with missing features."""

import errno
import fcntl
import json
import os
import resource
import signal
import stat
import subprocess
import threading
from functools import partial
from pathlib import Path

import pytest

import lda_stage
from lda_stage import api
from lda_stage.cli.main import main
from lda_stage.filesystem.local import LocalPath
from tests.helpers import (
    CLI_COMMAND,
    assert_rejected,
    load_dataset,
    make_iris_table,
    make_table,
    read_state,
    run_cli,
    run_job,
    write_config,
    write_day,
    write_parquet,
)


@pytest.mark.parametrize("arguments", [["job.yaml", "--frob"], ["nowhere.yaml"], [], ["job.yaml"]])
def test_every_failure_prints_json(arguments, capsys, monkeypatch):
    write_parquet(make_iris_table())
    write_config(input__storage_options={"secret": "hunter22"})
    monkeypatch.setattr(api, "plan_job", lambda *_: {}["hunter22"])
    exit_code = main(["run", "--json", *arguments])
    stdout, stderr = capsys.readouterr()
    assert exit_code == (1 if arguments == ["job.yaml"] else 2)
    assert json.loads(stdout) == {
        "status": "failed",
        "exit": exit_code,
        "error": stderr.partition("error: ")[2].strip(),
    }
    assert "hunter22" not in stdout + stderr


@pytest.mark.parametrize(
    ("redirections", "scheduler"),
    [
        (">/dev/full", "threads"),
        *(
            pytest.param(redirections, "threads", marks=pytest.mark.slow)
            for redirections in (">&-", "2>&-", "2>/dev/full", "| true")
        ),
        *(
            pytest.param(redirections, "processes", marks=pytest.mark.slow)
            for redirections in (">/dev/full", "<&- >&- 2>&-")
        ),
    ],
)
def test_exit_code_is_correct_with_closed_or_full_streams(redirections, scheduler):
    if "full" in redirections and not os.path.exists("/dev/full"):
        pytest.skip("there is no /dev/full")
    write_parquet(make_iris_table())
    for min_rows, exit_code in ((151, 4), (150, 0)):
        config_path = write_config(checks__min_rows=min_rows, compute__scheduler=scheduler, compute__workers=1)
        command = [
            "bash",
            "-o",
            "pipefail",
            "-c",
            f'"$@" {redirections}',
            "-",
            *CLI_COMMAND,
            "run",
            config_path,
            "--json",
        ]
        completed_process = subprocess.run(command, capture_output=True, text=True)
        assert (completed_process.returncode, "Traceback" in completed_process.stderr) == (exit_code, False)
        assert not completed_process.stdout or json.loads(completed_process.stdout)
    assert read_state()["current"]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
@pytest.mark.parametrize("arguments", [["plan", "job.yaml", "--json"], ["init", "in", "--label", "label"]])
@pytest.mark.slow
def test_print_only_command_exits_5_when_stdout_is_full(arguments):
    write_parquet(make_iris_table())
    write_config()
    with open("/dev/full", "w") as full_device:
        completed_process = subprocess.run(
            [*CLI_COMMAND, *arguments], stdout=full_device, stderr=subprocess.PIPE, text=True
        )
    assert (completed_process.returncode, "Traceback" in completed_process.stderr) == (5, False)


@pytest.mark.slow
def test_commands_work_with_ascii_encoding():
    x, y = load_dataset()
    write_parquet(
        make_table(x, [["é", "中", "😀"][label] for label in y]).rename_columns({"x0": "x größe", "label": "étiquette"})
    )
    process_options = {"env": os.environ | {"PYTHONIOENCODING": "ascii"}}
    Path("job.yaml").write_text(run_cli("init", "in", "--label", "étiquette", **process_options).stdout)
    assert run_cli("run", "job.yaml", "--set", "output.path=out", **process_options).returncode == 0
    completed_process = run_cli("show", "out", **process_options)
    assert (
        completed_process.returncode,
        r"\u4e2d" in completed_process.stdout,
        r"\u2500" in completed_process.stdout,
    ) == (0, True, False)


@pytest.mark.parametrize("blocked_path", ["/in/day=2/", "/state.json"])
@pytest.mark.slow
def test_sigterm_stops_run_while_s3_is_unresponsive(bucket, blocked_path):
    bucket.put_days([1, 2])
    stall_event = threading.Event()
    release_event = threading.Event()

    def block_requests(environ):
        if blocked_path in environ["PATH_INFO"] and (environ["REQUEST_METHOD"] == "PUT") == (
            blocked_path == "/state.json"
        ):
            stall_event.set()
        if stall_event.is_set():
            release_event.wait()

    bucket.server.inject_fault = block_requests
    command = [*CLI_COMMAND, "run", write_config(**bucket.settings), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as child:
        try:
            assert stall_event.wait(60)
            child.send_signal(signal.SIGTERM)
            stdout, stderr = child.communicate(timeout=30)
        finally:
            child.kill()
            release_event.set()
    assert (child.returncode, json.loads(stdout)["exit"], "Traceback" in stderr) == (5, 5, False)


def patch_with_os_error(monkeypatch, module, name, error_number, should_fail=lambda *_: True):
    original_function = getattr(module, name)

    def call_or_fail(*arguments):
        if should_fail(*arguments):
            raise OSError(error_number, os.strerror(error_number))
        return original_function(*arguments)

    monkeypatch.setattr(module, name, call_or_fail)


def test_file_system_without_links_or_directory_fsync_is_supported(monkeypatch, caplog, capsys):
    patch_with_os_error(
        monkeypatch, os, "fsync", errno.EINVAL, lambda descriptor: stat.S_ISDIR(os.fstat(descriptor).st_mode)
    )
    patch_with_os_error(monkeypatch, os, "symlink", errno.EPERM)
    patch_with_os_error(monkeypatch, os, "link", errno.EPERM)
    for day in (1, 2, 3):
        write_day(day)
        result = run_job(output__keep_runs=1, fit__keep_within=1)
    assert os.listdir("out/runs") == [read_state()["current"]]
    assert "does not support the symbolic links" in caplog.text
    lda_stage.save(lda_stage.load("out/current", model_id=result.model_id), "serving")
    assert main(["export", "out", "table"]) == 0
    assert main(["export", "out", "lake", "--format", "delta"]) == 2
    assert "no hard links" in capsys.readouterr().err


@pytest.mark.parametrize("error_number", [errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP])
def test_file_system_without_flock_is_rejected_only_for_runs(monkeypatch, error_number):
    write_parquet(make_iris_table())
    run_job()
    patch_with_os_error(monkeypatch, fcntl, "flock", error_number)
    assert_rejected(2, "no flock")
    lda_stage.save(lda_stage.load("out"), "serving")
    assert main(["export", "out", "table"]) == 0


def test_too_many_open_files_error_names_no_input_file(monkeypatch):
    write_parquet(make_iris_table())
    patch_with_os_error(monkeypatch, LocalPath, "read_ranges", errno.EMFILE)
    assert "part.parquet" not in assert_rejected(5, "Too many open files")


@pytest.mark.slow
def test_low_open_file_limit_exits_5_without_traceback():
    for day in range(1, 9):
        write_day(day)
    exit_codes = set()
    for max_open_files in (5, 6, 7, 8, 10, 64):
        limit_open_files = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (max_open_files, max_open_files))
        completed_process = run_cli(
            "run", write_config(compute__workers=4, input__where="id % 2 = 0"), "--force", preexec_fn=limit_open_files
        )
        assert "Traceback" not in completed_process.stderr
        exit_codes.add(completed_process.returncode)
    assert exit_codes == {0, 5}
