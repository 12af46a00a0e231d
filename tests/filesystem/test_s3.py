"""Input and output on S3."""

import gc
import io
import itertools
import json
import subprocess
from pathlib import Path
from urllib.parse import parse_qs

import distributed
import fsspec
import pyarrow.parquet as pq
import pytest
from moto.core import DEFAULT_ACCOUNT_ID
from moto.s3.models import s3_backends
from numpy.testing import assert_allclose

import lda_stage
from lda_stage.cli.main import main
from lda_stage.filesystem import parse_path, path
from lda_stage.output import directory as output_module
from lda_stage.parquet import download
from lda_stage.steps import recording
from tests.helpers import (
    CLI_COMMAND,
    LOOPBACK,
    assert_rejected,
    compute_reference_scores,
    make_blobs,
    make_config,
    make_iris_table,
    make_table,
    run_cli,
    run_job,
    write_config,
)
from tests.s3 import SECRET


def test_every_command_works_on_s3(bucket, capsys):
    bucket.put_days([1, 2])
    first_run = bucket.run_job(output__report=True, output__keep_runs=2)
    bucket.put_days([3])
    lda_stage.transform(make_config(**bucket.settings, output__report=True))
    assert bucket.server.requests.count(("PUT", f"/{bucket.name}/out/state.json", None)) == 2
    run_id = json.loads(bucket.get("out/state.json"))["current"]
    assert json.loads(bucket.get(f"out/runs/{run_id}/manifest.json"))["tasks"]["transformed"] == 1
    bucket.run_job(output__keep_runs=1, input__path=f"s3://{bucket.name}/in/day=*/*.parquet")
    bucket.assert_days([1, 2, 3])
    assert len(bucket.list_runs()) == 1
    second_run = bucket.run_job(input__where="day < 3")
    assert second_run.model_id == first_run.model_id
    for arguments in (
        ["show", f"{bucket.out}/current"],
        ["report", bucket.out],
        ["export", bucket.out, f"s3://{bucket.name}/table"],
        ["export", bucket.out, "table"],
        ["rollback", bucket.out],
        ["init", f"s3://{bucket.name}/in", "--label", "label"],
        ["plan", write_config(**bucket.settings)],
    ):
        assert main(arguments) == 0
    assert len(bucket.list_keys("table/")) == 4  # 2 parts, _SUCCESS and the checksum file
    assert len(pq.read_table("table")) == 240
    bucket.assert_days([1, 2, 3])
    lda_stage.save(lda_stage.load(second_run.path), f"s3://{bucket.name}/saved")
    assert lda_stage.load(f"s3://{bucket.name}/saved", storage_options=bucket.options).model_id == first_run.model_id
    assert not any(SECRET.encode() in bucket.get(key) for key in bucket.list_keys("out"))
    assert SECRET not in "".join(capsys.readouterr())


@pytest.mark.slow
def test_listing_follows_pagination(bucket):

    file = io.BytesIO()
    pq.write_table(make_iris_table()[::25], file)
    for i in range(1010):
        s3_backends[DEFAULT_ACCOUNT_ID]["aws"].put_object(bucket.name, f"in/part-{i}.parquet", file.getvalue())
    assert lda_stage.plan(make_config(**bucket.settings)).rows == 6060


@pytest.mark.parametrize("fetch_bytes", [download.MAX_IN_MEMORY_BYTES, 50_000])
def test_only_required_columns_are_fetched_and_rerun_reads_no_rows(bucket, fetch_bytes, monkeypatch):
    monkeypatch.setattr(download, "MAX_IN_MEMORY_BYTES", fetch_bytes)
    x, y = make_blobs(60_000, 24)
    bucket.put("in/part.parquet", make_table(x, y), row_group_size=20_000)
    server = bucket.server
    settings = {"input__features": ["x0", "x1"], "output__keep": "id", "output__path": "out"}
    server.requests = []
    server.sent_bytes = 0
    model = lda_stage.load(bucket.run_job(**settings).path)
    assert_allclose(model.transform(x[:, :2]), compute_reference_scores(x[:, :2], y), atol=1e-9)
    assert server.sent_bytes < 0.4 * x.nbytes  # This is the total of both passes.
    assert fetch_bytes < 1 << 20 or sum(bool(byte_range) for _, _, byte_range in server.requests) <= 10
    server.sent_bytes = 0
    assert bucket.run_job(**settings).status == "up_to_date"
    assert server.sent_bytes < 40_000


@pytest.mark.parametrize("fetch_bytes", [download.MAX_IN_MEMORY_BYTES, 50_000])
@pytest.mark.parametrize("features", ["x*", ["x1", "x2", "x20"]])
def test_file_fetched_in_many_ranges_gives_same_model_as_local_file(
    bucket, fetch_bytes, features, monkeypatch, one_task_per_row_group
):
    for name, size in {"MAX_IN_MEMORY_BYTES": fetch_bytes, "_REQUEST_BYTES": 300_000, "_MAX_GAP_BYTES": 1000}.items():
        monkeypatch.setattr(download, name, size)
    rows = make_table(*make_blobs(6000, 24))
    bucket.put("in/part.parquet", rows, row_group_size=6000 if features == "x*" else 2000)
    Path("in").mkdir()
    Path("in/part.parquet").write_bytes(bucket.get("in/part.parquet"))
    remote_result = bucket.run_job(input__features=features, output__path="remote")
    assert remote_result.model_id == run_job(input__features=features).model_id
    assert pq.read_table("remote/current/data").equals(pq.read_table("out/current/data"))


