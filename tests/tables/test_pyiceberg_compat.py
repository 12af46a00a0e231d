"""Detect changes in the undocumented pyiceberg modules that `pyiceberg_compat` uses."""

import zlib
from pathlib import Path

import pyarrow as pa
import pytest
from pyiceberg.avro.codecs.snappy_codec import SnappyCodec

from lda_stage.tables import pyiceberg_compat
from tests.helpers import assert_rejected
from tests.tables.writers import Iceberg, make_day_rows, rewrite_manifest


def compress_snappy(data):
    block = pa.compress(data, "snappy", asbytes=True) + zlib.crc32(data).to_bytes(4)
    return block, len(block)


def parse_files(source_table):
    manifests = pyiceberg_compat.parse_manifest_list(
        Path(source_table.table.current_snapshot().manifest_list).read_bytes()
    )
    return [
        file
        for manifest in manifests
        for file in pyiceberg_compat.parse_manifest(Path(manifest.manifest_path).read_bytes(), manifest)
    ]


@pytest.mark.parametrize("format_version", ["1", "2"])
def test_entries_match_public_reader(format_version):
    source_table = Iceberg(make_day_rows(1), ["day"], **{"format-version": format_version})
    source_table.append(make_day_rows(2))
    manifests = source_table.table.current_snapshot().manifests(source_table.table.io)
    entries = [entry for manifest in manifests for entry in manifest.fetch_manifest_entry(source_table.table.io)]
    assert len(entries) == 2
    for file, entry in zip(parse_files(source_table), entries, strict=True):
        assert (file.sequence_number, file.spec_id) == (entry.sequence_number, entry.data_file.spec_id)
        assert file.partition == (entry.data_file.partition[0],)
        for name in ("file_path", "record_count", "file_size_in_bytes", "column_sizes", "null_value_counts"):
            assert getattr(file.metadata, name) == getattr(entry.data_file, name)


def test_deletion_vector_fields():
    source_table = Iceberg(make_day_rows(1))
    source_table.mark_rows_deleted([1001], "puffin")
    vector, data_file = parse_files(source_table)
    assert (vector.referenced_data_file, vector.content_offset) == (data_file.metadata.file_path, 4)


def test_only_public_reader_rounds_doubles():
    """When pyiceberg stops rounding, the pure Python decoder is no longer required."""
    source_table = Iceberg(make_day_rows(1, rate=[0.1] * 120), ["rate"])
    assert parse_files(source_table)[0].partition == (0.1,)
    assert next(iter(source_table.table.scan().plan_files())).file.partition[0] != 0.1


@pytest.mark.parametrize("codec", ["null", "deflate", "bzip2", "snappy", "zstandard"])
def test_every_avro_codec_is_read_and_corruption_is_detected(codec, monkeypatch):
    monkeypatch.setattr(SnappyCodec, "compress", staticmethod(compress_snappy))
    source_table = Iceberg(make_day_rows(1), ["label"])
    current_snapshot = source_table.table.current_snapshot()
    manifest_path = Path(current_snapshot.manifests(source_table.table.io)[0].manifest_path)
    rewrite_manifest(manifest_path, codec=codec)
    rewrite_manifest(current_snapshot.manifest_list, codec=codec)
    assert source_table.run().rows["read"] == 120
    data = bytearray(manifest_path.read_bytes())
    data[-17 if codec == "snappy" else -1] ^= 1  # Flip a bit of the checksum or the sync marker.
    manifest_path.write_bytes(data)
    assert_rejected(3, manifest_path.name, "corrupt", **source_table.settings)


def test_catalog_properties_come_from_environment(monkeypatch):
    monkeypatch.setenv("PYICEBERG_CATALOG__DEFAULT__URI", "sqlite:///a.db")
    assert pyiceberg_compat.load_catalog_properties(None) == {"uri": "sqlite:///a.db"}
    assert pyiceberg_compat.load_pyiceberg_config()["catalog"] == {"default": {"uri": "sqlite:///a.db"}}
