"""The small saved model, and the deferred reading of a run's scatter matrices."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lda_stage
from lda_stage.cli.main import main
from lda_stage.filesystem.local import LocalPath
from tests.helpers import (
    fit_model,
    make_blobs,
    make_config,
    make_iris_table,
    make_table,
    read_manifest,
    read_scores,
    run_job,
    write_parquet,
)


def fit_vector_model(n_features):
    x, y = make_blobs(60, n_features, 2)
    return fit_model(pa.table({"label": y, "x": list(x)}), fit__shrinkage=0.5, output__report=False), x


def test_saved_model_of_1500_features_is_under_1_mb():
    model, x = fit_vector_model(1500)
    lda_stage.save(model, "saved")
    assert sum(path.stat().st_size for path in Path("saved").iterdir()) < 1_000_000
    assert_array_equal(lda_stage.load("saved", model_id=model.model_id).transform(x), model.transform(x))


def test_load_reads_matrices_on_first_use(monkeypatch):
    _, x = fit_vector_model(600)  # each matrix has 2.9 MB
    byte_counts = []
    read = LocalPath.read

    def count_read_bytes(*arguments):
        data = read(*arguments)
        byte_counts.append(len(data))
        return data

    monkeypatch.setattr(LocalPath, "read", count_read_bytes)
    model = lda_stage.load("out")
    model.predict(x)
    assert main(["show", "out"]) == 0
    assert sum(byte_counts) < 2_880_000
    with np.load("out/fitted/statistics.npz") as arrays:
        assert_array_equal(model.scatter.within, arrays["within"])


def test_statistics_option_saves_matrices(caplog):
    model = fit_model(make_iris_table())
    lda_stage.save(model, "saved", statistics=True)
    lda_stage.save(lda_stage.load("saved"), "saved", statistics=True)
    with np.load("saved/statistics.npz") as saved_archive, np.load("out/fitted/statistics.npz") as expected:
        np.testing.assert_equal(dict(saved_archive), dict(expected))
    lda_stage.save(lda_stage.load("saved"), "saved")
    assert "has no effect" not in caplog.text
    lda_stage.save(lda_stage.load("saved"), "saved", statistics=True)
    assert "has no effect" in caplog.text


@pytest.mark.parametrize("change", ["delete", "replace"])
def test_changed_directory_affects_only_unread_matrices(change):
    rows = make_iris_table()
    original_model = fit_model(rows)
    lda_stage.save(original_model, "saved", statistics=True)
    deferred_model = lda_stage.load("saved")
    complete_model = lda_stage.load("saved", statistics=True)
    if change == "delete":
        shutil.rmtree("saved")
    else:
        lda_stage.save(fit_model(rows[10:]), "saved", statistics=True)
    assert_array_equal(
        pickle.loads(pickle.dumps(deferred_model)).predict_proba(rows), original_model.predict_proba(rows)
    )
    assert_array_equal(complete_model.scatter.total, original_model.scatter.total)
    with pytest.raises(lda_stage.DataError, match="replaced or deleted after the model was loaded"):
        lda_stage.save(deferred_model, "copy")
    assert not Path("copy").exists()


def test_pickle_of_remote_model_has_no_storage_options():
    model = fit_model(make_iris_table())
    lda_stage.save(model, "memory://serving/lda", statistics=True)
    remote_model = lda_stage.load("memory://serving/lda", storage_options={"secret": "made-up"})
    data = pickle.dumps(remote_model)
    assert b"made-up" not in data
    assert_array_equal(remote_model.scatter.total, model.scatter.total)
    with pytest.raises(lda_stage.DataError, match="pickled copy of a remote model"):
        lda_stage.save(pickle.loads(data), "copy")


def test_small_model_replaces_run_in_show_transform_and_reference(capsys):
    write_parquet(make_table(*make_blobs(3000)))
    run_job()
    model = lda_stage.load("out")
    lda_stage.save(model, "small")
    lda_stage.save(model, "full", statistics=True)
    write_parquet(make_table(*make_blobs(3000, seed=1)))
    results = {}
    for name in ("small", "full"):
        capsys.readouterr()
        assert main(["show", name]) == 0
        text = capsys.readouterr().out
        lda_stage.transform(make_config(output__path=f"{name}-scores"), model=name)
        result = run_job(output__path=f"{name}-run", fit__reference=name, fit__align=True, fit__keep_within=0.05)
        assert result.model == "kept"
        score_drift = read_manifest(f"{name}-scores/current")["scores"]["drift"]
        results[name] = text, read_scores(f"{name}-scores/current"), score_drift
    assert results["small"][0] == results["full"][0]
    assert_array_equal(results["small"][1], results["full"][1])
    assert_allclose(results["small"][2], results["full"][2], atol=1e-12)
