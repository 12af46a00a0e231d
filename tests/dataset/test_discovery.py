"""Test file discovery: partitions, non-data files, corrupt files, and other libraries' writers and readers."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import dask
import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

import lda_stage
from lda_stage.dataset import tasks
from tests.helpers import (
    assert_iris_scores,
    assert_rejected,
    compute_reference_scores,
    fit_model,
    get_public_data,
    load_dataset,
    make_blobs,
    make_iris_table,
    make_table,
    read_manifest,
    read_output,
    read_scores,
    run_job,
    write_files,
    write_parquet,
)

pytestmark = pytest.mark.usefixtures("each_decoder")


def write_label_partitions(values, root="in"):
    for class_index, value in enumerate(values):
        write_parquet(
            make_iris_table()[50 * class_index : 50 * class_index + 50].drop_columns("label"),
            f"{root}/label={value}/part.parquet",
        )


@pytest.mark.parametrize(
    ("values", "classes"),
    [
        (["-1", "2", "10"], [-1, 2, 10]),
        (["01", "1", "2"], ["01", "1", "2"]),
        (["a%252Fb", "a%2Fb", "c d+e"], ["a%2Fb", "a/b", "c d+e"]),
    ],
)
def test_label_can_be_hive_partition_key(values, classes):
    write_label_partitions(values, "above=1/in")
    assert_iris_scores(input__path="above=1/in")
    assert lda_stage.load("out").labels.to_pylist() == classes
    assert sorted(os.listdir("out/current/data")) == sorted(["_SUCCESS", *(f"label={value}" for value in values)])
    assert read_output().column_names == ["id", "ld1", "ld2"]


def test_hive_null_partition_is_unlabelled():
    write_label_partitions(["1", "2", "__HIVE_DEFAULT_PARTITION__"])
    assert run_job().rows["unlabelled"] == 50
    assert lda_stage.load("out").labels.to_pylist() == [1, 2]


def test_stored_column_must_match_partition_key():
    write_parquet(make_iris_table(day=np.full(150, 1))[:70], "in/day=01/part.parquet")
    write_parquet(make_iris_table(day=["02"] * 150)[70:], "in/day=02/part.parquet")
    assert_iris_scores()
    assert "day" not in read_output().column_names
    write_parquet(make_iris_table(day=["02"] * 149 + ["03"])[70:], "in/day=02/part.parquet")
    assert_rejected(3, "day=02/part.parquet", "'03'")


def test_files_with_different_partition_keys_are_rejected():
    write_parquet(make_iris_table(), "in/day=1/part.parquet")
    write_parquet(make_iris_table(), "in/stray.parquet")
    assert_rejected(3, "stray.parquet", "'day'")


def test_non_data_files_are_ignored(caplog):
    write_parquet(make_iris_table()[:50], "in/000000_0")
    write_parquet(make_iris_table()[50:100], "in/plain")
    write_parquet(make_iris_table()[100:], "in/part.snappy.PARQUET")
    for name in ("_temporary/0/part.parquet", ".hidden.parquet", "_metadata", "part.parquet.tmp"):
        write_parquet(make_iris_table(), f"in/{name}")
    for name in ("_SUCCESS", ".part.crc", "README", "notes.csv", "in_$folder$"):
        Path("in", name).write_text("" if name == "_SUCCESS" else "text")
    assert_iris_scores()
    assert "README" in caplog.text
    assert "_SUCCESS" not in caplog.text


def test_file_matched_twice_is_read_once():
    write_files(make_iris_table()[:70], make_iris_table()[70:])
    os.symlink("part-0.parquet", "in/link.parquet")
    os.symlink(".", "in/loop")
    os.symlink("in", "alias")
    assert_iris_scores(input__path=["in", "in/*.parquet", "./in/../in/part-1.parquet", "alias"])


@pytest.mark.parametrize("path", ["in/*/*.parquet", "in/day=*", "in/**", "in/**/*.parquet", "in/day=[12]/", "*/day=?"])
def test_globs_preserve_partition_keys(path):
    write_parquet(make_iris_table()[:70], "in/day=1/part.parquet")
    write_parquet(make_iris_table()[70:], "in/day=2/part.parquet")
    run_job(input__path=path, output__path="build/out")
    assert_allclose(read_scores("build/out/current"), compute_reference_scores(*load_dataset()), atol=1e-9)
    assert os.listdir("build/out/current/data/day=2")


def test_existing_path_with_wildcard_characters_is_literal():
    write_parquet(make_iris_table(), "in[1]/part*.parquet")
    write_parquet(make_iris_table()[:9], "in[1]/partner.txt.bak")
    assert_iris_scores(input__path="in[1]")


def test_output_preserves_row_order_and_coalesces_small_files():
    write_files(*(make_iris_table()[10 * i : 10 * i + 10] for i in range(15)))  # part-10 must sort after part-9.
    run_job()
    assert read_output()["id"].to_pylist() == list(range(150))
    assert len(read_manifest()["parts"]) <= 2


@pytest.mark.parametrize("name", ["part-1.parquet", "000001_0"])
@pytest.mark.parametrize("truncated_length", [0, 3, 900, -1])
def test_empty_or_truncated_file_is_rejected(name, truncated_length):
    write_files(make_iris_table())
    Path("in", name).write_bytes(Path("in/part-0.parquet").read_bytes()[:truncated_length])
    assert_rejected(3, name)


def test_dangling_symlink_and_missing_path_are_rejected():
    write_files(make_iris_table())
    assert_rejected(3, "nowhere", input__path=["in", "nowhere"])
    os.symlink("gone.parquet", "in/part-1.parquet")
    assert_rejected(3, "part-1.parquet")


@pytest.mark.parametrize("has_checksums", [True, False])
def test_corrupt_page_is_rejected(has_checksums):
    write_files(
        make_iris_table(),
        make_iris_table(),
        write_page_checksum=has_checksums,
        compression="none",
        use_dictionary=False,
    )
    chunk = pq.read_metadata("in/part-1.parquet").row_group(0).column(3)
    data = bytearray(Path("in/part-1.parquet").read_bytes())
    # Without checksums, only corruption of a page header is detectable.
    offset = chunk.data_page_offset + (chunk.total_compressed_size - 20 if has_checksums else 0)
    data[offset : offset + 4] = b"\x77" * 4
    Path("in/part-1.parquet").write_bytes(data)
    assert_rejected(3, "part-1.parquet")


@pytest.mark.parametrize(
    ("marker", "table_format"),
    [("_delta_log/0.json", "Delta"), (".hoodie/hoodie.properties", "Hudi"), ("metadata/v1.metadata.json", "Iceberg")],
)
@pytest.mark.parametrize(
    "path", ["in", "in/t", "in/t/data/day=1", "in/t/data/day=1/part.parquet", "in/*/data/*/*.parquet"]
)
def test_path_in_or_above_managed_table_is_rejected(marker, table_format, path):
    write_parquet(make_iris_table(), "in/t/data/day=1/part.parquet")
    Path("in/t", marker).parent.mkdir()
    Path("in/t", marker).write_text("{}")
    assert_rejected(3, table_format, input__path=path)


def test_csv_error_includes_working_conversion_command():
    os.mkdir("it's here")
    pl.from_arrow(make_iris_table()).write_csv("it's here/iris.csv")
    assert_rejected(3, "CSV", input__path="it's here")
    conversion_arguments = assert_rejected(3, "CSV", input__path="it's here/iris.csv").partition("Convert it: python")[
        2
    ]
    subprocess.run(sys.executable + conversion_arguments, shell=True, check=True)
    assert_iris_scores(input__path="it's here")


def write_with_duckdb(rows, keys):
    options = f", PARTITION_BY ({keys[0]})" if keys else ", PER_THREAD_OUTPUT"
    duckdb.from_arrow(rows).query("rows", f"COPY rows TO 'in' (FORMAT parquet{options})")


WRITERS = {
    "pyarrow": lambda rows, keys: pq.write_to_dataset(rows, "in", partition_cols=keys),
    "polars": lambda rows, keys: pl.from_arrow(rows).write_parquet("in", partition_by=keys or None),
    "pandas": lambda rows, keys: rows.to_pandas().to_parquet("in", partition_cols=keys or None),
    "dask": lambda rows, keys: dd.from_pandas(rows.to_pandas(), npartitions=3).to_parquet("in", partition_on=keys),
    "duckdb": write_with_duckdb,
}
READERS = {
    "pyarrow": pq.read_table,
    "polars": lambda path: pl.read_parquet(path).to_arrow(),
    "pandas": lambda path: pa.Table.from_pandas(pd.read_parquet(path)),
    "dask": lambda path: pa.Table.from_pandas(dd.read_parquet(path).compute()),
    "duckdb": lambda path: duckdb.read_parquet(f"{path}/**/*.parquet", hive_partitioning=True).to_arrow_table(),
}


@pytest.mark.parametrize("keys", [[], ["site"], ["label"]])
@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.slow
def test_data_round_trips_through_other_libraries(writer, keys):
    rows = make_iris_table(site=["a", "c d", "é"] * 50, note=["x", None] * 75)
    WRITERS[writer](rows, keys)
    assert_iris_scores(output__predict=True)
    for name, reader in READERS.items():
        output_rows = reader("out/current/data").sort_by("id")
        for column in ("id", "label", "site", "note"):
            assert output_rows[column].to_pylist() == rows[column].to_pylist(), (name, column)
        assert_allclose(output_rows["ld2"], read_scores()[:, 1])


@pytest.mark.parametrize("reader", READERS)
def test_vector_layout_with_null_scores_is_readable(reader):
    write_parquet(
        pa.concat_tables(
            [make_iris_table(), make_table(np.full((1, 4), np.nan), np.array([0])).set_column(0, "id", [[150]])]
        )
    )
    run_job(output__layout="vector", output__dtype="float32", output__prefix="z", input__missing="skip")
    assert read_output().schema.field("z").type == pa.list_(pa.float32(), 2)
    # By default, Dask converts every object column to strings.
    with dask.config.set({"dataframe.convert-string": False}):
        scores = READERS[reader]("out/current/data")["z"].to_pylist()
    assert_allclose(scores[:150], compute_reference_scores(*load_dataset()), atol=1e-5)
    assert scores[150] is None


@pytest.mark.parametrize("codec", ["snappy", "zstd", "gzip", "lz4", "brotli", "none"])
def test_each_compression_codec_is_read_and_written(codec):
    write_parquet(make_iris_table(), compression=codec)
    assert_iris_scores(output__compression=codec)
    (part,) = Path("out/current/data").glob("*.parquet")
    assert pq.read_metadata(part).row_group(0).column(0).compression == codec.upper().replace("NONE", "UNCOMPRESSED")


@pytest.mark.parametrize(
    ("name", "label", "features"),
    [
        ("alltypes_plain", "date_string_col", ["id"]),
        ("alltypes_tiny_pages", "month", ["id", "tinyint_col", "year", "bool_col"]),
        ("delta_encoding_optional_column", "c_salutation", ["c_birth_day", "c_birth_year", "c_current_hdemo_sk"]),
    ],
)
def test_impala_and_parquet_mr_files_give_correct_scores(name, label, features):
    path = get_public_data(f"parquet-testing/{name}.parquet")
    rows = pq.read_table(path)
    run_job(input__path=str(path), input__label=label, input__features=features, input__missing="skip")
    x = np.column_stack([rows[feature].cast(pa.float64()).to_numpy() for feature in features])
    is_complete = np.isfinite(x).all(axis=1) & rows[label].is_valid().to_numpy()
    expected = compute_reference_scores(x[is_complete], rows[label].to_numpy()[is_complete], 1)
    assert_allclose(read_output()["ld1"].to_numpy()[is_complete], expected[:, 0], atol=1e-7)
    assert read_output().drop_columns(
        [column_name for column_name in read_output().column_names if column_name.startswith("ld")]
    ) == rows.drop_columns(features)


def test_collinear_columns_of_public_file_reduce_rank():
    shutil.copy(get_public_data("parquet-testing/alltypes_tiny_pages.parquet"), "in")
    model = fit_model(input__label="month", input__features=["id", "*int_col", "float_col", "double_col"])
    assert model.diagnostics["rank"] == 2


def test_large_file_is_split_at_row_groups(monkeypatch):
    monkeypatch.setattr(tasks, "TASK_VALUE_COUNT", 12_000)
    x, y = make_blobs(5000)
    write_parquet(make_table(x, y), row_group_size=333)
    run_job()
    assert read_manifest()["tasks"]["total"] == 4
    assert read_output()["id"].to_pylist() == list(range(5000))
    assert_allclose(read_scores(), compute_reference_scores(x, y), atol=1e-9)


@pytest.mark.parametrize("path", ["in", "in/day=*/*.parquet", "in/**/*.parquet"])
def test_unreadable_partition_is_rejected(path, monkeypatch):
    for day in (1, 2):
        write_parquet(make_iris_table(), f"in/day={day}/part.parquet")
    os.symlink("unmounted", "in/day=3")
    assert_rejected(3, "day=3", input__path=path)
    os.unlink("in/day=3")
    listdir = os.listdir

    def list_directory_or_deny(directory):
        if directory.endswith("day=2"):
            raise PermissionError(13, "Permission denied", directory)
        return listdir(directory)

    monkeypatch.setattr(os, "listdir", list_directory_or_deny)
    assert_rejected(3, "day=2", "Permission denied", input__path=path)


def test_symlinked_directories_are_deduplicated_and_checked_for_tables():
    write_parquet(make_iris_table(), "table/day=1/part.parquet")
    os.symlink("day=1", "table/current")
    assert_iris_scores(input__path="table")
    write_parquet(make_iris_table(), "table/_delta_log/checkpoint.parquet")
    os.symlink("table/day=1", "in")
    assert_rejected(3, "Delta")


def test_list_columns_with_different_names_are_not_merged():
    write_files(make_iris_table(a=[[1]] * 150)[:70], make_iris_table(b=[[2]] * 150)[70:], store_schema=False)
    run_job()
    assert (read_output()["a"].null_count, read_output()["b"].null_count) == (80, 70)


@pytest.mark.parametrize("path", ["in", "in/*", "in/**/*.parquet"])
def test_filesystem_directories_and_symlink_loops_are_ignored(path):
    write_parquet(make_iris_table(), "in/day=1/part.parquet")
    write_parquet(make_iris_table(), "in/.snapshot/hourly/day=1/part.parquet")
    os.symlink("..", "in/day=1/up")
    os.symlink(".", "in/day=1/here")
    for directory in ("in/lost+found", "out/lost+found", "out/.snapshot"):
        Path(directory).mkdir(mode=0, parents=True)
    assert_iris_scores(input__path=path)
    assert read_manifest()["parts"][0]["path"].startswith("data/day=1/part")


def test_public_encrypted_files_are_reported_as_encrypted():
    for source in sorted(get_public_data("parquet-testing").glob("*.parquet.encrypted")):
        shutil.rmtree("in", ignore_errors=True)
        Path("in").mkdir()
        shutil.copy(source, "in")
        for path in ("in", f"in/{source.name}"):
            assert_rejected(3, source.name, "is encrypted", input__path=path)


@pytest.mark.parametrize("has_plaintext_footer", [False, True])
def test_file_encrypted_by_pyarrow_is_reported_as_encrypted(has_plaintext_footer):
    encryption = pytest.importorskip("pyarrow.parquet.encryption")

    class FakeKmsClient(encryption.KmsClient):
        def wrap_key(self, key, name):
            return key.hex()

    settings = encryption.EncryptionConfiguration(
        footer_key="a", column_keys={"b": ["x0"]}, plaintext_footer=has_plaintext_footer, double_wrapping=False
    )
    factory = encryption.CryptoFactory(lambda _: FakeKmsClient())
    properties = factory.file_encryption_properties(encryption.KmsConnectionConfig(), settings)
    write_parquet(make_iris_table(), "in/part.enc", encryption_properties=properties)
    assert_rejected(3, "part.enc", "is encrypted")
