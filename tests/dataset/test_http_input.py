"""Test input from an HTTP server."""

import os
import threading
import time
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from pathlib import Path

import pytest

from lda_stage.filesystem import http
from tests.helpers import (
    assert_iris_scores,
    assert_rejected,
    make_blobs,
    make_iris_table,
    make_table,
    read_manifest,
    replace_column,
    run_job,
    write_parquet,
)


class RangeRequestHandler(SimpleHTTPRequestHandler):
    def send_head(self):
        self.server.requested_paths.append(self.path)
        if status := self.server.get_error_status(self):
            return self.send_error(status)
        if not (self.server.supports_ranges and "Range" in self.headers):
            return super().send_head()
        start, last_byte = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        with open(self.translate_path(self.path), "rb") as file:
            data = file.read()[start : last_byte + 1]
        self.send_response(206)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        return BytesIO(data)

    def send_header(self, name, value):
        if name != "Last-Modified" or self.server.sends_last_modified:
            super().send_header(name, value)

    def log_message(self, *_):
        pass


@pytest.fixture(params=[True, False], ids=["range_requests", "full_downloads"])
def http_server(request):
    with ThreadingHTTPServer(("127.0.0.1", 0), RangeRequestHandler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.requested_paths = []
        server.supports_ranges = request.param
        server.sends_last_modified = True
        server.get_error_status = lambda _: None
        server.handle_error = lambda *_: None  # A client may disconnect during a full download.
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("error_status", [403, 404])
def test_presigned_url_needs_only_get_requests(http_server, error_status):
    write_parquet(make_iris_table())
    signed_path = "/in/part.parquet?Credential=a/b&Signature=abc*"
    http_server.get_error_status = lambda request: (
        None if (request.command, request.path) == ("GET", signed_path) else error_status
    )
    assert_iris_scores(input__path=http_server.url + signed_path)
    assert {path for path in http_server.requested_paths if "?" in path} == {signed_path}


@pytest.mark.parametrize(
    ("status", "exit_code", "cause"), [(403, 3, "403"), (400, 3, "400"), (503, 5, "503"), (404, 3, "No Parquet files")]
)
def test_http_error_is_reported_without_signature(http_server, status, exit_code, cause):
    http_server.get_error_status = lambda _: status
    assert "abc" not in assert_rejected(exit_code, cause, input__path=f"{http_server.url}/part.parquet?sig=abc")


@pytest.mark.parametrize("path", ["in", "in/", "in/*/*.parquet", "in/at=*", "in/**/p[ab].parquet"])
def test_directories_and_globs_preserve_partitions(http_server, path):
    write_parquet(make_iris_table()[:70], "in/at=10%3A00/pa.parquet")
    write_parquet(make_iris_table()[70:], "in/at=11 h/pb.parquet")
    write_parquet(make_iris_table(), "in/_hidden/pa.parquet")
    assert_iris_scores(input__path=f"{http_server.url}/{path}", input__where="\"at\" in ('10:00', '11 h')")
    assert [part["path"].split("/")[1] for part in read_manifest()["parts"]] == ["at=10%3A00", "at=11 h"]


def test_listed_file_that_returns_404_is_rejected(http_server):
    write_parquet(make_iris_table(), "in/a.parquet")
    write_parquet(make_iris_table(), "in/b.parquet")
    http_server.get_error_status = lambda request: 404 if "b.parquet" in request.path else None
    assert_rejected(3, "b.parquet is in the server's directory listing, but", input__path=f"{http_server.url}/in")


@pytest.mark.parametrize("age", ["old", "this second", "unknown"])
def test_rewritten_file_with_same_size_and_footer_is_read_again(http_server, age):
    def rewrite_input(labels, seconds_ago):
        write_parquet(replace_column(make_iris_table(), "label", labels), compression="none", use_dictionary=False)
        os.utime("in/part.parquet", (now - seconds_ago * (age != "this second"),) * 2)

    now = time.time() + (60 if age == "this second" else 0)
    http_server.sends_last_modified = age != "unknown"
    path = f"{http_server.url}/in/part.parquet"
    labels = make_iris_table()["label"].to_numpy()
    rewrite_input(labels, 100)
    first_result = run_job(input__path=path)
    assert run_job(input__path=path).status == ("up_to_date" if age == "old" else "published")
    rewrite_input(labels[::-1], 50)
    assert run_job(input__path=path).model_id != first_result.model_id


def test_large_file_requires_range_requests(http_server, monkeypatch):
    write_parquet(make_table(*make_blobs(20_000), note=[str(i) * 9 for i in range(20_000)]))
    assert run_job(input__path=f"{http_server.url}/in/part.parquet").rows["written"] == 20_000
    monkeypatch.setattr(http, "MAX_FULL_DOWNLOAD_BYTES", 100_000)
    if http_server.supports_ranges:
        assert run_job(input__path=f"{http_server.url}/in/part.parquet", output__path="b").rows["written"] == 20_000
    else:
        assert_rejected(3, "does not support range requests", input__path=f"{http_server.url}/in/part.parquet")


def test_unlistable_directory_is_not_treated_as_empty(http_server):
    write_parquet(make_iris_table()[:70], "in/a/part.parquet")
    write_parquet(make_iris_table()[70:], "in/b/part-1")
    # The URL with a trailing slash, b/, still exists.
    http_server.get_error_status = lambda request: 404 if request.path.endswith("/b") else None
    assert_iris_scores(input__path=f"{http_server.url}/in")
    for missing_path in ("/b", "/part-1"):
        http_server.get_error_status = lambda request, path=missing_path: 404 if path in request.path else None
        assert_rejected(3, f"{missing_path} is in the server's directory listing", input__path=f"{http_server.url}/in")
    http_server.get_error_status = lambda _: None
    Path("in/b/index.html").write_text("Welcome")
    assert_rejected(3, "index.html", input__path=f"{http_server.url}/in")
    assert_iris_scores(input__path=[f"{http_server.url}/in/{name}" for name in ("a/part.parquet", "b/part-1")])
