"""Test tables on S3 and on a Dask cluster."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import distributed
import fsspec
import pyarrow as pa
import pytest

import lda_stage
from lda_stage.cli.main import main
from tests.helpers import (
    LOOPBACK,
    assert_rejected,
    make_config,
    read_manifest,
    read_output,
    run_cli,
    run_job,
    write_config,
    write_parquet,
)
from tests.s3 import SECRET
from tests.tables.compare import assert_matches_plain_parquet
from tests.tables.writers import Delta, Iceberg, make_day_rows


@pytest.fixture
def invalid_default_credentials(bucket, monkeypatch):
    """Make the environment's endpoint and access key invalid, so that only the config can supply valid values."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")

    def check_access_key(request):
        return None if "made-up" in request.get("HTTP_AUTHORIZATION", "") else 403

    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "someone-else")
    bucket.server.inject_fault = check_access_key


def upload_directory(bucket, directory="in"):
    for path in filter(Path.is_file, Path(directory).rglob("*")):
        bucket.server.client.put_object(Bucket=bucket.name, Key=str(path), Body=path.read_bytes())


@pytest.fixture
def remote_table(table_class, bucket, invalid_default_credentials):
    """Return a table on S3 with three partitions and two rows that are marked as deleted."""
    rows = pa.concat_tables(map(make_day_rows, (1, 2, 3)))
    settings = {"input__storage_options": bucket.options}
    if table_class is Delta:
        source_table = Delta(rows, ["day"])
        source_table.table.create_checkpoint()
        source_table.mark_rows_deleted([1001, 3005])
        upload_directory(bucket)
        source_table.settings = settings | {"input__path": f"s3://{bucket.name}/in"}
        return source_table
    s3_properties = {"s3.endpoint": bucket.server.url, "s3.access-key-id": "made-up", "s3.secret-access-key": SECRET}
    source_table = Iceberg(
        rows, ["day"], f"s3://{bucket.name}/in", s3_properties | {"py-io-impl": "pyiceberg.io.fsspec.FsspecFileIO"}
    )
    source_table.mark_rows_deleted([1001, 3005])
    source_table.settings |= settings | {"input__catalog": {"uri": source_table.properties["uri"]}}
    return source_table


def test_storage_options_apply_to_log_and_data_files(remote_table, bucket):
    assert assert_matches_plain_parquet(remote_table).rows["read"] == 358
    bucket.server.requests.clear()
    assert remote_table.run("plan", input__where="day = 2").files == 1
    footers = {path for _, path, _ in bucket.server.requests if path.endswith(".parquet") and "_delta_log" not in path}
    assert len(footers) == 1


@pytest.mark.slow
def test_cluster_run_with_s3_output_matches_local_run(remote_table, bucket):
    settings = remote_table.settings | {"output__path": bucket.out, "output__storage_options": bucket.options}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **LOOPBACK) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        result = lda_stage.run(make_config(**settings), client=client)
        assert (result.model_id, result.rows) == (remote_table.run().model_id, read_manifest()["rows"])
        for key in bucket.list_keys("in/"):
            if key.endswith(".parquet") and "_delta_log" not in key:
                bucket.server.client.delete_object(Bucket=bucket.name, Key=key)
        assert_rejected(5, "vacuum", **settings, compute__scheduler=cluster.scheduler_address)
    assert not any(SECRET.encode() in bucket.get(key) for key in bucket.list_keys("out"))


@pytest.mark.parametrize(("http_status", "exit_code"), [(500, 5), (403, 3)])
@pytest.mark.slow
def test_s3_error_on_log_sets_exit_code_and_hides_secret(remote_table, bucket, http_status, exit_code):
    bucket.options["config_kwargs"] = {"retries": {"max_attempts": 1}}
    bucket.server.inject_fault = lambda request: (
        http_status if request["PATH_INFO"].endswith((".json", ".avro")) else None
    )
    process = run_cli("run", write_config(**remote_table.settings))
    assert (process.returncode, SECRET in process.stderr, "Traceback" in process.stderr) == (exit_code, False, False), (
        process.stderr
    )


@pytest.mark.parametrize("path", ["*/*/*.parquet", "**/*.parquet", "in/*/*", "in/day=1", "FILE", ""])
def test_path_inside_s3_table_is_rejected(bucket, path):
    file = Delta(make_day_rows(1), ["day"], mapping=None).list_files()[0]
    upload_directory(bucket)
    assert_rejected(
        3, f"Delta table s3://{bucket.name}/in.", input__path=f"s3://{bucket.name}/{path.replace('FILE', str(file))}"
    )


