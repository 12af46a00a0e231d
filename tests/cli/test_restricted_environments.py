"""Limits of the process, the locale and the file system are reported with their cause, not as bugs."""

import os
import resource
import sys
import tempfile
from pathlib import Path

import distributed
import pytest

from lda_stage import api
from lda_stage.cli import commands, process
from lda_stage.cli.main import main
from tests.helpers import LOOPBACK, assert_iris_scores, assert_rejected, make_iris_table, write_config, write_parquet

LATIN1_NAME = os.fsdecode(b"K\xf6ln")


def write_iris(path):
    write_parquet(make_iris_table(), "temporary.parquet")
    os.renames("temporary.parquet", path)


def make_failing_function(error):
    def raise_error(*_):
        raise error

    return raise_error


def test_file_name_need_not_be_utf8(each_decoder):
    write_iris(f"in/{LATIN1_NAME}.parquet")
    assert_iris_scores()


def test_partition_directory_must_be_utf8():
    write_iris(f"in/city={LATIN1_NAME}/part.parquet")
    assert_rejected(3, "not valid UTF-8", "Rename")
    assert not Path("out").exists()


def test_config_value_must_be_utf8():
    write_parquet(make_iris_table())
    assert_rejected(2, "UTF-8", output__path=LATIN1_NAME)
    assert os.listdir() == ["in"]


@pytest.mark.parametrize("encoding", ["ascii", "iso8859-1"])
def test_non_ascii_partition_needs_utf8_locale(encoding, monkeypatch):
    write_parquet(make_iris_table(), "in/city=Köln/part.parquet")
    monkeypatch.setattr(sys, "getfilesystemencoding", lambda: encoding)
    assert_rejected(2, encoding, "PYTHONUTF8=1")


def test_deleted_working_directory(tmp_path):
    tmp_path.rmdir()
    assert_rejected(2, "working directory was deleted")


def test_processes_without_temporary_directory(monkeypatch):
    write_parquet(make_iris_table())
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setattr(tempfile, "_candidate_tempdir_list", list)
    assert_rejected(2, "TMPDIR", compute__scheduler="processes", compute__workers=1)


@pytest.mark.parametrize(
    "error",
    [
        ImportError("libarrow.so: failed to map segment from shared object"),
        MemoryError(),
        RuntimeError("can't start new thread"),
    ],
)
def test_address_space_limit_is_named(error, monkeypatch, capsys):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (8 << 30, 8 << 30))
    monkeypatch.setattr(commands, "execute_command", make_failing_function(error))
    assert main(["run", write_config()]) == 2
    assert "8.0 GiB (ulimit -v)" in capsys.readouterr().err


@pytest.mark.parametrize(("limit_bytes", "warning_count"), [(1 << 30, 1), (64 << 30, 0), (resource.RLIM_INFINITY, 0)])
def test_low_address_space_limit_is_logged_at_start(limit_bytes, warning_count, monkeypatch, caplog):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (limit_bytes, limit_bytes))
    process.warn_of_address_space_limit()
    assert caplog.text.count("ulimit -v") == warning_count


def test_thread_limit_is_named(monkeypatch):
    monkeypatch.setattr(api, "open_input", make_failing_function(RuntimeError("can't start new thread")))
    assert_rejected(5, "ulimit -u")


@pytest.mark.slow
def test_scheduler_without_package(monkeypatch):
    write_parquet(make_iris_table())
    run_on_scheduler = distributed.Client.run_on_scheduler
    monkeypatch.setattr(
        distributed.Client,
        "run_on_scheduler",
        lambda client, function, name: run_on_scheduler(client, function, f"missing-{name}"),
    )
    with distributed.LocalCluster(n_workers=1, processes=False, protocol="tcp://", **LOOPBACK) as cluster:
        assert_rejected(2, "scheduler cannot import lda-stage", compute__scheduler=cluster.scheduler_address)
