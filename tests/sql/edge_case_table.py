"""A table with edge-case names and values, and its model, for the SQL engines that run `lda-stage sql` queries."""

import numpy as np
import pyarrow as pa

import lda_stage
from lda_stage.sql import build_query
from tests.features.business import make_business_table
from tests.helpers import make_blobs, read_output, run_job, write_parquet

SPECIAL_COLUMN_NAME = 'it\'s a "x".`y` \\ --'
SPECIAL_STRINGS = [
    "O'Hare",
    'say "hi"',
    "back\\slash\\",
    "${env:HOME}",
    "new\nline\x1b",
    "naïve 雪",
    "",
    "(other)",
    "A",
    "a",
    "a ",
]


def make_edge_case_table(n_rows=400, seed=0):
    """Return the table. Its last rows have categories that do not occur in the first 300 rows."""
    rows = make_business_table(n_rows, seed)
    generator = np.random.default_rng(seed)
    row_indices = np.arange(n_rows)
    vectors = list(make_blobs(n_rows, 20, seed=seed + 1)[0].astype(np.float32))
    vectors[5] = None
    vectors[6] = []
    vectors[7] = [None, np.nan, *vectors[7][2:]]
    x0 = rows["x0"].to_numpy().copy()
    x0[10:12] = np.inf, -np.inf
    strings = [
        None if i % 13 == 0 else "new" if i > 390 else SPECIAL_STRINGS[index]
        for i, index in enumerate(generator.integers(0, 11, n_rows))
    ]
    fields = {"wind speed": pa.array(rows["x2"].to_numpy(), from_pandas=True), "city": rows["city"].combine_chunks()}
    return pa.table(
        {
            "id": row_indices,
            "label": rows["label"],
            SPECIAL_COLUMN_NAME: x0,
            "select": rows["x1"].cast(pa.float32()),
            "t": 1e9 + rows["x3"].to_numpy(),
            "flag": pa.array(generator.random(n_rows) < 0.3, mask=row_indices % 17 == 0),
            "price": pa.array(generator.integers(0, 99, n_rows), pa.int8()).cast(pa.decimal128(9, 2)),
            "v": pa.array(vectors, pa.list_(pa.float32())),
            "w": pa.StructArray.from_arrays(list(fields.values()), list(fields), mask=pa.array(row_indices % 19 == 0)),
            "air'port": strings,
            "plan": np.where(
                row_indices > 380, 99, np.where(row_indices % 23 == 0, np.nan, rows["plan"].to_numpy() - 9)
            ),
            "member": pa.array(generator.random(n_rows) < 0.5, mask=row_indices > 395),
            "raw": pa.array([("München", "O'Hare")[index].encode() for index in generator.integers(0, 2, n_rows)]),
            "on": pa.array(generator.integers(20_000, 20_003, n_rows), pa.int32()).cast(pa.date32()),
            "many": pa.array(generator.integers(0, 30, n_rows)),
        }
    )


def build_query_and_batch_scores(missing, dialect, table="events"):
    """Write the table to `in`, fit it, and return the query and the batch scores, which are NaN for skipped rows."""
    write_parquet(make_edge_case_table())
    run_job(
        input__features=[SPECIAL_COLUMN_NAME, "select", "t", "flag", "price", "v", "w.wind speed"],
        input__categorical=["air'port", "plan", "member", "raw", "on", "many", "w.city"],
        input__max_categories=15,
        input__missing=missing,
        fit__where="id < 300",
    )
    batch_scores = np.column_stack([read_output()[name].to_numpy() for name in ("ld1", "ld2")])
    return build_query(lda_stage.load("out"), table, dialect, "ld"), batch_scores
