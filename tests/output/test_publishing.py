"""The output directory: its files, its run history, and the paths that the stage must not modify."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

import lda_stage
from lda_stage.cli.main import main
from lda_stage.dataset.fragments import Fragment
from lda_stage.filesystem import parse_path
from lda_stage.parquet.metadata import read_footers
from tests.helpers import (
    assert_rejected,
    fit_job,
    load_dataset,
    make_config,
    make_iris_table,
    read_manifest,
    read_output,
    read_scores,
    read_state,
    run_job,
    snapshot_files,
    write_day,
    write_parquet,
)


def get_run_id(result):
    return Path(result.path).name


def test_run_directory_has_documented_files():
    write_parquet(make_iris_table())
    result = run_job()
    assert (os.readlink("out/current"), os.readlink("out/fitted")) == (f"runs/{get_run_id(result)}",) * 2
    assert read_state()["current"] == read_state()["fitted"] == get_run_id(result)
    projection = pq.read_table("out/current/projection.parquet")
    assert projection.column_names == ["feature", "center", "ld1", "ld2"]
    assert_allclose(
        read_scores(), (load_dataset()[0] - projection["center"].to_numpy()) @ np.column_stack(projection.columns[2:])
    )
    classes = pq.read_table("out/current/classes.parquet")
    assert classes.column_names == ["label", "count", "prior", "ld1", "ld2"]
    assert_allclose(classes["ld1"], read_scores()[:, 0].reshape(3, 50).mean(axis=1))
    with np.load("out/current/statistics.npz", allow_pickle=False) as statistics:
        assert sorted(statistics) == ["between", "counts", "means", "total", "within"]
    model = json.loads(Path("out/current/model.json").read_text())
    assert (model["format_version"], model["model_id"]) == (3, result.model_id)
    success_marker, part = sorted(Path("out/current/data").iterdir())
    assert (success_marker.name, success_marker.stat().st_size) == ("_SUCCESS", 0)
    assert pq.read_metadata(part).metadata[b"lda_stage.model_id"].decode() == result.model_id
    splits = read_footers([Fragment(parse_path(path).stat(), None) for path in (part, "in/part.parquet")])
    assert [split.may_have_checksums for split in splits] == [True, False]


def test_fit_updates_fitted_link_and_transform_updates_current_link():
    write_day(1)
    assert_rejected(2, "no fitted model", command=lda_stage.transform)
    first_run = fit_job()
    assert not os.path.lexists("out/current")
    assert not Path(first_run.path, "data").exists()
    transform_run = lda_stage.transform(make_config())
    assert (read_state()["current"], read_state()["fitted"], transform_run.model_id) == (
        get_run_id(transform_run),
        get_run_id(first_run),
        first_run.model_id,
    )
    assert run_job().status == "up_to_date"
    write_day(2)
    second_run = fit_job()
    assert lda_stage.load("out/current").model_id == first_run.model_id
    assert lda_stage.load("out/fitted").model_id == second_run.model_id
    assert lda_stage.load("out", model_id=first_run.model_id).model_id == first_run.model_id
    with pytest.raises(lda_stage.ConfigError, match="two models"):
        lda_stage.load("out")
    with pytest.raises(lda_stage.DataError, match="not 0123"):
        lda_stage.load("out", model_id="0123")


def test_transform_needs_no_label_and_matches_features_by_name():
    write_parquet(make_iris_table())
    run_job()
    write_parquet(make_iris_table().select(["x3", "x2", "x1", "x0", "id"]), "new/part.parquet")
    result = lda_stage.transform({"input": {"path": "new"}, "output": {"path": "scored"}}, model="out/fitted")
    assert_allclose(read_scores("scored/current"), read_scores())
    assert result.rows["unlabelled"] == 150
    same_config = make_config(
        input__path="new", fit__where="split = 'a'", output__keep=["id", "label"], input__weight="w"
    )
    assert lda_stage.transform(same_config).rows["written"] == 150
    write_parquet(make_iris_table().drop_columns("x2"), "new/part.parquet")
    assert_rejected(3, "'x2'", command=lda_stage.transform, input__path="new")


def test_keep_runs_retains_referenced_runs():
    write_day(1)
    fit_run = fit_job(output__keep_runs=2)
    run_ids = []
    for day in range(2, 6):
        write_day(day)
        run_ids.append(get_run_id(lda_stage.transform(make_config(output__keep_runs=2))))
    assert set(os.listdir("out/runs")) == {get_run_id(fit_run), *run_ids[-2:]}


def test_rollback_applies_until_next_run():
    write_day(1)
    first_run = run_job()
    assert main(["rollback", "out"]) == 2
    write_day(2)
    second_run = run_job()
    assert main(["rollback", "out"]) == 0
    assert Path("out/current").resolve() == Path("out/fitted").resolve() == Path(first_run.path)
    assert len(read_output(second_run.path)) == 240  # Readers of the rolled-back run can finish.
    third_run = run_job()
    assert (third_run.status, third_run.model_id) == ("published", second_run.model_id)
    assert main(["rollback", "out"]) == 0
    assert read_state()["current"] == get_run_id(first_run)
    assert main(["rollback", "in"]) == 2


def test_rollback_to_fit_removes_current_link():
    write_day(1)
    fit_job()
    run_job()
    assert main(["rollback", "out"]) == 0
    assert not os.path.lexists("out/current")


@pytest.mark.parametrize(
    "settings",
    [
        {"output__path": "in"},
        {"output__path": "in/out"},
        {"output__path": "."},
        {"output__path": "alias/out"},
        {"output__cache": "in/cache"},
        {"input__path": "*"},
        {"input__path": "**/*.parquet"},
    ],
)
def test_output_overlapping_input_is_rejected(settings):
    write_parquet(make_iris_table())
    os.symlink("in", "alias")
    assert_rejected(2, "overlaps", **settings)
    assert os.listdir("in") == ["part.parquet"]


def test_unmanaged_directory_is_rejected_unmodified():
    write_parquet(make_iris_table())
    write_parquet(make_iris_table(), "out/unmanaged.parquet")
    Path("out/state.json").write_text("{}")
    snapshot_before = snapshot_files()
    assert_rejected(2, "unmanaged.parquet")
    assert_rejected(2, "is a file", output__path="out/state.json")
    assert_rejected(2, "Cannot write", output__path="out/state.json/below")
    assert snapshot_files() == snapshot_before


def test_cleanup_retains_unmanaged_files():
    write_day(1)
    first_run = run_job(output__keep_runs=1)
    unmanaged_files = [Path(first_run.path, "notes.txt"), Path(first_run.path, "data/day=1/unmanaged.parquet")]
    unmanaged_files += [
        Path("out", path) for path in ("notes.txt", "runs/unmanaged/model.json", "tmp/x", "cache/statistics/x")
    ]
    for path in unmanaged_files:
        path.parent.mkdir(exist_ok=True)
        path.write_text("unmanaged")
    write_day(2)
    run_job(output__keep_runs=1)
    assert all(path.exists() for path in unmanaged_files)
    assert sorted(path.name for path in Path(first_run.path).rglob("*.*")) == ["notes.txt", "unmanaged.parquet"]


def test_links_are_repaired_and_moved_output_loads():
    write_day(1)
    result = run_job()
    os.unlink("out/current")
    assert run_job().status == "up_to_date"
    shutil.move("out", "moved")
    assert len(read_output("moved/current")) == 120
    assert lda_stage.load("moved").model_id == result.model_id


@pytest.mark.parametrize("file_name", ["model.json", "projection.parquet", "classes.parquet", "statistics.npz"])
def test_corrupt_model_is_rejected_and_replaced_by_next_run(file_name):
    write_day(1)
    run_job()
    os.truncate(f"out/current/{file_name}", 99)
    with pytest.raises(lda_stage.DataError, match="Cannot read the model"):
        lda_stage.load("out")
    assert run_job().status == "published"
    assert lda_stage.load("out").n_components == 2


def test_corrupt_newer_or_missing_state_is_rejected():
    write_day(1)
    run_job()
    valid_state = read_state()
    for content, cause in [("{", "corrupt"), (json.dumps(valid_state | {"format_version": 4}), "format 4")]:
        Path("out/state.json").write_text(content)
        assert_rejected(3, cause)
    os.unlink("out/state.json")
    assert_rejected(3, "no state.json")
    assert os.listdir("out/runs") == [valid_state["current"]]


def test_secrets_are_not_stored():
    write_parquet(make_iris_table())
    run_job(input__storage_options={"secret": "hunter22", "client_kwargs": {"endpoint_url": "http://me:hunter22@host"}})
    assert read_manifest()["config"]["input"]["storage_options"] == {"secret": "***", "client_kwargs": "***"}
    assert not any(b"hunter22" in path.read_bytes() for path in snapshot_files() if path.is_file())
