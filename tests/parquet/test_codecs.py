"""The part writer skips the compression of floats only where the codec would not shrink them."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lda_stage.parquet.writer import PartWriter

ROW_COUNT = 5000


@pytest.mark.parametrize(
    ("codec", "expected_score_codec"), [("snappy", "UNCOMPRESSED"), ("lz4", "UNCOMPRESSED"), ("zstd", "ZSTD")]
)
def test_only_incompressible_floats_are_uncompressed(codec, expected_score_codec):
    scores = np.random.default_rng(0).normal(size=ROW_COUNT)
    score_columns = {
        "score": scores,
        "nullable_score": pa.array(scores.astype(np.float32), mask=scores > 1),
        "half": scores.astype(np.float16),
        "vector": pa.FixedSizeListArray.from_arrays(np.stack([scores, scores**3], axis=1).ravel(), 2),
    }
    other_columns = {
        "discrete_score": scores.round(1),
        "null_score": pa.nulls(ROW_COUNT, pa.float64()),
        "id": np.arange(ROW_COUNT),
        "a.b": pa.array([{"c.d": [["x"]], "e": 1}] * ROW_COUNT),
        "map": pa.array([[("key", [1])]] * ROW_COUNT, pa.map_(pa.string(), pa.large_list(pa.int8()))),
        "list_view": pa.array([[1]] * ROW_COUNT, pa.list_view(pa.int8())),
        "json": pa.array(["{}"] * ROW_COUNT, pa.json_()),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.zeros((ROW_COUNT, 2, 2))),
    }
    table = pa.table(score_columns | other_columns, metadata={"key": "value"})
    file = io.BytesIO()
    writer = PartWriter(file, table.schema, {}, codec, {})
    writer.write(dict(zip(table.column_names, table.columns, strict=True)))
    writer.close()

    row_group = pq.read_metadata(file).row_group(0)
    codecs = [row_group.column(index).compression for index in range(row_group.num_columns)]
    assert codecs == [expected_score_codec] * 4 + [codec.upper()] * 10
    assert pq.read_table(file).equals(table)
