"""Test the spill cache, which stores expensive reads for the transform pass and does not change the output."""

import errno
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest

import lda_stage
from lda_stage.dataset import tasks
from lda_stage.filesystem import parse_path
from lda_stage.parquet import download, metadata, numeric_decoder
from lda_stage.parquet.spill import SpillCache
from lda_stage.steps import fit
from tests.helpers import (
    assert_rejected,
    fit_job,
    make_blobs,
    make_config,
    make_table,
    read_output,
    run_job,
    write_files,
    write_parquet,
)


@pytest.fixture
def decode_calls(monkeypatch):
    """Return a list that records the number of file splits in each call of the numeric decoder."""
    split_counts = []
    original_function = numeric_decoder._decode_columns

    def record_call(splits, *args):
        split_counts.append(len(splits))
        return original_function(splits, *args)

    monkeypatch.setattr(numeric_decoder, "_decode_columns", record_call)
    return split_counts


def list_open_temporary_files():
    paths = map(os.path.realpath, Path("/proc/self/fd").glob("*"))
    return [path for path in paths if "/lda-stage-" in path]


def make_table_with_notes(n_rows, seed=0):
    return make_table(*make_blobs(n_rows, 8, seed=seed), note=[f"row {i}" for i in range(n_rows)])


INPUT_WRITERS = {
    "brotli": lambda: write_parquet(make_table_with_notes(9000), compression="brotli", row_group_size=2000),
    "gzip with checksums": lambda: write_parquet(
        make_table_with_notes(9000), compression="gzip", write_page_checksum=True
    ),
    "tiny files": lambda: write_files(*(make_table_with_notes(20, seed) for seed in range(120))),
}


@pytest.mark.parametrize("write_input", INPUT_WRITERS.values(), ids=INPUT_WRITERS)
@pytest.mark.parametrize(
    "options", [{}, {"input__where": "id % 3 > 0", "fit__select": 4}], ids=["all_rows", "filtered"]
)
def test_expensive_input_is_decoded_once_with_identical_output(write_input, options, decode_calls, monkeypatch):
    monkeypatch.setattr(tasks, "TASK_VALUE_COUNT", 1 << 40)
    write_input()
    spilled_result = run_job(**options)
    assert len(decode_calls) == 1
    unspilled_result = run_job(compute__spill=0, output__path="again", **options)
    assert spilled_result.model_id == unspilled_result.model_id == fit_job(output__path="alone", **options).model_id
    assert read_output().equals(read_output("again/current"))
    assert not list_open_temporary_files()


@pytest.mark.parametrize("has_checksums", [False, True])
def test_stored_partition_key_in_gzip_file_is_validated(has_checksums):
    options = {"compression": "gzip", "write_page_checksum": has_checksums}
    write_parquet(make_table(*make_blobs(), day=[1] * 300), "in/day=1/a.parquet", **options)
    assert run_job().rows["written"] == 300
    write_parquet(make_table(*make_blobs(), day=[1] * 300), "in/day=2/a.parquet", **options)
    assert_rejected(3, "is in the partition day=2")


def test_cheap_input_is_not_spilled(decode_calls, monkeypatch):
    write_parquet(make_table(*make_blobs(20_000, 20)))
    monkeypatch.setattr(SpillCache, "put_file", None)
    assert lda_stage.plan(make_config()).spill == 0
    run_job()
    assert len(decode_calls) == 2


def test_input_beyond_spill_limit_is_decoded_again_and_plan_reports_limit(decode_calls, one_task_per_row_group):
    write_parquet(make_table(*make_blobs(4000, 8)), compression="gzip", row_group_size=1000)
    plan = lda_stage.plan(make_config())
    assert plan.spill == 4000 * 10 * 8
    assert "in TMPDIR" in str(plan)
    assert lda_stage.plan(make_config(compute__spill="200kB")).spill == 200_000
    assert lda_stage.plan(make_config(compute__scheduler="processes")).spill == 0
    run_job(compute__spill="200kB")
    assert len(decode_calls) == 4 + 2


def test_default_spill_limit_fits_within_memory_limit():
    write_parquet(make_table(*make_blobs(4000, 8)), compression="gzip")
    plan = lda_stage.plan(make_config(compute__memory="400MiB"))
    assert 0 < plan.spill_allowed < (400 << 20) - 190 * 2**20


def raise_disk_full(*_, **__):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_run_succeeds_when_tmpdir_is_full(monkeypatch, bucket):
    INPUT_WRITERS["brotli"]()
    bucket.put_days([1, 2])
    expected = run_job(output__path="expected").model_id
    monkeypatch.setattr(tempfile, "NamedTemporaryFile", raise_disk_full)
    assert run_job().model_id == expected
    bucket.run_job()
    bucket.assert_days([1, 2])


def test_change_of_spilled_file_between_passes_is_detected(monkeypatch):
    INPUT_WRITERS["brotli"]()
    original_function = fit.solve_fit_statistics

    def overwrite_input_and_solve(*args):
        write_parquet(make_table_with_notes(90))
        return original_function(*args)

    monkeypatch.setattr(fit, "solve_fit_statistics", overwrite_input_and_solve)
    assert_rejected(5, "changed")
    assert not list_open_temporary_files()


def test_spill_uses_at_most_half_of_file_descriptor_limit(monkeypatch):
    monkeypatch.setattr(os, "sysconf", lambda name: 6)
    spill = SpillCache(1 << 30, [])
    assert [spill.reserve(1) for _ in range(4)] == [True, True, True, False]


@pytest.mark.parametrize("is_large", [False, True], ids=["in_memory", "on_disk"])
@pytest.mark.slow
def test_remote_bytes_are_downloaded_once(bucket, monkeypatch, is_large, decode_calls):
    if is_large:
        monkeypatch.setattr(download, "MAX_IN_MEMORY_BYTES", 1000)
        monkeypatch.setattr(metadata, "_MIN_HEAD_REQUEST_FILE_BYTES", 1000)
    rows = make_table(*make_blobs(30_000, 20), note=[np.random.default_rng(i).bytes(30).hex() for i in range(30_000)])
    for day in (1, 2):
        bucket.put(f"in/day={day}/a.parquet", rows, row_group_size=10_000)
    total_bytes = 2 * parse_path(f"s3://{bucket.name}/in/day=1/a.parquet", bucket.options).stat().size
    download_ratios = {}
    for spill_limit in ("1GB", "0"):
        bucket.server.sent_bytes = 0
        bucket.run_job(compute__spill=spill_limit, output__path=spill_limit)
        download_ratios[spill_limit] = bucket.server.sent_bytes / total_bytes
    assert 1 <= download_ratios["1GB"] < 1.03
    assert download_ratios["0"] > 1.6
    assert read_output("1GB/current").equals(read_output("0/current"))
    assert len(decode_calls) == 8 * is_large
    assert not list_open_temporary_files()
