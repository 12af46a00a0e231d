import json
import os
import shutil
from datetime import UTC, datetime
from pathlib import Path

import deltalake
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lda_stage
from lda_stage.cli.main import main
from tests.helpers import (
    assert_rejected,
    measure_peak_memory,
    read_manifest,
    read_output,
    run_cli,
    run_job,
    snapshot_files,
    write_config,
    write_parquet,
)
from tests.tables.compare import assert_matches_plain_parquet
from tests.tables.writers import Delta, make_day_rows


def get_log_path(version, suffix="json"):
    return Path(f"in/_delta_log/{version:020}.{suffix}")


@pytest.fixture
def source_table():
    source_table = Delta(make_day_rows(1), ["day"], mapping=None)
    for day in (2, 3):
        source_table.append(make_day_rows(day))
    return source_table


@pytest.mark.parametrize("storage", ["u", "p", "i"], ids=["relative_path", "absolute_path", "inline"])
@pytest.mark.parametrize("mapping", ["none", "name", "id"])
def test_each_deletion_vector_storage_and_column_mapping_is_read(storage, mapping):
    source_table = Delta(pa.concat_tables([make_day_rows(1), make_day_rows(2)]), ["day"], mapping=mapping)
    source_table.mark_rows_deleted([1000, 1119, 2050], storage)
    source_table.mark_rows_deleted([1007], storage)
    assert assert_matches_plain_parquet(source_table).rows["read"] == 236


@pytest.mark.parametrize("root", ["a b%20c#d", "[x]*", "día=1"])
def test_table_root_may_contain_special_characters(root):
    rows = make_day_rows(1, site=["a b%"] * 120)
    Delta(rows, ["site"], mapping=None)
    os.rename("in", root)
    assert run_job(input__path=root).rows["read"] == len(rows)


def test_shallow_clone_reads_files_of_source_table(source_table):
    os.makedirs("clone/_delta_log")
    add_actions = [
        {"add": add | {"path": Path("in", add["path"]).absolute().as_uri()}} for add in source_table.read_actions("add")
    ]
    actions = [
        {"protocol": source_table.read_actions("protocol")[0]},
        {"metaData": source_table.read_actions("metaData")[0]},
        *add_actions,
    ]
    Path(f"clone/_delta_log/{0:020}.json").write_text("\n".join(map(json.dumps, actions)))
    assert run_job(input__path="clone", output__path="cloned").model_id == source_table.run().model_id


def test_int96_timestamps_and_upper_case_column_names_are_read():
    """Spark writes timestamps as INT96, which has no time zone, and column names in the case that the job used."""
    rows = make_day_rows(1, at=[datetime(9999, 1, 1, 12, tzinfo=UTC)] * 120)
    source_table = Delta(rows, mapping=None)
    stored_rows = rows.rename_columns([name.upper() for name in rows.column_names])
    pq.write_table(stored_rows, source_table.list_files()[0], use_deprecated_int96_timestamps=True, store_schema=False)
    source_table.update_logged_sizes()
    assert_matches_plain_parquet(source_table, rows)
    assert read_output().schema.field("at").type == pa.timestamp("us", "UTC")


def test_binary_partition_stays_column():
    rows = make_day_rows(1, k=[b"a", b"b"] * 60)
    assert_matches_plain_parquet(Delta(rows, ["k"], mapping=None))
    assert len(read_output()["k"].unique()) == len(rows["k"].unique())


def test_log_truncated_to_checkpoint_is_read(source_table):
    source_table.table.create_checkpoint()
    source_table.append(make_day_rows(4))
    rows = source_table.read_rows()
    for version in range(3):
        get_log_path(version).unlink()
    get_log_path(3, f"checkpoint.{1:010}.{2:010}.parquet").write_text("one part of two, whose writer died")
    assert_matches_plain_parquet(source_table, rows)
    assert_rejected(3, "is missing commit 0", "oldest input.version after that is 2", input__version=1)
    assert source_table.run(input__version=2).rows["read"] == 360


def test_multi_part_checkpoint_is_read(source_table):
    source_table.table.create_checkpoint()
    rows = source_table.read_rows()
    actions = pq.read_table(get_log_path(2, "checkpoint.parquet"))
    shutil.rmtree("in/_delta_log")
    os.mkdir("in/_delta_log")
    for part_number, part_actions in enumerate([actions[:2], actions[2:]], 1):
        pq.write_table(part_actions, get_log_path(2, f"checkpoint.{part_number:010}.{2:010}.parquet"))
    assert_matches_plain_parquet(source_table, rows)


