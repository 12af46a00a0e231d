"""A small saved model, its graph and its query agree with the job under the options that change a model's shape."""

import duckdb
import numpy as np
import pytest
from numpy.testing import assert_allclose

import lda_stage
from lda_stage.cli.main import main
from lda_stage.sql import build_query
from tests.helpers import make_blobs, make_table, read_output, read_scores, run_job, write_parquet
from tests.serving.onnx_runtime import run_graph

CATEGORIES_ONLY = {"input__features": None, "input__categorical": ["c", "d"], "input__exclude": ["id", "x*", "v"]}
SETTINGS = {
    "extra_components": {"fit__extra_components": 2, "input__positive": "0"},
    "derived": {"input__derived": {"product": "x0 * x1"}, "input__features": ["x0", "product"], "fit__basis": "spline"},
    "spline_of_categories": CATEGORIES_ONLY | {"fit__basis": "spline"},
    "rbf_of_categories": CATEGORIES_ONLY | {"fit__basis": "rbf"},
    "rbf_of_vector": {"input__features": "v", "fit__basis": "rbf"},
    "rbf_of_one_column": {"input__features": "x1", "fit__basis": "rbf"},
}


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_interfaces_agree_with_job(settings):
    x, y = make_blobs(n_classes=2)
    indices = np.arange(len(y))
    rows = make_table(x / 7, y, v=list(x), c=(y + indices % 3).astype(str), d=indices % 4)
    write_parquet(rows)
    run_job(**settings, output__predict=True, output__report=False)
    lda_stage.save(lda_stage.load("out"), "saved")
    assert main(["show", "saved"]) == 0
    model = lda_stage.load("saved")
    expected_predictions = read_output()["prediction"].to_pylist()
    assert_allclose(model.transform(rows.to_pylist()), read_scores(), atol=1e-9, rtol=0)

    with duckdb.connect() as connection:
        connection.register("events", rows)
        result = connection.sql(build_query(model, "events", "duckdb", "ld", predict=True)).pl().sort("id")
    assert_allclose(result.select(r"^ld\d+$").to_numpy(), read_scores(), atol=1e-9, rtol=0)
    assert result["prediction"].to_list() == expected_predictions

    graph_rows = rows.append_column("product", [rows["x0"].to_numpy() * rows["x1"].to_numpy()])
    scores, _, labels = run_graph(model, graph_rows)
    assert_allclose(scores, read_scores(), atol=1e-9, rtol=0)
    assert labels.tolist() == expected_predictions
