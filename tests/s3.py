"""moto's S3 server on loopback, behind a WSGI middleware that records requests and injects faults."""

import io
import json
import logging
import threading
import uuid
from contextlib import contextmanager

import boto3
import numpy as np
import pyarrow.parquet as pq
from moto.server import DomainDispatcherApplication, create_backend_app
from numpy.testing import assert_allclose
from werkzeug.serving import make_server

from tests.helpers import compute_reference_scores, make_blobs, make_table, run_job

SECRET = "made-up-secret-1234"


class Server:
    """The middleware. `inject_fault(environ)` returns None, an HTTP error status or the name of a network fault."""

    def __init__(self):
        self.app = DomainDispatcherApplication(create_backend_app)
        self.lock = threading.Lock()
        self.requests = []
        self.sent_bytes = 0
        self.inject_fault = None

    def __call__(self, environ, start_response):
        self.requests.append((environ["REQUEST_METHOD"], environ["PATH_INFO"], environ.get("HTTP_RANGE")))
        fault = self.inject_fault and self.inject_fault(environ)
        if fault in (403, 500, 503):
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            start_response(f"{fault} No", [("Connection", "close")])
            error_code = {403: "AccessDenied", 500: "InternalError", 503: "SlowDown"}[fault]
            if environ["REQUEST_METHOD"] == "HEAD":
                return []
            return [f"<Error><Code>{error_code}</Code><Message>not for {SECRET}</Message></Error>".encode()]
        with self.lock:  # Without the lock, moto's conditional writes are not atomic.
            body = b"".join(self.app(environ, (lambda *_: None) if fault == "drop_response" else start_response))
        self.sent_bytes += len(body)
        if fault:
            return self.drop_connection(environ, body[: len(body) // 2] if fault == "truncate_response" else b"")
        return [body]

    def drop_connection(self, environ, partial_body):
        if partial_body:
            yield partial_body
        environ["werkzeug.socket"].shutdown(2)
        raise ConnectionResetError


@contextmanager
def serve_s3():
    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    app = Server()
    listener = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
    app.url = f"http://127.0.0.1:{listener.port}"
    app.client = boto3.client("s3", endpoint_url=app.url)
    yield app
    listener.shutdown()


class Bucket:
    def __init__(self, server):
        self.server = server
        self.name = uuid.uuid4().hex
        server.client.create_bucket(Bucket=self.name)
        self.options = {"key": "made-up", "secret": SECRET, "endpoint_url": server.url}
        self.out = f"s3://{self.name}/out"
        self.settings = {"input__path": f"s3://{self.name}/in", "input__storage_options": self.options}
        self.settings |= {"output__path": self.out, "output__storage_options": self.options}

    def put(self, key, rows, **options):
        file = io.BytesIO()
        pq.write_table(rows, file, **options)
        self.server.client.put_object(Bucket=self.name, Key=key, Body=file.getvalue())

    def put_days(self, days):
        for day in days:
            self.put(f"in/day={day}/part.parquet", make_table(*make_blobs(120, seed=day)))

    def get(self, key):
        return self.server.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def list_keys(self, prefix):
        pages = self.server.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        return [object_info["Key"] for page in pages for object_info in page.get("Contents", ())]

    def list_runs(self):
        return {key.split("/")[2] for key in self.list_keys("out/runs/")}

    def run_job(self, **settings):
        return run_job(**self.settings | settings)

    def assert_days(self, days):
        run_id = json.loads(self.get("out/state.json"))["current"]
        part_keys = [key for key in self.list_keys(f"out/runs/{run_id}/data/") if key.endswith(".parquet")]
        actual = np.concatenate([pq.read_table(io.BytesIO(self.get(key)))["ld1"] for key in part_keys])
        x, y = map(np.concatenate, zip(*(make_blobs(120, seed=day) for day in days), strict=True))
        assert_allclose(actual, compute_reference_scores(x, y)[:, 0], atol=1e-9)
