"""Test directories with Spark or Databricks commit records, and directories that only resemble tables."""

import json
import os
import shutil
from pathlib import Path

import pytest

from lda_stage.cli.main import main
from lda_stage.dataset import commit_logs
from tests.helpers import assert_iris_scores, assert_rejected, make_iris_table, run_job, write_parquet


def write_spark_batch(name, *paths, root="in", action="add"):
    lines = [json.dumps({"path": Path(root, path).absolute().as_uri(), "size": 1, "action": action}) for path in paths]
    Path("in/_spark_metadata").mkdir(exist_ok=True)
    Path("in/_spark_metadata", name).write_text("\n".join(["v1", *lines]))


@pytest.fixture
def spark_stream():
    """Write a Spark stream with one file name in two partitions, and uncommitted files from a retried task."""
    for path, rows in {
        "at=1 %3A/a.parquet": make_iris_table()[:70],
        "at=2/a.parquet": make_iris_table()[70:120],
    }.items():
        write_parquet(rows, f"in/{path}")
    write_parquet(make_iris_table()[120:], "in/at=2/b.parquet")
    write_parquet(make_iris_table()[:70], "in/at=1 %3A/b.parquet")
    Path("in/at=2/half.parquet").write_text("PAR1")
    write_spark_batch("9.compact", "at=1 %3A/a.parquet", "at=2/a.parquet")
    write_spark_batch("10", "at=2/b.parquet")
    write_spark_batch("11")
    write_spark_batch("8", "at=2/replaced by the compact record.parquet")
    Path("in/_spark_metadata/.12.tmp").write_text("v")


@pytest.mark.parametrize("path", ["in", "in/*", "in/at=*/*.parquet", "i?/**/*.parquet", "link", ["in", "in/at=2/.."]])
def test_only_committed_stream_files_are_read(spark_stream, path):
    os.symlink("in", "link")
    assert_iris_scores(input__path=path)


def test_stream_log_applies_to_moved_parent_and_child_paths(spark_stream):
    assert run_job(input__path="in/at=1 %3A", input__features="x0").rows["read"] == 70
    assert_rejected(3, "committed", input__path="in/at=1 %3A/b.parquet")
    shutil.move("in", "lake/region=eu")
    assert_iris_scores(input__path="lake")


def test_missing_committed_stream_file_exits_5_unless_pruned(spark_stream):
    shutil.rmtree("in/at=1 %3A")
    assert_rejected(5, "at=1 %3A/a.parquet", "input.where")
    assert run_job(input__where="at = '2'").rows["read"] == 80


@pytest.mark.parametrize("content", [None, "", "v2\n", 'v1\n{"path": "fi'])
def test_corrupt_stream_log_is_rejected(spark_stream, content):
    record = Path("in/_spark_metadata/10")
    if content is None:
        record.unlink()
    else:
        record.write_text(content)
    assert_rejected(3, "_spark_metadata", "10")


def write_databricks_job(transaction_id, rows, removed=(), commit=True, directory="in"):
    name = f"part-00000-tid-{transaction_id}-ab-1-c000.snappy.parquet"
    write_parquet(rows, f"{directory}/{name}")
    Path(directory, f"_started_{transaction_id}").touch()
    if commit:
        Path(directory, f"_committed_{transaction_id}").write_text(
            json.dumps({"added": [name], "removed": list(removed)})
        )
    return name


@pytest.mark.parametrize("path", ["in", "in/*.parquet"])
def test_only_committed_databricks_files_are_read(path):
    write_databricks_job(2, make_iris_table()[:50], removed=[write_databricks_job(1, make_iris_table()[:90])])
    write_databricks_job(3, make_iris_table()[:90], commit=False)
    write_parquet(make_iris_table()[:50], "in/part-00000-tid-2-second-attempt.parquet")
    write_parquet(make_iris_table()[50:100], "in/part-00000-tid-0-whose-records-were-vacuumed.parquet")
    write_parquet(make_iris_table()[100:], "in/from-another-writer.parquet")
    assert_iris_scores(input__path=path)
    Path("in/_committed_2").write_text('{"added": [')
    assert_rejected(3, "_committed_2", input__path=path)


def test_overwrite_committed_during_listing_is_read_consistently(monkeypatch):
    replaced_name = write_databricks_job(1, make_iris_table()[:90])
    original_function = commit_logs._read_commit_states
    monkeypatch.setattr(
        commit_logs,
        "_read_commit_states",
        lambda directory: (
            write_databricks_job(2, make_iris_table(), removed=[replaced_name]) and original_function(directory)
        ),
    )
    assert_iris_scores()


@pytest.mark.parametrize(
    "directory", ["base_0000005", "delta_0000006_0000006_0000", "day=1/delete_delta_0000007_0000007"]
)
@pytest.mark.parametrize("path", ["in", "in/**/bucket_*"])
def test_hive_acid_table_is_rejected(directory, path):
    write_parquet(make_iris_table(), f"in/{directory}/bucket_00000")
    assert_rejected(3, "Hive ACID", input__path=path)


