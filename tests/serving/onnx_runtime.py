"""Scoring of an Arrow table by the exported graph, with the conversions that docs/serving.md requires of a service."""

import json

import numpy as np
import pytest

from lda_stage.arrow.structs import get_struct_fields


def create_session(onnx_model):
    """Return a session of `onnx_model`, an `onnx.ModelProto`, or skip the test if onnxruntime is not installed."""
    import onnx

    onnx.checker.check_model(onnx_model, full_check=True)
    onnxruntime = pytest.importorskip("onnxruntime", reason="onnxruntime has no build for Python 3.15")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(onnx_model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def run_graph(model, table):
    """Return the scores, probabilities and labels of `table` under the graph of `model`."""
    from lda_stage.onnx import build_onnx_model

    session = create_session(build_onnx_model(model))
    metadata = session.get_modelmeta().custom_metadata_map
    assert metadata["model_id"] == model.model_id
    assert len(json.loads(metadata["classes"])) == len(model.classes)
    fields = get_struct_fields(table.schema)
    inputs = {}
    for graph_input in session.get_inputs():
        name = graph_input.name
        values = (fields[name].extract_values(table) if name in fields else table[name]).to_pylist()
        column_count = graph_input.shape[1]
        if graph_input.type == "tensor(string)":
            inputs[name] = np.array([[_format_category(value, metadata["null_string"])] for value in values], object)
        else:
            rows = [[None] * column_count if value in (None, []) else value for value in values]
            inputs[name] = np.array(rows if column_count > 1 else [np.ravel(row) for row in rows], float).reshape(
                -1, column_count
            )
    return session.run(None, inputs)


def _format_category(value, null_string):
    if value is None or (isinstance(value, float) and not np.isfinite(value)):
        return null_string
    return value.decode() if isinstance(value, bytes) else str(value)