@pytest.mark.parametrize(
    "fault", [500, pytest.param(503, marks=pytest.mark.slow), "truncate_response", "drop_response"]
)
def test_transient_faults_are_retried(bucket, fault):
    bucket.put_days([1, 2])
    request_counter = itertools.count()
    bucket.server.inject_fault = lambda request: fault if next(request_counter) % 13 == 5 else None
    bucket.run_job()
    bucket.server.inject_fault = None
    bucket.assert_days([1, 2])


@pytest.mark.parametrize(("size_mib", "n_requests"), [(1, 1), (17, 3)])
def test_upload_is_atomic(bucket, size_mib, n_requests):
    target = parse_path(f"{bucket.out}/file", bucket.options)
    data = bytes(size_mib << 20)
    with pytest.raises(KeyError), target.create() as file:
        file.write(data)
        raise KeyError
    del file
    assert bucket.list_keys("out") == []
    assert "Uploads" not in bucket.server.client.list_multipart_uploads(Bucket=bucket.name)
    bucket.server.requests.clear()
    with target.create() as file:
        file.write(data)
    assert len(bucket.server.requests) == n_requests
    assert bucket.get("out/file") == data


def test_commit_with_lost_response_is_published(bucket):
    bucket.put_days([1])
    faults = iter(["drop_response"])
    is_commit = lambda request: request["REQUEST_METHOD"] == "PUT" and request["PATH_INFO"].endswith("state.json")  # noqa: E731
    bucket.server.inject_fault = lambda request: next(faults, None) if is_commit(request) else None
    assert bucket.run_job().status == "published"
    bucket.assert_days([1])


@pytest.mark.parametrize(("fault", "exit_code"), [(500, 5), (403, 3)])
@pytest.mark.slow
def test_permanent_fault_stops_retries_and_prints_no_secret(bucket, fault, exit_code):
    bucket.put_days([1])
    bucket.options["config_kwargs"] = {"retries": {"max_attempts": 1}}
    bucket.server.requests = []
    bucket.server.inject_fault = lambda request: fault
    completed_process = run_cli("run", write_config(**bucket.settings))
    assert (
        completed_process.returncode,
        SECRET in completed_process.stderr,
        "Traceback" in completed_process.stderr,
    ) == (
        exit_code,
        False,
        False,
    ), completed_process.stderr
    assert len(bucket.server.requests) < 20


def test_invalid_url_or_options_print_no_secret(bucket):
    bucket.put_days([1])
    for exit_code, setting in [
        (2, {"input__path": "s3://me:pass/word@bucket/in"}),
        (2, {"input__path": "nosuch://me:pass/word@bucket/in?token=pass/word"}),
        (2, {"input__storage_options": {"secrett": "pass/word"}}),
        (3, {"input__path": "s3://no-such-bucket/in"}),
        (2, {"output__path": "s3://no-such-bucket/out"}),
    ]:
        assert "pass/word" not in assert_rejected(exit_code, **bucket.settings | setting)


@pytest.mark.parametrize("ignored_header", ["HTTP_IF_MATCH", "HTTP_IF_NONE_MATCH"])
def test_store_that_ignores_preconditions_is_rejected(bucket, ignored_header):
    bucket.put_days([1])
    bucket.server.inject_fault = lambda request: request.pop(ignored_header, None) and None
    assert_rejected(2, "conditional writes", **bucket.settings)


def test_other_object_store_is_accepted_only_as_input_or_cache():
    with fsspec.open("memory://table/day=1/part.parquet", "wb") as file:
        pq.write_table(make_iris_table(), file)
    assert run_job(input__path="memory://table", output__cache="memory://cache").rows["written"] == 150
    assert_rejected(2, "conditional writes", input__path="memory://table", output__path="memory://out")


@pytest.mark.parametrize("is_first_publish", [True, False])
def test_concurrent_publish_exits_5_and_leaves_complete_run(bucket, is_first_publish, monkeypatch):
    bucket.put_days([1, 2])
    if not is_first_publish:
        bucket.run_job(fit__components=1)
    original_function = recording.record_run

    def record_then_publish_concurrently(run, *arguments):
        manifest = original_function(run, *arguments)
        monkeypatch.setattr(recording, "record_run", original_function)
        bucket.run_job(input__where="day = 1", output__keep_runs=1)
        assert run.id in bucket.list_runs()  # The cleanup of the concurrent run retains a run in progress.
        return manifest

    monkeypatch.setattr(recording, "record_run", record_then_publish_concurrently)
    assert_rejected(5, "published", **bucket.settings)
    bucket.assert_days([1])
    assert len(bucket.list_runs()) == 1


