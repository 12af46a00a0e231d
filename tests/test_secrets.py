"""Credentials and personal data are excluded from stored files, stderr, --json and exceptions."""

import json
import logging
import os
import stat
import threading
import traceback
from base64 import b64encode
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import lda_stage
from lda_stage import api
from lda_stage.cli.main import main
from lda_stage.config import load_config
from lda_stage.config.schema import redact_config
from lda_stage.filesystem import LocalPath
from lda_stage.redaction import find_secrets, redact_text, redact_url
from tests.helpers import assert_rejected, make_config, make_iris_table, run_job, write_config, write_parquet

SECRET = "hunter22"
URL_TEMPLATES = [
    "http://me@example.org:{secret}@{host}/in/part.parquet",
    "http://me:a b*{secret}@{host}/in/part.parquet",
    "http://{secret}@{host}/in/part.parquet",
    "http://{host}/in/part.parquet?{secret}",
    "http://{host}/in/part.parquet?flag&name='a b'&x.y={secret}",
    "http://{host}/in/part.parquet#access_token={secret}",
]


class EchoHandler(SimpleHTTPRequestHandler):
    """Serves the working directory, or fails with `server.status` and repeats the request's path."""

    def send_head(self):
        self.server.authorizations.add(self.headers["Authorization"])
        if self.server.status:
            return self.send_error(self.server.status, f"rejected http://example.org{self.path}")
        return super().send_head()

    def log_message(self, *_):
        pass


@pytest.fixture
def web_server():
    write_parquet(make_iris_table())
    with ThreadingHTTPServer(("127.0.0.1", 0), EchoHandler) as server:
        server.host = f"127.0.0.1:{server.server_port}"
        server.status = None
        server.authorizations = set()
        server.handle_error = lambda *_: None  # the client closes a response to a range request early
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def find_files_containing(substring, directory):
    return [path for path in Path(directory).rglob("*") if path.is_file() and substring.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://a@b.org:p w@host/a b?x&y=1", "https://***@host/a b?***"),
        ("HTTPS://host/a?token", "HTTPS://host/a?***"),
        ("https://u:p@[::1]:80/a", "https://***@[::1]:80/a"),
        ("https://u:12/34@host/a", "https://***@host/a"),
        ("https://u:p@ss/word@host/a", "https://***@host/a"),
        ("https://u:p/w@host/a", "https://***"),
        ("https://u:p?w@host/a", "https://***"),
        ("https://u:p#w@host/a", "https://***"),
        ("https://u:p[w@host/a", "https://***"),
        ("https://host:80/a?user=a@b.org&token=1", "https://host:80/a?***"),
        ("s3://bucket/a?versionId=1", "s3://bucket/a?***"),
        ("zip://a.parquet::https://u:p@host/a.zip?t=1", "zip://a.parquet::https://***@host/a.zip?***"),
    ],
)
def test_redact_url_hides_user_info_and_query(url, expected):
    assert redact_url(url) == expected
    assert redact_url(expected) == expected


@pytest.mark.parametrize(
    "path",
    [
        "s3://bucket/day=?/hour=1/part-?",
        "s3://bucket/user=a@example.org/#1",
        "s3://arn:aws:s3:us-east-1:123:accesspoint/name/key",
        "data/what?.parquet",
    ],
)
def test_redact_url_keeps_path_without_secrets(path):
    assert redact_url(path) == path


def test_redact_hides_repeated_secrets_and_unconfigured_urls():
    secrets = find_secrets({"uri": "postgresql://me:a%20b%2Fc@host/db?sslpassword=hunter22"})
    message = "Password a b/c or hunter22 failed at 'https://cdn/a?sig=1', after a redirect."
    assert redact_text(message, secrets) == "Password *** or *** failed at 'https://cdn/a?***', after a redirect."


@pytest.mark.parametrize("key", ["input__path", "output__path", "output__cache", "fit__reference"])
def test_stored_config_redacts_every_url_key(key):
    config = load_config(make_config(**{key: f"http://a@b:c {SECRET}@host/d e?f&token={SECRET}2"}))
    assert "http://***@host/d e?***" in json.dumps(redact_config(config))
    assert {f"c {SECRET}", f"{SECRET}2"} <= set(config.secrets)


@pytest.mark.parametrize("template", URL_TEMPLATES)
def test_successful_run_writes_no_secret(web_server, template, capsys):
    url = template.format(secret=SECRET, host=web_server.host)
    assert main(["run", write_config(input__path=url), "--json"]) == 0
    assert SECRET not in "".join(capsys.readouterr())
    assert find_files_containing(SECRET, "out") == []


@pytest.mark.parametrize("table_format", ["parquet", "delta"])
def test_export_writes_no_secret(web_server, table_format, capsys):
    url = f"http://me:a {SECRET}@{web_server.host}/in/part.parquet?flag&token={SECRET}"
    run_job(input__path=url)
    assert main(["export", "out", "table", "--format", table_format]) == 0
    assert find_files_containing(SECRET, "table") == []
    web_server.status = 403
    assert main(["export", "out", url, "--format", table_format]) in (2, 3, 5)
    assert SECRET not in "".join(capsys.readouterr())