@pytest.mark.parametrize("path", ["in", "in/base_2026/delta_20261201_20261202"])
def test_names_that_resemble_table_markers_are_accepted(path):
    write_parquet(make_iris_table(), "in/base_2026/delta_20261201_20261202/part.parquet")
    for name in ("metadata/v1.metadata.json", "in/metadata/model.metadata.json"):
        Path(name).parent.mkdir()
        Path(name).write_text("{}")
    assert_iris_scores(input__path=path)


@pytest.mark.parametrize("is_only_file_of_partition", [False, True])
def test_missing_databricks_file_exits_5_unless_it_is_excluded(is_only_file_of_partition, caplog):
    write_databricks_job(1, make_iris_table(), directory="in/day=1")
    missing_name = write_databricks_job(2, make_iris_table(), directory="in/day=2")
    if not is_only_file_of_partition:
        write_databricks_job(3, make_iris_table(), directory="in/day=2")
    Path("in/day=2", missing_name).unlink()
    assert_rejected(5, f"day=2/{missing_name}", "input.where")
    assert not os.path.exists("out/current")
    assert missing_name in caplog.text
    assert run_job(input__where="day = 1").rows["read"] == 150
    assert run_job(input__path="in/*/*.parquet").rows["read"] == (150 if is_only_file_of_partition else 300)


def test_databricks_file_that_was_removed_and_vacuumed_is_not_missing():
    replaced_name = write_databricks_job(1, make_iris_table()[:90])
    write_databricks_job(2, make_iris_table(), removed=[replaced_name])
    Path("in", replaced_name).unlink()
    assert_iris_scores()


@pytest.mark.parametrize("log_name", ["_delta_log", ".hoodie", "_spark_metadata"])
@pytest.mark.parametrize("path", ["lake", "lake/in", "lake/in/day=1", "lake/*/*/*.parquet", "lake/in/day=1/a.parquet"])
def test_empty_log_directory_is_rejected(log_name, path):
    write_parquet(make_iris_table(), "lake/in/day=1/a.parquet")
    os.mkdir(f"lake/in/{log_name}")
    assert_rejected(3, f"lake/in/{log_name} is empty", input__path=path)


def test_uncommitted_files_in_stream_directory_are_ignored():
    write_parquet(make_iris_table(), "in/a.parquet")
    write_parquet(make_iris_table()[:90], "in/copies/b.parquet")
    write_parquet(make_iris_table()[:90], "in/old/er/a.parquet")
    write_spark_batch("0", "a.parquet", root="env=prod")
    assert_iris_scores()
    assert run_job(input__path="in/copies").rows["read"] == 90


@pytest.mark.parametrize("path", ["links", "links/*", "links/*/*.parquet"])
def test_symlinks_into_stream_or_table_respect_its_log(spark_stream, path):
    os.mkdir("links")
    os.symlink("../in/at=1 %3A", "links/a")
    assert run_job(input__path=path).rows["read"] == 70
    write_parquet(make_iris_table(), "in/_delta_log/0.checkpoint.parquet")
    assert_rejected(3, "Delta table", input__path=path)


def test_glob_may_match_current_output_but_not_all_runs():
    write_parquet(make_iris_table())
    run_job(output__path="outputs/a")
    settings = {"input__features": "ld*", "output__prefix": "z"}
    assert run_job(input__path="outputs/*/current/data", **settings).rows["read"] == 150
    for path in ("outputs", "outputs/a/**/part-*.parquet", "outputs/*/*/*/data"):
        assert_rejected(3, "all its runs", input__path=path, **settings)


def test_export_to_stream_directory_is_rejected(spark_stream):
    run_job()
    assert main(["export", "out", "in"]) == 2


@pytest.mark.parametrize("path", ["in", "in/day=*", "in/*/*.parquet", "in/day=2", "in/day=2/*.parquet"])
@pytest.mark.parametrize("directory", ["in/day=2", "in"])
def test_partially_written_directory_exits_5_until_success_marker_exists(directory, path):
    write_parquet(make_iris_table()[:80], "in/day=1/a.parquet")
    write_parquet(make_iris_table()[80:], "in/day=2/a.parquet")
    write_parquet(make_iris_table(), f"{directory}/_temporary/0/task_1/b.parquet")
    assert_rejected(5, f"{directory} is incomplete", "_SUCCESS", input__path=path)
    if directory != "in":
        assert run_job(input__where="day = 1").rows["read"] == 80
    Path(directory, "_SUCCESS").touch()
    assert run_job(input__path=path).rows["read"] == (70 if "day=2" in path else 150)


def test_empty_or_sole_temporary_directory_is_ignored():
    write_parquet(make_iris_table(), "in/day=1/a.parquet")
    Path("in/day=1/_temporary/0").mkdir(parents=True)
    write_parquet(make_iris_table(), "in/day=2/_temporary/0/b.parquet")
    assert_iris_scores()