def test_object_replaced_during_run_exits_5(bucket):
    bucket.put_days([1, 2])

    def replace_object(request):
        if "/cache/" in request["PATH_INFO"] and request["REQUEST_METHOD"] == "PUT":
            bucket.server.inject_fault = None
            bucket.put("in/day=2/part.parquet", make_table(*make_blobs(120, seed=7)))

    bucket.server.inject_fault = replace_object
    assert_rejected(5, "changed", **bucket.settings)
    assert not bucket.list_keys("out/state.json")


@pytest.mark.slow
def test_run_resumes_after_driver_is_killed(bucket, monkeypatch):
    bucket.put_days(range(1, 6))
    bucket.run_job(input__where="day = 1")
    result_counter = itertools.count(1)

    def kill_at_third_task_result(request):
        if request["REQUEST_METHOD"] == "PUT" and "/receipts/" in request["PATH_INFO"] and next(result_counter) == 3:
            driver.kill()

    bucket.server.inject_fault = kill_at_third_task_result
    with subprocess.Popen([*CLI_COMMAND, "run", write_config(**bucket.settings, compute__workers=1)]) as driver:
        assert driver.wait() == -9
    bucket.assert_days([1])
    monkeypatch.setattr(output_module, "_IN_PROGRESS_SECONDS", -1)
    run_id = Path(bucket.run_job().path).name
    bucket.assert_days(range(1, 6))
    assert json.loads(bucket.get(f"out/runs/{run_id}/manifest.json"))["tasks"]["transformed"] <= 3
    assert len(bucket.list_runs()) == 2


@pytest.mark.slow
def test_worker_processes_read_and_write_s3(bucket):
    bucket.put_days([1, 2, 3])
    completed_process = run_cli("run", write_config(**bucket.settings, compute__scheduler="processes"))
    assert completed_process.returncode == 0, completed_process.stderr
    bucket.assert_days([1, 2, 3])


@pytest.mark.slow
def test_credentials_are_released_in_caller_and_on_cluster(bucket):
    def has_client_with_secret():
        gc.collect()
        return any(
            vars(instance).get("secret") for instance in gc.get_objects() if type(instance).__name__ == "S3FileSystem"
        )

    bucket.put_days([1, 2])
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=1, **LOOPBACK) as local_cluster,
        distributed.Client(local_cluster, set_as_default=False) as client,
    ):
        result = lda_stage.run(make_config(**bucket.settings), client=client)
        assert list(client.run(has_client_with_secret).values()) == [False]
    lda_stage.load(result.path, storage_options=bucket.options)
    assert not path.CLIENTS


@pytest.mark.parametrize("path", ["in", "in/day=*", "in/*/*.parquet", "in/day=1/part.parquet"])
def test_policy_limited_to_prefixes_is_sufficient(bucket, path):
    def enforce_policy(environ):
        key = environ["PATH_INFO"].removeprefix(f"/{bucket.name}").lstrip("/")
        list_prefix = parse_qs(environ["QUERY_STRING"]).get("prefix", [""])[0]
        is_unknown = key and environ["REQUEST_METHOD"] in ("GET", "HEAD") and not has_key(key)
        return 403 if is_unknown or not (key or list_prefix).startswith(("in/", "out/")) else None

    def has_key(key):
        return s3_backends[DEFAULT_ACCOUNT_ID]["aws"].get_object(bucket.name, key) is not None

    bucket.put_days([1])
    bucket.server.inject_fault = enforce_policy
    settings = {"input__path": f"s3://{bucket.name}/{path}"}
    assert [bucket.run_job(**settings).status for _ in range(2)] == ["published", "up_to_date"]
    assert_rejected(3, "permissions", **bucket.settings | {"input__path": f"s3://{bucket.name}/other"})
    bucket.server.inject_fault = None
    bucket.assert_days([1])


@pytest.mark.parametrize("path", ["in", "in/*", "in/*/*/*"])
def test_empty_directory_marker_keys_are_ignored(bucket, path):
    for key in ("in", "out", "in/2026", "in/2026/day=20261201", "in/2026/day=20261202"):
        bucket.server.client.put_object(Bucket=bucket.name, Key=key, Body=b"")
    bucket.put("in/2026/day=20261201/part.parquet", make_table(*make_blobs(120, seed=1)))
    bucket.run_job(input__path=f"s3://{bucket.name}/{path}")
    bucket.assert_days([1])


def test_partially_written_partition_exits_5(bucket):
    bucket.put_days([1, 2])
    bucket.put("in/day=2/_temporary/0/part.parquet", make_table(*make_blobs()))
    assert_rejected(5, "day=2 is incomplete", **bucket.settings)


def test_tune_works_on_s3(bucket):
    bucket.put_days([1, 2])
    config_path = write_config(**bucket.settings)
    assert main(["tune", config_path, "--leave-out", "day", "-o", f"s3://{bucket.name}/tuning.html"]) == 0
    assert b"2 folds" in bucket.get("tuning.html")
    bucket.run_job()
    bucket.assert_days([1, 2])
