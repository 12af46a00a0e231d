"""The interface of the graph that `lda-stage onnx` writes. tests/sql/test_score_agreement.py checks its scores."""

import os
import sys
from pathlib import Path

import numpy as np
import onnx
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

from lda_stage.cli.main import main
from tests.helpers import fit_model, make_blobs, make_iris_table, make_table, replace_column
from tests.serving.onnx_runtime import create_session, run_graph


def export_graph():
    assert main(["onnx", "out", "-o", "serving/lda.onnx"]) == 0
    return create_session(onnx.load("serving/lda.onnx"))


def describe_tensors(tensors):
    return [(tensor.name, tensor.type, tensor.shape) for tensor in tensors]


def test_inputs_and_outputs_have_documented_names_and_shapes():
    x, y = make_blobs()
    rows = pa.table({"label": y, "a": x[:, 0], "v": list(x[:, 1:]), "c": ["p", "q"] * 150})
    fit_model(rows, input__features=["a", "v"], input__categorical="c")
    session = export_graph()
    assert describe_tensors(session.get_inputs()) == [
        ("a", "tensor(double)", ["N", 1]),
        ("v", "tensor(double)", ["N", 3]),
        ("c", "tensor(string)", ["N", 1]),
    ]
    assert describe_tensors(session.get_outputs()) == [
        ("scores", "tensor(double)", ["N", 2]),
        ("probabilities", "tensor(double)", ["N", 3]),
        ("label", "tensor(int64)", ["N"]),
    ]
    no_rows = {"a": np.empty((0, 1)), "v": np.empty((0, 3)), "c": np.empty((0, 1), object)}
    assert [output.shape for output in session.run(None, no_rows)] == [(0, 2), (0, 3), (0,)]


@pytest.mark.parametrize(
    "settings",
    [
        {"input__features": "x2"},  # onnxruntime fuses a product with a scalar in float32
        {"input__features": None, "input__categorical": "c", "input__exclude": ["id", "x*", "v"]},
        {"input__features": ["v"], "input__categorical": "c", "fit__select": 3},
        {"fit__priors": {0: 0.01, 1: 0.29, 2: 0.7}},
        {"fit__components": 1, "fit__scaling": "unit", "fit__center": False},
    ],
)
def test_graph_agrees_with_model(settings):
    x, y = make_blobs(n_features=6)
    rows = make_table(x, y, v=list(x), c=(y + np.arange(300) % 3).astype(str))
    model = fit_model(rows, **settings)
    scores, probabilities, labels = run_graph(model, rows)
    assert_allclose(scores, model.transform(rows), atol=1e-12, rtol=0)
    assert_allclose(probabilities, model.predict_proba(rows), atol=1e-12, rtol=0)
    assert labels.tolist() == model.predict(rows).tolist()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_missing_value_fails_call_under_missing_error(value):
    model = fit_model(make_iris_table())
    with pytest.raises(Exception, match="a feature is NaN or infinite"):
        run_graph(model, replace_column(make_iris_table(), "x2", [1.0] * 149 + [value]))


@pytest.mark.parametrize(
    ("classes", "expected_labels"),
    [
        (pa.array([3, 7]), [-(2**63), 3, 7]),
        (pa.array([False, True]), [-(2**63), 0, 1]),
        (pa.array([0.5, 2.0]), [np.nan, 0.5, 2.0]),
        (pa.array(["(null)", "雪"]), ["((null))", "(null)", "雪"]),
        (pa.array([1, 2**64 - 1], pa.uint64()), ["(null)", "1", str(2**64 - 1)]),
        (pa.array([0, 1], pa.date32()), ["(null)", "1970-01-01", "1970-01-02"]),
        (pa.array([b"\0\xff", b"ab"], pa.binary(2)), ["(null)", "00ff", "6162"]),
    ],
)
def test_label_output_has_documented_type_and_null(classes, expected_labels):
    rows = make_iris_table()[:100]
    rows = replace_column(rows, "label", classes.take(rows["label"]))
    model = fit_model(rows, input__missing="skip")
    scored_rows = replace_column(rows.take([0, 0, 99]), "x0", [np.inf, 5.1, 5.7])
    scores, probabilities, labels = run_graph(model, scored_rows)
    np.testing.assert_equal(labels.tolist(), expected_labels)
    assert np.isnan(scores[0]).all() and np.isnan(probabilities[0]).all()


def test_null_string_differs_from_fitted_categories():
    rows = make_iris_table(c=["(null)", None, "", "None", "((null))"] * 30)
    model = fit_model(rows, input__categorical="c")
    assert_allclose(run_graph(model, rows)[0], model.transform(rows), atol=1e-12)


def test_column_may_have_name_of_output_or_of_intermediate_value(capsys):
    rows = make_iris_table().rename_columns({"x0": "scores", "x1": "value0"})
    model = fit_model(rows, input__features=["scores", "value0"])
    assert [output.name for output in export_graph().get_outputs()] == ["scores_", "probabilities", "label"]
    assert "that output is named 'scores_'" in capsys.readouterr().err
    assert_allclose(run_graph(model, rows)[0], model.transform(rows), atol=1e-12)


def test_invalid_destination_or_model_is_rejected(capsys):
    fit_model(make_iris_table())
    os.mkfifo("pipe")
    for destination in ("pipe", "in", "out/fitted/model.onnx"):
        assert main(["onnx", "out", "-o", destination]) == 2
    assert "not a regular file" in capsys.readouterr().err
    assert main(["onnx", "absent"]) == 3
    assert not Path("model.onnx").exists()


def test_missing_extra_exits_2(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnx", None)
    monkeypatch.delitem(sys.modules, "lda_stage.onnx", raising=False)
    assert main(["onnx", "out"]) == 2
    assert "with its onnx extra" in capsys.readouterr().err