def test_password_reaches_server(web_server):
    run_job(input__path=f"http://me:{SECRET}@{web_server.host}/in/part.parquet")
    assert web_server.authorizations == {"Basic " + b64encode(f"me:{SECRET}".encode()).decode()}


def test_wildcard_character_in_password_is_no_glob(web_server):
    assert run_job(input__path=f"http://me:a*b@{web_server.host}/in/*.parquet").rows["written"] == 150


@pytest.mark.parametrize("status", [401, 404, 503])
@pytest.mark.parametrize("template", URL_TEMPLATES)
def test_failed_command_prints_no_secret(web_server, template, status, capsys):
    web_server.status = status
    url = template.format(secret=SECRET, host=web_server.host)
    for arguments in [
        ["run", write_config(), "--json", "--set", f"input.path={url}"],
        ["plan", write_config(), "--json", "--set", f"input.path={url}", "--set", f"output.path={url}"],
        ["transform", write_config(), "--json", "--model", url],
        ["init", url, "--label", "label"],
        ["show", url],
        ["rollback", url],
        ["run", url],
        ["schema", url],
    ]:
        assert main(arguments) in (2, 3, 5), arguments
        assert SECRET not in "".join(capsys.readouterr()), arguments


@pytest.mark.parametrize("template", URL_TEMPLATES)
def test_exception_contains_no_secret(web_server, template):
    web_server.status = 503
    url = template.format(secret=SECRET, host=web_server.host)
    for call in [
        lambda: lda_stage.load(url),
        lambda: run_job(input__path=url),
        lambda: run_job(fit__reference=url),
        lambda: run_job(output__path=[url]),
        lambda: run_job(compute__scheduler=url.replace("http", "unknown")),
        lambda: api.init(url, "label"),
    ]:
        with pytest.raises(lda_stage.StageError) as exc_info:
            call()
        assert SECRET not in "".join(traceback.format_exception(exc_info.value))


@pytest.mark.parametrize("delimiter", "/?#[")
def test_unescaped_delimiter_in_password_is_rejected(delimiter):
    message = assert_rejected(
        2, "Percent-encode", input__path=f"http://localhost:{SECRET}{delimiter}{SECRET}@127.0.0.1/a"
    )
    assert SECRET not in message


def test_library_warning_is_redacted(monkeypatch, capsys):
    library_logger = logging.Logger("library")  # without handlers, as in the program's process
    monkeypatch.setattr(api, "init", lambda url, *_: library_logger.warning("Retrying %s", url) or "")
    assert main(["init", f"http://me:a {SECRET}@127.0.0.1/a", "--label", "label"]) == 0
    assert "Retrying http://***@127.0.0.1/a" in capsys.readouterr().err


def test_saved_model_has_no_predicate_text():
    write_parquet(make_iris_table(email=["a@example.org", "b@example.org"] * 75))
    result = run_job(fit__where="email <> 'a@example.org'")
    lda_stage.save(lda_stage.load("out"), "saved")
    saved_model = lda_stage.load("saved")
    assert find_files_containing("example.org", "saved") == []
    assert saved_model.settings["where"] == "***"
    assert saved_model.model_id == result.model_id


@pytest.mark.parametrize(("umask", "expected_mode"), [(0o022, 0o700), (0o002, 0o770), (0o000, 0o777)])
def test_cache_is_readable_by_its_writers_only(umask, expected_mode):
    write_parquet(make_iris_table(email=[f"user{index}@example.org" for index in range(150)]))
    previous_umask = os.umask(umask)
    try:
        run_job(input__categorical="email", input__max_categories=3, output__keep="id")
    finally:
        os.umask(previous_umask)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in Path("out/cache").iterdir()}
    assert modes == {"statistics": expected_mode, "receipts": expected_mode}
    assert stat.S_IMODE(Path("out/current/data").stat().st_mode) == 0o777 & ~umask


def test_existing_cache_directory_is_restricted():
    write_parquet(make_iris_table())
    directory = Path("out-cache/statistics")
    directory.mkdir(parents=True)
    directory.chmod(0o2775)
    run_job(output__cache="out-cache")
    assert stat.S_IMODE(directory.stat().st_mode) == 0o2770


def test_plan_needs_no_access_to_cache(monkeypatch):
    write_parquet(make_iris_table())
    expected = lda_stage.plan(make_config())
    list_children = LocalPath.list_names

    def deny_cache(directory):
        if directory.name == "statistics":
            raise PermissionError
        return list_children(directory)

    monkeypatch.setattr(LocalPath, "list_names", deny_cache)
    assert lda_stage.plan(make_config()).rows == expected.rows