def test_commit_records_apply_on_s3(bucket):
    for name in ("a/part-tid-1-x.parquet", "a/part-tid-2-x.parquet", "b/good.parquet", "b/bad.parquet"):
        write_parquet(make_day_rows(1), f"in/{name}")
    Path("in/a/_started_2").touch()
    Path("in/b/_spark_metadata").mkdir()
    Path("in/b/_spark_metadata/0").write_text('v1\n{"path": "s3a://elsewhere/b/good.parquet"}')
    upload_directory(bucket)
    for path in ("in", "in/*/*.parquet"):
        assert run_job(input__path=f"s3://{bucket.name}/{path}").rows["read"] == 240


def test_delta_table_is_read_from_any_fsspec_filesystem():
    source_table = Delta(make_day_rows(1))
    source_table.mark_rows_deleted([1001])
    fsspec.filesystem("memory").put("in", "/delta", recursive=True)
    assert run_job(input__path="memory://delta").rows["read"] == 119


def test_rest_catalog_vends_storage_credentials(bucket, invalid_default_credentials):
    s3_properties = {"s3.endpoint": bucket.server.url, "s3.access-key-id": "made-up", "s3.secret-access-key": SECRET}
    table = Iceberg(
        make_day_rows(1),
        (),
        f"s3://{bucket.name}/in",
        s3_properties | {"py-io-impl": "pyiceberg.io.fsspec.FsspecFileIO"},
    ).table
    load_table_response = {
        "metadata-location": table.metadata_location,
        "metadata": json.loads(table.metadata.model_dump_json()),
    }

    class CatalogHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            is_authorized = self.headers["Authorization"] == "Bearer open-sesame"
            body = (
                {"defaults": {}, "overrides": {}}
                if "/config" in self.path
                else load_table_response | {"config": s3_properties}
            )
            error = {"error": {"message": f"not {self.headers['Authorization']}", "type": "No", "code": 403}}
            self.send_response(200 if is_authorized else 403)
            self.end_headers()
            self.wfile.write(json.dumps(body if is_authorized else error).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), CatalogHandler) as catalog_server:
        threading.Thread(target=catalog_server.serve_forever, daemon=True).start()
        catalog = {"uri": f"http://127.0.0.1:{catalog_server.server_port}", "token": "open-sesame"}
        settings = {"input__path": None, "input__table": "lake.events"}
        run_job(**settings, input__catalog=catalog)
        assert "wrong-word" not in assert_rejected(
            2, "input.catalog", **settings, input__catalog=catalog | {"token": "wrong-word"}
        )
        catalog_server.shutdown()
    assert len(read_output()) == 120
    assert SECRET not in json.dumps(read_manifest())


def test_single_databricks_file_is_read_without_list_permission(bucket):
    bucket.put("in/part-0-tid-1-a.parquet", make_day_rows(1))
    bucket.server.inject_fault = lambda request: 403 if "list-type" in request["QUERY_STRING"] else None
    assert run_job(input__path=f"s3://{bucket.name}/in/part-0-tid-1-a.parquet").rows["read"] == 120


@pytest.mark.slow
def test_init_and_transform_accept_s3_table(remote_table, bucket, monkeypatch, capsys):
    """`init` has no config, so it reads the S3 endpoint and access key from the environment."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", bucket.server.url)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "made-up")
    path = remote_table.settings["input__path"] or remote_table.table.metadata_location
    assert main(["init", path, "--label", "label"]) == 0
    Path("job.yaml").write_text(capsys.readouterr().out)
    assert lda_stage.run("job.yaml").rows["written"] == 358
    lda_stage.transform(make_config(**remote_table.settings), model="build/lda")
    assert read_output() == read_output("build/lda/current").drop_columns("held_out")


def test_iceberg_table_uploaded_to_s3_is_read_from_s3(bucket):
    source_table = Iceberg(make_day_rows(1), ["day"])
    source_table.mark_rows_deleted([1001])
    upload_directory(bucket)
    Path("in").rename("original")
    path = f"s3://{bucket.name}/in/metadata/{Path(source_table.table.metadata_location).name}"
    assert run_job(input__path=path, input__storage_options=bucket.options).rows["read"] == 119
