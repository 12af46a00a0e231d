"""Measured peak memory against `plan` and `compute.memory`, for passthrough columns far larger than footers state."""

import re
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import lda_stage
from tests.helpers import (
    assert_rejected,
    make_blobs,
    make_config,
    make_table,
    measure_peak_memory,
    read_manifest,
    run_job,
    write_config,
    write_parquet,
)

GENERATOR = np.random.default_rng(0)
ROW_COUNT = 100_000


def make_repeated_strings(n_rows=ROW_COUNT):
    """Return a dictionary array of 20 kB strings, which decodes to 2 GB at the default `n_rows`."""
    values = pa.array([np.random.default_rng(i).bytes(10_000).hex() for i in range(100)])
    return pa.DictionaryArray.from_arrays(np.random.default_rng(0).integers(100, size=n_rows, dtype="i4"), values)


def make_images(n_rows):
    data = pa.py_buffer(GENERATOR.bytes(n_rows * 150_000))
    return pa.Array.from_buffers(
        pa.binary(), n_rows, [None, pa.py_buffer(np.arange(n_rows + 1, dtype="i4") * 150_000), data]
    )


def write_with_passthrough(column, name="a", **options):
    write_parquet(
        make_table(*make_blobs(len(column)), heavy=column), f"in/{name}.parquet", store_schema=False, **options
    )


def write_long_strings_then_ids():
    write_with_passthrough(
        pa.chunked_array([pa.array(["a" * 20_000] * 1000)] * 60 + [pa.array([f"{i:040}" for i in range(ROW_COUNT)])])
    )


def write_vectors_with_duckdb():
    Path("in").mkdir()
    rows = make_table(
        *make_blobs(60_000), heavy=pa.FixedSizeListArray.from_arrays(GENERATOR.random(60_000 * 768, "f4"), 768)
    )
    duckdb.from_arrow(rows).write_parquet("in/a.parquet")  # DuckDB writes pages of 100 MB.


def write_two_image_files():
    for name in "ab":
        write_with_passthrough(pa.StructArray.from_arrays([make_images(1200)], ["bytes"]), name, row_group_size=300)


INPUT_WRITERS = {
    "strings": lambda: write_with_passthrough(make_repeated_strings()),
    "strings in a struct": lambda: write_with_passthrough(
        pa.StructArray.from_arrays([make_repeated_strings()], ["body"])
    ),
    "strings in a list": lambda: write_with_passthrough(
        pa.ListArray.from_arrays(np.arange(ROW_COUNT + 1, dtype="i4"), make_repeated_strings())
    ),
    "long strings, then ids": write_long_strings_then_ids,
    "shared prefixes": lambda: write_with_passthrough(
        pa.chunked_array([pa.array(["a" * 20_000] * 1000)] * 50),
        use_dictionary=False,
        column_encoding={"heavy": "DELTA_BYTE_ARRAY"},
    ),
    "images at the end": lambda: write_with_passthrough(
        pa.chunked_array([pa.nulls(ROW_COUNT, pa.binary()), make_images(2000)]), write_batch_size=64
    ),
    "sounds at the end": lambda: write_with_passthrough(
        pa.ListArray.from_arrays(
            np.r_[np.zeros(ROW_COUNT), np.arange(2001) * 37_500].astype("i4"), GENERATOR.random(75_000_000, "f4")
        )
    ),
    "two files of images": write_two_image_files,
    "vectors by DuckDB": write_vectors_with_duckdb,
}


@pytest.mark.parametrize("case_name", INPUT_WRITERS)
@pytest.mark.slow
def test_large_passthrough_column_stays_within_planned_memory_and_input_size(case_name):
    INPUT_WRITERS[case_name]()
    settings = {"compute__memory": "1GiB", "compute__workers": 2}
    exit_code, message, peak_bytes = measure_peak_memory("run", write_config(**settings))
    assert exit_code == 0, message
    assert peak_bytes <= lda_stage.plan(make_config(**settings)).peak_memory <= 1 << 30
    input_bytes = sum(path.stat().st_size for path in Path("in").iterdir())
    assert sum(part["bytes"] for part in read_manifest()["parts"]) < 1.2 * input_bytes
    for path in (*Path("in").iterdir(), *Path("out").rglob("part*.parquet")):
        path.unlink()  # pytest does not delete its temporary directories.


def test_repeated_strings_round_trip():
    write_with_passthrough(make_repeated_strings(30_000), row_group_size=7000)
    (part,) = read_manifest(run_job(input__where="id % 3 > 0").path)["parts"]
    actual = pq.read_table(f"out/current/{part['path']}", read_dictionary=["heavy"])["heavy"].combine_chunks()
    expected = make_repeated_strings(30_000).filter(np.arange(30_000) % 3 > 0)
    assert pc.index_in(actual.dictionary, expected.dictionary).take(actual.indices) == expected.indices


@pytest.mark.slow
def test_nested_strings_of_delta_table_are_not_decoded():
    from deltalake import convert_to_deltalake

    INPUT_WRITERS["strings in a struct"]()
    convert_to_deltalake("in")
    exit_code, message, peak_bytes = measure_peak_memory("run", write_config())
    assert exit_code == 0, message
    assert peak_bytes <= lda_stage.plan(make_config()).peak_memory <= 1 << 30
    assert read_manifest()["parts"][0]["bytes"] < 6 << 20


@pytest.mark.slow
def test_oversized_page_is_rejected_and_each_remedy_works():
    column = make_images(1000)
    write_with_passthrough(column)
    message = assert_rejected(2, "'heavy'", "smaller row groups", "output.keep", compute__memory="800MiB")
    assert run_job(compute__memory="800MiB", output__keep="id").rows["written"] == 1000
    size, unit = re.search(r"requires ([\d.]+) (.iB)", message).groups()
    exit_code, _, peak_bytes = measure_peak_memory(
        "run", write_config(compute__memory=f"{float(size) * 1.05:.2f}{unit}")
    )
    assert exit_code == 0
    assert peak_bytes <= lda_stage.plan(make_config()).peak_memory
    write_with_passthrough(column, row_group_size=50)
    assert run_job(compute__memory="800MiB").rows["written"] == 1000


@pytest.mark.slow
def test_numeric_row_group_decoded_by_pyarrow_stays_within_planned_memory():
    x = GENERATOR.integers(4, size=(100, 600_000), dtype="i1").astype("f4").T
    y = GENERATOR.integers(3, size=600_000)
    write_parquet(make_table(x, y), compression="gzip", compression_level=1, write_page_checksum=True)
    exit_code, log, peak_bytes = measure_peak_memory("run", write_config(compute__workers=1))
    assert exit_code == 0, log
    assert peak_bytes <= lda_stage.plan(make_config(compute__workers=1)).peak_memory
