"""The examples of docs/serving.md run, and its three interfaces agree."""

import shlex
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pytest
import yaml

import lda_stage
from lda_stage.cli.main import main
from tests.helpers import make_blobs, write_parquet
from tests.project.helpers import extract_code_blocks

PAGE = "docs/serving.md"


def test_examples_take_run_to_service(capsys):
    pytest.importorskip("onnxruntime", reason="onnxruntime has no build for Python 3.15")
    x, y = make_blobs(n_features=5)
    columns = {"amount": x[:, 0], "age": x[:, 1], "embedding": list(x[:, 2:]), "country": ["DE", "FR"] * 150}
    write_parquet(pa.table(columns | {"outcome": np.array(["paid", "late", "lost"])[y]}), "data/orders/part.parquet")
    lda_stage.run(yaml.safe_load(extract_code_blocks(PAGE, "yaml")[0]))

    save_example, *service_examples = extract_code_blocks(PAGE, "python")
    names = {}
    exec(save_example, names)
    for block in extract_code_blocks(PAGE, "sh"):
        command, _, output_path = block.strip().partition(" > ")
        assert main(shlex.split(command)[1:]) == 0
        if output_path:
            Path(output_path).write_text(capsys.readouterr().out)
    exec("\n".join(service_examples), names)
    with duckdb.connect() as connection:
        connection.from_arrow(pa.Table.from_pylist([names["order"] | {"age": np.nan}])).create("orders")
        *_, ld1, ld2, prediction, probability = connection.sql(Path("serving/orders.sql").read_text()).fetchall()[0]

    np.testing.assert_allclose([names["onnx_scores"][0], [ld1, ld2]], [names["scores"][0]] * 2, atol=1e-9)
    np.testing.assert_allclose(names["onnx_probabilities"], names["probabilities"][:1], atol=1e-9)
    assert probability == pytest.approx(names["probabilities"][0].max())
    assert names["onnx_labels"][0] == prediction == names["label"]