LOG_CORRUPTIONS = {
    "missing_commit": lambda: get_log_path(1).unlink(),
    "missing_first_commit": lambda: get_log_path(0).unlink(),
    "empty_commit": lambda: get_log_path(2).write_text(""),
    "truncated_commit": lambda: get_log_path(2).write_bytes(get_log_path(2).read_bytes()[:-40]),
    "zeros": lambda: get_log_path(1).write_bytes(bytes(500)),
    "truncated_checkpoint": lambda: get_log_path(2, "checkpoint.parquet").write_bytes(b"PAR1 and no more"),
    "out_of_range_version": lambda: get_log_path(10**19).write_text("{}"),
}


@pytest.mark.parametrize("corruption", LOG_CORRUPTIONS)
def test_corrupt_log_is_rejected_and_output_is_unchanged(source_table, corruption):
    source_table.run()
    state_before = snapshot_files("out/runs"), read_manifest()
    LOG_CORRUPTIONS[corruption]()
    process = run_cli("run", write_config())
    assert (process.returncode, len(process.stderr.splitlines())) == (3, 1), process.stderr
    assert f"Delta log of {os.path.abspath('in')}" in process.stderr and "lda-stage-" not in process.stderr
    assert (snapshot_files("out/runs"), read_manifest()) == state_before


@pytest.mark.parametrize("feature", ["somethingNew", "catalogManaged", "variantShredding"])
def test_unsupported_reader_feature_is_named(source_table, feature):
    features = {"readerFeatures": [feature], "writerFeatures": [feature]}
    source_table.commit({"protocol": {"minReaderVersion": 3, "minWriterVersion": 7} | features})
    assert feature.lower()[:7] in assert_rejected(3).lower()
    assert source_table.run(input__version=2).rows["read"] == 360


def test_vacuum_invalidates_only_old_version(source_table):
    source_table.delete("id < 1010")
    source_table.table.vacuum(0, dry_run=False, enforce_retention_duration=False)
    assert_rejected(5, "vacuum", input__version=2)
    assert source_table.run(input__version=2, input__where="day > 1").rows["read"] == 240
    assert_matches_plain_parquet(source_table)


@pytest.mark.slow
def test_planned_memory_covers_large_pruned_log():
    source_table = Delta(
        make_day_rows(1, **{f"x{j}": np.random.default_rng(j).random(120) for j in range(4, 32)}), ["day"], mapping=None
    )
    (add,) = source_table.read_actions("add")
    source_table.commit(
        *({"add": add | {"path": f"day=2/{i}.parquet", "partitionValues": {"day": "2"}}} for i in range(30_000))
    )
    exit_code, _, peak_bytes = measure_peak_memory("run", write_config(input__where="day = 1"))
    assert exit_code == 0
    assert 0.5 < peak_bytes / source_table.run("plan", input__where="day = 1").peak_memory <= 1


def test_converted_table_with_nanosecond_timestamps_is_read_as_microseconds():
    write_parquet(make_day_rows(1, at=pa.array(range(1500, 1620), pa.timestamp("ns", "UTC"))))
    deltalake.convert_to_deltalake("in")
    run_job()
    assert read_output()["at"].cast(pa.int64()).unique().to_pylist() == [1]


@pytest.mark.parametrize("output_path", ["in", "in/day=7", "in/scores"])
def test_writing_inside_delta_table_is_rejected_unless_directory_is_hidden(source_table, output_path):
    write_parquet(make_day_rows(1), "plain/part.parquet")
    run_job(input__path="plain")
    state_before = snapshot_files("in")
    assert_rejected(2, "Delta table", input__path="plain", output__path=output_path)
    assert main(["export", "out", output_path]) == 2
    with pytest.raises(lda_stage.ConfigError, match="Delta table"):
        lda_stage.save(lda_stage.load("out"), output_path)
    assert snapshot_files("in") == state_before
    run_job(input__path="plain", output__path="in/_hidden")
    assert source_table.table.vacuum(0, enforce_retention_duration=False, full=True) == []
