"""Conditional writes on S3: conflicts, requests without a response, and large objects."""

import json

import pytest
from botocore.exceptions import ClientError, NoCredentialsError
from s3fs import S3FileSystem
from s3fs.errors import translate_boto_error

from lda_stage.filesystem import parse_path, remote
from lda_stage.output import directory
from lda_stage.steps import recording
from tests.helpers import assert_rejected


def make_s3_error(error_code):
    return translate_boto_error(ClientError({"Error": {"Code": error_code, "Message": error_code}}, "PutObject"))


def fail_state_writes(monkeypatch, errors):
    """Raise `errors` for the next writes of state.json. Return the list that collects their bodies."""
    pipe_file = S3FileSystem._pipe_file
    remaining_errors = iter(errors)
    failed_writes = []

    async def write_or_fail(client, path, data, **options):
        if path.endswith("state.json") and (error := next(remaining_errors, None)):
            failed_writes.append(data)
            raise error
        return await pipe_file(client, path, data, **options)

    monkeypatch.setattr(S3FileSystem, "_pipe_file", write_or_fail)
    monkeypatch.setattr(remote, "_CONFLICT_BACKOFF_SECONDS", (0, 0, 0))
    return failed_writes


def test_conflict_is_retried(bucket, monkeypatch):
    bucket.put_days([1])
    failed_writes = fail_state_writes(monkeypatch, [make_s3_error("ConditionalRequestConflict")] * 2)
    assert bucket.run_job().status == "published"
    assert len(failed_writes) == 2
    bucket.assert_days([1])


@pytest.mark.parametrize(
    ("errors", "exit_code"),
    [
        ([make_s3_error("ConditionalRequestConflict")] * 3, 5),
        ([make_s3_error("ConditionalRequestConflict"), NoCredentialsError()], 2),
    ],
)
def test_run_survives_while_its_state_write_may_commit(bucket, monkeypatch, errors, exit_code):
    bucket.put_days([1])
    failed_writes = fail_state_writes(monkeypatch, errors)
    assert_rejected(exit_code, **bucket.settings)
    bucket.server.client.put_object(Bucket=bucket.name, Key="out/state.json", Body=failed_writes[0])
    bucket.assert_days([1])


def test_up_to_date_run_keeps_old_run_that_can_still_commit(bucket, monkeypatch):
    bucket.put_days([1, 2])
    bucket.run_job(input__where="day = 1")
    monkeypatch.setattr(directory, "_IN_PROGRESS_SECONDS", -1)
    record = recording.record_run

    def record_then_run_concurrently(*arguments):
        manifest = record(*arguments)
        assert bucket.run_job(input__where="day = 1").status == "up_to_date"
        return manifest

    monkeypatch.setattr(recording, "record_run", record_then_run_concurrently)
    bucket.run_job()
    assert len(json.loads(bucket.get("out/state.json"))["history"]) == 2
    bucket.assert_days([1, 2])


@pytest.mark.slow
def test_write_above_multipart_threshold_is_conditional(bucket):
    target = parse_path(f"{bucket.out}/commit.json", bucket.options)
    assert target.write_if_absent(b"first", target.parent)
    assert not target.write_if_absent(bytes(100 << 20), target.parent)
    assert target.read() == b"first"
